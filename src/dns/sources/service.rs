//! Services as a source, for kops' and external-dns's annotations.

use serde::Deserialize;

use super::{
    annotations::{ExternalDns, Side},
    desired::{DesiredBindings, MAX_NAMES, SourceResult, targets_source},
    node,
};
use crate::{
    api::{AddressType, DnsSource, ServiceAddresses, ServiceSource, SrvNames},
    dns::{name::Placeholder, records::Value},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub type_: String,
    /// The primary address comes first. A headless Service has none.
    cluster_ips: Vec<Value>,
    pub has_external_ips: bool,
    pub port_names: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    r#type: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Port {
    name: String,
}

pub fn source_of(service: ServiceSource) -> DnsSource {
    DnsSource { service: Some(service), ..DnsSource::default() }
}

impl Service {
    pub fn new(spec: Spec) -> Self {
        Self {
            type_: spec.r#type,
            cluster_ips: spec.cluster_ips.iter().filter_map(|text| text.parse().ok()).map(Value::Address).collect(),
            has_external_ips: !spec.external_ips.is_empty(),
            port_names: spec.ports.into_iter().map(|port| port.name).collect(),
        }
    }

    fn is_headless(&self) -> bool {
        self.type_ == "ClusterIP" && self.cluster_ips.is_empty()
    }

    pub fn kops_source(&self, name: &str, side: Side) -> SourceResult {
        match self.type_.as_str() {
            "LoadBalancer" => Ok(Some(source_of(ServiceSource { name: name.into(), ..ServiceSource::default() }))),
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
        let mut applied = vec![ExternalDns::HOSTNAME, ExternalDns::INTERNAL_HOSTNAME, "target", "access"];
        applied.extend(annotations.filter.map(|_| "endpoints-type"));
        annotations.warn_of_ignored(&applied, desired);
        for key in [ExternalDns::HOSTNAME, ExternalDns::INTERNAL_HOSTNAME] {
            if annotations.get(key).is_none() {
                continue;
            }
            let has_target = annotations.get("target").is_some();
            let source = if has_target {
                annotations.target_or(Ok(None))
            } else {
                self.own_source(name, key, annotations, node_addresses, desired)
            };
            let binding = desired.add(key, annotations.names(key), source, |source| annotations.spec(source));
            if let Some(spec) = binding.and_then(|binding| binding.spec.as_mut())
                && self.is_headless()
                && !has_target
            {
                let bases = spec.names.iter().filter(|name| !name.starts_with('*')).take(MAX_NAMES - spec.names.len());
                let templates: Vec<_> =
                    bases.map(|name| format!("{}.{name}", Placeholder::Hostname.as_str())).collect();
                spec.names.extend(templates);
            }
        }
    }

    /// What the names of the annotation `key` point at, if there is no `target`.
    fn own_source(
        &self,
        name: &str,
        key: &str,
        annotations: &ExternalDns,
        node_addresses: AddressType,
        desired: &mut DesiredBindings,
    ) -> SourceResult {
        let (options, is_internal) =
            (annotations.filter.map(|filter| &filter.spec), key == ExternalDns::INTERNAL_HOSTNAME);
        let address_type = match annotations.get("access").map(str::to_ascii_lowercase).as_deref() {
            _ if is_internal && self.type_ != "NodePort" => AddressType::Internal,
            None => node_addresses,
            Some("public") => AddressType::External,
            Some("private") => AddressType::Internal,
            Some(other) => return Err(format!("The access {other:?} is unknown. Write public or private.")),
        };
        let mut source = ServiceSource { name: name.into(), address_type, ..ServiceSource::default() };
        // external-dns publishes only the primary one of a Service's cluster IPs.
        let cluster_ips = &self.cluster_ips[..options.map_or(usize::MAX, |_| 1).min(self.cluster_ips.len())];
        match (&*self.type_, options) {
            ("NodePort", _) => {
                source.exclude_cordoned = true;
                source.srv_names = match options {
                    Some(options) if options.node_port_srv => Some(SrvNames::Service),
                    None if !is_internal => None,
                    _ => Some(SrvNames::Omit),
                };
            }
            (_, Some(_)) if self.is_headless() => {
                if let Some(text) = annotations.get("endpoints-type") {
                    source.addresses = Some(ServiceAddresses::EndpointNodes);
                    source.address_type = match &*text.to_ascii_lowercase() {
                        "nodeexternalip" => AddressType::External,
                        "hostip" => AddressType::Internal,
                        _ => {
                            return Err(format!(
                                "The endpoints-type {text:?} is unknown. Write NodeExternalIP or HostIP."
                            ));
                        }
                    };
                }
            }
            _ if is_internal && !cluster_ips.is_empty() => return Ok(targets_source(cluster_ips)),
            ("ClusterIP", Some(options)) if options.publish_internal_services => {
                return Ok(targets_source(cluster_ips));
            }
            ("ClusterIP", Some(_)) => {
                let remedy = "Use internal-hostname, or set sources.publishInternalServices in the DnsProvider.";
                desired.ignore(format!("As in external-dns, hostname does not publish a cluster IP. {remedy}"));
                return Ok(None);
            }
            ("LoadBalancer" | "ExternalName", Some(_)) if self.has_external_ips => {
                source.addresses = Some(ServiceAddresses::ExternalIPs);
            }
            ("LoadBalancer" | "ExternalName", None) if self.has_external_ips => {
                desired
                    .ignore("Moorline publishes spec.externalIPs only to a DnsProvider that has spec.sources.".into());
            }
            _ => {}
        }
        Ok(Some(source_of(source)))
    }
}
