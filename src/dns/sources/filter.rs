//! A DnsProvider's `spec.sources`, and the labels and annotations that must be cached in order to apply it.

use std::collections::BTreeSet;

use super::{
    annotations::{EXTERNAL_DNS_PREFIXES, KOPS_PREFIX},
    consul,
    gateway::Gateway,
    parent::{Details, Parent, ParentKind},
};
use crate::{
    api::{ProviderSources, SourceKind},
    k8s::{key::ObjectKey, selector::Selector},
};

#[derive(Debug)]
pub struct SourceFilter {
    pub spec: ProviderSources,
    pub kinds: Vec<ParentKind>,
    /// `None` stands for both of external-dns's prefixes.
    pub prefix: Option<String>,
    labels: Selector,
    annotations: Selector,
    gateway_labels: Selector,
}

/// An empty list allows everything.
fn allows(listed: &[String], name: &str) -> bool {
    listed.is_empty() || listed.iter().any(|entry| entry.trim().eq_ignore_ascii_case(name))
}

impl SourceFilter {
    /// The error is a message for the `Ready` condition.
    pub fn parse(spec: &ProviderSources) -> Result<Self, String> {
        let kinds = spec.kinds.as_deref().unwrap_or(&[SourceKind::Service, SourceKind::Ingress]);
        let kinds = kinds.iter().map(|kind| match kind {
            SourceKind::Service => ParentKind::Service,
            SourceKind::Ingress => ParentKind::Ingress,
            SourceKind::HTTPRoute => ParentKind::HttpRoute,
            SourceKind::GRPCRoute => ParentKind::GrpcRoute,
            SourceKind::TLSRoute => ParentKind::TlsRoute,
            SourceKind::DNSEndpoint => ParentKind::DnsEndpoint,
        });
        let prefix = spec.annotation_prefix.trim().trim_end_matches('/');
        Ok(Self {
            spec: spec.clone(),
            kinds: kinds.collect(),
            prefix: (!prefix.is_empty()).then(|| format!("{prefix}/")),
            labels: Selector::new(spec.selector.as_ref())?,
            annotations: Selector::new(spec.annotation_selector.as_ref())?,
            gateway_labels: Selector::new(spec.gateway_selector.as_ref())?,
        })
    }

    pub fn matches(&self, parent: &Parent) -> bool {
        let types = &self.spec.service_types;
        let has_right_class = match &parent.details {
            Details::Service(service) => {
                types.is_empty() || types.iter().any(|type_| format!("{type_:?}") == service.type_)
            }
            Details::Ingress(ingress) => allows(&self.spec.ingress_classes, &ingress.class),
            _ => true,
        };
        self.kinds.contains(&parent.kind)
            && has_right_class
            && self.labels.matches(&parent.labels)
            && self.annotations.matches(&parent.annotations)
    }

    pub fn matches_gateway(&self, key: &ObjectKey, gateway: &Gateway) -> bool {
        allows(&self.spec.gateway_classes, &gateway.class)
            && allows(&self.spec.gateway_names, &key.name)
            && allows(&self.spec.gateway_namespaces, &key.namespace)
            && self.gateway_labels.matches(&gateway.labels)
    }
}

/// What the caches keep of an object's metadata. The rest costs no memory and triggers no reconcile.
#[derive(Clone, Default, PartialEq)]
pub struct KeptMetadata {
    labels: BTreeSet<String>,
    annotations: BTreeSet<String>,
    prefixes: BTreeSet<String>,
    /// A Consul provider syncs Services, which need no annotation for that.
    pub all_services: bool,
}

impl KeptMetadata {
    pub fn add_filter(&mut self, filter: &SourceFilter) {
        self.labels.extend(filter.labels.keys().cloned());
        self.annotations.extend(filter.annotations.keys().cloned());
        self.prefixes.extend(filter.prefix.clone());
    }

    pub fn add_sync(&mut self, selector: &Selector) {
        self.labels.extend(selector.keys().cloned());
        self.prefixes.insert(consul::PREFIX.into());
        self.all_services = true;
    }

    pub fn has_label(&self, key: &str) -> bool {
        self.labels.contains(key)
    }

    pub fn has_annotation(&self, key: &str) -> bool {
        let mut prefixes =
            EXTERNAL_DNS_PREFIXES.into_iter().chain([KOPS_PREFIX]).chain(self.prefixes.iter().map(String::as_str));
        prefixes.any(|prefix| key.starts_with(prefix)) || self.annotations.contains(key)
    }
}
