//! Ingresses as a source. Only external-dns's annotations apply, and an Ingress's hosts are published without any.

use k8s_openapi::api::networking::v1::{IngressSpec, IngressStatus};

use super::{
    annotations::ExternalDns,
    desired::{DesiredBindings, targets_source},
};
use crate::{
    dns::{budget::text_bytes, records::Value, views::parse_targets},
    k8s::kind::Kind,
};

pub static KIND: Kind = Kind::new("networking.k8s.io/v1", "Ingress", "ingresses");

#[derive(Clone, Debug, PartialEq)]
pub struct Ingress {
    /// From the rules and from the TLS section.
    hosts: Vec<String>,
    load_balancers: Vec<Value>,
}

impl Ingress {
    pub fn new(spec: IngressSpec, status: IngressStatus) -> Self {
        let rule_hosts = spec.rules.into_iter().flatten().filter_map(|rule| rule.host);
        let tls_hosts = spec.tls.into_iter().flatten().flat_map(|tls| tls.hosts.unwrap_or_default());
        let entries = status.load_balancer.and_then(|balancer| balancer.ingress).into_iter().flatten();
        Self {
            hosts: rule_hosts.chain(tls_hosts).collect(),
            load_balancers: parse_targets(entries.filter_map(|entry| entry.ip.or(entry.hostname))),
        }
    }

    pub fn bytes(&self) -> usize {
        text_bytes(&self.hosts) + size_of_val(&self.load_balancers[..])
    }

    pub fn add_external_dns(&self, annotations: &ExternalDns, desired: &mut DesiredBindings) {
        let hostname_source = annotations.get("ingress-hostname-source").unwrap_or_default();
        let mut names = Vec::new();
        if !hostname_source.eq_ignore_ascii_case("annotation-only") {
            names.extend(self.hosts.iter().map(String::as_str));
        }
        if !hostname_source.eq_ignore_ascii_case("defined-hosts-only") {
            names.extend(annotations.names(ExternalDns::HOSTNAME));
        }
        let source = annotations.target_or(Ok(targets_source(&self.load_balancers)));
        desired.add(ExternalDns::HOSTNAME, names.into_iter(), annotations.ttl, source);
    }
}
