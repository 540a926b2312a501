//! What one namespace can do to the operator's memory, and to another namespace's changes.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    dns,
    operator::Operator,
};

use crate::{
    load,
    measure::{self, Table},
};

const NODES: usize = 500;
/// The built-in server's zone, and BIND's.
const ZONES: [&str; 2] = ["moorline.internal", "example.com"];

type Input = (&'static str, fn(&Cluster));

const INPUTS: [Input; 6] = [
    ("80 bindings of 100 `{node}` names, on 500 nodes", |cluster| templates(cluster, ZONES[0])),
    ("the same in BIND", |cluster| templates(cluster, ZONES[1])),
    ("400 bindings of 256 names and 2,000 targets", names_times_targets),
    ("one binding of 50,000 names that changes 32 times a second", churn),
    ("1,000 bindings with 250 KiB of annotations and 200 KiB of selector", large_objects),
    ("2,000 bindings whose different selectors match every node", selectors),
];

fn collection(namespace: &str) -> String {
    format!("{API}/namespaces/{namespace}/dnsbindings")
}

fn named(number: usize) -> Value {
    json!({"name": format!("b{number}")})
}

fn per_node(number: usize, zone: &str) -> Value {
    let names: Vec<_> = (0..100).map(|each| format!("{{node}}.n{each}.b{number}.{zone}")).collect();
    json!({"names": names, "source": {"nodes": {}}})
}

fn templates(cluster: &Cluster, zone: &str) {
    load::in_parallel(80, |number| load::add_binding_in(cluster, "tenant", named(number), per_node(number, zone)));
}

fn names_times_targets(cluster: &Cluster) {
    let targets: Vec<_> = (0..2000).map(load::address).collect();
    for number in 0..400 {
        let names: Vec<_> = (0..256).map(|each| format!("n{each}.b{number}.{}", ZONES[0])).collect();
        load::add_binding_in(
            cluster,
            "tenant",
            named(number),
            json!({"names": names, "maxAddresses": 2000, "source": {"targets": targets}}),
        );
    }
}

fn churn(cluster: &Cluster) {
    load::add_binding_in(cluster, "tenant", named(0), per_node(0, ZONES[0]));
    let started = Instant::now();
    for number in 1..=320 {
        cluster.patch(&format!("{}/b0", collection("tenant")), &json!({"spec": per_node(number, ZONES[0])}));
        std::thread::sleep((Duration::from_secs(1) * number as u32 / 32).saturating_sub(started.elapsed()));
    }
}

fn selecting(number: usize, values: &[String]) -> Value {
    let expression = |each| json!({"key": format!("k{number}-{each}"), "operator": "NotIn", "values": values});
    let selector = json!({"matchExpressions": (0..3).map(expression).collect::<Vec<_>>()});
    json!({"names": [format!("b{number}.{}", ZONES[0])], "source": {"nodes": {"selector": selector}}})
}

pub fn large_objects(cluster: &Cluster) {
    let values: Vec<_> = (0..1024).map(|each| format!("{each:063}")).collect();
    for number in 0..1000 {
        let metadata = json!({"name": format!("b{number}"), "annotations": {"note": "x".repeat(250 << 10)}});
        load::add_binding_in(cluster, "tenant", metadata, selecting(number, &values));
    }
}

fn selectors(cluster: &Cluster) {
    load::in_parallel(2000, |number| {
        load::add_binding_in(cluster, "tenant", named(number), selecting(number, &["x".into()]))
    });
}

/// The time from the API server's answer to a change in another namespace until both servers have it.
fn probe(cluster: &Cluster, servers: [SocketAddr; 2], round: usize) -> Duration {
    let address = load::address(round).to_string();
    cluster.patch(&format!("{}/probe", collection("default")), &json!({"spec": {"source": {"targets": [address]}}}));
    let has_it = |(server, zone): (SocketAddr, &str)| dns::values(server, &format!("probe.{zone}"), "A") == [&*address];
    measure::time_until(Instant::now(), Duration::from_millis(10), || servers.into_iter().zip(ZONES).all(has_it))
}

/// Returns the operator's peak memory, and the longest wait of the other namespace.
fn withstand(input: fn(&Cluster)) -> (String, Duration) {
    let cluster = load::cluster();
    cluster.add_namespace("tenant");
    load::in_parallel(NODES, |n| {
        drop(cluster.add_node(&format!("node-{n}"), &load::address(n).to_string(), &json!({})))
    });
    let (bind, _process) = crate::dns::bind(&cluster, "");
    crate::dns::provide(&cluster, bind);
    let spec = json!({"names": ZONES.map(|zone| format!("probe.{zone}")), "source": {"targets": ["192.0.2.1"]}});
    load::add_binding(&cluster, "probe", spec);
    let operator = Operator::start(&cluster, &["--controllers=dns"]);
    probe(&cluster, [operator.dns, bind], 0);

    let is_over = AtomicBool::new(false);
    let longest = std::thread::scope(|scope| {
        let prober = scope.spawn(|| {
            let mut longest = Duration::ZERO;
            for round in (1..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                longest = longest.max(probe(&cluster, [operator.dns, bind], round));
                std::thread::sleep(Duration::from_millis(250));
            }
            longest
        });
        let loader = scope.spawn(|| {
            input(&cluster);
            let is_told =
                |binding: &Value| binding["status"]["observedGeneration"] == binding["metadata"]["generation"];
            let first = || cluster.list(&format!("{}?limit=80", collection("tenant")));
            measure::time_until(Instant::now(), Duration::from_secs(2), || first().iter().all(is_told));
        });
        let loaded = loader.join();
        is_over.store(true, Ordering::Relaxed);
        loaded.unwrap();
        prober.join().unwrap()
    });
    (measure::peak(&operator.process), longest)
}

/// `TENANT_INPUTS=1,4` picks inputs by their numbers.
pub fn run(table: &mut Table) {
    let chosen = std::env::var("TENANT_INPUTS").ok();
    for (number, (what, input)) in (1..).zip(INPUTS) {
        if chosen.as_ref().is_some_and(|chosen| !chosen.split(',').any(|each| each.trim().parse() == Ok(number))) {
            continue;
        }
        let (peak, longest) = withstand(input);
        table.row(&format!("One namespace makes {what}: the operator's peak memory"), peak, String::new());
        table.row("the longest wait of another namespace's change", measure::seconds(longest), String::new());
    }
}
