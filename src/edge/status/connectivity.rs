//! Merges the sessions and the disconnections that the replicas report into one state for each node.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    controller::Queue,
    edge::{
        hub::SessionRegistry,
        protocol::{Cause, SyncState},
    },
    k8s::key::ObjectKey,
};

/// Turns a burst of session changes into one comparison.
const DEBOUNCE: Duration = Duration::from_millis(300);
const ABSENCE_EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
/// The end of a session and its cause may be reported this far apart.
const REPORT_SKEW: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connectivity {
    Connected(SyncState),
    Absent(Cause),
}

impl Connectivity {
    pub const IN_SYNC: Self = Self::Connected(SyncState::InSync);
    /// No replica has heard from the node recently.
    pub const UNKNOWN: Self = Self::Absent(Cause::Unknown);
}

#[derive(Default)]
pub struct ConnectivityTracker(Mutex<HashMap<String, Connectivity>>);

impl ConnectivityTracker {
    pub fn of(&self, node: &str) -> Connectivity {
        self.0.lock().get(node).copied().unwrap_or(Connectivity::UNKNOWN)
    }

    /// Keeps the tracker current, and queues each node whose state changes.
    pub async fn follow(&self, sessions: &SessionRegistry, queue: &Queue<ObjectKey>) {
        let (mut local, mut remote) = (sessions.local.subscribe(), sessions.remote.subscribe());
        let mut absences = sessions.absences.subscribe();
        let mut last_connected = HashMap::new();
        loop {
            self.update(sessions, &mut last_connected, queue);
            let has_absences = !absences.borrow().is_empty();
            tokio::select! {
                _ = local.changed() => {}
                _ = remote.changed() => {}
                _ = absences.changed() => {}
                () = tokio::time::sleep(ABSENCE_EXPIRY_INTERVAL), if has_absences => {}
            }
            tokio::time::sleep(DEBOUNCE).await;
        }
    }

    /// `last_connected` says when each recently absent node was last known to have a session.
    fn update(
        &self,
        sessions: &SessionRegistry,
        last_connected: &mut HashMap<String, Instant>,
        queue: &Queue<ObjectKey>,
    ) {
        let now = Instant::now();
        let mut states = self.0.lock();
        let old = std::mem::take(&mut *states);
        let absences = sessions.recent_absences();
        for (node, state) in &old {
            if matches!(state, Connectivity::Connected(_)) {
                last_connected.insert(node.clone(), now);
            }
        }
        last_connected.retain(|node, _| absences.contains_key(node));
        for (node, (cause, at)) in absences {
            let is_of_earlier_session = last_connected.get(&node).is_some_and(|seen| *seen >= at + REPORT_SKEW);
            if !is_of_earlier_session {
                states.insert(node, Connectivity::Absent(cause));
            }
        }
        states.extend(sessions.sync_states().into_iter().map(|(node, state)| (node, Connectivity::Connected(state))));
        for node in old.keys().chain(states.keys()) {
            if old.get(node) != states.get(node) {
                queue.add(ObjectKey::global(node.as_str()));
            }
        }
    }
}
