//! The entries that the kernel should have, and the steps that get it there.

use std::collections::{BTreeMap, BTreeSet};

use crate::agent::netlink::entry::{Entry, Step};

/// Counts the peers that need each entry. During a relist, two peers may need different entries with the same key. The
/// lower entry wins, so that the result does not depend on the order of the updates.
#[derive(Default)]
pub struct Table(BTreeMap<Entry, u32>);

impl Table {
    pub fn add(&mut self, entry: Entry) {
        *self.0.entry(entry).or_default() += 1;
    }

    fn remove(&mut self, entry: Entry) {
        if let Some(count) = self.0.remove(&entry).filter(|count| *count > 1) {
            self.0.insert(entry, count - 1);
        }
    }

    /// The desired entry with the same key as `entry`.
    pub fn desired_for(&self, entry: Entry) -> Option<Entry> {
        let key = entry.key();
        self.0.range(key..).next().map(|(first, _)| *first).filter(|first| first.key() == key)
    }

    /// The winning entry for each key.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let mut last_key = None;
        self.0.keys().copied().filter(move |entry| last_key.replace(entry.key()) != Some(entry.key()))
    }

    /// Replaces `old` with `new`, and returns the steps for the kernel. The cost does not grow with the table.
    pub fn replace(&mut self, old: &[Entry], new: &[Entry]) -> Vec<Step> {
        let keys: BTreeSet<_> = old.iter().chain(new).map(|entry| entry.key()).collect();
        let before: Vec<_> = keys.iter().map(|key| self.desired_for(*key)).collect();
        old.iter().for_each(|entry| self.remove(*entry));
        new.iter().for_each(|entry| self.add(*entry));
        let (mut missing, mut stale) = (Vec::new(), Vec::new());
        for (key, before) in keys.into_iter().zip(before) {
            match self.desired_for(key) {
                None => stale.extend(before),
                after if after != before => missing.extend(after),
                Some(_) => {}
            }
        }
        make_before_break(missing, stale).collect()
    }

    /// The steps that turn the observed entries into the desired ones. Other programs' entries are left alone.
    pub fn diff(&self, mut observed: Vec<Entry>, tunnels: &[u32]) -> impl Iterator<Item = Step> {
        observed.sort_unstable();
        let stale =
            observed.iter().copied().filter(|entry| entry.is_ours(tunnels) && self.desired_for(*entry).is_none());
        let stale = stale.collect();
        make_before_break(self.entries().filter(move |entry| observed.binary_search(entry).is_err()), stale)
    }
}

/// Both lists must be sorted. Additions then go first and removals in reverse, so that no route ever depends on a
/// missing neighbour or FDB entry.
fn make_before_break(missing: impl IntoIterator<Item = Entry>, stale: Vec<Entry>) -> impl Iterator<Item = Step> {
    missing.into_iter().map(Step::Put).chain(stale.into_iter().rev().map(Step::Remove))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::netlink::entry::PROTOCOL;

    const TUNNEL: u32 = 5;

    fn route(subnet: &str, link: u32, gateway: &str, protocol: u8) -> Entry {
        let (subnet, gateway) = (subnet.parse().unwrap(), gateway.parse().ok());
        Entry::Route { subnet, link, gateway, onlink: link == TUNNEL, protocol }
    }

    #[test]
    fn other_programs_routes_are_never_stale() {
        let ours = route("10.244.2.0/24", 2, "192.0.2.12", PROTOCOL);
        let flannels = route("10.244.3.0/24", TUNNEL, "10.244.3.0", 3);
        let others = [route("172.16.0.0/16", TUNNEL, "10.244.3.0", 3), route("10.244.4.0/24", 2, "192.0.2.14", 3)];
        let steps: Vec<_> = Table::default().diff([&others[..], &[ours, flannels]].concat(), &[TUNNEL]).collect();
        assert_eq!(steps, [Step::Remove(flannels), Step::Remove(ours)]);
    }

    #[test]
    fn incremental_changes_match_a_fresh_start() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut table, mut kernel, mut peers) = (Table::default(), BTreeMap::new(), vec![Vec::new(); 6]);
        for _ in 0..2000 {
            let (subnet, mac, remote) = (random.u8(..4), [2, 0, 0, 0, 0, random.u8(..4)], random.u8(..3));
            let gateway = format!("10.244.{subnet}.0");
            let mut new = vec![
                Entry::Neighbour { link: TUNNEL, address: gateway.parse().unwrap(), mac },
                Entry::Fdb { link: TUNNEL, mac, remote: [192, 0, 2, remote].into() },
                route(&format!("{gateway}/24"), TUNNEL, &gateway, PROTOCOL),
            ];
            new.retain(|_| remote > 0);
            let old = std::mem::replace(&mut peers[random.usize(..6)], new.clone());
            for step in table.replace(&old, &new) {
                match step {
                    Step::Put(entry) => assert_ne!(kernel.insert(entry.key(), entry), Some(entry)),
                    Step::Remove(entry) => assert_eq!(kernel.remove(&entry.key()), Some(entry)),
                }
            }
            let mut fresh = Table::default();
            peers.iter().flatten().for_each(|entry| fresh.add(*entry));
            assert_eq!(fresh.diff(kernel.values().copied().collect(), &[TUNNEL]).next(), None);
        }
    }
}
