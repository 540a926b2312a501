//! Between the settings, which are whole, and a MoorlineConfig spec, which may be partial.

use k8s_openapi::api::core::v1::LocalObjectReference;

use super::Settings;
use crate::api::{AgentConfig, DnsConfig, EdgeConfig, MoorlineConfigSpec, NetworkConfig};

/// Lists each setting once, for both directions.
macro_rules! section {
    ($lay:ident, $show:ident, $config:ident, $($part:ident).+, [$($field:ident),+]) => {
        fn $lay(settings: &mut Settings, config: &$config) {
            let part = &mut settings.$($part).+;
            $(if let Some(value) = &config.$field {
                part.$field = value.to_owned();
            })+
        }

        #[allow(clippy::needless_update, reason = "some sections have fields that are mapped by hand")]
        fn $show(settings: &Settings) -> $config {
            let part = &settings.$($part).+;
            $config { $($field: Some(part.$field.to_owned()),)+ ..$config::default() }
        }
    };
}

section!(
    lay_network,
    show_network,
    NetworkConfig,
    network,
    [backend, vni, port, direct_routing, masquerade, cluster_cidrs, non_masquerade_cidrs, lease_duration]
);
section!(
    lay_agent,
    show_agent,
    AgentConfig,
    network.agent,
    [enabled, node_selector, iface, ifaces, cni_conf_dir, cni_bin_dir, tolerations, resources]
);
section!(lay_dns, show_dns, DnsConfig, dns, [zone, owner_id, annotations, service_type]);
section!(lay_edge, show_edge, EdgeConfig, edge, [hub_urls, service_type]);

impl Settings {
    pub fn overlaid(&self, spec: &MoorlineConfigSpec) -> Self {
        let mut settings = self.clone();
        if let Some(network) = &spec.network {
            lay_network(&mut settings, network);
            settings.network.mtu = network.mtu.or(self.network.mtu);
        }
        if let Some(agent) = spec.network.as_ref().and_then(|network| network.agent.as_ref()) {
            lay_agent(&mut settings, agent);
            if let Some(secrets) = &agent.image_pull_secrets {
                settings.network.agent.image_pull_secrets = secrets.iter().map(|secret| secret.name.clone()).collect();
            }
        }
        if let Some(dns) = &spec.dns {
            lay_dns(&mut settings, dns);
            if settings.dns.owner_id.is_empty() {
                settings.dns.owner_id.clone_from(&self.dns.owner_id);
            }
            if dns.owner_id.as_ref().is_some_and(|owner_id| !owner_id.is_empty()) {
                settings.dns.owner_id_is_default = false;
            }
            if let Some(limits) = &dns.limits {
                settings.dns.limits = self.dns.limits.overlaid(limits);
            }
        }
        if let Some(edge) = &spec.edge {
            lay_edge(&mut settings, edge);
        }
        settings
    }

    /// As `status.effective` shows them.
    pub fn to_spec(&self) -> MoorlineConfigSpec {
        let secrets = self.network.agent.image_pull_secrets.iter().cloned().map(|name| LocalObjectReference { name });
        let agent = AgentConfig { image_pull_secrets: Some(secrets.collect()), ..show_agent(self) };
        MoorlineConfigSpec {
            network: Some(NetworkConfig { agent: Some(agent), mtu: self.network.mtu, ..show_network(self) }),
            dns: Some(DnsConfig { limits: Some(self.dns.limits.to_config()), ..show_dns(self) }),
            edge: Some(show_edge(self)),
        }
    }
}
