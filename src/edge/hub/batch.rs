//! Chooses what goes into a node's next transaction.
//!
//! Transactions are kept small, so that one namespace's large objects cannot delay another's changes. Changes that
//! fit go first, starting with the namespace that has the fewest such bytes. The rest, large objects included, is sent
//! round-robin by namespace. A pod is sent with the objects that it refers to, or after them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use crate::{
    edge::{
        item::Item,
        object::Id,
        protocol::Delta,
        references::can_be_referenced,
        resource::{DESCRIPTION, VOLUME},
    },
    k8s::kind::{ENDPOINT_SLICE, POD},
};

/// The size of a transaction before compression. It takes a fifth of a second at 10 Mbit/s.
pub const TRANSACTION_BYTES: usize = 256 << 10;

/// A change to one object on a node.
pub struct Update {
    pub id: Id,
    /// The hash of the version that the node has, if it has one.
    pub old_hash: Option<u64>,
    /// The new version. `None` deletes the object.
    pub item: Option<Arc<Item>>,
}

impl Update {
    pub fn delta(&self) -> Option<&Delta> {
        self.item.as_ref()?.delta.get().filter(|delta| Some(delta.base) == self.old_hash)
    }

    pub fn disk_bytes(&self) -> usize {
        self.item.as_ref().map_or(0, |item| item.object.json().len())
    }

    pub fn wire_bytes(&self) -> usize {
        self.id.as_str().len() + self.delta().map_or(self.disk_bytes(), |delta| delta.zstd.len())
    }

    fn is_stub(&self) -> bool {
        self.item.as_ref().is_some_and(|item| item.is_stub())
    }

    fn references(&self) -> &[Id] {
        self.item.as_ref().map_or(&[], |item| &item.references)
    }
}

#[derive(Clone, Copy)]
pub struct Limits<'a> {
    pub wire_bytes: usize,
    /// The estimated free space on the node's disk.
    pub disk_bytes: usize,
    pub round_robin: &'a RoundRobin,
    /// Namespaces with a pod or a claim whose references are unknown.
    pub unknown_references: &'a BTreeSet<String>,
}

/// Gives what does not fit a turn in every second transaction, so that a stream of small changes cannot starve it.
#[derive(Default)]
pub struct RoundRobin {
    /// The previous transaction left something out, and gave no namespace a turn.
    is_due: bool,
    last_namespace: String,
}

/// Why a node will still not be in sync after a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    /// The next transaction can follow at once.
    pub has_more: bool,
    pub is_disk_full: bool,
    /// A change was deferred, or the hub itself does not have all that the node needs.
    pub is_incomplete: bool,
}

#[derive(Default)]
pub struct Batch {
    pub updates: Vec<Update>,
    pub deferred: Vec<Update>,
    pub backlog: Backlog,
    /// The state to pass to the next plan.
    pub round_robin: RoundRobin,
}

/// Indexes into `pending` of updates that are sent together. The first is an object, and the rest are what it needs.
type Group = Vec<usize>;

struct Planner<'a> {
    pending: &'a [Update],
    limits: Limits<'a>,
    chosen: Vec<bool>,
}

/// `find` looks an object up in the node's set.
pub fn plan<'a>(pending: Vec<Update>, limits: Limits, find: impl Fn(&Id) -> Option<&'a Arc<Item>>) -> Batch {
    let everything: Vec<usize> = (0..pending.len()).collect();
    let mut planner = Planner { pending: &pending, limits, chosen: vec![false; pending.len()] };
    let is_unconstrained =
        limits.unknown_references.is_empty() && limits.disk_bytes > 0 && !pending.iter().any(Update::is_stub);
    if is_unconstrained && planner.fits(&everything) {
        return Batch { updates: pending, ..Batch::default() };
    }
    let mut batch = Batch::default();
    let groups = planner.groups(find);
    batch.round_robin = planner.choose(&groups);
    let unsent = groups.iter().flatten().filter(|index| !planner.chosen[**index]);
    let unsent_resources: BTreeSet<&str> = unsent.map(|index| pending[*index].id.resource()).collect();
    planner.choose_descriptions(&unsent_resources);
    planner.choose_deletions();
    let chosen = planner.chosen;
    // A deferred pod may only be waiting for what this transaction brings.
    batch.backlog.has_more = !unsent_resources.is_empty() || (!groups.is_empty() && chosen.contains(&false));
    for (update, is_chosen) in pending.into_iter().zip(chosen) {
        if is_chosen {
            batch.updates.push(update);
        } else {
            batch.backlog.is_disk_full |= update.disk_bytes().max(1) > limits.disk_bytes;
            batch.backlog.is_incomplete = true;
            batch.deferred.push(update);
        }
    }
    batch
}

impl Planner<'_> {
    fn sum(&self, group: &[usize], bytes: fn(&Update) -> usize) -> usize {
        group.iter().map(|index| bytes(&self.pending[*index])).sum()
    }

    fn fits(&self, group: &[usize]) -> bool {
        self.sum(group, Update::wire_bytes) <= self.limits.wire_bytes
            && self.sum(group, Update::disk_bytes) <= self.limits.disk_bytes
    }

    fn namespace(&self, group: &[usize]) -> &str {
        self.pending[group[0]].id.namespace()
    }

    /// Whether an update cannot be sent at all: the hub has only a stub, or the node's disk has no room for it.
    fn is_blocked(&self, index: usize) -> bool {
        self.pending[index].is_stub() || self.pending[index].disk_bytes() > self.limits.disk_bytes
    }

    /// The groups that could be sent, in the order of their priority.
    fn groups<'a>(&self, find: impl Fn(&Id) -> Option<&'a Arc<Item>>) -> Vec<Group> {
        let puts = self.pending.iter().enumerate().filter(|(_, update)| update.item.is_some());
        let puts: BTreeMap<&Id, usize> = puts.map(|(index, update)| (&update.id, index)).collect();
        let (mut groups, mut dependencies, mut sent_ahead) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for &root in puts.values().filter(|index| !self.pending[**index].id.is(&DESCRIPTION)) {
            let group = self.with_dependencies(root, &puts, &find);
            dependencies.extend(group[1..].iter().copied());
            if group.iter().any(|index| self.is_blocked(*index)) {
                continue;
            }
            if group.len() == 1 || self.fits(&group) {
                groups.push(group);
            } else {
                sent_ahead.extend(group[1..].iter().copied());
            }
        }
        // A new object is sent only with the pod that needs it, unless that pod's group is too large.
        groups.retain(|group| {
            let root = group[0];
            !dependencies.contains(&root) || sent_ahead.contains(&root) || self.pending[root].old_hash.is_some()
        });
        let mut bytes_by_namespace: HashMap<&str, usize> = HashMap::new();
        for group in groups.iter().filter(|group| self.fits(group)) {
            *bytes_by_namespace.entry(self.namespace(group)).or_default() += self.sum(group, Update::wire_bytes);
        }
        groups.sort_by_cached_key(|group| {
            (bytes_by_namespace.get(self.namespace(group)).copied(), self.sum(group, Update::wire_bytes))
        });
        groups
    }

    /// `root`, followed by the pending updates of everything that it refers to, directly or not.
    fn with_dependencies<'a>(
        &self,
        root: usize,
        puts: &BTreeMap<&Id, usize>,
        find: &impl Fn(&Id) -> Option<&'a Arc<Item>>,
    ) -> Group {
        let (mut group, mut seen) = (vec![root], BTreeSet::new());
        let mut to_visit: Vec<&Id> = self.pending[root].references().iter().collect();
        while let Some(id) = to_visit.pop() {
            if !seen.insert(id) {
                continue;
            }
            if let Some(item) = find(id) {
                to_visit.extend(&item.references);
            }
            // If the new version cannot be sent but the node has an old one, the root makes do with that.
            if let Some(&index) = puts.get(id)
                && (!self.is_blocked(index) || self.pending[index].old_hash.is_none())
            {
                group.push(index);
            }
        }
        group
    }

    /// Chooses the groups that fit, and then gives one namespace a turn if that is due.
    fn choose(&mut self, groups: &[Group]) -> RoundRobin {
        let RoundRobin { is_due, last_namespace } = self.limits.round_robin;
        let mut free_disk = self.limits.disk_bytes;
        self.fill(groups.iter(), false, &mut free_disk);
        let is_empty = !self.chosen.contains(&true);
        let pending = self.pending;
        let namespace = |group: &Group| pending[group[0]].id.namespace();
        let waiting = groups.iter().filter(|group| !self.chosen[group[0]]).map(namespace);
        // The next namespace in alphabetical order, wrapping around.
        match waiting.min_by_key(|waiting| (*waiting <= last_namespace.as_str(), *waiting)) {
            Some(next) if *is_due || is_empty => {
                self.fill(groups.iter().filter(|group| namespace(group) == next), true, &mut free_disk);
                RoundRobin { is_due: false, last_namespace: next.into() }
            }
            next => RoundRobin { is_due: next.is_some(), last_namespace: last_namespace.clone() },
        }
    }

    /// Chooses groups up to the wire limit. With `may_exceed`, the first group may be of any size.
    fn fill<'g>(&mut self, groups: impl Iterator<Item = &'g Group>, may_exceed: bool, free_disk: &mut usize) {
        let mut wire_bytes = 0;
        for group in groups {
            let new: Vec<usize> = group.iter().copied().filter(|index| !self.chosen[*index]).collect();
            let (on_wire, on_disk) = (self.sum(&new, Update::wire_bytes), self.sum(&new, Update::disk_bytes));
            let fits_wire = (may_exceed && wire_bytes == 0) || wire_bytes + on_wire <= self.limits.wire_bytes;
            if fits_wire && on_disk <= *free_disk {
                new.into_iter().for_each(|index| self.chosen[index] = true);
                wire_bytes += on_wire;
                *free_disk -= on_disk;
            }
        }
    }

    /// A node serves a kind as soon as it has its description, so the description must not precede the objects.
    fn choose_descriptions(&mut self, unsent_resources: &BTreeSet<&str>) {
        for (index, update) in self.pending.iter().enumerate() {
            if update.id.is(&DESCRIPTION) && update.item.is_some() && !self.is_blocked(index) {
                self.chosen[index] = !unsent_resources.contains(&*update.id.name().replace(':', "/"));
            }
        }
    }

    /// Deletions are small and free up disk space, so each is sent unless something on the node may still need it.
    fn choose_deletions(&mut self) {
        // The namespaces in which the node keeps an old version of a pod, which may refer to a deleted object.
        let mut with_old_pods: BTreeSet<&str> = self.limits.unknown_references.iter().map(String::as_str).collect();
        // The namespaces in which endpoints may be moving to a slice that the node does not have yet.
        let mut with_unsent_slices = BTreeSet::new();
        for (update, is_chosen) in self.pending.iter().zip(&self.chosen) {
            if *is_chosen || update.item.is_none() {
                continue;
            }
            if update.id.is(&POD) && update.old_hash.is_some() {
                with_old_pods.insert(update.id.namespace());
            } else if update.id.is(&ENDPOINT_SLICE) && !update.is_stub() {
                with_unsent_slices.insert(update.id.namespace());
            }
        }
        for (update, chosen) in self.pending.iter().zip(&mut self.chosen).filter(|(update, _)| update.item.is_none()) {
            let id = &update.id;
            let must_wait = if id.is(&ENDPOINT_SLICE) {
                with_unsent_slices.contains(id.namespace())
            } else if id.is(&VOLUME) {
                !with_old_pods.is_empty()
            } else {
                can_be_referenced(id) && with_old_pods.contains(id.namespace())
            };
            *chosen = !must_wait && self.limits.disk_bytes > 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{edge::item::Items, k8s::kind::CONFIG_MAP};

    fn config_map(namespace: &str, name: &str, bytes: usize) -> (Id, Arc<Item>) {
        let value = json!({"metadata": {"namespace": namespace, "name": name}, "data": {"key": "x".repeat(bytes)}});
        (Id::new(&CONFIG_MAP, namespace, name), Arc::new(Item::new(&CONFIG_MAP, value).unwrap()))
    }

    fn pod(namespace: &str, name: &str, maps: &[String]) -> (Id, Arc<Item>) {
        let volumes: Vec<_> = maps.iter().map(|name| json!({"configMap": {"name": name}})).collect();
        let value = json!({"metadata": {"namespace": namespace, "name": name}, "spec": {"volumes": volumes}});
        (Id::new(&POD, namespace, name), Arc::new(Item::new(&POD, value).unwrap()))
    }

    /// The transactions that bring `set` to a node that has none of it, and what is left after them.
    fn transactions(set: &Items, disk_bytes: usize) -> (Vec<Vec<Id>>, Backlog) {
        let update =
            |(id, item): (&Id, &Arc<Item>)| Update { id: id.clone(), old_hash: None, item: Some(item.clone()) };
        let (mut pending, mut sent, mut round_robin) =
            (set.iter().map(update).collect(), Vec::new(), RoundRobin::default());
        loop {
            let limits = Limits {
                wire_bytes: TRANSACTION_BYTES,
                disk_bytes,
                round_robin: &round_robin,
                unknown_references: &BTreeSet::new(),
            };
            let batch = plan(pending, limits, |id| set.get(id));
            sent.push(batch.updates.iter().map(|update| update.id.clone()).collect());
            if !batch.backlog.has_more {
                return (sent, batch.backlog);
            }
            (pending, round_robin) = (batch.deferred, batch.round_robin);
        }
    }

    #[test]
    fn a_quiet_namespace_goes_first() {
        for (count, bytes) in [(20, 900 << 10), (500, 2 << 10)] {
            let mut set: Items = (0..count).map(|number| config_map("bulk", &number.to_string(), bytes)).collect();
            let (id, item) = config_map("quiet", "a", 40 << 10);
            set.insert(id.clone(), item);
            let (sent, _) = transactions(&set, usize::MAX);
            let first_bytes: usize = sent[0].iter().map(|id| set[id].object.json().len()).sum();
            assert!(sent[0].contains(&id) && first_bytes <= TRANSACTION_BYTES);
        }
    }

    #[test]
    fn busy_namespaces_take_turns() {
        let bulk = |namespace, count| (0..count).map(move |n: u8| config_map(namespace, &n.to_string(), 300 << 10));
        let set: Items = bulk("a", 3).chain(bulk("b", 5)).chain([config_map("b", "small", 100)]).collect();
        let (sent, _) = transactions(&set, usize::MAX);
        assert_eq!(sent[0], [Id::new(&CONFIG_MAP, "b", "small")]);
        assert_eq!(sent[1..].iter().map(|ids| ids[0].namespace()).collect::<String>(), "abababbb");
    }

    #[test]
    fn a_pod_never_precedes_what_it_needs() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = |random: &mut fastrand::Rng| [100, 100, 100 << 10, 300 << 10][random.usize(..4)];
            let mut set: Items =
                (0..8).map(|number| config_map("shop", &number.to_string(), size(&mut random))).collect();
            for number in 0..5 {
                let maps: Vec<_> = (0..random.usize(..4)).map(|_| random.usize(..8).to_string()).collect();
                set.extend([pod("shop", &number.to_string(), &maps)]);
            }
            let disk_bytes = [usize::MAX, 200 << 10, 50 << 10][random.usize(..3)];
            let (sent, backlog) = transactions(&set, disk_bytes);
            let position = |id: &Id| sent.iter().position(|transaction| transaction.contains(id));
            let fits = |id: &Id| set[id].object.json().len() <= disk_bytes;
            for (id, pod) in set.iter().filter(|(id, _)| id.is(&POD)) {
                assert_eq!(position(id).is_some(), pod.references.iter().all(fits), "seed {seed}: {id}");
                let is_there = |map| position(map).is_some() && position(map) <= position(id);
                assert!(position(id).is_none() || pod.references.iter().all(is_there), "seed {seed}: {id}");
            }
            assert_eq!(backlog.is_disk_full, !set.keys().all(fits), "seed {seed}");
        }
    }
}
