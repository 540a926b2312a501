//! `moorline agent` on a lab machine, with the two capabilities that its pod has.

use std::{
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    path::{Path, PathBuf},
    process::Command,
};

use support::{
    cluster::Cluster,
    operator::{http_get, metric},
    process::Process,
    programs, wait,
};

use crate::lab::Machine;

/// Where each agent serves its metrics, on its machine's own loopback.
pub const METRICS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 10490));
pub const CAPABILITIES: &str = "--bounding-set=-all,+net_admin,+net_raw";

/// For `if !agent::can_run() { return; }`.
#[track_caller]
pub fn can_run() -> bool {
    programs::needs(&["nft", "iptables", "cnitool"])
}

/// Where a machine keeps what a real one has in /etc, /opt, /run and /var.
#[derive(Clone)]
pub struct Disk {
    pub root: PathBuf,
    pub state_dir: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dir: PathBuf,
    pub subnet_file: PathBuf,
}

impl Disk {
    pub fn at(root: &Path) -> Self {
        std::fs::create_dir_all(root).unwrap();
        let [state_dir, cni_conf_dir, cni_bin_dir, subnet_file] =
            ["agent", "net.d", "cni-bin", "subnet.env"].map(|name| root.join(name));
        Self { root: root.into(), state_dir, cni_conf_dir, cni_bin_dir, subnet_file }
    }

    /// In the cluster's scratch space.
    pub fn of(cluster: &Cluster, machine: &Machine) -> Self {
        Self::at(&cluster.plane.folder().join(format!("disk-{}", machine.name)))
    }

    pub fn cni_list(&self) -> PathBuf {
        self.cni_conf_dir.join("05-moorline.conflist")
    }
}

/// The agent for the Node that has the machine's name. `capabilities` is an option of setpriv.
pub fn command(machine: &Machine, disk: &Disk, kubeconfig: &Path, capabilities: &str) -> Command {
    let mut command = machine.command("setpriv");
    command.arg(capabilities).arg(programs::moorline().get_program()).arg("agent");
    command.env("NODE_NAME", &machine.name).arg(format!("--metrics-listen={METRICS}"));
    for (flag, path) in [
        ("--kubeconfig", kubeconfig),
        ("--state-dir", &disk.state_dir),
        ("--cni-conf-dir", &disk.cni_conf_dir),
        ("--cni-bin-dir", &disk.cni_bin_dir),
        ("--cni-plugin-source", &programs::cni_plugins()),
        ("--subnet-file", &disk.subnet_file),
    ] {
        command.arg(flag).arg(path);
    }
    command
}

pub struct Agent {
    pub process: Process,
    pub machine: Machine,
    pub disk: Disk,
    pub kubeconfig: PathBuf,
    /// What [`Self::relaunch`] runs.
    pub command: Command,
}

impl Agent {
    /// Starts an agent under the shipped service account, and waits until it is ready. That needs a running operator,
    /// and a Node with the machine's name that has a podCIDR or a pool.
    #[track_caller]
    pub fn start(cluster: &Cluster, machine: &Machine, flags: &[&str]) -> Self {
        let kubeconfig = cluster.account_kubeconfig("moorline-agent");
        let agent = Self::launch(machine, Disk::of(cluster, machine), &kubeconfig, flags);
        agent.wait_until_ready();
        agent
    }

    /// Does not wait.
    pub fn launch(machine: &Machine, disk: Disk, kubeconfig: &Path, flags: &[&str]) -> Self {
        let mut command = command(machine, &disk, kubeconfig, CAPABILITIES);
        let process = Process::start("agent", &disk.root, command.args(flags));
        Self { process, machine: machine.clone(), disk, kubeconfig: kubeconfig.into(), command }
    }

    /// Stops the agent cleanly if it runs, and starts it again. Works after a reboot too. Does not wait.
    pub fn relaunch(&mut self) {
        self.process.stop();
        self.process = Process::start("agent", &self.disk.root, &mut self.command);
    }

    /// The status and the body of `/readyz`.
    pub fn readiness(&self) -> Option<(u16, String)> {
        self.machine.enter(|| http_get(METRICS, "/readyz"))
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait::until_eq(&format!("/readyz on {}", self.machine.name), || self.readiness(), Some((200, "ok\n".into())));
    }

    /// The sum of the series whose lines start with `moorline_<series>`.
    pub fn metric(&self, series: &str) -> f64 {
        self.machine.enter(|| metric(METRICS, series))
    }

    #[track_caller]
    pub fn wait_for_peers(&self, routed: u32, skipped: u32) {
        wait::until("the agent to listen", || self.readiness().is_some());
        let count = |state| self.metric(&format!("agent_peers{{state=\"{state}\"}}"));
        let what = format!("the routed and skipped peers of {}", self.machine.name);
        wait::until_eq(&what, || [count("routed"), count("skipped")], [routed, skipped].map(f64::from));
    }
}
