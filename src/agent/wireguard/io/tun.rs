//! The TUN device. The kernel hands over TCP in packets of up to 64 KiB, and gets it back coalesced the same way.

use std::{io, sync::Arc};

use tun_rs::{AsyncDevice, DeviceBuilder, DeviceImpl, GROTable, SyncDevice, VIRTIO_NET_HDR_LEN};

use crate::agent::wireguard::DEVICE;

/// Enough for 64 KiB in segments of TCP's smallest usual size.
const MAX_SEGMENTS: usize = 128;
const MAX_PACKET_BYTES: usize = 1 << 16;
/// Each buffer may grow to a whole coalesced packet.
const WRITE_BATCH: usize = 64;

/// Creates the device, or attaches to it. It outlives the agent, so that its routes do, and drops packets meanwhile.
pub fn open() -> io::Result<SyncDevice> {
    let device = DeviceBuilder::new().name(DEVICE).offload(true).inherit_enable_state().build_sync()?;
    device.persist()?;
    Ok(device)
}

pub struct Reader {
    device: Arc<AsyncDevice>,
    whole: Vec<u8>,
    segments: Vec<Vec<u8>>,
    sizes: Vec<usize>,
}

impl Reader {
    pub fn new(device: Arc<AsyncDevice>) -> Self {
        let whole = vec![0; VIRTIO_NET_HDR_LEN + MAX_PACKET_BYTES];
        Self { device, whole, segments: Vec::new(), sizes: vec![0; MAX_SEGMENTS] }
    }

    /// Reads one packet, and returns the packets of at most `mtu` bytes into which it is cut.
    pub fn read(&mut self, mtu: usize) -> io::Result<impl ExactSizeIterator<Item = &[u8]> + Clone> {
        if self.segments.first().is_none_or(|segment| segment.len() < mtu) {
            self.segments = vec![vec![0; mtu]; MAX_SEGMENTS];
        }
        let count = self.device.try_recv_multiple(&mut self.whole, &mut self.segments, &mut self.sizes, 0)?;
        Ok(self.segments.iter().zip(&self.sizes).take(count).map(|(segment, size)| &segment[..*size]))
    }
}

pub struct Writer {
    device: Arc<AsyncDevice>,
    table: GROTable,
    buffers: Vec<Vec<u8>>,
    used: usize,
}

impl Writer {
    pub fn new(device: Arc<AsyncDevice>) -> Self {
        // Packets are coalesced only into spare capacity. Pages that are never touched cost no memory.
        let buffers =
            (0..WRITE_BATCH).map(|_| Vec::with_capacity(2 * VIRTIO_NET_HDR_LEN + MAX_PACKET_BYTES - 1)).collect();
        Self { device, table: GROTable::default(), buffers, used: 0 }
    }

    pub fn push(&mut self, packet: &[u8]) {
        let buffer = &mut self.buffers[self.used];
        buffer.clear();
        buffer.extend_from_slice(&[0; VIRTIO_NET_HDR_LEN]);
        buffer.extend_from_slice(packet);
        self.used += 1;
        if self.used == WRITE_BATCH {
            self.flush();
        }
    }

    /// A packet that the kernel refuses is lost. If the device is gone, the reader notices.
    pub fn flush(&mut self) {
        let batch = &mut self.buffers[..std::mem::take(&mut self.used)];
        if !batch.is_empty() {
            // A write to a TUN device never has to wait.
            let _ = DeviceImpl::send_multiple(&self.device, &mut self.table, batch, VIRTIO_NET_HDR_LEN);
        }
    }
}
