//! Chooses what goes into a node's next transaction.
//!
//! Transactions are kept small, and the namespace with the least to send in small objects goes first. What is left, large
//! objects included, is sent in turns by namespace. A pod goes with what it refers to, or after it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use crate::{
    edge::{
        item::Item,
        object::Id,
        protocol::Delta,
        references::can_be_named,
        resource::{DESCRIPTION, VOLUME},
    },
    k8s::kind::{ENDPOINT_SLICE, POD},
};

/// Before compression. It takes a fifth of a second at 10 Mbit/s.
pub const TRANSACTION_BYTES: usize = 256 << 10;

/// One thing to tell a node.
pub struct Update {
    pub id: Id,
    pub held: Option<u64>,
    pub item: Option<Arc<Item>>,
}

impl Update {
    pub fn delta(&self) -> Option<&Delta> {
        self.item.as_ref()?.delta.get().filter(|delta| Some(delta.base) == self.held)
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
    /// The most that the node's disk is thought to take.
    pub disk_bytes: usize,
    pub turn: &'a Turn,
    /// Namespaces with a pod or a claim whose references are not known.
    pub unknown_references: &'a BTreeSet<String>,
}

/// Lets what does not fit among the small changes join them now and then, so that they cannot keep it out for ever.
#[derive(Default)]
pub struct Turn {
    /// The last transaction left something out, and gave no namespace a turn.
    is_due: bool,
    /// The namespace that had the last one.
    last: String,
}

/// Why a node will still lack something.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    /// The next transaction can follow at once.
    pub has_more: bool,
    pub lacks_room: bool,
    /// The hub itself does not have all that the node needs.
    pub is_waiting: bool,
}

#[derive(Default)]
pub struct Batch {
    pub updates: Vec<Update>,
    pub later: Vec<Update>,
    pub backlog: Backlog,
    /// For the next transaction.
    pub turn: Turn,
}

struct Planner<'a> {
    pending: &'a [Update],
    limits: Limits<'a>,
    chosen: Vec<bool>,
}

/// `find` gives the objects in the node's set.
pub fn plan<'a>(pending: Vec<Update>, limits: Limits, find: impl Fn(&Id) -> Option<&'a Arc<Item>>) -> Batch {
    let everything: Vec<usize> = (0..pending.len()).collect();
    let mut planner = Planner { pending: &pending, limits, chosen: vec![false; pending.len()] };
    let is_simple =
        limits.unknown_references.is_empty() && limits.disk_bytes > 0 && !pending.iter().any(Update::is_stub);
    if is_simple && planner.fits(&everything) {
        return Batch { updates: pending, ..Batch::default() };
    }
    let mut batch = Batch::default();
    let groups = planner.groups(find);
    batch.turn = planner.choose(&groups);
    let left: BTreeSet<&str> = groups
        .iter()
        .flatten()
        .filter(|index| !planner.chosen[**index])
        .map(|index| pending[*index].id.resource())
        .collect();
    planner.choose_descriptions(&left);
    planner.choose_deletions();
    let chosen = planner.chosen;
    // A pod that waits for what is chosen here can go next.
    batch.backlog.has_more = !left.is_empty() || (!groups.is_empty() && chosen.contains(&false));
    for (update, is_chosen) in pending.into_iter().zip(chosen) {
        if is_chosen {
            batch.updates.push(update);
        } else {
            batch.backlog.lacks_room |= update.disk_bytes().max(1) > limits.disk_bytes;
            batch.backlog.is_waiting = true;
            batch.later.push(update);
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

    fn is_blocked(&self, index: usize) -> bool {
        self.pending[index].is_stub() || self.pending[index].disk_bytes() > self.limits.disk_bytes
    }

    /// The sets of new versions that can be sent, each all or not at all. The first of each is what it is for.
    fn groups<'a>(&self, find: impl Fn(&Id) -> Option<&'a Arc<Item>>) -> Vec<Vec<usize>> {
        let puts = self.pending.iter().enumerate().filter(|(_, update)| update.item.is_some());
        let puts: BTreeMap<&Id, usize> = puts.map(|(index, update)| (&update.id, index)).collect();
        // A new object travels with the pod that needs it, unless that pod's group is too large.
        let (mut groups, mut needed, mut goes_ahead) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for &root in puts.values().filter(|index| !self.pending[**index].id.is(&DESCRIPTION)) {
            let (mut group, mut seen) = (vec![root], BTreeSet::new());
            let mut open: Vec<&Id> = self.pending[root].references().iter().collect();
            while let Some(id) = open.pop() {
                if !seen.insert(id) {
                    continue;
                }
                for next in find(id).into_iter().flat_map(|item| &item.references) {
                    open.push(next);
                }
                // An old version is better than none, if the new one cannot be sent.
                group.extend(
                    puts.get(id).filter(|index| !self.is_blocked(**index) || self.pending[**index].held.is_none()),
                );
            }
            needed.extend(group[1..].iter().copied());
            if group.iter().any(|index| self.is_blocked(*index)) {
                continue;
            }
            if group.len() == 1 || self.fits(&group) {
                groups.push(group);
            } else {
                goes_ahead.extend(group[1..].iter().copied());
            }
        }
        groups.retain(|group| {
            !needed.contains(&group[0]) || goes_ahead.contains(&group[0]) || self.pending[group[0]].held.is_some()
        });
        let mut backlogs: HashMap<&str, usize> = HashMap::new();
        for group in groups.iter().filter(|group| self.fits(group)) {
            *backlogs.entry(self.pending[group[0]].id.namespace()).or_default() += self.sum(group, Update::wire_bytes);
        }
        groups.sort_by_cached_key(|group| {
            (backlogs.get(self.pending[group[0]].id.namespace()).copied(), self.sum(group, Update::wire_bytes))
        });
        groups
    }

    fn choose(&mut self, groups: &[Vec<usize>]) -> Turn {
        let (pending, Turn { is_due, last }) = (self.pending, self.limits.turn);
        let mut disk_room = self.limits.disk_bytes;
        self.fill(groups.iter(), false, &mut disk_room);
        let is_empty = !self.chosen.contains(&true);
        let namespace = |group: &Vec<usize>| pending[group[0]].id.namespace();
        let waiting = groups.iter().filter(|group| !self.chosen[group[0]]).map(namespace);
        match waiting.min_by_key(|waiting| (*waiting <= last.as_str(), *waiting)) {
            Some(next) if *is_due || is_empty => {
                self.fill(groups.iter().filter(|group| namespace(group) == next), true, &mut disk_room);
                Turn { is_due: false, last: next.into() }
            }
            next => Turn { is_due: next.is_some(), last: last.clone() },
        }
    }

    /// Chooses groups up to the limit for the wire. With `may_exceed`, the first of them may be of any size.
    fn fill<'g>(&mut self, groups: impl Iterator<Item = &'g Vec<usize>>, may_exceed: bool, disk_room: &mut usize) {
        let mut wire_bytes = 0;
        for group in groups {
            let new: Vec<usize> = group.iter().copied().filter(|index| !self.chosen[*index]).collect();
            let (on_wire, on_disk) = (self.sum(&new, Update::wire_bytes), self.sum(&new, Update::disk_bytes));
            let fits_wire = (may_exceed && wire_bytes == 0) || wire_bytes + on_wire <= self.limits.wire_bytes;
            if fits_wire && on_disk <= *disk_room {
                new.into_iter().for_each(|index| self.chosen[index] = true);
                (wire_bytes, *disk_room) = (wire_bytes + on_wire, *disk_room - on_disk);
            }
        }
    }

    /// A node serves a kind once it is described, so the description goes after the objects.
    fn choose_descriptions(&mut self, left: &BTreeSet<&str>) {
        for (index, update) in self.pending.iter().enumerate() {
            if update.id.is(&DESCRIPTION) && update.item.is_some() && !self.is_blocked(index) {
                self.chosen[index] = !left.contains(&*update.id.name().replace(':', "/"));
            }
        }
    }

    /// Deletions cost nothing and make room, so all go at once that nothing on the node still depends on.
    fn choose_deletions(&mut self) {
        let mut in_use: BTreeSet<&str> = self.limits.unknown_references.iter().map(String::as_str).collect();
        let mut moving_endpoints = BTreeSet::new();
        for (update, _) in
            self.pending.iter().zip(&self.chosen).filter(|(update, chosen)| !**chosen && update.item.is_some())
        {
            if update.id.is(&POD) && update.held.is_some() {
                in_use.insert(update.id.namespace());
            } else if update.id.is(&ENDPOINT_SLICE) && !update.is_stub() {
                moving_endpoints.insert(update.id.namespace());
            }
        }
        for (update, chosen) in self.pending.iter().zip(&mut self.chosen).filter(|(update, _)| update.item.is_none()) {
            let id = &update.id;
            let must_wait = if id.is(&ENDPOINT_SLICE) {
                moving_endpoints.contains(id.namespace())
            } else if id.is(&VOLUME) {
                !in_use.is_empty()
            } else {
                can_be_named(id) && in_use.contains(id.namespace())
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
        let update = |(id, item): (&Id, &Arc<Item>)| Update { id: id.clone(), held: None, item: Some(item.clone()) };
        let (mut pending, mut sent, mut turn) = (set.iter().map(update).collect(), Vec::new(), Turn::default());
        loop {
            let limits =
                Limits { wire_bytes: TRANSACTION_BYTES, disk_bytes, turn: &turn, unknown_references: &BTreeSet::new() };
            let batch = plan(pending, limits, |id| set.get(id));
            sent.push(batch.updates.iter().map(|update| update.id.clone()).collect());
            if !batch.backlog.has_more {
                return (sent, batch.backlog);
            }
            (pending, turn) = (batch.later, batch.turn);
        }
    }

    #[test]
    fn a_quiet_namespace_goes_first_whether_the_other_has_large_objects_or_many() {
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
    fn two_busy_namespaces_take_turns_and_small_objects_pass_both() {
        let bulk = |namespace, count| (0..count).map(move |n: u8| config_map(namespace, &n.to_string(), 300 << 10));
        let set: Items = bulk("a", 3).chain(bulk("b", 5)).chain([config_map("b", "small", 100)]).collect();
        let (sent, _) = transactions(&set, usize::MAX);
        assert_eq!(sent[0], [Id::new(&CONFIG_MAP, "b", "small")]);
        assert_eq!(sent[1..].iter().map(|ids| ids[0].namespace()).collect::<String>(), "abababbb");
    }

    #[test]
    fn every_pod_arrives_after_what_it_needs_unless_that_cannot_be_stored() {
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
            let turn = |id: &Id| sent.iter().position(|transaction| transaction.contains(id));
            let fits = |id: &Id| set[id].object.json().len() <= disk_bytes;
            for (id, pod) in set.iter().filter(|(id, _)| id.is(&POD)) {
                assert_eq!(turn(id).is_some(), pod.references.iter().all(fits), "seed {seed}: {id}");
                let is_there = |map| turn(map).is_some() && turn(map) <= turn(id);
                assert!(turn(id).is_none() || pod.references.iter().all(is_there), "seed {seed}: {id}");
            }
            assert_eq!(backlog.lacks_room, !set.keys().all(fits), "seed {seed}");
        }
    }
}
