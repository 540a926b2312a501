//! From a binding's names and source to claims on providers.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use super::{
    Model,
    binding::Binding,
    claims::{Claim, Slot},
    nodes::Group,
    providers::Provider,
    source::Source,
};
use crate::{
    api::{DnsBindingSpec, reasons::dns::DnsReason},
    dns::{
        name,
        name::Name,
        records::{ProviderError, Records, Value},
    },
    k8s::{selector::Labels, view},
};

/// What comes of a binding's plain names, or of its `{node}` names for one node.
#[derive(Default)]
pub struct Draft {
    pub claims: BTreeMap<Slot, Claim>,
    /// By name.
    pub faults: Vec<(String, ProviderError)>,
}

/// Names, nodes and ports multiply, and every replica holds the result in memory.
const MAX_NAMES: usize = 50_000;
const MAX_CONSUL_INSTANCES: usize = 200_000;

pub struct Resolver<'a> {
    model: &'a Model,
    binding: &'a view::DnsBinding,
    spec: &'a DnsBindingSpec,
    source: Result<Source<'a>, ProviderError>,
    /// For how many nodes its `{node}` names may be drafted.
    pub max_nodes: usize,
    /// The titles made so far, which the names of all nodes share.
    titles: RefCell<BTreeMap<&'a str, Arc<str>>>,
    tags: Arc<[String]>,
}

/// For how many nodes a binding may have names. `None` if its plain names alone are too many.
pub fn max_nodes(spec: &DnsBindingSpec, ports: usize) -> Option<usize> {
    let per_node = spec.names.iter().filter(|name| name::is_per_node(name)).count();
    let room = MAX_NAMES.checked_sub((spec.names.len() - per_node) * (1 + ports))?;
    Some(room / (per_node * (1 + ports)).max(1))
}

pub fn too_many() -> ProviderError {
    let limits = format!("{MAX_NAMES} names or {MAX_CONSUL_INSTANCES} Consul instances");
    ProviderError::new(
        DnsReason::TooManyNames,
        format!("The binding comes to over {limits}. Use fewer names, nodes or ports."),
    )
}

fn invalid(fault: impl std::fmt::Display) -> ProviderError {
    ProviderError::new(DnsReason::InvalidName, format!("It is not a usable DNS name: {fault}. Mend it."))
}

pub fn admit(model: &Model, binding: &view::DnsBinding, provider: &Provider, name: &Name) -> Result<(), ProviderError> {
    static NONE: Labels = Labels::new();
    let namespace = &binding.meta.key.namespace;
    provider.admit(name, namespace, model.namespaces.get(namespace).map_or(&NONE, |found| &found.metadata.labels))
}

impl<'a> Resolver<'a> {
    pub fn new(
        model: &'a Model,
        binding: &'a Binding,
        spec: &'a DnsBindingSpec,
        source: Result<Source<'a>, ProviderError>,
    ) -> Self {
        let most = max_nodes(spec, source.as_ref().map_or(0, |source| source.ports.len()));
        let admitted = if binding.refusal.is_some() { binding.size.nodes as usize } else { usize::MAX };
        Self {
            model,
            binding: &binding.object,
            spec,
            source: most.ok_or_else(too_many).and(source),
            max_nodes: most.unwrap_or(0).min(admitted),
            titles: RefCell::default(),
            tags: spec.tags.as_slice().into(),
        }
    }

    pub fn falls_back(&self) -> bool {
        self.source.as_ref().is_ok_and(|source| source.falls_back)
    }

    /// The nodes that get names of their own, if the binding has `{node}` names.
    pub fn named_group(&self) -> Option<&'a Group> {
        let group = self.source.as_ref().ok()?.group()?;
        self.spec.names.iter().any(|name| name::is_per_node(name)).then_some(group)
    }

    fn title(&self, provider: &str, written: &'a str) -> Result<Arc<str>, ProviderError> {
        let mut titles = self.titles.borrow_mut();
        let is_here = |title: &&Arc<str>| title.split_once('/').is_some_and(|(known, _)| known == provider);
        if let Some(title) = titles.get(written).filter(is_here) {
            return Ok(title.clone());
        }
        let title: Arc<str> = format!("{provider}/{}", name::normalized(written).map_err(invalid)?).into();
        titles.insert(written, title.clone());
        Ok(title)
    }

    pub fn draft(&self, node: Option<&str>) -> Draft {
        let mut draft = Draft::default();
        for written in &self.spec.names {
            let text = match (name::is_per_node(written), node) {
                (true, Some(node)) => name::for_node(written, node),
                (false, None) => written.clone(),
                (true, None) => {
                    draft.faults.extend(self.template_fault(written).map(|fault| (written.clone(), fault)));
                    continue;
                }
                (false, Some(_)) => continue,
            };
            if let Err(fault) = self.claim(written, &text, node, &mut draft) {
                draft.faults.push((text, fault));
            }
        }
        draft
    }

    /// What is wrong with a `{node}` name whichever nodes there are.
    fn template_fault(&self, template: &str) -> Option<ProviderError> {
        match self.source.as_ref().map(Source::group) {
            Err(fault) => Some(fault.clone()),
            Ok(None) => Some(invalid("{node} needs a source of nodes")),
            Ok(Some(_)) => Name::parse(&name::for_node(template, "n")).err().map(invalid),
        }
    }

    fn claim(&self, written: &'a str, text: &str, node: Option<&str>, draft: &mut Draft) -> Result<(), ProviderError> {
        let name = Name::parse(text).map_err(invalid)?;
        let provider = self.model.providers.route(&name, self.spec.provider.as_deref())?;
        admit(self.model, self.binding, provider, &name)?;

        let title = self.title(&provider.name, written)?;
        let limit = self.spec.max_addresses.min(provider.address_limit());
        let mut add = |name, records, capped| {
            let claim = Claim { records: Arc::new(records), title: title.clone(), limit, capped };
            draft.claims.insert(Slot { provider: provider.name.clone(), name }, claim);
        };
        // A binding keeps its name while it has nothing to put there.
        let source = self.source.as_ref().map_err(ProviderError::clone).inspect_err(|_| {
            add(name.clone(), Records::default(), false);
        })?;
        let (values, capped) = source.values(&name, node, limit as usize);
        let records = Records::new(self.spec.ttl, values);
        let names = if provider.spec.consul.is_some() {
            self.consul_services(provider, &name, records, source)?
        } else {
            self.zone_names(provider, &name, records, source)?
        };
        for (name, records) in names {
            add(name, if provider.deleting { Records::default() } else { records }, capped);
        }
        if provider.deleting {
            return Err(ProviderError::new(
                DnsReason::NoProvider,
                format!("DnsProvider {} is being deleted.", provider.name),
            ));
        }
        Ok(())
    }

    /// The name itself, and for a NodePort Service one SRV name per port.
    fn zone_names(
        &self,
        provider: &Provider,
        name: &Name,
        records: Records,
        source: &Source,
    ) -> Result<Vec<(Name, Records)>, ProviderError> {
        match records.values.first() {
            Some(Value::Host(host)) if host == name => return Err(invalid("it would be a CNAME for itself")),
            Some(Value::Host(_)) if provider.zones.contains(name) && provider.spec.dns_endpoint.is_none() => {
                return Err(invalid("the apex of a zone cannot be a CNAME, so it needs addresses"));
            }
            _ => {}
        }
        let mut names = Vec::new();
        let service = self.spec.source.service.as_ref();
        if let Some(service) = service.filter(|_| source.group().is_some() && !name.is_wildcard()) {
            for port in &source.ports {
                let label = if port.name.is_empty() { service.name.trim() } else { &port.name };
                let owner = Name::parse(&format!("_{label}._{}.{name}", port.protocol));
                let owner = owner.map_err(|fault| invalid(format!("in the SRV name for the port {label}, {fault}")))?;
                let srv = (!records.values.is_empty()).then(|| Value::Srv { port: port.number, target: name.clone() });
                names.push((owner, Records::new(records.ttl, srv.into_iter().collect())));
            }
        }
        names.push((name.clone(), records));
        Ok(names)
    }

    /// One Consul service per port.
    fn consul_services(
        &self,
        provider: &Provider,
        name: &Name,
        records: Records,
        source: &Source,
    ) -> Result<Vec<(Name, Records)>, ProviderError> {
        let zone = name.zone_among(&provider.zones).map_or("", |zone| zone);
        let Some((service, _)) = name.split_once('.').filter(|(service, rest)| *rest == zone && *service != "*") else {
            return Err(invalid(format!("in Consul a name is one label followed by {zone}")));
        };
        if self.spec.names.len() * source.ports.len() * records.values.len() > MAX_CONSUL_INSTANCES {
            return Err(too_many());
        }
        let on = |port| Records { port, tags: self.tags.clone(), ..records.clone() };
        if source.ports.len() < 2 {
            return Ok(vec![(name.clone(), on(source.ports.first().map(|port| port.number)))]);
        }
        let per_port = source.ports.iter().map(|port| {
            let suffix = if port.name.is_empty() { port.number.to_string() } else { port.name.clone() };
            let name = Name::parse(&format!("{service}-{suffix}.{zone}")).map_err(invalid)?;
            admit(self.model, self.binding, provider, &name).map_err(|fault| ProviderError {
                message: format!("For its port {suffix} it needs {name}. {}", fault.message),
                ..fault
            })?;
            Ok((name, on(Some(port.number))))
        });
        per_port.collect()
    }
}
