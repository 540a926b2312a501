//! `moorline operator`.

use std::{process::ExitCode, sync::Arc};

use clap::{ArgAction, Args, Parser, ValueEnum};
use tokio::task::JoinSet;

use super::{
    ClusterArgs, Error,
    daemon::{Daemon, DaemonArgs},
};
use crate::{
    controller::election::Elector,
    daemon::{health::Health, listen::ListenAddress},
    dns, edge,
    hub::HubServer,
    install,
    k8s::cache::CacheFactory,
    operator::Operator,
    relay,
    settings::{LiveSettings, Settings},
    subnet,
};

#[derive(Args)]
pub struct OperatorArgs {
    /// The components whose controllers to run
    #[arg(long, value_enum, value_delimiter = ',', default_value = "subnet,dns,edge", ignore_case = true)]
    controllers: Vec<Component>,
    /// Where the built-in DNS server listens, on UDP and TCP
    #[arg(long, value_name = "ADDR", default_value = ":10453")]
    dns_listen: ListenAddress,
    /// Where the hub listens for edge nodes and for clients of the relay
    #[arg(long, value_name = "ADDR", default_value = ":10443")]
    hub_listen: ListenAddress,
    /// Use leader election, so that only one replica writes; turn it off only for a single replica
    #[arg(long, value_name = "BOOL", default_value_t = true, num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set)]
    leader_elect: bool,
    /// The image of the agent's pods [default: the image of the operator's own pod]
    #[arg(long, value_name = "IMAGE", env = "RELATED_IMAGE_AGENT")]
    agent_image: Option<String>,
    #[command(flatten)]
    daemon: DaemonArgs,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Component {
    Subnet,
    Dns,
    Edge,
}

pub async fn run(args: OperatorArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    let flags = args.settings.checked()?;
    let cluster = cluster.connect().await?;
    let health = Health::default();
    let configured = health.readiness_check("MoorlineConfig");
    let mut daemon = Daemon::start(&args.daemon, &health, Some(ListenAddress::Everywhere(10480)))?;
    let metrics = daemon.metrics.clone();
    let (mut elector, leadership) = Elector::new(&cluster, &metrics);
    let runs = |component| args.controllers.contains(&component);
    let dns_listeners = runs(Component::Dns).then(|| dns::Listeners::bind(args.dns_listen)).transpose()?;
    let hub_listener = runs(Component::Edge).then(|| args.hub_listen.tcp("--hub-listen")).transpose()?;

    let mut tasks = JoinSet::new();
    let work = async {
        let cache_factory = CacheFactory::new(cluster.clone(), health.clone(), metrics.clone());
        let live = LiveSettings::start(&cache_factory, flags).await;
        let settings = live.current.clone();
        let operator =
            Operator { cluster: cluster.clone(), cache_factory, leadership, settings, health: health.clone(), metrics };
        let uninstall_signal = install::UninstallSignal::watch(&live.configs);
        let agent_image = args.agent_image.filter(|image| !image.trim().is_empty());
        let components = install::EnabledComponents {
            subnets: runs(Component::Subnet),
            dns_port: runs(Component::Dns).then(|| args.dns_listen.port()),
            edge: runs(Component::Edge),
            hub_port: args.hub_listen.port(),
        };
        tasks.spawn(install::run(operator.clone(), live, components, agent_image));
        let hub = Arc::new(HubServer::new(operator.clone(), runs(Component::Edge)));
        if runs(Component::Subnet) {
            tasks.spawn(relay::server::run(operator.clone(), hub.clone()));
            tasks.spawn(subnet::run(operator.clone(), health.readiness_check("subnet")));
        }
        if let Some(listeners) = dns_listeners {
            tasks.spawn(dns::run(operator.clone(), health.readiness_check("dns"), listeners));
        }
        if let Some(listener) = hub_listener {
            tasks.spawn(edge::run(operator.clone(), health.readiness_check("edge"), hub.clone()));
            tasks.spawn(hub.run(listener));
        } else {
            tasks.spawn(hub.run_once_active(args.hub_listen));
        }
        configured.mark_ready();
        // An uninstall makes the leader resign, so that nothing is recreated while it deletes.
        let run_election = async {
            loop {
                uninstall_signal.becomes(false).await;
                tokio::select! {
                    () = elector.run(&health, args.leader_elect) => {}
                    () = uninstall_signal.becomes(true) => elector.resign("Moorline is being uninstalled").await,
                }
            }
        };
        tokio::select! {
            () = run_election => {}
            // The tasks run for ever, so one that ends has failed.
            _ = tasks.join_next() => {}
        }
    };
    let has_task_ended = daemon.until_stopped(work).await.is_some();
    tasks.shutdown().await;
    if elector.is_leader() {
        install::finalizers::release_if_operator_is_removed(&cluster).await;
    }
    elector.resign("stopping").await;
    if has_task_ended {
        return Err("a component stopped unexpectedly; restart the operator, and report this with the log above".into());
    }
    Ok(ExitCode::SUCCESS)
}

/// Checks flags that are meant for the operator, so that a mistake does not first show in a crashing pod.
pub fn check_flags(flags: &[String]) -> Result<(), Error> {
    #[derive(Parser)]
    #[command(name = "moorline operator", no_binary_name = true, args_override_self = true)]
    struct Flags {
        #[command(flatten)]
        operator: OperatorArgs,
    }
    let parsed = Flags::try_parse_from(flags).map_err(|error| {
        let cause = error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
        format!("{cause}; `moorline operator --help` lists the operator's flags")
    })?;
    Ok(parsed.operator.settings.checked().map(drop)?)
}
