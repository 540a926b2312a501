//! Tells the machine's own interfaces from those that belong to the cluster, and lists them for the agent's report.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Uplink;
use crate::{
    agent::netlink::snapshot::{Address, Link, Snapshot},
    wellknown::{
        agent_report::{Interface, MAX_ADDRESSES, MAX_INTERFACES},
        flannel,
    },
};

/// The CNI plugin's bridge.
pub const POD_BRIDGE: &str = "cni0";
/// The name prefixes of the devices of CNI plugins, the agent, kube-proxy and NodeLocal DNSCache.
const CLUSTER_PREFIXES: [&str; 8] = ["veth", "cali", "lxc", "cilium_", "flannel", "kube-", "moorline.", "nodelocaldns"];

pub fn could_be_uplink(link: &Link) -> bool {
    link.name != POD_BRIDGE && !CLUSTER_PREFIXES.iter().any(|prefix| link.name.starts_with(prefix))
}

/// The interfaces for the agent's report, and whether some were left out for lack of room.
pub fn to_report(snapshot: &Snapshot, uplinks: &[&Uplink]) -> (Vec<Interface>, bool) {
    let (mut interfaces, mut is_truncated) = (Vec::new(), false);
    for link in &snapshot.links {
        let uplink = uplinks.iter().any(|uplink| uplink.index == link.index);
        if !uplink && !could_be_uplink(link) {
            continue;
        }
        let is_used = |address: IpAddr| uplinks.iter().any(|uplink| uplink.address == address);
        let listed =
            snapshot.addresses_of(link.index).filter(|address| address.is_stable || is_used(address.net.addr()));
        let mut addresses: Vec<_> = listed.map(|address| address.net.addr()).collect();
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

/// The gateway addresses on the pod bridge that do not belong to `subnets`. Their connected routes would take
/// precedence over the routes to the nodes that hold those subnets.
pub fn stale_gateways(snapshot: &Snapshot, subnets: &[IpNet]) -> Vec<Address> {
    let on_bridge = snapshot.link_named(POD_BRIDGE).into_iter().flat_map(|bridge| snapshot.addresses_of(bridge.index));
    let is_stale = |net: IpNet| net.addr() == flannel::gateway(net.trunc()) && !subnets.contains(&net.trunc());
    on_bridge.filter(|address| is_stale(address.net)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_lists_only_the_machine_s_stable_addresses() {
        let snapshot = Snapshot::sample(
            "a0 172.17.0.1/16; cni0 10.244.1.1/24; eth0 192.0.2.11/24 ~2001:db8::bad/64 2001:db8::11/64; \
             eth1; flannel.1 10.244.1.0/32; kube-ipvs0 10.96.0.1/32",
        );
        let uplink = Uplink { index: 3, name: "eth0".into(), address: [192, 0, 2, 11].into(), pod_mtu: 1450 };
        let (interfaces, is_truncated) = to_report(&snapshot, &[&uplink]);
        let shown = interfaces.iter().map(|each| format!("{} {:?} {}", each.name, each.addresses, each.uplink));
        assert_eq!(shown.collect::<Vec<_>>(), ["eth0 [192.0.2.11, 2001:db8::11] true", "a0 [172.17.0.1] false"]);
        assert!(!is_truncated);
    }

    #[test]
    fn only_the_gateways_of_other_subnets_are_stale() {
        let snapshot =
            Snapshot::sample("eth0 192.0.2.1/24; cni0 10.244.1.1/24 10.244.2.1/24 fd00::1/64 198.51.100.7/24");
        let stale = stale_gateways(&snapshot, &["10.244.1.0/24".parse().unwrap()]);
        assert_eq!(
            stale.iter().map(|address| address.net.to_string()).collect::<Vec<_>>(),
            ["10.244.2.1/24", "fd00::1/64"]
        );
    }
}
