//! The kernel's notifications of changes to links, addresses, routes and neighbours.

use std::io;

use rtnetlink::{
    MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link as Links, Neigh},
    packet_core::NetlinkPayload,
    packet_route::RouteNetlinkMessage as Message,
    sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_ROUTE},
};
use rustix::io::Errno;

use super::{
    entries::{Route, parse_neighbour},
    entry::Entry,
    snapshot::{Address, parse_address},
    socket::{MAX_DATAGRAM_BYTES, messages},
};

pub enum Event {
    /// The link with this index was added, changed or removed.
    Link(u32),
    Address(Address),
    /// A default route or a connected route was added or removed on this link.
    BaseRoute {
        link: u32,
        is_default: bool,
    },
    EntryAdded(Entry),
    /// The entry was removed, or was changed into a form that the agent never creates.
    EntryRemoved(Entry),
    /// Events were lost, usually because the socket's buffer overflowed.
    Lost,
}

pub struct Events {
    socket: TokioSocket,
    /// A datagram that has been received and not yet parsed.
    buffer: Vec<u8>,
    has_lost_events: bool,
}

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind_auto()?;
        for group in [Links, Neigh, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route] {
            socket.socket_ref().add_membership(group as u32)?;
        }
        Ok(Self { socket, buffer: Vec::with_capacity(MAX_DATAGRAM_BYTES), has_lost_events: false })
    }

    /// Waits for an event. Call [`Self::drain`] before waiting again.
    pub async fn wait(&mut self) {
        self.has_lost_events |= self.socket.recv(&mut self.buffer).await.is_err();
    }

    /// Calls `on_event` for every event so far, without waiting.
    pub fn drain(&mut self, mut on_event: impl FnMut(Event)) {
        loop {
            for message in messages(&self.buffer) {
                if let NetlinkPayload::InnerMessage(message) = message.payload {
                    parse(message, &mut on_event);
                }
            }
            self.buffer.clear();
            let Err(error) = self.socket.socket_ref().recv(&mut self.buffer, 0) else { continue };
            self.has_lost_events |= error.kind() != io::ErrorKind::WouldBlock;
            // After an overflow, the socket still holds the events that did fit.
            if Errno::from_io_error(&error) != Some(Errno::NOBUFS) {
                break;
            }
        }
        if std::mem::take(&mut self.has_lost_events) {
            on_event(Event::Lost);
        }
    }
}

fn parse(message: Message, mut on_event: impl FnMut(Event)) {
    let is_new = matches!(message, Message::NewRoute(_) | Message::NewNeighbour(_));
    match message {
        Message::NewLink(link) | Message::DelLink(link) => on_event(Event::Link(link.header.index)),
        Message::NewAddress(address) | Message::DelAddress(address) => {
            let Some(address) = parse_address(&address) else { return };
            on_event(Event::Address(address));
        }
        Message::NewNeighbour(row) | Message::DelNeighbour(row) => {
            let Some((entry, is_standard)) = parse_neighbour(row) else { return };
            on_event(if is_new && is_standard { Event::EntryAdded(entry) } else { Event::EntryRemoved(entry) });
        }
        Message::NewRoute(route) | Message::DelRoute(route) => {
            let Some(route) = Route::parse(route) else { return };
            if route.is_connected || route.is_default() {
                on_event(Event::BaseRoute { link: route.link, is_default: route.is_default() });
            }
            let Some(entry) = route.entry() else { return };
            on_event(if is_new { Event::EntryAdded(entry) } else { Event::EntryRemoved(entry) });
        }
        _ => {}
    }
}
