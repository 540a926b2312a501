//! Whether a node's agent is alive.
//!
//! An agent sends no heartbeat while its peers' probes confirm that it runs. When they do not, the operator sets
//! `heartbeatRequestedSince` in the lease's status, and a live agent renews its claims until that is removed.
//! All times are from the operator's clock, so a node's own clock may be wrong.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use crate::controller::conditions;

/// How long an agent has to answer a request for heartbeats, or to return after a clean stop.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// Three of the agent's heartbeats.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Evidence {
    /// When this leader last saw the agent write.
    pub last_write: Option<Timestamp>,
    pub term_started: Timestamp,
    /// The agent has marked its claims on its way out.
    pub has_stopped: bool,
    pub was_down: bool,
    pub requested_since: Option<Timestamp>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Liveness {
    pub is_down: bool,
    /// The agent has written recently.
    pub is_proven: bool,
    pub requested_since: Option<Time>,
    /// When time alone will change this.
    pub again: Option<Duration>,
}

impl Evidence {
    /// `is_in_doubt`: no peer confirms that the agent runs. `needs_proof`: the lease is about to turn `Connected`.
    pub fn judge(self, is_in_doubt: bool, needs_proof: bool, now: Timestamp) -> Liveness {
        let until = |deadline: Timestamp| (now < deadline).then(|| deadline.duration_since(now).unsigned_abs());
        let after = |time: Timestamp, span| time.checked_add(span).unwrap_or(Timestamp::MAX);
        let last_write_or_start = self.last_write.unwrap_or(self.term_started);
        let since = conditions::stored(self.requested_since.unwrap_or(now));
        if self.has_stopped {
            // An agent renews its claims as it starts, so a restart needs no request, and changes no lease.
            // A running agent needs one if a restore has brought back the mark of an earlier stop.
            let again = until(after(last_write_or_start, ANSWER_TIMEOUT));
            let is_down = self.was_down || again.is_none();
            let requested_since = is_down.then_some(since);
            return Liveness { is_down, is_proven: false, requested_since, again };
        }
        let is_proven = self.last_write.is_some_and(|time| now < after(time, HEARTBEAT_TIMEOUT));
        let awaits_proof = (self.was_down || needs_proof) && !is_proven;
        if !is_in_doubt && !awaits_proof {
            return Liveness { is_proven, ..Liveness::default() };
        }
        // A new leader's clock may be behind the one that made the request.
        let answer_due = after(since.0.min(now), ANSWER_TIMEOUT);
        let again = until(answer_due.max(after(last_write_or_start, HEARTBEAT_TIMEOUT)));
        let is_down = again.is_none() || (self.was_down && !is_proven);
        Liveness { is_down, is_proven, requested_since: Some(since), again }
    }
}
