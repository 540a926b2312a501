//! Keeps routing to a peer whose SubnetLease is gone or blank, until its Node is known to be gone too.

use std::{collections::BTreeMap, sync::Arc};

use ipnet::IpNet;
use tokio::time::Instant;

use super::views::PeerLease;
use crate::agent::wanted::{Peer, Peers};

struct Kept {
    peer: Arc<Peer>,
    since: Instant,
}

/// The peers that are routed with no lease to show for it.
#[derive(Default)]
pub struct Roster(BTreeMap<Arc<str>, Kept>);

impl Roster {
    /// Keeps each saved peer until its lease is seen.
    pub fn new(saved: Peers, now: Instant) -> Self {
        let announced = saved.into_iter().filter(|(_, peer)| matches!(**peer, Peer::Announced { .. }));
        Self(announced.map(|(name, peer)| (name, Kept { peer, since: now })).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn peers(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<Peer>)> {
        self.0.iter().map(|(name, kept)| (name, &kept.peer))
    }

    pub fn kept_since(&self, time: Instant) -> Vec<Arc<str>> {
        self.0.iter().filter(|(_, kept)| kept.since <= time).map(|(name, _)| name.clone()).collect()
    }

    /// Takes a change of a peer's lease. Returns whether the peer is kept as it was, in spite of that change.
    pub fn keeps(&mut self, name: &Arc<str>, old: Option<&PeerLease>, new: Option<&PeerLease>, now: Instant) -> bool {
        if new.is_some_and(|lease| !lease.is_blank) {
            self.0.remove(name);
            return false;
        }
        if let Some(old) = old.filter(|old| matches!(*old.peer, Peer::Announced { .. })) {
            self.0.insert(name.clone(), Kept { peer: old.peer.clone(), since: now });
        }
        self.0.contains_key(name)
    }

    /// Returns whether the peer was being kept.
    pub fn release(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    /// The kept peers that have a subnet which overlaps one of `held`, the subnets of the nodes with a lease.
    pub fn superseded(&self, held: Vec<IpNet>) -> Vec<Arc<str>> {
        let held = IpNet::aggregate(&held);
        // These ranges are sorted and apart, so only the last one that starts before a subnet's end can overlap it.
        let is_taken = |subnet: IpNet| {
            let before_end = &held[..held.partition_point(|range| range.network() <= subnet.broadcast())];
            before_end.last().is_some_and(|range| range.broadcast() >= subnet.network())
        };
        self.peers().filter(|(_, peer)| peer.subnets().any(is_taken)).map(|(name, _)| name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::wanted::End;

    fn announced(subnet: &str) -> Arc<Peer> {
        let end = End { subnet: subnet.parse().unwrap(), address: None, mac: None };
        Arc::new(Peer::Announced { backend: "vxlan".into(), ends: [end].into() })
    }

    #[test]
    fn only_the_operator_s_verdict_on_a_lease_ends_a_route() {
        let lease = |peer, is_blank| PeerLease { peer, is_blank, unrouted: [].into() };
        let (routed, blank) = (lease(announced("10.0.1.0/24"), false), lease(Peer::Silent.into(), true));
        let refused = lease(Peer::Refused("Conflict".into()).into(), false);
        let (mut roster, mut old) = (Roster::default(), None);
        for (new, is_kept) in [
            (Some(&blank), false),
            (Some(&routed), false),
            (None, true),
            (Some(&blank), true),
            (None, true),
            (Some(&refused), false),
            (None, false),
        ] {
            assert_eq!(roster.keeps(&"a".into(), std::mem::replace(&mut old, new), new, Instant::now()), is_kept);
        }
    }

    #[test]
    fn any_overlap_with_a_held_subnet_supersedes_a_peer() {
        let roster = Roster::new([("a".into(), announced("10.0.1.0/24"))].into(), Instant::now());
        for (held, expected) in [
            ("10.0.1.0/24", 1),
            ("10.0.0.0/16 fd00::/64", 1),
            ("10.0.0.0/24 10.0.1.128/25 10.0.2.0/24", 1),
            ("10.0.0.0/24 10.0.2.0/24 fd00::/64", 0),
            ("", 0),
        ] {
            let subnets = held.split_whitespace().map(|subnet| subnet.parse().unwrap()).collect();
            assert_eq!(roster.superseded(subnets).len(), expected, "{held}");
        }
    }
}
