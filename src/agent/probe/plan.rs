//! Chooses the peers that this node may probe.
//!
//! All nodes are placed on a ring by the hash of their name, and each probes its nearest neighbours on both sides. So
//! every node is probed, probing is mutual, and a node's cost does not grow with the cluster. Hashing mixes the sites,
//! whose nodes tend to have similar names.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use ring::digest::{SHA256, digest};

use crate::wellknown::agent_report::{MAX_PEERS, PeerProblem};

const PEERS_PER_SIDE: usize = MAX_PEERS / 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProbePlan {
    /// This node's own address in each family that works.
    pub sources: Vec<IpAddr>,
    /// The neighbours on each side of this node, the nearest first.
    pub sides: [Vec<Target>; 2],
    /// The peers that this node cannot route to. They go into the report as they are.
    pub skipped: Vec<PeerProblem>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub name: Arc<str>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Default)]
pub struct HashRing(BTreeSet<(u64, Arc<str>)>);

/// A node's position on the ring. Agents of all releases must agree on it.
fn position(name: &Arc<str>) -> (u64, Arc<str>) {
    let hash = digest(&SHA256, name.as_bytes());
    (hash.as_ref().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes)), name.clone())
}

impl HashRing {
    pub fn insert(&mut self, name: &Arc<str>) {
        self.0.insert(position(name));
    }

    pub fn remove(&mut self, name: &Arc<str>) {
        self.0.remove(&position(name));
    }

    /// The nearest peers after and before `own`, which is not in the ring itself.
    pub fn neighbours(&self, own: &Arc<str>) -> [Vec<&Arc<str>>; 2] {
        let own = position(own);
        let around = || self.0.range(&own..).chain(self.0.range(..&own)).map(|(_, name)| name);
        [around().take(PEERS_PER_SIDE).collect(), around().rev().take(PEERS_PER_SIDE).collect()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearest_neighbours_are_mutual() {
        for count in [2, 3, 9, 200] {
            let names: Vec<Arc<str>> = (0..count).map(|number| format!("node-{number}").into()).collect();
            let mut ring = HashRing::default();
            names.iter().for_each(|name| ring.insert(name));
            let mut nearest = |own: &Arc<str>, side: usize| {
                ring.remove(own);
                let side: Vec<_> = ring.neighbours(own)[side].iter().copied().cloned().collect();
                ring.insert(own);
                assert_eq!(side.len(), PEERS_PER_SIDE.min(count - 1));
                side[0].clone()
            };
            for name in &names {
                let next = nearest(name, 0);
                assert_eq!(nearest(&next, 1), *name);
            }
        }
    }
}
