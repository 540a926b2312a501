//! The caches that fill the graph. Each starts when it is first needed.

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
        object::Id,
        resource,
        resource::{CSI_DRIVER, RESOURCE_CLAIM, RUNTIME_CLASS, VOLUME_ATTACHMENT},
    },
    k8s::{
        cache::{Cache, Scope, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind::{ENDPOINT_SLICE, Kind, NAMESPACE, POD, SERVICE, SERVICE_CIDR},
    },
    util::jitter::jittered,
};

/// The kinds of which every object is kept. Of the others, only what some node wants.
static KEPT_WHOLE: [&Kind; 7] =
    [&NAMESPACE, &SERVICE, &ENDPOINT_SLICE, &SERVICE_CIDR, &CSI_DRIVER, &RUNTIME_CLASS, &VOLUME_ATTACHMENT];
/// Beyond this many objects at once, one list of the kind is cheaper than a request for each.
const MOST_SINGLE_FETCHES: usize = 64;
const CONCURRENT_FETCHES: usize = 8;
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_secs(2);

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
                Ok(Some(item.within(&hub.budget, &kind, key, replaced.as_deref())))
            }
        });
        let stubs = watch::Sender::new(BTreeMap::new());
        let refetching = tokio::spawn(refetch_stubs(cache.clone(), hub.budget.clone(), stubs.subscribe()));
        let (hub, kind) = (hub.clone(), kind.clone());
        let subscription = cache.subscribe(move |change| {
            stubs.send_if_modified(|stubs| match change.new.and_then(|new| new.refused_bytes()) {
                Some(bytes) => stubs.insert(change.key.clone(), bytes).is_none(),
                None => stubs.remove(change.key).is_some(),
            });
            if hub.graph.lock().put(table, &Id::of(&kind, change.key), change.new.cloned()) {
                hub.work.notify_one();
            }
        });
        Self { cache, _subscription: subscription, _refetching: AbortOnDropHandle::new(refetching) }
    }
}

/// Reads the objects that were over their namespace's limit again, as soon as they fit. `stubs` has their sizes.
async fn refetch_stubs(cache: Cache<Item>, budget: Budget, mut stubs: watch::Receiver<BTreeMap<ObjectKey, usize>>) {
    while stubs.wait_for(|stubs| !stubs.is_empty()).await.is_ok() {
        tokio::time::sleep(LOOK_FOR_ROOM_EVERY).await;
        let waiting = stubs.borrow().clone();
        for (key, bytes) in waiting {
            if budget.has_room(&key.namespace, bytes) && cache.refetch_one(&key).await.is_err() {
                break;
            }
        }
    }
}

pub fn scope_of(kind: &Kind) -> Scope {
    let scope = Scope::all(kind);
    if [&SERVICE_CIDR, &RESOURCE_CLAIM].contains(&kind) { scope.optional() } else { scope }
}

pub struct Sources {
    hub: Arc<Hub>,
    main: HashMap<&'static Kind, Source>,
    backends: Option<Source>,
    turns: Arc<Semaphore>,
    /// Futures that the engine is to drive. Each ends with the fetches that it has done.
    pub started: Vec<BoxFuture<'static, Vec<Fetch>>>,
}

impl Sources {
    pub fn start(hub: Arc<Hub>) -> Self {
        let turns = Arc::new(Semaphore::new(CONCURRENT_FETCHES));
        let mut sources = Self { hub, main: HashMap::new(), backends: None, turns, started: Vec::new() };
        KEPT_WHOLE.iter().for_each(|kind| _ = sources.cache(kind));
        sources
    }

    pub fn cache(&mut self, kind: &'static Kind) -> Cache<Item> {
        if let Some(source) = self.main.get(kind) {
            return source.cache.clone();
        }
        let hub = self.hub.clone();
        let source = Source::start(&self.hub, Table::Main, kind, scope_of(kind), move |key, json| {
            let is_wanted = |id| hub.graph.lock().wants.contains(&id);
            let is_kept = if *kind == POD {
                // A pod whose tolerations are still to be taken back is kept wherever it is.
                is_wanted(pods_of(&node_of_pod(json)?)) || json.contains(ORIGINAL_TOLERATIONS)
            } else {
                KEPT_WHOLE.contains(&kind) || is_wanted(Id::of(kind, key))
            };
            is_kept.then(|| Item::decode(kind, json)).transpose()
        });
        let cache = source.cache.clone();
        self.wake_when_synced(cache.clone());
        self.main.insert(kind, source);
        cache
    }

    fn wake_when_synced(&mut self, cache: Cache<Item>) {
        self.started.push(async move { cache.synced().map(|()| Vec::new()).await }.boxed());
    }

    pub fn keep_backends(&mut self, asked: bool) {
        if asked && self.backends.is_none() {
            self.hub.graph.lock().catalog.open(Table::Backends);
            let source =
                Source::start(&self.hub, Table::Backends, &POD, scope_of(&POD), |_, json| cut_down(json).map(Some));
            self.wake_when_synced(source.cache.clone());
            self.backends = Some(source);
        } else if !asked && self.backends.take().is_some() {
            self.hub.graph.lock().catalog.close(Table::Backends);
        }
    }

    pub fn can_share(&self, with_backends: bool) -> bool {
        let is_synced = |source: Option<&Source>| source.is_some_and(|source| source.cache.is_synced());
        KEPT_WHOLE.iter().all(|kind| is_synced(self.main.get(kind)))
            && (!with_backends || is_synced(self.backends.as_ref()))
    }

    pub fn troubles(&self) -> impl Iterator<Item = ApiError> {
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
            if !cache.is_synced() || fetches.len() > MOST_SINGLE_FETCHES {
                // A new cache makes the watch list again for all of its caches, and tells when that is done.
                let marker = self.hub.operator.cache_factory.cache_with(scope_of(kind), |_, _| Ok(None::<()>));
                self.started.push(async move { marker.synced().map(|()| fetches).await }.boxed());
            } else {
                let (turns, health) = (&self.turns, &self.hub.operator.health);
                self.started.extend(
                    fetches
                        .into_iter()
                        .map(|fetch| fetch_one(cache.clone(), turns.clone(), health.problem(), fetch).boxed()),
                );
            }
        }
    }

    pub fn forget(&self, id: &Id) {
        let Some(source) = resource::built_in_kind(id.resource()).and_then(|kind| self.main.get(kind)) else { return };
        if !id.is(&POD) {
            return source.cache.forget(&id.key());
        }
        let placed: Vec<Id> = self.hub.graph.lock().catalog.on_node(id.name()).cloned().collect();
        for key in placed.iter().filter(|id| id.is(&POD)).map(Id::key) {
            if !source.cache.get(&key).is_some_and(|pod| pod.has_patched_tolerations()) {
                source.cache.forget(&key);
            }
        }
    }
}

async fn fetch_one(cache: Cache<Item>, turns: Arc<Semaphore>, mut problem: Problem, fetch: Fetch) -> Vec<Fetch> {
    for failures in 0.. {
        let turn = turns.acquire().await;
        let outcome = if fetch.id.is(&POD) {
            cache.refetch("spec.nodeName", fetch.id.name(), None).await
        } else {
            cache.refetch_one(&fetch.id.key()).await
        };
        drop(turn);
        match outcome {
            Ok(()) => break,
            // A name that no object can have is refused, and must not hold up the node's other pods.
            // But pods that cannot be listed must never pass for none.
            Err(ApiError::KindMissing(_) | ApiError::Refused(_)) if !fetch.id.is(&POD) => break,
            Err(error) => {
                problem.set(Some(format!("edge nodes wait for {} that cannot be read: {error}", cache.kind())));
                tokio::time::sleep(jittered(backoff(error.class(), failures))).await;
            }
        }
    }
    vec![fetch]
}

/// Reads nothing else, since most pods are on no edge node.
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

/// A pod's names, labels, addresses, ports and readiness.
fn cut_down(json: &str) -> serde_json::Result<Item> {
    fn keep(value: &mut Value, fields: &[&str]) {
        value.as_object_mut().into_iter().for_each(|map| map.retain(|field, _| fields.contains(&field.as_str())));
    }
    let mut pod: Value = serde_json::from_str(json)?;
    for (path, fields) in [
        ("", &["metadata", "spec", "status"][..]),
        ("/metadata", &["name", "namespace", "uid", "labels", "creationTimestamp", "deletionTimestamp"]),
        ("/spec", &["nodeName", "hostname", "subdomain", "containers"]),
        ("/status", &["phase", "podIP", "podIPs", "hostIP", "hostIPs", "conditions"]),
    ] {
        pod.pointer_mut(path).into_iter().for_each(|part| keep(part, fields));
    }
    if let Some(Value::Array(containers)) = pod.pointer_mut("/spec/containers") {
        containers.iter_mut().for_each(|container| keep(container, &["name", "ports"]));
    }
    if let Some(Value::Array(conditions)) = pod.pointer_mut("/status/conditions") {
        conditions.retain(|condition| condition["type"] == "Ready");
        conditions.iter_mut().for_each(|condition| keep(condition, &["type", "status"]));
    }
    Item::new(&POD, pod)
}
