//! Spreads out retries.

use std::time::Duration;

/// Shortens `delay` by up to a quarter, so that callers who failed together do not retry together.
pub fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(1.0 - fastrand::f64() / 4.0)
}
