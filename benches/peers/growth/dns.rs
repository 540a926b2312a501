//! The sources and the providers of DNS names.

use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, condition},
    dns,
    operator::Operator,
    servers::{cloudflare::Cloudflare, consul::Consul, moto::Moto, nameserver::Nameserver, webhook::Webhook},
};

use super::{Reading, command_time, cost};
use crate::{load, measure};

const ZONE: &str = "example.com";
const CHANGES: usize = 20;

fn add_builtin(cluster: &Cluster, source_kind: &str) {
    load::add_provider(
        cluster,
        "builtin",
        json!({"zones": [ZONE], "builtin": {}, "sources": {"kinds": [source_kind]}}),
    );
}

fn target(number: usize) -> Value {
    json!({"targets": [load::address(number)]})
}

/// Starts the operator among the waiting objects, and measures until `bindings` are Ready.
fn publish(cluster: &Cluster, bindings: usize) -> (Operator, Reading) {
    let flags = ["--controllers=dns", "--dns-annotations=external-dns"];
    let mut changes = load::changes(cluster, &format!("{API}/dnsbindings"));
    let operator = Operator::launch(cluster, &cluster.account_kubeconfig("moorline-operator"), &flags);
    let mut ready = HashSet::new();
    let reading = cost(&operator, || {
        while ready.len() < bindings {
            let binding = changes.next().unwrap();
            if condition(&binding, "Ready")["status"] == "True" {
                ready.insert(binding["metadata"]["name"].to_string());
            }
        }
    });
    (operator, ("publishing them", reading))
}

/// The operator's mean CPU time for a change, after which `name` has the address that `change` was given.
fn change_cost(operator: &Operator, name: &str, change: impl Fn(String)) -> Reading {
    let before = measure::when_still(|| measure::cpu_time(&operator.process).as_millis() / 20) * 20;
    for number in 0..CHANGES {
        let address = load::address(20_000 + number).to_string();
        change(address.clone());
        dns::wait_for(operator.dns, name, "A", &[&address]);
        // Longer than the delay of a status write, so that changes do not share one.
        std::thread::sleep(Duration::from_millis(300));
    }
    let spent = measure::cpu_time(&operator.process).as_millis() - before;
    ("CPU for one change", format!("{:.0} ms", spent as f64 / CHANGES as f64))
}

pub fn ingresses(cluster: &Cluster, count: usize) -> Vec<Reading> {
    add_builtin(cluster, "Ingress");
    let collection = "/apis/networking.k8s.io/v1/namespaces/default/ingresses";
    let set_address = |number: usize, address: String| {
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}});
        cluster.patch(&format!("{collection}/web-{number}/status"), &status);
    };
    load::in_parallel(count, |number| {
        let spec = json!({"rules": [{"host": format!("web-{number}.{ZONE}")}]});
        cluster.create(collection, &json!({"metadata": {"name": format!("web-{number}")}, "spec": spec}));
        set_address(number, load::address(number).to_string());
    });
    let (operator, published) = publish(cluster, count);
    vec![published, change_cost(&operator, &format!("web-0.{ZONE}"), |address| set_address(0, address))]
}

pub fn routes(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let api_version = "gateway.networking.k8s.io/v1";
    let add = |kind: &str, name: String, spec: Value, status: Value| {
        let collection = format!("/apis/{api_version}/namespaces/default/{}s", kind.to_lowercase());
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        cluster.create(&collection, &object);
        cluster.patch(&format!("{collection}/{name}/status"), &json!({"status": status}));
    };
    ["Gateway", "HTTPRoute"].iter().for_each(|kind| cluster.install_crd(&format!("{kind}.{api_version}")));
    add_builtin(cluster, "HTTPRoute");
    let spec = json!({"gatewayClassName": "any", "listeners": [{"name": "web", "port": 80, "protocol": "HTTP"}]});
    add("Gateway", "public".into(), spec, json!({"addresses": [{"type": "IPAddress", "value": "192.0.2.1"}]}));
    load::in_parallel(count, |number| {
        let (parent, accepted) = (json!({"name": "public"}), json!({"type": "Accepted", "status": "True"}));
        let spec = json!({"hostnames": [format!("web-{number}.{ZONE}")], "parentRefs": [parent]});
        let status = json!({"parents": [{"parentRef": parent, "conditions": [accepted]}]});
        add("HTTPRoute", format!("web-{number}"), spec, status);
    });
    vec![publish(cluster, count).1]
}

pub fn one_large_endpoint(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let api_version = "externaldns.k8s.io/v1alpha1";
    cluster.install_crd(&format!("DNSEndpoint.{api_version}"));
    add_builtin(cluster, "DNSEndpoint");
    let spec = |first_address: String| {
        let endpoint = |number| {
            let address = if number == 0 { first_address.clone() } else { load::address(number).to_string() };
            json!({"dnsName": format!("web-{number}.{ZONE}"), "recordType": "A", "targets": [address]})
        };
        json!({"endpoints": (0..count).map(endpoint).collect::<Vec<_>>()})
    };
    let collection = format!("/apis/{api_version}/namespaces/default/dnsendpoints");
    let first = spec("192.0.2.1".into());
    let object = json!({"apiVersion": api_version, "kind": "DNSEndpoint", "metadata": {"name": "all"}, "spec": first});
    cluster.create(&collection, &object);
    let (operator, published) = publish(cluster, count);
    let change = |address| drop(cluster.patch(&format!("{collection}/all"), &json!({"spec": spec(address)})));
    vec![published, change_cost(&operator, &format!("web-0.{ZONE}"), change)]
}

pub fn shared_name(cluster: &Cluster, count: usize) -> Vec<Reading> {
    load::in_parallel(count, |number| {
        let spec = json!({"names": ["web.moorline.internal"], "shared": true, "source": target(number)});
        load::add_binding(cluster, &format!("web-{number}"), spec);
    });
    vec![publish(cluster, count).1]
}

pub fn headless_service(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let spec = json!({"clusterIP": "None", "ports": [{"port": 80}]});
    cluster.create("/api/v1/namespaces/default/services", &json!({"metadata": {"name": "db"}, "spec": spec}));
    let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    let endpoints = |slice: usize| -> Value {
        let endpoint = |number| json!({"addresses": [load::address(number)], "hostname": format!("db-{number}")});
        (slice * 100..(slice + 1) * 100).map(endpoint).collect()
    };
    load::in_parallel(count / 100, |slice| {
        let metadata = json!({"name": format!("db-{slice}"), "labels": {"kubernetes.io/service-name": "db"}});
        cluster.create(slices, &json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints(slice)}));
    });
    load::add_binding(
        cluster,
        "db",
        json!({"names": ["{pod}.moorline.internal"], "source": {"service": {"name": "db"}}}),
    );
    let (operator, published) = publish(cluster, 1);
    let change = |address: String| {
        let mut endpoints = endpoints(0);
        endpoints[0]["addresses"] = json!([address]);
        cluster.patch(&format!("{slices}/db-0"), &json!({"endpoints": endpoints}));
    };
    vec![published, change_cost(&operator, "db-0.moorline.internal", change)]
}

pub fn delegations(cluster: &Cluster, count: usize) -> Vec<Reading> {
    load::add_provider(cluster, "builtin", json!({"zones": [ZONE], "builtin": {}, "allowedTypes": ["A", "NS"]}));
    load::in_parallel(count, |number| {
        let servers = json!({"records": [{"type": "NS", "values": ["ns.example.net"]}]});
        load::add_name(cluster, number, ZONE, &servers);
        let names: Vec<_> = (0..100).map(|each| format!("web-{number}-{each}.{ZONE}")).collect();
        load::add_binding(cluster, &format!("web-{number}"), json!({"names": names, "source": target(number)}));
    });
    vec![publish(cluster, 2 * count).1]
}

pub fn many_providers(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let zone = |number: usize| format!("zone-{number}.{ZONE}");
    load::in_parallel(count, |number| {
        load::add_provider(cluster, &format!("zone-{number}"), json!({"zones": [zone(number)], "builtin": {}}));
    });
    load::in_parallel(20 * count, |number| load::add_name(cluster, number, &zone(number / 20), &target(number)));
    vec![publish(cluster, 20 * count).1]
}

fn at_provider(cluster: &Cluster, count: usize, zone: &str, spec: Value) -> Vec<Reading> {
    load::add_provider(cluster, "external", spec);
    load::in_parallel(count, |number| load::add_name(cluster, number, zone, &target(number)));
    let (_operator, published) = publish(cluster, count);
    vec![published, ("`moorline plan`", command_time(cluster, "plan"))]
}

pub fn at_bind(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let server = Nameserver::bind(true, "");
    at_provider(cluster, count, ZONE, server.spec(cluster))
}

pub fn at_consul(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let server = Consul::start();
    at_provider(cluster, count, "service.consul", server.spec(cluster))
}

pub fn at_route53(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let server = Moto::start();
    at_provider(cluster, count, ZONE, server.spec(cluster))
}

pub fn at_cloudflare(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let server = Cloudflare::start();
    at_provider(cluster, count, ZONE, server.spec(cluster))
}

pub fn at_webhook(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let server = Webhook::start();
    let mut readings = at_provider(cluster, count, ZONE, server.spec());
    readings.push(("listings of the zone", server.0.state().listings.to_string()));
    readings
}

pub fn as_dns_endpoints(cluster: &Cluster, count: usize) -> Vec<Reading> {
    cluster.install_crd("DNSEndpoint.externaldns.k8s.io/v1alpha1");
    at_provider(cluster, count, ZONE, json!({"zones": [ZONE], "dnsEndpoint": {}}))
}

pub fn zone_transfers(cluster: &Cluster, count: usize) -> Vec<Reading> {
    const BINDINGS: usize = 400;
    load::add_provider(cluster, "builtin", json!({"zones": [ZONE], "builtin": {"allowTransfer": ["127.0.0.0/8"]}}));
    load::in_parallel(BINDINGS, |number| {
        let names: Vec<_> = (0..count / BINDINGS).map(|each| format!("web-{number}-{each}.{ZONE}")).collect();
        load::add_binding(cluster, &format!("web-{number}"), json!({"names": names, "source": target(number)}));
    });
    let operator = publish(cluster, BINDINGS).0;
    let transfers = || (0..20).for_each(|_| assert!(dns::query(operator.dns, ZONE, "AXFR").0.answers.len() > count));
    vec![("20 transfers", cost(&operator, transfers))]
}
