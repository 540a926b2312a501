//! What the long-running commands share: logs, probes and signals.

use std::io::IsTerminal;

use clap::{Args, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::task::AbortOnDropHandle;
use tracing_subscriber::{EnvFilter, Layer, filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

use super::Error;
use crate::daemon::{health::Health, listen::ListenAddress, metrics::Metrics, probes};

#[derive(Args)]
pub struct DaemonArgs {
    /// The format of log lines; RUST_LOG sets their level
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    log_format: LogFormat,
    /// Where to serve /metrics, /healthz and /readyz [default: :10480 for the operator, else off]
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<ListenAddress>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub struct Daemon {
    pub metrics: Metrics,
    terminate: Signal,
    interrupt: Signal,
    _probes: Option<AbortOnDropHandle<()>>,
}

impl Daemon {
    /// Register a readiness check with `health` before calling this, or `/readyz` will pass for a moment.
    pub fn start(args: &DaemonArgs, health: &Health, default_probes: Option<ListenAddress>) -> Result<Self, Error> {
        start_logging(args.log_format);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
        // Container runtimes allow as few as 1,024 open files by default, and the hub needs a socket for each node.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let metrics = Metrics::default();
        let (terminate, interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut probes = None;
        if let Some(address) = args.metrics_listen.or(default_probes) {
            let server = probes::serve(address.tcp("--metrics-listen")?, health.clone(), metrics.clone());
            probes = Some(AbortOnDropHandle::new(tokio::spawn(server)));
        }
        Ok(Self { metrics, terminate, interrupt, _probes: probes })
    }

    /// Runs `work` to its end. On SIGTERM or SIGINT, drops `work` and returns `None`.
    pub async fn until_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            output = work => return Some(output),
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
        tracing::info!("stopping");
        None
    }
}

fn start_logging(format: LogFormat) {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let level = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into()).from_env_lossy();
    // Libraries log requests and their bodies, which may hold Secrets. So their lines are dropped at every level.
    let ours = filter_fn(|line| line.target().starts_with("moorline"));
    let _ = tracing_subscriber::registry().with(level).with(lines.with_filter(ours)).try_init();
}
