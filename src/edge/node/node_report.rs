//! Writes to the node's own Node what only the daemon knows: its site link, and the problems that it cannot solve.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::NodeCondition, jiff::Timestamp};
use tokio::sync::watch;

use super::{Node, upstream::Connectivity};
use crate::{
    api::reasons::edge::EdgeProblemReason,
    controller::{
        conditions::{self, EDGE_PROBLEM},
        queue::backoff,
    },
    edge::object::{Id, Object},
    k8s::{
        error::{ApiError, ErrorClass},
        kind::NODE,
        patch::{AnnotationChanges, NodeConditionChange, PatchMetadata, patch_node_status},
        view,
    },
    wellknown::site::{self, Announcement},
};

#[derive(Clone, Default)]
struct Wanted {
    announcement: Option<Announcement>,
    problems: BTreeMap<EdgeProblemReason, String>,
}

#[derive(Default)]
pub struct NodeReport(watch::Sender<Wanted>);

impl NodeReport {
    pub fn set_announcement(&self, new: Option<Announcement>) {
        self.0.send_if_modified(|wanted| std::mem::replace(&mut wanted.announcement, new.clone()) != new);
    }

    /// The message names the cause and the remedy, in whole sentences.
    pub fn set_problem(&self, reason: EdgeProblemReason, message: Option<String>) {
        self.0.send_if_modified(|wanted| match message {
            Some(message) if wanted.problems.get(&reason) == Some(&message) => false,
            Some(message) => {
                tracing::warn!("{message}");
                wanted.problems.insert(reason, message);
                true
            }
            None => wanted.problems.remove(&reason).is_some(),
        });
    }

    pub fn problems(&self) -> Vec<String> {
        self.0.borrow().problems.values().cloned().collect()
    }
}

pub async fn run(node: &Node) {
    let (mut wanted, mut changes) = (node.report.0.subscribe(), node.store.changes());
    let id = Id::new(&NODE, "", &node.name);
    let served_hash = || node.store.view().get(&id).map(|served| served.object.hash);
    let mut writes_in_a_row = 0;
    loop {
        node.upstream.wait_for(Connectivity::Up).await;
        let (seen_hash, desired) = (served_hash(), wanted.borrow_and_update().clone());
        let own = node.store.with_objects(|objects| objects.get(&id).cloned());
        let Some((annotations, condition)) = own.as_ref().and_then(|own| plan(own, &desired, Timestamp::now())) else {
            writes_in_a_row = 0;
            tokio::select! {
                _ = wanted.changed() => {}
                _ = changes.wait_for(|()| served_hash() != seen_hash) => {}
            }
            continue;
        };
        let write = async {
            let metadata = PatchMetadata { annotations, ..PatchMetadata::default() };
            node.upstream.cluster().call(patch_node_status(&id.key(), metadata, condition.as_ref())?).await
        };
        let _: Result<_, ApiError> = write.await.inspect_err(|error| tracing::warn!(%error, "cannot update the Node"));
        // The copy shows the write only once it has come back from the hub.
        tokio::time::sleep(backoff(ErrorClass::Permanent, writes_in_a_row)).await;
        writes_in_a_row += 1;
    }
}

/// `None` if the Node says what it should. It has the condition only while there is a problem.
fn plan(own: &Object, wanted: &Wanted, now: Timestamp) -> Option<(AnnotationChanges, Option<NodeConditionChange>)> {
    let mut annotations = AnnotationChanges::new();
    if own.read::<view::Node>().site_announcement.as_deref() != wanted.announcement.as_ref() {
        let value = wanted.announcement.as_ref().and_then(|announcement| serde_json::to_string(announcement).ok());
        annotations.insert(site::ANNOTATION, value);
    }
    let stored = own.read::<view::NodeConditions>().find(EDGE_PROBLEM).cloned();
    let desired = wanted.problems.keys().next().map(|reason| NodeCondition {
        type_: EDGE_PROBLEM.into(),
        status: "True".into(),
        reason: Some(<&str>::from(reason).into()),
        message: Some(Vec::from_iter(wanted.problems.values().map(String::as_str)).join(" ")),
        last_heartbeat_time: None,
        last_transition_time: stored
            .as_ref()
            .and_then(|stored| stored.last_transition_time.clone())
            .or(Some(conditions::stored(now))),
    });
    let condition = (stored != desired)
        .then(|| desired.map_or(NodeConditionChange::remove(EDGE_PROBLEM), NodeConditionChange::Set));
    (!annotations.is_empty() || condition.is_some()).then_some((annotations, condition))
}
