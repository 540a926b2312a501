use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
};

/// An index from a key to its dependants, which holds no key that has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MultiMap<K, V>(BTreeMap<K, BTreeSet<V>>);

impl<K, V> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> MultiMap<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        self.0.entry(key).or_default().insert(value);
    }

    pub fn remove(&mut self, key: &K, value: &V) {
        if self.0.get_mut(key).is_some_and(|values| values.remove(value) && values.is_empty()) {
            self.0.remove(key);
        }
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> impl Iterator<Item = &V> + use<'_, K, V, Q>
    where
        K: Borrow<Q>,
    {
        self.0.get(key).into_iter().flatten()
    }

    pub fn count<Q: Ord + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(0, BTreeSet::len)
    }

    /// Every pair from `first` on, in order.
    pub fn starting_at(&self, first: K) -> impl Iterator<Item = (&K, &V)> {
        self.0.range(first..).flat_map(|(key, values)| values.iter().map(move |value| (key, value)))
    }
}
