//! Tracks which objects the edge nodes refer to. The hub caches no other pods, Secrets or ConfigMaps.

use std::collections::{BTreeSet, HashMap};

use super::Name;
use crate::{edge::object::Id, k8s::kind::POD};

/// An id that stands for all pods of one node.
pub fn pods_of(node: &str) -> Id {
    Id::new(&POD, "", node)
}

/// A request to read an object that the caches have been skipping.
#[derive(Clone, Debug)]
pub struct Fetch {
    pub id: Id,
    /// An earlier fetch of the same object does not count, since the caches may have skipped a change after it.
    serial: u64,
}

#[derive(Default)]
pub struct NeededObjects {
    entries: HashMap<Id, Entry>,
    last_serial: u64,
    to_fetch: Vec<Fetch>,
    to_forget: Vec<Id>,
}

struct Entry {
    nodes: BTreeSet<Name>,
    /// The serial of the fetch in flight. Until it is done, the object may exist although the cache lacks it.
    pending_fetch: Option<u64>,
}

impl NeededObjects {
    pub fn contains(&self, id: &Id) -> bool {
        self.entries.contains_key(id)
    }

    pub fn is_fetched(&self, id: &Id) -> bool {
        self.entries.get(id).is_some_and(|entry| entry.pending_fetch.is_none())
    }

    /// The nodes that need an object.
    pub fn nodes(&self, id: &Id) -> impl Iterator<Item = Name> {
        self.entries.get(id).into_iter().flat_map(|entry| entry.nodes.iter().cloned())
    }

    /// Changes what one node needs from `old` to `new`.
    pub fn replace(&mut self, node: &Name, old: &BTreeSet<Id>, new: &BTreeSet<Id>) {
        for id in new.difference(old) {
            let entry = self.entries.entry(id.clone()).or_insert_with(|| {
                self.last_serial += 1;
                self.to_fetch.push(Fetch { id: id.clone(), serial: self.last_serial });
                Entry { nodes: BTreeSet::new(), pending_fetch: Some(self.last_serial) }
            });
            entry.nodes.insert(node.clone());
        }
        for id in old.difference(new) {
            let Some(entry) = self.entries.get_mut(id) else { continue };
            if entry.nodes.remove(node) && entry.nodes.is_empty() {
                self.entries.remove(id);
                self.to_forget.push(id.clone());
            }
        }
    }

    pub fn mark_fetched(&mut self, fetch: &Fetch) {
        if let Some(entry) = self.entries.get_mut(&fetch.id) {
            entry.pending_fetch.take_if(|serial| *serial == fetch.serial);
        }
    }

    /// Returns what to fetch, and what to drop from the caches.
    pub fn take_work(&mut self) -> (Vec<Fetch>, Vec<Id>) {
        let mut to_forget = std::mem::take(&mut self.to_forget);
        to_forget.retain(|id| !self.contains(id));
        (std::mem::take(&mut self.to_fetch), to_forget)
    }
}
