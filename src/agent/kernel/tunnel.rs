//! The VXLAN devices. They are made as flannel makes them, so that each can take over the other's.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use rtnetlink::{
    LinkUnspec, LinkVxlan,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    },
};

use super::{Netlink, address_family, survey};
use crate::{
    agent::{
        fault::Fault,
        plan::uplink::{Address, Link, Survey, Vxlan},
        wanted::Family,
    },
    wellknown::flannel::Mac,
};

/// Marks the agent's devices, whatever becomes of their names. A stored format.
const ALIAS: &str = "moorline";
const LONGEST_NAME: usize = 15;

pub struct Device {
    pub name: String,
    pub vxlan: Vxlan,
    pub mac: Mac,
    pub mtu: u32,
    pub address: IpAddr,
}

pub fn is_ours(link: &Link) -> bool {
    link.vxlan.is_some() && link.alias == ALIAS
}

pub fn random_mac() -> Mac {
    let mut mac: Mac = std::array::from_fn(|_| fastrand::u8(..));
    // Locally administered, and unicast.
    mac[0] = mac[0] & 0xfc | 0x02;
    mac
}

pub fn remove(netlink: &mut Netlink, link: &Link) -> Result<(), Fault> {
    let request = Message::DelLink(LinkUnspec::new_with_index(link.index).build());
    netlink.request(request, 0).map_err(|error| Fault::kernel(&format!("remove {}", link.name), &error))
}

/// Leaves the device working, but no longer marked as the agent's.
pub fn disown(netlink: &mut Netlink, link: &Link) -> Result<(), Fault> {
    let request = Message::SetLink(LinkUnspec::new_with_index(link.index).alias("").build());
    netlink.request(request, 0).map_err(|error| Fault::kernel(&format!("hand over {}", link.name), &error))
}

fn address_message(index: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    let header = &mut message.header;
    (header.family, header.index) = (address_family(Family::of(net.addr())), index);
    header.prefix_len = net.prefix_len();
    header.flags.set(AddressHeaderFlags::Nodad, net.addr().is_ipv6());
    message.attributes = vec![AddressAttribute::Local(net.addr()), AddressAttribute::Address(net.addr())];
    message
}

pub fn remove_addresses(netlink: &mut Netlink, addresses: &[Address]) -> Result<(), Fault> {
    for Address { link, net, .. } in addresses {
        match netlink.request(Message::DelAddress(address_message(*link, *net)), 0) {
            Err(error) if error.kind() != io::ErrorKind::AddrNotAvailable => {
                return Err(Fault::kernel(&format!("remove the address {net}"), &error));
            }
            _ => tracing::info!(address = %net, "removed an address that this node no longer needs"),
        }
    }
    Ok(())
}

impl Device {
    /// Returns the device's index, and whether anything had to change.
    pub fn ensure(&self, netlink: &mut Netlink, survey: &Survey) -> Result<(u32, bool), Fault> {
        let name = &self.name;
        if name.len() > LONGEST_NAME {
            let message = format!("the name {name} is too long for an interface; with IPv6, choose a VNI up to 9999");
            return Err(Fault::new("KernelError", message));
        }
        let failed = |error| Fault::kernel(&format!("set up the VXLAN device {name}"), &error);
        let link = match survey.link_named(name) {
            Some(link) if link.vxlan.as_ref() == Some(&self.vxlan) => link.clone(),
            Some(link) if link.vxlan.is_none() => {
                return Err(Fault::new("KernelError", format!("{name} is not a VXLAN device; remove or rename it")));
            }
            unfit => {
                unfit.map_or(Ok(()), |link| remove(netlink, link))?;
                self.create(netlink).map_err(failed)?
            }
        };
        let adjusted = self.adjust(netlink, &link).map_err(failed)?;
        let addressed = self.address(netlink, link.index, survey).map_err(failed)?;
        Ok((link.index, adjusted || addressed))
    }

    fn create(&self, netlink: &mut Netlink) -> io::Result<Link> {
        let Vxlan { vni, port, uplink, local, .. } = self.vxlan;
        let device = LinkVxlan::new(&self.name, vni).port(port).dev(uplink).learning(false);
        let device = match local {
            Some(IpAddr::V4(local)) => device.local(local),
            Some(IpAddr::V6(local)) => device.local6(local),
            None => device,
        };
        // With its MAC from the start, or udev would give it another.
        let device = device.address(self.mac.into()).mtu(self.mtu).build();
        netlink.request(Message::NewLink(device), NLM_F_CREATE | NLM_F_EXCL)?;
        let made = survey::links(netlink)?.into_iter().find(|link| link.name == self.name);
        made.ok_or_else(|| io::Error::other("something removed it at once"))
    }

    fn adjust(&self, netlink: &mut Netlink, link: &Link) -> io::Result<bool> {
        if link.up && is_ours(link) && link.controller.is_none() && link.mtu == self.mtu && link.mac == Some(self.mac) {
            return Ok(false);
        }
        let mut change = LinkUnspec::new_with_index(link.index).up().mtu(self.mtu).nocontroller();
        // Setting an alias is an event, which would start the next attempt at once if this one fails.
        if !is_ours(link) {
            change = change.alias(ALIAS);
        }
        // Setting a MAC empties the neighbour table, even if it is the same one.
        if link.mac != Some(self.mac) {
            change = change.address(self.mac.into());
        }
        netlink.request(Message::SetLink(change.build()), 0).map(|()| true)
    }

    fn address(&self, netlink: &mut Netlink, index: u32, survey: &Survey) -> io::Result<bool> {
        let wanted = IpNet::from(self.address);
        let held: Vec<_> = survey.addresses.iter().filter(|held| held.link == index).map(|held| held.net).collect();
        // One from an earlier subnet would be chosen as the source of the node's own packets.
        for stale in held.iter().filter(|net| **net != wanted) {
            netlink.request(Message::DelAddress(address_message(index, *stale)), 0)?;
        }
        if !held.contains(&wanted) {
            netlink.request(Message::NewAddress(address_message(index, wanted)), NLM_F_CREATE | NLM_F_REPLACE)?;
        }
        Ok(held != [wanted])
    }
}
