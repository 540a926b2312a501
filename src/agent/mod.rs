//! Turns SubnetLeases into routes, rules and CNI files on one node.
//!
//! ```text
//! API server ──▶ cluster::follow ──Inbox──▶ Keeper ──Report──▶ cluster::announce ──▶ own Node
//!                                          ▲  │  ▲
//!                        saved state ◀─────┘  │  └── netlink events, timers
//!                                             ▼
//!                          plan ──▶ kernel (tunnel, routes), host (rules, sysctls, files)
//!                            └──▶ probe ◀──▶ a few peers; its findings go to cluster::announce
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
mod probe;
mod router;
mod state;
mod wanted;

use std::{path::PathBuf, sync::Arc};

pub use cleanup::{Extent, clean_bridge, clean_machine};
pub use cluster::retract;
pub use fault::Fault;
use tokio::sync::{oneshot, watch};

use crate::{
    daemon::{
        health::{Health, ReadinessCheck},
        metrics::Metrics,
    },
    k8s::cluster::Cluster,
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

/// Runs until `stop` ends, which changes nothing on the machine. The error is what keeps it from working at all.
pub async fn run(
    options: Options,
    cluster: Cluster,
    health: Health,
    ready: ReadinessCheck,
    metrics: Metrics,
    stop: impl Future,
) -> Result<(), Fault> {
    let meters = meters::Meters::new(&metrics);
    let inbox = Arc::new(inbox::Inbox::default());
    let (reporter, reports) = watch::channel(None);
    let (probe_plans, plans) = watch::channel(None);
    let (prober, findings) = watch::channel(None);
    let node = options.node.clone();
    let (end, ended) = oneshot::channel();
    let wiring =
        keeper::Wiring { inbox: inbox.clone(), reporter, probe_plans, health: health.clone(), meters: meters.clone() };
    let keeper = keeper::Keeper::new(options, wiring, ready)?;
    let connection = cluster::Connection::new(cluster, node, keeper.saved(), inbox, health, metrics, meters);
    std::thread::spawn(move || end.send(keeper.run()));
    let work = async { tokio::join!(connection.run(reports, findings), probe::run(plans, prober)) };
    let unexplained = || Fault::new("Ended", "a part of the agent has ended; restart it, and report this log");
    let outcome = tokio::select! {
        fault = ended => Err(fault.unwrap_or_else(|_| unexplained())),
        _ = work => Err(unexplained()),
        _ = stop => Ok(()),
    };
    connection.sign_off().await;
    outcome
}
