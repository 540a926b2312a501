//! Admits a binding, or holds it at the spec and the size that were last admitted.
//!
//! The leader decides, and writes the result into the status. Another replica, or one that has just started, takes
//! the status for the decision. So all replicas agree, and what was admitted once is never refused later.

use super::{
    Model,
    binding::Binding,
    nodes::GroupId,
    quota::Usage,
    size::measure,
    source::{self, Source},
};
use crate::{
    api::{AdmittedSize, DnsBindingSpec, reasons::dns::DnsReason},
    controller::{conditions, conditions::READY},
    dns::{budget, records::ProviderError},
    k8s::{key::ObjectKey, view},
};

/// Whether the status describes the present spec.
pub fn is_observed(object: &view::DnsBinding) -> bool {
    object.status.observed_generation == Some(object.meta.generation)
}

/// The leader's refusal of the present spec, if the status has one.
pub fn recorded_refusal(object: &view::DnsBinding) -> Option<ProviderError> {
    let ready = conditions::find(&object.status.conditions, READY)?;
    (is_observed(object) && ready.reason == DnsReason::LimitExceeded.as_str())
        .then(|| ProviderError::new(DnsReason::LimitExceeded, &ready.message))
}

/// Whether the status says that the present spec was admitted. Releases before the limits wrote no `admitted`.
pub fn is_recorded_as_admitted(object: &view::DnsBinding) -> bool {
    let has_room = object.status.admitted.is_some() || object.status.record_count > 0;
    has_room && is_observed(object) && recorded_refusal(object).is_none()
}

/// The spec that stays in force if the present one is refused.
pub fn recorded_spec(object: &view::DnsBinding) -> Option<DnsBindingSpec> {
    if is_recorded_as_admitted(object) {
        return None;
    }
    serde_json::from_str(object.status.admitted_spec.as_ref()?).ok()
}

impl Model {
    /// Takes from the status what a binding has been admitted.
    pub(super) fn follow_status(&mut self, key: &ObjectKey) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let (object, status) = (&binding.object, &binding.object.status);
        binding.is_current = is_recorded_as_admitted(object);
        binding.earlier = recorded_spec(object).map(Box::new);
        binding.predates_limits = binding.is_current && status.admitted.is_none();
        let counted = AdmittedSize { names: status.record_count, values: status.value_count, ..Default::default() };
        let size = status.admitted.unwrap_or(counted);
        self.quota.resize(&key.namespace, std::mem::replace(&mut binding.size, size), size);
    }

    /// Returns whether the binding's outcome has changed in a way that concerns all its names.
    pub(super) fn admit(&mut self, key: &ObjectKey) -> bool {
        let Some(binding) = self.bindings.get(key) else { return false };
        let outcome = |binding: &Binding| (binding.is_current, binding.refusal.clone(), binding.source_unread);
        let (object, before) = (binding.object.clone(), outcome(binding));
        let recorded = if self.leads { None } else { recorded_refusal(&object) };
        let (mut growth, mut source_unread) = (None, false);
        let verdict = match (&object.spec, recorded) {
            _ if binding.gone => Ok(AdmittedSize::default()),
            (Err(message), _) if budget::is_left_out(&object) => {
                Err(ProviderError::new(DnsReason::LimitExceeded, message))
            }
            (Err(_), _) => Ok(binding.size),
            (Ok(_), Some(refusal)) => Err(refusal),
            (Ok(spec), None) => self.judge(key, spec, &mut growth),
        };
        self.quota.set_waiting(key, growth.filter(|_| verdict.is_err()));

        let Some(binding) = self.bindings.get_mut(key) else { return false };
        match verdict {
            Ok(size) => {
                self.quota.resize(&key.namespace, std::mem::replace(&mut binding.size, size), size);
                (binding.is_current, binding.earlier, binding.refusal) = (true, None, None);
            }
            Err(fault) => binding.refusal = Some(Box::new(fault)),
        }
        binding.predates_limits = false;
        if binding.is_current != before.0 || binding.group.is_none() || binding.refusal.is_some() || binding.gone {
            self.regroup(key);
        }
        if let Some(binding) = self.bindings.get(key)
            && let Some(spec) = binding.spec()
        {
            source_unread = self.is_source_unread(key, spec);
        }
        let Some(binding) = self.bindings.get_mut(key) else { return false };
        binding.source_unread = source_unread;
        if source_unread {
            binding.refusal = Some(Box::new(source::unread()));
        }
        outcome(binding) != before
    }

    /// The size to admit. `growth` is set to what that adds.
    fn judge(
        &mut self,
        key: &ObjectKey,
        spec: &DnsBindingSpec,
        growth: &mut Option<Usage>,
    ) -> Result<AdmittedSize, ProviderError> {
        if self.is_source_unread(key, spec) {
            return Err(source::unread());
        }
        let known = self.bindings.get(key).filter(|binding| binding.is_current).and_then(|b| b.group.clone());
        let id = known.or_else(|| Some(self.nodes.ensure(source::choice(&spec.source)?.ok()?)));
        let group = id.as_ref().and_then(|id| self.nodes.group(id));
        let mut need = measure(self, spec, Source::of(self, key, spec, group).ok().as_ref());
        let Some(binding) = self.bindings.get(key) else { return Ok(need) };
        let (size, members) = (binding.size, group.map_or(0, |group| group.members.len()));
        if spec.suspend {
            // It keeps the records of its earlier spec, however small the present one is.
            (need.names, need.values) = (need.names.max(size.names), need.values.max(size.values));
        }
        let is_new_group =
            !binding.is_current && id.as_ref().is_some_and(|id| !self.quota.counts_group(&key.namespace, id));
        let more = *growth.insert(Usage::growth(size, need, if is_new_group { members as u64 } else { 0 }));
        let verdict = if binding.predates_limits { Ok(()) } else { self.quota.check(&key.namespace, more) };
        if let (Some(id), Err(_)) = (&id, &verdict) {
            self.nodes.drop_if_unused(id);
        }
        verdict.map(|()| need)
    }

    /// Makes the binding a user of the group of nodes that its spec in force selects, and of no other.
    pub(super) fn regroup(&mut self, key: &ObjectKey) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let choice = binding.spec().and_then(|spec| source::choice(&spec.source)?.ok());
        let new: Option<GroupId> = choice.map(|choice| self.nodes.join(choice, key));
        let old = std::mem::replace(&mut binding.group, new.clone());
        if old == new {
            return;
        }
        if let Some(id) = &new {
            self.quota.use_group(&key.namespace, id, self.nodes.size(id), 1);
        }
        if let Some(id) = &old {
            self.quota.use_group(&key.namespace, id, self.nodes.size(id), -1);
            self.nodes.leave(id, key);
        }
    }
}
