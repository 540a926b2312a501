//! The operator with all components and their options at work, in a small cluster and in one ten times as large.

use std::time::{Duration, Instant};

use serde_json::json;
use support::{cluster::Cluster, operator::Operator};

use crate::{
    load::{self, EDGE},
    measure::{self, Table},
};

const FLAGS: [&str; 4] =
    ["--backend=wireguard", "--agent-enabled", "--agent-image=example.com/moorline", "--dns-annotations=external-dns"];
/// Their times differ by a tenth or more.
const RESTARTS: usize = 5;
const EVENTS: u32 = 200;
const REST: Duration = Duration::from_secs(20);

/// Each node has ten pods. A tenth of the nodes are at the edge, in sites of five, and two fifths have a name.
fn fill(cluster: &Cluster, nodes: usize) {
    load::in_parallel(nodes, |number| {
        let in_a_site = json!({EDGE: "", "node-restriction.kubernetes.io/site": format!("shop-{}", number / 50)});
        load::add_bulky_node(cluster, number, &if number % 10 == 0 { in_a_site } else { json!({}) })
    });
    load::in_parallel(nodes * 2 / 5, |number| {
        let source =
            json!({"nodes": {"selector": {"matchLabels": {"kubernetes.io/hostname": format!("node-{number}")}}}});
        load::add_name(cluster, number, "moorline.internal", &source);
    });
    load::in_parallel(100, |number| {
        let metadata = json!({"name": format!("app-{number}")});
        cluster.create(
            "/api/v1/namespaces/default/secrets",
            &json!({"metadata": metadata, "stringData": {"key": "x".repeat(1000)}}),
        );
    });
    load::in_parallel(nodes * 10, |number| {
        let app = format!("app-{}", number % 100);
        let container = json!({"name": "main", "image": format!("registry.example.com/{app}:1"), "envFrom": [{"secretRef": {"name": app}}]});
        let spec = json!({"nodeName": format!("node-{}", number / 10), "containers": [container]});
        let metadata = json!({"name": format!("pod-{number}"), "labels": {"app": app}});
        cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": metadata, "spec": spec}));
    });
    cluster.kubectl("apply -f examples/edge-sites.yaml");
    load::add_provider(cluster, "public", json!({"zones": ["example.com"], "builtin": {}, "sources": {}}));
}

/// Writes what each node's agent would with the backend wireguard: its key, and a report of good health.
fn announce_agents(cluster: &Cluster, nodes: usize) {
    load::in_parallel(nodes, |number| {
        let address = load::address(number);
        let uplink = json!({"name": "eth0", "addresses": [address], "mtu": 1500, "uplink": true});
        let peers = json!({"reachesAny": true, "watched": true});
        let report = json!({"version": 1, "interfaces": [uplink], "peers": peers, "wireguard": "available"});
        let mut annotations = load::wireguard_announcement(&address.to_string());
        annotations["moorline.dev/agent-report"] = report.to_string().into();
        cluster.patch(&format!("/api/v1/nodes/node-{number}"), &json!({"metadata": {"annotations": annotations}}));
    });
}

fn readings(nodes: usize) -> [String; 5] {
    let cluster = load::cluster();
    fill(&cluster, nodes);
    let mut operator = Operator::start(&cluster, &FLAGS);
    let settle = |operator: &Operator| {
        load::wait_for_leases(operator, nodes);
        measure::when_still(|| operator.metric("api_writes_total"))
    };
    settle(&operator);
    announce_agents(&cluster, nodes);
    settle(&operator);
    let peak = measure::peak(&operator.process);

    let restart = |_| {
        settle(&operator);
        let started = Instant::now();
        operator.relaunch();
        operator.wait_until_ready();
        started.elapsed()
    };
    let start_up = measure::median((0..RESTARTS).map(restart).collect());
    let writes = settle(&operator);
    let before = measure::cpu_time(&operator.process);
    std::thread::sleep(REST);
    let at_rest = (measure::cpu_time(&operator.process) - before).as_secs_f64() / REST.as_secs_f64();
    let writes_at_rest = operator.metric("api_writes_total") - writes;

    let before = measure::cpu_time(&operator.process);
    for number in 0..EVENTS as usize {
        load::move_node(&cluster, number, load::address(10_000 + number));
        std::thread::sleep(Duration::from_millis(20));
    }
    settle(&operator);
    let per_event = (measure::cpu_time(&operator.process) - before) / EVENTS;
    let rest = format!("{:.2}% of a core", at_rest * 100.0);
    [
        peak,
        measure::seconds(start_up),
        rest,
        format!("{writes_at_rest}"),
        format!("{:.2} ms", per_event.as_secs_f64() * 1000.0),
    ]
}

pub fn run(table: &mut Table) {
    let measures = [
        "The operator with 5,000 bulky nodes, 2,000 bindings and 50,000 pods, 5,000 at the edge: peak memory",
        "a restart, until ready",
        "CPU at rest",
        "writes at rest",
        "CPU for one changed node address",
    ];
    for ((measure, small), large) in measures.into_iter().zip(readings(500)).zip(readings(5000)) {
        table.row(measure, large, format!("at a tenth of the size: {small}"));
    }
}
