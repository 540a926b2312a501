//! What the sources read of Services, EndpointSlices and Namespaces.

use std::{net::IpAddr, sync::Arc};

use k8s_openapi::api::{
    core::v1::{ServiceSpec, ServiceStatus},
    discovery::v1::{Endpoint, EndpointPort},
};
use serde::Deserialize;

use super::{
    budget::{Weigh, text_bytes},
    records::Value,
};
use crate::k8s::{selector::Labels, view::Meta};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawService")]
pub struct Service {
    pub exposure: Exposure,
    pub ports: Vec<Port>,
}

/// Where clients reach a Service.
#[derive(Clone, Debug, PartialEq)]
pub enum Exposure {
    NodePort {
        local: bool,
    },
    Headless,
    /// Its load balancer, its cluster IPs or its external name.
    At(Vec<Value>),
    /// The Service was too large to be cached.
    Unread,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    /// In lower case.
    pub protocol: String,
    pub number: u16,
    pub node_port: Option<u16>,
}

#[derive(Deserialize)]
struct RawService {
    #[serde(default)]
    spec: ServiceSpec,
    #[serde(default)]
    status: ServiceStatus,
}

/// A name holds addresses or one host name, never both, so addresses win.
pub fn targets(texts: impl IntoIterator<Item = String>) -> Vec<Value> {
    let mut values: Vec<_> = texts.into_iter().filter_map(|text| Value::target(&text).ok()).collect();
    values.sort_unstable();
    values.truncate(values.partition_point(|value| matches!(value, Value::Address(_))).max(1));
    values.shrink_to_fit();
    values
}

impl From<RawService> for Service {
    fn from(RawService { spec, status }: RawService) -> Self {
        let balancers = status.load_balancer.and_then(|balancer| balancer.ingress).into_iter().flatten();
        let exposure = match spec.type_.as_deref() {
            Some("NodePort") => Exposure::NodePort { local: spec.external_traffic_policy.as_deref() == Some("Local") },
            Some("LoadBalancer") => Exposure::At(targets(balancers.filter_map(|entry| entry.ip.or(entry.hostname)))),
            Some("ExternalName") => Exposure::At(targets(spec.external_name)),
            _ if spec.cluster_ip.as_deref() == Some("None") => Exposure::Headless,
            _ => Exposure::At(targets(spec.cluster_ips.unwrap_or_default())),
        };
        let ports = spec.ports.into_iter().flatten().map(|port| Port {
            name: port.name.unwrap_or_default(),
            protocol: port.protocol.as_deref().unwrap_or("tcp").to_ascii_lowercase(),
            number: port.port.try_into().unwrap_or_default(),
            node_port: port.node_port.and_then(|number| number.try_into().ok()),
        });
        // A copy does not keep the room of the list that it was made from.
        Self { exposure, ports: ports.collect::<Vec<_>>().clone() }
    }
}

impl Weigh for Service {
    fn bytes(&self) -> usize {
        let values = if let Exposure::At(values) = &self.exposure { size_of_val(&values[..]) } else { 0 };
        values + text_bytes(self.ports.iter().flat_map(|port| [&port.name, &port.protocol]))
    }

    fn make_stub(&mut self) {
        *self = Self { exposure: Exposure::Unread, ports: Vec::new() };
    }
}

/// The ready endpoints of an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawSlice")]
pub struct Slice {
    pub service: Arc<str>,
    pub addresses: Vec<IpAddr>,
    pub nodes: Vec<Box<str>>,
    /// By the name of the Service's port.
    pub ports: Vec<(String, u16)>,
    /// It was too large to be cached.
    pub unread: bool,
}

impl Weigh for Slice {
    fn bytes(&self) -> usize {
        size_of_val(&self.addresses[..]) + text_bytes(&self.nodes) + text_bytes(self.ports.iter().map(|(name, _)| name))
    }

    fn make_stub(&mut self) {
        (self.addresses, self.nodes, self.ports) = Default::default();
        self.unread = true;
    }
}

#[derive(Deserialize)]
struct RawSlice {
    metadata: Meta,
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<EndpointPort>>,
}

impl From<RawSlice> for Slice {
    fn from(RawSlice { metadata, endpoints, ports }: RawSlice) -> Self {
        let mut ready = endpoints.unwrap_or_default();
        ready.retain(|endpoint| endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false));
        let numbered = |port: EndpointPort| Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?));
        let slice = Self {
            service: metadata.labels.get("kubernetes.io/service-name").map_or("", String::as_str).into(),
            addresses: ready.iter().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok()).collect(),
            nodes: ready.into_iter().filter_map(|endpoint| endpoint.node_name).map(Into::into).collect(),
            ports: ports.into_iter().flatten().filter_map(numbered).collect(),
            unread: false,
        };
        // A copy does not keep the room of the endpoints that its lists were made from.
        slice.clone()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Namespace {
    pub metadata: Labelled,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Labelled {
    #[serde(default)]
    pub labels: Labels,
}
