//! Decides what a node keeps although the cluster lacks it, from the origins that are noted in its copy.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Hub, catalog::Table, graph::Graph, origin_state::Fate, outbox::Spared};
use crate::{
    edge::{
        object::Id,
        origin::{ORIGIN, Origin, is_young, kube_system},
        protocol::Inventory,
    },
    k8s::{cache::RESTORE_GRACE, key::ObjectKey},
};

/// An inventory comes from outside.
const MAX_ORIGINS: usize = 256;

/// For each node, when this replica first found an origin of its copy missing.
#[derive(Default)]
pub struct MissingSince(Mutex<HashMap<String, Instant>>);

impl MissingSince {
    fn is_recent(&self, node: &str) -> bool {
        self.0.lock().entry(node.into()).or_insert_with(Instant::now).elapsed() < RESTORE_GRACE
    }

    fn forget(&self, node: &str) {
        self.0.lock().remove(node);
    }
}

/// What a session knows of where its node's copy came from.
#[derive(Default)]
pub struct Provenance {
    pub origins: BTreeSet<Id>,
    /// A copy that the first release's hub filled has no origins. Its kube-system tells which cluster that was.
    kube_system: Option<u64>,
}

/// What to tell a node that nothing selects.
pub enum Dismissal {
    Erase,
    /// With `is_restoring`, it is too early to believe that the pods which the cluster lacks are gone.
    Keep {
        is_restoring: bool,
    },
}

impl Provenance {
    pub fn new(inventory: &Inventory) -> Self {
        let ids = inventory.held.keys().map(|id| Id::from(&**id));
        Self {
            origins: ids.filter(|id| id.is(&ORIGIN)).take(MAX_ORIGINS).collect(),
            kube_system: inventory.held.get(kube_system().as_str()).copied(),
        }
    }

    /// Whether the copy has no origins and came from another cluster.
    pub fn is_foreign(&self, graph: &Graph) -> bool {
        let ours = graph.catalog.get(Table::Main, &kube_system()).map(|namespace| namespace.object.hash);
        self.origins.is_empty() && self.kube_system.is_some() && self.kube_system != ours
    }

    fn fates(&self, hub: &Hub, node: &str) -> Vec<(&Id, Fate)> {
        let origins = self.origins.iter().filter_map(|id| Some((id, Origin::parse(id.name())?)));
        let fates: Vec<_> = origins.map(|(id, origin)| (id, Fate::of(hub, node, &origin), origin.sync)).collect();
        // After a restore a copy has two origins of one name, and what withdraws the new one withdraws both.
        let is_withdrawn = |sync| fates.iter().any(|(_, fate, other)| *fate == Fate::Withdrawn && other == sync);
        let fate_of =
            |fate: Fate, sync| if fate == Fate::Missing && is_withdrawn(sync) { Fate::Withdrawn } else { fate };
        fates.iter().map(|(id, fate, sync)| (*id, fate_of(*fate, sync))).collect()
    }

    /// For a node that is selected.
    pub fn spared(&self, hub: &Hub, graph: &Graph, node: &str) -> Spared {
        let mut spared = Spared::default();
        if !self.origins.iter().all(|id| graph.has_origin(node, id)) {
            for (id, fate) in self.fates(hub, node) {
                let is_awaited = fate == Fate::Missing && hub.missing_since.is_recent(node);
                spared.awaits_origin |= is_awaited;
                if is_awaited || fate == Fate::Restoring {
                    spared.origins.insert(id.clone());
                }
            }
        } else {
            hub.missing_since.forget(node);
        }
        spared
    }

    pub fn dismissal(&self, hub: &Hub, node: &str) -> Dismissal {
        let is_meant = if !self.origins.is_empty() {
            self.fates(hub, node).iter().all(|(_, fate)| *fate == Fate::Withdrawn)
        } else if self.kube_system.is_none() {
            // Every copy has that Namespace, so there is nothing to lose.
            true
        } else if hub.syncs.all().is_empty() {
            !hub.deleted().uids().is_empty()
        } else {
            !self.is_foreign(&hub.graph.lock())
        };
        if is_meant {
            hub.missing_since.forget(node);
            return Dismissal::Erase;
        }
        let is_node_awaited = hub.nodes().all.get(&ObjectKey::global(node)).is_none_or(|node| is_young(node.created));
        Dismissal::Keep { is_restoring: hub.missing_since.is_recent(node) || is_node_awaited }
    }
}
