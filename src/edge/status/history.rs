//! What the leader remembers of each edge node during one term.

use std::{collections::HashMap, time::Duration};

use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio::time::Instant;

use super::connectivity::Connectivity;
use crate::{
    daemon::metrics::Labels,
    edge::{
        hub::{Name, SyncedCondition},
        spec::Selection,
    },
    k8s::view,
};

/// The time that an administrator has to stop the daemon of a node that is no longer selected.
pub const DESELECTION_GRACE: Duration = Duration::from_secs(120);

pub type OutOfSyncGauges = Family<Labels<2, String>, Gauge>;

pub struct NodeHistories {
    nodes: HashMap<Name, History>,
    /// One series for each remembered condition that is not True.
    gauges: OutOfSyncGauges,
}

pub struct History {
    pub uid: String,
    selection: Selection,
    connectivity: Connectivity,
    /// When `connectivity` last changed.
    pub unchanged_since: Instant,
    pub out_of_sync_since: Instant,
    /// When the condition was removed because the node was no longer selected.
    removed_at: Option<Instant>,
    condition: Option<SyncedCondition>,
}

impl History {
    /// What is left of [`DESELECTION_GRACE`].
    pub fn deselection_grace(&self, now: Instant) -> Duration {
        self.removed_at.map_or(Duration::ZERO, |at| DESELECTION_GRACE.saturating_sub(now - at))
    }
}

impl NodeHistories {
    pub fn new(gauges: OutOfSyncGauges) -> Self {
        Self { nodes: HashMap::new(), gauges }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        self.nodes.keys()
    }

    pub fn get(&self, node: &str) -> Option<&History> {
        self.nodes.get(node)
    }

    pub fn last_condition(&self, node: &str) -> Option<SyncedCondition> {
        self.get(node)?.condition.clone()
    }

    /// Records a node's present state, and restarts the timers that the change affects.
    pub fn observe(
        &mut self,
        node: &view::Node,
        selection: Selection,
        connectivity: Connectivity,
        is_api_down: bool,
        now: Instant,
    ) -> &History {
        let history = self.nodes.entry(node.name.clone()).or_insert_with(|| History {
            uid: node.uid.clone(),
            selection,
            connectivity,
            unchanged_since: now,
            out_of_sync_since: now,
            removed_at: None,
            condition: None,
        });
        // The hub accepts no session while the API server is down, so that time does not count against a node.
        let starts_over = history.selection != selection || is_api_down;
        if starts_over || history.connectivity == Connectivity::IN_SYNC {
            history.out_of_sync_since = now;
        }
        if starts_over || history.connectivity != connectivity {
            history.unchanged_since = now;
        }
        history.selection = selection;
        history.connectivity = connectivity;
        history
    }

    pub fn set_condition(&mut self, node: &str, condition: Option<SyncedCondition>) {
        let labels = |condition: &SyncedCondition| [("node", node.to_owned()), ("reason", condition.reason.clone())];
        let Some(history) = self.nodes.get_mut(node) else { return };
        if history.condition == condition {
            return;
        }
        if let Some(old) = &history.condition {
            self.gauges.remove(&labels(old));
        }
        if let Some(new) = condition.as_ref().filter(|new| !new.is_true) {
            self.gauges.get_or_create(&labels(new)).set(1);
        }
        history.condition = condition;
    }

    pub fn set_removed_at(&mut self, node: &str, removed_at: Option<Instant>) {
        if let Some(history) = self.nodes.get_mut(node) {
            history.removed_at = removed_at;
        }
    }

    pub fn forget(&mut self, node: &str) {
        self.set_condition(node, None);
        self.nodes.remove(node);
    }
}

impl Drop for NodeHistories {
    fn drop(&mut self) {
        self.gauges.clear();
    }
}
