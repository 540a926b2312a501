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
    /// Starts one under the shipped service account, and waits until it is ready.
    #[track_caller]
    pub fn start(cluster: &Cluster, flags: &[&str]) -> Self {
        let operator = Self::launch(cluster, &cluster.account_kubeconfig("moorline-operator"), flags);
        operator.wait_until_ready();
        operator
    }

    /// Does not wait. It listens on the same IP address as the API server.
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

    /// Stops it cleanly if it runs, and starts it on the same ports. Does not wait.
    pub fn relaunch(&mut self) {
        self.process.stop();
        self.process = Process::start("operator", &self.folder, &mut self.command);
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait::until_eq("the operator's /readyz", || http_get(self.metrics, "/readyz"), Some((200, "ok\n".into())));
    }

    pub fn metric(&self, series: &str) -> f64 {
        metric(self.metrics, series)
    }
}

/// The sum of the series whose lines start with `moorline_<series>`.
pub fn metric(server: SocketAddr, series: &str) -> f64 {
    let (_, page) = http_get(server, "/metrics").expect("no answer from /metrics");
    let lines = page.lines().filter(|line| line.strip_prefix("moorline_").is_some_and(|rest| rest.starts_with(series)));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

/// The status and the body.
pub fn http_get(server: SocketAddr, path: &str) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect(server).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(30))).ok()?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}
