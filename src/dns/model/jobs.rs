//! The bindings that must be worked out again. Namespaces take turns, so that none holds up another.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{k8s::key::ObjectKey, util::rotation::Rotation};

/// What is left to do for one binding. A large binding takes several turns.
#[derive(Default)]
pub struct Job {
    /// Every name may have changed.
    pub whole: bool,
    /// Who holds its names may have changed, even where its claims have not.
    pub resettle: bool,
    /// Its plain names are still to do.
    pub plain: bool,
    /// The job has begun to make frozen claims, so the claims in place are not the ones that were published.
    pub is_freezing: bool,
    /// The nodes whose `{node}` names are still to do.
    pub nodes: BTreeSet<Arc<str>>,
    /// The last node that was done. Going on from there gives every node its turn, however often the binding changes.
    cursor: Arc<str>,
}

impl Job {
    pub fn next_node(&mut self) -> Option<Arc<str>> {
        self.cursor = self.nodes.range(self.cursor.clone()..).next().or(self.nodes.first())?.clone();
        self.nodes.take(&self.cursor)
    }

    pub fn is_done(&self) -> bool {
        !self.whole && !self.plain && self.nodes.is_empty()
    }
}

#[derive(Default)]
pub struct Jobs {
    by_binding: BTreeMap<ObjectKey, Job>,
    turns: Rotation<ObjectKey>,
}

impl Jobs {
    /// Queues the binding, if it is not queued yet.
    pub fn of(&mut self, key: &ObjectKey) -> &mut Job {
        self.by_binding.entry(key.clone()).or_insert_with(|| {
            self.turns.push(key.namespace.clone(), key.clone());
            Job::default()
        })
    }

    pub fn redo(&mut self, key: &ObjectKey) {
        self.of(key).whole = true;
    }

    pub fn resettle(&mut self, key: &ObjectKey) {
        let job = self.of(key);
        (job.whole, job.resettle) = (true, true);
    }

    pub fn pop(&mut self) -> Option<(ObjectKey, Job)> {
        let Some(key) = self.turns.pop() else {
            // A burst must not leave its room behind.
            self.turns = Rotation::default();
            return None;
        };
        self.by_binding.remove_entry(&key)
    }

    pub fn contains(&self, key: &ObjectKey) -> bool {
        self.by_binding.contains_key(key)
    }

    pub fn is_empty(&self) -> bool {
        self.by_binding.is_empty()
    }
}
