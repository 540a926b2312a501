//! Validates the settings, whether they come from flags or from the MoorlineConfig.

use std::net::{IpAddr, SocketAddr};

use super::{HubUrl, Settings, iface::IfacePattern};
use crate::k8s::selector::Selector;

pub fn is_valid_owner_id(owner_id: &str) -> bool {
    owner_id.len() <= 63 && owner_id.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// Parses an entry of `dns.upstreams`.
pub fn upstream_address(text: &str) -> Result<SocketAddr, String> {
    let with_default_port = || text.trim().parse().map(|address: IpAddr| SocketAddr::new(address, 53));
    let address = text.trim().parse().or_else(|_| with_default_port());
    address
        .map_err(|_| format!("the DNS upstream {text:?} is not an address; write it like 10.96.0.10 or 10.96.0.10:53"))
}

impl Settings {
    /// Normalizes the zone and the hub URLs. The error says which setting is invalid and how to fix it.
    pub fn checked(mut self) -> Result<Self, String> {
        let zone = &self.dns.zone;
        self.dns.zone = idna::domain_to_ascii_strict(zone.trim().trim_end_matches('.'))
            .map_err(|_| format!("the DNS zone {zone:?} is not a domain name; write it like moorline.internal"))?;
        if !is_valid_owner_id(&self.dns.owner_id) {
            return Err("the DNS owner ID must be at most 63 letters, digits, dots, dashes and underscores".into());
        }
        for upstream in &self.dns.upstreams {
            upstream_address(upstream)?;
        }
        for url in &mut self.edge.hub_urls {
            *url = url.parse::<HubUrl>()?.to_string();
        }
        if std::time::Duration::from(self.network.lease_duration).is_zero() {
            return Err("the lease duration must be at least 1s".into());
        }
        let agent = &self.network.agent;
        if let Some(dir) = [&agent.cni_conf_dir, &agent.cni_bin_dir].into_iter().find(|dir| !dir.starts_with('/')) {
            return Err(format!("the CNI directory {dir:?} must be an absolute path"));
        }
        for entry in &agent.ifaces {
            entry.parse::<IfacePattern>()?;
        }
        Selector::new(Some(&agent.node_selector))?;
        for toleration in &agent.tolerations {
            let (operator, effect) = (toleration.operator.as_deref(), toleration.effect.as_deref());
            if !matches!(operator, None | Some("Exists" | "Equal"))
                || !matches!(effect, None | Some("" | "NoSchedule" | "PreferNoSchedule" | "NoExecute"))
            {
                return Err("a toleration's operator must be Exists or Equal, and its effect NoSchedule, \
                            PreferNoSchedule or NoExecute"
                    .into());
            }
        }
        Ok(self)
    }
}
