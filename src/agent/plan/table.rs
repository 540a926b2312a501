//! The entries that the kernel should have, and the steps that get it there.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::{Entry, Step};

/// Counts the peers that want each entry. While a relist is under way two may want one slot; the lower entry wins,
/// so the outcome does not depend on the order of their news.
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

    /// What belongs in the slot of `entry`.
    pub fn wanted(&self, entry: Entry) -> Option<Entry> {
        let slot = entry.slot();
        self.0.range(slot..).next().map(|(first, _)| *first).filter(|first| first.slot() == slot)
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let mut last_slot = None;
        self.0.keys().copied().filter(move |entry| last_slot.replace(entry.slot()) != Some(entry.slot()))
    }

    /// Swaps entries, at a cost that does not depend on how many others there are.
    pub fn swap(&mut self, old: &[Entry], new: &[Entry]) -> Vec<Step> {
        let slots: BTreeSet<_> = old.iter().chain(new).map(|entry| entry.slot()).collect();
        let before: Vec<_> = slots.iter().map(|slot| self.wanted(*slot)).collect();
        old.iter().for_each(|entry| self.remove(*entry));
        new.iter().for_each(|entry| self.add(*entry));
        let (mut missing, mut stale) = (Vec::new(), Vec::new());
        for (slot, before) in slots.into_iter().zip(before) {
            match self.wanted(slot) {
                None => stale.extend(before),
                after if after != before => missing.extend(after),
                Some(_) => {}
            }
        }
        make_before_break(missing, stale).collect()
    }

    /// The steps from what the kernel has to what it should have.
    pub fn mend(&self, mut found: Vec<Entry>, tunnels: &[u32]) -> impl Iterator<Item = Step> {
        found.sort_unstable();
        let stale = found.iter().copied().filter(|entry| entry.is_ours(tunnels) && self.wanted(*entry).is_none());
        let stale = stale.collect();
        make_before_break(self.entries().filter(move |entry| found.binary_search(entry).is_err()), stale)
    }
}

/// Both lists are sorted. No route ever points at an entry that is not there.
fn make_before_break(missing: impl IntoIterator<Item = Entry>, stale: Vec<Entry>) -> impl Iterator<Item = Step> {
    missing.into_iter().map(Step::Put).chain(stale.into_iter().rev().map(Step::Remove))
}

#[cfg(test)]
mod tests {
    use super::{super::entry::PROTOCOL, *};

    const TUNNEL: u32 = 5;

    fn route(subnet: &str, link: u32, gateway: &str, protocol: u8) -> Entry {
        let (subnet, gateway) = (subnet.parse().unwrap(), gateway.parse().ok());
        Entry::Route { subnet, link, gateway, onlink: link == TUNNEL, protocol }
    }

    #[test]
    fn only_our_routes_and_flannel_s_are_stale() {
        let ours = route("10.244.2.0/24", 2, "192.0.2.12", PROTOCOL);
        let flannels = route("10.244.3.0/24", TUNNEL, "10.244.3.0", 3);
        let others = [route("172.16.0.0/16", TUNNEL, "10.244.3.0", 3), route("10.244.4.0/24", 2, "192.0.2.14", 3)];
        let steps: Vec<_> = Table::default().mend([&others[..], &[ours, flannels]].concat(), &[TUNNEL]).collect();
        assert_eq!(steps, [Step::Remove(flannels), Step::Remove(ours)]);
    }

    #[test]
    fn any_order_of_swaps_leaves_the_kernel_as_a_fresh_start_would() {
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
            for step in table.swap(&old, &new) {
                match step {
                    Step::Put(entry) => assert_ne!(kernel.insert(entry.slot(), entry), Some(entry)),
                    Step::Remove(entry) => assert_eq!(kernel.remove(&entry.slot()), Some(entry)),
                }
            }
            let mut fresh = Table::default();
            peers.iter().flatten().for_each(|entry| fresh.add(*entry));
            assert_eq!(fresh.mend(kernel.values().copied().collect(), &[TUNNEL]).next(), None);
        }
    }
}
