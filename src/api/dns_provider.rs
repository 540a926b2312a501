//! The DnsProvider resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    BuiltinProvider, CloudflareProvider, ConsulProvider, DnsEndpointProvider, Duration, ProviderSources, RecordType,
    Rfc2136Provider, Route53Provider, WebhookProvider, schema,
};

/// DNS zones, who may publish in them, and the server that hosts them.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "moorline.dev",
    version = "v1alpha1",
    category = "moorline",
    derive = "PartialEq",
    kind = "DnsProvider",
    shortname = "dnsp",
    status = "DnsProviderStatus",
    doc = "A DNS server or service to which DnsBindings are published.",
    printcolumn(name = "Type", type_ = "string", json_path = ".status.type"),
    printcolumn(name = "Zones", type_ = "string", json_path = ".spec.zones"),
    printcolumn(name = "Records", type_ = "integer", json_path = ".status.recordCount"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = "1",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.builtin), has(self.rfc2136), has(self.consul), has(self.route53), has(self.dnsEndpoint), \
             has(self.cloudflare), has(self.webhook)].exists_one(set, set)",
    "message": "set exactly one of builtin, rfc2136, consul, route53, dnsEndpoint, cloudflare and webhook",
}, {
    "rule": "self.deletionPolicy != 'HandBack' || (has(self.adopt) && has(self.adopt.owners) && \
             size(self.adopt.owners) > 0 && !has(self.builtin) && !has(self.consul) && !has(self.dnsEndpoint))",
    "message": "HandBack needs external-dns's owner ID in adopt.owners, and the type rfc2136, route53, cloudflare or webhook",
}, {
    "rule": "!has(self.shareWith) || size(self.shareWith) == 0 || has(self.rfc2136) || has(self.route53)",
    "message": "shareWith needs conditional writes, which only rfc2136 and route53 have",
}]))]
pub struct DnsProviderSpec {
    /// The zones that this provider hosts. For Consul, use service.consul.
    #[schemars(length(min = 1, max = 64), inner(length(min = 1, max = 254)))]
    pub zones: Vec<String>,
    /// Selects the namespaces whose bindings may use this provider. {} selects all.
    #[schemars(schema_with = "schema::selector")]
    pub namespace_selector: LabelSelector,
    /// Patterns for the names that bindings may publish, such as "*.{namespace}.example.com".
    /// By default, any name in the zones that does not start with "_".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), inner(length(min = 1, max = 254)))]
    pub allowed_names: Option<Vec<String>>,
    /// The record types that bindings may publish. By default A, AAAA, CNAME and SRV.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 16))]
    pub allowed_types: Option<Vec<RecordType>>,
    /// Of several providers with the same zone, the one with the highest priority gets the names. The default is 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// Which objects feed this provider while the MoorlineConfig's spec.dns.annotations has external-dns. An object
    /// goes to every provider whose zones and sources match it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sources: Option<ProviderSources>,
    /// The owner IDs of other clusters whose addresses may stand under one name with this cluster's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 63)))]
    pub share_with: Vec<String>,
    /// Takes over records from external-dns or from an earlier Moorline owner ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopt: Option<Adoption>,
    /// What happens to the records when this DnsProvider is deleted.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Computes and reports the changes, but does not apply them.
    #[serde(default)]
    pub dry_run: bool,
    /// How often all records are read back, to revert outside edits and remove leftover records. The default is 5m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resync_interval: Option<Duration>,
    /// Moorline's own authoritative server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub builtin: Option<BuiltinProvider>,
    /// A server that takes dynamic updates, such as BIND, Knot or PowerDNS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rfc2136: Option<Rfc2136Provider>,
    /// A Consul catalog.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consul: Option<ConsulProvider>,
    /// An Amazon Route 53 hosted zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route53: Option<Route53Provider>,
    /// DNSEndpoint objects, which external-dns publishes to any of its providers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_endpoint: Option<DnsEndpointProvider>,
    /// A zone at Cloudflare.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloudflare: Option<CloudflareProvider>,
    /// A server that speaks external-dns's webhook protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub webhook: Option<WebhookProvider>,
}

/// Whose records may be taken over, and how external-dns named its markers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.txtPrefix) || !has(self.txtSuffix) || self.txtPrefix == '' || self.txtSuffix == ''",
    "message": "set txtPrefix or txtSuffix, not both",
}]))]
pub struct Adoption {
    /// The owner IDs whose records may be taken over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 253)))]
    pub owners: Vec<String>,
    /// The value of external-dns's --txt-prefix.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub txt_prefix: String,
    /// The value of external-dns's --txt-suffix.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub txt_suffix: String,
    /// The value of external-dns's --txt-wildcard-replacement.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 63))]
    pub wildcard_replacement: String,
}

/// What happens to a deleted provider's records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    /// The records are removed.
    #[default]
    Delete,
    /// The records stay at the server.
    Retain,
    /// The records stay at the server, and are marked as external-dns marks them, for the first of adopt.owners.
    HandBack,
}

/// Whether the provider works.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsProviderStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The provider's type: builtin, rfc2136, consul, route53, dnsEndpoint, cloudflare or webhook.
    #[serde(default, rename = "type", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32))]
    pub type_: Option<String>,
    /// The number of record sets that bindings ask this provider to publish.
    #[serde(default)]
    pub record_count: u32,
    /// The owner ID that marks this provider's records.
    #[serde(default, rename = "ownerID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub owner_id: Option<String>,
    /// What was found when the provider's records were first listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_read: Option<FirstRead>,
    /// The zones in which an RFC 2136 provider may have records. A zone that was removed from the spec stays listed
    /// until its records are deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 254)))]
    pub managed_zones: Vec<String>,
    /// The zones that the built-in server answers for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub zones: Vec<ZoneStatus>,
    /// Ready is True when the provider is reachable and accepts changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// The first listing of a provider's records. Records that have this cluster's owner ID but no binding are spared
/// from deletion for ten minutes, since a restore may be under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FirstRead {
    /// When the records were first listed.
    #[schemars(schema_with = "schema::time")]
    pub time: Time,
    /// The number of names that have no binding but are still spared, because a restore may be under way.
    #[serde(default)]
    pub spared_count: u32,
    /// The first 64 of the spared names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 254)))]
    pub spared: Vec<String>,
    /// No listing has covered every zone yet, so any of the provider's records may be from a backup.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incomplete: bool,
}

/// The version of a built-in zone, on which all replicas agree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ZoneStatus {
    /// The zone's name.
    #[schemars(length(max = 254))]
    pub name: String,
    /// The serial number in the zone's SOA record.
    pub serial: u32,
    /// A digest of the zone's records at this serial number.
    #[schemars(length(max = 64))]
    pub digest: String,
}
