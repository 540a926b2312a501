use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::{api::core::v1::Taint, jiff::Timestamp};
use serde::Deserialize;

use super::Meta;
use crate::{
    api::reasons::agent::NODE_CONDITION_PREFIX,
    k8s::{
        kind,
        owner::Identity,
        selector::{Annotations, Labels},
    },
    util::text::clipped,
    wellknown::{
        agent_report::{self, AgentReport},
        flannel, site,
    },
};

const MAX_FAULT_BYTES: usize = 1024;

/// A Node, with no field that a heartbeat changes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Raw")]
pub struct Node {
    pub name: Arc<str>,
    pub uid: String,
    pub created: Timestamp,
    pub deleting: bool,
    pub labels: Labels,
    /// Only flannel's annotations are kept.
    pub annotations: Annotations,
    pub pod_cidrs: Vec<IpNet>,
    pub internal_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub ready: bool,
    pub cordoned: bool,
    /// The taints that an administrator has set to keep pods off the node.
    pub taints: Box<[Taint]>,
    /// An agent of any release has set `NetworkUnavailable`.
    pub has_agent_condition: bool,
    /// Why the agent keeps new pods off the node. The reason lacks the prefix `Moorline`.
    pub agent_fault: Option<Box<agent_report::ReportedFault>>,
    pub agent_report: Option<Arc<AgentReport>>,
    pub site_announcement: Option<Box<site::Announcement>>,
}

impl Node {
    pub fn identity(&self) -> Identity<'_> {
        Identity { kind: &kind::NODE, namespace: None, name: &self.name, uid: &self.uid }
    }
}

#[derive(Deserialize)]
struct Raw {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
    taints: Option<Vec<Taint>>,
    unschedulable: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

impl From<Raw> for Node {
    fn from(Raw { metadata, spec, status }: Raw) -> Self {
        let addresses = |wanted: &str| {
            let of_type = status.addresses.iter().filter(|address| address.r#type == wanted);
            of_type.filter_map(|address| address.address.trim().parse().ok()).collect()
        };
        let is_read = |(key, _): &(String, String)| key.starts_with(flannel::PREFIX);
        let pod_cidrs = spec.pod_cidrs.unwrap_or_else(|| spec.pod_cidr.into_iter().collect());
        let network = status.conditions.iter().find(|condition| condition.r#type == "NetworkUnavailable");
        let agent_reason = network.and_then(|condition| condition.reason.strip_prefix(NODE_CONDITION_PREFIX));
        let agent_fault = match (network, agent_reason) {
            (Some(condition), Some(reason)) if condition.status != "False" => {
                let (reason, message) = (clipped(reason, 64), clipped(&condition.message, MAX_FAULT_BYTES));
                Some(Box::new(agent_report::ReportedFault { reason, message }))
            }
            _ => None,
        };
        // When flannel replaces the agent, the agent's last report stays on the Node and must be ignored.
        let runs_flannel = network.is_some_and(|condition| condition.reason.starts_with("Flannel"));
        let report = if runs_flannel { None } else { metadata.annotations.get(agent_report::ANNOTATION) };
        let agent_report = report.and_then(|text| AgentReport::parse(text)).map(Arc::new);
        let site_announcement =
            metadata.annotations.get(site::ANNOTATION).and_then(|text| site::Announcement::parse(text));
        // Kubernetes' own taints come and go with the node's health.
        let is_set_by_hand =
            |taint: &Taint| taint.effect != "PreferNoSchedule" && !taint.key.starts_with("node.kubernetes.io/");
        let node = Self {
            taints: spec.taints.into_iter().flatten().filter(is_set_by_hand).collect(),
            cordoned: spec.unschedulable == Some(true),
            has_agent_condition: agent_reason.is_some(),
            agent_fault,
            agent_report,
            site_announcement: site_announcement.map(Box::new),
            name: metadata.key.name,
            uid: metadata.uid,
            created: metadata.created,
            deleting: metadata.deleting,
            labels: metadata.labels,
            annotations: metadata.annotations.into_iter().filter(is_read).collect(),
            pod_cidrs: pod_cidrs.iter().filter_map(|cidr| cidr.parse().ok()).map(|net: IpNet| net.trunc()).collect(),
            internal_ips: addresses("InternalIP"),
            external_ips: addresses("ExternalIP"),
            ready: status.conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True"),
        };
        // Cloning drops the spare capacity that the vectors got as they grew.
        node.clone()
    }
}
