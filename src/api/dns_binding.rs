//! The DnsBinding resource.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{RecordType, schema};

/// The names to publish, and what they point at.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "moorline.dev",
    version = "v1alpha1",
    category = "moorline",
    derive = "PartialEq",
    kind = "DnsBinding",
    namespaced,
    shortname = "dnsb",
    category = "bindings",
    status = "DnsBindingStatus",
    doc = "DNS names that follow nodes, a Service, an Ingress or a Gateway, or have fixed records.",
    printcolumn(name = "Names", type_ = "string", json_path = ".spec.names"),
    printcolumn(name = "Provider", type_ = "string", json_path = ".status.records[0].provider"),
    printcolumn(name = "Records", type_ = "integer", json_path = ".status.recordCount"),
    printcolumn(name = "Values", type_ = "integer", json_path = ".status.valueCount"),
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
pub struct DnsBindingSpec {
    /// The DNS names to publish. Case and a trailing dot are ignored. A name with "{node}" expands to
    /// one name per node. "{pod}" gives one per ready member of a headless Service, and "{hostname}" one per
    /// ready member that has a host name.
    #[schemars(length(min = 1, max = 256), inner(length(min = 1, max = 254)))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(name, !name.trim().matches('[ /:,]'))",
        "message": "each entry must be one DNS name, with no space, comma, scheme or port",
    }]))]
    pub names: Vec<String>,
    /// The DnsProvider to use. By default each name goes to the provider with the longest matching zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub provider: Option<String>,
    /// DnsProviders that are passed over when the provider is chosen by zone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 253)))]
    pub skip_providers: Vec<String>,
    /// How long resolvers may cache an answer, in seconds.
    #[serde(default = "default_ttl")]
    #[schemars(range(max = 2_147_483_647))]
    pub ttl: u32,
    /// What the names point at. Set exactly one field.
    pub source: DnsSource,
    /// What to publish when nodes match but none is Ready. The default is PublishAll, because a control plane
    /// problem is more likely than the failure of every node.
    #[serde(default)]
    pub when_none_ready: WhenNoneReady,
    /// The maximum number of addresses per name and IP family. If there are more, a stable subset is published.
    #[serde(default = "default_max_addresses")]
    #[schemars(range(min = 1, max = 2000))]
    pub max_addresses: u32,
    /// Tags for the service instances in Consul.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 255)))]
    pub tags: Vec<String>,
    /// Stops updating the records. Those already published stay as they are.
    #[serde(default)]
    pub suspend: bool,
    /// Merges this binding's addresses with those of other shared bindings in this namespace that publish the same
    /// DNS name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// Shared bindings that have different groups are not merged. A binding without a group merges with any.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 300))]
    pub share_group: String,
    /// Lets the clusters in the DnsProvider's shareWith add their addresses to the names. Each cluster's binding
    /// must set this. It needs an RFC 2136 or Route 53 provider.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared_across_clusters: bool,
    /// Settings that only a Consul provider uses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consul: Option<ConsulOptions>,
    /// Settings that only a Route 53 provider uses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route53: Option<Route53Options>,
    /// Settings that only a Cloudflare provider uses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloudflare: Option<CloudflareOptions>,
}

/// How a binding is registered in Consul.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConsulOptions {
    /// The only port to register: a number, or the name of one of the Service's ports. By default each of the
    /// Service's ports is a Consul service of its own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 63))]
    pub port: String,
    /// Metadata for the service instances. A key has letters, digits, dashes and underscores.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "schema::consul_meta")]
    pub meta: BTreeMap<String, String>,
}

/// How a binding is published in Route 53.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Route53Options {
    /// Whether a host name is published as an alias record instead of a CNAME. The apex of a zone is always an alias.
    #[serde(default)]
    pub alias: bool,
}

/// How a binding is published at Cloudflare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CloudflareOptions {
    /// Whether traffic goes through Cloudflare's proxy. It overrides the DnsProvider's setting.
    #[serde(default)]
    pub proxied: bool,
}

fn default_ttl() -> u32 {
    30
}

fn default_max_addresses() -> u32 {
    100
}

/// Where a binding's values come from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.nodes), has(self.service), has(self.alias), has(self.targets), has(self.ingress), \
             has(self.gateway), has(self.records)].exists_one(set, set)",
    "message": "set exactly one of nodes, service, alias, targets, ingress, gateway and records",
}]))]
pub struct DnsSource {
    /// The addresses of nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<NodesSource>,
    /// The addresses at which a Service in this namespace is reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceSource>,
    /// A kops alias, such as node/shop-17/internal or node/role=control-plane/external.
    /// Nodes are published whether or not they are Ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 280), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('(?i)^node/(role=)?[^/= ]+/(internal|external)$')",
        "message": "must be node/<name>/internal or node/role=<role>/internal, or the same with external",
    }]))]
    pub alias: Option<String>,
    /// IPv4 and IPv6 addresses, or one host name, which gives a CNAME.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 2000), inner(length(min = 1, max = 254)))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "size(self) == 1 || self.all(target, isIP(target.trim()))",
        "message": "must be IP addresses, or a single host name",
    }]))]
    pub targets: Option<Vec<String>>,
    /// The load balancer of an Ingress in this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress: Option<ObjectSource>,
    /// The addresses of a Gateway in this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<ObjectSource>,
    /// Fixed records of any type in the DnsProvider's allowedTypes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 16))]
    pub records: Option<Vec<FixedRecords>>,
}

/// An object in the binding's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectSource {
    /// The object's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// Values of one record type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FixedRecords {
    /// The record type.
    #[serde(rename = "type")]
    pub type_: RecordType,
    /// The values as in a zone file, such as "10 mail.example.com". A TXT value needs no quotes.
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 4096)))]
    pub values: Vec<String>,
}

/// Nodes whose addresses are published.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodesSource {
    /// Selects the nodes. By default, all nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
    /// Which of a node's addresses to publish.
    #[serde(default)]
    pub address_type: AddressType,
    /// Leaves out nodes that are not Ready or are being deleted.
    #[serde(default = "schema::yes")]
    pub ready_only: bool,
}

/// A Service whose addresses are published.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceSource {
    /// The Service's name.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// For a NodePort Service, selects the nodes. By default, all nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub node_selector: Option<LabelSelector>,
    /// For a NodePort Service, which of a node's addresses to publish.
    #[serde(default)]
    pub address_type: AddressType,
    /// For a NodePort Service, leaves out the nodes that are cordoned.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclude_cordoned: bool,
    /// For a NodePort Service, how its SRV records are named. The default is Port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub srv_names: Option<SrvNames>,
    /// Other addresses to publish than those that the Service's type implies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses: Option<ServiceAddresses>,
}

/// The first label of a NodePort Service's SRV records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum SrvNames {
    /// The port's name, or the Service's name if the port has none.
    #[default]
    Port,
    /// The Service's name, as in external-dns.
    Service,
    /// There are no SRV records.
    Omit,
}

/// A choice among the addresses that belong to a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum ServiceAddresses {
    /// The addresses of its ready endpoints.
    Endpoints,
    /// The addresses of the nodes that its ready endpoints are on, chosen by addressType.
    EndpointNodes,
    /// Its spec.externalIPs.
    ExternalIPs,
}

/// A choice among a node's addresses, for A and AAAA records alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum AddressType {
    /// The node's InternalIP addresses.
    #[default]
    Internal,
    /// The node's ExternalIP addresses.
    External,
    /// The node's ExternalIP addresses if it has any, else its InternalIP addresses.
    ExternalThenInternal,
}

/// What to publish when no matching node is Ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum WhenNoneReady {
    /// Every matching node.
    #[default]
    PublishAll,
    /// Nothing.
    Withdraw,
}

/// What is published.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsBindingStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Roughly the first 64 record sets, or all of them while the binding is suspended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8192))]
    pub records: Vec<PublishedRecord>,
    /// The total number of record sets.
    #[serde(default)]
    pub record_count: u32,
    /// The total number of values in all record sets.
    #[serde(default)]
    pub value_count: u32,
    /// The names in the spec for which this binding takes precedence over other bindings, each as provider/name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 512), inner(length(max = 2048)))]
    pub held_names: Vec<String>,
    /// The names that have gone to another provider because theirs was deleted, each as provider/name. They go back
    /// if that provider is created again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 512), inner(length(max = 2048)))]
    pub displaced_names: Vec<String>,
    /// The size that counts against the MoorlineConfig's spec.dns.limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admitted: Option<AdmittedSize>,
    /// The spec that was last admitted, as JSON. It stays in effect while a newer spec exceeds a limit.
    /// This field is set only then, or when the list of records is truncated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 262_144))]
    pub admitted_spec: Option<String>,
    /// The first 64 names that are not published, each with its cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub problems: Vec<NameProblem>,
    /// Ready is True when the providers have accepted the current records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// The size at which a binding was admitted. A binding that would exceed a limit stays at this size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AdmittedSize {
    /// The number of names charged to the binding.
    #[serde(default)]
    pub names: u32,
    /// The number of values charged to the binding.
    #[serde(default)]
    pub values: u32,
    /// The number of nodes that the binding uses.
    #[serde(default)]
    pub nodes: u32,
    /// The number of Service ports that the binding uses.
    #[serde(default)]
    pub ports: u32,
    /// The binding's largest number of addresses per name and IP family.
    #[serde(default)]
    pub addresses: u32,
}

/// The values of one name and type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PublishedRecord {
    /// The DNS name, in lower case and with no trailing dot.
    #[schemars(length(max = 254))]
    pub name: String,
    /// The record type, such as A.
    #[serde(rename = "type")]
    #[schemars(length(max = 16))]
    pub type_: String,
    /// The DnsProvider that publishes the record set.
    #[schemars(length(max = 253))]
    pub provider: String,
    /// How long resolvers may cache the record set, in seconds.
    #[serde(default)]
    pub ttl: u32,
    /// The first 32 values, or all of them while the binding is suspended.
    #[schemars(length(max = 2000), inner(length(max = 16_500)))]
    pub values: Vec<String>,
    /// The total number of values.
    pub count: u32,
    /// Another binding holds the name, and has the same records.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held_by_other: bool,
}

/// Why one name is not published.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NameProblem {
    /// The DNS name.
    #[schemars(length(max = 1024))]
    pub name: String,
    /// The cause, as a machine-readable CamelCase word.
    #[schemars(length(max = 64))]
    pub reason: String,
    /// A human-readable description of the cause and the remedy.
    #[schemars(length(max = 2048))]
    pub message: String,
}
