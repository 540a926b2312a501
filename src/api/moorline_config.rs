//! The MoorlineConfig resource.

use k8s_openapi::{
    api::core::v1::{LocalObjectReference, ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector},
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cidr, DnsLimitsConfig, Duration, schema};

/// Overrides for the operator's flags. A field that is not set leaves its flag in effect.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "moorline.dev",
    version = "v1alpha1",
    category = "moorline",
    derive = "PartialEq",
    kind = "MoorlineConfig",
    status = "MoorlineConfigStatus",
    doc = "The operator's settings. There is one, named default; a change needs no restart.",
    validation = Rule::new("self.metadata.name == 'default'").message("the MoorlineConfig must be named default"),
    printcolumn(name = "Agents", type_ = "integer", json_path = ".status.agents.desired"),
    printcolumn(name = "Agents-Ready", type_ = "integer", json_path = ".status.agents.ready"),
    printcolumn(name = "Backend", type_ = "string", json_path = ".status.effective.network.backend"),
    printcolumn(name = "Zone", type_ = "string", json_path = ".status.effective.dns.zone"),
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
pub struct MoorlineConfigSpec {
    /// Settings of the pod network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkConfig>,
    /// Settings of DNS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns: Option<DnsConfig>,
    /// Settings of the hub, which serves edge nodes and the relay of the backend wireguard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edge: Option<EdgeConfig>,
}

/// Settings of the pod network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.leaseDuration) || duration(self.leaseDuration) >= duration('1s')",
    "message": "must be at least 1s",
    "fieldPath": ".leaseDuration",
}]))]
pub struct NetworkConfig {
    /// The agent that runs on each node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentConfig>,
    /// How pod traffic travels between nodes; the flag's default is vxlan. Once agents run, a change
    /// of backend, vni, port or wireguard.port waits for the annotation moorline.dev/allow-disruption.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<Backend>,
    /// The VXLAN network identifier; the flag's default is 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 16_777_215))]
    pub vni: Option<u32>,
    /// The VXLAN UDP port; the flag's default is 8472.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub port: Option<u16>,
    /// With vxlan, routes directly, without the tunnel, to nodes on the same link; the flag's default is false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct_routing: Option<bool>,
    /// Settings of the backend wireguard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wireguard: Option<WireguardConfig>,
    /// The MTU of the network between the nodes; by default that of each node's interface.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 576))]
    pub mtu: Option<u16>,
    /// Masquerades traffic that leaves the pod network behind the node's address; the flag's default is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub masquerade: Option<bool>,
    /// Pod CIDRs in addition to those of the SubnetPools. When this is set, a subnet that is in none of these CIDRs
    /// and in no pool is OutOfRange.
    #[serde(default, rename = "clusterCIDRs", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub cluster_cidrs: Option<Vec<Cidr>>,
    /// Destinations for which traffic is not masqueraded, so that they see the pods' own addresses.
    #[serde(default, rename = "nonMasqueradeCIDRs", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub non_masquerade_cidrs: Option<Vec<Cidr>>,
    /// How long after its last renewal a subnet claim expires; the flag's default is 24h.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_duration: Option<Duration>,
}

/// Settings of the agent's DaemonSet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentConfig {
    /// Runs the agent. The flag's default is false, since the cluster may have another pod network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    /// Selects the nodes that run the agent. By default, all nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub node_selector: Option<LabelSelector>,
    /// The interface over which other nodes are reached. By default, the interface with the node's address, or else
    /// that of the default route.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub iface: Option<String>,
    /// For nodes whose interfaces differ: names, patterns such as "en*", or ranges such as 192.168.0.0/16.
    /// Each node uses the first entry that matches one of its interfaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 64)))]
    pub ifaces: Option<Vec<String>>,
    /// The nodes' directory for CNI configuration; the flag's default is /etc/cni/net.d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), pattern("^/"))]
    pub cni_conf_dir: Option<String>,
    /// The nodes' directory for CNI plugins; the flag's default is /opt/cni/bin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), pattern("^/"))]
    pub cni_bin_dir: Option<String>,
    /// The agent's tolerations. By default it tolerates every taint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::tolerations")]
    pub tolerations: Option<Vec<Toleration>>,
    /// The agent's resource requests and limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::resources")]
    pub resources: Option<ResourceRequirements>,
    /// Secrets in the operator's namespace for pulling the agent's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::secret_names")]
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
}

/// How pod traffic travels between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// In a VXLAN tunnel, over any IP network.
    #[default]
    Vxlan,
    /// By plain routes, between nodes on one link.
    HostGw,
    /// Encrypted with WireGuard, over any IP network and across NAT.
    Wireguard,
}

/// Settings of the backend wireguard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WireguardConfig {
    /// The UDP port on which each node listens; the flag's default is 51820.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub port: Option<u16>,
    /// Lets nodes that have no direct path send their encrypted packets through another node, or through the hub at
    /// edge.hubURLs; the flag's default is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relay: Option<bool>,
    /// Uses plain, unencrypted routes to nodes on the same link; the flag's default is false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct_routing: Option<bool>,
}

/// Settings of DNS.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsConfig {
    /// The zone that the built-in server answers for without needing a DnsProvider;
    /// the flag's default is moorline.internal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 254))]
    pub zone: Option<String>,
    /// The ID that marks this cluster's records at the providers; by default the UID of the namespace kube-system.
    #[serde(default, rename = "ownerID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern("^[A-Za-z0-9._-]*$"))]
    pub owner_id: Option<String>,
    /// The tools from whose annotations Moorline creates DnsBindings; by default none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 8))]
    pub annotations: Option<Vec<AnnotationStyle>>,
    /// Resolvers, each as address or address:port, that the built-in server asks when a client wants recursion and a
    /// CNAME leads out of its zones; by default none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 4), inner(length(min = 1, max = 64)))]
    pub upstreams: Option<Vec<String>>,
    /// Limits on what DnsBindings may publish, per namespace and in total.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<DnsLimitsConfig>,
    /// The type of the Service moorline-dns; the flag's default is ClusterIP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_type: Option<ServiceType>,
}

/// A tool whose annotations Moorline reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AnnotationStyle {
    /// kops' dns-controller.
    Kops,
    /// external-dns.
    ExternalDns,
}

/// The type of a Service: moorline-dns under dns, and moorline-hub under edge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    /// Inside the cluster.
    #[default]
    ClusterIP,
    /// On a port of every node.
    NodePort,
    /// Through a load balancer.
    LoadBalancer,
}

/// Settings of the hub.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EdgeConfig {
    /// The URLs at which edge nodes and agents reach the hub, such as https://hub.example.com:10443.
    #[serde(default, rename = "hubURLs", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 300)))]
    pub hub_urls: Option<Vec<String>>,
    /// The type of the Service moorline-hub; the flag's default is ClusterIP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_type: Option<ServiceType>,
}

/// The settings in effect, and the health of the objects that the MoorlineConfig owns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MoorlineConfigStatus {
    /// The generation of the spec that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The flags as overridden by the spec, or the last good settings if the spec cannot be used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effective: Option<MoorlineConfigSpec>,
    /// Counts of the agents. Not set while agents are disabled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agents: Option<AgentCounts>,
    /// Ready is True when every setting is in effect and every owned object is healthy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
}

/// Counts of nodes, from the agents' DaemonSet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AgentCounts {
    /// The number of nodes that should run an agent.
    pub desired: u32,
    /// The number of nodes whose agent is ready.
    pub ready: u32,
    /// The number of nodes whose agent has the current image and settings.
    pub updated: u32,
}
