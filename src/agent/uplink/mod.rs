//! Chooses each IP family's uplink: the interface and the address by which this node reaches the others.

pub mod interfaces;
mod selection;

use std::{collections::BTreeMap, net::IpAddr};

pub use selection::LastUplink;

use super::{
    desired::NodeConfig,
    error::HostError,
    family::Family,
    netlink::snapshot::{Link, Snapshot},
};
use crate::{api::reasons::agent::AgentReason, wellknown::agent_report::MAX_ADDRESSES};

const MIN_IPV4_MTU: u32 = 68;
const MIN_IPV6_MTU: u32 = 1280;
/// The most that a bridge or a veth accepts. The loopback interface has a larger MTU.
const MAX_MTU: u32 = 65_535;

pub type LastUplinks = BTreeMap<Family, LastUplink>;

#[derive(Clone, Debug, PartialEq)]
pub struct Uplink {
    pub index: u32,
    pub name: String,
    pub address: IpAddr,
    /// The interface's MTU, less the backend's overhead.
    pub pod_mtu: u32,
}

impl Uplink {
    /// What to remember of this uplink for the next selection.
    pub fn to_last(&self, snapshot: &Snapshot, config: &NodeConfig) -> LastUplink {
        let is_on_node = |ip: IpAddr| config.node_addresses.contains(&ip);
        let mut addresses = vec![self.address];
        if let Some(link) = snapshot.link_with_address(self.address) {
            addresses.extend(snapshot.stable_ips_of(link.index));
            addresses.extend(snapshot.ips_of(link.index).filter(|ip| is_on_node(*ip)));
        }
        addresses.sort_by_key(|ip| (*ip != self.address, !is_on_node(*ip), *ip));
        addresses.dedup();
        addresses.truncate(MAX_ADDRESSES);
        LastUplink { name: self.name.clone(), addresses }
    }
}

/// `overhead` is what the backend adds to each packet.
pub fn choose(
    snapshot: &Snapshot,
    config: &NodeConfig,
    family: Family,
    overhead: u32,
    last: Option<&LastUplink>,
) -> Result<Uplink, HostError> {
    let (link, address) = match &config.iface {
        Some(iface) => {
            let link = find_named(snapshot, iface)?;
            let preferred: Vec<_> = iface.parse().into_iter().chain(config.node_addresses.iter().copied()).collect();
            let Some(address) = selection::address_on(snapshot, link, family, &preferred) else {
                let message =
                    format!("found no {family} address on {iface}; give it one, or name another with --iface");
                return Err(HostError::new(AgentReason::NoUplink, message));
            };
            (link, address)
        }
        None => selection::select(snapshot, config, family, last)?,
    };

    let mtu = link.mtu.min(config.mtu.map_or(MAX_MTU, u32::from));
    // A pod has one MTU for both families, so IPv6 pods need their minimum on the IPv4 uplink too.
    let pod_family = if Family::V6.among(&config.subnets).next().is_some() { Family::V6 } else { Family::V4 };
    let minimum = pod_family.pick(MIN_IPV4_MTU, MIN_IPV6_MTU) + overhead;
    if mtu < minimum {
        let name = &link.name;
        let message =
            format!("an MTU of {mtu} on {name} is too small for {pod_family} pods; raise it to {minimum} or more");
        return Err(HostError::new(AgentReason::MtuTooSmall, message));
    }
    Ok(Uplink { index: link.index, name: link.name.clone(), address, pod_mtu: mtu - overhead })
}

/// `iface` is an interface's name, or one of its addresses.
pub fn find_named<'a>(snapshot: &'a Snapshot, iface: &str) -> Result<&'a Link, HostError> {
    let link = snapshot.link_named(iface).or_else(|| snapshot.link_with_address(iface.parse().ok()?));
    link.ok_or_else(|| {
        let choices = selection::interface_names(snapshot);
        let remedy = format!("name one of this machine's with --iface or network.agent.iface ({choices})");
        HostError::new(AgentReason::NoUplink, format!("there is no interface {iface:?}; {remedy}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::backend;

    fn snapshot() -> Snapshot {
        let mut snapshot = Snapshot::sample(
            "lo 203.0.113.1/32; wan 198.51.100.2/24; \
             lan 192.0.2.10/24 ~192.0.2.11/24 ~2001:db8::bad/64 2001:db8::11/64",
        );
        (snapshot.links[0].loopback, snapshot.links[0].mtu, snapshot.links[2].mtu) = (true, 65536, 9000);
        Snapshot { default_routes: vec![(Family::V4, 2)], ..snapshot }
    }

    fn choose_for(config: &NodeConfig, family: Family) -> Result<Uplink, HostError> {
        choose(&snapshot(), config, family, backend::for_config(config).overhead(family), None)
    }

    fn chosen(iface: Option<&str>, node_address: &str, family: Family) -> String {
        let (iface, node_addresses) = (iface.map(String::from), vec![node_address.parse().unwrap()]);
        match choose_for(&NodeConfig { iface, node_addresses, ..NodeConfig::sample() }, family) {
            Ok(Uplink { name, address, pod_mtu, .. }) => format!("{name} {address} {pod_mtu}"),
            Err(error) => error.message,
        }
    }

    #[test]
    fn prefers_the_flag_then_the_node_address_then_the_default_route() {
        for (iface, node_address, family, expected) in [
            (Some("wan"), "192.0.2.11", Family::V4, "wan 198.51.100.2 1450"),
            (Some("192.0.2.10"), "192.0.2.11", Family::V4, "lan 192.0.2.10 8950"),
            (None, "192.0.2.11", Family::V4, "lan 192.0.2.11 8950"),
            (None, "192.0.2.11", Family::V6, "lan 2001:db8::11 8930"),
            (None, "192.0.2.99", Family::V4, "wan 198.51.100.2 1450"),
            (None, "203.0.113.1", Family::V4, "wan 203.0.113.1 1450"),
        ] {
            assert_eq!(chosen(iface, node_address, family), expected);
        }
    }

    #[test]
    fn an_error_says_what_the_machine_has() {
        assert!(chosen(Some("eth9"), "192.0.2.11", Family::V4).ends_with("(lo, wan, lan)"));
        assert!(chosen(Some("wan"), "192.0.2.11", Family::V6).starts_with("found no IPv6 address on wan"));
    }

    #[test]
    fn the_mtu_setting_is_bounded_on_both_sides() {
        let with_mtu = |mtu| choose_for(&NodeConfig { mtu: Some(mtu), ..NodeConfig::sample() }, Family::V6);
        assert_eq!(with_mtu(20_000).unwrap().pod_mtu, 8930);
        assert_eq!(with_mtu(1350).unwrap().pod_mtu, 1280);
        assert_eq!(with_mtu(1349).unwrap_err().reason, AgentReason::MtuTooSmall);
    }
}
