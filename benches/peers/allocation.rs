//! 1,000 waiting nodes get a podCIDR.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use serde_json::json;
use support::{cluster::Cluster, operator::Operator, process::Process, programs};

use crate::{
    load::{self, POD_RANGE},
    measure::{Table, median, seconds},
};

const NODES: usize = 1000;
const ROUNDS: usize = 5;

/// From the allocator's start until a watch has shown the last podCIDR.
fn time<Allocator>(start: impl FnOnce(&Cluster) -> Allocator) -> Duration {
    let cluster = load::cluster();
    load::in_parallel(NODES, |number| {
        drop(cluster.add_node(&format!("node-{number}"), &load::address(number).to_string(), &json!({})))
    });
    cluster.apply(&format!("{{apiVersion: moorline.dev/v1alpha1, kind: SubnetPool, metadata: {{name: all}}, spec: {{cidrs: [{POD_RANGE}]}}}}"));
    let mut nodes = load::changes(&cluster, "/api/v1/nodes");

    let (started, _allocator) = (Instant::now(), start(&cluster));
    let mut subnets = HashSet::new();
    while subnets.len() < NODES {
        subnets.extend(nodes.next().unwrap()["spec"]["podCIDR"].as_str().map(String::from));
    }
    started.elapsed()
}

fn controller_manager(cluster: &Cluster, flags: &[&str]) -> Process {
    let mut command = programs::command("kube-controller-manager");
    command
        .args(["--controllers=nodeipam", "--allocate-node-cidrs", "--leader-elect=false", "--secure-port=0"])
        .args(flags);
    command.arg(format!("--cluster-cidr={POD_RANGE}")).arg("--kubeconfig").arg(&cluster.admin_kubeconfig);
    Process::start("kube-controller-manager", cluster.plane.folder(), &mut command)
}

pub fn run(table: &mut Table) {
    // The two take turns, so that both meet the same noise.
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(time(|cluster| Operator::launch(cluster, &cluster.account_kubeconfig("moorline-operator"), &[])));
        theirs.push(time(|cluster| controller_manager(cluster, &["--kube-api-qps=10000", "--kube-api-burst=10000"])));
        eprintln!("the rounds so far took {ours:.2?} and {theirs:.2?}");
    }
    let shipped = seconds(time(|cluster| controller_manager(cluster, &[])));
    let peer = format!("kube-controller-manager: {shipped} as shipped, {} unthrottled", seconds(median(theirs)));
    table.row("1,000 waiting nodes get a podCIDR", seconds(median(ours)), peer);
}
