//! Tells the machine's own interfaces from those of its pods.

use std::net::IpAddr;

use ipnet::IpNet;

use super::uplink::{Address, Link, Survey, Uplink};
use crate::wellknown::{
    agent_report::{Interface, MAX_ADDRESSES, MAX_INTERFACES},
    flannel,
};

/// The CNI plugin's bridge.
pub const POD_BRIDGE: &str = "cni0";
/// The names that CNI plugins, kube-proxy and the node's DNS cache give to their devices.
const CLUSTER_PREFIXES: [&str; 7] = ["veth", "cali", "lxc", "cilium_", "flannel", "kube-", "nodelocaldns"];

pub fn could_be_uplink(link: &Link) -> bool {
    link.name != POD_BRIDGE && !CLUSTER_PREFIXES.iter().any(|prefix| link.name.starts_with(prefix))
}

/// The interfaces for the agent's report, and whether some were left out for lack of room.
pub fn to_report(survey: &Survey, uplinks: &[&Uplink]) -> (Vec<Interface>, bool) {
    let (mut interfaces, mut is_truncated) = (Vec::new(), false);
    for link in &survey.links {
        let uplink = uplinks.iter().any(|uplink| uplink.index == link.index);
        if !uplink && !could_be_uplink(link) {
            continue;
        }
        let is_used = |address: IpAddr| uplinks.iter().any(|uplink| uplink.address == address);
        let stable = survey.addresses_of(link).filter(|held| held.lasting || is_used(held.net.addr()));
        let mut addresses: Vec<_> = stable.map(|held| held.net.addr()).collect();
        addresses.sort_by_key(|address| (!is_used(*address), *address));
        is_truncated |= addresses.len() > MAX_ADDRESSES;
        addresses.truncate(MAX_ADDRESSES);
        if uplink || !addresses.is_empty() {
            interfaces.push(Interface { name: link.name.clone(), addresses, mtu: link.mtu, uplink });
        }
    }
    interfaces.sort_by(|a, b| (!a.uplink, &a.name).cmp(&(!b.uplink, &b.name)));
    is_truncated |= interfaces.len() > MAX_INTERFACES;
    interfaces.truncate(MAX_INTERFACES);
    (interfaces, is_truncated)
}

/// The gateway addresses on the pod bridge that are not those of `subnets`. Their routes would beat the routes to the
/// nodes that hold those subnets now.
pub fn stale_gateways(survey: &Survey, subnets: &[IpNet]) -> Vec<Address> {
    let on_bridge = survey.link_named(POD_BRIDGE).into_iter().flat_map(|bridge| survey.addresses_of(bridge));
    let is_stale = |net: IpNet| net.addr() == flannel::gateway(net.trunc()) && !subnets.contains(&net.trunc());
    on_bridge.filter(|held| is_stale(held.net)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_leaves_out_the_pods_devices_and_temporary_addresses() {
        let survey = Survey::sample(
            "a0 172.17.0.1/16; cni0 10.244.1.1/24; eth0 192.0.2.11/24 ~2001:db8::bad/64 2001:db8::11/64; \
             eth1; flannel.1 10.244.1.0/32; kube-ipvs0 10.96.0.1/32",
        );
        let uplink = Uplink { index: 3, name: "eth0".into(), address: [192, 0, 2, 11].into(), pod_mtu: 1450 };
        let (interfaces, is_truncated) = to_report(&survey, &[&uplink]);
        let shown = interfaces.iter().map(|each| format!("{} {:?} {}", each.name, each.addresses, each.uplink));
        assert_eq!(shown.collect::<Vec<_>>(), ["eth0 [192.0.2.11, 2001:db8::11] true", "a0 [172.17.0.1] false"]);
        assert!(!is_truncated);
    }

    #[test]
    fn only_the_gateways_of_other_subnets_are_stale() {
        let survey = Survey::sample("eth0 192.0.2.1/24; cni0 10.244.1.1/24 10.244.2.1/24 fd00::1/64 198.51.100.7/24");
        let stale = stale_gateways(&survey, &["10.244.1.0/24".parse().unwrap()]);
        assert_eq!(stale.iter().map(|held| held.net.to_string()).collect::<Vec<_>>(), ["10.244.2.1/24", "fd00::1/64"]);
    }
}
