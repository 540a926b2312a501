//! `moorline operator` as a process beside the cluster.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use super::{cluster::Cluster, ports, process::Process, programs, wait};

pub struct Operator {
    pub process: Process,
    pub metrics: SocketAddr,
    pub dns: SocketAddr,
    pub hub: SocketAddr,
    /// What [`Self::relaunch`] runs.
    pub command: Command,
    folder: PathBuf,
}

impl Operator {
    /// Starts an operator under the shipped service account, and waits until it is ready.
    #[track_caller]
    pub fn start(cluster: &Cluster, flags: &[&str]) -> Self {
        let operator = Self::launch(cluster, &cluster.account_kubeconfig("moorline-operator"), flags);
        operator.wait_until_ready();
        operator
    }

    /// Does not wait for readiness. The operator listens on the same IP address as the API server.
    pub fn launch(cluster: &Cluster, kubeconfig: &Path, flags: &[&str]) -> Self {
        let [metrics, dns, hub] =
            [(); 3].map(|()| SocketAddr::new(cluster.plane.address.ip(), ports::reserve().port()));
        let mut command = programs::moorline();
        command.arg("operator").arg("--kubeconfig").arg(kubeconfig).args(flags).args([
            format!("--metrics-listen={metrics}"),
            format!("--dns-listen={dns}"),
            format!("--hub-listen={hub}"),
        ]);
        let folder = cluster.plane.folder().to_owned();
        Self { process: Process::start("operator", &folder, &mut command), metrics, dns, hub, command, folder }
    }

    /// Stops the operator cleanly if it is running, and starts it again on the same ports. Does not wait for readiness.
    pub fn relaunch(&mut self) {
        self.process.stop();
        self.process = Process::start("operator", &self.folder, &mut self.command);
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait::until_eq("the operator's /readyz", || http_get(self.metrics, "/readyz"), Some((200, "ok\n".into())));
    }

    /// See [`metric`].
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        metric(self.metrics, series)
    }
}

/// Labelled metrics that `/metrics` leaves out until they have a sample, and that tests read before then. A test checks
/// that the product still registers each of them.
pub const ABSENT_UNTIL_SAMPLED: &[&str] = &[
    "api_lists_total",
    "api_writes_total",
    "dns_bindings_failed",
    "dns_provider_up",
    "dns_queries_total",
    "edge_node_out_of_sync",
    "node_unconnected",
    "reconciles_total",
    "watch_events_total",
];

/// Sums the samples of `moorline_<series>`, where `series` is a metric's name and optionally the start of its labels.
///
/// Waits for the metric to appear, and fails if it does not, so that a renamed metric never reads as 0.
#[track_caller]
pub fn metric(server: SocketAddr, series: &str) -> f64 {
    wait::until_ok(&format!("the metric {series}"), || {
        let (_, page) = http_get(server, "/metrics").ok_or("no answer from /metrics")?;
        sum_of_samples(&page, series)
    })
}

/// Fails if the page lacks the metric, or one of the labels that `series` names. A missing label value counts as 0.
pub fn sum_of_samples(page: &str, series: &str) -> Result<f64, String> {
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let is_sample = |line: &&str| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' ']));
    let samples: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("moorline_")).filter(is_sample).collect();
    let Some(first) = samples.first() else {
        return if ABSENT_UNTIL_SAMPLED.contains(&name) { Ok(0.0) } else { Err(format!("there is no metric {name}")) };
    };
    for (label, _) in labels.split(',').filter_map(|pair| pair.split_once('=')) {
        if !first.contains(&format!("{{{label}=")) && !first.contains(&format!(",{label}=")) {
            return Err(format!("there is no label {label} in {first}"));
        }
    }
    let selected = samples.iter().filter(|sample| sample.starts_with(series));
    Ok(selected.map(|sample| sample.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum())
}

/// The response's status code and body, or `None` if there is no response.
pub fn http_get(server: SocketAddr, path: &str) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect(server).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(30))).ok()?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}
