//! Routes, neighbours and FDB entries, to and from netlink.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_REPLACE},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState},
        route::{RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteType},
    },
};
use rustix::io::Errno;

use super::{Netlink, address_family, netlink::BATCH};
use crate::agent::{
    fault::Fault,
    plan::entry::{Entry, Step},
    wanted::Family,
};

/// A route in the main table that applies to every packet.
pub struct Route {
    pub subnet: IpNet,
    /// Of the first hop, if there are several.
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// It leads to an interface, and to no router of either family.
    pub connected: bool,
    pub metric: u32,
    header: RouteHeader,
}

impl Route {
    pub fn read(RouteMessage { header, attributes, .. }: RouteMessage) -> Option<Self> {
        let everything: IpAddr = match header.address_family {
            AddressFamily::Inet => [0; 4].into(),
            AddressFamily::Inet6 => [0_u8; 16].into(),
            _ => return None,
        };
        let is_plain = header.tos == 0 && header.source_prefix_length == 0;
        if header.table != RouteHeader::RT_TABLE_MAIN || !is_plain || header.flags.contains(RouteFlags::Cloned) {
            return None;
        }
        let ip = |address| match address {
            RouteAddress::Inet(address) => Some(IpAddr::from(address)),
            RouteAddress::Inet6(address) => Some(address.into()),
            _ => None,
        };
        let (mut destination, mut link, mut gateway, mut metric) = (everything, 0, None, 0);
        let mut connected = header.kind == RouteType::Unicast;
        for attribute in attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip(address)?,
                RouteAttribute::Gateway(address) => (gateway, connected) = (ip(address), false),
                RouteAttribute::Via(_) => connected = false,
                RouteAttribute::MultiPath(hops) => (link, connected) = (hops.first()?.interface_index, false),
                RouteAttribute::Oif(index) => link = index,
                RouteAttribute::Priority(priority) => metric = priority,
                _ => {}
            }
        }
        let subnet = IpNet::new(destination, header.destination_prefix_length).ok()?;
        Some(Self { subnet, link, gateway, connected, metric, header })
    }

    /// `None` if its metric is not the default one, so that it stands beside ours.
    pub fn entry(&self) -> Option<Entry> {
        let Self { subnet, link, gateway, .. } = *self;
        let (onlink, protocol) = (self.header.flags.contains(RouteFlags::Onlink), self.header.protocol.into());
        let is_in_our_slot = self.metric == Family::of(subnet.addr()).pick(0, 1024);
        is_in_our_slot.then_some(Entry::Route { subnet, link, gateway, onlink, protocol })
    }
}

/// Also says whether it is as the agent makes them: permanent, with no port or VNI of its own.
pub fn read_neighbour(NeighbourMessage { header, attributes, .. }: NeighbourMessage) -> Option<(Entry, bool)> {
    let (mut address, mut mac) = (None, [0; 6]);
    let mut is_sound = u16::from(header.state) & u16::from(NeighbourState::Permanent) != 0;
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => address = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => address = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                let v4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
                address = v4.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok();
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok()?,
            NeighbourAttribute::Port(_) | NeighbourAttribute::Vni(_) => is_sound = false,
            _ => {}
        }
    }
    let (link, address) = (header.ifindex, address?);
    let entry = match header.family {
        AddressFamily::Bridge => Entry::Fdb { link, mac, remote: address },
        _ => Entry::Neighbour { link, address, mac },
    };
    Some((entry, is_sound))
}

pub fn routes<T>(netlink: &mut Netlink, keep: impl Fn(Route) -> Option<T>) -> io::Result<Vec<T>> {
    netlink.dump(&Message::GetRoute(RouteMessage::default()), |row| match row {
        Message::NewRoute(route) => keep(Route::read(route)?),
        _ => None,
    })
}

/// The kernel's routes, and its sound entries on `tunnels`, that pass `matters`.
pub fn read(netlink: &mut Netlink, tunnels: &[u32], matters: impl Fn(Entry) -> bool) -> Result<Vec<Entry>, Fault> {
    let failed = |error| Fault::kernel("read the routes", &error);
    let mut found = routes(netlink, |route| route.entry().filter(|entry| matters(*entry))).map_err(failed)?;
    for family in [AddressFamily::Unspec, AddressFamily::Bridge].into_iter().filter(|_| !tunnels.is_empty()) {
        let mut request = NeighbourMessage::default();
        request.header.family = family;
        let rows = netlink.dump(&Message::GetNeighbour(request), |row| match row {
            Message::NewNeighbour(row) if tunnels.contains(&row.header.ifindex) => {
                read_neighbour(row).and_then(|(entry, is_sound)| is_sound.then_some(entry))
            }
            _ => None,
        });
        found.extend(rows.map_err(failed)?);
    }
    Ok(found)
}

/// Takes every step that the kernel allows, and reports the first that it does not.
pub fn apply(netlink: &mut Netlink, steps: impl IntoIterator<Item = Step>) -> Result<(), Fault> {
    let (mut outcome, mut steps) = (Ok(()), steps.into_iter().peekable());
    while steps.peek().is_some() {
        let batch: Vec<_> = steps.by_ref().take(BATCH).collect();
        let refused = netlink.batch(batch.iter().map(|step| request(*step)).collect());
        for (place, error) in refused.map_err(|error| Fault::kernel("change the routes", &error))? {
            let is_gone = error.kind() == io::ErrorKind::NotFound || Errno::from_io_error(&error) == Some(Errno::SRCH);
            let action = match batch[place] {
                Step::Remove(_) if is_gone => continue,
                Step::Remove(entry) => format!("remove {entry}"),
                Step::Put(entry) => format!("set {entry}"),
            };
            outcome = outcome.and(Err(Fault::kernel(&action, &error)));
        }
    }
    outcome
}

fn request(step: Step) -> (Message, u16) {
    let is_put = matches!(step, Step::Put(_));
    let neighbour = |family, flags, link, address: IpAddr, mac: [u8; 6]| {
        let mut message = NeighbourMessage::default();
        let header = &mut message.header;
        (header.family, header.flags, header.ifindex, header.state) = (family, flags, link, NeighbourState::Permanent);
        message.attributes =
            vec![NeighbourAttribute::Destination(address.into()), NeighbourAttribute::LinkLayerAddress(mac.into())];
        if is_put { Message::NewNeighbour(message) } else { Message::DelNeighbour(message) }
    };
    let message = match step.entry() {
        Entry::Neighbour { link, address, mac } => {
            neighbour(address_family(Family::of(address)), NeighbourFlags::empty(), link, address, mac)
        }
        Entry::Fdb { link, mac, remote } => neighbour(AddressFamily::Bridge, NeighbourFlags::Own, link, remote, mac),
        Entry::Route { subnet, link, gateway, onlink, protocol } => {
            let mut message = RouteMessage::default();
            let header = &mut message.header;
            header.address_family = address_family(Family::of(subnet.addr()));
            header.destination_prefix_length = subnet.prefix_len();
            (header.table, header.protocol) = (RouteHeader::RT_TABLE_MAIN, protocol.into());
            header.flags.set(RouteFlags::Onlink, onlink);
            message.attributes = vec![RouteAttribute::Destination(subnet.addr().into()), RouteAttribute::Oif(link)];
            message.attributes.extend(gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())));
            if is_put {
                message.header.kind = RouteType::Unicast;
                Message::NewRoute(message)
            } else {
                Message::DelRoute(message)
            }
        }
    };
    (message, if is_put { NLM_F_CREATE | NLM_F_REPLACE } else { 0 })
}
