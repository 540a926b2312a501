//! Local overrides: what this node knows better than the cluster, from the start of an outage until the cluster has
//! caught up.
//!
//! During an outage the cluster marks the node's pods unready, and after a reboot the pods have new addresses of which
//! the cluster knows nothing. The local API therefore serves the Pods, the Node and the EndpointSlices with the
//! kubelet's own reports applied, so that Services keep working on the node. The reports of the other nodes of its site
//! correct their pods' endpoints in the same way.

mod endpoints;
mod in_cluster_api;
mod overlay;
mod pod;

use std::{collections::BTreeMap, time::Duration};

pub use overlay::{Circumstances, Overlay, OverriddenObjects};
pub use pod::{PodOverride, PodState, PodStates};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::objects::ClusterObjects;
use crate::edge::object::{Id, is_finished};

/// No override is removed sooner, because the cluster may still be marking the pods unready when the link returns.
const MIN_HOLD: Duration = Duration::from_secs(10);
/// For an override that the kubelet has not confirmed. A kubelet that disagrees with the cluster reports that within
/// seconds, or within the minute for which its watches back off after the daemon was down.
const MAX_UNREPORTED_HOLD: Duration = Duration::from_secs(75);
const MAX_REPORTED_HOLD: Duration = Duration::from_secs(300);

/// The field names are a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalOverrides {
    pub pods: BTreeMap<Id, PodOverride>,
    pub node_status: Option<Value>,
    /// The boot of the machine in which the pods had these addresses.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub boot_id: String,
}

impl LocalOverrides {
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.node_status.is_none()
    }

    /// Adds an override for each ready pod that has none, before the cluster mistakes the outage for a pod failure.
    pub fn hold_ready_pods(&mut self, cluster: &ClusterObjects) {
        for (id, pod) in &cluster.own_pods {
            if pod.in_cluster.ready && self.pods.get(id).is_none_or(|existing| existing.uid != pod.uid) {
                let held =
                    PodOverride { uid: pod.uid.clone(), state: pod.in_cluster.clone(), ..PodOverride::default() };
                self.pods.insert(id.clone(), held);
            }
        }
    }

    /// After a reboot no pod has an address until the kubelet reports one, and its old address may go to another pod.
    /// Returns whether the machine has rebooted.
    pub fn observe_boot(&mut self, cluster: &ClusterObjects, boot_id: &str) -> bool {
        let last_boot = std::mem::replace(&mut self.boot_id, boot_id.into());
        if last_boot.is_empty() || last_boot == boot_id {
            return false;
        }
        for (id, pod) in &cluster.own_pods {
            let local = self.pods.remove(id).filter(|local| local.uid == pod.uid).unwrap_or_default();
            let (uid, state) = (pod.uid.clone(), PodState::default());
            self.pods.insert(id.clone(), PodOverride { uid, state, reported: false, ..local });
        }
        true
    }

    /// What this node tells its neighbours.
    pub fn pod_states(&self, cluster: &ClusterObjects) -> PodStates {
        let states = cluster.own_pods.iter().map(|(id, pod)| {
            let local = self.pods.get(id).filter(|local| local.uid == pod.uid);
            (&pod.uid, local.map_or(&pod.in_cluster, |local| &local.state))
        });
        let with_address = states.filter(|(_, state)| !state.addresses.is_empty());
        with_address.map(|(uid, state)| (uid.clone(), state.clone())).collect()
    }

    /// Stops overriding statuses, so that the kubelet sees the cluster's again and sends whatever differs. Also drops
    /// the overrides of deleted pods.
    ///
    /// A finished pod keeps its status until the copy shows it finished too, or a reboot could run the pod again.
    pub fn drop_statuses(&mut self, cluster: &ClusterObjects) {
        self.node_status = None;
        self.pods.retain(|id, local| {
            let Some(pod) = local.find_pod(id, cluster) else { return false };
            local.status.take_if(|status| !is_finished(status) || is_finished(&pod["status"]));
            true
        });
    }

    /// The overrides with a status that the API server has not accepted yet.
    pub fn undelivered(&self) -> Vec<(Id, PodOverride)> {
        let undelivered = self.pods.iter().filter(|(_, local)| local.status.is_some() && !local.delivered);
        undelivered.map(|(id, local)| (id.clone(), local.clone())).collect()
    }

    /// Removes each override that the cluster agrees with, or has had long enough to agree with.
    pub fn release_pods(&mut self, cluster: &ClusterObjects, in_sync_for: Duration) {
        if in_sync_for < MIN_HOLD {
            return;
        }
        let overlay = Overlay { cluster, overrides: self, circumstances: &Circumstances::default() };
        let stale_endpoints = OverriddenObjects::new(overlay).pods_with_stale_endpoints;
        self.pods.retain(|id, local| {
            let pod = cluster.own_pods.get(id).filter(|pod| pod.uid == local.uid);
            let cluster_differs = stale_endpoints.contains(id) || pod.is_some_and(|pod| pod.in_cluster != local.state);
            let max_hold = if local.reported { MAX_REPORTED_HOLD } else { MAX_UNREPORTED_HOLD };
            local.status.is_some() || (cluster_differs && in_sync_for < max_hold)
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{edge::object::Object, k8s::kind::POD};

    fn cluster_with(status: Value) -> ClusterObjects {
        let metadata = json!({"namespace": "shop", "name": "a", "uid": "u"});
        let pod = Object::new(&POD, json!({"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}));
        ClusterObjects::new("n", [(Id::new(&POD, "shop", "a"), pod.unwrap())].into())
    }

    fn cluster(ready: &str) -> ClusterObjects {
        cluster_with(json!({"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": ready}]}))
    }

    #[test]
    fn a_pod_is_held_until_the_cluster_agrees_or_time_is_up() {
        for (ready_in_cluster, reported, seconds, is_held) in [
            ("True", false, 9, true),
            ("True", false, 10, false),
            ("False", false, 74, true),
            ("False", false, 75, false),
            ("False", true, 299, true),
            ("False", true, 300, false),
        ] {
            let mut overrides = LocalOverrides::default();
            overrides.hold_ready_pods(&cluster("True"));
            overrides.pods.values_mut().for_each(|local| local.reported = reported);
            overrides.release_pods(&cluster(ready_in_cluster), Duration::from_secs(seconds));
            assert_eq!(!overrides.is_empty(), is_held, "{ready_in_cluster} {reported} {seconds}");
        }
    }

    #[test]
    fn only_a_finished_status_that_the_copy_lacks_is_kept() {
        for (local_phase, phase_in_cluster, kept) in
            [("Succeeded", "Running", 1), ("Succeeded", "Succeeded", 0), ("Running", "Pending", 0)]
        {
            let mut overrides = LocalOverrides::default();
            overrides.hold_ready_pods(&cluster("True"));
            overrides.pods.values_mut().for_each(|local| local.status = Some(json!({"phase": local_phase})));
            overrides.drop_statuses(&cluster_with(json!({"phase": phase_in_cluster})));
            assert_eq!(overrides.undelivered().len(), kept, "{local_phase} {phase_in_cluster}");
        }
    }
}
