//! `moorline status`: reads the cluster once, builds a [`report::Report`], and prints it.

mod report;
mod text;

use std::{io::IsTerminal, process::ExitCode};

use clap::Args;

use super::{ClusterArgs, Error, Output, print};
use crate::runtime::{
    cache::{Scope, list},
    election,
    key::ObjectKey,
    kind,
    settings::config_key,
    view::Node,
};
use report::{Report, Snapshot};

/// Apart from 1, for an error, and 2, for wrong arguments.
const HAS_PROBLEMS: u8 = 3;

#[derive(Args)]
#[command(after_help = "It exits with 0 if all is well, 3 if it lists a problem, and 1 if it cannot tell.

Examples:
  moorline status
  moorline status shop-17
  moorline status -o json | jq '.problems[].message'")]
pub struct StatusArgs {
    /// Show only what concerns this node
    node: Option<String>,
    /// The form of the output
    #[arg(long, short, value_enum, default_value = "text", ignore_case = true)]
    output: Output,
}

pub async fn run(args: StatusArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let cluster = &cluster.connect().await?;
    let node = args.node.map(|name| ObjectKey::global(name.trim().trim_start_matches("node/").to_lowercase()));
    let lease_scope =
        node.as_ref().map_or_else(|| Scope::all(&kind::SUBNET_LEASE), |key| Scope::one(&kind::SUBNET_LEASE, key));
    let [pools, bindings, providers, syncs] =
        [&kind::SUBNET_POOL, &kind::DNS_BINDING, &kind::DNS_PROVIDER, &kind::EDGE_SYNC].map(Scope::all);
    let config_key = config_key();
    let (leader, config, leases, pools, bindings, providers, edge_syncs) = tokio::try_join!(
        election::leader(cluster),
        cluster.get(&kind::MOORLINE_CONFIG, &config_key),
        list(cluster, &lease_scope),
        list(cluster, &pools),
        list(cluster, &bindings),
        list(cluster, &providers),
        list(cluster, &syncs),
    )?;
    let namespace = cluster.namespace.to_string();
    let snapshot = Snapshot { namespace, leader, config, leases, pools, bindings, providers, edge_syncs };
    let report = match node {
        None => Report::of_cluster(&snapshot),
        Some(key) => {
            let node = cluster.get::<Node>(&kind::NODE, &key).await?;
            if node.is_none() && snapshot.leases.is_empty() {
                return Err(format!("there is no node named {key}; `kubectl get nodes` lists them").into());
            }
            Report::of_node(snapshot, &node.unwrap_or_else(|| Node { name: key.name, ..Node::default() }))
        }
    };
    let wants_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    print(&match args.output {
        Output::Text => text::render(&report, wants_colour && std::io::stdout().is_terminal()),
        Output::Json => serde_json::to_string_pretty(&report)? + "\n",
    });
    Ok(if report.problems.is_empty() { ExitCode::SUCCESS } else { HAS_PROBLEMS.into() })
}
