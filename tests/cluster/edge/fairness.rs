//! One namespace's large objects hurt no other namespace.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, condition, text},
    link::State,
    wait,
};

use super::{client::version_of, site::*};

const BULK: &str = "/api/v1/namespaces/bulk";

/// Makes ConfigMaps of 300 KiB that do not compress, and returns a pod that mounts them.
fn bulky_pod(cluster: &Cluster, count: usize) -> Value {
    cluster.add_namespace("bulk");
    let mut random = fastrand::Rng::with_seed(1);
    let volume = |number: usize| {
        let (name, value) =
            (format!("map-{number}"), (0..300 << 10).map(|_| random.alphanumeric()).collect::<String>());
        cluster.create(&format!("{BULK}/configmaps"), &json!({"metadata": {"name": name}, "data": {"key": value}}));
        json!({"name": name, "configMap": {"name": name}})
    };
    pod("bulky", NODE, &json!({"volumes": (0..count).map(volume).collect::<Vec<_>>()}))
}

#[test]
fn a_small_change_overtakes_large_ones() {
    let site = Site::start();
    site.add_pod_with_secret("till", "old");
    site.wait_for_value(&format!("{PODS}/till"), "/spec/tolerations/0/tolerationSeconds", &json!(86_400));
    let bulky = bulky_pod(&site.cluster, 12);
    // Deliver the namespace's small objects now. Otherwise the hub would send them first, and wait for the node.
    site.cluster.create(&format!("{BULK}/pods"), &pod("modest", NODE, &json!({})));
    site.wait_for_value(&format!("{BULK}/pods/modest"), "/spec/tolerations/0/tolerationSeconds", &json!(86_400));
    site.cluster.settled_writes();

    site.edge.hub_link.set(State::Silent);
    let sent = site.operator.metric("hub_sent_bytes_total");
    site.cluster.create(&format!("{BULK}/pods"), &bulky);
    wait::until("the large ones to be on their way", || {
        site.operator.metric("hub_sent_bytes_total") > sent + 100_000.0
    });
    let events = site.operator.metric(r#"watch_events_total{kind="Secret"}"#);
    site.cluster.patch(&format!("{SECRETS}/till"), &json!({"data": {"key": encoded("new")}}));
    wait::until("the hub to see it", || site.operator.metric(r#"watch_events_total{kind="Secret"}"#) > events);
    site.edge.hub_link.set(State::Up);
    site.local.wait_for_names(&format!("{BULK}/pods"), &["bulky", "modest"]);
    site.wait_for_value(&format!("{SECRETS}/till"), "/data/key", &json!(encoded("new")));

    // The local resource versions show in which order it stored them.
    let maps = site.local.get(&format!("{BULK}/configmaps"));
    let maps: Vec<u64> = maps["items"].as_array().unwrap().iter().map(version_of).collect();
    let secret = version_of(&site.local.get(&format!("{SECRETS}/till")));
    assert_eq!(maps.len(), 12);
    assert!(maps.iter().filter(|map| **map < secret).count() <= 2, "{maps:?} {secret}");
    assert!(Some(&version_of(&site.local.get(&format!("{BULK}/pods/bulky")))) > maps.iter().max());
}

#[test]
fn a_namespace_over_its_limit_delays_only_itself() {
    let site = Site::start();
    let set_limit = |limit: u32| site.cluster.patch(SHOPS, &json!({"spec": {"namespaceLimitMiB": limit}}));
    set_limit(1);
    site.cluster.wait_for_condition(SHOPS, "Ready", "True");
    site.cluster.create(&format!("{BULK}/pods"), &bulky_pod(&site.cluster, 5));
    let sync = site.cluster.wait_for_condition(SHOPS, "Ready", "False/NamespaceOverLimit");
    let message = text(&condition(&sync, "Ready")["message"]);
    assert!(message.contains("1 MiB") && message.contains("bulk"), "{message}");

    site.add_pod_with_secret("till", "1234");
    site.cluster.create(&format!("{BULK}/pods"), &pod("modest", NODE, &json!({})));
    site.local.wait_for_names("/api/v1/pods", &["modest", "till"]);
    wait_for_synced(&site.cluster, NODE, "False/Behind");

    set_limit(4);
    site.local.wait_for_names("/api/v1/pods", &["bulky", "modest", "till"]);
    assert_eq!(site.local.names(&format!("{BULK}/configmaps")).len(), 5);
    site.cluster.wait_for_condition(SHOPS, "Ready", "True");
    wait_for_synced(&site.cluster, NODE, "True/InSync");
}
