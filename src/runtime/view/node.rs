use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use super::Meta;
use crate::runtime::{
    flannel, kind,
    owner::Identity,
    selector::{Annotations, Labels},
};

/// A Node, with no field that a heartbeat changes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Raw")]
pub struct Node {
    pub name: Arc<str>,
    pub uid: String,
    pub created: Timestamp,
    pub deleting: bool,
    pub labels: Labels,
    /// Only flannel's.
    pub annotations: Annotations,
    pub pod_cidrs: Vec<IpNet>,
    pub internal_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub ready: bool,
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
}

impl From<Raw> for Node {
    fn from(Raw { metadata, spec, status }: Raw) -> Self {
        let addresses = |wanted: &str| {
            let of_type = status.addresses.iter().filter(|address| address.r#type == wanted);
            of_type.filter_map(|address| address.address.trim().parse().ok()).collect()
        };
        let is_read = |(key, _): &(String, String)| key.starts_with(flannel::PREFIX);
        let pod_cidrs = spec.pod_cidrs.unwrap_or_else(|| spec.pod_cidr.into_iter().collect());
        let node = Self {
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
        // A copy has none of the spare room that its lists got as they grew.
        node.clone()
    }
}
