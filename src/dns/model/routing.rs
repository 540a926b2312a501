//! Chooses the provider that a binding's name is published to.

use std::{cmp::Reverse, sync::Arc};

use super::{Binding, Model, ProviderConfig, providers::DEFAULT_PROVIDER};
use crate::{
    api::{DnsBindingSpec, reasons::dns::DnsReason},
    dns::{
        name::{self, Name},
        records::ProviderError,
        sources::children,
    },
    k8s::selector::Labels,
};

/// What the choice depends on, other than the name.
pub struct RouteRequest<'a> {
    model: &'a Model,
    binding: &'a Binding,
    spec: &'a DnsBindingSpec,
    /// The binding was generated for external-dns's annotations, so the providers' `sources` apply to it.
    is_filtered: bool,
}

/// Why a binding's name should stay with a provider, strongest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    /// The name left the provider only because the provider was deleted.
    Displaced,
    Held,
    None,
}

fn no_provider(message: impl Into<String>) -> ProviderError {
    ProviderError::new(DnsReason::NoProvider, message)
}

fn labels_of<'a>(model: &'a Model, namespace: &str) -> &'a Labels {
    static NO_LABELS: Labels = Labels::new();
    model.namespaces.get(namespace).map_or(&NO_LABELS, |namespace| &namespace.metadata.labels)
}

/// Checks that the provider's policy lets the namespace use the name.
pub fn check_allowed(
    model: &Model,
    namespace: &str,
    provider: &ProviderConfig,
    name: &Name,
) -> Result<(), ProviderError> {
    provider.admit(name, namespace, labels_of(model, namespace))
}

impl<'a> RouteRequest<'a> {
    pub fn new(model: &'a Model, binding: &'a Binding, spec: &'a DnsBindingSpec) -> Self {
        Self { model, binding, spec, is_filtered: children::is_from_external_dns(&binding.object) }
    }

    /// `spec_name` is the name or template of the spec that gives `name`.
    pub fn route(&self, name: &Name, spec_name: &str) -> Result<&'a Arc<ProviderConfig>, ProviderError> {
        match self.spec.provider.as_deref().map_or("", str::trim) {
            "" => {
                let message = "No DnsProvider has a zone for this name. Add one, or fix the name.";
                self.by_zone(name, spec_name).ok_or_else(|| no_provider(message))
            }
            requested => self.by_name(name, requested),
        }
    }

    /// The provider with the longest zone that contains `name`. A provider in dry run comes last, so that creating it
    /// takes no name from another.
    fn by_zone(&self, name: &Name, spec_name: &str) -> Option<&'a Arc<ProviderConfig>> {
        let providers = self.model.providers.iter().filter(|provider| self.may_use(provider, name, spec_name));
        let with_zone: Vec<_> =
            providers.filter_map(|provider| Some((provider, name.zone_among(&provider.zones)?))).collect();
        if let [(only, _)] = with_zone[..] {
            return Some(only);
        }
        let labels = labels_of(self.model, &self.binding.object.meta.key.namespace);
        let best = with_zone.into_iter().min_by_key(|(provider, zone)| {
            // `allowedNames` does not count, or narrowing it in an inside view would move names to the public one.
            let refuses = !provider.serves_namespace(labels);
            let is_default = *provider.name == *DEFAULT_PROVIDER;
            let fit = (provider.spec.dry_run, Reverse(zone.len()), provider.deleting, is_default, refuses);
            (fit, Reverse(provider.priority()), self.tie(provider, spec_name), provider.created)
        });
        best.map(|(provider, _)| provider)
    }

    fn may_use(&self, provider: &ProviderConfig, name: &Name, spec_name: &str) -> bool {
        if name.zone_among(&provider.zones).is_none() || self.shadowing(provider, name).is_some() {
            return false;
        }
        // A provider with `sources` gets a generated binding of its own for each object that matches. When `sources`
        // is added, the names that it holds stay until that binding exists and this one skips the provider.
        let awaits_own_binding = self.is_filtered && provider.sources.is_some();
        let is_skipped = self.spec.skip_providers.iter().any(|skipped| skipped.trim() == &*provider.name);
        !is_skipped && (!awaits_own_binding || self.is_held_at(provider, spec_name))
    }

    pub fn is_held_at(&self, provider: &ProviderConfig, spec_name: &str) -> bool {
        self.tie(provider, spec_name) == Tie::Held
    }

    /// The other provider from whose records the built-in server answers for the name, if there is one.
    fn shadowing(&self, provider: &ProviderConfig, name: &Name) -> Option<&'a Arc<ProviderConfig>> {
        let serving = provider.is_served().then(|| self.model.providers.serving(name))??;
        (serving.name != provider.name).then_some(serving)
    }

    fn tie(&self, provider: &ProviderConfig, spec_name: &str) -> Tie {
        let entry = format!("{}/{}", provider.name, name::normalized(spec_name).unwrap_or_default());
        let status = self.binding.effective_status();
        if status.displaced_names.contains(&entry) {
            Tie::Displaced
        } else if status.held_names.contains(&entry) {
            Tie::Held
        } else {
            Tie::None
        }
    }

    fn by_name(&self, name: &Name, requested: &str) -> Result<&'a Arc<ProviderConfig>, ProviderError> {
        let Some(provider) = self.model.providers.get(requested) else {
            let remedy = "Create it, or fix spec.provider.";
            return Err(no_provider(format!("DnsProvider {requested} does not exist or is invalid. {remedy}")));
        };
        if name.zone_among(&provider.zones).is_none() {
            let remedy = "Add the zone, or fix the name.";
            return Err(no_provider(format!("DnsProvider {requested} has no zone for this name. {remedy}")));
        }
        if let Some(ProviderConfig { name: other, .. }) = self.shadowing(provider, name).map(Arc::as_ref) {
            let message = format!("The built-in server answers for this name from {other}. Use that provider.");
            return Err(no_provider(message));
        }
        Ok(provider)
    }
}
