//! A server that tells its node's name over TCP and returns every UDP datagram, and its clients.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
};

use crate::{daemon::listen::ListenAddress, util::error::Error};

pub const PORT: u16 = 10490;
const MAX_NAME_BYTES: u64 = 253;
const MAX_DATAGRAM_BYTES: usize = 65_535;

pub async fn serve() -> Result<(), Error> {
    let (node, address) = (std::env::var("NODE_NAME")?, ListenAddress::Everywhere(PORT));
    let (listener, socket) = (address.tcp("probe")?, address.udp("probe")?);
    socket.set_nonblocking(true)?;
    let (socket, mut datagram) = (UdpSocket::from_std(socket)?, vec![0; MAX_DATAGRAM_BYTES]);
    loop {
        // A failure concerns one client, which then reports it.
        tokio::select! {
            Ok((mut stream, _)) = listener.accept() => drop(stream.write_all(node.as_bytes()).await),
            Ok((length, client)) = socket.recv_from(&mut datagram) => drop(socket.send_to(&datagram[..length], client).await),
            else => {}
        }
    }
}

pub async fn ask_node(address: SocketAddr) -> Result<String, Error> {
    let mut node = String::new();
    TcpStream::connect(address).await?.take(MAX_NAME_BYTES).read_to_string(&mut node).await?;
    Ok(node)
}

pub async fn connect_udp(address: SocketAddr) -> std::io::Result<UdpSocket> {
    let any: SocketAddr =
        if address.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() };
    let socket = UdpSocket::bind(any).await?;
    socket.connect(address).await?;
    Ok(socket)
}

/// Sends a packet as large as the pod's MTU, which must not be fragmented, and waits for it to come back.
pub async fn send_full_packet(address: SocketAddr, patience: Duration) -> Result<(), Error> {
    let mtu: usize = std::fs::read_to_string("/sys/class/net/eth0/mtu")?.trim().parse()?;
    let headers = if address.is_ipv4() { 28 } else { 48 };
    let (socket, mut payload) =
        (connect_udp(address).await?, vec![0; mtu.min(MAX_DATAGRAM_BYTES).saturating_sub(headers)]);
    forbid_fragments(&socket, address)?;
    let echo = async {
        socket.send(&payload).await?;
        socket.recv(&mut payload).await
    };
    match tokio::time::timeout(patience, echo).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) => Err(format!("{mtu} bytes: {error}").into()),
        Err(_) => Err(format!("a packet of {mtu} bytes is lost").into()),
    }
}

#[cfg(target_os = "linux")]
fn forbid_fragments(socket: &UdpSocket, address: SocketAddr) -> Result<(), Error> {
    use rustix::net::sockopt::{
        Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery, set_ip_mtu_discover, set_ipv6_mtu_discover,
    };
    match address {
        SocketAddr::V4(_) => Ok(set_ip_mtu_discover(socket, Ipv4PathMtuDiscovery::DO)?),
        SocketAddr::V6(_) => Ok(set_ipv6_mtu_discover(socket, Ipv6PathMtuDiscovery::DO)?),
    }
}

#[cfg(not(target_os = "linux"))]
fn forbid_fragments(_: &UdpSocket, _: SocketAddr) -> Result<(), Error> {
    Err("probes run on Linux only".into())
}
