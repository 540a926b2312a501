//! Answers the hub's calls, by connecting each to this node's kubelet and to nothing else.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use k8s_openapi::api::core::v1 as corev1;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use tokio::{io::copy_bidirectional, net::TcpStream, sync::OwnedSemaphorePermit};

use super::{Node, hub_client};
use crate::{
    edge::protocol::{
        frame,
        stream::{DEFAULT_KUBELET_PORT, MAX_STREAMS_PER_NODE, Reply, Request, Ticket},
    },
    util::error::Error,
};

pub fn answer(node: &Arc<Node>, ticket: Ticket) {
    let (node, permit) = (node.clone(), node.stream_permits.clone().try_acquire_owned().ok());
    tokio::spawn(async move {
        if let Err(error) = connect(&node, ticket, permit).await {
            tracing::debug!(%error, "a stream to the kubelet ended");
        }
    });
}

async fn connect(node: &Node, ticket: Ticket, permit: Option<OwnedSemaphorePermit>) -> Result<(), Error> {
    let kubelet = match permit {
        Some(_) => dial_kubelet(node).await,
        None => Err(format!("the edge node {} has {MAX_STREAMS_PER_NODE} streams open; close some", node.name)),
    };
    let mut hub = hub_client::open_stream(node, Request::Answer(ticket)).await?;
    frame::send(&mut hub, &kubelet.as_ref().err().map(Reply::error).unwrap_or_default()).await?;
    copy_bidirectional(&mut hub, &mut kubelet?).await?;
    Ok(())
}

/// Whether an address is one of this machine's. The Node's addresses may be out of date, and by now a neighbour's.
pub fn is_local(address: IpAddr) -> bool {
    let own = |interface: InterfaceAddress| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    // Binding to the address would prove nothing under `ip_nonlocal_bind`.
    address.is_loopback() || getifaddrs().into_iter().flatten().filter_map(own).any(|own| own == address)
}

async fn dial_kubelet(node: &Node) -> Result<TcpStream, String> {
    let status = node.served_node::<corev1::Node>().status.unwrap_or_default();
    let port = status.daemon_endpoints.and_then(|endpoints| u16::try_from(endpoints.kubelet_endpoint?.port).ok());
    let port = port.filter(|port| *port != 0).unwrap_or(DEFAULT_KUBELET_PORT);
    // A kubelet listens on every address, unless it was told to use only the Node's.
    let of_node = status.addresses.into_iter().flatten().filter_map(|address| address.address.parse().ok());
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    for address in loopback.into_iter().chain(of_node).filter(|address| is_local(*address)) {
        if let Ok(stream) = TcpStream::connect((address, port)).await {
            let _ = stream.set_nodelay(true);
            return Ok(stream);
        }
    }
    Err(format!("the kubelet of {} does not listen on port {port}; see `systemctl status kubelet` there", node.name))
}
