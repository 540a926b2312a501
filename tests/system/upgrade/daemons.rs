//! Daemons that start as the release, and are upgraded in place.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use support::{cluster::Cluster, operator::Operator, process::Process, programs, recording::local_api::LocalApi, wait};

use crate::lab::{self, Machine};

/// A link to the binary that one daemon runs at its next start.
pub struct Binary(pub PathBuf);

impl Binary {
    pub fn new(cluster: &Cluster, daemon: &str, release: &Path) -> Self {
        let link = cluster.plane.folder().join(format!("moorline-{daemon}"));
        symlink(release, &link).unwrap();
        Self(link)
    }

    pub fn upgrade(&self) {
        fs::remove_file(&self.0).unwrap();
        symlink(programs::moorline().get_program(), &self.0).unwrap();
    }

    #[track_caller]
    pub fn assert_is_run_by(&self, process: &Process) {
        let running = fs::read_link(format!("/proc/{}/exe", process.id())).unwrap();
        assert_eq!(running, self.0.canonicalize().unwrap());
    }
}

/// `moorline edge` on a lab machine. The test reaches its local API over the bridge.
pub struct EdgeNode {
    pub process: Process,
    machine: Machine,
    /// Of the API server and the hubs.
    uplink_ports: Vec<u16>,
    state_dir: PathBuf,
    command: Command,
}

impl EdgeNode {
    pub fn start(cluster: &Cluster, machine: &Machine, binary: &Binary, hubs: &[&Operator]) -> Self {
        let state_dir = cluster.plane.folder().join(format!("edge-{}", machine.name));
        let mut command = machine.command(&binary.0);
        command.arg("edge").arg("--kubeconfig").arg(cluster.node_kubeconfig(&machine.name, &cluster.plane.url()));
        command.arg("--state-dir").arg(&state_dir).arg(format!("--listen={}:10461", machine.ipv4));
        command.args(hubs.iter().map(|operator| format!("--hub=https://{}", operator.hub)));
        let process = Process::start("edge", cluster.plane.folder(), &mut command);
        process.wait_for_log("in sync with the hub");
        let uplink_ports = hubs.iter().map(|operator| operator.hub.port()).chain([cluster.plane.address.port()]);
        Self { process, machine: machine.clone(), uplink_ports: uplink_ports.collect(), state_dir, command }
    }

    pub fn as_kubelet(&self) -> LocalApi {
        LocalApi::new(&self.state_dir.join("kubelet.kubeconfig"))
    }

    /// Returns once the local API listens again.
    pub fn relaunch(&mut self) {
        assert!(self.process.stop().success());
        self.process = Process::start("edge", self.state_dir.parent().unwrap(), &mut self.command);
        self.process.wait_for_log("serving the local API");
    }

    /// Runs `work` while the machine reaches neither the API server nor a hub. Pod traffic still flows.
    pub fn offline(&mut self, work: impl FnOnce(&mut Self)) {
        let change_rules = |node: &Self, verb: &str| {
            for port in &node.uplink_ports {
                node.machine.run(&format!("ip rule {verb} to {} ipproto tcp dport {port} unreachable", lab::IPV4));
            }
        };
        change_rules(self, "add");
        work(self);
        change_rules(self, "delete");
    }

    #[track_caller]
    pub fn wait_for(&self, path: &str, pointer: &str, expected: &Value) {
        let local = self.as_kubelet();
        let served = || local.get(path).unwrap_or_default().pointer(pointer).cloned().unwrap_or_default();
        wait::until_eq(&format!("{path} on {}", self.machine.name), served, expected.clone());
    }
}
