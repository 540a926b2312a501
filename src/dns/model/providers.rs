//! The DnsProviders that the model knows, and which of them a name is routed to.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use super::seniority;
pub use crate::dns::providers::{ProviderConfig, type_name};
use crate::{
    api::{BuiltinProvider, DnsProviderSpec, reasons::dns::DnsReason},
    dns::{name::Name, records::ProviderError},
    k8s::view,
};

/// The provider of the built-in server's default zone, which needs no DnsProvider. No object can have this name.
pub const DEFAULT_PROVIDER: &str = "(built-in)";

impl ProviderConfig {
    /// The error is a message for the `Ready` condition.
    pub fn of(object: &view::DnsProvider) -> Result<Self, String> {
        let mut provider = Self::parse(object.meta.key.name.clone(), object.spec.clone()?)?;
        provider.uid = object.meta.uid.clone();
        provider.created = seniority::first_created(&object.meta);
        provider.deleting = object.meta.deleting;
        Ok(provider)
    }
}

#[derive(Default)]
pub struct Providers(BTreeMap<Arc<str>, Arc<ProviderConfig>>);

impl Providers {
    pub fn get(&self, name: &str) -> Option<&Arc<ProviderConfig>> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<ProviderConfig>> {
        self.0.values()
    }

    /// Returns whether anything changed. A provider whose spec cannot be parsed keeps its last good spec.
    pub fn set(&mut self, name: &Arc<str>, object: Option<&view::DnsProvider>) -> bool {
        match object.map(ProviderConfig::of) {
            Some(Ok(provider)) => self.insert(provider),
            Some(Err(_)) if object.is_some_and(|object| !object.meta.deleting) => false,
            _ => self.0.remove(name).is_some(),
        }
    }

    /// Returns whether anything changed.
    pub fn set_default_zone(&mut self, zone: &str) -> bool {
        let builtin = Some(BuiltinProvider::default());
        let spec = DnsProviderSpec { zones: vec![zone.into()], builtin, ..DnsProviderSpec::default() };
        ProviderConfig::parse(DEFAULT_PROVIDER.into(), spec).is_ok_and(|provider| self.insert(provider))
    }

    fn insert(&mut self, mut provider: ProviderConfig) -> bool {
        if let Some(previous) = self.get(&provider.name) {
            if previous.is_same(&provider) {
                return false;
            }
            let earlier_zones = previous.zones.iter().chain(&previous.former_zones);
            provider.former_zones = earlier_zones.filter(|zone| !provider.zones.contains(zone)).cloned().collect();
        }
        self.0.insert(provider.name.clone(), Arc::new(provider));
        true
    }

    /// The provider with the longest zone that contains `name`. A tie goes to a provider that is not being deleted,
    /// and then to the oldest. A provider in dry run comes last, so that creating it takes no name from another.
    fn best(&self, name: &Name, is_eligible: impl Fn(&ProviderConfig) -> bool) -> Option<&Arc<ProviderConfig>> {
        self.iter()
            .filter(|provider| is_eligible(provider))
            .filter_map(|provider| Some((provider, name.zone_among(&provider.zones)?)))
            .min_by_key(|(provider, zone)| {
                (provider.spec.dry_run, Reverse(zone.len()), provider.deleting, provider.created)
            })
            .map(|(provider, _)| provider)
    }

    /// Whether another DnsProvider has a zone in common with the named one, in which case their ages matter.
    pub fn shares_a_zone(&self, name: &str) -> bool {
        let Some(provider) = self.get(name) else { return false };
        let mut others = self.iter().filter(|other| *other.name != *name && *other.name != *DEFAULT_PROVIDER);
        others.any(|other| other.zones.iter().any(|zone| provider.zones.contains(zone)))
    }

    /// The provider whose records the built-in server uses to answer for `name`.
    pub fn serving(&self, name: &Name) -> Option<&Arc<ProviderConfig>> {
        self.best(name, is_served)
    }

    /// The provider that `name` is published to. `requested` is the binding's `spec.provider`.
    pub fn route(&self, name: &Name, requested: Option<&str>) -> Result<&Arc<ProviderConfig>, ProviderError> {
        let no_provider = |message: String| ProviderError::new(DnsReason::NoProvider, message);
        let requested = requested.unwrap_or_default().trim();
        if requested.is_empty() {
            let message = "No DnsProvider has a zone for this name. Add one, or fix the name.";
            return self.best(name, |_| true).ok_or_else(|| no_provider(message.into()));
        }
        let Some(provider) = self.get(requested) else {
            let remedy = "Create it, or fix spec.provider.";
            return Err(no_provider(format!("DnsProvider {requested} does not exist or is invalid. {remedy}")));
        };
        if name.zone_among(&provider.zones).is_none() {
            let remedy = "Add the zone, or fix the name.";
            return Err(no_provider(format!("DnsProvider {requested} has no zone for this name. {remedy}")));
        }
        if is_served(provider)
            && let Some(ProviderConfig { name: other, .. }) = self.serving(name).map(Arc::as_ref)
            && *other != provider.name
        {
            let message = format!("The built-in server answers for this name from {other}. Use that provider.");
            return Err(no_provider(message));
        }
        Ok(provider)
    }
}

fn is_served(provider: &ProviderConfig) -> bool {
    provider.is_builtin() && !provider.spec.dry_run
}
