//! Holds one view of a scope's objects, and tells subscribers what changed.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::{
    View,
    shared_watch::{EventHandler, Head, SharedWatch},
};
use crate::{k8s::key::ObjectKey, util::error::place_of};

/// `old` is `None` for a new object, and `new` for a deleted one.
pub struct Change<'a, T> {
    pub key: &'a ObjectKey,
    pub old: Option<&'a Arc<T>>,
    pub new: Option<&'a Arc<T>>,
}

/// Ends the calls to a subscriber when dropped.
pub struct Subscription(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(end) = self.0.take() {
            end();
        }
    }
}

type Decode<T> = Box<dyn Fn(&ObjectKey, &str) -> serde_json::Result<Option<T>> + Send + Sync>;
type Subscriber<T> = Box<dyn FnMut(Change<'_, T>) + Send>;

pub struct Store<T> {
    pub shared_watch: Arc<SharedWatch>,
    pub synced: watch::Sender<bool>,
    decode: Decode<T>,
    objects: RwLock<BTreeMap<ObjectKey, Arc<T>>>,
    /// The objects that are kept although they were deleted with their CRD.
    retained: RwLock<HashSet<ObjectKey>>,
    /// Held from a change to the end of its announcement, so that subscribers see changes in order.
    progress: Mutex<Progress<T>>,
}

struct Progress<T> {
    subscribers: BTreeMap<u64, Subscriber<T>>,
    next_subscriber: u64,
    /// The version up to which the watch has been applied.
    cursor: u64,
    /// Objects that were observed at a version which the watch has yet to reach.
    ahead: HashMap<ObjectKey, u64>,
    /// During a list, the objects that it has not yet shown to exist.
    unconfirmed: HashSet<ObjectKey>,
}

/// Versions are decimal counters. One that is not gives 0, which turns `observe` off.
fn number(version: &str) -> u64 {
    version.parse().unwrap_or(0)
}

impl<T: View> Store<T> {
    pub fn new(shared_watch: Arc<SharedWatch>, decode: Decode<T>) -> Self {
        let progress = Progress {
            subscribers: BTreeMap::new(),
            next_subscriber: 0,
            cursor: 0,
            ahead: HashMap::new(),
            unconfirmed: HashSet::new(),
        };
        let (objects, retained) = Default::default();
        Self { shared_watch, synced: watch::Sender::new(false), decode, objects, retained, progress: progress.into() }
    }

    pub fn is_retained(&self, key: &ObjectKey) -> bool {
        self.retained.read().contains(key)
    }

    /// In a retaining scope a deletion is left to the watch, which finds out whether the CRD is the cause.
    fn head_of_answer(&self, json: &str) -> Option<Head> {
        Head::of(json).ok().filter(|head| head.deleted.is_none() || !self.shared_watch.source.scope.retains)
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<T>> {
        self.objects.read().get(key).cloned()
    }

    pub fn entries(&self) -> Vec<(ObjectKey, Arc<T>)> {
        self.objects.read().iter().map(|(key, object)| (key.clone(), object.clone())).collect()
    }

    pub fn subscribe(self: &Arc<Self>, mut subscriber: Subscriber<T>) -> Subscription {
        let mut progress = self.progress.lock();
        for (key, object) in self.entries() {
            subscriber(Change { key: &key, old: None, new: Some(&object) });
        }
        let id = progress.next_subscriber;
        progress.next_subscriber += 1;
        progress.subscribers.insert(id, subscriber);
        let store = self.clone();
        Subscription(Some(Box::new(move || {
            // Dropped after the lock is free, since it may own other subscriptions.
            let _subscriber = store.progress.lock().subscribers.remove(&id);
        })))
    }

    pub fn observe(&self, json: &str) {
        let Some(Head { key, version, .. }) = self.head_of_answer(json) else { return };
        let version = number(&version);
        let mut progress = self.progress.lock();
        let is_news = match progress.ahead.get(&key) {
            Some(observed) => version >= *observed,
            // The watch has passed this version, so it may have seen the object change or go.
            None => version > progress.cursor,
        };
        if is_news {
            progress.ahead.insert(key.clone(), version);
            self.apply(&mut progress, &key, Some(json));
        }
    }

    /// Takes an object from a list that was read while the watch stood still.
    pub fn fetched(&self, json: &str) {
        let Some(Head { key, version, .. }) = self.head_of_answer(json) else { return };
        let version = number(&version);
        let mut progress = self.progress.lock();
        if progress.ahead.get(&key).is_none_or(|observed| version >= *observed) {
            if version > progress.cursor {
                progress.ahead.insert(key.clone(), version);
            }
            self.apply(&mut progress, &key, Some(json));
        }
    }

    pub fn forget(&self, key: &ObjectKey) {
        self.apply(&mut self.progress.lock(), key, None);
    }

    fn apply(&self, progress: &mut Progress<T>, key: &ObjectKey, json: Option<&str>) {
        self.retained.write().remove(key);
        self.update(progress, key, json);
    }

    fn update(&self, progress: &mut Progress<T>, key: &ObjectKey, json: Option<&str>) {
        let new = match json.map(|json| (self.decode)(key, json)).transpose() {
            Ok(new) => new.flatten(),
            Err(error) => {
                // It exists, so it must not look deleted.
                let (kind, place) = (&self.shared_watch.source.scope.kind.name, place_of(&error));
                return tracing::warn!("{kind} {key} cannot be read ({place}); its last readable state stays in use");
            }
        };
        let old = self.get(key);
        if old.as_deref() == new.as_ref() {
            return;
        }
        let new = new.map(Arc::new);
        match &new {
            Some(new) => self.objects.write().insert(key.clone(), new.clone()),
            None => self.objects.write().remove(key),
        };
        for subscriber in progress.subscribers.values_mut() {
            subscriber(Change { key, old: old.as_ref(), new: new.as_ref() });
        }
    }

    fn keep(&self, progress: &mut Progress<T>, key: &ObjectKey, json: Option<&str>) {
        let is_news = self.retained.write().insert(key.clone());
        if json.is_some() {
            self.update(progress, key, json);
        }
        if is_news && let Some(object) = self.get(key) {
            for subscriber in progress.subscribers.values_mut() {
                subscriber(Change { key, old: Some(&object), new: Some(&object) });
            }
        }
    }
}

impl<T: View> EventHandler for Store<T> {
    fn before_list(&self) {
        // The list will cover these writes. After a restore of etcd, their versions may never be reached.
        self.progress.lock().ahead.clear();
    }

    fn begin_list(&self) {
        let mut progress = self.progress.lock();
        progress.unconfirmed = self.objects.read().keys().cloned().collect();
    }

    fn listed(&self, head: &Head, json: &str) {
        let mut progress = self.progress.lock();
        progress.unconfirmed.remove(&head.key);
        // A write that was answered while the list travelled may be newer than the list.
        if progress.ahead.get(&head.key).is_none_or(|observed| number(&head.version) >= *observed) {
            self.apply(&mut progress, &head.key, Some(json));
        }
    }

    fn retain(&self, key: &ObjectKey, json: Option<&str>) {
        let mut progress = self.progress.lock();
        progress.unconfirmed.remove(key);
        self.keep(&mut progress, key, json);
    }

    fn release_retained(&self) {
        let mut progress = self.progress.lock();
        let retained = std::mem::take(&mut *self.retained.write());
        for key in retained {
            self.update(&mut progress, &key, None);
        }
    }

    fn end_list(&self, version: &str, crd_was_deleted: bool) {
        let mut progress = self.progress.lock();
        let vanished = std::mem::take(&mut progress.unconfirmed);
        let cursor = number(version);
        // The watch will not bring these versions again, and the list has already dealt with them.
        progress.ahead.retain(|_, observed| *observed > cursor);
        for key in vanished {
            if progress.ahead.contains_key(&key) {
                // It was made after the list was read.
                continue;
            }
            if crd_was_deleted || self.is_retained(&key) {
                self.keep(&mut progress, &key, None);
            } else {
                self.apply(&mut progress, &key, None);
            }
        }
        progress.cursor = cursor;
        self.synced.send_replace(true);
    }

    fn changed(&self, head: &Head, json: Option<&str>) {
        let mut progress = self.progress.lock();
        let version = number(&head.version);
        progress.cursor = version;
        if progress.ahead.get(&head.key).is_some_and(|observed| version < *observed) {
            return;
        }
        progress.ahead.remove(&head.key);
        self.apply(&mut progress, &head.key, json);
    }
}
