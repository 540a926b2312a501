//! Trimmed caches over shared watches.
//!
//! There is one watch per [`Scope`]. Each [`Cache`] on it decodes just the fields that it needs from
//! the raw JSON, and tells its subscribers only when those differ. A relist is reported as ordinary
//! changes, deletions included.

mod continuity;
mod crd;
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

pub use crd::{CrdState, RESTORE_GRACE};
use k8s_openapi::jiff::Timestamp;
pub use list::list;
use parking_lot::Mutex;
pub use scope::{Freshness, Scope};
use serde::de::DeserializeOwned;
use shared_watch::SharedWatch;
use store::Store;
pub use store::{Change, Subscription};
use tokio::sync::watch;

use super::{cluster::Cluster, error::ApiError, key::ObjectKey, kind::Kind};
use crate::daemon::{health::Health, metrics::Metrics};

/// What a cache keeps of an object. Fields that it leaves out cost no memory and wake no loop.
pub trait View: PartialEq + Send + Sync + 'static {}
impl<T: PartialEq + Send + Sync + 'static> View for T {}

type AnyStore = Weak<dyn Any + Send + Sync>;

/// Makes caches, and sees to it that those of one scope share a watch.
#[derive(Clone)]
pub struct CacheFactory {
    cluster: Cluster,
    health: Health,
    metrics: Metrics,
    terminating_crds: watch::Sender<BTreeSet<String>>,
    shared_watches: Arc<Mutex<HashMap<Scope, Weak<SharedWatch>>>>,
    stores: Arc<Mutex<HashMap<(Scope, TypeId), AnyStore>>>,
}

impl CacheFactory {
    pub fn new(cluster: Cluster, health: Health, metrics: Metrics) -> Self {
        Self {
            cluster,
            health,
            metrics,
            terminating_crds: Default::default(),
            shared_watches: Arc::default(),
            stores: Arc::default(),
        }
    }

    /// The names of the CRDs that a retaining scope has found terminating, now or earlier. It changes at each finding.
    pub fn terminating_crds(&self) -> watch::Receiver<BTreeSet<String>> {
        self.terminating_crds.subscribe()
    }

    /// A cache of every object in `scope`, shared with all who ask for the same view of it.
    /// Watching starts now and ends when the last cache of the scope is dropped.
    pub fn cache<T: View + DeserializeOwned>(&self, scope: Scope) -> Cache<T> {
        let mut stores = self.stores.lock();
        stores.retain(|_, store| store.strong_count() > 0);
        let id = (scope.clone(), TypeId::of::<T>());
        if let Some(store) = stores.get(&id).and_then(Weak::upgrade).and_then(|store| store.downcast().ok()) {
            return Cache(store);
        }
        let cache = self.cache_with(scope, |_, json| serde_json::from_str(json).map(Some));
        stores.insert(id, Arc::<Store<T>>::downgrade(&cache.0));
        cache
    }

    /// A cache of its own, of the objects for which `decode` gives `Some`. The JSON of a listed
    /// object lacks `apiVersion` and `kind`. `decode` must not touch this cache.
    pub fn cache_with<T: View>(
        &self,
        scope: Scope,
        decode: impl Fn(&ObjectKey, &str) -> serde_json::Result<Option<T>> + Send + Sync + 'static,
    ) -> Cache<T> {
        let mut shared_watches = self.shared_watches.lock();
        shared_watches.retain(|_, shared_watch| shared_watch.strong_count() > 0);
        let shared_watch = shared_watches
            .get(&scope)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| SharedWatch::start(scope.clone(), self));
        shared_watches.insert(scope, Arc::downgrade(&shared_watch));
        let store = Arc::new(Store::new(shared_watch.clone(), Box::new(decode)));
        shared_watch.attach(Arc::<Store<T>>::downgrade(&store));
        Cache(store)
    }
}

pub struct Cache<T>(Arc<Store<T>>);

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: View> Cache<T> {
    pub fn kind(&self) -> &Kind {
        &self.0.shared_watch.source.scope.kind
    }

    /// Waits for the first complete list. Until then, absence means nothing.
    pub async fn synced(&self) {
        let _ = self.0.synced.subscribe().wait_for(|synced| *synced).await;
    }

    /// For a kind without whose objects the caller can still do some of its work.
    pub async fn synced_or_crd_missing(&self) {
        let mut last_error = self.last_error();
        tokio::select! {
            () = self.synced() => {}
            _ = last_error.wait_for(|last_error| *last_error == Some(ApiError::CrdsMissing)) => {}
        }
    }

    pub fn is_synced(&self) -> bool {
        *self.0.synced.borrow()
    }

    /// False from the moment that the watch ends until a new one continues it or follows a new list. In between, the
    /// cache may hold objects that a restore of etcd has removed, while other caches have been listed again.
    pub fn is_current(&self) -> bool {
        self.0.shared_watch.source.is_current.load(Ordering::Relaxed)
    }

    /// Why the watch is not being kept current; `None` while it is, or before its first attempt has ended.
    pub fn last_error(&self) -> watch::Receiver<Option<ApiError>> {
        self.0.shared_watch.source.last_error.subscribe()
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<T>> {
        self.0.get(key)
    }

    /// Whether the object is here only because of [`Scope::retaining`].
    pub fn is_retained(&self, key: &ObjectKey) -> bool {
        self.0.is_retained(key)
    }

    /// When the CRD of a retaining scope was made. `None` while it is absent, being deleted or not known.
    pub fn crd_installed_at(&self) -> Option<Timestamp> {
        match self.0.shared_watch.source.crd.lock().present {
            CrdState::Installed { created, .. } => Some(created),
            _ => None,
        }
    }

    /// Every object, in the order of their keys.
    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.entries().into_iter().map(|(_, object)| object).collect()
    }

    /// Calls `on_change` for each object now, and for each change until the subscription is dropped.
    ///
    /// It runs on the watch's task, one change at a time. It may read any cache, but must not block,
    /// subscribe or drop a subscription; nor may those be done under a lock that it takes.
    #[must_use]
    pub fn subscribe(&self, on_change: impl FnMut(Change<'_, T>) + Send + 'static) -> Subscription {
        self.0.subscribe(Box::new(on_change))
    }

    /// Takes the API server's answer to a write, so that the next pass need not wait for the watch.
    pub fn observe(&self, json: &str) {
        self.0.observe(json);
    }

    /// Reads again the objects that match a field selector: for when `decode` would now keep
    /// objects that it left out, or when a write has shown the watch to be behind.
    pub async fn refetch(&self, field: &str, value: &str, namespace: Option<&str>) -> Result<(), ApiError> {
        self.0.shared_watch.source.fetch(field, value, namespace, |json| self.0.fetched(json)).await
    }

    pub async fn refetch_one(&self, key: &ObjectKey) -> Result<(), ApiError> {
        self.refetch("metadata.name", &key.name, key.namespace()).await
    }

    /// Drops an object that `decode` would no longer keep. Subscribers see a deletion.
    pub fn forget(&self, key: &ObjectKey) {
        self.0.forget(key);
    }
}
