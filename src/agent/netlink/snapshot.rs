//! The machine's links, addresses and base routes, as the kernel has them at one moment.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use rtnetlink::packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
};

use super::{Netlink, entries};
use crate::{
    agent::{error::HostError, family::Family},
    wellknown::flannel::Mac,
};

/// Links are referred to by their index.
#[derive(Default)]
pub struct Snapshot {
    pub links: Vec<Link>,
    /// The addresses of global scope, in the kernel's order of preference.
    pub addresses: Vec<Address>,
    /// The link of each default route, the lowest metric first.
    pub default_routes: Vec<(Family, u32)>,
    /// Each range that is reached without a gateway, and its link.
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
    /// The bridge or bond of which this link is a port.
    pub controller: Option<u32>,
    pub vxlan: Option<VxlanAttributes>,
    pub is_tun: bool,
}

/// These can change only by creating the device again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VxlanAttributes {
    pub vni: u32,
    pub port: u16,
    pub uplink: u32,
    pub local: Option<IpAddr>,
    /// The device has a multicast group, or a feature such as GBP that the agent never turns on.
    pub has_extensions: bool,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub link: u32,
    pub net: IpNet,
    /// The address is not temporary, deprecated or a duplicate.
    pub is_stable: bool,
}

impl Snapshot {
    pub fn read(netlink: &mut Netlink) -> Result<Self, HostError> {
        let failed = |error| HostError::kernel("read the interfaces", &error);
        let addresses = read_addresses(netlink).map_err(failed)?;
        let mut snapshot = Self { links: read_links(netlink).map_err(failed)?, addresses, ..Self::default() };
        let routes = entries::read_routes(netlink, |route| {
            (route.link != 0 && (route.is_connected || route.is_default())).then_some(route)
        });
        let mut routes = routes.map_err(failed)?;
        routes.sort_by_key(|route| route.metric);
        for route in routes {
            if route.is_default() {
                snapshot.default_routes.push((Family::of(route.subnet.addr()), route.link));
            } else {
                snapshot.connected.push((route.subnet, route.link));
            }
        }
        Ok(snapshot)
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn link_with_address(&self, ip: IpAddr) -> Option<&Link> {
        self.link(self.addresses.iter().find(|address| address.net.addr() == ip)?.link)
    }

    pub fn links_with_an_address(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| self.addresses_of(link.index).next().is_some())
    }

    pub fn addresses_of(&self, link: u32) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(move |address| address.link == link)
    }

    pub fn ips_of(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        self.addresses_of(link).map(|address| address.net.addr())
    }

    pub fn stable_ips_of(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        self.addresses_of(link).filter(|address| address.is_stable).map(|address| address.net.addr())
    }

    pub fn default_route_links(&self, family: Family) -> impl Iterator<Item = u32> {
        self.default_routes.iter().filter(move |(of, _)| *of == family).map(|(_, link)| *link)
    }
}

fn read_addresses(netlink: &mut Netlink) -> io::Result<Vec<Address>> {
    netlink.dump(&Message::GetAddress(AddressMessage::default()), |row| match row {
        Message::NewAddress(address) => parse_address(&address),
        _ => None,
    })
}

pub fn read_links(netlink: &mut Netlink) -> io::Result<Vec<Link>> {
    netlink.dump(&Message::GetLink(LinkMessage::default()), |row| match row {
        Message::NewLink(link) => Some(parse_link(link)),
        _ => None,
    })
}

fn parse_link(LinkMessage { header, attributes, .. }: LinkMessage) -> Link {
    let (up, loopback) = (header.flags.contains(LinkFlags::Up), header.flags.contains(LinkFlags::Loopback));
    let mut link = Link { index: header.index, up, loopback, ..Link::default() };
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::IfAlias(alias) => link.alias = alias,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(mac) => link.mac = mac.try_into().ok(),
            LinkAttribute::Controller(index) if index != 0 => link.controller = Some(index),
            LinkAttribute::LinkInfo(infos) => {
                link.is_tun = infos.contains(&LinkInfo::Kind(InfoKind::Tun));
                link.vxlan = infos.into_iter().find_map(|info| match info {
                    LinkInfo::Data(InfoData::Vxlan(settings)) => Some(parse_vxlan(settings)),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    link
}

fn parse_vxlan(settings: Vec<InfoVxlan>) -> VxlanAttributes {
    let mut vxlan = VxlanAttributes::default();
    for setting in settings {
        match setting {
            InfoVxlan::Id(vni) => vxlan.vni = vni,
            InfoVxlan::Port(port) => vxlan.port = port,
            InfoVxlan::Link(index) => vxlan.uplink = index,
            InfoVxlan::Local(address) => vxlan.local = Some(address.into()),
            InfoVxlan::Local6(address) => vxlan.local = Some(address.into()),
            InfoVxlan::Group(_)
            | InfoVxlan::Group6(_)
            | InfoVxlan::Gbp
            | InfoVxlan::Gpe
            | InfoVxlan::L2Miss(true)
            | InfoVxlan::CollectMetadata(true) => vxlan.has_extensions = true,
            _ => {}
        }
    }
    vxlan
}

/// `None` unless the address has global scope.
pub(super) fn parse_address(AddressMessage { header, attributes, .. }: &AddressMessage) -> Option<Address> {
    let mut ip = None;
    for attribute in attributes {
        match attribute {
            AddressAttribute::Local(address) => ip = Some(*address),
            // On a point-to-point link this is the remote end's address, so `Local` takes precedence.
            AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
            _ => {}
        }
    }
    let unstable = AddressHeaderFlags::Secondary | AddressHeaderFlags::Deprecated | AddressHeaderFlags::Dadfailed;
    let (net, is_stable) = (IpNet::new(ip?, header.prefix_len).ok()?, !header.flags.intersects(unstable));
    (header.scope == AddressScope::Universe).then_some(Address { link: header.index, net, is_stable })
}

#[cfg(test)]
impl Snapshot {
    /// Parses `eth0 192.0.2.1/24; wg0`, in which `~` marks a temporary address. The first link has the default route.
    pub fn sample(text: &str) -> Self {
        let mut snapshot = Self { default_routes: vec![(Family::V4, 1)], ..Self::default() };
        for (index, line) in (1..).zip(text.split(';')) {
            let mut words = line.split_whitespace();
            snapshot.links.push(Link { index, name: words.next().unwrap().into(), mtu: 1500, ..Link::default() });
            snapshot.addresses.extend(words.map(|word| Address {
                link: index,
                net: word.trim_start_matches('~').parse().unwrap(),
                is_stable: !word.starts_with('~'),
            }));
        }
        snapshot
    }
}
