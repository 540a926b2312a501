//! The DnsProviders that the model knows.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use super::seniority;
pub use crate::dns::providers::{DEFAULT_PROVIDER, ProviderConfig, type_name};
use crate::{
    api::{BuiltinProvider, DnsProviderSpec},
    dns::name::Name,
    k8s::view,
};

impl ProviderConfig {
    /// The error is a message for the `Ready` condition.
    pub fn of(object: &view::DnsProvider) -> Result<Self, String> {
        let mut provider = Self::parse(object.meta.key.name.clone(), object.spec.clone()?)?;
        provider.uid = object.meta.uid.clone();
        provider.created = seniority::first_created(&object.meta);
        provider.deleting = object.meta.deleting;
        provider.add_former_zones(object.status.managed_zones.iter().filter_map(|zone| Name::parse(zone).ok()));
        Ok(provider)
    }
}

#[derive(Default)]
pub struct Providers {
    by_name: BTreeMap<Arc<str>, Arc<ProviderConfig>>,
    /// Whether the provider that a name goes to can depend on more than the name. Every binding's event asks this.
    have_choices: OnceLock<bool>,
}

impl Providers {
    pub fn get(&self, name: &str) -> Option<&Arc<ProviderConfig>> {
        self.by_name.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<ProviderConfig>> {
        self.by_name.values()
    }

    /// Returns whether anything changed. A provider whose spec cannot be parsed keeps its last good spec.
    pub fn set(&mut self, name: &Arc<str>, object: Option<&view::DnsProvider>) -> bool {
        self.have_choices.take();
        match object.map(ProviderConfig::of) {
            Some(Ok(provider)) => self.insert(provider),
            Some(Err(_)) if object.is_some_and(|object| !object.meta.deleting) => false,
            _ => self.by_name.remove(name).is_some(),
        }
    }

    /// Returns whether anything changed.
    pub fn set_default_zone(&mut self, zone: &str) -> bool {
        self.have_choices.take();
        let builtin = Some(BuiltinProvider::default());
        let spec = DnsProviderSpec { zones: vec![zone.into()], builtin, ..DnsProviderSpec::default() };
        ProviderConfig::parse(DEFAULT_PROVIDER.into(), spec).is_ok_and(|provider| self.insert(provider))
    }

    fn insert(&mut self, mut provider: ProviderConfig) -> bool {
        if let Some(previous) = self.get(&provider.name) {
            if **previous == provider {
                return false;
            }
            provider.add_former_zones(previous.zones.iter().chain(&previous.former_zones).cloned());
        }
        self.by_name.insert(provider.name.clone(), Arc::new(provider));
        true
    }

    pub fn have_choices(&self) -> bool {
        let has_rival =
            |provider: &Arc<ProviderConfig>| provider.sources.is_some() || self.shares_a_zone(&provider.name);
        *self.have_choices.get_or_init(|| self.iter().any(has_rival))
    }

    /// Whether another DnsProvider has a zone in common with the named one, in which case their ages matter.
    pub fn shares_a_zone(&self, name: &str) -> bool {
        let Some(provider) = self.get(name) else { return false };
        let mut others = self.iter().filter(|other| *other.name != *name && *other.name != *DEFAULT_PROVIDER);
        others.any(|other| other.zones.iter().any(|zone| provider.zones.contains(zone)))
    }

    /// The provider whose records the built-in server uses to answer for `name`.
    pub fn serving(&self, name: &Name) -> Option<&Arc<ProviderConfig>> {
        let served = self.iter().filter(|provider| provider.is_served());
        let with_zone = served.filter_map(|provider| Some((provider, name.zone_among(&provider.zones)?)));
        let best = with_zone.min_by_key(|(provider, zone)| {
            let is_default = *provider.name == *DEFAULT_PROVIDER;
            (Reverse(zone.len()), provider.deleting, is_default, Reverse(provider.priority()), provider.created)
        });
        best.map(|(provider, _)| provider)
    }
}
