//! Queries over UDP, on threads of their own, so that a busy loop delays no answer.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
    sync::Arc,
};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};

use super::{
    Server,
    answer::{Outcome, Transport},
};

/// What lies beyond is cut off, which makes the query malformed.
const MAX_QUERY_BYTES: usize = 4096;
const MAX_THREADS: usize = 4;
const RECEIVE_BUFFER_BYTES: usize = 1 << 20;

/// The threads last as long as the process.
pub fn start(socket: UdpSocket, server: &Arc<Server>) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    // The kernel may grant less, which only drops more queries in a burst.
    let _ = setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER_BYTES);
    match socket.local_addr()?.ip() {
        IpAddr::V4(address) if address.is_unspecified() => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        IpAddr::V6(address) if address.is_unspecified() => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
        _ => {}
    }
    // Half the cores: threads that share a socket wake each other more than they help.
    for _ in 0..std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, MAX_THREADS) {
        let (socket, server) = (socket.try_clone()?, server.clone());
        std::thread::Builder::new().name("dns-udp".into()).spawn(move || {
            let (mut query, mut control, mut out) = ([0; MAX_QUERY_BYTES], [0; 128], Vec::new());
            loop {
                // An error concerns one datagram, whose sender will ask again.
                let _ = serve_one(&socket, &server, &mut query, &mut control, &mut out);
            }
        })?;
    }
    Ok(())
}

fn serve_one(
    socket: &UdpSocket,
    server: &Server,
    query: &mut [u8],
    control: &mut [u8],
    out: &mut Vec<u8>,
) -> nix::Result<()> {
    let mut buffers = [IoSliceMut::new(query)];
    let received = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, Some(control), MsgFlags::empty())?;
    let (length, peer, mut arrival) = (received.bytes, received.address, received.cmsgs()?.next());
    let client = peer.and_then(|peer| {
        let v4 = peer.as_sockaddr_in().map(|peer| IpAddr::V4(peer.ip()));
        v4.or_else(|| peer.as_sockaddr_in6().map(|peer| peer.ip().to_canonical()))
    });
    let client = client.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    if let Outcome::Answered(_) = server.answer(&query[..length], client, Transport::Udp, out) {
        // On a host with several addresses the answer must leave from the one that was asked, by any route.
        let source = match &mut arrival {
            Some(ControlMessageOwned::Ipv4PacketInfo(info)) => {
                info.ipi_ifindex = 0;
                Some(ControlMessage::Ipv4PacketInfo(info))
            }
            Some(ControlMessageOwned::Ipv6PacketInfo(info)) => {
                info.ipi6_ifindex = 0;
                Some(ControlMessage::Ipv6PacketInfo(info))
            }
            _ => None,
        };
        sendmsg(socket.as_raw_fd(), &[IoSlice::new(out)], source.as_slice(), MsgFlags::MSG_DONTWAIT, peer.as_ref())?;
    }
    Ok(())
}
