//! Restores and mistakes. An object that the cluster lacks, but that nobody deleted, stays on the node.

use std::path::PathBuf;

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, text},
    link::State,
    operator::Operator,
    wait,
};

use super::{client::version_of, site::*};

/// A site with a pod, its Secret and a Service, and a snapshot of the cluster from before any of it existed.
fn site_and_empty_cluster() -> (Site, PathBuf) {
    let mut cluster = Cluster::start();
    let empty = cluster.snapshot_etcd();
    let operator = Operator::start(&cluster, EDGE_ONLY);
    (with_till(Site::on(cluster, operator)), empty)
}

fn with_till(site: Site) -> Site {
    site.add_pod_with_secret("till", "1234");
    add_service(&site.cluster, "default", "till", &json!({}));
    site.wait_for_value(&format!("{PODS}/till"), "/spec/tolerations/0/tolerationSeconds", &json!(86_400));
    site.local.wait_for_names(SERVICES, &["kubernetes", "till"]);
    site
}

#[track_caller]
fn assert_copy_is_intact(site: &Site) {
    assert!(site.edge.has_on_disk(&encoded("1234")), "the Secret has left the disk");
    for collection in [PODS, SECRETS, SERVICES] {
        assert!(site.local.names(collection).contains(&"till".into()), "{collection}");
    }
}

#[track_caller]
fn wait_for_erasure(site: &Site) {
    wait::until("the Secret to leave the disk", || !site.edge.has_on_disk(&encoded("1234")));
}

/// Restarts the operator around `meanwhile`, and waits until the node has dialled the new one.
fn restart_operator(site: &mut Site, meanwhile: impl FnOnce(&mut Cluster)) {
    site.edge.set_uplink(State::Cut);
    site.operator.process.stop();
    meanwhile(&mut site.cluster);
    site.operator.relaunch();
    site.cluster.settled_writes();
    // A restarted daemon dials at once, with no backoff.
    site.edge.process.kill();
    site.edge.set_uplink(State::Up);
    site.edge.restart();
    let carried = site.edge.hub_link.bytes_carried();
    wait::until("the node to call", || {
        site.edge.hub_link.bytes_carried() > carried || site.operator.metric("hub_sessions") > 0.0
    });
    site.cluster.settled_writes();
}

/// Creates a Service as a marker. It reaches the node only after everything that the hub had to send before.
#[track_caller]
fn wait_for_marker(site: &Site, service: &str) {
    add_service(&site.cluster, "default", service, &json!({}));
    wait::until("a new Service", || site.local.names(SERVICES).contains(&service.into()));
}

#[test]
fn a_restore_that_begins_with_the_edge_sync_erases_nothing() {
    let (mut site, empty) = site_and_empty_cluster();
    let mut pod = site.cluster.get(&format!("{PODS}/till"));
    pod["metadata"] = json!({"name": "till", "annotations": pod["metadata"]["annotations"]});
    restart_operator(&mut site, |cluster| cluster.restore_etcd(&empty));
    assert_copy_is_intact(&site);

    add_edge_sync(&site.cluster, "shops", &json!({}));
    site.wait_for_counts([0, 0, 0]);
    site.cluster.add_namespace("default");
    site.cluster.create(PODS, &pod);
    site.cluster.add_node(NODE, "192.0.2.17", &json!({}));
    wait_for_synced(&site.cluster, NODE, "False/Refused");
    assert_copy_is_intact(&site);
    assert_eq!(toleration_of(&site.cluster, "till"), 86_400);

    site.cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}="));
    wait_for_marker(&site, "first");
    assert_copy_is_intact(&site);
    // Removing the label restores the toleration only once the pod names the restored EdgeSync as its origin.
    let sync_uid = text(&site.cluster.get(SHOPS)["metadata"]["uid"]).to_owned();
    wait::until("the pod's new origin", || {
        let pod = site.cluster.get(&format!("{PODS}/till"));
        text(&pod["metadata"]["annotations"]["moorline.dev/tolerations-origin"]).contains(&sync_uid)
    });

    site.cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}-"));
    wait_for_erasure(&site);
    wait::until_eq("the toleration", || toleration_of(&site.cluster, "till"), 300);
}

#[test]
fn a_restore_that_ends_with_the_pods_erases_nothing() {
    let (mut site, empty) = site_and_empty_cluster();
    restart_operator(&mut site, |cluster| {
        cluster.restore_etcd(&empty);
        add_edge_node(cluster, NODE);
    });
    wait_for_synced(&site.cluster, NODE, "False/Refused");
    add_edge_sync(&site.cluster, "shops", &json!({}));
    wait_for_marker(&site, "first");
    assert_copy_is_intact(&site);
    restart_operator(&mut site, |_| {});
    wait_for_marker(&site, "second");
    assert_copy_is_intact(&site);

    // An object that has been restored is synced as usual, including its deletion.
    site.cluster.add_namespace("default");
    site.add_pod_with_secret("till", "5678");
    site.wait_for_value(&format!("{SECRETS}/till"), "/data/key", &json!(encoded("5678")));
    remove_pod(&site.cluster, "till");
    site.local.wait_for_names(PODS, &[]);
}

#[test]
fn new_endpoints_replace_a_restored_services_old_ones() {
    let add_slice = |cluster: &Cluster, name: &str, endpoints: &[Value]| {
        let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": "till"}});
        cluster.create(SLICES, &json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints}));
    };
    let (mut site, empty) = site_and_empty_cluster();
    let wait_for_slices = |site: &Site, expected: &[&str]| {
        let of_till = || Vec::from_iter(site.local.names(SLICES).into_iter().filter(|name| name.starts_with("till")));
        wait::until_eq("the slices", of_till, expected.to_vec());
    };
    add_slice(&site.cluster, "till-old", &[endpoint("till", NODE, "10.80.1.5", true)]);
    wait_for_slices(&site, &["till-old"]);
    restart_operator(&mut site, |cluster| {
        cluster.restore_etcd(&empty);
        add_edge_node(cluster, NODE);
        add_edge_sync(cluster, "shops", &json!({}));
    });
    add_service(&site.cluster, "default", "till", &json!({}));
    add_slice(&site.cluster, "till-empty", &[]);
    wait_for_slices(&site, &["till-empty", "till-old"]);
    add_slice(&site.cluster, "till-new", &[endpoint("till", NODE, "10.80.1.6", true)]);
    wait_for_slices(&site, &["till-empty", "till-new"]);
}

#[test]
fn without_a_hub_a_restore_erases_no_pod() {
    let (mut site, empty) = site_and_empty_cluster();
    site.operator.process.stop();
    site.cluster.restore_etcd(&empty);
    site.cluster.add_namespace("default");
    add_edge_node(&site.cluster, NODE);
    add_pod(&site.cluster, "new", NODE, &json!({}));
    site.local.wait_for_names(PODS, &["new", "till"]);
    remove_pod(&site.cluster, "new");
    site.local.wait_for_names(PODS, &["till"]);
    assert_copy_is_intact(&site);
}

#[test]
fn a_deleted_crd_erases_nothing() {
    let mut site = with_till(Site::start());
    site.cluster.kubectl("delete crd edgesyncs.moorline.dev --timeout=60s");
    wait_for_marker(&site, "first");
    assert_copy_is_intact(&site);
    restart_operator(&mut site, |_| {});
    wait_for_synced(&site.cluster, NODE, "False/Refused");
    assert_copy_is_intact(&site);

    site.cluster.install();
    add_edge_sync(&site.cluster, "shops", &json!({}));
    wait_for_marker(&site, "second");
    assert_copy_is_intact(&site);
    assert_eq!(toleration_of(&site.cluster, "till"), 86_400);
    site.cluster.kubectl("delete edgesync shops");
    wait_for_erasure(&site);
}

#[test]
fn one_missing_edge_sync_of_two_erases_nothing() {
    let mut site = with_till(Site::start());
    let narrow =
        json!({"services": {"selector": {"matchLabels": {"at": "shop"}}}, "autonomy": {"tolerationSeconds": 600}});
    let other = add_edge_sync(&site.cluster, "narrow", &narrow);
    site.cluster.wait_for_condition(&other, "InSync", "True");
    restart_operator(&mut site, |cluster| {
        cluster.patch(SHOPS, &json!({"metadata": {"finalizers": null}}));
        cluster.delete(SHOPS);
    });
    add_service(&site.cluster, "default", "shop", &json!({"at": "shop"}));
    site.local.wait_for_names(SERVICES, &["kubernetes", "shop", "till"]);
    assert_eq!(toleration_of(&site.cluster, "till"), 86_400);
}

#[test]
fn a_deletion_during_an_outage_erases_the_copy() {
    let mut site = with_till(Site::start());
    site.edge.set_uplink(State::Cut);
    site.cluster.kubectl("delete edgesync shops");
    restart_operator(&mut site, |_| {});
    wait_for_erasure(&site);
}

#[test]
fn a_rejoined_node_drops_deleted_objects() {
    let mut site = with_till(Site::start());
    let mut node = site.cluster.get(&format!("/api/v1/nodes/{NODE}"));
    node = json!({"metadata": {"name": NODE, "labels": node["metadata"]["labels"]}});
    restart_operator(&mut site, |cluster| {
        cluster.delete(&format!("/api/v1/nodes/{NODE}"));
        cluster.delete(&format!("{PODS}/till?gracePeriodSeconds=0"));
        cluster.delete(&format!("{SERVICES}/till"));
        cluster.create("/api/v1/nodes", &node);
    });
    site.local.wait_for_names(SERVICES, &["kubernetes"]);
    wait_for_erasure(&site);
}

#[test]
fn the_copy_follows_an_etcd_rollback() {
    let mut site = with_till(Site::start());
    let secret = format!("{SECRETS}/till");
    let set_secret = |cluster: &Cluster, value: &str| cluster.patch(&secret, &json!({"data": {"key": encoded(value)}}));
    let narrow_to = |cluster: &Cluster, at: &str| {
        cluster.patch(SHOPS, &json!({"spec": {"services": {"selector": {"matchLabels": {"at": at}}}}}))
    };
    let snapshot = site.cluster.snapshot_etcd();
    narrow_to(&site.cluster, "bank");
    add_pod(&site.cluster, "lost", NODE, &json!({}));
    let lost_version = version_of(&set_secret(&site.cluster, "lost"));
    site.wait_for_value(&secret, "/data/key", &json!(encoded("lost")));
    site.local.wait_for_names(PODS, &["lost", "till"]);
    site.local.wait_for_names(SERVICES, &["kubernetes"]);
    let pods = site.local.watch(&format!("{PODS}?watch=1&fieldSelector=metadata.name=lost"));

    site.edge.set_uplink(State::Cut);
    site.cluster.restore_etcd(&snapshot);
    // The EdgeSync's generation is now that of the lost spec.
    narrow_to(&site.cluster, "shop");
    add_service(&site.cluster, "default", "shop", &json!({"at": "shop"}));
    set_secret(&site.cluster, "restored");
    wait::until("the versions to pass", || {
        version_of(&site.cluster.patch(
            "/api/v1/namespaces/default",
            &json!({"metadata": {"labels": {"n": fastrand::u32(..).to_string()}}}),
        )) > lost_version
    });
    site.edge.set_uplink(State::Up);
    site.wait_for_value(&secret, "/data/key", &json!(encoded("restored")));
    site.local.wait_for_names(SERVICES, &["kubernetes", "shop"]);
    wait::until_eq("the kubelet's open watch", || pods.story().pop(), Some("DELETED lost".into()));
}
