//! Encrypts pod traffic, and sends messages along a path.

use std::{net::SocketAddr, time::Duration};

use gotatun::packet::{Packet, WgKind};

use super::{Engine, Output, SendMode, UdpTarget};
use crate::{
    agent::wireguard::{
        datagram::{self, RELAY_HEADER_BYTES, WIREGUARD_OVERHEAD},
        metrics::DropReason,
        parts::{self, SAFE_BYTES},
        paths::Via,
        tunnel::{IpHeader, padded},
    },
    wellknown::wireguard::NodeId,
};

/// Bounds the memory that a scan of unreachable nodes' subnets takes.
const MAX_WAITING_PACKETS: usize = 1024;
/// Makes a handshake with a peer that speaks only WireGuard repeat at about that protocol's own pace.
const PLAIN_PATIENCE: Duration = Duration::from_secs(4);

/// A path, resolved to its first hop.
#[derive(Clone, Copy)]
pub(super) enum Hop {
    Direct(UdpTarget),
    Relay(UdpTarget, [u8; RELAY_HEADER_BYTES]),
    Hub { from: NodeId, to: NodeId },
}

impl Hop {
    pub fn send(&self, output: &mut impl Output, message: &[u8]) {
        match self {
            Self::Direct(target) => output.send_udp(*target, &[message]),
            Self::Relay(target, header) => output.send_udp(*target, &[header, message]),
            Self::Hub { from, to } => output.send_to_hub(*from, *to, message),
        }
    }

    fn send_in_parts(&self, output: &mut impl Output, message: &[u8], serial: u32) {
        let single = |target: &UdpTarget| UdpTarget { mode: SendMode::Single, ..*target };
        for part in parts::split(message, serial) {
            match self {
                Self::Direct(target) => output.send_udp(single(target), &[&part.header(), part.bytes]),
                Self::Relay(target, header) => output.send_udp(single(target), &[header, &part.header(), part.bytes]),
                Self::Hub { .. } => return self.send(output, message),
            }
        }
    }
}

impl<O: Output> Engine<O> {
    /// Sends IP packets that all have the same destination, as the segments of one large TCP packet do.
    pub fn send_packets<'a>(&mut self, packets: impl ExactSizeIterator<Item = &'a [u8]> + Clone) {
        let Some(first) = packets.clone().next() else { return };
        let Some(destination) = IpHeader::parse(first).map(|header| header.destination) else { return };
        let Some(id) = self.directory.owner_of(destination) else {
            // The kernel sends its own IPv6 multicast into every device.
            if !destination.is_multicast() {
                self.metrics.count_drops(DropReason::NoKey, packets.len());
            }
            return;
        };
        let (now, mtu) = (self.now, self.local.pod_mtu);
        let Some(tunnel) = self.tunnel(id) else { return self.metrics.count_drops(DropReason::NoPath, packets.len()) };
        tunnel.used_at = now;
        let has_large = first.len() + WIREGUARD_OVERHEAD + 16 > SAFE_BYTES;
        if let Some(contact) = self.contacts.get_mut(&id) {
            contact.paths.want(packets.len() as u32, has_large, now);
        }
        if !self.send_or_hold(id, packets.map(|packet| padded(packet, mtu))) {
            self.maintain(id);
        }
    }

    /// Returns whether every packet was sent.
    pub(super) fn send_or_hold(&mut self, id: NodeId, packets: impl Iterator<Item = Packet>) -> bool {
        let path = self.contacts.get(&id).and_then(|contact| contact.paths.current());
        let route = path.map(|path| (path.via, path.fits_largest));
        let route = route.and_then(|(via, fits_largest)| Some((self.hop(id, via)?, fits_largest)));
        let Some(tunnel) = self.contacts.get_mut(&id).and_then(|contact| contact.tunnel.as_mut()) else { return false };
        let mut has_sent_all = true;
        for packet in packets {
            let unsent = match &route {
                None => packet,
                Some((hop, fits_largest)) => match tunnel.noise.encapsulate_with_session(packet) {
                    Err(packet) => packet,
                    Ok(message) => {
                        let message = message.into_bytes();
                        if *fits_largest || message.len() <= SAFE_BYTES {
                            hop.send(&mut self.output, &message);
                        } else {
                            self.next_serial = self.next_serial.wrapping_add(1);
                            hop.send_in_parts(&mut self.output, &message, self.next_serial);
                        }
                        continue;
                    }
                },
            };
            has_sent_all = false;
            // One packet may always wait, since it is what makes the handshake start.
            let is_full = self.waiting_packets >= MAX_WAITING_PACKETS && tunnel.waiting_packets() > 0;
            if is_full || tunnel.hold(unsent, self.now) {
                self.metrics.count_drops(DropReason::NoPath, 1);
            } else {
                self.waiting_packets += 1;
            }
        }
        has_sent_all
    }

    /// Sends the packets that wait for the peer, or starts the handshake that they need.
    pub(super) fn flush_waiting(&mut self, id: NodeId) {
        let Some(contact) = self.contacts.get_mut(&id).filter(|contact| contact.paths.current().is_some()) else {
            return;
        };
        let Some(tunnel) = contact.tunnel.as_mut().filter(|tunnel| tunnel.waiting_packets() > 0) else { return };
        if tunnel.has_session() {
            let waiting = tunnel.take_waiting();
            self.waiting_packets = self.waiting_packets.saturating_sub(waiting.len());
            self.send_or_hold(id, waiting.into_iter());
        } else {
            self.initiate(id, None);
        }
    }

    /// Starts a handshake on `via`, or else on the current path.
    pub(super) fn initiate(&mut self, id: NodeId, via: Option<Via>) {
        let now = self.now;
        let Some(contact) = self.contact(id) else { return };
        let Some(via) = via.or(contact.paths.current().map(|path| path.via)) else { return };
        let patience = match contact.keys {
            Some(_) => 2 * contact.paths.get(via).and_then(|path| path.round_trip).unwrap_or_default(),
            None => PLAIN_PATIENCE,
        };
        if let Some(initiation) = self.tunnel(id).and_then(|tunnel| tunnel.initiate(patience, now)) {
            self.send_wireguard(id, via, initiation);
        }
    }

    /// Sends a handshake message or a keepalive.
    pub(super) fn send_wireguard(&mut self, id: NodeId, via: Via, message: WgKind) {
        match &message {
            WgKind::HandshakeInit(initiation) => _ = self.by_index.insert(initiation.sender_idx.get(), id),
            WgKind::HandshakeResp(response) => _ = self.by_index.insert(response.sender_idx.get(), id),
            WgKind::CookieReply(_) | WgKind::Data(_) => {}
        }
        if let Some(hop) = self.hop(id, via) {
            hop.send(&mut self.output, &Packet::from(message));
        }
    }

    /// `None` if the path's relay cannot be reached at present.
    pub(super) fn hop(&mut self, id: NodeId, via: Via) -> Option<Hop> {
        Some(match via {
            Via::Direct(remote) => {
                let is_plain = self.contacts.get(&id).is_some_and(|contact| contact.keys.is_none());
                let mode = if is_plain { SendMode::MayFragment } else { SendMode::Batched };
                Hop::Direct(UdpTarget { mode, ..self.target(remote) })
            }
            Via::Node(relay) => Hop::Relay(self.direct_target(relay)?, datagram::forward_header(id)),
            Via::Hub => Hop::Hub { from: self.identity.id, to: id },
        })
    }

    pub(super) fn target(&self, remote: SocketAddr) -> UdpTarget {
        UdpTarget {
            remote,
            local: self.by_address.get(&remote).and_then(|sender| sender.local),
            mode: SendMode::Batched,
        }
    }

    /// The proven direct path to a node that relays or is relayed to. If there is none, the next tick looks for one.
    pub(super) fn direct_target(&mut self, id: NodeId) -> Option<UdpTarget> {
        let now = self.now;
        self.directory.get(&id).filter(|entry| entry.speaks_probes())?;
        let paths = &mut self.contact(id)?.paths;
        paths.want_direct(now);
        match paths.current()?.via {
            Via::Direct(remote) => Some(self.target(remote)),
            Via::Node(_) | Via::Hub => None,
        }
    }
}
