use serde_json::json;
use support::{
    cluster::{API, Cluster},
    operator::Operator,
    wait,
};

#[test]
fn a_settled_cluster_causes_no_write_under_heartbeats_forced_passes_and_a_restart() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    let watched = cluster.requests_by(":moorline-operator");
    assert!(watched.iter().any(|request| request.contains("/api/v1/nodes?")));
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

    let (passes, heard) = (operator.metric("reconciles_total"), operator.metric(r#"watch_events_total{kind="Node"}"#));
    for (name, ..) in nodes.iter().cycle().take(40) {
        cluster.report_node(name, "True");
    }
    wait::until_eq("the heartbeats heard", || operator.metric(r#"watch_events_total{kind="Node"}"#), heard + 40.0);
    assert_eq!(cluster.settled_writes(), settled);
    assert_eq!(operator.metric("reconciles_total"), passes, "a heartbeat woke a loop");

    cluster.kubectl("annotate moorline --all --all-namespaces example.com/poke=1");
    wait::until("a pass over each object", || operator.metric("reconciles_total") >= passes + 7.0);
    assert_eq!(cluster.settled_writes(), settled);

    operator.relaunch();
    operator.wait_until_ready();
    assert_eq!(cluster.settled_writes(), settled);
    assert_eq!(operator.metric(r#"api_lists_total{kind="Node"}"#), 1.0, "the thirds do not share one watch");
}
