//! What each node should have, and what each connected one still lacks. It does no I/O.
//!
//! A node's set is its own objects, laid over the shares of the EdgeSyncs that select it. A share is
//! held once, however many nodes have it, and a session holds only the keys that have changed.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use tokio::sync::Notify;

use super::{
    Name, batch,
    batch::{Backlog, Limits, TRANSACTION_BYTES, Update},
    catalog::{Catalog, Rules, Table},
    needed::{Fetch, Wants, pods_of},
    outbox::{DiskSpace, Outbox, Spared},
};
use crate::{
    edge::{
        item,
        item::{Item, Items},
        object::Id,
        protocol::{Cause, Delta, Inventory, Refusal, digest},
        resource::{DESCRIPTION, VOLUME, VOLUME_CLAIM},
    },
    k8s::kind::{ENDPOINT_SLICE, POD},
    util::multimap::MultiMap,
};

/// A larger delta is kept only if it is at most a quarter of its object.
const SMALL_DELTA: usize = 512;

/// How far the hub's picture of the cluster can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Footing {
    /// A watch has not synced, or is failing.
    #[default]
    Stale,
    /// An EdgeSync cannot be read or a watch is throttled, so a node that seems unselected may not be.
    Unsure,
    Sure,
}

#[derive(Default)]
pub struct Graph {
    pub catalog: Catalog,
    pub wants: Wants,
    /// Whether the API server answers a watch or a list with 429.
    pub is_throttled: bool,
    footing: Footing,
    shares: Shares,
    nodes: HashMap<Name, EdgeNode>,
    members: MultiMap<Name, Name>,
    /// Nodes whose own objects must be worked out again.
    unsettled: BTreeSet<Name>,
}

type Shares = BTreeMap<Name, Share>;

struct Share {
    rules: Rules,
    items: Items,
}

#[derive(Default)]
struct EdgeNode {
    name: Name,
    syncs: BTreeSet<Name>,
    wanted: BTreeSet<Id>,
    /// A namespace's part is replaced only by a whole one, so that no pod goes out before what it refers to.
    own: Option<Items>,
    /// Whether `own` lags, because something that the node wants is still being fetched.
    is_waiting: bool,
    /// The namespaces in which `own` has the stub of a pod or a claim.
    unknown_references: BTreeSet<String>,
    origins: Vec<(Id, Arc<Item>)>,
    /// It outlives a session, since a node of the first release gives a transaction up only by reconnecting.
    disk: Option<DiskSpace>,
    outbox: Option<Outbox>,
}

pub struct Transaction {
    pub updates: Vec<Update>,
    pub backlog: Backlog,
    /// The node has no copy yet, and may not serve a part of one.
    pub is_first_copy: bool,
    /// When to look again at what did not fit on the node's disk.
    pub retry_at: Option<tokio::time::Instant>,
}

impl EdgeNode {
    fn shares<'a>(&'a self, shares: &'a Shares) -> impl Iterator<Item = &'a Items> {
        self.syncs.iter().filter_map(|sync| Some(&shares.get(sync)?.items))
    }

    fn get<'a>(&'a self, shares: &'a Shares, id: &Id) -> Option<&'a Arc<Item>> {
        let origin = || self.origins.iter().find(|(origin, _)| origin == id).map(|(_, item)| item);
        let own = self.own.as_ref().and_then(|own| own.get(id)).or_else(origin);
        // The kubelet would run a shared copy of its own pod, cut down or without its Secrets.
        let is_foreign = |item: &&Arc<Item>| item.node.as_ref() != Some(&self.name);
        own.or_else(|| self.shares(shares).find_map(|share| share.get(id)).filter(is_foreign))
    }

    fn hashes(&self, shares: &Shares) -> HashMap<Id, u64> {
        let ids = self.own.iter().chain(self.shares(shares)).flat_map(Items::keys);
        let ids = ids.chain(self.origins.iter().map(|(id, _)| id));
        ids.filter_map(|id| Some((id.clone(), self.get(shares, id)?.object.hash))).collect()
    }

    /// Whether `id` is an EndpointSlice of a Service that has endpoints in other slices now. A restored Service gets
    /// slices with new names, and a node that kept the old ones too would send traffic to pods that are gone.
    fn has_newer_endpoints(&self, shares: &Shares, id: &Id) -> bool {
        // The controller names a slice after its Service.
        let Some((service, _)) = id.name().rsplit_once('-').filter(|_| id.is(&ENDPOINT_SLICE)) else { return false };
        let first = Id::new(&ENDPOINT_SLICE, id.namespace(), service);
        let mut siblings = self.shares(shares).flat_map(|share| {
            share.range::<Id, _>(&first..).take_while(|(other, _)| other.as_str().starts_with(first.as_str()))
        });
        siblings.any(|(_, slice)| {
            slice.parent.as_ref().is_some_and(|parent| parent.name() == service)
                && !slice.object.read::<EndpointSlice>().endpoints.is_empty()
        })
    }

    fn is_whole(&self, shares: &Shares) -> bool {
        self.own.is_some() && self.shares(shares).count() == self.syncs.len()
    }

    /// Call this before `id` changes.
    fn touch(&mut self, shares: &Shares, id: &Id) {
        if self.outbox.as_ref().is_some_and(|outbox| !outbox.dirty.contains_key(id)) {
            let held = self.get(shares, id).map(|item| item.object.hash);
            self.outbox.iter_mut().for_each(|outbox| _ = outbox.dirty.insert(id.clone(), held));
        }
        self.wake();
    }

    /// Call this before `id` may leave the node's set with an EdgeSync.
    fn touch_unexplained(&mut self, shares: &Shares, id: &Id) {
        self.touch(shares, id);
        self.outbox.iter_mut().for_each(|outbox| _ = outbox.unexplained.insert(id.clone()));
    }

    fn outbox_of(&mut self, session: &Arc<Notify>) -> Option<&mut Outbox> {
        self.outbox.as_mut().filter(|outbox| Arc::ptr_eq(&outbox.session, session))
    }

    fn wake(&self) {
        self.outbox.iter().for_each(|outbox| outbox.session.notify_one());
    }
}

fn differences<'a>(old: &'a Items, new: &'a Items) -> impl Iterator<Item = &'a Id> {
    let gone = old.keys().filter(|id| !new.contains_key(*id));
    gone.chain(new.iter().filter(|(id, item)| old.get(*id) != Some(item)).map(|(id, _)| id))
}

/// What can be told of `found` while some objects are still being fetched. `None` if nothing can.
fn settled_part(old: &Items, found: &Items, awaited: &[&Id]) -> Option<Items> {
    // A volume leads from one namespace to another, and a node's list of pods into all.
    let is_behind_volume =
        |id: &Id| found.iter().any(|(volume, item)| volume.is(&VOLUME) && item.references.contains(id));
    if awaited.iter().any(|id| id.namespace().is_empty() || is_behind_volume(id)) {
        return None;
    }
    let unsettled: BTreeSet<&str> = awaited.iter().map(|id| id.namespace()).collect();
    let is_settled = |id: &Id| !unsettled.contains(id.namespace());
    let mut part = old.clone();
    part.retain(|id, _| !id.is(&POD) || !is_settled(id) || found.contains_key(id));
    part.extend(found.iter().filter(|(id, _)| is_settled(id)).map(|(id, item)| (id.clone(), item.clone())));
    Some(part)
}

impl Graph {
    /// For when no EdgeSync is left. Nodes are told so only if the watch that says so is current.
    pub fn clear(&mut self, is_current: bool) {
        self.nodes.values().for_each(EdgeNode::wake);
        *self = Self { footing: if is_current { Footing::Sure } else { Footing::Stale }, ..Self::default() };
    }

    pub fn set_footing(&mut self, footing: Footing) {
        if std::mem::replace(&mut self.footing, footing) != footing {
            self.nodes.values().for_each(EdgeNode::wake);
        }
    }

    pub fn members(&self, sync: &str) -> Vec<Name> {
        self.members.get(sync).cloned().collect()
    }

    pub fn is_whole(&self) -> bool {
        self.nodes.values().all(|node| node.is_whole(&self.shares))
    }

    /// Returns whether that leaves work for [`Self::settle`].
    pub fn put(&mut self, table: Table, id: &Id, new: Option<Arc<Item>>) -> bool {
        let old = self.catalog.get(table, id).cloned();
        if let (Some(old), Some(new)) = (&old, &new)
            && !(old.is_stub() || new.is_stub())
            && let Some(delta) = Delta::between(&old.object, &new.object)
            && delta.zstd.len() <= SMALL_DELTA.max(new.object.json().len() / 4)
        {
            let _ = new.delta.set(delta);
        }
        if table == Table::Main {
            let homes = old.iter().chain(&new).filter_map(|item| item.node.clone());
            self.unsettled.extend(homes.chain(self.wants.nodes(id)).filter(|node| self.nodes.contains_key(node)));
        }
        for id in self.catalog.put(table, id, new) {
            let changes = self.shares.iter().filter_map(|(sync, share)| {
                let item = self.catalog.shared(&share.rules, &id);
                (item != share.items.get(&id)).then(|| (sync.clone(), item.cloned()))
            });
            for (sync, item) in changes.collect::<Vec<_>>() {
                self.touch_members(&sync, &[&id]);
                let Some(share) = self.shares.get_mut(&sync) else { continue };
                match item {
                    Some(item) => share.items.insert(id.clone(), item),
                    None => share.items.remove(&id),
                };
            }
        }
        !self.unsettled.is_empty()
    }

    fn touch_members(&mut self, sync: &str, ids: &[&Id]) {
        for name in self.members.get(sync) {
            let Some(node) = self.nodes.get_mut(name) else { continue };
            ids.iter().for_each(|id| node.touch(&self.shares, id));
            node.wake();
        }
    }

    /// Call this once every table that the rules read is whole.
    pub fn share(&mut self, sync: &Name, rules: Rules) {
        let old = self.shares.get(sync);
        if old.is_none_or(|old| old.rules != rules) {
            let items = self.catalog.all_shared(&rules);
            let changed: Vec<Id> = differences(old.map_or(&Items::new(), |old| &old.items), &items).cloned().collect();
            self.touch_members(sync, &Vec::from_iter(&changed));
            self.shares.insert(sync.clone(), Share { rules, items });
        }
    }

    /// Drops the shares of EdgeSyncs that are gone, and gives the rules of the rest.
    pub fn retain_shares(&mut self, exists: impl Fn(&str) -> bool) -> Vec<Rules> {
        self.shares.retain(|sync, _| exists(sync) || self.members.count(sync) > 0);
        self.shares.values().map(|share| share.rules.clone()).collect()
    }

    /// Says which EdgeSyncs select a node. Returns whether that is news.
    pub fn select(&mut self, name: &Name, syncs: BTreeSet<Name>) -> bool {
        if self.nodes.get(name).map_or(syncs.is_empty(), |node| node.syncs == syncs) {
            return false;
        }
        let mut node =
            self.nodes.remove(name).unwrap_or_else(|| EdgeNode { name: name.clone(), ..EdgeNode::default() });
        node.syncs.iter().for_each(|sync| self.members.remove(sync, name));
        syncs.iter().for_each(|sync| self.members.insert(sync.clone(), name.clone()));
        node.wake();
        if syncs.is_empty() {
            self.wants.replace(name, &node.wanted, &BTreeSet::new());
            return true;
        }
        if node.outbox.is_some() {
            let moved: Vec<_> =
                node.syncs.symmetric_difference(&syncs).filter_map(|sync| self.shares.get(sync)).collect();
            moved.iter().flat_map(|share| share.items.keys()).for_each(|id| node.touch_unexplained(&self.shares, id));
        }
        node.syncs = syncs;
        self.nodes.insert(name.clone(), node);
        self.unsettled.insert(name.clone());
        true
    }

    /// Says what a selected node is to note as the origins of its copy.
    pub fn set_origins(&mut self, name: &str, origins: Vec<(Id, Arc<Item>)>) {
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.origins != origins) else { return };
        let ids: Vec<Id> = node.origins.iter().chain(&origins).map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| node.touch_unexplained(&self.shares, id));
        node.origins = origins;
    }

    pub fn origins(&self, name: &str) -> impl Iterator<Item = &Id> {
        self.nodes.get(name).into_iter().flat_map(|node| node.origins.iter().map(|(id, _)| id))
    }

    pub fn has_origin(&self, name: &str, id: &Id) -> bool {
        self.origins(name).any(|origin| origin == id)
    }

    pub fn fetched(&mut self, fetch: &Fetch) {
        self.wants.fetched(fetch);
        self.unsettled.extend(self.wants.nodes(&fetch.id));
    }

    /// Works out the own objects of each node for which something has changed.
    pub fn settle(&mut self) {
        for name in std::mem::take(&mut self.unsettled) {
            let Some(node) = self.nodes.get_mut(&name) else { continue };
            let pods = pods_of(&name);
            // Waiting for all pods lets one list fetch all that they refer to.
            let placed = self.catalog.on_node(&name).filter(|_| self.wants.is_known(&pods)).cloned();
            let mut reach = item::reach(&name, placed, |id| self.catalog.get(Table::Main, id).cloned());
            reach.sought.retain(|id| reach.found.get(id).is_none_or(|item| item.node.is_none()) && !id.is(&POD));
            reach.sought.insert(pods);
            self.wants.replace(&name, &node.wanted, &reach.sought);
            node.wanted = reach.sought;
            let awaited: Vec<&Id> = node.wanted.iter().filter(|id| !self.wants.is_known(id)).collect();
            let own = match &node.own {
                _ if awaited.is_empty() => Some(reach.found),
                Some(old) => settled_part(old, &reach.found, &awaited),
                None => None,
            };
            if std::mem::replace(&mut node.is_waiting, !awaited.is_empty()) != node.is_waiting {
                node.wake();
            }
            let Some(own) = own else { continue };
            let changed: Vec<Id> = differences(node.own.as_ref().unwrap_or(&Items::new()), &own).cloned().collect();
            changed.iter().for_each(|id| node.touch(&self.shares, id));
            let stubs = own.iter().filter(|(id, item)| item.is_stub() && (id.is(&POD) || id.is(&VOLUME_CLAIM)));
            node.unknown_references = stubs.map(|(id, _)| id.namespace().into()).collect();
            node.own = Some(own);
        }
    }

    fn node(&mut self, name: &str) -> Result<(&mut EdgeNode, &Shares), Refusal> {
        match (self.footing, self.nodes.get_mut(name)) {
            (Footing::Stale, _) => {
                Err(Refusal::because(Cause::HubNotReady, "this replica's view of the cluster is not current"))
            }
            (_, Some(node)) => Ok((node, &self.shares)),
            (Footing::Unsure, None) => Err(Refusal::because(
                Cause::NotSelected,
                "no valid EdgeSync selects this node; see `kubectl get esync`",
            )),
            (Footing::Sure, None) => Err(Refusal {
                not_selected: true,
                ..Refusal::because(
                    Cause::NotSelected,
                    format!("no EdgeSync selects the node {name}; label the node, or apply an EdgeSync"),
                )
            }),
        }
    }

    /// Whether a node could start a session now.
    pub fn admit(&mut self, name: &str) -> Result<(), Refusal> {
        let (node, shares) = self.node(name)?;
        node.is_whole(shares)
            .then_some(())
            .ok_or_else(|| Refusal::because(Cause::HubNotReady, "this replica is still reading the node's objects"))
    }

    /// Starts a session in place of any earlier one, and returns the buckets in which the node differs.
    pub fn attach(&mut self, name: &str, session: &Arc<Notify>, theirs: &[u64]) -> Result<Vec<u32>, Refusal> {
        self.admit(name)?;
        let (node, shares) = self.node(name)?;
        let hashes = node.hashes(shares);
        let differing = digest::differing(&digest::of(hashes.iter().map(|(id, hash)| (id, *hash))), theirs);
        let in_doubt = hashes.into_keys().filter(|id| differing.binary_search(&digest::bucket(id)).is_ok());
        node.wake();
        node.outbox = Some(Outbox::new(session.clone(), in_doubt.map(|id| (id, None)).collect()));
        Ok(differing)
    }

    /// The node's next transaction, or `None` while its set is not whole.
    /// `inventory` is what it holds in the buckets that differed, and is used up.
    pub fn take(
        &mut self,
        name: &str,
        session: &Arc<Notify>,
        inventory: &mut Inventory,
        spared: &Spared,
    ) -> Result<Option<Transaction>, Refusal> {
        let (node, shares) = self.node(name)?;
        let outbox = node.outbox.take_if(|outbox| Arc::ptr_eq(&outbox.session, session));
        let mut outbox = outbox.ok_or_else(|| Refusal::new("another session of this node has begun"))?;
        for (id, hash) in std::mem::take(&mut inventory.held) {
            let id = Id::from(&*id);
            outbox.unexplained.insert(id.clone());
            outbox.dirty.insert(id, Some(hash));
        }
        let transaction = node.is_whole(shares).then(|| next_transaction(node, shares, &mut outbox, spared));
        node.outbox = Some(outbox);
        Ok(transaction)
    }

    /// Notes that the node could not store `bytes`, and still has the versions that are given.
    /// Returns whether there is other work for it.
    pub fn store_failed(
        &mut self,
        name: &str,
        session: &Arc<Notify>,
        bytes: usize,
        held: &[(Id, Option<u64>)],
    ) -> bool {
        let Some(node) = self.nodes.get_mut(name) else { return false };
        node.disk = Some(DiskSpace::after_failure(node.disk, bytes));
        let Some(outbox) = node.outbox_of(session) else { return false };
        outbox.dirty.extend(held.iter().cloned());
        outbox.dirty.len() > outbox.unexplained.len()
    }

    /// Notes that the node has stored all of its set.
    pub fn caught_up(&mut self, name: &str) {
        self.nodes.get_mut(name).into_iter().for_each(|node| node.disk = None);
    }

    pub fn detach(&mut self, name: &str, session: &Arc<Notify>) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.outbox.take_if(|outbox| Arc::ptr_eq(&outbox.session, session));
        }
    }
}

fn next_transaction(node: &EdgeNode, shares: &Shares, outbox: &mut Outbox, spared: &Spared) -> Transaction {
    let is_unread = |id: &Id| {
        let rules = node.syncs.iter().filter_map(|sync| Some(&shares.get(sync)?.rules));
        rules.flat_map(|rules| &rules.unread).any(|rule| super::extra::may_name(rule, id))
    };
    let pending = outbox.take(spared, is_unread, |id| node.has_newer_endpoints(shares, id), |id| node.get(shares, id));
    let is_first_copy = pending
        .iter()
        .any(|update| update.held.is_none() && update.id.name() == "v1:pods" && update.id.is(&DESCRIPTION));
    let disk_bytes = DiskSpace::limit(node.disk);
    let mut limits = Limits {
        wire_bytes: TRANSACTION_BYTES,
        disk_bytes,
        turn: &outbox.turn,
        unknown_references: &node.unknown_references,
    };
    // The kubelet stops every pod that a copy lacks, so the first is stored whole or not at all.
    if is_first_copy {
        (limits.wire_bytes, limits.disk_bytes) = (usize::MAX, if disk_bytes == usize::MAX { disk_bytes } else { 0 });
    }
    let batch = batch::plan(pending, limits, |id| node.get(shares, id));
    outbox.turn = batch.turn;
    outbox.dirty.extend(batch.later.into_iter().map(|update| (update.id, update.held)));
    Transaction {
        updates: batch.updates,
        backlog: Backlog { is_waiting: batch.backlog.is_waiting || node.is_waiting, ..batch.backlog },
        is_first_copy,
        retry_at: node.disk.filter(|_| batch.backlog.lacks_room).map(|disk| disk.retry_at),
    }
}
