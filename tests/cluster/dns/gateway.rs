//! Gateway API routes, and the sources `gateway` and `ingress`.

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    dns,
    operator::Operator,
};

use super::{ONLY_DNS, balance, bind, create_all, edit, install_gateway_api, provide, ready_saying};

const GATEWAY_API: &str = "/apis/gateway.networking.k8s.io/v1/namespaces";
const OBJECTS: &str = "
- kind: Gateway
  metadata: {name: public, namespace: infra}
  spec:
    gatewayClassName: envoy
    listeners:
      - {name: web, port: 80, protocol: HTTP, allowedRoutes: {namespaces: {from: Selector, selector: {matchLabels: {web: 'yes'}}}}}
  status: {addresses: [{type: IPAddress, value: 203.0.113.1}]}
- kind: Gateway
  metadata: {name: own}
  spec: {gatewayClassName: envoy, listeners: [{name: web, port: 80, protocol: HTTP}]}
  status: {addresses: [{type: IPAddress, value: 203.0.113.2}]}
- kind: HTTPRoute
  metadata: {name: shop}
  spec: {hostnames: [shop.example.com], parentRefs: [{name: public, namespace: infra}, {name: own}]}
- kind: Ingress
  metadata: {name: web}
  spec: {rules: [{host: ingress.example.com}]}
";

/// Sets the route's status for both Gateways, as their controller would.
fn report(cluster: &Cluster, route: &str, accepted: &str, observed_generation: i64) {
    let condition = json!({
        "type": "Accepted", "status": accepted, "observedGeneration": observed_generation,
        "reason": "Checked", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let parents = [json!({"name": "public", "namespace": "infra"}), json!({"name": "own"})];
    let parents = parents
        .map(|parent| json!({"parentRef": parent, "controllerName": "example.com/envoy", "conditions": [condition]}));
    cluster.patch(&format!("{route}/status"), &json!({"status": {"parents": parents}}));
}

#[test]
fn a_route_has_names_while_a_gateway_accepts_it() {
    let cluster = &Cluster::start();
    let mut operator = Operator::start(cluster, &[ONLY_DNS, "--dns-annotations=external-dns", "--leader-elect=false"]);
    let (server, route) = (operator.dns, format!("{GATEWAY_API}/default/httproutes/shop"));
    let shows = |name: &str, expected: &[&str]| dns::wait_for(server, &format!("{name}.example.com"), "A", expected);
    let provider = provide(
        cluster,
        "public",
        json!({"zones": ["example.com"], "builtin": {}, "sources": {"kinds": ["HTTPRoute"]}}),
    );
    let by_hand =
        bind(cluster, "by-hand", json!({"names": ["own.example.com"], "source": {"gateway": {"name": "own"}}}));
    ready_saying(cluster, &by_hand, "False/SourceNotFound", "The Gateway default/own does not exist");

    // The CRDs come after the operator has looked for them.
    install_gateway_api(cluster);
    cluster.add_namespace("infra");
    create_all(cluster, OBJECTS);
    shows("own", &["203.0.113.2"]);
    report(cluster, &route, "True", 1);
    shows("shop", &["203.0.113.2"]);
    cluster.kubectl("label namespace default web=yes");
    shows("shop", &["203.0.113.1", "203.0.113.2"]);

    // Each filter can tell Gateways of one class apart.
    cluster.patch(&format!("{GATEWAY_API}/infra/gateways/public"), &json!({"metadata": {"labels": {"public": "yes"}}}));
    for (field, value, address) in [
        ("gatewayNames", json!(["own"]), "203.0.113.2"),
        ("gatewayNamespaces", json!(["infra"]), "203.0.113.1"),
        ("gatewaySelector", json!({"matchLabels": {"public": "yes"}}), "203.0.113.1"),
    ] {
        edit(cluster, &provider, json!({"sources": {field: value}}));
        shows("shop", &[address]);
        edit(cluster, &provider, json!({"sources": {field: null}}));
        shows("shop", &["203.0.113.1", "203.0.113.2"]);
    }

    // A wiped status removes no record and adds none, even across a restart. The addresses are still followed.
    let set_addresses = |gateway: &str, addresses: Value| {
        cluster.patch(&format!("{GATEWAY_API}/{gateway}/status"), &json!({"status": {"addresses": addresses}}));
    };
    cluster.patch(&format!("{route}/status"), &json!({"status": {"parents": []}}));
    set_addresses("infra/gateways/public", json!([]));
    edit(cluster, &route, json!({"hostnames": ["shop.example.com", "new.example.com"]}));
    operator.relaunch();
    set_addresses("default/gateways/own", json!([{"value": "203.0.113.3"}]));
    shows("shop", &["203.0.113.1", "203.0.113.3"]);
    shows("new", &[]);

    // A stale refusal removes nothing either, but a parent that leaves the spec goes at once.
    report(cluster, &route, "False", 1);
    edit(cluster, &route, json!({"parentRefs": [{"name": "own"}]}));
    shows("shop", &["203.0.113.3"]);
    report(cluster, &route, "True", 3);
    shows("new", &["203.0.113.3"]);
    report(cluster, &route, "False", 3);
    shows("shop", &[]);

    edit(cluster, &by_hand, json!({"source": {"gateway": null, "ingress": {"name": "web"}}}));
    ready_saying(cluster, &by_hand, "False/SourceNotFound", "The Ingress has no address yet");
    balance(cluster, "/apis/networking.k8s.io/v1/namespaces/default/ingresses/web", json!({"ip": "203.0.113.4"}));
    shows("own", &["203.0.113.4"]);
    shows("ingress", &[]);
    support::wait::until_eq("the bindings", || cluster.list(&format!("{API}/dnsbindings")).len(), 1);
}
