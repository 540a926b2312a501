//! SubnetLease and SubnetPool.

mod allocation;
mod connected;
mod faults;
mod ownership;
mod recovery;
mod status;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, condition, text},
    wait,
};

const CLAIMS: &str = "/apis/coordination.k8s.io/v1/namespaces/moorline-system/leases";

fn lease(name: &str) -> String {
    format!("{API}/subnetleases/{name}")
}

fn pool(name: &str) -> String {
    format!("{API}/subnetpools/{name}")
}

fn node(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

fn add_pool(cluster: &Cluster, name: &str, spec: &str) {
    let spec: Value = serde_yaml::from_str(spec).unwrap();
    let object =
        json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "SubnetPool", "metadata": {"name": name}, "spec": spec});
    cluster.create(&format!("{API}/subnetpools"), &object);
}

fn pin(cluster: &Cluster, name: &str, subnet: &str) {
    let object = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "SubnetLease", "metadata": {"name": name}, "spec": {"subnets": [subnet]}});
    cluster.create(&format!("{API}/subnetleases"), &object);
}

fn join(cluster: &Cluster, name: &str) -> Value {
    cluster.add_node(name, "192.0.2.1", &json!({}))
}

fn join_with(cluster: &Cluster, name: &str, pod_cidr: &str) -> Value {
    cluster.add_node(name, "192.0.2.1", &json!({"spec": {"podCIDRs": [pod_cidr]}}))
}

/// Waits until the lease is Ready for the current Node, and both have these subnets.
#[track_caller]
fn wait_until_holds(cluster: &Cluster, name: &str, subnets: &[&str]) -> Value {
    wait::until_ok(&format!("{name} to hold {subnets:?}"), || {
        let (lease, node) = (cluster.get(&lease(name)), cluster.get(&node(name)));
        let owner = &lease["metadata"]["ownerReferences"][0]["uid"];
        let holds = condition(&lease, "Ready")["status"] == "True"
            && (owner.is_null() || *owner == node["metadata"]["uid"])
            && lease["status"]["subnets"] == json!(subnets)
            && node["spec"]["podCIDRs"] == json!(subnets);
        if holds { Ok(lease) } else { Err((lease["status"].to_string(), node["spec"].to_string())) }
    })
}

/// Each claim's holder, by the claim's name.
fn claims(cluster: &Cluster) -> BTreeMap<String, String> {
    let leases = cluster.list(CLAIMS);
    let named = leases.iter().map(|claim| (text(&claim["metadata"]["name"]), text(&claim["spec"]["holderIdentity"])));
    named.filter(|(name, _)| name.starts_with("subnet-")).map(|(name, holder)| (name.into(), holder.into())).collect()
}

/// Waits until each of `count` nodes has one subnet of its own, one lease and one claim, and the pool agrees.
#[track_caller]
fn wait_for_allocations(cluster: &Cluster, pool_name: &str, count: usize) {
    // Leases are compared by name, because the lease of a deleted node may still be there, and still be Ready.
    let name = |object: &Value| text(&object["metadata"]["name"]).to_owned();
    let all_ready: BTreeMap<_, _> = cluster.list("/api/v1/nodes").iter().map(|node| (name(node), true)).collect();
    let readiness = || -> BTreeMap<_, _> {
        let leases = cluster.list(&format!("{API}/subnetleases"));
        leases.iter().map(|lease| (name(lease), condition(lease, "Ready")["status"] == "True")).collect()
    };
    wait::until_eq("the leases' readiness", readiness, all_ready);
    let nodes = cluster.list("/api/v1/nodes");
    let claim_of = |node: &Value| format!("subnet-{}", text(&node["spec"]["podCIDR"]).replace(['.', '/'], "-"));
    let expected: BTreeMap<_, _> = nodes.iter().map(|node| (claim_of(node), name(node))).collect();
    assert_eq!((nodes.len(), expected.len()), (count, count), "two nodes share a subnet");
    wait::until_eq("the claims", || claims(cluster), expected);
    wait::until_eq("the pool's count", || cluster.get(&pool(pool_name))["status"]["ipv4"]["allocated"].take(), count);
    assert_eq!(cluster.list(&format!("{API}/subnetleases")).len(), count);
}
