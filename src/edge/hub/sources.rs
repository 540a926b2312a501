//! The caches that feed the graph. Each one starts when it is first needed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Hub,
    catalog::Table,
    needed::{Fetch, pods_of},
};
use crate::{
    controller::queue::backoff,
    daemon::health::Problem,
    edge::{
        budget::Budget,
        item::{Item, ORIGINAL_TOLERATIONS},
        object::{Id, keep_fields},
        resource::{self, CSI_DRIVER, RESOURCE_CLAIM, RUNTIME_CLASS, VOLUME_ATTACHMENT},
    },
    k8s::{
        cache::{Cache, Scope, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind::{ENDPOINT_SLICE, Kind, NAMESPACE, POD, SERVICE, SERVICE_CIDR},
    },
    util::jitter::jittered,
};

/// Every object of these kinds is cached. Of other kinds, only the objects that some node needs are.
fn fully_cached() -> [&'static Kind; 7] {
    [&NAMESPACE, &SERVICE, &ENDPOINT_SLICE, &SERVICE_CIDR, &CSI_DRIVER, &RUNTIME_CLASS, &VOLUME_ATTACHMENT]
}

/// Beyond this many objects at once, one list of the kind is cheaper than a request for each.
const MAX_SINGLE_FETCHES: usize = 64;
const CONCURRENT_FETCHES: usize = 8;
const STUB_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A cache whose objects flow into one table of the graph.
pub struct Source {
    pub cache: Cache<Item>,
    _subscription: Subscription,
    _refetching: AbortOnDropHandle<()>,
}

impl Source {
    pub fn start(
        hub: &Arc<Hub>,
        table: Table,
        kind: &Kind,
        scope: Scope,
        decode: impl Fn(&ObjectKey, &str) -> serde_json::Result<Option<Item>> + Send + Sync + 'static,
    ) -> Self {
        let cache = hub.operator.cache_factory.cache_with(scope, {
            let (hub, kind) = (hub.clone(), kind.clone());
            move |key, json| {
                let Some(item) = decode(key, json)? else { return Ok(None) };
                let replaced = hub.graph.lock().catalog.get(table, &Id::of(&kind, key)).cloned();
                Ok(Some(item.charge_to(&hub.budget, &kind, key, replaced.as_deref())))
            }
        });
        let stubs = watch::Sender::new(BTreeMap::new());
        let refetching = tokio::spawn(refetch_stubs(cache.clone(), hub.budget.clone(), stubs.subscribe()));
        let (hub, kind) = (hub.clone(), kind.clone());
        let subscription = cache.subscribe(move |change| {
            stubs.send_if_modified(|stubs| match change.new.and_then(|new| new.stub_bytes()) {
                Some(bytes) => stubs.insert(change.key.clone(), bytes).is_none(),
                None => stubs.remove(change.key).is_some(),
            });
            if hub.graph.lock().put(table, &Id::of(&kind, change.key), change.new.cloned()) {
                hub.wake_graph_builder.notify_one();
            }
        });
        Self { cache, _subscription: subscription, _refetching: AbortOnDropHandle::new(refetching) }
    }
}

/// Refetches each object that was over its namespace's limit, as soon as it fits. `stubs` has their sizes.
async fn refetch_stubs(cache: Cache<Item>, budget: Budget, mut stubs: watch::Receiver<BTreeMap<ObjectKey, usize>>) {
    while stubs.wait_for(|stubs| !stubs.is_empty()).await.is_ok() {
        tokio::time::sleep(STUB_RETRY_INTERVAL).await;
        let waiting = stubs.borrow().clone();
        for (key, bytes) in waiting {
            if budget.has_room(&key.namespace, bytes) && cache.refetch_one(&key).await.is_err() {
                break;
            }
        }
    }
}

/// Older clusters do not serve ServiceCIDRs or ResourceClaims, which is no error.
pub fn scope_of(kind: &Kind) -> Scope {
    let scope = Scope::all(kind);
    if [&SERVICE_CIDR, &RESOURCE_CLAIM].contains(&kind) { scope.optional() } else { scope }
}

pub struct Sources {
    hub: Arc<Hub>,
    main: HashMap<&'static Kind, Source>,
    backend_pods: Option<Source>,
    fetch_permits: Arc<Semaphore>,
    /// Futures for the graph builder to drive. Each returns the fetches that it has completed.
    pub new_tasks: Vec<BoxFuture<'static, Vec<Fetch>>>,
}

impl Sources {
    pub fn start(hub: Arc<Hub>) -> Self {
        let fetch_permits = Arc::new(Semaphore::new(CONCURRENT_FETCHES));
        let mut sources = Self { hub, main: HashMap::new(), backend_pods: None, fetch_permits, new_tasks: Vec::new() };
        for kind in fully_cached() {
            sources.cache(kind);
        }
        sources
    }

    /// Starts the cache of a kind, unless it is running.
    pub fn cache(&mut self, kind: &'static Kind) -> Cache<Item> {
        if let Some(source) = self.main.get(kind) {
            return source.cache.clone();
        }
        let hub = self.hub.clone();
        let source = Source::start(&self.hub, Table::Main, kind, scope_of(kind), move |key, json| {
            let is_needed = |id| hub.graph.lock().needed.contains(&id);
            let is_cached = if *kind == *POD {
                // A pod whose tolerations are still to be reverted is cached whatever its node.
                is_needed(pods_of(&node_of_pod(json)?)) || json.contains(ORIGINAL_TOLERATIONS)
            } else {
                fully_cached().contains(&kind) || is_needed(Id::of(kind, key))
            };
            is_cached.then(|| Item::decode(kind, json)).transpose()
        });
        let cache = source.cache.clone();
        self.wake_when_synced(cache.clone());
        self.main.insert(kind, source);
        cache
    }

    fn wake_when_synced(&mut self, cache: Cache<Item>) {
        self.new_tasks.push(async move { cache.synced().map(|()| Vec::new()).await }.boxed());
    }

    /// Starts or stops the cache behind `spec.services.backendPods`.
    pub fn watch_backend_pods(&mut self, is_needed: bool) {
        if is_needed && self.backend_pods.is_none() {
            self.hub.graph.lock().catalog.create_table(Table::BackendPods);
            let decode = |_: &ObjectKey, json: &str| trimmed_pod(json).map(Some);
            let source = Source::start(&self.hub, Table::BackendPods, &POD, scope_of(&POD), decode);
            self.wake_when_synced(source.cache.clone());
            self.backend_pods = Some(source);
        } else if !is_needed && self.backend_pods.take().is_some() {
            self.hub.graph.lock().catalog.drop_table(Table::BackendPods);
        }
    }

    /// Whether the kinds that every shared set reads have synced.
    pub fn is_synced(&self) -> bool {
        fully_cached().iter().all(|kind| self.main.get(kind).is_some_and(|source| source.cache.is_synced()))
    }

    pub fn are_backend_pods_synced(&self) -> bool {
        self.backend_pods.as_ref().is_some_and(|source| source.cache.is_synced())
    }

    pub fn errors(&self) -> impl Iterator<Item = ApiError> {
        self.main.values().filter_map(|source| source.cache.last_error().borrow().clone())
    }

    pub fn fetch(&mut self, fetches: Vec<Fetch>) {
        let mut by_kind: HashMap<&'static Kind, Vec<Fetch>> = HashMap::new();
        for fetch in fetches {
            if let Some(kind) = resource::built_in_kind(fetch.id.resource()) {
                by_kind.entry(kind).or_default().push(fetch);
            }
        }
        for (kind, fetches) in by_kind {
            let cache = self.cache(kind);
            if !cache.is_synced() || fetches.len() > MAX_SINGLE_FETCHES {
                // Attaching a new cache makes the shared watch relist for all of its caches, and shows when it has.
                let marker = self.hub.operator.cache_factory.cache_with(scope_of(kind), |_, _| Ok(None::<()>));
                self.new_tasks.push(async move { marker.synced().map(|()| fetches).await }.boxed());
            } else {
                for fetch in fetches {
                    let problem = self.hub.operator.health.problem();
                    self.new_tasks.push(fetch_one(cache.clone(), self.fetch_permits.clone(), problem, fetch).boxed());
                }
            }
        }
    }

    /// Drops an object that no node needs any more. The id may be one of [`pods_of`].
    pub fn forget(&self, id: &Id) {
        let Some(source) = resource::built_in_kind(id.resource()).and_then(|kind| self.main.get(kind)) else { return };
        if !id.is(&POD) {
            return source.cache.forget_if(&id.key(), |_| true);
        }
        let assigned: Vec<Id> = self.hub.graph.lock().catalog.on_node(id.name()).cloned().collect();
        for key in assigned.iter().filter(|id| id.is(&POD)).map(Id::key) {
            // By now the name may belong to a new pod on another node, as a StatefulSet's does after a move.
            source
                .cache
                .forget_if(&key, |pod| pod.node.as_deref() == Some(id.name()) && !pod.has_patched_tolerations());
        }
    }
}

async fn fetch_one(
    cache: Cache<Item>,
    fetch_permits: Arc<Semaphore>,
    mut problem: Problem,
    fetch: Fetch,
) -> Vec<Fetch> {
    for failures in 0.. {
        let permit = fetch_permits.acquire().await;
        let outcome = if fetch.id.is(&POD) {
            cache.refetch("spec.nodeName", fetch.id.name(), None).await
        } else {
            cache.refetch_one(&fetch.id.key()).await
        };
        drop(permit);
        match outcome {
            Ok(()) => break,
            // The API server rejects an invalid name, which must not hold up the node's other pods. But a failed list
            // of pods must never be taken for an empty one.
            Err(ApiError::KindMissing(_) | ApiError::Refused(_)) if !fetch.id.is(&POD) => break,
            Err(error) => {
                problem.set(Some(format!("edge nodes wait for {} that cannot be read: {error}", cache.kind())));
                tokio::time::sleep(jittered(backoff(error.class(), failures))).await;
            }
        }
    }
    vec![fetch]
}

/// Decodes only the node's name, since most pods are not on an edge node.
fn node_of_pod(json: &str) -> serde_json::Result<String> {
    #[derive(Deserialize)]
    struct Pod {
        spec: Spec,
    }
    #[derive(Deserialize)]
    struct Spec {
        #[serde(default, rename = "nodeName")]
        node_name: String,
    }
    Ok(serde_json::from_str::<Pod>(json)?.spec.node_name)
}

/// Keeps only a pod's names, labels, addresses, ports and readiness.
fn trimmed_pod(json: &str) -> serde_json::Result<Item> {
    let mut pod: Value = serde_json::from_str(json)?;
    for (path, fields) in [
        ("", &["metadata", "spec", "status"][..]),
        ("/metadata", &["name", "namespace", "uid", "labels", "creationTimestamp", "deletionTimestamp"]),
        ("/spec", &["nodeName", "hostname", "subdomain", "containers"]),
        ("/status", &["phase", "podIP", "podIPs", "hostIP", "hostIPs", "conditions"]),
    ] {
        if let Some(part) = pod.pointer_mut(path) {
            keep_fields(part, fields);
        }
    }
    if let Some(Value::Array(containers)) = pod.pointer_mut("/spec/containers") {
        containers.iter_mut().for_each(|container| keep_fields(container, &["name", "ports"]));
    }
    if let Some(Value::Array(conditions)) = pod.pointer_mut("/status/conditions") {
        conditions.retain(|condition| condition["type"] == "Ready");
        conditions.iter_mut().for_each(|condition| keep_fields(condition, &["type", "status"]));
    }
    Item::new(&POD, pod)
}
