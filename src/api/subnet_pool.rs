use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cidr, Duration, schema};

/// The ranges of a pool, and the nodes that it serves.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "moorline.dev",
    version = "v1alpha1",
    category = "moorline",
    derive = "PartialEq",
    kind = "SubnetPool",
    shortname = "snp",
    status = "SubnetPoolStatus",
    doc = "Address ranges from which nodes that join get their pod subnets.",
    printcolumn(name = "CIDRs", type_ = "string", json_path = ".spec.cidrs"),
    printcolumn(name = "IPv4-Used", type_ = "integer", json_path = ".status.ipv4.allocated"),
    printcolumn(name = "IPv4-Total", type_ = "integer", json_path = ".status.ipv4.capacity"),
    printcolumn(name = "IPv6-Used", type_ = "integer", json_path = ".status.ipv6.allocated"),
    printcolumn(name = "IPv6-Total", type_ = "integer", json_path = ".status.ipv6.capacity"),
    printcolumn(name = "Priority", type_ = "integer", priority = "1", json_path = ".spec.priority"),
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
    "rule": "self.cidrs.all(c, !isCIDR(c) || cidr(c).prefixLength() <= \
             (c.contains(':') ? self.nodeMaskSize.ipv6 : self.nodeMaskSize.ipv4))",
    "message": "a range is smaller than one node's subnet; widen it or raise nodeMaskSize",
    "fieldPath": ".cidrs",
}]))]
pub struct SubnetPoolSpec {
    /// The ranges to allocate from. A node gets one subnet of each IP family that is listed.
    /// Ranges can be added, but not changed or removed.
    #[schemars(length(min = 1, max = 32), extend("x-kubernetes-validations" = [{
        "rule": "oldSelf.all(c, c in self)",
        "message": "ranges can only be added; to stop using one, list it under exclude",
    }]))]
    pub cidrs: Vec<Cidr>,
    /// The prefix length of each node's subnet. Immutable.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "nodeMaskSize cannot change; make another pool",
    }]))]
    pub node_mask_size: NodeMaskSize,
    /// The nodes that the pool serves. If absent, the pool serves every node.
    /// The labels must be on the Node when it registers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub node_selector: Option<LabelSelector>,
    /// Of the pools that select a node and have room, the highest priority wins, then the first by name.
    #[serde(default)]
    #[schemars(range(min = -2_147_483_648, max = 2_147_483_647))]
    pub priority: i32,
    /// Ranges from which no subnet is allocated.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub exclude: Vec<Cidr>,
    /// A disabled pool allocates no new subnets. Nodes keep the subnets that they have.
    #[serde(default)]
    pub disabled: bool,
    /// How long a deleted node's subnet is kept for a new node of the same name.
    #[serde(default)]
    pub release_after: Duration,
}

/// Prefix lengths by IP family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeMaskSize {
    /// The prefix length of IPv4 subnets.
    #[schemars(range(min = 8, max = 30))]
    pub ipv4: u8,
    /// The prefix length of IPv6 subnets.
    #[schemars(range(min = 32, max = 126))]
    pub ipv6: u8,
}

impl Default for NodeMaskSize {
    fn default() -> Self {
        Self { ipv4: 24, ipv6: 64 }
    }
}

/// The pool's usage and health.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SubnetPoolStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// IPv4 subnets; absent when the pool has no IPv4 range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv4: Option<PoolUsage>,
    /// IPv6 subnets; absent when the pool has no IPv6 range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<PoolUsage>,
    /// Ready: the pool is usable. Exhausted: an IP family has no free subnet.
    /// ForeignAllocator: nodes that the pool selects got their subnets from another allocator.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// Counts of node subnets in one IP family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PoolUsage {
    /// How many subnets the ranges hold, not counting those that overlap an excluded range,
    /// a Service range or a node's address. Counts stop at 2^53.
    pub capacity: u64,
    /// How many of those subnets are allocated.
    pub allocated: u64,
}
