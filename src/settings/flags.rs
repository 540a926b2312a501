//! Every setting, with its flag and its default.

use std::collections::BTreeMap;

use clap::{ArgAction, Args};
use k8s_openapi::{
    api::core::v1::{ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_yaml::Value;

use super::dns_limits::DnsLimits;
use crate::api::{AnnotationStyle, Backend, Cidr, Duration, ServiceType};

/// The alias hides the `Vec` from clap, which would otherwise parse one toleration from each use of the flag.
type Tolerations = Vec<Toleration>;

#[derive(Args, Clone, Debug, PartialEq)]
pub struct Settings {
    #[command(flatten, next_help_heading = "Pod network (MoorlineConfig spec.network overrides these)")]
    pub network: NetworkSettings,
    #[command(flatten, next_help_heading = "DNS (MoorlineConfig spec.dns overrides these)")]
    pub dns: DnsSettings,
    #[command(flatten, next_help_heading = "Edge (MoorlineConfig spec.edge overrides these)")]
    pub edge: EdgeSettings,
}

impl Settings {
    /// Whether agents connect to the hub, to have it relay pod traffic.
    pub fn uses_hub_relay(&self) -> bool {
        self.network.backend == Backend::Wireguard && self.network.wireguard.relay && !self.edge.hub_urls.is_empty()
    }
}

#[derive(Args, Clone, Debug, PartialEq)]
pub struct NetworkSettings {
    #[command(flatten)]
    pub agent: AgentSettings,
    /// How pod traffic travels between nodes: vxlan, host-gw or wireguard
    #[arg(long, default_value = "vxlan", value_parser = yaml::<Backend>)]
    pub backend: Backend,
    /// The VXLAN network identifier
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=16_777_215))]
    pub vni: u32,
    /// The VXLAN UDP port
    #[arg(long, default_value_t = 8472, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// With vxlan, route directly, without the tunnel, to nodes on the same link
    #[arg(long, value_name = "BOOL", default_value_t = false, num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set)]
    pub direct_routing: bool,
    #[command(flatten)]
    pub wireguard: WireguardSettings,
    /// The MTU between the nodes [default: that of each node's interface]
    #[arg(long, value_parser = clap::value_parser!(u16).range(576..))]
    pub mtu: Option<u16>,
    /// Masquerade traffic that leaves the pod network behind the node's address
    #[arg(long, value_name = "BOOL", default_value_t = true, num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set)]
    pub masquerade: bool,
    /// Pod CIDRs in addition to those of the SubnetPools
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub cluster_cidrs: Vec<Cidr>,
    /// Destinations for which traffic is not masqueraded
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub non_masquerade_cidrs: Vec<Cidr>,
    /// How long after its last renewal a subnet claim expires
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    pub lease_duration: Duration,
}

impl NetworkSettings {
    /// Takes from `other` the settings whose change interrupts pod traffic.
    pub fn keep_tunnel_of(&mut self, other: &Self) {
        (self.backend, self.vni, self.port) = (other.backend, other.vni, other.port);
        if self.backend == Backend::Wireguard {
            self.wireguard.port = other.wireguard.port;
        }
    }
}

#[derive(Args, Clone, Debug, PartialEq)]
pub struct WireguardSettings {
    /// The UDP port of the backend wireguard
    #[arg(id = "wireguard-port", long, value_name = "PORT", default_value_t = 51820, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// With wireguard, relay through other nodes or the hub where there is no direct path
    #[arg(id = "wireguard-relay", long, value_name = "BOOL", default_value_t = true, num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set)]
    pub relay: bool,
    /// With wireguard, use plain, unencrypted routes to nodes on the same link
    #[arg(id = "wireguard-direct-routing", long, value_name = "BOOL", default_value_t = false, num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set)]
    pub direct_routing: bool,
}

#[derive(Args, Clone, Debug, PartialEq)]
pub struct AgentSettings {
    /// Run the agent on the nodes
    #[arg(long = "agent-enabled", value_name = "BOOL", default_value_t = false, num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set)]
    pub enabled: bool,
    /// The nodes that run the agent, as YAML such as '{matchLabels: {site: shop}}'
    #[arg(long = "agent-node-selector", value_name = "YAML", default_value = "{}", value_parser = selector)]
    pub node_selector: LabelSelector,
    /// The interface over which each agent reaches other nodes
    #[arg(long = "agent-iface", value_name = "NAME", default_value = "", hide_default_value = true)]
    pub iface: String,
    /// Names, patterns or ranges that choose each agent's interface; the first that matches is used
    #[arg(long = "agent-ifaces", value_name = "LIST", value_delimiter = ',')]
    pub ifaces: Vec<String>,
    /// The nodes' directory for CNI configuration
    #[arg(long = "agent-cni-conf-dir", value_name = "DIR", default_value = "/etc/cni/net.d")]
    pub cni_conf_dir: String,
    /// The nodes' directory for CNI plugins
    #[arg(long = "agent-cni-bin-dir", value_name = "DIR", default_value = "/opt/cni/bin")]
    pub cni_bin_dir: String,
    /// The taints that the agent tolerates, as YAML
    #[arg(long = "agent-tolerations", value_name = "YAML", default_value = "[{operator: Exists}]", value_parser = yaml::<Tolerations>)]
    pub tolerations: Tolerations,
    /// The agent's requests and limits, as YAML
    #[arg(long = "agent-resources", value_name = "YAML", default_value = "{requests: {cpu: 10m, memory: 32Mi}}", value_parser = yaml::<ResourceRequirements>)]
    pub resources: ResourceRequirements,
    /// Secrets for pulling the agent's image
    #[arg(long = "agent-image-pull-secrets", value_name = "NAMES", value_delimiter = ',')]
    pub image_pull_secrets: Vec<String>,
}

#[derive(Args, Clone, Debug, PartialEq)]
pub struct DnsSettings {
    /// The zone that the built-in server answers for without needing a DnsProvider
    #[arg(long = "dns-zone", default_value = "moorline.internal")]
    pub zone: String,
    /// The ID that marks this cluster's records at the providers [default: the UID of kube-system]
    #[arg(long = "dns-owner-id", value_name = "ID", default_value = "", hide_default_value = true)]
    pub owner_id: String,
    /// Neither the flag nor the MoorlineConfig names an owner ID.
    #[arg(skip)]
    pub owner_id_is_default: bool,
    #[command(flatten)]
    pub limits: DnsLimits,
    /// Create DnsBindings from these tools' annotations: kops, external-dns
    #[arg(long = "dns-annotations", value_name = "TOOLS", value_delimiter = ',', value_parser = yaml::<AnnotationStyle>)]
    pub annotations: Vec<AnnotationStyle>,
    /// Resolvers that the built-in server asks for the addresses behind a CNAME that leads out of its zones
    #[arg(long = "dns-upstreams", value_name = "ADDRESSES", value_delimiter = ',')]
    pub upstreams: Vec<String>,
    /// The type of the Service moorline-dns
    #[arg(id = "dns-service-type", long, value_name = "TYPE", default_value = "ClusterIP", value_parser = yaml::<ServiceType>)]
    pub service_type: ServiceType,
}

#[derive(Args, Clone, Debug, PartialEq)]
pub struct EdgeSettings {
    /// The URLs at which edge nodes and agents reach the hub
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    pub hub_urls: Vec<String>,
    /// The type of the Service moorline-hub
    #[arg(id = "hub-service-type", long, value_name = "TYPE", default_value = "ClusterIP", value_parser = yaml::<ServiceType>)]
    pub service_type: ServiceType,
}

/// Parses a flag like the same field of the MoorlineConfig. It rejects unknown keys, which serde would ignore.
fn yaml<T: DeserializeOwned + Serialize>(text: &str) -> Result<T, String> {
    let describe = |error: serde_yaml::Error| error.to_string();
    let parsed: T = serde_yaml::from_str(text).map_err(describe)?;
    let given: Value = serde_yaml::from_str(text).map_err(describe)?;
    match unknown_key(&given, &serde_yaml::to_value(&parsed).map_err(describe)?) {
        Some(key) => Err(format!("there is no field {key:?}; write it as in the MoorlineConfig")),
        None => Ok(parsed),
    }
}

/// The first key of `given`, at any depth, that is missing from `parsed`.
fn unknown_key(given: &Value, parsed: &Value) -> Option<String> {
    match given {
        Value::Sequence(items) => items.iter().enumerate().find_map(|(index, item)| unknown_key(item, &parsed[index])),
        Value::Mapping(fields) => fields.iter().find_map(|(key, value)| match parsed.get(key) {
            _ if value.is_null() => None,
            Some(parsed) => unknown_key(value, parsed),
            None => Some(key.as_str().unwrap_or_default().into()),
        }),
        _ => None,
    }
}

/// Parses a label selector, or plain labels as in a pod's `nodeSelector`.
fn selector(text: &str) -> Result<LabelSelector, String> {
    match yaml::<BTreeMap<String, String>>(text) {
        Ok(labels) if !labels.is_empty() => Ok(LabelSelector { match_labels: Some(labels), match_expressions: None }),
        _ => yaml(text),
    }
}

impl Default for Settings {
    #[expect(clippy::expect_used, reason = "the defaults are constants, and a test parses them")]
    fn default() -> Self {
        let matches = Self::augment_args(clap::Command::new("moorline")).get_matches_from(["moorline"]);
        clap::FromArgMatches::from_arg_matches(&matches).expect("every setting has a default")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_labels_are_a_selector() {
        assert_eq!(selector("{site: shop}"), selector("{matchLabels: {site: shop}}"));
        assert_ne!(selector("{site: shop}"), Ok(LabelSelector::default()));
    }

    #[test]
    fn a_misspelt_key_is_rejected() {
        assert!(selector("{matchlabels: {site: shop}}").unwrap_err().contains("no field \"matchlabels\""));
        assert!(yaml::<Tolerations>("[{operater: Exists}]").unwrap_err().contains("no field \"operater\""));
    }
}
