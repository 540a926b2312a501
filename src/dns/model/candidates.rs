//! Which bindings want each name at each provider, and what follows from that. `precedence.rs` has the rules.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::{
    Binding, DesiredRecords, RecordKey,
    holders::Holders,
    precedence::{self, Candidate, Contender},
};
use crate::{dns::name::Name, k8s::key::ObjectKey};

/// Where a candidate comes from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CandidateId {
    pub binding: ObjectKey,
    /// For a per-member name.
    pub member: Option<Arc<str>>,
}

/// All candidates for one name, and the result of choosing among them.
#[derive(Default)]
pub struct Candidates {
    /// Sorted by ID.
    pub(super) entries: Vec<(CandidateId, Candidate)>,
    /// `None` if every candidate's binding is being deleted.
    pub desired: Option<DesiredRecords>,
    /// The bindings that do not get the name, sorted.
    pub(super) losers: Vec<ObjectKey>,
}

impl Candidates {
    /// The binding's first candidate.
    pub fn of(&self, binding: &ObjectKey) -> Option<&Candidate> {
        let index = self.entries.partition_point(|(id, _)| id.binding < *binding);
        let (id, candidate) = self.entries.get(index)?;
        (id.binding == *binding).then_some(candidate)
    }

    pub fn bindings(&self) -> impl Iterator<Item = &ObjectKey> {
        self.entries.iter().map(|(id, _)| &id.binding)
    }

    pub fn has_lost(&self, binding: &ObjectKey) -> bool {
        self.losers.binary_search(binding).is_ok()
    }

    /// Whether the name has the very record sets that the binding wants, even if another binding holds it.
    pub fn is_granted(&self, binding: &ObjectKey) -> bool {
        let (Some(candidate), Some(desired)) = (self.of(binding), &self.desired) else { return false };
        let (wanted, given) = (&candidate.records, &desired.records);
        !wanted.values.is_empty()
            && !desired.suspended
            && (wanted.port, &wanted.options) == (given.port, &given.options)
            && wanted.sets().all(|set| given.sets().any(|other| other == set))
    }

    /// Also `None` while every candidate waits for the holder to be restored.
    pub fn holder(&self) -> Option<&ObjectKey> {
        let holder = &self.desired.as_ref()?.holder;
        (!self.has_lost(holder)).then_some(holder)
    }

    fn record_set_count(&self) -> usize {
        self.desired.as_ref().map_or(0, |desired| desired.records.sets().count())
    }
}

#[derive(Default)]
pub struct CandidateIndex {
    by_provider: BTreeMap<Arc<str>, HashMap<Name, Candidates>>,
    record_set_counts: HashMap<Arc<str>, usize>,
    /// The names that a binding has lost to another namespace.
    cross_namespace_conflicts: BTreeSet<RecordKey>,
}

impl CandidateIndex {
    pub fn get(&self, key: &RecordKey) -> Option<&Candidates> {
        self.by_provider.get(&key.provider)?.get(&key.name)
    }

    pub fn contains(&self, key: &RecordKey) -> bool {
        self.get(key).is_some()
    }

    /// The bindings that want a name.
    pub fn bindings_for(&self, key: &RecordKey) -> impl Iterator<Item = &ObjectKey> + use<'_> {
        self.get(key).into_iter().flat_map(Candidates::bindings)
    }

    pub fn at_provider(&self, provider: &str) -> impl Iterator<Item = (&Name, &Candidates)> + use<'_> {
        self.by_provider.get(provider).into_iter().flatten()
    }

    /// How many record sets are desired at a provider.
    pub fn record_set_count(&self, provider: &str) -> usize {
        self.record_set_counts.get(provider).copied().unwrap_or(0)
    }

    pub(super) fn has_cross_namespace_conflict(&self, key: &RecordKey) -> bool {
        self.cross_namespace_conflicts.contains(key)
    }

    pub(super) fn cross_namespace_conflicts(&self) -> impl Iterator<Item = &RecordKey> {
        self.cross_namespace_conflicts.iter()
    }

    /// Adds, replaces or removes a candidate. Returns whether [`Self::choose_holder`] must follow.
    pub(super) fn set(&mut self, key: &RecordKey, id: &CandidateId, candidate: Option<Candidate>) -> bool {
        let names = self.by_provider.entry(key.provider.clone()).or_default();
        let entries = &mut names.entry(key.name.clone()).or_default().entries;
        match (entries.binary_search_by(|(other, _)| other.cmp(id)), candidate) {
            (Ok(index), Some(candidate)) if entries[index].1 == candidate => return false,
            (Ok(index), Some(candidate)) => entries[index].1 = candidate,
            (Ok(index), None) => drop(entries.remove(index)),
            (Err(index), Some(candidate)) => {
                // Nearly every name has one candidate, and a list would otherwise allocate room for four.
                entries.reserve_exact(1);
                entries.insert(index, (id.clone(), candidate));
            }
            (Err(_), None) => {}
        }
        true
    }

    /// Decides who gets a name. Returns whether its desired records have changed.
    pub(super) fn choose_holder(
        &mut self,
        key: &RecordKey,
        bindings: &BTreeMap<ObjectKey, Binding>,
        provider_holders: Option<&Holders>,
        provider_stays: bool,
        barred: &[ObjectKey],
    ) -> bool {
        let Some(names) = self.by_provider.get_mut(&key.provider) else { return false };
        let Some(candidates) = names.get_mut(&key.name) else { return false };
        let entries = candidates.entries.iter();
        let contenders =
            entries.filter_map(|(id, candidate)| Some(Contender { binding: bindings.get(&id.binding)?, candidate }));
        let previous = candidates.desired.as_ref();
        let (desired, losers) = precedence::choose(key, contenders, previous, provider_holders, provider_stays, barred);

        let changed = candidates.desired != desired;
        let count = self.record_set_counts.entry(key.provider.clone()).or_default();
        *count -= candidates.record_set_count();
        candidates.desired = desired;
        candidates.losers = losers;
        *count += candidates.record_set_count();

        let holder = candidates.holder();
        if holder.is_some_and(|holder| candidates.losers.iter().any(|loser| loser.namespace != holder.namespace)) {
            self.cross_namespace_conflicts.insert(key.clone());
        } else {
            self.cross_namespace_conflicts.remove(key);
        }
        if candidates.entries.is_empty() {
            names.remove(&key.name);
        }
        changed
    }
}
