//! `moorline uninstall`.

use std::{io::IsTerminal, process::ExitCode};

use clap::Args;

use super::{ClusterArgs, Error, print};
use crate::{
    api::Duration,
    install::uninstall::{Options, Uninstall},
};

#[derive(Args)]
#[command(after_help = "Run this while the operator is still running, and then delete the installation:
  moorline uninstall && kubectl delete -k config/default")]
pub struct UninstallArgs {
    /// Leave the DNS records at the providers
    #[arg(long)]
    keep_records: bool,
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
    let UninstallArgs { keep_records, dry_run, timeout, force, yes } = args;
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
    let options = Options { keep_records, dry_run, force, timeout: timeout.into() };
    Uninstall { cluster: &cluster, options, announce: &announce }.run().await?;
    if !dry_run {
        print(
            "\nNow delete the installation: `kubectl delete -k`, `helm uninstall`, or through OLM.\n\
             Nodes keep their podCIDRs and routes. To clear a node's network, run `moorline agent --cleanup` on that machine.\n",
        );
    }
    Ok(ExitCode::SUCCESS)
}
