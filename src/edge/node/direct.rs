//! While the hub is down and the API server is not, keeps the node's own objects current from the API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::{Node, disk::Changes, overlay::own_pods, upstream::Reach};
use crate::{
    edge::{
        item::{self, Item, Reached},
        object::{Id, within},
        resource::{self, VOLUME_CLAIM},
    },
    runtime::{
        cache::{Cache, Scope, Subscription, Watches},
        cluster::Call,
        error::{ApiError, Error},
        key::ObjectKey,
        kind::{CONFIG_MAP, Kind, NODE, POD, SECRET},
        metrics::Metrics,
    },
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
    watches: Watches,
    changed: Arc<Notify>,
    watched: BTreeMap<Id, Watched>,
    read: BTreeMap<Id, (Instant, Option<Arc<Item>>)>,
}

impl<'a> Direct<'a> {
    fn new(node: &'a Node) -> Self {
        let watches = Watches::new(node.upstream.cluster(), node.health.clone(), Metrics::default());
        Self { node, watches, changed: Arc::default(), watched: BTreeMap::new(), read: BTreeMap::new() }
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
                Ok(Some(reached)) => self.node.store.commit(&self.changes(&reached)).map(|()| REREAD_EVERY),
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

    /// Of what no pod needs any more, only pods and Secrets go now. The rest may be there through `extra`.
    fn changes(&self, reached: &Reached) -> Changes {
        self.node.store.with_objects(|objects| {
            let own = own_pods(objects, &self.node.name).map(|(id, _)| id);
            let ids = own.chain(within(objects, &SECRET, None).map(|(id, _)| id)).chain(&reached.sought);
            let wanted = ids.map(|id| (id.clone(), reached.found.get(id).map(|item| item.object.clone())));
            wanted.filter(|(id, object)| objects.get(id) != object.as_ref()).collect()
        })
    }
}
