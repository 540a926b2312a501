//! Finds the IP ranges that overlap a given range, without a scan.

use ipnet::IpNet;

use crate::util::multimap::MultiMap;

/// Two CIDR ranges overlap only if one contains the other.
pub fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}

pub fn is_v4(range: IpNet) -> bool {
    matches!(range, IpNet::V4(_))
}

/// Maps each range to its owners. The ranges must have no host bits set.
pub struct RangeIndex<T>(MultiMap<IpNet, T>);

impl<T> Default for RangeIndex<T> {
    fn default() -> Self {
        Self(MultiMap::default())
    }
}

impl<T: Ord> RangeIndex<T> {
    pub fn insert(&mut self, range: IpNet, owner: T) {
        self.0.insert(range, owner);
    }

    pub fn remove(&mut self, range: IpNet, owner: &T) {
        self.0.remove(&range, owner);
    }

    /// The ranges that contain `range` are among its few supernets. Those inside it follow it directly in the map.
    pub fn overlapping(&self, range: IpNet) -> impl Iterator<Item = (IpNet, &T)> {
        let supernets = std::iter::successors(range.supernet(), IpNet::supernet);
        let around = supernets.flat_map(|wider| self.0.get(&wider).map(move |owner| (wider, owner)));
        let within = self.0.starting_at(range).take_while(move |(other, _)| range.contains(*other));
        around.chain(within.map(|(other, owner)| (*other, owner)))
    }
}
