//! Keeps the records that a suspended binding had published.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Binding, Model, RecordKey,
    precedence::Candidate,
    resolve::{ResolvedNames, options_of},
    routing::check_allowed,
};
use crate::{
    api::DnsBindingStatus,
    dns::{
        name::Name,
        records::{Options, Records, Type, Value},
    },
};

/// False if `status.records` was cut short.
pub fn status_lists_all_values(status: &DnsBindingStatus) -> bool {
    status.records.iter().map(|record| record.values.len()).sum::<usize>() >= status.value_count as usize
}

/// Replaces the records that the binding's spec would give with those that its status lists. The binding remains a
/// candidate for the names of its spec, so that they are neither deleted nor taken if the status does not list them.
pub fn keep_published_records(
    model: &Model,
    binding: &Binding,
    groups: &mut BTreeMap<Option<Arc<str>>, ResolvedNames>,
) {
    // A status that was cut short cannot stand for what was published. The spec, if there is one, is the next best.
    let uses_status = status_lists_all_values(binding.effective_status()) || binding.spec().is_none();
    for resolved in groups.values_mut() {
        resolved.problems.clear();
        resolved.candidates.retain(|key, _| model.providers.get(&key.provider).is_some_and(|found| !found.deleting));
        if uses_status {
            for candidate in resolved.candidates.values_mut() {
                candidate.records = Arc::default();
                (candidate.is_capped, candidate.is_exclusive) = (false, false);
            }
        }
    }
    if uses_status && let Some(plain) = groups.get_mut(&None) {
        plain.candidates.extend(candidates_from_status(model, binding));
    }
}

/// The records in a status must still pass their provider's policy, which may have changed since.
fn candidates_from_status(model: &Model, binding: &Binding) -> impl Iterator<Item = (RecordKey, Candidate)> {
    let mut published = BTreeMap::<RecordKey, (u32, Vec<Value>)>::new();
    for record in &binding.effective_status().records {
        let (Ok(name), Some(provider)) = (Name::parse(&record.name), model.providers.get(&record.provider)) else {
            continue;
        };
        let Some(type_) = Type::parse(&record.type_).filter(|type_| provider.allows_type(*type_)) else { continue };
        let values: Vec<_> = record.values.iter().filter_map(|text| Value::parse(type_, text).ok()).collect();
        // The SRV name of a NodePort Service is allowed if the name that it belongs to is.
        let base_name = match values.first() {
            Some(Value::Srv { target, .. }) if name.is_in(target) => target,
            _ => &name,
        };
        let is_allowed = check_allowed(model, &binding.object.meta.key.namespace, provider, base_name).is_ok();
        if is_allowed && !provider.deleting && name.zone_among(&provider.zones).is_some() {
            let key = RecordKey { provider: provider.name.clone(), name };
            let (_, all_values) = published.entry(key).or_insert((record.ttl, Vec::new()));
            all_values.extend(values);
        }
    }
    let options = binding.spec().map_or_else(Options::none, options_of);
    published.into_iter().filter_map(move |(key, (ttl, values))| {
        let (provider, held_name) = (model.providers.get(&key.provider)?, format!("{}/{}", key.provider, key.name));
        let records = Records { options: options.clone(), ..Records::new(ttl, values) };
        let candidate = Candidate::new(provider, &key.name, records, held_name.into(), u32::MAX, false);
        Some((key, candidate))
    })
}
