//! Which objects each node should have, and which changes each connected node still lacks. It does no I/O.
//!
//! A node's set has two parts. Its *own* objects are its pods and what they refer to. Each EdgeSync that selects the
//! node adds a *shared set*, with Services and extra objects. A shared set is stored once, however many nodes get it,
//! and a session stores only the ids that have changed. The nodes of a [`site`] share a set in the same way.

mod node;
mod read_rules;
mod site;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use node::NodeEntry;
pub use node::Transaction;
use read_rules::RuleResolver;
pub use site::Membership;
use site::Sites;
use tokio::sync::Notify;

use super::{
    Name,
    catalog::{Catalog, ShareRules, Table},
    disk_space::DiskSpace,
    needed::{Fetch, NeededObjects},
    outbox::{Outbox, Retention},
};
use crate::{
    edge::{
        item::{Item, Items},
        object::Id,
        protocol::{Cause, Delta, Inventory, Refusal, digest, stream::Ticket},
    },
    k8s::kind::{ENDPOINT_SLICE, POD},
    util::multimap::MultiMap,
};

pub const STILL_READING: &str = "this replica is still reading the node's objects";
/// A larger delta is kept only if it is at most a quarter of its object.
const SMALL_DELTA_BYTES: usize = 512;

/// How far the hub's caches can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CacheState {
    /// A watch has not synced, or is failing. No node is served.
    #[default]
    Stale,
    /// An EdgeSync is invalid or a watch is throttled, so a node that seems unselected may in fact be selected.
    Uncertain,
    Current,
}

#[derive(Default)]
pub struct Graph {
    pub catalog: Catalog,
    pub needed: NeededObjects,
    /// Whether the API server answers a watch or a list with 429.
    pub is_throttled: bool,
    pub sites: Sites,
    cache_state: CacheState,
    shared: SharedSets,
    rule_resolver: RuleResolver,
    nodes: HashMap<Name, NodeEntry>,
    nodes_by_sync: MultiMap<Name, Name>,
    /// The nodes whose own objects must be computed again.
    outdated: BTreeSet<Name>,
}

#[derive(Default)]
struct SharedSets {
    by_sync: BTreeMap<Name, SharedSet>,
    by_site: HashMap<Name, Items>,
}

impl SharedSets {
    fn in_site(&self, site: &str, id: &Id) -> Option<&Arc<Item>> {
        self.by_site.get(site)?.get(id)
    }
}

struct SharedSet {
    rules: ShareRules,
    items: Items,
}

/// The ids that were added, changed or removed.
fn changed_ids(old: Option<&Items>, new: &Items) -> Vec<Id> {
    let Some(old) = old else { return new.keys().cloned().collect() };
    let removed = old.keys().filter(|id| !new.contains_key(*id));
    let added_or_changed = new.iter().filter(|(id, item)| old.get(*id) != Some(item)).map(|(id, _)| id);
    removed.chain(added_or_changed).cloned().collect()
}

/// The side that the graph builder and the caches use.
impl Graph {
    /// Forgets everything, as when no EdgeSync is left.
    pub fn clear(&mut self, cache_state: CacheState) {
        self.nodes.values().for_each(NodeEntry::wake_session);
        *self = Self { cache_state, ..Self::default() };
    }

    pub fn set_cache_state(&mut self, cache_state: CacheState) {
        if self.cache_state != cache_state {
            self.cache_state = cache_state;
            self.nodes.values().for_each(NodeEntry::wake_session);
        }
    }

    pub fn selected_nodes(&self, sync: &str) -> Vec<Name> {
        self.nodes_by_sync.get(sync).cloned().collect()
    }

    /// Whether the whole set of every node is known.
    pub fn is_complete(&self) -> bool {
        self.nodes.values().all(|node| node.is_complete(&self.shared))
    }

    /// Adds, updates or deletes an object. Returns whether there is work for [`Self::recompute_outdated`].
    pub fn put(&mut self, table: Table, id: &Id, new: Option<Arc<Item>>) -> bool {
        let old = self.catalog.get(table, id).cloned();
        if table == Table::Rbac {
            self.catalog.put(table, id, new.clone());
            let subjects = self.rule_resolver.update(&self.catalog, id, old.as_deref(), new.as_deref());
            if !subjects.is_empty() {
                let holders = self.nodes.iter().filter(|(_, node)| node.subjects().any(|id| subjects.contains(id)));
                self.outdated.extend(holders.map(|(name, _)| name.clone()));
            }
            return !self.outdated.is_empty();
        }
        if let (Some(old), Some(new)) = (&old, &new)
            && !(old.is_stub() || new.is_stub())
            && let Some(delta) = Delta::between(&old.object, &new.object)
            && delta.zstd.len() <= SMALL_DELTA_BYTES.max(new.object.json().len() / 4)
        {
            let _ = new.delta.set(delta);
        }
        if table == Table::Main {
            let assigned_to = old.iter().chain(&new).filter_map(|item| item.node.clone());
            let affected = assigned_to.chain(self.needed.nodes(id));
            self.outdated.extend(affected.filter(|node| self.nodes.contains_key(node)));
        }
        for affected in self.catalog.put(table, id, new) {
            self.update_shared_sets(&affected);
            if table == Table::Main && (affected.is(&ENDPOINT_SLICE) || (affected == *id && id.is(&POD))) {
                self.derive(&affected);
            }
        }
        !self.outdated.is_empty()
    }

    pub fn drop_rbac(&mut self) {
        self.catalog.drop_table(Table::Rbac);
        self.rule_resolver = RuleResolver::default();
    }

    fn update_shared_sets(&mut self, id: &Id) {
        let mut changes = Vec::new();
        for (sync, set) in &self.shared.by_sync {
            let item = self.catalog.shared(&set.rules, id);
            if item != set.items.get(id) {
                changes.push((sync.clone(), item.cloned()));
            }
        }
        for (sync, item) in changes {
            self.mark_dirty_on_selected_nodes(&sync, std::slice::from_ref(id));
            let Some(set) = self.shared.by_sync.get_mut(&sync) else { continue };
            match item {
                Some(item) => set.items.insert(id.clone(), item),
                None => set.items.remove(id),
            };
        }
    }

    fn mark_dirty_on_selected_nodes(&mut self, sync: &str, ids: &[Id]) {
        for name in self.nodes_by_sync.get(sync) {
            let Some(node) = self.nodes.get_mut(name) else { continue };
            ids.iter().for_each(|id| node.mark_dirty(&self.shared, id));
            node.wake_session();
        }
    }

    /// Builds an EdgeSync's shared set. Call this only once every table that the rules read has synced.
    pub fn set_share_rules(&mut self, sync: &Name, rules: ShareRules) {
        let old = self.shared.by_sync.get(sync);
        if old.is_none_or(|old| old.rules != rules) {
            let items = self.catalog.all_shared(&rules);
            let changed = changed_ids(old.map(|old| &old.items), &items);
            if old.is_some_and(|old| old.rules.read_rules) != rules.read_rules {
                self.outdated.extend(self.nodes_by_sync.get(sync).cloned());
            }
            self.mark_dirty_on_selected_nodes(sync, &changed);
            self.shared.by_sync.insert(sync.clone(), SharedSet { rules, items });
        }
    }

    /// Drops the shared sets of EdgeSyncs that are gone, and returns the rules of the rest.
    pub fn prune_shared_sets(&mut self, exists: impl Fn(&str) -> bool) -> Vec<ShareRules> {
        self.shared.by_sync.retain(|sync, _| exists(sync) || self.nodes_by_sync.count(sync) > 0);
        self.shared.by_sync.values().map(|set| set.rules.clone()).collect()
    }

    /// Sets the EdgeSyncs that select a node. Returns whether they have changed.
    pub fn set_selection(&mut self, name: &Name, syncs: BTreeSet<Name>) -> bool {
        if self.nodes.get(name).map_or(syncs.is_empty(), |node| node.syncs == syncs) {
            return false;
        }
        let is_new = !self.nodes.contains_key(name);
        if syncs.is_empty() {
            self.leave_site(name);
        }
        let mut node = self.nodes.remove(name).unwrap_or_else(|| NodeEntry::new(name.clone()));
        node.syncs.iter().for_each(|sync| self.nodes_by_sync.remove(sync, name));
        syncs.iter().for_each(|sync| self.nodes_by_sync.insert(sync.clone(), name.clone()));
        node.wake_session();
        if syncs.is_empty() {
            self.needed.replace(name, &node.needed, &BTreeSet::new());
            return true;
        }
        if node.outbox.is_some() {
            let gained_or_lost: Vec<_> =
                node.syncs.symmetric_difference(&syncs).filter_map(|sync| self.shared.by_sync.get(sync)).collect();
            for id in gained_or_lost.iter().flat_map(|set| set.items.keys()) {
                node.mark_unexplained(&self.shared, id);
            }
        }
        node.syncs = syncs;
        self.nodes.insert(name.clone(), node);
        self.outdated.insert(name.clone());
        if is_new {
            self.enter_site(name);
        }
        true
    }

    /// Sets the origins that a selected node is to store with its copy.
    pub fn set_origins(&mut self, name: &str, origins: Vec<(Id, Arc<Item>)>) {
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.origins != origins) else { return };
        let ids: Vec<Id> = node.origins.iter().chain(&origins).map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| node.mark_unexplained(&self.shared, id));
        node.origins = origins;
    }

    pub fn mark_fetched(&mut self, fetch: &Fetch) {
        self.needed.mark_fetched(fetch);
        self.outdated.extend(self.needed.nodes(&fetch.id));
    }

    /// Computes the own objects of each node that a change has affected.
    pub fn recompute_outdated(&mut self) {
        for name in std::mem::take(&mut self.outdated) {
            if let Some(node) = self.nodes.get_mut(&name) {
                node.recompute_own(&self.catalog, &mut self.needed, &self.shared, &mut self.rule_resolver);
            }
        }
    }
}

/// The side that sessions use. A session is identified by the `Notify` that wakes it.
impl Graph {
    fn selected_node(&mut self, name: &str) -> Result<(&mut NodeEntry, &SharedSets), Refusal> {
        match (self.cache_state, self.nodes.get_mut(name)) {
            (CacheState::Stale, _) => {
                Err(Refusal::because(Cause::HubNotReady, "this replica's view of the cluster is not current"))
            }
            (_, Some(node)) => Ok((node, &self.shared)),
            (CacheState::Uncertain, None) => Err(Refusal::because(
                Cause::NotSelected,
                "no valid EdgeSync selects this node; see `kubectl get esync`",
            )),
            (CacheState::Current, None) => {
                let message = format!("no EdgeSync selects the node {name}; label the node, or apply an EdgeSync");
                Err(Refusal { not_selected: true, ..Refusal::because(Cause::NotSelected, message) })
            }
        }
    }

    pub fn origins(&self, name: &str) -> impl Iterator<Item = &Id> {
        self.nodes.get(name).into_iter().flat_map(|node| node.origins.iter().map(|(id, _)| id))
    }

    /// Checks that a node could start a session now.
    pub fn check_servable(&mut self, name: &str) -> Result<(), Refusal> {
        let (node, shared) = self.selected_node(name)?;
        if node.is_complete(shared) { Ok(()) } else { Err(Refusal::because(Cause::HubNotReady, STILL_READING)) }
    }

    /// Starts a session in place of any earlier one, and returns the buckets in which the node's digest differs.
    pub fn attach(&mut self, name: &str, session: &Arc<Notify>, node_digest: &[u64]) -> Result<Vec<u32>, Refusal> {
        self.check_servable(name)?;
        let (node, shared) = self.selected_node(name)?;
        let hashes = node.hashes(shared);
        let differing = digest::differing(&digest::of(hashes.iter().map(|(id, hash)| (id, *hash))), node_digest);
        // These count as missing from the node, unless its inventory turns out to list them.
        let dirty = hashes.into_keys().filter(|id| differing.binary_search(&digest::bucket(id)).is_ok());
        node.wake_session();
        node.outbox = Some(Outbox::new(session.clone(), dirty.map(|id| (id, None)).collect()));
        Ok(differing)
    }

    /// The node's next transaction, or `None` while its set is incomplete. This drains `inventory`, which is what the
    /// node holds in the buckets that differed.
    pub fn next_transaction(
        &mut self,
        name: &str,
        session: &Arc<Notify>,
        inventory: &mut Inventory,
        retention: &Retention,
    ) -> Result<Option<Transaction>, Refusal> {
        let is_site_loading = self.is_site_loading(name);
        let (node, shared) = self.selected_node(name)?;
        let outbox = node.outbox.take_if(|outbox| outbox.belongs_to(session));
        let mut outbox = outbox.ok_or_else(|| Refusal::new("another session of this node has begun"))?;
        for (id, hash) in std::mem::take(&mut inventory.held) {
            let id = Id::from(&*id);
            outbox.unexplained.insert(id.clone());
            outbox.dirty.insert(id, Some(hash));
        }
        let transaction =
            node.is_complete(shared).then(|| node.next_transaction(shared, &mut outbox, retention, is_site_loading));
        node.outbox = Some(outbox);
        Ok(transaction)
    }

    /// Records that the node could not store `bytes`, and still has the versions in `old_hashes`. Returns whether
    /// other changes are waiting for it.
    pub fn record_store_failure(
        &mut self,
        name: &str,
        session: &Arc<Notify>,
        bytes: usize,
        old_hashes: &[(Id, Option<u64>)],
    ) -> bool {
        let Some(node) = self.nodes.get_mut(name) else { return false };
        node.disk = Some(DiskSpace::after_failure(node.disk, bytes));
        let Some(outbox) = node.outbox.as_mut().filter(|outbox| outbox.belongs_to(session)) else { return false };
        outbox.dirty.extend(old_hashes.iter().cloned());
        outbox.dirty.len() > outbox.unexplained.len()
    }

    /// Records that the node has stored its whole set, so its disk is no longer full.
    pub fn record_in_sync(&mut self, name: &str) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.disk = None;
        }
    }

    /// Has the node's session ask it to call back. Returns false if the node has no session on this replica.
    pub fn queue_call(&mut self, name: &str, ticket: Ticket) -> bool {
        let Some(outbox) = self.nodes.get_mut(name).and_then(|node| node.outbox.as_mut()) else { return false };
        outbox.queue_call(ticket);
        true
    }

    pub fn take_calls(&mut self, name: &str, session: &Arc<Notify>) -> Vec<Ticket> {
        let outbox = self.nodes.get_mut(name).and_then(|node| node.outbox.as_mut());
        outbox
            .filter(|outbox| outbox.belongs_to(session))
            .map(|outbox| std::mem::take(&mut outbox.calls))
            .unwrap_or_default()
    }

    pub fn detach(&mut self, name: &str, session: &Arc<Notify>) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.outbox.take_if(|outbox| outbox.belongs_to(session));
        }
    }
}
