//! What this node knows better than the cluster, from the start of an outage until the cluster has caught up.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{disk::Objects, endpoints};
use crate::{
    edge::object::{Id, Object, elements, is_finished, is_ready, text, within},
    runtime::kind::{NODE, POD},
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
    pub corrected: BTreeSet<Id>,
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
    pub fn hold(&mut self, objects: &Objects, node: &str) {
        for (id, pin) in own_pods(objects, node).map(|(id, pod)| (id, Pin::of(&pod))).filter(|(_, pin)| pin.ready) {
            if self.pods.get(id).is_none_or(|held| held.uid != pin.uid) {
                self.pods.insert(id.clone(), pin);
            }
        }
    }

    pub fn objects(&self, objects: &Objects, node: &str) -> Overlaid {
        let pods: Vec<_> = self.pods.iter().filter_map(|(id, pin)| Some((id, pin, pin.pod(id, objects)?))).collect();
        let mut overlaid = endpoints::correct(objects, node, &pods);
        let node_id = Id::new(&NODE, "", node);
        let of_node = objects
            .get(&node_id)
            .filter(|_| self.node_status.is_some())
            .map(|node| (&NODE, &node_id, node.read(), &self.node_status));
        for (kind, id, mut object, status) in
            pods.into_iter().map(|(id, pin, pod)| (&POD, id, pod, &pin.status)).chain(of_node)
        {
            if let Some((fields, status)) = object.as_object_mut().zip(status.clone()) {
                fields.insert("status".into(), status);
                overlaid.objects.extend(Object::new(kind, object).map(|object| (id.clone(), object)));
            }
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
    pub fn release(&mut self, objects: &Objects, node: &str, calm: Duration) {
        if calm < SHORTEST_HOLD {
            return;
        }
        let corrected = self.objects(objects, node).corrected;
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

    fn cluster(ready: &str) -> Objects {
        let status = json!({"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": ready}]});
        let metadata = json!({"namespace": "shop", "name": "a", "uid": "u"});
        let pod = Object::new(&POD, json!({"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}));
        [(Id::new(&POD, "shop", "a"), pod.unwrap())].into()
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
            overlay.hold(&cluster("True"), "n");
            overlay.pods.values_mut().for_each(|pin| pin.reported = reported);
            overlay.release(&cluster(ready_in_cluster), "n", Duration::from_secs(seconds));
            assert_eq!(!overlay.is_empty(), is_held, "{ready_in_cluster} {reported} {seconds}");
        }
    }
}
