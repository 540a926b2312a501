//! Decides whether a node keeps objects that the cluster lacks, because a restore from a backup may be under way.
//! The evidence is the origins that are stored in the node's copy.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Hub, catalog::Table, graph::Graph, origin_state::OriginState, outbox::Retention};
use crate::{
    edge::{
        object::Id,
        origin::{ORIGIN, Origin, is_in_restore_grace, kube_system},
        protocol::Inventory,
    },
    k8s::{cache::RESTORE_GRACE, key::ObjectKey},
};

/// An inventory is untrusted input, so the work that it causes is bounded.
const MAX_ORIGINS: usize = 256;

/// For each node, when this replica first found that an origin of its copy is missing.
#[derive(Default)]
pub struct MissingSince(Mutex<HashMap<String, Instant>>);

impl MissingSince {
    /// The first call for a node starts its grace period.
    fn is_within_grace(&self, node: &str) -> bool {
        self.0.lock().entry(node.into()).or_insert_with(Instant::now).elapsed() < RESTORE_GRACE
    }

    fn forget(&self, node: &str) {
        self.0.lock().remove(node);
    }
}

/// Where a node's copy came from.
#[derive(Default)]
pub struct Provenance {
    pub origins: BTreeSet<Id>,
    /// A copy from a hub of release 0.1 has no origins. The hash of its kube-system identifies the cluster.
    kube_system_hash: Option<u64>,
}

/// What a node must do when no EdgeSync selects it.
pub enum UnselectedAction {
    EraseCopy,
    /// With `is_restoring`, the node also keeps the pods that the cluster lacks.
    KeepCopy {
        is_restoring: bool,
    },
}

impl Provenance {
    pub fn new(inventory: &Inventory) -> Self {
        let ids = inventory.held.keys().map(|id| Id::from(&**id));
        Self {
            origins: ids.filter(|id| id.is(&ORIGIN)).take(MAX_ORIGINS).collect(),
            kube_system_hash: inventory.held.get(kube_system().as_str()).copied(),
        }
    }

    /// Always false for a copy that has origins, since those say more.
    pub fn is_from_another_cluster(&self, graph: &Graph) -> bool {
        let ours = graph.catalog.get(Table::Main, &kube_system()).map(|namespace| namespace.object.hash);
        self.origins.is_empty() && self.kube_system_hash.is_some() && self.kube_system_hash != ours
    }

    fn origin_states(&self, hub: &Hub, node: &str) -> Vec<(&Id, OriginState)> {
        let mut states = Vec::new();
        let mut withdrawn_syncs = BTreeSet::new();
        for id in &self.origins {
            let Some(origin) = Origin::parse(id.name()) else { continue };
            let state = OriginState::of(hub, node, &origin);
            if state == OriginState::Withdrawn {
                withdrawn_syncs.insert(origin.sync.clone());
            }
            states.push((id, state, origin.sync));
        }
        // After a restore, a copy has two origins for one EdgeSync name. Withdrawing the new one withdraws both.
        let states = states.into_iter().map(|(id, state, sync)| match state {
            OriginState::Missing if withdrawn_syncs.contains(&sync) => (id, OriginState::Withdrawn),
            _ => (id, state),
        });
        states.collect()
    }

    /// What a selected node keeps.
    pub fn retention(&self, hub: &Hub, graph: &Graph, node: &str) -> Retention {
        let mut retention = Retention::default();
        if self.origins.iter().all(|id| graph.origins(node).any(|current| current == id)) {
            hub.missing_since.forget(node);
            return retention;
        }
        for (id, state) in self.origin_states(hub, node) {
            let is_awaited = state == OriginState::Missing && hub.missing_since.is_within_grace(node);
            retention.awaits_origin |= is_awaited;
            if is_awaited || state == OriginState::Restoring {
                retention.origins.insert(id.clone());
            }
        }
        retention
    }

    pub fn unselected_action(&self, hub: &Hub, node: &str) -> UnselectedAction {
        let is_deliberate = if !self.origins.is_empty() {
            self.origin_states(hub, node).iter().all(|(_, state)| *state == OriginState::Withdrawn)
        } else if self.kube_system_hash.is_none() {
            // Every copy has that Namespace, so this node has nothing to lose.
            true
        } else if hub.syncs.all().is_empty() {
            !hub.deleted_syncs().uids().is_empty()
        } else {
            !self.is_from_another_cluster(&hub.graph.lock())
        };
        if is_deliberate {
            hub.missing_since.forget(node);
            return UnselectedAction::EraseCopy;
        }
        let node_object = hub.nodes().all.get(&ObjectKey::global(node));
        let is_node_absent_or_new = node_object.is_none_or(|node| is_in_restore_grace(node.created));
        UnselectedAction::KeepCopy { is_restoring: hub.missing_since.is_within_grace(node) || is_node_absent_or_new }
    }
}
