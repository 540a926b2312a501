//! The state of the encrypted network on this node. It does no I/O and is given the time, so tests can simulate NAT.
//!
//! A peer is only an entry in the [`Directory`] until something is sent to it or comes from it. It then gets a
//! [`Contact`], which is dropped again after some minutes without use.

mod budget;
mod greetings;
mod probes;
mod receive;
mod report;
mod send;
#[cfg(test)]
mod tests;
mod timers;

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

// Each packet takes several lookups, on which the standard hash would spend 3% of the time.
use ahash::{HashMap, HashMapExt};
use budget::Budget;
use greetings::Greetings;
use ipnet::IpNet;
pub use report::HubState;

use super::{
    directory::Directory,
    metrics::WireguardMetrics,
    nat::{Nat, NatKind},
    parts::Reassembly,
    paths::{PathKind, Paths, Via},
    peer_addresses::PeerAddresses,
    probe::ProbeKeys,
    tunnel::{Identity, Tunnel},
};
use crate::{
    agent::desired::{Peer, Peers, is_unicast},
    wellknown::wireguard::{NodeId, PrivateKey, PublicKey},
};

/// A tunnel takes 17 KiB, and a scan of the pod network would make one for every node that is down.
const MAX_PENDING_TUNNELS: usize = 512;

/// Where the engine's packets go. Each is given in pieces, to spare a copy.
pub trait Output {
    fn send_udp(&mut self, target: UdpTarget, pieces: &[&[u8]]);
    fn send_to_hub(&mut self, from: NodeId, to: NodeId, message: &[u8]);
    /// Hands a decrypted packet to the kernel.
    fn deliver(&mut self, packet: &[u8]);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UdpTarget {
    pub remote: SocketAddr,
    /// The source address. A NAT router lets an answer in only from the address to which it sent.
    pub local: Option<IpAddr>,
    pub mode: SendMode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SendMode {
    Batched,
    /// For parts. A virtual router may judge a batch by its whole length, and take it for too large.
    Single,
    /// The peer cannot take a message in parts, so IP must fragment it if the path is narrow.
    MayFragment,
}

/// What the engine must know of this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocalNode {
    pub subnets: Vec<IpNet>,
    /// The addresses of its uplinks.
    pub addresses: Vec<IpAddr>,
    pub on_link: Vec<IpNet>,
    pub port: u16,
    pub pod_mtu: usize,
    pub relay: bool,
    pub direct_routing: bool,
}

/// What the engine has found out, and the host controller saves and acts on.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Findings {
    /// The node's addresses at the time. The other findings hold only for those.
    pub addresses: Vec<IpAddr>,
    /// They are new, and the neighbours are still being told.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_moved: bool,
    /// A node behind NAT has reached this one unasked.
    pub is_reachable: bool,
    /// With `directRouting`, the peers that probes have shown to be on this node's link. An address on the link is no
    /// proof, since many sites use the same ones.
    pub neighbours: BTreeSet<PublicKey>,
}

struct Contact {
    /// `None` for a peer that speaks only WireGuard.
    keys: Option<ProbeKeys>,
    paths: Paths,
    /// It takes most of a contact's memory, so a contact that only relays has none.
    tunnel: Option<Box<Tunnel>>,
    active_at: Instant,
    nat: NatKind,
    /// The path that was last logged.
    logged: Option<Via>,
}

/// The peer that has sent something authentic from an address.
#[derive(Clone, Copy)]
struct Sender {
    id: NodeId,
    /// The own address to which it sent.
    local: Option<IpAddr>,
}

pub struct Engine<O> {
    pub output: O,
    identity: Identity,
    local: LocalNode,
    findings: Findings,
    peer_addresses: PeerAddresses,
    directory: Directory,
    contacts: HashMap<NodeId, Contact>,
    /// The peer for each of this node's WireGuard session indexes.
    by_index: HashMap<u32, NodeId>,
    by_address: HashMap<SocketAddr, Sender>,
    /// The relays that this node keeps in touch with, or tries to, in order of preference.
    relays: Vec<NodeId>,
    greetings: Greetings,
    nat: Nat,
    hub: HubState,
    reassembly: Reassembly,
    next_serial: u32,
    budget: Budget,
    /// An upper bound on the tunnels that have no session.
    pending_tunnels: usize,
    /// An upper bound on the packets that wait in all tunnels.
    waiting_packets: usize,
    metrics: WireguardMetrics,
    started: Instant,
    now: Instant,
}

impl<O: Output> Engine<O> {
    pub fn new(
        key: PrivateKey,
        (findings, peer_addresses): (Findings, PeerAddresses),
        output: O,
        metrics: WireguardMetrics,
        now: Instant,
    ) -> Self {
        Self {
            output,
            identity: Identity::new(key),
            local: LocalNode::default(),
            findings,
            peer_addresses,
            directory: Directory::default(),
            contacts: HashMap::new(),
            by_index: HashMap::new(),
            by_address: HashMap::new(),
            relays: Vec::new(),
            greetings: Greetings::default(),
            nat: Nat::default(),
            hub: HubState::NotConfigured,
            reassembly: Reassembly::default(),
            next_serial: fastrand::u32(..),
            budget: Budget::default(),
            pending_tunnels: 0,
            waiting_packets: 0,
            metrics,
            started: now,
            now,
        }
    }

    /// Call it before each batch of other calls.
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    pub fn findings(&self) -> &Findings {
        &self.findings
    }

    pub fn peer_addresses(&self) -> &PeerAddresses {
        &self.peer_addresses
    }

    /// Replaces the settings and all peers.
    pub fn configure(&mut self, local: LocalNode, peers: &Peers) {
        let before = std::mem::replace(&mut self.local, local);
        let gone: Vec<_> = self.directory.names().filter(|name| !peers.contains_key(*name)).cloned().collect();
        gone.iter().for_each(|name| self.set_peer(name, None));
        peers.iter().for_each(|(name, peer)| self.set_peer(name, Some(peer)));
        if before == self.local {
            return;
        }
        let has_moved = !self.local.addresses.is_empty() && self.findings.addresses != self.local.addresses;
        if has_moved {
            let (addresses, has_moved) = (self.local.addresses.clone(), !self.findings.addresses.is_empty());
            self.findings = Findings { addresses, has_moved, ..Findings::default() };
            self.by_address.values_mut().for_each(|sender| sender.local = None);
        }
        if !self.local.direct_routing {
            self.findings.neighbours.clear();
        }
        if self.findings.has_moved || self.local.direct_routing {
            self.start_greetings();
        }
        self.peer_addresses.retain(|key, _| self.directory.get(&key.id()).is_some());
        self.findings.neighbours.retain(|key| self.directory.get(&key.id()).is_some());
        self.restart_searches(|_| true);
    }

    /// `None` removes the peer, whose key then stops working at once.
    pub fn set_peer(&mut self, name: &Arc<str>, peer: Option<&Arc<Peer>>) {
        let own_key = self.identity.key.public;
        let peer = peer.filter(|peer| peer.wireguard().is_some_and(|other| other.data.public_key != own_key));
        let old_key = self.directory.key_of(name);
        for id in self.directory.set(name, peer) {
            match self.directory.get(&id) {
                Some(entry)
                    if entry.name == *name
                        && entry.speaks_probes()
                        && self.contacts.get(&id).is_none_or(|contact| contact.keys.is_some()) =>
                {
                    self.learn_announced(id);
                }
                _ => {
                    self.contacts.remove(&id);
                    if let Some(key) = &old_key {
                        self.findings.neighbours.remove(key);
                        self.peer_addresses.remove(key);
                    }
                }
            }
        }
    }

    fn is_on_link(&self, address: IpAddr) -> bool {
        self.local.on_link.iter().any(|range| range.contains(&address))
    }

    /// Peers name addresses, and a packet sent to a pod's address would come back through the tunnel for ever.
    fn may_send_to(&self, address: SocketAddr) -> bool {
        let ip = address.ip();
        let in_own_subnet = self.local.subnets.iter().any(|subnet| subnet.contains(&ip));
        let is_own = self.local.addresses.contains(&ip) && address.port() == self.local.port;
        // A cloud's metadata service has a link-local address, and no node does.
        let is_link_local = matches!(ip, IpAddr::V4(ip) if ip.is_link_local()) && !self.is_on_link(ip);
        let is_pod = in_own_subnet || self.directory.owner_of(ip).is_some();
        is_unicast(ip) && address.port() != 0 && !is_own && !is_link_local && !is_pod
    }

    /// What the path is at best. Only a pong can confirm that a peer is on the same link.
    fn kind_of(&self, via: Via) -> PathKind {
        match via {
            Via::Direct(address) if self.is_on_link(address.ip()) => PathKind::Lan,
            Via::Direct(_) => PathKind::Direct,
            Via::Node(_) => PathKind::NodeRelay,
            Via::Hub => PathKind::HubRelay,
        }
    }

    /// The contact with a peer, which is made if there is none. `None` if the peer is unknown.
    fn contact(&mut self, id: NodeId) -> Option<&mut Contact> {
        if !self.contacts.contains_key(&id) {
            let entry = self.directory.get(&id)?;
            let keys =
                if entry.speaks_probes() { Some(ProbeKeys::new(&self.identity.key, &entry.key())?) } else { None };
            self.add_contact(id, keys);
        }
        let contact = self.contacts.get_mut(&id)?;
        contact.active_at = self.now;
        Some(contact)
    }

    fn add_contact(&mut self, id: NodeId, keys: Option<ProbeKeys>) {
        let (paths, nat) = (Paths::default(), NatKind::Unknown);
        self.contacts.insert(id, Contact { keys, paths, tunnel: None, active_at: self.now, nat, logged: None });
        self.learn_announced(id);
    }

    /// The tunnel to a peer, which is made if there is none and too many are not already waiting for a session.
    fn tunnel(&mut self, id: NodeId) -> Option<&mut Tunnel> {
        if self.contacts.get(&id).is_none_or(|contact| contact.tunnel.is_none()) {
            if self.pending_tunnels >= MAX_PENDING_TUNNELS {
                return None;
            }
            self.pending_tunnels += 1;
        }
        self.tunnel_regardless(id)
    }

    fn tunnel_regardless(&mut self, id: NodeId) -> Option<&mut Tunnel> {
        self.contact(id)?;
        let (contact, key) = (self.contacts.get_mut(&id)?, self.directory.get(&id)?.key());
        Some(contact.tunnel.get_or_insert_with(|| Tunnel::new(&self.identity, key, self.now)))
    }

    /// Gives a contact the addresses in its peer's lease.
    fn learn_announced(&mut self, id: NodeId) {
        let Some(entry) = self.directory.get(&id) else { return };
        let announced = entry.addresses().map(|address| (address, true));
        let last = self.peer_addresses.get(&entry.key()).map(|address| (*address, false));
        let mut addresses: Vec<_> = announced.chain(last).collect();
        addresses.retain(|(address, _)| self.may_send_to(*address));
        // Only one address of a plain peer can be tried, so it should be of a family that this node has.
        addresses
            .sort_by_key(|(address, _)| !self.local.addresses.iter().any(|own| own.is_ipv4() == address.is_ipv4()));
        let with_kind =
            |(address, is_announced)| (Via::Direct(address), self.kind_of(Via::Direct(address)), is_announced);
        let paths: Vec<_> = addresses.into_iter().map(with_kind).collect();
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        if contact.keys.is_none() {
            paths.iter().take(1).for_each(|(via, kind, _)| contact.paths.fix(*via, *kind, self.now));
            return;
        }
        contact.paths.forget_announcements();
        contact.paths.restart_search();
        for (via, kind, is_announced) in paths {
            if let Some(path) = contact.paths.learn(via, kind, self.now) {
                path.is_announced |= is_announced;
            }
        }
    }

    /// Has the next tick search again for the peers whose path is missing, or is one that `is_affected`.
    fn restart_searches(&mut self, is_affected: impl Fn(PathKind) -> bool) {
        for Contact { paths, .. } in self.contacts.values_mut() {
            if paths.current().is_none_or(|path| is_affected(path.kind)) {
                paths.restart_search();
            }
        }
    }

    /// `observed` is the address at which the hub sees this node.
    pub fn set_hub(&mut self, state: HubState, observed: Option<IpAddr>) {
        self.metrics.hub_connected.set(matches!(state, HubState::Connected(_)).into());
        (self.hub, self.nat.seen_by_hub) = (state, observed.filter(|address| is_unicast(*address)));
        if matches!(self.hub, HubState::Connected(_)) {
            self.restart_searches(|kind| kind == PathKind::HubRelay);
        }
    }
}
