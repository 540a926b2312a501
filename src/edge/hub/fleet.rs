//! The sessions of all replicas.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::sync::watch;

use crate::edge::protocol::{Report, Standing};

#[derive(Default)]
pub struct Fleet {
    /// This replica's sessions, by their number.
    pub own: watch::Sender<HashMap<u64, (String, Standing)>>,
    /// What the others report, by the number of their connection.
    pub others: watch::Sender<HashMap<u64, Report>>,
    numbers: AtomicU64,
}

/// A session's entry, which goes when this is dropped.
pub struct Seat<'a>(SeatHandle<'a>);

#[derive(Clone, Copy)]
pub struct SeatHandle<'a> {
    fleet: &'a Fleet,
    number: u64,
}

impl Fleet {
    pub fn seat(&self, node: &str) -> Seat<'_> {
        let number = self.next_number();
        self.own.send_modify(|own| _ = own.insert(number, (node.into(), Standing::Syncing)));
        Seat(SeatHandle { fleet: self, number })
    }

    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub fn report(&self) -> Report {
        let mut own: Vec<_> = self.own.borrow().values().cloned().collect();
        // The best of a node's sessions comes last, and so stays.
        own.sort_by_key(|(_, standing)| *standing);
        Report { sessions: own.into_iter().map(|(node, standing)| (node, standing.into())).collect() }
    }

    /// Of two sessions of one node, one is about to end, and the better counts.
    pub fn standings(&self) -> BTreeMap<String, Standing> {
        let mut standings = BTreeMap::new();
        let own = self.report();
        for (node, standing) in self.others.borrow().values().chain([&own]).flat_map(|report| &report.sessions) {
            let best: &mut Standing = standings.entry(node.clone()).or_default();
            *best = Standing::try_from(*standing).unwrap_or(Standing::Behind).max(*best);
        }
        standings
    }
}

impl<'a> Seat<'a> {
    pub fn handle(&self) -> SeatHandle<'a> {
        self.0
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.fleet.own.send_modify(|own| _ = own.remove(&self.0.number));
    }
}

impl SeatHandle<'_> {
    pub fn set(self, standing: Standing) {
        self.update(|_| standing);
    }

    pub fn fall_behind(self) {
        self.update(|old| old.min(Standing::Behind));
    }

    fn update(self, new: impl FnOnce(Standing) -> Standing) {
        self.fleet.own.send_if_modified(|own| {
            own.get_mut(&self.number)
                .is_some_and(|(_, standing)| std::mem::replace(standing, new(*standing)) != *standing)
        });
    }
}
