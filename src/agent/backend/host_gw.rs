//! The backend `host-gw`: a plain route to each peer. All nodes must share one link.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Backend, Datapath};
use crate::agent::{
    desired::{Endpoint, Peer},
    netlink::entry::Entry,
};

pub struct HostGw;

impl Backend for HostGw {
    fn name(&self) -> &'static str {
        "host-gw"
    }

    fn has_direct_routes(&self) -> bool {
        true
    }

    fn peer_entries(&self, datapath: &Datapath, _: &Peer, peer: &Endpoint) -> Result<Vec<Entry>, String> {
        let remote = datapath.remote_of(peer)?;
        match datapath.direct_route(peer.subnet, remote) {
            Some(route) => Ok(vec![route]),
            None => Err(format!("lies behind {remote}, which is not on {}'s link; use vxlan", datapath.uplink.name)),
        }
    }

    /// A node has no address in its subnet until its first pod starts.
    fn probe_address(&self, _subnet: IpNet, node_address: IpAddr) -> IpAddr {
        node_address
    }
}
