//! A Consul provider's `syncServices`, and the annotations of consul-k8s's catalog sync.

use std::sync::Arc;

use super::{
    annotations::parse_bool,
    desired::{DesiredBindings, MAX_TARGETS, shared_spec},
    parent::Parent,
    service::{Service, source_of},
};
use crate::{
    api::{ConsulOptions, DnsBindingSpec, ServiceAddresses, ServiceSource, ServiceType, SyncServices},
    dns::{model::ProviderConfig, name::Name, providers::check_consul_meta},
    k8s::selector::Selector,
};

/// Every annotation of the catalog sync starts with this.
pub const PREFIX: &str = "consul.hashicorp.com/service-";
const TTL: u32 = 30;
// The limits of the DnsBinding's schema.
const MAX_TAGS: usize = 64;
const MAX_TAG_BYTES: usize = 255;
const MAX_META_PAIRS: usize = 48;

/// The `syncServices` of one Consul provider.
#[derive(PartialEq)]
pub struct ServiceSync {
    pub provider: Arc<str>,
    pub selector: Selector,
    pub zone: Name,
    pub spec: SyncServices,
}

/// The annotations with [`PREFIX`], by the rest of their keys.
fn annotations(parent: &Parent) -> impl Iterator<Item = (&str, &str)> {
    parent.annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value.trim())))
}

fn annotation<'a>(parent: &'a Parent, key: &str) -> Option<&'a str> {
    annotations(parent).find_map(|(other, value)| (other == key && !value.is_empty()).then_some(value))
}

impl ServiceSync {
    /// `None` if the provider syncs no Services.
    pub fn of(provider: &ProviderConfig) -> Option<Self> {
        if provider.deleting {
            return None;
        }
        let spec = provider.spec.consul.as_ref()?.sync_services.clone()?;
        let selector = Selector::new(spec.selector.as_ref()).ok()?;
        Some(Self { provider: provider.name.clone(), selector, zone: provider.zones.first()?.clone(), spec })
    }

    /// The binding's role is the provider's name.
    pub fn add(&self, parent: &Parent, service: &Service, desired: &mut DesiredBindings) {
        if self.takes(parent, service, desired) {
            let spec = self.binding_spec(parent, service, desired).map_err(|warning| desired.warn(warning));
            desired.push(&self.provider, spec.ok());
        }
    }

    fn needs_option(&self, key: &str, option: &str) -> String {
        format!(
            "Moorline does not apply the annotation {PREFIX}{key} until DnsProvider {} sets syncServices.{option}.",
            self.provider
        )
    }

    fn takes(&self, parent: &Parent, service: &Service, desired: &mut DesiredBindings) -> bool {
        let is_selected = self.selector.matches(&parent.labels);
        let is_wanted = match annotation(parent, "sync").map(|text| parse_bool(text).ok_or(text)) {
            None => is_selected,
            Some(Ok(true)) if !is_selected && !self.spec.allow_opt_in => {
                desired.ignore(self.needs_option("sync", "allowOptIn"));
                false
            }
            Some(Ok(is_wanted)) => is_wanted,
            Some(Err(text)) => {
                desired.warn(format!("The annotation {PREFIX}sync is {text:?}. Write true or false."));
                is_selected
            }
        };
        let types = self.spec.service_types.as_deref().unwrap_or(&[ServiceType::NodePort]);
        let has_type = types.iter().any(|type_| format!("{type_:?}") == service.type_);
        // Without a selector every Service is selected, and nobody has asked for this one in particular.
        let is_asked_for = self.selector != Selector::default() || annotations(parent).next().is_some();
        if is_wanted && !has_type && is_asked_for {
            let (provider, type_) = (&self.provider, &service.type_);
            desired.ignore(format!(
                "This Service is not registered in Consul, because syncServices.serviceTypes of DnsProvider {provider} \
                 lacks {type_}."
            ));
        }
        is_wanted && has_type
    }

    /// The error is a warning about an annotation without which the Service must not be registered.
    fn binding_spec(
        &self,
        parent: &Parent,
        service: &Service,
        desired: &mut DesiredBindings,
    ) -> Result<DnsBindingSpec, String> {
        let mut consul = ConsulOptions { port: self.port(parent, service, desired)?, ..ConsulOptions::default() };
        let mut tags = self.spec.tags.clone();
        for (key, value) in annotations(parent) {
            match (key, key.strip_prefix("meta-")) {
                // `service-ignore` is for the service mesh.
                ("sync" | "name" | "port" | "ignore", _) => {}
                ("tags", _) => tags.extend(split_tags(value)),
                (_, Some(key)) => match check_consul_meta(key, value) {
                    Ok(()) => drop(consul.meta.insert(key.into(), value.into())),
                    Err(warning) => desired.warn(warning),
                },
                _ => desired.ignore(format!("Moorline does not apply the annotation {PREFIX}{key}. Remove it.")),
            }
        }
        if tags.len() > MAX_TAGS
            || tags.iter().any(|tag| tag.len() > MAX_TAG_BYTES)
            || consul.meta.len() > MAX_META_PAIRS
        {
            return Err(format!(
                "A Service may have {MAX_TAGS} Consul tags of {MAX_TAG_BYTES} bytes, and {MAX_META_PAIRS} pairs of \
                 metadata. Remove some."
            ));
        }
        let addresses = match &*service.type_ {
            "NodePort" => None,
            _ if service.has_external_ips => Some(ServiceAddresses::ExternalIPs),
            "ClusterIP" => Some(ServiceAddresses::Endpoints),
            _ => None,
        };
        let address_type = self.spec.address_type.unwrap_or_default();
        let source = ServiceSource { name: parent.key.name.to_string(), address_type, addresses, ..Default::default() };
        Ok(DnsBindingSpec {
            names: vec![self.name(parent, desired)?],
            provider: Some(self.provider.to_string()),
            max_addresses: MAX_TARGETS as u32,
            shared: false,
            tags,
            consul: (consul != ConsulOptions::default()).then_some(consul),
            ..shared_spec(TTL, source_of(source))
        })
    }

    fn name(&self, parent: &Parent, desired: &mut DesiredBindings) -> Result<String, String> {
        match annotation(parent, "name") {
            Some(label) if self.spec.allow_rename => {
                let name = Name::parse(&format!("{label}.{}", self.zone));
                return name
                    .map(|name| name.to_string())
                    .map_err(|error| format!("{label:?} is not a name for a Consul service: {error}."));
            }
            Some(_) => desired.ignore(self.needs_option("name", "allowRename")),
            None => {}
        }
        let template = self.spec.name_template.trim().to_ascii_lowercase();
        let label = template.replace("{service}", &parent.key.name).replace("{namespace}", &parent.key.namespace);
        Ok(format!("{label}.{}", self.zone))
    }

    /// The binding's `consul.port`.
    fn port(&self, parent: &Parent, service: &Service, desired: &mut DesiredBindings) -> Result<String, String> {
        let has_several = service.port_names.len() > 1;
        match annotation(parent, "port") {
            // Registering one port of several would rename the Consul service.
            Some(_) if has_several && !self.spec.single_port => desired.ignore(self.needs_option("port", "singlePort")),
            Some(port) if service.port_names.iter().any(|name| name == port) => return Ok(port.into()),
            Some(port) => {
                let unknown =
                    |_| format!("The annotation {PREFIX}port is {port:?}. Write a number, or the name of a port.");
                return port.parse().map(|number: u16| number.to_string()).map_err(unknown);
            }
            None if has_several && self.spec.single_port => return Ok(service.port_names[0].clone()),
            None => {}
        }
        Ok(String::new())
    }
}

/// Tags are separated by commas, and `\,` is a comma within a tag.
fn split_tags(list: &str) -> Vec<String> {
    let mut tags = Vec::<String>::new();
    for piece in list.split(',') {
        match tags.last_mut().filter(|last| last.ends_with('\\')) {
            Some(last) => *last = format!("{},{piece}", &last[..last.len() - 1]),
            None => tags.push(piece.into()),
        }
    }
    tags.iter().map(|tag| tag.trim().to_owned()).filter(|tag| !tag.is_empty()).collect()
}
