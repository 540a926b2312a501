//! Every node that has announced a key, indexed by ID, name and subnet. It is all that an idle peer costs.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ahash::HashMap;
use ipnet::IpNet;

use crate::{
    agent::{
        desired::{Peer, WireguardPeer, is_public},
        family::Family,
    },
    wellknown::wireguard::{NodeId, PublicKey},
};

/// All nodes choose their relays among the same few, so that each can tell where to look for another.
const RELAY_POOL: usize = 8;

pub struct Entry {
    pub name: Arc<str>,
    peer: Arc<Peer>,
    pub announced: Arc<WireguardPeer>,
    /// A dual-stack flannel has a device for each family, with one key. Each device gets an entry.
    only_family: Option<Family>,
}

impl Entry {
    pub fn key(&self) -> PublicKey {
        self.announced.data.public_key
    }

    /// False for a node that speaks only WireGuard.
    pub fn speaks_probes(&self) -> bool {
        self.announced.data.version > 0
    }

    fn has_family(&self, address: IpAddr) -> bool {
        self.only_family.is_none_or(|family| family == Family::of(address))
    }

    pub fn subnets(&self) -> impl Iterator<Item = IpNet> {
        self.peer.subnets().filter(|subnet| self.has_family(subnet.addr()))
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let WireguardPeer { data, ipv6_port } = &*self.announced;
        let port = move |ip: IpAddr| ipv6_port.filter(|_| ip.is_ipv6()).unwrap_or(data.port);
        let ips = data.addresses.iter().chain(&data.external_addresses).copied();
        ips.filter(|ip| self.has_family(*ip)).map(move |ip| SocketAddr::new(ip, port(ip)))
    }

    /// How good a relay the node is likely to make. Lower is better.
    fn relay_rank(&self) -> Option<u8> {
        if !self.speaks_probes() {
            return None;
        }
        let has_public =
            |is_ipv4| self.addresses().any(|address| address.is_ipv4() == is_ipv4 && is_public(address.ip()));
        match (self.announced.data.reachable, has_public(true)) {
            (true, true) => Some(0),
            (false, true) => Some(1),
            // Its private address may be reachable from only some of the sites.
            (true, false) => Some(2),
            // A site's router usually filters IPv6 just as it does IPv4, although the addresses are public.
            (false, false) => has_public(false).then_some(3),
        }
    }
}

/// The ID of the IPv6 device of a dual-stack flannel.
pub fn second_device_id(key: &PublicKey) -> NodeId {
    NodeId::of(&[&key.0[..], b"IPv6"].concat())
}

#[derive(Default)]
pub struct Directory {
    entries: HashMap<NodeId, Entry>,
    by_name: HashMap<Arc<str>, NodeId>,
    /// Each subnet's first address and prefix length. For a moment two nodes may have the same subnet.
    by_subnet: BTreeSet<(IpAddr, u8, NodeId)>,
    relays: BTreeSet<(u8, NodeId)>,
    /// Nodes that announce a key which another has. The operator refuses them, but this agent may hear of that late.
    duplicates: HashMap<Arc<str>, Arc<Peer>>,
}

impl Directory {
    pub fn get(&self, id: &NodeId) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn key_of(&self, name: &str) -> Option<PublicKey> {
        self.entries.get(self.by_name.get(name)?).map(Entry::key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeId, &Entry)> {
        self.entries.iter()
    }

    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.by_name.keys().chain(self.duplicates.keys())
    }

    pub fn owner_of(&self, address: IpAddr) -> Option<NodeId> {
        let (first, length, id) = *self.by_subnet.range(..=(address, u8::MAX, NodeId([u8::MAX; 12]))).next_back()?;
        IpNet::new(first, length).ok()?.contains(&address).then_some(id)
    }

    /// Scans all peers.
    pub fn plain_peer_at(&self, remote: SocketAddr) -> Option<NodeId> {
        let mut plain = self.entries.iter().filter(|(_, entry)| !entry.speaks_probes());
        plain.find(|(_, entry)| entry.addresses().any(|address| address == remote)).map(|(id, _)| *id)
    }

    pub fn is_relay(&self, id: NodeId) -> bool {
        self.relays.iter().take(RELAY_POOL + 1).any(|(_, relay)| *relay == id)
    }

    /// The nodes at which `client` can be reached, in the order in which it tries them.
    pub fn relays_of(&self, client: NodeId) -> Vec<NodeId> {
        let mut pool: Vec<_> = self.relays.iter().filter(|(_, id)| *id != client).take(RELAY_POOL).copied().collect();
        // IDs are hashes, so this order spreads the clients over the pool.
        pool.sort_by_key(|(rank, id)| (*rank, std::array::from_fn::<_, 4, _>(|at| id.0[11 - at] ^ client.0[11 - at])));
        pool.into_iter().map(|(_, id)| id).collect()
    }

    /// Returns the IDs whose entries have changed or gone. `None` removes the peer.
    pub fn set(&mut self, name: &Arc<str>, peer: Option<&Arc<Peer>>) -> Vec<NodeId> {
        let current = self.by_name.get(name).and_then(|id| self.entries.get(id));
        if current.is_some_and(|entry| Some(&entry.peer) == peer) {
            return Vec::new();
        }
        let removed = self.remove(name);
        if let Some(peer) = peer {
            self.insert(name, peer);
        }
        if !removed.is_empty() {
            std::mem::take(&mut self.duplicates).iter().for_each(|(name, peer)| self.insert(name, peer));
        }
        removed
    }

    fn remove(&mut self, name: &str) -> Vec<NodeId> {
        self.duplicates.remove(name);
        let first = self.by_name.remove(name);
        let with_two_devices = first.and_then(|id| self.entries.get(&id)).filter(|entry| entry.only_family.is_some());
        let ids: Vec<_> =
            first.into_iter().chain(with_two_devices.map(|entry| second_device_id(&entry.key()))).collect();
        for id in &ids {
            let Some(entry) = self.entries.remove(id) else { continue };
            entry.subnets().for_each(|subnet| _ = self.by_subnet.remove(&(subnet.network(), subnet.prefix_len(), *id)));
            if let Some(rank) = entry.relay_rank() {
                self.relays.remove(&(rank, *id));
            }
        }
        ids
    }

    fn insert(&mut self, name: &Arc<str>, peer: &Arc<Peer>) {
        let Some(announced) = peer.wireguard() else { return };
        let key = announced.data.public_key;
        let first_id = key.id();
        if self.entries.contains_key(&first_id) {
            self.duplicates.insert(name.clone(), peer.clone());
            return;
        }
        let devices = match announced.ipv6_port {
            None => vec![(first_id, None)],
            Some(_) => vec![(first_id, Some(Family::V4)), (second_device_id(&key), Some(Family::V6))],
        };
        self.by_name.insert(name.clone(), first_id);
        for (id, only_family) in devices {
            let (name, peer, announced) = (name.clone(), peer.clone(), announced.clone());
            let entry = Entry { name, peer, announced, only_family };
            self.by_subnet.extend(entry.subnets().map(|subnet| (subnet.network(), subnet.prefix_len(), id)));
            self.relays.extend(entry.relay_rank().map(|rank| (rank, id)));
            self.entries.insert(id, entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(directory: &mut Directory, name: &str, key: u8, subnet: &str, address: &str) -> NodeId {
        let key = PublicKey([key; 32]);
        directory.set(&name.into(), Some(&Peer::sample_wireguard(key, subnet, address)));
        key.id()
    }

    #[test]
    fn an_address_belongs_to_the_node_with_its_subnet() {
        let mut directory = Directory::default();
        let a = add(&mut directory, "a", 1, "10.1.1.0/24", "192.0.2.1");
        let b = add(&mut directory, "b", 2, "fd00:1::/64", "192.0.2.2");
        let owners = ["10.1.1.0", "10.1.1.255", "10.1.2.0", "10.1.0.255", "fd00:1::9", "::1"]
            .map(|address| directory.owner_of(address.parse().unwrap()));
        assert_eq!(owners, [Some(a), Some(a), None, None, Some(b), None]);
    }

    #[test]
    fn a_copied_key_stays_with_its_first_holder() {
        let mut directory = Directory::default();
        let id = add(&mut directory, "owner", 1, "10.1.1.0/24", "192.0.2.1");
        add(&mut directory, "copier", 1, "10.1.2.0/24", "192.0.2.2");
        add(&mut directory, "owner", 1, "10.1.1.0/24", "192.0.2.9");
        assert_eq!((&*directory.get(&id).unwrap().name, directory.owner_of([10, 1, 2, 1].into())), ("owner", None));
        directory.set(&"owner".into(), None);
        assert_eq!(&*directory.get(&id).unwrap().name, "copier");
    }

    #[test]
    fn only_a_few_nodes_with_public_addresses_are_relays() {
        let mut directory = Directory::default();
        for (number, address) in (1..).zip(["192.168.1.1", "100.64.0.1", "fd00::1", "10.0.0.1"]) {
            add(&mut directory, address, number, &format!("10.1.{number}.0/24"), address);
        }
        assert_eq!(directory.relays_of(NodeId([0; 12])), []);
        for number in 10..50 {
            add(&mut directory, &number.to_string(), number, &format!("10.1.{number}.0/24"), "192.0.2.1");
        }
        let firsts: BTreeSet<_> = (0..200).map(|client| directory.relays_of(NodeId::of(&[client]))[0]).collect();
        assert_eq!(firsts.len(), RELAY_POOL);
    }
}
