//! What a node's agent, or flannel, has said in the Node's annotations.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use crate::{
    api::AnnouncedBackend,
    controller::conditions::{ANNOUNCED, BAD_ANNOUNCEMENT, ConditionUpdate, NO_AGENT},
    k8s::view::Node,
    wellknown::{flannel, flannel::Mac},
};

/// The bounds of the fields in the lease's status.
const MAX_TYPE_BYTES: usize = 63;
const MAX_DATA_BYTES: usize = 1024;

pub struct Announcement {
    pub public_ip: Option<Ipv4Addr>,
    pub public_ipv6: Option<Ipv6Addr>,
    pub backend: Option<AnnouncedBackend>,
    pub announced: ConditionUpdate,
}

impl Announcement {
    pub fn of(node: Option<&Node>) -> Self {
        let (mut public_ip, mut public_ipv6) = (None, None);
        let is_on_pod_network =
            |address: &&IpAddr| node.is_some_and(|node| node.pod_cidrs.iter().any(|subnet| subnet.contains(*address)));
        let internal_ips = node.iter().flat_map(|node| &node.internal_ips);
        for address in internal_ips.filter(|address| !is_on_pod_network(address)) {
            match *address {
                IpAddr::V4(address) => public_ip = public_ip.or(Some(address)),
                IpAddr::V6(address) => public_ipv6 = public_ipv6.or(Some(address)),
            }
        }
        let unannounced = |announced| Self { public_ip, public_ipv6, backend: None, announced };
        match node.filter(|node| annotation(node, flannel::SUBNET_MANAGER) == Some("true")).map(Self::parse) {
            Some(Ok(parsed)) => Self {
                public_ip: parsed.public_ip.or(public_ip),
                public_ipv6: parsed.public_ipv6.or(public_ipv6),
                ..parsed
            },
            Some(Err(key)) => unannounced(ConditionUpdate::new_false(
                BAD_ANNOUNCEMENT,
                format!(
                    "The Node's annotation {key} is missing or malformed. Restart its agent or flannel to rewrite it."
                ),
            )),
            None => unannounced(ConditionUpdate::new_false(
                NO_AGENT,
                "No agent has announced this node. That is expected if the cluster has another pod network.",
            )),
        }
    }

    /// The error is the annotation at fault.
    fn parse(node: &Node) -> Result<Self, &'static str> {
        let type_ = annotation(node, flannel::BACKEND_TYPE).filter(|type_| type_.len() <= MAX_TYPE_BYTES);
        let type_ = type_.ok_or(flannel::BACKEND_TYPE)?;
        let data = |key| match annotation(node, key) {
            Some(data) if data.len() > MAX_DATA_BYTES || (type_ == "vxlan" && flannel::vtep_mac(data).is_none()) => {
                Err(key)
            }
            data => Ok(data.map(String::from)),
        };
        let backend = AnnouncedBackend {
            type_: type_.into(),
            data: data(flannel::BACKEND_DATA)?,
            data_v6: data(flannel::BACKEND_V6_DATA)?,
        };
        if type_ == "vxlan" && backend.data.is_none() && backend.data_v6.is_none() {
            return Err(flannel::BACKEND_DATA);
        }
        Ok(Self {
            public_ip: address(node, flannel::PUBLIC_IP)?,
            public_ipv6: address(node, flannel::PUBLIC_IPV6)?,
            backend: Some(backend),
            announced: ConditionUpdate::new_true(ANNOUNCED, "The node's agent has said how to reach its pods."),
        })
    }
}

fn annotation<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.annotations.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

fn address<A: FromStr + Copy + Into<IpAddr>>(node: &Node, key: &'static str) -> Result<Option<A>, &'static str> {
    let address = annotation(node, key).map(str::parse::<A>).transpose().map_err(|_| key)?;
    // flannel writes 0.0.0.0 for a family that it does not use.
    Ok(address.filter(|address| !(*address).into().is_unspecified()))
}

/// A tunnel's MAC address, and whether the tunnel is the IPv4 one. Each family has a device of its own.
pub type Tunnel = (Mac, bool);

pub fn tunnels(backend: Option<&AnnouncedBackend>) -> Vec<Tunnel> {
    let data = backend.into_iter().flat_map(|backend| [(&backend.data, true), (&backend.data_v6, false)]);
    data.filter_map(|(data, is_v4)| Some((flannel::vtep_mac(data.as_ref()?)?, is_v4))).collect()
}
