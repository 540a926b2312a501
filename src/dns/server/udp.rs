//! Serves UDP queries on dedicated threads, so that a busy controller delays no answer.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
    sync::Arc,
};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use tokio::runtime::Handle;

use super::{
    Server,
    answer::{Outcome, Transport},
};

/// A longer datagram is truncated, and so gets FORMERR.
const MAX_QUERY_BYTES: usize = 4096;
const MAX_THREADS: usize = 4;
const RECEIVE_BUFFER_BYTES: usize = 1 << 20;

/// Starts the threads, which run until the process exits.
pub fn start(socket: UdpSocket, server: &Arc<Server>) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    // The kernel may grant less, which only drops more queries in a burst.
    let _ = setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER_BYTES);
    // A socket that is bound to all addresses must be told at which address each query arrived.
    match socket.local_addr()?.ip() {
        IpAddr::V4(address) if address.is_unspecified() => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        IpAddr::V6(address) if address.is_unspecified() => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
        _ => {}
    }
    // Use only half the cores, because more threads on one socket spend their time waking each other.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, MAX_THREADS);
    for _ in 0..threads {
        let (socket, server, runtime) = (Arc::new(socket.try_clone()?), server.clone(), Handle::current());
        std::thread::Builder::new().name("dns-udp".into()).spawn(move || {
            let _runtime = runtime.enter();
            let (mut query, mut control, mut out) = ([0; MAX_QUERY_BYTES], [0; 128], Vec::new());
            loop {
                // An error affects only one datagram, and its sender will retry.
                let _ = serve_one(&socket, &server, &mut query, &mut control, &mut out);
            }
        })?;
    }
    Ok(())
}

fn ip_of(peer: &SockaddrStorage) -> Option<IpAddr> {
    match peer.as_sockaddr_in() {
        Some(v4) => Some(v4.ip().into()),
        None => Some(peer.as_sockaddr_in6()?.ip().to_canonical()),
    }
}

fn serve_one(
    socket: &Arc<UdpSocket>,
    server: &Arc<Server>,
    query: &mut [u8],
    control: &mut [u8],
    out: &mut Vec<u8>,
) -> nix::Result<()> {
    let mut buffers = [IoSliceMut::new(query)];
    let received = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, Some(control), MsgFlags::empty())?;
    let (length, peer, packet_info) = (received.bytes, received.address, received.cmsgs()?.next());
    let client = peer.as_ref().and_then(ip_of).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    match server.answer(&query[..length], client, Transport::Udp, out) {
        Outcome::Answered(_) => send(socket, out, peer, packet_info),
        Outcome::Incomplete(question) => {
            let (socket, server, packet) = (socket.clone(), server.clone(), query[..length].to_vec());
            tokio::spawn(async move {
                let mut out = Vec::new();
                server.complete(&question, &packet, client, Transport::Udp, &mut out).await;
                send(&socket, &out, peer, packet_info)
            });
            Ok(())
        }
        Outcome::Ignored | Outcome::Transfer(_) => Ok(()),
    }
}

fn send(
    socket: &UdpSocket,
    reply: &[u8],
    peer: Option<SockaddrStorage>,
    mut packet_info: Option<ControlMessageOwned>,
) -> nix::Result<()> {
    // The answer must come from the address that was queried. Interface 0 lets the kernel choose the route.
    let source = match &mut packet_info {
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
    sendmsg(socket.as_raw_fd(), &[IoSlice::new(reply)], source.as_slice(), MsgFlags::MSG_DONTWAIT, peer.as_ref())
        .map(drop)
}
