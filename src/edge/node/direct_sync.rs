//! While the hub is down but the API server is up, syncs the node's pods and what they refer to from the API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::{
    Node,
    objects::{Changes, own_pods},
    upstream::Connectivity,
};
use crate::{
    daemon::metrics::Metrics,
    edge::{
        item::{self, Item, Items, Reached},
        object::{Id, Object, within},
        origin::{ORIGIN, Origin, is_in_restore_grace},
        resource::{self, VOLUME_CLAIM},
    },
    k8s::{
        cache::{Cache, CacheFactory, Scope, Subscription},
        error::ApiError,
        key::ObjectKey,
        kind::{CONFIG_MAP, Kind, NODE, POD, SECRET},
        request::ApiRequest,
        view::MetadataOnly,
    },
    util::error::Error,
};

/// A hub that only restarts is back sooner than this.
const START_DELAY: Duration = Duration::from_secs(3);
/// For the kinds that a node may get but not watch.
const POLL_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// The caller drops this future when it has a session with the hub again.
pub async fn run(node: &Node) -> Infallible {
    loop {
        tokio::time::sleep(START_DELAY).await;
        node.upstream.wait_for(Connectivity::Up).await;
        let (mut changes, mut credential) = (node.store.changes(), node.auth.credential.subscribe());
        if node.store.has_copy() {
            tracing::info!("following this node's pods at the API server until the hub is back");
            tokio::select! {
                () = DirectSync::new(node).run() => {}
                () = node.upstream.wait_for(Connectivity::Down) => {}
                _ = changes.wait_for(|()| !node.store.has_copy()) => {}
                _ = credential.changed() => {}
            }
        }
    }
}

struct Watched {
    cache: Cache<Item>,
    _subscription: Subscription,
}

struct Polled {
    at: Instant,
    item: Option<Arc<Item>>,
}

struct DirectSync<'a> {
    node: &'a Node,
    cache_factory: CacheFactory,
    changed: Arc<Notify>,
    /// One watch for each object, which is all that the node authorizer allows.
    watched: BTreeMap<Id, Watched>,
    polled: BTreeMap<Id, Polled>,
    /// What the last successful sync found at the API server, including the Node.
    last_synced: Items,
}

fn uid_of(object: &Object) -> Option<String> {
    serde_json::from_slice::<MetadataOnly>(object.json()).ok().map(|object| object.metadata.uid)
}

impl<'a> DirectSync<'a> {
    fn new(node: &'a Node) -> Self {
        let cache_factory = CacheFactory::new(node.upstream.cluster(), node.health.clone(), Metrics::default());
        let (changed, watched, polled, last_synced) = Default::default();
        Self { node, cache_factory, changed, watched, polled, last_synced }
    }

    fn watch<K>(&self, kind: &'static Kind, scope: Scope<K>) -> Watched {
        let cache = self.cache_factory.cache_with(scope, |_, json| Item::decode(kind, json).map(Some));
        let changed = self.changed.clone();
        Watched { _subscription: cache.subscribe(move |_| changed.notify_one()), cache }
    }

    async fn run(mut self) {
        let pods = self.watch(&POD, Scope::all(&POD).with_field("spec.nodeName", &self.node.name));
        pods.cache.synced().await;
        let mut problem = self.node.health.problem();
        loop {
            let result = self.sync(&pods.cache).await;
            problem.set(result.as_ref().err().map(|error| format!("cannot keep this node's pods current: {error}")));
            let _ = tokio::time::timeout(result.unwrap_or(RETRY_INTERVAL), self.changed.notified()).await;
        }
    }

    /// Returns how long to wait for a change before the next sync.
    async fn sync(&mut self, pods: &Cache<Item>) -> Result<Duration, Error> {
        let Some(desired) = self.gather(pods).await? else { return Ok(RETRY_INTERVAL) };
        let mut changes = self.diff(&desired);
        self.guard_against_restore(&mut changes).await?;
        if self.node.store.commit(&changes).is_err() {
            self.commit_by_namespace(changes)?;
        }
        self.last_synced = desired.found;
        Ok(POLL_INTERVAL)
    }

    /// Follows the pods' references, and starts to watch or poll each new one. `None` while some watch has not synced.
    async fn gather(&mut self, pods: &Cache<Item>) -> Result<Option<Reached>, Error> {
        self.polled.retain(|_, polled| polled.at.elapsed() < POLL_INTERVAL);
        loop {
            let pod_ids = pods.all().into_iter().map(|pod| Id::of(&POD, &pod.object.key()));
            // Noted before the walk, so that a cache which syncs during the walk is not taken for empty.
            let synced = self.watched.iter().filter(|(_, watched)| watched.cache.is_synced());
            let synced: BTreeSet<Id> = synced.map(|(id, _)| id.clone()).collect();
            let reached = item::reach(&self.node.name, pod_ids, |id| self.find(pods, id));
            let is_new = |id: &&Id| !id.is(&POD) && !self.watched.contains_key(*id) && !self.polled.contains_key(*id);
            let new: Vec<Id> = reached.sought.iter().filter(is_new).cloned().collect();
            if new.is_empty() {
                self.watched.retain(|id, _| reached.sought.contains(id));
                return Ok(self.watched.keys().all(|id| synced.contains(id)).then_some(reached));
            }
            for id in new {
                let kind = resource::built_in_kind(id.resource()).ok_or_else(|| format!("{id} is of no known kind"))?;
                if [&*SECRET, &*CONFIG_MAP, &*NODE].contains(&kind) {
                    self.watched.insert(id.clone(), self.watch(kind, Scope::one(kind, &id.key())));
                } else {
                    let item = self.get(kind, &id.key()).await.map_err(|error| format!("reading {id}: {error}"))?;
                    self.polled.insert(id, Polled { at: Instant::now(), item: item.map(Arc::new) });
                }
            }
        }
    }

    fn find(&self, pods: &Cache<Item>, id: &Id) -> Option<Arc<Item>> {
        if id.is(&POD) {
            return pods.get(&id.key());
        }
        match self.watched.get(id) {
            Some(watched) => watched.cache.get(&id.key()),
            None => self.polled.get(id)?.item.clone(),
        }
    }

    /// Falls back to the copy for an object that the node may not read.
    async fn get(&self, kind: &Kind, key: &ObjectKey) -> Result<Option<Item>, ApiError> {
        match self.node.upstream.cluster().call(ApiRequest::get(kind, key)?).await {
            Ok(json) => Ok(Some(Item::decode(kind, &json)?)),
            Err(ApiError::NotFound(_) | ApiError::KindMissing(_)) => Ok(None),
            // A claim is retried instead: the node authorizer takes a moment to grant the claim of a new pod.
            Err(ApiError::Forbidden(_)) if *kind != VOLUME_CLAIM => {
                Ok(self.copied(&Id::of(kind, key)).and_then(|copied| Item::new(kind, copied.read()).ok()))
            }
            Err(error) => Err(error),
        }
    }

    fn copied(&self, id: &Id) -> Option<Object> {
        self.node.store.with_objects(|objects| objects.get(id).cloned())
    }

    /// Of the objects that no pod needs any more, only pods and Secrets are deleted. An EdgeSync's `extra` may have
    /// asked for the others, which only the hub can tell.
    fn diff(&self, desired: &Reached) -> Changes {
        let damaged = self.node.store.view().damaged.clone();
        self.node.store.with_objects(|objects| {
            let pods = own_pods(objects, &self.node.name).map(|(id, _)| id);
            let secrets = within(objects, &SECRET, None).map(|(id, _)| id);
            let mut changes = Changes::new();
            for id in pods.chain(secrets).chain(&desired.sought) {
                let object = desired.found.get(id).map(|item| &item.object);
                if objects.get(id) != object || damaged.contains(id) {
                    changes.insert(id.clone(), object.cloned());
                }
            }
            changes
        })
    }

    /// While the cluster may be in the middle of a restore, takes out the deletions of objects that may yet come back.
    async fn guard_against_restore(&self, changes: &mut Changes) -> Result<(), Error> {
        let node_id = Id::new(&NODE, "", &self.node.name);
        if changes.values().all(Option::is_some) && !changes.contains_key(&node_id) {
            return Ok(());
        }
        // Not from the cache, because the watch of the pods may have reached a restored cluster before that of the Node.
        let live_node = self.node.upstream.cluster().get::<MetadataOnly>(&NODE, &node_id.key()).await?;
        if live_node.as_ref().is_some_and(|node| !self.may_be_restoring(node)) {
            return Ok(());
        }
        // An object that was seen under this very Node and has gone since was really deleted.
        let synced_uid = self.last_synced.get(&node_id).and_then(|node| uid_of(&node.object));
        let is_same_node = live_node.is_some_and(|node| synced_uid == Some(node.metadata.uid));
        changes.retain(|id, object| object.is_some() || (is_same_node && self.last_synced.contains_key(id)));
        // In a copy without origins, the old Node's UID is the only evidence of the restore, so the old Node stays.
        if self.origins().is_empty() {
            changes.remove(&node_id);
        }
        Ok(())
    }

    fn may_be_restoring(&self, live_node: &MetadataOnly) -> bool {
        let origins = self.origins();
        // The hub leaves an EdgeSync's old origin beside its new one for as long as a restore is under way.
        let edge_syncs: BTreeSet<&str> = origins.iter().map(|origin| &*origin.sync).collect();
        let has_old_origin = edge_syncs.len() < origins.len();
        let mut known_uids: Vec<String> = origins.iter().map(|origin| origin.node_uid.clone()).collect();
        known_uids.extend(self.copied(&Id::of(&NODE, &live_node.metadata.key)).as_ref().and_then(uid_of));
        let was_just_recreated = is_in_restore_grace(live_node.metadata.created)
            && known_uids.iter().any(|uid| *uid != live_node.metadata.uid);
        self.node.is_restoring.load(Ordering::Relaxed) || has_old_origin || was_just_recreated
    }

    fn origins(&self) -> Vec<Origin> {
        self.node.store.with_objects(|objects| {
            within(objects, &ORIGIN, None).filter_map(|(id, _)| Origin::parse(id.name())).collect()
        })
    }

    /// Lets an object that does not fit on the disk block only its own namespace. Returns the first error.
    fn commit_by_namespace(&self, changes: Changes) -> Result<(), Error> {
        let mut by_namespace: BTreeMap<String, Changes> = BTreeMap::new();
        for (id, object) in changes {
            by_namespace.entry(id.namespace().into()).or_default().insert(id, object);
        }
        let mut result = Ok(());
        for changes in by_namespace.values() {
            result = result.and(self.node.store.commit(changes));
        }
        result
    }
}
