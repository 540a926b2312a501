//! One turn of work on one binding: from its spec in force to its candidates.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Binding, Model, ModelChanges,
    admission::status_is_current,
    binding::NameGroup,
    candidates::CandidateId,
    jobs::Job,
    members::Members,
    resolve::{self, ResolvedNames, Resolver},
    suspend,
};
use crate::k8s::{cache::end_of_restore_grace, key::ObjectKey};

/// The cost of work is counted in names. This many values take about as long as one name.
const VALUES_PER_NAME: usize = 16;

/// The result of one turn.
struct Turn {
    /// The name groups that the turn got to, keyed as in the binding.
    groups: BTreeMap<Option<Arc<str>>, ResolvedNames>,
    publishes_unready_nodes: bool,
    has_too_many_members: bool,
    cost: usize,
}

impl Model {
    /// Does about `max_cost` names' worth of a job. Returns the cost of what it did.
    pub(super) fn refresh(
        &mut self,
        key: &ObjectKey,
        job: &mut Job,
        max_cost: usize,
        delta: &mut ModelChanges,
    ) -> usize {
        let old_size = self.bindings.get(key).map(|binding| binding.size);
        job.all_names |= self.admit(key);
        let Some(binding) = self.bindings.get(key) else {
            *job = Job::default();
            return 1;
        };
        if let Some(group) = &binding.node_group {
            self.quota.update_group(&key.namespace, group, self.nodes.group_size(group), 0);
        }
        if job.all_names || old_size != Some(binding.size) {
            delta.bindings.insert(key.clone());
        }
        // A suspended binding's records come from its status, but that lists them all only after the leader has seen
        // the suspension. Until then the present candidates are the better record, so they stay.
        let has_published_candidates = !binding.name_groups.is_empty() && !job.is_suspending;
        let status_may_be_partial = !status_is_current(&binding.object) || binding.source_is_stub;
        if binding.is_suspended() && !binding.is_gone && has_published_candidates && status_may_be_partial {
            self.dirty_names.extend(binding.record_keys().cloned());
            *job = Job::default();
            return self.dirty_names.len();
        }

        let turn = self.resolve_turn(binding, job, max_cost);
        let Some(binding) = self.bindings.get_mut(key) else { return turn.cost };
        binding.publishes_unready_nodes = turn.publishes_unready_nodes;
        binding.has_too_many_members = turn.has_too_many_members;
        let mut candidates = turn.groups.values().flat_map(|resolved| resolved.candidates.values());
        if candidates.any(|candidate| binding.awaits_first_value(&candidate.records)) {
            self.grace_timers.insert((end_of_restore_grace(binding.object.meta.created), key.clone()));
        }
        for (member, resolved) in turn.groups {
            self.store_names(CandidateId { binding: key.clone(), member }, resolved, job.check_holders, delta);
        }
        turn.cost
    }

    /// Resolves the next name groups of a job, and takes them off the job.
    fn resolve_turn(&self, binding: &Binding, job: &mut Job, max_cost: usize) -> Turn {
        let resolver = binding.spec().map(|spec| Resolver::new(self, binding, spec));
        let members = resolver.as_ref().and_then(Resolver::members);
        let max_members = resolver.as_ref().map_or(0, |resolver| resolver.max_members);
        // With too many members the oldest get the names, so that a member that joins takes none away.
        let oldest_members: Option<BTreeSet<_>> = members
            .filter(|members| members.count() > max_members)
            .map(|members| members.oldest(max_members).into_iter().collect());
        let has_too_many_members = oldest_members.is_some();
        let gets_names = |member: &Arc<str>| match &oldest_members {
            Some(oldest) => oldest.contains(member),
            None => members.is_some_and(|members| members.contains(member)),
        };

        // With too many members, a change to one member can give names to another or take them away.
        let all_names = std::mem::take(&mut job.all_names);
        if all_names || has_too_many_members || binding.has_too_many_members {
            let members = members.into_iter().flat_map(Members::names);
            let lacks_names = |member: &Arc<str>| !binding.name_groups.contains_key(&Some(member.clone()));
            job.members
                .extend(members.filter(|member| gets_names(member) && (all_names || lacks_names(member))).cloned());
            let members_with_names = binding.name_groups.keys().flatten();
            job.members.extend(members_with_names.filter(|member| all_names || !gets_names(member)).cloned());
        }
        job.plain_names |= all_names;

        job.is_suspending = binding.is_suspended() && !binding.is_gone;
        let (mut groups, mut cost) = (BTreeMap::new(), 1);
        while cost <= max_cost {
            // While a binding is suspended, its plain group has the records of its per-member names too. So that no
            // record is ever missing, that group is resolved first when suspending, and last otherwise.
            let member = if job.is_suspending && job.plain_names { None } else { job.next_member() };
            if member.is_none() && !std::mem::take(&mut job.plain_names) {
                break;
            }
            let mut resolved = match (&resolver, &member) {
                (Some(resolver), Some(member)) if gets_names(member) => resolver.resolve(Some(member)),
                (Some(resolver), None) => resolver.resolve(None),
                _ => ResolvedNames::default(),
            };
            if member.is_none() && has_too_many_members && binding.rejection.is_none() {
                let placeholder = if matches!(members, Some(Members::Pods(_))) { "{pod}" } else { "{node}" };
                resolved.problems.push((placeholder.into(), resolve::too_many_names()));
            }
            let old_names = binding.name_groups.get(&member).map_or(0, |group| group.keys.len());
            let new_names = resolved.candidates.len() + resolved.problems.len();
            let values: usize = resolved.candidates.values().map(|candidate| candidate.records.values.len()).sum();
            cost += 1 + old_names.max(new_names) + values / VALUES_PER_NAME;
            groups.insert(member, resolved);
        }
        if job.is_suspending {
            suspend::keep_published_records(self, binding, &mut groups);
        }
        let publishes_unready_nodes = resolver.as_ref().is_some_and(Resolver::publishes_unready_nodes);
        Turn { groups, publishes_unready_nodes, has_too_many_members, cost }
    }

    /// Replaces one name group of a binding, and marks the names whose holder must be chosen again.
    fn store_names(&mut self, id: CandidateId, resolved: ResolvedNames, check_holders: bool, delta: &mut ModelChanges) {
        let Some(binding) = self.bindings.get_mut(&id.binding) else { return };
        let old = binding.name_groups.remove(&id.member).unwrap_or_default();
        if old.problems != resolved.problems {
            delta.bindings.insert(id.binding.clone());
        }
        for key in old.keys.into_iter().filter(|key| !resolved.candidates.contains_key(key)) {
            if self.awaits_first_value(&key) {
                delta.abandoned.push(key.clone());
            } else {
                delta.dropped.push((id.binding.clone(), key.clone()));
            }
            self.candidates.set(&key, &id, None);
            self.dirty_names.insert(key);
            delta.bindings.insert(id.binding.clone());
        }
        let new = NameGroup { keys: resolved.candidates.keys().cloned().collect(), problems: resolved.problems };
        for (key, candidate) in resolved.candidates {
            if self.candidates.set(&key, &id, Some(candidate)) || check_holders {
                self.dirty_names.insert(key);
            }
        }
        let is_empty = new.keys.is_empty() && new.problems.is_empty();
        if !is_empty && let Some(binding) = self.bindings.get_mut(&id.binding) {
            binding.name_groups.insert(id.member, new);
        }
    }
}
