//! Chooses the interface and the address by which each family reaches the other nodes.

use std::net::IpAddr;

use ipnet::IpNet;

use super::selection::{self, LastUplink};
use crate::{
    agent::{
        fault::Fault,
        wanted::{Family, Local},
    },
    api::Backend,
    wellknown::flannel::Mac,
};

const IPV4_LEAST_MTU: u32 = 68;
const IPV6_LEAST_MTU: u32 = 1280;
/// A bridge or a veth takes no more, though the loopback interface has more.
const LARGEST_MTU: u32 = 65_535;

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
    /// The index of the bridge or bond that it is a port of.
    pub controller: Option<u32>,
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

    pub fn addresses_of(&self, link: &Link) -> impl Iterator<Item = &Address> {
        let index = link.index;
        self.addresses.iter().filter(move |held| held.link == index)
    }

    /// The first of `preferred` that the interface has, or else its first lasting address.
    pub fn address_on(&self, link: &Link, family: Family, preferred: &[IpAddr]) -> Option<IpAddr> {
        let is_held = |address: &IpAddr| self.addresses_of(link).any(|held| held.net.addr() == *address);
        let lasting = self.addresses_of(link).filter(|held| held.lasting).map(|held| held.net.addr());
        preferred.iter().copied().filter(is_held).chain(lasting).find(|address| Family::of(*address) == family)
    }

    /// Some interfaces that have an address, for a message.
    pub fn names(&self) -> String {
        let with_address = self.links.iter().filter(|link| self.addresses_of(link).next().is_some());
        let names: Vec<_> = with_address.take(10).map(|link| &*link.name).collect();
        if names.is_empty() { "none has an address".into() } else { names.join(", ") }
    }

    pub fn holder(&self, address: IpAddr) -> Option<&Link> {
        self.link(self.addresses.iter().find(|held| held.net.addr() == address)?.link)
    }

    /// `iface` is an interface's name, or one of its addresses.
    pub fn find(&self, iface: &str) -> Result<&Link, Fault> {
        self.link_named(iface).or_else(|| self.holder(iface.parse().ok()?)).ok_or_else(|| {
            let choice = self.names();
            let cure = format!("name one of this machine's with --iface or network.agent.iface ({choice})");
            Fault::new("NoUplink", format!("there is no interface {iface:?}; {cure}"))
        })
    }
}

pub fn choose(survey: &Survey, local: &Local, family: Family, last: Option<&LastUplink>) -> Result<Uplink, Fault> {
    let (link, address) = match &local.iface {
        Some(iface) => {
            let link = survey.find(iface)?;
            let preferred: Vec<_> = iface.parse().into_iter().chain(local.node_addresses.iter().copied()).collect();
            let Some(address) = survey.address_on(link, family, &preferred) else {
                let message =
                    format!("found no {family} address on {iface}; give it one, or name another with --iface");
                return Err(Fault::new("NoUplink", message));
            };
            (link, address)
        }
        None => selection::select(survey, local, family, last)?,
    };

    let overhead = if local.backend == Backend::Vxlan { family.pick(50, 70) } else { 0 };
    let mtu = link.mtu.min(local.mtu.map_or(LARGEST_MTU, u32::from));
    let pod_family = if Family::V6.among(&local.subnets).next().is_some() { Family::V6 } else { Family::V4 };
    let least = pod_family.pick(IPV4_LEAST_MTU, IPV6_LEAST_MTU) + overhead;
    if mtu < least {
        let name = &link.name;
        let message =
            format!("an MTU of {mtu} on {name} is too small for {pod_family} pods; raise it to {least} or more");
        return Err(Fault::new("MtuTooSmall", message));
    }
    Ok(Uplink { index: link.index, name: link.name.clone(), address, pod_mtu: mtu - overhead })
}

#[cfg(test)]
impl Survey {
    /// Reads `eth0 192.0.2.1/24; wg0`, in which `~` marks a temporary address. The first has the default route.
    pub fn sample(text: &str) -> Self {
        let mut survey = Self { default_routes: vec![(Family::V4, 1)], ..Self::default() };
        for (index, line) in (1..).zip(text.split(';')) {
            let mut words = line.split_whitespace();
            survey.links.push(Link { index, name: words.next().unwrap().into(), mtu: 1500, ..Link::default() });
            survey.addresses.extend(words.map(|word| Address {
                link: index,
                net: word.trim_start_matches('~').parse().unwrap(),
                lasting: !word.starts_with('~'),
            }));
        }
        survey
    }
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
        match choose(&survey(), &Local { iface, node_addresses, ..Local::sample() }, family, None) {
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
        let pod_mtu = |mtu| choose(&survey(), &Local { mtu: Some(mtu), ..Local::sample() }, Family::V6, None);
        assert_eq!(pod_mtu(20_000).unwrap().pod_mtu, 8930);
        assert_eq!(pod_mtu(1350).unwrap().pod_mtu, 1280);
        assert_eq!(pod_mtu(1349).unwrap_err().reason, "MtuTooSmall");
    }
}
