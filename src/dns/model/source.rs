//! What a binding's source comes to, before any name or provider is looked at.

use std::{collections::HashMap, sync::Arc};

use super::{
    Model,
    hash_ring::Ring,
    nodes::{Choice, Group},
};
use crate::{
    api::{AdmittedSize, DnsBindingSpec, DnsSource, WhenNoneReady, reasons::dns::DnsReason},
    dns::{
        budget,
        name::Name,
        records::{ProviderError, Value},
        views::{Exposure, Service, Slice},
    },
    k8s::key::ObjectKey,
};

/// The group of nodes that a source may need.
pub fn choice(source: &DnsSource) -> Option<Result<Choice, String>> {
    let nodes = source.nodes.as_ref().map(|nodes| Choice::selected(nodes.selector.as_ref(), nodes.address_type));
    let service = || source.service.as_ref().map(|s| Choice::selected(s.node_selector.as_ref(), s.address_type));
    nodes.or_else(service).or_else(|| source.alias.as_deref().map(Choice::alias))
}

pub fn unread() -> ProviderError {
    ProviderError::new(DnsReason::LimitExceeded, budget::explanation("Services or EndpointSlices"))
}

impl Model {
    /// Whether the spec's Service, or an EndpointSlice that it needs, was too large to be cached.
    pub(super) fn is_source_unread(&self, key: &ObjectKey, spec: &DnsBindingSpec) -> bool {
        let Some(source) = &spec.source.service else { return false };
        let key = ObjectKey::new(key.namespace.clone(), source.name.trim());
        match self.services.get(&key).map(|service| &service.exposure) {
            Some(Exposure::Unread) => true,
            Some(Exposure::Headless | Exposure::NodePort { local: true }) => {
                self.slices.get(&key).is_some_and(|slices| slices.values().any(|slice| slice.unread))
            }
            _ => false,
        }
    }
}

pub struct Source<'a> {
    targets: Targets<'a>,
    pub ports: Vec<Port>,
    /// No node is Ready, so all are published.
    pub falls_back: bool,
    /// For a binding that is held at its admitted size, the most addresses of a plain name.
    held_at: Option<usize>,
}

enum Targets<'a> {
    Addresses(Ring),
    Host(Name),
    Nodes {
        group: &'a Group,
        ready_only: bool,
        /// Under `externalTrafficPolicy: Local`, the nodes that have a ready endpoint, sorted.
        among: Option<Vec<&'a str>>,
    },
}

/// A port as clients reach it.
pub struct Port {
    /// Empty for the only port of a Service.
    pub name: String,
    pub protocol: String,
    pub number: u16,
}

impl<'a> Source<'a> {
    pub fn of(
        model: &'a Model,
        key: &ObjectKey,
        spec: &DnsBindingSpec,
        group: Option<&'a Group>,
    ) -> Result<Self, ProviderError> {
        if let Some(targets) = &spec.source.targets {
            return fixed(targets).map(|values| Self::at(&values));
        }
        let Some(group) = group else {
            let cause = choice(&spec.source).and_then(Result::err).unwrap_or_else(|| "it is empty; set it".into());
            return Err(ProviderError::new(DnsReason::Invalid, format!("The source cannot be used: {cause}.")));
        };
        if let Some(service) = &spec.source.service {
            let key = ObjectKey::new(key.namespace.clone(), service.name.trim());
            let message = || format!("The Service {key} does not exist. Make it, or mend spec.source.service.name.");
            let service =
                model.services.get(&key).ok_or_else(|| ProviderError::new(DnsReason::SourceNotFound, message()))?;
            let slices = model.slices.get(&key).into_iter().flat_map(|slices| slices.values());
            return Self::service(service, &slices.collect::<Vec<_>>(), group, spec);
        }
        if let Some(node) = group.choice.named().filter(|_| group.members.is_empty()) {
            return Err(ProviderError::new(
                DnsReason::SourceNotFound,
                format!("The node {node} does not exist. Mend the alias."),
            ));
        }
        Ok(Self::nodes(group, spec.source.nodes.as_ref().is_some_and(|nodes| nodes.ready_only), None, spec))
    }

    fn at(values: &[Value]) -> Self {
        let addresses = values.iter().filter_map(Value::address);
        let targets = match values {
            [Value::Host(host)] => Targets::Host(host.clone()),
            _ => Targets::Addresses(addresses.collect()),
        };
        Self { targets, ports: Vec::new(), falls_back: false, held_at: None }
    }

    fn nodes(group: &'a Group, ready_only: bool, among: Option<Vec<&'a str>>, spec: &DnsBindingSpec) -> Self {
        let falls_back = ready_only && group.none_ready() && spec.when_none_ready == WhenNoneReady::PublishAll;
        // When the control plane loses sight of the nodes it marks their pods unready too.
        let among = among.filter(|among| !(falls_back && among.is_empty()));
        let targets = Targets::Nodes { group, ready_only: ready_only && !falls_back, among };
        Self { targets, ports: Vec::new(), falls_back, held_at: None }
    }

    fn service(
        service: &Service,
        slices: &[&'a Arc<Slice>],
        group: &'a Group,
        spec: &DnsBindingSpec,
    ) -> Result<Self, ProviderError> {
        let source = match &service.exposure {
            Exposure::Unread => return Err(unread()),
            Exposure::At(values) if values.is_empty() => {
                let message = "The Service has no address yet. Check that its load balancer is being made.";
                return Err(ProviderError::new(DnsReason::SourceNotFound, message));
            }
            Exposure::At(values) => Self::at(values),
            Exposure::Headless => {
                let addresses = slices.iter().flat_map(|slice| &slice.addresses).copied();
                Self { targets: Targets::Addresses(addresses.collect()), ..Self::at(&[]) }
            }
            Exposure::NodePort { local } => {
                let hosts = || {
                    let mut nodes: Vec<_> = slices.iter().flat_map(|slice| &slice.nodes).map(|node| &**node).collect();
                    nodes.sort_unstable();
                    nodes.dedup();
                    nodes
                };
                Self::nodes(group, true, local.then(hosts), spec)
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
                Exposure::At(_) | Exposure::Unread => None,
            };
            Port { name: port.name.clone(), protocol: port.protocol.clone(), number: number.unwrap_or(port.number) }
        });
        Ok(Self { ports: ports.collect(), ..source })
    }

    /// The group, if the values are nodes' addresses.
    pub fn group(&self) -> Option<&'a Group> {
        if let Targets::Nodes { group, .. } = self.targets { Some(group) } else { None }
    }

    /// How many values of each family it has at most, whichever nodes are Ready.
    pub fn counts(&self) -> [usize; 2] {
        match &self.targets {
            Targets::Host(_) => [1, 0],
            Targets::Addresses(ring) => ring.counts(),
            Targets::Nodes { group, .. } => group.all.counts(),
        }
    }

    /// Leaves out what the source has gained since `size` was admitted.
    pub fn hold_at(&mut self, size: AdmittedSize, max_addresses: u32) {
        self.ports.truncate(size.ports as usize);
        self.held_at = Some(size.addresses as usize);
        // Below the cap every node's address was published, and a newer node must not displace one.
        if let Targets::Nodes { group, among, .. } = &mut self.targets
            && size.addresses < max_addresses
        {
            let oldest = group.oldest_within(size.nodes as usize, size.addresses as usize);
            let mut oldest: Vec<&str> = oldest.into_iter().map(|node| &**node).collect();
            oldest.retain(|node| among.as_ref().is_none_or(|among| among.binary_search(node).is_ok()));
            oldest.sort_unstable();
            *among = Some(oldest);
        }
    }

    /// The values for `name`, from one node or from all, and whether `limit` left any out.
    pub fn values(&self, name: &Name, node: Option<&str>, limit: usize) -> (Vec<Value>, bool) {
        let limit = match (node, self.held_at) {
            (None, Some(held_at)) => limit.min(held_at),
            _ => limit,
        };
        let (addresses, capped) = match &self.targets {
            Targets::Host(host) => return (vec![Value::Host(host.clone())], false),
            Targets::Addresses(ring) => ring.subset(name, limit),
            Targets::Nodes { group, ready_only, among } => {
                let of = |nodes: &[&str]| {
                    let members = nodes.iter().filter_map(|node| group.members.get(*node));
                    let counted = members.filter(|member| member.ready || !ready_only);
                    counted.flat_map(|member| member.addresses.iter().copied()).collect::<Ring>().subset(name, limit)
                };
                match (node, among) {
                    (Some(node), Some(among)) if among.binary_search(&node).is_err() => of(&[]),
                    (Some(node), _) => of(&[node]),
                    (None, Some(among)) => of(among),
                    (None, None) if *ready_only => group.ready.subset(name, limit),
                    (None, None) => group.all.subset(name, limit),
                }
            }
        };
        (addresses.into_iter().map(Value::Address).collect(), capped)
    }
}

fn fixed(targets: &[String]) -> Result<Vec<Value>, ProviderError> {
    let value = |text: &String| match Value::target(text) {
        Ok(Value::Host(_)) if targets.len() > 1 => Err(format!("The host name {text:?} must be the only target.")),
        Ok(value) => Ok(value),
        Err(fault) => Err(format!("The target {text:?} is neither an address nor a host name: {fault}. Mend it.")),
    };
    targets
        .iter()
        .map(value)
        .collect::<Result<_, _>>()
        .map_err(|message| ProviderError::new(DnsReason::Invalid, message))
}
