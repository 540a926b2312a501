//! The addresses and ports that a binding's `spec.source` stands for, before any name or provider is considered.

use std::{collections::HashMap, net::IpAddr};

use super::{
    fixed,
    hash_ring::HashRing,
    members::{Members, Pods},
    nodes::{NodeGroup, NodeSelection},
    services::{ServiceIndex, SourceKey, SourceKind, chosen_addresses, source_key},
};
use crate::{
    api::{AdmittedSize, DnsBindingSpec, ServiceAddresses, WhenNoneReady, reasons::dns::DnsReason},
    dns::{
        budget,
        name::{self, Name},
        records::{ProviderError, Value},
        views::{EndpointSlice, Exposure, Service},
    },
    k8s::key::ObjectKey,
};

/// The error for a source whose Service or EndpointSlice is cached only as a stub.
pub fn stub_error() -> ProviderError {
    ProviderError::new(
        DnsReason::LimitExceeded,
        budget::exceeded_message("Services, EndpointSlices, Ingresses or Gateways"),
    )
}

pub struct Source<'a> {
    targets: Targets<'a>,
    pub ports: Vec<Port>,
    /// No matching node is Ready, so all of them are published.
    pub publishes_unready_nodes: bool,
    /// For a binding that exceeds a limit: the most addresses of each family that a plain name gets.
    admitted_addresses: Option<usize>,
}

enum Targets<'a> {
    Addresses(HashRing),
    /// A host name, or the values of `records`.
    Values(Vec<Value>),
    /// `pods` is filled only if the spec has a template.
    Endpoints {
        all: HashRing,
        pods: Pods,
    },
    Nodes {
        group: &'a NodeGroup,
        ready_only: bool,
        /// Narrows the group to these sorted nodes, as `externalTrafficPolicy: Local` does.
        only: Option<Vec<&'a str>>,
    },
}

/// A port as clients reach it.
pub struct Port {
    /// May be empty for the only port of a Service.
    pub name: String,
    pub protocol: String,
    pub number: u16,
}

impl<'a> Source<'a> {
    /// `group` has the nodes that the spec selects. It is `None` if the source has none, or the selection is invalid.
    pub fn new(
        services: &'a ServiceIndex,
        binding: &ObjectKey,
        spec: &DnsBindingSpec,
        group: Option<&'a NodeGroup>,
    ) -> Result<Self, ProviderError> {
        let invalid = |message| ProviderError::new(DnsReason::Invalid, message);
        if let Some(targets) = &spec.source.targets {
            return Ok(Self::fixed(&fixed::parse_targets(targets).map_err(invalid)?));
        }
        if let Some(records) = &spec.source.records {
            return Ok(Self::with_targets(Targets::Values(fixed::parse_records(records).map_err(invalid)?)));
        }
        let selected_nodes = || {
            group.ok_or_else(|| {
                let cause = NodeSelection::of(&spec.source).and_then(Result::err);
                invalid(format!("The source cannot be used: {}.", cause.as_deref().unwrap_or("it is empty; set it")))
            })
        };
        if let Some(key) = source_key(binding, spec) {
            let SourceKey { kind, object } = &key;
            let Some(service) = services.get(&key) else {
                let message =
                    format!("The {kind:?} {object} does not exist. Create it, or fix the name in spec.source.");
                return Err(ProviderError::new(DnsReason::SourceNotFound, message));
            };
            return match kind {
                SourceKind::Service => {
                    Self::service(service, &services.slices(&key).collect::<Vec<_>>(), selected_nodes()?, spec)
                }
                SourceKind::Ingress | SourceKind::Gateway => Self::fixed_exposure(*kind, &service.exposure),
            };
        }
        let group = selected_nodes()?;
        if let Some(node) = group.selection.node_name()
            && group.members.is_empty()
        {
            let message = format!("The node {node} does not exist. Fix the alias.");
            return Err(ProviderError::new(DnsReason::SourceNotFound, message));
        }
        Ok(Self::nodes(group, spec.source.nodes.as_ref().is_some_and(|nodes| nodes.ready_only), None, spec))
    }

    fn with_targets(targets: Targets<'a>) -> Self {
        Self { targets, ports: Vec::new(), publishes_unready_nodes: false, admitted_addresses: None }
    }

    fn fixed(values: &[Value]) -> Self {
        Self::with_targets(match values {
            [Value::Host(_)] => Targets::Values(values.to_vec()),
            _ => Targets::Addresses(values.iter().filter_map(Value::address).collect()),
        })
    }

    fn fixed_exposure(kind: SourceKind, exposure: &Exposure) -> Result<Self, ProviderError> {
        let Exposure::Fixed(values) = exposure else { return Err(stub_error()) };
        if values.is_empty() {
            let message = format!("The {kind:?} has no address yet. Check that its load balancer is being created.");
            return Err(ProviderError::new(DnsReason::SourceNotFound, message));
        }
        Ok(Self::fixed(values))
    }

    /// With `nodes`, each endpoint stands for the addresses of its node.
    fn endpoints(slices: &[&EndpointSlice], nodes: Option<&NodeGroup>, spec: &DnsBindingSpec) -> Self {
        let of_node = |group: &NodeGroup, node: Option<&str>| -> Vec<IpAddr> {
            node.and_then(|node| group.members.get(node)).map(|member| member.addresses.clone()).unwrap_or_default()
        };
        let all = match nodes {
            Some(group) => {
                slices.iter().flat_map(|slice| &slice.nodes).flat_map(|node| of_node(group, Some(node))).collect()
            }
            None => slices.iter().flat_map(|slice| &slice.addresses).copied().collect(),
        };
        let mut pods = Pods::new();
        if spec.names.iter().any(|spec_name| name::is_template(spec_name)) {
            for member in slices.iter().flat_map(|slice| &slice.members) {
                let pod = pods.entry(member.name.clone()).or_default();
                pod.has_hostname |= member.has_hostname;
                match nodes {
                    Some(group) => pod.addresses.extend(of_node(group, member.node.as_deref())),
                    None => pod.addresses.push(member.address),
                }
            }
        }
        Self::with_targets(Targets::Endpoints { all, pods })
    }

    fn nodes(group: &'a NodeGroup, ready_only: bool, only: Option<Vec<&'a str>>, spec: &DnsBindingSpec) -> Self {
        if !(ready_only && group.none_ready() && spec.when_none_ready == WhenNoneReady::PublishAll) {
            return Self::with_targets(Targets::Nodes { group, ready_only, only });
        }
        // When the control plane loses sight of the nodes it marks their pods unready too, so no endpoint is left.
        let only = only.filter(|nodes| !nodes.is_empty());
        Self { publishes_unready_nodes: true, ..Self::with_targets(Targets::Nodes { group, ready_only: false, only }) }
    }

    fn service(
        service: &Service,
        slices: &[&'a EndpointSlice],
        group: &'a NodeGroup,
        spec: &DnsBindingSpec,
    ) -> Result<Self, ProviderError> {
        let source = match (&service.exposure, chosen_addresses(spec)) {
            (Exposure::Stub, _) => return Err(stub_error()),
            (_, Some(ServiceAddresses::ExternalIPs)) => Self::fixed(&service.external_ips),
            (_, Some(ServiceAddresses::EndpointNodes)) => Self::endpoints(slices, Some(group), spec),
            (_, Some(ServiceAddresses::Endpoints)) | (Exposure::Headless, None) => Self::endpoints(slices, None, spec),
            (Exposure::Fixed(_), None) => Self::fixed_exposure(SourceKind::Service, &service.exposure)?,
            (Exposure::NodePort { local: false }, None) => Self::nodes(group, true, None, spec),
            (Exposure::NodePort { local: true }, None) => {
                let mut nodes: Vec<_> = slices.iter().flat_map(|slice| &slice.nodes).map(|node| &**node).collect();
                nodes.sort_unstable();
                nodes.dedup();
                Self::nodes(group, true, Some(nodes), spec)
            }
        };
        let mut endpoint_ports = HashMap::new();
        for (name, number) in slices.iter().flat_map(|slice| &slice.ports) {
            endpoint_ports.entry(name).or_insert(*number);
        }
        let ports = service.ports.iter().map(|port| {
            let number = match source.targets {
                Targets::Nodes { .. } => port.node_port,
                Targets::Endpoints { .. } => endpoint_ports.get(&port.name).copied(),
                Targets::Addresses(_) | Targets::Values(_) => None,
            };
            Port { name: port.name.clone(), protocol: port.protocol.clone(), number: number.unwrap_or(port.number) }
        });
        let ports = ports.collect();
        Ok(Self { ports, ..source })
    }

    /// `None` unless the values are the addresses of nodes.
    pub fn node_group(&self) -> Option<&'a NodeGroup> {
        if let Targets::Nodes { group, .. } = self.targets { Some(group) } else { None }
    }

    /// `None` if the source cannot fill in a template.
    pub fn members(&self) -> Option<Members<'_>> {
        match &self.targets {
            Targets::Nodes { group, .. } => Some(Members::Nodes(group)),
            Targets::Endpoints { pods, .. } => Some(Members::Pods(pods)),
            Targets::Addresses(_) | Targets::Values(_) => None,
        }
    }

    /// The bytes of the values that no limit on addresses applies to.
    pub fn fixed_bytes(&self) -> usize {
        if let Targets::Values(values) = &self.targets { values.iter().map(Value::bytes).sum() } else { 0 }
    }

    /// The most IPv4 and IPv6 values that the source can have, whichever nodes are Ready.
    pub fn max_values_by_family(&self) -> [usize; 2] {
        match &self.targets {
            Targets::Values(values) => [values.len(), 0],
            Targets::Addresses(ring) | Targets::Endpoints { all: ring, .. } => ring.len_by_family(),
            Targets::Nodes { group, .. } => group.all_addresses.len_by_family(),
        }
    }

    /// Leaves out what the source has gained since `size` was admitted.
    pub fn limit_to(&mut self, size: AdmittedSize, max_addresses: u32) {
        self.ports.truncate(size.ports as usize);
        self.admitted_addresses = Some(size.addresses as usize);
        // Below the cap every node's address was published, and a newer node must not displace any of them.
        if let Targets::Nodes { group, only, .. } = &mut self.targets
            && size.addresses < max_addresses
        {
            let oldest = group.oldest_within(size.nodes as usize, size.addresses as usize);
            let mut oldest: Vec<&str> = oldest.into_iter().map(|node| &**node).collect();
            if let Some(only) = only {
                oldest.retain(|node| only.binary_search(node).is_ok());
            }
            oldest.sort_unstable();
            *only = Some(oldest);
        }
    }

    /// The values for `name`, from one member or from all, and whether `limit` has left any out.
    pub fn values(&self, name: &Name, node: Option<&str>, limit: usize) -> (Vec<Value>, bool) {
        let limit = match (node, self.admitted_addresses) {
            (None, Some(admitted)) => limit.min(admitted),
            _ => limit,
        };
        let (addresses, is_capped) = match &self.targets {
            Targets::Values(values) => return (values.clone(), false),
            Targets::Addresses(ring) => ring.subset(name, limit),
            Targets::Endpoints { all, pods } => match node.and_then(|member| pods.get(member)) {
                Some(pod) => pod.addresses.iter().copied().collect::<HashRing>().subset(name, limit),
                None => all.subset(name, limit),
            },
            Targets::Nodes { group, ready_only, only } => {
                let addresses_of = |nodes: &[&str]| {
                    let members = nodes.iter().filter_map(|node| group.members.get(*node));
                    let published = members.filter(|member| member.ready || !ready_only);
                    let ring: HashRing = published.flat_map(|member| member.addresses.iter().copied()).collect();
                    ring.subset(name, limit)
                };
                match (node, only) {
                    (Some(node), Some(only)) if only.binary_search(&node).is_err() => (Vec::new(), false),
                    (Some(node), _) => addresses_of(&[node]),
                    (None, Some(only)) => addresses_of(only),
                    (None, None) if *ready_only => group.ready_addresses.subset(name, limit),
                    (None, None) => group.all_addresses.subset(name, limit),
                }
            }
        };
        (addresses.into_iter().map(Value::Address).collect(), is_capped)
    }
}
