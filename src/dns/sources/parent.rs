//! What is read of the objects for which bindings are made.

use std::fmt;

use k8s_openapi::api::networking::v1::{IngressSpec, IngressStatus};
use serde::Deserialize;

use crate::{
    dns::{
        budget::{Weigh, text_bytes},
        records::Value,
        views::targets,
    },
    k8s::{
        key::ObjectKey,
        kind,
        kind::Kind,
        selector::{Annotations, Labels},
        view::{Bare, Meta},
    },
};

pub const KOPS: &str = "dns.alpha.kubernetes.io/";
/// The first is that of external-dns from 0.22 on, and wins.
pub const EXTERNAL_DNS: [&str; 2] = ["external-dns.kubernetes.io/", "external-dns.alpha.kubernetes.io/"];

static INGRESS: Kind = Kind::new("networking.k8s.io/v1", "Ingress", "ingresses");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ParentKind {
    Service,
    Ingress,
    Pod,
    Node,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParentKey(pub ParentKind, pub ObjectKey);

impl fmt::Display for ParentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.0, self.1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parent {
    pub key: ObjectKey,
    pub uid: String,
    /// Only kops' and external-dns's.
    pub annotations: Annotations,
    pub shape: Shape,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Service {
        type_: String,
        cluster_ips: Vec<Value>,
        labels: Labels,
    },
    Ingress {
        hosts: Vec<String>,
        balancers: Vec<Value>,
    },
    Pod {
        host_network: bool,
        node: Option<String>,
        addresses: Vec<Value>,
    },
    Node,
    /// The object was too large to be cached.
    Unread,
}

impl Weigh for Parent {
    fn bytes(&self) -> usize {
        let of_map = |map: &Labels| text_bytes(map.iter().flat_map(|(key, value)| [key, value]));
        let shape = match &self.shape {
            Shape::Service { labels, .. } => of_map(labels),
            Shape::Ingress { hosts, balancers } => text_bytes(hosts) + size_of_val(&balancers[..]),
            Shape::Pod { .. } | Shape::Node | Shape::Unread => 0,
        };
        shape + of_map(&self.annotations)
    }

    fn make_stub(&mut self) {
        (self.annotations, self.shape) = (Annotations::default(), Shape::Unread);
    }
}

#[derive(Deserialize)]
struct Object<Spec, Status> {
    spec: Option<Spec>,
    status: Option<Status>,
}

fn parts<'a, Spec: Deserialize<'a> + Default, Status: Deserialize<'a> + Default>(
    json: &'a str,
) -> serde_json::Result<(Spec, Status)> {
    let Object::<Spec, Status> { spec, status } = serde_json::from_str(json)?;
    Ok((spec.unwrap_or_default(), status.unwrap_or_default()))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    host_network: bool,
    node_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Deserialize)]
struct PodIp {
    ip: String,
}

impl ParentKind {
    pub const ALL: [Self; 4] = [Self::Service, Self::Ingress, Self::Pod, Self::Node];

    pub fn kind(self) -> &'static Kind {
        match self {
            Self::Service => &kind::SERVICE,
            Self::Ingress => &INGRESS,
            Self::Pod => &kind::POD,
            Self::Node => &kind::NODE,
        }
    }

    /// `None` for an object that can ask for no binding.
    pub fn decode(self, json: &str) -> serde_json::Result<Option<Parent>> {
        // Most pods and nodes have no such annotation, and this is far cheaper than parsing them.
        if matches!(self, Self::Pod | Self::Node) && !json.contains(KOPS) {
            return Ok(None);
        }
        let Meta { key, uid, deleting, labels, mut annotations, .. } = serde_json::from_str::<Bare>(json)?.metadata;
        annotations.retain(|key, _| EXTERNAL_DNS.iter().chain([&KOPS]).any(|prefix| key.starts_with(prefix)));
        let shape = match self {
            Self::Node => Some(Shape::Node),
            Self::Service => {
                let (mut spec, _) = parts::<Spec, Status>(json)?;
                spec.cluster_ips.retain(|address| address != "None");
                (!annotations.is_empty() || spec.r#type == "NodePort").then(|| Shape::Service {
                    type_: spec.r#type,
                    cluster_ips: targets(spec.cluster_ips),
                    labels,
                })
            }
            Self::Pod => {
                let (Spec { host_network, node_name: node, .. }, status) = parts::<Spec, Status>(json)?;
                let addresses = targets(status.pod_ips.into_iter().map(|address| address.ip));
                (!matches!(&*status.phase, "Succeeded" | "Failed")).then_some(Shape::Pod {
                    host_network,
                    node,
                    addresses,
                })
            }
            Self::Ingress => {
                let (spec, status) = parts::<IngressSpec, IngressStatus>(json)?;
                let secured = spec.tls.into_iter().flatten().flat_map(|tls| tls.hosts.unwrap_or_default());
                let hosts = spec.rules.into_iter().flatten().filter_map(|rule| rule.host).chain(secured).collect();
                let entries = status.load_balancer.and_then(|balancer| balancer.ingress).into_iter().flatten();
                Some(Shape::Ingress {
                    hosts,
                    balancers: targets(entries.filter_map(|entry| entry.ip.or(entry.hostname))),
                })
            }
        };
        // A copy has none of the room of what was left out.
        Ok(shape.filter(|_| !deleting).map(|shape| Parent { key, uid, annotations, shape }.clone()))
    }
}
