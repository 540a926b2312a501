//! What the cluster wants of this node, as plain data. These types are also the saved state's format.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{api::Backend, settings::iface::IfacePattern, wellknown::flannel::Mac};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    #[serde(rename = "ipv4")]
    V4,
    #[serde(rename = "ipv6")]
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    pub fn among(self, ranges: &[IpNet]) -> impl Iterator<Item = IpNet> {
        ranges.iter().copied().filter(move |range| Self::of(range.addr()) == self)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.pick("IPv4", "IPv6"))
    }
}

/// All that does not depend on the other nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Local {
    pub subnets: Vec<IpNet>,
    pub grant: Grant,
    /// The best first.
    pub node_addresses: Vec<IpAddr>,
    /// Those of `node_addresses` that are from the Node's annotations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub annotated_addresses: Vec<IpAddr>,
    /// Those of `node_addresses` that the Node lists only as an ExternalIP.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub external_addresses: Vec<IpAddr>,
    pub iface: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ifaces: Vec<IfacePattern>,
    pub backend: Backend,
    pub vni: u32,
    pub port: u16,
    pub direct_routing: bool,
    pub mtu: Option<u16>,
    pub masquerade: bool,
    /// The pools' ranges and `clusterCIDRs`, merged.
    pub pod_ranges: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: PoolRanges,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_cidrs: Vec<IpNet>,
    pub non_masquerade: Vec<IpNet>,
}

impl Local {
    /// The name of a family's VXLAN device, which is flannel's.
    pub fn tunnel_name(&self, family: Family) -> Option<String> {
        let is_wanted = self.backend == Backend::Vxlan && family.among(&self.subnets).next().is_some();
        is_wanted.then(|| format!("{}.{}", family.pick("flannel", "flannel-v6"), self.vni))
    }

    /// The ranges that hold pods, as far as that is known without the peers.
    pub fn known_pod_ranges(&self) -> Vec<IpNet> {
        IpNet::aggregate(&[&self.pod_ranges[..], &self.subnets].concat())
    }
}

/// Whether the operator has confirmed that the subnets are this node's alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Grant {
    Granted,
    #[default]
    Pending,
    Refused(String),
}

/// By the pool's name.
pub type PoolRanges = BTreeMap<String, Vec<IpNet>>;
pub type Macs = BTreeMap<Family, Mac>;
pub type Peers = BTreeMap<Arc<str>, Arc<Peer>>;
/// `None` for a peer that has gone.
pub type PeerChanges = BTreeMap<Arc<str>, Option<Arc<Peer>>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Peer {
    Announced {
        backend: Box<str>,
        ends: Box<[End]>,
    },
    /// It runs no agent yet.
    Silent,
    /// The operator has found fault with it.
    Refused(Box<str>),
}

impl Peer {
    pub fn subnets(&self) -> impl Iterator<Item = IpNet> {
        let ends = if let Self::Announced { ends, .. } = self { &ends[..] } else { &[] };
        ends.iter().map(|end| end.subnet)
    }
}

/// How one subnet of a node is reached.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub subnet: IpNet,
    pub address: Option<IpAddr>,
    pub mac: Option<Mac>,
}

/// As flannel's annotations spell it.
pub fn backend_name(backend: Backend) -> &'static str {
    match backend {
        Backend::Vxlan => "vxlan",
        Backend::HostGw => "host-gw",
    }
}

#[cfg(test)]
impl Local {
    /// A dual-stack VXLAN node.
    pub fn sample() -> Self {
        Self {
            subnets: vec!["10.244.1.0/24".parse().unwrap(), "fd00:244:0:1::/64".parse().unwrap()],
            grant: Grant::Granted,
            node_addresses: vec!["192.0.2.11".parse().unwrap()],
            iface: None,
            backend: Backend::Vxlan,
            vni: 1,
            port: 8472,
            direct_routing: false,
            mtu: None,
            masquerade: true,
            pod_ranges: vec!["10.244.0.0/16".parse().unwrap()],
            ..Self::default()
        }
    }
}
