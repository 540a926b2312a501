//! Keeps on each edge node a copy of what it needs.

use tokio::net::TcpListener;

use crate::runtime::{Operator, health::Gate};

pub async fn run(_operator: Operator, ready: Gate, _listener: TcpListener) {
    ready.open();
    std::future::pending().await
}
