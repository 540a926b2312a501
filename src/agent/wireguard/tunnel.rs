//! The WireGuard session with one peer, and the packets that wait for it. gotatun does the cryptography.

use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use gotatun::{
    noise::{Tunn, index_table::IndexTable, rate_limiter::RateLimiter},
    packet::{Packet, WgKind},
};

use super::paths::WANTED_FOR;
use crate::wellknown::wireguard::{NodeId, PrivateKey, PublicKey};

const MAX_WAITING_PACKETS: usize = 32;
/// Beyond this many handshakes a second from one address, WireGuard's cookies make the sender prove that address.
const HANDSHAKES_PER_ADDRESS: u64 = 100;
/// WireGuard's own five seconds would make one lost packet a long pause.
const HANDSHAKE_RETRY: Duration = Duration::from_millis(700);
/// For peers that speak only WireGuard, in seconds. Probes keep the other paths open.
const PLAIN_KEEPALIVE: u16 = 25;

/// This node's key, and what all of its tunnels share.
pub struct Identity {
    pub key: PrivateKey,
    pub id: NodeId,
    pub limiter: Arc<RateLimiter>,
    pub indexes: IndexTable,
}

impl Identity {
    pub fn new(key: PrivateKey) -> Self {
        let limiter = RateLimiter::new(&key.public.0.into(), HANDSHAKES_PER_ADDRESS).into();
        Self { id: key.public.id(), limiter, indexes: IndexTable::from_os_rng(), key }
    }
}

pub struct Tunnel {
    pub noise: Tunn,
    /// The packets that wait for a path or a handshake, the oldest first.
    waiting: VecDeque<(Instant, Packet)>,
    initiated_at: Option<Instant>,
    /// The handshakes that this node has started since a session last worked.
    pub attempts: u32,
    /// When pod traffic or a handshake last passed, in either direction.
    pub used_at: Instant,
}

impl Tunnel {
    pub fn new(identity: &Identity, peer: PublicKey, now: Instant) -> Box<Self> {
        let (indexes, limiter) = (identity.indexes.clone(), identity.limiter.clone());
        let noise = Tunn::new(identity.key.secret.clone(), peer.0.into(), None, None, indexes, limiter);
        Box::new(Self { noise, waiting: VecDeque::new(), initiated_at: None, attempts: 0, used_at: now })
    }

    /// Turns WireGuard's own keepalives on or off. They renew the session, and so would keep an idle tunnel for ever.
    pub fn keep_alive(&mut self, is_on: bool) {
        if self.noise.persistent_keepalive().is_some() != is_on {
            self.noise.set_persistent_keepalive(is_on.then_some(PLAIN_KEEPALIVE));
        }
    }

    pub fn has_session(&self) -> bool {
        self.noise.time_since_last_handshake().is_some()
    }

    pub fn waiting_packets(&self) -> usize {
        self.waiting.len()
    }

    /// Returns whether an older packet had to make room.
    pub fn hold(&mut self, packet: Packet, now: Instant) -> bool {
        self.waiting.push_back((now, packet));
        self.waiting.len() > MAX_WAITING_PACKETS && self.waiting.pop_front().is_some()
    }

    pub fn take_waiting(&mut self) -> Vec<Packet> {
        std::mem::take(&mut self.waiting).into_iter().map(|(_, packet)| packet).collect()
    }

    /// Drops the packets that have waited too long, and returns their number.
    pub fn expire_waiting(&mut self, now: Instant) -> usize {
        let expired = self.waiting.partition_point(|(since, _)| now - *since >= WANTED_FOR);
        self.waiting.drain(..expired).count()
    }

    /// Starts a handshake, unless one has just been started. `patience` lengthens the wait for its answer.
    pub fn initiate(&mut self, patience: Duration, now: Instant) -> Option<WgKind> {
        if self.initiated_at.is_some_and(|at| now - at < HANDSHAKE_RETRY + patience) {
            return None;
        }
        (self.initiated_at, self.attempts) = (Some(now), self.attempts.saturating_add(1));
        self.noise.format_handshake_initiation(true).map(WgKind::from)
    }
}

/// A copy of an IP packet, padded as WireGuard asks: to a multiple of 16 bytes, but not past the MTU.
pub fn padded(packet: &[u8], mtu: usize) -> Packet {
    let length = packet.len().next_multiple_of(16).min(mtu).max(packet.len());
    let mut buffer = BytesMut::with_capacity(length);
    buffer.extend_from_slice(packet);
    buffer.resize(length, 0);
    Packet::from_bytes(buffer)
}

pub struct IpHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Of the whole packet, without any padding.
    pub length: usize,
}

impl IpHeader {
    /// `None` unless `packet` holds a whole IPv4 or IPv6 packet.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        fn field<const N: usize>(packet: &[u8], offset: usize) -> Option<[u8; N]> {
            packet.get(offset..)?.first_chunk().copied()
        }
        let length = |offset| field(packet, offset).map(u16::from_be_bytes).map(usize::from);
        let (source, destination, length) = match packet.first()? >> 4 {
            4 => (field::<4>(packet, 12)?.into(), field::<4>(packet, 16)?.into(), length(2)?),
            6 => (field::<16>(packet, 8)?.into(), field::<16>(packet, 24)?.into(), 40 + length(4)?),
            _ => return None,
        };
        (20..=packet.len()).contains(&length).then_some(Self { source, destination, length })
    }
}
