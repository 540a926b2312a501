//! While the hub is down and the API server is not, keeps the node's own objects current from the API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::{Node, overrides::own_pods, store::disk::Changes, upstream::Reach};
use crate::{
    daemon::metrics::Metrics,
    edge::{
        item,
        item::{Item, Items, Reached},
        object::{Id, within},
        origin::{ORIGIN, Origin, is_young},
        resource,
        resource::VOLUME_CLAIM,
    },
    k8s::{
        cache::{Cache, CacheFactory, Scope, Subscription},
        cluster::Call,
        error::ApiError,
        key::ObjectKey,
        kind::{CONFIG_MAP, Kind, NODE, POD, SECRET},
        view::Bare,
    },
    util::error::Error,
};

/// A hub that only restarts is back before this.
const GRACE: Duration = Duration::from_secs(3);
/// For the kinds that a node may get but not watch.
const REREAD_EVERY: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub async fn follow(node: &Node) -> Infallible {
    loop {
        tokio::time::sleep(GRACE).await;
        node.upstream.until(|reach| reach == Reach::Up).await;
        let (mut changes, mut credential) = (node.store.changes(), node.keyring.current.subscribe());
        if node.store.view().is_whole() {
            tracing::info!("following this node's pods at the API server until the hub is back");
            tokio::select! {
                () = Direct::new(node).run() => {}
                () = node.upstream.until(|reach| reach == Reach::Down) => {}
                _ = changes.wait_for(|()| !node.store.view().is_whole()) => {}
                _ = credential.changed() => {}
            }
        }
    }
}

struct Watched {
    cache: Cache<Item>,
    _subscription: Subscription,
}

struct Direct<'a> {
    node: &'a Node,
    watches: CacheFactory,
    changed: Arc<Notify>,
    watched: BTreeMap<Id, Watched>,
    read: BTreeMap<Id, (Instant, Option<Arc<Item>>)>,
    /// What was last stored from the API server, the Node among it.
    stored: Items,
}

impl<'a> Direct<'a> {
    fn new(node: &'a Node) -> Self {
        let watches = CacheFactory::new(node.upstream.cluster(), node.health.clone(), Metrics::default());
        Self {
            node,
            watches,
            changed: Arc::default(),
            watched: BTreeMap::new(),
            read: BTreeMap::new(),
            stored: Items::new(),
        }
    }

    fn watch(&self, kind: &'static Kind, scope: Scope) -> Watched {
        let cache = self.watches.cache_with(scope, |_, json| Item::decode(kind, json).map(Some));
        let changed = self.changed.clone();
        Watched { _subscription: cache.subscribe(move |_| changed.notify_one()), cache }
    }

    async fn run(mut self) {
        let pods = self.watch(&POD, Scope::all(&POD).with_field("spec.nodeName", &self.node.name));
        pods.cache.synced().await;
        let mut problem = self.node.health.problem();
        loop {
            let outcome = match self.gather(&pods.cache).await {
                Ok(Some(reached)) => self.store(reached).await.map(|()| REREAD_EVERY),
                Ok(None) => Ok(RETRY_PAUSE),
                Err(error) => Err(error),
            };
            problem.set(outcome.as_ref().err().map(|error| format!("cannot keep this node's pods current: {error}")));
            let pause = outcome.unwrap_or(RETRY_PAUSE);
            let _ = tokio::time::timeout(pause, self.changed.notified()).await;
        }
    }

    fn find(&self, id: &Id) -> Option<Arc<Item>> {
        match self.watched.get(id) {
            Some(watched) => watched.cache.get(&id.key()),
            None => self.read.get(id)?.1.clone(),
        }
    }

    /// `None` while something that a pod refers to is not known yet.
    async fn gather(&mut self, pods: &Cache<Item>) -> Result<Option<Reached>, Error> {
        self.read.retain(|_, (when, _)| when.elapsed() < REREAD_EVERY);
        loop {
            let own = pods.all().into_iter().map(|pod| Id::of(&POD, &pod.object.key()));
            let find = |id: &Id| if id.is(&POD) { pods.get(&id.key()) } else { self.find(id) };
            // Asked before the walk, so that a cache which syncs during it is not read as empty.
            let synced: BTreeSet<Id> = self
                .watched
                .iter()
                .filter(|(_, watched)| watched.cache.is_synced())
                .map(|(id, _)| id.clone())
                .collect();
            let reached = item::reach(&self.node.name, own, find);
            let is_new = |id: &&Id| !id.is(&POD) && !self.watched.contains_key(*id) && !self.read.contains_key(*id);
            let new: Vec<Id> = reached.sought.iter().filter(is_new).cloned().collect();
            if new.is_empty() {
                self.watched.retain(|id, _| reached.sought.contains(id));
                return Ok(self.watched.keys().all(|id| synced.contains(id)).then_some(reached));
            }
            for id in new {
                let kind = resource::built_in_kind(id.resource()).ok_or_else(|| format!("{id} is of no known kind"))?;
                if [&SECRET, &CONFIG_MAP, &NODE].contains(&kind) {
                    self.watched.insert(id.clone(), self.watch(kind, Scope::one(kind, &id.key())));
                } else {
                    let item = self.get(kind, &id.key()).await.map_err(|error| format!("reading {id}: {error}"))?;
                    self.read.insert(id, (Instant::now(), item.map(Arc::new)));
                }
            }
        }
    }

    async fn get(&self, kind: &Kind, key: &ObjectKey) -> Result<Option<Item>, ApiError> {
        match self.node.upstream.cluster().call(Call::get(kind, kind.object_path(key))).await {
            Ok(json) => Ok(Some(Item::decode(kind, &json)?)),
            Err(ApiError::NotFound(_) | ApiError::KindMissing(_)) => Ok(None),
            // The API server takes a moment to see that a new pod gives the node its claim.
            Err(ApiError::Forbidden(_)) if *kind != VOLUME_CLAIM => {
                let stored = self.node.store.with_objects(|objects| objects.get(&Id::of(kind, key)).cloned());
                Ok(stored.and_then(|stored| Item::new(kind, stored.read()).ok()))
            }
            Err(error) => Err(error),
        }
    }

    async fn store(&mut self, reached: Reached) -> Result<(), Error> {
        let (mut changes, node_id) = (self.changes(&reached), Id::new(&NODE, "", &self.node.name));
        if changes.values().any(Option::is_none) || changes.contains_key(&node_id) {
            // Read anew, since the watch of the pods may have reached a restored cluster before that of the Node.
            match self.node.upstream.cluster().get::<Bare>(&NODE, &node_id.key()).await? {
                Some(node) if !self.may_be_restoring(&node) => {}
                node => {
                    let uid = |item: &Arc<Item>| {
                        serde_json::from_slice::<Bare>(item.object.json()).ok().map(|node| node.metadata.uid)
                    };
                    let is_same_node =
                        node.is_some_and(|node| self.stored.get(&node_id).and_then(uid) == Some(node.metadata.uid));
                    // What goes now, after it was seen in this cluster, was deleted. The rest may not be back yet.
                    changes.retain(|id, object| object.is_some() || (is_same_node && self.stored.contains_key(id)));
                    // In a copy with no origins, the old Node's UID is the only sign of a restore.
                    if self.origins().is_empty() {
                        changes.remove(&node_id);
                    }
                }
            }
        }
        self.node.store.commit(&changes).or_else(|_| self.store_by_namespace(changes))?;
        self.stored = reached.found;
        Ok(())
    }

    /// What does not fit on the disk must hold up only its own namespace.
    fn store_by_namespace(&self, changes: Changes) -> Result<(), Error> {
        let mut parts: BTreeMap<String, Changes> = BTreeMap::new();
        for (id, object) in changes {
            parts.entry(id.namespace().into()).or_default().insert(id, object);
        }
        let outcomes: Vec<_> = parts.values().map(|part| self.node.store.commit(part)).collect();
        outcomes.into_iter().collect()
    }

    fn origins(&self) -> Vec<Origin> {
        self.node.store.with_objects(|objects| {
            within(objects, &ORIGIN, None).filter_map(|(id, _)| Origin::parse(id.name())).collect()
        })
    }

    fn may_be_restoring(&self, node: &Bare) -> bool {
        let origins = self.origins();
        let mut uids: Vec<String> = origins.iter().map(|origin| origin.node_uid.clone()).collect();
        let copied = self.node.store.with_objects(|objects| objects.get(&Id::of(&NODE, &node.metadata.key)).cloned());
        uids.extend(
            copied
                .and_then(|copied| serde_json::from_slice::<Bare>(copied.json()).ok())
                .map(|copied| copied.metadata.uid),
        );
        // The hub leaves an EdgeSync's old origin beside its new one for as long as a restore is under way.
        let names: BTreeSet<&str> = origins.iter().map(|origin| &*origin.sync).collect();
        self.node.is_restoring.load(Ordering::Relaxed)
            || names.len() < origins.len()
            || (is_young(node.metadata.created) && uids.iter().any(|uid| *uid != node.metadata.uid))
    }

    /// Of what no pod needs any more, only pods and Secrets go now. The rest may be there through `extra`.
    fn changes(&self, reached: &Reached) -> Changes {
        let damaged = self.node.store.view().damaged.clone();
        self.node.store.with_objects(|objects| {
            let own = own_pods(objects, &self.node.name).map(|(id, _)| id);
            let ids = own.chain(within(objects, &SECRET, None).map(|(id, _)| id)).chain(&reached.sought);
            let wanted = ids.map(|id| (id.clone(), reached.found.get(id).map(|item| item.object.clone())));
            wanted.filter(|(id, object)| objects.get(id) != object.as_ref() || damaged.contains(id)).collect()
        })
    }
}
