//! Finds the settings that would take the pod network down on every node.

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpNet;

use super::facts::ClusterFacts;
use crate::{
    api::{Backend, reasons::config::ConfigReason},
    controller::conditions::ConditionUpdate,
    k8s::view::Node,
    settings::{NetworkSettings, iface::IfacePattern},
    wellknown::{agent_report::Interface, flannel},
};

const MIN_IPV6_MTU: u16 = 1280;
const VXLAN_OVER_IPV6_OVERHEAD: u16 = 70;
/// With a larger VNI, the name of the IPv6 tunnel, `flannel-v6.<vni>`, is too long for an interface.
const MAX_IPV6_VNI: u32 = 9999;

/// Describes the outage that the settings would cause, if any.
type Check = fn(&NetworkSettings, &ClusterFacts) -> Option<String>;
/// Copies the fields that a check reads from the second settings to the first.
type Revert = fn(&mut NetworkSettings, &NetworkSettings);

const CHECKS: [(Check, Revert); 4] = [
    (mtu_too_small, |settings, previous| (settings.mtu, settings.backend) = (previous.mtu, previous.backend)),
    (vni_too_large, |settings, previous| (settings.vni, settings.backend) = (previous.vni, previous.backend)),
    (no_usable_interface, |settings, previous| {
        settings.agent.iface.clone_from(&previous.agent.iface);
        settings.agent.ifaces.clone_from(&previous.agent.ifaces);
    }),
    (every_subnet_out_of_range, |settings, previous| settings.cluster_cidrs.clone_from(&previous.cluster_cidrs)),
];

/// Whether any check reads the Nodes for these settings, including the check for an MTU that has no effect.
pub fn depends_on_nodes(network: &NetworkSettings) -> bool {
    network.mtu.is_some()
        || network.vni > MAX_IPV6_VNI
        || !network.cluster_cidrs.is_empty()
        || !network.agent.iface.trim().is_empty()
        || !network.agent.ifaces.is_empty()
}

/// Reverts each setting that would cause an outage to its `previous` value, and reports the first of them.
///
/// If the previous value fails too, it is the cluster that has changed, and the problem can only be reported.
pub fn prevent_outage(
    settings: &mut NetworkSettings,
    previous: &NetworkSettings,
    facts: &ClusterFacts,
) -> Option<ConditionUpdate<ConfigReason>> {
    let mut first = None;
    for (check, revert) in CHECKS {
        let Some(problem) = check(settings, facts) else { continue };
        let mut reverted = settings.clone();
        revert(&mut reverted, previous);
        let update = if check(&reverted, facts).is_none() {
            *settings = reverted;
            let message = format!("{problem} The previous value stays in effect.");
            ConditionUpdate::new_false(ConfigReason::WouldCutNodes, message)
        } else {
            ConditionUpdate::new_false(ConfigReason::CannotWork, problem)
        };
        first.get_or_insert(update);
    }
    first
}

fn has_ipv6(facts: &ClusterFacts) -> bool {
    let mut ranges = facts.pool_ranges.iter().chain(facts.nodes.iter().flat_map(|node| &node.pod_cidrs));
    ranges.any(|range| matches!(range, IpNet::V6(_)))
}

fn min_mtu_for_ipv6(settings: &NetworkSettings) -> u16 {
    MIN_IPV6_MTU + if settings.backend == Backend::Vxlan { VXLAN_OVER_IPV6_OVERHEAD } else { 0 }
}

fn mtu_too_small(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    let (mtu, min) = (settings.mtu?, min_mtu_for_ipv6(settings));
    (mtu < min && has_ipv6(facts)).then(|| {
        format!("network.mtu is {mtu}, but the cluster has IPv6 pod subnets, which need {min} or more. Raise it.")
    })
}

fn vni_too_large(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    let vni = settings.vni;
    (settings.backend == Backend::Vxlan && vni > MAX_IPV6_VNI && has_ipv6(facts)).then(|| {
        format!("network.vni is {vni}, but the cluster has IPv6 pod subnets, which need {MAX_IPV6_VNI} or less.")
    })
}

/// Fails unless some node would find an uplink whose addresses no other node has.
fn no_usable_interface(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    let iface = settings.agent.iface.trim();
    let (field, patterns): (_, Vec<IfacePattern>) = match iface {
        "" => ("ifaces", settings.agent.ifaces.iter().filter_map(|entry| entry.parse().ok()).collect()),
        _ => ("iface", Vec::new()),
    };
    if iface.is_empty() && patterns.is_empty() {
        return None;
    }
    let mut problem = None;
    let mut nodes_by_addresses = HashMap::<Vec<IpAddr>, Vec<&Node>>::new();
    for node in &facts.nodes {
        // An agent that has its own --iface flag ignores these settings.
        let Some(report) = node.agent_report.as_ref().filter(|report| !report.has_iface_flag) else { continue };
        let matching = matching_interfaces(&report.interfaces, iface, &patterns);
        match uplink_addresses(settings, node, &matching) {
            // Nodes behind NAT may well have equal addresses.
            Ok(_) if settings.backend == Backend::Wireguard => return None,
            Ok(_) if node.annotations.keys().any(|key| flannel::is_address_overwrite(key)) => return None,
            Ok(addresses) => nodes_by_addresses.entry(addresses).or_default().push(node),
            // A usable interface may be among those that the truncated report leaves out.
            Err(_) if report.truncated => {}
            Err(_) if matching.is_empty() => {
                let names: Vec<_> = report.interfaces.iter().map(|interface| interface.name.as_str()).collect();
                let (node, names) = (&node.name, names.join(", "));
                problem.get_or_insert(format!("no interface of any node; {node}, for example, has [{names}]"));
            }
            Err(cause) => problem = Some(format!("no usable interface of any node; on {}, {cause}", node.name)),
        }
    }
    if nodes_by_addresses.values().any(|nodes| nodes.len() == 1) {
        return None;
    }
    if let Some((addresses, nodes)) = nodes_by_addresses.iter().min_by_key(|(addresses, _)| *addresses) {
        let (address, first, second) = (addresses.first()?, &nodes.first()?.name, &nodes.get(1)?.name);
        problem = Some(format!("an interface that has the address {address} on both {first} and {second}"));
    }
    Some(format!("network.agent.{field} matches {}. Correct it, or set that interface up.", problem?))
}

/// The interfaces that `iface` or `patterns` select, in the order in which the agent tries them.
fn matching_interfaces<'a>(all: &'a [Interface], iface: &str, patterns: &[IfacePattern]) -> Vec<&'a Interface> {
    let address = iface.parse::<IpAddr>();
    let is_named = |interface: &&Interface| {
        interface.name == iface || address.as_ref().is_ok_and(|address| interface.addresses.contains(address))
    };
    let mut matching: Vec<_> = all.iter().filter(is_named).collect();
    for pattern in patterns {
        matching.extend(all.iter().filter(|interface| pattern.matches(&interface.name, &interface.addresses)));
    }
    matching
}

/// The addresses of the uplinks that the agent would choose among `matching`, or why it would find none.
fn uplink_addresses(settings: &NetworkSettings, node: &Node, matching: &[&Interface]) -> Result<Vec<IpAddr>, String> {
    let first = matching.first().ok_or_else(String::new)?;
    let has_ipv6_pods = node.pod_cidrs.iter().any(|subnet| matches!(subnet, IpNet::V6(_)));
    let min_mtu = if has_ipv6_pods { min_mtu_for_ipv6(settings) } else { 0 };
    let mut addresses = Vec::new();
    for subnet in &node.pod_cidrs {
        let is_ipv6 = subnet.addr().is_ipv6();
        // WireGuard carries both families over either.
        let of_family = |address: &IpAddr| address.is_ipv6() == is_ipv6 || settings.backend == Backend::Wireguard;
        let Some(uplink) = matching.iter().find(|interface| interface.addresses.iter().any(of_family)) else {
            return Err(format!("{} has no {} address", first.name, if is_ipv6 { "IPv6" } else { "IPv4" }));
        };
        if uplink.mtu < min_mtu.into() {
            return Err(format!("{} has an MTU of {}, and IPv6 pods need {min_mtu}", uplink.name, uplink.mtu));
        }
        // The agent prefers whichever match has the Node's address, so any of them could become the uplink.
        addresses.extend(matching.iter().flat_map(|interface| &interface.addresses).copied().filter(of_family));
    }
    Ok(addresses)
}

fn every_subnet_out_of_range(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    if settings.cluster_cidrs.is_empty() || facts.pools_unknown {
        return None;
    }
    let ranges: Vec<_> =
        settings.cluster_cidrs.iter().map(|cidr| cidr.net()).chain(facts.pool_ranges.clone()).collect();
    let mut example = None;
    for node in facts.nodes.iter().filter(|node| !node.pod_cidrs.is_empty()) {
        // One node with all its subnets in range is enough to pass.
        let outside = node.pod_cidrs.iter().find(|subnet| !ranges.iter().any(|range| range.contains(*subnet)))?;
        example.get_or_insert((&node.name, outside));
    }
    let (node, subnet) = example?;
    Some(format!(
        "network.clusterCIDRs leaves a subnet of every node out of range, such as {subnet} of {node}. \
         List the ranges of both families that the nodes use."
    ))
}
