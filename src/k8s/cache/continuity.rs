//! Decides whether a watch may go on from where the last one ended.
//!
//! After a restore of etcd the API server accepts a resource version from the lost history, and silently skips
//! whatever has been written under the same numbers since. Nothing in its responses shows that. But a restore takes
//! the API server down, so it breaks every watch. A watch is therefore resumed only if its predecessor ran for its
//! whole time, a moment ago. After any other end the objects are listed again.

use std::time::Duration;

use tokio::time::Instant;

/// An API server cannot be stopped, restored and started within this time.
const LONGEST_GAP: Duration = Duration::from_secs(5);
const SHORTEST_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const REMEMBER_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Continuity {
    /// When the server was last known to hold the history that was listed. `None` after a break.
    confirmed_at: Option<Instant>,
    /// When the last watch broke, and how long it had been silent by then.
    last_break: Option<(Instant, Duration)>,
    /// How long a connection was silent before a load balancer cut it, and when that happened.
    idle_timeout: Option<(Duration, Instant)>,
}

impl Continuity {
    pub fn new() -> Self {
        Self { confirmed_at: None, last_break: None, idle_timeout: None }
    }

    pub fn listed(&mut self, now: Instant) {
        self.confirmed_at = Some(now);
    }

    /// A server that answers 429 is up, so the time spent waiting for it cannot hide a restore.
    pub fn throttled(&mut self, now: Instant) {
        self.confirmed_at = self.confirmed_at.and(Some(now));
    }

    pub fn failed(&mut self) {
        (self.confirmed_at, self.last_break) = (None, None);
    }

    /// How long the next watch is to run. Behind a load balancer that cuts idle connections it ends before it would
    /// be cut, since every cut costs a list.
    pub fn next_duration(&self, now: Instant) -> Duration {
        match self.idle_timeout {
            Some((timeout, seen)) if now - seen < REMEMBER_IDLE_TIMEOUT => {
                Duration::from_secs(timeout.as_secs() * 3 / 4)
            }
            _ => Duration::from_secs(fastrand::u64(300..600)),
        }
    }

    /// Returns whether the watch that has just opened continues the history that was listed.
    pub fn opened(&mut self, now: Instant) -> bool {
        if let Some((broke, silence)) = self.last_break.take()
            && silence >= SHORTEST_IDLE_TIMEOUT
            && now - broke < LONGEST_GAP
        {
            self.idle_timeout = Some((silence, now));
        }
        self.confirmed_at.is_some_and(|confirmed_at| now - confirmed_at < LONGEST_GAP)
    }

    /// `due` is when the server was to end the watch. A connection that is found broken may have been so for long.
    pub fn ended(&mut self, now: Instant, due: Instant, last_heard: Instant, is_broken: bool) {
        if now >= due && !is_broken {
            self.confirmed_at = Some(due);
        } else {
            (self.confirmed_at, self.last_break) = (None, Some((now, now - last_heard)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A watch that opened at second 0, was to run for 300 s, and heard nothing.
    fn ended_at(second: u64) -> (Continuity, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let at = move |second| start + Duration::from_secs(second);
        let mut continuity = Continuity::new();
        continuity.listed(at(0));
        assert!(continuity.opened(at(0)));
        continuity.ended(at(second), at(300), at(0), false);
        (continuity, at)
    }

    #[test]
    fn only_an_unbroken_watch_is_resumed() {
        for (ended, reopened, expected) in [(300, 301, true), (300, 310, false), (299, 299, false), (330, 330, false)] {
            let (mut continuity, at) = ended_at(ended);
            assert_eq!(continuity.opened(at(reopened)), expected, "ended at {ended}, reopened at {reopened}");
        }
    }

    #[test]
    fn a_break_that_is_found_when_the_watch_is_due_is_no_clean_end() {
        let (mut continuity, at) = ended_at(300);
        continuity.ended(at(602), at(600), at(570), true);
        assert!(!continuity.opened(at(602)));
    }

    #[test]
    fn throttling_neither_breaks_nor_repairs_the_history() {
        for (ended, expected) in [(300, true), (100, false)] {
            let (mut continuity, at) = ended_at(ended);
            continuity.throttled(at(320));
            assert_eq!(continuity.opened(at(321)), expected);
        }
    }

    #[test]
    fn watches_end_before_a_load_balancer_cuts_them() {
        let (mut continuity, at) = ended_at(40);
        continuity.opened(at(41));
        assert_eq!(continuity.next_duration(at(41)), Duration::from_secs(30));
        assert!(continuity.next_duration(at(4000)) >= Duration::from_secs(300));
    }

    #[test]
    fn an_outage_is_not_taken_for_an_idle_timeout() {
        let (mut continuity, at) = ended_at(40);
        continuity.failed();
        continuity.opened(at(42));
        assert!(continuity.next_duration(at(42)) >= Duration::from_secs(300));
    }
}
