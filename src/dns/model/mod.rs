//! What every provider should hold, as a function of the cluster. It does no I/O, and every replica has one.
//!
//! ```text
//! Inputs ──indexes──▶ jobs ──admit──▶ resolve ──▶ claims ──settle──▶ Wanted per slot ──▶ Delta
//! ```

mod admission;
mod binding;
mod claims;
mod freeze;
pub mod holders;
mod jobs;
mod nodes;
mod providers;
mod quota;
mod refresh;
mod resolve;
mod ring;
pub mod seniority;
mod size;
mod source;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

pub use admission::{is_observed, is_recorded_as_admitted, recorded_spec};
pub use binding::Binding;
pub use claims::{Claims, Slot, Wanted};
use holders::{Holders, end_of_grace};
use jobs::Jobs;
use k8s_openapi::jiff::Timestamp;
use nodes::Nodes;
pub use providers::{Provider, Providers, type_name};
use quota::Quota;

use super::{
    records::ProviderError,
    views::{Exposure, Namespace, Service, Slice},
};
use crate::{
    api::reasons::dns::DnsReason,
    k8s::{key::ObjectKey, view},
    settings::dns_limits::DnsLimits,
    util::multimap::MultiMap,
};

/// Holds a binding or a provider until its records are gone from outside servers.
pub const FINALIZER: &str = "moorline.dev/dns-records";
/// About how many names one step works on.
const STEP_NAMES: usize = 1000;
/// A step takes no further binding after this long, since a binding with few names can have a huge source.
const STEP_TIME: Duration = Duration::from_millis(50);
const MAX_DISPUTES: usize = 1024;
/// A refused binding follows no nodes, so it is measured again this long after they change.
const REMEASURE_DELAY: Duration = Duration::from_secs(2);

/// The latest state of each object that has changed; `None` if it is gone.
pub type Changed<T> = BTreeMap<ObjectKey, Option<Arc<T>>>;

#[derive(Default)]
pub struct Inputs {
    pub now: Timestamp,
    /// This replica is the leader.
    pub leads: bool,
    pub default_zone: Option<String>,
    /// `None` if they are as before. A model that was never given any has no limits.
    pub limits: Option<DnsLimits>,
    pub providers: Changed<view::DnsProvider>,
    pub bindings: Changed<view::DnsBinding>,
    pub namespaces: Changed<Namespace>,
    pub services: Changed<Service>,
    pub slices: Changed<Slice>,
    pub nodes: Changed<view::Node>,
}

/// What some inputs changed.
#[derive(Default)]
pub struct Delta {
    /// Those that should now hold something else.
    pub slots: Vec<Slot>,
    /// Those of `slots` that nobody wanted before.
    pub fresh: BTreeSet<Slot>,
    /// The providers at which a dispute between namespaces may have begun or ended.
    pub disputes: BTreeSet<Arc<str>>,
    /// Those whose status may differ.
    pub bindings: BTreeSet<ObjectKey>,
    /// Claims that were given up.
    pub released: Vec<(ObjectKey, Slot)>,
    /// Claims that were given up before they had a value. What the provider has there is a leftover.
    pub abandoned: Vec<Slot>,
    /// A provider came, went or changed its spec.
    pub rerouted: bool,
}

#[derive(Default)]
pub struct Model {
    pub providers: Providers,
    pub bindings: BTreeMap<ObjectKey, Binding>,
    pub claims: Claims,
    nodes: Nodes,
    namespaces: HashMap<Arc<str>, Arc<Namespace>>,
    services: HashMap<ObjectKey, Arc<Service>>,
    /// By Service, and then by their own names.
    slices: HashMap<ObjectKey, BTreeMap<Arc<str>, Arc<Slice>>>,
    service_of_slice: HashMap<ObjectKey, ObjectKey>,
    service_users: MultiMap<ObjectKey, ObjectKey>,
    quota: Quota,
    jobs: Jobs,
    unsettled: BTreeSet<Slot>,
    now: Timestamp,
    leads: bool,
    /// For each restored provider: until when it keeps disputed names for their holders, and who those are.
    reserved: HashMap<Arc<str>, (Timestamp, Holders)>,
    /// When new or restored bindings stop waiting.
    alarms: BTreeSet<(Timestamp, ObjectKey)>,
    remeasure_at: Option<Timestamp>,
}

impl Model {
    pub fn wanted(&self, slot: &Slot) -> Option<&Wanted> {
        self.claims.get(slot)?.wanted.as_ref()
    }

    /// Whether a slot is claimed only by new bindings that have had no value for it.
    pub fn awaits_values(&self, slot: &Slot) -> bool {
        let Some(contest) = self.claims.get(slot) else { return false };
        contest.wanted.as_ref().is_some_and(|wanted| wanted.frozen)
            && contest.claims.iter().all(|((key, _), claim)| {
                self.bindings.get(key).is_some_and(|binding| claims::awaits_values(binding, claim))
            })
    }

    /// The other providers at which a slot's name should have records.
    pub fn elsewhere<'a>(&'a self, slot: &'a Slot) -> impl Iterator<Item = Slot> + 'a {
        let others = self.providers.iter().filter(|other| other.name != slot.provider);
        let slots = others.map(|other| Slot { provider: other.name.clone(), name: slot.name.clone() });
        slots.filter(|slot| self.wanted(slot).is_some_and(|wanted| !wanted.records.values.is_empty()))
    }

    /// What a provider is to be told of a slot.
    pub fn order(&self, slot: &Slot) -> Option<Wanted> {
        Some(Wanted { rivals: self.elsewhere(slot).map(|slot| slot.provider).collect(), ..self.wanted(slot)?.clone() })
    }

    /// Why a binding does not get a slot that it claims, if it does not.
    pub fn loss(&self, binding: &ObjectKey, slot: &Slot) -> Option<ProviderError> {
        let contest = self.claims.get(slot).filter(|contest| contest.losers.binary_search(binding).is_ok())?;
        let message = match contest.holder() {
            Some(holder) => format!("DnsBinding {holder} holds this name. Choose another, or remove it there."),
            None => format!(
                "DnsBinding {} held this name before the restore, and has ten minutes to come back. To take the name \
                 now, remove the annotation {} from this binding and from the DnsProvider.",
                self.awaited_holder(self.bindings.get(binding)?, slot, contest.claim_of(binding)?)?,
                holders::HELD_BY,
            ),
        };
        Some(ProviderError::new(DnsReason::Conflict, message))
    }

    /// The holder of a slot, once its status says so. Until then an older binding could still take the name.
    pub fn recorded_holder(&self, slot: &Slot) -> Option<&ObjectKey> {
        let contest = self.claims.get(slot)?;
        let holder = contest.holder()?;
        claims::is_recorded_holder(self.bindings.get(holder)?, slot, contest.claim_of(holder)?).then_some(holder)
    }

    /// Who holds the names at a provider that other namespaces want.
    pub fn disputes(&self, provider: &str) -> Holders {
        let mut holders = Holders::default();
        for slot in self.claims.disputed().filter(|slot| *slot.provider == *provider) {
            let Some((contest, holder)) = self.claims.get(slot).and_then(|c| Some((c, c.holder()?))) else { continue };
            let strangers = contest.losers.iter().filter(|loser| loser.namespace != holder.namespace);
            for lost in strangers.filter_map(|loser| contest.claim_of(loser)) {
                if holders.get(lost.written()).is_none() && self.recorded_holder(slot).is_some() {
                    holders.insert(lost.written(), holder);
                }
            }
            if holders.count() >= MAX_DISPUTES {
                break;
            }
        }
        holders
    }

    fn awaited_holder<'a>(&'a self, binding: &'a Binding, slot: &Slot, claim: &claims::Claim) -> Option<&'a str> {
        claims::awaited_holder(binding, self.awaited_holders(&slot.provider), slot, claim)
    }

    /// For a restored provider, the holders that it still keeps names for.
    pub fn awaited_holders(&self, provider: &str) -> Option<&Holders> {
        self.reserved.get(provider).map(|(_, holders)| holders)
    }

    /// Whether `step` has work to do.
    pub fn is_busy(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub fn is_busy_with(&self, binding: &ObjectKey) -> bool {
        self.jobs.contains(binding)
    }

    /// When `take_in` must be called even if nothing changes.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        let reserved = self.reserved.values().map(|(until, _)| *until);
        reserved.chain(self.alarms.first().map(|(when, _)| *when)).chain(self.remeasure_at).min()
    }

    /// Takes the inputs in, and does all the work that follows.
    pub fn apply(&mut self, inputs: Inputs) -> Delta {
        let mut delta = self.take_in(inputs);
        self.finish(&mut delta);
        delta
    }

    /// Notes what the inputs make stale. The work is left to `step`.
    pub fn take_in(&mut self, inputs: Inputs) -> Delta {
        let took_the_lead = inputs.leads && !self.leads;
        (self.now, self.leads) = (inputs.now, inputs.leads);
        let rerouted = inputs.default_zone.is_some_and(|zone| self.providers.set_default_zone(&zone));
        let (mut delta, reserved) = (Delta { rerouted, ..Delta::default() }, self.reserved.clone());
        for (key, provider) in inputs.providers {
            delta.rerouted |= self.providers.set(&key.name, provider.as_deref());
            self.reserved.remove(&key.name);
            if let Some(meta) = provider.as_ref().map(|provider| &provider.meta)
                && let Some(holders) = Holders::restored(meta, self.now)
            {
                self.reserved.insert(key.name, (end_of_grace(meta.created), holders));
            }
        }
        self.reserved.retain(|_, (until, _)| self.now < *until);
        if delta.rerouted || self.reserved != reserved {
            self.bindings.keys().for_each(|key| self.jobs.resettle(key));
            delta.disputes.extend(reserved.into_keys());
        }
        if inputs.limits.is_some_and(|limits| self.quota.set_limits(limits)) || took_the_lead {
            let refused = self.bindings.iter().filter(|(_, binding)| binding.refusal.is_some());
            refused.for_each(|(key, _)| self.jobs.of(key).plain = true);
        }
        self.ring_alarms();
        if !inputs.nodes.is_empty() && self.quota.waiting().next().is_some() {
            self.remeasure_at = self.remeasure_at.or(self.now.checked_add(REMEASURE_DELAY).ok());
        }

        // Older bindings get room first. Deletions come last, so that a name passes to a successor with no gap.
        let mut bindings = Vec::from_iter(inputs.bindings);
        bindings.sort_by_key(|(_, binding)| binding.as_ref().map_or(Timestamp::MAX, |binding| binding.meta.created));
        // Bindings go before nodes, so that at the start each node meets only the groups that it may be in.
        bindings.into_iter().for_each(|(key, binding)| self.set_binding(&key, binding, &mut delta));
        inputs.namespaces.into_iter().for_each(|(key, namespace)| self.set_namespace(key.name, namespace));
        inputs.services.into_iter().for_each(|(key, service)| self.set_service(key, service));
        inputs.slices.into_iter().for_each(|(key, slice)| self.set_slice(key, slice));
        inputs.nodes.into_iter().for_each(|(key, node)| self.set_node(&key.name, node));
        delta
    }

    fn ring_alarms(&mut self) {
        while self.alarms.first().is_some_and(|(when, _)| *when <= self.now)
            && let Some((_, key)) = self.alarms.pop_first()
        {
            if let Some(binding) = self.bindings.get_mut(&key)
                && end_of_grace(binding.object.meta.created) <= self.now
            {
                (binding.may_be_restored, binding.yields) = (false, None);
                self.jobs.resettle(&key);
            }
        }
        if self.remeasure_at.take_if(|when| *when <= self.now).is_some() {
            self.quota.waiting().for_each(|key| self.jobs.of(key).plain = true);
        }
    }

    pub fn finish(&mut self, delta: &mut Delta) {
        while self.is_busy() {
            self.step(delta);
        }
    }

    /// Does a bounded amount of the work that is waiting.
    pub fn step(&mut self, delta: &mut Delta) {
        let (mut work, started) = (0, Instant::now());
        while work < STEP_NAMES
            && started.elapsed() < STEP_TIME
            && let Some((key, mut job)) = self.jobs.pop()
        {
            work += self.refresh(&key, &mut job, STEP_NAMES, delta);
            if !job.is_done() {
                *self.jobs.of(&key) = job;
            } else if self.bindings.get(&key).is_some_and(|binding| binding.gone) {
                self.bindings.remove(&key);
            }
        }
        for slot in std::mem::take(&mut self.unsettled) {
            self.settle(slot, delta);
        }
        for key in self.quota.take_fitting() {
            self.jobs.of(&key).plain = true;
        }
    }

    fn settle(&mut self, slot: Slot, delta: &mut Delta) {
        let (was_wanted, was_disputed) = (self.wanted(&slot).is_some(), self.claims.is_disputed(&slot));
        let reserved = self.reserved.get(&slot.provider).map(|(_, holders)| holders);
        let provider_stays = self.providers.get(&slot.provider).is_some_and(|provider| !provider.deleting);
        let changed = self.claims.settle(&slot, &self.bindings, reserved, provider_stays);
        let claimants = self.claims.get(&slot).into_iter().flat_map(|contest| &contest.claims);
        delta.bindings.extend(claimants.map(|((key, _), _)| key.clone()));
        if was_disputed || self.claims.is_disputed(&slot) {
            delta.disputes.insert(slot.provider.clone());
        }
        if changed && !was_wanted && self.leads && self.providers.get(&slot.provider).is_some_and(|p| !p.is_builtin()) {
            delta.fresh.insert(slot.clone());
        }
        if changed {
            delta.slots.push(slot);
        }
    }

    fn set_binding(&mut self, key: &ObjectKey, object: Option<Arc<view::DnsBinding>>, delta: &mut Delta) {
        delta.bindings.insert(key.clone());
        let Some(new) = object else {
            if let Some(binding) = self.bindings.get_mut(key) {
                binding.gone = true;
                self.jobs.redo(key);
            }
            return self.index_services(key);
        };
        let is_first = !self.bindings.contains_key(key);
        let binding = self.bindings.entry(key.clone()).or_insert_with(|| Binding::new(new.clone()));
        let old = std::mem::replace(&mut binding.object, new.clone());
        let is_another = is_first || std::mem::take(&mut binding.gone) || old.meta.uid != new.meta.uid;
        let is_observed = is_observed(&new);

        if old.spec != new.spec && std::mem::take(&mut binding.is_current) {
            binding.earlier = old.spec.clone().ok().map(Box::new);
        }
        if old.meta.uid != new.meta.uid && !old.meta.deleting {
            binding.predecessor.get_or_insert_with(|| old.clone());
        }
        if is_observed {
            binding.predecessor = None;
        }
        if is_another {
            binding.may_be_restored = new.status.record_count == 0 && self.now < end_of_grace(new.meta.created);
        }
        let yields = Holders::restored(&new.meta, self.now).map(Box::new);
        if yields.is_some() {
            self.alarms.insert((end_of_grace(new.meta.created), key.clone()));
        }
        let yields_differ = std::mem::replace(&mut binding.yields, yields) != binding.yields;

        let is_refused = binding.refusal.is_some() || admission::recorded_refusal(&new).is_some();
        let obeys = !self.leads && is_observed && is_refused && old.status != new.status;
        // The status says who holds a name, which matters only where several want it.
        let is_contested = |slot: &Slot| self.claims.get(slot).is_some_and(|contest| contest.claims.len() > 1);
        let stance = |object: &view::DnsBinding| {
            (object.meta.deleting, object.spec.as_ref().ok().map(|spec| (spec.shared, spec.suspend)))
        };
        if is_first {
            self.jobs.redo(key);
        } else if is_another
            || yields_differ
            || obeys
            || stance(&old) != stance(&new)
            || (old.status != new.status && binding.slots().any(is_contested))
        {
            self.jobs.resettle(key);
        } else if old.spec != new.spec || (binding.is_frozen() && old.status != new.status) {
            self.jobs.redo(key);
        } else {
            return;
        }
        if is_first || obeys {
            self.follow_status(key);
            self.regroup(key);
        }
        self.index_services(key);
    }

    fn index_services(&mut self, key: &ObjectKey) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let present = binding.object.spec.as_ref().ok().filter(|_| !binding.gone);
        let sources = binding.spec().into_iter().chain(present).filter_map(|spec| spec.source.service.as_ref());
        let new: BTreeSet<_> =
            sources.map(|source| ObjectKey::new(key.namespace.clone(), source.name.trim())).collect();
        for service in std::mem::replace(&mut binding.services, new.into_iter().collect()) {
            self.service_users.remove(&service, key);
        }
        binding.services.iter().for_each(|service| self.service_users.insert(service.clone(), key.clone()));
    }

    fn set_namespace(&mut self, name: Arc<str>, namespace: Option<Arc<Namespace>>) {
        let from_here = self.bindings.range(ObjectKey::new(name.clone(), "")..).map(|(key, _)| key);
        from_here.take_while(|key| key.namespace == name).for_each(|key| self.jobs.redo(key));
        match namespace {
            Some(namespace) => self.namespaces.insert(name, namespace),
            None => self.namespaces.remove(&name),
        };
    }

    fn set_service(&mut self, key: ObjectKey, service: Option<Arc<Service>>) {
        self.wake_users_of(&key);
        match service {
            Some(service) => self.services.insert(key, service),
            None => self.services.remove(&key),
        };
    }

    fn set_slice(&mut self, key: ObjectKey, slice: Option<Arc<Slice>>) {
        if let Some(service) = self.service_of_slice.remove(&key) {
            self.wake_readers_of_slices(&service);
            if self.slices.get_mut(&service).is_some_and(|all| all.remove(&key.name).is_some() && all.is_empty()) {
                self.slices.remove(&service);
            }
        }
        if let Some(slice) = slice {
            let service = ObjectKey::new(key.namespace.clone(), slice.service.clone());
            self.wake_readers_of_slices(&service);
            self.slices.entry(service.clone()).or_default().insert(key.name.clone(), slice);
            self.service_of_slice.insert(key, service);
        }
    }

    fn wake_readers_of_slices(&mut self, service: &ObjectKey) {
        let exposure = self.services.get(service).map(|service| &service.exposure);
        if matches!(exposure, Some(Exposure::Headless | Exposure::NodePort { local: true })) {
            self.wake_users_of(service);
        }
    }

    fn wake_users_of(&mut self, service: &ObjectKey) {
        self.service_users.get(service).for_each(|user| self.jobs.redo(user));
    }

    fn set_node(&mut self, name: &Arc<str>, node: Option<Arc<view::Node>>) {
        self.nodes.set(name, node, |user, flipped| {
            let Some(spec) = self.bindings.get(user).and_then(Binding::spec) else { return };
            if let Some(source) = &spec.source.service {
                let service = self.services.get(&ObjectKey::new(user.namespace.clone(), source.name.trim()));
                if !service.is_some_and(|service| matches!(service.exposure, Exposure::NodePort { .. })) {
                    return;
                }
            }
            let job = self.jobs.of(user);
            (job.plain, job.whole) = (true, job.whole || flipped);
            if !job.whole && spec.names.iter().any(|written| super::name::is_per_node(written)) {
                job.nodes.insert(name.clone());
            }
        });
    }
}
