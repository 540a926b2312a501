use std::net::{Ipv4Addr, Ipv6Addr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cidr, schema};

/// The desired state of a SubnetLease. It is empty unless a user pins the node's subnets.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "moorline.dev",
    version = "v1alpha1",
    category = "moorline",
    derive = "PartialEq",
    kind = "SubnetLease",
    shortname = "snl",
    status = "SubnetLeaseStatus",
    doc = "The pod subnets of the node of the same name, and how other nodes reach them.",
    selectable = ".status.publicIP",
    selectable = ".status.pool",
    printcolumn(name = "Subnet", type_ = "string", json_path = ".status.subnets[0]"),
    printcolumn(name = "Second-Subnet", type_ = "string", json_path = ".status.subnets[1]"),
    printcolumn(name = "Pool", type_ = "string", json_path = ".status.pool"),
    printcolumn(name = "Public-IP", type_ = "string", json_path = ".status.publicIP"),
    printcolumn(name = "Public-IPv6", type_ = "string", priority = "1", json_path = ".status.publicIPv6"),
    printcolumn(name = "Backend", type_ = "string", json_path = ".status.backend.type"),
    printcolumn(
        name = "Expired",
        type_ = "string",
        priority = "1",
        json_path = ".status.conditions[?(@.type==\"Expired\")].status"
    ),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(
        name = "Connected",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Connected\")].status"
    ),
    printcolumn(
        name = "Connected-Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Connected\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = "1",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    ),
    printcolumn(
        name = "Connected-Message",
        type_ = "string",
        priority = "1",
        json_path = ".status.conditions[?(@.type==\"Connected\")].message"
    )
)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(has(self.subnets) ? self.subnets : []) == (has(oldSelf.subnets) ? oldSelf.subnets : [])",
    "message": "the pin cannot change; delete the SubnetLease and make it again, before its node joins",
}]))]
pub struct SubnetLeaseSpec {
    /// Pins the node to exactly these subnets, at most one per IP family.
    /// Create the SubnetLease before the node joins. Immutable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2), extend("x-kubernetes-validations" = [{
        "rule": "size(self) < 2 || self[0].contains(':') != self[1].contains(':')",
        "message": "a node has at most one IPv4 and one IPv6 subnet",
    }]))]
    pub subnets: Vec<Cidr>,
}

/// The node's subnets, how other nodes reach them, and the health of its pod network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SubnetLeaseStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The node's pod subnets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2))]
    pub subnets: Vec<Cidr>,
    /// The SubnetPool that the subnets lie in; absent when there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub pool: Option<String>,
    /// Where peers send IPv4 pod traffic: the address that the agent announces, else the Node's InternalIP.
    #[serde(default, rename = "publicIP", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 15))]
    pub public_ip: Option<Ipv4Addr>,
    /// Where peers send IPv6 pod traffic: the address that the agent announces, else the Node's InternalIP.
    #[serde(default, rename = "publicIPv6", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 45))]
    pub public_ipv6: Option<Ipv6Addr>,
    /// The node's own IPv4 address, if publicIP is that of a router in front of it. Nodes behind that router use this.
    #[serde(default, rename = "privateIP", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 15))]
    pub private_ip: Option<Ipv4Addr>,
    /// The node's own IPv6 address, if publicIPv6 is that of a router in front of it.
    #[serde(default, rename = "privateIPv6", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 45))]
    pub private_ipv6: Option<Ipv6Addr>,
    /// The network backend that the node's agent, or flannel, has announced in the Node's annotations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<AnnouncedBackend>,
    /// When the operator first saw that the Node was deleted. The pool's releaseAfter counts from this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::time")]
    pub node_missing_since: Option<Time>,
    /// Set while no peer confirms that the agent runs, or its claim has expired. The agent then sends a heartbeat
    /// every 10 seconds, by renewing the coordination.k8s.io Leases that claim its subnets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::time")]
    pub heartbeat_requested_since: Option<Time>,
    /// Ready: the node holds its subnets, and no other node does. Announced: an agent has said how to reach them.
    /// Expired: the agent has stopped renewing its claim.
    /// Connected: the agent is alive, has no fault and reaches its peers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// A node's network backend, in flannel's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AnnouncedBackend {
    /// The kind of backend, such as vxlan, host-gw or wireguard.
    #[serde(rename = "type")]
    #[schemars(length(max = 63))]
    pub type_: String,
    /// The backend's JSON for IPv4. For vxlan it holds the tunnel's MAC address, and for wireguard the public key,
    /// the port and the addresses at which the node may be reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub data: Option<String>,
    /// The backend's JSON for IPv6.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub data_v6: Option<String>,
}
