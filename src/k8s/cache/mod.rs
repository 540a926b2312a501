//! Caches of trimmed objects over shared watches, much like client-go's shared informers.
//!
//! There is one watch per [`Scope`]. Each [`Cache`] on it decodes just the fields that it needs from
//! the raw JSON, and tells its subscribers only when those differ. A relist is reported as ordinary
//! changes, deletions included.

mod continuity;
mod crd;
mod handler;
mod list;
mod page;
mod scope;
mod shared_watch;
mod store;

use std::{
    any::{Any, TypeId},
    collections::{BTreeSet, HashMap},
    sync::{Arc, Weak, atomic::Ordering},
};

pub use crd::{CrdState, RESTORE_GRACE, end_of_restore_grace};
use k8s_openapi::jiff::Timestamp;
pub use list::list;
use parking_lot::Mutex;
use scope::Query;
pub use scope::{Freshness, Scope};
use serde::de::DeserializeOwned;
use shared_watch::SharedWatch;
use store::Store;
pub use store::{Change, Subscription};
use tokio::sync::watch;

use super::{cluster::Cluster, error::ApiError, key::ObjectKey, kind::Kind};
use crate::daemon::{health::Health, metrics::Metrics};

/// What a cache keeps of an object. Fields that it leaves out cost no memory and trigger no reconcile.
pub trait View: PartialEq + Send + Sync + 'static {}
impl<T: PartialEq + Send + Sync + 'static> View for T {}

/// Says that a view can be decoded from objects of the resource type `K`.
pub trait ViewOf<K> {}
impl<K: kube::Resource> ViewOf<K> for K {}

/// A [`Cache`] of any view, which does not keep the cache alive.
type WeakCache = (Weak<dyn Any + Send + Sync>, Weak<SharedWatch>);

/// Makes caches. All caches of one scope share one watch.
#[derive(Clone)]
pub struct CacheFactory {
    cluster: Cluster,
    health: Health,
    metrics: Metrics,
    terminating_crds: watch::Sender<BTreeSet<String>>,
    shared_watches: Arc<Mutex<HashMap<Query, Weak<SharedWatch>>>>,
    caches: Arc<Mutex<HashMap<(Query, TypeId), WeakCache>>>,
}

impl CacheFactory {
    pub fn new(cluster: Cluster, health: Health, metrics: Metrics) -> Self {
        Self {
            cluster,
            health,
            metrics,
            terminating_crds: Default::default(),
            shared_watches: Arc::default(),
            caches: Arc::default(),
        }
    }

    /// The names of the CRDs that a retaining scope has found terminating, now or earlier. It changes at each finding.
    pub fn terminating_crds(&self) -> watch::Receiver<BTreeSet<String>> {
        self.terminating_crds.subscribe()
    }

    /// A cache of every object in `scope`, shared with all who ask for the same view of it.
    /// Watching starts now and ends when the last cache of the scope is dropped.
    pub fn cache<T: View + ViewOf<K> + DeserializeOwned, K>(&self, scope: Scope<K>) -> Cache<T> {
        let mut caches = self.caches.lock();
        caches.retain(|_, (store, _)| store.strong_count() > 0);
        let id = (scope.query.clone(), TypeId::of::<T>());
        if let Some((store, shared_watch)) = caches.get(&id)
            && let (Some(store), Some(shared_watch)) = (store.upgrade(), shared_watch.upgrade())
            && let Ok(store) = store.downcast()
        {
            return Cache { store, shared_watch };
        }
        let cache = self.cache_with(scope, |_, json| serde_json::from_str(json).map(Some));
        let store: Weak<Store<T>> = Arc::downgrade(&cache.store);
        caches.insert(id, (store, Arc::downgrade(&cache.shared_watch)));
        cache
    }

    /// A cache that is not shared, of the objects for which `decode` gives `Some`. The JSON of a listed
    /// object lacks `apiVersion` and `kind`. `decode` must not touch this cache.
    pub fn cache_with<T: View, K>(
        &self,
        scope: Scope<K>,
        decode: impl Fn(&ObjectKey, &str) -> serde_json::Result<Option<T>> + Send + Sync + 'static,
    ) -> Cache<T> {
        let query = scope.query;
        let store = Arc::new(Store::new(query.kind.clone(), query.retains, Box::new(decode)));
        let mut shared_watches = self.shared_watches.lock();
        shared_watches.retain(|_, shared_watch| shared_watch.strong_count() > 0);
        let running = shared_watches.get(&query).and_then(Weak::upgrade);
        let shared_watch = running.unwrap_or_else(|| SharedWatch::start(query.clone(), self));
        shared_watches.insert(query, Arc::downgrade(&shared_watch));
        shared_watch.attach(Arc::<Store<T>>::downgrade(&store));
        Cache { store, shared_watch }
    }
}

/// The objects of one scope, each as the view `T`. Clones share the objects.
pub struct Cache<T> {
    store: Arc<Store<T>>,
    shared_watch: Arc<SharedWatch>,
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), shared_watch: self.shared_watch.clone() }
    }
}

impl<T: View> Cache<T> {
    pub fn kind(&self) -> &Kind {
        &self.store.kind
    }

    /// Waits for the first complete list. Until then, an object that the cache lacks may well exist.
    pub async fn synced(&self) {
        let _ = self.store.synced.subscribe().wait_for(|synced| *synced).await;
    }

    /// Like [`Self::synced`], but also returns if the CRD is missing. For a caller that can work without the objects.
    pub async fn synced_or_crd_missing(&self) {
        let mut last_error = self.last_error();
        tokio::select! {
            () = self.synced() => {}
            _ = last_error.wait_for(|last_error| *last_error == Some(ApiError::CrdsMissing)) => {}
        }
    }

    pub fn is_synced(&self) -> bool {
        *self.store.synced.borrow()
    }

    /// False from the moment that the watch ends until a new one continues it or follows a new list. In between, the
    /// cache may hold objects that a restore of etcd has removed, while other caches have been listed again.
    pub fn is_current(&self) -> bool {
        self.shared_watch.state.is_current.load(Ordering::Relaxed)
    }

    /// Why the watch is not being kept current; `None` while it is, or before its first attempt has ended.
    pub fn last_error(&self) -> watch::Receiver<Option<ApiError>> {
        self.shared_watch.state.last_error.subscribe()
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<T>> {
        self.store.get(key)
    }

    /// Whether the object is here only because of [`Scope::retaining`].
    pub fn was_deleted_with_crd(&self, key: &ObjectKey) -> bool {
        self.store.was_deleted_with_crd(key)
    }

    /// When the CRD of a retaining scope was made. `None` while it is absent, being deleted or not known.
    pub fn crd_installed_at(&self) -> Option<Timestamp> {
        match self.shared_watch.state.crd.lock().current {
            CrdState::Installed { created, .. } => Some(created),
            _ => None,
        }
    }

    /// Every object, in the order of their keys.
    pub fn all(&self) -> Vec<Arc<T>> {
        self.store.entries().into_iter().map(|(_, object)| object).collect()
    }

    /// Calls `on_change` for each object now, and for each change until the subscription is dropped.
    ///
    /// `on_change` runs on the watch's task, one change at a time. It may read any cache. It must not block, subscribe
    /// or drop a subscription, and no other code may subscribe or drop one while holding a lock that `on_change` takes.
    #[must_use]
    pub fn subscribe(&self, on_change: impl FnMut(Change<'_, T>) + Send + 'static) -> Subscription {
        self.store.subscribe(Box::new(on_change), self.shared_watch.clone())
    }

    /// Takes the API server's response to a write, so that the next reconcile need not wait for the watch.
    pub fn observe(&self, json: &str) {
        self.store.observe(json);
    }

    /// Reads again the objects that match a field selector: for when `decode` would now keep
    /// objects that it left out, or when a write has shown the watch to be behind.
    pub async fn refetch(&self, field: &str, value: &str, namespace: Option<&str>) -> Result<(), ApiError> {
        self.shared_watch.state.fetch(field, value, namespace, |json| self.store.fetched(json)).await
    }

    pub async fn refetch_one(&self, key: &ObjectKey) -> Result<(), ApiError> {
        self.refetch("metadata.name", &key.name, key.namespace()).await
    }

    /// Drops an object that `decode` would no longer keep. Subscribers see a deletion.
    ///
    /// `is_unwanted` judges the object with the watch held back, so a successor of the same name is not dropped unseen.
    pub fn forget_if(&self, key: &ObjectKey, is_unwanted: impl FnOnce(&T) -> bool) {
        self.store.forget_if(key, is_unwanted);
    }
}
