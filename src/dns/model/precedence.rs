//! Chooses the holder of a name that several bindings want, and joins the records of shared bindings.
//!
//! The binding whose status says that it holds the name keeps it. Among equals, the oldest binding wins. Only the
//! objects decide this, so all replicas agree, before and after a restart.

use std::sync::Arc;

use super::{Binding, DesiredRecords, RecordKey, hash_ring::HashRing, holders::Holders};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        name::Name,
        records::{Records, Value},
    },
    k8s::key::ObjectKey,
};

/// What one binding wants at one name.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub records: Arc<Records>,
    /// Its entry in `status.heldNames`: `<provider>/<name or template of the spec>`.
    pub held_name: Arc<str>,
    /// The most addresses of each family.
    pub address_limit: u32,
    /// The limit has left some addresses out.
    pub is_capped: bool,
}

impl Candidate {
    /// The name or template of the spec that the candidate comes from.
    pub fn spec_name(&self) -> &str {
        self.held_name.split_once('/').map_or(&self.held_name, |(_, spec_name)| spec_name)
    }
}

/// The evidence that a binding holds a name, strongest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// The status lists the name itself.
    ByName,
    /// `status.heldNames` lists the template or base name that produces this name, but not the name itself, as when a
    /// node has just joined.
    ByTemplate,
    /// The binding was restored with our finalizer, so it had records when the backup was made.
    ByFinalizer,
    None,
}

/// A candidate together with its binding.
#[derive(Clone, Copy)]
pub struct Contender<'a> {
    pub binding: &'a Binding,
    pub candidate: &'a Candidate,
}

impl<'a> Contender<'a> {
    fn key(self) -> &'a ObjectKey {
        &self.binding.object.meta.key
    }

    fn awaits_first_value(self) -> bool {
        self.binding.awaits_first_value(&self.candidate.records)
    }

    fn evidence(self, RecordKey { provider, name }: &RecordKey) -> Evidence {
        let status = self.binding.effective_status();
        let conflict = DnsReason::Conflict.as_str();
        if status.problems.iter().any(|problem| *problem.name == **name && problem.reason == conflict) {
            Evidence::None
        } else if status.records.iter().any(|record| *record.name == **name && *record.provider == **provider)
            || status.held_names.iter().any(|held_name| held_name.split_once('/') == Some((provider, name)))
        {
            Evidence::ByName
        } else if status.held_names.iter().any(|held_name| **held_name == *self.candidate.held_name) {
            Evidence::ByTemplate
        } else if self.binding.was_restored_with_finalizer() {
            Evidence::ByFinalizer
        } else {
            Evidence::None
        }
    }

    pub fn is_recorded_holder(self, key: &RecordKey) -> bool {
        self.evidence(key) <= Evidence::ByTemplate
    }

    /// The binding that held the name before a restore, if this contender must give way to it.
    pub fn awaited_holder(self, key: &RecordKey, provider_holders: Option<&'a Holders>) -> Option<&'a str> {
        let spec_name = self.candidate.spec_name();
        let by_binding = self.binding.restored_holders().and_then(|holders| holders.get(spec_name));
        // A provider reserves a name for the holder's whole namespace, because the holder may come back renamed.
        let is_elsewhere =
            |holder: &&str| holder.split_once('/').is_some_and(|(namespace, _)| *namespace != *self.key().namespace);
        let by_provider = provider_holders.and_then(|holders| holders.get(spec_name)).filter(is_elsewhere);
        let holder = by_binding.or(by_provider)?;
        (self.evidence(key) != Evidence::ByName).then_some(holder)
    }

    fn desired(self, records: Arc<Records>, suspended: bool) -> DesiredRecords {
        let (holder, holder_uid) = (self.key().clone(), self.binding.object.meta.uid.as_str().into());
        DesiredRecords { records, holder, holder_uid, suspended, other_providers: Vec::new() }
    }
}

/// Returns the desired records of a name, and the sorted bindings that do not get the name. `provider_holders` are
/// those of a restored provider, and `provider_stays` is false if the provider is gone or is being deleted.
pub fn choose<'a>(
    key: &RecordKey,
    contenders: impl Iterator<Item = Contender<'a>>,
    previous: Option<&DesiredRecords>,
    provider_holders: Option<&'a Holders>,
    provider_stays: bool,
) -> (Option<DesiredRecords>, Vec<ObjectKey>) {
    let (mut deleted, mut waiting, mut eligible) = (Vec::new(), Vec::new(), Vec::new());
    for contender in contenders {
        if contender.binding.is_deleted() {
            deleted.push(contender);
        } else if provider_stays && contender.awaited_holder(key, provider_holders).is_some() {
            waiting.push(contender);
        } else {
            eligible.push(contender);
        }
    }
    // Once this cluster has published the name, the provider's records are no longer those of a backup.
    let may_be_restored = provider_stays
        && deleted.iter().all(|contender| contender.awaits_first_value())
        && previous.is_none_or(|previous| previous.suspended);

    let (mut desired, mut losers) = choose_among(key, eligible, may_be_restored);
    if desired.is_none() {
        // The provider's records stay while the holder is awaited, and when a binding that had no value is deleted.
        let placeholder = if waiting.is_empty() && may_be_restored { deleted.first() } else { waiting.first() };
        desired = placeholder.map(|contender| contender.desired(Arc::default(), true));
    }
    losers.extend(waiting.iter().map(|contender| contender.key().clone()));
    losers.sort_unstable();
    (desired, losers)
}

fn choose_among(
    key: &RecordKey,
    mut contenders: Vec<Contender>,
    may_be_restored: bool,
) -> (Option<DesiredRecords>, Vec<ObjectKey>) {
    contenders.sort_by_cached_key(|contender| (contender.evidence(key), contender.binding.object.meta.created));
    let Some((&holder, others)) = contenders.split_first() else { return (None, Vec::new()) };
    let (mut joined, mut losers) = (vec![holder], Vec::new());
    // The first contender that has values decides what the others must match.
    let mut first_values = &holder.candidate.records.values;
    for &other in others.iter().filter(|other| other.key() != holder.key()) {
        let values = &other.candidate.records.values;
        let may_share =
            holder.binding.is_shared() && other.binding.is_shared() && holder.key().namespace == other.key().namespace;
        if may_share && can_join(first_values, values) {
            joined.push(other);
            if first_values.is_empty() {
                first_values = values;
            }
        } else {
            losers.push(other.key().clone());
        }
    }
    // The name is suspended only if every binding that shares it is.
    let is_suspended = |one: &Contender| one.binding.is_suspended() || (may_be_restored && one.awaits_first_value());
    let first_active = joined.iter().find(|contender| !is_suspended(contender));
    let records = if joined.len() == 1 {
        holder.candidate.records.clone()
    } else {
        Arc::new(join(&key.name, first_active.unwrap_or(&holder).candidate, &joined))
    };
    (Some(holder.desired(records, first_active.is_none())), losers)
}

/// Addresses can be joined with any addresses, but a host name or an SRV record only with an equal one.
fn can_join(values: &[Value], others: &[Value]) -> bool {
    match (values.first(), others.first()) {
        (None, _) | (_, None) | (Some(Value::Address(_)), Some(Value::Address(_))) => true,
        (Some(value), Some(other)) => value == other,
    }
}

/// Joins the values of all contenders. The TTL, the limit, the port and the tags come from `base`.
fn join(name: &Name, base: &Candidate, contenders: &[Contender]) -> Records {
    let values = || contenders.iter().flat_map(|contender| &contender.candidate.records.values);
    let ring: HashRing = values().filter_map(Value::address).collect();
    let (addresses, _) = ring.subset(name, base.address_limit as usize);
    let other_values = values().filter(|value| value.address().is_none()).cloned();
    let joined =
        Records::new(base.records.ttl, addresses.into_iter().map(Value::Address).chain(other_values).collect());
    Records { port: base.records.port, tags: base.records.tags.clone(), ..joined }
}
