//! An edge node whose disk is full.

use std::{fs, io::Write, path::PathBuf};

use serde_json::json;
use support::{
    cluster::Cluster,
    edge::Edge,
    link::State,
    operator::{Operator, metric},
    wait,
};

use crate::lab;

const SHOPS: &str = "/apis/moorline.dev/v1alpha1/edgesyncs/shops";

fn cluster_with_edge_node() -> (Cluster, Operator) {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &["--controllers=edge"]);
    cluster.add_namespace("default");
    cluster.add_node("shop", "192.0.2.17", &json!({"metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}}));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    (cluster, operator)
}

fn start_on_small_disk(lab: &lab::Lab, cluster: &Cluster, operator: &Operator) -> Edge {
    let mut edge = Edge::start(cluster, operator, "shop");
    edge.process.kill();
    lab.run(&format!("mount -t tmpfs -o size=8m tmpfs {}", edge.state_dir.display()));
    edge.restart();
    edge.wait_for_copy();
    edge
}

/// Leaves 600 KiB free, and returns the file that takes the rest.
fn fill_nearly(edge: &Edge) -> PathBuf {
    let filler = edge.state_dir.join("filler");
    assert!(fs::write(&filler, vec![1; 9 << 20]).is_err());
    let file = fs::File::options().write(true).open(&filler).unwrap();
    file.set_len(file.metadata().unwrap().len() - (600 << 10)).unwrap();
    filler
}

fn add_pod_with_config_map(cluster: &Cluster, namespace: &str, name: &str, bytes: usize) {
    cluster.add_namespace(namespace);
    let map = json!({"metadata": {"name": name}, "data": {"key": "x".repeat(bytes)}});
    cluster.create(&format!("/api/v1/namespaces/{namespace}/configmaps"), &map);
    let containers = json!([{"name": "main", "image": "example.com/app"}]);
    let volumes = json!([{"name": "a", "configMap": {"name": name}}]);
    let spec = json!({"nodeName": "shop", "containers": containers, "volumes": volumes});
    cluster.create(&format!("/api/v1/namespaces/{namespace}/pods"), &json!({"metadata": {"name": name}, "spec": spec}));
}

#[test]
fn a_full_disk_keeps_the_old_copy() {
    lab::run(|lab| {
        let (cluster, operator) = cluster_with_edge_node();
        let add_pod = |name: &str, bytes: usize| {
            let secret = json!({"metadata": {"name": name}, "stringData": {"key": "x".repeat(bytes)}});
            cluster.create("/api/v1/namespaces/default/secrets", &secret);
            let containers = json!([{"name": "main", "image": "example.com/app"}]);
            let spec = json!({"nodeName": "shop", "containers": containers, "imagePullSecrets": [{"name": name}]});
            cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": {"name": name}, "spec": spec}));
        };
        add_pod("old", 10);
        let mut edge = start_on_small_disk(lab, &cluster, &operator);
        wait::until_eq("the copy", || edge.kubectl("get pods,secrets -o name"), "pod/old\nsecret/old\n");

        let filler = edge.state_dir.join("filler");
        let fill = || {
            let mut file = fs::File::options().create(true).append(true).open(&filler).unwrap();
            assert!(file.write_all(&vec![1; 9 << 20]).is_err());
        };
        fill();
        // Too large for the little space that a failed write can free.
        add_pod("new", 900 << 10);
        cluster.wait_for_condition(SHOPS, "InSync", "False/StoreFailed");
        edge.kubectl(r#"patch pod old --subresource=status -p {"status":{"podIP":"10.80.1.5"}}"#);
        assert_eq!(metric(edge.metrics, "edge_held_pods"), 1.0, "its endpoints must follow the kubelet meanwhile");
        edge.set_uplink(State::Cut);
        for _before_and_after_a_restart in 0..2 {
            // Takes up whatever space the failed writes have freed.
            fill();
            assert_eq!(edge.kubectl("get pods,secrets -o name"), "pod/old\nsecret/old\n");
            edge.restart();
        }

        fs::remove_file(&filler).unwrap();
        edge.set_uplink(State::Up);
        let both = "pod/new\npod/old\nsecret/new\nsecret/old\n";
        wait::until_eq("the copy", || edge.kubectl("get pods,secrets -o name"), both);
        edge.set_uplink(State::Cut);
        edge.restart();
        assert_eq!(edge.kubectl("get pods,secrets -o name"), both);
    });
}

#[test]
fn an_object_that_does_not_fit_blocks_only_its_pod() {
    lab::run(|lab| {
        let (cluster, mut operator) = cluster_with_edge_node();
        let edge = start_on_small_disk(lab, &cluster, &operator);
        let filler = fill_nearly(&edge);

        add_pod_with_config_map(&cluster, "default", "large", 900 << 10);
        cluster.wait_for_condition(SHOPS, "InSync", "False/StoreFailed");
        add_pod_with_config_map(&cluster, "default", "small", 10);
        wait::until_eq("the copy", || edge.kubectl("get pods,configmaps -o name"), "pod/small\nconfigmap/small\n");
        operator.process.stop();
        add_pod_with_config_map(&cluster, "other", "without-hub", 10);
        wait::until_eq("the other namespace", || edge.kubectl("get pods -n other -o name"), "pod/without-hub\n");
        operator.relaunch();

        fs::remove_file(&filler).unwrap();
        wait::until_eq("the pods", || edge.kubectl("get pods -o name"), "pod/large\npod/small\n");
        cluster.wait_for_condition(SHOPS, "InSync", "True");
    });
}

#[test]
fn a_node_is_out_of_sync_while_an_object_does_not_fit() {
    lab::run(|lab| {
        let (cluster, operator) = cluster_with_edge_node();
        let edge = start_on_small_disk(lab, &cluster, &operator);
        edge.process.wait_for_log("in sync with the hub");
        let times_in_sync = || edge.process.log().matches("in sync with the hub").count();
        let before = times_in_sync();
        fill_nearly(&edge);

        add_pod_with_config_map(&cluster, "default", "large", 900 << 10);
        edge.process.wait_for_log("cannot write the store");
        // Once the second pod has arrived, the node has finished with the first pod's transaction.
        for name in ["first", "second"] {
            add_pod_with_config_map(&cluster, "default", name, 10);
            wait::until("the small pod", || edge.kubectl("get pods -o name").contains(name));
        }
        assert_eq!(times_in_sync(), before, "{}", edge.process.log());

        // The node never had this pod, so its deletion changes nothing in the copy.
        cluster.delete("/api/v1/namespaces/default/pods/large?gracePeriodSeconds=0");
        wait::until_eq("the times in sync", times_in_sync, before + 1);
    });
}
