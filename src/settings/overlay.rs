//! Converts between [`Settings`], in which every field has a value, and a MoorlineConfig's spec, in which any field
//! may be absent.

use k8s_openapi::api::core::v1::LocalObjectReference;

use super::Settings;
use crate::api::{AgentConfig, DnsConfig, EdgeConfig, MoorlineConfigSpec, NetworkConfig, WireguardConfig};

/// Defines both conversions for one section of the spec, so that each field is listed only once: `$apply` copies the
/// fields that are set in a `$config` into the settings at `$section`, and `$export` copies all of them back.
macro_rules! section {
    ($apply:ident, $export:ident, $config:ident, $($section:ident).+, [$($field:ident),+]) => {
        fn $apply(settings: &mut Settings, config: &$config) {
            let section = &mut settings.$($section).+;
            $(if let Some(value) = &config.$field {
                section.$field = value.to_owned();
            })+
        }

        #[allow(clippy::needless_update, reason = "some sections have fields that are mapped by hand")]
        fn $export(settings: &Settings) -> $config {
            let section = &settings.$($section).+;
            $config { $($field: Some(section.$field.to_owned()),)+ ..$config::default() }
        }
    };
}

section!(
    apply_network,
    export_network,
    NetworkConfig,
    network,
    [backend, vni, port, direct_routing, masquerade, cluster_cidrs, non_masquerade_cidrs, lease_duration]
);
section!(
    apply_agent,
    export_agent,
    AgentConfig,
    network.agent,
    [enabled, node_selector, iface, ifaces, cni_conf_dir, cni_bin_dir, tolerations, resources]
);
section!(apply_wireguard, export_wireguard, WireguardConfig, network.wireguard, [port, relay, direct_routing]);
section!(apply_dns, export_dns, DnsConfig, dns, [zone, owner_id, annotations, upstreams, service_type]);
section!(apply_edge, export_edge, EdgeConfig, edge, [hub_urls, service_type]);

impl Settings {
    /// These settings, with each field that `spec` sets overridden.
    pub fn overlaid(&self, spec: &MoorlineConfigSpec) -> Self {
        let mut settings = self.clone();
        if let Some(network) = &spec.network {
            apply_network(&mut settings, network);
            settings.network.mtu = network.mtu.or(self.network.mtu);
            if let Some(wireguard) = &network.wireguard {
                apply_wireguard(&mut settings, wireguard);
            }
        }
        if let Some(agent) = spec.network.as_ref().and_then(|network| network.agent.as_ref()) {
            apply_agent(&mut settings, agent);
            if let Some(secrets) = &agent.image_pull_secrets {
                settings.network.agent.image_pull_secrets = secrets.iter().map(|secret| secret.name.clone()).collect();
            }
        }
        if let Some(dns) = &spec.dns {
            apply_dns(&mut settings, dns);
            // An empty owner ID counts as absent.
            if dns.owner_id.as_deref().is_none_or(str::is_empty) {
                settings.dns.owner_id.clone_from(&self.dns.owner_id);
            } else {
                settings.dns.owner_id_is_default = false;
            }
            if let Some(limits) = &dns.limits {
                settings.dns.limits = self.dns.limits.overlaid(limits);
            }
        }
        if let Some(edge) = &spec.edge {
            apply_edge(&mut settings, edge);
        }
        settings
    }

    /// The settings as `status.effective` shows them.
    pub fn to_spec(&self) -> MoorlineConfigSpec {
        let secrets = self.network.agent.image_pull_secrets.iter().cloned().map(|name| LocalObjectReference { name });
        let agent = AgentConfig { image_pull_secrets: Some(secrets.collect()), ..export_agent(self) };
        MoorlineConfigSpec {
            network: Some(NetworkConfig {
                agent: Some(agent),
                wireguard: Some(export_wireguard(self)),
                mtu: self.network.mtu,
                ..export_network(self)
            }),
            dns: Some(DnsConfig { limits: Some(self.dns.limits.to_config()), ..export_dns(self) }),
            edge: Some(export_edge(self)),
        }
    }
}
