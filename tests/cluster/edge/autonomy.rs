//! The extended tolerations that keep an offline node's pods from being evicted.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, items},
    operator::Operator,
    wait,
};

use super::site::*;

/// A cluster with an edge node, the pod `till` on it, and two pods that must never be patched. Also returns `till`.
fn cluster_with_pods() -> (Cluster, Value) {
    let cluster = Cluster::start();
    cluster.add_namespace("default");
    add_edge_node(&cluster, NODE);
    let till = add_pod(&cluster, "till", NODE, &json!({}));
    add_pod(&cluster, "patient", NODE, &json!({"tolerations": [{"operator": "Exists"}]}));
    add_pod(&cluster, "elsewhere", "cloud-1", &json!({}));
    (cluster, till)
}

fn toleration_seconds(cluster: &Cluster) -> Value {
    let pod = cluster.get(&format!("{PODS}/till"));
    items(&pod["spec"]["tolerations"]).map(|toleration| toleration["tolerationSeconds"].clone()).collect()
}

#[track_caller]
fn wait_for_tolerations(cluster: &Cluster, seconds: u32) {
    wait::until_eq("the tolerations", || toleration_seconds(cluster), json!([seconds, seconds]));
}

#[track_caller]
fn assert_only_till_was_patched(cluster: &Cluster) {
    let is_stray = |write: &&String| write.contains("/pods/") && !write.contains("/pods/till");
    assert_eq!(cluster.operator_writes().iter().find(is_stray), None);
}

#[test]
fn the_longest_toleration_applies() {
    let (cluster, _) = cluster_with_pods();
    let mut operator = Operator::start(&cluster, EDGE_ONLY);
    let expect = |seconds| wait_for_tolerations(&cluster, seconds);

    add_edge_sync(&cluster, "shops", &json!({}));
    expect(86_400);
    add_edge_sync(&cluster, "longer", &json!({"autonomy": {"tolerationSeconds": 100_000}}));
    expect(100_000);
    cluster.kubectl("delete edgesync longer");
    assert_eq!(toleration_seconds(&cluster), json!([86_400, 86_400]));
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
    assert_only_till_was_patched(&cluster);
}

#[test]
fn an_invalid_edge_sync_blocks_deletion() {
    let (cluster, usual) = cluster_with_pods();
    let _operator = Operator::start(&cluster, EDGE_ONLY);
    add_edge_sync(&cluster, "shops", &json!({}));
    wait_for_tolerations(&cluster, 86_400);

    add_unreadable_edge_sync(&cluster);
    cluster.wait_for_condition(&SHOPS.replace("shops", "bad"), "Ready", "False/Invalid");
    cluster.delete(SHOPS);
    cluster.wait_for_condition(SHOPS, "Ready", "False/Deleting");
    cluster.settled_writes();
    assert!(!cluster.get(SHOPS).is_null(), "the invalid EdgeSync may still need the tolerations");
    cluster.kubectl("delete edgesync bad");
    wait::until("the EdgeSync to go", || cluster.get(SHOPS).is_null());
    let after = cluster.get(&format!("{PODS}/till"));
    assert_eq!((&after["spec"], &after["metadata"]["annotations"]), (&usual["spec"], &Value::Null));
    assert_only_till_was_patched(&cluster);
}

#[test]
fn an_edge_sync_created_with_its_finalizer_counts() {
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
