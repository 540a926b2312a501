//! Gives each node its pod subnets.

use crate::runtime::{Operator, health::Gate};

pub async fn run(_operator: Operator, ready: Gate) {
    ready.open();
    std::future::pending().await
}
