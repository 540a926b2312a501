//! Ingresses as a source. Only external-dns's annotations apply, and an Ingress's hosts are published without any.

use k8s_openapi::api::networking::v1::{IngressSpec, IngressStatus};
use serde::de::IgnoredAny;

use super::{
    annotations::ExternalDns,
    desired::{DesiredBindings, targets_source},
    parent::spec_and_status,
};
use crate::{
    api::DnsBindingSpec,
    dns::{
        budget::text_bytes,
        records::Value,
        views::{self, reported_targets},
    },
    k8s::{kind::Kind, selector::Annotations},
};

pub static KIND: Kind = Kind::new("networking.k8s.io/v1", "Ingress", "ingresses");
const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";
const HOSTNAME_SOURCE: &str = "ingress-hostname-source";
/// The longest name of an IngressClass. Nothing bounds the annotation.
const MAX_CLASS_BYTES: usize = 253;

#[derive(Clone, Debug, PartialEq)]
pub struct Ingress {
    /// Empty if the Ingress names none.
    pub class: String,
    /// From the rules and from the TLS section.
    hosts: Vec<String>,
    load_balancers: Vec<Value>,
}

fn load_balancers(status: IngressStatus) -> Vec<Value> {
    let entries = status.load_balancer.and_then(|balancer| balancer.ingress).into_iter().flatten();
    reported_targets(entries.filter_map(|entry| entry.ip.or(entry.hostname)))
}

/// For a binding's `source.ingress`.
pub fn decode_as_source(json: &str) -> serde_json::Result<views::Service> {
    let (IgnoredAny, status) = spec_and_status(json)?;
    Ok(views::Service::at(load_balancers(status)))
}

impl Ingress {
    pub fn new(spec: IngressSpec, status: IngressStatus, annotations: &Annotations) -> Self {
        let rule_hosts = spec.rules.into_iter().flatten().filter_map(|rule| rule.host);
        let tls_hosts = spec.tls.into_iter().flatten().flat_map(|tls| tls.hosts.unwrap_or_default());
        let class =
            spec.ingress_class_name.as_ref().or(annotations.get(CLASS_ANNOTATION)).map_or("", |class| class.trim());
        Self {
            class: class[..class.floor_char_boundary(MAX_CLASS_BYTES)].into(),
            hosts: rule_hosts.chain(tls_hosts).filter(|host| !host.is_empty()).collect(),
            load_balancers: load_balancers(status),
        }
    }

    pub fn bytes(&self) -> usize {
        text_bytes(&self.hosts) + size_of_val(&self.load_balancers[..])
    }

    pub fn add_external_dns(&self, annotations: &ExternalDns, desired: &mut DesiredBindings) {
        annotations.warn_of_ignored(&[ExternalDns::HOSTNAME, "target", HOSTNAME_SOURCE], desired);
        let names = annotations.hosts(&self.hosts, HOSTNAME_SOURCE, desired);
        let source = annotations.target_or(Ok(targets_source(&self.load_balancers)));
        // Another class is another load balancer, which the clients of this one may not be able to reach.
        let share_group = format!("ingress/{}", self.class);
        desired.add(ExternalDns::HOSTNAME, names, source, |source| DnsBindingSpec {
            share_group,
            ..annotations.spec(source)
        });
    }
}
