//! A cluster in a lab, with its operator, to which tests add nodes.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, condition, text},
    operator::Operator,
    programs, wait,
};

use super::{
    agent::{self, Agent, Disk},
    pod::Pod,
};
use crate::lab::{self, Lab, Machine};

pub const FLANNEL: &str = "flannel.alpha.coreos.com";

pub struct Site<'a> {
    pub lab: &'a Lab,
    pub operator: Operator,
    pub cluster: Cluster,
}

#[track_caller]
pub fn run(operator_flags: &[&str], test: impl FnOnce(Site)) {
    lab::run(|lab| {
        if agent::can_run() {
            let cluster = lab.cluster();
            let operator = Operator::start(&cluster, &[&["--controllers=subnet"], operator_flags].concat());
            test(Site { lab, operator, cluster });
        }
    });
}

pub fn ipv4(number: u8) -> Vec<String> {
    vec![format!("10.244.{number}.0/24")]
}

pub fn ipv6(number: u8) -> Vec<String> {
    vec![format!("fd00:244:0:{number}::/64")]
}

pub fn dual_stack(number: u8) -> Vec<String> {
    [ipv4(number), ipv6(number)].concat()
}

impl Site<'_> {
    /// A machine with a Node, and no agent yet.
    pub fn machine(&self, name: &str, subnets: &[String]) -> Machine {
        self.register(self.lab.machine(name), subnets)
    }

    /// Gives the machine a Node.
    pub fn register(&self, machine: Machine, subnets: &[String]) -> Machine {
        self.cluster.add_node(&machine.name, &machine.ipv4.to_string(), &json!({"spec": {"podCIDRs": subnets}}));
        machine
    }

    /// The exit code and the output of `moorline status`.
    pub fn status(&self, arguments: &[&str]) -> (i32, String) {
        let mut command = programs::moorline();
        let output =
            command.env("KUBECONFIG", &self.cluster.admin_kubeconfig).arg("status").args(arguments).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    }

    #[track_caller]
    pub fn node(&self, name: &str, subnets: &[String]) -> Agent {
        Agent::start(&self.cluster, &self.machine(name, subnets), &[])
    }

    /// Does not wait.
    pub fn launch_agent(&self, machine: &Machine) -> Agent {
        let kubeconfig = self.cluster.account_kubeconfig("moorline-agent");
        Agent::launch(machine, Disk::of(&self.cluster, machine), &kubeconfig, &[])
    }

    #[track_caller]
    pub fn pod(&self, agent: &Agent) -> Pod {
        Pod::plug_in(self.lab, &agent.machine, &agent.disk)
    }

    /// A Node with an IPv4 subnet and no machine, announced as flannel would.
    pub fn fake_peer(&self, name: &str, subnet: &str, number: u8) {
        let address = format!("192.0.2.{number}");
        self.cluster.add_node(name, &address, &json!({"spec": {"podCIDRs": [subnet]}}));
        let data = backend_data(&format!("02:aa:00:00:00:{number:02x}"));
        let annotations =
            json!({"kube-subnet-manager": "true", "backend-type": "vxlan", "public-ip": address, "backend-data": data});
        self.annotate(name, &annotations);
    }

    /// Sets or removes flannel annotations, which are named without their prefix.
    pub fn annotate(&self, node: &str, annotations: &Value) {
        let prefixed =
            annotations.as_object().unwrap().iter().map(|(key, value)| (format!("{FLANNEL}/{key}"), value.clone()));
        let patch = json!({"metadata": {"annotations": Value::Object(prefixed.collect())}});
        self.cluster.patch(&format!("/api/v1/nodes/{node}"), &patch);
    }

    /// Empty if there is none.
    pub fn annotation(&self, node: &str, key: &str) -> String {
        text(&self.cluster.get(&format!("/api/v1/nodes/{node}"))["metadata"]["annotations"][format!("{FLANNEL}/{key}")])
            .into()
    }

    pub fn configure(&self, network: &Value) {
        let metadata = json!({"annotations": {"moorline.dev/allow-disruption": "true"}});
        let patch = json!({"metadata": metadata, "spec": {"network": network}});
        wait::until_ok("the config", || {
            self.cluster.request("PATCH", &format!("{API}/moorlineconfigs/default"), &patch)
        });
    }

    /// Waits until the lease's `Connected` reads as `expected`, such as `False/AgentDown`.
    #[track_caller]
    pub fn wait_for_connected(&self, node: &str, expected: &str) {
        self.wait_for_connected_message(node, expected, "");
    }

    /// Also waits until the message contains `words`, since a message can change while the reason stays.
    #[track_caller]
    pub fn wait_for_connected_message(&self, node: &str, expected: &str, words: &str) {
        self.wait_for_condition(&format!("{API}/subnetleases/{node}"), "Connected", expected, words);
    }

    /// Waits until the Node's `NetworkUnavailable` reads as `expected`, such as `False/MoorlineIsUp`.
    #[track_caller]
    pub fn wait_for_unavailable(&self, node: &str, expected: &str) {
        self.wait_for_unavailable_message(node, expected, "");
    }

    #[track_caller]
    pub fn wait_for_unavailable_message(&self, node: &str, expected: &str, words: &str) {
        self.wait_for_condition(&format!("/api/v1/nodes/{node}"), "NetworkUnavailable", expected, words);
    }

    #[track_caller]
    fn wait_for_condition(&self, path: &str, type_: &str, expected: &str, words: &str) {
        wait::until_ok(&format!("{type_}={expected} with {words:?} on {path}"), || {
            let object = self.cluster.request("GET", path, &Value::Null).unwrap_or_default();
            let found = condition(&object, type_);
            let state = format!("{}/{}", text(&found["status"]), text(&found["reason"]));
            if state == expected && text(&found["message"]).contains(words) { Ok(()) } else { Err(found.clone()) }
        });
    }
}

/// Writes a kubeconfig that names a port on the lab's bridge where nothing listens.
pub fn kubeconfig_of_no_cluster(folder: &Path) -> PathBuf {
    let kubeconfig = json!({
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
        "clusters": [{"name": "lab", "cluster": {"server": format!("http://{}:6443", lab::IPV4)}}],
    });
    let path = folder.join("kubeconfig");
    std::fs::write(&path, kubeconfig.to_string()).unwrap();
    path
}

pub fn backend_data(mac: &str) -> String {
    format!(r#"{{"VNI":1,"VtepMAC":"{mac}"}}"#)
}

pub fn nft_table(machine: &Machine) -> String {
    machine.run("nft list table inet moorline")
}

/// The kernel gives the table a new handle each time that it is replaced.
pub fn nft_table_handle(machine: &Machine) -> u64 {
    let listing = machine.run("nft --handle list table inet moorline");
    listing.lines().next().unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

/// `Null` if there is no such device.
pub fn device(machine: &Machine, name: &str) -> Value {
    let shown = machine.try_run(&format!("ip -json -details link show {name}"));
    shown.map_or(Value::Null, |json| serde_json::from_str::<Value>(&json).unwrap()[0].clone())
}

/// The interface of the route to exactly this subnet, or nothing.
pub fn route_device(machine: &Machine, subnet: &str) -> String {
    let family = if subnet.contains(':') { 6 } else { 4 };
    let routes: Value = serde_json::from_str(&machine.run(&format!("ip -{family} -json route show {subnet}"))).unwrap();
    text(&routes[0]["dev"]).into()
}
