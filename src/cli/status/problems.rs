//! Finds the problems in a snapshot of the cluster.

use std::collections::{BTreeSet, HashSet};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp};
use serde::Serialize;

use super::{node::Node, report::Snapshot};
use crate::{
    api::{
        LaggingNode,
        reasons::{
            edge::{EdgeNodeReason, EdgeSyncReason},
            subnet::LeaseReason,
        },
    },
    controller::{
        conditions::{
            self, CONNECTED, EDGE_PROBLEM, EDGE_SYNCED, EXHAUSTED, EXPIRED, FOREIGN_ALLOCATOR, READY, Status,
        },
        election,
    },
    edge,
    k8s::{
        kind::{self, Kind},
        view::Custom,
    },
    wellknown::path_report::{PathReport, PeerPath},
};

/// The condition types that are a problem when they are true.
const NEGATIVE_CONDITIONS: [&str; 3] = [EXPIRED, EXHAUSTED, FOREIGN_ALLOCATOR];
/// Shown as the reason of an object whose current spec the operator has not reconciled yet.
pub const PENDING: &str = "Pending";

#[derive(Serialize)]
pub struct Problem {
    pub kind: String,
    pub name: String,
    pub reason: String,
    /// The cause and the remedy.
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
}

impl Problem {
    pub fn new(kind: &str, name: &str, reason: &str, message: &str) -> Self {
        Self { kind: kind.into(), name: name.into(), reason: reason.into(), message: message.into(), since: None }
    }

    fn since(self, since: Option<Timestamp>) -> Self {
        Self { since, ..self }
    }
}

pub fn of_operator(snapshot: &Snapshot) -> Option<Problem> {
    let message = format!(
        "No operator replica is the leader, so everything below may be out of date. \
         See `kubectl get pods -n {}`, or name the operator's namespace with --namespace.",
        snapshot.namespace
    );
    snapshot.leader.is_none().then(|| Problem::new("Operator", election::LEASE_NAME, "NoLeader", &message))
}

/// The `Ready` condition, unless it describes an earlier generation of the spec.
pub fn current_ready<Spec, S: Status>(object: &Custom<Spec, S>) -> Option<&Condition> {
    let ready = conditions::find(object.status.conditions(), READY);
    ready.filter(|ready| ready.observed_generation == Some(object.meta.generation))
}

pub fn of_resources<Spec, S: Status>(kind: &Kind, objects: &[Custom<Spec, S>]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for object in objects {
        let (name, ready) = (object.meta.key.to_string(), current_ready(object));
        if ready.is_none() {
            let message = "The operator has not reconciled this object yet. If this lasts, check the operator's log.";
            problems.push(Problem::new(&kind.name, &name, PENDING, message));
        }
        // A pool's `Ready` repeats the reason of another condition, which must be listed only once.
        let mut seen_reasons = HashSet::new();
        for condition in object.status.conditions() {
            if is_problem(condition, ready.is_some()) && seen_reasons.insert(&condition.reason) {
                let problem = Problem::new(&kind.name, &name, &condition.reason, &condition.message);
                problems.push(problem.since(Some(condition.last_transition_time.0)));
            }
        }
    }
    problems
}

fn is_problem(condition: &Condition, is_ready_current: bool) -> bool {
    let lease_reason = condition.reason.parse().ok();
    match (condition.type_.as_str(), condition.status.as_str()) {
        (type_, "True") => NEGATIVE_CONDITIONS.contains(&type_),
        (READY, _) => is_ready_current,
        (CONNECTED, "False") => true,
        // The other reasons of `Connected=Unknown` go away by themselves.
        (CONNECTED, _) => matches!(lease_reason, Some(LeaseReason::ProbeError | LeaseReason::PeersDown)),
        _ => lease_reason == Some(LeaseReason::BadAnnouncement),
    }
}

/// Nodes whose agent reports a broken pod network that their lease does not show, as under an older operator.
pub fn of_node_networks(snapshot: &Snapshot) -> Vec<Problem> {
    let mut already_listed = HashSet::new();
    for lease in &snapshot.leases {
        let is_false = |type_| conditions::find(&lease.status.conditions, type_).is_some_and(|c| c.status == "False");
        if is_false(READY) || is_false(CONNECTED) {
            already_listed.insert(&lease.meta.key.name);
        }
    }
    // Other network plugins set `NetworkUnavailable` too, and theirs is not Moorline's problem.
    let is_candidate = |node: &&Node| node.view.has_agent_condition && !already_listed.contains(&node.view.name);
    let nodes = snapshot.nodes.iter().filter(is_candidate);
    nodes.filter_map(|node| of_node_condition(node, "NetworkUnavailable", "False")).collect()
}

/// Every edge node that is out of sync. The Nodes' own conditions cover them all. An older operator does not write
/// those conditions, so the first few lagging nodes that each EdgeSync lists are added.
pub fn of_edge_nodes(snapshot: &Snapshot) -> Vec<Problem> {
    let mut problems: Vec<_> =
        snapshot.nodes.iter().filter_map(|node| of_node_condition(node, EDGE_SYNCED, "True")).collect();
    // Scripts know such a node as `NoHubURL`, so that reason must not change when the Node gets its condition.
    let mut lagging = snapshot.edge_syncs.iter().flat_map(|sync| &sync.status.lagging);
    if lagging.any(|node| node.reason.parse() == Ok(EdgeSyncReason::NoHubURL)) {
        for problem in problems.iter_mut().filter(|each| each.reason.parse() == Ok(EdgeNodeReason::NeverConnected)) {
            problem.reason = <&str>::from(EdgeSyncReason::NoHubURL).into();
        }
    }
    let named: HashSet<_> = problems.iter().map(|problem| problem.name.clone()).collect();
    for sync in &snapshot.edge_syncs {
        for LaggingNode { name, reason, since } in &sync.status.lagging {
            if !named.contains(name) {
                let message =
                    format!("Its copy for {} is not current. It {}.", sync.meta.key, edge::explain_lag(reason));
                problems.push(Problem::new(&kind::NODE.name, name, reason, &message).since(Some(since.0)));
            }
        }
    }
    // A daemon can withdraw its own condition only while it is online.
    let is_in_sync = |node: &&Node| node.condition(EDGE_SYNCED).is_some_and(|synced| synced.status == "True");
    let in_sync = snapshot.nodes.iter().filter(is_in_sync);
    problems.extend(in_sync.filter_map(|node| of_node_condition(node, EDGE_PROBLEM, "False")));
    problems
}

/// The nodes that call the hub although their Node does not exist.
pub fn of_unregistered_nodes(snapshot: &Snapshot) -> Vec<Problem> {
    let message = "The node runs `moorline edge`, but its Node does not exist. To bring it back, restart its kubelet \
                   and label the new Node. To retire it, run `moorline edge disable` on it.";
    let mut names: BTreeSet<&str> =
        snapshot.edge_syncs.iter().flat_map(|sync| &sync.status.unregistered).map(String::as_str).collect();
    snapshot.nodes.iter().for_each(|node| _ = names.remove(&*node.view.name));
    names.into_iter().map(|name| Problem::new(&kind::NODE.name, name, "NodeDeleted", message)).collect()
}

fn of_node_condition(node: &Node, type_: &str, healthy_status: &str) -> Option<Problem> {
    let condition = node.condition(type_).filter(|condition| condition.status != healthy_status)?;
    let [reason, message] = [&condition.reason, &condition.message].map(|text| text.as_deref().unwrap_or_default());
    let since = condition.last_transition_time.as_ref().map(|time| time.0);
    Some(Problem::new(&kind::NODE.name, &node.view.name, reason, message).since(since))
}

/// The peers to which a node has traffic and no path. `Connected` shows those only if it happens to probe them.
pub fn of_paths(node: &str, paths: &PathReport) -> Vec<Problem> {
    let unreached = paths.peers.iter().filter(|peer| peer.path == "none" && peer.reason != "Searching");
    let problem = |peer: &PeerPath| {
        let message = format!("It has no path to {}. {}", peer.name, peer.message);
        Problem::new(&kind::NODE.name, node, &peer.reason, &message)
    };
    unreached.map(problem).collect()
}
