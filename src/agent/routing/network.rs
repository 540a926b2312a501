//! This node's side of the pod network, and the kernel entries by which it reaches one peer.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use crate::agent::{
    backend::{self, Backend, Datapath},
    desired::{Endpoint, NodeConfig, Peer, is_unicast},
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
        let skip = |reason: String| PeerRouting { entries: Vec::new(), skipped: Some(reason) };
        let ours = self.backend.name();
        let endpoints = match peer {
            Peer::NotAnnounced => return skip("it has not announced itself".into()),
            Peer::Refused(reason) => return skip(reason.to_string()),
            Peer::Announced { backend, .. } if **backend != *ours => {
                return skip(format!("its backend is {backend:?} and this node's is {ours}; all must use the same"));
            }
            Peer::Announced { endpoints, .. } => endpoints,
        };
        let mut routing = PeerRouting::default();
        for endpoint in endpoints {
            let family = Family::of(endpoint.subnet.addr());
            let Some(datapath) = self.datapaths.iter().find(|datapath| datapath.family() == family) else { continue };
            match self.entries(datapath, endpoint) {
                Ok(entries) => routing.entries.extend(entries),
                Err(reason) => routing.skipped = Some(format!("its subnet {} {reason}", endpoint.subnet)),
            }
        }
        if routing == PeerRouting::default() {
            return skip("it shares no working IP family with this node; give both a subnet of one family".into());
        }
        routing
    }

    /// Rejects an endpoint that would capture this node's own traffic, whatever the backend.
    fn entries(&self, datapath: &Datapath, endpoint: &Endpoint) -> Result<Vec<Entry>, String> {
        let (subnet, own_subnet, own_address) = (endpoint.subnet, datapath.subnet, datapath.uplink.address);
        if subnet.contains(&own_subnet) || own_subnet.contains(&subnet) {
            return Err(format!("overlaps this node's, {own_subnet}"));
        }
        if subnet.contains(&own_address) || self.attached.contains(&subnet) {
            return Err("is a network that this machine is attached to".into());
        }
        let remote = endpoint.address.ok_or("is announced with no address")?;
        if !is_unicast(remote) || remote == own_address || subnet.contains(&remote) || own_subnet.contains(&remote) {
            return Err(format!("is announced at {remote}, which cannot be another node's address"));
        }
        self.backend.peer_entries(datapath, endpoint, remote)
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
        self.datapaths.iter().any(|datapath| datapath.uplink.index == index || is_tunnel(datapath))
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
        agent::{backend::Tunnel, uplink::Uplink},
        api::{
            self,
            Backend::{HostGw, Vxlan},
        },
        wellknown::flannel::Mac,
    };

    const MAC: Mac = [2, 0, 0, 0, 0, 2];

    fn network(backend: api::Backend, direct_routing: bool) -> LocalNetwork {
        let datapath = Datapath {
            subnet: "10.244.1.0/24".parse().unwrap(),
            uplink: Uplink { index: 2, name: "eth0".into(), address: [192, 0, 2, 11].into(), pod_mtu: 1450 },
            on_link: vec!["192.0.2.0/24".parse().unwrap()],
            tunnel: (backend == Vxlan).then_some(Tunnel { index: 5, mac: Some([2; 6]) }),
        };
        let backend = backend::for_config(&NodeConfig { backend, direct_routing, ..NodeConfig::sample() });
        LocalNetwork { backend, datapaths: vec![datapath], attached: ["172.17.0.0/16".parse().unwrap()].into() }
    }

    fn peer(backend: &str, subnet: &str, address: &str, mac: Option<Mac>) -> Peer {
        let endpoint = Endpoint { subnet: subnet.parse().unwrap(), address: address.parse().ok(), mac };
        Peer::Announced { backend: backend.into(), endpoints: [endpoint].into() }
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
            let PeerRouting { entries, skipped } = network(Vxlan, false).route(&peer);
            assert!(entries.is_empty() && skipped.as_ref().unwrap().contains(reason), "{peer:?}: {skipped:?}");
        }
    }
}
