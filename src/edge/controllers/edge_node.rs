//! The controller of the condition `MoorlineEdgeSynced` on edge Nodes. Its planner is in the module `plan`.
//!
//! - Watches: the Nodes' labels and that condition, the EdgeSyncs, the sessions of all replicas and the settings.
//! - Writes: the condition, and an Event when its reason changes.

mod plan;

use std::sync::Arc;

use k8s_openapi::{api::core::v1::NodeCondition, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use parking_lot::Mutex;
use plan::{CurrentCondition, Observed, Plan, plan};
use tokio::time::Instant;

use crate::{
    api::reasons::edge::EdgeNodeReason,
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        conditions::{self, ConditionUpdate, EDGE_SYNCED},
        events::EventType,
        writer::Writer,
    },
    edge::{
        hub::{Hub, Name, SyncedCondition},
        spec::{Selection, may_change_selection, node_selector},
        status::{
            connectivity::{Connectivity, ConnectivityTracker},
            history::{NodeHistories, OutOfSyncGauges},
            outages::Outages,
        },
    },
    k8s::{
        error::ApiError,
        key::ObjectKey,
        patch::{NodeConditionChange, PatchMetadata, patch_node_status},
        view,
    },
};

pub struct EdgeNodeReconciler {
    hub: Arc<Hub>,
    outages: Arc<Outages>,
    writer: Writer,
    connectivity: ConnectivityTracker,
    histories: Mutex<NodeHistories>,
    /// See [`Observed::is_upgrade`].
    is_upgrade: bool,
}

impl Reconciler for EdgeNodeReconciler {
    const NAME: &'static str = "edge-node";
    const CONCURRENCY: usize = 4;
    type Key = ObjectKey;

    fn watches<'a>(&'a self, queue: &'a Queue<ObjectKey>) -> Vec<Watch<'a>> {
        let hub = &self.hub;
        let nodes = hub.nodes().all.clone();
        vec![
            Watch::mapped(&hub.nodes().all, queue, |change, queue| {
                if may_change_selection(&change) {
                    queue.add(change.key.clone());
                }
            }),
            Watch::objects(&hub.nodes().conditions, queue),
            Watch::mapped(&hub.syncs, queue, move |change, queue| {
                let selector = |sync: &Arc<view::EdgeSync>| (node_selector(sync), sync.meta.deleting);
                if change.old.map(selector) != change.new.map(selector) {
                    nodes.all().iter().for_each(|node| queue.add(ObjectKey::global(node.name.clone())));
                }
            }),
            Watch::task(self.connectivity.follow(&hub.sessions, queue)),
            Watch::channel(hub.operator.settings.clone(), || {
                self.histories.lock().nodes().for_each(|node| queue.add(ObjectKey::global(node.clone())));
            }),
        ]
    }

    async fn reconcile(&self, key: ObjectKey) -> Result<Action, ReconcileError> {
        let Some(node) = self.hub.nodes().all.get(&key) else {
            self.forget(&key.name);
            return Ok(Action::AwaitChange);
        };
        let stored = self.hub.nodes().conditions.get(&key).as_deref().cloned();
        let Some(observed) = self.observe(&node, stored.is_some()) else { return Ok(Action::AwaitChange) };
        // If another writer has dropped the condition, it is put back as it was.
        let current = stored.clone().or_else(|| self.histories.lock().last_condition(&node.name));

        let (desired, action) = match plan(current.as_ref().map(CurrentCondition::parse), observed) {
            Plan::Keep => (current.clone(), Action::AwaitChange),
            Plan::Wait(delay) => (current.clone(), Action::Requeue(delay)),
            Plan::Set(update) => (Some(self.with_time(&node.name, update, current.as_ref())), Action::AwaitChange),
            Plan::Remove => (None, Action::AwaitChange),
        };

        if desired != stored {
            self.write(&node, desired.as_ref()).await?;
        }
        self.histories.lock().set_condition(&node.name, desired.clone());
        if let Some(desired) = &desired {
            self.record_event(&node, current.as_ref(), desired).await;
        } else if observed.selection != Selection::Selected {
            self.outages.forget(&node.name);
        }
        Ok(action)
    }
}

impl EdgeNodeReconciler {
    pub fn new(hub: Arc<Hub>, outages: Arc<Outages>, gauges: OutOfSyncGauges, writer: Writer) -> Self {
        let had_sessions = hub.syncs.all().iter().any(|sync| sync.status.nodes.connected > 0);
        let is_upgrade = had_sessions && hub.nodes().conditions.all().is_empty();
        let histories = Mutex::new(NodeHistories::new(gauges));
        Self { hub, outages, writer, connectivity: ConnectivityTracker::default(), histories, is_upgrade }
    }

    /// Updates what is remembered of the node. Returns `None` if the node has nothing to do with the edge.
    fn observe(&self, node: &view::Node, has_condition: bool) -> Option<Observed> {
        let selection = Selection::of(node, &self.hub.syncs);
        let connectivity = self.connectivity.of(&node.name);
        let is_edge_node = selection == Selection::Selected || has_condition || connectivity != Connectivity::UNKNOWN;
        let now = Instant::now();
        let is_obsolete = self.histories.lock().get(&node.name).is_some_and(|history| {
            history.uid != node.uid || (!is_edge_node && history.deselection_grace(now).is_zero())
        });
        if is_obsolete {
            self.forget(&node.name);
        }
        if !is_edge_node {
            return None;
        }
        if connectivity == Connectivity::IN_SYNC {
            self.outages.end(&node.name);
        } else if selection == Selection::Selected {
            // Record when the outage began. The condition may change only later.
            self.outages.get_or_record_start(&self.hub, &node.name);
        }

        let is_api_down = self.hub.nodes().all.last_error().borrow().is_some();
        let has_hub_url = self.hub.has_url();
        let mut histories = self.histories.lock();
        let history = histories.observe(node, selection, connectivity, is_api_down, now);
        Some(Observed {
            selection,
            connectivity,
            unchanged_for: now - history.unchanged_since,
            out_of_sync_for: now - history.out_of_sync_since,
            deselection_grace: history.deselection_grace(now),
            is_upgrade: self.is_upgrade,
            has_hub_url,
        })
    }

    /// Adds the transition time. A condition that turns False gets the time at which the outage began.
    fn with_time(
        &self,
        node: &Name,
        update: ConditionUpdate<EdgeNodeReason>,
        current: Option<&SyncedCondition>,
    ) -> SyncedCondition {
        let ConditionUpdate { is_true, reason, message } = update;
        let unchanged = current.filter(|current| current.is_true == is_true);
        let since = match unchanged.and_then(|current| current.since) {
            Some(since) => since,
            None if is_true => conditions::stored(Timestamp::now()).0,
            None => self.outages.get_or_record_start(&self.hub, node),
        };
        SyncedCondition { is_true, reason: <&str>::from(reason).into(), message, since: Some(since) }
    }

    async fn write(&self, node: &view::Node, condition: Option<&SyncedCondition>) -> Result<(), ApiError> {
        let change = match condition {
            Some(condition) => NodeConditionChange::Set(NodeCondition {
                type_: EDGE_SYNCED.into(),
                status: if condition.is_true { "True" } else { "False" }.into(),
                reason: Some(condition.reason.clone()),
                message: Some(condition.message.clone()),
                last_heartbeat_time: Some(conditions::stored(Timestamp::now())),
                last_transition_time: condition.since.map(Time),
            }),
            None => NodeConditionChange::remove(EDGE_SYNCED),
        };
        let metadata = PatchMetadata { uid: Some(&node.uid), ..PatchMetadata::default() };
        let request = patch_node_status(&ObjectKey::global(node.name.clone()), metadata, Some(&change))?;
        let response = self.writer.send(request).await?;
        self.hub.nodes().conditions.observe(&response);
        self.histories.lock().set_removed_at(&node.name, condition.is_none().then(Instant::now));
        Ok(())
    }

    async fn record_event(&self, node: &view::Node, old: Option<&SyncedCondition>, new: &SyncedCondition) {
        let event_type = match old {
            Some(old) if old.reason == new.reason => return,
            None if new.is_true => return,
            _ if new.is_true => EventType::Normal,
            _ => EventType::Warning,
        };
        self.writer.record(node.identity(), event_type, &new.reason, &new.message).await;
    }

    fn forget(&self, node: &Name) {
        self.histories.lock().forget(node);
        self.outages.forget(node);
    }
}

impl Drop for EdgeNodeReconciler {
    fn drop(&mut self) {
        self.outages.clear();
    }
}

/// Whether every Node that is no longer selected has lost its condition. A refused node may keep it.
pub fn are_conditions_removed(hub: &Hub) -> bool {
    let nodes = hub.nodes();
    let awaits_removal = |node: &Arc<view::Node>| {
        let condition = nodes.conditions.get(&ObjectKey::global(node.name.clone()));
        condition.is_some_and(|condition| condition.reason.parse() != Ok(EdgeNodeReason::Refused))
            && Selection::of(node, &hub.syncs) == Selection::NotSelected
    };
    nodes.conditions.is_synced() && !nodes.all.all().iter().any(awaits_removal)
}
