//! Whole shops behind NAT: real kubelets under real systemd, set up with `moorline edge enable`.

mod commands;
mod idle;
mod offline;
mod tunnel;

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    operator::Operator,
    process::Process,
    programs, wait,
};

use crate::{
    lab::Machine,
    worker::{self, BUSYBOX, Worker, kubeadm},
};

const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";

fn can_run() -> bool {
    worker::can_run() && programs::needs(&["kube-proxy", "coredns", "nft", "cnitool", "systemctl"])
}

/// Installs Moorline, and starts the controllers and an operator whose hub the nodes know.
fn start_cloud(cluster: &Cluster, operator_flags: &[&str]) -> (Operator, [Process; 2]) {
    cluster.install();
    let controllers = worker::start_controllers(cluster, &["--node-monitor-grace-period=25s"]);
    let operator = Operator::start(cluster, operator_flags);
    let config = format!("{API}/moorlineconfigs/default");
    wait::until("the MoorlineConfig", || !cluster.get(&config).is_null());
    cluster.patch(&config, &json!({"spec": {"edge": {"hubURLs": [operator.hub]}}}));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    (operator, controllers)
}

/// A node as `kubeadm join` leaves it.
fn join(cluster: &Cluster, machine: &Machine) -> Worker {
    let worker = Worker::with_systemd(cluster, machine);
    kubeadm::join(cluster, &worker);
    worker
}

/// Runs the binary under test on the node. The error has all that it printed.
fn moorline(worker: &Worker, arguments: &str) -> Result<String, String> {
    worker.try_run(&format!("{} {arguments}", programs::moorline().get_program().display()))
}

/// `spec` is merged over that of a pod whose one container runs `script`.
#[track_caller]
fn add_pod(cluster: &Cluster, name: &str, node: &str, script: &str, spec: &Value) {
    let main = json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", script], "stdin": true});
    let mut whole = json!({"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [main]});
    json_patch::merge(&mut whole, spec);
    let pod = json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": whole});
    wait::until_ok("the default account", || cluster.request("POST", "/api/v1/namespaces/default/pods", &pod));
}

fn start_agent(cluster: &Cluster, worker: &Worker) {
    let agent = format!(
        "{} agent --kubeconfig={} --cni-plugin-source={} --node-name={}",
        programs::moorline().get_program().display(),
        cluster.account_kubeconfig("moorline-agent").display(),
        programs::cni_plugins().display(),
        worker.name
    );
    worker.add_service("moorline-agent", &agent);
    worker.run("systemctl start moorline-agent");
}
