//! How the standby takes over when the leader stops or dies.

use std::{
    fmt,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use support::{cluster::text, process::Signal, wait};

use super::stage::Stage;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/moorline-system/leases/moorline-operator";

pub struct Times {
    after_stop: Duration,
    after_death: Duration,
}

/// Also asserts what must hold on a machine of any speed.
pub fn measure(stage: &mut Stage) -> Times {
    Times { after_stop: take_over(stage, Signal::TERM), after_death: take_over(stage, Signal::KILL) }
}

fn take_over(stage: &mut Stage, signal: Signal) -> Duration {
    let leads = |stage: &Stage, number: usize| stage.replicas[number].operator.metric("leader") == 1.0;
    let lease = |stage: &Stage| stage.cluster.get(LEASE)["spec"].take();
    let leader = wait::until_ok("one leader", || match [0, 1].map(|number| leads(stage, number)) {
        [true, false] => Ok(0),
        [false, true] => Ok(1),
        neither_or_both => Err(neither_or_both),
    });
    let before = lease(stage);
    let signalled = Instant::now();
    stage.replicas[leader].operator.process.signal(signal);
    if signal == Signal::TERM {
        assert!(stage.replicas[leader].operator.process.exit_status().success());
        // The leader gives up on an API server that is too slow, and says so.
        let gave_up = stage.replicas[leader].operator.process.log().contains("could not free");
        assert!(gave_up || lease(stage)["holderIdentity"] != before["holderIdentity"], "a clean stop kept the lease");
    }
    wait::until("the standby to lead", || leads(stage, 1 - leader));
    let taken = signalled.elapsed();

    let after = lease(stage);
    assert!(after["holderIdentity"].is_string() && after["holderIdentity"] != before["holderIdentity"], "{after}");
    assert!(after["leaseTransitions"].as_u64() > before["leaseTransitions"].as_u64(), "{before} {after}");
    if signal == Signal::KILL {
        let time = |field: &Value| text(field).parse::<Timestamp>().unwrap();
        let waited = time(&after["acquireTime"]).duration_since(time(&before["renewTime"]));
        let duration = before["leaseDurationSeconds"].as_i64().unwrap();
        assert!(waited.as_secs() >= duration, "the standby took a lease that had not expired: {before} {after}");
    }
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
