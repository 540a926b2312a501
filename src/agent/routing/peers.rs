//! Keeps track of which peers are routed and which are skipped, and of the kernel entries that they need.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{network::LocalNetwork, table::Table};
use crate::{
    agent::{
        desired::{Peer, PeerChanges, Peers},
        netlink::entry::Entry,
        probe::plan::{HashRing, ProbePlan, Target},
    },
    util::text::clipped,
    wellknown::agent_report::{MAX_MESSAGE_BYTES, MAX_PEERS, PeerProblem},
};

/// One wrong setting can skip every peer at once, so further peers are logged at debug level.
const MAX_WARNINGS: usize = 20;

#[derive(Default)]
pub struct PeerRoutes {
    pub all: Peers,
    pub table: Table,
    /// Why each skipped peer is skipped, in whole or in one family.
    pub skipped: BTreeMap<Arc<str>, String>,
    /// The skipped peers whose own lease shows no problem. Only this node can report these.
    unroutable: BTreeSet<Arc<str>>,
    /// The peers that have a route, and so can be probed.
    routed: HashRing,
}

impl PeerRoutes {
    pub fn new(all: Peers) -> Self {
        Self { all, ..Self::default() }
    }

    /// Works out every peer's entries again, and fills `table` with them.
    pub fn plan_all(&mut self, network: &LocalNetwork) {
        let Self { all, skipped: skipped_before, .. } = std::mem::take(self);
        let mut warnings_left = warning_budget(network);
        for (name, peer) in &all {
            for entry in self.plan_peer(network, name, peer, skipped_before.get(name), &mut warnings_left) {
                self.table.add(entry);
            }
        }
        self.all = all;
    }

    /// Returns the old and the new entries of the changed peers, which the caller must replace in `table`.
    pub fn plan_changes(&mut self, network: &LocalNetwork, changes: &PeerChanges) -> (Vec<Entry>, Vec<Entry>) {
        let (mut old, mut new, mut warnings_left) = (Vec::new(), Vec::new(), warning_budget(network));
        for (name, peer) in changes {
            let skipped_before = self.skipped.remove(name);
            self.routed.remove(name);
            self.unroutable.remove(name);
            if let Some(previous) = self.all.remove(name) {
                old.extend(network.route(&previous).entries);
            }
            if let Some(peer) = peer {
                new.extend(self.plan_peer(network, name, peer, skipped_before.as_ref(), &mut warnings_left));
                self.all.insert(name.clone(), peer.clone());
            }
        }
        (old, new)
    }

    fn plan_peer(
        &mut self,
        network: &LocalNetwork,
        name: &Arc<str>,
        peer: &Peer,
        skipped_before: Option<&String>,
        warnings_left: &mut usize,
    ) -> Vec<Entry> {
        let routing = network.route(peer);
        if routing.is_routed {
            self.routed.insert(name);
        }
        if let Some(reason) = routing.skipped {
            if skipped_before != Some(&reason) {
                log_skipped(name, peer, &reason, warnings_left);
            }
            if peer.is_announced() {
                self.unroutable.insert(name.clone());
            }
            self.skipped.insert(name.clone(), reason);
        }
        routing.entries
    }

    pub fn probe_plan(&self, network: &LocalNetwork, own_name: &Arc<str>) -> ProbePlan {
        if network.datapaths.is_empty() {
            return ProbePlan::default();
        }
        let target = |name: &Arc<str>| {
            Some(Target { name: name.clone(), addresses: network.probe_targets(self.all.get(name)?) })
        };
        let problem = |name: &Arc<str>| {
            Some(PeerProblem { name: name.clone(), detail: clipped(self.skipped.get(name)?, MAX_MESSAGE_BYTES) })
        };
        ProbePlan {
            sources: network.probe_sources(),
            sides: self.routed.neighbours(own_name).map(|side| side.into_iter().filter_map(target).collect()),
            skipped: self.unroutable.iter().take(MAX_PEERS).filter_map(problem).collect(),
        }
    }
}

/// Without any datapath the problem is this node's, and no peer deserves a warning.
fn warning_budget(network: &LocalNetwork) -> usize {
    if network.datapaths.is_empty() { 0 } else { MAX_WARNINGS }
}

fn log_skipped(name: &str, peer: &Peer, reason: &str, warnings_left: &mut usize) {
    // Every node is unannounced for a moment while it joins.
    let cause = if let Peer::Unrouted { cause, .. } = peer { cause } else { peer };
    if *cause == Peer::NotAnnounced || *warnings_left == 0 {
        tracing::debug!(peer = %name, %reason, "skipping a peer");
    } else {
        *warnings_left -= 1;
        tracing::warn!(peer = %name, %reason, "skipping a peer");
    }
}
