//! The Gateway API's Gateways: their addresses, and which routes and host names their listeners take.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;

use super::{annotations::ExternalDns, desired::targets_source, parent::ParentKind};
use crate::{
    dns::{
        budget::{Budgeted, text_bytes},
        records::Value,
        views::{self, reported_targets},
    },
    k8s::{
        kind::Kind,
        selector::{Annotations, Labels, Selector},
        view::Meta,
    },
};

pub const GROUP: &str = "gateway.networking.k8s.io";
pub static KIND: Kind = Kind::new("gateway.networking.k8s.io/v1", "Gateway", "gateways");

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Raw")]
pub struct Gateway {
    pub class: String,
    pub labels: Labels,
    pub listeners: Vec<Listener>,
    pub addresses: Vec<Value>,
    /// Only `target`, under any prefix.
    pub annotations: Annotations,
    /// Nothing is known, because the Gateway did not fit the namespace's memory budget.
    pub is_stub: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Listener {
    pub name: String,
    /// Empty if the listener takes any.
    pub hostname: String,
    pub port: u16,
    protocol: String,
    allowed_routes: AllowedRoutes,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct AllowedRoutes {
    namespaces: AllowedNamespaces,
    kinds: Vec<RouteKind>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct AllowedNamespaces {
    from: Option<String>,
    selector: Option<LabelSelector>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct RouteKind {
    group: Option<String>,
    kind: String,
}

#[derive(Deserialize)]
struct Raw {
    metadata: Meta,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    gateway_class_name: String,
    listeners: Vec<Listener>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    r#type: Option<String>,
    value: String,
}

impl From<Raw> for Gateway {
    fn from(Raw { metadata, spec, status }: Raw) -> Self {
        let (spec, mut addresses) = (spec.unwrap_or_default(), status.unwrap_or_default().addresses);
        // Other types, such as NamedAddress, mean something only to the implementation.
        addresses.retain(|address| matches!(address.r#type.as_deref(), None | Some("IPAddress" | "Hostname")));
        Self {
            class: spec.gateway_class_name,
            labels: metadata.labels,
            listeners: spec.listeners,
            addresses: reported_targets(addresses.into_iter().map(|address| address.value)),
            annotations: metadata.annotations.into_iter().filter(|(key, _)| key.ends_with("/target")).collect(),
            is_stub: false,
        }
    }
}

impl Budgeted for Gateway {
    fn bytes(&self) -> usize {
        // A listener is mostly text, so its debug form is a fair estimate, with a selector of any size too.
        format!("{:?}", self.listeners).len()
            + text_bytes(self.annotations.iter().chain(&self.labels).flat_map(|(key, value)| [key, value]))
    }

    fn make_stub(&mut self) {
        *self = Self { is_stub: true, ..Self::default() };
    }
}

/// For a binding's `source.gateway`. Like the names of its routes, it follows the Gateway's `target` annotation.
pub fn decode_as_source(json: &str) -> serde_json::Result<views::Service> {
    let gateway: Gateway = serde_json::from_str(json)?;
    let source = ExternalDns::unchecked(&gateway.annotations, None).target_or(Ok(targets_source(&gateway.addresses)));
    let targets = source.ok().flatten().and_then(|source| source.targets);
    Ok(views::Service::at(targets.map_or(gateway.addresses, views::parse_targets)))
}

impl Listener {
    /// Whether a route of this kind may attach, from a namespace with these labels.
    pub fn allows(&self, kind: ParentKind, is_same_namespace: bool, namespace_labels: &Labels) -> bool {
        let AllowedRoutes { namespaces, kinds } = &self.allowed_routes;
        let has_protocol = match kind {
            ParentKind::TlsRoute => self.protocol == "TLS",
            _ => self.protocol == "HTTP" || self.protocol == "HTTPS",
        };
        let is_kind =
            |listed: &RouteKind| listed.kind == kind.kind().name && listed.group.as_deref().unwrap_or(GROUP) == GROUP;
        let allows_namespace = match (namespaces.from.as_deref().unwrap_or("Same"), &namespaces.selector) {
            ("All", _) => true,
            ("Same", _) => is_same_namespace,
            ("Selector", Some(selector)) => Selector::new(Some(selector)).is_ok_and(|s| s.matches(namespace_labels)),
            _ => false,
        };
        has_protocol && allows_namespace && (kinds.is_empty() || kinds.iter().any(is_kind))
    }
}

/// The narrower of two host names, if one covers the other. An empty name covers all, and a wildcard covers one or
/// more labels.
pub fn intersect<'a>(one: &'a str, other: &'a str) -> Option<&'a str> {
    let covers = |wide: &str, narrow: &str| {
        wide.is_empty() || wide == narrow || wide.strip_prefix('*').is_some_and(|suffix| narrow.ends_with(suffix))
    };
    let narrower = if covers(one, other) { Some(other) } else { covers(other, one).then_some(one) };
    narrower.filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_narrower_host_name_wins() {
        for (one, other, expected) in [
            ("a.test", "a.test", Some("a.test")),
            ("a.test", "b.test", None),
            ("*.a.test", "x.y.a.test", Some("x.y.a.test")),
            ("*.a.test", "a.test", None),
            ("*.a.test", "xa.test", None),
            ("*.test", "*.a.test", Some("*.a.test")),
            ("", "*.a.test", Some("*.a.test")),
            ("", "", None),
        ] {
            assert_eq!([intersect(one, other), intersect(other, one)], [expected; 2], "{one} {other}");
        }
    }
}
