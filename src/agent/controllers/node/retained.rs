//! The peers whose routes are retained although their SubnetLease is missing or blank. A lease can be deleted by
//! accident or be absent during a restore, so only the deletion of the Node removes a route.

use std::{collections::BTreeMap, sync::Arc};

use ipnet::IpNet;
use tokio::time::Instant;

use super::views::PeerLease;
use crate::agent::desired::{Peer, Peers};

struct Retained {
    peer: Arc<Peer>,
    since: Instant,
}

#[derive(Default)]
pub struct RetainedPeers(BTreeMap<Arc<str>, Retained>);

impl RetainedPeers {
    /// Retains each saved peer until its lease is seen.
    pub fn new(saved: Peers, now: Instant) -> Self {
        let announced = saved.into_iter().filter(|(_, peer)| peer.is_announced());
        Self(announced.map(|(name, peer)| (name, Retained { peer, since: now })).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<Peer>)> {
        self.0.iter().map(|(name, retained)| (name, &retained.peer))
    }

    /// The peers that have been retained since `time` or earlier.
    pub fn retained_since(&self, time: Instant) -> Vec<Arc<str>> {
        self.0.iter().filter(|(_, retained)| retained.since <= time).map(|(name, _)| name.clone()).collect()
    }

    /// Returns whether the peer is retained as it was, in spite of this change to its lease.
    pub fn on_lease_change(
        &mut self,
        name: &Arc<str>,
        old: Option<&PeerLease>,
        new: Option<&PeerLease>,
        now: Instant,
    ) -> bool {
        if new.is_some_and(|lease| !lease.is_blank) {
            self.0.remove(name);
            return false;
        }
        if let Some(old) = old.filter(|old| old.peer.is_announced()) {
            self.0.insert(name.clone(), Retained { peer: old.peer.clone(), since: now });
        }
        self.0.contains_key(name)
    }

    /// Returns whether the peer was retained.
    pub fn release(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    /// The retained peers whose subnet overlaps one of `held`, which are the subnets of the nodes that have a lease.
    pub fn superseded(&self, held: Vec<IpNet>) -> Vec<Arc<str>> {
        let held = IpNet::aggregate(&held);
        // These ranges are sorted and disjoint, so only the last one that starts before a subnet's end can overlap it.
        let is_taken = |subnet: IpNet| {
            let before_end = &held[..held.partition_point(|range| range.network() <= subnet.broadcast())];
            before_end.last().is_some_and(|range| range.broadcast() >= subnet.network())
        };
        self.iter().filter(|(_, peer)| peer.subnets().any(is_taken)).map(|(name, _)| name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::desired::Endpoint;

    fn announced(subnet: &str) -> Arc<Peer> {
        let endpoint = Endpoint { subnet: subnet.parse().unwrap(), address: None, private_address: None, mac: None };
        Arc::new(Peer::Announced { backend: "vxlan".into(), endpoints: [endpoint].into(), wireguard: None })
    }

    #[test]
    fn only_a_lease_with_a_status_ends_retention() {
        let lease = |peer, is_blank| PeerLease { peer, is_blank };
        let (routed, blank) = (lease(announced("10.0.1.0/24"), false), lease(Peer::NotAnnounced.into(), true));
        let refused = lease(Peer::Refused("Conflict".into()).into(), false);
        let (mut peers, mut old) = (RetainedPeers::default(), None);
        for (new, is_retained) in [
            (Some(&blank), false),
            (Some(&routed), false),
            (None, true),
            (Some(&blank), true),
            (None, true),
            (Some(&refused), false),
            (None, false),
        ] {
            assert_eq!(
                peers.on_lease_change(&"a".into(), std::mem::replace(&mut old, new), new, Instant::now()),
                is_retained
            );
        }
    }

    #[test]
    fn any_overlap_with_a_held_subnet_supersedes_a_peer() {
        let peers = RetainedPeers::new([("a".into(), announced("10.0.1.0/24"))].into(), Instant::now());
        for (held, expected) in [
            ("10.0.1.0/24", 1),
            ("10.0.0.0/16 fd00::/64", 1),
            ("10.0.0.0/24 10.0.1.128/25 10.0.2.0/24", 1),
            ("10.0.0.0/24 10.0.2.0/24 fd00::/64", 0),
            ("", 0),
        ] {
            let subnets = held.split_whitespace().map(|subnet| subnet.parse().unwrap()).collect();
            assert_eq!(peers.superseded(subnets).len(), expected, "{held}");
        }
    }
}
