//! Decides what a Node's `MoorlineEdgeSynced` condition says.
//!
//! A node has some time to come back before the condition turns False. So a restart of the operator, of the daemon
//! or of a load balancer writes nothing.

use std::time::Duration;

use crate::{
    controller::conditions::ConditionUpdate,
    edge::{
        hub::Synced,
        protocol::{Cause, SyncState},
    },
};

/// A node pauses for up to 10 s between attempts, and an attempt may take as long again.
pub const RECONNECT: Duration = Duration::from_secs(30);
const DAEMON_RESTART: Duration = Duration::from_secs(10);
/// Lets a daemon that starts with its Node connect first.
const FIRST_CONTACT: Duration = Duration::from_secs(2);
/// The time that an administrator has to stop the daemon of a node that is no longer selected.
pub const SWITCHING_BACK: Duration = Duration::from_secs(120);

pub const REFUSED: &str = "Refused";
const NEVER_CONNECTED: &str = "NeverConnected";
const DAEMON_STOPPED: &str = "DaemonStopped";
const CONNECTION_CLOSED: &str = "ConnectionClosed";
const LINK_LOST: &str = "LinkLost";
const BAD_CREDENTIAL: &str = "The hub does not accept the node's credential, which has expired, was revoked or does not \
                              match --node-name. See `journalctl -u moorline-edge` on the node.";
const AWAITS_RESTORE: &str = "No EdgeSync selects the node. It keeps its copy, since the EdgeSync or the node's labels \
                              may not have been restored yet. Restore them. If the node is to leave the edge, stop \
                              `moorline edge` and remove its state folder.";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    Selected,
    NotSelected,
    /// An EdgeSync cannot be read, or there is none, as during a restore.
    Unknown,
}

/// What the replicas know of a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Observed {
    Connected(SyncState),
    Absent(Cause),
}

#[derive(Clone, Copy)]
pub struct Facts {
    pub selection: Selection,
    pub observed: Observed,
    /// For how long `observed` has been the same.
    pub observed_for: Duration,
    /// For how long this leader has not seen the node in sync.
    pub out_of_sync_for: Duration,
    /// What is left of [`SWITCHING_BACK`].
    pub switching_back: Duration,
    /// An operator that wrote no conditions had sessions, so a node without a condition may have had one too.
    pub is_upgrade: bool,
    pub has_hub_url: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Keep,
    Wait(Duration),
    Set(ConditionUpdate),
    Remove,
}

pub fn plan(present: Option<&Synced>, facts: Facts) -> Step {
    if facts.selection != Selection::Selected
        && let Some(step) = plan_unselected(present, facts)
    {
        return step;
    }
    let Some((verdict, patience)) = verdict(present, facts) else { return Step::Keep };
    // A node that is already known to be out of sync gets another reason only when that reason has lasted.
    let lasted =
        if present.is_some_and(|present| !present.is_true) { facts.observed_for } else { facts.out_of_sync_for };
    if lasted < patience { Step::Wait(patience - lasted) } else { Step::Set(verdict) }
}

/// `None` if the node is to be treated as selected.
fn plan_unselected(present: Option<&Synced>, facts: Facts) -> Option<Step> {
    let was_refused = present.is_some_and(|present| present.reason == REFUSED);
    let awaited_restore =
        facts.selection == Selection::Unknown && present.is_some_and(|present| present.message == AWAITS_RESTORE);
    Some(match facts.observed {
        Observed::Absent(Cause::AwaitingRestore) => Step::Set(ConditionUpdate::new_false(REFUSED, AWAITS_RESTORE)),
        _ if present.is_some() && !was_refused && facts.selection == Selection::NotSelected => Step::Remove,
        Observed::Absent(Cause::NotSelected) if !facts.switching_back.is_zero() => Step::Wait(facts.switching_back),
        Observed::Absent(Cause::NotSelected) => Step::Set(ConditionUpdate::new_false(
            REFUSED,
            "The node runs `moorline edge`, but no EdgeSync selects it, so its kube-proxy and CoreDNS get no Services. \
             Label the node, apply an EdgeSync, or stop the service.",
        )),
        _ if present.is_none() => Step::Keep,
        // It was an edge node before the restore, and has not been stopped on purpose.
        Observed::Absent(cause) if awaited_restore && cause != Cause::Stopped => return None,
        Observed::Absent(_) if was_refused && facts.observed_for < RECONNECT => {
            Step::Wait(RECONNECT - facts.observed_for)
        }
        Observed::Absent(_) if was_refused => Step::Remove,
        _ => return None,
    })
}

/// What to say of a selected node, and how long its state must last first. `None` if nothing new is known.
fn verdict(present: Option<&Synced>, facts: Facts) -> Option<(ConditionUpdate, Duration)> {
    let link_lost =
        "The node no longer reaches the hub. Check its uplink and its power, then `journalctl -u moorline-edge`.";
    let (reason, message, patience) = match facts.observed {
        Observed::Connected(SyncState::InSync) => {
            return Some((
                ConditionUpdate::new_true("InSync", "The node has stored all that the hub has for it."),
                Duration::ZERO,
            ));
        }
        Observed::Connected(SyncState::Syncing) => {
            ("Syncing", "The node is receiving its copy. If that lasts, check its uplink.", RECONNECT)
        }
        Observed::Connected(SyncState::Behind) => (
            "Behind",
            "The node has lacked a change for more than 10 seconds. Check its uplink, and Ready in `kubectl get edgesync`.",
            Duration::ZERO,
        ),
        Observed::Connected(SyncState::StoreFailed) => {
            ("StoreFailed", "The node cannot write all of its copy to its disk. Free some space there.", Duration::ZERO)
        }
        Observed::Absent(Cause::Stopped) => (
            DAEMON_STOPPED,
            "`moorline edge` has stopped on the node. See `systemctl status moorline-edge` there, and start it.",
            DAEMON_RESTART,
        ),
        Observed::Absent(Cause::Closed) => (
            CONNECTION_CLOSED,
            "The connection was closed with no goodbye: `moorline edge` was killed, or a router or load balancer dropped \
             the link. See `systemctl status moorline-edge` on the node, and check its uplink.",
            DAEMON_RESTART,
        ),
        // The silence has lasted for 25 s already.
        Observed::Absent(Cause::Silent) => (LINK_LOST, link_lost, FIRST_CONTACT),
        Observed::Absent(Cause::Credential) => (REFUSED, BAD_CREDENTIAL, DAEMON_RESTART),
        Observed::Absent(Cause::HubNotReady) => (
            REFUSED,
            "The hub cannot serve the node, since it cannot read all that the node needs. See Ready in \
             `kubectl get edgesync`, and the operator's log.",
            RECONNECT,
        ),
        Observed::Absent(cause @ (Cause::Unknown | Cause::NotSelected | Cause::AwaitingRestore)) => match present {
            Some(present) if has_lasting_cause(present) => return None,
            Some(present) if present.reason != NEVER_CONNECTED => (LINK_LOST, link_lost, RECONNECT),
            _ => {
                let message = if facts.has_hub_url {
                    "The hub has no record of a session with this node. Start `moorline edge` on it, and check that it \
                     reaches the hub's address."
                } else {
                    "The hub has no record of a session with this node. Set spec.edge.hubURLs in the MoorlineConfig or \
                     pass --hub, and start `moorline edge` on the node."
                };
                let is_expected = cause != Cause::Unknown || (facts.is_upgrade && present.is_none());
                (NEVER_CONNECTED, message, if is_expected { RECONNECT } else { FIRST_CONTACT })
            }
        },
    };
    Some((ConditionUpdate::new_false(reason, message), patience))
}

/// Whether the condition already explains why nothing is heard from the node.
fn has_lasting_cause(present: &Synced) -> bool {
    let is_explained = [DAEMON_STOPPED, CONNECTION_CLOSED, LINK_LOST].contains(&&*present.reason);
    !present.is_true && (is_explained || present.message == BAD_CREDENTIAL)
}

#[cfg(test)]
mod tests {
    use super::{Observed::*, Selection::*, *};

    /// `present` is a reason, or empty for no condition. Gives the new reason, or the name of the step.
    fn outcome(present: &str, selection: Selection, observed: Observed, seconds: u64) -> &'static str {
        let (reason, message) = if present == AWAITS_RESTORE { (REFUSED, present) } else { (present, "") };
        let condition =
            Synced { is_true: present == "InSync", reason: reason.into(), message: message.into(), since: None };
        let lasted = Duration::from_secs(seconds);
        let facts = Facts {
            selection,
            observed,
            observed_for: lasted,
            out_of_sync_for: lasted,
            switching_back: SWITCHING_BACK.saturating_sub(lasted),
            is_upgrade: false,
            has_hub_url: true,
        };
        match plan((!present.is_empty()).then_some(&condition), facts) {
            Step::Keep => "keep",
            Step::Wait(_) => "wait",
            Step::Remove => "remove",
            Step::Set(verdict) => verdict.reason,
        }
    }

    #[test]
    fn a_selected_node_gets_its_cause_once_that_has_lasted() {
        for (present, observed, seconds, expected) in [
            ("", Absent(Cause::Unknown), 2, "NeverConnected"),
            ("", Absent(Cause::NotSelected), 12, "wait"),
            ("InSync", Absent(Cause::Unknown), 29, "wait"),
            ("InSync", Absent(Cause::Unknown), 30, "LinkLost"),
            ("InSync", Absent(Cause::HubNotReady), 29, "wait"),
            ("InSync", Absent(Cause::HubNotReady), 30, "Refused"),
            ("InSync", Absent(Cause::Stopped), 9, "wait"),
            ("InSync", Absent(Cause::Stopped), 10, "DaemonStopped"),
            ("InSync", Absent(Cause::Silent), 2, "LinkLost"),
            ("InSync", Absent(Cause::Credential), 10, "Refused"),
            ("InSync", Connected(SyncState::Syncing), 5, "wait"),
            ("InSync", Connected(SyncState::Behind), 0, "Behind"),
            ("DaemonStopped", Absent(Cause::Unknown), 999, "keep"),
            ("DaemonStopped", Connected(SyncState::InSync), 0, "InSync"),
            ("Behind", Absent(Cause::Unknown), 30, "LinkLost"),
        ] {
            assert_eq!(outcome(present, Selected, observed, seconds), expected, "{present} {observed:?} {seconds}");
        }
    }

    #[test]
    fn an_unselected_node_has_the_condition_only_while_it_calls() {
        for (present, selection, observed, seconds, expected) in [
            ("", NotSelected, Absent(Cause::Unknown), 999, "keep"),
            ("InSync", NotSelected, Absent(Cause::NotSelected), 0, "remove"),
            ("", NotSelected, Absent(Cause::NotSelected), 119, "wait"),
            ("", NotSelected, Absent(Cause::NotSelected), 120, "Refused"),
            ("InSync", NotSelected, Absent(Cause::AwaitingRestore), 0, "Refused"),
            ("Refused", NotSelected, Absent(Cause::Unknown), 29, "wait"),
            ("Refused", NotSelected, Absent(Cause::Unknown), 30, "remove"),
            ("LinkLost", Unknown, Absent(Cause::Unknown), 999, "keep"),
            (AWAITS_RESTORE, Unknown, Absent(Cause::Unknown), 30, "LinkLost"),
            (AWAITS_RESTORE, Unknown, Absent(Cause::Stopped), 30, "remove"),
            ("InSync", Unknown, Absent(Cause::Unknown), 30, "LinkLost"),
        ] {
            assert_eq!(outcome(present, selection, observed, seconds), expected, "{present} {observed:?} {seconds}");
        }
    }
}
