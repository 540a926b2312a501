//! A queue in which groups take turns, so that a large group does not hold up a small one.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

pub struct RoundRobin<T> {
    /// The groups that have items, each once, in the order of their next turn.
    turns: VecDeque<Arc<str>>,
    groups: HashMap<Arc<str>, VecDeque<T>>,
    length: usize,
}

impl<T> Default for RoundRobin<T> {
    fn default() -> Self {
        Self { turns: VecDeque::new(), groups: HashMap::new(), length: 0 }
    }
}

impl<T> RoundRobin<T> {
    pub fn push(&mut self, group: Arc<str>, item: T) {
        let items = self.groups.entry(group.clone()).or_default();
        if items.is_empty() {
            self.turns.push_back(group);
        }
        items.push_back(item);
        self.length += 1;
    }

    pub fn pop(&mut self) -> Option<T> {
        let group = self.turns.pop_front()?;
        let items = self.groups.get_mut(&group)?;
        let item = items.pop_front()?;
        if items.is_empty() {
            self.groups.remove(&group);
        } else {
            self.turns.push_back(group);
        }
        self.length -= 1;
        Some(item)
    }

    pub fn len(&self) -> usize {
        self.length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_take_turns() {
        let mut line = RoundRobin::default();
        for item in ["a1", "a2", "a3", "b1", "c1", "b2"] {
            line.push(item[..1].into(), item);
        }
        assert_eq!(line.len(), 6);
        assert_eq!(std::iter::from_fn(|| line.pop()).collect::<Vec<_>>(), ["a1", "b1", "c1", "a2", "b2", "a3"]);
    }
}
