//! Lays the overlay down when a link goes, and lifts it as the cluster catches up.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Node,
    overrides::{Overlay, Pin},
    upstream::Reach,
};
use crate::{
    controller::{queue::backoff, writer::PatchType},
    edge::object::Id,
    k8s::{
        error::{ApiError, ErrorClass},
        kind::POD,
    },
};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A status that the API server took and that a current copy still lacks was lost, as in a restore of etcd.
const DOUBT_DELIVERY_AFTER: Duration = Duration::from_secs(30);

pub async fn keep(node: &Node) {
    loop {
        node.upstream.until(|reach| reach == Reach::Up).await;
        tokio::select! {
            () = lift(node) => {}
            () = node.upstream.until(|reach| reach == Reach::Down) => {}
        }
        node.store.edit_overlay(Overlay::hold);
    }
}

async fn lift(node: &Node) {
    let (mut in_sync, mut changes) = (node.in_sync.subscribe(), node.store.changes());
    let (mut calm_since, mut next_delivery, mut failures) = (Instant::now(), Instant::now(), 0);
    let mut last_doubt = Instant::now();
    loop {
        if in_sync.has_changed().unwrap_or(false) | !*in_sync.borrow_and_update() {
            calm_since = Instant::now();
        }
        let (finished, is_lifted) = node.store.edit_overlay(|overlay, contents| {
            if calm_since.max(last_doubt).elapsed() > DOUBT_DELIVERY_AFTER {
                overlay.pods.values_mut().for_each(|pin| pin.delivered = false);
                last_doubt = Instant::now();
            }
            let finished = overlay.hand_back(contents.objects());
            overlay.release(contents, calm_since.elapsed());
            (finished, overlay.is_empty())
        });
        if !finished.is_empty() && Instant::now() >= next_delivery {
            failures = if deliver(node, finished).await { 0 } else { failures + 1 };
            next_delivery = Instant::now() + backoff(ErrorClass::Permanent, failures);
        }
        tokio::time::sleep(CHECK_EVERY).await;
        if is_lifted {
            let _ = changes.changed().await;
            last_doubt = Instant::now();
        }
    }
}

/// Returns whether the API server took them all.
async fn deliver(node: &Node, finished: Vec<(Id, Pin)>) -> bool {
    let mut is_complete = true;
    for (id, pin) in finished {
        match report_finished(node, &id, pin).await {
            Ok(_) | Err(ApiError::NotFound(_)) => {
                node.store.edit_overlay(|overlay, _| _ = overlay.pods.entry(id).and_modify(|pin| pin.delivered = true));
            }
            Err(error) => {
                tracing::warn!("cannot report that the pod {} has finished: {error}", id.key());
                is_complete = false;
            }
        }
    }
    is_complete
}

/// The kubelet will not, since the local API already shows it this status.
async fn report_finished(node: &Node, id: &Id, pin: Pin) -> Result<String, ApiError> {
    #[derive(Serialize)]
    struct Patch {
        metadata: ObjectMeta,
        status: Option<Value>,
    }
    let patch = Patch { metadata: ObjectMeta { uid: Some(pin.uid), ..ObjectMeta::default() }, status: pin.status };
    node.upstream.cluster().call(PatchType::Merge.call(&POD, POD.object_path(&id.key()) + "/status", &patch)?).await
}
