//! The controller of the condition `MoorlineEdgeSynced`.
//!
//! It watches the Nodes, the EdgeSyncs and the sessions of all replicas. It writes the condition, an Event for each
//! change, and a gauge for each node that is out of sync.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    controller::{
        Queue, conditions,
        conditions::EDGE_SYNCED,
        events::Severity,
        queue::Outcome,
        writer::{PatchType, Writer},
    },
    daemon::metrics::Labels,
    edge::{
        hub::{Hub, Name, Synced, may_change_selection, node_selector},
        protocol::{Cause, SyncState},
        status::{
            node_condition as synced,
            node_condition::{Facts, Observed, REFUSED, SWITCHING_BACK, Selection, Step},
            outages::Outages,
        },
    },
    k8s::{cache::Subscription, error::ApiError, key::ObjectKey, kind::NODE, view},
};

const CONCURRENCY: usize = 4;
/// Gathers a burst of sessions into one comparison.
const GATHER: Duration = Duration::from_millis(300);
const EXPIRE_ABSENCES_EVERY: Duration = Duration::from_secs(5);
/// The end of a session and its cause may be reported this far apart.
const REPORT_SLACK: Duration = Duration::from_secs(3);

type Gauges = Family<Labels<2, String>, Gauge>;

/// What this leader remembers of a node.
struct History {
    uid: String,
    selection: Selection,
    observed: Observed,
    observed_since: Instant,
    out_of_sync_since: Instant,
    /// When the condition was removed, because the node was no longer selected.
    released: Option<Instant>,
    /// Kept so that a condition which another writer drops is put back as it was.
    condition: Option<Synced>,
}

struct Controller<'a> {
    hub: &'a Hub,
    outages: &'a Outages,
    gauges: &'a Gauges,
    writer: Writer,
    is_upgrade: bool,
    /// A node that is not listed is absent for no known cause.
    observed: Mutex<HashMap<String, Observed>>,
    histories: Mutex<HashMap<Name, History>>,
}

impl Drop for Controller<'_> {
    fn drop(&mut self) {
        self.gauges.clear();
        self.outages.clear();
    }
}

pub async fn keep_node_conditions(hub: &Hub, outages: &Outages) {
    let help = "1 for each edge node whose MoorlineEdgeSynced is not True, as the leader sees it";
    let gauges = &hub.operator.metrics.register("edge_node_out_of_sync", help, Gauges::default());
    let _ = hub.needed.subscribe().wait_for(|needed| *needed).await;
    let nodes = hub.nodes();
    tokio::join!(nodes.all.synced(), nodes.synced.synced());
    let term = |writer: Writer| async move {
        let had_sessions = hub.syncs.all().iter().any(|sync| sync.status.nodes.connected > 0);
        let is_upgrade = had_sessions && nodes.synced.all().is_empty();
        let (observed, histories) = Default::default();
        let controller = Controller { hub, outages, gauges, writer, is_upgrade, observed, histories };
        let queue = Queue::new("edge-node", &hub.operator.metrics);
        let _subscriptions = subscribe(hub, &queue);
        tokio::select! {
            biased;
            () = controller.follow_sessions(&queue) => {}
            () = queue.run(CONCURRENCY, |key| controller.reconcile(key)) => {}
        }
    };
    hub.operator.while_leader(term).await;
}

fn subscribe(hub: &Hub, queue: &Queue<ObjectKey>) -> [Subscription; 3] {
    let (for_nodes, for_conditions, for_syncs) = (queue.clone(), queue.clone(), queue.clone());
    let nodes = hub.nodes().all.clone();
    [
        hub.nodes().all.subscribe(move |change| {
            if may_change_selection(change.old, change.new) {
                for_nodes.add(change.key.clone());
            }
        }),
        hub.nodes().synced.subscribe(move |change| for_conditions.add(change.key.clone())),
        hub.syncs.subscribe(move |change| {
            let gist = |sync: &view::EdgeSync| (node_selector(sync), sync.meta.deleting);
            if change.old.map(|old| gist(old)) != change.new.map(|new| gist(new)) {
                nodes.all().iter().for_each(|node| for_syncs.add(ObjectKey::global(node.name.clone())));
            }
        }),
    ]
}

fn selection(hub: &Hub, node: &view::Node) -> Selection {
    let syncs = hub.syncs.all();
    let mut selection = if syncs.is_empty() { Selection::Unknown } else { Selection::NotSelected };
    for sync in syncs.iter().filter(|sync| !sync.meta.deleting) {
        match node_selector(sync) {
            Ok(selector) if selector.matches(&node.labels) => return Selection::Selected,
            Ok(_) => {}
            Err(_) => selection = Selection::Unknown,
        }
    }
    selection
}

/// Whether every Node that is no longer selected has lost its condition.
pub fn are_conditions_removed(hub: &Hub) -> bool {
    let nodes = hub.nodes();
    let is_left = |node: &view::Node| {
        let condition = nodes.synced.get(&ObjectKey::global(node.name.clone()));
        condition.is_some_and(|condition| condition.reason != REFUSED) && selection(hub, node) == Selection::NotSelected
    };
    nodes.synced.is_synced() && !nodes.all.all().iter().any(|node| is_left(node))
}

impl Controller<'_> {
    async fn follow_sessions(&self, queue: &Queue<ObjectKey>) {
        let fleet = &self.hub.fleet;
        let (mut own, mut others, mut absences) =
            (fleet.own.subscribe(), fleet.others.subscribe(), fleet.absences.subscribe());
        let mut settings = self.hub.operator.settings.clone();
        // When each session was last known to exist. A cause from before that is about an earlier session.
        let mut last_connected: HashMap<String, Instant> = HashMap::new();
        loop {
            let now = Instant::now();
            let before = std::mem::take(&mut *self.observed.lock());
            let connected = before.iter().filter(|(_, observed)| matches!(observed, Observed::Connected(_)));
            last_connected.extend(connected.map(|(node, _)| (node.clone(), now)));
            let recent = fleet.recent_absences();
            let has_absences = !recent.is_empty();
            last_connected.retain(|node, _| recent.contains_key(node));
            let mut after = HashMap::new();
            for (node, (cause, at)) in recent {
                if last_connected.get(&node).is_none_or(|connected| *connected < at + REPORT_SLACK) {
                    after.insert(node, Observed::Absent(cause));
                }
            }
            after.extend(fleet.standings().into_iter().map(|(node, standing)| (node, Observed::Connected(standing))));
            for node in before.keys().chain(after.keys()).filter(|node| before.get(*node) != after.get(*node)) {
                queue.add(ObjectKey::global(&**node));
            }
            *self.observed.lock() = after;
            drop(before);
            tokio::select! {
                _ = own.changed() => {}
                _ = others.changed() => {}
                _ = absences.changed() => {}
                () = tokio::time::sleep(EXPIRE_ABSENCES_EVERY), if has_absences => {}
                Ok(()) = settings.changed() => {
                    self.histories.lock().keys().for_each(|node| queue.add(ObjectKey::global(node.clone())));
                }
            }
            tokio::time::sleep(GATHER).await;
        }
    }

    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let nodes = self.hub.nodes();
        let Some(node) = nodes.all.get(&key) else {
            self.forget(&key.name);
            return Ok(None);
        };
        let written = nodes.synced.get(&key).map(|written| (*written).clone());
        let Some((facts, present)) = self.gather(&node, written.as_ref()) else { return Ok(None) };
        let is_in_sync = facts.observed == Observed::Connected(SyncState::InSync);
        if is_in_sync {
            self.outages.end(&node.name);
        } else if facts.selection == Selection::Selected {
            self.outages.since(self.hub, &node.name);
        }

        let (desired, again) = match synced::plan(present.as_ref(), facts) {
            Step::Keep => (present.clone(), None),
            Step::Wait(pause) => (present.clone(), Some(pause)),
            Step::Remove => (None, None),
            Step::Set(verdict) => {
                let unchanged = present.as_ref().filter(|present| present.is_true == verdict.is_true);
                let since = match unchanged.and_then(|present| present.since) {
                    Some(since) => since,
                    None if verdict.is_true => conditions::stored(Timestamp::now()).0,
                    None => self.outages.since(self.hub, &node.name),
                };
                let (is_true, reason) = (verdict.is_true, verdict.reason.into());
                (Some(Synced { is_true, reason, message: verdict.message, since: Some(since) }), None)
            }
        };
        if desired != written {
            self.write(&node, desired.as_ref()).await?;
        }
        self.remember(&node.name, desired.clone());
        if let Some(desired) = &desired {
            self.announce(&node, present.as_ref(), desired).await;
        } else if facts.selection != Selection::Selected {
            self.outages.forget(&node.name);
        }
        Ok(again)
    }

    /// The facts, and the condition that the Node has or was robbed of. `None` if it has nothing to do with the edge.
    fn gather(&self, node: &view::Node, written: Option<&Synced>) -> Option<(Facts, Option<Synced>)> {
        let selection = selection(self.hub, node);
        let unheard_of = Observed::Absent(Cause::Unknown);
        let observed = self.observed.lock().get(&*node.name).copied().unwrap_or(unheard_of);
        let is_unrelated = selection != Selection::Selected && written.is_none() && observed == unheard_of;
        let is_stale = self.histories.lock().get(&node.name).is_some_and(|history| {
            history.uid != node.uid || (is_unrelated && history.released.is_none_or(|at| at.elapsed() > SWITCHING_BACK))
        });
        if is_stale {
            self.forget(&node.name);
        }
        if is_unrelated {
            return None;
        }
        let (now, mut histories) = (Instant::now(), self.histories.lock());
        let history = histories.entry(node.name.clone()).or_insert_with(|| History {
            uid: node.uid.clone(),
            selection,
            observed,
            observed_since: now,
            out_of_sync_since: now,
            released: None,
            condition: None,
        });
        // With no API server the hub takes no sessions, so that time does not count against a node.
        let starts_over = history.selection != selection || self.hub.nodes().all.last_error().borrow().is_some();
        if starts_over || history.observed == Observed::Connected(SyncState::InSync) {
            history.out_of_sync_since = now;
        }
        if starts_over || history.observed != observed {
            history.observed_since = now;
        }
        (history.selection, history.observed) = (selection, observed);
        let facts = Facts {
            selection,
            observed,
            observed_for: now - history.observed_since,
            out_of_sync_for: now - history.out_of_sync_since,
            switching_back: history.released.map_or(Duration::ZERO, |at| SWITCHING_BACK.saturating_sub(now - at)),
            is_upgrade: self.is_upgrade,
            has_hub_url: !self.hub.operator.settings.borrow().edge.hub_urls.is_empty(),
        };
        Some((facts, written.or(history.condition.as_ref()).cloned()))
    }

    /// Notes the condition that the Node now has, and mirrors it in the gauge.
    fn remember(&self, node: &Name, condition: Option<Synced>) {
        let labels = |condition: &Synced| [("node", node.to_string()), ("reason", condition.reason.clone())];
        let mut histories = self.histories.lock();
        let Some(history) = histories.get_mut(node).filter(|history| history.condition != condition) else { return };
        if let Some(old) = &history.condition {
            self.gauges.remove(&labels(old));
        }
        if let Some(new) = condition.as_ref().filter(|new| !new.is_true) {
            self.gauges.get_or_create(&labels(new)).set(1);
        }
        history.condition = condition;
    }

    fn forget(&self, node: &Name) {
        self.remember(node, None);
        self.histories.lock().remove(node);
        self.outages.forget(node);
    }

    /// A strategic merge patch leaves the kubelet's conditions alone, as the kubelet's patches leave this one.
    async fn write(&self, node: &view::Node, condition: Option<&Synced>) -> Result<(), ApiError> {
        #[derive(Serialize)]
        struct Patch<'a> {
            metadata: Metadata<'a>,
            status: Status<'a>,
        }
        #[derive(Serialize)]
        struct Metadata<'a> {
            /// Another Node of the same name refuses the patch.
            uid: &'a str,
        }
        #[derive(Serialize)]
        struct Status<'a> {
            conditions: [Entry<'a>; 1],
        }
        #[derive(Serialize)]
        #[serde(untagged, rename_all_fields = "camelCase")]
        enum Entry<'a> {
            Set {
                r#type: &'a str,
                status: &'a str,
                reason: &'a str,
                message: &'a str,
                last_heartbeat_time: Timestamp,
                last_transition_time: Option<Timestamp>,
            },
            Remove {
                r#type: &'a str,
                #[serde(rename = "$patch")]
                directive: &'a str,
            },
        }
        let entry = match condition {
            Some(condition) => Entry::Set {
                r#type: EDGE_SYNCED,
                status: if condition.is_true { "True" } else { "False" },
                reason: &condition.reason,
                message: &condition.message,
                last_heartbeat_time: conditions::stored(Timestamp::now()).0,
                last_transition_time: condition.since,
            },
            None => Entry::Remove { r#type: EDGE_SYNCED, directive: "delete" },
        };
        let patch = Patch { metadata: Metadata { uid: &node.uid }, status: Status { conditions: [entry] } };
        let path = NODE.object_path(&ObjectKey::global(node.name.clone())) + "/status";
        let answer = self.writer.send(PatchType::Strategic.call(&NODE, path, &patch)?).await?;
        self.hub.nodes().synced.observe(&answer);
        if let Some(history) = self.histories.lock().get_mut(&node.name) {
            history.released = condition.is_none().then(Instant::now);
        }
        Ok(())
    }

    async fn announce(&self, node: &view::Node, before: Option<&Synced>, after: &Synced) {
        let severity = match before {
            Some(before) if before.reason == after.reason => return,
            None if after.is_true => return,
            _ if after.is_true => Severity::Normal,
            _ => Severity::Warning,
        };
        self.writer.record(node.identity(), severity, &after.reason, &after.message).await;
    }
}
