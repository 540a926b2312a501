//! What the DNS component caches of DnsBindings, Services, EndpointSlices and Namespaces.

use std::{net::IpAddr, sync::Arc};

use k8s_openapi::api::{
    core::{
        v1 as corev1,
        v1::{ServiceSpec, ServiceStatus},
    },
    discovery::v1::{Endpoint, EndpointPort},
};
use serde::Deserialize;

use super::{
    budget::{Budgeted, text_bytes},
    records::Value,
};
use crate::{
    api::{DnsBindingSpec, DnsBindingStatus},
    k8s::{
        cache::ViewOf,
        selector::Labels,
        view::{Custom, Meta},
    },
};

/// A DnsBinding whose spec may have been left out of the cache.
pub type CachedBinding = Custom<CachedSpec, DnsBindingStatus>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "DnsBindingSpec")]
#[allow(clippy::large_enum_variant, reason = "nearly every spec is cached in full")]
pub enum CachedSpec {
    Full(DnsBindingSpec),
    /// The spec did not fit the namespace's memory budget.
    Stub,
}

impl From<DnsBindingSpec> for CachedSpec {
    fn from(spec: DnsBindingSpec) -> Self {
        Self::Full(spec)
    }
}

impl CachedBinding {
    /// `None` if the spec is a stub, or could not be parsed.
    pub fn readable_spec(&self) -> Option<&DnsBindingSpec> {
        if let Ok(CachedSpec::Full(spec)) = &self.spec { Some(spec) } else { None }
    }

    pub fn is_stub(&self) -> bool {
        matches!(self.spec, Ok(CachedSpec::Stub))
    }
}

/// An estimate of the memory that a spec takes.
pub fn spec_bytes(spec: &DnsBindingSpec) -> usize {
    let source = &spec.source;
    let mut bytes = text_bytes(spec.names.iter().chain(&spec.tags).chain(source.targets.iter().flatten()));
    let nodes_selector = source.nodes.as_ref().and_then(|nodes| nodes.selector.as_ref());
    let service_selector = source.service.as_ref().and_then(|service| service.node_selector.as_ref());
    if let Some(selector) = nodes_selector.or(service_selector) {
        bytes += text_bytes(selector.match_labels.iter().flatten().flat_map(|(key, value)| [key, value]));
        for expression in selector.match_expressions.iter().flatten() {
            bytes += text_bytes(expression.values.iter().flatten().chain([&expression.key]));
        }
    }
    bytes
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawService")]
pub struct Service {
    pub exposure: Exposure,
    pub ports: Vec<Port>,
}

/// Where clients reach a Service.
#[derive(Clone, Debug, PartialEq)]
pub enum Exposure {
    /// On the nodes. `local` stands for `externalTrafficPolicy: Local`.
    NodePort { local: bool },
    /// At the addresses of its endpoints.
    Headless,
    /// At its load balancer, its cluster IPs or its external name.
    Fixed(Vec<Value>),
    /// Unknown, because the Service did not fit the namespace's memory budget.
    Stub,
}

impl Exposure {
    /// Whether the addresses depend on the Service's EndpointSlices.
    pub fn uses_endpoints(&self) -> bool {
        matches!(self, Self::Headless | Self::NodePort { local: true })
    }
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

/// Parses addresses and host names, and skips what is neither. A DNS name holds either addresses or one CNAME, so
/// this returns all the addresses if there are any, and otherwise the first host name in alphabetical order.
pub fn parse_targets(texts: impl IntoIterator<Item = String>) -> Vec<Value> {
    let mut values: Vec<_> = texts.into_iter().filter_map(|text| Value::target(&text).ok()).collect();
    values.sort_unstable();
    let address_count = values.partition_point(|value| matches!(value, Value::Address(_)));
    values.truncate(address_count.max(1));
    values.shrink_to_fit();
    values
}

impl From<RawService> for Service {
    fn from(RawService { spec, status }: RawService) -> Self {
        let ingress = status.load_balancer.and_then(|balancer| balancer.ingress).into_iter().flatten();
        let load_balancers = ingress.filter_map(|entry| entry.ip.or(entry.hostname));
        let exposure = match spec.type_.as_deref() {
            Some("NodePort") => Exposure::NodePort { local: spec.external_traffic_policy.as_deref() == Some("Local") },
            Some("LoadBalancer") => Exposure::Fixed(parse_targets(load_balancers)),
            Some("ExternalName") => Exposure::Fixed(parse_targets(spec.external_name)),
            _ if spec.cluster_ip.as_deref() == Some("None") => Exposure::Headless,
            _ => Exposure::Fixed(parse_targets(spec.cluster_ips.unwrap_or_default())),
        };
        let ports = spec.ports.into_iter().flatten().map(|port| Port {
            name: port.name.unwrap_or_default(),
            protocol: port.protocol.as_deref().unwrap_or("tcp").to_ascii_lowercase(),
            number: port.port.try_into().unwrap_or_default(),
            node_port: port.node_port.and_then(|number| number.try_into().ok()),
        });
        // `collect` reuses the larger allocation of the original list, and cloning frees that.
        Self { exposure, ports: ports.collect::<Vec<_>>().clone() }
    }
}

impl Budgeted for Service {
    fn bytes(&self) -> usize {
        let values = if let Exposure::Fixed(values) = &self.exposure { size_of_val(&values[..]) } else { 0 };
        values + text_bytes(self.ports.iter().flat_map(|port| [&port.name, &port.protocol]))
    }

    fn make_stub(&mut self) {
        *self = Self { exposure: Exposure::Stub, ports: Vec::new() };
    }
}

/// The ready endpoints of an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawSlice")]
pub struct EndpointSlice {
    pub service: Arc<str>,
    pub addresses: Vec<IpAddr>,
    pub nodes: Vec<Box<str>>,
    /// The name of each of the Service's ports, with its number on the endpoints.
    pub ports: Vec<(String, u16)>,
    /// The lists are empty because they did not fit the namespace's memory budget.
    pub is_stub: bool,
}

impl Budgeted for EndpointSlice {
    fn bytes(&self) -> usize {
        size_of_val(&self.addresses[..]) + text_bytes(&self.nodes) + text_bytes(self.ports.iter().map(|(name, _)| name))
    }

    fn make_stub(&mut self) {
        (self.addresses, self.nodes, self.ports) = Default::default();
        self.is_stub = true;
    }
}

#[derive(Deserialize)]
struct RawSlice {
    metadata: Meta,
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<EndpointPort>>,
}

impl From<RawSlice> for EndpointSlice {
    fn from(RawSlice { metadata, endpoints, ports }: RawSlice) -> Self {
        let mut ready = endpoints.unwrap_or_default();
        ready.retain(|endpoint| endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false));
        let name_and_number = |port: EndpointPort| Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?));
        let slice = Self {
            service: metadata.labels.get("kubernetes.io/service-name").map_or("", String::as_str).into(),
            addresses: ready.iter().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok()).collect(),
            nodes: ready.into_iter().filter_map(|endpoint| endpoint.node_name).map(Into::into).collect(),
            ports: ports.into_iter().flatten().filter_map(name_and_number).collect(),
            is_stub: false,
        };
        // `collect` reuses the larger allocations of the original lists, and cloning frees those.
        slice.clone()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Namespace {
    pub metadata: NamespaceMeta,
}

impl ViewOf<corev1::Namespace> for Namespace {}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct NamespaceMeta {
    #[serde(default)]
    pub labels: Labels,
}
