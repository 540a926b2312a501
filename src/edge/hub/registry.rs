//! The sessions of all replicas.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

use crate::edge::protocol::{Absence, Cause, Report, SyncState};

/// A node that is refused calls again well within this, and the leader has written any other cause down by then.
const ABSENCE_LIFETIME: Duration = Duration::from_secs(40);

/// For each node, why it was last lost or refused, and when.
pub type Absences = HashMap<String, (Cause, Instant)>;

#[derive(Default)]
pub struct Fleet {
    /// This replica's sessions, by their number.
    pub own: watch::Sender<HashMap<u64, (String, SyncState)>>,
    /// What the others report, by the number of their connection.
    pub others: watch::Sender<HashMap<u64, Report>>,
    /// This replica's, and on the leader those that the others report.
    pub absences: watch::Sender<Absences>,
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
        self.own.send_modify(|own| _ = own.insert(number, (node.into(), SyncState::Syncing)));
        self.absences.send_if_modified(|absences| absences.remove(node).is_some());
        Seat(SeatHandle { fleet: self, number })
    }

    pub fn note_absence(&self, node: &str, cause: Cause) {
        if cause != Cause::Unknown {
            self.absences.send_modify(|absences| _ = absences.insert(node.into(), (cause, Instant::now())));
        }
    }

    /// Takes in another replica's absences. The latest word about a node counts.
    pub fn merge_absences(&self, reported: BTreeMap<String, Absence>) {
        if reported.is_empty() {
            return;
        }
        self.absences.send_modify(|absences| {
            for (node, absence) in reported {
                let age = Duration::from_millis(absence.milliseconds_ago.into());
                let Some(at) = Instant::now().checked_sub(age) else { continue };
                if absences.get(&node).is_none_or(|(_, known)| *known < at) {
                    absences.insert(node, (absence.cause(), at));
                }
            }
        });
    }

    pub fn recent_absences(&self) -> Absences {
        self.absences.send_if_modified(|absences| {
            absences.retain(|_, (_, at)| at.elapsed() < ABSENCE_LIFETIME);
            false
        });
        self.absences.borrow().clone()
    }

    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    pub fn report(&self) -> Report {
        let absences = self.recent_absences().into_iter().map(|(node, (cause, at))| {
            let milliseconds_ago = at.elapsed().as_millis().try_into().unwrap_or(u32::MAX);
            (node, Absence { cause: cause.into(), milliseconds_ago })
        });
        Report { sessions: self.own_sessions(), absences: absences.collect() }
    }

    fn own_sessions(&self) -> BTreeMap<String, i32> {
        let mut own: Vec<_> = self.own.borrow().values().cloned().collect();
        // The best of a node's sessions comes last, and so stays.
        own.sort_by_key(|(_, standing)| *standing);
        own.into_iter().map(|(node, standing)| (node, standing.into())).collect()
    }

    /// Of two sessions of one node, one is about to end, and the better counts.
    pub fn standings(&self) -> BTreeMap<String, SyncState> {
        let mut standings = BTreeMap::new();
        let own = self.own_sessions();
        for (node, standing) in self.others.borrow().values().flat_map(|report| &report.sessions).chain(&own) {
            let best: &mut SyncState = standings.entry(node.clone()).or_default();
            *best = SyncState::try_from(*standing).unwrap_or(SyncState::Behind).max(*best);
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
    pub fn set(self, standing: SyncState) {
        self.update(|_| standing);
    }

    pub fn fall_behind(self) {
        self.update(|old| old.min(SyncState::Behind));
    }

    fn update(self, new: impl FnOnce(SyncState) -> SyncState) {
        self.fleet.own.send_if_modified(|own| {
            own.get_mut(&self.number)
                .is_some_and(|(_, standing)| std::mem::replace(standing, new(*standing)) != *standing)
        });
    }
}
