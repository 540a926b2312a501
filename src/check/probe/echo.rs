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
/// A later attempt keeps `first_mtu`, because by then the kernel may have learnt of a narrower path.
pub async fn send_full_packet(
    address: SocketAddr,
    first_mtu: &mut Option<usize>,
    patience: Duration,
) -> Result<(), Error> {
    let socket = connect_udp(address).await?;
    let mtu = *first_mtu.get_or_insert(forbid_fragments(&socket, address)? as usize);
    let headers = if address.is_ipv4() { 28 } else { 48 };
    let mut payload = vec![0; mtu.min(MAX_DATAGRAM_BYTES).saturating_sub(headers)];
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

/// Returns the MTU of the route, which some pod networks set below that of the interface.
#[cfg(target_os = "linux")]
fn forbid_fragments(socket: &UdpSocket, address: SocketAddr) -> Result<u32, Error> {
    use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
    if address.is_ipv4() {
        sockopt::set_ip_mtu_discover(socket, Ipv4PathMtuDiscovery::DO)?;
        Ok(sockopt::ip_mtu(socket)?)
    } else {
        sockopt::set_ipv6_mtu_discover(socket, Ipv6PathMtuDiscovery::DO)?;
        Ok(sockopt::ipv6_mtu(socket)?)
    }
}

#[cfg(not(target_os = "linux"))]
fn forbid_fragments(_: &UdpSocket, _: SocketAddr) -> Result<u32, Error> {
    Err("probes run on Linux only".into())
}
