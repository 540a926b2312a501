use serde_json::{Value, json};
use support::{
    cluster::{Cluster, condition},
    operator::Operator,
    wait,
};

use super::{add_pool, claims, join, join_with, lease, node, pin, pool, wait_until_holds};

#[test]
fn a_waiting_node_is_served_once_a_pool_selects_it() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[]);
    let joined = cluster.add_node("shop-1", "192.0.2.17", &json!({"metadata": {"labels": {"site-kind": "shop"}}}));
    join(&cluster, "office");
    cluster.wait_for_condition(&lease("shop-1"), "Ready", "False/NoPool");

    cluster.kubectl("apply -f examples/subnet-pool.yaml");
    let held = wait_until_holds(&cluster, "shop-1", &["10.80.4.0/24", "fd00:80::/64"]);
    assert_eq!((&held["status"]["pool"], &held["status"]["publicIP"]), (&json!("shops"), &json!("192.0.2.17")));
    let owner = &held["metadata"]["ownerReferences"][0];
    assert_eq!((&owner["uid"], &owner["controller"]), (&joined["metadata"]["uid"], &json!(true)));
    assert_eq!(claims(&cluster).into_keys().collect::<Vec<_>>(), ["subnet-10-80-4-0-24", "subnet-fd00-80---64"]);
    cluster.wait_for_condition(&lease("office"), "Ready", "False/NoPool");
    wait::until_eq("the events", || cluster.events("office"), ["Warning/NoPool"]);

    let usage = || cluster.get(&pool("shops"))["status"]["ipv4"].take();
    wait::until_eq("the pool's usage", usage, json!({"capacity": 252, "allocated": 1}));
    assert_eq!(operator.metric(r#"pool_subnets{pool="shops",family="ipv6",state="capacity"}"#), 65_536.0);
    assert_eq!(
        cluster.kubectl("get snl --field-selector status.publicIP=192.0.2.17 -o name").trim(),
        "subnetlease.moorline.dev/shop-1"
    );
}

#[test]
fn a_pool_too_large_to_list_is_usable() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    join(&cluster, "office");
    add_pool(&cluster, "huge", "cidrs: ['fd01::/32']");
    wait_until_holds(&cluster, "office", &["fd01::/64"]);
    let usage = || cluster.get(&pool("huge"))["status"]["ipv6"].take();
    wait::until_eq("the pool's usage", usage, json!({"capacity": 1_u64 << 32, "allocated": 1}));
}

#[test]
fn a_subnet_is_freed_only_when_its_node_is_gone() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    add_pool(&cluster, "one", "cidrs: [10.80.0.0/24]");
    cluster.add_node("first", "192.0.2.1", &json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    wait_until_holds(&cluster, "first", &["10.80.0.0/24"]);
    cluster.delete(&node("first"));
    join(&cluster, "second");
    cluster.wait_for_condition(&lease("second"), "Ready", "False/PoolExhausted");
    cluster.wait_for_condition(&pool("one"), "Exhausted", "True");
    cluster.settled_writes();
    assert_eq!(claims(&cluster)["subnet-10-80-0-0-24"], "first");

    cluster.patch(&node("first"), &json!({"metadata": {"finalizers": null}}));
    wait_until_holds(&cluster, "second", &["10.80.0.0/24"]);
    assert_eq!(cluster.get(&lease("first")), Value::Null);

    join(&cluster, "third");
    cluster.wait_for_condition(&lease("third"), "Ready", "False/PoolExhausted");
    cluster.patch(&pool("one"), &json!({"spec": {"cidrs": ["10.80.0.0/24", "10.90.0.0/24"]}}));
    wait_until_holds(&cluster, "third", &["10.90.0.0/24"]);

    // A pool in use outlasts its deletion. It may have lost its finalizer for a moment, between first and second.
    let finalizers = || cluster.get(&pool("one"))["metadata"]["finalizers"].take();
    wait::until_eq("the pool's count", || cluster.get(&pool("one"))["status"]["ipv4"]["allocated"].take(), 2);
    wait::until_eq("the pool's finalizers", finalizers, json!(["moorline.dev/in-use"]));
    cluster.delete(&pool("one"));
    cluster.wait_for_condition(&pool("one"), "Ready", "False/InUse");
    cluster.kubectl("delete nodes second third");
    wait::until("the pool to go", || cluster.get(&pool("one")).is_null());
}

#[test]
fn another_allocator_s_subnet_is_respected() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    join_with(&cluster, "old", "10.244.0.0/23");
    assert_eq!(wait_until_holds(&cluster, "old", &["10.244.0.0/23"])["status"]["pool"], Value::Null);
    add_pool(&cluster, "elsewhere", "cidrs: [10.80.0.0/24]");
    join(&cluster, "a");
    wait_until_holds(&cluster, "a", &["10.80.0.0/24"]);
    cluster.wait_for_condition(&pool("elsewhere"), "ForeignAllocator", "True");

    add_pool(&cluster, "over-it", "cidrs: [10.244.0.0/16]");
    add_pool(&cluster, "late", "{cidrs: [10.244.128.0/17], priority: 5}");
    cluster.wait_for_condition(&pool("late"), "Ready", "False/Overlap");
    join(&cluster, "b");
    wait_until_holds(&cluster, "b", &["10.244.2.0/24"]);
    wait::until_eq("the old node's pool", || cluster.get(&lease("old"))["status"]["pool"].take(), "over-it");
    cluster.wait_for_condition(&pool("elsewhere"), "ForeignAllocator", "False");

    // The cluster's Service range is 10.96.0.0/16.
    add_pool(&cluster, "services", "{cidrs: [10.96.0.0/15], priority: 9}");
    cluster.wait_for_condition(&pool("services"), "Ready", "True");
    join(&cluster, "c");
    wait_until_holds(&cluster, "c", &["10.97.0.0/24"]);
}

#[test]
fn a_conflict_never_disturbs_the_older_node() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    join_with(&cluster, "older", "10.80.1.0/24");
    let before = wait_until_holds(&cluster, "older", &["10.80.1.0/24"]);
    for (name, subnet) in [("newer", "10.80.1.0/24"), ("inside", "10.80.1.128/25")] {
        join_with(&cluster, name, subnet);
        let refused = cluster.wait_for_condition(&lease(name), "Ready", "False/Conflict");
        assert!(condition(&refused, "Ready")["message"].to_string().contains("older"));
    }
    cluster.delete(&node("newer"));
    wait::until("the newer lease to go", || cluster.get(&lease("newer")).is_null());
    cluster.settled_writes();
    assert_eq!(cluster.get(&lease("older")), before);
    assert_eq!(claims(&cluster), [("subnet-10-80-1-0-24".into(), "older".into())].into());

    cluster.delete(&node("older"));
    wait_until_holds(&cluster, "inside", &["10.80.1.128/25"]);
}

#[test]
fn a_pin_keeps_its_subnet_without_its_node() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    pin(&cluster, "pinned", "10.80.0.1/24");
    cluster.wait_for_condition(&lease("pinned"), "Ready", "False/NodeMissing");
    join(&cluster, "other");
    wait_until_holds(&cluster, "other", &["10.80.1.0/24"]);

    join(&cluster, "pinned");
    assert_eq!(wait_until_holds(&cluster, "pinned", &["10.80.0.0/24"])["metadata"]["ownerReferences"], Value::Null);
    cluster.delete(&node("pinned"));
    cluster.wait_for_condition(&lease("pinned"), "Ready", "False/NodeMissing");
    assert_eq!(claims(&cluster)["subnet-10-80-0-0-24"], "pinned");

    pin(&cluster, "thief", "10.80.1.0/24");
    join(&cluster, "thief");
    cluster.wait_for_condition(&lease("thief"), "Ready", "False/Conflict");
    pin(&cluster, "too-late", "10.80.9.0/24");
    cluster.wait_for_condition(&lease("too-late"), "Ready", "False/NodeMissing");
    join_with(&cluster, "too-late", "10.80.8.0/24");
    let mismatch = cluster.wait_for_condition(&lease("too-late"), "Ready", "False/PinMismatch");
    assert_eq!(mismatch["status"]["subnets"], json!(["10.80.8.0/24"]));
    assert_eq!(cluster.get(&node("thief"))["spec"]["podCIDR"], Value::Null);

    cluster.delete(&lease("pinned"));
    wait::until_eq("the holders", || claims(&cluster).into_values().collect::<Vec<_>>(), ["other", "too-late"]);
}
