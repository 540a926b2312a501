//! The addresses and ports that a binding's `spec.source` stands for, before any name or provider is considered.

use std::collections::HashMap;

use super::{
    hash_ring::HashRing,
    nodes::{NodeGroup, NodeSelection},
    services::{ServiceIndex, service_key},
};
use crate::{
    api::{AdmittedSize, DnsBindingSpec, WhenNoneReady, reasons::dns::DnsReason},
    dns::{
        budget,
        name::Name,
        records::{ProviderError, Value},
        views::{EndpointSlice, Exposure, Service},
    },
    k8s::key::ObjectKey,
};

/// The error for a source whose Service or EndpointSlice is cached only as a stub.
pub fn stub_error() -> ProviderError {
    ProviderError::new(DnsReason::LimitExceeded, budget::exceeded_message("Services or EndpointSlices"))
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
    Host(Name),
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
    /// `group` has the nodes that the spec selects. It is `None` for fixed targets, and if the selection is invalid.
    pub fn new(
        services: &'a ServiceIndex,
        binding: &ObjectKey,
        spec: &DnsBindingSpec,
        group: Option<&'a NodeGroup>,
    ) -> Result<Self, ProviderError> {
        if let Some(targets) = &spec.source.targets {
            let values = parse_fixed_targets(targets);
            return Ok(Self::fixed(&values.map_err(|message| ProviderError::new(DnsReason::Invalid, message))?));
        }
        let Some(group) = group else {
            let cause = NodeSelection::of(&spec.source).and_then(Result::err);
            let message = format!("The source cannot be used: {}.", cause.as_deref().unwrap_or("it is empty; set it"));
            return Err(ProviderError::new(DnsReason::Invalid, message));
        };
        if let Some(key) = service_key(binding, spec) {
            let Some(service) = services.get(&key) else {
                let message = format!("The Service {key} does not exist. Create it, or fix spec.source.service.name.");
                return Err(ProviderError::new(DnsReason::SourceNotFound, message));
            };
            return Self::service(service, &services.slices(&key).collect::<Vec<_>>(), group, spec);
        }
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
            [Value::Host(host)] => Targets::Host(host.clone()),
            _ => Targets::Addresses(values.iter().filter_map(Value::address).collect()),
        })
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
        let source = match &service.exposure {
            Exposure::Stub => return Err(stub_error()),
            Exposure::Fixed(values) if values.is_empty() => {
                let message = "The Service has no address yet. Check that its load balancer is being created.";
                return Err(ProviderError::new(DnsReason::SourceNotFound, message));
            }
            Exposure::Fixed(values) => Self::fixed(values),
            Exposure::Headless => {
                let addresses = slices.iter().flat_map(|slice| &slice.addresses).copied();
                Self::with_targets(Targets::Addresses(addresses.collect()))
            }
            Exposure::NodePort { local: false } => Self::nodes(group, true, None, spec),
            Exposure::NodePort { local: true } => {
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
            let number = match service.exposure {
                Exposure::NodePort { .. } => port.node_port,
                Exposure::Headless => endpoint_ports.get(&port.name).copied(),
                Exposure::Fixed(_) | Exposure::Stub => None,
            };
            Port { name: port.name.clone(), protocol: port.protocol.clone(), number: number.unwrap_or(port.number) }
        });
        Ok(Self { ports: ports.collect(), ..source })
    }

    /// `None` unless the values are the addresses of nodes.
    pub fn node_group(&self) -> Option<&'a NodeGroup> {
        if let Targets::Nodes { group, .. } = self.targets { Some(group) } else { None }
    }

    /// The most IPv4 and IPv6 values that the source can have, whichever nodes are Ready.
    pub fn max_values_by_family(&self) -> [usize; 2] {
        match &self.targets {
            Targets::Host(_) => [1, 0],
            Targets::Addresses(ring) => ring.len_by_family(),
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

    /// The values for `name`, from one node or from all, and whether `limit` has left any out.
    pub fn values(&self, name: &Name, node: Option<&str>, limit: usize) -> (Vec<Value>, bool) {
        let limit = match (node, self.admitted_addresses) {
            (None, Some(admitted)) => limit.min(admitted),
            _ => limit,
        };
        let (addresses, is_capped) = match &self.targets {
            Targets::Host(host) => return (vec![Value::Host(host.clone())], false),
            Targets::Addresses(ring) => ring.subset(name, limit),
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

/// The error is a message for the status.
fn parse_fixed_targets(targets: &[String]) -> Result<Vec<Value>, String> {
    let parse = |text: &String| match Value::target(text) {
        Ok(Value::Host(_)) if targets.len() > 1 => Err(format!("The host name {text:?} must be the only target.")),
        Ok(value) => Ok(value),
        Err(error) => Err(format!("The target {text:?} is neither an address nor a host name: {error}. Fix it.")),
    };
    targets.iter().map(parse).collect()
}
