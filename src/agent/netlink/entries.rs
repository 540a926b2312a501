//! Reads and writes routes, neighbours and FDB entries.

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

use super::{
    Netlink, address_family,
    entry::{Entry, PROTOCOL, Step},
    socket::MAX_BATCH,
};
use crate::agent::{error::HostError, family::Family};

/// Worse than the metric of any route that the kernel or a CNI plugin adds.
const LAST_RESORT_METRIC: u32 = 1 << 20;

/// A route in the main table that applies to every packet.
pub struct Route {
    pub subnet: IpNet,
    /// The first hop's link, if the route has several hops.
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// The route leads straight to an interface, with no gateway of either family.
    pub is_connected: bool,
    pub metric: u32,
    header: RouteHeader,
}

impl Route {
    pub fn parse(RouteMessage { header, attributes, .. }: RouteMessage) -> Option<Self> {
        let unspecified: IpAddr = match header.address_family {
            AddressFamily::Inet => [0; 4].into(),
            AddressFamily::Inet6 => [0_u8; 16].into(),
            _ => return None,
        };
        let applies_to_all = header.tos == 0 && header.source_prefix_length == 0;
        if header.table != RouteHeader::RT_TABLE_MAIN || !applies_to_all || header.flags.contains(RouteFlags::Cloned) {
            return None;
        }
        let ip = |address| match address {
            RouteAddress::Inet(address) => Some(IpAddr::from(address)),
            RouteAddress::Inet6(address) => Some(address.into()),
            _ => None,
        };
        let (mut destination, mut link, mut gateway, mut metric) = (unspecified, 0, None, 0);
        let mut is_connected = header.kind == RouteType::Unicast;
        for attribute in attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip(address)?,
                RouteAttribute::Gateway(address) => (gateway, is_connected) = (ip(address), false),
                RouteAttribute::Via(_) => is_connected = false,
                RouteAttribute::MultiPath(hops) => (link, is_connected) = (hops.first()?.interface_index, false),
                RouteAttribute::Oif(index) => link = index,
                RouteAttribute::Priority(priority) => metric = priority,
                _ => {}
            }
        }
        let subnet = IpNet::new(destination, header.destination_prefix_length).ok()?;
        Some(Self { subnet, link, gateway, is_connected, metric, header })
    }

    pub fn is_default(&self) -> bool {
        self.subnet.prefix_len() == 0
    }

    /// `None` if the route has another metric than the default. Such a route coexists with the agent's.
    pub fn entry(&self) -> Option<Entry> {
        let Self { subnet, link, gateway, .. } = *self;
        let (onlink, protocol) = (self.header.flags.contains(RouteFlags::Onlink), self.header.protocol.into());
        let has_default_metric = self.metric == Family::of(subnet.addr()).pick(0, 1024);
        has_default_metric.then_some(Entry::Route { subnet, link, gateway, onlink, protocol })
    }
}

/// Also returns whether the entry is in the agent's standard form: permanent, with no port or VNI of its own.
pub fn parse_neighbour(NeighbourMessage { header, attributes, .. }: NeighbourMessage) -> Option<(Entry, bool)> {
    let (mut address, mut mac) = (None, [0; 6]);
    let mut is_standard = u16::from(header.state) & u16::from(NeighbourState::Permanent) != 0;
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => address = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => address = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                let v4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
                address = v4.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok();
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok()?,
            NeighbourAttribute::Port(_) | NeighbourAttribute::Vni(_) => is_standard = false,
            _ => {}
        }
    }
    let (link, address) = (header.ifindex, address?);
    let entry = match header.family {
        AddressFamily::Bridge => Entry::Fdb { link, mac, remote: address },
        _ => Entry::Neighbour { link, address, mac },
    };
    Some((entry, is_standard))
}

pub fn read_routes<T>(netlink: &mut Netlink, keep: impl Fn(Route) -> Option<T>) -> io::Result<Vec<T>> {
    netlink.dump(&Message::GetRoute(RouteMessage::default()), |row| match row {
        Message::NewRoute(route) => keep(Route::parse(route)?),
        _ => None,
    })
}

/// Reads the routes that pass `keep_route`, and the standard neighbour and FDB entries on `tunnels`.
pub fn read(
    netlink: &mut Netlink,
    tunnels: &[u32],
    keep_route: impl Fn(Entry) -> bool,
) -> Result<Vec<Entry>, HostError> {
    let failed = |error| HostError::kernel("read the routes", &error);
    let mut entries = read_routes(netlink, |route| route.entry().filter(|entry| keep_route(*entry))).map_err(failed)?;
    if tunnels.is_empty() {
        return Ok(entries);
    }
    for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
        let mut request = NeighbourMessage::default();
        request.header.family = family;
        let rows = netlink.dump(&Message::GetNeighbour(request), |row| match row {
            Message::NewNeighbour(row) if tunnels.contains(&row.header.ifindex) => {
                parse_neighbour(row).and_then(|(entry, is_standard)| is_standard.then_some(entry))
            }
            _ => None,
        });
        entries.extend(rows.map_err(failed)?);
    }
    Ok(entries)
}

/// Reads the routes that are marked as the agent's.
pub fn read_own_routes(netlink: &mut Netlink) -> Result<Vec<Entry>, HostError> {
    read(netlink, &[], |entry| entry.is_ours(&[]))
}

/// Carries on after a step that the kernel refuses, and returns the first such error.
pub fn apply(netlink: &mut Netlink, steps: impl IntoIterator<Item = Step>) -> Result<(), HostError> {
    let (mut result, mut steps) = (Ok(()), steps.into_iter().peekable());
    while steps.peek().is_some() {
        let batch: Vec<_> = steps.by_ref().take(MAX_BATCH).collect();
        let refused = netlink.batch(batch.iter().map(|step| request(*step)).collect());
        for (position, error) in refused.map_err(|error| HostError::kernel("change the routes", &error))? {
            let is_gone = error.kind() == io::ErrorKind::NotFound || Errno::from_io_error(&error) == Some(Errno::SRCH);
            let action = match batch[position] {
                Step::Remove(_) if is_gone => continue,
                Step::Remove(entry) => format!("remove {entry}"),
                Step::Put(entry) => format!("set {entry}"),
            };
            result = result.and(Err(HostError::kernel(&action, &error)));
        }
    }
    result
}

/// Routes `subnet` into `link`, for as long as there is no better route to that subnet. The route goes away with the link.
pub fn add_route_of_last_resort(netlink: &mut Netlink, subnet: IpNet, link: u32) -> io::Result<()> {
    let mut message = route_message(subnet, link, PROTOCOL);
    message.header.kind = RouteType::Unicast;
    message.attributes.push(RouteAttribute::Priority(LAST_RESORT_METRIC));
    netlink.request(Message::NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE)
}

fn route_message(subnet: IpNet, link: u32, protocol: u8) -> RouteMessage {
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    header.address_family = address_family(Family::of(subnet.addr()));
    header.destination_prefix_length = subnet.prefix_len();
    (header.table, header.protocol) = (RouteHeader::RT_TABLE_MAIN, protocol.into());
    message.attributes = vec![RouteAttribute::Destination(subnet.addr().into()), RouteAttribute::Oif(link)];
    message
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
            let mut message = route_message(subnet, link, protocol);
            message.header.flags.set(RouteFlags::Onlink, onlink);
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
