//! The toleration that keeps a cut-off node's pods.

use serde_json::{Value, json};
use support::{cluster::Cluster, operator::Operator, wait};

use super::site::*;

#[test]
fn the_longest_toleration_is_patched_in_and_taken_back() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, EDGE_ONLY);
    cluster.add_namespace("default");
    add_edge_node(&cluster, NODE);
    let usual = add_pod(&cluster, "till", NODE, &json!({}));
    add_pod(&cluster, "patient", NODE, &json!({"tolerations": [{"operator": "Exists"}]}));
    add_pod(&cluster, "elsewhere", "cloud-1", &json!({}));
    let seconds = |pod: &str| {
        let pod = cluster.get(&format!("{PODS}/{pod}"));
        Value::from_iter(
            pod["spec"]["tolerations"].as_array().unwrap().iter().map(|each| each["tolerationSeconds"].clone()),
        )
    };
    let expect = |each: u32| wait::until_eq("the tolerations", || seconds("till"), json!([each, each]));

    add_edge_sync(&cluster, "shops", &json!({}));
    expect(86_400);
    add_edge_sync(&cluster, "longer", &json!({"autonomy": {"tolerationSeconds": 100_000}}));
    expect(100_000);
    cluster.kubectl("delete edgesync longer");
    assert_eq!(seconds("till"), json!([86_400, 86_400]));
    cluster.patch(SHOPS, &json!({"spec": {"autonomy": {"tolerationSeconds": 0}}}));
    expect(300);
    cluster.patch(SHOPS, &json!({"spec": {"autonomy": {"tolerationSeconds": 900}}}));
    expect(900);

    operator.process.stop();
    cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}-"));
    operator.relaunch();
    expect(300);
    cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}="));
    expect(900);
    cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}-"));
    expect(300);
    cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}="));
    expect(900);

    add_unreadable_edge_sync(&cluster);
    cluster.wait_for_condition(&SHOPS.replace("shops", "bad"), "Ready", "False/Invalid");
    cluster.delete(SHOPS);
    cluster.wait_for_condition(SHOPS, "Ready", "False/Deleting");
    cluster.settled_writes();
    assert!(!cluster.get(SHOPS).is_null(), "the unreadable one may be what keeps the tolerations");
    cluster.kubectl("delete edgesync bad");
    wait::until("the EdgeSync to go", || cluster.get(SHOPS).is_null());
    let after = cluster.get(&format!("{PODS}/till"));
    assert_eq!((&after["spec"], &after["metadata"]["annotations"]), (&usual["spec"], &Value::Null));
    let strays = |write: &&String| write.contains("/pods/") && !write.contains("/pods/till");
    assert_eq!(cluster.operator_writes().iter().find(strays), None);
}

#[test]
fn an_edge_sync_that_comes_with_its_finalizer_counts() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, EDGE_ONLY);
    cluster.add_namespace("default");
    add_edge_node(&cluster, NODE);
    add_pod(&cluster, "till", NODE, &json!({}));
    add_edge_sync(&cluster, "shops", &json!({"autonomy": {"tolerationSeconds": 3600}}));
    wait::until_eq("the toleration", || toleration_of(&cluster, "till"), 3600);
    cluster.settled_writes();
    cluster.apply(
        "---\n{apiVersion: moorline.dev/v1alpha1, kind: EdgeSync, spec: {autonomy: {tolerationSeconds: 604800}}, \
         metadata: {name: longer, finalizers: [moorline.dev/tolerations]}}",
    );
    wait::until_eq("the toleration", || toleration_of(&cluster, "till"), 604_800);
}
