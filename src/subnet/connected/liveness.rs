//! Decides whether a node's agent is alive.
//!
//! An agent sends no heartbeats while its peers' probes confirm that it runs. When they do not, the operator sets
//! `heartbeatRequestedSince` in the lease's status, and a live agent renews its claims until the field is removed.
//! All times come from the operator's clock, so it does not matter if a node's clock is wrong.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use crate::controller::conditions;

/// How long an agent has to answer a request for heartbeats, or to start again after a clean stop.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a write proves that the agent is alive: three times the interval of its heartbeats.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Evidence {
    /// The peers' probes do not confirm that the agent runs.
    pub is_in_doubt: bool,
    /// The lease is about to turn `Connected`. That takes a recent write, because the report may be from a backup.
    pub is_turning_connected: bool,
    /// The agent marked its claims as it shut down.
    pub has_stopped: bool,
    /// The stored condition has the reason `AgentDown`.
    pub was_down: bool,
    /// When this leader last saw the agent write.
    pub last_write: Option<Timestamp>,
    /// When this replica became the leader. It cannot know of earlier writes, so silence counts from here.
    pub term_started: Timestamp,
    /// The stored `heartbeatRequestedSince`.
    pub requested_since: Option<Time>,
}

#[derive(Default)]
pub struct Liveness {
    pub is_down: bool,
    pub wrote_recently: bool,
    /// The desired `heartbeatRequestedSince`.
    pub requested_since: Option<Time>,
    /// When the agent will count as down, unless it writes first.
    pub requeue_after: Option<Duration>,
}

/// The `heartbeatRequestedSince` that asks for heartbeats. A request that is already stored keeps its time.
pub fn request(stored: Option<&Time>, now: Timestamp) -> Time {
    conditions::stored(stored.map_or(now, |since| since.0))
}

impl Evidence {
    pub fn evaluate(&self, now: Timestamp) -> Liveness {
        let time_until = |deadline: Timestamp| (now < deadline).then(|| deadline.duration_since(now).unsigned_abs());
        let add = |time: Timestamp, timeout| time.checked_add(timeout).unwrap_or(Timestamp::MAX);
        let silent_since = self.last_write.unwrap_or(self.term_started);
        let request = request(self.requested_since.as_ref(), now);
        if self.has_stopped {
            let time_left = time_until(add(silent_since, ANSWER_TIMEOUT));
            let is_down = self.was_down || time_left.is_none();
            // An agent renews its claims as it starts, so a quick restart needs no request and changes no lease. Later
            // a request is made after all, in case the agent does run and a restore has brought back an old stop mark.
            let requested_since = is_down.then_some(request);
            return Liveness { is_down, wrote_recently: false, requested_since, requeue_after: time_left };
        }
        let wrote_recently = self.last_write.is_some_and(|time| now < add(time, HEARTBEAT_TIMEOUT));
        let awaits_write = (self.was_down || self.is_turning_connected) && !wrote_recently;
        if !self.is_in_doubt && !awaits_write {
            return Liveness { wrote_recently, ..Liveness::default() };
        }
        // The request's time may lie in the future, if an earlier leader's clock was ahead of ours.
        let answer_due = add(request.0.min(now), ANSWER_TIMEOUT);
        let time_left = time_until(answer_due.max(add(silent_since, HEARTBEAT_TIMEOUT)));
        let is_down = time_left.is_none() || (self.was_down && !wrote_recently);
        Liveness { is_down, wrote_recently, requested_since: Some(request), requeue_after: time_left }
    }
}
