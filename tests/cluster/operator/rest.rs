//! A cluster at rest.

use serde_json::json;
use support::{
    cluster::{API, Cluster},
    operator::Operator,
    wait,
};

#[test]
fn a_settled_cluster_causes_no_write() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    // The audit log gets an entry only after the response has been sent.
    let watched = wait::until_ok("the list of nodes in the audit log", || {
        let requests = cluster.requests_by(":moorline-operator");
        if requests.iter().any(|request| request.contains("/api/v1/nodes?")) { Ok(requests) } else { Err(requests) }
    });
    let early: Vec<_> =
        watched.iter().filter(|request| request.contains("/pods") || request.contains("/api/v1/secrets")).collect();
    assert!(early.is_empty(), "watched before anything needed them: {early:?}");

    cluster.kubectl("apply -f examples/subnet-pool.yaml -f examples/subnet-pin.yaml -f examples/dns-nodes.yaml");
    let shop = json!({"metadata": {"labels": {"site-kind": "shop"}}});
    let nodes = [
        ("shop-1", shop.clone(), "True"),
        ("shop-2", shop, "True"),
        ("no-pool", json!({}), "False/NoPool"),
        ("conflict", json!({"spec": {"podCIDR": "10.80.4.0/24"}}), "False/Conflict"),
    ];
    for (name, extra, ready) in &nodes {
        cluster.add_node(name, "192.0.2.1", extra);
        cluster.wait_for_condition(&format!("{API}/subnetleases/{name}"), "Ready", ready);
    }
    let settled = cluster.settled_writes();

    let (reconciles, node_events) =
        (operator.metric("reconciles_total"), operator.metric(r#"watch_events_total{kind="Node"}"#));
    for (name, ..) in nodes.iter().cycle().take(40) {
        cluster.report_node(name, "True");
    }
    wait::until_eq("the Node events", || operator.metric(r#"watch_events_total{kind="Node"}"#), node_events + 40.0);
    assert_eq!(cluster.settled_writes(), settled);
    assert_eq!(operator.metric("reconciles_total"), reconciles, "a heartbeat woke a controller");

    cluster.kubectl("annotate moorline --all --all-namespaces example.com/poke=1");
    wait::until("a reconcile of each object", || operator.metric("reconciles_total") >= reconciles + 7.0);
    assert_eq!(cluster.settled_writes(), settled);

    operator.relaunch();
    operator.wait_until_ready();
    assert_eq!(cluster.settled_writes(), settled);
    assert_eq!(operator.metric(r#"api_lists_total{kind="Node"}"#), 1.0, "the components do not share one watch");
}
