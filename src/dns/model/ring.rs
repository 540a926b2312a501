//! Picks a stable subset of many addresses.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
};

use crate::dns::hash::stable_hash;

/// Addresses on a circle for each family, placed by their hashes. A name takes those that follow its own
/// hash, so names spread over all addresses, and one that comes or goes changes at most one in any subset.
#[derive(Default)]
pub struct Ring([BTreeMap<(u64, IpAddr), u32>; 2]);

impl Ring {
    fn place(address: IpAddr) -> (u64, IpAddr) {
        match address {
            IpAddr::V4(v4) => (stable_hash(v4.octets()), address),
            IpAddr::V6(v6) => (stable_hash(v6.octets()), address),
        }
    }

    /// Counts, since nodes behind one NAT share an address.
    pub fn count(&mut self, address: IpAddr, change: i32) {
        let (circle, place) = (&mut self.0[usize::from(address.is_ipv6())], Self::place(address));
        let count = circle.entry(place).or_default();
        *count = count.saturating_add_signed(change);
        if *count == 0 {
            circle.remove(&place);
        }
    }

    /// At most `limit` of each family, and whether any were left out.
    pub fn subset(&self, name: &str, limit: usize) -> (Vec<IpAddr>, bool) {
        let start = (stable_hash(name), IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        let taken = self.0.iter().flat_map(|circle| circle.range(start..).chain(circle.range(..start)).take(limit));
        (taken.map(|((_, address), _)| *address).collect(), self.0.iter().any(|circle| circle.len() > limit))
    }
}

impl FromIterator<IpAddr> for Ring {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(addresses: I) -> Self {
        let mut ring = Self::default();
        addresses.into_iter().for_each(|address| ring.count(address, 1));
        ring
    }
}
