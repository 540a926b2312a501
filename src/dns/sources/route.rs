//! HTTPRoutes, GRPCRoutes and TLSRoutes as a source. A route gets one binding for each of its Gateways.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{
    Surroundings,
    annotations::ExternalDns,
    desired::{DesiredBindings, targets_source},
    gateway::{self, GROUP, Gateway},
    parent::Parent,
};
use crate::{
    api::{DnsBindingSpec, reasons::dns::DnsReason},
    dns::{
        budget::{self, text_bytes},
        name,
    },
    k8s::{key::ObjectKey, kind::Kind},
};

pub static HTTP_KIND: Kind = Kind::new("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes");
pub static GRPC_KIND: Kind = Kind::new("gateway.networking.k8s.io/v1", "GRPCRoute", "grpcroutes");
pub static TLS_KIND: Kind = Kind::new("gateway.networking.k8s.io/v1", "TLSRoute", "tlsroutes");
const HOSTNAME_SOURCE: &str = "gateway-hostname-source";

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// A route without host names has one empty name, which takes those of the listeners.
    hostnames: Vec<String>,
    /// Those of `spec.parentRefs` that have not refused the route.
    attachments: Vec<Attachment>,
    has_listener_set: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Attachment {
    gateway: ObjectKey,
    section: Option<String>,
    port: Option<u16>,
    /// False while the status is empty or stale, which adds no name and removes none.
    is_accepted: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    hostnames: Vec<String>,
    parent_refs: Vec<ParentRef>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ParentRef {
    group: Option<String>,
    kind: Option<String>,
    namespace: Option<String>,
    name: String,
    section_name: Option<String>,
    port: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    parents: Vec<ParentStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ParentStatus {
    parent_ref: ParentRef,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    observed_generation: Option<i64>,
}

impl ParentRef {
    /// `None` unless the parent is a Gateway.
    fn gateway(&self, route_namespace: &str) -> Option<ObjectKey> {
        let is_gateway =
            self.group.as_deref().unwrap_or(GROUP) == GROUP && self.kind.as_deref().unwrap_or("Gateway") == "Gateway";
        is_gateway.then(|| ObjectKey::new(self.namespace.as_deref().unwrap_or(route_namespace), &*self.name))
    }
}

impl Route {
    pub fn new(spec: Spec, status: &Status, namespace: &str, generation: i64) -> Self {
        let attachment = |parent: &ParentRef| {
            let gateway = parent.gateway(namespace)?;
            let reports = status.parents.iter().filter(|ParentStatus { parent_ref: reported, .. }| {
                reported.gateway(namespace).as_ref() == Some(&gateway)
                    && reported.section_name == parent.section_name
                    && (reported.port.is_none() || reported.port == parent.port)
            });
            let conditions: Vec<_> =
                reports.flat_map(|report| &report.conditions).filter(|c| c.r#type == "Accepted").collect();
            let is_accepted = conditions.iter().any(|condition| condition.status == "True");
            let is_refusal = |condition: &&Condition| {
                condition.status == "False"
                    && condition.observed_generation.is_none_or(|observed| observed >= generation)
            };
            let attachment =
                Attachment { gateway, section: parent.section_name.clone(), port: parent.port, is_accepted };
            (is_accepted || !conditions.iter().any(is_refusal)).then_some(attachment)
        };
        Self {
            attachments: spec.parent_refs.iter().filter_map(attachment).collect(),
            has_listener_set: spec.parent_refs.iter().any(|parent| parent.kind.as_deref() == Some("ListenerSet")),
            hostnames: if spec.hostnames.is_empty() { vec![String::new()] } else { spec.hostnames },
        }
    }

    pub fn bytes(&self) -> usize {
        text_bytes(&self.hostnames) + text_bytes(self.gateways().flat_map(|key| [&key.namespace, &key.name]))
    }

    pub fn gateways(&self) -> impl Iterator<Item = &ObjectKey> {
        self.attachments.iter().map(|attachment| &attachment.gateway)
    }

    pub fn add_external_dns(
        &self,
        parent: &Parent,
        annotations: &ExternalDns,
        around: &Surroundings,
        desired: &mut DesiredBindings,
    ) {
        annotations.warn_of_ignored(&[ExternalDns::HOSTNAME, HOSTNAME_SOURCE], desired);
        if self.has_listener_set {
            desired.ignore("Moorline publishes no names through a ListenerSet. Write a DnsBinding for them.".into());
        }
        let hosts = annotations.hosts(&self.hostnames, HOSTNAME_SOURCE, desired);
        let hosts: Vec<_> = hosts.into_iter().map(|host| name::normalized(host).unwrap_or(host.into())).collect();
        for key in self.gateways().collect::<BTreeSet<_>>() {
            let role = format!("gateway/{key}");
            let Some(gateway) = around.gateways.get(key) else {
                desired.is_incomplete = true;
                continue;
            };
            if gateway.is_stub {
                let note =
                    format!("The names at the Gateway {key} are not updated. {}", budget::exceeded_message("Gateways"));
                desired.warnings.push((DnsReason::LimitExceeded, note));
                desired.push(&role, None);
                continue;
            }
            let names = self.names_at(parent, key, gateway, &hosts, around);
            if names.is_empty() || annotations.filter.is_some_and(|filter| !filter.matches_gateway(key, gateway)) {
                continue;
            }
            let targets = ExternalDns::unchecked(&gateway.annotations, annotations.filter);
            let source = targets.target_or(Ok(targets_source(&gateway.addresses)));
            if source == Ok(None) {
                // A controller that restarts may wipe the Gateway's status for a moment.
                desired.push(&role, None);
                continue;
            }
            let share_group = format!("gateway/{}", gateway.class);
            let spec_for = |source| DnsBindingSpec { share_group, ..annotations.spec(source) };
            if let Some(binding) = desired.add(&role, names.keys().copied(), source, spec_for) {
                binding.unconfirmed =
                    names.iter().filter(|(_, accepted)| !**accepted).map(|(name, _)| (*name).into()).collect();
            }
        }
    }

    /// The names that the route has at one Gateway, each with whether the Gateway has accepted it.
    fn names_at<'a>(
        &self,
        parent: &Parent,
        key: &ObjectKey,
        gateway: &'a Gateway,
        hosts: &'a [String],
        around: &Surroundings,
    ) -> BTreeMap<&'a str, bool> {
        let mut names = BTreeMap::new();
        for attachment in self.attachments.iter().filter(|attachment| attachment.gateway == *key) {
            let listeners = gateway.listeners.iter().filter(|listener| {
                attachment.section.as_ref().is_none_or(|section| *section == listener.name)
                    && attachment.port.is_none_or(|port| port == listener.port)
                    && listener.allows(parent.kind, key.namespace == parent.key.namespace, &around.namespace_labels)
            });
            for listener in listeners {
                for name in hosts.iter().filter_map(|host| gateway::intersect(&listener.hostname, host)) {
                    *names.entry(name).or_default() |= attachment.is_accepted;
                }
            }
        }
        names
    }
}
