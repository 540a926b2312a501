//! The UDP socket. Datagrams to one address leave in one segmented send (GSO), and arrive coalesced (GRO).

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use nix::sys::socket::{setsockopt, sockopt::Ipv6DontFrag};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use tokio::{io::Interest, net::UdpSocket};

use crate::agent::wireguard::engine::{SendMode, UdpTarget};

/// The kernel's default of about 200 KiB overflows whenever the thread is off its core for a millisecond.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// The most that one UDP send can carry over IPv6.
const MAX_BATCH_BYTES: usize = 65_535 - 40 - 8;
const RECEIVE_SLOTS: usize = 16;
const SLOT_BYTES: usize = 1 << 16;

/// Call it on the runtime that will read the socket.
pub fn prepare(socket: std::net::UdpSocket) -> io::Result<(Sender, Receiver)> {
    // These need NET_ADMIN in the first user namespace. Without it the socket only drops more under load.
    let _ = sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER_BYTES);
    let _ = sockopt::set_socket_send_buffer_size_force(&socket, SOCKET_BUFFER_BYTES);
    let state = || UdpSocketState::new((&socket).into());
    let (sending, receiving, socket) = (state()?, state()?, Arc::new(UdpSocket::from_std(socket)?));
    let sender = Sender {
        socket: socket.clone(),
        state: sending,
        batch: Vec::new(),
        target: None,
        segment_bytes: 0,
        max_segment_bytes: 0,
        may_fragment: false,
    };
    Ok((sender, Receiver { socket, state: receiving, slots: vec![0; RECEIVE_SLOTS * SLOT_BYTES] }))
}

pub struct Sender {
    socket: Arc<UdpSocket>,
    state: UdpSocketState,
    batch: Vec<u8>,
    /// `None` while the batch is empty.
    target: Option<UdpTarget>,
    segment_bytes: usize,
    /// The kernel refuses a whole batch whose segments are too large for the uplink.
    pub max_segment_bytes: usize,
    may_fragment: bool,
}

impl Sender {
    /// Adds a datagram to the batch. All datagrams of a batch have one size, except that the last may be shorter.
    pub fn push(&mut self, target: UdpTarget, pieces: &[&[u8]]) {
        let length = pieces.iter().map(|piece| piece.len()).sum();
        if self.target != Some(target) || length > self.segment_bytes || self.batch.len() + length > MAX_BATCH_BYTES {
            self.flush();
            (self.target, self.segment_bytes) = (Some(target), length);
        }
        pieces.iter().for_each(|piece| self.batch.extend_from_slice(piece));
        let is_full = self.batch.len() >= self.segment_bytes * self.state.max_gso_segments();
        if is_full || length < self.segment_bytes || length > self.max_segment_bytes || target.mode != SendMode::Batched
        {
            self.flush();
        }
    }

    /// A datagram that cannot be sent is lost, as on any network. Probes notice a path on which that lasts.
    pub fn flush(&mut self) {
        let Some(target) = self.target.take() else { return };
        self.allow_fragments(target.mode == SendMode::MayFragment);
        let send = |contents, segment_size| {
            let transmit =
                Transmit { destination: target.remote, ecn: None, contents, segment_size, src_ip: target.local };
            self.state.try_send((&*self.socket).into(), &transmit)
        };
        let result = send(&self.batch, Some(self.segment_bytes));
        if self.batch.len() > self.segment_bytes && result.is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock)
        {
            // Some devices cannot segment.
            self.batch.chunks(self.segment_bytes).for_each(|datagram| _ = send(datagram, None));
        }
        self.batch.clear();
    }

    /// quinn-udp gives up on segmentation for good after one failure, which may have concerned a single route.
    pub fn retry_segmentation(&mut self) {
        if self.state.max_gso_segments() == 1
            && let Ok(state) = UdpSocketState::new((&*self.socket).into())
        {
            (self.state, self.may_fragment) = (state, false);
        }
    }

    fn allow_fragments(&mut self, may_fragment: bool) {
        if std::mem::replace(&mut self.may_fragment, may_fragment) == may_fragment {
            return;
        }
        let (ipv4, ipv6) = if may_fragment {
            (Ipv4PathMtuDiscovery::DONT, Ipv6PathMtuDiscovery::WANT)
        } else {
            (Ipv4PathMtuDiscovery::PROBE, Ipv6PathMtuDiscovery::PROBE)
        };
        let _ = sockopt::set_ip_mtu_discover(&*self.socket, ipv4);
        // These fail on a machine without IPv6.
        let _ = sockopt::set_ipv6_mtu_discover(&*self.socket, ipv6);
        let _ = setsockopt(&*self.socket, Ipv6DontFrag, &!may_fragment);
    }
}

pub struct Receiver {
    pub socket: Arc<UdpSocket>,
    state: UdpSocketState,
    slots: Vec<u8>,
}

impl Receiver {
    /// Passes on one batch of datagrams, each with its source and its destination address. Returns whether more may
    /// wait.
    pub fn receive(&mut self, mut on_datagram: impl FnMut(SocketAddr, Option<IpAddr>, &[u8])) -> bool {
        let mut slots = self.slots.chunks_mut(SLOT_BYTES);
        let mut slots: [_; RECEIVE_SLOTS] = std::array::from_fn(|_| IoSliceMut::new(slots.next().unwrap_or_default()));
        let mut metas = [RecvMeta::default(); RECEIVE_SLOTS];
        let mut count = 0;
        // A short batch shows that the socket is empty, which spares the call that would fail.
        let _ = self.socket.try_io(Interest::READABLE, || {
            count = self.state.recv((&*self.socket).into(), &mut slots, &mut metas)?;
            if count < RECEIVE_SLOTS { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
        for (slot, meta) in slots.iter().zip(&metas).take(count) {
            let remote = SocketAddr::new(meta.addr.ip().to_canonical(), meta.addr.port());
            let local = meta.dst_ip.map(|local| local.to_canonical());
            slot[..meta.len.min(SLOT_BYTES)]
                .chunks(meta.stride.max(1))
                .for_each(|bytes| on_datagram(remote, local, bytes));
        }
        count == RECEIVE_SLOTS
    }
}
