use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::{API, Cluster},
    dns,
    operator::Operator,
    process::Signal,
    wait,
};

use super::{add_pool, claims, join, join_with, lease, node, pin, wait_for_allocations, wait_until_holds};

fn join_many(cluster: &Cluster, numbers: std::ops::Range<usize>) {
    numbers.for_each(|number| drop(join(cluster, &format!("node-{number}"))));
}

#[test]
fn crashes_and_failed_writes_leak_no_subnet() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    proxy.fail(|request| request.starts_with("PATCH /api/v1/nodes/").then_some(500));
    let mut operator = Operator::launch(&cluster, &proxy.kubeconfig, &["--leader-elect=false"]);
    join_many(&cluster, 0..40);
    cluster.wait_for_condition(&lease("node-0"), "Ready", "False/WriteFailed");
    // These nodes are deleted before their claimed subnets can be written to them.
    (0..5).for_each(|number| cluster.delete(&node(&format!("node-{number}"))));
    proxy.fail(|request| (request.starts_with("POST") && request.ends_with("/leases")).then_some(400));
    cluster.add_node("served", "192.0.2.250", &json!({"spec": {"podCIDR": "10.81.0.0/24"}}));
    cluster.wait_for_condition(&lease("served"), "Ready", "False/WriteFailed");
    cluster.delete(&node("served"));
    proxy.fail(|_| None);

    for round in 0..11 {
        operator.process.kill();
        join_many(&cluster, 40 + round * 15..55 + round * 15);
        operator.relaunch();
        operator.wait_until_ready();
        wait::until("the operator to make some writes", || operator.metric("api_writes_total") > (round * 4) as f64);
    }
    wait_for_allocations(&cluster, "all", 200);
}

#[test]
fn late_watch_events_cause_no_duplicates() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    let mut operator = Operator::launch(&cluster, &proxy.kubeconfig, &[]);
    operator.wait_until_ready();
    proxy.hold_watches("leases?");
    join_many(&cluster, 0..30);
    wait::until("half of the claims", || claims(&cluster).len() >= 15);
    operator.relaunch();
    join_many(&cluster, 30..60);
    wait_for_allocations(&cluster, "all", 60);
    proxy.release_watches();
    cluster.settled_writes();
    wait_for_allocations(&cluster, "all", 60);
    let writes = cluster.operator_writes();
    assert_eq!(writes.iter().filter(|write| write.starts_with("delete")).collect::<Vec<_>>(), Vec::<&String>::new());
}

#[test]
fn a_lease_is_kept_while_its_node_is_not_cached_yet() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    let operator = Operator::launch(&cluster, &proxy.kubeconfig, &[]);
    operator.wait_until_ready();
    proxy.hold_watches("/nodes?");
    let unseen = join_with(&cluster, "unseen", "10.80.200.0/24");
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "unseen", "uid": unseen["metadata"]["uid"], "controller": true});
    let metadata = json!({"name": "unseen", "ownerReferences": [owner]});
    let conflicts = || operator.metric(r#"reconciles_total{loop="subnet_lease",result="conflict"}"#);
    let before = conflicts();
    let made = cluster.create(
        &format!("{API}/subnetleases"),
        &json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "SubnetLease", "metadata": metadata}),
    );
    wait::until("the operator to find its cache behind", || conflicts() > before);
    proxy.release_watches();
    assert_eq!(wait_until_holds(&cluster, "unseen", &["10.80.200.0/24"])["metadata"]["uid"], made["metadata"]["uid"]);
}

#[test]
fn a_node_deleted_during_a_watch_outage_is_cleaned_up() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    let operator = Operator::launch(&cluster, &proxy.kubeconfig, &[]);
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    cluster.kubectl("apply -f examples/dns-nodes.yaml -f examples/edge-sync.yaml");
    let labels = json!({"metadata": {"labels": {"site-kind": "shop", "node-role.kubernetes.io/edge": ""}}});
    cluster.add_node("stays", "192.0.2.1", &labels);
    cluster.add_node("goes", "192.0.2.2", &labels);
    let selected = || cluster.get(&format!("{API}/edgesyncs/shops"))["status"]["nodes"]["selected"].take();
    let addresses = || dns::values(operator.dns, "shops.moorline.internal", "A");
    wait_for_allocations(&cluster, "all", 2);
    wait::until_eq("the edge nodes", selected, 2);
    wait::until_eq("the addresses", addresses, ["192.0.2.1", "192.0.2.2"]);

    proxy.hold_watches("/nodes?");
    cluster.delete(&node("goes"));
    let mut has_relisted = false;
    proxy.fail(move |request| {
        let is_about_nodes = request.starts_with("GET /api/v1/nodes?");
        has_relisted |= is_about_nodes && request.contains("limit=");
        (is_about_nodes && !has_relisted).then_some(410)
    });
    proxy.cut_watches();
    wait_for_allocations(&cluster, "all", 1);
    wait::until_eq("the edge nodes", selected, 1);
    wait::until_eq("the addresses", addresses, ["192.0.2.1"]);
}

#[test]
fn a_frozen_leader_that_wakes_up_writes_nothing() {
    let cluster = Cluster::start();
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    let mut first = Operator::start(&cluster, &[]);
    wait::until_eq("the first to lead", || first.metric("leader"), 1.0);
    let mut second = Operator::start(&cluster, &[]);
    join_many(&cluster, 0..10);
    wait_for_allocations(&cluster, "all", 10);
    cluster.settled_writes();
    assert_eq!((second.metric("leader"), second.metric("api_writes_total")), (0.0, 0.0));
    let (written, heard) = (first.metric("api_writes_total"), first.metric(r#"watch_events_total{kind="Node"}"#));

    first.process.signal(Signal::STOP);
    join_many(&cluster, 10..20);
    wait_for_allocations(&cluster, "all", 20);
    first.process.signal(Signal::CONT);
    join_many(&cluster, 20..30);
    wait_for_allocations(&cluster, "all", 30);
    wait::until("the first to catch up", || first.metric(r#"watch_events_total{kind="Node"}"#) >= heard + 40.0);
    wait::until_eq("the first to step down", || first.metric("leader"), 0.0);
    assert_eq!(first.metric("api_writes_total"), written);

    // A clean stop frees the lease, and the former leader takes up the work again.
    let leader = format!("{}/moorline-operator", super::CLAIMS);
    let stopping = cluster.get(&leader)["spec"]["holderIdentity"].take();
    assert!(second.process.stop().success());
    assert_ne!(cluster.get(&leader)["spec"]["holderIdentity"], stopping);
    join_many(&cluster, 30..31);
    wait_for_allocations(&cluster, "all", 31);
}

#[test]
fn two_leaders_at_once_give_no_subnet_twice() {
    let cluster = Cluster::start();
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    let operators = [(); 2].map(|()| Operator::start(&cluster, &["--leader-elect=false", "--controllers=subnet"]));
    join_many(&cluster, 0..60);
    wait_for_allocations(&cluster, "all", 60);
    assert!(operators.iter().all(|operator| operator.metric("api_writes_total") > 0.0));
}

#[test]
fn an_undecodable_object_affects_only_itself() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    pin(&cluster, "broken", "10.80.0.0/24");
    cluster.wait_for_condition(&lease("broken"), "Ready", "False/NodeMissing");

    // As a later release might have stored them.
    for plural in ["subnetleases", "subnetpools"] {
        let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.moorline.dev");
        let mut definition = cluster.get(&path);
        let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] = anything;
        cluster.request("PUT", &path, &definition).unwrap();
    }
    let store = |method, path: &str, object: Value| {
        wait::until_ok("the looser schema", || cluster.request(method, path, &object))
    };
    store("PATCH", &lease("broken"), json!({"spec": {"subnets": {"v4": 7}}}));
    let pool = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "SubnetPool", "metadata": {"name": "broken"}, "spec": {"cidrs": 7}});
    store("POST", &format!("{API}/subnetpools"), pool);
    operator.relaunch();

    join(&cluster, "sound");
    wait_until_holds(&cluster, "sound", &["10.80.1.0/24"]);
    cluster.wait_for_condition(&lease("broken"), "Ready", "False/Invalid");
    cluster.wait_for_condition(&super::pool("broken"), "Ready", "False/Invalid");
    assert_eq!(claims(&cluster)["subnet-10-80-0-0-24"], "broken");
}
