//! What each node should have, and what each connected one still lacks. It does no I/O.
//!
//! A node's set is its own objects, laid over the shares of the EdgeSyncs that select it. A share is
//! held once, however many nodes have it, and a session holds only the keys that have changed.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use tokio::sync::Notify;

use super::{
    Name,
    catalog::{Catalog, Rules, Table},
    wants::{Fetch, Wants, pods_of},
};
use crate::{
    edge::{
        item::{self, Item, Items},
        object::Id,
        protocol::{Delta, Inventory, Refusal, digest},
    },
    runtime::{kind::POD, multimap::MultiMap},
};

/// How far the hub's picture of the cluster can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Footing {
    /// A watch has not synced, or is failing.
    #[default]
    Stale,
    /// An EdgeSync cannot be read, so a node that seems unselected may not be.
    Unsure,
    Sure,
}

#[derive(Default)]
pub struct Graph {
    pub catalog: Catalog,
    pub wants: Wants,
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
    /// Replaced only by a whole set, so that no pod goes out before what it refers to.
    own: Option<Items>,
    outbox: Option<Outbox>,
}

struct Outbox {
    /// Wakes the session, and tells it from a later one of the same node.
    session: Arc<Notify>,
    /// For each object that may have changed, the hash of what the node has.
    dirty: BTreeMap<Id, Option<u64>>,
}

/// One thing to tell a node.
pub struct Update {
    pub id: Id,
    pub held: Option<u64>,
    pub item: Option<Arc<Item>>,
}

impl EdgeNode {
    fn shares<'a>(&'a self, shares: &'a Shares) -> impl Iterator<Item = &'a Items> {
        self.syncs.iter().filter_map(|sync| Some(&shares.get(sync)?.items))
    }

    fn get<'a>(&'a self, shares: &'a Shares, id: &Id) -> Option<&'a Arc<Item>> {
        let own = self.own.as_ref().and_then(|own| own.get(id));
        // The kubelet would run a shared copy of its own pod, cut down or without its Secrets.
        let is_foreign = |item: &&Arc<Item>| item.node.as_ref() != Some(&self.name);
        own.or_else(|| self.shares(shares).find_map(|share| share.get(id)).filter(is_foreign))
    }

    fn hashes(&self, shares: &Shares) -> HashMap<Id, u64> {
        let ids = self.own.iter().chain(self.shares(shares)).flat_map(Items::keys);
        ids.filter_map(|id| Some((id.clone(), self.get(shares, id)?.object.hash))).collect()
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

    fn wake(&self) {
        self.outbox.iter().for_each(|outbox| outbox.session.notify_one());
    }
}

fn differences<'a>(old: &'a Items, new: &'a Items) -> impl Iterator<Item = &'a Id> {
    let gone = old.keys().filter(|id| !new.contains_key(*id));
    gone.chain(new.iter().filter(|(id, item)| old.get(*id) != Some(item)).map(|(id, _)| id))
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
            && let Some(delta) = Delta::between(&old.object, &new.object)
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
            moved.iter().flat_map(|share| share.items.keys()).for_each(|id| node.touch(&self.shares, id));
        }
        node.syncs = syncs;
        self.nodes.insert(name.clone(), node);
        self.unsettled.insert(name.clone());
        true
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
            if node.wanted.iter().all(|id| self.wants.is_known(id)) {
                let changed: Vec<Id> =
                    differences(node.own.as_ref().unwrap_or(&Items::new()), &reach.found).cloned().collect();
                changed.iter().for_each(|id| node.touch(&self.shares, id));
                node.own = Some(reach.found);
            }
        }
    }

    fn node(&mut self, name: &str) -> Result<(&mut EdgeNode, &Shares), Refusal> {
        match (self.footing, self.nodes.get_mut(name)) {
            (Footing::Stale, _) => Err(Refusal::new("this replica's view of the cluster is not current")),
            (_, Some(node)) => Ok((node, &self.shares)),
            (Footing::Unsure, None) => {
                Err(Refusal::new("no valid EdgeSync selects this node; see `kubectl get esync`"))
            }
            (Footing::Sure, None) => Err(Refusal {
                message: format!("no EdgeSync selects the node {name}; label the node, or apply an EdgeSync"),
                not_selected: true,
            }),
        }
    }

    /// Whether a node could start a session now.
    pub fn admit(&mut self, name: &str) -> Result<(), Refusal> {
        let (node, shares) = self.node(name)?;
        node.is_whole(shares)
            .then_some(())
            .ok_or_else(|| Refusal::new("this replica is still reading the node's objects"))
    }

    /// Starts a session in place of any earlier one, and returns the buckets in which the node differs.
    pub fn attach(&mut self, name: &str, session: &Arc<Notify>, theirs: &[u64]) -> Result<Vec<u32>, Refusal> {
        self.admit(name)?;
        let (node, shares) = self.node(name)?;
        let hashes = node.hashes(shares);
        let differing = digest::differing(&digest::of(hashes.iter().map(|(id, hash)| (id, *hash))), theirs);
        let in_doubt = hashes.into_keys().filter(|id| differing.binary_search(&digest::bucket(id)).is_ok());
        node.wake();
        node.outbox = Some(Outbox { session: session.clone(), dirty: in_doubt.map(|id| (id, None)).collect() });
        Ok(differing)
    }

    /// What the node must be told to be current, or `None` while its set is not whole.
    /// `inventory` is what it holds in the buckets that differed, and is used up.
    pub fn take(
        &mut self,
        name: &str,
        session: &Arc<Notify>,
        inventory: &mut Inventory,
    ) -> Result<Option<Vec<Update>>, Refusal> {
        let (node, shares) = self.node(name)?;
        let is_whole = node.is_whole(shares);
        let outbox = node.outbox.as_mut().filter(|outbox| Arc::ptr_eq(&outbox.session, session));
        let outbox = outbox.ok_or_else(|| Refusal::new("another session of this node has begun"))?;
        outbox
            .dirty
            .extend(std::mem::take(&mut inventory.held).into_iter().map(|(id, hash)| (Id::from(&*id), Some(hash))));
        if !is_whole {
            return Ok(None);
        }
        let updates = std::mem::take(&mut outbox.dirty).into_iter().filter_map(|(id, held)| {
            let item = node.get(shares, &id);
            (item.map(|item| item.object.hash) != held).then(|| Update { item: item.cloned(), id, held })
        });
        Ok(Some(updates.collect()))
    }

    pub fn detach(&mut self, name: &str, session: &Arc<Notify>) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.outbox.take_if(|outbox| Arc::ptr_eq(&outbox.session, session));
        }
    }
}
