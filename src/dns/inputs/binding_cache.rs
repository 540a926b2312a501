//! What the cache keeps of a DnsBinding. A tenant can make any part of one as large as etcd allows.

use crate::{
    dns::{
        budget::{Budgeted, text_bytes},
        model::{self, FINALIZER, holders},
        sources::children::ROLE_ANNOTATION,
        views::{CachedBinding, CachedSpec, spec_bytes},
    },
    k8s::owner::MANAGED_BY,
};

/// A cached binding with this many finalizers may have more on the API server.
pub const MAX_CACHED_FINALIZERS: usize = 8;
const MAX_OWNER_BYTES: usize = 1024;

/// Keeps only the metadata that Moorline reads.
pub fn decode(json: &str) -> serde_json::Result<Option<CachedBinding>> {
    let mut binding: CachedBinding = serde_json::from_str(json)?;
    let meta = &mut binding.meta;
    meta.labels = std::mem::take(&mut meta.labels).into_iter().filter(|(key, _)| key == MANAGED_BY.0).collect();
    let is_used = |(key, value): &(String, String)| {
        [holders::HELD_BY, ROLE_ANNOTATION].contains(&key.as_str()) && value.len() <= holders::BINDING_BYTES
    };
    meta.annotations = std::mem::take(&mut meta.annotations).into_iter().filter(is_used).collect();
    if meta.finalizers.len() > MAX_CACHED_FINALIZERS {
        // Ours goes first, so that it is kept.
        meta.finalizers.sort_by_key(|finalizer| finalizer != FINALIZER);
        meta.finalizers.truncate(MAX_CACHED_FINALIZERS);
    }
    meta.controller.take_if(|owner| text_bytes([&owner.group, &owner.kind, &owner.name, &owner.uid]) > MAX_OWNER_BYTES);
    // Cloning frees the spare capacity that the dropped entries leave behind.
    *meta = meta.clone();
    Ok(Some(binding))
}

impl Budgeted for CachedBinding {
    fn bytes(&self) -> usize {
        match &self.spec {
            Ok(CachedSpec::Full(spec)) => spec_bytes(spec),
            Ok(CachedSpec::Stub) => 0,
            Err(message) => message.len(),
        }
    }

    fn make_stub(&mut self) {
        self.spec = Ok(CachedSpec::Stub);
    }

    /// An admitted spec is in use, and the limit on values already bounds its size.
    fn may_exceed_budget(&self) -> bool {
        model::status_admits_spec(self)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;

    #[test]
    fn unused_metadata_is_dropped() {
        let many =
            |count| (0..count).map(|n| (format!("example.com/k{n}"), "x".repeat(63))).collect::<BTreeMap<_, _>>();
        let finalizers: Vec<_> = many(5000).into_keys().chain([FINALIZER.into()]).collect();
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": "x".repeat(9000), "uid": "1", "controller": true});
        let metadata = json!({
            "labels": many(5000), "annotations": many(2000), "finalizers": finalizers, "ownerReferences": [owner],
        });
        let meta = decode(&json!({"metadata": metadata}).to_string()).unwrap().unwrap().meta;
        assert!(format!("{meta:?}").len() < 1000 && meta.has_finalizer(FINALIZER), "{meta:?}");
    }

    #[test]
    fn an_unreadable_spec_is_not_a_stub() {
        let mut binding = decode(&json!({"metadata": {}, "spec": {"names": 5}}).to_string()).unwrap().unwrap();
        assert!(binding.spec.is_err() && !binding.is_stub());
        binding.make_stub();
        assert!(binding.is_stub() && binding.readable_spec().is_none());
    }
}
