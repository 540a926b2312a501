//! Plans and sends the patch of this node's annotations, agent report and `NetworkUnavailable` condition.

use ipnet::IpNet;
use k8s_openapi::{api::core::v1::NodeCondition, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use super::{
    annotations,
    config::no_subnet_message,
    views::{NETWORK_UNAVAILABLE, NetworkCondition},
};
use crate::{
    agent::{controllers::channels::HostStatus, error::HostError, probe::ProbeResults},
    api::reasons::agent::{AgentReason, NODE_CONDITION_PREFIX},
    k8s::{
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind,
        patch::{AnnotationChanges, NodeConditionChange, PatchMetadata, patch_node_status},
        request::ApiRequest,
        view::Node,
    },
    wellknown::{
        agent_report::{self, AgentReport},
        path_report,
    },
};

/// Holds only what differs from the Node.
#[derive(Debug, Default)]
pub struct NodePatch {
    pub annotations: AnnotationChanges,
    condition: Option<NodeConditionChange>,
    report: Option<AgentReport>,
}

/// `None` while the host controller has no status for the Node's present subnets.
pub fn plan(
    node: &Node,
    observed: Option<&NetworkCondition>,
    host: Option<&HostStatus>,
    probes: Option<ProbeResults>,
    now: Timestamp,
) -> Option<NodePatch> {
    let mut patch = NodePatch::default();
    let desired = if node.pod_cidrs.is_empty() {
        network_condition(Some(&HostError::new(AgentReason::NoSubnet, no_subnet_message(node))))
    } else {
        let host = host.filter(|host| host.subnets == node.pod_cidrs)?;
        patch.annotations = annotations::changes(&node.annotations, host);
        network_condition(host.blocking_error.as_ref())
    };
    if observed != Some(&desired) {
        let is_transition = observed.is_none_or(|observed| observed.unavailable != desired.unavailable);
        patch.condition = Some(NodeConditionChange::Set(NodeCondition {
            type_: NETWORK_UNAVAILABLE.into(),
            status: if desired.unavailable { "True" } else { "False" }.into(),
            reason: Some(desired.reason),
            message: Some(desired.message),
            last_heartbeat_time: Some(Time(now)),
            last_transition_time: is_transition.then_some(Time(now)),
        }));
    }
    if let Some(host) = host {
        let report = full_report(node, host, probes);
        patch.report = (node.agent_report.as_deref() != Some(&report)).then_some(report);
    }
    Some(patch)
}

fn network_condition(error: Option<&HostError>) -> NetworkCondition {
    let (reason, message) = match error {
        Some(error) => (error.reason, error.message.as_str()),
        None => (AgentReason::IsUp, "the pod network is up"),
    };
    let reason = format!("{NODE_CONDITION_PREFIX}{reason}");
    NetworkCondition { unavailable: error.is_some(), reason, message: message.into() }
}

fn full_report(node: &Node, host: &HostStatus, probes: Option<ProbeResults>) -> AgentReport {
    let mut report = host.report.clone();
    match probes {
        Some(ProbeResults { peers, error }) => {
            report.peers = peers;
            report.fault = report.fault.or(error.as_ref().map(HostError::to_report));
        }
        // Until the first probes have ended, the previous run's results stand, so that a restart writes nothing.
        None => report.peers = node.agent_report.as_ref().and_then(|previous| previous.peers.clone()),
    }
    report
}

impl NodePatch {
    pub fn is_empty(&self) -> bool {
        self.report.is_none() && !self.has_more_than_report()
    }

    pub fn has_more_than_report(&self) -> bool {
        !self.annotations.is_empty() || self.condition.is_some()
    }

    pub fn without_report(self) -> Self {
        Self { report: None, ..self }
    }

    /// Returns the patched Node as JSON.
    pub async fn send(&self, cluster: &Cluster, node: &ObjectKey) -> Result<String, ApiError> {
        let mut annotations = self.annotations.clone();
        if let Some(report) = &self.report {
            annotations.insert(agent_report::ANNOTATION, Some(report.to_json()?));
        }
        let metadata = PatchMetadata { annotations, ..PatchMetadata::default() };
        cluster.call(patch_node_status(node, metadata, self.condition.as_ref())?).await
    }
}

/// Removes the agent's report from the Node. Also removes the annotations and the condition, unless flannel has taken
/// the node over. Returns the Node's subnets, or none if the Node does not exist.
pub async fn remove_from_node(cluster: &Cluster, node: &str) -> Result<Vec<IpNet>, ApiError> {
    let key = ObjectKey::global(node);
    let json = match cluster.call(ApiRequest::get(&kind::NODE, &key)?).await {
        Err(ApiError::NotFound(_)) => return Ok(Vec::new()),
        response => response?,
    };
    let mut patch = NodePatch {
        annotations: [(agent_report::ANNOTATION, None), (path_report::ANNOTATION, None)].into(),
        ..NodePatch::default()
    };
    if NetworkCondition::decode(&json)?.is_some_and(|condition| condition.reason.starts_with(NODE_CONDITION_PREFIX)) {
        patch.condition = Some(NodeConditionChange::remove(NETWORK_UNAVAILABLE));
        patch.annotations.extend(annotations::OWNED.map(|key| (key, None)));
    }
    patch.send(cluster, &key).await?;
    Ok(serde_json::from_str::<Node>(&json)?.pod_cidrs)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn condition(patch: &NodePatch) -> Value {
        json!(patch.condition.as_ref().unwrap())
    }

    fn node(pod_cidrs: &[&str]) -> Node {
        let annotations = json!({agent_report::ANNOTATION: r#"{"version":1,"peers":{"reachesAny":true}}"#});
        let node = json!({"metadata": {"name": "a", "annotations": annotations}, "spec": {"podCIDRs": pod_cidrs}});
        serde_json::from_str(&node.to_string()).unwrap()
    }

    fn host(blocking_error: Option<HostError>) -> HostStatus {
        HostStatus { subnets: vec!["10.244.1.0/24".parse().unwrap()], blocking_error, ..HostStatus::default() }
    }

    fn plan_for(node: &Node, observed: Option<&NetworkCondition>, host: Option<&HostStatus>) -> Option<NodePatch> {
        plan(node, observed, host, None, Timestamp::UNIX_EPOCH)
    }

    #[test]
    fn a_restart_writes_nothing() {
        let patch = plan_for(&node(&["10.244.1.0/24"]), Some(&network_condition(None)), Some(&host(None))).unwrap();
        assert!(patch.is_empty(), "{patch:?}");
    }

    #[test]
    fn a_status_for_other_subnets_is_not_published() {
        assert!(plan_for(&node(&["10.244.2.0/24"]), None, Some(&host(None))).is_none());
    }

    #[test]
    fn a_node_without_a_subnet_is_unavailable() {
        let condition = condition(&plan_for(&node(&[]), None, None).unwrap());
        assert_eq!([&condition["status"], &condition["reason"]], ["True", "MoorlineNoSubnet"]);
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let observed = network_condition(Some(&HostError::new(AgentReason::NoUplink, "")));
        let moves = |error| {
            let patch = plan_for(&node(&["10.244.1.0/24"]), Some(&observed), Some(&host(error))).unwrap();
            condition(&patch).get("lastTransitionTime").is_some()
        };
        assert_eq!([moves(Some(HostError::new(AgentReason::FileError, ""))), moves(None)], [false, true]);
    }
}
