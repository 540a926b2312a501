//! Services with their EndpointSlices, Ingresses and Gateways, indexed by the bindings that use them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{
    api::{DnsBindingSpec, DnsSource, ServiceAddresses},
    dns::views::{EndpointSlice, Exposure, Service},
    k8s::key::ObjectKey,
    util::multimap::MultiMap,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SourceKind {
    Service,
    Ingress,
    Gateway,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceKey {
    pub kind: SourceKind,
    pub object: ObjectKey,
}

/// The object that is the source of a binding's spec, if any.
pub fn source_key(binding: &ObjectKey, spec: &DnsBindingSpec) -> Option<SourceKey> {
    let (kind, name) = match &spec.source {
        DnsSource { service: Some(service), .. } => (SourceKind::Service, &service.name),
        DnsSource { ingress: Some(ingress), .. } => (SourceKind::Ingress, &ingress.name),
        DnsSource { gateway: Some(gateway), .. } => (SourceKind::Gateway, &gateway.name),
        _ => return None,
    };
    Some(SourceKey { kind, object: ObjectKey::new(binding.namespace.clone(), name.trim()) })
}

/// `None` unless the spec chooses other addresses than its Service's type implies.
pub fn chosen_addresses(spec: &DnsBindingSpec) -> Option<ServiceAddresses> {
    spec.source.service.as_ref()?.addresses
}

#[derive(Default)]
pub struct ServiceIndex {
    services: HashMap<SourceKey, Arc<Service>>,
    /// By Service, and then by the slice's own name.
    slices: HashMap<ObjectKey, BTreeMap<Arc<str>, Arc<EndpointSlice>>>,
    service_of_slice: HashMap<ObjectKey, ObjectKey>,
    /// The bindings that use each object.
    users: MultiMap<SourceKey, ObjectKey>,
}

impl ServiceIndex {
    pub fn get(&self, source: &SourceKey) -> Option<&Service> {
        self.services.get(source).map(Arc::as_ref)
    }

    pub fn exposure(&self, source: &SourceKey) -> Option<&Exposure> {
        Some(&self.get(source)?.exposure)
    }

    pub fn slices(&self, source: &SourceKey) -> impl Iterator<Item = &EndpointSlice> + use<'_> {
        let slices = self.slices.get(&source.object).filter(|_| source.kind == SourceKind::Service);
        slices.into_iter().flat_map(|slices| slices.values().map(Arc::as_ref))
    }

    /// Whether the addresses of a spec with this source depend on EndpointSlices.
    pub fn uses_endpoints(&self, source: &SourceKey, spec: &DnsBindingSpec) -> bool {
        match chosen_addresses(spec) {
            Some(addresses) => addresses != ServiceAddresses::ExternalIPs,
            None => self.exposure(source).is_some_and(Exposure::uses_endpoints),
        }
    }

    /// Whether the spec's source, or an EndpointSlice that its addresses depend on, is cached only as a stub.
    pub fn has_stub(&self, binding: &ObjectKey, spec: &DnsBindingSpec) -> bool {
        let Some(source) = source_key(binding, spec) else { return false };
        self.exposure(&source) == Some(&Exposure::Stub)
            || (self.uses_endpoints(&source, spec) && self.slices(&source).any(|slice| slice.is_stub))
    }

    pub fn replace_uses(&mut self, binding: &ObjectKey, old_sources: &[SourceKey], new_sources: &[SourceKey]) {
        for source in old_sources {
            self.users.remove(source, binding);
        }
        for source in new_sources {
            self.users.insert(source.clone(), binding.clone());
        }
    }

    pub fn users(&self, source: &SourceKey) -> impl Iterator<Item = &ObjectKey> + use<'_> {
        self.users.get(source)
    }

    /// Calls `affected` for each binding that uses the object.
    pub fn set(&mut self, key: SourceKey, service: Option<Arc<Service>>, affected: impl FnMut(&ObjectKey)) {
        self.users.get(&key).for_each(affected);
        match service {
            Some(service) => self.services.insert(key, service),
            None => self.services.remove(&key),
        };
    }

    /// The pods whose own records a new version of a slice may change. `None` if it may change those of any pod.
    pub fn changed_pods(&self, key: &ObjectKey, new: Option<&EndpointSlice>) -> Option<Vec<Arc<str>>> {
        let (old, new) = (self.slices.get(self.service_of_slice.get(key)?)?.get(&key.name)?, new?);
        if old.is_stub || new.is_stub || old.service != new.service || old.ports != new.ports {
            return None;
        }
        Some(old.members.iter().chain(&new.members).map(|member| member.name.clone()).collect())
    }

    /// Returns the Services that the slice belonged to and belongs to.
    pub fn set_slice(&mut self, key: ObjectKey, slice: Option<Arc<EndpointSlice>>) -> Vec<SourceKey> {
        let mut services = Vec::new();
        if let Some(service) = self.service_of_slice.remove(&key) {
            if let Some(slices) = self.slices.get_mut(&service) {
                slices.remove(&key.name);
                if slices.is_empty() {
                    self.slices.remove(&service);
                }
            }
            services.push(service);
        }
        if let Some(slice) = slice {
            let service = ObjectKey::new(key.namespace.clone(), slice.service.clone());
            self.slices.entry(service.clone()).or_default().insert(key.name.clone(), slice);
            self.service_of_slice.insert(key, service.clone());
            services.push(service);
        }
        services.into_iter().map(|object| SourceKey { kind: SourceKind::Service, object }).collect()
    }
}
