//! NS records hide every name below them. They are rare, so those names are found by a search.

use super::{Model, ModelChanges, RecordKey, status_is_current};
use crate::{
    dns::{
        name::{self, Name},
        providers::hidden_by_delegation,
        records::ProviderError,
    },
    k8s::key::ObjectKey,
};

fn parents(key: &RecordKey) -> impl Iterator<Item = RecordKey> {
    name::ancestors(&key.name)
        .skip(1)
        .filter_map(|parent| Some(RecordKey::new(&key.provider, &Name::parse(parent).ok()?)))
}

impl Model {
    /// The error for a name that is below another binding's NS records.
    pub fn delegated_away(&self, key: &RecordKey) -> Option<ProviderError> {
        if self.delegations.is_empty() {
            return None;
        }
        let cut = parents(key).find(|parent| self.delegations.contains(parent))?;
        Some(hidden_by_delegation(&cut.name))
    }

    /// Finds the bindings that must not start a delegation at this name, because another namespace holds a name below
    /// it. A delegation that came first stays.
    pub(super) fn bar_delegations(&mut self, key: &RecordKey) -> Vec<ObjectKey> {
        let entries = self.candidates.get(key).into_iter().flat_map(|candidates| &candidates.entries);
        let delegating = entries.filter(|(_, candidate)| candidate.records.is_delegation()).map(|(id, _)| &id.binding);
        let is_barred =
            |binding: &&ObjectKey| !self.has_delegated(binding, key) && self.would_hide_others(binding, key);
        let barred: Vec<_> = delegating.filter(is_barred).cloned().collect();
        if barred.is_empty() {
            self.barred_delegations.remove(key);
        } else {
            self.barred_delegations.insert(key.clone(), barred.clone());
        }
        barred
    }

    /// A status that is not current may describe addresses that the binding had at the name.
    fn has_delegated(&self, binding: &ObjectKey, key: &RecordKey) -> bool {
        self.contender(binding, key).is_some_and(|contender| {
            contender.is_recorded_holder(key)
                && (status_is_current(&contender.binding.object) || self.delegations.contains(key))
        })
    }

    fn would_hide_others(&self, binding: &ObjectKey, key: &RecordKey) -> bool {
        let below = self.candidates.at_provider(&key.provider);
        let below = below.filter(|(name, _)| **name != key.name && name.is_in(&key.name));
        below.filter_map(|(_, candidates)| candidates.holder()).any(|holder| holder.namespace != binding.namespace)
    }

    /// Follows a change to the desired records of a name.
    pub(super) fn track_delegation(&mut self, key: &RecordKey, delta: &mut ModelChanges) {
        let is_delegation = self.desired(key).is_some_and(|desired| desired.records.is_delegation());
        let has_changed =
            if is_delegation { self.delegations.insert(key.clone()) } else { self.delegations.remove(key) };
        if has_changed {
            let below = self.candidates.at_provider(&key.provider).filter(|(name, _)| name.is_in(&key.name));
            delta.bindings.extend(below.flat_map(|(_, candidates)| candidates.bindings()).cloned());
        }
        if !self.delegations.is_empty() || !self.barred_delegations.is_empty() {
            let is_wanted =
                |parent: &RecordKey| self.delegations.contains(parent) || self.barred_delegations.contains_key(parent);
            self.dirty_names.extend(parents(key).filter(is_wanted));
        }
    }
}
