//! Computes a SubnetLease's `Connected` condition: the node's agent is alive, has no fault and reaches its peers.
//!
//! Each agent probes some of its peers, and reports the results in an annotation of its own Node. [`reachability`]
//! compares those reports, and [`liveness`] decides whether the agent that wrote a report still runs.

mod liveness;
mod reachability;

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Taint, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use liveness::Evidence;

use super::{
    LeaseCondition,
    allocator::{Observed, announced_addresses},
    announcement,
};
use crate::{
    api::reasons::{agent::AgentReason, subnet::LeaseReason},
    controller::conditions::{self, CONNECTED},
    k8s::{
        selector::Selector,
        view::{Node, SubnetLease},
    },
    settings::NetworkSettings,
    util::text::clipped,
    wellknown::agent_report::{AgentReport, ReportedFault},
};

/// How long a new Node may be not Ready. Its kubelet turns Ready only some time after the agent has configured CNI.
const JOIN_GRACE: Duration = Duration::from_secs(60);
const MAX_MESSAGE_BYTES: usize = 2048;

/// The conditions that will be written in the same status as `Connected`.
pub struct OtherConditions<'a> {
    pub ready: &'a LeaseCondition,
    pub announced: &'a LeaseCondition,
    pub expired: &'a LeaseCondition,
}

#[derive(Default)]
pub struct Connectivity {
    /// `None` if there is no Node, or if the node has never had an agent and is not meant to have one.
    pub condition: Option<Condition>,
    pub heartbeat_requested_since: Option<Time>,
    /// When the passing of time alone will change the result.
    pub requeue_after: Option<Duration>,
}

/// The condition's status, with its reason and message. Unlike our other conditions, it can be unknown.
enum State {
    True(LeaseReason, String),
    False(LeaseReason, String),
    Unknown(LeaseReason, String),
}

pub fn evaluate(observed: &Observed, lease: &SubnetLease, others: &OtherConditions) -> Connectivity {
    let mut connectivity = Connectivity::default();
    let Some(node) = observed.entry.node.as_deref() else { return connectivity };
    let state = if node.agent_report.is_some() || node.has_agent_condition {
        Some(state_with_agent(observed, node, others, &mut connectivity))
    } else {
        state_without_agent(observed, node, others)
    };
    connectivity.condition = state.map(|state| to_condition(observed, lease, state));
    connectivity
}

fn to_condition(observed: &Observed, lease: &SubnetLease, state: State) -> Condition {
    let (status, reason, message) = match state {
        State::True(reason, message) => ("True", reason, message),
        State::False(reason, message) => ("False", reason, message),
        State::Unknown(reason, message) => ("Unknown", reason, message),
    };
    let last_transition_time = match conditions::find(&lease.status.conditions, CONNECTED) {
        Some(previous) if previous.status == status => previous.last_transition_time.clone(),
        _ => conditions::stored(observed.now),
    };
    Condition {
        type_: CONNECTED.into(),
        status: status.into(),
        reason: <&str>::from(reason).into(),
        message: clipped(&message, MAX_MESSAGE_BYTES),
        observed_generation: Some(lease.meta.generation),
        last_transition_time,
    }
}

fn state_without_agent(observed: &Observed, node: &Node, others: &OtherConditions) -> Option<State> {
    let runs_flannel = others.announced.is_true && node.ready;
    if runs_flannel
        && let Some(problem) = shared_address(observed, node).or_else(|| reachability::problem_seen_by_peers(observed))
    {
        return Some(problem);
    }
    if !should_have_agent(observed.settings, node) {
        return None;
    }
    if runs_flannel {
        return Some(state_without_report(observed, "flannel serves this node until its agent starts"));
    }
    let message = "The node should run an agent, but none has started. Look for its pod with `kubectl get pods -A \
                   -l app.kubernetes.io/component=agent -o wide`, or leave the node out of agent.nodeSelector.";
    Some(State::False(LeaseReason::NoAgent, message.into()))
}

/// Whether the agents' DaemonSet would put a pod on the node.
fn should_have_agent(settings: &NetworkSettings, node: &Node) -> bool {
    let agent = &settings.agent;
    agent.enabled
        && node.labels.get("kubernetes.io/os").is_none_or(|os| os == "linux")
        && Selector::new(Some(&agent.node_selector)).is_ok_and(|selector| selector.matches(&node.labels))
        && node.taints.iter().all(|taint| agent.tolerations.iter().any(|toleration| tolerates(toleration, taint)))
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    // An empty key or effect matches every taint.
    let matches =
        |field: &Option<String>, value: &str| field.as_deref().is_none_or(|own| own.is_empty() || own == value);
    let matches_value = toleration.operator.as_deref() == Some("Exists")
        || toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    matches(&toleration.key, &taint.key) && matches(&toleration.effect, &taint.effect) && matches_value
}

/// Also sets the request for heartbeats and the requeue time in `connectivity`.
fn state_with_agent(
    observed: &Observed,
    node: &Node,
    others: &OtherConditions,
    connectivity: &mut Connectivity,
) -> State {
    // If the agent reports a fault, that fault is shown instead, because it may be why the Node is not Ready.
    if !node.ready && node.agent_fault.is_none() {
        connectivity.requeue_after = join_grace_left(observed, node);
        if connectivity.requeue_after.is_some() {
            return State::Unknown(LeaseReason::Starting, "The node has just joined, and is not Ready yet.".into());
        }
        return agent_down("The Node is not Ready.");
    }
    if others.expired.is_true {
        // If a wrong clock is the cause, the agent is alive, and would not renew again for hours.
        connectivity.heartbeat_requested_since = Some(liveness::request(stored_request(observed), observed.now));
        return agent_down("The agent has stopped renewing its claim.");
    }
    let local_problem = local_problem(observed, node, others);
    let Some(report) = &node.agent_report else {
        return local_problem
            .or_else(|| reachability::problem_seen_by_peers(observed))
            .unwrap_or_else(|| state_without_report(observed, "Its agent is too old to report its health"));
    };
    let state = local_problem.unwrap_or_else(|| state_from_report(observed, report));
    // A heartbeat is the renewal of a claim, so an agent with no claim cannot send one.
    if observed.entry.owned_claims().next().is_none() {
        return state;
    }
    check_liveness(observed, report, state, connectivity)
}

/// `None` once the grace is over, and for a node that has already got further than starting.
fn join_grace_left(observed: &Observed, node: &Node) -> Option<Duration> {
    let entry = observed.entry;
    let is_starting = conditions::find(entry.conditions(), CONNECTED).is_none()
        || matches!(entry.connected_reason(), Some(LeaseReason::NoAgent | LeaseReason::Starting));
    let time_left = node.created.checked_add(JOIN_GRACE).ok()?.duration_since(observed.now);
    (is_starting && time_left.is_positive()).then(|| time_left.unsigned_abs())
}

/// A report outlasts the agent that wrote it. So `state`, which follows from the report, holds only if the agent runs.
fn check_liveness(observed: &Observed, report: &AgentReport, state: State, connectivity: &mut Connectivity) -> State {
    let entry = observed.entry;
    let no_peer_confirms =
        report.peers.as_ref().is_none_or(|own| !own.watched || reachability::has_one_sided_loss(observed, own));
    // A node that shows a problem anyway is not asked, or one blocked port would make every agent send heartbeats.
    let shows_problem = matches!(state, State::False(..));
    let evidence = Evidence {
        is_in_doubt: reachability::only_kernel_answers(observed) || (no_peer_confirms && !shows_problem),
        is_turning_connected: matches!(state, State::True(..)) && !conditions::is_true(entry.conditions(), CONNECTED),
        has_stopped: entry.owned_claims().any(|claim| claim.agent_stopped),
        was_down: entry.connected_reason() == Some(LeaseReason::AgentDown),
        last_write: entry.agent_last_wrote,
        term_started: observed.index.term_started,
        requested_since: stored_request(observed).cloned(),
    };
    let liveness = evidence.evaluate(observed.now);
    connectivity.heartbeat_requested_since = liveness.requested_since;
    connectivity.requeue_after = liveness.requeue_after;
    if liveness.is_down && evidence.has_stopped {
        agent_down("The agent was stopped, and has not started again.")
    } else if liveness.is_down {
        agent_down("The agent does not answer the operator's request to renew its claim.")
    } else if evidence.is_turning_connected && !liveness.wrote_recently {
        State::Unknown(LeaseReason::AwaitingAgent, "The operator waits for the agent to renew its claim.".into())
    } else {
        state
    }
}

fn stored_request<'a>(observed: &'a Observed) -> Option<&'a Time> {
    observed.entry.lease.as_ref()?.status.heartbeat_requested_since.as_ref()
}

fn agent_down(cause: &str) -> State {
    let remedy = "Check that the machine is up, and read its agent's log. \
                  If the node should no longer have an agent, run `moorline agent --cleanup` on it.";
    State::False(LeaseReason::AgentDown, format!("{cause} {remedy}"))
}

/// A problem that shows on the node's own objects, without any probe.
fn local_problem(observed: &Observed, node: &Node, others: &OtherConditions) -> Option<State> {
    if let Some(fault) = &node.agent_fault {
        return Some(State::False(fault_reason(fault), fault_message(fault)));
    }
    if !others.ready.is_true {
        let message = format!("No peer routes to a lease that is not Ready. {}", others.ready.message);
        return Some(State::False(LeaseReason::LeaseNotReady, message));
    }
    if others.announced.reason == LeaseReason::BadAnnouncement {
        return Some(State::False(LeaseReason::BadAnnouncement, others.announced.message.clone()));
    }
    if !others.announced.is_true {
        let message = "The Node has lost its agent's annotations, so no peer routes to it. Restart the agent.";
        return Some(State::False(LeaseReason::NoAgent, message.into()));
    }
    shared_address(observed, node)
}

/// A reason becomes a metric label, so a node must not be able to invent one. An unknown reason becomes `AgentFault`.
fn fault_reason(fault: &ReportedFault) -> LeaseReason {
    match fault.reason.parse() {
        Ok(AgentReason::NoSubnet) => LeaseReason::NoSubnet,
        Ok(AgentReason::LeaseNotReady) => LeaseReason::LeaseNotReady,
        Ok(AgentReason::NoUplink) => LeaseReason::NoUplink,
        Ok(AgentReason::MtuTooSmall) => LeaseReason::MtuTooSmall,
        Ok(AgentReason::KernelError) => LeaseReason::KernelError,
        Ok(AgentReason::RulesError) => LeaseReason::RulesError,
        Ok(AgentReason::SysctlError) => LeaseReason::SysctlError,
        Ok(AgentReason::FileError) => LeaseReason::FileError,
        Ok(AgentReason::PluginMissing) => LeaseReason::PluginMissing,
        Ok(AgentReason::IsUp | AgentReason::ProbeError) | Err(_) => LeaseReason::AgentFault,
    }
}

fn fault_message(fault: &ReportedFault) -> String {
    format!("The agent reports: {}.", fault.message)
}

fn shared_address(observed: &Observed, node: &Node) -> Option<State> {
    announced_addresses(node).into_iter().find_map(|address| {
        let other = observed.index.peers.announcers.get(&address).find(|other| *other != observed.name)?;
        let message = if announcement::private_address(node, address.is_ipv4()).is_some() {
            format!(
                "This node and {other} both announce the router's address {address}. They reach each other at their \
                 private addresses, but nodes elsewhere reach only the one to which the router forwards the port. Set \
                 spec.network.backend in the MoorlineConfig to wireguard, which needs no port forward."
            )
        } else {
            format!(
                "This node and {other} both announce the address {address}, so peers cannot tell them apart. Set \
                 spec.network.agent.iface or agent.ifaces in the MoorlineConfig to an interface on which each node \
                 has an address of its own. For sites behind NAT, set spec.network.backend to wireguard."
            )
        };
        Some(State::False(LeaseReason::SharedAddress, message))
    })
}

fn state_from_report(observed: &Observed, report: &AgentReport) -> State {
    if let Some(problem) = report.peers.as_ref().and_then(|own| reachability::problem_in_own_report(observed, own)) {
        return problem;
    }
    if let Some(fault) = &report.fault {
        // An agent that cannot probe may still have a working network.
        if fault.reason.parse() == Ok(AgentReason::ProbeError) {
            return State::Unknown(LeaseReason::ProbeError, fault_message(fault));
        }
        return State::False(fault_reason(fault), fault_message(fault));
    }
    match &report.peers {
        None => State::Unknown(LeaseReason::Starting, "The agent has started, and is probing its peers.".into()),
        Some(peers) if peers.reaches_any || peers.names().next().is_none() => {
            State::True(LeaseReason::Connected, "The agent runs, has no fault, and reaches its peers.".into())
        }
        Some(_) => {
            let message = "Every peer that the agent probes has a problem of its own. Fix those nodes first.";
            State::Unknown(LeaseReason::PeersDown, message.into())
        }
    }
}

/// For a node that writes no report, and with which no peer has a problem. `cause` says why there is no report.
fn state_without_report(observed: &Observed, cause: &str) -> State {
    if reachability::only_kernel_answers(observed) {
        return State::True(LeaseReason::ReachedByPeers, format!("Peers reach this node. {cause}."));
    }
    let remedy = "That is expected during an upgrade or a migration, and ends when this release's agent runs here.";
    State::Unknown(LeaseReason::NotProbed, format!("No peer probes this node. {cause}. {remedy}"))
}
