//! Finds the settings that would take the pod network down on every node.

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpNet;

use super::ClusterFacts;
use crate::{
    api::Backend,
    controller::conditions::ConditionUpdate,
    k8s::view::Node,
    settings::{NetworkSettings, iface::IfacePattern},
    wellknown::{agent_report::Interface, flannel},
};

const IPV6_LEAST_MTU: u16 = 1280;
const VXLAN_OVER_IPV6_OVERHEAD: u16 = 70;
/// With a larger one the name of the IPv6 tunnel, `flannel-v6.<vni>`, is too long for an interface.
pub const LARGEST_IPV6_VNI: u32 = 9999;

/// Says what is wrong, if anything.
type Check = fn(&NetworkSettings, &ClusterFacts) -> Option<String>;
/// Copies the fields that a check reads from the second settings to the first.
type Revert = fn(&mut NetworkSettings, &NetworkSettings);

const CHECKS: [(Check, Revert); 4] = [
    (mtu_too_small, |settings, last| (settings.mtu, settings.backend) = (last.mtu, last.backend)),
    (vni_too_large, |settings, last| (settings.vni, settings.backend) = (last.vni, last.backend)),
    (no_usable_interface, |settings, last| {
        settings.agent.iface.clone_from(&last.agent.iface);
        settings.agent.ifaces.clone_from(&last.agent.ifaces);
    }),
    (every_subnet_out_of_range, |settings, last| settings.cluster_cidrs.clone_from(&last.cluster_cidrs)),
];

/// Takes each such setting back to its `last` value. If that is no better, the cluster has changed under a setting
/// that was in force, and it can only be reported.
pub fn refuse_outage(
    settings: &mut NetworkSettings,
    last: &NetworkSettings,
    facts: &ClusterFacts,
) -> Option<ConditionUpdate> {
    let mut first = None;
    for (check, revert) in CHECKS {
        let Some(problem) = check(settings, facts) else { continue };
        let mut reverted = settings.clone();
        revert(&mut reverted, last);
        if check(&reverted, facts).is_none() {
            *settings = reverted;
            first.get_or_insert(ConditionUpdate::new_false(
                "WouldCutNodes",
                format!("{problem} The last value stays in force."),
            ));
        } else {
            first.get_or_insert(ConditionUpdate::new_false("CannotWork", problem));
        }
    }
    first
}

fn has_ipv6(facts: &ClusterFacts) -> bool {
    let mut ranges = facts.pool_ranges.iter().chain(facts.nodes.iter().flat_map(|node| &node.pod_cidrs));
    ranges.any(|range| matches!(range, IpNet::V6(_)))
}

fn least_ipv6_mtu(settings: &NetworkSettings) -> u16 {
    IPV6_LEAST_MTU + if settings.backend == Backend::Vxlan { VXLAN_OVER_IPV6_OVERHEAD } else { 0 }
}

fn mtu_too_small(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    let (mtu, least) = (settings.mtu?, least_ipv6_mtu(settings));
    (mtu < least && has_ipv6(facts)).then(|| {
        format!("network.mtu is {mtu}, but the cluster has IPv6 pod subnets, which need {least} or more. Raise it.")
    })
}

fn vni_too_large(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    let vni = settings.vni;
    (settings.backend == Backend::Vxlan && vni > LARGEST_IPV6_VNI && has_ipv6(facts)).then(|| {
        format!("network.vni is {vni}, but the cluster has IPv6 pod subnets, which need {LARGEST_IPV6_VNI} or less.")
    })
}

fn no_usable_interface(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    let iface = settings.agent.iface.trim();
    let (field, patterns): (_, Vec<IfacePattern>) = match iface {
        "" => ("ifaces", settings.agent.ifaces.iter().filter_map(|entry| entry.parse().ok()).collect()),
        _ => ("iface", Vec::new()),
    };
    if iface.is_empty() && patterns.is_empty() {
        return None;
    }
    let (mut problem, mut announcers) = (None, HashMap::<Vec<IpAddr>, Vec<&Node>>::new());
    for node in &facts.nodes {
        let Some(report) = node.agent_report.as_ref().filter(|report| !report.has_iface_flag) else { continue };
        // In the order in which the agent tries them.
        let named = report.interfaces.iter().filter(|Interface { name, addresses, .. }| {
            name == iface || iface.parse().is_ok_and(|address| addresses.contains(&address))
        });
        let listed = patterns.iter().flat_map(|pattern| {
            report.interfaces.iter().filter(|interface| pattern.matches(&interface.name, &interface.addresses))
        });
        let matching: Vec<_> = named.chain(listed).collect();
        match uplink_addresses(settings, node, &matching) {
            // Nodes behind NAT may well have equal addresses.
            Ok(_) if node.annotations.keys().any(|key| flannel::is_address_overwrite(key)) => return None,
            Ok(addresses) => announcers.entry(addresses).or_default().push(node),
            // What it lacks may be among what its report leaves out.
            Err(_) if report.truncated => {}
            Err(_) if matching.is_empty() => {
                let names: Vec<_> = report.interfaces.iter().map(|interface| interface.name.as_str()).collect();
                let (node, names) = (&node.name, names.join(", "));
                problem.get_or_insert(format!("no interface of any node; {node}, for example, has [{names}]"));
            }
            Err(fault) => problem = Some(format!("no usable interface of any node; on {}, {fault}", node.name)),
        }
    }
    if announcers.values().any(|nodes| nodes.len() == 1) {
        return None;
    }
    if let Some((addresses, nodes)) = announcers.iter().min_by_key(|(addresses, _)| *addresses) {
        let (address, first, second) = (addresses.first()?, &nodes.first()?.name, &nodes.get(1)?.name);
        problem = Some(format!("an interface that has the address {address} on both {first} and {second}"));
    }
    Some(format!("network.agent.{field} matches {}. Correct it, or set that interface up.", problem?))
}

/// The addresses of the uplinks that the agent would choose among `matching`, or why it would find none.
fn uplink_addresses(settings: &NetworkSettings, node: &Node, matching: &[&Interface]) -> Result<Vec<IpAddr>, String> {
    let first = matching.first().ok_or_else(String::new)?;
    let has_ipv6_pods = node.pod_cidrs.iter().any(|subnet| matches!(subnet, IpNet::V6(_)));
    let least_mtu = if has_ipv6_pods { least_ipv6_mtu(settings) } else { 0 };
    let mut addresses = Vec::new();
    for subnet in &node.pod_cidrs {
        let is_ipv6 = subnet.addr().is_ipv6();
        let of_family = |address: &&IpAddr| address.is_ipv6() == is_ipv6;
        let Some(uplink) = matching.iter().find(|interface| interface.addresses.iter().any(|held| of_family(&held)))
        else {
            return Err(format!("{} has no {} address", first.name, if is_ipv6 { "IPv6" } else { "IPv4" }));
        };
        if uplink.mtu < least_mtu.into() {
            return Err(format!("{} has an MTU of {}, and IPv6 pods need {least_mtu}", uplink.name, uplink.mtu));
        }
        // Of several matches the agent prefers the one with the Node's address, so each of them counts.
        addresses.extend(matching.iter().flat_map(|interface| &interface.addresses).filter(of_family));
    }
    Ok(addresses)
}

fn every_subnet_out_of_range(settings: &NetworkSettings, facts: &ClusterFacts) -> Option<String> {
    if settings.cluster_cidrs.is_empty() || facts.lacks_pools {
        return None;
    }
    let ranges: Vec<_> =
        settings.cluster_cidrs.iter().map(|cidr| cidr.net()).chain(facts.pool_ranges.clone()).collect();
    let mut example = None;
    for node in facts.nodes.iter().filter(|node| !node.pod_cidrs.is_empty()) {
        let outside = node.pod_cidrs.iter().find(|subnet| !ranges.iter().any(|range| range.contains(*subnet)))?;
        example.get_or_insert((&node.name, outside));
    }
    let (node, subnet) = example?;
    Some(format!(
        "network.clusterCIDRs leaves a subnet of every node out of range, such as {subnet} of {node}. \
         List the ranges of both families that the nodes use."
    ))
}
