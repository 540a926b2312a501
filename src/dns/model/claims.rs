//! Who wants each name at each provider, and who gets it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::{binding::Binding, hash_ring::Ring, holders::Holders};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        name::Name,
        records::{Records, Value},
    },
    k8s::key::ObjectKey,
};

/// One name at one provider.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub provider: Arc<str>,
    pub name: Name,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub records: Arc<Records>,
    /// The entry of `status.heldNames` that stands for it.
    pub title: Arc<str>,
    /// The limit on addresses, per family.
    pub limit: u32,
    pub capped: bool,
}

impl Claim {
    /// The name or template of the spec that it comes from.
    pub fn written(&self) -> &str {
        self.title.split_once('/').map_or(&self.title, |(_, written)| written)
    }
}

/// A binding, and the node that a name with `{node}` was made for.
pub type Claimant = (ObjectKey, Option<Arc<str>>);

/// What a slot should hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub records: Arc<Records>,
    pub holder: ObjectKey,
    /// Empty if the holder was deleted with its CRD.
    pub holder_uid: Arc<str>,
    /// Its binding is suspended, unreadable or waiting for the rest of a restore, so what the provider has must stay.
    pub frozen: bool,
    /// Other providers that want the name too. What one of them has marked is not to be adopted.
    pub rivals: Vec<Arc<str>>,
}

#[derive(Default)]
pub struct Contest {
    pub claims: Vec<(Claimant, Claim)>,
    /// `None` if every claimant is being deleted.
    pub wanted: Option<Wanted>,
    /// Sorted.
    pub losers: Vec<ObjectKey>,
}

impl Contest {
    pub fn claim_of(&self, binding: &ObjectKey) -> Option<&Claim> {
        let first = self.claims.partition_point(|((claimant, _), _)| claimant < binding);
        self.claims.get(first).filter(|((claimant, _), _)| claimant == binding).map(|(_, claim)| claim)
    }

    /// `None` also while every claimant waits for the holder to be restored.
    pub fn holder(&self) -> Option<&ObjectKey> {
        let holder = &self.wanted.as_ref()?.holder;
        self.losers.binary_search(holder).is_err().then_some(holder)
    }
}

#[derive(Default)]
pub struct Claims {
    slots: BTreeMap<Arc<str>, HashMap<Name, Contest>>,
    set_counts: HashMap<Arc<str>, usize>,
    /// The slots that a binding has lost to another namespace.
    disputed: BTreeSet<Slot>,
}

impl Claims {
    pub fn get(&self, slot: &Slot) -> Option<&Contest> {
        self.slots.get(&slot.provider)?.get(&slot.name)
    }

    pub fn at(&self, provider: &str) -> impl Iterator<Item = (&Name, &Contest)> + use<'_> {
        self.slots.get(provider).into_iter().flatten()
    }

    /// How many record sets are wanted at a provider.
    pub fn set_count(&self, provider: &str) -> usize {
        self.set_counts.get(provider).copied().unwrap_or(0)
    }

    pub fn is_disputed(&self, slot: &Slot) -> bool {
        self.disputed.contains(slot)
    }

    pub fn disputed(&self) -> impl Iterator<Item = &Slot> {
        self.disputed.iter()
    }

    /// Returns whether that changed anything. If so, `settle` the slot.
    pub fn set(&mut self, slot: &Slot, claimant: &Claimant, claim: Option<Claim>) -> bool {
        let contest = self.slots.entry(slot.provider.clone()).or_default().entry(slot.name.clone()).or_default();
        match (contest.claims.binary_search_by(|(other, _)| other.cmp(claimant)), claim) {
            (Ok(index), Some(claim)) if contest.claims[index].1 == claim => return false,
            (Ok(index), Some(claim)) => contest.claims[index].1 = claim,
            (Ok(index), None) => drop(contest.claims.remove(index)),
            (Err(index), Some(claim)) => {
                contest.claims.reserve_exact(1);
                contest.claims.insert(index, (claimant.clone(), claim));
            }
            (Err(_), None) => {}
        }
        true
    }

    /// Decides who gets the slot. Returns whether what it should hold has changed.
    pub fn settle(
        &mut self,
        slot: &Slot,
        bindings: &BTreeMap<ObjectKey, Binding>,
        reserved: Option<&Holders>,
        provider_stays: bool,
    ) -> bool {
        let Some(names) = self.slots.get_mut(&slot.provider) else { return false };
        let Some(contest) = names.get_mut(&slot.name) else { return false };
        let known = contest.claims.iter().filter_map(|((key, _), claim)| Some((bindings.get(key)?, claim)));
        let (leaving, living): (Vec<_>, Vec<_>) = known.partition(|(binding, _)| binding.is_leaving());
        // Records that this cluster is known to have published are not those of a backup.
        let may_be_restored = provider_stays
            && leaving.iter().all(|(binding, claim)| awaits_values(binding, claim))
            && contest.wanted.as_ref().is_none_or(|wanted| wanted.frozen);
        let (waiting, ready): (Vec<_>, Vec<_>) = living
            .into_iter()
            .partition(|(binding, claim)| provider_stays && awaited_holder(binding, reserved, slot, claim).is_some());
        let (mut wanted, mut losers) = decide(slot, ready, may_be_restored);
        // A binding that goes before it has had a value takes nothing with it.
        let idle = waiting.first().or(leaving.first().filter(|_| may_be_restored));
        if let (None, Some((first, _))) = (&wanted, idle) {
            wanted = Some(Wanted::new(first, Arc::default(), true));
        }
        losers.extend(waiting.iter().map(|(binding, _)| binding.object.meta.key.clone()));
        losers.sort_unstable();
        let sets = |wanted: &Option<Wanted>| wanted.as_ref().map_or(0, |wanted| wanted.records.sets().count());
        let count = self.set_counts.entry(slot.provider.clone()).or_default();
        *count = *count + sets(&wanted) - sets(&contest.wanted);
        let changed = contest.wanted != wanted;
        (contest.wanted, contest.losers) = (wanted, losers);
        let holder = contest.holder();
        if holder.is_some_and(|holder| contest.losers.iter().any(|loser| loser.namespace != holder.namespace)) {
            self.disputed.insert(slot.clone());
        } else {
            self.disputed.remove(slot);
        }
        if contest.claims.is_empty() {
            names.remove(&slot.name);
        }
        changed
    }
}

impl Wanted {
    fn new(holder: &Binding, records: Arc<Records>, frozen: bool) -> Self {
        let (holder, holder_uid) = (holder.object.meta.key.clone(), holder.object.meta.uid.as_str().into());
        Self { records, holder, holder_uid, frozen, rivals: Vec::new() }
    }
}

pub fn awaits_values(binding: &Binding, claim: &Claim) -> bool {
    binding.may_be_restored && claim.records.values.is_empty()
}

/// The binding that held a name before a restore, if this claim must give way to it.
pub fn awaited_holder<'a>(
    binding: &'a Binding,
    reserved: Option<&'a Holders>,
    slot: &Slot,
    claim: &Claim,
) -> Option<&'a str> {
    let namespace = &*binding.object.meta.key.namespace;
    let is_elsewhere = |holder: &&str| holder.split_once('/').is_some_and(|(other, _)| other != namespace);
    let by_provider = reserved.and_then(|holders| holders.get(claim.written())).filter(is_elsewhere);
    let awaited = binding.awaited_holders().and_then(|holders| holders.get(claim.written())).or(by_provider)?;
    (hold(binding, slot, claim) != Hold::VeryName).then_some(awaited)
}

pub fn is_recorded_holder(binding: &Binding, slot: &Slot, claim: &Claim) -> bool {
    hold(binding, slot, claim) <= Hold::Title
}

/// How well a binding holds a name. The status is the record of this, so all replicas agree, before and
/// after a restart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Hold {
    VeryName,
    /// It holds the template, or the name from which this one is made. That may be news to it.
    Title,
    /// It had records when a backup was made.
    Finalizer,
    None,
}

fn hold(binding: &Binding, Slot { provider, name }: &Slot, claim: &Claim) -> Hold {
    let status = binding.holdings();
    let is_listed = status.records.iter().any(|record| *record.name == **name && *record.provider == **provider);
    if status.problems.iter().any(|problem| *problem.name == **name && problem.reason == DnsReason::Conflict.as_str()) {
        Hold::None
    } else if is_listed || status.held_names.iter().any(|title| title.split_once('/') == Some((provider, name))) {
        Hold::VeryName
    } else if status.held_names.iter().any(|title| **title == *claim.title) {
        Hold::Title
    } else if binding.came_with_finalizer() {
        Hold::Finalizer
    } else {
        Hold::None
    }
}

fn decide(slot: &Slot, mut claims: Vec<(&Binding, &Claim)>, may_be_restored: bool) -> (Option<Wanted>, Vec<ObjectKey>) {
    claims.sort_by_cached_key(|(binding, claim)| (hold(binding, slot, claim), binding.object.meta.created));
    let Some(((holder, held), others)) = claims.split_first() else { return (None, Vec::new()) };
    let is_live =
        |binding: &Binding, claim: &Claim| !(binding.is_frozen() || may_be_restored && awaits_values(binding, claim));
    let (mut joined, mut losers) = (vec![*held], Vec::new());
    let mut live = is_live(holder, held).then_some(*held);
    // A host name or an SRV record cannot be joined with anything but its like.
    let sole = |values: &[Value]| values.first().filter(|value| !matches!(value, Value::Address(_))).cloned();
    let mut shape = Some(&held.records.values).filter(|values| !values.is_empty()).map(|values| sole(values));
    for (other, claim) in others {
        let (values, key, holder_key) = (&claim.records.values, &other.object.meta.key, &holder.object.meta.key);
        if key == holder_key {
            continue;
        }
        let shares = holder.is_shared() && other.is_shared() && holder_key.namespace == key.namespace;
        if shares && (values.is_empty() || *shape.get_or_insert_with(|| sole(values)) == sole(values)) {
            joined.push(*claim);
            live = live.or(is_live(other, claim).then_some(*claim));
        } else {
            losers.push(key.clone());
        }
    }
    let records = if joined.len() == 1 {
        held.records.clone()
    } else {
        Arc::new(join(&slot.name, live.unwrap_or(held), &joined))
    };
    (Some(Wanted::new(holder, records, live.is_none())), losers)
}

/// `held` gives all but the values.
fn join(name: &Name, held: &Claim, all: &[&Claim]) -> Records {
    let values = || all.iter().flat_map(|claim| &claim.records.values);
    let ring: Ring = values().filter_map(Value::address).collect();
    let addresses = ring.subset(name, held.limit as usize).0.into_iter().map(Value::Address);
    let rest = values().filter(|value| !matches!(value, Value::Address(_))).cloned();
    let Records { ttl, values, .. } = Records::new(held.records.ttl, addresses.chain(rest).collect());
    Records { ttl, values, port: held.records.port, tags: held.records.tags.clone() }
}
