//! Adds local overrides when the API server becomes unreachable, and removes them as the cluster catches up.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::Patch;
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Node, api,
    overrides::{LocalOverrides, PodOverride},
    upstream::Connectivity,
};
use crate::{
    controller::queue::backoff,
    edge::object::Id,
    k8s::{
        error::{ApiError, ErrorClass},
        kind::POD,
        request::ApiRequest,
    },
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// If an up-to-date copy still lacks a status this long after the API server accepted it, the status was lost, as in a
/// restore of etcd.
const REDELIVER_AFTER: Duration = Duration::from_secs(30);

pub async fn run(node: &Node) {
    loop {
        node.upstream.wait_for(Connectivity::Up).await;
        tokio::select! {
            _ = async { tokio::join!(release_overrides(node), api::repeat_registration(node)) } => {}
            () = node.upstream.wait_for(Connectivity::Down) => {}
        }
        node.store.edit_overrides(LocalOverrides::hold_ready_pods);
    }
}

/// Runs for as long as the API server is reachable.
async fn release_overrides(node: &Node) {
    let (mut in_sync, mut changes) = (node.in_sync.subscribe(), node.store.changes());
    let (mut in_sync_since, mut redelivery_timer) = (Instant::now(), Instant::now());
    let (mut next_delivery, mut failures) = (Instant::now(), 0);
    loop {
        let has_flapped = in_sync.has_changed().unwrap_or(false);
        let is_in_sync = *in_sync.borrow_and_update();
        if has_flapped || !is_in_sync {
            in_sync_since = Instant::now();
        }
        let (finished, none_left) = node.store.edit_overrides(|overrides, cluster| {
            if in_sync_since.max(redelivery_timer).elapsed() > REDELIVER_AFTER {
                overrides.pods.values_mut().for_each(|local| local.delivered = false);
                redelivery_timer = Instant::now();
            }
            overrides.drop_statuses(cluster);
            overrides.release_pods(cluster, in_sync_since.elapsed());
            (overrides.undelivered(), overrides.is_empty())
        });
        if !finished.is_empty() && Instant::now() >= next_delivery {
            failures = if deliver(node, finished).await { 0 } else { failures + 1 };
            next_delivery = Instant::now() + backoff(ErrorClass::Permanent, failures);
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
        if none_left {
            let _ = changes.changed().await;
            redelivery_timer = Instant::now();
        }
    }
}

/// Sends the statuses of finished pods to the API server, and returns whether it accepted them all. The kubelet will
/// not send them, because the local API already shows it these statuses.
async fn deliver(node: &Node, finished: Vec<(Id, PodOverride)>) -> bool {
    let mut all_accepted = true;
    for (id, local) in finished {
        match patch_status(node, &id, local).await {
            Ok(_) | Err(ApiError::NotFound(_)) => node.store.edit_overrides(|overrides, _| {
                if let Some(local) = overrides.pods.get_mut(&id) {
                    local.delivered = true;
                }
            }),
            Err(error) => {
                tracing::warn!(pod = %id.key(), %error, "cannot report that a pod has finished");
                all_accepted = false;
            }
        }
    }
    all_accepted
}

async fn patch_status(node: &Node, id: &Id, local: PodOverride) -> Result<String, ApiError> {
    #[derive(Serialize)]
    struct Body {
        metadata: ObjectMeta,
        status: Option<Value>,
    }
    let patch = Body { metadata: ObjectMeta { uid: Some(local.uid), ..ObjectMeta::default() }, status: local.status };
    node.upstream.cluster().call(ApiRequest::patch_status(&POD, &id.key(), &Patch::Merge(patch))?).await
}
