//! Turns a binding's names and its source into candidates: routes each name to a provider, and gives it its records.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use super::{
    Binding, Model, RecordKey,
    members::Members,
    precedence::Candidate,
    routing::{RouteRequest, check_allowed},
    shape::{Shaper, invalid_name},
    source::Source,
};
use crate::{
    api::{DnsBindingSpec, reasons::dns::DnsReason},
    dns::{
        name::{self, Name, Placeholder},
        records::{Options, ProviderError, Records},
    },
};

/// The limit for one binding. Names, nodes and ports multiply, and every replica holds the result in memory.
const MAX_NAMES: usize = 50_000;
pub const MAX_CONSUL_INSTANCES: usize = 200_000;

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
    /// How many members may get names.
    pub max_members: usize,
    /// By the name in the spec, so that the candidates of all members share one string.
    held_names: RefCell<BTreeMap<&'a str, Arc<str>>>,
    options: Arc<Options>,
    router: RouteRequest<'a>,
}

/// How many members may get names under [`MAX_NAMES`]. `None` if the plain names alone are too many.
pub fn max_members(spec: &DnsBindingSpec, ports: usize) -> Option<usize> {
    let templates = spec.names.iter().filter(|name| name::is_template(name)).count();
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

pub fn options_of(spec: &DnsBindingSpec) -> Arc<Options> {
    let options = Options {
        consul_tags: spec.tags.clone(),
        consul_meta: spec.consul.as_ref().map(|consul| consul.meta.clone()).unwrap_or_default(),
        route53_alias: spec.route53.map(|route53| route53.alias),
        cloudflare_proxied: spec.cloudflare.map(|cloudflare| cloudflare.proxied),
        shared_across_clusters: spec.shared_across_clusters,
    };
    if options == Options::default() { Options::none() } else { Arc::new(options) }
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
        let max_members = max_members(spec, source.as_ref().map_or(0, |source| source.ports.len()));
        Self {
            model,
            namespace: &key.namespace,
            spec,
            source: if max_members.is_some() { source } else { Err(too_many_names()) },
            max_members: max_members.unwrap_or(0).min(admitted_nodes),
            held_names: RefCell::default(),
            options: options_of(spec),
            router: RouteRequest::new(model, binding, spec),
        }
    }

    pub fn publishes_unready_nodes(&self) -> bool {
        self.source.as_ref().is_ok_and(|source| source.publishes_unready_nodes)
    }

    /// `None` if the binding has no per-member names.
    pub fn members(&self) -> Option<Members<'_>> {
        let members = self.source.as_ref().ok()?.members()?;
        self.spec.names.iter().any(|name| name::is_template(name)).then_some(members)
    }

    /// Resolves the names of one member, or with `None` the plain names.
    pub fn resolve(&self, member: Option<&str>) -> ResolvedNames {
        let mut resolved = ResolvedNames::default();
        for spec_name in &self.spec.names {
            let text = match (Placeholder::of(spec_name), member) {
                (Some(placeholder), Some(member)) if self.has_name(placeholder, member) => {
                    name::for_member(spec_name, member)
                }
                (None, None) => spec_name.clone(),
                (Some(placeholder), None) => {
                    // The plain group reports a bad template, so that it is reported once, even without members.
                    let error = self.template_error(spec_name, placeholder);
                    resolved.problems.extend(error.map(|error| (spec_name.clone(), error)));
                    continue;
                }
                (_, Some(_)) => continue,
            };
            if let Err(error) = self.resolve_name(spec_name, &text, member, &mut resolved) {
                resolved.problems.push((text, error));
            }
        }
        resolved
    }

    /// Whether a template with this placeholder gives the member a name.
    fn has_name(&self, placeholder: Placeholder, member: &str) -> bool {
        match (placeholder, self.source.as_ref().ok().and_then(Source::members)) {
            (Placeholder::Node, Some(Members::Nodes(_))) | (Placeholder::Pod, Some(Members::Pods(_))) => true,
            (Placeholder::Hostname, Some(Members::Pods(pods))) => pods.get(member).is_some_and(|pod| pod.has_hostname),
            _ => false,
        }
    }

    /// What is wrong with a template, whichever members there are.
    fn template_error(&self, template: &str, placeholder: Placeholder) -> Option<ProviderError> {
        match (placeholder, self.source.as_ref().map(Source::members)) {
            (_, Err(error)) => Some(error.clone()),
            (Placeholder::Node, Ok(Some(Members::Nodes(_))))
            | (Placeholder::Pod | Placeholder::Hostname, Ok(Some(Members::Pods(_)))) => {
                Name::parse(&name::for_member(template, "n")).err().map(invalid_name)
            }
            (Placeholder::Node, _) => Some(invalid_name("{node} needs a source of nodes")),
            _ => Some(invalid_name(format!("{} needs a headless Service as its source", placeholder.as_str()))),
        }
    }

    /// `text` is `spec_name` with the member filled in. It may add candidates even if it fails, because a binding keeps
    /// its name while it has nothing to put there.
    fn resolve_name(
        &self,
        spec_name: &'a str,
        text: &str,
        node: Option<&str>,
        resolved: &mut ResolvedNames,
    ) -> Result<(), ProviderError> {
        let name = Name::parse(text).map_err(invalid_name)?;
        let provider = self.router.route(&name, spec_name)?;
        check_allowed(self.model, self.namespace, provider, &name)?;

        let held_name = self.held_name(&provider.name, spec_name)?;
        let address_limit = self.spec.max_addresses.min(provider.address_limit());
        let mut add = |name, records, is_capped| {
            let held_name = held_name.clone();
            let candidate = Candidate::new(provider, &name, records, held_name, address_limit, is_capped);
            resolved.candidates.insert(RecordKey { provider: provider.name.clone(), name }, candidate);
        };
        let source = match &self.source {
            Ok(source) => source,
            Err(error) => {
                add(name, Records { options: self.options.clone(), ..Records::default() }, false);
                return Err(error.clone());
            }
        };
        let (values, is_capped) = source.values(&name, node, address_limit as usize);
        let mut records = Records { options: self.options.clone(), ..Records::new(self.spec.ttl, values) };
        let shaper = Shaper { model: self.model, namespace: self.namespace, spec: self.spec, source, provider };
        let refused_type = shaper.keep_allowed_types(&mut records);
        let refused_sharing = shaper.check_shareable(&records).err();
        if let Some(error) = &refused_sharing {
            // A name that is published already stays so, unshared.
            if !self.router.is_held_at(provider, spec_name) {
                return Err(error.clone());
            }
            records.options = Arc::new(Options { shared_across_clusters: false, ..Options::clone(&self.options) });
        }
        let names = shaper.names(&name, records)?;
        for (name, records) in names {
            add(name, if provider.deleting { Records::default() } else { records }, is_capped);
        }
        if provider.deleting {
            let message = format!("DnsProvider {} is being deleted.", provider.name);
            return Err(ProviderError::new(DnsReason::NoProvider, message));
        }
        refused_sharing.or(refused_type).map_or(Ok(()), Err)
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
}
