//! `moorline uninstall`.

use std::{io::IsTerminal, process::ExitCode};

use clap::Args;

use super::{ClusterArgs, Error, print};
use crate::{
    api::Duration,
    install::uninstall::{Options, Uninstall},
};

#[derive(Args)]
#[command(
    after_help = "Run this while the operator is still running. It also deletes what `moorline install` has applied.
If kubectl, Helm or OLM installed Moorline, delete the installation with that tool afterwards."
)]
pub struct UninstallArgs {
    /// Leave the DNS records at the providers
    #[arg(long)]
    keep_records: bool,
    /// Also remove the pod network from the nodes, whose pods then lose their connections to other nodes
    #[arg(long)]
    clear_nodes: bool,
    /// Print the steps, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for the operator or the agents at each step
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Duration,
    /// Continue after a step times out; DNS records and tolerations may then be left behind
    #[arg(long)]
    force: bool,
    /// Do not ask for confirmation, which is otherwise asked for on a terminal
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(args: UninstallArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let UninstallArgs { keep_records, clear_nodes, dry_run, timeout, force, yes } = args;
    let cluster = cluster.connect().await?.retrying();
    if !(yes || dry_run) && std::io::stdin().is_terminal() {
        let records = if keep_records { "" } else { " and DNS records" };
        eprint!("Delete all of Moorline's resources{records} in the cluster at {}? [y/N] ", cluster.server);
        let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
        if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            return Err("nothing was changed".into());
        }
    }
    let announce = |step: &str| print(&format!("{}{step}\n", if dry_run { "would " } else { "" }));
    let options = Options { keep_records, clear_nodes, dry_run, force, timeout: timeout.into() };
    let is_all_gone = Uninstall { cluster: &cluster, options, announce: &announce }.run().await?;
    if !dry_run {
        print(if is_all_gone {
            "\nMoorline is uninstalled.\n"
        } else {
            "\nNow delete the installation: `kubectl delete -k`, `helm uninstall`, or through OLM.\n"
        });
    }
    if !dry_run && !clear_nodes {
        print(
            "Nodes keep their podCIDRs and routes. To clear a node's network, run `moorline agent --cleanup` on that machine.\n",
        );
    }
    Ok(ExitCode::SUCCESS)
}
