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
    /// The form of log lines; RUST_LOG sets their level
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
    /// Close `health`'s first gate before this, or `/readyz` passes for a moment.
    pub fn start(args: &DaemonArgs, health: &Health, default_probes: Option<ListenAddress>) -> Result<Self, Error> {
        start_logging(args.log_format);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
        // Runtimes allow as few as 1,024 open files by default, and the hub needs one per node.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let metrics = Metrics::default();
        let (terminate, interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let listener = args.metrics_listen.or(default_probes).map(|address| address.tcp("--metrics-listen"));
        let serve =
            |listener| AbortOnDropHandle::new(tokio::spawn(probes::serve(listener, health.clone(), metrics.clone())));
        let probes = listener.transpose()?.map(serve);
        Ok(Self { metrics, terminate, interrupt, _probes: probes })
    }

    /// Runs `work` until it ends, or until SIGTERM or SIGINT, which drops it and gives `None`.
    pub async fn until_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = work => return Some(outcome),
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
    // Libraries log requests and bodies, so no level lets them through.
    let ours = filter_fn(|line| line.target().starts_with("moorline"));
    let _ = tracing_subscriber::registry().with(level).with(lines.with_filter(ours)).try_init();
}
