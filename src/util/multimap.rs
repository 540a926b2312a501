//! An index from a key to its dependants.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
};

/// A key is removed together with its last value.
#[derive(Debug)]
pub struct MultiMap<K, V>(BTreeMap<K, Values<V>>);

/// Most keys have one value, and a set allocates room for eleven.
#[derive(Debug)]
enum Values<V> {
    One(V),
    Many(BTreeSet<V>),
}

impl<V> Values<V> {
    fn iter(&self) -> impl Iterator<Item = &V> {
        let (one, many) = match self {
            Self::One(value) => (Some(value), None),
            Self::Many(values) => (None, Some(values)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}

impl<K, V> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> MultiMap<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        let values = match self.0.remove(&key) {
            None => Values::One(value),
            Some(Values::One(first)) => Values::Many([first, value].into()),
            Some(Values::Many(mut values)) => {
                values.insert(value);
                Values::Many(values)
            }
        };
        self.0.insert(key, values);
    }

    pub fn remove(&mut self, key: &K, value: &V) {
        let was_last = self.0.get_mut(key).is_some_and(|values| match values {
            Values::One(only) => only == value,
            Values::Many(values) => values.remove(value) && values.is_empty(),
        });
        if was_last {
            self.0.remove(key);
        }
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> impl Iterator<Item = &V> + use<'_, K, V, Q>
    where
        K: Borrow<Q>,
    {
        self.0.get(key).into_iter().flat_map(Values::iter)
    }

    pub fn count<Q: Ord + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(0, |values| if let Values::Many(values) = values { values.len() } else { 1 })
    }

    /// Every pair from `first` on, in order.
    pub fn starting_at(&self, first: K) -> impl Iterator<Item = (&K, &V)> {
        self.0.range(first..).flat_map(|(key, values)| values.iter().map(move |value| (key, value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_a_set_of_pairs_would() {
        let (mut index, mut pairs) = (MultiMap::default(), BTreeSet::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (key, value) = (random.u8(..3), random.u8(..3));
            if random.bool() {
                index.insert(key, value);
                pairs.insert((key, value));
            } else {
                index.remove(&key, &value);
                pairs.remove(&(key, value));
            }
            assert!(index.starting_at(0).map(|(key, value)| (*key, *value)).eq(pairs.iter().copied()));
            let count = pairs.iter().filter(|(other, _)| *other == key).count();
            assert_eq!((index.count(&key), index.0.contains_key(&key)), (count, count > 0));
        }
    }
}
