//! The CRDs' defaults and validation.

use std::fs;

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, text},
    project_path,
};

/// Creates an object, or with `PATCH` changes it, and gives the stored spec or the refusal.
fn store(cluster: &Cluster, method: &str, kind: &str, name: &str, spec: &str) -> Result<Value, String> {
    let spec: Value = serde_yaml::from_str(spec).unwrap();
    let object = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let namespace = if kind == "DnsBinding" { "/namespaces/default" } else { "" };
    let collection = format!("{API}{namespace}/{}s", kind.to_lowercase());
    let path = if method == "PATCH" { format!("{collection}/{name}") } else { collection };
    cluster.request(method, &path, &object).map(|mut stored| stored["spec"].take()).map_err(|(_, why)| why)
}

#[test]
fn every_example_is_valid() {
    let cluster = Cluster::start();
    let applied = cluster.kubectl("apply --validate=strict --warnings-as-errors -f examples/");
    assert!(applied.lines().count() >= fs::read_dir(project_path("examples")).unwrap().count());
    cluster.kubectl("apply --warnings-as-errors -f crds/");

    let objects: Value = serde_json::from_str(&cluster.kubectl("get moorline -A -o json")).unwrap();
    let mut kinds = std::collections::BTreeSet::new();
    for object in objects["items"].as_array().unwrap() {
        use moorline::api::*;
        let (kind, json) = (text(&object["kind"]), object.clone());
        let decoded = match kind {
            "SubnetLease" => serde_json::from_value::<SubnetLease>(json).map(drop),
            "SubnetPool" => serde_json::from_value::<SubnetPool>(json).map(drop),
            "DnsBinding" => serde_json::from_value::<DnsBinding>(json).map(drop),
            "DnsProvider" => serde_json::from_value::<DnsProvider>(json).map(drop),
            "EdgeSync" => serde_json::from_value::<EdgeSync>(json).map(drop),
            _ => serde_json::from_value::<MoorlineConfig>(json).map(drop),
        };
        decoded.unwrap_or_else(|error| panic!("{object}: {error}"));
        kinds.insert(kind);
    }
    assert_eq!(kinds.len(), 6, "a kind has no example");
}

#[test]
fn schemas_apply_defaults_and_refuse_mistakes() {
    let cluster = Cluster::start();
    for (kind, name, spec, defaulted) in [
        (
            "SubnetPool",
            "p",
            "cidrs: [10.0.0.0/16]",
            "{cidrs: [10.0.0.0/16], nodeMaskSize: {ipv4: 24, ipv6: 64}, priority: 0, disabled: false, releaseAfter: 0s}",
        ),
        ("SubnetLease", "pinned", "subnets: ['FD00::/64']", "subnets: ['FD00::/64']"),
        ("SubnetLease", "plain", "null", "{}"),
        ("MoorlineConfig", "default", "null", "{}"),
        (
            "DnsBinding",
            "b",
            "{names: [A.example.com.], source: {nodes: {}}}",
            "{names: [A.example.com.], ttl: 30, source: {nodes: {addressType: Internal, readyOnly: true}}, whenNoneReady: PublishAll, maxAddresses: 100, suspend: false}",
        ),
        (
            "EdgeSync",
            "e",
            "null",
            "{nodeSelector: {matchExpressions: [{key: node-role.kubernetes.io/edge, operator: Exists}]}, services: {backendPods: false}, autonomy: {tolerationSeconds: 86400}}",
        ),
    ] {
        assert_eq!(store(&cluster, "POST", kind, name, spec), Ok(serde_yaml::from_str(defaulted).unwrap()), "{kind}");
    }

    for (method, kind, name, spec, remedy) in [
        ("POST", "SubnetPool", "x", "cidrs: [10.0.0.0]", "such as 10.80.0.0/16"),
        ("POST", "SubnetPool", "x", "cidrs: [10.0.0.0/25]", "raise nodeMaskSize"),
        ("POST", "SubnetPool", "x", "{cidrs: [10.0.0.0/8], releaseAfter: 1d}", "such as 30s, 24h"),
        (
            "POST",
            "SubnetPool",
            "x",
            "{cidrs: [10.0.0.0/8], nodeSelector: {matchExpressions: [{key: a, operator: In}]}}",
            "need values",
        ),
        ("PATCH", "SubnetPool", "p", "cidrs: [10.1.0.0/16]", "can only be added"),
        ("PATCH", "SubnetPool", "p", "nodeMaskSize: {ipv4: 25}", "make another pool"),
        ("POST", "SubnetLease", "x", "subnets: [10.0.0.0/24, 10.0.1.0/24]", "at most one IPv4"),
        ("PATCH", "SubnetLease", "pinned", "subnets: null", "the pin cannot change"),
        ("PATCH", "SubnetLease", "plain", "subnets: [10.0.0.0/24]", "the pin cannot change"),
        ("POST", "DnsBinding", "x", "{names: [a.b], source: {}}", "exactly one of"),
        ("POST", "DnsBinding", "x", "{names: [a.b], source: {nodes: {}, targets: [192.0.2.1]}}", "exactly one of"),
        ("POST", "DnsBinding", "x", "{names: [a.b], source: {targets: [192.0.2.1, c.d]}}", "a single host name"),
        ("POST", "DnsBinding", "x", "{names: [a.b], source: {alias: node/a}}", "node/<name>/internal"),
        ("POST", "DnsBinding", "x", "{names: ['https://a.b'], source: {nodes: {}}}", "one DNS name"),
        ("POST", "DnsProvider", "x", "{zones: [b], namespaceSelector: {}}", "exactly one of"),
        ("POST", "DnsProvider", "x", "{zones: [b], builtin: {}}", "namespaceSelector: Required"),
        ("POST", "DnsBinding", "x", "{names: [a.b], source: {records: [{type: SOA, values: [x]}]}}", "one of A, AAAA"),
        ("POST", "DnsProvider", "x", "{zones: [b], namespaceSelector: {}, webhook: {}, shareWith: [a]}", "conditional"),
        (
            "POST",
            "DnsProvider",
            "x",
            "{zones: [b], namespaceSelector: {}, webhook: {}, deletionPolicy: HandBack}",
            "owners",
        ),
        ("POST", "EdgeSync", "x", "extra: [{apiVersion: v1, kind: Secret, name: a}]", "only the Secrets that its pods"),
        ("POST", "EdgeSync", "x", "extra: [{apiVersion: v1, kind: ConfigMap}]", "exactly one of name and selector"),
        ("POST", "MoorlineConfig", "other", "{}", "must be named default"),
        ("PATCH", "MoorlineConfig", "default", "network: {leaseDuration: 0s}", "at least 1s"),
        ("PATCH", "MoorlineConfig", "default", "network: {backend: udp}", "\"vxlan\", \"host-gw\""),
        ("PATCH", "MoorlineConfig", "default", "network: {port: 70000}", "65535"),
    ] {
        let outcome = store(&cluster, method, kind, name, spec);
        assert!(outcome.as_ref().is_err_and(|why| why.contains(remedy)), "{kind} {spec}: {outcome:?}");
    }
}
