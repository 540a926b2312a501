//! The behaviour that every provider must have. Each provider runs the same scenario.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, text},
    dns,
    operator::Operator,
    programs,
    servers::{cloudflare::Cloudflare, consul::Consul, moto::Moto, nameserver::Nameserver, webhook::Webhook},
    wait,
};

use super::{
    ONLY_DNS, bind, edit, migration::ExternalDns, plan, pointing, provide, ready, ready_saying, remove,
    wait_until_bindings_are_seen,
};

#[derive(Clone)]
struct Subject<'a> {
    zone: &'a str,
    spec: Value,
    /// The sorted values of a name and type, as the provider's clients would get them.
    read: &'a dyn Fn(&Operator, &str, &str) -> Vec<String>,
    /// `None` for the built-in server, which allows no edits.
    tamper: Option<Tamper<'a>>,
    /// The types of [`FIXED_RECORDS`] that the provider can store.
    types: &'a [&'a str],
}

/// Replaces the set of a name and type directly at the provider, with one value.
type Tamper<'a> = &'a dyn Fn(&str, &str, &str);

const FIXED_RECORDS: [(&str, &str); 6] = [
    ("TXT", "token=a b;c"),
    ("MX", "10 Mail.example.net."),
    ("SRV", "10 5 5060 sip.example.net"),
    ("CAA", "0 issue ca.example.net"),
    ("HTTPS", "1 . alpn=h2,h3 port=8443"),
    ("PTR", "host.example.net"),
];
const ALL_TYPES: &[&str] = &["TXT", "MX", "SRV", "CAA", "HTTPS", "PTR"];

/// Servers differ in quotes, dots and commas.
fn plain(values: &[impl AsRef<str>]) -> Vec<String> {
    let plain = |value: &str| value.to_lowercase().replace(['"', '.', ','], "");
    let mut values: Vec<_> = values.iter().map(|value| plain(value.as_ref())).collect();
    values.sort();
    values
}

fn fixed_records_come_and_go(cluster: &Cluster, operator: &Operator, provider: &str, subject: &Subject) {
    let records: Vec<_> = FIXED_RECORDS.iter().filter(|(type_, _)| subject.types.contains(type_)).collect();
    let entries: Vec<_> =
        records.iter().map(|(type_, value)| json!({"type": type_.to_lowercase(), "values": [value]})).collect();
    let path = bind(cluster, "fixed-records", json!({"names": ["many.example.com"], "source": {"records": entries}}));
    ready_saying(cluster, &path, "False/NotAllowed", "allowedTypes");
    edit(cluster, provider, json!({"allowedTypes": ([ALL_TYPES, &["A", "AAAA", "CNAME", "NS"]].concat())}));
    ready(cluster, &path, "True");
    for (type_, value) in &records {
        assert_eq!(plain(&(subject.read)(operator, "many.example.com", type_)), plain(&[value]), "{type_}");
    }
    assert_eq!(plan(cluster, "subject"), [""; 0]);
    remove(cluster, &path);
    for (type_, _) in &records {
        wait::until_eq(type_, || (subject.read)(operator, "many.example.com", type_), [""; 0]);
    }
}

/// For the providers that keep markers in a zone which others write to as well.
fn the_records_of_others_are_respected(cluster: &Cluster, operator: &Operator, provider: &str, subject: &Subject) {
    let (put, read) = (subject.tamper.unwrap(), |name, type_| plain(&(subject.read)(operator, name, type_)));
    put("example.com", "TXT", "v=spf1 -all");
    put("lab.example.com", "NS", "ns.example.net.");
    put("theirs.example.com", "A", "203.0.113.7");
    // This restarts the provider's publisher, which then knows of those records.
    edit(cluster, provider, json!({"resyncInterval": "1h"}));
    ready(cluster, provider, "True");

    let txt =
        |values: &[&str]| json!({"names": ["example.com"], "source": {"records": [{"type": "TXT", "values": values}]}});
    let (proof, apex) =
        (bind(cluster, "proof", txt(&["proof=1"])), bind(cluster, "apex", pointing(&["example.com"], &["192.0.2.5"])));
    ready(cluster, &proof, "True");
    ready(cluster, &apex, "True");
    assert_eq!(
        (read("example.com", "TXT"), read("example.com", "A")),
        (plain(&["proof=1", "v=spf1 -all"]), plain(&["192.0.2.5"]))
    );
    edit(cluster, &proof, txt(&["proof=2", "v=spf1 -all"]));
    ready(cluster, &proof, "True");
    assert_eq!(read("example.com", "TXT"), ["proof=2", "v=spf1 -all"]);
    remove(cluster, &proof);
    wait::until_eq("the TXT records", || read("example.com", "TXT"), ["v=spf1 -all"]);
    remove(cluster, &apex);

    let hidden = bind(cluster, "hidden", pointing(&["x.lab.example.com"], &["192.0.2.5"]));
    ready_saying(cluster, &hidden, "False/ProviderError", "lab.example.com is delegated");
    edit(cluster, &hidden, json!({"names": ["theirs.example.com"]}));
    ready(cluster, &hidden, "False/Conflict");
    remove(cluster, &hidden);
    assert_eq!(read("theirs.example.com", "A"), plain(&["203.0.113.7"]));

    // A delegation of our own is found again by a new publisher, and can be replaced.
    let ns = json!({"records": [{"type": "NS", "values": ["ns.example.net"]}]});
    let moving = bind(cluster, "moving", json!({"names": ["moving.example.com"], "source": ns}));
    ready(cluster, &moving, "True");
    edit(cluster, provider, json!({"resyncInterval": null}));
    for (target, type_) in [("192.0.2.5", "A"), ("lb.example.net", "CNAME"), ("192.0.2.6", "A")] {
        edit(cluster, &moving, json!({"source": {"records": null, "targets": [target]}}));
        ready(cluster, &moving, "True");
        assert_eq!(read("moving.example.com", type_), plain(&[target]));
    }
    remove(cluster, &moving);
}

fn conforms(cluster: &Cluster, subject: Subject) {
    let (Subject { zone, read, tamper, .. }, mut spec) = (subject.clone(), subject.spec.clone());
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

    if !subject.types.is_empty() {
        fixed_records_come_and_go(cluster, &operator, &provider, &subject);
    }
    if ["rfc2136", "route53", "cloudflare", "webhook"].iter().any(|type_| spec[type_].is_object()) {
        the_records_of_others_are_respected(cluster, &operator, &provider, &subject);
    }
    if let Some(tamper) = tamper {
        // The resync undoes an external edit, and otherwise writes nothing.
        edit(cluster, &provider, json!({"resyncInterval": "1s"}));
        ready(cluster, &provider, "True");
        tamper(&renamed, "A", "203.0.113.1");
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
    conforms(&Cluster::start(), Subject { zone: "example.com", spec, read, tamper: None, types: ALL_TYPES });
}

fn nameserver_conforms(server: &Nameserver) {
    let cluster = Cluster::start();
    let read = &|_: &Operator, name: &str, type_: &str| server.values(name, type_);
    let tamper = &|name: &str, type_: &str, value: &str| server.replace(name, type_, Some(value));
    conforms(
        &cluster,
        Subject { zone: "example.com", spec: server.spec(&cluster), read, tamper: Some(tamper), types: ALL_TYPES },
    );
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
fn power_dns_conforms() {
    if programs::needs(&["pdns_server", "pdnsutil", "sqlite3"]) {
        nameserver_conforms(&Nameserver::power_dns());
    }
}

#[test]
fn consul_conforms() {
    if !programs::needs(&["consul"]) {
        return;
    }
    let (cluster, consul) = (Cluster::start(), Consul::start());
    let read = &|_: &Operator, name: &str, type_: &str| dns::values(consul.dns, name, type_);
    let tamper = &|_: &str, _: &str, _: &str| {
        let request = json!({"Node": consul.nodes()[0], "ServiceID": consul.instances()[0]["ID"]});
        consul.call("PUT /v1/catalog/deregister", &request);
    };
    conforms(
        &cluster,
        Subject { zone: "service.consul", spec: consul.spec(&cluster), read, tamper: Some(tamper), types: &[] },
    );
    assert_eq!(consul.nodes().len(), 1);
}

#[test]
fn route53_conforms() {
    if !programs::needs(&["moto_server"]) {
        return;
    }
    let (cluster, moto) = (Cluster::start(), Moto::start());
    let read = &|_: &Operator, name: &str, type_: &str| moto.values(name, type_);
    let tamper = &|name: &str, type_: &str, value: &str| {
        moto.upsert(name, type_, &if type_ == "TXT" { format!("\"{value}\"") } else { value.into() });
    };
    conforms(
        &cluster,
        Subject { zone: "example.com", spec: moto.spec(&cluster), read, tamper: Some(tamper), types: ALL_TYPES },
    );
    assert_eq!(
        moto.records(),
        ["example.com TXT v=spf1 -all", "lab.example.com NS ns.example.net.", "theirs.example.com A 203.0.113.7"]
    );
}

#[test]
fn cloudflare_conforms() {
    let (cluster, server) = (Cluster::start(), Cloudflare::start());
    let read = &|_: &Operator, name: &str, type_: &str| server.values(name, type_);
    let tamper = &|name: &str, type_: &str, value: &str| server.replace(name, type_, value);
    conforms(
        &cluster,
        Subject { zone: "example.com", spec: server.spec(&cluster), read, tamper: Some(tamper), types: ALL_TYPES },
    );
    assert_eq!(server.0.state().records.len(), 3, "only the records of others are left");
}

#[test]
fn a_webhook_conforms() {
    let (cluster, server) = (Cluster::start(), Webhook::start());
    let read = &|_: &Operator, name: &str, type_: &str| server.values(name, type_);
    let tamper = &|name: &str, type_: &str, value: &str| server.replace(name, type_, value);
    conforms(
        &cluster,
        Subject { zone: "example.com", spec: server.spec(), read, tamper: Some(tamper), types: ALL_TYPES },
    );
    let state = server.0.state();
    assert_eq!((state.endpoints.len(), &*state.violations), (3, &[][..]), "only the records of others are left");
}

#[test]
#[ignore = "needs external-dns, which EXTERNAL_DNS must name, and port 8888"]
fn external_dns_as_a_webhook_conforms() {
    let (cluster, server) = (Cluster::start(), Nameserver::bind(true, ""));
    let _webhook = ExternalDns::webhook_server(&cluster, &server);
    let read = &|_: &Operator, name: &str, type_: &str| server.values(name, type_);
    let tamper = &|name: &str, type_: &str, value: &str| server.replace(name, type_, Some(value));
    let spec = json!({"zones": ["example.com"], "webhook": {"url": "127.0.0.1"}});
    // Its RFC 2136 provider lists no other type.
    conforms(&cluster, Subject { zone: "example.com", spec, read, tamper: Some(tamper), types: &["TXT", "PTR"] });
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
    cluster.install_crd(DNS_ENDPOINT_CRD);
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
fn kept_dns_endpoints_are_spared_by_a_new_provider() {
    let cluster = Cluster::start();
    cluster.install_crd(DNS_ENDPOINT_CRD);
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    let provider = provide(&cluster, "out", dns_endpoint_spec());
    let binding = bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"]));
    ready(&cluster, &binding, "True/Delegated");
    edit(&cluster, &provider, json!({"deletionPolicy": "Retain"}));
    remove(&cluster, &provider);
    remove(&cluster, &binding);
    let kept = cluster.list(DNS_ENDPOINTS).remove(0);
    // If the operator saw the new provider before the binding's deletion, it would rightly remove the binding's name.
    wait_until_bindings_are_seen(&cluster);

    // The provider's watch reports the kept object too, as an edit and not as part of a listing.
    provide(&cluster, "out", dns_endpoint_spec());
    wait::until_eq(
        "the spared names",
        || cluster.get(&provider)["status"]["firstRead"]["spared"].take(),
        json!(["web.example.com"]),
    );
    let path = format!("{DNS_ENDPOINTS}/{}", text(&kept["metadata"]["name"]));
    cluster.patch(&path, &json!({"spec": {"endpoints": []}}));
    ready(&cluster, &bind(&cluster, "later", pointing(&["later.example.com"], &["192.0.2.2"])), "True/Delegated");
    cluster.settled_writes();
    assert_eq!(cluster.get(&path)["metadata"]["uid"], kept["metadata"]["uid"]);
}

#[test]
fn dns_endpoints_conform() {
    let (cluster, spec) = (Cluster::start(), dns_endpoint_spec());
    cluster.install_crd(DNS_ENDPOINT_CRD);
    let read = &|_: &Operator, name: &str, type_: &str| {
        let objects = cluster.list(DNS_ENDPOINTS);
        let endpoints = objects.iter().flat_map(|object| object["spec"]["endpoints"].as_array().unwrap());
        let asked = endpoints.filter(|endpoint| endpoint["dnsName"] == name && endpoint["recordType"] == type_);
        asked.flat_map(|endpoint| endpoint["targets"].as_array().unwrap()).map(|target| text(target).into()).collect()
    };
    let tamper = &|_: &str, _: &str, _: &str| {
        let path = format!("{DNS_ENDPOINTS}/{}", text(&cluster.list(DNS_ENDPOINTS)[0]["metadata"]["name"]));
        cluster.patch(&path, &json!({"spec": {"endpoints": []}}));
    };
    conforms(&cluster, Subject { zone: "example.com", spec, read, tamper: Some(tamper), types: ALL_TYPES });
}

const DNS_ENDPOINT_CRD: &str = "DNSEndpoint.externaldns.k8s.io/v1alpha1";
