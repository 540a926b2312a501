//! Chooses the holder of a name that several bindings want, and joins the records that can stand together.
//!
//! The binding whose status says that it holds the name keeps it. Among equals, the oldest binding wins. Only the
//! objects decide this, so all replicas agree, before and after a restart.

use std::sync::Arc;

use super::{
    Binding, DesiredRecords, ProviderConfig, RecordKey, fixed::MAX_RECORD_BYTES, hash_ring::HashRing, holders::Holders,
};
use crate::{
    api::{PublishedRecord, reasons::dns::DnsReason},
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
    /// No other record can stand beside these, as with a CNAME or a delegation.
    pub is_exclusive: bool,
}

impl Candidate {
    pub fn new(
        provider: &ProviderConfig,
        name: &Name,
        records: Records,
        held_name: Arc<str>,
        address_limit: u32,
        is_capped: bool,
    ) -> Self {
        // At the apex a host name is an alias, which the provider turns into addresses.
        let is_cname = matches!(records.values[..], [Value::Host(_)]) && !provider.zones.contains(name);
        let is_exclusive = is_cname || records.is_delegation();
        Self { records: Arc::new(records), held_name, address_limit, is_capped, is_exclusive }
    }

    /// Whether it has only records such as TXT and MX, which can be added to those of any other binding.
    fn is_addition(&self) -> bool {
        let values = &self.records.values;
        !self.is_exclusive && values.first().is_some_and(|value| !value.type_().is_whole_set())
    }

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
        // Wanting the same records as the holder gives no right to the name.
        let lists_name = |record: &PublishedRecord| {
            *record.name == **name && *record.provider == **provider && !record.held_by_other
        };
        if status.problems.iter().any(|problem| *problem.name == **name && problem.reason == conflict) {
            Evidence::None
        } else if status.records.iter().any(lists_name)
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
/// those of a restored provider, and `provider_stays` is false if the provider is gone or is being deleted. The
/// bindings in `barred` have to wait.
pub fn choose<'a>(
    key: &RecordKey,
    contenders: impl Iterator<Item = Contender<'a>>,
    previous: Option<&DesiredRecords>,
    provider_holders: Option<&'a Holders>,
    provider_stays: bool,
    barred: &[ObjectKey],
) -> (Option<DesiredRecords>, Vec<ObjectKey>) {
    let (mut deleted, mut waiting, mut eligible) = (Vec::new(), Vec::new(), Vec::new());
    for contender in contenders {
        if contender.binding.is_deleted() {
            deleted.push(contender);
        } else if provider_stays
            && (contender.awaited_holder(key, provider_holders).is_some() || barred.contains(contender.key()))
        {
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
    let (mut group, mut losers) = (Group::default(), Vec::new());
    group.push(holder);
    for &other in others.iter().filter(|other| other.key() != holder.key()) {
        if holder.key().namespace == other.key().namespace && group.admits(other) {
            group.push(other);
        } else {
            losers.push(other.key().clone());
        }
    }
    let joined = group.members;
    // The name is suspended only if every binding that shares it is.
    let is_suspended = |one: &Contender| one.binding.is_suspended() || (may_be_restored && one.awaits_first_value());
    let first_active = joined.iter().find(|contender| !is_suspended(contender));
    let records = if joined.len() == 1 {
        holder.candidate.records.clone()
    } else {
        // The settings of the addresses matter more than those of a TXT record beside them.
        let mut ranked = joined.clone();
        ranked.sort_by_key(|one| {
            (one.candidate.is_addition(), one.candidate.records.values.is_empty(), is_suspended(one))
        });
        Arc::new(join(&key.name, &ranked))
    };
    (Some(holder.desired(records, first_active.is_none())), losers)
}

/// The bindings of one namespace that get a name together.
#[derive(Default)]
struct Group<'a> {
    members: Vec<Contender<'a>>,
    /// The member that the others must match. It is no mere addition, and has values if any such member has.
    main: Option<Contender<'a>>,
    /// The first share group that a member has.
    share_group: &'a str,
    has_additions: bool,
    /// The size of the values that no limit on addresses applies to.
    bytes: usize,
}

fn unlimited_bytes(candidate: &Candidate) -> usize {
    candidate.records.values.iter().filter(|value| !value.type_().is_whole_set()).map(Value::bytes).sum()
}

impl<'a> Group<'a> {
    fn push(&mut self, contender: Contender<'a>) {
        if contender.candidate.is_addition() {
            self.has_additions = true;
        } else if self.main.is_none_or(|main| main.candidate.records.values.is_empty()) {
            self.main = Some(contender);
        }
        if self.share_group.is_empty() {
            self.share_group = contender.binding.share_group();
        }
        self.bytes += unlimited_bytes(contender.candidate);
        self.members.push(contender);
    }

    fn admits(&self, other: Contender) -> bool {
        if self.bytes + unlimited_bytes(other.candidate) > MAX_RECORD_BYTES {
            return false;
        }
        if other.candidate.is_addition() {
            return self.main.is_none_or(|main| !main.candidate.is_exclusive);
        }
        if self.has_additions && other.candidate.is_exclusive {
            return false;
        }
        let Some(main) = self.main else { return true };
        let groups = [self.share_group, other.binding.share_group()];
        main.binding.is_shared()
            && other.binding.is_shared()
            && (groups[0] == groups[1] || groups.contains(&""))
            && can_join(&main.candidate.records.values, &other.candidate.records.values)
    }
}

/// Addresses can be joined with any addresses, but a host name or an SRV record only with an equal one.
fn can_join(values: &[Value], others: &[Value]) -> bool {
    match (values.first(), others.first()) {
        (None, _) | (_, None) | (Some(Value::Address(_)), Some(Value::Address(_))) => true,
        (Some(value), Some(other)) => value == other,
    }
}

/// Joins the values of all contenders. The limit, the port and the options come from the first, and the TTL from the
/// first that has values.
fn join(name: &Name, contenders: &[Contender]) -> Records {
    let base = contenders[0].candidate;
    let with_values = contenders.iter().map(|one| one.candidate).find(|one| !one.records.values.is_empty());
    let values = || contenders.iter().flat_map(|contender| &contender.candidate.records.values);
    let ring: HashRing = values().filter_map(Value::address).collect();
    let (addresses, _) = ring.subset(name, base.address_limit as usize);
    let other_values = values().filter(|value| value.address().is_none()).cloned();
    let joined = Records::new(
        with_values.unwrap_or(base).records.ttl,
        addresses.into_iter().map(Value::Address).chain(other_values).collect(),
    );
    Records { port: base.records.port, options: base.records.options.clone(), ..joined }
}
