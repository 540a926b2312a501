//! Checks a binding against the limits. A binding that exceeds one is rejected, and stays at the spec and the size
//! that were last admitted. So is a binding with a bad value in `records`, so that a typo withdraws nothing.
//!
//! The leader decides, and writes the decision into the status. Any other replica, and a replica that has just
//! started, takes the decision from the status. So all replicas agree, and what was admitted is never rejected later.

use super::{
    Binding, Model,
    nodes::NodeSelection,
    parse_records,
    quota::Usage,
    size::measure,
    source::{Source, stub_error},
};
use crate::{
    api::{AdmittedSize, DnsBindingSpec, reasons::dns::DnsReason},
    controller::conditions::{self, READY},
    dns::{budget, records::ProviderError, views::CachedBinding},
    k8s::key::ObjectKey,
};

/// Whether the status describes the present spec.
pub fn status_is_current(object: &CachedBinding) -> bool {
    object.status.observed_generation == Some(object.meta.generation)
}

/// The leader's rejection of the present spec, if the status has one.
pub fn recorded_rejection(object: &CachedBinding) -> Option<ProviderError> {
    let conditions = &object.status.conditions;
    if !status_is_current(object) || conditions::reason_of(conditions, READY) != Some(DnsReason::LimitExceeded) {
        return None;
    }
    Some(ProviderError::new(DnsReason::LimitExceeded, &conditions::find(conditions, READY)?.message))
}

/// Whether the status says that the present spec was admitted. Releases before the limits wrote no `admitted`.
pub fn status_admits_spec(object: &CachedBinding) -> bool {
    let has_size = object.status.admitted.is_some() || object.status.record_count > 0;
    has_size && status_is_current(object) && recorded_rejection(object).is_none() && bad_record(object).is_none()
}

fn bad_record(object: &CachedBinding) -> Option<ProviderError> {
    let message = parse_records(object.readable_spec()?.source.records.as_ref()?).err()?;
    Some(ProviderError::new(DnsReason::Invalid, message))
}

/// The spec that stays in force if the present spec is rejected.
pub fn last_admitted_spec(object: &CachedBinding) -> Option<DnsBindingSpec> {
    if status_admits_spec(object) {
        return None;
    }
    serde_json::from_str(object.status.admitted_spec.as_ref()?).ok()
}

struct Rejection {
    error: ProviderError,
    /// What must fit the quota for the binding to be admitted. `None` if room in the quota would not help.
    needs: Option<Usage>,
}

impl From<ProviderError> for Rejection {
    fn from(error: ProviderError) -> Self {
        Self { error, needs: None }
    }
}

impl Model {
    pub(super) fn load_admission_from_status(&mut self, key: &ObjectKey) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let (object, status) = (&binding.object, &binding.object.status);
        binding.is_admitted = status_admits_spec(object);
        binding.last_admitted_spec = last_admitted_spec(object).map(Box::new);
        binding.predates_limits = binding.is_admitted && status.admitted.is_none();
        let published = AdmittedSize { names: status.record_count, values: status.value_count, ..Default::default() };
        let size = status.admitted.unwrap_or(published);
        self.quota.resize(&key.namespace, binding.size, size);
        binding.size = size;
    }

    /// Admits or rejects a binding. Returns whether the outcome has changed, which affects all its names.
    pub(super) fn admit(&mut self, key: &ObjectKey) -> bool {
        let outcome = |binding: &Binding| (binding.is_admitted, binding.rejection.clone(), binding.source_is_stub);
        let Some(before) = self.bindings.get(key).map(outcome) else { return false };
        let decision = self.decide(key);
        self.quota.set_waiting(key, decision.as_ref().err().and_then(|rejection| rejection.needs));

        let Some(binding) = self.bindings.get_mut(key) else { return false };
        let was_admitted = binding.is_admitted;
        match decision {
            Ok(size) => {
                self.quota.resize(&key.namespace, binding.size, size);
                binding.size = size;
                binding.is_admitted = true;
                binding.last_admitted_spec = None;
                binding.rejection = None;
            }
            Err(rejection) => binding.rejection = Some(Box::new(rejection.error)),
        }
        binding.predates_limits = false;
        let group_may_be_stale = binding.is_admitted != was_admitted
            || binding.node_group.is_none()
            || binding.rejection.is_some()
            || binding.is_gone;

        binding.source_is_stub = binding.spec().is_some_and(|spec| self.services.has_stub(key, spec));
        if binding.source_is_stub {
            binding.rejection = Some(Box::new(stub_error()));
        }
        let has_changed = outcome(binding) != before;
        if group_may_be_stale {
            self.update_node_group(key);
        }
        has_changed
    }

    /// Returns the size to admit.
    fn decide(&mut self, key: &ObjectKey) -> Result<AdmittedSize, Rejection> {
        let Some(binding) = self.bindings.get(key).filter(|binding| !binding.is_gone) else {
            return Ok(AdmittedSize::default());
        };
        let object = &binding.object;
        if object.is_stub() {
            return Err(ProviderError::new(DnsReason::LimitExceeded, budget::exceeded_message("DnsBindings")).into());
        }
        // A binding with an unreadable spec keeps its records, and so its size.
        let Some(spec) = object.readable_spec() else { return Ok(binding.size) };
        if let Some(error) = bad_record(object) {
            return Err(error.into());
        }
        if !self.is_leader
            && let Some(error) = recorded_rejection(object)
        {
            return Err(error.into());
        }
        if self.services.has_stub(key, spec) {
            return Err(stub_error().into());
        }

        // A spec that is not admitted yet is measured with a provisional group, which is dropped on rejection.
        let mut group_id = if binding.is_admitted { binding.node_group.clone() } else { None };
        if group_id.is_none()
            && let Some(Ok(selection)) = NodeSelection::of(&spec.source)
        {
            group_id = Some(self.nodes.ensure_group(selection));
        }
        let group = group_id.as_ref().and_then(|id| self.nodes.group(id));
        let mut needed = measure(self, binding, spec, Source::new(&self.services, key, spec, group).ok().as_ref());
        if spec.suspend {
            // The binding keeps the records of its earlier spec, however small the present spec is.
            needed.names = needed.names.max(binding.size.names);
            needed.values = needed.values.max(binding.size.values);
        }
        let new_nodes = match &group_id {
            Some(id) if !binding.is_admitted && !self.quota.uses_group(&key.namespace, id) => self.nodes.group_size(id),
            _ => 0,
        };
        let growth = Usage::growth(binding.size, needed, new_nodes as u64);
        if !binding.predates_limits
            && let Err(error) = self.quota.check(&key.namespace, growth)
        {
            if let Some(id) = &group_id {
                self.nodes.drop_if_unused(id);
            }
            return Err(Rejection { error, needs: Some(growth) });
        }
        Ok(needed)
    }

    /// Makes the binding a user of the group of nodes that its spec in force selects, and of no other group.
    pub(super) fn update_node_group(&mut self, key: &ObjectKey) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let selection = binding.spec().and_then(|spec| NodeSelection::of(&spec.source)?.ok());
        let new = selection.map(|selection| self.nodes.add_user(selection, key));
        let old = std::mem::replace(&mut binding.node_group, new.clone());
        if old == new {
            return;
        }
        if let Some(id) = &new {
            self.quota.update_group(&key.namespace, id, self.nodes.group_size(id), 1);
        }
        if let Some(id) = &old {
            self.quota.update_group(&key.namespace, id, self.nodes.group_size(id), -1);
            self.nodes.remove_user(id, key);
        }
    }
}
