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

use super::{client::version_of, site::*};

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

#[test]
fn kubectl_on_an_offline_node_explains_itself() {
    let mut site = Site::start();
    add_pod(&site.cluster, "till", NODE, &json!({}));
    site.local.wait_for_names(PODS, &["till"]);
    site.edge.set_uplink(State::Cut);
    site.edge.restart();
    assert_eq!(site.edge.kubectl("get all -o name"), "pod/till\nservice/kubernetes\n");
    assert!(site.edge.kubectl("explain pod.spec.containers.image").contains("Container image name"));
    assert!(site.edge.kubectl("explain endpointslices.endpoints").contains("addresses"));
    for write in [&format!("label node {NODE} a=b"), "delete pod till"] {
        assert!(site.edge.try_kubectl(write).unwrap_err().contains("its own copy is read-only"), "{write}");
    }
}

#[test]
fn a_forced_pull_is_lifted_only_while_offline() {
    let site = Site::start();
    let container = json!({"name": "main", "image": "example.com/app", "imagePullPolicy": "Always"});
    add_pod(&site.cluster, "till", NODE, &json!({"containers": [container]}));
    for (uplink, policy) in [(State::Up, "Always"), (State::Cut, "IfNotPresent"), (State::Up, "Always")] {
        site.edge.set_uplink(uplink);
        site.wait_for_value(&format!("{PODS}/till"), "/spec/containers/0/imagePullPolicy", &json!(policy));
    }
}

#[test]
fn a_watch_resumes_after_a_clean_stop_unless_it_has_missed_something() {
    let mut site = Site::start();
    let too_early = version_of(&site.local.get(SERVICES));
    add_service(&site.cluster, "default", "seen", &json!({}));
    site.local.wait_for_names(SERVICES, &["kubernetes", "seen"]);
    let current = version_of(&site.local.get(SERVICES));
    site.edge.process.stop();
    add_service(&site.cluster, "default", "meanwhile", &json!({}));
    site.edge.restart();
    site.local.watch(&format!("{SERVICES}?watch=1&resourceVersion={current}")).wait_for(&["ADDED meanwhile"]);
    site.local.watch(&format!("{SERVICES}?watch=1&resourceVersion={too_early}")).wait_for(&["ERROR"]);

    // The checkpoint is still on disk, but no longer describes the copy.
    site.edge.restart();
    site.local.watch(&format!("{SERVICES}?watch=1&resourceVersion={current}")).wait_for(&["ERROR"]);
}
