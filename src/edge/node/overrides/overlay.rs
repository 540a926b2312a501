//! Computes the objects that the local API serves in place of the cluster's, or in addition to them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde_json::Value;

use super::{LocalOverrides, PodState, PodStates, endpoints, in_cluster_api};
use crate::{
    edge::{
        node::objects::{ClusterObjects, IndexedPod, Objects},
        object::{Id, Object, within},
        pod_access::COVERAGE,
    },
    k8s::{
        kind::{Kind, NODE, POD},
        view,
    },
};

static NO_ADDRESS: PodState = PodState { addresses: Vec::new(), ready: false };

/// What shapes the served objects besides the kubelet's reports.
#[derive(Clone, Default, PartialEq)]
pub struct Circumstances {
    /// The pods of each neighbour whose word counts, by the neighbour's name. The cluster speaks for all other nodes.
    pub neighbours: BTreeMap<String, PodStates>,
    pub is_offline: bool,
    /// The local API's CA, in PEM.
    pub local_ca: String,
    /// Where the daemon serves pods. `None` while it cannot listen there.
    pub in_cluster_port: Option<u16>,
}

/// Everything from which the served objects follow.
#[derive(Clone, Copy)]
pub struct Overlay<'a> {
    pub cluster: &'a ClusterObjects,
    pub overrides: &'a LocalOverrides,
    pub circumstances: &'a Circumstances,
}

impl<'a> Overlay<'a> {
    /// A pod of the site and its state, if this node knows that better than the cluster.
    pub fn state_of(self, id: &Id) -> Option<(&'a IndexedPod, &'a PodState)> {
        let pod = self.cluster.site_pod(id)?;
        if pod.node == self.cluster.node {
            return self.overrides.pods.get(id).filter(|local| local.uid == pod.uid).map(|local| (pod, &local.state));
        }
        // The pod's node is looked up in the copy, so a neighbour can speak only for the pods that the cloud gave it.
        let (reported, member) = (self.circumstances.neighbours.get(&pod.node)?, self.cluster.members.get(&pod.node)?);
        let state = reported.get(&pod.uid).unwrap_or(&NO_ADDRESS);
        // Some network plugins give out addresses from outside the node's subnets, for which only the cloud can vouch.
        let is_listed = |address| self.cluster.endpoints_of(id).any(|endpoint| endpoint.address == Some(address));
        let is_credible = |address: &IpAddr| member.owns(address, pod.is_host_network) || is_listed(*address);
        // Even so, the pod is no longer at its old address.
        Some((pod, if state.addresses.iter().all(is_credible) { state } else { &NO_ADDRESS }))
    }
}

#[derive(Default)]
pub struct OverriddenObjects {
    pub objects: Objects,
    /// The pods that the cluster's EndpointSlices describe wrongly or leave out.
    pub(super) pods_with_stale_endpoints: BTreeSet<Id>,
    /// For each pod, the EndpointSlices that exist only on this node.
    local_slices: BTreeMap<Id, Vec<Id>>,
}

impl OverriddenObjects {
    pub fn new(overlay: Overlay) -> Self {
        let (mut overridden, cluster) = (Self::default(), overlay.cluster);
        let mut slices = BTreeSet::new();
        for id in cluster.own_pods.keys().chain(cluster.neighbour_pods.keys()) {
            overridden.add_pod(overlay, id);
            slices.extend(endpoints::doubtful_slices(overlay, id));
        }
        for slice in slices {
            overridden.add_slice(overlay, slice);
        }
        let node_id = Id::new(&NODE, "", &cluster.node);
        if let (Some(node), Some(status)) = (cluster.get(&node_id), &overlay.overrides.node_status) {
            overridden.objects.extend(with_status(&NODE, node, status).map(|node| (node_id.clone(), node)));
        }
        if within(cluster.all(), &COVERAGE, None).next().is_some() {
            overridden.add_in_cluster_api(overlay, &node_id);
        }
        overridden
    }

    /// Recomputes only what depends on one pod's override. Returns the ids of the objects that may have changed.
    pub fn update_pod(&mut self, overlay: Overlay, pod: &Id) -> Vec<Id> {
        let mut affected = self.local_slices.remove(pod).unwrap_or_default();
        affected.push(pod.clone());
        affected.extend(overlay.cluster.endpoints_of(pod).map(|endpoint| endpoint.slice.clone()));
        for id in &affected {
            self.objects.remove(id);
        }
        self.add_pod(overlay, pod);
        for endpoint in overlay.cluster.endpoints_of(pod) {
            self.add_slice(overlay, &endpoint.slice);
        }
        affected.extend(self.local_slices.get(pod).into_iter().flatten().cloned());
        affected
    }

    fn add_pod(&mut self, overlay: Overlay, id: &Id) {
        let own = overlay.cluster.own_pods.get(id);
        let local = overlay.overrides.pods.get(id).filter(|local| own.is_some_and(|pod| pod.uid == local.uid));
        // An override that the kubelet has not confirmed only repeats what the cluster once said.
        if local.is_none_or(|local| local.reported)
            && let Some((pod, state)) = overlay.state_of(id)
        {
            for (slice_id, slice) in endpoints::local_slices(overlay.cluster, id, pod, state) {
                self.pods_with_stale_endpoints.insert(id.clone());
                self.local_slices.entry(id.clone()).or_default().push(slice_id.clone());
                self.objects.insert(slice_id, slice);
            }
        }
        let Some(pod) = own else { return };
        let mut served = local.and_then(|local| with_status(&POD, &pod.object, local.status.as_ref()?));
        if overlay.circumstances.is_offline {
            served = without_forced_pulls(served.as_ref().unwrap_or(&pod.object)).or(served);
        }
        self.objects.extend(served.map(|served| (id.clone(), served)));
    }

    fn add_slice(&mut self, overlay: Overlay, id: &Id) {
        if let Some((slice, pods)) = endpoints::corrected_slice(overlay, id) {
            self.pods_with_stale_endpoints.extend(pods);
            self.objects.insert(id.clone(), slice);
        }
    }

    fn add_in_cluster_api(&mut self, Overlay { cluster, circumstances, .. }: Overlay, node_id: &Id) {
        self.objects.extend(in_cluster_api::trust_bundles(cluster, &circumstances.local_ca));
        let node = self.objects.get(node_id).or_else(|| cluster.get(node_id)).map(Object::read::<view::Node>);
        if let (Some(node), Some(port)) = (node, circumstances.in_cluster_port) {
            self.objects.extend(in_cluster_api::endpoint_slices(cluster, &node.internal_ips, port));
        }
    }
}

fn with_status(kind: &Kind, object: &Object, status: &Value) -> Option<Object> {
    let mut value: Value = object.read();
    value.as_object_mut()?.insert("status".into(), status.clone());
    Object::new(kind, value)
}

/// Lets the kubelet start a pod from the images that the node has. `None` if no pull policy of the pod is `Always`.
///
/// The kubelet restarts a container only if its name or image changes, so running containers are not affected.
fn without_forced_pulls(pod: &Object) -> Option<Object> {
    // Within a JSON string the quotes would be escaped. This matches `imagePullPolicy`, and a volume's `pullPolicy`.
    const ALWAYS: &str = r#"ullPolicy":"Always""#;
    let json = str::from_utf8(pod.json()).ok().filter(|json| json.contains(ALWAYS))?;
    Object::from_json(json.replace(ALWAYS, r#"ullPolicy":"IfNotPresent""#).into())
}
