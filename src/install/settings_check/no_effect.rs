//! Finds the settings that are valid but change nothing.

use super::facts::ClusterFacts;
use crate::{
    api::Backend,
    install::EnabledComponents,
    settings::{AgentSettings, Settings},
};

/// Describes the first such setting. A value that equals its flag is ignored, so a spec may spell out the defaults.
pub fn find_ineffective(
    settings: &Settings,
    flags: &Settings,
    components: EnabledComponents,
    facts: &ClusterFacts,
) -> Option<String> {
    let (network, agent) = (&settings.network, &settings.network.agent);
    let is_host_gw = network.backend == Backend::HostGw;
    let is_wireguard = network.backend == Backend::Wireguard;
    // Agents that run outside the DaemonSet read `iface` and `ifaces` too, so those always have an effect.
    let daemon_set_settings = |agent: &AgentSettings| AgentSettings {
        enabled: false,
        iface: String::new(),
        ifaces: Vec::new(),
        ..agent.clone()
    };
    // The owner ID is kept for later even while DNS is disabled, so it is left out of the comparison.
    let mut dns_flags = flags.dns.clone();
    dns_flags.owner_id.clone_from(&settings.dns.owner_id);
    dns_flags.owner_id_is_default = settings.dns.owner_id_is_default;
    let checks = [
        (
            !components.subnets && *network != flags.network,
            "spec.network has no effect, since the operator runs without subnet. Add that to its --controllers.",
        ),
        (
            components.dns_port.is_none() && settings.dns != dns_flags,
            "spec.dns has no effect, since the operator runs without dns. Add that to its --controllers.",
        ),
        (
            !components.runs_hub(settings) && settings.edge != flags.edge,
            "spec.edge has no effect, since the operator runs without edge. Add that to its --controllers.",
        ),
        (
            is_host_gw && (network.vni, network.port) != (flags.network.vni, flags.network.port),
            "network.vni and network.port have no effect with the backend host-gw, which has no tunnel. Remove them.",
        ),
        (
            is_host_gw && network.direct_routing,
            "network.directRouting has no effect with the backend host-gw, which has no tunnel. Remove it.",
        ),
        (
            is_wireguard && network.direct_routing,
            "network.directRouting has no effect with the backend wireguard. Remove it, or set \
             network.wireguard.directRouting if traffic between nodes on one link may go unencrypted.",
        ),
        (
            is_wireguard && (network.vni, network.port) != (flags.network.vni, flags.network.port),
            "network.vni and network.port have no effect with the backend wireguard, whose port is \
             network.wireguard.port. Remove them.",
        ),
        (
            !is_wireguard && network.wireguard != flags.network.wireguard,
            "network.wireguard has no effect unless network.backend is wireguard. Set that, or remove it.",
        ),
        (
            !network.masquerade && !network.non_masquerade_cidrs.is_empty(),
            "network.nonMasqueradeCIDRs has no effect while network.masquerade is false. Remove one of them.",
        ),
        (
            !agent.iface.trim().is_empty() && !agent.ifaces.is_empty(),
            "network.agent.ifaces has no effect while network.agent.iface is set. Remove one of them.",
        ),
        (
            !agent.enabled && daemon_set_settings(agent) != daemon_set_settings(&flags.network.agent),
            "The settings of the agent's DaemonSet have no effect while network.agent.enabled is false. \
             Set that to true, or remove them.",
        ),
    ];
    match checks.into_iter().find(|(applies, _)| *applies) {
        Some((_, message)) => Some(message.into()),
        None => mtu_above_every_link(network.mtu?, facts),
    }
}

fn mtu_above_every_link(mtu: u16, facts: &ClusterFacts) -> Option<String> {
    let reports = facts.nodes.iter().filter_map(|node| node.agent_report.as_ref());
    let uplinks = reports.flat_map(|report| &report.interfaces).filter(|interface| interface.uplink);
    let largest = uplinks.map(|uplink| uplink.mtu).max()?;
    if largest >= mtu.into() {
        return None;
    }
    Some(format!(
        "network.mtu is {mtu}, but it can only lower the MTU of a node's uplink, and none has more than {largest}. \
         Raise the links' own MTU, or remove the setting."
    ))
}
