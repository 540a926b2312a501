//! Chooses the interface and the address by which each family reaches the other nodes.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    agent::{
        fault::Fault,
        wanted::{Family, Local},
    },
    api::Backend,
    runtime::flannel::Mac,
};

const IPV6_LEAST_MTU: u32 = 1280;

/// The machine's interfaces, as the kernel has them now.
#[derive(Default)]
pub struct Survey {
    pub links: Vec<Link>,
    /// Those of global scope, the kernel's favourite first.
    pub addresses: Vec<Address>,
    /// The interfaces of the default routes, the best first.
    pub default_routes: Vec<(Family, u32)>,
    /// The ranges that are reached with no gateway, and their interfaces.
    pub connected: Vec<(IpNet, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub mtu: u32,
    pub mac: Option<Mac>,
    pub up: bool,
    pub loopback: bool,
    pub enslaved: bool,
    pub vxlan: Option<Vxlan>,
}

/// What cannot change without making the device again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vxlan {
    pub vni: u32,
    pub port: u16,
    pub uplink: u32,
    pub local: Option<IpAddr>,
    /// It floods to a group, or has an extension on.
    pub exotic: bool,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub link: u32,
    pub net: IpNet,
    /// It is neither temporary, deprecated nor a duplicate.
    pub lasting: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Uplink {
    pub index: u32,
    pub name: String,
    pub address: IpAddr,
    /// What is left for a pod's packet.
    pub pod_mtu: u32,
}

impl Survey {
    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    fn holder(&self, address: IpAddr) -> Option<&Link> {
        self.link(self.addresses.iter().find(|held| held.net.addr() == address)?.link)
    }

    /// `iface` is an interface's name, or one of its addresses.
    pub fn find(&self, iface: &str) -> Result<&Link, Fault> {
        self.link_named(iface).or_else(|| self.holder(iface.parse().ok()?)).ok_or_else(|| {
            let has_address = |link: &&Link| self.addresses.iter().any(|address| address.link == link.index);
            let names: Vec<_> = self.links.iter().filter(has_address).take(10).map(|link| &*link.name).collect();
            let choice = if names.is_empty() { "none has an address".into() } else { names.join(", ") };
            let cure = format!("name one of this machine's with --iface or network.agent.iface ({choice})");
            Fault::new("NoUplink", format!("there is no interface {iface:?}; {cure}"))
        })
    }
}

pub fn choose(survey: &Survey, local: &Local, family: Family) -> Result<Uplink, Fault> {
    let named = local.iface.as_deref().and_then(|iface| iface.parse().ok());
    let preferred: Vec<IpAddr> = named.into_iter().chain(local.node_addresses.iter().copied()).collect();
    let of_family = || preferred.iter().copied().filter(|address| Family::of(*address) == family);
    let address_on = |link: &Link| {
        let held = || survey.addresses.iter().filter(|held| held.link == link.index);
        let lasting = held().filter(|held| held.lasting).map(|held| held.net.addr());
        let own = of_family().filter(|address| held().any(|held| held.net.addr() == *address));
        own.chain(lasting).find(|address| Family::of(*address) == family)
    };
    let default_link = || survey.link(survey.default_routes.iter().find(|(of, _)| *of == family)?.1);

    let chosen = match &local.iface {
        Some(iface) => Some(survey.find(iface)?).and_then(|link| Some((link, address_on(link)?))),
        None => {
            // A Node often lists one family only; the other is then likely to be on the same interface.
            let holders = of_family().chain(preferred.iter().copied()).filter_map(|address| survey.holder(address));
            holders.chain(default_link()).find_map(|link| {
                // A routed machine keeps its address on the loopback interface, which leads nowhere.
                Some((if link.loopback { default_link()? } else { link }, address_on(link)?))
            })
        }
    };
    let Some((link, address)) = chosen else {
        let place = local.iface.as_deref().unwrap_or("the interface of the Node's address or of the default route");
        let message = format!("found no {family} address on {place}; give it one, or name another with --iface");
        return Err(Fault::new("NoUplink", message));
    };

    let overhead = if local.backend == Backend::Vxlan { family.pick(50, 70) } else { 0 };
    let mtu = local.mtu.map_or(link.mtu, |mtu| link.mtu.min(mtu.into()));
    let has_ipv6_pods = Family::V6.among(&local.subnets).next().is_some();
    if has_ipv6_pods && mtu < IPV6_LEAST_MTU + overhead {
        let (name, least) = (&link.name, IPV6_LEAST_MTU + overhead);
        let message = format!("an MTU of {mtu} on {name} is too small for IPv6 pods; raise it to {least} or more");
        return Err(Fault::new("MtuTooSmall", message));
    }
    Ok(Uplink { index: link.index, name: link.name.clone(), address, pod_mtu: mtu.saturating_sub(overhead) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey() -> Survey {
        let link = |index, name: &str, mtu| Link { index, name: name.into(), mtu, ..Link::default() };
        let address = |link, net: &str, lasting| Address { link, net: net.parse().unwrap(), lasting };
        Survey {
            links: vec![Link { loopback: true, ..link(1, "lo", 65536) }, link(2, "wan", 1500), link(3, "lan", 9000)],
            addresses: vec![
                address(1, "203.0.113.1/32", true),
                address(2, "198.51.100.2/24", true),
                address(3, "192.0.2.10/24", true),
                address(3, "192.0.2.11/24", false),
                address(3, "2001:db8::bad/64", false),
                address(3, "2001:db8::11/64", true),
            ],
            default_routes: vec![(Family::V4, 2)],
            connected: Vec::new(),
        }
    }

    fn chosen(iface: Option<&str>, node_address: &str, family: Family) -> String {
        let (iface, node_addresses) = (iface.map(String::from), vec![node_address.parse().unwrap()]);
        match choose(&survey(), &Local { iface, node_addresses, ..Local::sample() }, family) {
            Ok(Uplink { name, address, pod_mtu, .. }) => format!("{name} {address} {pod_mtu}"),
            Err(fault) => fault.message,
        }
    }

    #[test]
    fn the_flag_comes_first_then_the_node_s_address_then_the_default_route() {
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
    fn a_refusal_says_what_there_is() {
        assert!(chosen(Some("eth9"), "192.0.2.11", Family::V4).ends_with("(lo, wan, lan)"));
        assert!(chosen(Some("wan"), "192.0.2.11", Family::V6).starts_with("found no IPv6 address on wan"));
    }

    #[test]
    fn the_mtu_setting_can_only_lower_the_interface_s_and_must_leave_room_for_ipv6() {
        let pod_mtu = |mtu| choose(&survey(), &Local { mtu: Some(mtu), ..Local::sample() }, Family::V6);
        assert_eq!(pod_mtu(20_000).unwrap().pod_mtu, 8930);
        assert_eq!(pod_mtu(1350).unwrap().pod_mtu, 1280);
        assert_eq!(pod_mtu(1349).unwrap_err().reason, "MtuTooSmall");
    }
}
