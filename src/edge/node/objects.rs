//! The objects as the cluster has them, with indexes from each of this node's pods to its Services and endpoints.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};

use super::store::disk::Objects;
use crate::{
    edge::{
        item::SERVICE_NAME_LABEL,
        object::{Id, Object},
    },
    k8s::{
        kind::{ENDPOINT_SLICE, POD, SERVICE},
        selector::Labels,
    },
    util::multimap::MultiMap,
};

pub struct Contents {
    pub node: String,
    objects: Objects,
    own_pods: BTreeMap<Id, OwnPod>,
    /// By their namespace and their selector's terms in order, each ended by a NUL.
    services: MultiMap<String, Id>,
    /// By pod.
    listings: MultiMap<Id, Listing>,
}

pub struct OwnPod {
    pub uid: String,
    pub is_terminating: bool,
}

/// An endpoint that the cluster has for one of this node's pods.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Listing {
    pub slice: Id,
    pub service: String,
    pub address_type: String,
    pub pod_uid: Option<String>,
}

/// The few fields of a Pod, a Service or an EndpointSlice that are indexed.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Indexed {
    metadata: Metadata,
    spec: Spec,
    address_type: String,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    labels: Option<Labels>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    selector: Option<Labels>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    node_name: Option<String>,
    target_ref: Option<Target>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    name: String,
    uid: Option<String>,
}

fn with_term(key: &str, (label, value): (&String, &String)) -> String {
    format!("{key}{label}={value}\0")
}

impl Contents {
    pub fn new(node: &str, objects: Objects) -> Self {
        let (own_pods, services, listings) = Default::default();
        let mut contents = Self { node: node.into(), objects: Objects::new(), own_pods, services, listings };
        objects.into_iter().for_each(|(id, object)| contents.set(&id, Some(object)));
        contents
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn own_pod(&self, id: &Id) -> Option<&OwnPod> {
        self.own_pods.get(id)
    }

    pub fn listings(&self, pod: &Id) -> impl Iterator<Item = &Listing> + use<'_> {
        self.listings.get(pod)
    }

    /// It follows only the selectors that match so far, so the other Services of the namespace cost nothing.
    pub fn services_selecting(&self, namespace: &str, labels: &Labels) -> Vec<&Id> {
        let (mut found, mut open) = (Vec::new(), vec![(format!("{namespace}\0"), 0)]);
        while let Some((key, first_unused)) = open.pop() {
            for (index, label) in labels.iter().enumerate().skip(first_unused) {
                let longer = with_term(&key, label);
                if self.services.starting_at(longer.clone()).next().is_some_and(|(next, _)| next.starts_with(&longer)) {
                    found.extend(self.services.get(&longer));
                    open.push((longer, index + 1));
                }
            }
        }
        found
    }

    pub fn set(&mut self, id: &Id, new: Option<Object>) {
        if let Some(old) = self.objects.remove(id) {
            self.index(id, &old, false);
        }
        if let Some(new) = new {
            self.index(id, &new, true);
            self.objects.insert(id.clone(), new);
        }
    }

    fn index(&mut self, id: &Id, object: &Object, is_added: bool) {
        if id.is(&SERVICE) {
            let Some(selector) = object.read::<Indexed>().spec.selector.filter(|terms| !terms.is_empty()) else {
                return;
            };
            let key = selector.iter().fold(format!("{}\0", id.namespace()), |key, term| with_term(&key, term));
            if is_added { self.services.insert(key, id.clone()) } else { self.services.remove(&key, id) }
        } else if id.is(&POD) && !is_added {
            self.own_pods.remove(id);
        } else if id.is(&POD) && object.mentions_node(&self.node) {
            let Indexed { metadata, spec, .. } = object.read();
            if spec.node_name == self.node {
                let is_terminating = metadata.deletion_timestamp.is_some();
                self.own_pods.insert(id.clone(), OwnPod { uid: metadata.uid, is_terminating });
            }
        } else if id.is(&ENDPOINT_SLICE) && object.mentions_node(&self.node) {
            let Indexed { metadata, address_type, endpoints, .. } = object.read();
            let service =
                metadata.labels.and_then(|labels| labels.get(SERVICE_NAME_LABEL).cloned()).unwrap_or_default();
            for endpoint in endpoints.into_iter().flatten() {
                let is_elsewhere = endpoint.node_name.is_some_and(|node| node != self.node);
                let Some(target) = endpoint.target_ref.filter(|_| !is_elsewhere) else { continue };
                let pod = Id::new(&POD, id.namespace(), &target.name);
                let (service, address_type) = (service.clone(), address_type.clone());
                let listing = Listing { slice: id.clone(), service, address_type, pod_uid: target.uid };
                if is_added { self.listings.insert(pod, listing) } else { self.listings.remove(&pod, &listing) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_index_finds_the_services_that_a_scan_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let labels = |random: &mut fastrand::Rng| -> Labels {
            let term =
                |random: &mut fastrand::Rng| (["a", "a-b", "b"][random.usize(..3)].into(), random.u8(..2).to_string());
            (0..random.usize(..4)).map(|_| term(random)).collect()
        };
        let (mut contents, mut selectors) = (Contents::new("n", Objects::new()), BTreeMap::new());
        for _ in 0..500 {
            let (namespace, name) = (["shop", "shop-2"][random.usize(..2)], random.u8(..20).to_string());
            let (id, selector) = (Id::new(&SERVICE, namespace, &name), labels(&mut random));
            contents
                .set(&id, Object::new(&SERVICE, json!({"metadata": {"name": name}, "spec": {"selector": selector}})));
            selectors.insert(id, selector);

            let of_pod = labels(&mut random);
            let selects =
                |terms: &Labels| !terms.is_empty() && terms.iter().all(|(key, value)| of_pod.get(key) == Some(value));
            let scanned = selectors.iter().filter(|(id, terms)| id.namespace() == "shop" && selects(terms));
            let mut found = contents.services_selecting("shop", &of_pod);
            found.sort();
            assert_eq!(found, scanned.map(|(id, _)| id).collect::<Vec<_>>());
        }
    }
}
