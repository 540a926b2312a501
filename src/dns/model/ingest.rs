//! Stores changed objects in the model, and queues the bindings that they affect. `step.rs` does the queued work.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{
    Binding, Changed, Inputs, Model, ModelChanges, RecordKey, RestoredProvider,
    admission::{recorded_rejection, status_is_current},
    holders::Holders,
    services::{SourceKey, SourceKind, chosen_addresses, source_key},
};
use crate::{
    api::ServiceAddresses,
    dns::{
        name::is_template,
        sources::children,
        views::{CachedBinding, Exposure, Namespace},
    },
    k8s::{cache::end_of_restore_grace, key::ObjectKey, view},
};

/// A rejected spec is not in the node index, so it is measured again this long after any node changes.
const REMEASURE_DELAY: Duration = Duration::from_secs(2);

impl Model {
    pub fn ingest(&mut self, inputs: Inputs) -> ModelChanges {
        let became_leader = inputs.is_leader && !self.is_leader;
        self.is_leader = inputs.is_leader;
        self.now = inputs.now;
        let mut delta = ModelChanges::default();
        if let Some(zone) = inputs.default_zone {
            delta.providers_changed = self.providers.set_default_zone(&zone);
        }
        self.set_providers(inputs.providers, &mut delta);

        let limits_changed = inputs.limits.is_some_and(|limits| self.quota.set_limits(limits));
        if limits_changed || became_leader {
            for (key, _) in self.bindings.iter().filter(|(_, binding)| binding.rejection.is_some()) {
                self.jobs.queue_admission(key);
            }
        }
        self.fire_timers();
        if !inputs.nodes.is_empty() && self.quota.waiting().next().is_some() {
            self.remeasure_at = self.remeasure_at.or(self.now.checked_add(REMEASURE_DELAY).ok());
        }

        // Older bindings get room first. Deletions come last, so that a name passes to a successor with no gap.
        let mut bindings = Vec::from_iter(inputs.bindings);
        bindings.sort_by_key(|(_, binding)| binding.as_ref().map_or(Timestamp::MAX, |binding| binding.meta.created));
        // Bindings go before nodes, so that at startup each node is matched only against the groups that it may be in.
        for (key, binding) in bindings {
            match binding {
                Some(binding) => self.set_binding(&key, binding),
                None => self.remove_binding(&key),
            }
            delta.bindings.insert(key);
        }
        for (key, namespace) in inputs.namespaces {
            self.set_namespace(key.name, namespace);
        }
        for (kind, changed) in [
            (SourceKind::Service, inputs.services),
            (SourceKind::Ingress, inputs.ingresses),
            (SourceKind::Gateway, inputs.gateways),
        ] {
            for (object, service) in changed {
                self.services.set(SourceKey { kind, object }, service, |binding| self.jobs.queue_all_names(binding));
            }
        }
        for (key, slice) in inputs.slices {
            let changed_pods = self.services.changed_pods(&key, slice.as_deref());
            for service in self.services.set_slice(key, slice) {
                self.queue_users_of_endpoints(&service, changed_pods.as_deref());
            }
        }
        for (key, node) in inputs.nodes {
            self.set_node(&key.name, node);
        }
        delta
    }

    /// When [`Self::ingest`] must be called even if nothing changes.
    pub fn next_timer(&self) -> Option<Timestamp> {
        let providers = self.restored_providers.values().map(|restored| restored.grace_ends);
        let first_binding = self.grace_timers.first().map(|(time, _)| *time);
        providers.chain(first_binding).chain(self.remeasure_at).min()
    }

    fn queue_users_of_endpoints(&mut self, service: &SourceKey, changed_pods: Option<&[Arc<str>]>) {
        // The members of a NodePort Service are nodes, which a slice does not list by themselves.
        let changed_pods =
            changed_pods.filter(|_| !matches!(self.services.exposure(service), Some(Exposure::NodePort { .. })));
        for key in self.services.users(service) {
            let Some(binding) = self.bindings.get(key) else { continue };
            let mut specs = binding.spec().into_iter().chain(binding.object.readable_spec());
            if specs.any(|spec| self.services.uses_endpoints(service, spec)) {
                let job = self.jobs.queue(key);
                job.plain_names = true;
                match changed_pods {
                    Some(pods) if !binding.is_suspended() => job.members.extend(pods.iter().cloned()),
                    _ => job.all_names = true,
                }
            }
        }
    }

    fn fire_timers(&mut self) {
        while self.grace_timers.first().is_some_and(|(time, _)| *time <= self.now)
            && let Some((_, key)) = self.grace_timers.pop_first()
        {
            // The timer may be that of an earlier binding with the same name.
            if let Some(binding) = self.bindings.get_mut(&key)
                && end_of_restore_grace(binding.object.meta.created) <= self.now
            {
                binding.may_be_restored = false;
                binding.restored_holders = None;
                self.jobs.queue_holder_check(&key);
            }
        }
        if self.remeasure_at.take_if(|time| *time <= self.now).is_some() {
            for key in self.quota.waiting() {
                self.jobs.queue_admission(key);
            }
        }
    }

    fn set_providers(&mut self, providers: Changed<view::DnsProvider>, delta: &mut ModelChanges) {
        let restored_before = self.restored_providers.clone();
        for (key, provider) in providers {
            delta.providers_changed |= self.providers.set(&key.name, provider.as_deref());
            self.restored_providers.remove(&key.name);
            if let Some(provider) = provider
                && let Some(holders) = Holders::restored(&provider.meta, self.now)
            {
                let grace_ends = end_of_restore_grace(provider.meta.created);
                self.restored_providers.insert(key.name, RestoredProvider { grace_ends, holders });
            }
        }
        self.restored_providers.retain(|_, restored| self.now < restored.grace_ends);
        if delta.providers_changed || self.restored_providers != restored_before {
            for key in self.bindings.keys() {
                self.jobs.queue_holder_check(key);
            }
            delta.conflicts_changed_at.extend(restored_before.into_keys());
        }
    }

    /// The binding stays in the model until its job has dropped all its names.
    fn remove_binding(&mut self, key: &ObjectKey) {
        if let Some(binding) = self.bindings.get_mut(key) {
            binding.is_gone = true;
            self.jobs.queue_all_names(key);
            self.index_services(key);
        }
    }

    fn set_binding(&mut self, key: &ObjectKey, new: Arc<CachedBinding>) {
        let is_new = !self.bindings.contains_key(key);
        let binding = self.bindings.entry(key.clone()).or_insert_with(|| Binding::new(new.clone()));
        let old = std::mem::replace(&mut binding.object, new.clone());
        let is_recreated = std::mem::take(&mut binding.is_gone) || old.meta.uid != new.meta.uid;
        let (spec_changed, status_changed) = (old.spec != new.spec, old.status != new.status);

        // The old spec stays in force until the new one is admitted.
        if spec_changed && binding.is_admitted {
            binding.is_admitted = false;
            binding.last_admitted_spec = old.readable_spec().cloned().map(Box::new);
        }
        if old.meta.uid != new.meta.uid && !old.meta.deleting {
            binding.predecessor.get_or_insert_with(|| old.clone());
        }
        if status_is_current(&new) {
            binding.predecessor = None;
        }
        if is_new || is_recreated {
            binding.may_be_restored = new.status.record_count == 0 && self.now < end_of_restore_grace(new.meta.created);
        }
        let restored_holders = Holders::restored(&new.meta, self.now).map(Box::new);
        if restored_holders.is_some() {
            self.grace_timers.insert((end_of_restore_grace(new.meta.created), key.clone()));
        }
        let restored_holders_changed = binding.restored_holders != restored_holders;
        binding.restored_holders = restored_holders;

        // Where a limit is exceeded, a replica that does not lead takes the leader's decision from the status.
        let is_rejected = binding.rejection.is_some() || recorded_rejection(&new).is_some();
        let follows_leader = !self.is_leader && status_is_current(&new) && is_rejected && status_changed;
        // The status says who holds a name, which matters only where several bindings want the name.
        let is_contested = |key: &RecordKey| self.candidates.get(key).is_some_and(|all| all.entries.len() > 1);
        let precedence_fields = |object: &CachedBinding| {
            let sharing = object.readable_spec().map(|spec| (spec.shared, spec.share_group.clone(), spec.suspend));
            (object.meta.deleting, sharing)
        };
        // Among several providers of a zone, the choice depends on where the binding holds its names.
        let routing_changed = self.providers.have_choices()
            && (old.status.held_names != new.status.held_names
                || old.status.displaced_names != new.status.displaced_names
                || children::is_from_external_dns(&old) != children::is_from_external_dns(&new));
        if is_new {
            self.jobs.queue_all_names(key);
        } else if is_recreated
            || restored_holders_changed
            || follows_leader
            || precedence_fields(&old) != precedence_fields(&new)
            || (status_changed && binding.record_keys().any(is_contested))
        {
            self.jobs.queue_holder_check(key);
        } else if spec_changed || routing_changed || (binding.is_suspended() && status_changed) {
            self.jobs.queue_all_names(key);
        } else {
            return;
        }
        if is_new || follows_leader {
            self.load_admission_from_status(key);
            self.update_node_group(key);
        }
        self.index_services(key);
    }

    /// Makes the binding a user of the objects that its present spec and its spec in force name.
    fn index_services(&mut self, key: &ObjectKey) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let present_spec = if binding.is_gone { None } else { binding.object.readable_spec() };
        let specs = binding.spec().into_iter().chain(present_spec);
        let sources: BTreeSet<_> = specs.filter_map(|spec| source_key(key, spec)).collect();
        let old_sources = std::mem::replace(&mut binding.sources, sources.into_iter().collect());
        self.services.replace_uses(key, &old_sources, &binding.sources);
    }

    /// A namespace's labels decide which providers its bindings may use.
    fn set_namespace(&mut self, name: Arc<str>, namespace: Option<Arc<Namespace>>) {
        let from_namespace = self.bindings.range(ObjectKey::new(name.clone(), "")..).map(|(key, _)| key);
        for key in from_namespace.take_while(|key| key.namespace == name) {
            self.jobs.queue_all_names(key);
        }
        match namespace {
            Some(namespace) => self.namespaces.insert(name, namespace),
            None => self.namespaces.remove(&name),
        };
    }

    fn set_node(&mut self, name: &Arc<str>, node: Option<Arc<view::Node>>) {
        self.nodes.set(name, node, |key, none_ready_changed| {
            let Some(spec) = self.bindings.get(key).and_then(Binding::spec) else { return };
            if chosen_addresses(spec) == Some(ServiceAddresses::EndpointNodes) {
                return self.jobs.queue_all_names(key);
            }
            // Otherwise only a NodePort Service is reached at the addresses of nodes.
            if let Some(service) = source_key(key, spec)
                && !matches!(self.services.exposure(&service), Some(Exposure::NodePort { .. }))
            {
                return;
            }
            let job = self.jobs.queue(key);
            job.plain_names = true;
            job.all_names |= none_ready_changed;
            if !job.all_names && spec.names.iter().any(|spec_name| is_template(spec_name)) {
                job.members.insert(name.clone());
            }
        });
    }
}
