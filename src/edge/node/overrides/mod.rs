//! Local overrides: what this node knows better than the cluster, from the start of an outage until the cluster has
//! caught up.
//!
//! During an outage the cluster marks the node's pods unready, and after a reboot the pods have new addresses of which
//! the cluster knows nothing. The local API therefore serves the Pods, the Node and the EndpointSlices with the
//! kubelet's own reports applied, so that Services keep working on the node.

mod endpoints;
mod pod;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use pod::PodOverride;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::objects::{ClusterObjects, Objects, own_pods};
use crate::{
    edge::object::{Id, Object, is_finished},
    k8s::kind::{Kind, NODE, POD},
};

/// No override is removed sooner, because the cluster may still be marking the pods unready when the link returns.
const MIN_HOLD: Duration = Duration::from_secs(10);
/// For an override that the kubelet has not confirmed. A kubelet that disagrees with the cluster reports that within
/// seconds, so after this long the cluster is right.
const MAX_UNREPORTED_HOLD: Duration = Duration::from_secs(45);
const MAX_REPORTED_HOLD: Duration = Duration::from_secs(300);

/// The field names are a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalOverrides {
    pub pods: BTreeMap<Id, PodOverride>,
    pub node_status: Option<Value>,
}

impl LocalOverrides {
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.node_status.is_none()
    }

    /// Adds an override for each ready pod that has none, before the cluster mistakes the outage for a pod failure.
    pub fn hold_ready_pods(&mut self, cluster: &ClusterObjects) {
        for (id, pod) in own_pods(cluster.all(), &cluster.node) {
            let observed = PodOverride::from_pod(&pod);
            if observed.ready && self.pods.get(id).is_none_or(|existing| existing.uid != observed.uid) {
                self.pods.insert(id.clone(), observed);
            }
        }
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
        let stale_endpoints = self.apply(cluster).pods_with_stale_endpoints;
        self.pods.retain(|id, local| {
            let cluster_differs =
                stale_endpoints.contains(id) || local.find_pod(id, cluster).is_some_and(|pod| !local.agrees_with(&pod));
            let max_hold = if local.reported { MAX_REPORTED_HOLD } else { MAX_UNREPORTED_HOLD };
            local.status.is_some() || (cluster_differs && in_sync_for < max_hold)
        });
    }

    pub fn apply(&self, cluster: &ClusterObjects) -> OverriddenObjects {
        let mut overridden = OverriddenObjects::default();
        let mut slices = BTreeSet::new();
        for id in self.pods.keys() {
            overridden.add_pod(self, cluster, id);
            slices.extend(cluster.endpoints_of(id).map(|endpoint| &endpoint.slice));
        }
        for slice in slices {
            overridden.add_slice(self, cluster, slice);
        }
        let node_id = Id::new(&NODE, "", &cluster.node);
        if let (Some(node), Some(status)) = (cluster.get(&node_id), &self.node_status) {
            overridden.add_with_status(&NODE, &node_id, node.read(), status);
        }
        overridden
    }
}

/// The result of applying the overrides: objects that are served in place of the cluster's, or in addition to them.
#[derive(Default)]
pub struct OverriddenObjects {
    pub objects: Objects,
    /// The pods that the cluster's EndpointSlices describe wrongly or leave out.
    pods_with_stale_endpoints: BTreeSet<Id>,
    /// For each pod, the EndpointSlices that exist only on this node.
    local_slices: BTreeMap<Id, Vec<Id>>,
}

impl OverriddenObjects {
    /// Recomputes only what depends on one pod's override. Returns the ids of the objects that may have changed.
    pub fn update_pod(&mut self, overrides: &LocalOverrides, cluster: &ClusterObjects, pod: &Id) -> Vec<Id> {
        let mut affected = self.local_slices.remove(pod).unwrap_or_default();
        affected.push(pod.clone());
        affected.extend(cluster.endpoints_of(pod).map(|endpoint| endpoint.slice.clone()));
        for id in &affected {
            self.objects.remove(id);
        }
        self.add_pod(overrides, cluster, pod);
        for endpoint in cluster.endpoints_of(pod) {
            self.add_slice(overrides, cluster, &endpoint.slice);
        }
        affected.extend(self.local_slices.get(pod).into_iter().flatten().cloned());
        affected
    }

    fn add_pod(&mut self, overrides: &LocalOverrides, cluster: &ClusterObjects, id: &Id) {
        let Some(local) = overrides.pods.get(id) else { return };
        let Some(pod) = local.find_pod(id, cluster) else { return };
        for (slice_id, slice) in endpoints::local_slices(cluster, id, local, &pod) {
            self.pods_with_stale_endpoints.insert(id.clone());
            self.local_slices.entry(id.clone()).or_default().push(slice_id.clone());
            self.objects.insert(slice_id, slice);
        }
        if let Some(status) = &local.status {
            self.add_with_status(&POD, id, pod, status);
        }
    }

    fn add_slice(&mut self, overrides: &LocalOverrides, cluster: &ClusterObjects, id: &Id) {
        if let Some((slice, pods)) = endpoints::corrected_slice(cluster, &overrides.pods, id) {
            self.pods_with_stale_endpoints.extend(pods);
            self.objects.insert(id.clone(), slice);
        }
    }

    fn add_with_status(&mut self, kind: &Kind, id: &Id, mut object: Value, status: &Value) {
        let Some(fields) = object.as_object_mut() else { return };
        fields.insert("status".into(), status.clone());
        if let Some(object) = Object::new(kind, object) {
            self.objects.insert(id.clone(), object);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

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
            ("False", false, 44, true),
            ("False", false, 45, false),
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
