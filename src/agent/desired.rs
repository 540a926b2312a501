//! The desired state of this node's network, as plain data. The state file stores these types, so their serde names
//! must not change.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::family::Family;
use crate::{
    api,
    settings::iface::IfacePattern,
    wellknown::{
        flannel::Mac,
        wireguard::{BackendData, PublicKey},
    },
};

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
    /// The routers' addresses that the Node's `-overwrite` annotations make it announce.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub public_addresses: Vec<IpAddr>,
    pub iface: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ifaces: Vec<IfacePattern>,
    pub backend: api::Backend,
    pub vni: u32,
    pub port: u16,
    pub direct_routing: bool,
    /// Set if, and only if, the backend is wireguard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wireguard: Option<WireguardConfig>,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireguardConfig {
    pub port: u16,
    pub relay: bool,
    pub direct_routing: bool,
    pub hub_urls: Vec<String>,
    /// The hub's CA certificates, in PEM.
    pub hub_authorities: String,
    /// The Node's request for a new key.
    pub rotation: Option<String>,
    /// The peers that are known to be on this node's link. The host controller fills this in from its findings.
    #[serde(skip)]
    pub neighbours: BTreeSet<PublicKey>,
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
        #[serde(default, skip_serializing_if = "Option::is_none")]
        wireguard: Option<Arc<WireguardPeer>>,
    },
    /// The node runs no agent yet.
    #[serde(rename = "silent")]
    NotAnnounced,
    /// The operator has found a problem with the node's lease, which the text describes.
    Refused(Box<str>),
    /// The node holds these subnets, but `cause` keeps them from being routed. The state file stores the two apart.
    #[serde(skip)]
    Unrouted { subnets: Box<[IpNet]>, cause: Arc<Peer> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WireguardPeer {
    pub data: BackendData,
    /// The port of a dual-stack flannel's second device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6_port: Option<u16>,
}

impl Peer {
    pub fn is_announced(&self) -> bool {
        matches!(self, Self::Announced { .. })
    }

    pub fn wireguard(&self) -> Option<&Arc<WireguardPeer>> {
        if let Self::Announced { wireguard, .. } = self { wireguard.as_ref() } else { None }
    }

    /// The subnets that the operator has granted to the peer, whether or not it has said how to reach them.
    pub fn held_subnets(&self) -> impl Iterator<Item = IpNet> {
        let unrouted = if let Self::Unrouted { subnets, .. } = self { &subnets[..] } else { &[] };
        self.subnets().chain(unrouted.iter().copied())
    }

    /// The subnets that the peer has announced.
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
    /// The peer's own address, if `address` is that of a router in front of it.
    #[serde(default, rename = "private", skip_serializing_if = "Option::is_none")]
    pub private_address: Option<IpAddr>,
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

/// Whether the address lies outside the ranges that are used behind NAT.
pub fn is_public(address: IpAddr) -> bool {
    let is_carrier_nat = |address: Ipv4Addr| matches!(address.octets(), [100, 64..=127, _, _]);
    match address {
        IpAddr::V4(address) => !(address.is_private() || address.is_link_local() || is_carrier_nat(address)),
        IpAddr::V6(address) => !address.is_unique_local(),
    }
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

#[cfg(test)]
impl Peer {
    pub fn sample_wireguard(public_key: PublicKey, subnet: &str, address: &str) -> Arc<Self> {
        let (addresses, external_addresses) = ([address.parse().unwrap()].into(), [].into());
        let data = BackendData { public_key, port: 51820, version: 1, addresses, external_addresses, reachable: false };
        let endpoint = Endpoint { subnet: subnet.parse().unwrap(), address: None, private_address: None, mac: None };
        let wireguard = Some(WireguardPeer { data, ipv6_port: None }.into());
        Arc::new(Self::Announced { backend: "wireguard".into(), endpoints: [endpoint].into(), wireguard })
    }
}
