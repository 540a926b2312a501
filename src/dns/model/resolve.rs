//! Turns a binding's names and its source into candidates: routes each name to a provider, and gives it its records.

use std::{cell::RefCell, collections::BTreeMap, fmt::Display, sync::Arc};

use super::{Binding, Model, ProviderConfig, RecordKey, nodes::NodeGroup, precedence::Candidate, source::Source};
use crate::{
    api::{DnsBindingSpec, reasons::dns::DnsReason},
    dns::{
        name::{self, Name},
        records::{ProviderError, Records, Value},
    },
    k8s::selector::Labels,
};

/// The limit for one binding. Names, nodes and ports multiply, and every replica holds the result in memory.
const MAX_NAMES: usize = 50_000;
const MAX_CONSUL_INSTANCES: usize = 200_000;

/// The result for one name group.
#[derive(Default)]
pub struct ResolvedNames {
    pub candidates: BTreeMap<RecordKey, Candidate>,
    /// Each name that cannot be published, with the cause.
    pub problems: Vec<(String, ProviderError)>,
}

pub struct Resolver<'a> {
    model: &'a Model,
    namespace: &'a str,
    spec: &'a DnsBindingSpec,
    source: Result<Source<'a>, ProviderError>,
    /// How many nodes may get per-node names.
    pub max_nodes: usize,
    /// By the name in the spec, so that the candidates of all nodes share one string.
    held_names: RefCell<BTreeMap<&'a str, Arc<str>>>,
    tags: Arc<[String]>,
}

/// How many nodes may get per-node names under [`MAX_NAMES`]. `None` if the plain names alone are too many.
pub fn max_nodes(spec: &DnsBindingSpec, ports: usize) -> Option<usize> {
    let templates = spec.names.iter().filter(|name| name::is_per_node(name)).count();
    // Each port may add an SRV name.
    let names_per_entry = 1 + ports;
    let room = MAX_NAMES.checked_sub((spec.names.len() - templates) * names_per_entry)?;
    Some(room / (templates * names_per_entry).max(1))
}

pub fn too_many_names() -> ProviderError {
    let message = format!(
        "The binding expands to over {MAX_NAMES} names or {MAX_CONSUL_INSTANCES} Consul instances. Use fewer names, \
         nodes or ports."
    );
    ProviderError::new(DnsReason::TooManyNames, message)
}

fn invalid_name(cause: impl Display) -> ProviderError {
    ProviderError::new(DnsReason::InvalidName, format!("This is not a usable DNS name: {cause}. Fix the name."))
}

/// Checks that the provider's policy lets the namespace use the name.
pub fn check_allowed(
    model: &Model,
    namespace: &str,
    provider: &ProviderConfig,
    name: &Name,
) -> Result<(), ProviderError> {
    static NO_LABELS: Labels = Labels::new();
    let labels = model.namespaces.get(namespace).map_or(&NO_LABELS, |namespace| &namespace.metadata.labels);
    provider.admit(name, namespace, labels)
}

impl<'a> Resolver<'a> {
    pub fn new(model: &'a Model, binding: &'a Binding, spec: &'a DnsBindingSpec) -> Self {
        let key = &binding.object.meta.key;
        let node_group = binding.node_group.as_ref().and_then(|id| model.nodes.group(id));
        let mut source = Source::new(&model.services, key, spec, node_group);
        let mut admitted_nodes = usize::MAX;
        if binding.rejection.is_some() {
            admitted_nodes = binding.size.nodes as usize;
            if let Ok(source) = &mut source {
                source.limit_to(binding.size, spec.max_addresses);
            }
        }
        let max_nodes = max_nodes(spec, source.as_ref().map_or(0, |source| source.ports.len()));
        Self {
            model,
            namespace: &key.namespace,
            spec,
            source: if max_nodes.is_some() { source } else { Err(too_many_names()) },
            max_nodes: max_nodes.unwrap_or(0).min(admitted_nodes),
            held_names: RefCell::default(),
            tags: spec.tags.as_slice().into(),
        }
    }

    pub fn publishes_unready_nodes(&self) -> bool {
        self.source.as_ref().is_ok_and(|source| source.publishes_unready_nodes)
    }

    /// `None` if the binding has no per-node names.
    pub fn group_for_per_node_names(&self) -> Option<&'a NodeGroup> {
        let group = self.source.as_ref().ok()?.node_group()?;
        self.spec.names.iter().any(|name| name::is_per_node(name)).then_some(group)
    }

    /// Resolves the per-node names of one node, or with `None` the plain names.
    pub fn resolve(&self, node: Option<&str>) -> ResolvedNames {
        let mut resolved = ResolvedNames::default();
        for spec_name in &self.spec.names {
            let text = match (name::is_per_node(spec_name), node) {
                (true, Some(node)) => name::for_node(spec_name, node),
                (false, None) => spec_name.clone(),
                (true, None) => {
                    // The plain group reports a bad template, so that it is reported once, even without nodes.
                    resolved.problems.extend(self.template_error(spec_name).map(|error| (spec_name.clone(), error)));
                    continue;
                }
                (false, Some(_)) => continue,
            };
            if let Err(error) = self.resolve_name(spec_name, &text, node, &mut resolved) {
                resolved.problems.push((text, error));
            }
        }
        resolved
    }

    /// What is wrong with a template, whichever nodes there are.
    fn template_error(&self, template: &str) -> Option<ProviderError> {
        match self.source.as_ref().map(Source::node_group) {
            Err(error) => Some(error.clone()),
            Ok(None) => Some(invalid_name("{node} needs a source of nodes")),
            Ok(Some(_)) => Name::parse(&name::for_node(template, "n")).err().map(invalid_name),
        }
    }

    /// `text` is `spec_name` with the node filled in. It may add candidates even if it fails, because a binding keeps
    /// its name while it has nothing to put there.
    fn resolve_name(
        &self,
        spec_name: &'a str,
        text: &str,
        node: Option<&str>,
        resolved: &mut ResolvedNames,
    ) -> Result<(), ProviderError> {
        let name = Name::parse(text).map_err(invalid_name)?;
        let provider = self.model.providers.route(&name, self.spec.provider.as_deref())?;
        check_allowed(self.model, self.namespace, provider, &name)?;

        let held_name = self.held_name(&provider.name, spec_name)?;
        let address_limit = self.spec.max_addresses.min(provider.address_limit());
        let mut add = |name, records, is_capped| {
            let candidate =
                Candidate { records: Arc::new(records), held_name: held_name.clone(), address_limit, is_capped };
            resolved.candidates.insert(RecordKey { provider: provider.name.clone(), name }, candidate);
        };
        let source = match &self.source {
            Ok(source) => source,
            Err(error) => {
                add(name, Records::default(), false);
                return Err(error.clone());
            }
        };
        let (values, is_capped) = source.values(&name, node, address_limit as usize);
        let records = Records::new(self.spec.ttl, values);
        let names = if provider.spec.consul.is_some() {
            self.consul_services(provider, &name, records, source)?
        } else {
            self.zone_names(provider, &name, records, source)?
        };
        for (name, records) in names {
            add(name, if provider.deleting { Records::default() } else { records }, is_capped);
        }
        if provider.deleting {
            let message = format!("DnsProvider {} is being deleted.", provider.name);
            return Err(ProviderError::new(DnsReason::NoProvider, message));
        }
        Ok(())
    }

    fn held_name(&self, provider: &str, spec_name: &'a str) -> Result<Arc<str>, ProviderError> {
        let mut held_names = self.held_names.borrow_mut();
        // The names that one template gives can go to different providers.
        if let Some(held_name) = held_names.get(spec_name)
            && held_name.split_once('/').is_some_and(|(known, _)| known == provider)
        {
            return Ok(held_name.clone());
        }
        let held_name: Arc<str> = format!("{provider}/{}", name::normalized(spec_name).map_err(invalid_name)?).into();
        held_names.insert(spec_name, held_name.clone());
        Ok(held_name)
    }

    /// The name itself, and for a NodePort Service one SRV name per port.
    fn zone_names(
        &self,
        provider: &ProviderConfig,
        name: &Name,
        records: Records,
        source: &Source,
    ) -> Result<Vec<(Name, Records)>, ProviderError> {
        if let Some(Value::Host(host)) = records.values.first() {
            if host == name {
                return Err(invalid_name("it would be a CNAME for itself"));
            }
            if provider.zones.contains(name) && provider.spec.dns_endpoint.is_none() {
                return Err(invalid_name("the apex of a zone cannot be a CNAME, so it needs addresses"));
            }
        }
        let mut names = Vec::new();
        if let Some(service) = &self.spec.source.service
            && source.node_group().is_some()
            && !name.is_wildcard()
        {
            for port in &source.ports {
                let label = if port.name.is_empty() { service.name.trim() } else { &port.name };
                let srv_name = Name::parse(&format!("_{label}._{}.{name}", port.protocol))
                    .map_err(|error| invalid_name(format!("in the SRV name for the port {label}, {error}")))?;
                let srv = (!records.values.is_empty()).then(|| Value::Srv { port: port.number, target: name.clone() });
                names.push((srv_name, Records::new(records.ttl, srv.into_iter().collect())));
            }
        }
        names.push((name.clone(), records));
        Ok(names)
    }

    /// One Consul service per port.
    fn consul_services(
        &self,
        provider: &ProviderConfig,
        name: &Name,
        records: Records,
        source: &Source,
    ) -> Result<Vec<(Name, Records)>, ProviderError> {
        let zone = name.zone_among(&provider.zones).map_or("", |zone| zone);
        let Some((service, _)) = name.split_once('.').filter(|(service, rest)| *rest == zone && *service != "*") else {
            return Err(invalid_name(format!("in Consul a name is one label followed by {zone}")));
        };
        if self.spec.names.len() * source.ports.len() * records.values.len() > MAX_CONSUL_INSTANCES {
            return Err(too_many_names());
        }
        let with_port = |port| Records { port, tags: self.tags.clone(), ..records.clone() };
        if source.ports.len() < 2 {
            return Ok(vec![(name.clone(), with_port(source.ports.first().map(|port| port.number)))]);
        }
        let per_port = source.ports.iter().map(|port| {
            let suffix = if port.name.is_empty() { port.number.to_string() } else { port.name.clone() };
            let name = Name::parse(&format!("{service}-{suffix}.{zone}")).map_err(invalid_name)?;
            if let Err(error) = check_allowed(self.model, self.namespace, provider, &name) {
                let message = format!("The port {suffix} needs the name {name}. {}", error.message);
                return Err(ProviderError::new(error.reason, message));
            }
            Ok((name, with_port(Some(port.number))))
        });
        per_port.collect()
    }
}
