//! The present agent, on the disk that a released agent left.

use std::fs;

use serde_json::{Value, json};
use support::{
    cluster::text,
    operator::Operator,
    recording::{NODE, compare, outputs, releases},
    wait,
};

use crate::{
    lab::{self, Machine},
    network::{
        agent::{self, Agent, Disk},
        site,
    },
};

/// The tunnels with their addresses, and the entries that lead to the peers.
pub fn kernel_state(machine: &Machine) -> Vec<String> {
    let shown = |line: &str| serde_json::from_str::<Vec<Value>>(&machine.run(line)).unwrap_or_default();
    let mut lines = Vec::new();
    for link in shown("ip -json -details address show type vxlan").iter().filter(|link| link["ifname"].is_string()) {
        let (name, vxlan) = (text(&link["ifname"]), &link["linkinfo"]["info_data"]);
        let (mac, mtu) = (text(&link["address"]), &link["mtu"]);
        lines.push(format!("{name} link {mac} mtu {mtu} vni {} port {}", vxlan["id"], vxlan["port"]));
        let addresses = link["addr_info"].as_array().unwrap().iter().filter(|address| address["scope"] == "global");
        lines.extend(addresses.map(|address| format!("{name} address {}", text(&address["local"]))));
        for (word, command, fields) in [
            ("route", "ip -4 -json route show proto 77", ["dst", "gateway"]),
            ("route", "ip -6 -json route show proto 77", ["dst", "gateway"]),
            ("neighbour", "ip -json neighbour show nud permanent", ["dst", "lladdr"]),
            ("forward", "bridge -json fdb show", ["mac", "dst"]),
        ] {
            for entry in shown(&format!("{command} dev {name}")) {
                lines.push(format!("{name} {word} {}", fields.map(|field| text(&entry[field])).join(" ")));
            }
        }
    }
    lines.sort();
    lines
}

#[test]
fn released_state_restores_the_same_network() {
    lab::run(|lab| {
        if !agent::can_run() {
            return;
        }
        let machine = lab.machine(NODE);
        for release in releases() {
            let folder = tempfile::tempdir().unwrap();
            let (disk, kubeconfig) = (Disk::at(folder.path()), site::kubeconfig_of_no_cluster(folder.path()));
            release.restore_folder("agent/state", &disk.state_dir);

            let agent = Agent::launch(&machine, disk, &kubeconfig, &[]);
            agent.wait_until_ready();
            let recorded = release.text("agent/kernel.txt");
            wait::until_eq("the kernel's state", || kernel_state(&machine), recorded.lines().collect::<Vec<_>>());
            assert_eq!(fs::read_to_string(&agent.disk.subnet_file).unwrap(), release.text("agent/subnet.env"));
            let list = serde_json::from_slice(&fs::read(agent.disk.cni_list()).unwrap()).unwrap();
            release.assert_unbroken(&compare::lost("the CNI list", &release.json("agent/cni.conflist"), &list));
            machine.reboot();
        }
    });
}

#[test]
fn the_agent_keeps_its_released_metrics() {
    lab::run(|lab| {
        if !agent::can_run() {
            return;
        }
        let (cluster, machine) = (lab.cluster(), lab.machine(NODE));
        let _operator = Operator::start(&cluster, &["--controllers=subnet"]);
        cluster.add_node(NODE, &machine.ipv4.to_string(), &json!({"spec": {"podCIDRs": ["10.80.0.0/24"]}}));
        let _agent = Agent::start(&cluster, &machine, &[]);
        for release in releases() {
            machine.enter(|| outputs::wait_for_released_metrics(&release, "agent", agent::METRICS));
        }
    });
}
