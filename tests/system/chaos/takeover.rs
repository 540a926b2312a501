//! How long the standby takes to lead.

use std::{
    fmt,
    time::{Duration, Instant},
};

use support::{process::Signal, wait};

use super::stage::Stage;

pub struct Times {
    after_stop: Duration,
    after_death: Duration,
}

pub fn measure(stage: &mut Stage) -> Times {
    Times { after_stop: after(stage, Signal::TERM), after_death: after(stage, Signal::KILL) }
}

fn after(stage: &mut Stage, signal: Signal) -> Duration {
    let leads = |stage: &Stage, number: usize| stage.replicas[number].operator.metric("leader") == 1.0;
    let leader = wait::until_ok("one leader", || match [0, 1].map(|number| leads(stage, number)) {
        [true, false] => Ok(0),
        [false, true] => Ok(1),
        neither_or_both => Err(neither_or_both),
    });
    let signalled = Instant::now();
    stage.replicas[leader].operator.process.signal(signal);
    wait::until("the standby to lead", || leads(stage, 1 - leader));
    let taken = signalled.elapsed();
    stage.replicas[leader].operator.relaunch();
    stage.replicas[leader].operator.wait_until_ready();
    taken
}

impl Times {
    pub fn assert_within_limits(&self) {
        assert!(self.after_stop <= Duration::from_secs(2) && self.after_death <= Duration::from_secs(20), "{self}");
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the standby led {:.2?} after a clean stop, {:.2?} after a death", self.after_stop, self.after_death)
    }
}
