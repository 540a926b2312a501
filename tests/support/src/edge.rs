//! `moorline edge` as a process beside the cluster, behind links that can be cut.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    cluster::{Cluster, kubectl_with},
    link::{Link, State},
    operator::{Operator, http_get},
    ports,
    process::Process,
    programs, wait,
};

pub struct Edge {
    pub process: Process,
    pub hub_link: Link,
    pub api_link: Link,
    /// Where the local API listens.
    pub address: SocketAddr,
    pub metrics: SocketAddr,
    pub state_dir: PathBuf,
    /// What [`Self::restart`] runs.
    pub command: Command,
}

impl Edge {
    /// Starts the daemon for a node that an EdgeSync selects, and waits until the daemon has its copy.
    #[track_caller]
    pub fn start(cluster: &Cluster, operator: &Operator, node: &str) -> Self {
        Self::start_with(cluster, operator, node, &[])
    }

    #[track_caller]
    pub fn start_with(cluster: &Cluster, operator: &Operator, node: &str, flags: &[String]) -> Self {
        let edge = Self::launch_with(cluster, operator, node, flags, |server| cluster.node_kubeconfig(node, server));
        edge.wait_for_copy();
        edge
    }

    /// Waits only until the local API listens. `kubeconfig` is given the URL of the link to the API server.
    #[track_caller]
    pub fn launch(
        cluster: &Cluster,
        operator: &Operator,
        node: &str,
        kubeconfig: impl FnOnce(&str) -> PathBuf,
    ) -> Self {
        Self::launch_with(cluster, operator, node, &[], kubeconfig)
    }

    #[track_caller]
    fn launch_with(
        cluster: &Cluster,
        operator: &Operator,
        node: &str,
        flags: &[String],
        kubeconfig: impl FnOnce(&str) -> PathBuf,
    ) -> Self {
        let (hub_link, api_link) = (Link::to(operator.hub), Link::to(cluster.plane.address));
        let (address, metrics) = (ports::reserve(), ports::reserve());
        let state_dir = cluster.plane.folder().join(format!("edge-{}", address.port()));
        let node_kubeconfig = kubeconfig(&api_link.url());
        // `MOORLINE_EDGE_BINARY` runs a test with the nodes of an earlier release and the operator of this one.
        let mut command = match std::env::var_os("MOORLINE_EDGE_BINARY") {
            Some(binary) => programs::with_binary(binary.as_ref(), programs::moorline),
            None => programs::moorline(),
        };
        command.arg("edge").arg("--kubeconfig").arg(&node_kubeconfig).arg("--state-dir").arg(&state_dir).args([
            format!("--node-name={node}"),
            format!("--hub={}", hub_link.url()),
            format!("--listen={address}"),
            format!("--metrics-listen={metrics}"),
        ]);
        let process = run(command.args(flags), &state_dir);
        Self { process, hub_link, api_link, address, metrics, state_dir, command }
    }

    #[track_caller]
    pub fn wait_for_copy(&self) {
        wait::until_eq("the edge's /readyz", || http_get(self.metrics, "/readyz"), Some((200, "ok\n".into())));
    }

    /// Sets both links, as a real uplink would.
    pub fn set_uplink(&self, state: State) {
        self.hub_link.set(state);
        self.api_link.set(state);
    }

    /// Kills the daemon, as a power cut would, and starts it again on the same disk.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = run(&mut self.command, &self.state_dir);
    }

    pub fn kubelet_kubeconfig(&self) -> PathBuf {
        self.state_dir.join("kubelet.kubeconfig")
    }

    pub fn reader_kubeconfig(&self) -> PathBuf {
        self.state_dir.join("reader.kubeconfig")
    }

    /// Runs kubectl against the local API as the kubelet, with arguments that are split at spaces.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments).unwrap_or_else(|error| panic!("kubectl {arguments}: {error}"))
    }

    pub fn try_kubectl(&self, arguments: &str) -> Result<String, String> {
        kubectl_with(&self.kubelet_kubeconfig(), &arguments.split_whitespace().collect::<Vec<_>>(), "")
    }

    /// Whether any file of the store holds this text.
    pub fn has_on_disk(&self, text: &str) -> bool {
        let files = fs::read_dir(self.state_dir.join("store")).into_iter().flatten().flatten();
        files.filter_map(|file| fs::read(file.path()).ok()).any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
    }
}

#[track_caller]
fn run(command: &mut Command, state_dir: &Path) -> Process {
    let process = Process::start("edge", state_dir.parent().unwrap(), command);
    process.wait_for_log("serving the local API");
    process
}
