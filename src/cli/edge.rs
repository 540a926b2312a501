//! `moorline edge`.

use std::{path::PathBuf, pin::pin, process::ExitCode, time::Duration};

use clap::Args;
use tokio_util::sync::CancellationToken;

use super::{
    ClusterArgs, Error,
    daemon::{Daemon, DaemonArgs},
    edge_setup,
};
use crate::{
    daemon::{health::Health, listen::ListenAddress},
    edge::{
        containerd,
        node::{self, Options},
        setup::STATE_DIR,
    },
    settings::HubUrl,
};

/// How long the daemon may take to tell the hub that it is stopping. A dead link must not hold up a shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct EdgeArgs {
    #[command(subcommand)]
    command: Option<edge_setup::Command>,
    /// This node's name [default: the name in the kubeconfig's certificate]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: Option<String>,
    /// The URL of the hub; may be repeated [default: hubURLs in the MoorlineConfig]
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    hub: Vec<HubUrl>,
    /// Where to keep the copy of the node's objects, and the kubeconfigs for the local API
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,
    /// Where the local API listens; may be repeated, and the kubeconfigs use the first address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10461")]
    listen: Vec<ListenAddress>,
    /// Where the other nodes of the site reach this one; open only while the node is in a site
    #[arg(long, value_name = "ADDR", default_value = ":10462")]
    site_listen: ListenAddress,
    /// Where pods reach the local API; open only while an EdgeSync has inClusterAPI
    #[arg(long, value_name = "ADDR", default_value = ":10463")]
    in_cluster_listen: ListenAddress,
    /// Where the kubelet keeps the logs of pods
    #[arg(long, value_name = "DIR", default_value = "/var/log/pods")]
    pod_logs_dir: PathBuf,
    /// Renew the node's certificate, for a kubelet that uses kubelet-local.kubeconfig and does not
    #[arg(long)]
    rotate_certificate: bool,
    /// Send every renewal of the node's Lease to the API server, rather than most of them through the hub
    #[arg(long)]
    no_lease_relay: bool,
    /// Keep the images of the node's pods from garbage collection, through containerd's socket
    #[arg(long, value_name = "SOCKET", num_args = 0..=1, require_equals = true, default_missing_value = containerd::DEFAULT_SOCKET)]
    pin_images: Option<PathBuf>,
    #[command(flatten)]
    daemon: DaemonArgs,
}

pub async fn run(args: EdgeArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    if let Some(command) = args.command {
        return edge_setup::run(command, cluster).await;
    }
    let health = Health::default();
    let ready = health.readiness_check("the node's copy");
    let mut daemon = Daemon::start(&args.daemon, &health, None)?;
    let options = Options {
        kubeconfig: cluster.kubeconfig.clone(),
        namespace: cluster.namespace.clone(),
        node_name: args.node_name,
        hubs: args.hub,
        state_dir: args.state_dir,
        listen: args.listen,
        site_listen: args.site_listen,
        in_cluster_listen: args.in_cluster_listen,
        pod_logs_dir: args.pod_logs_dir,
        rotate_certificate: args.rotate_certificate,
        relay_lease: !args.no_lease_relay,
        pin_images: args.pin_images,
    };
    let metrics = daemon.metrics.clone();
    let stop = CancellationToken::new();
    let mut work = pin!(node::run(options, health, metrics, ready, &stop));
    match daemon.until_stopped(&mut work).await {
        Some(result) => result?,
        None => {
            stop.cancel();
            let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, work).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}
