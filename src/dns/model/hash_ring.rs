//! Picks a stable subset of many addresses, by consistent hashing.

use std::net::IpAddr;

use crate::dns::hash::stable_hash;

/// One ring of addresses for each family, ordered by their hashes. A name takes the addresses that follow its own
/// hash. So names spread over all addresses, and an address that comes or goes changes at most one in any subset.
///
/// Each ring is a sorted list, because most have only a few addresses, for which a tree is wasteful.
#[derive(Default)]
pub struct HashRing([Vec<Point>; 2]);

struct Point {
    position: (u64, IpAddr),
    /// How often the address was inserted. Nodes behind one NAT share an address.
    count: u32,
}

fn position(address: IpAddr) -> (u64, IpAddr) {
    match address {
        IpAddr::V4(v4) => (stable_hash(v4.octets()), address),
        IpAddr::V6(v6) => (stable_hash(v6.octets()), address),
    }
}

impl HashRing {
    pub fn insert(&mut self, address: IpAddr) {
        let (ring, position) = (&mut self.0[usize::from(address.is_ipv6())], position(address));
        match ring.binary_search_by_key(&position, |point| point.position) {
            Ok(index) => ring[index].count += 1,
            Err(index) => ring.insert(index, Point { position, count: 1 }),
        }
    }

    pub fn remove(&mut self, address: IpAddr) {
        let ring = &mut self.0[usize::from(address.is_ipv6())];
        let Ok(index) = ring.binary_search_by_key(&position(address), |point| point.position) else { return };
        ring[index].count -= 1;
        if ring[index].count == 0 {
            ring.remove(index);
        }
    }

    /// How many different IPv4 and IPv6 addresses there are.
    pub fn len_by_family(&self) -> [usize; 2] {
        self.0.each_ref().map(Vec::len)
    }

    /// Returns at most `limit` addresses of each family, and whether any were left out.
    pub fn subset(&self, name: &str, limit: usize) -> (Vec<IpAddr>, bool) {
        let start = stable_hash(name);
        let taken = self.0.iter().flat_map(|ring| {
            let (before, after) = ring.split_at(ring.partition_point(|point| point.position.0 < start));
            after.iter().chain(before).take(limit)
        });
        (taken.map(|point| point.position.1).collect(), self.0.iter().any(|ring| ring.len() > limit))
    }
}

impl FromIterator<IpAddr> for HashRing {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(addresses: I) -> Self {
        // Inserted in order, no point has to be moved.
        let mut positions = Vec::from_iter(addresses.into_iter().map(position));
        positions.sort_unstable();
        let mut ring = Self::default();
        for (_, address) in positions {
            ring.insert(address);
        }
        ring
    }
}
