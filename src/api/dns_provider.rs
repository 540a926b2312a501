//! The DnsProvider resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Duration, schema};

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
    "rule": "[has(self.builtin), has(self.rfc2136), has(self.consul), has(self.route53), has(self.dnsEndpoint)]\
             .exists_one(set, set)",
    "message": "set exactly one of builtin, rfc2136, consul, route53 and dnsEndpoint",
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
}

/// Settings of the built-in server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuiltinProvider {
    /// The host names for the zones' NS records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 254)))]
    pub nameservers: Vec<String>,
    /// The addresses or ranges that may transfer the zones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 49)), extend("x-kubernetes-validations" = [{
        "rule": "self.all(client, isIP(client) || isCIDR(client))",
        "message": "each entry must be an IP address or a range such as 192.0.2.0/24",
    }]))]
    pub allow_transfer: Vec<String>,
    /// The secondary servers to notify of each change, as host or host:port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 260)))]
    pub notify: Vec<String>,
}

/// Settings for RFC 2136 dynamic updates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rfc2136Provider {
    /// The primary server, as host or host:port.
    #[schemars(length(min = 1, max = 260))]
    pub server: String,
    /// The key that signs updates. Without a key, updates are unsigned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tsig: Option<Tsig>,
}

/// A TSIG key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tsig {
    /// The key's name at the server.
    #[schemars(length(min = 1, max = 254))]
    pub key_name: String,
    /// The key's algorithm, such as hmac-sha256 or hmac-sha512.
    #[serde(default = "default_algorithm")]
    #[schemars(length(min = 1, max = 64))]
    pub algorithm: String,
    /// The Secret that holds the key, in base64 as in the server's own configuration.
    pub secret_ref: SecretKeyRef,
}

fn default_algorithm() -> String {
    "hmac-sha256".into()
}

/// Settings for a Consul catalog.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConsulProvider {
    /// The HTTP API, such as http://consul:8500.
    #[schemars(length(min = 1, max = 2048))]
    pub address: String,
    /// The Secret that holds the ACL token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_secret_ref: Option<SecretKeyRef>,
    /// A Secret with ca.crt to verify the server, and tls.crt and tls.key if the server requires a client certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_secret_ref: Option<SecretRef>,
    /// The synthetic Consul node that holds the service instances. By default its name is derived from the owner ID.
    /// It must not be the name of a Consul agent.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub node_name: String,
    /// Creates a DnsBinding for each matching NodePort Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync_services: Option<SyncServices>,
}

/// The NodePort Services to register in Consul.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SyncServices {
    /// Selects the Services. By default, all NodePort Services.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
    /// The Consul service's name. It may use {service} and {namespace}.
    #[serde(default = "default_name_template")]
    #[schemars(length(min = 1, max = 253))]
    pub name_template: String,
}

fn default_name_template() -> String {
    "{service}".into()
}

/// Settings for Amazon Route 53.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Route53Provider {
    /// The hosted zone's ID.
    #[serde(rename = "hostedZoneID")]
    #[schemars(length(min = 1, max = 64))]
    pub hosted_zone_id: String,
    /// The AWS region, which chooses the partition.
    #[serde(default = "default_region")]
    #[schemars(length(min = 1, max = 64))]
    pub region: String,
    /// A URL to use in place of Amazon's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 2048))]
    pub endpoint: String,
    /// A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. By default the standard credential chain is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials_secret_ref: Option<SecretRef>,
}

fn default_region() -> String {
    "us-east-1".into()
}

/// Settings for DNSEndpoint objects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsEndpointProvider {
    /// Ends SRV targets with a dot, which external-dns 0.22 requires and 0.14 rejects.
    #[serde(default = "schema::yes")]
    pub srv_final_dot: bool,
}

/// A Secret in the operator's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// One value of a Secret in the operator's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretKeyRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The key within the Secret.
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
}

/// Whether the provider works.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsProviderStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The provider's type: builtin, rfc2136, consul, route53 or dnsEndpoint.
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
