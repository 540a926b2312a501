//! What a kubelet needs beyond its pods, and a node's first start.

use serde_json::json;
use support::{
    cluster::{Cluster, text},
    control_plane::Options,
    edge::Edge,
    link::State,
    operator::Operator,
    wait,
};

use super::site::*;

const CERTIFICATES: &str = "/apis/certificates.k8s.io/v1beta1";

#[test]
fn an_api_that_is_not_copied_is_unavailable_offline() {
    let mut site = Site::start();
    site.edge.set_uplink(State::Cut);
    site.edge.restart();
    for path in [CERTIFICATES, "/apis/certificates.k8s.io", "/apis/example.com/v1"] {
        assert_eq!(site.local.code(path), 503, "{path}");
    }
    assert_eq!(site.local.code("/apis/node.k8s.io/v1"), 200);
}

#[test]
fn cluster_trust_bundles_are_served_offline() {
    let flags = ["--feature-gates=ClusterTrustBundle=true", "--runtime-config=certificates.k8s.io/v1beta1=true"];
    let cluster = Cluster::bare(&Options { api_server_flags: flags.map(String::from).into(), ..Options::default() });
    cluster.install();
    let operator = Operator::start(&cluster, EDGE_ONLY);
    let mut site = Site::on(cluster, operator);
    let bundles = format!("{CERTIFICATES}/clustertrustbundles");
    let bundle = json!({"metadata": {"name": "shop"}, "spec": {"trustBundle": site.cluster.plane.authority.pem()}});
    site.cluster.create(&bundles, &bundle);
    site.edge.set_uplink(State::Cut);
    site.edge.hub_link.set(State::Up);
    wait::until("the bundle", || site.local.names(&bundles).contains(&"shop".into()));

    site.edge.set_uplink(State::Cut);
    site.edge.restart();
    assert_eq!(text(&site.local.get(CERTIFICATES)["resources"][0]["name"]), "clustertrustbundles");
    assert_eq!(site.local.get(&format!("{bundles}/shop"))["spec"], bundle["spec"]);
}

#[test]
fn a_first_start_logs_no_error() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, EDGE_ONLY);
    cluster.add_node(NODE, "192.0.2.17", &json!({}));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    let edge = Edge::launch(&cluster, &operator, NODE, |server| cluster.node_kubeconfig(NODE, server));
    edge.process.wait_for_log("no EdgeSync selects the node");
    cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}="));
    edge.wait_for_copy();
    for log in [edge.process.log(), operator.process.log()] {
        assert!(!log.contains("ERROR"), "{log}");
    }
}
