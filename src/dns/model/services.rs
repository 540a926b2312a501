//! Services and their EndpointSlices, indexed by the bindings that use them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{
    api::DnsBindingSpec,
    dns::views::{EndpointSlice, Exposure, Service},
    k8s::key::ObjectKey,
    util::multimap::MultiMap,
};

/// The Service that is the source of a binding's spec, if any.
pub fn service_key(binding: &ObjectKey, spec: &DnsBindingSpec) -> Option<ObjectKey> {
    Some(ObjectKey::new(binding.namespace.clone(), spec.source.service.as_ref()?.name.trim()))
}

#[derive(Default)]
pub struct ServiceIndex {
    services: HashMap<ObjectKey, Arc<Service>>,
    /// By Service, and then by the slice's own name.
    slices: HashMap<ObjectKey, BTreeMap<Arc<str>, Arc<EndpointSlice>>>,
    service_of_slice: HashMap<ObjectKey, ObjectKey>,
    /// The bindings that use each Service.
    users: MultiMap<ObjectKey, ObjectKey>,
}

impl ServiceIndex {
    pub fn get(&self, service: &ObjectKey) -> Option<&Service> {
        self.services.get(service).map(Arc::as_ref)
    }

    pub fn exposure(&self, service: &ObjectKey) -> Option<&Exposure> {
        Some(&self.get(service)?.exposure)
    }

    pub fn slices(&self, service: &ObjectKey) -> impl Iterator<Item = &EndpointSlice> + use<'_> {
        self.slices.get(service).into_iter().flat_map(|slices| slices.values().map(Arc::as_ref))
    }

    /// Whether the Service, or an EndpointSlice that its addresses depend on, is cached only as a stub.
    pub fn has_stub(&self, service: &ObjectKey) -> bool {
        self.exposure(service).is_some_and(|exposure| {
            *exposure == Exposure::Stub
                || (exposure.uses_endpoints() && self.slices(service).any(|slice| slice.is_stub))
        })
    }

    pub fn replace_uses(&mut self, binding: &ObjectKey, old_services: &[ObjectKey], new_services: &[ObjectKey]) {
        for service in old_services {
            self.users.remove(service, binding);
        }
        for service in new_services {
            self.users.insert(service.clone(), binding.clone());
        }
    }

    /// Calls `affected` for each binding that uses the Service.
    pub fn set_service(&mut self, key: ObjectKey, service: Option<Arc<Service>>, affected: impl FnMut(&ObjectKey)) {
        self.users.get(&key).for_each(affected);
        match service {
            Some(service) => self.services.insert(key, service),
            None => self.services.remove(&key),
        };
    }

    /// Calls `affected` for each binding whose addresses depend on the slice.
    pub fn set_slice(
        &mut self,
        key: ObjectKey,
        slice: Option<Arc<EndpointSlice>>,
        mut affected: impl FnMut(&ObjectKey),
    ) {
        if let Some(service) = self.service_of_slice.remove(&key) {
            self.users_of_endpoints(&service).for_each(&mut affected);
            if let Some(slices) = self.slices.get_mut(&service) {
                slices.remove(&key.name);
                if slices.is_empty() {
                    self.slices.remove(&service);
                }
            }
        }
        if let Some(slice) = slice {
            let service = ObjectKey::new(key.namespace.clone(), slice.service.clone());
            self.users_of_endpoints(&service).for_each(&mut affected);
            self.slices.entry(service.clone()).or_default().insert(key.name.clone(), slice);
            self.service_of_slice.insert(key, service);
        }
    }

    fn users_of_endpoints(&self, service: &ObjectKey) -> impl Iterator<Item = &ObjectKey> {
        let uses_endpoints = self.exposure(service).is_some_and(Exposure::uses_endpoints);
        uses_endpoints.then(|| self.users.get(service)).into_iter().flatten()
    }
}
