//! The EdgeSync controller. The hub serves an EdgeSync's nodes; this controller reports how that is going.
//!
//! - Watches: the EdgeSyncs, the sessions of all replicas, the hub's `Ready` conditions and the settings.
//! - Writes: an EdgeSync's finalizer and status, and the UIDs of deleted EdgeSyncs on the hub's Secret.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    edge_node::are_conditions_removed,
    tolerations::{FINALIZER, TolerationsReconciler},
};
use crate::{
    api::{EdgeSyncStatus, LaggingNode, NodeCounts, reasons::edge::EdgeSyncReason as Reason},
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        conditions::{self, ConditionUpdate, READY},
        writer::Writer,
    },
    edge::{
        hub::{Hub, Name},
        protocol::{Cause, SyncState},
        status::{node_counts::NodeCountGauges, outages::Outages},
    },
    k8s::{key::ObjectKey, view},
};

const IN_SYNC: &str = "InSync";
/// The most nodes that `status.lagging` lists.
pub const MAX_LAGGING: usize = 32;
/// The most nodes that `status.unregistered` lists.
const MAX_UNREGISTERED: usize = 1000;
const UNREGISTERED_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// Turns a burst of session changes into one reconcile.
const DEBOUNCE: Duration = Duration::from_millis(300);
/// However much the sessions flap, the status of one generation is written at most this often.
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(5);
const CLEANUP_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A deletion that takes longer than this is explained in the status.
const SLOW_DELETION: Duration = Duration::from_secs(5);

pub struct EdgeSyncReconciler {
    hub: Arc<Hub>,
    tolerations: Arc<TolerationsReconciler>,
    outages: Arc<Outages>,
    gauges: NodeCountGauges,
    writer: Writer,
    last_written: Mutex<HashMap<ObjectKey, Instant>>,
    deleting_since: Mutex<HashMap<ObjectKey, Instant>>,
    /// The state of each connected node. It is computed once for all EdgeSyncs, and reset when a session changes.
    sync_states: Mutex<Option<Arc<BTreeMap<String, SyncState>>>>,
    unregistered: Mutex<Vec<String>>,
}

impl Reconciler for EdgeSyncReconciler {
    const NAME: &'static str = "edgesync";
    const CONCURRENCY: usize = 2;
    type Key = ObjectKey;

    fn watches<'a>(&'a self, queue: &'a Queue<ObjectKey>) -> Vec<Watch<'a>> {
        let hub = &self.hub;
        let enqueue_all = || {
            *self.sync_states.lock() = None;
            hub.syncs.all().iter().for_each(|sync| queue.add_after(sync.meta.key.clone(), DEBOUNCE));
        };
        vec![
            Watch::objects(&hub.syncs, queue),
            Watch::channel(hub.sessions.local.subscribe(), enqueue_all),
            Watch::channel(hub.sessions.remote.subscribe(), enqueue_all),
            Watch::task(self.follow_unregistered(enqueue_all)),
            Watch::channel(hub.readiness.subscribe(), enqueue_all),
            Watch::channel(hub.operator.settings.clone(), enqueue_all),
        ]
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Action, ReconcileError> {
        let syncs = &self.hub.syncs;
        let Some(sync) = syncs.get(&key) else {
            self.gauges.set(&key.name, None);
            self.last_written.lock().remove(&key);
            self.deleting_since.lock().remove(&key);
            return Ok(Action::AwaitChange);
        };
        if sync.meta.deleting {
            return self.finalize(&sync).await;
        }
        let needs_finalizer = sync.spec.is_ok() && !syncs.was_deleted_with_crd(&key);
        if needs_finalizer && self.writer.sync_finalizer(syncs, &sync.meta, FINALIZER, true).await? {
            // The patch triggers another reconcile, which writes the status.
            return Ok(Action::AwaitChange);
        }

        let Some(observed) = self.gather(&sync) else { return Ok(Action::AwaitChange) };
        let status = plan(&sync.status, observed, Timestamp::now());
        self.gauges.set(&key.name, Some(status.nodes));
        if status == sync.status {
            return Ok(Action::AwaitChange);
        }
        if let Some(delay) = self.write_delay(&sync) {
            return Ok(Action::Requeue(delay));
        }
        self.writer.update_status(syncs, &sync, status).await?;
        self.last_written.lock().insert(key, Instant::now());
        Ok(Action::AwaitChange)
    }
}

impl EdgeSyncReconciler {
    pub fn new(
        hub: Arc<Hub>,
        tolerations: Arc<TolerationsReconciler>,
        outages: Arc<Outages>,
        gauges: NodeCountGauges,
        writer: Writer,
    ) -> Self {
        let (last_written, deleting_since, sync_states, unregistered) = Default::default();
        Self { hub, tolerations, outages, gauges, writer, last_written, deleting_since, sync_states, unregistered }
    }

    /// Keeps track of the nodes that the hub refuses and that have no Node, on which a condition could say so.
    async fn follow_unregistered(&self, on_change: impl Fn()) {
        let (hub, mut absences) = (&self.hub, self.hub.sessions.absences.subscribe());
        loop {
            let is_unregistered = |node: &str, cause| {
                let is_refused = !matches!(cause, Cause::Stopped | Cause::Closed | Cause::Silent);
                is_refused && hub.nodes().all.get(&ObjectKey::global(node)).is_none()
            };
            let refused = hub.sessions.recent_absences().into_iter();
            let nodes: BTreeSet<_> =
                refused.filter(|(node, (cause, _))| is_unregistered(node, *cause)).map(|(node, _)| node).collect();
            let nodes: Vec<_> = nodes.into_iter().take(MAX_UNREGISTERED).collect();
            if std::mem::replace(&mut *self.unregistered.lock(), nodes.clone()) != nodes {
                on_change();
            }
            tokio::time::sleep(UNREGISTERED_CHECK_INTERVAL).await;
            // An absence expires without a change.
            if nodes.is_empty() {
                let _ = absences.changed().await;
            }
        }
    }

    /// Removes the finalizer once the other controllers have cleaned up the EdgeSync's pods and Nodes.
    async fn finalize(&self, sync: &view::EdgeSync) -> Result<Action, ReconcileError> {
        let syncs = &self.hub.syncs;
        self.hub.deleted_syncs().record(&self.writer, &sync.meta.uid).await?;
        if self.tolerations.has_finished_reverting().await && are_conditions_removed(&self.hub) {
            self.writer.sync_finalizer(syncs, &sync.meta, FINALIZER, false).await?;
            return Ok(Action::AwaitChange);
        }
        let since = *self.deleting_since.lock().entry(sync.meta.key.clone()).or_insert_with(Instant::now);
        if since.elapsed() > SLOW_DELETION {
            let status = plan_blocked_deletion(&sync.status, sync.meta.generation, Timestamp::now());
            self.writer.update_status(syncs, sync, status).await?;
        }
        Ok(Action::Requeue(CLEANUP_POLL_INTERVAL))
    }

    /// `None` until the hub has evaluated this generation of the EdgeSync.
    fn gather(&self, sync: &view::EdgeSync) -> Option<Observed> {
        let (hub, name) = (&self.hub, &sync.meta.key.name);
        let readiness = hub.readiness.borrow().get(name)?.clone();
        if readiness.generation != sync.meta.generation {
            return None;
        }
        let nodes = hub.graph.lock().selected_nodes(name);
        let sync_states = self.sync_states.lock().get_or_insert_with(|| hub.sessions.sync_states().into()).clone();
        let mut outage_starts = Vec::new();
        for node in &nodes {
            if sync_states.get(&**node) == Some(&SyncState::InSync) {
                self.outages.end(node);
            } else if outage_starts.len() < MAX_LAGGING {
                outage_starts.push(self.outages.get_or_record_start(hub, node));
            }
        }
        let (generation, ready) = (readiness.generation, readiness.condition);
        let unregistered = self.unregistered.lock().clone();
        Some(Observed {
            generation,
            ready,
            nodes,
            sync_states,
            outage_starts,
            unregistered,
            has_hub_url: hub.has_url(),
        })
    }

    /// How long the rate limit delays a write. The first status of a new generation is never delayed.
    fn write_delay(&self, sync: &view::EdgeSync) -> Option<Duration> {
        if sync.status.observed_generation != Some(sync.meta.generation) {
            return None;
        }
        MIN_WRITE_INTERVAL.checked_sub(self.last_written.lock().get(&sync.meta.key)?.elapsed())
    }
}

impl Drop for EdgeSyncReconciler {
    fn drop(&mut self) {
        self.gauges.clear();
    }
}

struct Observed {
    generation: i64,
    ready: ConditionUpdate<Reason>,
    /// The selected nodes, sorted by name.
    nodes: Vec<Name>,
    sync_states: Arc<BTreeMap<String, SyncState>>,
    /// When each of the first [`MAX_LAGGING`] nodes that are out of sync fell out of sync.
    outage_starts: Vec<Timestamp>,
    unregistered: Vec<String>,
    has_hub_url: bool,
}

fn plan(previous: &EdgeSyncStatus, observed: Observed, now: Timestamp) -> EdgeSyncStatus {
    let Observed { generation, ready, nodes, sync_states, outage_starts, unregistered, has_hub_url } = observed;
    let mut counts = NodeCounts::default();
    let mut lags = Vec::new();
    for node in &nodes {
        let state = sync_states.get(&**node);
        counts.selected += 1;
        counts.connected += u32::from(state.is_some());
        match state {
            Some(SyncState::InSync) => counts.in_sync += 1,
            Some(SyncState::Syncing) => lags.push((node, Reason::Syncing)),
            Some(SyncState::Behind) => lags.push((node, Reason::Behind)),
            Some(SyncState::StoreFailed) => lags.push((node, Reason::StoreFailed)),
            None if has_hub_url => lags.push((node, Reason::Disconnected)),
            None => lags.push((node, Reason::NoHubURL)),
        }
    }
    let lagging = lags.iter().take(MAX_LAGGING).zip(outage_starts).map(|(&(node, reason), since)| LaggingNode {
        name: node.to_string(),
        reason: <&str>::from(reason).into(),
        since: conditions::stored(since),
    });
    let in_sync = match lags.first() {
        Some(&(node, reason)) => ConditionUpdate::new_false(
            reason,
            format!("{} of {} nodes are not current. {node} {}.", lags.len(), nodes.len(), explain_lag(reason.into())),
        ),
        None if !ready.is_true => ConditionUpdate::new_false(
            Reason::NotReady,
            "The hub does not serve everything in the spec. See the Ready condition.",
        ),
        None if nodes.is_empty() => ConditionUpdate::new_true(Reason::NoNodes, "No node matches spec.nodeSelector."),
        None => ConditionUpdate::new_true(Reason::InSync, "Every selected node is current."),
    };
    EdgeSyncStatus {
        observed_generation: Some(generation),
        nodes: counts,
        lagging: lagging.collect(),
        unregistered,
        conditions: conditions::build(&previous.conditions, generation, now, [(READY, ready), (IN_SYNC, in_sync)]),
    }
}

fn plan_blocked_deletion(previous: &EdgeSyncStatus, generation: i64, now: Timestamp) -> EdgeSyncStatus {
    let message = "Deletion waits until the pods on the selected nodes have their original tolerations again. Fix any \
                   EdgeSync that is Invalid, and see the operator's log.";
    let ready = ConditionUpdate::new_false(Reason::Deleting, message);
    let mut conditions = conditions::build(&previous.conditions, generation, now, [(READY, ready)]);
    conditions.extend(conditions::find(&previous.conditions, IN_SYNC).cloned());
    EdgeSyncStatus { observed_generation: Some(generation), conditions, ..previous.clone() }
}

/// Explains a reason in `status.lagging`, with the remedy. The text follows the node's name in a sentence.
pub fn explain_lag(reason: &str) -> &'static str {
    match reason.parse() {
        Ok(Reason::Syncing) => "is receiving its copy",
        Ok(Reason::Behind) => "is slow to take changes; check its uplink, and the EdgeSync's Ready condition",
        Ok(Reason::StoreFailed) => "cannot write to its disk; free some space there",
        Ok(Reason::NoHubURL) => "has no session; set spec.edge.hubURLs in the MoorlineConfig, or pass it --hub",
        _ => "has no session; its Node's condition MoorlineEdgeSynced says why",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EPOCH: Timestamp = Timestamp::UNIX_EPOCH;

    /// A hundred nodes, of which one is in sync, one is behind and the rest are disconnected.
    fn large_outage() -> Observed {
        Observed {
            generation: 1,
            ready: ConditionUpdate::new_true(Reason::Serving, ""),
            nodes: (100..200).map(|n| n.to_string().into()).collect(),
            sync_states: Arc::new([("100".into(), SyncState::InSync), ("101".into(), SyncState::Behind)].into()),
            outage_starts: vec![EPOCH; 99],
            unregistered: Vec::new(),
            has_hub_url: true,
        }
    }

    fn first_status(observed: Observed) -> EdgeSyncStatus {
        plan(&EdgeSyncStatus::default(), observed, EPOCH)
    }

    #[test]
    fn counts_every_node_but_lists_few() {
        let status = first_status(large_outage());
        assert_eq!(status.nodes, NodeCounts { selected: 100, connected: 2, in_sync: 1 });
        assert_eq!((status.lagging.len(), &*status.lagging[0].reason), (MAX_LAGGING, "Behind"));
    }

    #[test]
    fn time_alone_changes_nothing() {
        let status = first_status(large_outage());
        assert_eq!(plan(&status, large_outage(), Timestamp::MAX), status);
    }

    #[test]
    fn in_sync_names_its_cause() {
        let only = |node: &str| Observed { nodes: vec![node.into()], ..large_outage() };
        for (observed, expected) in [
            (only("100"), Reason::InSync),
            (only("102"), Reason::Disconnected),
            (Observed { has_hub_url: false, ..only("102") }, Reason::NoHubURL),
            (Observed { ready: ConditionUpdate::new_false(Reason::Invalid, ""), ..only("100") }, Reason::NotReady),
            (Observed { nodes: Vec::new(), ..large_outage() }, Reason::NoNodes),
        ] {
            assert_eq!(conditions::reason_of(&first_status(observed).conditions, IN_SYNC), Some(expected));
        }
    }
}
