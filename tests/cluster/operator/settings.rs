//! How the operator's flags and the MoorlineConfig combine.

use serde_json::json;
use support::{
    cluster::{API, Cluster, condition, text},
    operator::Operator,
};

const CONFIG: &str = "/apis/moorline.dev/v1alpha1/moorlineconfigs/default";

#[test]
fn the_last_valid_config_overrides_the_flags() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &["--vni=7", "--dns-zone=flag.example"]);
    let effective = |ready| cluster.wait_for_condition(CONFIG, "Ready", ready)["status"]["effective"].take();
    let from_flags = effective("True");
    assert_eq!((&from_flags["network"]["vni"], &from_flags["network"]["port"]), (&json!(7), &json!(8472)));
    assert_eq!(from_flags["dns"]["ownerID"], cluster.get("/api/v1/namespaces/kube-system")["metadata"]["uid"]);

    cluster.patch(CONFIG, &json!({"spec": {"dns": {"zone": "Live.Example."}}}));
    let overridden = effective("True");
    assert_eq!((&overridden["dns"]["zone"], &overridden["network"]["vni"]), (&json!("live.example"), &json!(7)));

    cluster.patch(CONFIG, &json!({"spec": {"dns": {"zone": "two..dots"}}}));
    assert_eq!(effective("False/Invalid"), overridden);
    assert!(text(&condition(&cluster.get(CONFIG), "Ready")["message"]).contains("two..dots"));

    operator.relaunch();
    cluster.patch(CONFIG, &json!({"spec": {"network": {"vni": 8}}}));
    assert_eq!(effective("False/Invalid"), overridden);

    cluster.delete(CONFIG);
    assert_eq!(effective("True"), from_flags);
}

#[test]
fn a_flag_that_the_schema_refuses_shows_in_ready() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &["--agent-resources={limits: {memory: 64MB}}"]);
    let config = cluster.wait_for_condition(CONFIG, "Ready", "False/Invalid");
    assert!(text(&condition(&config, "Ready")["message"]).contains("resources.limits.memory"), "{config}");
}

#[test]
fn a_setting_that_would_cut_every_node_is_refused() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &["--controllers=subnet"]);
    cluster.add_node("a", "192.0.2.1", &json!({"spec": {"podCIDRs": ["10.80.0.0/24", "fd00:80::/64"]}}));
    let lease = cluster.wait_for_condition(&format!("{API}/subnetleases/a"), "Ready", "True");
    let before = cluster.wait_for_condition(CONFIG, "Ready", "True");
    for network in [json!({"mtu": 1300}), json!({"mtu": null, "clusterCIDRs": ["10.81.0.0/16"]})] {
        cluster.patch(CONFIG, &json!({"spec": {"network": network}}));
        let refused = cluster.wait_for_condition(CONFIG, "Ready", "False/WouldCutNodes");
        assert_eq!(refused["status"]["effective"], before["status"]["effective"]);
    }
    cluster.settled_writes();
    assert_eq!(cluster.get(&format!("{API}/subnetleases/a")), lease);

    cluster.add_node("b", "192.0.2.2", &json!({"spec": {"podCIDR": "10.81.0.0/24"}}));
    cluster.wait_for_condition(CONFIG, "Ready", "True");
    cluster.wait_for_condition(&format!("{API}/subnetleases/a"), "Ready", "False/OutOfRange");
}

#[test]
fn a_setting_with_no_effect_shows_in_ready() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &["--controllers=subnet"]);
    let report = json!({"version": 1, "interfaces": [{"name": "eth0", "mtu": 1500, "uplink": true}]}).to_string();
    cluster.add_node("a", "192.0.2.1", &json!({"metadata": {"annotations": {"moorline.dev/agent-report": report}}}));
    cluster.wait_for_condition(CONFIG, "Ready", "True");
    cluster.patch(CONFIG, &json!({"spec": {"network": {"mtu": 9000}}}));
    let config = cluster.wait_for_condition(CONFIG, "Ready", "False/NoEffect");
    assert!(text(&condition(&config, "Ready")["message"]).contains("none has more than 1500"), "{config}");
}
