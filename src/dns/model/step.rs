//! Works through the queued bindings in bounded steps, so that no large binding holds the model's lock for long.

use std::time::{Duration, Instant};

use super::{Model, ModelChanges, RecordKey};
use crate::k8s::key::ObjectKey;

/// About how many names one step works on.
pub const STEP_NAMES: usize = 1000;
/// A step starts on no further binding after this long, because a binding with few names can have a huge source.
const STEP_TIME: Duration = Duration::from_millis(50);

impl Model {
    /// Whether [`Self::step`] has work to do.
    pub fn is_busy(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub fn is_busy_with(&self, binding: &ObjectKey) -> bool {
        self.jobs.contains(binding)
    }

    /// Does all the queued work.
    pub fn finish(&mut self, delta: &mut ModelChanges) {
        while self.is_busy() {
            self.step(delta);
        }
    }

    /// Does a bounded amount of the queued work.
    pub fn step(&mut self, delta: &mut ModelChanges) {
        let (mut cost, started) = (0, Instant::now());
        while cost < STEP_NAMES
            && started.elapsed() < STEP_TIME
            && let Some((key, mut job)) = self.jobs.pop()
        {
            cost += self.refresh(&key, &mut job, STEP_NAMES, delta);
            if !job.is_done() {
                *self.jobs.queue(&key) = job;
            } else if self.bindings.get(&key).is_some_and(|binding| binding.is_gone) {
                self.bindings.remove(&key);
            }
        }
        // A change to one name may make the delegations above it dirty.
        while !self.dirty_names.is_empty() {
            for key in std::mem::take(&mut self.dirty_names) {
                self.choose_holder(key, delta);
            }
        }
        for key in self.quota.take_fitting() {
            self.jobs.queue_admission(&key);
        }
    }

    fn choose_holder(&mut self, key: RecordKey, delta: &mut ModelChanges) {
        let barred = self.bar_delegations(&key);
        let was_desired = self.desired(&key).is_some();
        let had_conflict = self.candidates.has_cross_namespace_conflict(&key);
        let provider = self.providers.get(&key.provider);
        let provider_stays = provider.is_some_and(|provider| !provider.deleting);
        let restored_holders = self.restored_providers.get(&key.provider).map(|restored| &restored.holders);
        let changed = self.candidates.choose_holder(&key, &self.bindings, restored_holders, provider_stays, &barred);

        delta.bindings.extend(self.candidates.bindings_for(&key).cloned());
        if had_conflict || self.candidates.has_cross_namespace_conflict(&key) {
            delta.conflicts_changed_at.insert(key.provider.clone());
        }
        if changed {
            if !was_desired && self.is_leader && provider.is_some_and(|provider| !provider.is_builtin()) {
                delta.added.insert(key.clone());
            }
            self.track_delegation(&key, delta);
            delta.changed.push(key);
        }
    }
}
