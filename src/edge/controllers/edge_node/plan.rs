//! Plans a Node's condition `MoorlineEdgeSynced`.
//!
//! A node gets a grace period to come back before the condition turns False. So a restart of the operator, of the
//! daemon or of a load balancer causes no write.

use std::time::Duration;

use crate::{
    api::reasons::edge::EdgeNodeReason as Reason,
    controller::conditions::ConditionUpdate,
    edge::{
        hub::SyncedCondition,
        protocol::{Cause, SyncState},
        spec::Selection,
        status::connectivity::Connectivity::{self, Absent, Connected},
    },
};

/// A node waits for up to 10 s between attempts to connect, and an attempt may take as long again.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);
const RESTART_GRACE: Duration = Duration::from_secs(10);
/// Long enough for a daemon that starts together with its Node to connect.
const SHORT_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Observed {
    pub selection: Selection,
    pub connectivity: Connectivity,
    /// For how long `connectivity` has been the same.
    pub unchanged_for: Duration,
    /// For how long this leader has not seen the node in sync.
    pub out_of_sync_for: Duration,
    /// What is left of [`DESELECTION_GRACE`].
    pub deselection_grace: Duration,
    /// The previous operator had sessions but wrote no conditions, so a node without one may have been connected.
    pub is_upgrade: bool,
    pub has_hub_url: bool,
}

/// Why the hub refuses a node. All of these have the reason `Refused`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum RefusedFor {
    BadCredential,
    ExpiredCertificate,
    AwaitingRestore,
    NotSelected,
    HubNotReady,
}

impl RefusedFor {
    const ALL: [Self; 5] =
        [Self::BadCredential, Self::ExpiredCertificate, Self::AwaitingRestore, Self::NotSelected, Self::HubNotReady];

    /// A Node's condition has no other field that could carry the variant to the next leader, so these messages are
    /// a stored format.
    fn message(self) -> &'static str {
        match self {
            Self::BadCredential => {
                "The hub does not accept the node's credential, which has expired, was revoked or does not match \
                 --node-name. See `journalctl -u moorline-edge` on the node."
            }
            Self::ExpiredCertificate => {
                "The node's certificate has expired. Make a bootstrap token with `kubeadm token create`, and run \
                 `moorline edge renew` with it on the node."
            }
            Self::AwaitingRestore => {
                "No EdgeSync selects the node. It keeps its copy, since the EdgeSync or the node's labels may not have \
                 been restored yet. Restore them. If the node is to leave the edge, stop `moorline edge` and remove \
                 its state folder."
            }
            Self::NotSelected => {
                "The node runs `moorline edge`, but no EdgeSync selects it, so it cannot run offline, and without its \
                 label its pods have no DNS server. Label the node, apply an EdgeSync, or run `moorline edge disable`."
            }
            Self::HubNotReady => {
                "The hub cannot serve the node, since it cannot read all that the node needs. See Ready in \
                 `kubectl get edgesync`, and the operator's log."
            }
        }
    }

    fn condition(self) -> ConditionUpdate<Reason> {
        ConditionUpdate::new_false(Reason::Refused, self.message())
    }
}

/// The condition that a Node has, parsed into types. A text that this release does not know gives `None`.
#[derive(Clone, Copy, Debug)]
pub struct CurrentCondition {
    is_true: bool,
    reason: Option<Reason>,
    refused_for: Option<RefusedFor>,
}

impl CurrentCondition {
    pub fn parse(stored: &SyncedCondition) -> Self {
        let refused_for = RefusedFor::ALL.into_iter().find(|cause| cause.message() == stored.message);
        Self { is_true: stored.is_true, reason: stored.reason.parse().ok(), refused_for }
    }

    /// Whether the condition already says why nothing is heard from the node.
    fn explains_silence(self) -> bool {
        let is_down = matches!(self.reason, Some(Reason::DaemonStopped | Reason::ConnectionClosed | Reason::LinkLost));
        let is_locked_out =
            matches!(self.refused_for, Some(RefusedFor::BadCredential | RefusedFor::ExpiredCertificate));
        !self.is_true && (is_down || is_locked_out)
    }
}

#[derive(Debug, PartialEq)]
pub enum Plan {
    Keep,
    /// Keep the condition until a grace period has passed.
    Wait(Duration),
    Set(ConditionUpdate<Reason>),
    Remove,
}

pub fn plan(current: Option<CurrentCondition>, observed: Observed) -> Plan {
    match observed.selection {
        Selection::Selected => plan_selected(current, observed),
        Selection::NotSelected | Selection::Unknown => plan_unselected(current, observed),
    }
}

fn plan_selected(current: Option<CurrentCondition>, observed: Observed) -> Plan {
    let Some((condition, grace)) = diagnose(current, observed) else { return Plan::Keep };
    // A condition that is already False gets another reason only once that reason has lasted.
    let is_false = current.is_some_and(|current| !current.is_true);
    let elapsed = if is_false { observed.unchanged_for } else { observed.out_of_sync_for };
    if elapsed < grace { Plan::Wait(grace - elapsed) } else { Plan::Set(condition) }
}

fn plan_unselected(current: Option<CurrentCondition>, observed: Observed) -> Plan {
    let is_refused = current.is_some_and(|current| current.reason == Some(Reason::Refused));
    let is_deselected = observed.selection == Selection::NotSelected && current.is_some() && !is_refused;
    let awaits_restore = observed.selection == Selection::Unknown
        && current.is_some_and(|current| current.refused_for == Some(RefusedFor::AwaitingRestore));
    match observed.connectivity {
        Absent(Cause::AwaitingRestore) => Plan::Set(RefusedFor::AwaitingRestore.condition()),
        _ if is_deselected => Plan::Remove,
        Absent(Cause::NotSelected) if !observed.deselection_grace.is_zero() => Plan::Wait(observed.deselection_grace),
        Absent(Cause::NotSelected) => Plan::Set(RefusedFor::NotSelected.condition()),
        _ if current.is_none() => Plan::Keep,
        // The node was an edge node before the restore, and nobody has stopped its daemon.
        Absent(cause) if awaits_restore && cause != Cause::Stopped => plan_selected(current, observed),
        Absent(_) if is_refused && observed.unchanged_for < RECONNECT_GRACE => {
            Plan::Wait(RECONNECT_GRACE - observed.unchanged_for)
        }
        Absent(_) if is_refused => Plan::Remove,
        _ => plan_selected(current, observed),
    }
}

/// The condition of a selected node, and the grace period before it is set. `None` if nothing new is known.
fn diagnose(current: Option<CurrentCondition>, observed: Observed) -> Option<(ConditionUpdate<Reason>, Duration)> {
    let link_lost =
        "The node no longer reaches the hub. Check its uplink and its power, then `journalctl -u moorline-edge`.";
    let (reason, message, grace) = match observed.connectivity {
        Connected(SyncState::InSync) => {
            (Reason::InSync, "The node has stored all that the hub has for it.", Duration::ZERO)
        }
        Connected(SyncState::Syncing) => {
            (Reason::Syncing, "The node is receiving its copy. If that lasts, check its uplink.", RECONNECT_GRACE)
        }
        Connected(SyncState::Behind) => (
            Reason::Behind,
            "The node has been missing a change for more than 10 seconds. Check its uplink, and Ready in \
             `kubectl get edgesync`.",
            Duration::ZERO,
        ),
        Connected(SyncState::StoreFailed) => (
            Reason::StoreFailed,
            "The node cannot write all of its copy to its disk. Free some space there.",
            Duration::ZERO,
        ),
        Absent(Cause::Stopped) => (
            Reason::DaemonStopped,
            "`moorline edge` has stopped on the node. See `systemctl status moorline-edge` there, and start it.",
            RESTART_GRACE,
        ),
        Absent(Cause::Closed) => (
            Reason::ConnectionClosed,
            "The connection closed unexpectedly: `moorline edge` was killed, or a router or load balancer dropped the \
             link. See `systemctl status moorline-edge` on the node, and check its uplink.",
            RESTART_GRACE,
        ),
        // The hub has already waited out the read timeout.
        Absent(Cause::Silent) => (Reason::LinkLost, link_lost, SHORT_GRACE),
        Absent(Cause::Credential) => return Some((RefusedFor::BadCredential.condition(), RESTART_GRACE)),
        Absent(Cause::CertificateExpired) => return Some((RefusedFor::ExpiredCertificate.condition(), RESTART_GRACE)),
        Absent(Cause::HubNotReady) => return Some((RefusedFor::HubNotReady.condition(), RECONNECT_GRACE)),
        Absent(cause @ (Cause::Unknown | Cause::NotSelected | Cause::AwaitingRestore)) => match current {
            Some(current) if current.explains_silence() => return None,
            Some(current) if current.reason != Some(Reason::NeverConnected) => {
                (Reason::LinkLost, link_lost, RECONNECT_GRACE)
            }
            _ => {
                let message = if observed.has_hub_url {
                    "The hub has no record of a session with this node. Start `moorline edge` on it, and check that it \
                     reaches the hub's address."
                } else {
                    "The hub has no record of a session with this node. Set spec.edge.hubURLs in the MoorlineConfig or \
                     pass --hub, and start `moorline edge` on the node."
                };
                let may_be_reconnecting = cause != Cause::Unknown || (observed.is_upgrade && current.is_none());
                (Reason::NeverConnected, message, if may_be_reconnecting { RECONNECT_GRACE } else { SHORT_GRACE })
            }
        },
    };
    Some((ConditionUpdate { is_true: reason == Reason::InSync, reason, message: message.into() }, grace))
}

#[cfg(test)]
mod tests {
    use super::{Selection::*, *};
    use crate::edge::status::history::DESELECTION_GRACE;

    /// The messages with which a running cluster's Nodes may already be marked.
    const BAD_CREDENTIAL: &str = "The hub does not accept the node's credential, which has expired, was revoked or \
                                  does not match --node-name. See `journalctl -u moorline-edge` on the node.";
    const AWAITS_RESTORE: &str = "No EdgeSync selects the node. It keeps its copy, since the EdgeSync or the node's \
                                  labels may not have been restored yet. Restore them. If the node is to leave the \
                                  edge, stop `moorline edge` and remove its state folder.";

    /// `current` is a reason, the message of a refusal, or empty for no condition. Returns the new reason, or else
    /// the name of the plan.
    fn outcome(current: &str, selection: Selection, connectivity: Connectivity, seconds: u64) -> &'static str {
        let (reason, message) = if current.contains(' ') { ("Refused", current) } else { (current, "") };
        let is_true = current == "InSync";
        let stored = SyncedCondition { is_true, reason: reason.into(), message: message.into(), since: None };
        let elapsed = Duration::from_secs(seconds);
        let observed = Observed {
            selection,
            connectivity,
            unchanged_for: elapsed,
            out_of_sync_for: elapsed,
            deselection_grace: DESELECTION_GRACE.saturating_sub(elapsed),
            is_upgrade: false,
            has_hub_url: true,
        };
        match plan((!current.is_empty()).then(|| CurrentCondition::parse(&stored)), observed) {
            Plan::Keep => "keep",
            Plan::Wait(_) => "wait",
            Plan::Remove => "remove",
            Plan::Set(condition) => condition.reason.into(),
        }
    }

    #[test]
    fn a_selected_node_gets_a_reason_after_its_grace() {
        for (current, connectivity, seconds, expected) in [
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
            (BAD_CREDENTIAL, Absent(Cause::Unknown), 999, "keep"),
            ("FromALaterRelease", Absent(Cause::Unknown), 30, "LinkLost"),
        ] {
            let outcome = outcome(current, Selected, connectivity, seconds);
            assert_eq!(outcome, expected, "{current} {connectivity:?} {seconds}");
        }
    }

    #[test]
    fn an_unselected_node_has_the_condition_only_while_it_dials() {
        for (current, selection, connectivity, seconds, expected) in [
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
            let outcome = outcome(current, selection, connectivity, seconds);
            assert_eq!(outcome, expected, "{current} {connectivity:?} {seconds}");
        }
    }
}
