//! `moorline tunnel`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;

use super::{
    ClusterArgs, Error,
    daemon::{Daemon, DaemonArgs},
};
use crate::{
    daemon::health::Health,
    edge::{
        protocol::stream::DEFAULT_KUBELET_PORT,
        tunnel::{self, Options},
    },
    settings::HubUrl,
};

#[derive(Args)]
pub struct TunnelArgs {
    /// The Unix socket that the API server's egress selector names, with the protocol HTTPConnect
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// The URL of the hub; may be repeated [default: hubURLs in the MoorlineConfig]
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    hub: Vec<HubUrl>,
    /// The port on which kubelets listen; may be repeated
    #[arg(long, value_name = "PORT", value_delimiter = ',', default_values_t = [DEFAULT_KUBELET_PORT])]
    kubelet_port: Vec<u16>,
    #[command(flatten)]
    daemon: DaemonArgs,
}

pub async fn run(args: TunnelArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let health = Health::default();
    let ready = health.readiness_check("the Nodes and the hub's CA");
    let mut daemon = Daemon::start(&args.daemon, &health, None)?;
    let options = Options {
        kubeconfig: cluster.kubeconfig.clone(),
        namespace: cluster.namespace.clone(),
        socket: args.socket,
        hubs: args.hub,
        kubelet_ports: args.kubelet_port,
    };
    let metrics = daemon.metrics.clone();
    daemon.until_stopped(tunnel::run(options, health, metrics, ready)).await.transpose()?;
    Ok(ExitCode::SUCCESS)
}
