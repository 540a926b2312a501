//! One way to reach a peer, and what probes have shown of it.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::wellknown::wireguard::NodeId;

/// After this long without a pong, other paths are tried too. Twice the round-trip time is added.
const DOUBT_AFTER: Duration = Duration::from_millis(750);
/// After this long without a pong, the path is given up. Twice the round-trip time is added.
const DEAD_AFTER: Duration = Duration::from_secs(3);
/// A path on which nothing has been heard for this long must be proven again.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
const SIZE_RETRY: Duration = Duration::from_secs(1);
const SIZE_RECHECK: Duration = Duration::from_secs(5);
const MAX_SIZE_MISSES: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Direct(SocketAddr),
    Node(NodeId),
    Hub,
}

impl Via {
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Direct(_))
    }
}

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathKind {
    Lan,
    Direct,
    NodeRelay,
    HubRelay,
}

/// An order to send a ping.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ping {
    pub via: Via,
    pub token: u64,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Check,
    /// Also carries this node's candidate addresses, and asks for the peer's.
    Search,
    /// Is as large as the largest packet.
    Size,
}

pub struct Path {
    pub via: Via,
    pub kind: PathKind,
    /// The address is in the peer's lease.
    pub is_announced: bool,
    /// `None` unless a pong has proven the path, and nothing has disproven it since.
    pub working_since: Option<Instant>,
    pub round_trip: Option<Duration>,
    /// When a pong last came.
    pub answered_at: Option<Instant>,
    /// When a probe last came, or the path was learnt.
    pub heard_at: Instant,
    pub pinged_at: Option<Instant>,
    /// The token of the pings that have had no answer, and the time of the first. A late pong still counts.
    pub waiting: Option<(u64, Instant)>,
    /// The largest packet gets through. Until that is proven, large packets are split.
    pub fits_largest: bool,
    size_ping: Option<(u64, Instant)>,
    size_misses: u8,
}

impl Path {
    pub fn new(via: Via, kind: PathKind, now: Instant) -> Self {
        Self {
            via,
            kind,
            is_announced: false,
            working_since: None,
            round_trip: None,
            answered_at: None,
            heard_at: now,
            pinged_at: None,
            waiting: None,
            // TCP carries a packet of any size.
            fits_largest: via == Via::Hub,
            size_ping: None,
            size_misses: 0,
        }
    }

    pub fn is_working(&self) -> bool {
        self.working_since.is_some()
    }

    fn has_waited(&self, time: Duration, now: Instant) -> bool {
        self.waiting.is_some_and(|(_, since)| now - since >= time + 2 * self.round_trip.unwrap_or_default())
    }

    pub fn is_in_doubt(&self, now: Instant) -> bool {
        self.has_waited(DOUBT_AFTER, now)
    }

    pub fn expire(&mut self, now: Instant) {
        if self.has_waited(DEAD_AFTER, now) || now - self.heard_at >= TRUSTED_FOR {
            self.working_since = None;
        }
    }

    pub fn ping(&mut self, purpose: Purpose, now: Instant) -> Ping {
        self.pinged_at = Some(now);
        Ping { via: self.via, token: self.waiting.get_or_insert((fastrand::u64(..), now)).0, purpose }
    }

    /// Call it while large packets flow. A path can get narrower at any time, so the test is repeated.
    pub fn size_ping_if_due(&mut self, now: Instant) -> Option<Ping> {
        let interval = if (1..=MAX_SIZE_MISSES).contains(&self.size_misses) { SIZE_RETRY } else { SIZE_RECHECK };
        if self.via == Via::Hub || self.size_ping.is_some_and(|(_, sent)| now - sent < interval) {
            return None;
        }
        self.fits_largest &= self.size_misses < MAX_SIZE_MISSES;
        let token =
            self.size_ping.filter(|_| self.size_misses > 0).map_or_else(|| fastrand::u64(..), |(token, _)| token);
        (self.size_ping, self.size_misses) = (Some((token, now)), self.size_misses.saturating_add(1));
        Some(Ping { via: self.via, token, purpose: Purpose::Size })
    }

    /// Returns whether the pong answers a ping on this path.
    pub fn on_pong(&mut self, token: u64, now: Instant) -> bool {
        if self.size_misses > 0 && self.size_ping.is_some_and(|(sent, _)| sent == token) {
            (self.fits_largest, self.size_misses) = (true, 0);
            return true;
        }
        let Some((_, since)) = self.waiting.take_if(|(sent, _)| *sent == token) else { return false };
        // If the ping was repeated, it is not known which one the pong answers.
        if self.pinged_at == Some(since) || self.round_trip.is_none() {
            self.round_trip = self.pinged_at.map(|sent| (now - sent).min(DEAD_AFTER));
        }
        (self.answered_at, self.heard_at) = (Some(now), now);
        self.working_since.get_or_insert(now);
        true
    }
}
