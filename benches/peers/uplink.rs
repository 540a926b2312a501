//! The bytes on an edge node's uplink, against those of a CoreDNS that watches the API server itself.

use std::fs;

use serde_json::json;
use support::{
    control_plane::Login, dns, edge::Edge, link::Link, operator::Operator, ports, process::Process, programs, wait,
};

use crate::{
    load::{self, EDGE},
    measure::{self, Table},
};

const SERVICES: usize = 1000;

pub fn run(table: &mut Table) {
    if !programs::needs(&["coredns"]) {
        return;
    }
    let cluster = load::cluster();
    load::in_parallel(SERVICES, |number| load::add_service(&cluster, number));
    cluster.add_node("shop", "192.0.2.1", &json!({"metadata": {"labels": {EDGE: ""}}}));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    let operator = Operator::start(&cluster, &[]);
    cluster.kubectl("wait --for=condition=Ready edgesync/shops");

    let (direct, server, folder) = (Link::to(cluster.plane.address), ports::reserve(), cluster.plane.folder());
    let kubeconfig = cluster
        .plane
        .kubeconfig(&direct.url(), Login::Certificate(&cluster.plane.authority.client("coredns", "system:masters")));
    let corefile = format!(
        ".:{} {{\n bind 127.0.0.1\n kubernetes cluster.local {{\n kubeconfig {} test\n }}\n}}\n",
        server.port(),
        kubeconfig.display()
    );
    fs::write(folder.join("Corefile"), corefile).unwrap();
    let start_coredns = || {
        let process = Process::start("coredns", folder, programs::command("coredns").current_dir(folder));
        wait::until("CoreDNS", || !dns::values(server, "service-1.default.svc.cluster.local", "A").is_empty());
        process
    };

    let (mut edge, coredns) = (Edge::start(&cluster, &operator, "shop"), start_coredns());
    let mut counted = [0, 0];
    let mut row = |measure, edge: &Edge| {
        let carried = measure::when_still(|| {
            [edge.hub_link.bytes_carried() + edge.api_link.bytes_carried(), direct.bytes_carried()]
        });
        table.row(
            measure,
            measure::kib(carried[0] - counted[0]),
            format!("CoreDNS: {}", measure::kib(carried[1] - counted[1])),
        );
        counted = carried;
    };
    row("An edge node's uplink; 1,000 Services of 20 endpoints: first sync", &edge);
    for number in 0..300 {
        let slice = format!("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/service-{number}");
        cluster.patch(&slice, &json!({"endpoints": load::endpoints(number, Some(number % 20))}));
        // Apart, so that no two travel together.
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    row("300 changes of one endpoint", &edge);
    let peak_before_restart = measure::peak_kib(&edge.process);

    drop(coredns);
    edge.restart();
    edge.process.wait_for_log("in sync with the hub");
    let _coredns = start_coredns();
    row("a restart", &edge);
    // Last, since kubectl's discovery goes over the uplink.
    assert_eq!(edge.kubectl("get endpointslices -o name").lines().count(), SERVICES);
    let peak = measure::mib(measure::peak_kib(&edge.process).max(peak_before_restart));
    table.row("the edge process's peak memory", peak, String::new());
}
