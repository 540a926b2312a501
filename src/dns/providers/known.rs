//! What a provider is known to hold, so that a change needs no read. Reads fill it while changes go on.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use crate::dns::name::Name;

pub struct Known<Held>(Mutex<State<Held>>);

struct State<Held> {
    held: HashMap<Name, Held>,
    /// During a read, the names that have been changed since it began. What it finds of them is out of date.
    changed: Option<HashSet<Name>>,
}

impl<Held> Default for Known<Held> {
    fn default() -> Self {
        Self(Mutex::new(State { held: HashMap::new(), changed: None }))
    }
}

impl<Held> Known<Held> {
    pub fn contains(&self, name: &Name) -> bool {
        self.0.lock().held.contains_key(name)
    }

    pub fn names(&self) -> Vec<Name> {
        self.0.lock().held.keys().cloned().collect()
    }

    pub fn take(&self, name: &Name) -> Option<Held> {
        self.0.lock().held.remove(name)
    }

    /// For a name that was taken and not changed.
    pub fn put_back(&self, name: &Name, held: Held) {
        self.0.lock().held.entry(name.clone()).or_insert(held);
    }

    /// For a name that has been changed, or may have been. `None` if it must be read before the next change.
    pub fn set(&self, name: &Name, held: Option<Held>) {
        let state = &mut *self.0.lock();
        if let Some(changed) = &mut state.changed {
            changed.insert(name.clone());
        }
        match held {
            Some(held) => state.held.insert(name.clone(), held),
            None => state.held.remove(name),
        };
    }

    pub fn begin_read(&self) {
        self.0.lock().changed = Some(HashSet::new());
    }

    pub fn end_read(&self, found: impl IntoIterator<Item = (Name, Held)>) {
        let state = &mut *self.0.lock();
        let changed = state.changed.take().unwrap_or_default();
        state.held.extend(found.into_iter().filter(|(name, _)| !changed.contains(name)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_does_not_undo_a_change_made_while_it_ran() {
        let (known, [changed, deleted, other]) = (Known::default(), ["a", "b", "c"].map(|n| Name::parse(n).unwrap()));
        known.begin_read();
        known.set(&changed, Some("new"));
        known.set(&deleted, None);
        known.end_read([&changed, &deleted, &other].map(|name| (name.clone(), "old")));
        assert_eq!([&changed, &deleted, &other].map(|name| known.take(name)), [Some("new"), None, Some("old")]);
    }
}
