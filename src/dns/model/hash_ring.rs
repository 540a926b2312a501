//! Picks a stable subset of many addresses.

use std::net::IpAddr;

use crate::dns::hash::stable_hash;

/// Addresses on a circle for each family, placed by their hashes. A name takes those that follow its own
/// hash, so names spread over all addresses, and one that comes or goes changes at most one in any subset.
#[derive(Default)]
pub struct Ring([Vec<Point>; 2]);

/// A circle is sorted by place. It is a list since most have a few addresses, for which a tree is wasteful.
struct Point {
    place: (u64, IpAddr),
    /// Nodes behind one NAT share an address.
    count: u32,
}

impl Ring {
    fn place(address: IpAddr) -> (u64, IpAddr) {
        match address {
            IpAddr::V4(v4) => (stable_hash(v4.octets()), address),
            IpAddr::V6(v6) => (stable_hash(v6.octets()), address),
        }
    }

    pub fn count(&mut self, address: IpAddr, change: i32) {
        let (circle, place) = (&mut self.0[usize::from(address.is_ipv6())], Self::place(address));
        let index = circle.binary_search_by_key(&place, |point| point.place).unwrap_or_else(|index| {
            circle.insert(index, Point { place, count: 0 });
            index
        });
        circle[index].count = circle[index].count.saturating_add_signed(change);
        if circle[index].count == 0 {
            circle.remove(index);
        }
    }

    /// How many addresses of each family there are.
    pub fn counts(&self) -> [usize; 2] {
        self.0.each_ref().map(Vec::len)
    }

    /// At most `limit` of each family, and whether any were left out.
    pub fn subset(&self, name: &str, limit: usize) -> (Vec<IpAddr>, bool) {
        let start = stable_hash(name);
        let taken = self.0.iter().flat_map(|circle| {
            let (before, after) = circle.split_at(circle.partition_point(|point| point.place.0 < start));
            after.iter().chain(before).take(limit)
        });
        (taken.map(|point| point.place.1).collect(), self.0.iter().any(|circle| circle.len() > limit))
    }
}

impl FromIterator<IpAddr> for Ring {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(addresses: I) -> Self {
        let (mut ring, mut sorted) = (Self::default(), Vec::from_iter(addresses.into_iter().map(Self::place)));
        // In order, so that none has to be moved.
        sorted.sort_unstable();
        sorted.into_iter().for_each(|(_, address)| ring.count(address, 1));
        ring
    }
}
