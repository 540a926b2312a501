//! What the tracker knows about one version of one external provider.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use tokio::sync::Notify;

use super::backlog::{Backlog, Entry, Priority};
use crate::dns::{
    leftovers::{Clock, Leftovers},
    model::{Model, ProviderConfig, RecordKey},
    name::Name,
    providers::Secret,
    records::ProviderError,
};

/// The CRD's limit on `status.managedZones`.
const MAX_MANAGED_ZONES: usize = 128;

/// Whether a provider works. `Ok` holds a remark for its `Ready` message, which may be empty.
pub type Health = Result<String, ProviderError>;

pub struct ProviderState {
    pub provider: Arc<ProviderConfig>,
    /// The names at which the provider is not known to have the desired records, each with the error of its last
    /// attempt if that failed.
    pub unsynced: HashMap<Name, Option<ProviderError>>,
    /// `None` until the provider has been tried with its present spec.
    pub health: Option<Health>,
    pub leftovers: Leftovers,
    /// The zones that, by the last listing, may still have our records for names which now belong to another zone.
    pub(super) zones_with_moved_names: BTreeSet<Name>,
    /// The provider's Secrets by name, as they were last seen.
    pub last_secrets: BTreeMap<String, Arc<Secret>>,
    /// A Secret does not exist and was never seen, so no record can be removed.
    pub lacks_secret: bool,
    /// Every name has been read and compared with its desired records at least once.
    pub(super) is_verified: bool,
    /// The provider is being deleted, and its publisher has nothing left to do.
    pub is_cleaned_up: bool,
    /// The names to send next.
    pub(super) queued: Backlog,
    /// The names of the round that is under way.
    pub(super) in_flight: Vec<(Name, Entry)>,
    /// Names that have moved to another provider, with their namespaces. They are deleted here only after the other
    /// provider has accepted them.
    pub(super) postponed: HashMap<Name, Arc<str>>,
    pub(super) wake_publisher: Arc<Notify>,
}

impl ProviderState {
    /// A new or changed spec may point at another server, so every name starts as unsynced.
    pub(super) fn new(model: &Model, provider: &Arc<ProviderConfig>, leftovers: Leftovers) -> Self {
        Self {
            provider: provider.clone(),
            unsynced: model.candidates.at_provider(&provider.name).map(|(name, _)| (name.clone(), None)).collect(),
            health: None,
            leftovers,
            zones_with_moved_names: BTreeSet::new(),
            last_secrets: BTreeMap::new(),
            lacks_secret: false,
            is_verified: false,
            is_cleaned_up: false,
            queued: Backlog::default(),
            in_flight: Vec::new(),
            postponed: HashMap::new(),
            wake_publisher: Arc::default(),
        }
    }

    /// Takes over the unfinished work of the provider's previous version.
    pub(super) fn inherit(&mut self, mut previous: Self) {
        previous.abort_round();
        previous.resume_all_postponed();
        self.unsynced.extend(previous.unsynced.into_keys().map(|name| (name, None)));
        self.queued = previous.queued;
        self.last_secrets = previous.last_secrets;
        if previous.provider.uid == self.provider.uid {
            self.leftovers = previous.leftovers;
        }
    }

    /// The next value of `status.managedZones`, from which a restarted operator learns the former zones. Only RFC 2136
    /// needs them. The other providers list all their records, whichever zones the spec names.
    pub fn managed_zones(&self, stored: &[String], clock: Clock) -> Vec<String> {
        let ProviderConfig { spec, zones, former_zones, .. } = &*self.provider;
        if spec.rfc2136.is_none() {
            return Vec::new();
        }
        let may_have_records = |zone: &&Name| {
            let is_in_zone = |name: &Name| name.is_in(zone) && name.zone_among(zones).is_none();
            !self.is_verified
                || self.zones_with_moved_names.contains(*zone)
                || self.leftovers.until(clock).is_some()
                || self.unsynced.keys().any(is_in_zone)
        };
        let is_stored = |zone: &&Name| stored.iter().any(|listed| **listed == ***zone);
        let unfinished = former_zones.iter().filter(is_stored).filter(may_have_records);
        zones.iter().chain(unfinished).take(MAX_MANAGED_ZONES).map(ToString::to_string).collect()
    }

    /// Queues a name to be compared with what the provider has.
    pub(super) fn queue_verification(&mut self, model: &Model, name: &Name) {
        let namespace = model.namespace_of(&RecordKey::new(&self.provider.name, name));
        self.queued.push(name, &namespace, Priority::Verify, false);
        self.wake_publisher.notify_one();
    }

    /// Marks a name as unsynced and queues it. `is_new` says that no binding wanted the name before.
    pub(super) fn queue_change(&mut self, name: &Name, namespace: &Arc<str>, is_new: bool) {
        let was_unsynced = self.unsynced.insert(name.clone(), None).is_some();
        self.queued.push(name, namespace, Priority::Change, is_new && !was_unsynced);
        self.wake_publisher.notify_one();
    }

    pub(super) fn retry_failed(&mut self, model: &Model) {
        let failed = self.unsynced.iter().filter(|(_, error)| error.is_some());
        for name in failed.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.queue_verification(model, &name);
        }
    }

    pub(super) fn resume_postponed(&mut self, name: &Name) {
        if let Some(namespace) = self.postponed.remove(name) {
            self.queued.push(name, &namespace, Priority::Change, false);
            self.wake_publisher.notify_one();
        }
    }

    pub(super) fn resume_all_postponed(&mut self) {
        for name in self.postponed.keys().cloned().collect::<Vec<_>>() {
            self.resume_postponed(&name);
        }
    }

    /// Ends a round, and queues the names that are not `finished` again.
    pub(super) fn end_round(&mut self, finished: &HashSet<&Name>, provider_is_up: bool) {
        self.in_flight.retain(|(name, _)| !finished.contains(name));
        if !provider_is_up {
            return self.abort_round();
        }
        for (name, entry) in &mut self.in_flight {
            // A name that was queued again may have been dropped meanwhile, and its binding then awaits a result.
            entry.never_sent &= self.queued.get(name).is_none();
        }
        self.queued.put_back(std::mem::take(&mut self.in_flight));
    }

    /// Queues the names of an interrupted round again. Any of them may have reached the provider.
    pub(super) fn abort_round(&mut self) {
        for (_, entry) in &mut self.in_flight {
            entry.never_sent = false;
        }
        self.queued.put_back(std::mem::take(&mut self.in_flight));
    }
}
