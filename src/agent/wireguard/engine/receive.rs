//! Handles what comes from the network: WireGuard messages, and packets to relay.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use gotatun::{
    noise::{TunnResult, handshake::parse_handshake_anon},
    packet::{Packet, WgHandshakeInit, WgKind},
};

use super::{Contact, Engine, Output, SendMode, Sender, UdpTarget, budget::Share};
use crate::{
    agent::wireguard::{
        datagram::{self, Datagram, SESSION_LOST_DATAGRAM},
        directory::second_device_id,
        metrics::DropReason,
        paths::Via,
        tunnel::IpHeader,
    },
    wellknown::wireguard::{NodeId, PublicKey},
};

/// For this long after it starts, the agent tells senders that it has lost their session. Later it is as silent to
/// strangers as any WireGuard peer.
const JUST_STARTED: Duration = Duration::from_secs(30);

/// How a message has come.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub via: Via,
    /// Who is thought to have sent it. Nothing has authenticated that yet.
    pub claimed: Option<NodeId>,
    /// The own address to which it was sent.
    pub local: Option<IpAddr>,
}

impl Arrival {
    pub fn share(&self) -> Share {
        if self.claimed.is_some() { Share::Peers } else { Share::Strangers }
    }
}

impl<O: Output> Engine<O> {
    pub fn receive_udp(&mut self, remote: SocketAddr, local: Option<IpAddr>, bytes: &[u8]) {
        let Some(datagram) = Datagram::parse(bytes) else { return };
        let sender = self.by_address.get(&remote).map(|sender| sender.id);
        let local = local.filter(|local| self.local.addresses.contains(local));
        match (datagram, sender) {
            (Datagram::Forward { to, inner }, Some(from)) if self.is_proven(from, remote) => {
                self.relay(from, to, inner)
            }
            (Datagram::Forwarded { from, inner }, Some(relay)) if self.is_proven(relay, remote) => {
                self.receive_relayed(Via::Node(relay), from, inner);
            }
            (Datagram::SessionLost, Some(id)) => self.on_session_lost(id, Via::Direct(remote)),
            (Datagram::Forward { .. } | Datagram::Forwarded { .. }, _) | (Datagram::Part(_), None) => {
                self.metrics.count_drops(DropReason::NotAuthenticated, 1);
                if self.should_answer_stranger(remote) {
                    self.say_session_lost(remote, local);
                }
            }
            (datagram, claimed) => self.receive(datagram, Arrival { via: Via::Direct(remote), claimed, local }),
        }
    }

    pub fn receive_from_hub(&mut self, from: NodeId, bytes: &[u8]) {
        self.receive_relayed(Via::Hub, from, bytes);
    }

    fn receive_relayed(&mut self, via: Via, from: NodeId, bytes: &[u8]) {
        if let Some(datagram) = Datagram::parse(bytes) {
            self.receive(datagram, Arrival { via, claimed: Some(from), local: None });
        }
    }

    fn receive(&mut self, datagram: Datagram, arrival: Arrival) {
        match (datagram, arrival.claimed) {
            (Datagram::Wireguard(message), _) => self.receive_wireguard(message, arrival),
            (Datagram::Probe { from, sealed }, _) => self.receive_probe(from, sealed, arrival),
            (Datagram::Part(part), Some(from)) => {
                if let Some(message) = self.reassembly.add(from, part)
                    && let Some(Datagram::Wireguard(message)) = Datagram::parse(&message)
                {
                    self.receive_wireguard(message, arrival);
                }
            }
            _ => {}
        }
    }

    /// Whether a pong has shown that the peer holds its key and is at `remote`. A ping alone may be a replay.
    fn is_proven(&self, id: NodeId, remote: SocketAddr) -> bool {
        let path = self.contacts.get(&id).and_then(|contact| contact.paths.get(Via::Direct(remote)));
        path.is_some_and(|path| path.answered_at.is_some())
    }

    fn relay(&mut self, from: NodeId, to: NodeId, inner: &[u8]) {
        let parsed = Datagram::parse(inner);
        let is_allowed = self.local.relay || matches!(parsed, Some(Datagram::Probe { .. }));
        if !is_allowed {
            self.metrics.count_drops(DropReason::NotAuthenticated, 1);
            return;
        }
        if !self.may_contact(to) {
            return;
        }
        match self.direct_target(to) {
            Some(target) => {
                let mode = if let Some(Datagram::Part(_)) = parsed { SendMode::Single } else { target.mode };
                self.output.send_udp(UdpTarget { mode, ..target }, &[&datagram::forwarded_header(from), inner]);
                self.metrics.relayed_bytes.inc_by(inner.len() as u64);
            }
            None => self.metrics.count_drops(DropReason::NoPath, 1),
        }
    }

    /// Making a contact costs a key agreement.
    fn may_contact(&mut self, id: NodeId) -> bool {
        self.contacts.contains_key(&id) || (self.directory.get(&id).is_some() && self.budget.spend(Share::Peers))
    }

    /// Whether to answer a datagram that belongs to no session or path that this agent knows.
    fn should_answer_stranger(&mut self, remote: SocketAddr) -> bool {
        self.now - self.started < JUST_STARTED && self.budget.is_first_from(remote)
    }

    fn say_session_lost(&mut self, remote: SocketAddr, local: Option<IpAddr>) {
        self.output.send_udp(UdpTarget { remote, local, mode: SendMode::Single }, &[&SESSION_LOST_DATAGRAM]);
    }

    /// Anyone can forge this message, so it causes only a ping and a handshake, each at a limited rate.
    fn on_session_lost(&mut self, id: NodeId, via: Via) {
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        let (ping, has_tunnel) = (contact.paths.check(via, self.now), contact.tunnel.is_some());
        self.send_pings(id, ping);
        if has_tunnel {
            self.initiate(id, Some(via));
        }
    }

    fn receive_wireguard(&mut self, message: &[u8], arrival: Arrival) {
        let Some(message) = self.verify(message, arrival) else { return };
        let index = match &message {
            WgKind::HandshakeInit(initiation) => {
                if let Some(id) = self.initiator(initiation, arrival) {
                    self.decrypt(id, message, arrival);
                }
                return;
            }
            WgKind::HandshakeResp(response) => response.receiver_idx.get(),
            WgKind::CookieReply(reply) => reply.receiver_idx.get(),
            WgKind::Data(data) => data.header.receiver_idx.get(),
        };
        match self.by_index.get(&index) {
            Some(id) => self.decrypt(*id, message, arrival),
            None if matches!(message, WgKind::Data(_)) => self.on_unknown_session(arrival),
            None => {}
        }
    }

    /// Checks a handshake's MACs, and answers a flood of handshakes with cookies.
    fn verify(&mut self, message: &[u8], arrival: Arrival) -> Option<WgKind> {
        let source = match (arrival.via, arrival.claimed) {
            (Via::Direct(remote), _) => remote,
            // Each relayed peer gets a limit of its own, under an address that is made of its ID.
            (_, claimed) => {
                let mut octets = [0; 16];
                octets[4..].copy_from_slice(&claimed?.0);
                (Ipv6Addr::from(octets), 0).into()
            }
        };
        match self.identity.limiter.verify_packet(source, Packet::copy_from(message)) {
            Ok(message) => return Some(message),
            Err(TunnResult::WriteToNetwork(cookie)) => match arrival.via {
                Via::Direct(remote) => {
                    let target = UdpTarget { remote, local: arrival.local, mode: SendMode::Single };
                    self.output.send_udp(target, &[&Packet::from(cookie)]);
                }
                via => self.send_wireguard(arrival.claimed?, via, cookie),
            },
            Err(_) => self.metrics.count_drops(DropReason::NotAuthenticated, 1),
        }
        None
    }

    /// The known peer whose key is in a handshake initiation.
    fn initiator(&mut self, initiation: &WgHandshakeInit, arrival: Arrival) -> Option<NodeId> {
        if !self.budget.spend(arrival.share()) {
            return None;
        }
        let own = &self.identity.key;
        let half = parse_handshake_anon(&own.secret, &own.public.0.into(), initiation).ok();
        let known = half.map(|half| PublicKey(half.peer_static_public)).and_then(|key| {
            let second = matches!(arrival.via, Via::Direct(remote) if remote.is_ipv6()).then(|| second_device_id(&key));
            second
                .into_iter()
                .chain([key.id()])
                .find(|id| self.directory.get(id).is_some_and(|entry| entry.key() == key))
        });
        if known.is_none() {
            self.metrics.count_drops(DropReason::NotAuthenticated, 1);
        }
        known
    }

    /// The sender has a session from before this agent started. A new handshake ends its wait at once.
    fn on_unknown_session(&mut self, arrival: Arrival) {
        self.metrics.count_drops(DropReason::NotAuthenticated, 1);
        match (arrival.claimed, arrival.via) {
            (Some(id), via) if self.may_contact(id) => self.initiate(id, Some(via)),
            (None, via @ Via::Direct(remote)) if self.should_answer_stranger(remote) => {
                match self.directory.plain_peer_at(remote) {
                    Some(id) => self.initiate(id, Some(via)),
                    None => self.say_session_lost(remote, arrival.local),
                }
            }
            _ => {}
        }
    }

    fn decrypt(&mut self, id: NodeId, message: WgKind, arrival: Arrival) {
        let (now, is_data) = (self.now, matches!(message, WgKind::Data(_)));
        let is_initiation = matches!(message, WgKind::HandshakeInit(_));
        let is_new = is_initiation && self.contacts.get(&id).is_none_or(|contact| contact.tunnel.is_none());
        if is_new {
            self.tunnel_regardless(id);
        }
        let Some(Contact { tunnel: Some(tunnel), active_at, .. }) = self.contacts.get_mut(&id) else { return };
        *active_at = now;
        let result = tunnel.noise.handle_incoming_packet(message);
        let has_waiting = tunnel.waiting_packets() > 0;
        match result {
            TunnResult::Done => return,
            TunnResult::Err(_) => {
                // Anyone can put a known key into an initiation, and must not make the agent keep a tunnel that way.
                if is_new && let Some(contact) = self.contacts.get_mut(&id) {
                    contact.tunnel = None;
                }
                return self.metrics.count_drops(DropReason::NotAuthenticated, 1);
            }
            TunnResult::WriteToNetwork(answer) => {
                tunnel.used_at = now;
                self.note_sender(id, arrival);
                self.send_wireguard(id, arrival.via, answer);
            }
            TunnResult::WriteToTunnel(packet) => {
                tunnel.attempts = 0;
                if !packet.is_empty() {
                    tunnel.used_at = now;
                    self.deliver(id, &packet);
                }
                if arrival.claimed != Some(id) || !arrival.via.is_direct() {
                    self.note_sender(id, arrival);
                }
            }
        }
        // The initiator of a handshake cannot decrypt until it has the response, which its first message confirms.
        if has_waiting && (is_data || !is_initiation) {
            self.flush_waiting(id);
        }
    }

    /// A peer may send only from its own subnets, and only to this node's.
    fn deliver(&mut self, id: NodeId, packet: &[u8]) {
        let is_allowed = |header: &IpHeader| {
            self.directory.get(&id).is_some_and(|entry| entry.subnets().any(|subnet| subnet.contains(&header.source)))
                && self.local.subnets.iter().any(|subnet| subnet.contains(&header.destination))
        };
        match IpHeader::parse(packet).filter(is_allowed) {
            Some(header) => self.output.deliver(&packet[..header.length]),
            None => self.metrics.count_drops(DropReason::ForeignAddress, 1),
        }
    }

    /// A WireGuard message has been authenticated, so its path is worth trying.
    fn note_sender(&mut self, id: NodeId, arrival: Arrival) {
        let (via, kind) = (arrival.via, self.kind_of(arrival.via));
        if let Via::Direct(remote) = via {
            if !self.may_send_to(remote) {
                return;
            }
            self.by_address.insert(remote, Sender { id, local: arrival.local });
        }
        let Some(contact) = self.contacts.get_mut(&id) else { return };
        if contact.keys.is_some() {
            let ping = contact.paths.on_heard(via, kind, self.now);
            self.send_pings(id, ping);
        } else if via.is_direct() {
            // WireGuard's own roaming.
            contact.paths.fix(via, kind, self.now);
        }
    }
}
