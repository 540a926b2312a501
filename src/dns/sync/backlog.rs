//! The names that wait to be sent to one provider.
//!
//! Namespaces take turns, so that no tenant holds up another. Batches of changes alternate with batches of
//! verifications. [`RoundRobin`](crate::util::round_robin::RoundRobin) is not enough here, because a name must be found,
//! removed, and put back in its old position.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

use crate::dns::name::Name;

/// Why a name is queued. The more urgent reason sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// The desired records have changed, and a user is waiting.
    Change,
    /// The provider probably has the desired records already.
    Verify,
}

/// A name's position in the backlog.
#[derive(Clone, Debug)]
pub struct Entry {
    pub priority: Priority,
    pub namespace: Arc<str>,
    /// The name is new and has never been sent, so there is nothing to delete if its binding drops it.
    pub never_sent: bool,
    sequence: u64,
}

/// The names of one priority.
#[derive(Default)]
struct RoundRobin {
    /// Each namespace's names, by their sequence numbers.
    by_namespace: BTreeMap<Arc<str>, BTreeMap<u64, Name>>,
    /// The first namespace at or after this one has the next turn.
    next: Arc<str>,
}

impl RoundRobin {
    /// Returns the oldest name of the namespace whose turn it is, and passes the turn on.
    fn next_name(&mut self) -> Option<Name> {
        let mut from_next = self.by_namespace.range(self.next.clone()..);
        let (namespace, names) = from_next.next().or(self.by_namespace.first_key_value())?;
        let mut later = self.by_namespace.range((Bound::Excluded(namespace.clone()), Bound::Unbounded));
        self.next = later.next().map(|(namespace, _)| namespace.clone()).unwrap_or_default();
        names.values().next().cloned()
    }
}

#[derive(Default)]
pub struct Backlog {
    changes: RoundRobin,
    verifications: RoundRobin,
    entries: HashMap<Name, Entry>,
    last_sequence: u64,
    verifications_are_next: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, name: &Name) -> Option<&Entry> {
        self.entries.get(name)
    }

    fn queue(&mut self, priority: Priority) -> &mut RoundRobin {
        match priority {
            Priority::Change => &mut self.changes,
            Priority::Verify => &mut self.verifications,
        }
    }

    /// A name that is already queued keeps its position, unless it becomes more urgent or changes its namespace.
    pub fn push(&mut self, name: &Name, namespace: &Arc<str>, priority: Priority, never_sent: bool) {
        let needs_new_entry = self.get(name).is_none_or(|queued| {
            priority < queued.priority || (priority == queued.priority && *namespace != queued.namespace)
        });
        if needs_new_entry {
            self.last_sequence += 1;
            let entry = Entry { priority, namespace: namespace.clone(), never_sent, sequence: self.last_sequence };
            self.insert(name, entry);
        }
    }

    fn insert(&mut self, name: &Name, entry: Entry) {
        self.remove(name);
        let names = self.queue(entry.priority).by_namespace.entry(entry.namespace.clone()).or_default();
        names.insert(entry.sequence, name.clone());
        self.entries.insert(name.clone(), entry);
    }

    pub fn remove(&mut self, name: &Name) -> Option<Entry> {
        let entry = self.entries.remove(name)?;
        let by_namespace = &mut self.queue(entry.priority).by_namespace;
        if let Some(names) = by_namespace.get_mut(&entry.namespace) {
            names.remove(&entry.sequence);
            if names.is_empty() {
                by_namespace.remove(&entry.namespace);
            }
        }
        if self.entries.is_empty() {
            self.entries.shrink_to_fit();
        }
        Some(entry)
    }

    /// Takes up to `max_names` names of one priority, one from each namespace in turn.
    pub fn take(&mut self, max_names: usize) -> Vec<(Name, Entry)> {
        let takes_verifications = self.changes.by_namespace.is_empty()
            || (self.verifications_are_next && !self.verifications.by_namespace.is_empty());
        self.verifications_are_next = !takes_verifications;
        let priority = if takes_verifications { Priority::Verify } else { Priority::Change };
        let mut taken = Vec::new();
        while taken.len() < max_names
            && let Some(name) = self.queue(priority).next_name()
        {
            taken.extend(self.remove(&name).map(|entry| (name, entry)));
        }
        taken
    }

    /// Returns names that were taken but not sent. They get back their positions, and their namespaces their turns.
    pub fn put_back(&mut self, names: Vec<(Name, Entry)>) {
        for (name, entry) in names.into_iter().rev() {
            self.queue(entry.priority).next = entry.namespace.clone();
            if self.get(&name).is_none_or(|newer| entry.priority <= newer.priority) {
                self.insert(&name, entry);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first letter of each name is its namespace.
    fn backlog(changes: &[&str], verifications: &[&str]) -> Backlog {
        let mut backlog = Backlog::default();
        for (names, priority) in [(verifications, Priority::Verify), (changes, Priority::Change)] {
            for name in names {
                backlog.push(&Name::parse(name).unwrap(), &name[..1].into(), priority, false);
            }
        }
        backlog
    }

    fn texts(taken: &[(Name, Entry)]) -> Vec<&str> {
        taken.iter().map(|(name, _)| &**name).collect()
    }

    #[test]
    fn changes_alternate_with_verifications() {
        let mut backlog = backlog(&["a3", "a4"], &["a1", "a2", "a3"]);
        let rounds = [(); 4].map(|()| backlog.take(1));
        assert_eq!(texts(&rounds.concat()), ["a3", "a1", "a4", "a2"]);
    }

    #[test]
    fn namespaces_take_turns_even_if_each_round_sends_one_name() {
        let (mut backlog, mut sent) = (backlog(&["a1", "a2", "a3", "b1", "b2", "b3", "c1"], &[]), Vec::new());
        while !backlog.is_empty() {
            let mut taken = backlog.take(5);
            sent.push(taken.remove(0));
            backlog.put_back(taken);
        }
        assert_eq!(texts(&sent), ["a1", "b1", "c1", "a2", "b2", "a3", "b3"]);
    }
}
