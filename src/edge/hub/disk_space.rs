//! Keeps the hub from sending a node what its disk has no room for.

use std::time::Duration;

use tokio::time::Instant;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(3);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(120);
/// A failed transaction waits an extra second for this many bytes. That extra wait doubles with each further failure.
const RETRY_BYTES_PER_SECOND: usize = 256 << 10;

/// An estimate of the free space on a node's disk, from the transactions that it failed to store.
#[derive(Clone, Copy)]
pub struct DiskSpace {
    bytes: usize,
    failures: u32,
    /// When the estimate expires, and what did not fit is tried again.
    pub retry_at: Instant,
}

impl DiskSpace {
    /// Halving the estimate finds in a few steps which objects do fit.
    pub fn after_failure(earlier: Option<Self>, bytes: usize) -> Self {
        let failures = earlier.map_or(0, |earlier| earlier.failures + 1).min(16);
        let extra = Duration::from_secs((bytes / RETRY_BYTES_PER_SECOND) as u64).saturating_mul(1 << failures);
        Self { bytes: bytes / 2, failures, retry_at: Instant::now() + (MIN_RETRY_DELAY + extra).min(MAX_RETRY_DELAY) }
    }

    /// The most bytes that a transaction may add to the disk.
    pub fn limit(estimate: Option<Self>) -> usize {
        match estimate {
            Some(estimate) if Instant::now() < estimate.retry_at => estimate.bytes,
            _ => usize::MAX,
        }
    }
}
