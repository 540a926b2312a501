//! The EdgeSync resource.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, LabelSelectorRequirement, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema;

/// Which nodes get a local copy, and what goes into it besides their pods.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "moorline.dev",
    version = "v1alpha1",
    category = "moorline",
    derive = "PartialEq",
    kind = "EdgeSync",
    shortname = "esync",
    status = "EdgeSyncStatus",
    doc = "Keeps a local copy on each selected node of everything that the node needs to run while disconnected.",
    printcolumn(name = "Selected", type_ = "integer", json_path = ".status.nodes.selected"),
    printcolumn(name = "Connected", type_ = "integer", json_path = ".status.nodes.connected"),
    printcolumn(name = "In-Sync", type_ = "integer", json_path = ".status.nodes.inSync"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Synced", type_ = "string", json_path = ".status.conditions[?(@.type==\"InSync\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = "1",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    ),
    printcolumn(
        name = "Lag",
        type_ = "string",
        priority = "1",
        json_path = ".status.conditions[?(@.type==\"InSync\")].message"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct EdgeSyncSpec {
    /// Selects the edge nodes. By default, the nodes with the label node-role.kubernetes.io/edge.
    #[serde(default = "default_node_selector")]
    #[schemars(schema_with = "schema::selector")]
    pub node_selector: LabelSelector,
    /// Selects the Services that are copied to the nodes. By default, all Services. default/kubernetes and the
    /// cluster's DNS are always copied.
    #[serde(default)]
    pub services: ServiceScope,
    /// Objects to copy in addition to those that the nodes' pods refer to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub extra: Vec<ExtraObjects>,
    /// Keeps the nodes' pods from being evicted during an outage.
    #[serde(default)]
    pub autonomy: Autonomy,
    /// Groups the nodes into sites, whose nodes keep each other's endpoints current without the cloud. By default,
    /// there are no sites.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site: Option<SiteGrouping>,
    /// Lets pods read the node's copy at the Service kubernetes while the node is offline, with their own token and CA.
    #[serde(default, skip_serializing_if = "std::ops::Not::not", rename = "inClusterAPI")]
    pub in_cluster_api: bool,
    /// The maximum size, in MiB, of one namespace's objects in each operator replica. The default is 256.
    /// The largest value among all EdgeSyncs applies.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "namespaceLimitMiB")]
    #[schemars(range(min = 1, max = 65_536))]
    pub namespace_limit_mib: Option<u32>,
}

fn default_node_selector() -> LabelSelector {
    let has_edge_role = LabelSelectorRequirement {
        key: "node-role.kubernetes.io/edge".into(),
        operator: "Exists".into(),
        values: None,
    };
    LabelSelector { match_expressions: Some(vec![has_edge_role]), match_labels: None }
}

/// Which nodes form a site.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SiteGrouping {
    /// The key of a Node label. Edge nodes with the same value of it are a site. Choose a key under
    /// node-restriction.kubernetes.io/, which a kubelet cannot set.
    #[schemars(length(min = 1, max = 317), pattern(schema::LABEL_KEY))]
    pub topology_key: String,
}

/// Selects Services. Each is copied with its EndpointSlices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceScope {
    /// Selects the Services' namespaces. By default, all namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub namespace_selector: Option<LabelSelector>,
    /// Selects the Services by their labels. By default, all Services.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
    /// Also copies the pods behind the Services, trimmed to names, labels, addresses, ports and readiness.
    #[serde(default)]
    pub backend_pods: bool,
}

/// Objects of any kind but Secret, by name or by label.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!(self.kind.lowerAscii() in ['secret', 'secrets']) || self.apiVersion.contains('/')",
        "message": "a node gets only the Secrets that its pods refer to; mount this one in a pod",
    },
    {"rule": "has(self.name) != has(self.selector)", "message": "set exactly one of name and selector"},
]))]
pub struct ExtraObjects {
    /// The objects' API version, such as v1 or apps/v1.
    #[schemars(length(min = 1, max = 317))]
    pub api_version: String,
    /// The objects' kind, such as ConfigMap.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The objects' namespace. Leave it out for all namespaces, or for a cluster-scoped kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
    /// Selects one object by its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub name: Option<String>,
    /// Selects objects by their labels. {} selects all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
}

/// How long a node may be disconnected before its pods are evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Autonomy {
    /// Patched into the tolerations of the nodes' pods, so that an outage of this length evicts no pod.
    /// 0 leaves the pods unchanged.
    #[schemars(range(max = 2_147_483_647))]
    pub toleration_seconds: u32,
}

impl Default for Autonomy {
    fn default() -> Self {
        Self { toleration_seconds: 86_400 }
    }
}

/// Whether the nodes are in sync.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EdgeSyncStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Counts of the nodes, across all replicas of the hub.
    #[serde(default)]
    pub nodes: NodeCounts,
    /// The first 32 nodes that are not in sync. Each selected Node also has the condition MoorlineEdgeSynced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub lagging: Vec<LaggingNode>,
    /// The first 1,000 nodes that call the hub although their Node does not exist. Every EdgeSync has the same list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(length(max = 253)))]
    pub unregistered: Vec<String>,
    /// Ready is True when the EdgeSync is valid and being served. InSync is True when every selected node is in sync.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// Counts of edge nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCounts {
    /// The number of nodes that match nodeSelector.
    pub selected: u32,
    /// The number of nodes that are connected to the hub.
    pub connected: u32,
    /// The number of nodes that have stored everything that the hub has for them.
    pub in_sync: u32,
}

/// A node that is not in sync.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LaggingNode {
    /// The node's name.
    #[schemars(length(max = 253))]
    pub name: String,
    /// The cause, such as Disconnected or NoHubURL.
    #[schemars(length(max = 64))]
    pub reason: String,
    /// When the node fell out of sync.
    #[schemars(schema_with = "schema::time")]
    pub since: Time,
}
