//! What a site and the in-cluster API cost an edge node, in the smallest site and in the largest.

use std::time::{Duration, Instant};

use serde_json::json;
use support::{
    edge::Edge,
    link::State,
    operator::{Operator, metric},
    ports, wait,
};

use crate::{
    load::{self, EDGE},
    measure::{self, Table},
};

const SERVICES: usize = 1000;
const PODS_PER_NODE: usize = 30;
const CHANGES: usize = 20;

pub fn run(table: &mut Table) {
    for nodes in [2, 32] {
        measure_site(table, nodes);
    }
}

fn measure_site(table: &mut Table, nodes: usize) {
    let cluster = load::cluster();
    load::in_parallel(SERVICES, |number| load::add_service(&cluster, number));
    load::in_parallel(nodes, |node| {
        let labels = json!({EDGE: "", "node-restriction.kubernetes.io/site": "shop"});
        let spec = json!({"podCIDRs": [format!("10.80.{node}.0/24")]});
        cluster.add_node(&format!("shop-{node}"), "127.0.0.1", &json!({"metadata": {"labels": labels}, "spec": spec}));
    });
    let status = |node: usize, host: usize| {
        let (address, ready) = (format!("10.80.{node}.{host}"), json!([{"type": "Ready", "status": "True"}]));
        json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": ready}})
    };
    load::in_parallel(nodes * PODS_PER_NODE, |number| {
        let (node, pods) = (number / PODS_PER_NODE, "/api/v1/namespaces/default/pods");
        let metadata = json!({"name": format!("pod-{number}"), "labels": {"app": format!("service-{number}")}});
        let spec =
            json!({"nodeName": format!("shop-{node}"), "containers": [{"name": "main", "image": "example.com/app"}]});
        cluster.create(pods, &json!({"metadata": metadata, "spec": spec}));
        cluster.patch(&format!("{pods}/pod-{number}/status"), &status(node, 2 + number % PODS_PER_NODE));
    });
    cluster.kubectl("apply -f examples/edge-sites.yaml");
    let operator = Operator::start(&cluster, &["--controllers=edge"]);
    let start = |node| {
        let flags = ["site", "in-cluster"].map(|port| format!("--{port}-listen={}", ports::reserve()));
        Edge::start_with(&cluster, &operator, &format!("shop-{node}"), &flags)
    };
    let edges: Vec<_> = (0..nodes).map(start).collect();
    let (speaker, listener) = (&edges[0], &edges[1]);
    wait::until_eq("the links", || metric(listener.metrics, "edge_site_neighbours"), (nodes - 1) as f64);
    edges.iter().for_each(|edge| edge.set_uplink(State::Cut));

    let change = |host: usize| {
        let mut patch = status(0, host);
        patch["status"]["podIPs"].as_array_mut().unwrap().push(json!({"$patch": "replace"}));
        speaker.kubectl(&format!("patch pod pod-0 --subresource=status -p {patch}"));
        let slices = "get endpointslices -l kubernetes.io/service-name=service-0 -o json";
        let has_arrived = || listener.kubectl(slices).contains(&format!("\"10.80.0.{host}\""));
        measure::time_until(Instant::now(), Duration::from_millis(10), has_arrived)
    };
    // The first call waits until the node knows that it is offline.
    change(99);
    let before = measure::cpu_time(&listener.process);
    let delay = measure::median((100..100 + CHANGES).map(change).collect());
    let cost = measure::cpu_time(&listener.process).saturating_sub(before) / u32::try_from(CHANGES).unwrap();
    for (what, value) in [
        ("a new address reaches a neighbour", measure::milliseconds(delay)),
        ("a neighbour's CPU for that", measure::milliseconds(cost)),
        ("peak memory", measure::peak(&listener.process)),
    ] {
        table.row(&format!("A site of {nodes} nodes, offline: {what}"), value, String::new());
    }
}
