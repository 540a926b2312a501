//! external-dns's `Endpoint`: one record set, as it stands in a DNSEndpoint and in the webhook protocol.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::records::{Type, Value};
use crate::k8s::kind::Kind;

pub static KIND: Kind = Kind::new("externaldns.k8s.io/v1alpha1", "DNSEndpoint", "dnsendpoints");
/// On the DNSEndpoints that Moorline writes. The value is a hash of the DnsProvider's name, because the name itself
/// may be too long for a label.
pub const PROVIDER_LABEL: &str = "moorline.dev/dns-provider";

/// A DNSEndpoint's spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    #[serde(deserialize_with = "or_empty")]
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub dns_name: String,
    pub record_type: String,
    #[serde(rename = "recordTTL")]
    pub record_ttl: i64,
    #[serde(deserialize_with = "or_empty")]
    pub targets: Vec<String>,
    /// Tells apart the sets of one name and type under a routing policy.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub set_identifier: String,
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub provider_specific: Vec<Property>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Property {
    pub name: String,
    pub value: String,
}

/// Go programs write an empty list or map as `null`.
pub fn or_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl Endpoint {
    pub fn new(name: &str, type_: Type, ttl: u32, targets: Vec<String>) -> Self {
        let (dns_name, record_type) = (name.into(), type_.as_str().into());
        Self { dns_name, record_type, record_ttl: ttl.into(), targets, ..Self::default() }
    }
}

/// A value as one of an endpoint's targets.
pub fn target(value: &Value, srv_final_dot: bool) -> String {
    match value {
        Value::Srv { .. } if srv_final_dot => format!("{value}."),
        _ => value.to_string(),
    }
}
