//! `moorline check`, and the hidden command that its pods run.

use std::{net::SocketAddr, process::ExitCode};

use clap::Args;
use serde::Serialize;

use super::{ClusterArgs, Error, Output, console, print, status::HAS_PROBLEMS};
use crate::{
    api::Duration,
    check::{self, Options, probe},
    util::finding::Finding,
};

#[derive(Args)]
#[command(after_help = "The exit code is 0 if every hop works, 3 if one fails, and 1 if the check cannot run.")]
pub struct CheckArgs {
    /// Nodes that must be among those that are checked
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// How many nodes to check, at random, in a larger cluster
    #[arg(long, value_name = "COUNT", default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..=i64::from(check::MAX_NODES)))]
    sample: u8,
    /// The resolver that is asked for the names of external DNS providers [default: that of this machine]
    #[arg(long, value_name = "ADDR", value_parser = probe::dns::server_address)]
    resolver: Option<SocketAddr>,
    /// How long a pod may take to start
    #[arg(long, value_name = "DURATION", default_value = "90s")]
    timeout: Duration,
    /// The output format
    #[arg(long, short, value_enum, default_value = "text", ignore_case = true)]
    output: Output,
}

/// An interface for scripts: fields may only be added.
#[derive(Serialize)]
struct Report<'a> {
    passed: bool,
    findings: &'a [Finding],
}

pub async fn run(args: CheckArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let cluster = cluster.connect().await?.retrying();
    let nodes = args.nodes.iter().map(|name| name.trim().trim_start_matches("node/").to_lowercase()).collect();
    let options = Options { nodes, sample: args.sample.into(), resolver: args.resolver, timeout: args.timeout.into() };
    let findings = check::run(&cluster, &options, console::progress).await?;
    let failure = findings.first_failure();
    match args.output {
        Output::Json => {
            let report = Report { passed: failure.is_none(), findings: &findings.0 };
            print(&(serde_json::to_string_pretty(&report)? + "\n"));
        }
        Output::Text => {
            findings.0.iter().for_each(|finding| console::write_finding(std::io::stdout(), finding));
            print(&match failure {
                Some(failure) => format!("\nThe first hop that fails: {}\n", console::paint(None, &failure.message)),
                None => "\nEvery hop that was checked works.\n".into(),
            });
        }
    }
    Ok(if failure.is_some() { HAS_PROBLEMS.into() } else { ExitCode::SUCCESS })
}

#[derive(Args)]
pub struct ProbeArgs {
    /// The probes to run, as JSON [default: answer the probes of other pods]
    probes: Option<String>,
}

pub async fn probe(args: ProbeArgs) -> Result<ExitCode, Error> {
    match args.probes {
        Some(json) => probe::run(&serde_json::from_str::<Vec<_>>(&json)?).await?,
        None => probe::echo::serve().await?,
    }
    Ok(ExitCode::SUCCESS)
}
