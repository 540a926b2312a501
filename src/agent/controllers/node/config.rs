//! Plans this node's config from its Node, its SubnetLease, the SubnetPools and the MoorlineConfig.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{annotations, views::OwnLease};
use crate::{
    agent::{
        desired::{LeaseState, NodeConfig, PoolRanges, WireguardConfig},
        family::Family,
    },
    api::Backend,
    k8s::view::Node,
    settings::Settings,
};

pub struct Observed<'a> {
    pub node: &'a Node,
    pub settings: Option<&'a Settings>,
    /// The hub's CA certificates, if the ConfigMap that holds them has been read.
    pub hub_authorities: Option<&'a str>,
    pub rotation: Option<&'a str>,
    pub lease: Option<&'a OwnLease>,
    pub pools: PoolRanges,
    /// The config that was planned or saved last.
    pub last: Option<&'a NodeConfig>,
}

/// The error says what the agent is waiting for. `has_peer_in` scans the peers, and is called only for deleted pools.
pub fn plan(observed: Observed, has_peer_in: impl Fn(&[IpNet]) -> bool) -> Result<NodeConfig, String> {
    let Observed { node, settings, hub_authorities, rotation, lease, pools, last } = observed;
    let mut config = match (settings, last) {
        (Some(settings), _) => from_settings(settings),
        (None, Some(last)) => last.clone(),
        (None, None) => return Err("the MoorlineConfig shows no settings yet; check that the operator runs".into()),
    };
    if node.pod_cidrs.is_empty() {
        return Err(no_subnet_message(node));
    }
    config.subnets.clone_from(&node.pod_cidrs);
    config.lease = lease.map_or(LeaseState::Pending, |lease| lease_state(lease, &node.pod_cidrs));
    set_addresses(&mut config, node);
    if let Some(wireguard) = &mut config.wireguard {
        let last_authorities = last.and_then(|last| Some(last.wireguard.as_ref()?.hub_authorities.as_str()));
        wireguard.hub_authorities = hub_authorities.or(last_authorities).unwrap_or_default().into();
        wireguard.rotation = rotation.map(String::from);
    }

    config.pools = pools;
    if let Some(last) = last {
        let has_own_subnet_in = |range: &IpNet| node.pod_cidrs.iter().any(|subnet| range.contains(subnet));
        let is_in_use = |ranges: &[IpNet]| ranges.iter().any(has_own_subnet_in) || has_peer_in(ranges);
        let deleted = deleted_pools_in_use(last, &config, is_in_use);
        config.pools.extend(deleted);
    }
    config.pod_ranges = IpNet::aggregate(&listed_ranges(&config).copied().collect());
    Ok(config)
}

pub fn no_subnet_message(node: &Node) -> String {
    format!("this node has no pod subnet yet; `kubectl get subnetlease {} -o wide` says why", node.name)
}

/// The part of the config that comes from the MoorlineConfig.
fn from_settings(Settings { network, edge, .. }: &Settings) -> NodeConfig {
    let iface = network.agent.iface.trim();
    NodeConfig {
        iface: (!iface.is_empty()).then(|| iface.to_owned()),
        // Nothing is dropped here, because the operator never makes a list with a bad entry effective.
        ifaces: network.agent.ifaces.iter().filter_map(|entry| entry.parse().ok()).collect(),
        backend: network.backend,
        vni: network.vni,
        port: network.port,
        direct_routing: network.direct_routing,
        wireguard: (network.backend == Backend::Wireguard).then(|| WireguardConfig {
            port: network.wireguard.port,
            relay: network.wireguard.relay,
            direct_routing: network.wireguard.direct_routing,
            hub_urls: edge.hub_urls.clone(),
            ..WireguardConfig::default()
        }),
        mtu: network.mtu,
        masquerade: network.masquerade,
        cluster_cidrs: network.cluster_cidrs.iter().map(|cidr| cidr.net()).collect(),
        non_masquerade: network.non_masquerade_cidrs.iter().map(|cidr| cidr.net()).collect(),
        ..NodeConfig::default()
    }
}

/// The Node gets its podCIDRs before the lease lists them. Until then, the lease's state is about other subnets.
fn lease_state(lease: &OwnLease, pod_cidrs: &[IpNet]) -> LeaseState {
    let lists_all = pod_cidrs.iter().all(|subnet| lease.subnets.contains(subnet));
    let grants_others = lease.state == LeaseState::Granted && lease.subnets.len() != pod_cidrs.len();
    if lists_all && !grants_others { lease.state.clone() } else { LeaseState::Pending }
}

/// Annotated addresses come first, then InternalIPs, then ExternalIPs.
fn set_addresses(config: &mut NodeConfig, node: &Node) {
    // Some cloud providers list the pod bridge's address too.
    let is_outside_pod_cidrs = |address: &&IpAddr| !node.pod_cidrs.iter().any(|subnet| subnet.contains(*address));
    config.public_addresses =
        Family::BOTH.into_iter().filter_map(|family| annotations::overwrite(&node.annotations, family)).collect();
    config.annotated_addresses = annotations::requested_addresses(&node.annotations).collect();
    config.node_addresses = config.annotated_addresses.clone();
    config.node_addresses.extend(node.internal_ips.iter().filter(is_outside_pod_cidrs));
    let external = node.external_ips.iter().filter(is_outside_pod_cidrs).copied();
    config.external_addresses = external.filter(|address| !config.node_addresses.contains(address)).collect();
    config.node_addresses.extend(&config.external_addresses);
}

fn listed_ranges(config: &NodeConfig) -> impl Iterator<Item = &IpNet> {
    config.pools.values().flatten().chain(&config.cluster_cidrs)
}

/// A deleted pool's ranges remain pod ranges while they hold a node. A range is left out once another pool or
/// `clusterCIDRs` overlaps it, because that entry is then its successor.
fn deleted_pools_in_use(last: &NodeConfig, current: &NodeConfig, is_in_use: impl Fn(&[IpNet]) -> bool) -> PoolRanges {
    let mut pools = last.pools.clone();
    if pools.is_empty() && last.cluster_cidrs.is_empty() {
        // Release 0.1 saved the ranges without their sources.
        pools.extend(last.pod_ranges.iter().map(|range| (range.to_string(), vec![*range])));
    }
    let is_listed = |range: &IpNet| listed_ranges(current).any(|other| other.contains(range) || range.contains(other));
    pools.retain(|name, ranges| {
        ranges.retain(|range| !is_listed(range));
        !current.pools.contains_key(name) && !ranges.is_empty() && is_in_use(ranges)
    });
    pools
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_pool_counts_until_it_is_empty_or_replaced() {
        let with_pools = |pools| NodeConfig { pools: serde_yaml::from_str(pools).unwrap(), ..NodeConfig::default() };
        let last = with_pools("{a: [10.1.0.0/16], b: [10.2.0.0/16]}");
        for (current, is_in_use, expected) in [
            ("{}", true, &["a", "b"][..]),
            ("{}", false, &[]),
            ("{a: []}", true, &["b"]),
            ("{c: [10.2.0.0/17]}", true, &["a"]),
        ] {
            let deleted = deleted_pools_in_use(&last, &with_pools(current), |_| is_in_use);
            assert_eq!(deleted.keys().collect::<Vec<_>>(), expected, "{current}");
        }
    }

    #[test]
    fn a_grant_counts_only_for_exactly_the_pod_cidrs() {
        let subnets = NodeConfig::sample().subnets;
        let state = |granted: &[IpNet], pod_cidrs: &[IpNet]| {
            let lease = OwnLease { subnets: granted.into(), state: LeaseState::Granted, wants_heartbeats: false };
            lease_state(&lease, pod_cidrs)
        };
        assert_eq!(state(&subnets, &subnets), LeaseState::Granted);
        assert_eq!(state(&subnets[..1], &subnets[1..]), LeaseState::Pending);
        assert_eq!(state(&subnets, &subnets[..1]), LeaseState::Pending);
    }
}
