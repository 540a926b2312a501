//! What a node's copy holds about its site. These kinds have no description, so the local API does not serve them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::object::{Id, Object, is_finished, keep_fields, text};
use crate::{
    k8s::{key::ObjectKey, kind::Kind, view},
    wellknown::site::Announcement,
};

/// One node of the site. A node's copy includes the node itself.
pub static MEMBER: Kind = Kind::new("edge.moorline.dev/v1", "SiteMember", "sitemembers");
/// A pod of another node of the site, reduced to what an endpoint is built from.
pub static SITE_POD: Kind = Kind::new("edge.moorline.dev/v1", "SitePod", "sitepods");

/// Each node keeps a connection to each of the others, so only this many nodes of a site are linked.
pub const MAX_LINKED_NODES: usize = 32;
const SCOPE_ANNOTATION: &str = "moorline.dev/scope";
/// A node reports its own addresses, and each neighbour dials them.
const MAX_ADDRESSES: usize = 4;

/// Whether edge nodes use only their own site's endpoints of this Service.
pub fn is_site_local(service: &Value) -> bool {
    text(&service["metadata"]["annotations"][SCOPE_ANNOTATION]).trim().eq_ignore_ascii_case("site")
}

/// The field names are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    pub addresses: Vec<IpAddr>,
    pub subnets: Vec<IpNet>,
    /// Whether the cluster calls the Node Ready.
    pub ready: bool,
    /// `None` for a node of release 0.1, and for one that has only just joined the site.
    pub link: Option<Announcement>,
}

impl Member {
    pub fn of(node: &view::Node) -> Self {
        let addresses = if node.internal_ips.is_empty() { &node.external_ips } else { &node.internal_ips };
        Self {
            addresses: addresses.iter().copied().take(MAX_ADDRESSES).collect(),
            subnets: node.pod_cidrs.clone(),
            ready: node.ready,
            link: node.site_announcement.as_deref().cloned(),
        }
    }

    pub fn object(&self, node: &str) -> Option<(Id, Object)> {
        Object::internal(&MEMBER, &ObjectKey::global(node), self)
    }

    /// Whether a pod of this node can have this address.
    pub fn owns(&self, address: &IpAddr, is_host_network: bool) -> bool {
        if is_host_network {
            self.addresses.contains(address)
        } else {
            self.subnets.iter().any(|subnet| subnet.contains(address))
        }
    }
}

/// Reduces a pod to a [`SITE_POD`]. It has no status, so it is rarely sent again. `None` if the pod has finished.
pub fn site_pod(mut pod: Value) -> Option<Value> {
    if is_finished(&pod["status"]) {
        return None;
    }
    keep_fields(&mut pod, &["metadata", "spec"]);
    keep_fields(pod.get_mut("metadata")?, &["name", "namespace", "uid", "labels", "deletionTimestamp"]);
    let spec = pod.get_mut("spec")?;
    keep_fields(spec, &["nodeName", "hostname", "subdomain", "hostNetwork", "containers", "initContainers"]);
    for list in ["containers", "initContainers"] {
        let containers = spec.get_mut(list).and_then(Value::as_array_mut);
        containers.into_iter().flatten().for_each(|container| keep_fields(container, &["ports"]));
    }
    Some(pod)
}
