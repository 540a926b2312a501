//! Turns SubnetLeases into routes, rules and CNI files on one node.
//!
//! ```text
//! API server ──▶ cluster::follow ──Inbox──▶ Keeper ──Report──▶ cluster::announce ──▶ own Node
//!                                          ▲  │  ▲
//!                        saved state ◀─────┘  │  └── netlink events, timers
//!                                             ▼
//!                          plan ──▶ kernel (tunnel, routes), host (rules, sysctls, files)
//! ```
//!
//! The keeper has a thread of its own and never waits for the API server.
#![cfg(target_os = "linux")]

mod cleanup;
mod cluster;
mod fault;
mod host;
mod inbox;
mod keeper;
mod kernel;
mod meters;
mod plan;
mod router;
mod state;
mod wanted;

use std::{path::PathBuf, sync::Arc};

use tokio::sync::{oneshot, watch};

pub use cleanup::{Extent, clean_machine};
pub use cluster::retract;
pub use fault::Fault;

use crate::runtime::{
    cluster::Cluster,
    health::{Gate, Health},
    metrics::Metrics,
};

/// Where the agent reads and writes on its machine.
#[derive(Clone)]
pub struct Paths {
    pub state_dir: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dir: PathBuf,
    pub cni_plugin_source: PathBuf,
    pub subnet_file: PathBuf,
    pub sysctl_dir: PathBuf,
}

pub struct Options {
    pub node: Arc<str>,
    /// Overrides the cluster's setting.
    pub iface: Option<String>,
    pub paths: Paths,
}

/// Runs until it is dropped, which changes nothing on the machine. It returns only what keeps it from working at all.
pub async fn run(options: Options, cluster: Cluster, health: Health, ready: Gate, metrics: Metrics) -> Fault {
    let meters = meters::Meters::new(&metrics);
    let inbox = Arc::new(inbox::Inbox::default());
    let (reporter, reports) = watch::channel(None);
    let node = options.node.clone();
    let (end, ended) = oneshot::channel();
    let wiring = keeper::Wiring { inbox: inbox.clone(), reporter, health: health.clone(), meters: meters.clone() };
    let keeper = match keeper::Keeper::new(options, wiring, ready) {
        Ok(keeper) => keeper,
        Err(fault) => return fault,
    };
    let connection = cluster::Connection::new(cluster, node, keeper.knows_no_peer(), health, metrics, meters);
    std::thread::spawn(move || end.send(keeper.run()));
    let outcome = tokio::select! {
        outcome = ended => outcome.ok(),
        () = connection.run(&inbox, reports) => None,
    };
    outcome.unwrap_or_else(|| Fault::new("Ended", "a part of the agent has ended; restart it, and report this log"))
}
