//! The desired state of this node's network, as plain data. The state file stores these types, so their serde names
//! must not change.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::family::Family;
use crate::{api, settings::iface::IfacePattern, wellknown::flannel::Mac};

/// The part of the desired state that does not depend on other nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeConfig {
    pub subnets: Vec<IpNet>,
    #[serde(rename = "grant")]
    pub lease: LeaseState,
    /// The Node's addresses, in order of preference.
    pub node_addresses: Vec<IpAddr>,
    /// The `node_addresses` that come from the Node's annotations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub annotated_addresses: Vec<IpAddr>,
    /// The `node_addresses` that the Node lists only as an ExternalIP.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub external_addresses: Vec<IpAddr>,
    pub iface: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ifaces: Vec<IfacePattern>,
    pub backend: api::Backend,
    pub vni: u32,
    pub port: u16,
    pub direct_routing: bool,
    pub mtu: Option<u16>,
    pub masquerade: bool,
    /// `pools` and `cluster_cidrs`, merged.
    pub pod_ranges: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: PoolRanges,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_cidrs: Vec<IpNet>,
    pub non_masquerade: Vec<IpNet>,
}

impl NodeConfig {
    /// The ranges that hold pods, as far as that is known without looking at the peers.
    pub fn known_pod_ranges(&self) -> Vec<IpNet> {
        IpNet::aggregate(&[&self.pod_ranges[..], &self.subnets].concat())
    }
}

/// Whether the operator has confirmed that no other node holds this node's subnets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LeaseState {
    Granted,
    #[default]
    Pending,
    /// With the condition's reason and message.
    Refused(String),
}

/// Each SubnetPool's ranges, by the pool's name.
pub type PoolRanges = BTreeMap<String, Vec<IpNet>>;
pub type TunnelMacs = BTreeMap<Family, Mac>;
/// The other nodes, by name.
pub type Peers = BTreeMap<Arc<str>, Arc<Peer>>;
/// `None` removes the peer.
pub type PeerChanges = BTreeMap<Arc<str>, Option<Arc<Peer>>>;

/// Another node, as its SubnetLease describes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Peer {
    Announced {
        backend: Box<str>,
        #[serde(rename = "ends")]
        endpoints: Box<[Endpoint]>,
    },
    /// The node runs no agent yet.
    #[serde(rename = "silent")]
    NotAnnounced,
    /// The operator has found a problem with the node's lease, which the text describes.
    Refused(Box<str>),
}

impl Peer {
    pub fn is_announced(&self) -> bool {
        matches!(self, Self::Announced { .. })
    }

    pub fn subnets(&self) -> impl Iterator<Item = IpNet> {
        let endpoints = if let Self::Announced { endpoints, .. } = self { &endpoints[..] } else { &[] };
        endpoints.iter().map(|endpoint| endpoint.subnet)
    }
}

/// Where to send the traffic for one of a peer's subnets.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub subnet: IpNet,
    pub address: Option<IpAddr>,
    /// The MAC address of the peer's tunnel device, if its backend has one.
    pub mac: Option<Mac>,
}

/// Whether the address could be a node's.
pub fn is_unicast(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.to_ipv4_mapped().is_some(),
    };
    !(is_special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

#[cfg(test)]
impl NodeConfig {
    /// A dual-stack VXLAN node.
    pub fn sample() -> Self {
        Self {
            subnets: vec!["10.244.1.0/24".parse().unwrap(), "fd00:244:0:1::/64".parse().unwrap()],
            lease: LeaseState::Granted,
            node_addresses: vec!["192.0.2.11".parse().unwrap()],
            backend: api::Backend::Vxlan,
            vni: 1,
            port: 8472,
            masquerade: true,
            pod_ranges: vec!["10.244.0.0/16".parse().unwrap()],
            ..Self::default()
        }
    }
}
