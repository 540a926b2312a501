//! Thousands of sessions on one replica of the hub.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use rustix::process::{Resource, getrlimit};
use serde_json::json;
use support::{cluster::Cluster, operator::Operator};

use crate::{
    hub_client::{self, Client, settle, total},
    load::{self, EDGE},
    measure::{self, Table},
};

const SESSIONS: usize = 2000;
const MANY_SESSIONS: usize = 20_000;
const SERVICES: usize = 100;
/// The files that the hub and this process need besides one for each session.
const SPARE_FILES: usize = 200;

fn cluster_with(nodes: usize, add_node: impl Fn(&Cluster, usize) + Sync) -> Cluster {
    let cluster = load::cluster();
    load::in_parallel(SERVICES, |number| load::add_service(&cluster, number));
    load::in_parallel(nodes, |number| add_node(&cluster, number));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    cluster
}

fn start_replica(cluster: &Cluster) -> Operator {
    let operator = Operator::start(cluster, &["--controllers=edge"]);
    cluster.kubectl("wait --for=condition=Ready --timeout=5m edgesync/shops");
    operator
}

/// The time from the start of `cause` until every client is in sync once more.
fn time_until_synced(clients: &[Client], cause: impl FnOnce()) -> Duration {
    let syncs = |client: &Client| client.counters.syncs.load(Ordering::Relaxed);
    let before: Vec<_> = clients.iter().map(syncs).collect();
    let started = Instant::now();
    cause();
    measure::time_until(started, Duration::from_millis(5), || {
        clients.iter().zip(&before).all(|(client, before)| syncs(client) > *before)
    })
}

fn measure_changes(table: &mut Table, cluster: &Cluster, clients: &[Client]) {
    let change = |number| {
        let service = format!("/api/v1/namespaces/default/services/service-{number}");
        time_until_synced(clients, || drop(cluster.patch(&service, &json!({"spec": {"sessionAffinity": "ClientIP"}}))))
    };
    let median = measure::median((0..9).map(change).collect());
    table.row("a Service change reaches all; median", measure::milliseconds(median), String::new());
}

fn measure_restart(table: &mut Table, case: &str, clients: &[Client], restart: impl FnOnce()) {
    let sent =
        || [total(clients, |counters| &counters.objects), total(clients, |counters| &counters.unchanged_objects)];
    let (before, time) = (sent(), time_until_synced(clients, restart));
    let [objects, unchanged] = [0, 1].map(|index| sent()[index] - before[index]);
    let reading = format!("{}; {objects} objects sent, {unchanged} of them unchanged", measure::seconds(time));
    table.row(&format!("all are in sync again after {case}"), reading, String::new());
}

pub fn run(table: &mut Table) {
    let cluster = cluster_with(SESSIONS, |cluster, number| load::add_bulky_node(cluster, number, &json!({EDGE: ""})));
    let mut old = start_replica(&cluster);
    // The second replica is stopped until all clients have chosen the first.
    let mut new = start_replica(&cluster);
    new.process.stop();
    measure::when_still(|| old.metric("api_writes_total"));
    let idle = measure::resident_kib(&old.process);
    let clients = hub_client::start(&cluster, SESSIONS, &[old.hub, new.hub]);
    settle(&old, &clients);
    let each = (measure::resident_kib(&old.process) - idle) / SESSIONS as f64;
    table.row("One hub, 2,000 sessions, 100 Services: memory for each", format!("{each:.0} KiB"), String::new());
    measure_changes(table, &cluster, &clients);

    new.relaunch();
    new.wait_until_ready();
    measure_restart(table, "a rolling restart", &clients, || _ = old.process.stop());
    settle(&new, &clients);
    measure_restart(table, "a restart of the only replica", &clients, || new.relaunch());
}

pub fn run_large(table: &mut Table) {
    let open_files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let sessions = MANY_SESSIONS.min(open_files - SPARE_FILES);
    let cluster = cluster_with(sessions, |cluster, number| {
        let labels = json!({"metadata": {"labels": {EDGE: ""}}});
        cluster.add_node(&format!("node-{number}"), &load::address(number).to_string(), &labels);
    });
    let mut operator = start_replica(&cluster);
    let clients = hub_client::start(&cluster, sessions, &[operator.hub]);
    settle(&operator, &clients);
    let (before, idle_time) = (measure::cpu_time(&operator.process), Duration::from_secs(24));
    std::thread::sleep(idle_time);
    let share = (measure::cpu_time(&operator.process) - before).div_duration_f64(idle_time);
    table.row(
        &format!("One hub, {sessions} sessions: CPU while idle"),
        format!("{:.1}% of a core", 100.0 * share),
        String::new(),
    );
    measure_changes(table, &cluster, &clients);
    table.row("the operator's peak memory", measure::peak(&operator.process), String::new());
    measure_restart(table, "a restart of the only replica", &clients, || operator.relaunch());
}
