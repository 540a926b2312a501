//! Finds the ranges that overlap a given one, without a scan.

use ipnet::IpNet;

use crate::util::multimap::MultiMap;

pub fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}

pub fn is_v4(range: IpNet) -> bool {
    matches!(range, IpNet::V4(_))
}

/// Ranges with no host bits, each with its owners.
pub struct Ranges<T>(MultiMap<IpNet, T>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(MultiMap::default())
    }
}

impl<T: Ord> Ranges<T> {
    pub fn insert(&mut self, range: IpNet, owner: T) {
        self.0.insert(range, owner);
    }

    pub fn remove(&mut self, range: IpNet, owner: &T) {
        self.0.remove(&range, owner);
    }

    /// Two ranges overlap only if one holds the other. Those that hold `range` are its few
    /// supernets, and those that it holds follow it directly in the order of addresses.
    pub fn overlapping(&self, range: IpNet) -> impl Iterator<Item = (IpNet, &T)> {
        let supernets = std::iter::successors(range.supernet(), IpNet::supernet);
        let around = supernets.flat_map(|wider| self.0.get(&wider).map(move |owner| (wider, owner)));
        let within = self.0.starting_at(range).take_while(move |(other, _)| range.contains(*other));
        around.chain(within.map(|(other, owner)| (*other, owner)))
    }
}
