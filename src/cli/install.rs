//! `moorline install`.

use std::process::ExitCode;

use clap::Args;
use ipnet::IpNet;

use super::{ClusterArgs, Error, console, operator::check_flags, print};
use crate::{
    api::Duration,
    install::installer::{self, Options, Plan},
    k8s::{error::ApiError, kubeconfig::KubeconfigError},
    settings::HubUrl,
    util::finding::{Finding, Level},
};

#[derive(Args)]
#[command(after_help = "Run it again with a new image to upgrade. What an earlier run set up stays in place.

Examples:
  moorline install --image registry.example.com/moorline:1 --network
  moorline install --image registry.example.com/moorline:1 --network --edge --hub-urls hub.example.com \\
    -- --backend=wireguard --hub-service-type=LoadBalancer")]
pub struct InstallArgs {
    /// The image for the operator and the agents; `make image` builds it
    #[arg(long, value_parser = image_name)]
    image: String,
    /// Make Moorline the cluster's pod network
    #[arg(long)]
    network: bool,
    /// Go on although the cluster seems to have another pod network
    #[arg(long, requires = "network")]
    ignore_other_network: bool,
    /// The ranges from which nodes get their pod subnets [default with --network: kubeadm's podSubnet, or 10.244.0.0/16]
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pod_cidrs: Vec<IpNet>,
    /// Prepare the cluster for edge nodes: an EdgeSync, and a kube-proxy and CoreDNS for each such node
    #[arg(long)]
    edge: bool,
    /// The URLs at which edge nodes and agents reach the hub
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    hub_urls: Vec<HubUrl>,
    /// Secrets in the operator's namespace for pulling the image
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    image_pull_secrets: Vec<String>,
    /// Wait until the operator and the agents are ready
    #[arg(long, value_name = "BOOL", default_value_t = true, num_args = 0..=1, default_missing_value = "true", action = clap::ArgAction::Set)]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    timeout: Duration,
    /// Print the YAML, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Flags for `moorline operator`
    #[arg(last = true, value_name = "OPERATOR_FLAGS")]
    operator_flags: Vec<String>,
}

fn image_name(text: &str) -> Result<String, String> {
    let name = text.trim().trim_start_matches("docker://");
    let is_valid = !name.is_empty() && !name.contains(char::is_whitespace) && !name.contains("://");
    if is_valid { Ok(name.into()) } else { Err("write it as in a pod, such as registry.example.com/moorline:1".into()) }
}

pub async fn run(args: InstallArgs, cluster_args: &ClusterArgs) -> Result<ExitCode, Error> {
    let InstallArgs { image, network, pod_cidrs, edge, image_pull_secrets, dry_run, mut operator_flags, .. } = args;
    if !args.hub_urls.is_empty() {
        let urls: Vec<String> = args.hub_urls.iter().map(ToString::to_string).collect();
        operator_flags.push(format!("--hub-urls={}", urls.join(",")));
    }
    if !image_pull_secrets.is_empty() {
        operator_flags.push(format!("--agent-image-pull-secrets={}", image_pull_secrets.join(",")));
    }
    check_flags(&operator_flags)?;
    let namespace = cluster_args.namespace.clone();
    let options = Options {
        namespace,
        image,
        network,
        ignore_other_network: args.ignore_other_network,
        pod_cidrs,
        edge,
        image_pull_secrets,
        operator_flags,
        dry_run,
    };

    let cluster = match cluster_args.connect().await {
        Err(KubeconfigError::Missing) if dry_run && !edge => return print_without_cluster(&options),
        cluster => cluster?.retrying(),
    };
    console::progress(&format!("Checking the cluster at {}.", cluster.server));
    let plan = match installer::prepare(&cluster, &options).await {
        Err(installer::Error::Api(ApiError::Unreachable { .. })) if dry_run && !edge => {
            return print_without_cluster(&options);
        }
        plan => plan?,
    };
    plan.findings.0.iter().for_each(|finding| console::write_finding(std::io::stderr(), finding));
    if plan.findings.0.iter().any(|finding| finding.level == Level::Failure) {
        return Err("the cluster is not ready for this; nothing was changed".into());
    }
    if dry_run {
        print(&plan.yaml()?);
        return Ok(ExitCode::SUCCESS);
    }

    installer::apply(&cluster, &plan, console::progress).await?;
    if !args.wait {
        print("Moorline is applied. `moorline status` says when it is ready.\n");
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(message) = installer::wait_until_ready(&cluster, args.timeout.into(), console::progress).await? {
        console::write_finding(
            std::io::stderr(),
            &Finding { level: Level::Warning, subject: "config".into(), message },
        );
    }
    print("Moorline is ready. To prove the cluster end to end, run `moorline check`.\n");
    if edge {
        print("To add an edge node, label it node-role.kubernetes.io/edge, and run `moorline edge enable` on it.\n");
    }
    Ok(ExitCode::SUCCESS)
}

fn print_without_cluster(options: &Options) -> Result<ExitCode, Error> {
    console::progress("No cluster can be reached, so nothing was checked. This is the YAML for a new installation.");
    print(&Plan::without_cluster(options)?.yaml()?);
    Ok(ExitCode::SUCCESS)
}
