//! Finds the problems in a snapshot of the cluster.

use std::collections::HashSet;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp};
use serde::Serialize;

use super::{node::Node, report::Snapshot};
use crate::{
    api::LaggingNode,
    controller::{
        conditions,
        conditions::{
            BAD_ANNOUNCEMENT, CONNECTED, EDGE_SYNCED, EXHAUSTED, EXPIRED, FOREIGN_ALLOCATOR, PEERS_DOWN, READY, Status,
        },
        election,
    },
    edge,
    k8s::{kind, kind::Kind, view::Custom},
    wellknown::agent_report::PROBE_ERROR,
};

/// Conditions that are bad when they are true.
const ALARMS: [&str; 3] = [EXPIRED, EXHAUSTED, FOREIGN_ALLOCATOR];
/// The reasons of `Connected=Unknown` that do not pass by themselves.
const CANNOT_BE_CHECKED: [&str; 2] = [PROBE_ERROR, PEERS_DOWN];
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
        "No replica holds the leader's lease, so all below may be out of date. \
         See `kubectl get pods -n {}`, or name the operator's namespace with --namespace.",
        snapshot.namespace
    );
    snapshot.leader.is_none().then(|| Problem::new("Operator", election::LEASE_NAME, "NoLeader", &message))
}

/// `Ready`, unless it describes an earlier spec.
pub fn current_ready<Spec, S: Status>(object: &Custom<Spec, S>) -> Option<&Condition> {
    let ready = conditions::find(object.status.conditions(), READY);
    ready.filter(|ready| ready.observed_generation == Some(object.meta.generation))
}

pub fn of_resources<Spec, S: Status>(kind: &Kind, objects: &[Custom<Spec, S>]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for object in objects {
        let (name, ready) = (object.meta.key.to_string(), current_ready(object));
        if ready.is_none() {
            let message = "The operator has yet to act on it. If that lasts, look at its log.";
            problems.push(Problem::new(&kind.name, &name, PENDING, message));
        }
        let is_bad = |condition: &&Condition| match (condition.type_.as_str(), condition.status.as_str()) {
            (type_, "True") => ALARMS.contains(&type_),
            (READY, _) => ready.is_some(),
            (CONNECTED, status) => status == "False" || CANNOT_BE_CHECKED.contains(&condition.reason.as_str()),
            _ => condition.reason == BAD_ANNOUNCEMENT,
        };
        let mut reasons = HashSet::new();
        for bad in object.status.conditions().iter().filter(is_bad).filter(|bad| reasons.insert(&bad.reason)) {
            let problem = Problem::new(&kind.name, &name, &bad.reason, &bad.message);
            problems.push(problem.since(Some(bad.last_transition_time.0)));
        }
    }
    problems
}

/// Nodes whose pod network is down although their leases do not say so, as under an operator of an earlier release.
pub fn of_node_networks(snapshot: &Snapshot) -> Vec<Problem> {
    let explained: HashSet<&str> = (snapshot.leases.iter())
        .filter(|lease| {
            let is_false =
                |type_| conditions::find(&lease.status.conditions, type_).is_some_and(|c| c.status == "False");
            is_false(READY) || is_false(CONNECTED)
        })
        .map(|lease| &*lease.meta.key.name)
        .collect();
    let unexplained = snapshot.nodes.iter().filter(|node| !explained.contains(&*node.view.name));
    let problems = unexplained.filter_map(|node| of_node_condition(node, "NetworkUnavailable", "False"));
    problems.filter(|problem| problem.reason.starts_with("Moorline")).collect()
}

/// Every edge node that is out of sync. An EdgeSync lists only the first few, but an operator of an earlier release
/// writes nothing else.
pub fn of_edge_nodes(snapshot: &Snapshot) -> Vec<Problem> {
    let mut problems: Vec<_> =
        snapshot.nodes.iter().filter_map(|node| of_node_condition(node, EDGE_SYNCED, "True")).collect();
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
    problems
}

fn of_node_condition(node: &Node, type_: &str, healthy: &str) -> Option<Problem> {
    let condition = node.condition(type_).filter(|condition| condition.status != healthy)?;
    let [reason, message] = [&condition.reason, &condition.message].map(|text| text.as_deref().unwrap_or_default());
    let since = condition.last_transition_time.as_ref().map(|time| time.0);
    Some(Problem::new(&kind::NODE.name, &node.view.name, reason, message).since(since))
}
