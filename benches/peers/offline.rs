//! What the kubelet's reports cost an edge node that has rebooted with its uplink down.

use std::time::Duration;

use serde_json::json;
use support::{edge::Edge, link::State, operator::Operator, wait};

use crate::{
    load::{self, EDGE},
    measure::{self, Table},
};

/// The mean CPU time of the edge process for one pod's status.
fn cost_of_a_status(pods: usize, services: usize) -> Duration {
    let cluster = load::cluster();
    load::in_parallel(services, |number| load::add_service(&cluster, number));
    cluster.add_node("shop", "192.0.2.1", &json!({"metadata": {"labels": {EDGE: ""}}}));
    load::in_parallel(pods, |number| {
        let metadata = json!({"name": format!("pod-{number}"), "labels": {"app": format!("service-{number}")}});
        let spec = json!({"nodeName": "shop", "containers": [{"name": "main", "image": "example.com/app"}]});
        cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": metadata, "spec": spec}));
    });
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    let operator = Operator::start(&cluster, &["--controllers=edge"]);
    let mut edge = Edge::start(&cluster, &operator, "shop");
    wait::until_eq("the pods", || edge.kubectl("get pods -o name").lines().count(), pods);
    edge.set_uplink(State::Cut);
    edge.restart();

    let report = |number: usize| {
        let address = format!("10.80.1.{}", number + 2);
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let status = json!({"status": {"podIP": address, "podIPs": [{"ip": address}], "conditions": ready}});
        edge.kubectl(&format!("patch pod pod-{number} --subresource=status -p {status}"));
    };
    // The first call waits until the node knows that it is offline.
    report(0);
    let before = measure::cpu_time(&edge.process);
    (1..pods).for_each(report);
    let cost = measure::cpu_time(&edge.process).saturating_sub(before) / u32::try_from(pods - 1).unwrap();
    let last = format!("get endpointslices -l kubernetes.io/service-name=service-{} -o json", pods - 1);
    assert!(edge.kubectl(&last).contains(&format!("10.80.1.{}", pods + 1)), "the endpoints follow the reports");
    cost
}

pub fn run(table: &mut Table) {
    for (pods, services) in [(11, 200), (110, 2000)] {
        let what = format!("Offline, with {pods} pods and {services} Services: CPU for one pod's status");
        table.row(&what, measure::milliseconds(cost_of_a_status(pods, services)), String::new());
    }
}
