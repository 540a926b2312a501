//! `moorline status`: reads the cluster once, builds a [`report::Report`], and prints it.

mod node;
mod paths;
mod problems;
mod report;
mod text;

use std::process::ExitCode;

use clap::Args;
use report::{Report, Snapshot};

use super::{ClusterArgs, Error, Output, print};
use crate::{
    controller::election,
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind,
    },
    settings::config_key,
    wellknown::wireguard,
};

/// The exit code when problems are listed. 1 means an error, and 2 wrong arguments.
pub const HAS_PROBLEMS: u8 = 3;

#[derive(Args)]
#[command(
    after_help = "The exit code is 0 if all is well, 3 if a problem is listed, and 1 if the status cannot be read.

Examples:
  moorline status
  moorline status shop-17
  moorline status --tenant shop
  moorline status -o json | jq '.problems[].message'"
)]
pub struct StatusArgs {
    /// Show only what concerns this node
    node: Option<String>,
    /// Show only this namespace's DnsBindings, which needs no permissions outside that namespace
    #[arg(long, value_name = "NAMESPACE", conflicts_with = "node")]
    tenant: Option<String>,
    /// The output format
    #[arg(long, short, value_enum, default_value = "text", ignore_case = true)]
    output: Output,
}

pub async fn run(args: StatusArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let cluster = &cluster.connect().await?.retrying();
    let report = match (args.tenant, args.node) {
        (Some(tenant), _) => {
            let tenant = tenant.trim().to_lowercase();
            if tenant.is_empty() {
                return Err("--tenant needs the name of a namespace".into());
            }
            let bindings = list(cluster, &Scope::all(&kind::DNS_BINDING).in_namespace(Some(&tenant))).await?;
            Report::of_tenant(tenant, bindings)
        }
        (None, None) => Report::of_cluster(&read(cluster, None).await?),
        (None, Some(name)) => {
            let key = ObjectKey::global(name.trim().trim_start_matches("node/").to_lowercase());
            let snapshot = read(cluster, Some(&key)).await?;
            let mut unregistered = snapshot.edge_syncs.iter().flat_map(|sync| &sync.status.unregistered);
            if snapshot.nodes.is_empty() && snapshot.leases.is_empty() && !unregistered.any(|name| **name == *key.name)
            {
                return Err(format!("there is no node named {key}; `kubectl get nodes` lists them").into());
            }
            let has_paths = snapshot
                .nodes
                .iter()
                .any(|node| node.view.has_agent_condition && wireguard::is_announced_in(&node.view.annotations));
            let mut report = Report::of_node(snapshot, key.clone());
            if has_paths {
                match paths::ask(cluster, &key).await {
                    Ok(paths) => {
                        report.problems.extend(problems::of_paths(&key.name, &paths));
                        report.paths = Some(paths);
                    }
                    Err(cause) => report.paths_unknown = Some(cause),
                }
            }
            report
        }
    };
    print(&match args.output {
        Output::Text => text::render(&report, super::console::has_colour(&std::io::stdout())),
        Output::Json => serde_json::to_string_pretty(&report)? + "\n",
    });
    Ok(if report.problems.is_empty() { ExitCode::SUCCESS } else { HAS_PROBLEMS.into() })
}

/// If `node` is given, the snapshot holds only that node's Node and SubnetLease.
async fn read(cluster: &Cluster, node: Option<&ObjectKey>) -> Result<Snapshot, ApiError> {
    let (nodes, leases) = match node {
        Some(key) => (Scope::one(&kind::NODE, key), Scope::one(&kind::SUBNET_LEASE, key)),
        None => (Scope::all(&kind::NODE), Scope::all(&kind::SUBNET_LEASE)),
    };
    let (pools, syncs) = (Scope::all(&kind::SUBNET_POOL), Scope::all(&kind::EDGE_SYNC));
    let (bindings, providers) = (Scope::all(&kind::DNS_BINDING), Scope::all(&kind::DNS_PROVIDER));
    let config_key = config_key();
    let (leader, config, leases, pools, bindings, providers, edge_syncs) = tokio::try_join!(
        election::leader(cluster),
        cluster.get(&kind::MOORLINE_CONFIG, &config_key),
        list(cluster, &leases),
        list(cluster, &pools),
        list(cluster, &bindings),
        list(cluster, &providers),
        list(cluster, &syncs),
    )?;
    let nodes = match (node, list(cluster, &nodes).await) {
        // A user who may not list Nodes may still be allowed to get this one.
        (Some(key), Err(ApiError::Forbidden(_))) => Vec::from_iter(cluster.get(&kind::NODE, key).await?),
        (None, Err(error @ ApiError::Forbidden(_))) => {
            eprintln!(
                "warning: Nodes cannot be listed, so only the first few out-of-sync edge nodes are named: {error}"
            );
            Vec::new()
        }
        (_, nodes) => nodes?,
    };
    let namespace = cluster.namespace.to_string();
    Ok(Snapshot { namespace, leader, config, nodes, leases, pools, bindings, providers, edge_syncs })
}
