//! What the local API serves: objects with local resource versions, and a history of recent changes for watches.
//!
//! The cluster's resource versions would not do. A Secret with an old version can be added to the copy at any time,
//! and an overridden object has no version in the cluster.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    edge::{
        node::objects::Changes,
        object::{Id, Object, within},
        resource::{DESCRIPTION, Resource},
    },
    k8s::kind::Kind,
};

/// Far above any revision of etcd, so that a local version can be told from one of the cluster's.
const MIN_LOCAL_VERSION: u64 = 1_000_000_000_000_000;
/// This many versions are skipped at each start, to pass those that were served but never saved.
const RESTART_GAP: u64 = 100_000;
/// The history limits of each kind. The latest transaction is always kept whole, whatever its size.
const HISTORY_EVENTS: usize = 512;
const HISTORY_BYTES: usize = 1 << 20;

pub fn is_local_version(version: &str) -> bool {
    version.parse().is_ok_and(|version: u64| version >= MIN_LOCAL_VERSION)
}

#[derive(Clone)]
pub struct VersionedObject {
    pub version: u64,
    pub object: Object,
}

#[derive(Clone)]
pub struct Event {
    pub version: u64,
    pub id: Id,
    pub old: Option<VersionedObject>,
    pub new: Option<Object>,
}

impl Event {
    /// Counts only the old object. The new object shares its memory with the view, or with a later event.
    fn bytes(&self) -> usize {
        self.old.as_ref().map_or(0, |old| old.object.json().len())
    }
}

#[derive(Default)]
struct History {
    events: VecDeque<Event>,
    bytes: usize,
    /// The version of the last event that was dropped.
    compacted: u64,
}

impl History {
    fn compact(&mut self) {
        while (self.events.len() > HISTORY_EVENTS || self.bytes > HISTORY_BYTES)
            && let Some(oldest) = self.events.pop_front()
        {
            self.bytes -= oldest.bytes();
            self.compacted = oldest.version;
        }
    }
}

/// For each kind, what was served when the daemon stopped. The field names are a stored format.
pub type Checkpoint = BTreeMap<String, Unchanged>;

#[derive(Serialize, Deserialize)]
pub struct Unchanged {
    /// A client at any version from `since` to `until` has the objects whose hashes add up to `sum`.
    since: u64,
    until: u64,
    sum: u64,
}

pub struct View {
    /// Each `<apiVersion>/<plural>/<namespace>` of which the hub has not been able to send every object.
    pub incomplete: BTreeSet<String>,
    /// The kinds that were the same at this start as at the last stop.
    resumable: Checkpoint,
    /// Objects that exist, but whose files cannot be read.
    pub damaged: BTreeSet<Id>,
    objects: BTreeMap<Id, VersionedObject>,
    /// The kinds in the copy, by `<apiVersion>/<plural>`.
    resources: BTreeMap<String, Resource>,
    histories: HashMap<String, History>,
    first_version: u64,
    version: u64,
}

impl View {
    pub fn new(last_version: u64, objects: impl Iterator<Item = (Id, Object)>) -> Self {
        // Starting from the clock keeps versions rising even if the store was wiped.
        let now = u64::try_from(Timestamp::now().as_microsecond()).unwrap_or(0);
        let version = now.max(last_version.saturating_add(RESTART_GAP)).max(MIN_LOCAL_VERSION);
        let objects = objects.map(|(id, object)| (id, VersionedObject { version, object })).collect();
        let mut view = Self {
            incomplete: BTreeSet::new(),
            resumable: Checkpoint::new(),
            damaged: BTreeSet::new(),
            objects,
            resources: BTreeMap::new(),
            histories: HashMap::new(),
            first_version: version,
            version,
        };
        view.read_descriptions();
        view
    }

    fn read_descriptions(&mut self) {
        let described = within(&self.objects, &DESCRIPTION, None).map(|(_, served)| served.object.read::<Resource>());
        self.resources = described.map(|resource| (resource.name(), resource)).collect();
    }

    /// The hub's first transaction brings the complete copy, including the descriptions of its kinds.
    pub fn has_copy(&self) -> bool {
        !self.resources.is_empty()
    }

    pub fn resources(&self) -> &BTreeMap<String, Resource> {
        &self.resources
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// The version at which the daemon started, or got its copy.
    pub fn first_version(&self) -> u64 {
        self.first_version
    }

    fn sum_of_hashes(&self, resource: &Resource) -> u64 {
        self.within(&resource.kind(), None).fold(0, |sum, (_, served)| sum.wrapping_add(served.object.hash))
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let unchanged = |(name, resource): (&String, &Resource)| {
            let history = self.histories.get(name);
            let last_change =
                history.map(|history| history.events.back().map_or(history.compacted, |last| last.version));
            let since = last_change.unwrap_or(self.first_version);
            (name.clone(), Unchanged { since, until: self.version, sum: self.sum_of_hashes(resource) })
        };
        self.resources.iter().map(unchanged).collect()
    }

    /// Call this before any change. A client that gets a 410 backs off for up to a minute before it lists again, and a
    /// kubelet does not see for that long that the cluster takes its Node for not ready.
    pub fn resume_from(&mut self, mut checkpoint: Checkpoint) {
        checkpoint.retain(|name, then| self.resources.get(name).is_some_and(|now| self.sum_of_hashes(now) == then.sum));
        self.resumable = checkpoint;
    }

    /// Translates a version from before the daemon's start, if a watch at that version has missed nothing since.
    pub fn resumed_version(&self, resource: &str, version: u64) -> u64 {
        let is_current = self.resumable.get(resource).is_some_and(|then| (then.since..=then.until).contains(&version));
        if is_current { self.first_version } else { version }
    }

    pub fn advance_to(&mut self, version: u64) {
        self.version = self.version.max(version);
    }

    pub fn get(&self, id: &Id) -> Option<&VersionedObject> {
        self.objects.get(id)
    }

    pub fn within<'a>(
        &'a self,
        kind: &Kind,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = (&'a Id, &'a VersionedObject)> + use<'a> {
        within(&self.objects, kind, namespace)
    }

    /// `None` if `version` is older than the history, or in the future.
    pub fn events_after(
        &self,
        resource: &str,
        version: u64,
    ) -> Option<impl DoubleEndedIterator<Item = &Event> + use<'_>> {
        let history = self.histories.get(resource);
        let oldest = history.map_or(0, |history| history.compacted).max(self.first_version);
        if !(oldest..=self.version).contains(&version) {
            return None;
        }
        Some(history.into_iter().flat_map(move |history| {
            history.events.range(history.events.partition_point(|event| event.version <= version)..)
        }))
    }

    /// The objects of one kind as they were at `version`, found by undoing the later events.
    pub fn list_at(
        &self,
        resource: &Resource,
        namespace: Option<&str>,
        version: u64,
    ) -> Option<BTreeMap<Id, VersionedObject>> {
        let present = self.within(&resource.kind(), namespace);
        let mut objects: BTreeMap<_, _> = present.map(|(id, served)| (id.clone(), served.clone())).collect();
        let later = self.events_after(&resource.name(), version)?;
        for event in later.rev().filter(|event| namespace.is_none_or(|namespace| namespace == event.id.namespace())) {
            match &event.old {
                Some(old) => objects.insert(event.id.clone(), old.clone()),
                None => objects.remove(&event.id),
            };
        }
        Some(objects)
    }

    pub fn apply(&mut self, changes: Changes) {
        self.histories.values_mut().for_each(History::compact);
        let had_copy = self.has_copy();
        let has_descriptions = changes.keys().any(|id| id.is(&DESCRIPTION));
        // Deletions go last, so that an endpoint which moves between slices is never missing from both.
        let (puts, deletions): (Vec<_>, Vec<_>) = changes.into_iter().partition(|(_, new)| new.is_some());
        for (id, new) in puts.into_iter().chain(deletions) {
            if self.objects.get(&id).map(|served| served.object.hash) == new.as_ref().map(|new| new.hash) {
                continue;
            }
            self.version += 1;
            let old = match new.clone() {
                Some(object) => self.objects.insert(id.clone(), VersionedObject { version: self.version, object }),
                None => self.objects.remove(&id),
            };
            if had_copy {
                let history = self.histories.entry(id.resource().into()).or_default();
                let event = Event { version: self.version, id, old, new };
                history.bytes += event.bytes();
                history.events.push_back(event);
            }
        }
        if !had_copy {
            self.first_version = self.version;
        }
        if has_descriptions {
            self.read_descriptions();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::kind::SERVICE;

    fn service(revision: usize) -> Changes {
        let object = Object::new(&SERVICE, json!({"metadata": {"name": "a"}, "revision": revision}));
        [(Id::new(&SERVICE, "shop", "a"), object)].into()
    }

    #[test]
    fn earlier_versions_are_listed_until_they_are_compacted() {
        let mut view = View::new(0, Resource::built_in().filter_map(|resource| resource.description()));
        let services = view.resources()["v1/services"].clone();
        view.apply(service(0));
        let early = view.version();
        view.apply(service(1));
        let then = view.list_at(&services, None, early).unwrap();
        assert_eq!(then.values().next().map(|served| &served.object), service(0).values().flatten().next());

        (2..HISTORY_EVENTS + 9).for_each(|revision| view.apply(service(revision)));
        assert!(view.list_at(&services, None, early).is_none());
        assert!(view.events_after("v1/pods", early).is_some(), "a busy kind must not cost a quiet one its history");
        assert!(view.events_after("v1/pods", view.version() + 1).is_none());
    }
}
