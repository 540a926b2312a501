//! An API server that answers 429.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use serde_json::json;
use support::{
    api_proxy::ApiProxy,
    cluster::Cluster,
    control_plane::{Login, Options},
    edge::Edge,
    operator::Operator,
    wait,
};

use super::{client::Client, site::*};

/// Answers 429 to the first `times` requests that have `text`, and counts those.
fn throttle(proxy: &ApiProxy, text: &'static str, times: u32) -> Arc<AtomicU32> {
    let count = Arc::new(AtomicU32::new(0));
    let counted = count.clone();
    proxy.fail(move |request| {
        (request.contains(text) && counted.fetch_add(1, Ordering::Relaxed) < times).then_some(429)
    });
    count
}

#[test]
fn a_throttled_watch_drops_no_session() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    let operator = Operator::launch(&cluster, &proxy.kubeconfig, EDGE_ONLY);
    let site = Site::on(cluster, operator);
    site.wait_for_counts([1, 1, 1]);
    let refused = throttle(&proxy, "runtimeclasses", u32::MAX);
    proxy.cut_watches();
    wait::until("several refusals", || refused.load(Ordering::Relaxed) >= 4);
    add_service(&site.cluster, "default", "meanwhile", &json!({}));
    site.local.wait_for_names(SERVICES, &["kubernetes", "meanwhile"]);
    assert!(!site.edge.process.log().contains("lost the hub"));
}

#[test]
fn a_throttled_token_review_is_waited_for() {
    let tokens = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tokens, "of-a-node,system:node:shop-1,1,system:nodes\n").unwrap();
    let api_server_flags = vec![format!("--token-auth-file={}", tokens.path().display())];
    let cluster = Cluster::bare(&Options { api_server_flags, ..Options::default() });
    cluster.install();
    add_edge_node(&cluster, NODE);
    add_edge_sync(&cluster, "shops", &json!({}));
    let proxy = ApiProxy::start(&cluster);
    let operator = Operator::launch(&cluster, &proxy.kubeconfig, EDGE_ONLY);
    cluster.wait_for_condition(SHOPS, "Ready", "True");
    let reviews = throttle(&proxy, "tokenreviews", 1);
    let edge =
        Edge::launch(&cluster, &operator, NODE, |server| cluster.plane.kubeconfig(server, Login::Token("of-a-node")));
    edge.wait_for_copy();
    assert!(reviews.load(Ordering::Relaxed) >= 2 && !edge.process.log().contains("cannot have the token checked"));
}

#[test]
fn retry_after_reaches_the_kubelet() {
    let cluster = Cluster::start();
    let (operator, proxy) = (Operator::start(&cluster, EDGE_ONLY), ApiProxy::start(&cluster));
    throttle(&proxy, "/namespaces/default/", u32::MAX);
    let edge = Edge::launch(&cluster, &operator, NODE, |_| proxy.kubeconfig.clone());
    let local = Client::new(&edge.kubelet_kubeconfig());
    for (method, path) in [("POST", "serviceaccounts/default/token"), ("PATCH", "pods/a/status"), ("POST", "events")] {
        let answer = local.retry_after(method, &format!("/api/v1/namespaces/default/{path}"), &json!({}));
        assert_eq!(answer, (429, Some("2".into())), "{path}");
    }
}
