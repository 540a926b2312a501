//! The ways in which pod traffic can travel between nodes.
//!
//! To add a backend, implement [`Backend`] in a file of its own, and name it in [`for_config`] and, if it has a
//! device, in [`is_own_tunnel`]. Its settings go into [`NodeConfig`], and what it reads of a peer into [`Endpoint`].

mod host_gw;
mod vxlan;
pub mod wireguard;

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    desired::{Endpoint, NodeConfig, Peer, TunnelMacs, is_public, is_unicast},
    error::HostError,
    family::Family,
    netlink::{
        Netlink,
        entry::Entry,
        snapshot::{Link, Snapshot},
    },
    uplink::{self, LastUplinks, Uplink},
};
use crate::{api, wellknown::flannel::Mac};

/// The defaults describe a backend that has no tunnel device.
pub trait Backend: Send {
    /// The value of the annotation `backend-type`. Nodes route only to peers with the same value.
    fn name(&self) -> &'static str;

    /// The value of the annotation `backend-data`, which tells peers how to reach this datapath.
    fn annotation_data(&self, _datapath: &Datapath) -> String {
        "null".into()
    }

    /// The bytes that encapsulation adds to each packet.
    fn overhead(&self, _family: Family) -> u32 {
        0
    }

    /// The uplink for the pods of `family`, and that of the other family if the backend can use it too.
    fn choose_uplinks(
        &self,
        snapshot: &Snapshot,
        config: &NodeConfig,
        family: Family,
        last: &LastUplinks,
    ) -> Result<(Uplink, Option<Uplink>), HostError> {
        Ok((uplink::choose(snapshot, config, family, self.overhead(family), last.get(&family))?, None))
    }

    fn tunnel_name(&self, _family: Family) -> Option<String> {
        None
    }

    /// Creates or repairs the tunnel device, and sets `datapath.tunnel`. Returns whether the device had to change.
    fn ensure_tunnel(
        &self,
        _netlink: &mut Netlink,
        _snapshot: &Snapshot,
        _datapath: &mut Datapath,
        _saved_macs: &mut TunnelMacs,
    ) -> Result<bool, HostError> {
        Ok(false)
    }

    /// Whether some peers may be routed over the uplink itself, without encapsulation.
    fn has_direct_routes(&self) -> bool;

    /// The kernel entries that lead to one of a peer's subnets.
    /// The error completes the sentence "its subnet X ...".
    fn peer_entries(&self, datapath: &Datapath, peer: &Peer, endpoint: &Endpoint) -> Result<Vec<Entry>, String>;

    /// For a subnet that cannot be reached: a route that keeps its packets from leaving by the default route.
    fn blocking_route(&self, _datapath: &Datapath, _subnet: IpNet) -> Option<Entry> {
        None
    }

    /// The address at which the node that holds `subnet` sends and answers probes.
    fn probe_address(&self, subnet: IpNet, node_address: IpAddr) -> IpAddr;
}

pub fn for_config(config: &NodeConfig) -> Box<dyn Backend> {
    match config.backend {
        api::Backend::Vxlan => Box::new(vxlan::Vxlan::new(config)),
        api::Backend::HostGw => Box::new(host_gw::HostGw),
        api::Backend::Wireguard => Box::new(wireguard::Wireguard::new(config)),
    }
}

/// Whether any backend of the agent made or adopted this device.
pub fn is_own_tunnel(link: &Link) -> bool {
    vxlan::is_own_device(link) || wireguard::is_own_device(link)
}

/// How the pod traffic of one IP family leaves this node.
#[derive(Clone)]
pub struct Datapath {
    /// This node's own subnet.
    pub subnet: IpNet,
    pub uplink: Uplink,
    /// The uplink of the other family, if the backend can carry this family's pods over it too.
    pub other_uplink: Option<Uplink>,
    /// The router's address that this node announces in place of its own.
    pub public_address: Option<IpAddr>,
    /// The ranges that the uplink reaches without a gateway.
    pub on_link: Vec<IpNet>,
    pub tunnel: Option<Tunnel>,
}

#[derive(Clone, Copy)]
pub struct Tunnel {
    pub index: u32,
    /// `None` for a layer 3 device.
    pub mac: Option<Mac>,
}

impl Datapath {
    pub fn family(&self) -> Family {
        Family::of(self.subnet.addr())
    }

    /// The validated address of a peer's machine. The error completes the sentence "its subnet X ...".
    fn remote_of(&self, peer: &Endpoint) -> Result<IpAddr, String> {
        let announced = peer.address.ok_or("is announced with no address")?;
        // Few routers pass a packet back into the network from which it came, so neighbours must not use the router.
        let is_behind_same_router = |private: &IpAddr| match self.public_address {
            Some(own) => own == announced,
            // The port is forwarded to only one node of a site, so the others may have no annotation.
            None => {
                let own = self.uplink.address;
                let has_both = |range: &IpNet| range.contains(private) && range.contains(&own);
                !is_public(own) && *private != own && self.on_link.iter().any(has_both)
            }
        };
        let remote = peer.private_address.filter(is_behind_same_router).unwrap_or(announced);
        let is_in_pod_subnet = peer.subnet.contains(&remote) || self.subnet.contains(&remote);
        if !is_unicast(remote) || remote == self.uplink.address || is_in_pod_subnet {
            return Err(format!("is announced at {remote}, which cannot be another node's address"));
        }
        Ok(remote)
    }

    /// The route to `subnet` by way of `remote`, without encapsulation. `None` if `remote` is not on the uplink's link.
    fn direct_route(&self, subnet: IpNet, remote: IpAddr) -> Option<Entry> {
        let is_on_link = self.on_link.iter().any(|range| range.contains(&remote));
        is_on_link.then(|| Entry::own_route(subnet, self.uplink.index, remote, false))
    }
}
