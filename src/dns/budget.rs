//! Bounds the memory that one namespace's objects take in a cache.
//!
//! A large object that does not fit its namespace's budget is cached as a stub, which says only that the object
//! exists. The object is fetched again once there is room.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    k8s::{
        cache::{Cache, CacheFactory, Scope, Subscription, View},
        key::ObjectKey,
    },
    settings::Settings,
};

/// An object of up to this size is always cached, and is not counted.
const SMALL_BYTES: usize = 2048;
/// The memory that a string takes in addition to its text.
const STRING_OVERHEAD_BYTES: usize = 40;
const REFETCH_INTERVAL: Duration = Duration::from_secs(1);

pub type SettingsReceiver = watch::Receiver<Arc<Settings>>;

/// An object that counts against its namespace's budget.
pub trait Budgeted: View {
    /// An estimate of the memory that the object takes.
    fn bytes(&self) -> usize;

    /// Drops everything that makes the object large.
    fn make_stub(&mut self);

    /// Whether the object is cached in full even when the budget is used up.
    fn may_exceed_budget(&self) -> bool {
        false
    }
}

/// An estimate of the memory that these strings take.
pub fn text_bytes(texts: impl IntoIterator<Item = impl AsRef<str>>) -> usize {
    texts.into_iter().map(|text| text.as_ref().len() + STRING_OVERHEAD_BYTES).sum()
}

/// Tells the user why some objects are cached only as stubs, and what to do.
pub fn exceeded_message(kinds: &str) -> String {
    format!(
        "The {kinds} of this namespace take more memory than the limit allows. Published records are kept. Delete or \
         shrink some, or raise spec.dns.limits.mebibytesPerNamespace in the MoorlineConfig."
    )
}

/// The sizes of one cache's large objects, in bytes.
#[derive(Default)]
struct MemoryUsage {
    by_namespace: HashMap<Arc<str>, usize>,
    cached: BTreeMap<ObjectKey, usize>,
    /// What each stub would take if it were cached in full.
    stubs: BTreeMap<ObjectKey, usize>,
}

impl MemoryUsage {
    fn release(&mut self, key: &ObjectKey) {
        self.stubs.remove(key);
        let Some(bytes) = self.cached.remove(key) else { return };
        let used = self.by_namespace.remove(&key.namespace).unwrap_or(0).saturating_sub(bytes);
        if used > 0 {
            self.by_namespace.insert(key.namespace.clone(), used);
        }
    }

    /// Cluster-scoped objects have no budget.
    fn fits(&self, key: &ObjectKey, bytes: usize, limit: usize) -> bool {
        key.namespace.is_empty() || self.by_namespace.get(&key.namespace).unwrap_or(&0) + bytes <= limit
    }

    /// Accounts for a new version of an object. Returns whether it may be cached in full.
    fn reserve(&mut self, key: &ObjectKey, bytes: usize, limit: usize, may_exceed: bool) -> bool {
        let has_not_grown = self.cached.get(key).is_some_and(|earlier| bytes <= *earlier);
        self.release(key);
        if bytes <= SMALL_BYTES {
            return true;
        }
        if !(may_exceed || has_not_grown || self.fits(key, bytes, limit)) {
            self.stubs.insert(key.clone(), bytes);
            return false;
        }
        self.cached.insert(key.clone(), bytes);
        *self.by_namespace.entry(key.namespace.clone()).or_default() += bytes;
        true
    }
}

fn limit_bytes(settings: &SettingsReceiver) -> usize {
    (settings.borrow().dns.limits.mebibytes_per_namespace as usize).saturating_mul(1 << 20)
}

/// A cache that stays within the budget for as long as this value is kept.
pub struct BudgetedCache<T> {
    pub cache: Cache<T>,
    _deletions: Subscription,
    _refetch_task: AbortOnDropHandle<()>,
}

impl<T: Budgeted> BudgetedCache<T> {
    pub fn new<K>(
        cache_factory: &CacheFactory,
        scope: Scope<K>,
        settings: &SettingsReceiver,
        decode: impl Fn(&str) -> serde_json::Result<Option<T>> + Send + Sync + 'static,
    ) -> Self {
        let usage = Arc::<Mutex<MemoryUsage>>::default();
        let stub_made = watch::Sender::new(());
        let cache = cache_factory.cache_with(scope, {
            let (usage, settings, stub_made) = (usage.clone(), settings.clone(), stub_made.clone());
            move |key, json| {
                let Some(mut object) = decode(json)? else { return Ok(None) };
                if !usage.lock().reserve(key, object.bytes(), limit_bytes(&settings), object.may_exceed_budget()) {
                    object.make_stub();
                    stub_made.send_replace(());
                }
                Ok(Some(object))
            }
        });
        let deletions = cache.subscribe({
            let usage = usage.clone();
            move |change| {
                if change.new.is_none() {
                    usage.lock().release(change.key);
                }
            }
        });
        let refetch = tokio::spawn(refetch_stubs(cache.clone(), usage, settings.clone(), stub_made.subscribe()));
        Self { cache, _deletions: deletions, _refetch_task: AbortOnDropHandle::new(refetch) }
    }
}

/// Fetches each stub's object again once it would fit. Sleeps while there are no stubs.
async fn refetch_stubs<T: View>(
    cache: Cache<T>,
    usage: Arc<Mutex<MemoryUsage>>,
    settings: SettingsReceiver,
    mut stub_made: watch::Receiver<()>,
) {
    loop {
        let stubs = usage.lock().stubs.clone();
        if stubs.is_empty() && stub_made.changed().await.is_err() {
            return;
        }
        for (key, bytes) in stubs {
            let fits = usage.lock().fits(&key, bytes, limit_bytes(&settings));
            if fits && let Err(error) = cache.refetch_one(&key).await {
                tracing::debug!(object = %key, %error, "cannot fetch an object that is cached as a stub");
                break;
            }
        }
        tokio::time::sleep(REFETCH_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_namespace_has_its_own_budget() {
        let mut usage = MemoryUsage::default();
        let mut reserve =
            |namespace, name, bytes| usage.reserve(&ObjectKey::new(namespace, name), bytes, 10_000, false);
        assert!(reserve("a", "first", 6000));
        assert!(!reserve("a", "second", 6000));
        assert!(reserve("a", "small", SMALL_BYTES) && reserve("b", "other", 6000));
        assert!(reserve("a", "first", 4000) && reserve("a", "second", 6000));
    }
}
