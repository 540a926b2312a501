//! The entries by which this node reaches one peer.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use super::{
    entry::{Entry, PROTOCOL},
    uplink::Uplink,
};
use crate::{
    agent::wanted::{End, Family, Peer, backend_name},
    api::Backend,
    wellknown::flannel::Mac,
};

/// This node's side of the network, as it has been set up.
#[derive(Default)]
pub struct Layout {
    pub backend: Backend,
    pub direct_routing: bool,
    /// One for each family that works.
    pub paths: Vec<Path>,
    /// The ranges of the machine's other networks, whose routes are not ours to replace.
    pub attached: BTreeSet<IpNet>,
}

#[derive(Clone)]
pub struct Path {
    pub subnet: IpNet,
    pub uplink: Uplink,
    /// What the uplink reaches with no gateway.
    pub on_link: Vec<IpNet>,
    pub tunnel: Option<Tunnel>,
}

#[derive(Clone, Copy)]
pub struct Tunnel {
    pub index: u32,
    pub mac: Mac,
}

#[derive(Debug, Default, PartialEq)]
pub struct Routing {
    pub entries: Vec<Entry>,
    /// Why the peer, or one of its subnets, is not routed.
    pub skipped: Option<String>,
}

impl Path {
    /// The address at which this node sends and answers probes.
    pub fn probe_source(&self) -> IpAddr {
        if self.tunnel.is_some() { self.subnet.network() } else { self.uplink.address }
    }
}

impl Layout {
    /// With VXLAN every node has the first address of its subnet. With host-gw a node has no address in its subnet
    /// until its first pod starts, so the route's next hop is probed.
    pub fn probe_addresses(&self, peer: &Peer) -> Vec<IpAddr> {
        let address = |entry| match entry {
            Entry::Route { subnet, .. } if self.backend == Backend::Vxlan => Some(subnet.network()),
            Entry::Route { gateway, .. } => gateway,
            _ => None,
        };
        self.route(peer).entries.into_iter().filter_map(address).collect()
    }

    pub fn tunnels(&self) -> Vec<u32> {
        self.paths.iter().filter_map(|path| Some(path.tunnel?.index)).collect()
    }

    pub fn route(&self, peer: &Peer) -> Routing {
        let skip = |why: String| Routing { entries: Vec::new(), skipped: Some(why) };
        let ours = backend_name(self.backend);
        let ends = match peer {
            Peer::Silent => return skip("it has not announced itself".into()),
            Peer::Refused(why) => return skip(why.to_string()),
            Peer::Announced { backend, .. } if **backend != *ours => {
                return skip(format!("its backend is {backend:?} and this node's is {ours}; all must use the same"));
            }
            Peer::Announced { ends, .. } => ends,
        };
        let mut routing = Routing::default();
        for end in ends {
            let family = Family::of(end.subnet.addr());
            let path = self.paths.iter().find(|path| Family::of(path.subnet.addr()) == family);
            match path.map(|path| self.entries(path, end)) {
                Some(Ok(entries)) => routing.entries.extend(entries),
                Some(Err(why)) => routing.skipped = Some(format!("its subnet {} {why}", end.subnet)),
                None => {}
            }
        }
        if routing == Routing::default() {
            return skip("it shares no working IP family with this node; give both a subnet of one family".into());
        }
        routing
    }

    fn entries(&self, path: &Path, end: &End) -> Result<Vec<Entry>, String> {
        let (subnet, own) = (end.subnet, path.subnet);
        if subnet.contains(&own) || own.contains(&subnet) {
            return Err(format!("overlaps this node's, {own}"));
        }
        if subnet.contains(&path.uplink.address) || self.attached.contains(&subnet) {
            return Err("is a network that this machine is attached to".into());
        }
        let remote = end.address.ok_or("is announced with no address")?;
        if !is_unicast(remote) || remote == path.uplink.address || subnet.contains(&remote) || own.contains(&remote) {
            return Err(format!("is announced at {remote}, which cannot be another node's address"));
        }
        let route = |link, gateway, onlink| Entry::Route { subnet, link, gateway, onlink, protocol: PROTOCOL };
        let is_on_link = path.on_link.iter().any(|range| range.contains(&remote));
        match path.tunnel {
            Some(Tunnel { index: link, mac: own_mac }) if !(self.direct_routing && is_on_link) => {
                let mac = end.mac.ok_or("is announced with backend data that holds no usable VtepMAC")?;
                if mac == own_mac {
                    return Err("is announced with this node's tunnel MAC".into());
                }
                let address = subnet.network();
                let tunnelled = route(link, Some(address), true);
                Ok(vec![Entry::Neighbour { link, address, mac }, Entry::Fdb { link, mac, remote }, tunnelled])
            }
            _ if is_on_link => Ok(vec![route(path.uplink.index, Some(remote), false)]),
            _ => Err(format!("lies behind {remote}, which is not on {}'s link; use vxlan", path.uplink.name)),
        }
    }
}

pub fn is_unicast(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.to_ipv4_mapped().is_some(),
    };
    !(is_special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = [2, 0, 0, 0, 0, 2];

    fn layout(backend: Backend, direct_routing: bool) -> Layout {
        let path = Path {
            subnet: "10.244.1.0/24".parse().unwrap(),
            uplink: Uplink { index: 2, name: "eth0".into(), address: [192, 0, 2, 11].into(), pod_mtu: 1450 },
            on_link: vec!["192.0.2.0/24".parse().unwrap()],
            tunnel: (backend == Backend::Vxlan).then_some(Tunnel { index: 5, mac: [2; 6] }),
        };
        Layout { backend, direct_routing, paths: vec![path], attached: ["172.17.0.0/16".parse().unwrap()].into() }
    }

    fn peer(backend: &str, subnet: &str, address: &str, mac: Option<Mac>) -> Peer {
        let end = End { subnet: subnet.parse().unwrap(), address: address.parse().ok(), mac };
        Peer::Announced { backend: backend.into(), ends: [end].into() }
    }

    #[test]
    fn a_peer_is_reached_directly_only_where_that_is_asked_for_and_possible() {
        for (backend, direct, address, link) in [
            (Backend::Vxlan, false, "192.0.2.12", Some(5)),
            (Backend::Vxlan, true, "192.0.2.12", Some(2)),
            (Backend::Vxlan, true, "198.51.100.12", Some(5)),
            (Backend::HostGw, false, "192.0.2.12", Some(2)),
            (Backend::HostGw, false, "198.51.100.12", None),
        ] {
            let peer = peer(backend_name(backend), "10.244.2.0/24", address, Some(MAC));
            let routed = match layout(backend, direct).route(&peer).entries.last() {
                Some(Entry::Route { link, .. }) => Some(*link),
                _ => None,
            };
            assert_eq!(routed, link, "{backend:?} {direct} {address}");
        }
    }

    #[test]
    fn a_broken_peer_gets_no_entry_and_a_reason() {
        for (peer, reason) in [
            (peer("wireguard", "10.244.2.0/24", "192.0.2.12", None), "its backend is"),
            (peer("vxlan", "10.244.2.0/24", "192.0.2.12", None), "no usable VtepMAC"),
            (peer("vxlan", "10.244.2.0/24", "192.0.2.12", Some([2; 6])), "this node's tunnel MAC"),
            (peer("vxlan", "10.244.2.0/24", "", Some(MAC)), "no address"),
            (peer("vxlan", "10.244.2.0/24", "0.0.0.0", Some(MAC)), "cannot be another node's"),
            (peer("vxlan", "10.244.2.0/24", "10.244.2.9", Some(MAC)), "cannot be another node's"),
            (peer("vxlan", "10.244.0.0/16", "192.0.2.12", Some(MAC)), "overlaps"),
            (peer("vxlan", "192.0.2.0/25", "198.51.100.1", Some(MAC)), "attached"),
            (peer("vxlan", "172.17.0.0/16", "192.0.2.12", Some(MAC)), "attached"),
            (peer("vxlan", "fd00::/64", "2001:db8::12", Some(MAC)), "no working IP family"),
        ] {
            let Routing { entries, skipped } = layout(Backend::Vxlan, false).route(&peer);
            assert!(entries.is_empty() && skipped.as_ref().unwrap().contains(reason), "{peer:?}: {skipped:?}");
        }
    }
}
