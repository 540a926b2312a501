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
    bytes += text_bytes(source.records.iter().flatten().flat_map(|records| &records.values));
    bytes += text_bytes(spec.skip_providers.iter().chain(spec.consul.iter().flat_map(|consul| consul.meta.values())));
    bytes += text_bytes(spec.consul.iter().flat_map(|consul| consul.meta.keys()));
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

/// A Service. An Ingress or a Gateway that is a binding's source is cached in the same way, as fixed targets.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawService")]
pub struct Service {
    pub exposure: Exposure,
    pub ports: Vec<Port>,
    pub external_ips: Box<[Value]>,
}

impl Service {
    pub fn at(targets: Vec<Value>) -> Self {
        Self { exposure: Exposure::Fixed(targets), ports: Vec::new(), external_ips: Box::default() }
    }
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

/// Whether a client on another machine could ever connect to an address that Kubernetes reports.
pub fn is_routable(address: &IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    };
    !(is_link_local || address.is_unspecified() || address.is_multicast())
}

/// Like [`parse_targets`], for what a controller has reported. It leaves out the addresses that no client can use.
pub fn reported_targets(texts: impl IntoIterator<Item = String>) -> Vec<Value> {
    parse_targets(texts.into_iter().filter(|text| text.trim().parse().ok().is_none_or(|ip| is_routable(&ip))))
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
            Some("LoadBalancer") => Exposure::Fixed(reported_targets(load_balancers)),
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
        let ports = ports.collect::<Vec<_>>().clone();
        Self { exposure, ports, external_ips: parse_targets(spec.external_ips.unwrap_or_default()).into() }
    }
}

impl Budgeted for Service {
    fn bytes(&self) -> usize {
        let values = if let Exposure::Fixed(values) = &self.exposure { size_of_val(&values[..]) } else { 0 };
        values
            + size_of_val(&*self.external_ips)
            + text_bytes(self.ports.iter().flat_map(|port| [&port.name, &port.protocol]))
    }

    fn make_stub(&mut self) {
        *self = Self { exposure: Exposure::Stub, ..Self::at(Vec::new()) };
    }
}

/// The ready endpoints of an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawSlice")]
pub struct EndpointSlice {
    pub service: Arc<str>,
    pub addresses: Vec<IpAddr>,
    pub nodes: Vec<Box<str>>,
    /// The endpoints that can have a DNS name of their own.
    pub members: Box<[SliceMember]>,
    /// The name of each of the Service's ports, with its number on the endpoints.
    pub ports: Vec<(String, u16)>,
    /// The lists are empty because they did not fit the namespace's memory budget.
    pub is_stub: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SliceMember {
    /// The endpoint's host name, or else its pod's name.
    pub name: Arc<str>,
    pub has_hostname: bool,
    pub address: IpAddr,
    pub node: Option<Box<str>>,
}

impl SliceMember {
    /// Only a headless Service's slices keep the names of pods, since all slices of the cluster are cached.
    fn of(endpoint: &Endpoint, is_headless: bool) -> Option<Self> {
        let pod = endpoint.target_ref.as_ref().filter(|_| is_headless).and_then(|target| target.name.as_deref());
        Some(Self {
            name: endpoint.hostname.as_deref().or(pod)?.into(),
            has_hostname: endpoint.hostname.is_some(),
            address: first_address(endpoint)?,
            node: endpoint.node_name.as_deref().map(Into::into),
        })
    }
}

fn first_address(endpoint: &Endpoint) -> Option<IpAddr> {
    endpoint.addresses.first()?.parse().ok()
}

impl Budgeted for EndpointSlice {
    fn bytes(&self) -> usize {
        let members =
            self.members.iter().flat_map(|member| [&*member.name, member.node.as_deref().unwrap_or_default()]);
        let texts = text_bytes(&self.nodes) + text_bytes(members) + text_bytes(self.ports.iter().map(|(name, _)| name));
        size_of_val(&self.addresses[..]) + texts
    }

    fn make_stub(&mut self) {
        (self.addresses, self.nodes, self.members, self.ports) = Default::default();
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
        let is_headless = metadata.labels.contains_key("service.kubernetes.io/headless");
        let slice = Self {
            members: ready.iter().filter_map(|endpoint| SliceMember::of(endpoint, is_headless)).collect(),
            service: metadata.labels.get("kubernetes.io/service-name").map_or("", String::as_str).into(),
            addresses: ready.iter().filter_map(first_address).collect(),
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
