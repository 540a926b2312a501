//! Keeps a client within the rate that a provider documents, so that it throttles neither itself nor others.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A token bucket. Clones share it.
#[derive(Clone)]
pub struct RateLimit {
    /// How long one token takes to refill.
    interval: Duration,
    burst: u32,
    /// When the bucket will be full again.
    full_at: Arc<Mutex<Instant>>,
}

impl RateLimit {
    pub fn new(per_second: u32, burst: u32) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, burst, full_at: Arc::new(Mutex::new(Instant::now())) }
    }

    /// Waits until the bucket has this many tokens, and takes them.
    pub async fn take(&self, tokens: u32) {
        let wait = {
            let (mut full_at, now) = (self.full_at.lock(), Instant::now());
            *full_at = now.max(*full_at) + self.interval * tokens;
            (*full_at - now).saturating_sub(self.interval * self.burst)
        };
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_and_the_rest_is_paced() {
        let (limit, started) = (RateLimit::new(10, 30), Instant::now());
        limit.take(30).await;
        assert_eq!(started.elapsed(), Duration::ZERO);
        limit.clone().take(20).await;
        assert_eq!(started.elapsed().as_secs(), 2);
    }
}
