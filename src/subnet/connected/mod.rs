//! A SubnetLease's condition `Connected`: the node's agent is alive, has no fault and reaches its peers.

mod liveness;
mod reachability;

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Taint, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};

use super::{
    allocator::{peer_index::announced_addresses, plan::Planner},
    connected::liveness::Evidence,
};
use crate::{
    controller::{
        conditions,
        conditions::{BAD_ANNOUNCEMENT, CONNECTED, ConditionUpdate, NO_AGENT, PEERS_DOWN},
    },
    k8s::{
        selector::Selector,
        view::{Node, SubnetLease},
    },
    util::text::clipped,
    wellknown::agent_report::{AgentReport, PROBE_ERROR, ReportedFault},
};

pub const AGENT_DOWN: &str = "AgentDown";
pub const PEERS_SKIPPED: &str = "PeersSkipped";
pub const PEERS_UNREACHABLE: &str = "PeersUnreachable";
const STARTING: &str = "Starting";
/// A kubelet turns Ready only some time after the agent has written its CNI list.
const JOIN_GRACE: Duration = Duration::from_secs(60);
const MAX_MESSAGE_BYTES: usize = 2048;
/// Reasons label a metric, so a node cannot make up its own.
const AGENT_FAULTS: [&str; 9] = [
    "NoSubnet",
    "LeaseNotReady",
    "NoUplink",
    "MtuTooSmall",
    "KernelError",
    "RulesError",
    "SysctlError",
    "FileError",
    "PluginMissing",
];

/// The other conditions of the same status.
pub struct Siblings<'a> {
    pub ready: &'a ConditionUpdate,
    pub announced: &'a ConditionUpdate,
    pub expired: &'a ConditionUpdate,
}

#[derive(Default)]
pub struct Connectivity {
    pub condition: Option<Condition>,
    pub heartbeat_requested_since: Option<Time>,
    /// When time alone will change it.
    pub again: Option<Duration>,
}

enum State {
    Known(ConditionUpdate),
    Unknown(&'static str, String),
}

fn fault_verdict(ReportedFault { reason, message }: &ReportedFault) -> ConditionUpdate {
    let reason = AGENT_FAULTS.into_iter().find(|known| known == reason).unwrap_or("AgentFault");
    ConditionUpdate::new_false(reason, format!("The agent reports: {message}."))
}

fn agent_down(cause: &str) -> State {
    let remedy = "Check that the machine is up, and read its agent's log. \
                  If the node is to have no agent any more, run `moorline agent --cleanup` on it.";
    State::Known(ConditionUpdate::new_false(AGENT_DOWN, format!("{cause} {remedy}")))
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let is_any_or = |field: &Option<String>, value: &str| field.as_deref().is_none_or(|own| ["", value].contains(&own));
    let matches_value = toleration.operator.as_deref() == Some("Exists")
        || toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    is_any_or(&toleration.key, &taint.key) && is_any_or(&toleration.effect, &taint.effect) && matches_value
}

impl Planner<'_> {
    pub fn connectivity(&self, lease: &SubnetLease, siblings: &Siblings) -> Connectivity {
        let mut result = Connectivity::default();
        let Some(node) = self.entry.node.as_deref() else { return result };
        let state = if node.agent_report.is_some() || node.has_agent_condition {
            Some(self.state_with_agent(node, lease, siblings, &mut result))
        } else {
            self.state_without_agent(node, siblings)
        };
        result.condition = state.map(|state| self.condition(lease, state));
        result
    }

    fn condition(&self, lease: &SubnetLease, state: State) -> Condition {
        let (status, reason, message) = match state {
            State::Known(ConditionUpdate { is_true, reason, message }) => {
                (if is_true { "True" } else { "False" }, reason, message)
            }
            State::Unknown(reason, message) => ("Unknown", reason, message),
        };
        let unchanged = conditions::find(&lease.status.conditions, CONNECTED).filter(|old| old.status == status);
        Condition {
            type_: CONNECTED.into(),
            status: status.into(),
            reason: reason.into(),
            message: clipped(&message, MAX_MESSAGE_BYTES),
            observed_generation: Some(lease.meta.generation),
            last_transition_time: unchanged
                .map_or_else(|| conditions::stored(self.now), |old| old.last_transition_time.clone()),
        }
    }

    /// Whether the agents' DaemonSet selects the node.
    fn should_have_agent(&self, node: &Node) -> bool {
        let agent = &self.settings.agent;
        agent.enabled
            && node.labels.get("kubernetes.io/os").is_none_or(|os| os == "linux")
            && Selector::new(Some(&agent.node_selector)).is_ok_and(|selector| selector.matches(&node.labels))
            && node.taints.iter().all(|taint| agent.tolerations.iter().any(|toleration| tolerates(toleration, taint)))
    }

    fn state_without_agent(&self, node: &Node, siblings: &Siblings) -> Option<State> {
        let runs_flannel = siblings.announced.is_true && node.ready;
        if runs_flannel && let Some(problem) = self.shared_address(node).or_else(|| self.blame_by_others()) {
            return Some(State::Known(problem));
        }
        if !self.should_have_agent(node) {
            return None;
        }
        if runs_flannel {
            return Some(self.state_seen_by_peers("flannel serves this node until its agent starts"));
        }
        let message = "The node should run an agent, but none has started. Look for its pod with `kubectl get pods -A \
                       -l app.kubernetes.io/component=agent -o wide`, or leave the node out of agent.nodeSelector.";
        Some(State::Known(ConditionUpdate::new_false(NO_AGENT, message)))
    }

    /// Also sets the request for heartbeats and the timer in `result`.
    fn state_with_agent(
        &self,
        node: &Node,
        lease: &SubnetLease,
        siblings: &Siblings,
        result: &mut Connectivity,
    ) -> State {
        // A fault comes first, since it may be what keeps the Node from being Ready.
        if !node.ready && node.agent_fault.is_none() {
            let grace_left = node.created.checked_add(JOIN_GRACE).map(|end| end.duration_since(self.now));
            if let Ok(left) = grace_left
                && left.is_positive()
                && ["", NO_AGENT, STARTING].contains(&self.entry.connected_reason())
            {
                result.again = Some(left.unsigned_abs());
                return State::Unknown(STARTING, "The node has just joined, and is not Ready yet.".into());
            }
            return agent_down("The Node is not Ready.");
        }
        if siblings.expired.is_true {
            return agent_down("The agent has stopped renewing its claim.");
        }
        let problem = self.own_problem(node, siblings).map(State::Known);
        let Some(report) = &node.agent_report else {
            let problem = problem.or_else(|| self.blame_by_others().map(State::Known));
            return problem.unwrap_or_else(|| self.state_seen_by_peers("Its agent is too old to report its health"));
        };
        let state = problem.unwrap_or_else(|| self.state_by_report(report));
        if self.entry.own_claims().next().is_none() {
            return state;
        }

        let is_true = matches!(&state, State::Known(verdict) if verdict.is_true);
        let is_false = matches!(&state, State::Known(verdict) if !verdict.is_true);
        let is_unconfirmed = report.peers.as_ref().is_none_or(|own| !own.watched || self.has_unconfirmed_loss(own));
        // A node that shows a problem anyway is not asked, or a blocked port would make every agent send heartbeats.
        let is_in_doubt = self.is_reached_without_agent() || (is_unconfirmed && !is_false);
        let needs_proof = is_true && !conditions::is_true(&lease.status.conditions, CONNECTED);
        let evidence = Evidence {
            last_write: self.entry.agent_last_wrote,
            term_started: self.ledger.term_started,
            has_stopped: self.entry.own_claims().any(|claim| claim.is_released),
            was_down: self.entry.connected_reason() == AGENT_DOWN,
            requested_since: lease.status.heartbeat_requested_since.as_ref().map(|time| time.0),
        };
        let liveness = evidence.judge(is_in_doubt, needs_proof, self.now);
        (result.heartbeat_requested_since, result.again) = (liveness.requested_since, liveness.again);
        if liveness.is_down && evidence.has_stopped {
            agent_down("The agent was stopped, and has not started again.")
        } else if liveness.is_down {
            agent_down("The agent does not answer the operator's request to renew its claim.")
        } else if needs_proof && !liveness.is_proven {
            State::Unknown("AwaitingAgent", "The operator waits for the agent to renew its claim.".into())
        } else {
            state
        }
    }

    fn own_problem(&self, node: &Node, siblings: &Siblings) -> Option<ConditionUpdate> {
        if let Some(fault) = &node.agent_fault {
            return Some(fault_verdict(fault));
        }
        if !siblings.ready.is_true {
            let message = format!("No peer routes to a lease that is not Ready. {}", siblings.ready.message);
            return Some(ConditionUpdate::new_false("LeaseNotReady", message));
        }
        if siblings.announced.reason == BAD_ANNOUNCEMENT {
            return Some(siblings.announced.clone());
        }
        if !siblings.announced.is_true {
            let message = "The Node has lost its agent's annotations, so no peer routes to it. Start the agent again.";
            return Some(ConditionUpdate::new_false(NO_AGENT, message));
        }
        self.shared_address(node)
    }

    fn shared_address(&self, node: &Node) -> Option<ConditionUpdate> {
        announced_addresses(node).into_iter().find_map(|address| {
            let other = self.ledger.peers.announcers.get(&address).find(|other| *other != self.name)?;
            let message = format!(
                "This node and {other} both announce the address {address}, so peers cannot tell them apart. Set \
                 spec.network.agent.iface or agent.ifaces in the MoorlineConfig to an interface on which each node \
                 has an address of its own."
            );
            Some(ConditionUpdate::new_false("SharedAddress", message))
        })
    }

    fn state_by_report(&self, report: &AgentReport) -> State {
        if let Some(problem) = report.peers.as_ref().and_then(|own| self.blame_by_own_report(own)) {
            return State::Known(problem);
        }
        match (&report.fault, &report.peers) {
            (Some(fault), _) if fault.reason == PROBE_ERROR => {
                State::Unknown(PROBE_ERROR, fault_verdict(fault).message)
            }
            (Some(fault), _) => State::Known(fault_verdict(fault)),
            (None, None) => State::Unknown(STARTING, "The agent has started, and is probing its peers.".into()),
            (None, Some(own)) if own.reaches_any || own.names().next().is_none() => State::Known(
                ConditionUpdate::new_true(CONNECTED, "The agent runs, has no fault, and reaches its peers."),
            ),
            (None, Some(_)) => {
                let message = "Every peer that the agent probes has a problem of its own. Fix those nodes first.";
                State::Unknown(PEERS_DOWN, message.into())
            }
        }
    }

    /// For a node that cannot speak for itself, for the given cause.
    fn state_seen_by_peers(&self, cause: &str) -> State {
        if self.is_reached_without_agent() {
            return State::Known(ConditionUpdate::new_true(
                "ReachedByPeers",
                format!("Peers reach this node. {cause}."),
            ));
        }
        let remedy = "That is expected during an upgrade or a migration, and ends when this release's agent runs here.";
        State::Unknown("NotProbed", format!("No peer probes this node. {cause}. {remedy}"))
    }
}
