//! 1,000 waiting nodes get a podCIDR.

use std::{collections::HashSet, time::Instant};

use futures::{AsyncBufReadExt, TryStreamExt};
use serde_json::{Value, json};
use support::{
    TOKIO,
    cluster::{Cluster, client_for, text},
    operator::Operator,
    process::Process,
    programs,
};

use crate::{
    load::{self, POD_RANGE},
    measure::{Table, seconds},
};

const NODES: usize = 1000;

/// From the allocator's start until a watch has shown the last podCIDR.
fn time<Allocator>(start: impl FnOnce(&Cluster) -> Allocator) -> String {
    let cluster = load::cluster();
    load::in_parallel(NODES, |number| {
        drop(cluster.add_node(&format!("node-{number}"), &load::address(number).to_string(), &json!({})))
    });
    cluster.apply(&format!("{{apiVersion: moorline.dev/v1alpha1, kind: SubnetPool, metadata: {{name: all}}, spec: {{cidrs: [{POD_RANGE}]}}}}"));
    let version = cluster.get("/api/v1/nodes?limit=1")["metadata"]["resourceVersion"].take();
    let watch = http::Request::get(format!("/api/v1/nodes?watch=true&resourceVersion={}", text(&version)));
    let client = client_for(&cluster.admin_kubeconfig);
    let mut lines = TOKIO.block_on(client.request_stream(watch.body(Vec::new()).unwrap())).unwrap().lines();

    let (started, _allocator) = (Instant::now(), start(&cluster));
    let mut subnets = HashSet::new();
    while subnets.len() < NODES {
        let event: Value =
            serde_json::from_str(&TOKIO.block_on(lines.try_next()).unwrap().expect("the watch has ended")).unwrap();
        subnets.extend(event["object"]["spec"]["podCIDR"].as_str().map(String::from));
    }
    seconds(started.elapsed())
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
    let moorline = time(|cluster| Operator::launch(cluster, &cluster.account_kubeconfig("moorline-operator"), &[]));
    let shipped = time(|cluster| controller_manager(cluster, &[]));
    let unthrottled = time(|cluster| controller_manager(cluster, &["--kube-api-qps=10000", "--kube-api-burst=10000"]));
    let peer = format!("kube-controller-manager: {shipped} as shipped, {unthrottled} unthrottled");
    table.row("1,000 waiting nodes get a podCIDR", moorline, peer);
}
