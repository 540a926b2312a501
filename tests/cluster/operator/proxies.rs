//! Every outgoing connection follows the proxy settings, through real proxies.

use std::{fs, path::Path};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    edge::Edge,
    operator::Operator,
    ports, programs,
    proxy::{PROXIED_LOOPBACK, Proxy},
    servers::consul::Consul,
};

use super::kubeconfig::{WAS_READ, status, variant};

fn at_proxied_name(kubeconfig: &Path, port: u16) -> std::path::PathBuf {
    let server = json!({"server": format!("https://{PROXIED_LOOPBACK}:{port}"), "tls-server-name": "localhost"});
    variant(kubeconfig, &server, &json!({}))
}

#[test]
fn commands_reach_the_cluster_as_kubectl_does() {
    if !programs::needs(&["tinyproxy", "microsocks"]) {
        return;
    }
    let cluster = Cluster::start();
    let (folder, api_server) = (cluster.plane.folder(), cluster.plane.address);
    let remote = at_proxied_name(&cluster.admin_kubeconfig, api_server.port());
    let dead = format!("http://user:hunter2@{}", ports::reserve());
    let assert_read = |kubeconfig: &Path, environment: &[(&str, &str)]| {
        let said = status(kubeconfig, environment);
        assert!(said.contains(WAS_READ), "{environment:?}: {said}");
    };
    assert_read(&cluster.admin_kubeconfig, &[("HTTPS_PROXY", &dead)]);
    assert_read(&remote, &[("HTTPS_PROXY", &dead), ("NO_PROXY", "*")]);
    assert_read(&remote, &[("https_proxy", "not a URL"), ("no_proxy", PROXIED_LOOPBACK)]);
    let said = status(&remote, &[("HTTPS_PROXY", &dead)]);
    assert!(said.contains("the proxy http://127.0.0.1:") && !said.contains("hunter2"), "{said}");

    for start in [Proxy::http, Proxy::socks] {
        let from_environment = start(folder);
        assert_read(&remote, &[("HTTPS_PROXY", &from_environment.url)]);
        assert!(from_environment.has_carried(api_server));

        let from_kubeconfig = start(folder);
        let kubeconfig = variant(&cluster.admin_kubeconfig, &json!({"proxy-url": from_kubeconfig.url}), &json!({}));
        assert_read(&kubeconfig, &[("HTTPS_PROXY", &dead), ("NO_PROXY", "*")]);
        assert!(from_kubeconfig.has_carried(api_server));
    }
}

#[test]
fn an_edge_node_reaches_the_hub_through_a_proxy() {
    if !programs::needs(&["tinyproxy"]) {
        return;
    }
    let cluster = Cluster::start();
    let (operator, proxy) = (Operator::start(&cluster, &["--controllers=edge"]), Proxy::http(cluster.plane.folder()));
    cluster.add_node("shop", "192.0.2.1", &json!({"metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}}));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    let edge = Edge::launch(&cluster, &operator, "shop", |server| {
        variant(&cluster.node_kubeconfig("shop", server), &json!({"proxy-url": proxy.url}), &json!({}))
    });
    edge.wait_for_copy();
    assert!(proxy.has_carried(edge.hub_link.address) && proxy.has_carried(edge.api_link.address));
    assert!(!edge.process.log().contains("hunter2"));
    assert!(!fs::read_to_string(edge.kubelet_kubeconfig()).unwrap().contains("proxy-url"));
}

#[test]
fn a_provider_is_reached_through_a_proxy() {
    if !programs::needs(&["tinyproxy", "consul"]) {
        return;
    }
    let (cluster, consul) = (Cluster::start(), Consul::start());
    let proxy = Proxy::http(cluster.plane.folder());
    let mut operator = Operator::start(&cluster, &["--controllers=dns"]);
    operator.command.env("HTTP_PROXY", &proxy.url);
    operator.relaunch();
    let mut spec = consul.spec(&cluster);
    spec["namespaceSelector"] = json!({});
    spec["consul"]["address"] = format!("http://{PROXIED_LOOPBACK}:{}", consul.http.port()).into();
    spec["consul"]["tlsSecretRef"] = Value::Null;
    let provider = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsProvider", "metadata": {"name": "consul"}, "spec": spec});
    cluster.create(&format!("{API}/dnsproviders"), &provider);
    cluster.wait_for_condition(&format!("{API}/dnsproviders/consul"), "Ready", "True");
    assert!(proxy.has_carried(consul.http));
}
