//! Arguments, wiring and terminal output.

mod agent;
mod daemon;
mod edge;
mod manifests;
mod operator;
mod plan;

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};

use crate::runtime::cluster::{self, Cluster, KubeconfigError};

/// Its message is all that the user sees, so it names the cause and the cure.
type Error = Box<dyn std::error::Error + Send + Sync>;

/// Pod subnets, DNS names and edge autonomy for Kubernetes nodes.
#[derive(Parser)]
#[command(name = "moorline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Cluster")]
    cluster: ClusterArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Run the loops, the DNS server and the hub
    Operator(Box<operator::OperatorArgs>),
    /// Keep this node's routes, rules and CNI files true to the SubnetLeases
    Agent(agent::AgentArgs),
    /// Keep a copy of what this node needs, and serve it as a local Kubernetes API
    Edge(edge::EdgeArgs),
    /// Show what would change at each DNS provider
    Plan(plan::PlanArgs),
    /// Write crds/ and the derived files in config/
    Manifests(manifests::ManifestsArgs),
}

#[derive(Args)]
struct ClusterArgs {
    /// The kubeconfig [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The operator's namespace
    #[arg(long, short, global = true, default_value = crate::install::NAMESPACE)]
    namespace: String,
}

impl ClusterArgs {
    async fn connect(&self) -> Result<Cluster, KubeconfigError> {
        Cluster::new(cluster::load_config(self.kubeconfig.as_deref()).await?, &self.namespace)
    }
}

/// The entry point of the binary.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    run(cli).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(Cli { command, cluster }: Cli) -> Result<ExitCode, Error> {
    // Each thread costs memory, and no loop has work for more than a few.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Operator(args) => operator::run(*args, &cluster).await,
            Command::Agent(args) => agent::run(args, &cluster).await,
            Command::Edge(args) => edge::run(args, &cluster).await,
            Command::Plan(args) => plan::run(args, &cluster).await,
            Command::Manifests(args) => manifests::run(&args),
        }
    });
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    outcome
}
