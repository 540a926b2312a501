//! What the local API serves: objects with versions of this node's own, and their recent changes.
//!
//! The cluster's versions cannot serve: an old Secret may newly join the set, and the overlay has none.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use k8s_openapi::jiff::Timestamp;

use super::disk::Changes;
use crate::{
    edge::{
        object::{Id, Object, within},
        resource::{DESCRIPTION, Resource},
    },
    k8s::kind::Kind,
};

/// Far above any revision of etcd, so that a version shows by itself who gave it out.
const LOWEST_VERSION: u64 = 1_000_000_000_000_000;
/// Skipped at each start, for versions that were given out and not saved.
const RESTART_GAP: u64 = 100_000;
/// For each kind, besides the last transaction.
const HISTORY_EVENTS: usize = 512;
const HISTORY_BYTES: usize = 1 << 20;

pub fn is_local(version: &str) -> bool {
    version.parse().is_ok_and(|version: u64| version >= LOWEST_VERSION)
}

#[derive(Clone)]
pub struct Served {
    pub version: u64,
    pub object: Object,
}

#[derive(Clone)]
pub struct Event {
    pub version: u64,
    pub id: Id,
    pub old: Option<Served>,
    pub new: Option<Object>,
}

impl Event {
    /// The new object is counted with the event that replaces it.
    fn bytes(&self) -> usize {
        self.old.as_ref().map_or(0, |old| old.object.json().len())
    }
}

#[derive(Default)]
struct History {
    events: VecDeque<Event>,
    bytes: usize,
    /// The version of the last event that was dropped.
    forgotten: u64,
}

pub struct View {
    /// They exist, but their files cannot be read.
    pub damaged: BTreeSet<Id>,
    objects: BTreeMap<Id, Served>,
    resources: BTreeMap<String, Resource>,
    histories: HashMap<String, History>,
    first_version: u64,
    version: u64,
}

impl View {
    pub fn new(last_version: u64, objects: impl Iterator<Item = (Id, Object)>) -> Self {
        // The clock carries versions over a wipe of the store.
        let now = u64::try_from(Timestamp::now().as_microsecond()).unwrap_or(0);
        let version = now.max(last_version.saturating_add(RESTART_GAP)).max(LOWEST_VERSION);
        let objects = objects.map(|(id, object)| (id, Served { version, object })).collect();
        let mut view = Self {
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

    /// The first transaction brings the whole set, and the descriptions with it.
    pub fn is_whole(&self) -> bool {
        !self.resources.is_empty()
    }

    pub fn resources(&self) -> &BTreeMap<String, Resource> {
        &self.resources
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn advance_to(&mut self, version: u64) {
        self.version = self.version.max(version);
    }

    pub fn get(&self, id: &Id) -> Option<&Served> {
        self.objects.get(id)
    }

    pub fn within<'a>(
        &'a self,
        kind: &Kind,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = (&'a Id, &'a Served)> + use<'a> {
        within(&self.objects, kind, namespace)
    }

    /// `None` if the history does not reach from `version` to now.
    pub fn events_after(
        &self,
        resource: &str,
        version: u64,
    ) -> Option<impl DoubleEndedIterator<Item = &Event> + use<'_>> {
        let history = self.histories.get(resource);
        let oldest = history.map_or(0, |history| history.forgotten).max(self.first_version);
        (oldest..=self.version).contains(&version).then(|| {
            history.into_iter().flat_map(move |history| {
                history.events.range(history.events.partition_point(|event| event.version <= version)..)
            })
        })
    }

    /// The objects of one kind as they were at `version`.
    pub fn at(&self, resource: &Resource, namespace: Option<&str>, version: u64) -> Option<BTreeMap<Id, Served>> {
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
        for history in self.histories.values_mut() {
            while (history.events.len() > HISTORY_EVENTS || history.bytes > HISTORY_BYTES)
                && let Some(oldest) = history.events.pop_front()
            {
                history.bytes -= oldest.bytes();
                history.forgotten = oldest.version;
            }
        }
        let (was_whole, has_descriptions) = (self.is_whole(), changes.keys().any(|id| id.is(&DESCRIPTION)));
        // Deletions go last, so that an endpoint which moves between slices is never in neither.
        let (puts, deletions): (Vec<_>, Vec<_>) = changes.into_iter().partition(|(_, new)| new.is_some());
        for (id, new) in puts.into_iter().chain(deletions) {
            if self.objects.get(&id).map(|served| served.object.hash) == new.as_ref().map(|new| new.hash) {
                continue;
            }
            self.version += 1;
            let old = match new.clone() {
                Some(object) => self.objects.insert(id.clone(), Served { version: self.version, object }),
                None => self.objects.remove(&id),
            };
            if was_whole {
                let history = self.histories.entry(id.resource().into()).or_default();
                let event = Event { version: self.version, id, old, new };
                history.bytes += event.bytes();
                history.events.push_back(event);
            }
        }
        if !was_whole {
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
    fn the_history_gives_back_earlier_states_and_says_when_it_no_longer_can() {
        let mut view = View::new(0, Resource::built_in().filter_map(|resource| resource.description()));
        let services = view.resources()["v1/services"].clone();
        view.apply(service(0));
        let early = view.version();
        view.apply(service(1));
        let then = view.at(&services, None, early).unwrap();
        assert_eq!(then.values().next().map(|served| &served.object), service(0).values().flatten().next());

        (2..HISTORY_EVENTS + 9).for_each(|revision| view.apply(service(revision)));
        assert!(view.at(&services, None, early).is_none());
        assert!(view.events_after("v1/pods", early).is_some(), "a busy kind must not cost a quiet one its history");
        assert!(view.events_after("v1/pods", view.version() + 1).is_none());
    }
}
