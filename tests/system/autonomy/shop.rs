//! A real node, set up by the manual steps in docs/guides/edge.md.

use std::{fs, path::PathBuf};

use support::{cluster::Cluster, process::Process, programs, project_path};

use crate::{
    lab::Machine,
    worker::{Worker, kubeadm},
};

pub const NAME: &str = "shop";

pub struct Shop {
    services: Vec<Process>,
    pub worker: Worker,
    agent_kubeconfig: PathBuf,
    logs: PathBuf,
    pub rotates_certificates: bool,
}

/// The flags that a file in config/edge gives on the line that starts with `setting`.
fn shipped_flags(file: &str, setting: &str) -> Vec<String> {
    let unit = fs::read_to_string(project_path("config/edge").join(file)).unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix(setting)).unwrap();
    line.trim_end_matches('"').split(' ').filter(|word| word.starts_with("--")).map(String::from).collect()
}

impl Shop {
    /// Joins the cluster in the usual way, with a certificate that is due for rotation, and then switches the kubelet
    /// to the local API.
    pub fn join(cluster: &Cluster, machine: &Machine) -> Self {
        let mut worker = Worker::new(cluster, machine);
        worker.join(cluster, &[]);
        cluster.kubectl(&format!("label node {NAME} node-role.kubernetes.io/edge="));
        kubeadm::write_files(cluster, &worker);
        kubeadm::install_add_ons(cluster, &[&worker]);
        let (agent_kubeconfig, logs) = (cluster.account_kubeconfig("moorline-agent"), cluster.plane.folder().into());
        let mut shop = Self { services: Vec::new(), worker, agent_kubeconfig, logs, rotates_certificates: true };
        shop.start_services();
        shop
    }

    fn start_services(&mut self) {
        let moorline = programs::moorline().get_program().to_string_lossy().into_owned();
        let mut edge = self.worker.command(&moorline);
        edge.arg("edge").args(shipped_flags("moorline-edge.service", "ExecStart="));
        let edge = Process::start("edge", &self.logs, &mut edge);
        edge.wait_for_log("serving the local API");

        let plugins = programs::cni_plugins();
        let mut agent = self.worker.command(&moorline);
        agent.args(["agent", "--node-name", NAME, "--kubeconfig"]).arg(&self.agent_kubeconfig);
        self.services = vec![edge, Process::start("agent", &self.logs, agent.arg("--cni-plugin-source").arg(plugins))];

        let flags = shipped_flags("20-moorline-edge.conf", "Environment=\"KUBELET_KUBECONFIG_ARGS=");
        let kubeconfig = flags[0].strip_prefix("--kubeconfig=").unwrap();
        let rotation = format!("--rotate-certificates={}", self.rotates_certificates);
        self.worker.start_kubelet(kubeconfig.as_ref(), &[&flags[1], &rotation]);
    }

    /// Kills everything, clears the kernel's network state, and starts again.
    pub fn reboot(&mut self) {
        self.worker.power_off();
        self.worker.power_on();
        self.start_services();
    }

    /// Runs kubectl on the node, against the local API.
    pub fn kubectl(&self, arguments: &str) -> Result<String, String> {
        let mut kubectl = self.worker.command("kubectl");
        kubectl.args(["--kubeconfig=/var/lib/moorline/edge/kubelet.kubeconfig", "--cache-dir=/run/kubectl"]);
        crate::lab::output_of(kubectl.args(arguments.split(' ')))
    }
}
