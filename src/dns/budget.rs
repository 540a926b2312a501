//! Bounds the memory that one namespace's objects take in a cache.
//!
//! A large object that does not fit is cached as a stub, and is read again once there is room.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{model, model::holders, sources::ROLE_ANNOTATION};
use crate::{
    api::DnsBindingSpec,
    k8s::{
        cache::{Cache, CacheFactory, Scope, Subscription, View},
        key::ObjectKey,
        owner::MANAGED_BY,
        view,
    },
    settings::Settings,
};

/// An object of up to this size is always cached, and is not counted.
const SMALL_BYTES: usize = 2048;
/// What a string takes beside its text.
const STRING_BYTES: usize = 40;
/// A binding with this many finalizers may have more than the cache shows.
pub const MAX_CACHED_FINALIZERS: usize = 8;
const MAX_OWNER_BYTES: usize = 1024;
const REFILL_PAUSE: Duration = Duration::from_secs(1);

pub type LiveSettings = watch::Receiver<Arc<Settings>>;

pub trait Weigh: View {
    /// About how much memory it takes.
    fn bytes(&self) -> usize;

    /// Drops all that makes it large.
    fn make_stub(&mut self);

    /// Whether it is cached even where there is no room.
    fn is_needed(&self) -> bool {
        false
    }
}

pub fn text_bytes(texts: impl IntoIterator<Item = impl AsRef<str>>) -> usize {
    texts.into_iter().map(|text| text.as_ref().len() + STRING_BYTES).sum()
}

#[derive(Default)]
struct Accounts {
    used: HashMap<Arc<str>, usize>,
    cached: BTreeMap<ObjectKey, usize>,
    left_out: BTreeMap<ObjectKey, usize>,
}

impl Accounts {
    fn forget(&mut self, key: &ObjectKey) {
        self.left_out.remove(key);
        let Some(bytes) = self.cached.remove(key) else { return };
        let used = self.used.remove(&key.namespace).unwrap_or(0).saturating_sub(bytes);
        if used > 0 {
            self.used.insert(key.namespace.clone(), used);
        }
    }

    fn fits(&self, key: &ObjectKey, bytes: usize, limit: usize) -> bool {
        key.namespace.is_empty() || self.used.get(&key.namespace).unwrap_or(&0) + bytes <= limit
    }

    /// Returns whether the object may be cached whole.
    fn charge(&mut self, key: &ObjectKey, bytes: usize, limit: usize, is_needed: bool) -> bool {
        let has_not_grown = self.cached.get(key).is_some_and(|known| bytes <= *known);
        self.forget(key);
        if bytes <= SMALL_BYTES {
            return true;
        }
        if !(is_needed || has_not_grown || self.fits(key, bytes, limit)) {
            self.left_out.insert(key.clone(), bytes);
            return false;
        }
        self.cached.insert(key.clone(), bytes);
        *self.used.entry(key.namespace.clone()).or_default() += bytes;
        true
    }
}

fn limit(settings: &LiveSettings) -> usize {
    (settings.borrow().dns.limits.mebibytes_per_namespace as usize).saturating_mul(1 << 20)
}

/// A cache, and what keeps it within the budget.
pub struct Budgeted<T> {
    pub cache: Cache<T>,
    _deletions: Subscription,
    _refill: AbortOnDropHandle<()>,
}

impl<T: Weigh> Budgeted<T> {
    pub fn new(
        cache_factory: &CacheFactory,
        scope: Scope,
        settings: &LiveSettings,
        decode: impl Fn(&str) -> serde_json::Result<Option<T>> + Send + Sync + 'static,
    ) -> Self {
        let (accounts, has_stubs) = (Arc::<Mutex<Accounts>>::default(), watch::Sender::new(()));
        let (charged, limits, stub_made) = (accounts.clone(), settings.clone(), has_stubs.clone());
        let cache = cache_factory.cache_with(scope, move |key, json| {
            let Some(mut object) = decode(json)? else { return Ok(None) };
            if !charged.lock().charge(key, object.bytes(), limit(&limits), object.is_needed()) {
                object.make_stub();
                stub_made.send_replace(());
            }
            Ok(Some(object))
        });
        let freed = accounts.clone();
        let _deletions = cache.subscribe(move |change| {
            if change.new.is_none() {
                freed.lock().forget(change.key);
            }
        });
        let refill = refill(cache.clone(), accounts, settings.clone(), has_stubs.subscribe());
        Self { cache, _deletions, _refill: AbortOnDropHandle::new(tokio::spawn(refill)) }
    }
}

/// Reads again the objects that were left out and would now fit. It sleeps while there are none.
async fn refill<T: View>(
    cache: Cache<T>,
    accounts: Arc<Mutex<Accounts>>,
    settings: LiveSettings,
    mut stub_made: watch::Receiver<()>,
) {
    loop {
        let left_out = accounts.lock().left_out.clone();
        if left_out.is_empty() && stub_made.changed().await.is_err() {
            return;
        }
        for (key, bytes) in left_out {
            let fits = accounts.lock().fits(&key, bytes, limit(&settings));
            if fits && let Err(error) = cache.refetch_one(&key).await {
                tracing::debug!("cannot read {key} again: {error}");
                break;
            }
        }
        tokio::time::sleep(REFILL_PAUSE).await;
    }
}

/// Says why some objects are not read, and what to do.
pub fn explanation(kinds: &str) -> String {
    format!(
        "The {kinds} of this namespace take more memory than the limit allows. What was published stays. Delete or \
         shrink some, or raise spec.dns.limits.mebibytesPerNamespace in the MoorlineConfig."
    )
}

pub fn is_left_out(binding: &view::DnsBinding) -> bool {
    binding.spec.as_ref().is_err_and(|message| *message == explanation("DnsBindings"))
}

pub fn spec_bytes(spec: &DnsBindingSpec) -> usize {
    let (nodes, service) = (spec.source.nodes.as_ref(), spec.source.service.as_ref());
    let mut bytes = text_bytes(spec.names.iter().chain(&spec.tags).chain(spec.source.targets.iter().flatten()));
    if let Some(selector) = nodes.and_then(|nodes| nodes.selector.as_ref()).or_else(|| service?.node_selector.as_ref())
    {
        bytes += text_bytes(selector.match_labels.iter().flatten().flat_map(|(key, value)| [key, value]));
        for expression in selector.match_expressions.iter().flatten() {
            bytes += text_bytes(expression.values.iter().flatten().chain([&expression.key]));
        }
    }
    bytes
}

/// A binding with only the metadata that Moorline reads, since a tenant can make the rest as large as etcd allows.
pub fn decode_binding(json: &str) -> serde_json::Result<Option<view::DnsBinding>> {
    let mut binding: view::DnsBinding = serde_json::from_str(json)?;
    let meta = &mut binding.meta;
    meta.labels = std::mem::take(&mut meta.labels).into_iter().filter(|(key, _)| key == MANAGED_BY.0).collect();
    let is_read = |(key, value): &(String, String)| {
        [holders::HELD_BY, ROLE_ANNOTATION].contains(&key.as_str()) && value.len() <= holders::BINDING_BYTES
    };
    meta.annotations = std::mem::take(&mut meta.annotations).into_iter().filter(is_read).collect();
    if meta.finalizers.len() > MAX_CACHED_FINALIZERS {
        meta.finalizers.sort_by_key(|finalizer| finalizer != model::FINALIZER);
        meta.finalizers.truncate(MAX_CACHED_FINALIZERS);
    }
    meta.controller.take_if(|owner| text_bytes([&owner.group, &owner.kind, &owner.name, &owner.uid]) > MAX_OWNER_BYTES);
    // A copy has none of the room of what was dropped.
    *meta = meta.clone();
    Ok(Some(binding))
}

impl Weigh for view::DnsBinding {
    fn bytes(&self) -> usize {
        self.spec.as_ref().map_or_else(String::len, spec_bytes)
    }

    fn make_stub(&mut self) {
        self.spec = Err(explanation("DnsBindings"));
    }

    /// The limit on values bounds the specs that have been admitted.
    fn is_needed(&self) -> bool {
        model::is_recorded_as_admitted(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_namespace_that_is_full_takes_no_room_from_another() {
        let mut accounts = Accounts::default();
        let mut charge =
            |namespace, name, bytes| accounts.charge(&ObjectKey::new(namespace, name), bytes, 10_000, false);
        assert!(charge("a", "first", 6000));
        assert!(!charge("a", "second", 6000));
        assert!(charge("a", "small", SMALL_BYTES) && charge("b", "other", 6000));
        assert!(charge("a", "first", 4000) && charge("a", "second", 6000));
    }

    #[test]
    fn a_bindings_metadata_is_cached_only_as_far_as_it_is_read() {
        let many =
            |count| (0..count).map(|n| (format!("example.com/k{n}"), "x".repeat(63))).collect::<BTreeMap<_, _>>();
        let finalizers: Vec<_> = many(5000).into_keys().chain([model::FINALIZER.into()]).collect();
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": "x".repeat(9000), "uid": "1", "controller": true});
        let metadata = json!({"labels": many(5000), "annotations": many(2000), "finalizers": finalizers, "ownerReferences": [owner]});
        let meta = decode_binding(&json!({"metadata": metadata}).to_string()).unwrap().unwrap().meta;
        assert!(format!("{meta:?}").len() < 1000 && meta.has_finalizer(model::FINALIZER), "{meta:?}");
    }
}
