//! Limits the memory that the hub spends on the objects of one namespace.
//!
//! An object counts against the limit for as long as anything holds it, including a slow node's transaction.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;

pub const DEFAULT_LIMIT_MIB: u32 = 256;
/// Larger objects may not use the last eighth of the limit, so a namespace's pods still fit beside its ConfigMaps.
const SMALL_OBJECT_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub struct Budget(Arc<Mutex<State>>);

struct State {
    /// The limit for one namespace, in bytes. All namespaces together get twice that.
    limit: usize,
    total: usize,
    used: HashMap<Arc<str>, usize>,
    /// For each namespace, how many of its objects did not fit.
    refused: BTreeMap<Arc<str>, usize>,
}

/// The bytes that one object takes from the budget, or the record that it did not fit. Dropping it undoes either.
pub struct Charge {
    budget: Budget,
    namespace: Arc<str>,
    pub bytes: usize,
    pub is_refused: bool,
}

impl Default for Budget {
    fn default() -> Self {
        let limit = (DEFAULT_LIMIT_MIB as usize) << 20;
        Self(Arc::new(Mutex::new(State { limit, total: 0, used: HashMap::new(), refused: BTreeMap::new() })))
    }
}

impl State {
    fn has_room(&self, namespace: &str, bytes: usize, freed: usize) -> bool {
        let used_after = (self.used.get(namespace).copied().unwrap_or(0) + bytes).saturating_sub(freed);
        let limit = if bytes > SMALL_OBJECT_BYTES { self.limit / 8 * 7 } else { self.limit };
        // When the total is used up, namespaces that use little are still served.
        let uses_little = used_after <= self.limit / 64;
        used_after <= limit
            && (uses_little || (self.total + bytes).saturating_sub(freed) <= self.limit.saturating_mul(2))
    }
}

impl Budget {
    pub fn set_limit(&self, mebibytes: u32) {
        self.0.lock().limit = (mebibytes as usize).saturating_mul(1 << 20);
    }

    pub fn limit_mib(&self) -> usize {
        self.0.lock().limit >> 20
    }

    pub fn has_room(&self, namespace: &str, bytes: usize) -> bool {
        self.0.lock().has_room(namespace, bytes, 0)
    }

    /// `replaced` is the charge of the object's previous version, which is about to be dropped.
    pub fn charge(&self, namespace: &Arc<str>, bytes: usize, replaced: Option<&Charge>) -> Charge {
        let mut state = self.0.lock();
        let freed = replaced.filter(|replaced| !replaced.is_refused).map_or(0, |replaced| replaced.bytes);
        let is_refused = !state.has_room(namespace, bytes, freed);
        if is_refused {
            *state.refused.entry(namespace.clone()).or_default() += 1;
        } else {
            *state.used.entry(namespace.clone()).or_default() += bytes;
            state.total += bytes;
        }
        Charge { budget: self.clone(), namespace: namespace.clone(), bytes, is_refused }
    }

    /// The first few namespaces that have an object which did not fit.
    pub fn namespaces_over_limit(&self) -> Vec<Arc<str>> {
        self.0.lock().refused.keys().take(8).cloned().collect()
    }
}

impl Charge {
    pub fn budget(&self) -> &Budget {
        &self.budget
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let state = &mut *self.budget.0.lock();
        if self.is_refused {
            state.refused.entry(self.namespace.clone()).and_modify(|count| *count -= 1);
            if state.refused.get(&self.namespace) == Some(&0) {
                state.refused.remove(&self.namespace);
            }
        } else {
            state.total -= self.bytes;
            state.used.entry(self.namespace.clone()).and_modify(|used| *used -= self.bytes);
            if state.used.get(&self.namespace) == Some(&0) {
                state.used.remove(&self.namespace);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn fill(budget: &Budget, namespace: &str) -> Vec<Charge> {
        (0..1000).map(|_| budget.charge(&namespace.into(), MIB, None)).take_while(|charge| !charge.is_refused).collect()
    }

    #[test]
    fn a_full_namespace_keeps_some_headroom() {
        let (budget, shop) = (Budget::default(), Arc::from("shop"));
        let held = fill(&budget, "shop");
        assert_eq!(held.len(), 224);
        assert!(!budget.charge(&shop, 4096, None).is_refused && !budget.charge(&shop, MIB, held.first()).is_refused);
        let refused = budget.charge(&shop, MIB, None);
        assert_eq!(budget.namespaces_over_limit(), [shop]);
        drop((held, refused));
        assert!(budget.namespaces_over_limit().is_empty() && budget.has_room("shop", 224 * MIB));
    }

    #[test]
    fn a_full_total_leaves_room_for_a_small_namespace() {
        let budget = Budget::default();
        let held = ["a", "b", "c", "d"].map(|namespace| fill(&budget, namespace));
        assert_eq!(held.each_ref().map(Vec::len), [224, 224, 64, 4]);
    }
}
