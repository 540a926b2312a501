//! What the built-in server, the tracker and the controllers ask of the model.

use std::sync::Arc;

use super::{
    Binding, DesiredRecords, Model, RecordKey,
    holders::{HELD_BY, Holders},
    precedence::Contender,
};
use crate::{api::reasons::dns::DnsReason, dns::records::ProviderError, k8s::key::ObjectKey};

/// Bounds the work for a provider's `held-by` annotation.
const MAX_RECORDED_HOLDERS: usize = 1024;

impl Model {
    /// Its `other_providers` is left empty. [`Self::desired_for_sync`] fills that in.
    pub fn desired(&self, key: &RecordKey) -> Option<&DesiredRecords> {
        self.candidates.get(key)?.desired.as_ref()
    }

    /// All that an external provider needs to know about a name.
    pub fn desired_for_sync(&self, key: &RecordKey) -> Option<DesiredRecords> {
        let other_providers = self.keys_at_other_providers(key).map(|other| other.provider).collect();
        Some(DesiredRecords { other_providers, ..self.desired(key)?.clone() })
    }

    /// The same name at each other provider that should have records for it.
    pub fn keys_at_other_providers<'a>(&'a self, key: &'a RecordKey) -> impl Iterator<Item = RecordKey> + 'a {
        let others = self.providers.iter().filter(|other| other.name != key.provider);
        let keys = others.map(|other| RecordKey::new(&other.name, &key.name));
        keys.filter(|key| self.desired(key).is_some_and(|desired| !desired.records.values.is_empty()))
    }

    /// The namespace of a name's holder, or else of its first candidate. It is empty for a name that nobody wants.
    pub fn namespace_of(&self, key: &RecordKey) -> Arc<str> {
        let binding = self.candidates.get(key).and_then(|all| all.holder().or(all.bindings().next()));
        binding.map(|binding| binding.namespace.clone()).unwrap_or_default()
    }

    /// Whether a name is wanted only by bindings that are in their grace period and have had no value for it.
    pub fn awaits_first_value(&self, key: &RecordKey) -> bool {
        let Some(candidates) = self.candidates.get(key) else { return false };
        candidates.desired.as_ref().is_some_and(|desired| desired.suspended)
            && candidates.entries.iter().all(|(id, candidate)| {
                self.bindings.get(&id.binding).is_some_and(|binding| binding.awaits_first_value(&candidate.records))
            })
    }

    /// Whether the wait for a first value is the only reason to leave the provider's records at a name alone.
    pub fn is_kept_only_for_first_value(&self, key: &RecordKey) -> bool {
        let is_suspended = |binding| self.bindings.get(binding).is_some_and(Binding::is_suspended);
        self.awaits_first_value(key)
            && self.candidates.get(key).is_some_and(|all| all.holder().is_some() && !all.bindings().any(is_suspended))
    }

    /// Why a binding does not get the records that it wants at a name. `None` if it gets them, from whichever binding.
    pub fn conflict(&self, binding: &ObjectKey, key: &RecordKey) -> Option<ProviderError> {
        let candidates = self.candidates.get(key).filter(|all| all.has_lost(binding) && !all.is_granted(binding))?;
        let message = if self.barred_delegations.get(key).is_some_and(|barred| barred.contains(binding)) {
            "These NS records would hide a name that another namespace holds. Delegate another name.".into()
        } else if let Some(holder) = candidates.holder() {
            format!("DnsBinding {holder} holds this name. Choose another name, or remove it from that binding.")
        } else {
            let holder = self.contender(binding, key)?.awaited_holder(key, self.restored_holders(&key.provider))?;
            format!(
                "DnsBinding {holder} held this name before the restore, and has ten minutes to come back. To take the \
                 name now, remove the annotation {HELD_BY} from this binding and from the DnsProvider."
            )
        };
        Some(ProviderError::new(DnsReason::Conflict, message))
    }

    /// The holder of a name, once its status says so. Until then an older binding could still take the name.
    pub fn recorded_holder(&self, key: &RecordKey) -> Option<&ObjectKey> {
        let holder = self.candidates.get(key)?.holder()?;
        self.contender(holder, key)?.is_recorded_holder(key).then_some(holder)
    }

    /// Who holds the names at a provider that bindings of other namespaces want too.
    pub fn cross_namespace_holders(&self, provider: &str) -> Holders {
        let mut holders = Holders::default();
        for key in self.candidates.cross_namespace_conflicts().filter(|key| *key.provider == *provider) {
            let (Some(candidates), Some(holder)) = (self.candidates.get(key), self.recorded_holder(key)) else {
                continue;
            };
            let outsiders = candidates.losers.iter().filter(|loser| loser.namespace != holder.namespace);
            for lost in outsiders.filter_map(|loser| candidates.of(loser)) {
                if holders.get(lost.spec_name()).is_none() {
                    holders.insert(lost.spec_name(), holder);
                }
            }
            if holders.count() >= MAX_RECORDED_HOLDERS {
                break;
            }
        }
        holders
    }

    /// For a restored provider in its grace period: the holders for which it reserves names.
    pub fn restored_holders(&self, provider: &str) -> Option<&Holders> {
        self.restored_providers.get(provider).map(|restored| &restored.holders)
    }

    pub(super) fn contender(&self, binding: &ObjectKey, key: &RecordKey) -> Option<Contender<'_>> {
        Some(Contender { binding: self.bindings.get(binding)?, candidate: self.candidates.get(key)?.of(binding)? })
    }
}
