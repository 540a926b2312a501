//! Reads the machine's interfaces and addresses.

use std::io;

use ipnet::IpNet;
use rtnetlink::packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
};

use super::{Netlink, entries};
use crate::agent::{
    fault::Fault,
    plan::uplink::{Address, Link, Survey, Vxlan},
    wanted::Family,
};

pub fn take(netlink: &mut Netlink) -> Result<Survey, Fault> {
    read(netlink).map_err(|error| Fault::kernel("read the interfaces", &error))
}

fn read(netlink: &mut Netlink) -> io::Result<Survey> {
    let addresses = netlink.dump(&Message::GetAddress(AddressMessage::default()), |row| match row {
        Message::NewAddress(address) => read_address(&address),
        _ => None,
    })?;
    let mut survey = Survey { links: links(netlink)?, addresses, ..Survey::default() };
    let mut routes = entries::routes(netlink, |route| {
        (route.link != 0 && (route.connected || route.subnet.prefix_len() == 0)).then_some(route)
    })?;
    routes.sort_by_key(|route| route.metric);
    for route in routes {
        match route.subnet.prefix_len() {
            0 => survey.default_routes.push((Family::of(route.subnet.addr()), route.link)),
            _ => survey.connected.push((route.subnet, route.link)),
        }
    }
    Ok(survey)
}

pub fn links(netlink: &mut Netlink) -> io::Result<Vec<Link>> {
    netlink.dump(&Message::GetLink(LinkMessage::default()), |row| match row {
        Message::NewLink(link) => Some(read_link(link)),
        _ => None,
    })
}

fn read_link(LinkMessage { header, attributes, .. }: LinkMessage) -> Link {
    let (up, loopback) = (header.flags.contains(LinkFlags::Up), header.flags.contains(LinkFlags::Loopback));
    let mut link = Link { index: header.index, up, loopback, ..Link::default() };
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::IfAlias(alias) => link.alias = alias,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(mac) => link.mac = mac.try_into().ok(),
            LinkAttribute::Controller(index) => link.controller = Some(index).filter(|index| *index != 0),
            LinkAttribute::LinkInfo(infos) => {
                link.vxlan = infos.into_iter().find_map(|info| match info {
                    LinkInfo::Data(InfoData::Vxlan(settings)) => Some(read_vxlan(settings)),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    link
}

fn read_vxlan(settings: Vec<InfoVxlan>) -> Vxlan {
    let mut vxlan = Vxlan::default();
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
            | InfoVxlan::CollectMetadata(true) => vxlan.exotic = true,
            _ => {}
        }
    }
    vxlan
}

/// `None` unless its scope is global.
pub fn read_address(AddressMessage { header, attributes, .. }: &AddressMessage) -> Option<Address> {
    let mut own = None;
    for attribute in attributes {
        match attribute {
            AddressAttribute::Local(address) => own = Some(*address),
            // On a point-to-point link this is the far end.
            AddressAttribute::Address(address) => own = own.or(Some(*address)),
            _ => {}
        }
    }
    let fleeting = AddressHeaderFlags::Secondary | AddressHeaderFlags::Deprecated | AddressHeaderFlags::Dadfailed;
    let (net, lasting) = (IpNet::new(own?, header.prefix_len).ok()?, !header.flags.intersects(fleeting));
    (header.scope == AddressScope::Universe).then_some(Address { link: header.index, net, lasting })
}
