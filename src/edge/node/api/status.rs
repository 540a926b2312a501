//! What the daemon tells `moorline edge enable` and `moorline edge check` about itself and the node's pods.

use std::{collections::BTreeSet, sync::atomic::Ordering};

use k8s_openapi::api::core::v1::Service;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    edge::{
        node::{Node, images::images_of, objects::own_pods, tokens::TokenKey},
        object::{Id, elements, is_finished, text},
        references,
    },
    k8s::{key::ObjectKey, kind::SERVICE, view},
};

pub const PATH: &str = "/moorline/v1/status";

/// A command may be of another release than the daemon, so fields may only be added.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonStatus {
    pub node: String,
    pub has_copy: bool,
    pub is_in_sync: bool,
    /// The hub's last answer was that no EdgeSync selects the node.
    pub is_unselected: bool,
    /// Why the daemon has no copy yet, or what else fails at the moment.
    pub cause: Option<String>,
    /// The messages of the Node's condition `MoorlineEdgeProblem`.
    pub problems: Vec<String>,
    pub kubelet_heartbeats: u64,
    /// In Unix seconds. `None` for a node that has a token.
    pub certificate_expiry: Option<i64>,
    pub has_agent: bool,
    /// The address of the Service `kube-system/edge-dns`.
    pub edge_dns: Option<String>,
    pub pods: Vec<PodStatus>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    /// `<namespace>/<name>`.
    pub name: String,
    pub images: BTreeSet<String>,
    pub is_host_network: bool,
    pub is_reader: bool,
    /// Why the kubelet could not start it offline, apart from its images.
    pub obstacles: Vec<String>,
}

pub fn edge_dns_service() -> ObjectKey {
    ObjectKey::new("kube-system", "edge-dns")
}

/// Whether a pod mounts `reader.kubeconfig`, as the node's kube-proxy and CoreDNS do.
pub fn is_reader(pod: &Value) -> bool {
    elements(&pod["spec"]["volumes"]).any(|volume| text(&volume["hostPath"]["path"]).ends_with("reader.kubeconfig"))
}

pub fn gather(node: &Node) -> DaemonStatus {
    let pods: Vec<_> =
        node.store.with_objects(|objects| own_pods(objects, &node.name).map(|(id, pod)| (id.clone(), pod)).collect());
    let pods =
        pods.iter().filter(|(_, pod)| !is_finished(&pod["status"]) && pod["metadata"]["deletionTimestamp"].is_null());
    let edge_dns =
        node.store.view().get(&Id::of(&SERVICE, &edge_dns_service())).map(|served| served.object.read::<Service>());
    DaemonStatus {
        edge_dns: edge_dns.and_then(|service| service.spec?.cluster_ip),
        node: node.name.clone(),
        has_copy: node.store.has_copy(),
        is_in_sync: *node.in_sync.borrow(),
        is_unselected: node.hub.has_refused_as_unselected.load(Ordering::Relaxed),
        cause: node.health.first_problem_or_wait(),
        problems: node.report.problems(),
        kubelet_heartbeats: node.kubelet.heartbeats.load(Ordering::Relaxed),
        certificate_expiry: node.auth.credential.borrow().certified_node().map(|(_, validity)| validity.end),
        has_agent: node.served_node::<view::Node>().has_agent_condition,
        pods: pods.map(|(id, pod)| pod_status(node, id, pod)).collect(),
    }
}

fn pod_status(node: &Node, id: &Id, pod: &Value) -> PodStatus {
    let mut obstacles = Vec::new();
    if TokenKey::needed_by(pod).iter().any(|key| node.tokens.get(key).is_none()) {
        obstacles.push("its service account token has not been fetched yet".into());
    }
    for id in references::required_by_pod(pod) {
        let view = node.store.view();
        if view.damaged.contains(&id) {
            obstacles.push(format!("the file of {id} is damaged"));
        } else if view.get(&id).is_none() {
            obstacles.push(format!("the copy lacks {id}"));
        }
    }
    let mut sources = elements(&pod["spec"]["volumes"]).flat_map(|volume| elements(&volume["projected"]["sources"]));
    if sources.any(|source| source["podCertificate"].is_object()) {
        obstacles.push("only the cluster can sign the certificate of its podCertificate volume".into());
    }
    PodStatus {
        name: id.key().to_string(),
        images: images_of(pod),
        is_host_network: pod["spec"]["hostNetwork"] == true,
        is_reader: is_reader(pod),
        obstacles,
    }
}
