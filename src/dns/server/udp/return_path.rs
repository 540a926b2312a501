//! The two addresses of a reply.

use std::{
    io::IoSlice,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, RecvMsg, SockaddrStorage, sendmsg};

#[derive(Clone, Default)]
pub struct ReturnPath {
    pub peer: Option<SockaddrStorage>,
    /// The address that was queried, if the socket is bound to all addresses. The reply must come from it.
    pub packet_info: Option<ControlMessageOwned>,
}

impl ReturnPath {
    pub fn of(query: &RecvMsg<SockaddrStorage>) -> Self {
        let mut packet_info = query.cmsgs().ok().and_then(|mut messages| messages.next());
        // Interface 0 lets the kernel choose the route.
        match &mut packet_info {
            Some(ControlMessageOwned::Ipv4PacketInfo(info)) => info.ipi_ifindex = 0,
            Some(ControlMessageOwned::Ipv6PacketInfo(info)) => info.ipi6_ifindex = 0,
            _ => {}
        }
        Self { peer: query.address, packet_info }
    }

    pub fn client(&self) -> IpAddr {
        let ip_of = |peer: &SockaddrStorage| match peer.as_sockaddr_in() {
            Some(v4) => Some(v4.ip().into()),
            None => Some(peer.as_sockaddr_in6()?.ip().to_canonical()),
        };
        self.peer.as_ref().and_then(ip_of).unwrap_or(Ipv4Addr::UNSPECIFIED.into())
    }

    pub fn source(&self) -> Option<ControlMessage<'_>> {
        match self.packet_info.as_ref()? {
            ControlMessageOwned::Ipv4PacketInfo(info) => Some(ControlMessage::Ipv4PacketInfo(info)),
            ControlMessageOwned::Ipv6PacketInfo(info) => Some(ControlMessage::Ipv6PacketInfo(info)),
            _ => None,
        }
    }

    /// An error affects only one datagram, and its client will retry.
    pub fn send(&self, socket: &UdpSocket, reply: &[u8]) {
        let (source, flags) = (self.source(), MsgFlags::MSG_DONTWAIT);
        let _ = sendmsg(socket.as_raw_fd(), &[IoSlice::new(reply)], source.as_slice(), flags, self.peer.as_ref());
    }
}
