//! A node whose Node is deleted, or that is no longer selected.

use serde_json::json;
use support::{cluster::kubectl_with, link::State, wait};

use super::{client::Client, site::*};

const NAMESPACES: &str = "/api/v1/namespaces";

#[test]
fn readers_of_an_unselected_node_are_served_without_wider_rights() {
    let site = Site::start();
    site.cluster.kubectl("annotate namespace default owner=secret");
    add_service(&site.cluster, "default", "web", &json!({}));
    add_slice(&site.cluster, "web", &[]);
    let reader = Client::new(&site.edge.reader_kubeconfig());
    site.cluster.kubectl("delete edgesync shops");
    wait::until("the copy to go", || !site.edge.has_on_disk("v1/services"));

    reader.wait_for_names(SLICES, &["web"]);
    assert_eq!(reader.names(SERVICES), ["kubernetes", "web"]);
    assert_eq!(reader.names("/api/v1/nodes"), [NODE]);
    assert!(reader.names(NAMESPACES).contains(&"default".into()));
    let (slices, namespaces) = (
        reader.watch(&format!("{SLICES}?watch=1&resourceVersion=0")),
        reader.watch(&format!("{NAMESPACES}?watch=1&resourceVersion=0")),
    );
    add_slice(&site.cluster, "new", &[]);
    slices.wait_for(&["ADDED web", "ADDED new"]);
    wait::until("the Namespace", || namespaces.story().contains(&"ADDED default".into()));
    assert!(!json!([reader.get(NAMESPACES), namespaces.events()]).to_string().contains("owner"));
    for (path, expected) in
        [(SECRETS.into(), 403), (format!("{SERVICES}/..%2Fsecrets"), 503), (format!("{NAMESPACES}/../services"), 400)]
    {
        assert_eq!(reader.code(&path), expected, "{path}");
    }
    let as_node = site.cluster.node_kubeconfig(NODE, &site.cluster.plane.url());
    assert!(kubectl_with(&as_node, &["get", "endpointslices"], "").unwrap_err().contains("Forbidden"));

    site.cluster.kubectl("apply -f examples/edge-sync.yaml");
    wait::until("the watch to move to the copy", || slices.has_ended());
}

#[test]
fn a_node_without_a_node_is_named_until_it_is_back() {
    let site = Site::start();
    site.cluster.kubectl(&format!("delete node {NODE}"));
    let named = format!("{NODE} NodeDeleted");
    wait::until_eq("the problems", || status_problems(&site.cluster, &[]), [&*named]);
    assert_eq!(status_problems(&site.cluster, &[NODE]), [named]);
    assert_eq!(Client::new(&site.edge.reader_kubeconfig()).code(SLICES), 503);

    site.cluster.add_node(NODE, "192.0.2.17", &json!({}));
    wait::until_eq("the problems", || status_problems(&site.cluster, &[]), [format!("{NODE} Refused")]);
    site.cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}="));
    wait_for_synced(&site.cluster, NODE, "True/InSync");
    wait::until("the list to empty", || site.cluster.get(SHOPS)["status"]["unregistered"].is_null());
}

#[test]
fn a_registration_that_was_answered_offline_is_repeated_if_the_node_was_deleted() {
    let mut site = Site::start();
    site.edge.set_uplink(State::Cut);
    site.edge.restart();
    site.cluster.kubectl(&format!("delete node {NODE}"));
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE, "labels": {"boot": "offline"}}});
    assert_eq!(site.local.write("POST", "/api/v1/nodes", &node).0, 409);
    site.edge.set_uplink(State::Up);
    wait::until_eq(
        "the Node",
        || site.cluster.get(&format!("/api/v1/nodes/{NODE}"))["metadata"]["labels"]["boot"].clone(),
        "offline",
    );
    wait_for_synced(&site.cluster, NODE, "False/Refused");
}
