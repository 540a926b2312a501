//! The behaviour that every provider must have. Each provider runs the same scenario.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, text},
    dns,
    operator::Operator,
    programs,
    servers::{consul::Consul, moto::Moto, nameserver::Nameserver},
    wait,
};

use super::{ONLY_DNS, bind, edit, plan, pointing, provide, ready, remove};

struct Subject<'a> {
    zone: &'a str,
    spec: Value,
    /// The sorted values of a name and type, as the provider's clients would get them.
    read: &'a dyn Fn(&Operator, &str, &str) -> Vec<String>,
    /// Changes the A records of a name directly at the provider. `None` for the built-in server, which allows no edits.
    tamper: Option<&'a dyn Fn(&str)>,
}

fn conforms(cluster: &Cluster, Subject { zone, mut spec, read, tamper }: Subject) {
    let mut operator = Operator::start(cluster, &[ONLY_DNS]);
    let [web, renamed, fixed, leftover] =
        ["web", "renamed", "fixed", "leftover"].map(|label| format!("{label}.{zone}"));
    let shows = |operator: &Operator, name: &str, expected: &[&str]| {
        wait::until_eq(name, || read(operator, name, "A"), expected);
    };
    // Only with an external provider does a finalizer wait until the records are gone.
    let is_gone = |operator: &Operator, name: &str| match tamper {
        Some(_) => assert_eq!(read(operator, name, "A"), [""; 0]),
        None => shows(operator, name, &[]),
    };
    cluster.add_node("a", "192.0.2.1", &json!({}));
    cluster.add_node("b", "192.0.2.2", &json!({}));

    // A dry run reports what it would do, and writes nothing.
    json_patch::merge(&mut spec, &json!({"dryRun": true}));
    let provider = provide(cluster, "subject", spec.clone());
    let nodes = bind(cluster, "nodes", json!({"names": [web.to_uppercase() + "."], "source": {"nodes": {}}}));
    ready(cluster, &provider, "True/DryRun");
    ready(cluster, &nodes, "False/DryRun");
    assert_eq!(plan(cluster, "subject"), [format!("create {web}")]);
    shows(&operator, &web, &[]);

    // Ready means that the records are there, and they follow their source.
    edit(cluster, &provider, json!({"dryRun": false}));
    ready(cluster, &nodes, "True");
    assert_eq!(read(&operator, &web, "A"), ["192.0.2.1", "192.0.2.2"]);
    assert_eq!(plan(cluster, "subject"), [""; 0]);
    cluster.report_node("a", "False");
    shows(&operator, &web, &["192.0.2.2"]);
    let targets = bind(cluster, "targets", pointing(&[&fixed], &["2001:DB8::1", "192.0.2.9"]));
    ready(cluster, &targets, "True");
    assert_eq!(read(&operator, &fixed, "AAAA"), ["2001:db8::1"]);
    edit(cluster, &nodes, json!({"names": [renamed]}));
    ready(cluster, &nodes, "True");
    assert_eq!((read(&operator, &web, "A").len(), read(&operator, &renamed, "A").len()), (0, 1));

    // A suspended binding keeps its records through a restart. A binding that was deleted meanwhile loses them.
    edit(cluster, &targets, json!({"suspend": true, "source": {"targets": ["192.0.2.10"]}}));
    ready(cluster, &targets, "True/Suspended");
    let vanishing = bind(cluster, "vanishing", pointing(&[&leftover], &["192.0.2.11"]));
    ready(cluster, &vanishing, "True");
    if tamper.is_some() {
        // Without this in the status, the next operator would suspect a restore, and spare the leftover.
        wait::until("status.firstRead", || cluster.get(&provider)["status"]["firstRead"].is_object());
    }
    operator.process.stop();
    cluster.patch(&vanishing, &json!({"metadata": {"finalizers": null}}));
    cluster.delete(&vanishing);
    assert_eq!(plan(cluster, "subject"), Vec::from_iter(tamper.map(|_| format!("delete {leftover}"))));
    operator.relaunch();
    operator.wait_until_ready();
    shows(&operator, &leftover, &[]);
    assert_eq!(read(&operator, &fixed, "A"), ["192.0.2.9"]);

    // A binding is not gone before its records are.
    remove(cluster, &targets);
    is_gone(&operator, &fixed);

    if let Some(tamper) = tamper {
        // The resync undoes an external edit, and otherwise writes nothing.
        edit(cluster, &provider, json!({"resyncInterval": "1s"}));
        ready(cluster, &provider, "True");
        tamper(&renamed);
        shows(&operator, &renamed, &["192.0.2.2"]);
        let settled = cluster.settled_writes();
        assert_eq!(cluster.settled_writes(), settled);

        // Retain leaves the records, even when the bindings go next.
        edit(cluster, &provider, json!({"deletionPolicy": "Retain"}));
        remove(cluster, &provider);
        remove(cluster, &nodes);
        assert_eq!(read(&operator, &renamed, "A"), ["192.0.2.2"]);
        bind(cluster, "nodes", json!({"names": [renamed], "source": {"nodes": {}}}));
        ready(cluster, &nodes, "False/NoProvider");
        json_patch::merge(&mut spec, &json!({"dryRun": false}));
        provide(cluster, "subject", spec);
        ready(cluster, &nodes, "True");
        ready(cluster, &provider, "True");
    }
    remove(cluster, &provider);
    is_gone(&operator, &renamed);
    ready(cluster, &nodes, "False/NoProvider");
}

#[test]
fn the_builtin_server_conforms() {
    let read = &|operator: &Operator, name: &str, type_: &str| dns::values(operator.dns, name, type_);
    let spec = json!({"zones": ["example.com"], "builtin": {}});
    conforms(&Cluster::start(), Subject { zone: "example.com", spec, read, tamper: None });
}

fn nameserver_conforms(server: &Nameserver) {
    let cluster = Cluster::start();
    let read = &|_: &Operator, name: &str, type_: &str| server.values(name, type_);
    let tamper = &|name: &str| server.replace(name, "A", Some("203.0.113.1"));
    conforms(&cluster, Subject { zone: "example.com", spec: server.spec(&cluster), read, tamper: Some(tamper) });
    assert_eq!(server.values("_moorline.renamed.example.com", "TXT"), [""; 0]);
}

#[test]
fn bind_conforms() {
    if programs::needs(&["named"]) {
        nameserver_conforms(&Nameserver::bind(true, ""));
    }
}

#[test]
fn knot_conforms() {
    if programs::needs(&["knotd"]) {
        nameserver_conforms(&Nameserver::knot());
    }
}

#[test]
fn consul_conforms() {
    if !programs::needs(&["consul"]) {
        return;
    }
    let (cluster, consul) = (Cluster::start(), Consul::start());
    let read = &|_: &Operator, name: &str, type_: &str| dns::values(consul.dns, name, type_);
    let tamper = &|_: &str| {
        let request = json!({"Node": consul.nodes()[0], "ServiceID": consul.instances()[0]["ID"]});
        consul.call("PUT /v1/catalog/deregister", &request);
    };
    conforms(&cluster, Subject { zone: "service.consul", spec: consul.spec(&cluster), read, tamper: Some(tamper) });
    assert_eq!(consul.nodes().len(), 1);
}

#[test]
fn route53_conforms() {
    if !programs::needs(&["moto_server"]) {
        return;
    }
    let (cluster, moto) = (Cluster::start(), Moto::start());
    let read = &|_: &Operator, name: &str, type_: &str| moto.values(name, type_);
    let tamper = &|name: &str| moto.upsert(name, "A", "203.0.113.1");
    conforms(&cluster, Subject { zone: "example.com", spec: moto.spec(&cluster), read, tamper: Some(tamper) });
    assert_eq!(moto.records(), [""; 0]);
}

const DNS_ENDPOINTS: &str = "/apis/externaldns.k8s.io/v1alpha1/namespaces/default/dnsendpoints";

fn dns_endpoint_spec() -> Value {
    json!({"zones": ["example.com"], "dnsEndpoint": {}})
}

#[test]
fn a_dns_endpoint_is_owned_by_its_binding_until_it_is_retained() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[ONLY_DNS, "--leader-elect=false"]);
    let provider = provide(&cluster, "early", dns_endpoint_spec());
    assert!(ready(&cluster, &provider, "False/ZoneRefused").contains("CRD"));
    cluster.apply(DNS_ENDPOINT_CRD);
    let binding = bind(&cluster, "early", pointing(&["early.example.com"], &["lb.example.net"]));
    let uid = cluster.wait_for_condition(&binding, "Ready", "True/Delegated")["metadata"]["uid"].take();
    let object = cluster.list(DNS_ENDPOINTS).remove(0);
    assert_eq!(object["metadata"]["ownerReferences"][0]["uid"], uid);

    cluster.delete(&format!("{DNS_ENDPOINTS}/{}", text(&object["metadata"]["name"])));
    let current_spec = || cluster.get(DNS_ENDPOINTS)["items"][0]["spec"].clone();
    wait::until_eq("the DNSEndpoint to be recreated", current_spec, object["spec"].clone());

    edit(&cluster, &provider, json!({"deletionPolicy": "Retain"}));
    remove(&cluster, &provider);
    assert_eq!(cluster.list(DNS_ENDPOINTS)[0]["metadata"]["ownerReferences"], Value::Null);
    remove(&cluster, &binding);
}

#[test]
fn dns_endpoints_conform() {
    let (cluster, spec) = (Cluster::start(), dns_endpoint_spec());
    cluster.apply(DNS_ENDPOINT_CRD);
    wait::until("the DNSEndpoint CRD", || cluster.get(DNS_ENDPOINTS)["items"].is_array());
    let read = &|_: &Operator, name: &str, type_: &str| {
        let objects = cluster.list(DNS_ENDPOINTS);
        let endpoints = objects.iter().flat_map(|object| object["spec"]["endpoints"].as_array().unwrap());
        let asked = endpoints.filter(|endpoint| endpoint["dnsName"] == name && endpoint["recordType"] == type_);
        asked.flat_map(|endpoint| endpoint["targets"].as_array().unwrap()).map(|target| text(target).into()).collect()
    };
    let tamper = &|_: &str| {
        let path = format!("{DNS_ENDPOINTS}/{}", text(&cluster.list(DNS_ENDPOINTS)[0]["metadata"]["name"]));
        cluster.patch(&path, &json!({"spec": {"endpoints": []}}));
    };
    conforms(&cluster, Subject { zone: "example.com", spec, read, tamper: Some(tamper) });
}

const DNS_ENDPOINT_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: dnsendpoints.externaldns.k8s.io
  annotations: {api-approved.kubernetes.io: 'unapproved, a stand-in for tests'}
spec:
  group: externaldns.k8s.io
  names: {kind: DNSEndpoint, plural: dnsendpoints}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                endpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      dnsName: {type: string}
                      recordType: {type: string}
                      recordTTL: {type: integer, format: int64}
                      targets: {type: array, items: {type: string}}
";
