//! Keeps what a suspended or unreadable binding had published.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Model,
    binding::Binding,
    claims::{Claim, Slot},
    resolve::{Draft, admit},
};
use crate::dns::{
    name::Name,
    records::{Records, Value},
};

/// Turns what a suspended or unreadable binding would want into what it had published. It still claims the
/// names of its spec, so that they are neither swept away nor taken when its status does not list them.
pub fn freeze(model: &Model, binding: &Binding, drafts: &mut BTreeMap<Option<Arc<str>>, Draft>) {
    let status = binding.holdings();
    // A status that was cut short cannot stand for what was published, and the spec is the next best.
    let listed: usize = status.records.iter().map(|record| record.values.len()).sum();
    let is_complete = listed >= status.value_count as usize || binding.spec().is_none();
    for draft in drafts.values_mut() {
        draft.faults.clear();
        draft.claims.retain(|slot, _| model.providers.get(&slot.provider).is_some_and(|provider| !provider.deleting));
        for claim in draft.claims.values_mut().filter(|_| is_complete) {
            (claim.records, claim.capped) = (Arc::default(), false);
        }
    }
    if is_complete && let Some(plain) = drafts.get_mut(&None) {
        plain.claims.extend(from_status(model, binding));
    }
}

fn from_status(model: &Model, binding: &Binding) -> BTreeMap<Slot, Claim> {
    let mut published = BTreeMap::<Slot, (u32, Vec<Value>)>::new();
    for record in &binding.holdings().records {
        let (Ok(name), Some(provider)) = (Name::parse(&record.name), model.providers.get(&record.provider)) else {
            continue;
        };
        let values: Vec<_> = record.values.iter().filter_map(|text| Value::parse(text)).collect();
        let judged = if let Some(Value::Srv { target, .. }) = values.first() { target } else { &name };
        let allowed = admit(model, &binding.object, provider, judged).is_ok();
        if allowed && !provider.deleting && name.zone_among(&provider.zones).is_some() {
            let slot = Slot { provider: provider.name.clone(), name };
            published.entry(slot).or_insert((record.ttl, Vec::new())).1.extend(values);
        }
    }
    let claim = |(slot, (ttl, values)): (Slot, _)| {
        let title = format!("{}/{}", slot.provider, slot.name).into();
        (slot, Claim { records: Arc::new(Records::new(ttl, values)), title, limit: u32::MAX, capped: false })
    };
    published.into_iter().map(claim).collect()
}
