use serde_json::json;

use crate::support::{
    cluster::{Cluster, condition, text},
    operator::Operator,
};

const CONFIG: &str = "/apis/moorline.dev/v1alpha1/moorlineconfigs/default";

#[test]
fn the_config_is_laid_over_the_flags_and_a_bad_one_leaves_the_last_good_settings() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &["--vni=7", "--dns-zone=flag.example"]);
    let effective = |ready| cluster.wait_for_condition(CONFIG, "Ready", ready)["status"]["effective"].take();
    let from_flags = effective("True");
    assert_eq!((&from_flags["network"]["vni"], &from_flags["network"]["port"]), (&json!(7), &json!(8472)));
    assert_eq!(from_flags["dns"]["ownerID"], cluster.get("/api/v1/namespaces/kube-system")["metadata"]["uid"]);

    cluster.patch(CONFIG, &json!({"spec": {"dns": {"zone": "Live.Example."}}}));
    let overlaid = effective("True");
    assert_eq!((&overlaid["dns"]["zone"], &overlaid["network"]["vni"]), (&json!("live.example"), &json!(7)));

    cluster.patch(CONFIG, &json!({"spec": {"dns": {"zone": "two..dots"}}}));
    assert_eq!(effective("False/Invalid"), overlaid);
    assert!(text(&condition(&cluster.get(CONFIG), "Ready")["message"]).contains("two..dots"));

    operator.relaunch();
    cluster.patch(CONFIG, &json!({"spec": {"network": {"vni": 8}}}));
    assert_eq!(effective("False/Invalid"), overlaid);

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
