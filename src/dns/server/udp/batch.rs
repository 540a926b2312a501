//! Receives all waiting queries with one system call, and sends their replies with another. Only Linux has those
//! calls, so other systems take one query at a time.

use std::{
    io::IoSliceMut,
    net::{IpAddr, UdpSocket},
    os::fd::AsRawFd,
};

use nix::{
    cmsg_space, libc,
    sys::socket::{self, MsgFlags, SockaddrStorage},
};

use super::return_path::ReturnPath;

const SLOTS: usize = 32;
/// A longer datagram is truncated, and so gets FORMERR.
const MAX_QUERY_BYTES: usize = 4096;

/// One query and its reply.
#[derive(Clone, Default)]
pub struct Slot {
    pub buffer: Vec<u8>,
    pub query_length: usize,
    pub return_path: ReturnPath,
    pub reply: Vec<u8>,
}

pub struct Batch {
    slots: Vec<Slot>,
    /// How many slots the last call has filled.
    filled: usize,
    #[cfg(target_os = "linux")]
    receive_headers: socket::MultiHeaders<SockaddrStorage>,
    #[cfg(target_os = "linux")]
    send_headers: socket::MultiHeaders<SockaddrStorage>,
    #[cfg(not(target_os = "linux"))]
    control: Option<Vec<u8>>,
}

impl Batch {
    /// `bound_to` is the socket's address.
    pub fn new(bound_to: IpAddr) -> Self {
        // The size must be exact, because the kernel refuses a reply whose control buffer has room left over.
        let control = || match bound_to {
            _ if !bound_to.is_unspecified() => None,
            IpAddr::V4(_) => Some(cmsg_space!(libc::in_pktinfo)),
            IpAddr::V6(_) => Some(cmsg_space!(libc::in6_pktinfo)),
        };
        Self {
            slots: vec![Slot { buffer: vec![0; MAX_QUERY_BYTES], ..Slot::default() }; SLOTS],
            filled: 0,
            #[cfg(target_os = "linux")]
            receive_headers: socket::MultiHeaders::preallocate(SLOTS, control()),
            #[cfg(target_os = "linux")]
            send_headers: socket::MultiHeaders::preallocate(SLOTS, control()),
            #[cfg(not(target_os = "linux"))]
            control: control(),
        }
    }
}

#[cfg(target_os = "linux")]
impl Batch {
    /// Waits for at least one query. An error gives none, and their clients will retry.
    pub fn receive(&mut self, socket: &UdpSocket) -> &mut [Slot] {
        let mut buffers: Vec<_> = self.slots.iter_mut().map(|slot| [IoSliceMut::new(&mut slot.buffer)]).collect();
        let (headers, flags) = (&mut self.receive_headers, MsgFlags::MSG_WAITFORONE);
        let queries = socket::recvmmsg(socket.as_raw_fd(), headers, &mut buffers, flags, None).into_iter().flatten();
        let received: Vec<_> = queries.map(|query| (query.bytes, ReturnPath::of(&query))).collect();
        self.filled = received.len();
        for (slot, (length, return_path)) in self.slots.iter_mut().zip(received) {
            (slot.query_length, slot.return_path) = (length, return_path);
        }
        &mut self.slots[..self.filled]
    }

    pub fn send_replies(&mut self, socket: &UdpSocket) {
        // All replies of one call come from the same address.
        let go_together = |a: &Slot, b: &Slot| {
            a.return_path.packet_info == b.return_path.packet_info && !a.reply.is_empty() && !b.reply.is_empty()
        };
        for mut slots in self.slots[..self.filled].chunk_by(go_together) {
            while let Some(first) = slots.first().filter(|first| !first.reply.is_empty()) {
                let replies: Vec<_> = slots.iter().map(|slot| [std::io::IoSlice::new(&slot.reply)]).collect();
                let peers: Vec<_> = slots.iter().map(|slot| slot.return_path.peer).collect();
                let (headers, source) = (&mut self.send_headers, first.return_path.source());
                let flags = MsgFlags::MSG_DONTWAIT;
                let sent = socket::sendmmsg(socket.as_raw_fd(), headers, &replies, peers, source.as_slice(), flags);
                // The call stops at a reply that cannot be sent, and fails if that is the first. It is then dropped.
                slots = &slots[sent.map_or(1, Iterator::count).max(1)..];
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl Batch {
    pub fn receive(&mut self, socket: &UdpSocket) -> &mut [Slot] {
        let Slot { buffer, query_length, return_path, .. } = &mut self.slots[0];
        let (mut buffers, control) = ([IoSliceMut::new(buffer)], self.control.as_deref_mut());
        let query = socket::recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, control, MsgFlags::empty());
        self.filled = usize::from(query.is_ok());
        if let Ok(query) = query {
            (*query_length, *return_path) = (query.bytes, ReturnPath::of(&query));
        }
        &mut self.slots[..self.filled]
    }

    pub fn send_replies(&mut self, socket: &UdpSocket) {
        for slot in self.slots[..self.filled].iter().filter(|slot| !slot.reply.is_empty()) {
            slot.return_path.send(socket, &slot.reply);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::Duration;

    use nix::sys::socket::{setsockopt, sockopt};

    use super::*;

    #[test]
    fn each_reply_comes_from_the_address_that_was_queried_and_a_bad_one_is_skipped() {
        let server = UdpSocket::bind("0.0.0.0:0").unwrap();
        setsockopt(&server, sockopt::Ipv4PacketInfo, &true).unwrap();
        let (port, client) = (server.local_addr().unwrap().port(), UdpSocket::bind("127.0.0.1:0").unwrap());
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let queries = [("a", 1), ("bad", 1), ("b", 1), ("ignored", 1), ("c", 2), ("d", 2), ("e", 1)];
        let mut batch = Batch::new(server.local_addr().unwrap().ip());
        // The second round reuses the headers.
        for _ in 0..2 {
            for (text, host) in queries {
                client.send_to(text.as_bytes(), format!("127.0.0.{host}:{port}")).unwrap();
            }
            let mut received = 0;
            while received < queries.len() {
                for slot in batch.receive(&server) {
                    received += 1;
                    slot.reply = slot.buffer[..slot.query_length].into();
                    match &slot.reply[..] {
                        b"ignored" => slot.reply.clear(),
                        // No datagram can be sent to port 0.
                        b"bad" => slot.return_path.peer = Some(std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()),
                        _ => {}
                    }
                }
                batch.send_replies(&server);
            }
            for (text, host) in queries.into_iter().filter(|(text, _)| text.len() == 1) {
                let mut reply = [0; 16];
                let (length, source) = client.recv_from(&mut reply).unwrap();
                assert_eq!((&reply[..length], source.to_string()), (text.as_bytes(), format!("127.0.0.{host}:{port}")));
            }
        }
    }
}
