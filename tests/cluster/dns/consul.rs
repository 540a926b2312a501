//! Consul, over TLS and under ACLs.

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, text},
    dns,
    operator::Operator,
    programs,
    servers::{
        consul::{AGENT, Consul},
        put_secret,
    },
    wait,
};

use super::{
    ONLY_DNS, add_service, bind, create_all, edit, pointing, problems, provide, ready, ready_saying, remove,
    throughout, warned,
};

#[test]
fn node_port_services_are_synced_into_consul() {
    if !programs::needs(&["consul"]) {
        return;
    }
    let (cluster, consul) = (Cluster::start(), Consul::start());
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    cluster.add_node(AGENT, "192.0.2.1", &json!({}));
    cluster.add_node("shop-2", "192.0.2.2", &json!({}));
    let provider = provide(&cluster, "consul", consul.spec(&cluster));
    let sync = json!({"selector": {"matchLabels": {"consul": "yes"}}, "nameTemplate": "{service}-{namespace}"});
    edit(&cluster, &provider, json!({"consul": {"syncServices": sync}}));

    three_ports_two_nodes_and_two_namespaces_give_12_instances(&cluster, &consul);
    anti_entropy_removes_none_of_our_instances(&consul, || {
        a_denied_service_holds_up_no_other_and_a_large_one_is_split(&cluster, &consul);
        a_restart_with_300_services_rewrites_nothing(&cluster, &consul, &mut operator);
        a_recreated_provider_rewrites_nothing(&cluster, &consul, &provider);
    });
    a_lost_catalog_is_refilled_at_the_next_change(&cluster, &consul);

    edit(&cluster, &provider, json!({"consul": {"nodeName": AGENT}}));
    assert!(ready(&cluster, &provider, "False/Conflict").contains("nodeName"));
    put_secret(&cluster, "consul", &[("token", "00000000-0000-0000-0000-00000000dead")]);
    assert!(ready(&cluster, &provider, "False/Unauthorized").contains("ACL token"));
    edit(&cluster, &provider, json!({"consul": {"address": format!("https://{}", consul.http)}}));
    ready(&cluster, &provider, "False/Unreachable");
}

fn add_node_port(cluster: &Cluster, namespace: &str, name: &str, ports: Value) {
    let spec = json!({"type": "NodePort", "ports": ports});
    add_service(cluster, namespace, json!({"name": name, "labels": {"consul": "yes"}}), spec);
}

fn three_ports_two_nodes_and_two_namespaces_give_12_instances(cluster: &Cluster, consul: &Consul) {
    let mut expected = Vec::new();
    add_service(
        cluster,
        "default",
        json!({"name": "unselected"}),
        json!({"type": "NodePort", "ports": [{"port": 80}]}),
    );
    for (namespace, first_port) in [("east", 30010), ("west", 30020)] {
        let ports = ["admin", "grpc", "http"].into_iter().zip(first_port..);
        for (name, port) in ports.clone() {
            expected.extend([1, 2].map(|node| format!("web-{namespace}-{name} 192.0.2.{node} {port}")));
        }
        cluster.add_namespace(namespace);
        add_node_port(
            cluster,
            namespace,
            "web",
            ports.map(|(name, port)| json!({"name": name, "port": port, "nodePort": port})).collect(),
        );
    }
    let seen = || {
        let line = |found: &Value| format!("{} {} {}", text(&found["Service"]), text(&found["Address"]), found["Port"]);
        let mut lines: Vec<_> = consul.instances().iter().map(line).collect();
        lines.sort();
        lines
    };
    wait::until_eq("the instances", seen, expected);
    assert!(!json!(consul.instances()).to_string().contains("\"k8s\""));
    let srv = dns::values(consul.dns, "web-west-http.service.consul", "SRV");
    assert_eq!(srv.iter().map(|srv| srv.split(' ').nth(2).unwrap()).collect::<Vec<_>>(), ["30022"; 2]);
}

fn anti_entropy_removes_none_of_our_instances(consul: &Consul, meanwhile: impl FnOnce()) {
    // Anti-entropy runs every one to two minutes. It removes this instance on the agent's node, which shows that it ran.
    let bait = json!({"Node": AGENT, "Address": "127.0.0.1", "SkipNodeUpdate": true, "Service": {"Service": "bait"}});
    consul.call("PUT /v1/catalog/register", &bait);
    let before = consul.instances();
    meanwhile();
    wait::until_eq("anti-entropy", || consul.call("GET /v1/catalog/service/bait", &Value::Null), json!([]));
    let after = consul.instances();
    assert!(before.iter().all(|instance| after.contains(instance)));
}

fn a_denied_service_holds_up_no_other_and_a_large_one_is_split(cluster: &Cluster, consul: &Consul) {
    let targets: Vec<_> = (1..=90).map(|n| format!("198.51.100.{n}")).collect();
    let mut spec = pointing(&["vault.service.consul", "big.service.consul", "a.b.service.consul"], &[]);
    json_patch::merge(&mut spec, &json!({"source": {"targets": targets}, "tags": ["blue"]}));
    let path = bind(cluster, "big", spec);
    ready(cluster, &path, "False");
    assert_eq!(problems(cluster, &path), ["a.b.service.consul InvalidName", "vault.service.consul ProviderError"]);
    assert_eq!(dns::over_tcp(consul.dns, &dns::question("blue.big.service.consul", "A")).unwrap().values().len(), 90);
    remove(cluster, &path);
    assert_eq!(consul.instances().len(), 12);
}

fn a_restart_with_300_services_rewrites_nothing(cluster: &Cluster, consul: &Consul, operator: &mut Operator) {
    (2..300).for_each(|n| add_node_port(cluster, "default", &format!("s{n}"), json!([{"port": 80}])));
    wait::until_eq("the instances", || consul.instances().len(), 12 + 298 * 2);
    let (settled, before) = (cluster.settled_writes(), consul.instances());
    let services = || {
        let all = consul.call("GET /v1/catalog/services", &Value::Null);
        all.as_object().unwrap().keys().filter(|name| !["consul", "bait"].contains(&name.as_str())).count()
    };
    throughout(
        "every service was there",
        || services() == 6 + 298,
        || {
            operator.relaunch();
            operator.wait_until_ready();
            wait::until_eq("the provider", || operator.metric("dns_provider_up"), 1.0);
            assert_eq!(cluster.settled_writes(), settled);
        },
    );
    // The instances include their ModifyIndex, so a rewrite would show.
    assert_eq!(consul.instances(), before);
}

fn a_recreated_provider_rewrites_nothing(cluster: &Cluster, consul: &Consul, provider: &str) {
    edit(cluster, provider, json!({"deletionPolicy": "Retain"}));
    let (spec, before) = (cluster.get(provider)["spec"].take(), consul.instances());
    let bindings = || cluster.list(&format!("{API}/dnsbindings")).len();
    remove(cluster, provider);
    wait::until_eq("the derived bindings", bindings, 0);
    cluster.settled_writes();
    provide(cluster, "consul", spec);
    wait::until_eq("the derived bindings", bindings, 300);
    cluster.settled_writes();
    assert_eq!(consul.instances(), before);
}

fn a_lost_catalog_is_refilled_at_the_next_change(cluster: &Cluster, consul: &Consul) {
    let count = consul.instances().len();
    for node in consul.nodes().into_iter().filter(|node| node != AGENT) {
        consul.call("PUT /v1/catalog/deregister", &json!({"Node": node}));
    }
    add_node_port(cluster, "default", "newcomer", json!([{"port": 80}]));
    wait::until_eq("the instances", || consul.instances().len(), count + 2);
}

#[test]
fn the_annotations_of_consul_k8s_apply_or_get_a_warning() {
    if !programs::needs(&["consul"]) {
        return;
    }
    let (cluster, consul) = (&Cluster::start(), Consul::start());
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    cluster.add_node("n1", "192.0.2.1", &json!({}));
    let objects = "
        - kind: Service
          metadata:
            name: cart
            labels: {consul: 'yes'}
            annotations: {C-name: checkout, C-tags: 'blue, a\\,b', C-meta-team: shop, C-port: grpc, C-weight: '5'}
          spec: {type: NodePort, ports: [{name: http, port: 80, nodePort: 30080}, {name: grpc, port: 81, nodePort: 30081}]}
        - {kind: Service, metadata: {name: out, labels: {consul: 'yes'}, annotations: {C-sync: 'false'}}, spec: {type: NodePort, ports: [{port: 80}]}}
        - {kind: Service, metadata: {name: in, annotations: {C-sync: 'true', C-port: '8443'}}, spec: {type: NodePort, ports: [{port: 80}]}}
        - kind: Service
          metadata: {name: lb, labels: {consul: 'yes'}}
          spec: {type: LoadBalancer, ports: [{port: 443}]}
          status: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}
        - {kind: Service, metadata: {name: db, labels: {consul: 'yes'}}, spec: {ports: [{port: 5432}]}}
        - kind: EndpointSlice
          metadata: {name: db-1, labels: {kubernetes.io/service-name: db}}
          addressType: IPv4
          endpoints: [{addresses: [10.2.0.1]}]
          ports: [{port: 15432}]
    ";
    create_all(cluster, &objects.replace("C-", "consul.hashicorp.com/service-"));
    let provider = provide(cluster, "consul", consul.spec(cluster));
    edit(cluster, &provider, json!({"consul": {"syncServices": {"selector": {"matchLabels": {"consul": "yes"}}}}}));
    let seen = || {
        let line = |found: &Value| format!("{} {} {}", text(&found["Service"]), text(&found["Address"]), found["Port"]);
        consul.instances().iter().map(line).collect::<Vec<_>>()
    };
    wait::until_eq("the instances", seen, ["cart-grpc 192.0.2.1 30081", "cart-http 192.0.2.1 30080"]);
    let instance = consul.instances().remove(0);
    assert_eq!((&instance["Tags"], &instance["Meta"]["team"]), (&json!(["blue", "a,b"]), &json!("shop")));
    for (service, remedy) in [
        ("cart", "allowRename"),
        ("cart", "singlePort"),
        ("cart", "service-weight"),
        ("in", "allowOptIn"),
        ("lb", "serviceTypes"),
    ] {
        warned(cluster, service, remedy);
    }

    let types = ["NodePort", "LoadBalancer", "ClusterIP"];
    let options = json!({"allowRename": true, "allowOptIn": true, "singlePort": true, "serviceTypes": types});
    edit(cluster, &provider, json!({"consul": {"syncServices": options}}));
    wait::until_eq(
        "the instances",
        seen,
        ["checkout 192.0.2.1 30081", "db 10.2.0.1 15432", "in 192.0.2.1 8443", "lb 203.0.113.1 443"],
    );
}

#[test]
fn a_second_provider_on_the_same_node_cannot_take_a_service() {
    if !programs::needs(&["consul"]) {
        return;
    }
    let (cluster, consul) = (&Cluster::start(), Consul::start());
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    let spec = consul.spec(cluster);
    let bind_through = |provider: &str, address| {
        ready(cluster, &provide(cluster, provider, spec.clone()), "True");
        let spec = json!({"names": ["web.service.consul"], "provider": provider, "source": {"targets": [address]}});
        bind(cluster, provider, spec)
    };
    let addresses = || consul.instances().iter().map(|found| found["Address"].clone()).collect::<Vec<_>>();
    let first = bind_through("first", "192.0.2.1");
    ready(cluster, &first, "True");
    let second = bind_through("second", "192.0.2.2");
    ready_saying(cluster, &second, "False/Conflict", "DnsProvider first");
    remove(cluster, &second);
    assert_eq!(addresses(), ["192.0.2.1"]);
}

#[test]
fn what_a_token_cannot_see_does_not_count_as_gone() {
    if !programs::needs(&["consul"]) {
        return;
    }
    let (cluster, consul) = (&Cluster::start(), Consul::start());
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    let mut spec = consul.spec(cluster);
    // The server's certificate does not name this host.
    let by_other_name = json!({"address": format!("localhost:{}", consul.https.port()), "tlsServerName": "server.dc1.consul", "datacenter": "DC1"});
    json_patch::merge(&mut spec, &json!({"consul": by_other_name}));
    let provider = provide(cluster, "consul", spec.clone());
    let path = bind(cluster, "web", pointing(&["web.service.consul"], &["192.0.2.1"]));
    ready(cluster, &path, "True");

    // Another provider on the same node, to which the node looks empty, does not take the node with it.
    let node_only = consul.token("node-only", r#"node_prefix "" { policy = "write" }"#);
    put_secret(cluster, "narrow", &[("token", &node_only)]);
    json_patch::merge(&mut spec, &json!({"zones": ["other.consul"], "consul": {"tokenSecretRef": {"name": "narrow"}}}));
    let narrow = provide(cluster, "narrow", spec);
    ready(cluster, &narrow, "True");
    remove(cluster, &narrow);
    assert_eq!(consul.instances().len(), 1);

    put_secret(cluster, "consul", &[("token", &node_only)]);
    ready_saying(cluster, &provider, "False/Unauthorized", "none of the services");
    cluster.delete(&path);
    ready_saying(cluster, &path, "False", "Deletion waits");
    put_secret(
        cluster,
        "consul",
        &[("token", &consul.token("services-only", r#"service_prefix "" { policy = "write" }"#))],
    );
    ready_saying(cluster, &provider, "False/Unauthorized", "no access to the node");
    let full = consul.token("full", r#"node_prefix "" { policy = "write" } service_prefix "" { policy = "write" }"#);
    put_secret(cluster, "consul", &[("token", &full)]);
    wait::until_eq("the binding", || cluster.get(&path), Value::Null);
    assert_eq!(consul.instances().len(), 0);

    edit(cluster, &provider, json!({"consul": {"tlsServerName": null}}));
    ready_saying(cluster, &provider, "False/Unreachable", "certificate");
}
