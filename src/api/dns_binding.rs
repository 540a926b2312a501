use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema;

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
    doc = "DNS names that follow nodes, a Service or fixed targets.",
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
    /// The names, in any case, with or without a final dot. "{node}" in a name gives one name per node.
    #[schemars(length(min = 1, max = 256), inner(length(min = 1, max = 254)))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(name, !name.trim().matches('[ /:,]'))",
        "message": "each entry must be one DNS name, with no space, comma, scheme or port",
    }]))]
    pub names: Vec<String>,
    /// The DnsProvider to use; absent: for each name, the one with the longest matching zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub provider: Option<String>,
    /// How long resolvers may keep an answer, in seconds.
    #[serde(default = "default_ttl")]
    #[schemars(range(max = 2_147_483_647))]
    pub ttl: u32,
    /// What the names point at. Set exactly one field.
    pub source: DnsSource,
    /// What to publish when nodes match but none is Ready. The cause is then more often the
    /// control plane than the nodes, so the default is PublishAll.
    #[serde(default)]
    pub when_none_ready: WhenNoneReady,
    /// The most addresses per name and family. Beyond it a stable subset is published.
    #[serde(default = "default_max_addresses")]
    #[schemars(range(min = 1, max = 2000))]
    pub max_addresses: u32,
    /// Tags for the instances in Consul.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 255)))]
    pub tags: Vec<String>,
    /// Leaves what is published as it is.
    #[serde(default)]
    pub suspend: bool,
    /// Joins its addresses with those of other shared bindings in this namespace that have the same name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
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
    "rule": "[has(self.nodes), has(self.service), has(self.alias), has(self.targets)].exists_one(set, set)",
    "message": "set exactly one of nodes, service, alias and targets",
}]))]
pub struct DnsSource {
    /// The addresses of nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<NodesSource>,
    /// The addresses at which a Service in this namespace is reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceSource>,
    /// A kops alias, such as node/shop-17/internal or node/role=control-plane/external.
    /// It ignores readiness.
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
}

/// Nodes whose addresses are published.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodesSource {
    /// Which nodes; absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
    /// Which of a node's addresses.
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
    /// For a NodePort Service, which nodes; absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub node_selector: Option<LabelSelector>,
    /// For a NodePort Service, which of a node's addresses.
    #[serde(default)]
    pub address_type: AddressType,
}

/// A choice among a node's addresses, for A and AAAA records alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum AddressType {
    /// Its InternalIP addresses.
    #[default]
    Internal,
    /// Its ExternalIP addresses.
    External,
    /// Its ExternalIP addresses if it has any, else its InternalIP addresses.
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
    /// About the first 64 record sets; while it is suspended, all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8192))]
    pub records: Vec<PublishedRecord>,
    /// How many record sets there are in all.
    #[serde(default)]
    pub record_count: u32,
    /// How many values they hold in all.
    #[serde(default)]
    pub value_count: u32,
    /// The names of the spec that it holds against other bindings, each as provider/name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 512), inner(length(max = 2048)))]
    pub held_names: Vec<String>,
    /// What counts against the limits of spec.dns.limits in the MoorlineConfig.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admitted: Option<AdmittedSize>,
    /// The spec that was last admitted, as JSON. It stays in force while a later one is past a limit.
    /// It is present only then, or when the list of records is cut short.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 262_144))]
    pub admitted_spec: Option<String>,
    /// The first 64 names that are not published, each with its cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub problems: Vec<NameProblem>,
    /// Ready: the providers have accepted the present records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// The size at which a binding was admitted. Past a limit it is held at this size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AdmittedSize {
    /// How many names it counts as.
    #[serde(default)]
    pub names: u32,
    /// How many values it counts as.
    #[serde(default)]
    pub values: u32,
    /// How many nodes it uses.
    #[serde(default)]
    pub nodes: u32,
    /// How many ports of its Service it uses.
    #[serde(default)]
    pub ports: u32,
    /// The most addresses that it has per name and family.
    #[serde(default)]
    pub addresses: u32,
}

/// The values of one name and type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PublishedRecord {
    /// The name, in lower case and with no final dot.
    #[schemars(length(max = 254))]
    pub name: String,
    /// A, AAAA, CNAME or SRV.
    #[serde(rename = "type")]
    #[schemars(length(max = 16))]
    pub type_: String,
    /// The DnsProvider that holds it.
    #[schemars(length(max = 253))]
    pub provider: String,
    /// How long resolvers may keep it, in seconds.
    #[serde(default)]
    pub ttl: u32,
    /// The first 32 values; while the binding is suspended, all of them.
    #[schemars(length(max = 2000), inner(length(max = 300)))]
    pub values: Vec<String>,
    /// How many values there are in all.
    pub count: u32,
}

/// Why one name is not published.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NameProblem {
    /// The name.
    #[schemars(length(max = 1024))]
    pub name: String,
    /// The cause, as one word for programs.
    #[schemars(length(max = 64))]
    pub reason: String,
    /// The cause and its cure, for people.
    #[schemars(length(max = 2048))]
    pub message: String,
}
