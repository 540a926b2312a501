//! The bindings whose names must be resolved again. Namespaces take turns, so that no tenant holds up another.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{k8s::key::ObjectKey, util::round_robin::RoundRobin};

/// What is left to do for one binding. A large binding takes several turns.
#[derive(Default)]
pub struct Job {
    /// Any name may have changed. The next turn expands this into `plain_names` and `members`.
    pub all_names: bool,
    /// The plain names are still to be resolved.
    pub plain_names: bool,
    /// The members whose per-member names are still to be resolved.
    pub members: BTreeSet<Arc<str>>,
    /// The holder of a name may have changed even where the binding's candidate has not.
    pub check_holders: bool,
    /// The job has begun to suspend the binding, so the binding's candidates are no longer what was published.
    pub is_suspending: bool,
    /// The last member that was done. Going on from there gives every member its turn, however often the binding changes.
    cursor: Arc<str>,
}

impl Job {
    pub fn next_member(&mut self) -> Option<Arc<str>> {
        self.cursor = self.members.range(self.cursor.clone()..).next().or(self.members.first())?.clone();
        self.members.take(&self.cursor)
    }

    pub fn is_done(&self) -> bool {
        !self.all_names && !self.plain_names && self.members.is_empty()
    }
}

#[derive(Default)]
pub struct JobQueue {
    by_binding: BTreeMap<ObjectKey, Job>,
    order: RoundRobin<ObjectKey>,
}

impl JobQueue {
    /// Queues the binding if it is not queued yet, and returns its job.
    pub fn queue(&mut self, key: &ObjectKey) -> &mut Job {
        self.by_binding.entry(key.clone()).or_insert_with(|| {
            self.order.push(key.namespace.clone(), key.clone());
            Job::default()
        })
    }

    /// Every turn starts by checking the limits, so this asks for the smallest job.
    pub fn queue_admission(&mut self, key: &ObjectKey) {
        self.queue(key).plain_names = true;
    }

    pub fn queue_all_names(&mut self, key: &ObjectKey) {
        self.queue(key).all_names = true;
    }

    /// Resolves all names, and chooses the holder of each again.
    pub fn queue_holder_check(&mut self, key: &ObjectKey) {
        let job = self.queue(key);
        job.all_names = true;
        job.check_holders = true;
    }

    pub fn pop(&mut self) -> Option<(ObjectKey, Job)> {
        let Some(key) = self.order.pop() else {
            // Frees the capacity that a burst has left behind.
            self.order = RoundRobin::default();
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
