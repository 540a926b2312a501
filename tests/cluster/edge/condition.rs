//! The condition `MoorlineEdgeSynced` on each edge Node.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, condition, items, text},
    edge::Edge,
    link::State,
    operator::Operator,
    wait,
};

use super::site::*;

/// Waits for the writes to settle first, since the audit log records a write only after it has become visible.
#[track_caller]
fn node_writes(cluster: &Cluster) -> usize {
    cluster.settled_writes().iter().filter(|write| write.contains("/nodes/")).count()
}

#[test]
fn each_cause_has_its_reason_via_a_standby() {
    let site = Site::start();
    let (cluster, standby) = (&site.cluster, Operator::start(&site.cluster, EDGE_ONLY));
    let [mut stopped, mut killed, silent] = ["stopped", "killed", "silent"].map(|node| {
        add_edge_node(cluster, node);
        let edge = Edge::start(cluster, &standby, node);
        wait_for_synced(cluster, node, "True/InSync");
        edge
    });
    silent.set_uplink(State::Silent);
    assert!(stopped.process.stop().success());
    killed.process.kill();
    add_edge_node(cluster, "never");
    cluster.add_node("unlabelled", "192.0.2.9", &json!({}));
    let _refused =
        Edge::launch(cluster, &standby, "unlabelled", |server| cluster.node_kubeconfig("unlabelled", server));

    for (node, reason) in [
        ("never", "NeverConnected"),
        ("unlabelled", "Refused"),
        ("stopped", "DaemonStopped"),
        ("killed", "ConnectionClosed"),
        ("silent", "LinkLost"),
    ] {
        wait_for_synced(cluster, node, &format!("False/{reason}"));
        wait::until("the Event", || cluster.events(node).contains(&format!("Warning/{reason}")));
        let series = format!(r#"edge_node_out_of_sync{{node="{node}",reason="{reason}"}}"#);
        wait::until_eq(&series, || site.operator.metric(&series), 1.0);
    }
    assert_eq!(standby.metric("edge_node_out_of_sync"), 0.0);

    stopped.restart();
    wait_for_synced(cluster, "stopped", "True/InSync");
    wait::until("the Event", || cluster.events("stopped").contains(&"Normal/InSync".into()));
    wait::until_eq("the gauges", || site.operator.metric("edge_node_out_of_sync"), 4.0);
}

#[test]
fn transition_times_survive_a_restart() {
    let mut site = Site::start();
    wait_for_synced(&site.cluster, NODE, "True/InSync");
    (100..400).for_each(|number| add_edge_node(&site.cluster, &format!("down-{number}")));
    wait::until_eq("the gauges", || site.operator.metric("edge_node_out_of_sync"), 300.0);
    let conditions = |cluster: &Cluster| -> Vec<Value> {
        cluster.list("/api/v1/nodes").iter().map(|node| condition(node, EDGE_SYNCED).clone()).collect()
    };
    let count = |reason: &str| conditions(&site.cluster).iter().filter(|found| found["reason"] == reason).count();
    wait::until_eq("the conditions", || (count("NeverConnected"), count("InSync")), (300, 1));
    site.wait_for_counts([301, 1, 1]);
    let table = site.cluster.kubectl("get edgesync shops -o wide");
    assert!(table.contains("False") && table.contains("300 of 301 nodes are not current"), "{table}");

    let writes = node_writes(&site.cluster);
    let before = conditions(&site.cluster);
    site.operator.relaunch();
    site.operator.wait_until_ready();
    wait::until_eq("the gauges", || site.operator.metric("edge_node_out_of_sync"), 300.0);
    site.add_pod_with_secret("till", "1234");
    site.local.wait_for_names(PODS, &["till"]);
    assert_eq!((node_writes(&site.cluster), conditions(&site.cluster)), (writes, before.clone()));

    // A node that enters the list later is given the time at which it went down.
    site.cluster.delete("/api/v1/nodes/down-100");
    let entry = wait::until_ok("the next node to be listed", || {
        let sync = site.cluster.get(SHOPS);
        items(&sync["status"]["lagging"]).find(|lagging| lagging["name"] == "down-132").cloned().ok_or(())
    });
    assert_eq!(text(&entry["since"]), text(&before[32]["lastTransitionTime"]));
}

#[test]
fn the_condition_outlasts_other_writers() {
    let site = Site::start();
    let before = wait_for_synced(&site.cluster, NODE, "True/InSync");
    let (path, writes) = (format!("/api/v1/nodes/{NODE}/status"), node_writes(&site.cluster));
    let ready = json!({"type": "Ready", "status": "False"});
    let patch = json!({"status": {"$setElementOrder/conditions": [{"type": "Ready"}], "conditions": [ready]}});
    let (code, node) = site.local.write("PATCH", &path, &patch);
    assert_eq!((code, condition(&node, EDGE_SYNCED), node_writes(&site.cluster)), (200, &before, writes));

    site.cluster.patch(&path, &json!({"status": {"conditions": [ready]}}));
    assert_eq!(wait_for_synced(&site.cluster, NODE, "True/InSync")["lastTransitionTime"], before["lastTransitionTime"]);
}

#[test]
fn deselection_removes_the_condition() {
    let site = Site::start();
    let cluster = &site.cluster;
    add_edge_node(cluster, "down");
    wait_for_synced(cluster, NODE, "True/InSync");
    wait_for_synced(cluster, "down", "False/NeverConnected");
    wait::until_eq("the gauges", || site.operator.metric("edge_node_out_of_sync"), 1.0);
    cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}-"));
    wait_for_synced(cluster, NODE, "/");
    cluster.kubectl("delete edgesync shops");
    cluster.settled_writes();
    for node in cluster.list("/api/v1/nodes") {
        assert_eq!(*condition(&node, EDGE_SYNCED), Value::Null);
    }
    assert_eq!(site.operator.metric("edge_node_out_of_sync"), 0.0);
}
