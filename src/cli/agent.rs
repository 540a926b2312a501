//! `moorline agent`.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports, reason = "only its flags exist elsewhere"))]

use std::{path::PathBuf, process::ExitCode};

use clap::Args;

use super::{
    ClusterArgs, Error,
    daemon::{Daemon, DaemonArgs},
};
#[cfg(target_os = "linux")]
use crate::agent::{self, Extent};
use crate::daemon::health::Health;

#[derive(Args)]
pub struct AgentArgs {
    /// The name of this machine's Node
    #[arg(long, env = "NODE_NAME", value_name = "NAME", required_unless_present = "cleanup")]
    node_name: Option<String>,
    /// The interface that leads to other nodes, by name or address [default: network.agent.iface or ifaces of the
    /// MoorlineConfig, else the interface with the Node's address, else the default route's]
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// Where to save the last known peers and settings, so that the agent can start without the API server
    #[arg(long, value_name = "DIR", default_value = "/var/lib/moorline/agent")]
    state_dir: PathBuf,
    /// Where to write 05-moorline.conflist
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// Where the container runtime looks for CNI plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Where to copy missing CNI plugins from
    #[arg(long, value_name = "DIR", default_value = "/usr/lib/moorline/cni")]
    cni_plugin_source: PathBuf,
    /// Where to write flannel's subnet.env
    #[arg(long, value_name = "FILE", default_value = "/run/flannel/subnet.env")]
    subnet_file: PathBuf,
    /// A writable mount of /proc/sys/net, for turning forwarding on from a container
    #[arg(long, value_name = "DIR", default_value = "/proc/sys/net")]
    sysctl_dir: PathBuf,
    /// Remove everything that the agent added to this machine and its Node, and exit
    #[arg(long)]
    cleanup: bool,
    /// With --cleanup, leave the tunnel, routes, plugins and annotations for flannel to take over
    #[arg(long, requires = "cleanup")]
    for_flannel: bool,
    #[command(flatten)]
    daemon: DaemonArgs,
}

#[cfg(not(target_os = "linux"))]
pub async fn run(_: AgentArgs, _: &ClusterArgs) -> Result<ExitCode, Error> {
    Err("the agent runs on Linux only".into())
}

#[cfg(target_os = "linux")]
pub async fn run(args: AgentArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let AgentArgs { state_dir, cni_conf_dir, cni_bin_dir, cni_plugin_source, subnet_file, sysctl_dir, .. } = args;
    let paths = agent::Paths { state_dir, cni_conf_dir, cni_bin_dir, cni_plugin_source, subnet_file, sysctl_dir };
    let non_empty = |text: Option<String>| text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    // The kubelet also lowercases the hostname to get the Node's name.
    let node = non_empty(args.node_name).map(|name| name.to_lowercase());
    if args.cleanup {
        let extent = if args.for_flannel { Extent::ForFlannel } else { Extent::Everything };
        return clean_up(&paths, extent, node, cluster).await;
    }

    let node = node.ok_or("the node's name is empty; pass --node-name or set NODE_NAME")?.into();
    let options = agent::Options { node, iface: non_empty(args.iface), paths };
    let cluster = cluster.connect().await?;
    let health = Health::default();
    let ready = health.readiness_check("pod network");
    let mut daemon = Daemon::start(&args.daemon, &health, None)?;
    let metrics = daemon.metrics.clone();
    let stop = daemon.until_stopped(std::future::pending::<()>());
    agent::run(options, cluster, health, ready, metrics, stop).await?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(target_os = "linux")]
async fn clean_up(
    paths: &agent::Paths,
    extent: Extent,
    node: Option<String>,
    cluster: &ClusterArgs,
) -> Result<ExitCode, Error> {
    agent::clean_machine(paths, extent)?;
    match (extent, node) {
        (Extent::ForFlannel, _) => {
            println!("Removed the agent's firewall rules, CNI configuration and state, and left the rest for flannel.")
        }
        (Extent::Everything, None) => {
            println!("This machine is clean. To remove its Node's annotations too, run this again with --node-name.");
        }
        (Extent::Everything, Some(node)) => {
            let remove_from_node =
                async { Ok::<_, Error>(agent::remove_from_node(&cluster.connect().await?, &node).await?) };
            let subnets = remove_from_node
                .await
                .map_err(|error| format!("this machine is clean, but its Node is still annotated: {error}"))?;
            agent::clean_bridge(&subnets)?;
            println!("This machine and the Node {node} are clean.");
        }
    }
    Ok(ExitCode::SUCCESS)
}
