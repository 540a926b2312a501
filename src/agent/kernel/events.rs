//! The kernel's notices of changes to interfaces, addresses, routes and neighbours.

use std::io;

use rtnetlink::{
    MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link as Links, Neigh},
    packet_core::NetlinkPayload,
    packet_route::RouteNetlinkMessage as Message,
    sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_ROUTE},
};
use rustix::io::Errno;

use super::{
    entries::{Route, read_neighbour},
    netlink::{DATAGRAM_BYTES, messages},
    survey::read_address,
};
use crate::agent::plan::{entry::Entry, uplink::Address};

pub enum Event {
    /// By its index.
    Link(u32),
    Address(Address),
    /// A default route, or one with no gateway, came or went on this interface.
    Reach {
        link: u32,
        is_default: bool,
    },
    Made(Entry),
    /// It was removed, or is no longer permanent.
    Gone(Entry),
    /// More happened than the socket could hold.
    Missed,
}

pub struct Events {
    socket: TokioSocket,
    /// A datagram that has been received and not yet read.
    buffer: Vec<u8>,
    has_missed: bool,
}

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind_auto()?;
        for group in [Links, Neigh, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route] {
            socket.socket_ref().add_membership(group as u32)?;
        }
        Ok(Self { socket, buffer: Vec::with_capacity(DATAGRAM_BYTES), has_missed: false })
    }

    /// Call [`Self::drain`] after each return.
    pub async fn arrival(&mut self) {
        self.has_missed |= self.socket.recv(&mut self.buffer).await.is_err();
    }

    /// Gives all that has happened so far.
    pub fn drain(&mut self, mut each: impl FnMut(Event)) {
        loop {
            for message in messages(&self.buffer) {
                if let NetlinkPayload::InnerMessage(message) = message.payload {
                    read(message, &mut each);
                }
            }
            self.buffer.clear();
            let Err(error) = self.socket.socket_ref().recv(&mut self.buffer, 0) else { continue };
            self.has_missed |= error.kind() != io::ErrorKind::WouldBlock;
            if Errno::from_io_error(&error) != Some(Errno::NOBUFS) {
                break;
            }
        }
        if std::mem::take(&mut self.has_missed) {
            each(Event::Missed);
        }
    }
}

fn read(message: Message, mut each: impl FnMut(Event)) {
    let is_new = matches!(message, Message::NewRoute(_) | Message::NewNeighbour(_));
    let about = |entry, is_sound| if is_new && is_sound { Event::Made(entry) } else { Event::Gone(entry) };
    let event = match message {
        Message::NewLink(link) | Message::DelLink(link) => Some(Event::Link(link.header.index)),
        Message::NewAddress(address) | Message::DelAddress(address) => read_address(&address).map(Event::Address),
        Message::NewNeighbour(row) | Message::DelNeighbour(row) => {
            read_neighbour(row).map(|(entry, is_sound)| about(entry, is_sound))
        }
        Message::NewRoute(route) | Message::DelRoute(route) => Route::read(route).and_then(|route| {
            let is_default = route.subnet.prefix_len() == 0;
            if route.connected || is_default {
                each(Event::Reach { link: route.link, is_default });
            }
            Some(about(route.entry()?, true))
        }),
        _ => None,
    };
    event.into_iter().for_each(each);
}
