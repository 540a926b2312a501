//! `moorline edge enable`, `disable`, `check` and `renew`.

use std::{io::IsTerminal, net::IpAddr, process::ExitCode, time::Duration};

use clap::{Args, Subcommand};

use super::{ClusterArgs, Error, Output, console, print, status::HAS_PROBLEMS};
use crate::{
    edge::setup::{self, Common},
    settings::HubUrl,
};

#[derive(Subcommand)]
pub enum Command {
    /// Switch this node's kubelet to the local API; its pods keep running
    Enable {
        /// The URL of the hub; may be repeated [default: hubURLs in the MoorlineConfig]
        #[arg(long, value_name = "URL", value_delimiter = ',')]
        hub: Vec<HubUrl>,
        /// The DNS server for new pods [default: the address of the Service kube-system/edge-dns]
        #[arg(long, value_name = "IP")]
        cluster_dns: Option<IpAddr>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Switch this node's kubelet back to the API server, and remove the daemon and its copy
    Disable {
        /// Go on although the API server does not accept the node, which then cannot start pods
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Say whether this node would survive a reboot while offline, and what would not start
    #[command(
        after_help = "The exit code is 0 if it would survive, 3 if it would not, and 1 if that cannot be checked."
    )]
    Check {
        /// The output format
        #[arg(long, short, value_enum, default_value = "text", ignore_case = true)]
        output: Output,
        #[command(flatten)]
        kubelet: KubeletArgs,
    },
    /// Get a new certificate for a node whose own has expired, with a bootstrap token
    Renew {
        /// The token from `kubeadm token create` [default: read it from standard input]
        #[arg(long)]
        token: Option<String>,
    },
}

#[derive(Args)]
pub struct KubeletArgs {
    /// The kubelet's systemd unit [default: kubelet.service, or the unit of the running kubelet]
    #[arg(long, value_name = "UNIT")]
    kubelet_unit: Option<String>,
}

#[derive(Args)]
pub struct ChangeArgs {
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long each step may take before everything is undone; a bare number is seconds
    #[arg(long, value_name = "DURATION", default_value = "120", value_parser = seconds_or_duration)]
    timeout: Duration,
    #[command(flatten)]
    kubelet: KubeletArgs,
}

fn say(line: &str) {
    print(&format!("{line}\n"));
}

pub async fn run(command: Command, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    if !rustix::process::geteuid().is_root() {
        return Err("this command works on the node's own files and services; run it there as root".into());
    }
    let common = |ChangeArgs { dry_run, timeout, kubelet }| Common {
        kubeconfig: cluster.kubeconfig.clone(),
        namespace: Some(cluster.namespace.clone()).filter(|namespace| namespace != crate::install::NAMESPACE),
        kubelet_unit: kubelet.kubelet_unit,
        timeout,
        dry_run,
        say,
    };
    match command {
        Command::Enable { hub, cluster_dns, change } => setup::enable::run(&common(change), &hub, cluster_dns).await?,
        Command::Disable { force, change } => setup::disable::run(&common(change), force).await?,
        Command::Renew { token } => {
            let token = token.map_or_else(read_token, Ok)?;
            setup::renew::run(cluster.kubeconfig.as_deref(), token.trim(), say).await?;
        }
        Command::Check { output, kubelet } => {
            let report = setup::check::run(kubelet.kubelet_unit.as_deref()).await?;
            match output {
                Output::Json => say(&serde_json::to_string_pretty(&report)?),
                Output::Text => {
                    report.findings.iter().for_each(|finding| console::write_finding(std::io::stdout(), finding));
                    let verdict = if report.would_survive { "would" } else { "would NOT" };
                    say(&format!("\nThis node {verdict} come back whole from a reboot while offline."));
                }
            }
            if !report.would_survive {
                return Ok(HAS_PROBLEMS.into());
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn read_token() -> Result<String, Error> {
    if std::io::stdin().is_terminal() {
        eprint!("Bootstrap token: ");
    }
    let mut token = String::new();
    std::io::stdin().read_line(&mut token)?;
    Ok(token)
}

fn seconds_or_duration(text: &str) -> Result<Duration, String> {
    match text.parse::<u32>() {
        Ok(seconds) => Ok(Duration::from_secs(seconds.into())),
        Err(_) => text.parse::<crate::api::Duration>().map(Duration::from),
    }
}
