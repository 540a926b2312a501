//! The command line: one module for each subcommand, with its flags, its start-up and its output.

mod agent;
mod check;
mod console;
mod coredns;
mod daemon;
mod edge;
mod edge_setup;
mod install;
mod manifests;
mod operator;
mod plan;
mod status;
mod tunnel;
mod uninstall;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};

use crate::{
    k8s::{
        cluster::Cluster,
        kubeconfig::{self, KubeconfigError},
    },
    util::error::Error,
};

const EXAMPLES: &str = "Examples:
  moorline install --image IMAGE   Install or upgrade; add --network or --edge
  moorline check                   Prove the cluster end to end
  moorline status                  What is wrong in the cluster, and what to do about it
  moorline status shop-17          One node's subnet, names and edge copy
  moorline edge enable             On a node: make it able to run and reboot offline
  moorline plan                    What would change at each DNS provider
  moorline uninstall --dry-run     What an uninstall would remove
  source <(moorline completions bash)";

/// Pod subnets, DNS names and edge autonomy for Kubernetes nodes.
#[derive(Parser)]
#[command(name = "moorline", version, after_help = EXAMPLES, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Cluster")]
    cluster: ClusterArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Check the cluster, and install or upgrade Moorline
    Install(install::InstallArgs),
    /// Prove the pod network, Services, DNS names and edge copies end to end, with short-lived pods
    Check(check::CheckArgs),
    /// What the pods of `moorline check` run
    #[command(hide = true)]
    Probe(check::ProbeArgs),
    /// Run the controllers, the DNS server and the edge hub
    Operator(Box<operator::OperatorArgs>),
    /// Run the node agent, which sets up routes, firewall rules and CNI files from the SubnetLeases
    Agent(agent::AgentArgs),
    /// Run the edge daemon, which keeps a copy of this node's objects and serves it as a local Kubernetes API
    Edge(Box<edge::EdgeArgs>),
    /// Run beside an API server, so that kubectl logs, exec and port-forward reach edge nodes behind NAT
    Tunnel(tunnel::TunnelArgs),
    /// Show the cluster's problems and resources, or one node's subnets, DNS names and edge copy
    Status(status::StatusArgs),
    /// Show what would change at each DNS provider
    Plan(plan::PlanArgs),
    /// Make the cluster's CoreDNS forward the built-in zone, so that pods can resolve its names
    Coredns(coredns::CorednsArgs),
    /// For developers: generate crds/, docs/api.md and the generated files in config/
    Manifests(manifests::ManifestsArgs),
    /// Remove DNS records, finalizers and everything that the operator or `moorline install` has created
    Uninstall(uninstall::UninstallArgs),
    /// Print a completion script for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
struct ClusterArgs {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context; not for `edge` and `tunnel` [default: its current context]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The operator's namespace
    #[arg(long, short, global = true, default_value = crate::install::NAMESPACE)]
    namespace: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Text,
    Json,
}

impl ClusterArgs {
    async fn connect(&self) -> Result<Cluster, KubeconfigError> {
        let context = self.context.as_deref().map(str::trim).filter(|context| !context.is_empty());
        Cluster::new(kubeconfig::load_context(self.kubeconfig.as_deref(), context).await?, &self.namespace)
    }
}

/// Unlike `print!`, this does not panic when the reader of a pipe, such as `head`, has exited.
fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

/// The entry point of the binary.
pub fn main() -> ExitCode {
    let mut command = Cli::command();
    if std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubectl-moorline")) {
        command = command.bin_name("kubectl moorline");
    }
    let cli = Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    run(cli).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(Cli { command, cluster }: Cli) -> Result<ExitCode, Error> {
    // Each thread costs memory, and the controllers cannot use more than a few. The agent starts one more thread for
    // its changes to the host.
    let max_threads = if matches!(command, Command::Agent(_)) { 1 } else { 4 };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(max_threads);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Edge(_) | Command::Tunnel(_) if cluster.context.is_some() => {
                Err("this command uses its kubeconfig's current context; pass --kubeconfig in place of --context"
                    .into())
            }
            Command::Install(args) => install::run(args, &cluster).await,
            Command::Check(args) => check::run(args, &cluster).await,
            Command::Probe(args) => check::probe(args).await,
            Command::Operator(args) => operator::run(*args, &cluster).await,
            Command::Agent(args) => agent::run(args, &cluster).await,
            Command::Edge(args) => edge::run(*args, &cluster).await,
            Command::Tunnel(args) => tunnel::run(args, &cluster).await,
            Command::Plan(args) => plan::run(args, &cluster).await,
            Command::Coredns(args) => coredns::run(args, &cluster).await,
            Command::Manifests(args) => manifests::run(&args, &cluster),
            Command::Status(args) => status::run(args, &cluster).await,
            Command::Uninstall(args) => uninstall::run(args, &cluster).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "moorline", &mut script);
                print(&String::from_utf8_lossy(&script));
                Ok(ExitCode::SUCCESS)
            }
        }
    });
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    result
}
