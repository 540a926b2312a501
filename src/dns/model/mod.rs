//! What every provider should hold, as a function of the cluster. It does no I/O, and every replica has one.
//!
//! ```text
//! Inputs ──indexes──▶ stale bindings ──resolve──▶ claims ──settle──▶ Wanted per slot ──▶ Delta
//! ```

mod claims;
mod freeze;
mod nodes;
mod providers;
mod resolve;
mod ring;
mod source;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

pub use claims::{Claims, Slot, Wanted, is_frozen};
use nodes::{GroupId, Nodes};
pub use providers::{MARKER_LABEL, Provider, Providers, type_name};
use resolve::{Draft, Resolver};
use source::Source;

use super::{
    name,
    records::Fault,
    views::{Exposure, Namespace, Service, Slice},
};
use crate::runtime::{key::ObjectKey, multimap::MultiMap, view};

/// The latest state of each object that has changed; `None` if it is gone.
pub type Changed<T> = BTreeMap<ObjectKey, Option<Arc<T>>>;

#[derive(Default)]
pub struct Inputs {
    pub default_zone: Option<String>,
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
    /// Those whose status may differ.
    pub bindings: BTreeSet<ObjectKey>,
    /// Claims that were given up.
    pub released: Vec<(ObjectKey, Slot)>,
    /// A provider came, went or changed its spec.
    pub rerouted: bool,
}

pub struct Binding {
    pub object: Arc<view::DnsBinding>,
    /// Under `None`, what comes of its plain names; under a node, of its `{node}` names.
    pub parts: BTreeMap<Option<Arc<str>>, Part>,
    /// No node is Ready, so all are published.
    pub falls_back: bool,
    /// It has more nodes than can be given names.
    overflows: bool,
    group: Option<GroupId>,
    service: Option<ObjectKey>,
    per_node: bool,
}

#[derive(Default)]
pub struct Part {
    pub slots: Vec<Slot>,
    pub faults: Vec<(String, Fault)>,
}

/// Which parts of a binding must be worked out again.
enum Stale {
    Whole,
    Nodes(BTreeSet<Arc<str>>),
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
    stale: BTreeMap<ObjectKey, Stale>,
    unsettled: BTreeSet<Slot>,
}

impl Model {
    pub fn wanted(&self, slot: &Slot) -> Option<&Wanted> {
        self.claims.get(slot)?.wanted.as_ref()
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
    pub fn loss(&self, binding: &ObjectKey, slot: &Slot) -> Option<Fault> {
        let holder = &self.claims.get(slot).filter(|contest| contest.losers.contains(binding))?.wanted.as_ref()?.holder;
        Some(Fault::new(
            "Conflict",
            format!("DnsBinding {holder} holds this name. Choose another, or remove it there."),
        ))
    }

    pub fn apply(&mut self, inputs: Inputs) -> Delta {
        let rerouted = inputs.default_zone.is_some_and(|zone| self.providers.set_default_zone(&zone));
        let mut delta = Delta { rerouted, ..Delta::default() };
        for (key, provider) in inputs.providers {
            delta.rerouted |= self.providers.set(&key.name, provider.as_deref());
        }
        if delta.rerouted {
            self.stale.extend(self.bindings.keys().map(|key| (key.clone(), Stale::Whole)));
        }
        // Bindings go before nodes, so that at the start each node meets only the groups that it may be in.
        inputs.bindings.into_iter().for_each(|(key, binding)| self.set_binding(key, binding, &mut delta));
        inputs.namespaces.into_iter().for_each(|(key, namespace)| self.set_namespace(key.name, namespace));
        inputs.services.into_iter().for_each(|(key, service)| self.set_service(key, service));
        inputs.slices.into_iter().for_each(|(key, slice)| self.set_slice(key, slice));
        inputs.nodes.into_iter().for_each(|(key, node)| self.set_node(&key.name, node));

        for (key, stale) in std::mem::take(&mut self.stale) {
            self.refresh(&key, &stale, &mut delta);
        }
        for slot in std::mem::take(&mut self.unsettled) {
            let changed = self.claims.settle(&slot, |key| self.bindings.get(key).map(|binding| &*binding.object));
            let claimants = self.claims.get(&slot).into_iter().flat_map(|contest| &contest.claims);
            delta.bindings.extend(claimants.map(|((key, _), _)| key.clone()));
            if changed {
                delta.slots.push(slot);
            }
        }
        delta
    }

    fn set_binding(&mut self, key: ObjectKey, object: Option<Arc<view::DnsBinding>>, delta: &mut Delta) {
        delta.bindings.insert(key.clone());
        if let (Some(known), Some(new)) = (self.bindings.get_mut(&key), &object) {
            let old = std::mem::replace(&mut known.object, new.clone());
            let same = (&old.meta.uid, old.meta.deleting, &old.spec) == (&new.meta.uid, new.meta.deleting, &new.spec);
            // The status says who holds a name, which matters only where several want it.
            let is_contested = |slot: &&Slot| self.claims.get(slot).is_some_and(|contest| contest.claims.len() > 1);
            if !same || old.status != new.status {
                let slots = known.parts.values().flat_map(|part| &part.slots);
                self.unsettled.extend(slots.filter(|slot| !same || is_contested(slot)).cloned());
            }
            if same && !is_frozen(new) {
                return;
            }
        }
        let spec = object.as_ref().and_then(|object| object.spec.as_ref().ok());
        let choice = spec.and_then(|spec| source::choice(&spec.source)?.ok());
        let group = choice.map(|choice| self.nodes.join(choice, &key));
        let service = spec.and_then(|spec| spec.source.service.as_ref());
        let service = service.map(|service| ObjectKey::new(key.namespace.clone(), service.name.trim()));
        let per_node = spec.is_some_and(|spec| spec.names.iter().any(|name| name::is_per_node(name)));

        if object.is_none() {
            let nodes = self.bindings.get(&key).into_iter().flat_map(|binding| binding.parts.keys().cloned());
            nodes.collect::<Vec<_>>().into_iter().for_each(|node| self.set_part(&key, node, Draft::default(), delta));
        }
        let mut parts = BTreeMap::new();
        if let Some(old) = self.bindings.remove(&key) {
            old.group.iter().filter(|id| group.as_ref() != Some(id)).for_each(|id| self.nodes.leave(id, &key));
            old.service.iter().for_each(|service| self.service_users.remove(service, &key));
            parts = old.parts;
        }
        if let Some(object) = object {
            service.iter().for_each(|service| self.service_users.insert(service.clone(), key.clone()));
            self.bindings.insert(
                key.clone(),
                Binding { object, parts, falls_back: false, overflows: false, group, service, per_node },
            );
            self.stale.insert(key, Stale::Whole);
        }
    }

    fn set_namespace(&mut self, name: Arc<str>, namespace: Option<Arc<Namespace>>) {
        let from_here = self.bindings.range(ObjectKey::new(name.clone(), "")..).map(|(key, _)| key);
        self.stale.extend(from_here.take_while(|key| key.namespace == name).map(|key| (key.clone(), Stale::Whole)));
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
        self.stale.extend(self.service_users.get(service).map(|user| (user.clone(), Stale::Whole)));
    }

    fn set_node(&mut self, name: &Arc<str>, node: Option<Arc<view::Node>>) {
        self.nodes.set(name, node, |user, flipped| {
            let is_node_port = |key: &ObjectKey| {
                self.services.get(key).is_some_and(|service| matches!(service.exposure, Exposure::NodePort { .. }))
            };
            let follows_nodes = |binding: &&Binding| binding.service.as_ref().is_none_or(is_node_port);
            let Some(binding) = self.bindings.get(user).filter(follows_nodes) else { return };
            match self.stale.entry(user.clone()).or_insert(Stale::Nodes(BTreeSet::new())) {
                stale if flipped => *stale = Stale::Whole,
                Stale::Nodes(nodes) if binding.per_node => drop(nodes.insert(name.clone())),
                _ => {}
            }
        });
    }

    fn refresh(&mut self, key: &ObjectKey, stale: &Stale, delta: &mut Delta) {
        let Some(binding) = self.bindings.get(key) else { return };
        let (object, frozen) = (&*binding.object, is_frozen(&binding.object));
        // The status lists all that is frozen only once the leader has seen the freeze.
        if frozen && !binding.parts.is_empty() && object.status.observed_generation != Some(object.meta.generation) {
            return;
        }
        let mut drafts = BTreeMap::new();
        let (mut falls_back, mut overflows, mut is_whole) = (false, false, matches!(stale, Stale::Whole));
        if let Ok(spec) = &object.spec {
            let source = Source::of(self, key, spec, binding.group.as_ref().and_then(|id| self.nodes.group(id)));
            falls_back = source.as_ref().is_ok_and(|source| source.falls_back);
            let group = source.as_ref().ok().and_then(Source::group).filter(|_| binding.per_node);
            let resolver = Resolver::new(self, object, spec, source);
            overflows = group.is_some_and(|group| group.members.len() > resolver.max_nodes);
            is_whole |= overflows || binding.overflows;
            let draft = |node: &Arc<str>| {
                let is_member = group.is_some_and(|group| group.members.contains_key(node));
                (Some(node.clone()), if is_member { resolver.draft(Some(node)) } else { Draft::default() })
            };
            match stale {
                Stale::Nodes(nodes) if !is_whole => drafts.extend(nodes.iter().map(draft)),
                _ => drafts.extend(group.iter().flat_map(|g| g.members.keys()).take(resolver.max_nodes).map(draft)),
            }
            let mut plain = resolver.draft(None);
            plain.faults.extend(overflows.then(|| ("{node}".into(), resolve::too_many())));
            drafts.insert(None, plain);
        }
        if frozen {
            freeze::freeze(self, object, &mut drafts);
        }
        if is_whole {
            delta.bindings.insert(key.clone());
            for node in binding.parts.keys() {
                drafts.entry(node.clone()).or_default();
            }
        }
        if let Some(binding) = self.bindings.get_mut(key) {
            (binding.falls_back, binding.overflows) = (falls_back, overflows);
        }
        drafts.into_iter().for_each(|(node, draft)| self.set_part(key, node, draft, delta));
    }

    fn set_part(&mut self, key: &ObjectKey, node: Option<Arc<str>>, draft: Draft, delta: &mut Delta) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let old = binding.parts.remove(&node).unwrap_or_default();
        if old.faults != draft.faults {
            delta.bindings.insert(key.clone());
        }
        let claimant = (key.clone(), node);
        for slot in old.slots.into_iter().filter(|slot| !draft.claims.contains_key(slot)) {
            self.claims.set(&slot, &claimant, None);
            self.unsettled.insert(slot.clone());
            delta.bindings.insert(key.clone());
            delta.released.push((key.clone(), slot));
        }
        let part = Part { slots: draft.claims.keys().cloned().collect(), faults: draft.faults };
        for (slot, claim) in draft.claims {
            if self.claims.set(&slot, &claimant, Some(claim)) {
                self.unsettled.insert(slot);
            }
        }
        if !(part.slots.is_empty() && part.faults.is_empty()) {
            binding.parts.insert(claimant.1, part);
        }
    }
}
