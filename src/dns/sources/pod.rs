//! Pods as a source. Only kops' annotations apply.

use serde::Deserialize;

use super::{
    annotations::Side,
    desired::{SourceResult, targets_source},
    node,
};
use crate::dns::{records::Value, views::parse_targets};

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    host_network: bool,
    node: Option<String>,
    addresses: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    host_network: bool,
    node_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Deserialize)]
struct PodIp {
    ip: String,
}

impl Pod {
    /// `None` for a pod that has ended.
    pub fn new(spec: Spec, status: Status) -> Option<Self> {
        if matches!(&*status.phase, "Succeeded" | "Failed") {
            return None;
        }
        let addresses = parse_targets(status.pod_ips.into_iter().map(|address| address.ip));
        Some(Self { host_network: spec.host_network, node: spec.node_name, addresses })
    }

    pub fn kops_source(&self, side: Side) -> SourceResult {
        if !self.host_network {
            return Err(format!("{} needs hostNetwork: true.", side.annotation()));
        }
        Ok(match side {
            Side::Internal => targets_source(&self.addresses),
            Side::External => self.node.as_deref().map(|name| node::alias(name, side)),
        })
    }
}
