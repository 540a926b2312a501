//! Holds one view of a scope's objects, and tells subscribers what changed.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::{
    View,
    handler::{EventHandler, ObjectVersion},
};
use crate::{
    k8s::{key::ObjectKey, kind::Kind},
    util::error::place_of,
};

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
    pub kind: Kind,
    /// Whether the scope is [`retaining`](super::Scope::retaining).
    retains: bool,
    pub synced: watch::Sender<bool>,
    decode: Decode<T>,
    objects: RwLock<BTreeMap<ObjectKey, Arc<T>>>,
    /// The objects that are kept although they were deleted with their CRD.
    retained: RwLock<HashSet<ObjectKey>>,
    /// Held from a change until every subscriber has been called, so that subscribers see changes in order.
    progress: Mutex<Progress<T>>,
}

struct Progress<T> {
    subscribers: BTreeMap<u64, Subscriber<T>>,
    next_subscriber: u64,
    /// The version up to which the watch has been applied.
    watch_version: u64,
    /// Objects that were observed at a version which the watch has yet to reach.
    ahead_of_watch: HashMap<ObjectKey, u64>,
    /// During a list, the objects that it has not yet shown to exist.
    unconfirmed: HashSet<ObjectKey>,
}

/// Resource versions are decimal counters. Any other text gives 0, which turns `observe` off.
fn parse_version(version: &str) -> u64 {
    version.parse().unwrap_or(0)
}

impl<T: View> Store<T> {
    pub fn new(kind: Kind, retains: bool, decode: Decode<T>) -> Self {
        let progress = Progress {
            subscribers: BTreeMap::new(),
            next_subscriber: 0,
            watch_version: 0,
            ahead_of_watch: HashMap::new(),
            unconfirmed: HashSet::new(),
        };
        let (objects, retained) = Default::default();
        Self { kind, retains, synced: watch::Sender::new(false), decode, objects, retained, progress: progress.into() }
    }

    pub fn was_deleted_with_crd(&self, key: &ObjectKey) -> bool {
        self.retained.read().contains(key)
    }

    /// In a retaining scope a deletion is left to the watch, which finds out whether the CRD is the cause.
    fn version_of_response(&self, json: &str) -> Option<ObjectVersion> {
        let object = ObjectVersion::of(json).ok()?;
        if self.retains && object.deletion_timestamp.is_some() { None } else { Some(object) }
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<T>> {
        self.objects.read().get(key).cloned()
    }

    pub fn entries(&self) -> Vec<(ObjectKey, Arc<T>)> {
        self.objects.read().iter().map(|(key, object)| (key.clone(), object.clone())).collect()
    }

    /// The subscription holds `keep_alive` until it is dropped.
    pub fn subscribe(
        self: &Arc<Self>,
        mut subscriber: Subscriber<T>,
        keep_alive: impl Send + Sync + 'static,
    ) -> Subscription {
        let mut progress = self.progress.lock();
        for (key, object) in self.entries() {
            subscriber(Change { key: &key, old: None, new: Some(&object) });
        }
        let id = progress.next_subscriber;
        progress.next_subscriber += 1;
        progress.subscribers.insert(id, subscriber);
        let store = self.clone();
        Subscription(Some(Box::new(move || {
            let _keep_alive = keep_alive;
            // Dropped after the lock is free, since it may own other subscriptions.
            let _subscriber = store.progress.lock().subscribers.remove(&id);
        })))
    }

    pub fn observe(&self, json: &str) {
        let Some(ObjectVersion { key, resource_version, .. }) = self.version_of_response(json) else { return };
        let version = parse_version(&resource_version);
        let mut progress = self.progress.lock();
        let is_new = match progress.ahead_of_watch.get(&key) {
            Some(observed) => version >= *observed,
            // The watch has passed this version, so it may have seen the object change or go.
            None => version > progress.watch_version,
        };
        if is_new {
            progress.ahead_of_watch.insert(key.clone(), version);
            self.apply(&mut progress, &key, Some(json));
        }
    }

    /// Takes an object from a list that was read while the watch was paused.
    pub fn fetched(&self, json: &str) {
        let Some(ObjectVersion { key, resource_version, .. }) = self.version_of_response(json) else { return };
        let version = parse_version(&resource_version);
        let mut progress = self.progress.lock();
        if progress.ahead_of_watch.get(&key).is_none_or(|observed| version >= *observed) {
            if version > progress.watch_version {
                progress.ahead_of_watch.insert(key.clone(), version);
            }
            self.apply(&mut progress, &key, Some(json));
        }
    }

    pub fn forget_if(&self, key: &ObjectKey, is_unwanted: impl FnOnce(&T) -> bool) {
        let mut progress = self.progress.lock();
        if self.get(key).is_some_and(|object| is_unwanted(&object)) {
            self.apply(&mut progress, key, None);
        }
    }

    fn apply(&self, progress: &mut Progress<T>, key: &ObjectKey, json: Option<&str>) {
        self.retained.write().remove(key);
        self.update(progress, key, json);
    }

    fn update(&self, progress: &mut Progress<T>, key: &ObjectKey, json: Option<&str>) {
        let new = match json.map(|json| (self.decode)(key, json)).transpose() {
            Ok(new) => new.flatten(),
            Err(error) => {
                // The object exists, so it must not look deleted.
                let (kind, place) = (&*self.kind.name, place_of(&error));
                tracing::warn!(kind, object = %key, error = place, "an object cannot be read; its last readable state stays in use");
                return;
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

    fn mark_retained(&self, progress: &mut Progress<T>, key: &ObjectKey, json: Option<&str>) {
        let is_new = self.retained.write().insert(key.clone());
        if json.is_some() {
            self.update(progress, key, json);
        }
        if is_new && let Some(object) = self.get(key) {
            for subscriber in progress.subscribers.values_mut() {
                subscriber(Change { key, old: Some(&object), new: Some(&object) });
            }
        }
    }
}

impl<T: View> EventHandler for Store<T> {
    fn before_list(&self) {
        // The list will cover these writes. After a restore of etcd, their versions may never be reached.
        self.progress.lock().ahead_of_watch.clear();
    }

    fn begin_list(&self) {
        let mut progress = self.progress.lock();
        progress.unconfirmed = self.objects.read().keys().cloned().collect();
    }

    fn listed(&self, object: &ObjectVersion, json: &str) {
        let mut progress = self.progress.lock();
        progress.unconfirmed.remove(&object.key);
        // A write that was answered while the list was in flight may be newer than the list.
        if progress
            .ahead_of_watch
            .get(&object.key)
            .is_none_or(|observed| parse_version(&object.resource_version) >= *observed)
        {
            self.apply(&mut progress, &object.key, Some(json));
        }
    }

    fn retain(&self, key: &ObjectKey, json: Option<&str>) {
        let mut progress = self.progress.lock();
        progress.unconfirmed.remove(key);
        self.mark_retained(&mut progress, key, json);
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
        let watch_version = parse_version(version);
        // The watch will not bring these versions again, and the list has already dealt with them.
        progress.ahead_of_watch.retain(|_, observed| *observed > watch_version);
        for key in vanished {
            if progress.ahead_of_watch.contains_key(&key) {
                // The object was created after the list was read.
                continue;
            }
            if crd_was_deleted || self.was_deleted_with_crd(&key) {
                self.mark_retained(&mut progress, &key, None);
            } else {
                self.apply(&mut progress, &key, None);
            }
        }
        progress.watch_version = watch_version;
        self.synced.send_replace(true);
    }

    fn changed(&self, object: &ObjectVersion, json: Option<&str>) {
        let mut progress = self.progress.lock();
        let version = parse_version(&object.resource_version);
        progress.watch_version = version;
        if progress.ahead_of_watch.get(&object.key).is_some_and(|observed| version < *observed) {
            return;
        }
        progress.ahead_of_watch.remove(&object.key);
        self.apply(&mut progress, &object.key, json);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::k8s::kind;

    /// A store of each object's `value`, with the changes that its subscriber has seen, as `name:old>new`.
    struct Fixture {
        store: Arc<Store<u64>>,
        changes: Arc<Mutex<Vec<String>>>,
        _subscription: Subscription,
    }

    fn object(name: &str, version: u64, value: impl Into<Value>) -> String {
        json!({"metadata": {"name": name, "resourceVersion": version.to_string()}, "value": value.into()}).to_string()
    }

    impl Fixture {
        /// Starts with the object `a` of value 1, listed at version 10.
        fn new() -> Self {
            let decode = |_: &ObjectKey, json: &str| {
                serde_json::from_value(serde_json::from_str::<Value>(json)?["value"].take())
            };
            let store = Arc::new(Store::new(kind::NODE.clone(), true, Box::new(decode)));
            let changes = Arc::new(Mutex::new(Vec::new()));
            let seen = changes.clone();
            let subscriber = move |change: Change<'_, u64>| {
                let text = |value: Option<&Arc<u64>>| value.map_or("-".into(), ToString::to_string);
                seen.lock().push(format!("{}:{}>{}", change.key, text(change.old), text(change.new)));
            };
            let fixture = Self { _subscription: store.subscribe(Box::new(subscriber), ()), store, changes };
            fixture.list(10, &[object("a", 5, 1)], false);
            assert_eq!(fixture.take_changes(), ["a:->1"]);
            fixture
        }

        fn list(&self, version: u64, objects: &[String], crd_was_deleted: bool) {
            self.store.before_list();
            self.receive_list(version, objects, crd_was_deleted);
        }

        fn receive_list(&self, version: u64, objects: &[String], crd_was_deleted: bool) {
            self.store.begin_list();
            for json in objects {
                self.store.listed(&ObjectVersion::of(json).unwrap(), json);
            }
            self.store.end_list(&version.to_string(), crd_was_deleted);
        }

        fn watch_event(&self, json: &str) {
            self.store.changed(&ObjectVersion::of(json).unwrap(), Some(json));
        }

        fn take_changes(&self) -> Vec<String> {
            std::mem::take(&mut *self.changes.lock())
        }
    }

    #[test]
    fn a_change_outside_the_view_calls_no_subscriber() {
        let cache = Fixture::new();
        cache.watch_event(&object("a", 11, 1));
        cache.watch_event(&object("a", 12, 2));
        assert_eq!(cache.take_changes(), ["a:1>2"]);
    }

    #[test]
    fn forgetting_an_object_spares_the_one_that_has_replaced_it() {
        let cache = Fixture::new();
        let key = ObjectKey::global("a");
        cache.watch_event(&object("a", 11, 2));
        cache.store.forget_if(&key, |value| *value == 1);
        assert_eq!(cache.take_changes(), ["a:1>2"]);
        cache.store.forget_if(&key, |value| *value == 2);
        assert_eq!(cache.take_changes(), ["a:2>-"]);
    }

    #[test]
    fn a_relist_reports_deletions() {
        let cache = Fixture::new();
        cache.list(20, &[object("b", 15, 7)], false);
        assert_eq!(cache.take_changes(), ["b:->7", "a:1>-"]);
    }

    #[test]
    fn an_older_watch_event_does_not_undo_a_write() {
        let cache = Fixture::new();
        cache.store.observe(&object("a", 13, 3));
        for (version, value) in [(12, 2), (13, 3), (14, 4)] {
            cache.watch_event(&object("a", version, value));
        }
        assert_eq!(cache.take_changes(), ["a:1>3", "a:3>4"]);
    }

    #[test]
    fn a_late_response_does_not_undo_a_watch_event() {
        let cache = Fixture::new();
        cache.watch_event(&object("a", 14, 4));
        cache.store.observe(&object("a", 13, 3));
        assert_eq!(cache.take_changes(), ["a:1>4"]);
    }

    #[test]
    fn writes_during_a_relist_survive_it() {
        let cache = Fixture::new();
        cache.store.before_list();
        cache.store.observe(&object("a", 21, 2));
        cache.store.observe(&object("b", 22, 7));
        cache.receive_list(20, &[object("a", 5, 1)], false);
        assert_eq!(cache.take_changes(), ["a:1>2", "b:->7"]);
    }

    #[test]
    fn a_relist_follows_a_restore_to_lower_versions() {
        let cache = Fixture::new();
        cache.store.observe(&object("a", 900, 9));
        cache.list(8, &[object("a", 5, 1)], false);
        assert_eq!(cache.take_changes(), ["a:1>9", "a:9>1"]);
    }

    #[test]
    fn an_unreadable_object_keeps_its_last_state() {
        let cache = Fixture::new();
        cache.watch_event(&object("a", 11, "not a number"));
        assert_eq!(cache.store.get(&ObjectKey::global("a")).as_deref(), Some(&1));
    }

    #[test]
    fn objects_outlive_their_crd_until_they_are_released() {
        let cache = Fixture::new();
        cache.list(20, &[], true);
        cache.list(30, &[], false);
        assert!(cache.store.was_deleted_with_crd(&ObjectKey::global("a")));
        cache.store.release_retained();
        assert_eq!(cache.take_changes(), ["a:1>1", "a:1>-"]);
    }
}
