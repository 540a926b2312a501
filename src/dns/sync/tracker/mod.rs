//! Tracks which changes each external provider has yet to accept, and queues the objects whose status that affects.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use super::{
    backlog::Priority,
    provider_state::{Health, ProviderState},
};
use crate::{
    api::{PublishedRecord, reasons::dns::DnsReason},
    controller::{
        Queue,
        conditions::{self, READY},
    },
    dns::{
        leftovers::{Clock, Leftovers},
        model::{Binding, Model, ModelChanges, ProviderConfig, RecordKey, status_is_current},
        name::Name,
        providers::Task,
        records::ProviderError,
    },
    k8s::{key::ObjectKey, view},
    util::multimap::MultiMap,
};

/// Lets a change reach its provider before the status is written, and joins a burst of changes into one write.
pub const STATUS_DELAY: Duration = Duration::from_millis(200);

/// Gets a DnsProvider from the cache.
type ProviderLookup = Box<dyn Fn(&ObjectKey) -> Option<Arc<view::DnsProvider>> + Send>;

/// It lasts for one term of leadership.
pub struct SyncTracker {
    /// The work queue of the DnsBinding controller.
    binding_queue: Queue<ObjectKey>,
    /// The work queue of the DnsProvider controller.
    pub provider_queue: Queue<ObjectKey>,
    get_provider: ProviderLookup,
    /// By the name of each external provider.
    states: HashMap<Arc<str>, ProviderState>,
    /// For each binding, the names that it has dropped and that their provider may still have.
    pending_removals: MultiMap<ObjectKey, RecordKey>,
    /// The reverse of `pending_removals`.
    removal_waiters: MultiMap<RecordKey, ObjectKey>,
}

/// Whether a provider has the desired records at one name.
#[derive(Debug, PartialEq)]
pub enum SyncStatus {
    Synced,
    Pending,
    Failed(ProviderError),
}

impl SyncTracker {
    /// At the start of a term no name is known to be synced, and every binding is queued.
    pub fn new(
        model: &Model,
        binding_queue: Queue<ObjectKey>,
        provider_queue: Queue<ObjectKey>,
        get_provider: ProviderLookup,
    ) -> Self {
        let (states, pending_removals, removal_waiters) = Default::default();
        let mut tracker =
            Self { binding_queue, provider_queue, get_provider, states, pending_removals, removal_waiters };
        tracker.update_providers(model);
        for (binding_key, binding) in &model.bindings {
            tracker.binding_queue.add(binding_key.clone());
            // The binding may have dropped names while there was no leader. Only its status still lists those.
            let status = &binding.object.status;
            let published = status.records.iter().map(|record| (&*record.provider, &*record.name));
            let held = status.held_names.iter().filter_map(|held_name| held_name.split_once('/'));
            for (provider, name) in published.chain(held) {
                let Ok(name) = Name::parse(name) else { continue };
                let key = RecordKey { provider: provider.into(), name };
                if !model.candidates.contains(&key) {
                    tracker.queue_removal(binding_key, key);
                }
            }
        }
        tracker
    }

    /// `None` for a built-in or unknown provider.
    pub fn state(&self, provider: &str) -> Option<&ProviderState> {
        self.states.get(provider)
    }

    pub fn state_mut(&mut self, provider: &str) -> Option<&mut ProviderState> {
        self.states.get_mut(provider)
    }

    /// The names that a binding has dropped and that their provider may still have.
    pub fn pending_removals(&self, binding: &ObjectKey) -> impl Iterator<Item = &RecordKey> + use<'_> {
        self.pending_removals.get(binding)
    }

    /// The built-in server is updated straight from the model, so its names are always synced.
    pub fn sync_status(&self, key: &RecordKey) -> SyncStatus {
        let Some(state) = self.state(&key.provider) else { return SyncStatus::Synced };
        let Some(last_error) = state.unsynced.get(&key.name) else { return SyncStatus::Synced };
        if let Some(Err(error)) = &state.health {
            let message = format!("DnsProvider {}: {}", key.provider, error.message);
            return SyncStatus::Failed(ProviderError::new(DnsReason::ProviderError, message));
        }
        last_error.clone().map_or(SyncStatus::Pending, SyncStatus::Failed)
    }

    /// Whether a name has moved to another provider that does not have it yet. Until then the old records stay.
    pub fn awaits_handover(&self, model: &Model, key: &RecordKey) -> bool {
        // Another binding that names its provider is another view of the zone, which must not hold this one up.
        let is_other_view = |other: &RecordKey| {
            let Some(holder) = model.desired(other).map(|desired| &desired.holder) else { return false };
            model.bindings.get(holder).and_then(Binding::spec).is_some_and(|spec| spec.provider.is_some())
                && !self.removal_waiters.get(key).any(|binding| binding == holder)
        };
        let mut successors = model.keys_at_other_providers(key).filter(|other| !is_other_view(other));
        !model.candidates.contains(key) && successors.any(|other| self.sync_status(&other) != SyncStatus::Synced)
    }

    /// Queues the work that follows from a change of the model.
    pub fn apply_delta(&mut self, model: &Model, delta: ModelChanges) {
        if delta.providers_changed {
            self.update_providers(model);
        }
        // A changed name that has no candidate left is in `delta.dropped` or `delta.abandoned` too.
        for key in delta.changed.iter().filter(|key| model.candidates.contains(key)) {
            if let Some(state) = self.states.get_mut(&key.provider) {
                state.queue_change(&key.name, &model.namespace_of(key), delta.added.contains(key));
            }
        }
        for provider in delta.conflicts_changed_at {
            self.provider_queue.add(ObjectKey::global(provider));
        }
        for provider in delta.changed.iter().map(|key| &key.provider).collect::<BTreeSet<_>>() {
            self.queue_provider_status(provider);
        }
        for (binding, key) in delta.dropped {
            if !model.candidates.contains(&key) {
                self.queue_removal(&binding, key);
            }
        }
        for key in delta.abandoned.iter().filter(|key| !model.candidates.contains(key)) {
            let Some(state) = self.states.get_mut(&key.provider) else { continue };
            // If another binding has dropped the same name, it must still be removed for that binding.
            if self.removal_waiters.count(key) == 0 {
                state.unsynced.remove(&key.name);
            }
            state.queue_verification(model, &key.name);
        }
        for binding in delta.bindings {
            self.binding_queue.add_after(binding, STATUS_DELAY);
        }
    }

    /// Keeps one state for the present version of each external provider.
    fn update_providers(&mut self, model: &Model) {
        let is_external = |name: &str| model.providers.get(name).is_some_and(|provider| !provider.is_builtin());
        let removed: Vec<_> = self.states.extract_if(|name, _| !is_external(name)).collect();
        for (provider, state) in removed {
            for name in state.unsynced.into_keys() {
                self.finish_removal(&RecordKey { provider: provider.clone(), name });
            }
        }
        // The provider that a postponed name was waiting for may be gone.
        self.states.values_mut().for_each(ProviderState::resume_all_postponed);
        for provider in model.providers.iter() {
            self.provider_queue.add(ObjectKey::global(provider.name.clone()));
            let is_tracked = self.state(&provider.name).is_some_and(|state| Arc::ptr_eq(&state.provider, provider));
            if !provider.is_builtin() && !is_tracked {
                self.reset_state(model, provider);
            }
        }
    }

    fn reset_state(&mut self, model: &Model, provider: &Arc<ProviderConfig>) {
        let object = (self.get_provider)(&ObjectKey::global(provider.name.clone()));
        let leftovers = object.map(|object| Leftovers::from_status(&object)).unwrap_or_default();
        let mut state = ProviderState::new(model, provider, leftovers);
        if let Some(previous) = self.states.remove(&provider.name) {
            state.inherit(previous);
        }
        // Names that changed while nothing was being sent go first. The rest are queued when the provider is listed.
        for (binding_key, binding) in &model.bindings {
            let mut keys = binding.record_keys().filter(|key| key.provider == provider.name).peekable();
            if keys.peek().is_none() || status_shows_synced(model, binding, provider) {
                continue;
            }
            // Most names of an unedited binding are in place. They take their turns apart, so that an edit in the
            // same namespace does not wait behind them.
            let namespace = if status_is_current(&binding.object) {
                format!("{}/unedited", binding_key.namespace).into()
            } else {
                binding_key.namespace.clone()
            };
            for key in keys {
                state.queued.push(&key.name, &namespace, Priority::Change, false);
            }
        }
        self.states.insert(provider.name.clone(), state);
    }

    fn queue_removal(&mut self, binding: &ObjectKey, key: RecordKey) {
        let Some(state) = self.states.get_mut(&key.provider) else { return };
        // Otherwise a binding that keeps changing its names would pile them up at a provider that is slow or down.
        if state.queued.get(&key.name).is_some_and(|entry| entry.never_sent) {
            state.queued.remove(&key.name);
            state.unsynced.remove(&key.name);
            return;
        }
        state.queue_change(&key.name, &binding.namespace, false);
        self.pending_removals.insert(binding.clone(), key.clone());
        self.removal_waiters.insert(key, binding.clone());
    }

    fn finish_removal(&mut self, key: &RecordKey) {
        for binding in self.removal_waiters.get(key).cloned().collect::<Vec<_>>() {
            self.removal_waiters.remove(key, &binding);
            self.pending_removals.remove(&binding, key);
            self.binding_queue.add_after(binding, STATUS_DELAY);
        }
    }

    /// Queues for verification the names that a listing of the provider has `found`. Those that are not among the
    /// `expected` names are leftovers. `is_complete` says that every zone could be listed.
    pub fn report_listing(
        &mut self,
        model: &Model,
        provider: &Arc<str>,
        found: &[Name],
        expected: &HashSet<Name>,
        is_complete: bool,
        clock: Clock,
    ) {
        let Some(state) = self.states.get_mut(provider) else { return };
        if !state.provider.spec.dry_run {
            let unexpected = found.iter().filter(|name| !expected.contains(*name)).cloned();
            state.leftovers.note_read(unexpected, is_complete, clock);
        }
        for name in found {
            state.queue_verification(model, name);
        }
        self.queue_provider_status(provider);
    }

    /// Returns up to `max_names` names to send now, each with its desired records.
    pub fn begin_round(&mut self, model: &Model, provider: &Arc<str>, max_names: usize, clock: Clock) -> Vec<Task> {
        let Some(state) = self.states.get_mut(provider) else { return Vec::new() };
        // The previous round never ended if the publisher reconnected in the middle of it.
        state.abort_round();
        let mut tasks = Vec::new();
        let mut status_changed = false;
        for (name, entry) in state.queued.take(max_names) {
            let key = RecordKey::new(provider, &name);
            let awaits_handover = self.awaits_handover(model, &key);
            let Some(state) = self.states.get_mut(provider) else { break };
            let is_leftover = !model.candidates.contains(&key) && !state.unsynced.contains_key(&name);
            if is_leftover && !state.provider.deleting && state.leftovers.spares(&name, clock) {
                status_changed = true;
            } else if awaits_handover {
                status_changed = true;
                state.unsynced.insert(name.clone(), None);
                state.postponed.insert(name, entry.namespace);
            } else {
                if !model.awaits_first_value(&key) {
                    status_changed |= state.leftovers.forget(&name);
                }
                // A leader can publish a new binding and then fail before it writes the status. To its successor that
                // binding looks restored, but the records are stale.
                let is_stale =
                    model.is_kept_only_for_first_value(&key) && !state.leftovers.may_be_from_backup(&name, clock);
                let wanted = model.desired_for_sync(&key).filter(|_| !is_stale);
                tasks.push(Task { name: name.clone(), wanted, namespace: entry.namespace.clone() });
                state.in_flight.push((name, entry));
            }
        }
        if status_changed {
            self.queue_provider_status(provider);
        }
        tasks
    }

    /// Records the results of a round. Its names that have no result are queued again.
    pub fn end_round(
        &mut self,
        model: &Model,
        provider: &Arc<str>,
        results: &[(Name, Result<(), ProviderError>)],
        provider_is_up: bool,
    ) {
        let Some(state) = self.states.get_mut(provider) else { return };
        state.end_round(&results.iter().map(|(name, _)| name).collect(), provider_is_up);
        for (name, result) in results {
            self.record_result(model, &RecordKey::new(provider, name), result);
        }
    }

    fn record_result(&mut self, model: &Model, key: &RecordKey, result: &Result<(), ProviderError>) {
        let Some(state) = self.states.get_mut(&key.provider) else { return };
        let has_changed_again = state.queued.get(&key.name).is_some_and(|entry| entry.priority == Priority::Change);
        if has_changed_again {
            return;
        }
        let status_changed = match result {
            Ok(()) => state.unsynced.remove(&key.name).is_some(),
            Err(error) => {
                let previous_error = state.unsynced.insert(key.name.clone(), Some(error.clone())).flatten();
                previous_error.as_ref() != Some(error)
            }
        };
        if status_changed {
            self.queue_bindings_of(model, key);
            self.queue_provider_status(&key.provider);
        }
        if result.is_ok() {
            self.finish_removal(key);
            // If the name has moved here, the provider that it came from may delete it.
            for state in self.states.values_mut() {
                state.resume_postponed(&key.name);
            }
        }
    }

    pub fn report_health(&mut self, model: &Model, provider: &Arc<str>, health: Health) {
        let Some(state) = self.states.get_mut(provider) else { return };
        if state.health.as_ref() == Some(&health) {
            return;
        }
        state.health = Some(health);
        for name in state.unsynced.keys().cloned().collect::<Vec<_>>() {
            self.queue_bindings_of(model, &RecordKey { provider: provider.clone(), name });
        }
        self.provider_queue.add(ObjectKey::global(provider.clone()));
    }

    /// Records that every name has been read and compared, so that cleaned-up former zones may leave the status.
    pub fn report_verified(&mut self, provider: &Arc<str>) {
        if self.states.get_mut(provider).is_some_and(|state| !std::mem::replace(&mut state.is_verified, true)) {
            self.queue_provider_status(provider);
        }
    }

    /// Lets the finalizer of a provider that is being deleted go.
    pub fn report_cleaned_up(&mut self, provider: &Arc<str>) {
        if let Some(state) = self.states.get_mut(provider) {
            state.is_cleaned_up = true;
            self.provider_queue.add(ObjectKey::global(provider.clone()));
        }
    }

    fn queue_provider_status(&self, provider: &Arc<str>) {
        self.provider_queue.add_after(ObjectKey::global(provider.clone()), STATUS_DELAY);
    }

    /// Queues the bindings that want a name, and those that wait for its removal.
    fn queue_bindings_of(&self, model: &Model, key: &RecordKey) {
        for binding in model.candidates.bindings_for(key).chain(self.removal_waiters.get(key)) {
            self.binding_queue.add_after(binding.clone(), STATUS_DELAY);
        }
    }
}

/// Whether a binding's status says that the provider already has the records that are desired now.
fn status_shows_synced(model: &Model, binding: &Binding, provider: &ProviderConfig) -> bool {
    let is_as_desired = |record: &PublishedRecord| {
        let Ok(name) = Name::parse(&record.name) else { return false };
        let Some(desired) = model.desired(&RecordKey { provider: provider.name.clone(), name }) else { return false };
        let Some((_, values)) = desired.records.sets().find(|(type_, _)| type_.as_str() == record.type_) else {
            return false;
        };
        values.len() == record.count as usize
            && values.iter().zip(&record.values).all(|(value, listed)| value.to_string() == *listed)
    };
    let object = &binding.object;
    status_is_current(object)
        && !object.meta.deleting
        && conditions::is_true(&object.status.conditions, READY)
        && object.status.records.iter().filter(|record| *record.provider == *provider.name).all(is_as_desired)
}
