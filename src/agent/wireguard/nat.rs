//! What this node learns of its own NAT from the addresses at which other nodes see it.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use super::probe::MAX_CANDIDATES;
use crate::wellknown::wireguard::NodeId;

const MAX_OBSERVATIONS: usize = 4;
const OBSERVATION_LIFETIME: Duration = Duration::from_secs(120);

/// The numbers are sent in probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum NatKind {
    Unknown = 0,
    /// Others see the node's own address.
    None = 1,
    /// They see a router's address. Whether its port is the same for all of them may not be known yet.
    Translated = 2,
    /// Each sees another port, so none can tell the next where to send.
    Symmetric = 3,
    /// None of the nodes that should be reachable answers over UDP.
    NoUdp = 4,
}

struct Observation {
    by: NodeId,
    address: SocketAddr,
    at: Instant,
}

#[derive(Default)]
pub struct Nat {
    /// The routers' addresses that others have seen, the newest first.
    observations: Vec<Observation>,
    /// When a node last saw one of this node's own addresses. Peers in the next subnet do, whatever lies beyond.
    untranslated_at: Option<Instant>,
    /// Where the hub sees this node's TCP connection come from.
    pub seen_by_hub: Option<IpAddr>,
}

impl Nat {
    /// Returns whether the node's public address has changed, or has just become known.
    pub fn observe(&mut self, by: NodeId, address: SocketAddr, own: &[IpAddr], now: Instant) -> bool {
        if own.contains(&address.ip()) {
            self.untranslated_at = Some(now);
            return false;
        }
        let is_same_view = |other: &Observation| other.by == by && other.address.is_ipv4() == address.is_ipv4();
        if self.observations.iter().any(|other| is_same_view(other) && other.address != address) {
            self.observations.clear();
        }
        let is_news = self.observations.is_empty();
        self.observations.retain(|other| !is_same_view(other));
        self.observations.insert(0, Observation { by, address, at: now });
        // An IPv6 address that is not announced is usually just a temporary one, so IPv4 goes first.
        self.observations.sort_by_key(|observation| observation.address.is_ipv6());
        self.observations.truncate(MAX_OBSERVATIONS);
        is_news
    }

    pub fn expire(&mut self, now: Instant) {
        self.observations.retain(|observation| now - observation.at < OBSERVATION_LIFETIME);
        self.untranslated_at.take_if(|at| now - *at >= OBSERVATION_LIFETIME);
    }

    pub fn public_address(&self) -> Option<IpAddr> {
        self.observations.first().map(|observation| observation.address.ip())
    }

    pub fn kind(&self) -> NatKind {
        let mut seen = self.observations.iter().map(|observation| observation.address);
        match seen.next() {
            None if self.untranslated_at.is_some() => NatKind::None,
            None => NatKind::Unknown,
            Some(one) if seen.any(|other| other.ip() == one.ip() && other != one) => NatKind::Symmetric,
            Some(_) => NatKind::Translated,
        }
    }

    /// The addresses at which a peer should try this node, the most promising first.
    pub fn candidates(&self, own: &[IpAddr], port: u16) -> Vec<SocketAddr> {
        let observed = self.observations.iter().take(2).map(|observation| observation.address);
        // Most routers keep the source port if they can. With no node to ask, that guess is all there is.
        let guessed = self.public_address().into_iter().chain(self.seen_by_hub).chain(own.iter().copied());
        let mut candidates = Vec::new();
        for candidate in observed.chain(guessed.map(|ip| SocketAddr::new(ip, port))) {
            if !candidates.contains(&candidate) && candidates.len() < MAX_CANDIDATES {
                candidates.push(candidate);
            }
        }
        candidates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kind_follows_from_what_others_see() {
        for (seen, expected) in [
            (&[][..], NatKind::Unknown),
            (&[(1, "10.0.0.1:51820")], NatKind::None),
            (&[(1, "192.0.2.1:7"), (2, "192.0.2.1:7")], NatKind::Translated),
            (&[(1, "192.0.2.1:7"), (2, "192.0.2.1:8")], NatKind::Symmetric),
            (&[(1, "192.0.2.1:7"), (2, "10.0.0.1:51820"), (3, "10.0.0.1:51820")], NatKind::Translated),
            // The router has restarted, so what the second node saw is out of date.
            (&[(1, "192.0.2.1:7"), (2, "192.0.2.1:7"), (1, "192.0.2.1:8")], NatKind::Translated),
        ] {
            let mut nat = Nat::default();
            for (by, address) in seen {
                nat.observe(NodeId([*by; 12]), address.parse().unwrap(), &[[10, 0, 0, 1].into()], Instant::now());
            }
            assert_eq!(nat.kind(), expected, "{seen:?}");
        }
    }
}
