//! The copied objects without local overrides, and indexes from the site's pods to their Services and endpoints.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::discovery::v1::EndpointConditions;
use serde::Deserialize;
use serde_json::Value;

use super::overrides::PodState;
use crate::{
    edge::{
        item::SERVICE_NAME_LABEL,
        object::{Id, Object, text, within},
        site::{MEMBER, Member, SITE_POD},
    },
    k8s::{
        kind::{ENDPOINT_SLICE, POD, SERVICE},
        selector::Labels,
    },
    util::multimap::MultiMap,
};

pub type Objects = BTreeMap<Id, Object>;
/// `None` deletes the object.
pub type Changes = BTreeMap<Id, Option<Object>>;

/// The linked nodes of this node's site, including this one, by name.
pub type Members = BTreeMap<String, Member>;

/// Decodes the pods that are scheduled on `node`. The copy can also hold other nodes' pods, as backends of Services.
pub fn own_pods<'a>(objects: &'a Objects, node: &'a str) -> impl Iterator<Item = (&'a Id, Value)> {
    let candidates = within(objects, &POD, None).filter(move |(_, pod)| pod.mentions_node(node));
    candidates.map(|(id, pod)| (id, pod.read::<Value>())).filter(move |(_, pod)| pod["spec"]["nodeName"] == node)
}

#[derive(Default)]
pub struct ClusterObjects {
    pub node: String,
    objects: Objects,
    pub members: Members,
    pub own_pods: BTreeMap<Id, IndexedPod>,
    /// Each is under the id that the pod itself would have.
    pub neighbour_pods: BTreeMap<Id, IndexedPod>,
    /// The key is the Service's namespace and then its selector's sorted terms, each followed by a NUL.
    services_by_selector: MultiMap<String, Id>,
    endpoints_by_pod: MultiMap<Id, EndpointRef>,
}

pub struct IndexedPod {
    pub object: Object,
    pub uid: String,
    pub node: String,
    pub labels: Labels,
    pub is_terminating: bool,
    pub is_host_network: bool,
    /// What the cluster says of one of this node's own pods.
    pub in_cluster: PodState,
}

impl IndexedPod {
    fn new(object: &Object) -> Self {
        let pod: Value = object.read();
        Self {
            object: object.clone(),
            uid: text(&pod["metadata"]["uid"]).into(),
            node: text(&pod["spec"]["nodeName"]).into(),
            labels: Labels::deserialize(&pod["metadata"]["labels"]).unwrap_or_default(),
            is_terminating: !pod["metadata"]["deletionTimestamp"].is_null(),
            is_host_network: pod["spec"]["hostNetwork"] == true,
            in_cluster: PodState::from_status(&pod["status"]),
        }
    }
}

/// Where one of the cluster's EndpointSlices lists a pod of this node or of a neighbour.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointRef {
    pub slice: Id,
    pub service: String,
    pub address_type: String,
    pub pod_uid: Option<String>,
    pub address: Option<IpAddr>,
    /// Whether the endpoint is both ready and serving.
    pub is_ready: bool,
}

/// The few fields of a Service or an EndpointSlice that are indexed.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IndexedFields {
    metadata: Metadata,
    spec: Spec,
    address_type: String,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    labels: Option<Labels>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    selector: Option<Labels>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    node_name: Option<String>,
    target_ref: Option<TargetRef>,
    addresses: Vec<String>,
    conditions: EndpointConditions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TargetRef {
    name: String,
    uid: Option<String>,
}

/// Appends one selector term to a key of `services_by_selector`.
fn with_term(key: &str, (label, value): (&String, &String)) -> String {
    format!("{key}{label}={value}\0")
}

impl ClusterObjects {
    pub fn new(node: &str, objects: Objects) -> Self {
        let mut indexed = Self { node: node.into(), ..Self::default() };
        for (id, object) in objects {
            indexed.set(&id, Some(object));
        }
        indexed
    }

    pub fn all(&self) -> &Objects {
        &self.objects
    }

    pub fn get(&self, id: &Id) -> Option<&Object> {
        self.objects.get(id)
    }

    /// A pod of this node, or else of a neighbour.
    pub fn site_pod(&self, id: &Id) -> Option<&IndexedPod> {
        self.own_pods.get(id).or_else(|| self.neighbour_pods.get(id))
    }

    fn is_in_site(&self, node: &str) -> bool {
        node == self.node || self.members.contains_key(node)
    }

    pub fn endpoints_of(&self, pod: &Id) -> impl Iterator<Item = &EndpointRef> + use<'_> {
        self.endpoints_by_pod.get(pod)
    }

    /// Searches the sorted keys like a trie: a prefix is extended by one of the pod's labels only while some selector
    /// starts with the result. The namespace's other Services therefore cost nothing.
    pub fn services_selecting(&self, namespace: &str, labels: &Labels) -> Vec<&Id> {
        let mut found = Vec::new();
        let mut prefixes = vec![(format!("{namespace}\0"), 0)];
        while let Some((prefix, first_unused_label)) = prefixes.pop() {
            for (index, label) in labels.iter().enumerate().skip(first_unused_label) {
                let extended = with_term(&prefix, label);
                let next = self.services_by_selector.starting_at(extended.clone()).next();
                if next.is_some_and(|(key, _)| key.starts_with(&extended)) {
                    found.extend(self.services_by_selector.get(&extended));
                    prefixes.push((extended, index + 1));
                }
            }
        }
        found
    }

    pub fn set(&mut self, id: &Id, new: Option<Object>) {
        if id.is(&MEMBER) {
            self.set_member(id.name(), new.as_ref().map(Object::read));
        }
        if let Some(old) = self.objects.remove(id) {
            self.update_indexes(id, &old, false);
        }
        if let Some(new) = new {
            self.update_indexes(id, &new, true);
            self.objects.insert(id.clone(), new);
        }
    }

    /// The endpoints on a node are indexed only while it is in the site.
    fn set_member(&mut self, name: &str, member: Option<Member>) {
        let mut slices = Vec::new();
        if self.members.contains_key(name) != member.is_some() {
            let on_node = within(&self.objects, &ENDPOINT_SLICE, None).filter(|(_, slice)| slice.mentions_node(name));
            slices.extend(on_node.map(|(id, slice)| (id.clone(), slice.clone())));
        }
        slices.iter().for_each(|(id, slice)| self.update_indexes(id, slice, false));
        match member {
            Some(member) => self.members.insert(name.into(), member),
            None => self.members.remove(name),
        };
        slices.iter().for_each(|(id, slice)| self.update_indexes(id, slice, true));
    }

    fn update_indexes(&mut self, id: &Id, object: &Object, is_added: bool) {
        if id.is(&SERVICE) {
            self.index_service(id, object.read(), is_added);
        } else if id.is(&POD) && !is_added {
            self.own_pods.remove(id);
        } else if id.is(&POD) && object.mentions_node(&self.node) {
            let pod = IndexedPod::new(object);
            if pod.node == self.node {
                self.own_pods.insert(id.clone(), pod);
            }
        } else if id.is(&SITE_POD) && !is_added {
            self.neighbour_pods.remove(&Id::of(&POD, &id.key()));
        } else if id.is(&SITE_POD) {
            self.neighbour_pods.insert(Id::of(&POD, &id.key()), IndexedPod::new(object));
        } else if id.is(&ENDPOINT_SLICE) && object.node_names().any(|node| self.is_in_site(node)) {
            self.index_slice(id, object.read(), is_added);
        }
    }

    fn index_service(&mut self, id: &Id, service: IndexedFields, is_added: bool) {
        let Some(selector) = service.spec.selector.filter(|terms| !terms.is_empty()) else { return };
        let key = selector.iter().fold(format!("{}\0", id.namespace()), |key, term| with_term(&key, term));
        if is_added {
            self.services_by_selector.insert(key, id.clone());
        } else {
            self.services_by_selector.remove(&key, id);
        }
    }

    fn index_slice(&mut self, id: &Id, slice: IndexedFields, is_added: bool) {
        let service = slice.metadata.labels.unwrap_or_default().get(SERVICE_NAME_LABEL).cloned().unwrap_or_default();
        for endpoint in slice.endpoints.into_iter().flatten() {
            if endpoint.node_name.is_some_and(|node| !self.is_in_site(&node)) {
                continue;
            }
            let Some(target) = endpoint.target_ref else { continue };
            let pod = Id::new(&POD, id.namespace(), &target.name);
            let (service, address_type) = (service.clone(), slice.address_type.clone());
            let is_ready = ![endpoint.conditions.ready, endpoint.conditions.serving].contains(&Some(false));
            let address = endpoint.addresses.first().and_then(|address| address.parse().ok());
            let endpoint =
                EndpointRef { slice: id.clone(), service, address_type, pod_uid: target.uid, address, is_ready };
            if is_added {
                self.endpoints_by_pod.insert(pod, endpoint);
            } else {
                self.endpoints_by_pod.remove(&pod, &endpoint);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_service_index_agrees_with_a_scan() {
        let mut random = fastrand::Rng::with_seed(1);
        let labels = |random: &mut fastrand::Rng| -> Labels {
            let term =
                |random: &mut fastrand::Rng| (["a", "a-b", "b"][random.usize(..3)].into(), random.u8(..2).to_string());
            (0..random.usize(..4)).map(|_| term(random)).collect()
        };
        let (mut objects, mut selectors) = (ClusterObjects::new("n", Objects::new()), BTreeMap::new());
        for _ in 0..500 {
            let (namespace, name) = (["shop", "shop-2"][random.usize(..2)], random.u8(..20).to_string());
            let (id, selector) = (Id::new(&SERVICE, namespace, &name), labels(&mut random));
            objects
                .set(&id, Object::new(&SERVICE, json!({"metadata": {"name": name}, "spec": {"selector": selector}})));
            selectors.insert(id, selector);

            let of_pod = labels(&mut random);
            let selects =
                |terms: &Labels| !terms.is_empty() && terms.iter().all(|(key, value)| of_pod.get(key) == Some(value));
            let scanned = selectors.iter().filter(|(id, terms)| id.namespace() == "shop" && selects(terms));
            let mut found = objects.services_selecting("shop", &of_pod);
            found.sort();
            assert_eq!(found, scanned.map(|(id, _)| id).collect::<Vec<_>>());
        }
    }
}
