//! Engines on a simulated network with NAT routers, a hub and a clock of its own.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use crate::{
    agent::{
        desired::{Peer, Peers},
        wireguard::{
            engine::{Engine, HubState, LocalNode, Output, UdpTarget},
            metrics::WireguardMetrics,
        },
    },
    daemon::metrics::Metrics,
    wellknown::wireguard::{NodeId, PrivateKey},
};

pub const PORT: u16 = 51820;
pub const MTU: usize = 1404;
/// Also the time that every packet takes.
const STEP: Duration = Duration::from_millis(20);
const FLOW_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    Public,
    /// Sites with equal numbers share a router, which does not hairpin. All LANs have the same range.
    Cone(u8),
    Symmetric(u8),
    NoUdp(u8),
}

impl Site {
    fn router(self) -> Option<u8> {
        match self {
            Self::Public => None,
            Self::Cone(number) | Self::Symmetric(number) | Self::NoUdp(number) => Some(number),
        }
    }
}

#[derive(Default)]
pub struct Wire {
    pub udp: Vec<(SocketAddr, Vec<u8>)>,
    hub: Vec<(NodeId, NodeId, Vec<u8>)>,
    pub delivered: Vec<Vec<u8>>,
}

impl Output for Wire {
    fn send_udp(&mut self, target: UdpTarget, pieces: &[&[u8]]) {
        self.udp.push((target.remote, pieces.concat()));
    }

    fn send_to_hub(&mut self, from: NodeId, to: NodeId, message: &[u8]) {
        self.hub.push((from, to, message.into()));
    }

    fn deliver(&mut self, packet: &[u8]) {
        self.delivered.push(packet.into());
    }
}

pub struct Node {
    pub engine: Engine<Wire>,
    pub site: Site,
    pub address: IpAddr,
    pub is_up: bool,
    /// Every address to which it has sent, and how many bytes.
    pub sent: HashMap<SocketAddr, usize>,
}

pub struct Network {
    pub nodes: Vec<Node>,
    pub peers: Peers,
    pub has_hub: bool,
    pub relay: bool,
    /// Larger datagrams are dropped without a word, unless they stay on a LAN.
    pub largest_datagram: usize,
    /// Pairs of nodes between which no datagram passes.
    pub blocked: HashSet<(usize, usize)>,
    /// The percentage of datagrams that are lost.
    pub loss: u8,
    pub now: Instant,
    /// The last byte but one of each router's public address.
    pub generations: HashMap<u8, u8>,
    /// For each router's public port and remote address: the node behind it, and when the flow was last used.
    flows: HashMap<(SocketAddr, SocketAddr), (usize, Instant)>,
    steps: u32,
    random: fastrand::Rng,
}

pub fn key(node: usize) -> PrivateKey {
    let mut bytes = [7; 32];
    bytes[1..9].copy_from_slice(&(node as u64).to_be_bytes());
    bytes.into()
}

pub fn subnet(node: usize) -> String {
    format!("10.{}.{}.0/24", 100 + node / 256, node % 256)
}

/// An IPv4 packet from a pod of one node to a pod of another.
pub fn packet(from: usize, to: usize, length: usize) -> Vec<u8> {
    let mut packet = vec![0x45; length];
    packet[2..4].copy_from_slice(&(length as u16).to_be_bytes());
    for (offset, node) in [(12, from), (16, to)] {
        packet[offset..offset + 4].copy_from_slice(&[10, (100 + node / 256) as u8, node as u8, 2]);
    }
    packet
}

impl Network {
    pub fn new(sites: &[Site], has_hub: bool) -> Self {
        let (now, mut peers, mut nodes) = (Instant::now(), Peers::new(), Vec::new());
        for (number, site) in sites.iter().enumerate() {
            let position = sites[..number].iter().filter(|other| other.router() == site.router()).count() as u8;
            let address =
                IpAddr::from(if *site == Site::Public { [198, 51, position, 1] } else { [192, 168, 1, 10 + position] });
            let peer = Peer::sample_wireguard(key(number).public, &subnet(number), &address.to_string());
            peers.insert(number.to_string().into(), peer);
            nodes.push(Node {
                engine: new_engine(number, now),
                site: *site,
                address,
                is_up: true,
                sent: HashMap::new(),
            });
        }
        let (blocked, generations, flows) = Default::default();
        let random = fastrand::Rng::with_seed(1);
        let mut network = Self {
            nodes,
            peers,
            has_hub,
            relay: true,
            largest_datagram: 1472,
            blocked,
            loss: 0,
            now,
            generations,
            flows,
            steps: 0,
            random,
        };
        (0..sites.len()).for_each(|node| network.configure(node));
        network
    }

    pub fn configure(&mut self, number: usize) {
        let seen_by_hub = self.nodes[number].site.router().map(|router| self.router_address(router));
        let node = &mut self.nodes[number];
        let local = LocalNode {
            subnets: vec![subnet(number).parse().unwrap()],
            addresses: vec![node.address],
            on_link: vec![ipnet::IpNet::new(node.address, 24).unwrap().trunc()],
            port: PORT,
            pod_mtu: MTU,
            relay: self.relay,
            direct_routing: false,
        };
        node.engine.configure(local, &self.peers);
        if self.has_hub {
            node.engine.set_hub(HubState::Connected("hub".into()), seen_by_hub);
        }
    }

    /// The agent starts again, with what it has saved.
    pub fn restart(&mut self, number: usize) {
        let Engine { findings, peer_addresses, .. } = &self.nodes[number].engine;
        let (findings, peer_addresses) = (findings.clone(), peer_addresses.clone());
        self.nodes[number].engine = Engine { findings, peer_addresses, ..new_engine(number, self.now) };
        self.configure(number);
    }

    fn router_address(&self, router: u8) -> IpAddr {
        Ipv4Addr::new(203, 0, self.generations.get(&router).copied().unwrap_or(0), router).into()
    }

    /// The receiving node, and the source address that it sees.
    fn route(&mut self, from: usize, to: SocketAddr) -> Option<(usize, SocketAddr)> {
        let Node { site, address, .. } = self.nodes[from];
        let at = |node: &Node, router| node.site.router() == router && SocketAddr::new(node.address, PORT) == to;
        let mut source = SocketAddr::new(address, PORT);
        if let Some(router) = site.router() {
            if let Some(neighbour) = self.nodes.iter().position(|node| at(node, Some(router))) {
                return Some((neighbour, source));
            }
            let is_first = matches!(address, IpAddr::V4(address) if address.octets()[3] == 10);
            let port = match site {
                Site::Cone(_) if is_first => PORT,
                Site::Cone(_) => 1024 + from as u16,
                Site::Symmetric(_) => {
                    let hash = NodeId::of(format!("{from} {to}").as_bytes()).0;
                    2048 + u16::from_be_bytes([hash[0], hash[1]]) / 2
                }
                _ => return None,
            };
            source = SocketAddr::new(self.router_address(router), port);
            self.flows.insert((source, to), (from, self.now));
        }
        if let Some(public) = self.nodes.iter().position(|node| at(node, None)) {
            return Some((public, source));
        }
        let (node, used) = *self.flows.get(&(to, source))?;
        let is_open = self.now - used < FLOW_TIMEOUT && to.ip() == self.router_address(self.nodes[node].site.router()?);
        (is_open && to.ip() != source.ip()).then(|| {
            self.flows.insert((to, source), (node, self.now));
            (node, source)
        })
    }

    fn step(&mut self) {
        (self.now, self.steps) = (self.now + STEP, self.steps + 1);
        let mut sent = Vec::new();
        for node in &mut self.nodes {
            node.engine.set_time(self.now);
            if node.is_up && self.steps.is_multiple_of(10) {
                node.engine.tick();
            }
            sent.push((std::mem::take(&mut node.engine.output.udp), std::mem::take(&mut node.engine.output.hub)));
        }
        for (from, (udp, hub)) in sent.into_iter().enumerate() {
            for (to, datagram) in udp {
                *self.nodes[from].sent.entry(to).or_default() += datagram.len() + 28;
                let Some((node, source)) = self.route(from, to) else { continue };
                let is_on_lan = self.nodes[node].site.router().is_some() && source.ip() == self.nodes[from].address;
                let is_lost =
                    self.random.u8(..100) < self.loss || (!is_on_lan && datagram.len() > self.largest_datagram);
                if self.nodes[node].is_up && !is_lost && !self.blocked.contains(&(from.min(node), from.max(node))) {
                    self.nodes[node].engine.receive_udp(source, None, &datagram);
                }
            }
            for (from, to, message) in hub.into_iter().filter(|_| self.has_hub) {
                let receiver = self.nodes.iter_mut().find(|node| node.is_up && node.engine.identity.id == to);
                receiver.into_iter().for_each(|node| node.engine.receive_from_hub(from, &message));
            }
        }
    }

    pub fn wait(&mut self, seconds: f64) {
        (0..(seconds / STEP.as_secs_f64()).round() as u32).for_each(|_| self.step());
    }

    pub fn send(&mut self, from: usize, packet: &[u8]) {
        self.nodes[from].engine.send_packets([packet].into_iter());
    }

    /// Sends a packet every 100 ms for `seconds`. Returns the longest time in which none arrived.
    pub fn longest_pause(&mut self, from: usize, to: usize, length: usize, seconds: u32) -> f64 {
        let (packet, mut last, mut longest) = (packet(from, to, length), self.now, Duration::ZERO);
        for _ in 0..seconds * 10 {
            self.nodes[to].engine.output.delivered.clear();
            self.send(from, &packet);
            self.wait(0.1);
            longest = longest.max(self.now - last);
            if self.nodes[to].engine.output.delivered.contains(&packet) {
                last = self.now;
            }
        }
        longest.as_secs_f64()
    }

    /// Such as `relayed hub`, `relayed 0`, `direct` or `lan`.
    pub fn path(&self, from: usize, to: usize) -> String {
        let peers = self.nodes[from].engine.report().peers;
        let Some(peer) = peers.iter().find(|peer| *peer.name == to.to_string()) else { return "idle".into() };
        match peer.path.as_str() {
            "relayed" => format!("relayed {}", peer.via),
            "none" => peer.reason.clone(),
            path => path.into(),
        }
    }
}

fn new_engine(node: usize, now: Instant) -> Engine<Wire> {
    Engine::new(key(node), Default::default(), Wire::default(), WireguardMetrics::new(&Metrics::default()), now)
}
