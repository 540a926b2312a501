//! A node's copy from end to end: how it arrives, what leaves it alone, and when it is dropped.

use serde_json::json;
use support::{
    cluster::{Cluster, condition, text},
    link::State,
    operator::Operator,
    wait,
};

use super::site::*;

#[test]
fn a_node_serves_its_copy_offline() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, EDGE_ONLY);
    cluster.settled_writes();
    let reads_of = |cluster: &Cluster, plural: &str| {
        let is_read = |request: &&String| !request.starts_with("create") && request.contains(&format!("/{plural}?"));
        cluster.requests_by(":moorline-operator").iter().filter(is_read).count()
    };
    assert_eq!((reads_of(&cluster, "pods"), reads_of(&cluster, "secrets")), (0, 0));

    let mut site = Site::on(cluster, operator);
    let cluster = &site.cluster;
    wait::until("the operator to read pods", || reads_of(cluster, "pods") > 0);
    site.add_pod_with_secret("till", "1234");
    add_pod(cluster, "elsewhere", "cloud-1", &json!({}));
    add_service(cluster, "default", "till", &json!({}));
    add_slice(cluster, "till", &[endpoint("till", NODE, "10.80.1.5", true)]);
    add_edge_node(cluster, "shop-2");
    site.local.wait_for_names(SLICES, &["till"]);
    site.local.wait_for_names(PODS, &["till"]);
    site.wait_for_counts([2, 1, 1]);
    let lagging_and_ready = || {
        let sync = cluster.wait_for_condition(SHOPS, "InSync", "False/NoHubURL");
        json!([sync["status"]["lagging"][0]["name"], condition(&sync, "Ready")["status"]])
    };
    wait::until_eq("the lagging node, and Ready", lagging_and_ready, json!(["shop-2", "True"]));
    let selected = || site.operator.metric(r#"edge_nodes{edgesync="shops",state="selected"}"#);
    wait::until_eq("the gauge of selected nodes", selected, 2.0);
    assert_eq!(site.operator.metric("hub_sessions"), 1.0);

    site.edge.set_uplink(State::Cut);
    for _before_and_after_a_restart in 0..2 {
        let listing = site.edge.kubectl("get pods,svc,endpointslices,secrets,nodes -A -o wide");
        for expected in ["pod/till", "Pending", "service/kubernetes", "80/TCP", "10.80.1.5", "Opaque", "node/shop-1"] {
            assert!(listing.contains(expected), "{expected} is not in\n{listing}");
        }
        assert_eq!(site.edge.kubectl("get secret till -o jsonpath={.data.key}"), encoded("1234"));
        site.edge.restart();
    }
    site.wait_for_counts([2, 0, 0]);
    site.edge.set_uplink(State::Up);
    site.wait_for_counts([2, 1, 1]);
}

/// A site with one pod, after the operator has made all its writes.
fn settled_site() -> Site {
    let site = Site::start();
    site.add_pod_with_secret("till", "the code of the safe");
    site.wait_for_value(&format!("{PODS}/till"), "/spec/tolerations/0/tolerationSeconds", &json!(86_400));
    site.wait_for_counts([1, 1, 1]);
    wait_for_synced(&site.cluster, NODE, "True/InSync");
    site.cluster.settled_writes();
    site
}

#[test]
fn heartbeats_cause_no_write() {
    let site = settled_site();
    let cluster = &site.cluster;
    let beat = || {
        let now = k8s_openapi::jiff::Timestamp::now();
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now});
        let patch = json!({"status": {"conditions": [ready]}});
        assert_eq!(site.local.write("PATCH", &format!("/api/v1/nodes/{NODE}/status"), &patch).0, 200);
    };
    let node = || site.local.get(&format!("/api/v1/nodes/{NODE}"));
    let before = (cluster.operator_writes(), node());
    (0..20).for_each(|_| beat());
    assert_eq!((cluster.settled_writes(), node()), before);
}

#[test]
fn an_unreadable_edge_sync_hurts_only_itself() {
    let site = settled_site();
    let cluster = &site.cluster;
    add_unreadable_edge_sync(cluster);
    let bad = cluster.wait_for_condition(&SHOPS.replace("shops", "bad"), "Ready", "False/Invalid");
    assert!(text(&condition(&bad, "Ready")["message"]).contains("cannot be read"));
    add_service(cluster, "default", "still-served", &json!({}));
    site.local.wait_for_names(SERVICES, &["kubernetes", "still-served"]);
    cluster.kubectl("delete edgesync bad");
    assert!(site.edge.has_on_disk(&encoded("the code of the safe")));
}

#[test]
fn a_deleted_node_drops_its_copy() {
    let mut site = settled_site();
    assert!(site.edge.has_on_disk(&encoded("the code of the safe")));
    site.operator.process.stop();
    site.cluster.delete(&format!("/api/v1/nodes/{NODE}"));
    site.operator.relaunch();
    wait::until("the Secret to leave the disk", || !site.edge.has_on_disk(&encoded("the code of the safe")));
    site.wait_for_counts([0, 0, 0]);
    site.edge.set_uplink(State::Cut);
    assert_eq!(site.local.code(PODS), 503);
}
