//! Services as a source: for kops' and external-dns's annotations, and for a Consul provider's `syncServices`.

use std::sync::Arc;

use serde::Deserialize;

use super::{
    annotations::{ExternalDns, Side},
    desired::{DesiredBindings, MAX_TARGETS, SourceResult, shared_spec, targets_source},
    node,
};
use crate::{
    api::{AddressType, DnsBindingSpec, DnsSource, ServiceSource},
    dns::{model::ProviderConfig, records::Value, views::parse_targets},
    k8s::{
        key::ObjectKey,
        selector::{Labels, Selector},
    },
};

const CONSUL_TTL: u32 = 30;

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    type_: String,
    cluster_ips: Vec<Value>,
    pub labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    r#type: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
}

/// The `syncServices` of one Consul provider.
#[derive(PartialEq)]
pub struct ServiceSync {
    pub provider: Arc<str>,
    pub selector: Selector,
    /// The name template, followed by the provider's zone.
    pub template: String,
}

impl ServiceSync {
    /// `None` if the provider syncs no Services.
    pub fn of(provider: &ProviderConfig) -> Option<Self> {
        if provider.deleting {
            return None;
        }
        let sync = provider.spec.consul.as_ref()?.sync_services.as_ref()?;
        Some(Self {
            provider: provider.name.clone(),
            selector: Selector::new(sync.selector.as_ref()).ok()?,
            template: format!("{}.{}", sync.name_template.trim().to_ascii_lowercase(), provider.zones.first()?),
        })
    }
}

impl Service {
    /// `None` for a Service that cannot ask for a binding. `syncServices` takes NodePort Services without annotations.
    pub fn new(mut spec: Spec, labels: Labels, is_annotated: bool) -> Option<Self> {
        if !is_annotated && spec.r#type != "NodePort" {
            return None;
        }
        spec.cluster_ips.retain(|address| address != "None");
        Some(Self { type_: spec.r#type, cluster_ips: parse_targets(spec.cluster_ips), labels })
    }

    pub fn kops_source(&self, name: &str, side: Side) -> SourceResult {
        match self.type_.as_str() {
            "LoadBalancer" => Ok(Some(service_source(name, AddressType::Internal))),
            "NodePort" => Ok(Some(node::alias("role=node", side))),
            _ => Err(format!("{} needs a Service of type LoadBalancer or NodePort.", side.annotation())),
        }
    }

    pub fn add_external_dns(
        &self,
        name: &str,
        annotations: &ExternalDns,
        node_addresses: AddressType,
        desired: &mut DesiredBindings,
    ) {
        let mut add = |key, source| desired.add(key, annotations.names(key), annotations.ttl, source);
        let address_type = match annotations.get("access").map(str::to_ascii_lowercase).as_deref() {
            None => Ok(node_addresses),
            Some("public") => Ok(AddressType::External),
            Some("private") => Ok(AddressType::Internal),
            Some(other) => Err(format!("The access {other:?} is unknown. Write public or private.")),
        };
        let source = address_type.map(|address_type| Some(service_source(name, address_type)));
        add(ExternalDns::HOSTNAME, annotations.target_or(source));

        // A headless Service has no cluster IP, so its internal name points at its endpoints.
        let internal = targets_source(&self.cluster_ips).unwrap_or_else(|| service_source(name, AddressType::Internal));
        add(ExternalDns::INTERNAL_HOSTNAME, annotations.target_or(Ok(Some(internal))));
    }

    /// The binding's role is the provider's name.
    pub fn add_synced(&self, key: &ObjectKey, sync: &ServiceSync, desired: &mut DesiredBindings) {
        if self.type_ != "NodePort" || !sync.selector.matches(&self.labels) {
            return;
        }
        let name = sync.template.replace("{service}", &key.name).replace("{namespace}", &key.namespace);
        let spec = DnsBindingSpec {
            provider: Some(sync.provider.to_string()),
            max_addresses: MAX_TARGETS as u32,
            shared: false,
            ..shared_spec(vec![name], CONSUL_TTL, service_source(&key.name, AddressType::Internal))
        };
        desired.bindings.push((sync.provider.to_string(), Some(spec)));
    }
}

fn service_source(name: &str, address_type: AddressType) -> DnsSource {
    let service = ServiceSource { name: name.into(), node_selector: None, address_type };
    DnsSource { service: Some(service), ..DnsSource::default() }
}
