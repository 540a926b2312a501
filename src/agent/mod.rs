//! The node agent, which turns SubnetLeases into routes, firewall rules and CNI files on one machine.
//!
//! ```text
//! API server ──▶ NodeReconciler ──── Update ────▶ HostReconciler ◀── netlink events, timers, saved state
//!     ▲            │   ▲   ▲                        │  │  │
//!     └─ own Node ─┘   │   └────── HostStatus ──────┘  │  └──▶ routing (uplink, backend, netlink), firewall, host
//!                      └── ProbeResults ── probe ◀── ProbePlan
//! ```
//!
//! The two controllers are in [`controllers`]. The host controller has its own thread and never waits for the API
//! server, so the pod network is repaired during an outage too. With the backend wireguard, it also runs the thread
//! in [`wireguard`], which carries the packets.
#![cfg(target_os = "linux")]

mod backend;
mod cleanup;
mod controllers;
mod desired;
mod error;
mod family;
mod firewall;
mod host;
mod metrics;
mod netlink;
mod probe;
mod routing;
mod state;
mod uplink;
pub mod wireguard;

use std::{path::PathBuf, sync::Arc};

pub use cleanup::{Extent, clean_bridge, clean_machine};
pub use controllers::node::remove_from_node;
use controllers::{
    channels,
    host::HostReconciler,
    node::{NodeReconciler, SavedState},
};
use metrics::AgentMetrics;
use tokio::sync::{oneshot, watch};
use wireguard::Wireguard;

use crate::{
    daemon::{
        health::{Health, ReadinessCheck},
        metrics::Metrics,
    },
    k8s::cluster::Cluster,
    util::error::Error,
};

const STOPPED_UNEXPECTEDLY: &str = "a part of the agent stopped unexpectedly; restart the agent, and report this log";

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
    /// Overrides `network.agent.iface` of the MoorlineConfig.
    pub iface: Option<String>,
    pub paths: Paths,
}

/// Runs until `stop` completes. Stopping changes nothing on the machine. An error means that the agent cannot work.
pub async fn run(
    options: Options,
    cluster: Cluster,
    health: Health,
    ready: ReadinessCheck,
    metrics: Metrics,
    stop: impl Future,
) -> Result<(), Error> {
    let agent_metrics = AgentMetrics::new(&metrics);
    let (probe_plan_sender, probe_plans) = watch::channel(None);
    let (probe_result_sender, probe_results) = watch::channel(None);
    let (host_side, node_side) = channels::new(probe_plan_sender, probe_results);
    let node_name = options.node.clone();
    let (state_dir, dialer) = (&options.paths.state_dir, cluster.dialer.clone());
    let wireguard = Wireguard::new(node_name.clone(), state_dir, dialer, &metrics, node_side.engine.clone());
    let host = HostReconciler::new(options, host_side, wireguard, health.clone(), ready, agent_metrics.clone())?;
    let saved = SavedState { config: host.config().cloned(), peers: host.peers().clone() };
    let node = NodeReconciler::new(cluster, node_name, saved, node_side, health, metrics, agent_metrics);

    let (host_error_sender, host_error) = oneshot::channel();
    std::thread::spawn(move || host_error_sender.send(host.run()));
    let tasks = async { tokio::join!(node.run(), probe::run(probe_plans, probe_result_sender)) };
    let result = tokio::select! {
        error = host_error => Err(error.map_or(STOPPED_UNEXPECTEDLY.into(), Error::from)),
        _ = tasks => Err(STOPPED_UNEXPECTEDLY.into()),
        _ = stop => Ok(()),
    };
    node.announce_shutdown().await;
    result
}
