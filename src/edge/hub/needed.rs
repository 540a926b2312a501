//! Which objects some edge node needs. The hub keeps the contents of no others.

use std::collections::{BTreeSet, HashMap};

use super::Name;
use crate::{edge::object::Id, k8s::kind::POD};

/// Stands for all pods of one node.
pub fn pods_of(node: &str) -> Id {
    Id::new(&POD, "", node)
}

/// A request to read an object that the caches have been leaving out.
#[derive(Clone, Debug)]
pub struct Fetch {
    pub id: Id,
    /// Tells it from an earlier request, during which the object was unwanted for a while.
    ticket: u64,
}

#[derive(Default)]
pub struct Wants {
    wants: HashMap<Id, Want>,
    tickets: u64,
    to_fetch: Vec<Fetch>,
    to_forget: Vec<Id>,
}

struct Want {
    nodes: BTreeSet<Name>,
    /// Until this fetch is done, absence from the cache means nothing.
    awaited: Option<u64>,
}

impl Wants {
    pub fn contains(&self, id: &Id) -> bool {
        self.wants.contains_key(id)
    }

    pub fn is_known(&self, id: &Id) -> bool {
        self.wants.get(id).is_some_and(|want| want.awaited.is_none())
    }

    pub fn nodes(&self, id: &Id) -> impl Iterator<Item = Name> {
        self.wants.get(id).into_iter().flat_map(|want| want.nodes.iter().cloned())
    }

    /// Changes what one node wants from `old` to `new`.
    pub fn replace(&mut self, node: &Name, old: &BTreeSet<Id>, new: &BTreeSet<Id>) {
        for id in new.difference(old) {
            let want = self.wants.entry(id.clone()).or_insert_with(|| {
                self.tickets += 1;
                self.to_fetch.push(Fetch { id: id.clone(), ticket: self.tickets });
                Want { nodes: BTreeSet::new(), awaited: Some(self.tickets) }
            });
            want.nodes.insert(node.clone());
        }
        for id in old.difference(new) {
            if self.wants.get_mut(id).is_some_and(|want| want.nodes.remove(node) && want.nodes.is_empty()) {
                self.wants.remove(id);
                self.to_forget.push(id.clone());
            }
        }
    }

    pub fn fetched(&mut self, fetch: &Fetch) {
        if let Some(want) = self.wants.get_mut(&fetch.id) {
            want.awaited.take_if(|ticket| *ticket == fetch.ticket);
        }
    }

    /// What to fetch and what to forget.
    pub fn take_work(&mut self) -> (Vec<Fetch>, Vec<Id>) {
        let mut to_forget = std::mem::take(&mut self.to_forget);
        to_forget.retain(|id| !self.contains(id));
        (std::mem::take(&mut self.to_fetch), to_forget)
    }
}
