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
    doc = "Keeps on each selected node a copy of all it needs to run with its uplink down.",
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
    /// The edge nodes; absent: those with the label node-role.kubernetes.io/edge.
    #[serde(default = "default_node_selector")]
    #[schemars(schema_with = "schema::selector")]
    pub node_selector: LabelSelector,
    /// The Services that go to the nodes; absent: all. default/kubernetes and the cluster's DNS always go.
    #[serde(default)]
    pub services: ServiceScope,
    /// Objects beyond what the nodes' pods refer to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub extra: Vec<ExtraObjects>,
    /// Keeps the nodes' pods from being evicted during an outage.
    #[serde(default)]
    pub autonomy: Autonomy,
    /// The most that each operator replica holds of one namespace's objects; absent: 256. The largest of all EdgeSyncs counts.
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

/// A choice of Services, each with its EndpointSlices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceScope {
    /// Their namespaces; absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub namespace_selector: Option<LabelSelector>,
    /// Their labels; absent: any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
    /// Also sends the pods behind them, cut down to names, labels, addresses, ports and readiness.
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
    /// Such as v1 or apps/v1.
    #[schemars(length(min = 1, max = 317))]
    pub api_version: String,
    /// Such as ConfigMap.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// Their namespace; absent: every namespace, or a kind that has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
    /// One object's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub name: Option<String>,
    /// Their labels; {} is all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
}

/// How long a node may be cut off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Autonomy {
    /// Patched into the nodes' pods, so that an outage this long evicts none. 0 leaves pods alone.
    #[schemars(range(max = 2_147_483_647))]
    pub toleration_seconds: u32,
}

impl Default for Autonomy {
    fn default() -> Self {
        Self { toleration_seconds: 86_400 }
    }
}

/// How current the nodes are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EdgeSyncStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Counts over all replicas of the hub.
    #[serde(default)]
    pub nodes: NodeCounts,
    /// The first 32 nodes that are not current. Each Node has the condition MoorlineEdgeSynced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub lagging: Vec<LaggingNode>,
    /// Ready: it is valid and being served. InSync: every selected node is current.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// Counts of edge nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCounts {
    /// Those that match nodeSelector.
    pub selected: u32,
    /// Those with a session at the hub.
    pub connected: u32,
    /// Those that have stored all that the hub has for them.
    pub in_sync: u32,
}

/// A node that is not current.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LaggingNode {
    /// The node.
    #[schemars(length(max = 253))]
    pub name: String,
    /// The cause, such as Disconnected or NoHubURL.
    #[schemars(length(max = 64))]
    pub reason: String,
    /// When it stopped being current.
    #[schemars(schema_with = "schema::time")]
    pub since: Time,
}
