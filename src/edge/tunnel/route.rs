//! Decides how a target is reached.
//!
//! A node reports its own addresses, host name and kubelet port, so none of those may attract traffic. Only the name of
//! the Node does, which the node's credential proves, and only on a port that the administrator has named.

use std::{net::IpAddr, sync::Arc};

use k8s_openapi::api::core::v1::NodeDaemonEndpoints;
use serde::Deserialize;

use super::connect::Target;
use crate::{
    api::reasons::edge::EdgeNodeReason, controller::conditions::EDGE_SYNCED,
    edge::protocol::stream::DEFAULT_KUBELET_PORT, k8s::view,
};

#[derive(PartialEq)]
pub struct KubeletNode {
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub is_edge: bool,
    /// The hub refuses it, or has never heard of it. It may be an ordinary, routable node.
    pub is_unserved: bool,
}

impl KubeletNode {
    pub fn decode(json: &str) -> serde_json::Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Endpoints {
            status: Status,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Status {
            daemon_endpoints: NodeDaemonEndpoints,
        }
        let node: view::Node = serde_json::from_str(json)?;
        let endpoint = serde_json::from_str::<Endpoints>(json)?.status.daemon_endpoints.kubelet_endpoint;
        let port = endpoint.and_then(|endpoint| u16::try_from(endpoint.port).ok()).filter(|port| *port != 0);
        let conditions: view::NodeConditions = serde_json::from_str(json)?;
        let synced = conditions.find(EDGE_SYNCED);
        let reason = synced.and_then(|condition| condition.reason.as_ref()?.parse().ok());
        Ok(Self {
            addresses: [node.internal_ips, node.external_ips].concat(),
            port: port.unwrap_or(DEFAULT_KUBELET_PORT),
            is_edge: synced.is_some(),
            is_unserved: matches!(reason, Some(EdgeNodeReason::Refused | EdgeNodeReason::NeverConnected)),
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum Route<'a> {
    /// Through DNS, as the API server would without the tunnel.
    ByName,
    Direct(&'a [IpAddr]),
    /// The addresses are the node's own.
    Hub(&'a [IpAddr]),
}

/// Webhooks are dialled at addresses, some of them on the kubelet's port, and an address is a valid name for a Node.
pub fn may_be_kubelet(target: &Target, kubelet_ports: &[u16]) -> bool {
    kubelet_ports.contains(&target.port) && target.host.parse::<IpAddr>().is_err()
}

/// `node` is the Node whose name is the target's host.
pub fn choose(node: Option<&KubeletNode>, port: u16) -> Route<'_> {
    match node.filter(|node| node.port == port) {
        Some(node) if node.is_edge => Route::Hub(&node.addresses),
        Some(node) if !node.addresses.is_empty() => Route::Direct(&node.addresses),
        _ => Route::ByName,
    }
}

/// Whether only one of the Nodes reports any of these addresses.
pub fn are_unique(addresses: &[IpAddr], nodes: &[Arc<KubeletNode>]) -> bool {
    nodes.iter().filter(|node| node.addresses.iter().any(|address| addresses.contains(address))).count() == 1
}
