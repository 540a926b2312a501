//! Which nodes have a session on any replica, and why others have recently lost theirs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use crate::edge::protocol::{Absence, Cause, Report, SyncState};

/// A refused node reconnects well within this time, and the leader has written any other cause to the Node by then.
const ABSENCE_TTL: Duration = Duration::from_secs(40);

/// For each node, why and when it was last disconnected or refused.
pub type Absences = HashMap<String, (Cause, Instant)>;

#[derive(Default)]
pub struct SessionRegistry {
    /// The node and the state of each session on this replica, by session ID.
    pub local: watch::Sender<HashMap<u64, (String, SyncState)>>,
    /// The latest report of each other replica, by connection ID.
    pub remote: watch::Sender<HashMap<u64, Report>>,
    /// Those that this replica has seen. On the leader, also those that the other replicas report.
    pub absences: watch::Sender<Absences>,
    /// For each node with a session on this replica, the ID of its latest session and whether that takes calls.
    latest: Mutex<HashMap<String, (u64, bool)>>,
    next_id: AtomicU64,
}

impl SessionRegistry {
    pub fn register(&self, node: &str, takes_calls: bool) -> Registration<'_> {
        let id = self.next_id();
        self.latest.lock().insert(node.into(), (id, takes_calls));
        self.local.send_modify(|local| _ = local.insert(id, (node.into(), SyncState::Syncing)));
        self.absences.send_if_modified(|absences| absences.remove(node).is_some());
        Registration { registry: self, id }
    }

    /// Whether the node's daemon can open a stream to its kubelet. `None` if it has no session on this replica.
    pub fn takes_calls(&self, node: &str) -> Option<bool> {
        self.latest.lock().get(node).map(|(_, takes_calls)| *takes_calls)
    }

    /// The addresses of the other replicas on which the node has a session. Only the leader knows them.
    pub fn replicas_with(&self, node: &str) -> Vec<String> {
        let remote = self.remote.borrow();
        let reports = remote.values().filter(|report| report.sessions.contains_key(node) && !report.address.is_empty());
        reports.map(|report| report.address.clone()).collect()
    }

    pub fn record_absence(&self, node: &str, cause: Cause) {
        if cause != Cause::Unknown {
            self.absences.send_modify(|absences| _ = absences.insert(node.into(), (cause, Instant::now())));
        }
    }

    /// Adds another replica's absences. The most recent one for a node wins.
    pub fn merge_absences(&self, reported: BTreeMap<String, Absence>) {
        if reported.is_empty() {
            return;
        }
        self.absences.send_modify(|absences| {
            for (node, absence) in reported {
                let age = Duration::from_millis(absence.milliseconds_ago.into());
                let Some(at) = Instant::now().checked_sub(age) else { continue };
                if absences.get(&node).is_none_or(|(_, known_at)| *known_at < at) {
                    absences.insert(node, (absence.cause(), at));
                }
            }
        });
    }

    /// Drops the expired absences, without waking any subscriber, and returns the rest.
    pub fn recent_absences(&self) -> Absences {
        self.absences.send_if_modified(|absences| {
            absences.retain(|_, (_, at)| at.elapsed() < ABSENCE_TTL);
            false
        });
        self.absences.borrow().clone()
    }

    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// What this replica tells the leader.
    pub fn report(&self, address: String) -> Report {
        let absences = self.recent_absences().into_iter().map(|(node, (cause, at))| {
            let milliseconds_ago = at.elapsed().as_millis().try_into().unwrap_or(u32::MAX);
            (node, Absence { cause: cause.into(), milliseconds_ago })
        });
        let sessions = self.local_states().into_iter().map(|(node, state)| (node, state.into()));
        Report { sessions: sessions.collect(), absences: absences.collect(), address }
    }

    /// The state of each node that is connected to any replica.
    pub fn sync_states(&self) -> BTreeMap<String, SyncState> {
        let mut states = self.local_states();
        for (node, state) in self.remote.borrow().values().flat_map(|report| &report.sessions) {
            keep_best(&mut states, node, SyncState::try_from(*state).unwrap_or(SyncState::Behind));
        }
        states
    }

    fn local_states(&self) -> BTreeMap<String, SyncState> {
        let mut states = BTreeMap::new();
        for (node, state) in self.local.borrow().values() {
            keep_best(&mut states, node, *state);
        }
        states
    }
}

/// If a node has two sessions, one of them is about to end, so the better state counts.
fn keep_best(states: &mut BTreeMap<String, SyncState>, node: &str, state: SyncState) {
    let best = states.entry(node.into()).or_insert(state);
    *best = state.max(*best);
}

/// A session's entry in the registry. Dropping it removes the entry.
pub struct Registration<'a> {
    registry: &'a SessionRegistry,
    id: u64,
}

impl Registration<'_> {
    pub fn set(&self, state: SyncState) {
        self.update(|_| state);
    }

    /// Turns `InSync` into `Behind`, and leaves a worse state as it is.
    pub fn fall_behind(&self) {
        self.update(|old| old.min(SyncState::Behind));
    }

    fn update(&self, new_state: impl FnOnce(SyncState) -> SyncState) {
        self.registry.local.send_if_modified(|local| {
            let Some((_, state)) = local.get_mut(&self.id) else { return false };
            let old = *state;
            *state = new_state(old);
            *state != old
        });
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.registry.local.send_modify(|local| {
            let (Some((node, _)), mut latest) = (local.remove(&self.id), self.registry.latest.lock()) else { return };
            if latest.get(&node).is_some_and(|(id, _)| *id == self.id) {
                latest.remove(&node);
            }
        });
    }
}
