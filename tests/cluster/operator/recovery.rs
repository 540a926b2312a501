//! Restores, deleted CRDs and a busy API server, as every controller meets them.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::{API, Cluster},
    dns,
    operator::Operator,
    process::Signal,
    wait,
};

const CONFIG: &str = "/apis/moorline.dev/v1alpha1/moorlineconfigs/default";
const DNS_SERVICE: &str = "/api/v1/namespaces/moorline-system/services/moorline-dns";

fn add_shop(cluster: &Cluster, name: &str, address: &str) {
    cluster.add_node(name, address, &json!({"metadata": {"labels": {"site-kind": "shop"}}}));
}

/// Writes until the cluster's resource version has passed `version`, and returns the last one.
fn write_past(cluster: &Cluster, version: u64) -> u64 {
    loop {
        let filler = json!({"metadata": {"generateName": "filler-"}});
        let made = cluster.create("/api/v1/namespaces/default/configmaps", &filler);
        let reached = made["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap();
        if reached > version {
            return reached;
        }
    }
}

fn populate(cluster: &Cluster) {
    for example in ["subnet-pool", "dns-nodes", "dns-provider-builtin", "edge-sync"] {
        cluster.kubectl(&format!("apply -f examples/{example}.yaml"));
    }
    add_shop(cluster, "kept", "192.0.2.1");
    cluster.wait_for_condition(&format!("{API}/subnetleases/kept"), "Ready", "True");
    cluster.settled_writes();
    assert!(cluster.kubectl("get moorline -A -o json").contains("finalizers"));
}

#[test]
fn the_operator_follows_an_etcd_restore_that_it_slept_through() {
    let mut cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    populate(&cluster);
    let snapshot = cluster.snapshot_etcd();
    write_past(&cluster, write_past(&cluster, 0) + 200);
    add_shop(&cluster, "lost", "192.0.2.2");
    cluster.wait_for_condition(&format!("{API}/subnetleases/lost"), "Ready", "True");
    dns::wait_for(operator.dns, "shops.moorline.internal", "A", &["192.0.2.1", "192.0.2.2"]);
    let lost_version = write_past(&cluster, 0);

    operator.process.signal(Signal::STOP);
    cluster.restore_etcd(&snapshot);
    add_shop(&cluster, "new", "192.0.2.3");
    write_past(&cluster, lost_version + 50);
    operator.process.signal(Signal::CONT);

    dns::wait_for(operator.dns, "shops.moorline.internal", "A", &["192.0.2.1", "192.0.2.3"]);
    cluster.wait_for_condition(&format!("{API}/subnetleases/new"), "Ready", "True");
    assert_eq!(cluster.get(&format!("{API}/subnetleases/lost")), Value::Null);
}

#[test]
fn settings_outlive_the_deletion_of_every_crd() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[]);
    populate(&cluster);
    cluster.patch(CONFIG, &json!({"spec": {"network": {"vni": 7}, "dns": {"ownerID": "mine"}}}));
    let before = cluster.wait_for_condition(CONFIG, "Ready", "True");
    dns::wait_for(operator.dns, "shops.moorline.internal", "A", &["192.0.2.1"]);
    let owner_of_service = || {
        let service = cluster.get(DNS_SERVICE);
        assert!(!service.is_null(), "the Service is gone");
        service["metadata"]["ownerReferences"][0]["uid"].clone()
    };
    wait::until_eq("the Service's owner", owner_of_service, before["metadata"]["uid"].clone());

    cluster.kubectl("delete -f crds/ --wait=false");
    wait::until_eq("the CRDs", || cluster.kubectl("get crds -o name"), "");
    // The garbage collector would delete a Service whose owner is gone.
    wait::until_eq("the Service's owner", owner_of_service, Value::Null);
    assert_eq!(dns::values(operator.dns, "shops.moorline.internal", "A"), ["192.0.2.1"]);

    cluster.install();
    let after = cluster.wait_for_condition(CONFIG, "Ready", "True");
    assert_eq!((&after["spec"], &after["status"]["effective"]), (&before["spec"], &before["status"]["effective"]));
    wait::until_eq("the Service's owner", owner_of_service, after["metadata"]["uid"].clone());
    assert_eq!(dns::values(operator.dns, "shops.moorline.internal", "A"), ["192.0.2.1"]);
}

#[test]
fn an_operator_that_is_pruned_first_leaves_no_finalizer() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    populate(&cluster);
    operator.command.env("POD_NAME", "operator");
    let restart = |operator: &mut Operator| {
        operator.relaunch();
        operator.wait_until_ready();
        cluster.settled_writes()
    };
    let writes = restart(&mut operator);
    assert_eq!(restart(&mut operator), writes, "an ordinary stop took finalizers off");

    cluster.kubectl("delete deployment moorline-operator -n moorline-system");
    assert!(operator.process.stop().success());
    cluster.kubectl("delete -k config/default --wait=false --ignore-not-found");
    wait::until_eq("the CRDs", || cluster.kubectl("get crds -o name"), "");
}

#[test]
fn the_owner_id_outlives_the_config() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    let owner_id =
        || cluster.wait_for_condition(CONFIG, "Ready", "True")["status"]["effective"]["dns"]["ownerID"].take();
    assert_ne!(owner_id(), "mine");
    cluster.patch(CONFIG, &json!({"spec": {"dns": {"ownerID": "mine"}}}));
    assert_eq!(owner_id(), "mine");
    cluster.delete(CONFIG);
    assert_eq!(owner_id(), "mine");

    operator.process.stop();
    cluster.delete(CONFIG);
    cluster.kubectl("apply -f examples/dns-provider-dns-endpoint.yaml");
    cluster.kubectl("annotate dnsproviders --all moorline.dev/owner-id=mine");
    operator.relaunch();
    assert_eq!(owner_id(), "mine");
}

#[test]
fn a_new_resource_shows_that_it_is_not_observed_yet() {
    let cluster = Cluster::start();
    cluster.kubectl("apply -f examples/");
    let generations = cluster.kubectl("get moorline -A -o jsonpath={.items[*].status.observedGeneration}");
    let count = cluster.kubectl("get moorline -A -o name").lines().count();
    assert!(count > 0);
    assert_eq!(generations.split(' ').collect::<Vec<_>>(), vec!["-1"; count]);
}

#[test]
fn retry_after_is_obeyed() {
    let cluster = Cluster::start();
    let (proxy, attempts) = (ApiProxy::start(&cluster), Arc::new(Mutex::new(Vec::new())));
    let recorded = attempts.clone();
    proxy.fail(move |request| {
        let mut attempts = recorded.lock().unwrap();
        if !request.starts_with("GET /api/v1/nodes?watch") || attempts.len() == 4 {
            return None;
        }
        attempts.push(Instant::now());
        Some(429)
    });
    let operator = Operator::launch(&cluster, &proxy.kubeconfig, &[]);
    wait::until("four refusals", || attempts.lock().unwrap().len() == 4);
    let attempts = attempts.lock().unwrap().clone();
    assert!(attempts.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(2)), "{attempts:?}");

    cluster.add_node("a", "192.0.2.1", &json!({"spec": {"podCIDR": "10.80.0.0/24"}}));
    cluster.wait_for_condition(&format!("{API}/subnetleases/a"), "Ready", "True");
    assert!(!operator.process.log().contains("ERROR"), "{}", operator.process.log());
}
