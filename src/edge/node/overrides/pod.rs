//! The override of one pod.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::edge::{
    node::objects::ClusterObjects,
    object::{Id, elements, is_finished, is_ready, text},
};

/// What an endpoint says of a pod. The field names are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodState {
    pub addresses: Vec<IpAddr>,
    pub ready: bool,
}

/// The pods of one node, by UID.
pub type PodStates = BTreeMap<String, PodState>;

impl PodState {
    pub fn from_status(status: &Value) -> Self {
        let addresses = addresses(status);
        Self { ready: is_ready(status) && !addresses.is_empty(), addresses }
    }
}

/// What this node knows of one of its pods. The field names are a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodOverride {
    pub uid: String,
    #[serde(flatten)]
    pub state: PodState,
    /// True if the kubelet reported these values, and false if they were taken from the copy when the outage began.
    pub reported: bool,
    /// A status to serve in place of the one in the copy.
    pub status: Option<Value>,
    /// Whether the API server has accepted `status`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub delivered: bool,
}

impl PodOverride {
    /// Takes the addresses and the readiness from the pod's status.
    pub fn from_pod(pod: &Value) -> Self {
        let state = PodState::from_status(&pod["status"]);
        Self { uid: text(&pod["metadata"]["uid"]).into(), state, ..Self::default() }
    }

    /// Decodes the overridden pod. `None` if the pod was deleted, or replaced by another with the same name.
    pub fn find_pod(&self, id: &Id, objects: &ClusterObjects) -> Option<Value> {
        let pod: Value = objects.get(id)?.read();
        (pod["metadata"]["uid"] == *self.uid).then_some(pod)
    }
}

fn addresses(status: &Value) -> Vec<IpAddr> {
    // A finished pod's status still shows an address, which another pod may have by now.
    if is_finished(status) {
        return Vec::new();
    }
    let listed: Vec<IpAddr> = elements(&status["podIPs"]).filter_map(|entry| text(&entry["ip"]).parse().ok()).collect();
    match text(&status["podIP"]).parse() {
        // `podIP` wins when the two fields disagree, as it does in the API server.
        Ok(primary) if !listed.contains(&primary) => vec![primary],
        _ => listed,
    }
}
