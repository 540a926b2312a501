//! The frames that wait for one connection. A full outbox drops packets, as a router's queue does.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    sync::Notify,
};
use tokio_util::sync::CancellationToken;

use super::protocol::Frame;

/// For each node's connection.
pub const NODE_BYTES: usize = 512 << 10;
/// For a link between replicas, which carries many nodes' packets.
pub const REPLICA_BYTES: usize = 4 << 20;
/// For all outboxes that share a [`Total`].
const TOTAL_BYTES: usize = 32 << 20;
/// An outbox may hold this much even when the total is used up, so that stalled clients cannot cut off the others.
const GUARANTEED_BYTES: usize = 4 << 10;

/// The bytes that wait in a group of outboxes.
#[derive(Clone, Default)]
pub struct Total(Arc<AtomicUsize>);

pub struct Outbox {
    waiting: Mutex<Vec<u8>>,
    /// The bytes in `waiting`, and those that are being written.
    held: AtomicUsize,
    limit: usize,
    total: Total,
    has_frames: Notify,
    /// Cancelling it ends the connection.
    pub closed: CancellationToken,
}

impl Outbox {
    pub fn new(limit: usize, total: Total) -> Arc<Self> {
        let (waiting, held, has_frames, closed) = Default::default();
        Arc::new(Self { waiting, held, limit, total, has_frames, closed })
    }

    /// Returns whether the frame was queued. Other frames than packets must not be lost, so they may go past the limit.
    /// A connection that falls far behind with those is closed.
    pub fn push(&self, frame: Frame) -> bool {
        let held = self.held.load(Relaxed);
        if let Frame::Packet { .. } = frame {
            if held >= self.limit || (held >= GUARANTEED_BYTES && self.total.0.load(Relaxed) >= TOTAL_BYTES) {
                return false;
            }
        } else if held >= 2 * self.limit {
            self.closed.cancel();
            return false;
        }
        let mut waiting = self.waiting.lock();
        let before = waiting.len();
        frame.encode(&mut waiting);
        self.held.fetch_add(waiting.len() - before, Relaxed);
        self.total.0.fetch_add(waiting.len() - before, Relaxed);
        if before == 0 {
            self.has_frames.notify_one();
        }
        true
    }

    /// Writes the frames as they come, until the outbox is closed or a write fails.
    pub async fn write_to(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let write = async {
            loop {
                self.has_frames.notified().await;
                let frames = std::mem::take(&mut *self.waiting.lock());
                stream.write_all(&frames).await?;
                stream.flush().await?;
                self.held.fetch_sub(frames.len(), Relaxed);
                self.total.0.fetch_sub(frames.len(), Relaxed);
            }
        };
        self.closed.run_until_cancelled(write).await.unwrap_or(Ok(()))
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.total.0.fetch_sub(*self.held.get_mut(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wellknown::wireguard::NodeId;

    const PACKET: Frame = Frame::Packet { from: NodeId([1; 12]), to: NodeId([2; 12]), packet: &[0; 997] };

    /// How many KiB the outbox takes.
    fn fill(outbox: &Outbox) -> usize {
        std::iter::repeat_with(|| outbox.push(PACKET)).take(100_000).take_while(|was_queued| *was_queued).count()
    }

    #[test]
    fn stalled_clients_are_bounded_and_leave_room_for_others() {
        let total = Total::default();
        let outboxes: Vec<_> = (0..100).map(|_| Outbox::new(NODE_BYTES, total.clone())).collect();
        let taken: Vec<_> = outboxes.iter().map(|outbox| fill(outbox)).collect();
        assert_eq!((taken[0], taken[63], taken[64], taken[99]), (512, 512, 4, 4));
        drop(outboxes);
        assert_eq!(fill(&Outbox::new(NODE_BYTES, total)), 512);
    }

    #[test]
    fn a_client_that_pings_and_never_reads_is_closed() {
        let outbox = Outbox::new(100, Total::default());
        assert_eq!((0..1000).filter(|_| outbox.push(Frame::Pong)).count(), 67);
        assert!(outbox.closed.is_cancelled());
    }
}
