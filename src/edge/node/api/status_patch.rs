//! Turns the kubelet's patches of Pod and Node statuses into local overrides.

use http::{StatusCode, header};
use serde_json::Value;

use super::{
    request::{LocalRequest, Target},
    response::{self, ApiResult, StatusError},
    strategic_merge,
};
use crate::{
    edge::{
        node::{Node, overrides::PodOverride},
        object::{is_finished, ready_condition},
    },
    k8s::kind::{NODE, POD},
};

/// Applies a patch that could not be sent to the API server, and responds with the patched object.
pub fn apply_offline(node: &Node, request: &LocalRequest, target: &Target) -> ApiResult {
    let (id, mut patched) = (target.id(), patched_object(node, request, target)?);
    if target.is(&POD) {
        let observed = PodOverride::from_pod(&patched);
        let status = patched.get_mut("status").map(Value::take);
        node.store.override_pod(&id, |_| Some(PodOverride { reported: true, status, ..observed }));
    } else {
        node.store.edit_overrides(|overrides, _| overrides.node_status = patched.get_mut("status").map(Value::take));
    }
    let mut json = Vec::new();
    if let Some(served) = node.store.view().get(&id) {
        served.object.write(served.version, &mut json);
    }
    Ok(response::json(StatusCode::OK, response::full_body(json)))
}

/// Records a pod's patch that the API server has accepted, if the endpoints in the copy may lag behind the patch.
/// `pod` is the result of [`patched_object`].
pub fn record_accepted(node: &Node, request: &LocalRequest, target: &Target, pod: &Value) {
    let patch: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    // A patch has only what differs from the pod that the kubelet read, so it may change no more than the condition's
    // time. The kubelet gives a reason whenever a pod is not ready, and the node controller gives none.
    let has_reason = ready_condition(&pod["status"]).is_some_and(|ready| ready["reason"].is_string());
    let sets_readiness =
        ready_condition(&patch["status"]).is_some_and(|ready| ready["status"].is_string() || has_reason);
    let in_sync = *node.in_sync.borrow();
    let mut new = PodOverride { reported: true, ..PodOverride::from_pod(pod) };
    node.store.override_pod(&target.id(), |old| {
        let old = old.filter(|old| old.uid == new.uid);
        if let Some(old) = old {
            // Unless this patch says so, "not ready" may only be what the cluster concluded from the outage.
            if old.state.ready && !sets_readiness && !new.state.addresses.is_empty() {
                new.state.ready = true;
            }
            new.status.clone_from(&old.status);
        }
        // The link may fail before the copy learns that the pod has finished, and a reboot would then run it again.
        if is_finished(&pod["status"]) {
            new.delivered = old.is_none_or(|old| old.status.is_none() || old.delivered);
            new.status = Some(pod["status"].clone());
        }
        let needs_override = old.is_some() || new.status.is_some() || !in_sync;
        needs_override.then_some(new)
    });
}

/// Applies the request's patch to the Pod or Node that the local API serves, and returns the result.
pub fn patched_object(node: &Node, request: &LocalRequest, target: &Target) -> Result<Value, StatusError> {
    let (id, kind) = (target.id(), if target.is(&POD) { &*POD } else { &*NODE });
    let served = node.store.view().get(&id).map(|served| served.object.read::<Value>());
    let mut object = match served {
        Some(object) if *kind == *NODE || object["spec"]["nodeName"] == *node.name => object,
        _ => return Err(StatusError::not_found(kind, id.name())),
    };
    let uid = object["metadata"]["uid"].clone();
    let invalid = || StatusError::bad_request("the body is not a patch that applies");
    let patch: Value = serde_json::from_slice(&request.body).map_err(|_| invalid())?;
    match request.header(header::CONTENT_TYPE).split(';').next().unwrap_or_default() {
        "application/strategic-merge-patch+json" => strategic_merge::apply(&mut object, &patch),
        "application/merge-patch+json" => json_patch::merge(&mut object, &patch),
        "application/json-patch+json" => {
            let operations: json_patch::Patch = serde_json::from_value(patch).map_err(|_| invalid())?;
            json_patch::patch(&mut object, &operations).map_err(|_| invalid())?;
        }
        _ => return Err(StatusError::unavailable()),
    }
    // The kubelet puts the UID in its patch as a precondition.
    if object["metadata"]["uid"] != uid {
        return Err(StatusError::conflict());
    }
    if object["status"].is_object() { Ok(object) } else { Err(invalid()) }
}
