//! The EdgeSync loop: its finalizer, its status and the gauges that mirror it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio::time::Instant;

use super::{
    Outages,
    edge_node::are_conditions_removed,
    tolerations::{Autonomy, FINALIZER},
};
use crate::{
    api::{EdgeSyncStatus, LaggingNode, NodeCounts},
    controller::{
        Queue, conditions,
        conditions::{ConditionUpdate, READY},
        queue::Outcome,
        writer::Writer,
    },
    daemon::metrics::{Labels, Metrics},
    edge::{
        hub::{Caches, Hub, Name},
        protocol::SyncState,
    },
    k8s::key::ObjectKey,
};

const IN_SYNC: &str = "InSync";
pub const MAX_LAGGING: usize = 32;
/// Gathers a burst of sessions into one pass.
const GATHER: Duration = Duration::from_millis(300);
/// However the fleet flaps, one generation of one EdgeSync is written at most this often.
const WRITE_EVERY: Duration = Duration::from_secs(5);
const CLEAN_UP_PAUSE: Duration = Duration::from_millis(500);
const SLOW_DELETION: Duration = Duration::from_secs(5);

pub struct NodeGauges(Family<Labels<2, String>, Gauge>);

impl NodeGauges {
    pub fn register(metrics: &Metrics) -> Self {
        Self(metrics.register("edge_nodes", "Edge nodes, as the leader counts them", Family::default()))
    }

    fn set(&self, sync: &str, counts: Option<NodeCounts>) {
        let NodeCounts { selected, connected, in_sync } = counts.unwrap_or_default();
        for (state, count) in [("selected", selected), ("connected", connected), ("in_sync", in_sync)] {
            let labels = [("edgesync", sync.into()), ("state", state.into())];
            match counts {
                Some(_) => _ = self.0.get_or_create(&labels).set(count.into()),
                None => _ = self.0.remove(&labels),
            }
        }
    }
}

struct Loop<'a> {
    hub: &'a Hub,
    caches: &'a Caches,
    gauges: &'a NodeGauges,
    outages: &'a Outages,
    writer: &'a Writer,
    autonomy: &'a Autonomy<'a>,
    written: Mutex<HashMap<ObjectKey, Instant>>,
    deleting_since: Mutex<HashMap<ObjectKey, Instant>>,
    /// Worked out once for all EdgeSyncs; `None` since the last change.
    standings: Mutex<Option<Arc<BTreeMap<String, SyncState>>>>,
}

impl Drop for Loop<'_> {
    fn drop(&mut self) {
        self.gauges.0.clear();
    }
}

pub async fn run(
    hub: &Hub,
    caches: &Caches,
    gauges: &NodeGauges,
    outages: &Outages,
    writer: &Writer,
    autonomy: &Autonomy<'_>,
) {
    let (written, deleting_since, standings) = Default::default();
    let this = Loop { hub, caches, gauges, outages, writer, autonomy, written, deleting_since, standings };
    let queue = Queue::new("edgesync", &hub.operator.metrics);
    let _subscription = caches.syncs.subscribe({
        let queue = queue.clone();
        move |change| queue.add(change.key.clone())
    });
    let follow = async {
        let (mut own, mut others) = (hub.fleet.own.subscribe(), hub.fleet.others.subscribe());
        let (mut verdicts, mut settings) = (hub.verdicts.subscribe(), hub.operator.settings.clone());
        loop {
            this.standings.lock().take();
            caches.syncs.all().iter().for_each(|sync| queue.add_after(sync.meta.key.clone(), GATHER));
            tokio::select! {
                _ = own.changed() => {}
                _ = others.changed() => {}
                _ = verdicts.changed() => {}
                Ok(()) = settings.changed() => {}
            }
        }
    };
    tokio::select! {
        () = queue.run(2, |key| this.reconcile(key)) => {}
        () = follow => {}
    }
}

impl Loop<'_> {
    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let syncs = &self.caches.syncs;
        let Some(sync) = syncs.get(&key) else {
            self.gauges.set(&key.name, None);
            self.written.lock().remove(&key);
            self.deleting_since.lock().remove(&key);
            return Ok(None);
        };
        if sync.meta.deleting {
            self.hub.deleted().record(self.writer, &sync.meta.uid).await?;
        }
        if sync.meta.deleting && !(self.autonomy.is_taken_back().await && are_conditions_removed(self.hub)) {
            let since = *self.deleting_since.lock().entry(key).or_insert_with(Instant::now);
            if since.elapsed() > SLOW_DELETION {
                self.writer
                    .update_status(syncs, &sync, held(&sync.status, sync.meta.generation, Timestamp::now()))
                    .await?;
            }
            return Ok(Some(CLEAN_UP_PAUSE));
        }
        let lacks_finalizer = sync.spec.is_ok() && !sync.meta.has_finalizer(FINALIZER) && !syncs.is_retained(&key);
        if sync.meta.deleting || lacks_finalizer {
            self.writer.set_finalizer(syncs, &sync.meta, FINALIZER, !sync.meta.deleting).await?;
            return Ok(None);
        }
        let generation = sync.meta.generation;
        let verdict = self.hub.verdicts.borrow().get(&key.name).cloned();
        let Some((_, ready)) = verdict.filter(|(judged, _)| *judged == generation) else { return Ok(None) };
        let nodes = self.hub.graph.lock().members(&key.name);
        let has_url = !self.hub.operator.settings.borrow().edge.hub_urls.is_empty();
        let standings = self.standings.lock().get_or_insert_with(|| self.hub.fleet.standings().into()).clone();
        for node in nodes.iter().filter(|node| standings.get(&***node) == Some(&SyncState::InSync)) {
            self.outages.end(node);
        }
        let facts = Facts { generation, ready, nodes, standings, has_url };
        let status = plan(&sync.status, facts, Timestamp::now(), |node| self.outages.since(self.hub, node));
        self.gauges.set(&key.name, Some(status.nodes));
        if status == sync.status {
            return Ok(None);
        }
        let wait = self.written.lock().get(&key).map(|last| WRITE_EVERY.saturating_sub(last.elapsed()));
        if let Some(wait) = wait.filter(|wait| !wait.is_zero() && sync.status.observed_generation == Some(generation)) {
            return Ok(Some(wait));
        }
        self.writer.update_status(syncs, &sync, status).await?;
        self.written.lock().insert(key, Instant::now());
        Ok(None)
    }
}

fn held(previous: &EdgeSyncStatus, generation: i64, now: Timestamp) -> EdgeSyncStatus {
    let message = "It waits until its nodes' pods have their own tolerations again. Mend any EdgeSync that is Invalid, \
                   and see the operator's log.";
    let mut conditions = conditions::build(
        &previous.conditions,
        generation,
        now,
        [(READY, ConditionUpdate::new_false("Deleting", message))],
    );
    conditions.extend(conditions::find(&previous.conditions, IN_SYNC).cloned());
    EdgeSyncStatus { observed_generation: Some(generation), conditions, ..previous.clone() }
}

struct Facts {
    generation: i64,
    ready: ConditionUpdate,
    nodes: Vec<Name>,
    standings: Arc<BTreeMap<String, SyncState>>,
    has_url: bool,
}

/// Why a node is not current.
fn lag(standing: Option<&SyncState>, has_url: bool) -> Option<&'static str> {
    Some(match standing {
        Some(SyncState::InSync) => return None,
        Some(SyncState::Syncing) => "Syncing",
        Some(SyncState::Behind) => "Behind",
        Some(SyncState::StoreFailed) => "StoreFailed",
        None if has_url => "Disconnected",
        None => "NoHubURL",
    })
}

/// What follows the node's name in a sentence, with the cure.
pub fn explain_lag(reason: &str) -> &'static str {
    match reason {
        "Syncing" => "is receiving its copy",
        "Behind" => "is slow to take changes; check its uplink, and the EdgeSync's Ready",
        "StoreFailed" => "cannot write to its disk; free some space there",
        "NoHubURL" => "has no session; set spec.edge.hubURLs in the MoorlineConfig, or pass it --hub",
        _ => "has no session; its Node's condition MoorlineEdgeSynced says why",
    }
}

fn plan(previous: &EdgeSyncStatus, facts: Facts, now: Timestamp, since: impl Fn(&Name) -> Timestamp) -> EdgeSyncStatus {
    let Facts { generation, ready, nodes, standings, has_url } = facts;
    let lags: Vec<_> = nodes.iter().filter_map(|node| Some((node, lag(standings.get(&**node), has_url)?))).collect();
    let count = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
    let counts = NodeCounts {
        selected: count(nodes.len()),
        connected: count(nodes.iter().filter(|node| standings.contains_key(&***node)).count()),
        in_sync: count(nodes.len() - lags.len()),
    };
    let lagging = lags.iter().take(MAX_LAGGING).map(|(node, reason)| {
        let since = conditions::stored(since(node));
        LaggingNode { name: node.to_string(), reason: (*reason).into(), since }
    });
    let in_sync = match lags.first() {
        Some((node, reason)) => {
            let why = explain_lag(reason);
            ConditionUpdate::new_false(
                *reason,
                format!("{} of {} nodes are not current. {node} {why}.", lags.len(), nodes.len()),
            )
        }
        None if !ready.is_true => {
            ConditionUpdate::new_false("NotReady", "Not all that the spec names is served; see Ready.")
        }
        None if nodes.is_empty() => ConditionUpdate::new_true("NoNodes", "No node matches spec.nodeSelector."),
        None => ConditionUpdate::new_true(IN_SYNC, "Every selected node is current."),
    };
    EdgeSyncStatus {
        observed_generation: Some(generation),
        nodes: counts,
        lagging: lagging.collect(),
        conditions: conditions::build(&previous.conditions, generation, now, [(READY, ready), (IN_SYNC, in_sync)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_outage_is_counted_in_full_listed_in_part_and_stays_equal_as_time_passes() {
        let facts = || Facts {
            generation: 1,
            ready: ConditionUpdate::new_true("Serving", ""),
            nodes: (100..200).map(|n| n.to_string().into()).collect(),
            standings: Arc::new([("100".into(), SyncState::InSync), ("101".into(), SyncState::Behind)].into()),
            has_url: true,
        };
        let status = plan(&EdgeSyncStatus::default(), facts(), Timestamp::UNIX_EPOCH, |_| Timestamp::UNIX_EPOCH);
        assert_eq!(status.nodes, NodeCounts { selected: 100, connected: 2, in_sync: 1 });
        assert_eq!((status.lagging.len(), &*status.lagging[0].reason), (MAX_LAGGING, "Behind"));
        assert_eq!(plan(&status, facts(), Timestamp::MAX, |_| Timestamp::UNIX_EPOCH), status);
    }
}
