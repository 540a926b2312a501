//! Serves UDP queries on dedicated threads, so that a busy controller delays no answer.

mod batch;
mod return_path;

use std::{
    io,
    net::{IpAddr, UdpSocket},
    sync::Arc,
};

use batch::{Batch, Slot};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::runtime::Handle;

use super::{
    Server,
    answer::{Outcome, Transport},
};

const MAX_THREADS: usize = 4;
const RECEIVE_BUFFER_BYTES: usize = 1 << 20;

/// Starts the threads, which run until the process exits.
pub fn start(socket: UdpSocket, server: &Arc<Server>) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    // The kernel may grant less, which only drops more queries in a burst.
    let _ = setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER_BYTES);
    // A socket that is bound to all addresses must be told at which address each query arrived.
    let bound_to = socket.local_addr()?.ip();
    match bound_to {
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
            let mut batch = Batch::new(bound_to);
            loop {
                batch.receive(&socket).iter_mut().for_each(|slot| answer(&socket, &server, slot));
                batch.send_replies(&socket);
            }
        })?;
    }
    Ok(())
}

/// Leaves the slot's reply empty if there is none to send now.
fn answer(socket: &Arc<UdpSocket>, server: &Arc<Server>, slot: &mut Slot) {
    let (query, client) = (&slot.buffer[..slot.query_length], slot.return_path.client());
    match server.answer(query, client, Transport::Udp, &mut slot.reply) {
        Outcome::Answered(_) => return,
        Outcome::Incomplete(question) => {
            let (socket, server) = (socket.clone(), server.clone());
            let (query, return_path) = (query.to_vec(), slot.return_path.clone());
            tokio::spawn(async move {
                let mut reply = Vec::new();
                server.complete(&question, &query, client, Transport::Udp, &mut reply).await;
                return_path.send(&socket, &reply);
            });
        }
        Outcome::Ignored | Outcome::Transfer(_) => {}
    }
    slot.reply.clear();
}
