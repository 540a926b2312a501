//! Writes one DNSEndpoint object for each name, for external-dns to publish. The name's DnsBinding owns the object.

mod config;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::Patch;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::{Change, DesiredRecords, Error, Listing, Planned, Provider, Setup, Verb};
use crate::{
    api::{DnsEndpointProvider, reasons::dns::DnsReason},
    controller::writer::Writer,
    dns::{
        endpoint::{self, Endpoint, KIND as DNS_ENDPOINT, PROVIDER_LABEL, Spec},
        hash::stable_hash,
        name::Name,
    },
    k8s::{
        cache::{Cache, Scope, Subscription, ViewOf},
        error::ApiError,
        key::ObjectKey,
        kind::{self, Untyped},
        owner::{self, Identity},
        view::Meta,
    },
    util::multimap::MultiMap,
};

const NAME_ANNOTATION: &str = "moorline.dev/dns-name";

/// A DNSEndpoint in the cache.
#[derive(PartialEq, Deserialize)]
struct CachedObject {
    metadata: Meta,
    #[serde(default)]
    spec: Spec,
}

impl ViewOf<Untyped> for CachedObject {}

/// The parts of a DNSEndpoint that Moorline sets.
#[derive(Clone, PartialEq)]
pub struct Object {
    key: ObjectKey,
    /// The name and UID of the DnsBinding that owns the object.
    owner: Option<(String, String)>,
    spec: Spec,
}

/// A name has several objects only while it moves between namespaces.
type Held = Vec<Object>;

pub struct DnsEndpoint {
    cache: Cache<CachedObject>,
    by_name: Arc<Mutex<MultiMap<Name, ObjectKey>>>,
    edits: mpsc::UnboundedReceiver<Name>,
    writer: Option<Writer>,
    /// The value of [`PROVIDER_LABEL`].
    label: String,
    srv_final_dot: bool,
    subscription: Arc<Subscription>,
}

impl CachedObject {
    fn name(&self) -> Option<Name> {
        Name::parse(self.metadata.annotations.get(NAME_ANNOTATION)?).ok()
    }
}

fn object_name(label: &str, name: &Name) -> String {
    format!("moorline-{:016x}", stable_hash(format!("{label}/{name}")))
}

impl DnsEndpoint {
    pub fn new(spec: &DnsEndpointProvider, setup: &Setup) -> Self {
        let label = format!("{:016x}", stable_hash(&*setup.provider.name));
        let scope = Scope::all(&DNS_ENDPOINT).with_labels(&format!("{PROVIDER_LABEL}={label}"));
        let cache = setup.cache_factory.cache::<CachedObject, _>(scope);
        let by_name = Arc::<Mutex<MultiMap<_, _>>>::default();
        let (sender, edits) = mpsc::unbounded_channel();
        let (index, own_label) = (by_name.clone(), label.clone());
        let subscription = cache.subscribe(move |change| {
            // A user's copy of one of our objects has our label too, but not the object name that we would give it.
            let own_name = |cached: Option<&Arc<CachedObject>>| {
                cached?.name().filter(|name| *change.key.name == object_name(&own_label, name))
            };
            if let Some(name) = own_name(change.old) {
                index.lock().remove(&name, change.key);
                let _ = sender.send(name);
            }
            if let Some(name) = own_name(change.new) {
                index.lock().insert(name.clone(), change.key.clone());
                let _ = sender.send(name);
            }
        });
        let (writer, srv_final_dot) = (setup.writer.clone(), spec.srv_final_dot);
        Self { cache, by_name, edits, writer, label, srv_final_dot, subscription: Arc::new(subscription) }
    }

    fn held(&self, name: &Name) -> Held {
        let keys: Vec<_> = self.by_name.lock().get(name).cloned().collect();
        let object = |cached: Arc<CachedObject>| {
            let controller = cached.metadata.controller.clone().filter(|c| c.name_if(&kind::DNS_BINDING).is_some());
            let owner = controller.map(|controller| (controller.name, controller.uid));
            Object { key: cached.metadata.key.clone(), owner, spec: cached.spec.clone() }
        };
        keys.iter().filter_map(|key| self.cache.get(key)).map(object).collect()
    }

    fn names(&self) -> Vec<Name> {
        let cached = self.cache.all();
        cached.iter().filter_map(|cached| cached.name()).collect()
    }

    fn writer(&self) -> Result<&Writer, ApiError> {
        self.writer.as_ref().ok_or(ApiError::NotLeader)
    }

    async fn write(&self, name: &Name, Object { key, owner, spec }: &Object) -> Result<(), ApiError> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Manifest<'a> {
            api_version: &'a str,
            kind: &'a str,
            metadata: ObjectMeta,
            spec: &'a Spec,
        }
        let mut metadata = match owner {
            Some((name, uid)) => {
                Identity { kind: &kind::DNS_BINDING, namespace: key.namespace(), name, uid }.child(key)
            }
            None => owner::labelled(key),
        };
        metadata.labels.get_or_insert_default().insert(PROVIDER_LABEL.into(), self.label.clone());
        metadata.annotations = Some([(NAME_ANNOTATION.into(), name.to_string())].into());
        let manifest = Manifest { api_version: &DNS_ENDPOINT.api_version, kind: &DNS_ENDPOINT.name, metadata, spec };
        self.writer()?.patch(&self.cache, key, &Patch::Apply(&manifest)).await
    }
}

impl Provider for DnsEndpoint {
    type Held = Held;

    /// The reader shares the cache. Edits are reported only to the original.
    fn reader(&self) -> Self {
        Self {
            cache: self.cache.clone(),
            by_name: self.by_name.clone(),
            edits: mpsc::unbounded_channel().1,
            writer: None,
            label: self.label.clone(),
            srv_final_dot: self.srv_final_dot,
            subscription: self.subscription.clone(),
        }
    }

    async fn check(&mut self) -> Result<(), Error> {
        let mut last_error = self.cache.last_error();
        tokio::select! {
            biased;
            Ok(error) = last_error.wait_for(Option::is_some) => error.clone().map_or(Ok(()), |error| Err(error.into())),
            () = self.cache.synced() => Ok(()),
        }
    }

    async fn list(&mut self, wanted: &[Name]) -> Result<Listing<Held>, Error> {
        let names = self.names().into_iter().chain(wanted.iter().cloned());
        let held = names.map(|name| (name.clone(), self.held(&name))).collect();
        Ok(Listing::complete(held))
    }

    async fn get(&mut self, name: &Name) -> Result<Held, Error> {
        Ok(self.held(name))
    }

    fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        let Some(DesiredRecords { records, holder, holder_uid, .. }) = wanted else {
            return Ok((!held.is_empty()).then_some((Verb::Delete, Vec::new())));
        };
        let endpoints = records.sets().map(|(type_, values)| {
            let targets = values.iter().map(|value| endpoint::target(value, self.srv_final_dot));
            Endpoint::new(name, type_, records.ttl, targets.collect())
        });
        let new = vec![Object {
            key: ObjectKey::new(holder.namespace.clone(), object_name(&self.label, name)),
            owner: (!holder_uid.is_empty()).then(|| (holder.name.to_string(), holder_uid.to_string())),
            spec: Spec { endpoints: endpoints.collect() },
        }];
        Ok((new != *held).then_some((if held.is_empty() { Verb::Create } else { Verb::Change }, new)))
    }

    fn describe(_: &Name, held: &Held) -> Vec<String> {
        let mut lines = Vec::new();
        for Endpoint { dns_name, record_type, record_ttl, targets, .. } in held.iter().flat_map(|o| &o.spec.endpoints) {
            lines.extend(targets.iter().map(|target| format!("{dns_name} {record_ttl} {record_type} {target}")));
        }
        lines
    }

    fn request_share(_: &Change<Held>) -> f64 {
        1.0
    }

    async fn apply(&mut self, changes: &mut [Change<Held>]) -> Result<(), Error> {
        for Change { name, old, new, .. } in &*changes {
            for object in new {
                self.write(name, object).await?;
            }
            let obsolete = old.iter().filter(|old| new.iter().all(|new| new.key != old.key));
            for cached in obsolete.filter_map(|old| self.cache.get(&old.key)).collect::<Vec<_>>() {
                self.writer()?.delete(&DNS_ENDPOINT, &cached.metadata).await?;
            }
        }
        Ok(())
    }

    async fn edited(&mut self) -> Name {
        match self.edits.recv().await {
            Some(name) => name,
            None => std::future::pending().await,
        }
    }

    /// Removes the owner references, so that the garbage collector does not delete the objects with their bindings.
    async fn keep(&mut self) -> Result<(), Error> {
        match self.check().await {
            // Without the CRD there are no objects to keep.
            Err(Error::Down(error)) if error.reason == DnsReason::ZoneRefused => return Ok(()),
            checked => checked?,
        }
        for name in self.names() {
            for object in self.held(&name).into_iter().filter(|object| object.owner.is_some()) {
                self.write(&name, &Object { owner: None, ..object }).await?;
            }
        }
        Ok(())
    }
}
