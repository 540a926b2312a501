//! What this node knows better than the cluster, from the start of an outage until the cluster has caught up.

mod endpoints;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{objects::Contents, store::disk::Objects};
use crate::{
    edge::object::{Id, Object, elements, is_finished, is_ready, text, within},
    k8s::kind::{Kind, NODE, POD},
};

/// The cluster may still be marking the node's pods unready when the link returns.
const SHORTEST_HOLD: Duration = Duration::from_secs(10);
/// A kubelet that disagrees with the cluster says so within seconds. If it does not, the cluster is right.
const UNREPORTED_HOLD: Duration = Duration::from_secs(45);
const LONGEST_HOLD: Duration = Duration::from_secs(300);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Overlay {
    pub pods: BTreeMap<Id, Pin>,
    pub node_status: Option<Value>,
}

/// The truth about one of this node's pods.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pin {
    pub uid: String,
    pub addresses: Vec<IpAddr>,
    pub ready: bool,
    /// Whether the kubelet said so. If not, it is how things stood when the link went.
    pub reported: bool,
    /// A status that the copy does not show.
    pub status: Option<Value>,
    /// Whether the API server has taken that status.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub delivered: bool,
}

impl Pin {
    pub fn of(pod: &Value) -> Self {
        let status = &pod["status"];
        let listed = elements(&status["podIPs"]).map(|entry| &entry["ip"]);
        let mut addresses: Vec<IpAddr> = listed.filter_map(|address| text(address).parse().ok()).collect();
        if let Some(first) = text(&status["podIP"]).parse().ok().filter(|first| !addresses.contains(first)) {
            addresses = vec![first];
        }
        addresses.retain(|_| !is_finished(status));
        let ready = is_ready(status) && !addresses.is_empty();
        Self { uid: text(&pod["metadata"]["uid"]).into(), addresses, ready, ..Self::default() }
    }

    fn agrees_with(&self, other: &Self) -> bool {
        (&self.addresses, self.ready) == (&other.addresses, other.ready)
    }

    /// The pod, unless it is gone or another has its name.
    fn pod(&self, id: &Id, objects: &Objects) -> Option<Value> {
        Some(objects.get(id)?.read::<Value>()).filter(|pod| pod["metadata"]["uid"] == *self.uid)
    }
}

#[derive(Default)]
pub struct Overlaid {
    pub objects: Objects,
    /// The pods about which the cluster's EndpointSlices are wrong.
    corrected: BTreeSet<Id>,
    /// For each pod, the slices that were made for it.
    added: BTreeMap<Id, Vec<Id>>,
}

impl Overlaid {
    /// Follows a change of one pod's pin, and returns the objects that may differ for it.
    pub fn update_pod(&mut self, overlay: &Overlay, contents: &Contents, id: &Id) -> Vec<Id> {
        let mut touched = self.added.remove(id).unwrap_or_default();
        touched.push(id.clone());
        touched.extend(contents.listings(id).map(|listing| listing.slice.clone()));
        touched.iter().for_each(|id| _ = self.objects.remove(id));
        self.add_pod(overlay, contents, id);
        contents.listings(id).for_each(|listing| self.add_slice(overlay, contents, &listing.slice));
        touched.extend(self.added.get(id).into_iter().flatten().cloned());
        touched
    }

    fn add_pod(&mut self, overlay: &Overlay, contents: &Contents, id: &Id) {
        let Some(pin) = overlay.pods.get(id) else { return };
        let Some(pod) = pin.pod(id, contents.objects()) else { return };
        for (slice_id, slice) in endpoints::own_slices(contents, &(id, pin, &pod)) {
            self.corrected.insert(id.clone());
            self.added.entry(id.clone()).or_default().push(slice_id.clone());
            self.objects.insert(slice_id, slice);
        }
        self.add_status(&POD, id, pod, pin.status.as_ref());
    }

    fn add_slice(&mut self, overlay: &Overlay, contents: &Contents, id: &Id) {
        if let Some((slice, pods)) = endpoints::corrected_slice(contents, &overlay.pods, id) {
            self.corrected.extend(pods);
            self.objects.insert(id.clone(), slice);
        }
    }

    fn add_status(&mut self, kind: &Kind, id: &Id, mut object: Value, status: Option<&Value>) {
        if let Some((fields, status)) = object.as_object_mut().zip(status) {
            fields.insert("status".into(), status.clone());
            self.objects.extend(Object::new(kind, object).map(|object| (id.clone(), object)));
        }
    }
}

pub fn own_pods<'a>(objects: &'a Objects, node: &'a str) -> impl Iterator<Item = (&'a Id, Value)> {
    let pods = within(objects, &POD, None).filter(move |(_, pod)| pod.mentions_node(node));
    pods.map(|(id, pod)| (id, pod.read::<Value>())).filter(move |(_, pod)| pod["spec"]["nodeName"] == node)
}

impl Overlay {
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.node_status.is_none()
    }

    /// Notes which pods are ready, before the cluster takes the silence for their failure.
    pub fn hold(&mut self, contents: &Contents) {
        for (id, pin) in own_pods(contents.objects(), &contents.node)
            .map(|(id, pod)| (id, Pin::of(&pod)))
            .filter(|(_, pin)| pin.ready)
        {
            if self.pods.get(id).is_none_or(|held| held.uid != pin.uid) {
                self.pods.insert(id.clone(), pin);
            }
        }
    }

    pub fn laid_over(&self, contents: &Contents) -> Overlaid {
        let mut overlaid = Overlaid::default();
        self.pods.keys().for_each(|id| overlaid.add_pod(self, contents, id));
        let listings = self.pods.keys().flat_map(|id| contents.listings(id));
        for slice in listings.map(|listing| &listing.slice).collect::<BTreeSet<_>>() {
            overlaid.add_slice(self, contents, slice);
        }
        let node_id = Id::new(&NODE, "", &contents.node);
        if let Some((node, status)) = contents.objects().get(&node_id).zip(self.node_status.as_ref()) {
            overlaid.add_status(&NODE, &node_id, node.read(), Some(status));
        }
        overlaid
    }

    /// Shows the kubelet the cluster's statuses again, so that it sees what differs and sends that itself.
    /// A finished pod keeps its status until the cluster has it too, or a reboot could run it again.
    /// Returns those of which it has yet to be told.
    pub fn hand_back(&mut self, objects: &Objects) -> Vec<(Id, Pin)> {
        self.node_status = None;
        self.pods.retain(|id, pin| {
            let Some(pod) = pin.pod(id, objects) else { return false };
            pin.status.take_if(|status| !is_finished(status) || is_finished(&pod["status"]));
            true
        });
        self.pods
            .iter()
            .filter(|(_, pin)| pin.status.is_some() && !pin.delivered)
            .map(|(id, pin)| (id.clone(), pin.clone()))
            .collect()
    }

    /// Lets go of the pods that the cluster has caught up with, having been in touch for `calm`.
    pub fn release(&mut self, contents: &Contents, calm: Duration) {
        if calm < SHORTEST_HOLD {
            return;
        }
        let (objects, corrected) = (contents.objects(), self.laid_over(contents).corrected);
        self.pods.retain(|id, pin| {
            let differs =
                corrected.contains(id) || pin.pod(id, objects).is_some_and(|pod| !pin.agrees_with(&Pin::of(&pod)));
            pin.status.is_some() || (differs && calm < if pin.reported { LONGEST_HOLD } else { UNREPORTED_HOLD })
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn cluster(ready: &str) -> Contents {
        let status = json!({"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": ready}]});
        let metadata = json!({"namespace": "shop", "name": "a", "uid": "u"});
        let pod = Object::new(&POD, json!({"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}));
        Contents::new("n", [(Id::new(&POD, "shop", "a"), pod.unwrap())].into())
    }

    #[test]
    fn a_pod_is_held_until_the_cluster_agrees_or_has_had_its_time() {
        for (ready_in_cluster, reported, seconds, is_held) in [
            ("True", false, 9, true),
            ("True", false, 10, false),
            ("False", false, 44, true),
            ("False", false, 45, false),
            ("False", true, 299, true),
            ("False", true, 300, false),
        ] {
            let mut overlay = Overlay::default();
            overlay.hold(&cluster("True"));
            overlay.pods.values_mut().for_each(|pin| pin.reported = reported);
            overlay.release(&cluster(ready_in_cluster), Duration::from_secs(seconds));
            assert_eq!(!overlay.is_empty(), is_held, "{ready_in_cluster} {reported} {seconds}");
        }
    }
}
