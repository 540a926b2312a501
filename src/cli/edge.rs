//! `moorline edge`.

use std::{path::PathBuf, pin::pin, process::ExitCode, time::Duration};

use clap::Args;
use tokio_util::sync::CancellationToken;

use super::{
    ClusterArgs, Error,
    daemon::{Daemon, DaemonArgs},
};
use crate::{
    daemon::{health::Health, listen::ListenAddress},
    edge::node::{self, Options},
    settings::HubUrl,
};

/// How long the daemon may take to tell the hub that it is stopping. A dead link must not hold up a shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct EdgeArgs {
    /// This node's name [default: the name in the kubeconfig's certificate]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: Option<String>,
    /// The URL of the hub; may be repeated [default: hubURLs in the MoorlineConfig]
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    hub: Vec<HubUrl>,
    /// Where to keep the copy of the node's objects, and the two kubeconfigs for the local API
    #[arg(long, value_name = "DIR", default_value = "/var/lib/moorline/edge")]
    state_dir: PathBuf,
    /// Where the local API listens; may be repeated, and the kubeconfigs use the first address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10461")]
    listen: Vec<ListenAddress>,
    #[command(flatten)]
    daemon: DaemonArgs,
}

pub async fn run(args: EdgeArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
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
