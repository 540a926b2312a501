//! The whole path, and what any loop must hold to.

use serde_json::json;
use support::{
    cluster::{Cluster, condition, text},
    link::State,
    operator::Operator,
    wait,
};

use super::site::*;

#[test]
fn a_node_gets_its_copy_and_serves_it_cut_off_and_after_a_restart() {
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
    assert!(reads_of(cluster, "pods") > 0);
    site.add_pod_with_secret("till", "1234");
    add_pod(cluster, "elsewhere", "cloud-1", &json!({}));
    add_service(cluster, "default", "till", &json!({}));
    add_slice(cluster, "till", &[endpoint("till", NODE, "10.80.1.5", true)]);
    add_edge_node(cluster, "shop-2");
    site.local.wait_for_names(SLICES, &["till"]);
    site.local.wait_for_names(PODS, &["till"]);
    site.wait_for_counts([2, 1, 1]);
    let sync = cluster.wait_for_condition(SHOPS, "InSync", "False/NoHubURL");
    assert_eq!(
        (&sync["status"]["lagging"][0]["name"], &condition(&sync, "Ready")["status"]),
        (&json!("shop-2"), &json!("True"))
    );
    assert_eq!(site.operator.metric(r#"edge_nodes{edgesync="shops",state="selected"}"#), 2.0);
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

#[test]
fn heartbeats_cost_nothing_a_bad_edge_sync_hurts_only_itself_and_a_deleted_nodes_set_goes() {
    let mut site = Site::start();
    site.add_pod_with_secret("till", "the code of the safe");
    site.wait_for_value(&format!("{PODS}/till"), "/spec/tolerations/0/tolerationSeconds", &json!(86_400));
    site.wait_for_counts([1, 1, 1]);
    let cluster = &site.cluster;
    let beat = || {
        let now = k8s_openapi::jiff::Timestamp::now();
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now});
        let patch = json!({"status": {"conditions": [ready]}});
        assert_eq!(site.local.write("PATCH", &format!("/api/v1/nodes/{NODE}/status"), &patch).0, 200);
    };
    let node = || site.local.get(&format!("/api/v1/nodes/{NODE}"));
    let before = (cluster.settled_writes(), node());
    (0..20).for_each(|_| beat());
    assert_eq!((cluster.settled_writes(), node()), before);

    add_unreadable_edge_sync(cluster);
    let bad = cluster.wait_for_condition(&SHOPS.replace("shops", "bad"), "Ready", "False/Invalid");
    assert!(text(&condition(&bad, "Ready")["message"]).contains("cannot be read"));
    add_service(cluster, "default", "still-served", &json!({}));
    site.local.wait_for_names(SERVICES, &["kubernetes", "still-served"]);
    cluster.kubectl("delete edgesync bad");

    assert!(site.edge.has_on_disk(&encoded("the code of the safe")));
    site.operator.process.stop();
    cluster.delete(&format!("/api/v1/nodes/{NODE}"));
    site.operator.relaunch();
    wait::until("the Secret to leave the disk", || !site.edge.has_on_disk(&encoded("the code of the safe")));
    site.wait_for_counts([0, 0, 0]);
    site.edge.set_uplink(State::Cut);
    assert_eq!(site.local.code(PODS), 503);
}
