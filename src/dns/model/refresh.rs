//! One turn of work on one binding: from its spec in force to its claims.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Delta, Model,
    admission::is_observed,
    binding::Part,
    claims::awaits_values,
    freeze,
    holders::end_of_grace,
    jobs::Job,
    resolve::{self, Draft, Resolver},
    source::Source,
};
use crate::k8s::key::ObjectKey;

/// So many values cost about as much time as one name.
const VALUES_PER_UNIT: usize = 16;

type Drafts = BTreeMap<Option<Arc<str>>, Draft>;

impl Model {
    /// Does about `allowance` names' worth of a job. Returns how much it did.
    pub(super) fn refresh(&mut self, key: &ObjectKey, job: &mut Job, allowance: usize, delta: &mut Delta) -> usize {
        let size = self.bindings.get(key).map(|binding| binding.size);
        job.whole |= self.admit(key);
        let Some(binding) = self.bindings.get(key) else {
            *job = Job::default();
            return 1;
        };
        if let Some(id) = &binding.group {
            self.quota.use_group(&key.namespace, id, self.nodes.size(id), 0);
        }
        if job.whole || size != Some(binding.size) {
            delta.bindings.insert(key.clone());
        }
        // The status lists all that is frozen only once the leader has seen the freeze.
        let is_unlisted = !is_observed(&binding.object);
        let has_published_claims = !binding.parts.is_empty() && !job.is_freezing;
        if binding.is_frozen() && !binding.gone && has_published_claims && (is_unlisted || binding.source_unread) {
            self.unsettled.extend(binding.slots().cloned());
            *job = Job::default();
            return self.unsettled.len();
        }

        let (drafts, falls_back, overflows, work) = self.draft(key, job, allowance);
        let Some(binding) = self.bindings.get_mut(key) else { return work };
        (binding.falls_back, binding.overflows) = (falls_back, overflows);
        let mut claims = drafts.values().flat_map(|draft| draft.claims.values());
        if claims.any(|claim| awaits_values(binding, claim)) {
            self.alarms.insert((end_of_grace(binding.object.meta.created), key.clone()));
        }
        for (node, draft) in drafts {
            self.set_part(key, node, draft, job.resettle, delta);
        }
        work
    }

    /// The next parts of the job; whether the binding falls back, and whether it overflows; and the work done.
    fn draft(&self, key: &ObjectKey, job: &mut Job, allowance: usize) -> (Drafts, bool, bool, usize) {
        let (mut drafts, mut work) = (Drafts::new(), 1);
        let Some(binding) = self.bindings.get(key) else { return (drafts, false, false, work) };
        let resolver = binding.spec().map(|spec| {
            let mut source = Source::of(self, key, spec, binding.group.as_ref().and_then(|id| self.nodes.group(id)));
            if let (Ok(source), Some(_)) = (&mut source, &binding.refusal) {
                source.hold_at(binding.size, spec.max_addresses);
            }
            Resolver::new(self, binding, spec, source)
        });
        let falls_back = resolver.as_ref().is_some_and(Resolver::falls_back);
        let group = resolver.as_ref().and_then(Resolver::named_group);
        let max_nodes = resolver.as_ref().map_or(0, |resolver| resolver.max_nodes);
        let overflows = group.is_some_and(|group| group.members.len() > max_nodes);
        // The oldest nodes get the names, so that a node that joins takes none away.
        let chosen: Option<BTreeSet<_>> =
            group.filter(|_| overflows).map(|g| g.oldest(max_nodes).into_iter().collect());
        let has_names = |node: &Arc<str>| match &chosen {
            Some(chosen) => chosen.contains(node),
            None => group.is_some_and(|group| group.members.contains_key(node)),
        };

        let whole = std::mem::take(&mut job.whole);
        if whole || overflows || binding.overflows {
            let members = group.iter().flat_map(|group| group.members.keys());
            let lacks_part = |node: &Arc<str>| !binding.parts.contains_key(&Some(node.clone()));
            job.nodes.extend(members.filter(|node| has_names(node) && (whole || lacks_part(node))).cloned());
            job.nodes.extend(binding.parts.keys().flatten().filter(|node| whole || !has_names(node)).cloned());
        }
        job.plain |= whole;

        // A frozen binding's plain part has the records of its nodes too, so it is the first to come and the last to go.
        let frozen = binding.is_frozen() && !binding.gone;
        job.is_freezing = frozen;
        while work <= allowance {
            let node = if frozen && job.plain { None } else { job.next_node() };
            if node.is_none() && !std::mem::take(&mut job.plain) {
                break;
            }
            let mut draft = match (&resolver, &node) {
                (Some(resolver), Some(node)) if has_names(node) => resolver.draft(Some(node)),
                (Some(resolver), None) => resolver.draft(None),
                _ => Draft::default(),
            };
            if node.is_none() && overflows && binding.refusal.is_none() {
                draft.faults.push(("{node}".into(), resolve::too_many()));
            }
            let values: usize = draft.claims.values().map(|claim| claim.records.values.len()).sum();
            let old = binding.parts.get(&node).map_or(0, |part| part.slots.len());
            work += 1 + old.max(draft.claims.len() + draft.faults.len()) + values / VALUES_PER_UNIT;
            drafts.insert(node, draft);
        }
        if frozen {
            freeze::freeze(self, binding, &mut drafts);
        }
        (drafts, falls_back, overflows, work)
    }

    fn set_part(&mut self, key: &ObjectKey, node: Option<Arc<str>>, draft: Draft, resettle: bool, delta: &mut Delta) {
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let old = binding.parts.remove(&node).unwrap_or_default();
        if old.faults != draft.faults {
            delta.bindings.insert(key.clone());
        }
        let claimant = (key.clone(), node);
        for slot in old.slots.into_iter().filter(|slot| !draft.claims.contains_key(slot)) {
            if self.awaits_values(&slot) {
                delta.abandoned.push(slot.clone());
            } else {
                delta.released.push((key.clone(), slot.clone()));
            }
            self.claims.set(&slot, &claimant, None);
            self.unsettled.insert(slot);
            delta.bindings.insert(key.clone());
        }
        let Some(binding) = self.bindings.get_mut(key) else { return };
        let part = Part { slots: draft.claims.keys().cloned().collect(), faults: draft.faults };
        for (slot, claim) in draft.claims {
            if self.claims.set(&slot, &claimant, Some(claim)) || resettle {
                self.unsettled.insert(slot);
            }
        }
        if !(part.slots.is_empty() && part.faults.is_empty()) {
            binding.parts.insert(claimant.1, part);
        }
    }
}
