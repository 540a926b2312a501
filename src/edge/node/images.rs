//! Keeps the images of this node's pods from the kubelet's garbage collector, since they cannot be pulled offline.

use std::{collections::BTreeSet, time::Duration};

use serde_json::Value;

use super::{Node, objects::own_pods};
use crate::{
    api::reasons::edge::EdgeProblemReason::ImagesNotPinned,
    controller::queue::backoff,
    edge::{
        containerd::{Containerd, full_name},
        object::{elements, is_finished},
    },
    k8s::error::ErrorClass,
};

/// Turns a burst of changes to pods into one run of `ctr`. The collector spares an image for two minutes anyway.
const DEBOUNCE: Duration = Duration::from_secs(2);
/// After a boot, containerd starts later than this daemon.
const FAILURES_BEFORE_REPORT: u32 = 4;

/// The images that the kubelet needs to start a pod again.
pub fn images_of(pod: &Value) -> BTreeSet<String> {
    if is_finished(&pod["status"]) {
        return BTreeSet::new();
    }
    let spec = &pod["spec"];
    let of_containers =
        elements(&spec["initContainers"]).chain(elements(&spec["containers"])).map(|each| &each["image"]);
    let of_volumes = elements(&spec["volumes"]).map(|volume| &volume["image"]["reference"]);
    of_containers.chain(of_volumes).filter_map(Value::as_str).map(full_name).collect()
}

pub async fn keep_pinned(node: &Node, containerd: Containerd) {
    let (mut changes, mut failures, mut pinned_for) = (node.store.own_pod_changes(), 0, None);
    loop {
        tokio::time::sleep(DEBOUNCE).await;
        changes.mark_unchanged();
        // A new container may mean a new pull, and containerd drops an image's labels when it pulls it again.
        let (mut wanted, mut pulled) = (BTreeSet::new(), BTreeSet::new());
        node.store.with_objects(|objects| {
            for (_, pod) in own_pods(objects, &node.name) {
                wanted.extend(images_of(&pod));
                let statuses = ["initContainerStatuses", "containerStatuses"].map(|list| &pod["status"][list]);
                pulled.extend(statuses.into_iter().flat_map(elements).map(|status| status["containerID"].to_string()));
            }
        });
        let state = Some((wanted.clone(), pulled));
        if state != pinned_for {
            let containerd = containerd.clone();
            let outcome = tokio::task::spawn_blocking(move || containerd.pin_only(&wanted)).await;
            if let Err(error) = outcome.unwrap_or_else(|error| Err(error.into())) {
                let message = format!(
                    "The images of the node's pods cannot be pinned ({error}). Check containerd, or start `moorline \
                     edge` without --pin-images."
                );
                node.report.set_problem(ImagesNotPinned, (failures >= FAILURES_BEFORE_REPORT).then_some(message));
                tokio::time::sleep(backoff(ErrorClass::Permanent, failures)).await;
                failures += 1;
                continue;
            }
            node.report.set_problem(ImagesNotPinned, None);
            (failures, pinned_for) = (0, state);
        }
        let _ = changes.changed().await;
    }
}
