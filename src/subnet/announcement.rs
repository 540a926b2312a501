//! Reads a node's *announcement*: the annotations in which its agent, or flannel, says how to reach the node's pods.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use super::LeaseCondition;
use crate::{
    api::{AnnouncedBackend, reasons::subnet::LeaseReason},
    controller::conditions::ConditionUpdate,
    k8s::view::Node,
    wellknown::{
        flannel::{self, Mac},
        wireguard::{self, BackendData, NodeId},
    },
};

// The schema's limits for `status.backend`. A longer value would make the API server reject the whole status.
const MAX_TYPE_BYTES: usize = 63;
const MAX_DATA_BYTES: usize = 1024;

pub struct Announcement {
    /// The announced address, else the Node's first InternalIP of this family.
    pub public_ip: Option<Ipv4Addr>,
    pub public_ipv6: Option<Ipv6Addr>,
    pub backend: Option<AnnouncedBackend>,
    /// The lease's `Announced` condition.
    pub announced: LeaseCondition,
}

impl Announcement {
    pub fn of(node: Option<&Node>) -> Self {
        let mut announcement = match node {
            Some(node) if annotation(node, flannel::SUBNET_MANAGER) == Some("true") => {
                Self::parse(node).unwrap_or_else(Self::malformed)
            }
            _ => Self::unannounced(
                LeaseReason::NoAgent,
                "No agent has announced this node. That is expected if the cluster has another pod network.",
            ),
        };
        if let Some(node) = node {
            announcement.fall_back_to_internal_ips(node);
        }
        announcement
    }

    fn unannounced(reason: LeaseReason, message: impl Into<String>) -> Self {
        let announced = ConditionUpdate::new_false(reason, message);
        Self { public_ip: None, public_ipv6: None, backend: None, announced }
    }

    fn malformed(key: &str) -> Self {
        let message =
            format!("The Node's annotation {key} is missing or malformed. Restart its agent or flannel to rewrite it.");
        Self::unannounced(LeaseReason::BadAnnouncement, message)
    }

    /// The error is the key of the annotation that is missing or malformed.
    fn parse(node: &Node) -> Result<Self, &'static str> {
        let type_ = annotation(node, flannel::BACKEND_TYPE).filter(|type_| type_.len() <= MAX_TYPE_BYTES);
        let type_ = type_.ok_or(flannel::BACKEND_TYPE)?;
        let is_vxlan = type_ == "vxlan";
        let data = |key| match annotation(node, key) {
            Some(data) if data.len() > MAX_DATA_BYTES || (is_vxlan && flannel::vtep_mac(data).is_none()) => Err(key),
            data => Ok(data.map(String::from)),
        };
        let (data, data_v6) = (data(flannel::BACKEND_DATA)?, data(flannel::BACKEND_V6_DATA)?);
        if is_vxlan && data.is_none() && data_v6.is_none() {
            return Err(flannel::BACKEND_DATA);
        }
        let message = "The node's agent has said how to reach its pods.";
        Ok(Self {
            public_ip: address(node, flannel::PUBLIC_IP)?,
            public_ipv6: address(node, flannel::PUBLIC_IPV6)?,
            backend: Some(AnnouncedBackend { type_: type_.into(), data, data_v6 }),
            announced: ConditionUpdate::new_true(LeaseReason::Announced, message),
        })
    }

    fn fall_back_to_internal_ips(&mut self, node: &Node) {
        for address in &node.internal_ips {
            // Some cloud providers also list the addresses of the node's pod bridge and tunnel.
            if node.pod_cidrs.iter().any(|subnet| subnet.contains(address)) {
                continue;
            }
            match *address {
                IpAddr::V4(address) => self.public_ip = self.public_ip.or(Some(address)),
                IpAddr::V6(address) => self.public_ipv6 = self.public_ipv6.or(Some(address)),
            }
        }
    }
}

fn annotation<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.annotations.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

fn address<A: FromStr + Copy + Into<IpAddr>>(node: &Node, key: &'static str) -> Result<Option<A>, &'static str> {
    let Some(text) = annotation(node, key) else { return Ok(None) };
    let address: A = text.parse().map_err(|_| key)?;
    // flannel writes 0.0.0.0 for a family that it does not use.
    Ok(if address.into().is_unspecified() { None } else { Some(address) })
}

/// The node's own address in one family, if it announces another by an `-overwrite` annotation.
pub fn private_address(node: &Node, is_v4: bool) -> Option<IpAddr> {
    let key = if is_v4 { flannel::PUBLIC_IP } else { flannel::PUBLIC_IPV6 };
    let public: IpAddr = annotation(node, &format!("{key}-overwrite"))?.parse().ok()?;
    // The report lists the address in use first. flannel writes no report.
    let interfaces = node.agent_report.iter().flat_map(|report| &report.interfaces);
    let reported = interfaces.filter(|interface| interface.uplink).flat_map(|uplink| &uplink.addresses);
    let is_own = |address: &&IpAddr| {
        address.is_ipv4() == is_v4 && !node.pod_cidrs.iter().any(|subnet| subnet.contains(*address))
    };
    reported.chain(&node.internal_ips).find(is_own).copied().filter(|private| *private != public)
}

/// What peers tell a node's tunnel by. No two nodes may share one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TunnelId {
    /// Each address family has its own VXLAN device, so the two families cannot conflict.
    Mac {
        mac: Mac,
        is_v4: bool,
    },
    Key(NodeId),
}

/// The tunnels that a backend announces.
pub fn tunnels(backend: Option<&AnnouncedBackend>) -> Vec<TunnelId> {
    let Some(backend) = backend else { return Vec::new() };
    let parse = |data: &Option<String>, is_v4| match backend.type_.as_str() {
        wireguard::BACKEND_TYPE => Some(TunnelId::Key(BackendData::parse(data.as_ref()?)?.public_key.id())),
        _ => Some(TunnelId::Mac { mac: flannel::vtep_mac(data.as_ref()?)?, is_v4 }),
    };
    parse(&backend.data, true).into_iter().chain(parse(&backend.data_v6, false)).collect()
}
