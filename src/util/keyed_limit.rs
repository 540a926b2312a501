//! Limits how much each of many clients can have open at once.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;

type Counts<K> = Arc<Mutex<HashMap<K, usize>>>;

/// A semaphore for each key. A key without a permit takes no memory.
pub struct KeyedLimit<K> {
    counts: Counts<K>,
    limit: usize,
}

/// Counts against its key until it is dropped.
pub struct Permit<K: Hash + Eq> {
    counts: Counts<K>,
    key: K,
}

impl<K: Hash + Eq + Clone> KeyedLimit<K> {
    pub fn new(limit: usize) -> Self {
        Self { counts: Counts::default(), limit }
    }

    /// `None` if the key is at its limit.
    pub fn try_acquire(&self, key: K) -> Option<Permit<K>> {
        let mut counts = self.counts.lock();
        let count = counts.entry(key.clone()).or_default();
        (*count < self.limit).then(|| {
            *count += 1;
            Permit { counts: self.counts.clone(), key }
        })
    }

    pub fn is_in_use(&self, key: &K) -> bool {
        self.counts.lock().contains_key(key)
    }

    pub fn keys_in_use(&self) -> usize {
        self.counts.lock().len()
    }
}

impl<K: Hash + Eq> Drop for Permit<K> {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        match counts.get_mut(&self.key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = counts.remove(&self.key),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_its_own_limit_and_is_forgotten_with_its_last_permit() {
        let limit = KeyedLimit::new(2);
        let mut permits = Vec::from(["a", "b", "a", "a"].map(|key| limit.try_acquire(key)));
        assert_eq!(Vec::from_iter(permits.iter().map(Option::is_some)), [true, true, true, false]);
        permits.truncate(1);
        assert_eq!((limit.is_in_use(&"a"), limit.is_in_use(&"b"), limit.keys_in_use()), (true, false, 1));
        assert!(limit.try_acquire("a").is_some());
    }
}
