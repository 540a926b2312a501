//! A cache of what a provider holds, so that a change needs no read first.
//!
//! The resync fills the cache while changes are being written, so a read must not overwrite a newer write.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use crate::dns::name::Name;

pub struct Known<Held>(Mutex<State<Held>>);

struct State<Held> {
    held: HashMap<Name, Held>,
    /// The names that were written since the current read began. `None` between reads.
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

    /// Removes the entry while its name is being planned, so that a failed change leaves no stale entry.
    pub fn take(&self, name: &Name) -> Option<Held> {
        self.0.lock().held.remove(name)
    }

    /// Undoes [`Self::take`] for a name that was not changed. A newer entry wins.
    pub fn put_back(&self, name: &Name, held: Held) {
        self.0.lock().held.entry(name.clone()).or_insert(held);
    }

    /// Records a write, or a possible write. With `None`, the name is read again before its next change.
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

    /// Stores what a read found, except for the names that were written meanwhile.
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
