//! This node's side of the pod network, and the kernel entries by which it reaches one peer.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use crate::agent::{
    backend::{self, Backend, Datapath},
    desired::{NodeConfig, Peer},
    family::Family,
    netlink::{entry::Entry, snapshot::Snapshot},
};

pub struct LocalNetwork {
    pub backend: Box<dyn Backend>,
    /// One for each IP family that works.
    pub datapaths: Vec<Datapath>,
    /// The machine's other networks, whose routes the agent must not replace.
    pub attached: BTreeSet<IpNet>,
}

#[derive(Debug, Default, PartialEq)]
pub struct PeerRouting {
    pub entries: Vec<Entry>,
    /// Otherwise `entries` only keep the peer's traffic from leaving in clear.
    pub is_routed: bool,
    /// Why the peer, or one of its subnets, is not routed.
    pub skipped: Option<String>,
}

impl Default for LocalNetwork {
    fn default() -> Self {
        Self { backend: backend::for_config(&NodeConfig::default()), datapaths: Vec::new(), attached: BTreeSet::new() }
    }
}

impl LocalNetwork {
    pub fn route(&self, peer: &Peer) -> PeerRouting {
        let mut routing = self.route_announced(peer);
        routing.is_routed = !routing.entries.is_empty();
        if !routing.is_routed {
            let blocking_route = |subnet| {
                let datapath =
                    self.datapath_for(subnet).filter(|datapath| self.check_foreign(datapath, subnet).is_ok())?;
                self.backend.blocking_route(datapath, subnet)
            };
            routing.entries = peer.held_subnets().filter_map(blocking_route).collect();
        }
        routing
    }

    fn route_announced(&self, peer: &Peer) -> PeerRouting {
        let skip = |reason: String| PeerRouting { skipped: Some(reason), ..PeerRouting::default() };
        let ours = self.backend.name();
        let endpoints = match peer {
            Peer::NotAnnounced => return skip("it has not announced itself".into()),
            Peer::Refused(reason) => return skip(reason.to_string()),
            Peer::Unrouted { cause, .. } => return self.route_announced(cause),
            Peer::Announced { backend, .. } if **backend != *ours => {
                return skip(format!("its backend is {backend:?} and this node's is {ours}; all must use the same"));
            }
            Peer::Announced { endpoints, .. } => endpoints,
        };
        let mut routing = PeerRouting::default();
        for endpoint in endpoints {
            let Some(datapath) = self.datapath_for(endpoint.subnet) else { continue };
            let checked = self.check_foreign(datapath, endpoint.subnet);
            match checked.and_then(|()| self.backend.peer_entries(datapath, peer, endpoint)) {
                Ok(entries) => routing.entries.extend(entries),
                Err(reason) => routing.skipped = Some(format!("its subnet {} {reason}", endpoint.subnet)),
            }
        }
        if routing == PeerRouting::default() {
            return skip("it shares no working IP family with this node; give both a subnet of one family".into());
        }
        routing
    }

    fn datapath_for(&self, subnet: IpNet) -> Option<&Datapath> {
        self.datapaths.iter().find(|datapath| datapath.family() == Family::of(subnet.addr()))
    }

    /// Rejects a subnet whose route would capture this node's own traffic, whatever the backend.
    fn check_foreign(&self, datapath: &Datapath, subnet: IpNet) -> Result<(), String> {
        let own_subnet = datapath.subnet;
        if subnet.contains(&own_subnet) || own_subnet.contains(&subnet) {
            return Err(format!("overlaps this node's, {own_subnet}"));
        }
        if subnet.contains(&datapath.uplink.address) || self.attached.contains(&subnet) {
            return Err("is a network that this machine is attached to".into());
        }
        Ok(())
    }

    /// The datapath that `subnet` has had so far, if `backend` is the same and the datapath's devices still exist.
    pub fn reusable_datapath(&self, backend: &dyn Backend, snapshot: &Snapshot, subnet: IpNet) -> Option<&Datapath> {
        let datapath = self.datapaths.iter().find(|datapath| datapath.subnet == subnet)?;
        let tunnel = datapath.tunnel.and_then(|tunnel| snapshot.link(tunnel.index)).filter(|link| link.up);
        let is_usable = self.backend.name() == backend.name()
            && snapshot.link(datapath.uplink.index).is_some()
            && tunnel.map(|link| link.name.clone()) == backend.tunnel_name(datapath.family());
        is_usable.then_some(datapath)
    }

    pub fn tunnel_indexes(&self) -> Vec<u32> {
        self.datapaths.iter().filter_map(|datapath| Some(datapath.tunnel?.index)).collect()
    }

    pub fn uses_link(&self, index: u32) -> bool {
        let is_tunnel = |datapath: &Datapath| datapath.tunnel.is_some_and(|tunnel| tunnel.index == index);
        self.datapaths.iter().any(|datapath| {
            let is_other_uplink = datapath.other_uplink.as_ref().is_some_and(|uplink| uplink.index == index);
            datapath.uplink.index == index || is_other_uplink || is_tunnel(datapath)
        })
    }

    /// The addresses at which this node sends and answers probes.
    pub fn probe_sources(&self) -> Vec<IpAddr> {
        let source = |datapath: &Datapath| self.backend.probe_address(datapath.subnet, datapath.uplink.address);
        self.datapaths.iter().map(source).collect()
    }

    /// One address for each of the peer's routed subnets.
    pub fn probe_targets(&self, peer: &Peer) -> Vec<IpAddr> {
        let target = |entry| match entry {
            Entry::Route { subnet, gateway, .. } => {
                Some(self.backend.probe_address(subnet, gateway.unwrap_or(subnet.network())))
            }
            _ => None,
        };
        self.route(peer).entries.into_iter().filter_map(target).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        agent::{backend::Tunnel, desired::Endpoint, uplink::Uplink},
        api::{
            self,
            Backend::{HostGw, Vxlan, Wireguard},
        },
        wellknown::flannel::Mac,
    };

    const MAC: Mac = [2, 0, 0, 0, 0, 2];

    fn network(backend: api::Backend, direct_routing: bool) -> LocalNetwork {
        let datapath = Datapath {
            subnet: "10.244.1.0/24".parse().unwrap(),
            uplink: Uplink { index: 2, name: "eth0".into(), address: [192, 0, 2, 11].into(), pod_mtu: 1450 },
            other_uplink: None,
            public_address: None,
            on_link: vec!["192.0.2.0/24".parse().unwrap()],
            tunnel: (backend != HostGw).then_some(Tunnel { index: 5, mac: Some([2; 6]) }),
        };
        let backend = backend::for_config(&NodeConfig { backend, direct_routing, ..NodeConfig::sample() });
        LocalNetwork { backend, datapaths: vec![datapath], attached: ["172.17.0.0/16".parse().unwrap()].into() }
    }

    fn peer(backend: &str, subnet: &str, address: &str, mac: Option<Mac>) -> Peer {
        let endpoint =
            Endpoint { subnet: subnet.parse().unwrap(), address: address.parse().ok(), private_address: None, mac };
        Peer::Announced { backend: backend.into(), endpoints: [endpoint].into(), wireguard: None }
    }

    #[test]
    fn direct_routes_need_the_setting_and_a_shared_link() {
        for (backend, direct, address, link) in [
            (Vxlan, false, "192.0.2.12", Some(5)),
            (Vxlan, true, "192.0.2.12", Some(2)),
            (Vxlan, true, "198.51.100.12", Some(5)),
            (HostGw, false, "192.0.2.12", Some(2)),
            (HostGw, false, "198.51.100.12", None),
        ] {
            let network = network(backend, direct);
            let peer = peer(network.backend.name(), "10.244.2.0/24", address, Some(MAC));
            let routed = match network.route(&peer).entries.last() {
                Some(Entry::Route { link, .. }) => Some(*link),
                _ => None,
            };
            assert_eq!(routed, link, "{backend:?} {direct} {address}");
        }
    }

    #[test]
    fn nodes_behind_one_router_use_their_private_addresses() {
        for (own, own_public, private, expected) in [
            ("10.0.0.11", Some("198.51.100.1"), "10.9.9.9", "10.9.9.9"),
            ("10.0.0.11", Some("198.51.100.2"), "10.0.0.12", "198.51.100.1"),
            ("10.0.0.11", None, "10.0.0.12", "10.0.0.12"),
            ("10.0.0.11", None, "10.0.0.11", "198.51.100.1"),
            ("10.0.0.11", None, "10.9.9.9", "198.51.100.1"),
            ("192.0.2.11", None, "10.0.0.12", "198.51.100.1"),
        ] {
            let mut network = network(Vxlan, false);
            let mut peer = peer("vxlan", "10.244.2.0/24", "198.51.100.1", Some(MAC));
            network.datapaths[0].uplink.address = own.parse().unwrap();
            network.datapaths[0].on_link.push("10.0.0.0/24".parse().unwrap());
            network.datapaths[0].public_address = own_public.map(|address| address.parse().unwrap());
            if let Peer::Announced { endpoints, .. } = &mut peer {
                endpoints[0].private_address = private.parse().ok();
            }
            let expected = Entry::Fdb { link: 5, mac: MAC, remote: expected.parse().unwrap() };
            assert_eq!(network.route(&peer).entries[1], expected, "{own_public:?} {private}");
        }
    }

    #[test]
    fn with_wireguard_a_peer_without_a_key_is_routed_into_the_tunnel() {
        let subnet = "10.244.2.0/24".parse().unwrap();
        let silent = Peer::Unrouted { subnets: [subnet].into(), cause: Peer::NotAnnounced.into() };
        for peer in [silent, peer("vxlan", "10.244.2.0/24", "192.0.2.12", Some(MAC))] {
            let routing = network(Wireguard, false).route(&peer);
            assert_eq!(
                (routing.is_routed, routing.entries),
                (false, vec![Entry::own_route(subnet, 5, subnet.network(), true)])
            );
        }
    }

    #[test]
    fn each_backend_has_its_own_probe_addresses() {
        for (backend, direct, expected) in [
            (Vxlan, false, "[10.244.1.0] [10.244.2.0]"),
            (Vxlan, true, "[10.244.1.0] [10.244.2.0]"),
            (HostGw, false, "[192.0.2.11] [192.0.2.12]"),
        ] {
            let network = network(backend, direct);
            let peer = peer(network.backend.name(), "10.244.2.0/24", "192.0.2.12", Some(MAC));
            assert_eq!(format!("{:?} {:?}", network.probe_sources(), network.probe_targets(&peer)), expected);
        }
    }

    #[test]
    fn a_broken_peer_is_skipped_with_a_reason() {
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
            let PeerRouting { entries, skipped, .. } = network(Vxlan, false).route(&peer);
            assert!(entries.is_empty() && skipped.as_ref().unwrap().contains(reason), "{peer:?}: {skipped:?}");
        }
    }
}
