//! What every long-running Moorline process has: listeners, readiness and metrics.

pub mod accept;
pub mod health;
pub mod listen;
pub mod metrics;
pub mod probes;
