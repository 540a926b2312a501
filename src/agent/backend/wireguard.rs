//! The backend `wireguard`: routes into the TUN device. `agent::wireguard` encrypts what enters it.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use super::{Backend, Datapath, Tunnel};
use crate::{
    agent::{
        desired::{Endpoint, NodeConfig, Peer, TunnelMacs},
        error::HostError,
        family::Family,
        netlink::{
            Netlink, entries,
            entry::Entry,
            link::{self, ALIAS},
            snapshot::{Link, Snapshot},
        },
        uplink::{self, LastUplinks, Uplink},
        wireguard::{DEVICE, MIN_POD_MTU},
    },
    api::reasons::agent::AgentReason,
    wellknown::wireguard::{BACKEND_TYPE, PublicKey},
};

/// The headers of IPv6, UDP, a relay and WireGuard. It is the most that any path adds, so that one MTU serves all.
const OVERHEAD: u32 = 40 + 8 + 16 + 32;
const MAX_POD_MTU: u32 = 9000 - OVERHEAD;

pub struct Wireguard {
    /// The device has the first address of each of the node's subnets.
    addresses: Vec<IpAddr>,
    /// The peers that get a plain route.
    neighbours: BTreeSet<PublicKey>,
}

impl Wireguard {
    pub fn new(config: &NodeConfig) -> Self {
        let with_direct_routing = config.wireguard.as_ref().filter(|wireguard| wireguard.direct_routing);
        Self {
            addresses: config.subnets.iter().map(IpNet::network).collect(),
            neighbours: with_direct_routing.map(|wireguard| wireguard.neighbours.clone()).unwrap_or_default(),
        }
    }
}

impl Backend for Wireguard {
    fn name(&self) -> &'static str {
        BACKEND_TYPE
    }

    /// Pods of either family can use an uplink of either.
    fn choose_uplinks(
        &self,
        snapshot: &Snapshot,
        config: &NodeConfig,
        family: Family,
        last: &LastUplinks,
    ) -> Result<(Uplink, Option<Uplink>), HostError> {
        let choose = |family| uplink::choose(snapshot, config, family, 0, last.get(&family));
        let (mut uplink, other) = match (choose(family), choose(family.pick(Family::V6, Family::V4))) {
            (Ok(uplink), other) => (uplink, other.ok()),
            (Err(_), Ok(other)) => (other, None),
            (Err(error), Err(_)) => return Err(error),
        };
        let link_mtu = other.iter().fold(uplink.pod_mtu, |mtu, other| mtu.min(other.pod_mtu));
        uplink.pod_mtu = link_mtu.saturating_sub(OVERHEAD).clamp(MIN_POD_MTU, MAX_POD_MTU);
        Ok((uplink, other))
    }

    fn tunnel_name(&self, _family: Family) -> Option<String> {
        Some(DEVICE.into())
    }

    fn ensure_tunnel(
        &self,
        netlink: &mut Netlink,
        snapshot: &Snapshot,
        datapath: &mut Datapath,
        _saved_macs: &mut TunnelMacs,
    ) -> Result<bool, HostError> {
        let missing = || HostError::new(AgentReason::KernelError, format!("the device {DEVICE} is missing"));
        let (link, mtu) = (snapshot.link_named(DEVICE).ok_or_else(missing)?, datapath.uplink.pod_mtu);
        let failed = |error| HostError::kernel(&format!("set up the device {DEVICE}"), &error);
        let link_differs = link::repair(netlink, link, mtu, None).map_err(failed)?;
        let addresses_differ =
            link::ensure_addresses(netlink, snapshot, link.index, &self.addresses).map_err(failed)?;
        // The pod bridge exists only once a pod has started. Until then, a decrypted packet for this node's subnet
        // would leave again by the default route, in clear.
        let lacks_route = !snapshot.connected.contains(&(datapath.subnet, link.index));
        if lacks_route {
            entries::add_route_of_last_resort(netlink, datapath.subnet, link.index).map_err(failed)?;
        }
        datapath.tunnel = Some(Tunnel { index: link.index, mac: None });
        Ok(link_differs || addresses_differ || lacks_route)
    }

    fn has_direct_routes(&self) -> bool {
        !self.neighbours.is_empty()
    }

    fn peer_entries(&self, datapath: &Datapath, peer: &Peer, endpoint: &Endpoint) -> Result<Vec<Entry>, String> {
        let data = &peer.wireguard().ok_or("is announced with no usable key")?.data;
        let of_family = data.addresses.iter().filter(|address| Family::of(**address) == datapath.family());
        let mut direct = of_family.filter_map(|address| datapath.direct_route(endpoint.subnet, *address));
        let direct = direct.next().filter(|_| self.neighbours.contains(&data.public_key));
        Ok(vec![direct.or_else(|| self.blocking_route(datapath, endpoint.subnet)).ok_or("has no tunnel to lead into")?])
    }

    /// The engine drops the packets for a subnet whose key it does not know.
    fn blocking_route(&self, datapath: &Datapath, subnet: IpNet) -> Option<Entry> {
        Some(Entry::own_route(subnet, datapath.tunnel?.index, subnet.network(), true))
    }

    fn probe_address(&self, subnet: IpNet, _node_address: IpAddr) -> IpAddr {
        subnet.network()
    }
}

/// The device is created without its alias, and a crash may leave it so.
pub fn is_own_device(link: &Link) -> bool {
    link.is_tun && (link.alias == ALIAS || link.name == DEVICE)
}
