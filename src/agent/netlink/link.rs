//! Changes links and their addresses.

use std::{collections::BTreeSet, io, net::IpAddr};

use ipnet::IpNet;
use rtnetlink::{
    LinkUnspec,
    packet_core::{NLM_F_CREATE, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    },
};

use super::{
    Netlink, address_family,
    snapshot::{Address, Link, Snapshot},
};
use crate::{
    agent::{error::HostError, family::Family},
    wellknown::flannel::Mac,
};

/// The link alias that marks the agent's devices, even if they are renamed. It is a stored format.
pub const ALIAS: &str = "moorline";

pub fn remove(netlink: &mut Netlink, link: &Link) -> Result<(), HostError> {
    let request = Message::DelLink(LinkUnspec::new_with_index(link.index).build());
    netlink.request(request, 0).map_err(|error| HostError::kernel(&format!("remove {}", link.name), &error))
}

/// Leaves the device working, but no longer marked as the agent's.
pub fn clear_alias(netlink: &mut Netlink, link: &Link) -> Result<(), HostError> {
    let request = Message::SetLink(LinkUnspec::new_with_index(link.index).alias("").build());
    netlink.request(request, 0).map_err(|error| HostError::kernel(&format!("hand over {}", link.name), &error))
}

/// Corrects what can change without creating a tunnel device again. Returns whether anything differed.
pub fn repair(netlink: &mut Netlink, link: &Link, mtu: u32, mac: Option<Mac>) -> io::Result<bool> {
    let (has_alias, new_mac) = (link.alias == ALIAS, mac.filter(|mac| link.mac != Some(*mac)));
    if link.up && has_alias && new_mac.is_none() && link.controller.is_none() && link.mtu == mtu {
        return Ok(false);
    }
    let mut change = LinkUnspec::new_with_index(link.index).up().mtu(mtu).nocontroller();
    // Setting an alias always causes a link event. If this request fails, that event would retry it without pause.
    if !has_alias {
        change = change.alias(ALIAS);
    }
    // Setting a MAC address flushes the neighbour table, even if the address stays the same.
    if let Some(mac) = new_mac {
        change = change.address(mac.into());
    }
    netlink.request(Message::SetLink(change.build()), 0)?;
    Ok(true)
}

/// Makes `addresses` the link's only global addresses. Returns whether anything had to change.
pub fn ensure_addresses(
    netlink: &mut Netlink,
    snapshot: &Snapshot,
    link: u32,
    addresses: &[IpAddr],
) -> io::Result<bool> {
    let desired: BTreeSet<_> = addresses.iter().copied().map(IpNet::from).collect();
    let observed: BTreeSet<_> = snapshot.addresses_of(link).map(|address| address.net).collect();
    // The kernel would choose the address of an earlier subnet as the source of the node's own packets.
    for stale in observed.difference(&desired) {
        match netlink.request(Message::DelAddress(address_message(link, *stale)), 0) {
            // Both families of a dual-stack node may share the link, and the snapshot.
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
            result => result?,
        }
    }
    for missing in desired.difference(&observed) {
        netlink.request(Message::NewAddress(address_message(link, *missing)), NLM_F_CREATE | NLM_F_REPLACE)?;
    }
    Ok(observed != desired)
}

pub fn remove_stale_addresses(netlink: &mut Netlink, addresses: &[Address]) -> Result<(), HostError> {
    for Address { link, net, .. } in addresses {
        match netlink.request(Message::DelAddress(address_message(*link, *net)), 0) {
            Err(error) if error.kind() != io::ErrorKind::AddrNotAvailable => {
                return Err(HostError::kernel(&format!("remove the address {net}"), &error));
            }
            _ => tracing::info!(address = %net, "removed an address that this node no longer needs"),
        }
    }
    Ok(())
}

fn address_message(link: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = address_family(Family::of(net.addr()));
    message.header.index = link;
    message.header.prefix_len = net.prefix_len();
    message.header.flags.set(AddressHeaderFlags::Nodad, net.addr().is_ipv6());
    message.attributes = vec![AddressAttribute::Local(net.addr()), AddressAttribute::Address(net.addr())];
    message
}
