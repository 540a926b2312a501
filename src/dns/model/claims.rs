//! Who wants each name at each provider, and who gets it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::ring::Ring;
use crate::{
    dns::{
        name::Name,
        records::{Records, Value},
    },
    runtime::{key::ObjectKey, view},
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

/// A binding, and the node that a name with `{node}` was made for.
pub type Claimant = (ObjectKey, Option<Arc<str>>);

/// What a slot should hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub records: Arc<Records>,
    pub holder: ObjectKey,
    pub holder_uid: Arc<str>,
    /// Its binding is suspended or unreadable, so what the provider has must stay.
    pub frozen: bool,
    /// Other providers that want the name too. What one of them has marked is not to be adopted.
    pub rivals: Vec<Arc<str>>,
}

#[derive(Default)]
pub struct Contest {
    pub claims: Vec<(Claimant, Claim)>,
    /// `None` if every claimant is being deleted.
    pub wanted: Option<Wanted>,
    pub losers: Vec<ObjectKey>,
}

#[derive(Default)]
pub struct Claims {
    slots: BTreeMap<Arc<str>, HashMap<Name, Contest>>,
    set_counts: HashMap<Arc<str>, usize>,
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
    pub fn settle<'a>(&mut self, slot: &Slot, binding: impl Fn(&ObjectKey) -> Option<&'a view::DnsBinding>) -> bool {
        let Some(names) = self.slots.get_mut(&slot.provider) else { return false };
        let Some(contest) = names.get_mut(&slot.name) else { return false };
        let living = contest.claims.iter().filter_map(|((key, _), claim)| Some((binding(key)?, claim)));
        let (wanted, losers) = decide(slot, living.filter(|(binding, _)| !binding.meta.deleting).collect());
        let sets = |wanted: &Option<Wanted>| wanted.as_ref().map_or(0, |wanted| wanted.records.sets().count());
        let count = self.set_counts.entry(slot.provider.clone()).or_default();
        *count = *count + sets(&wanted) - sets(&contest.wanted);
        let changed = contest.wanted != wanted;
        (contest.wanted, contest.losers) = (wanted, losers);
        if contest.claims.is_empty() {
            names.remove(&slot.name);
        }
        changed
    }
}

pub fn is_frozen(binding: &view::DnsBinding) -> bool {
    binding.spec.as_ref().map_or(true, |spec| spec.suspend)
}

/// How well a binding holds a name. The status is the record of this, so all replicas agree, before and
/// after a restart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Hold {
    VeryName,
    /// It holds the template, or the name from which this one is made. That may be news to it.
    Title,
    None,
}

fn hold(binding: &view::DnsBinding, Slot { provider, name }: &Slot, claim: &Claim) -> Hold {
    let status = &binding.status;
    let is_listed = status.records.iter().any(|record| *record.name == **name && *record.provider == **provider);
    if status.problems.iter().any(|problem| *problem.name == **name && problem.reason == "Conflict") {
        Hold::None
    } else if is_listed || status.held_names.iter().any(|title| title.split_once('/') == Some((provider, name))) {
        Hold::VeryName
    } else if status.held_names.iter().any(|title| **title == *claim.title) {
        Hold::Title
    } else {
        Hold::None
    }
}

fn decide(slot: &Slot, mut claims: Vec<(&view::DnsBinding, &Claim)>) -> (Option<Wanted>, Vec<ObjectKey>) {
    claims.sort_by_cached_key(|(binding, claim)| (hold(binding, slot, claim), binding.meta.created));
    let Some(((holder, held), others)) = claims.split_first() else { return (None, Vec::new()) };
    let is_shared = |binding: &view::DnsBinding| binding.spec.as_ref().is_ok_and(|spec| spec.shared);
    let (mut joined, mut losers) = (vec![*held], Vec::new());
    let mut live = (!is_frozen(holder)).then_some(*held);
    // A host name or an SRV record cannot be joined with anything but its like.
    let sole = |values: &[Value]| values.first().filter(|value| !matches!(value, Value::Address(_))).cloned();
    let mut shape = Some(&held.records.values).filter(|values| !values.is_empty()).map(|values| sole(values));
    for (other, claim) in others.iter().filter(|(other, _)| other.meta.key != holder.meta.key) {
        let values = &claim.records.values;
        let shares = is_shared(holder) && is_shared(other) && holder.meta.key.namespace == other.meta.key.namespace;
        if shares && (values.is_empty() || *shape.get_or_insert_with(|| sole(values)) == sole(values)) {
            joined.push(*claim);
            live = live.or((!is_frozen(other)).then_some(*claim));
        } else {
            losers.push(other.meta.key.clone());
        }
    }
    let records = if joined.len() == 1 {
        held.records.clone()
    } else {
        Arc::new(join(&slot.name, live.unwrap_or(held), &joined))
    };
    let (holder, holder_uid) = (holder.meta.key.clone(), holder.meta.uid.as_str().into());
    (Some(Wanted { records, holder, holder_uid, frozen: live.is_none(), rivals: Vec::new() }), losers)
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
