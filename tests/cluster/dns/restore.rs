//! Restores from a backup or of etcd, and CRDs that are deleted by mistake.

use k8s_openapi::jiff::Timestamp;
use rustix::process::Signal;
use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, text},
    dns,
    operator::Operator,
    ports, programs,
    servers::nameserver::Nameserver,
    wait,
};

use super::{
    ONLY_DNS, add_service, balance, bind, bind_in, edit, pointing, provide, ready, ready_saying, remove, throughout,
};

const CONFIG: &str = "/apis/moorline.dev/v1alpha1/moorlineconfigs/default";
const HOSTNAME: &str = "external-dns.alpha.kubernetes.io/hostname";

/// An object as a backup tool saves it: with no UID, owner or status.
struct Saved {
    collection: String,
    object: Value,
}

fn save(cluster: &Cluster, path: &str) -> Saved {
    let mut object = cluster.get(path);
    let lost = json!({"uid": null, "resourceVersion": null, "ownerReferences": null, "managedFields": null});
    json_patch::merge(&mut object, &json!({"metadata": lost, "status": null}));
    Saved { collection: path.rsplit_once('/').unwrap().0.into(), object }
}

impl Saved {
    fn restore(&self, cluster: &Cluster) {
        cluster.add_namespace(self.object["metadata"]["namespace"].as_str().unwrap_or("default"));
        wait::until_ok("the restore", || cluster.request("POST", &self.collection, &self.object));
    }
}

fn bind_server() -> Option<Nameserver> {
    programs::needs(&["named"]).then(|| Nameserver::bind(true, ""))
}

/// Makes prod/shop hold the names, and dev/shop want them. Returns their paths.
fn create_conflict(cluster: &Cluster, names: &[&str]) -> [String; 2] {
    [("prod", "192.0.2.1", "True"), ("dev", "192.0.2.2", "False/Conflict")].map(|(namespace, target, condition)| {
        cluster.add_namespace(namespace);
        let path = bind_in(cluster, namespace, "shop", pointing(names, &[target]));
        ready(cluster, &path, condition);
        path
    })
}

#[test]
fn a_restore_into_a_new_cluster_changes_no_record() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    cluster.add_node("n1", "192.0.2.9", &json!({}));
    let nodes =
        bind(&cluster, "nodes", json!({"names": ["all.example.com", "{node}.example.com"], "source": {"nodes": {}}}));
    ready(&cluster, &nodes, "True");
    let [prod, dev] = create_conflict(&cluster, &["shop.example.com", "shop.moorline.internal"]);
    // The annotation with the owner ID is written before the status.
    ready(&cluster, &provider, "True");
    let owner = cluster.get(&provider)["status"]["ownerID"].take();
    let [saved_provider, saved_nodes, saved_dev, saved_prod] =
        [&provider, &nodes, &dev, &prod].map(|p| save(&cluster, p));
    drop((operator, cluster));

    let (cluster, serial) = (Cluster::start(), server.serial());
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    server.spec(&cluster);
    saved_provider.restore(&cluster);
    ready_saying(&cluster, &provider, "True", "3 marked names that no binding wants are spared");
    assert_eq!(cluster.get(&provider)["status"]["ownerID"], owner);
    operator.relaunch();
    saved_nodes.restore(&cluster);
    ready(&cluster, &nodes, "False/NoAddresses");
    saved_dev.restore(&cluster);
    assert!(ready(&cluster, &dev, "False/Conflict").contains("prod/shop"));
    assert_eq!(dns::values(operator.dns, "shop.moorline.internal", "A"), [""; 0]);
    saved_prod.restore(&cluster);
    cluster.add_node("n1", "192.0.2.9", &json!({}));
    [&prod, &nodes].into_iter().for_each(|path| drop(ready(&cluster, path, "True")));
    wait::until("nothing to be spared", || !ready(&cluster, &provider, "True").contains("spared"));
    assert_eq!(server.serial(), serial);
    assert_eq!(dns::values(operator.dns, "shop.moorline.internal", "A"), ["192.0.2.1"]);

    // The restore is over, so the name passes on as usual.
    cluster.settled_writes();
    remove(&cluster, &prod);
    dns::wait_for(server.address, "shop.example.com", "A", &["192.0.2.2"]);
}

#[test]
fn a_restore_keeps_names_at_the_older_of_two_providers() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    let public = provide(&cluster, "public", server.spec(&cluster));
    let path = bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"]));
    ready(&cluster, &path, "True");
    let created = text(&cluster.get(&public)["metadata"]["creationTimestamp"]).to_owned();
    wait::until("the next second", || Timestamp::now().as_second() > created.parse::<Timestamp>().unwrap().as_second());
    let inside = provide(&cluster, "inside", json!({"zones": ["example.com"], "builtin": {}}));
    ready(&cluster, &inside, "True");
    cluster.settled_writes();
    let saved = [&path, &inside, &public].map(|path| save(&cluster, path));
    drop((operator, cluster));

    let (cluster, serial) = (Cluster::start(), server.serial());
    server.spec(&cluster);
    saved.iter().for_each(|object| object.restore(&cluster));
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    ready(&cluster, &path, "True");
    assert_eq!(cluster.get(&path)["status"]["records"][0]["provider"], "public");
    assert_eq!(server.serial(), serial);
}

#[test]
fn a_restored_finalizer_marks_the_holder() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    let [_, prod] = [("dev", "192.0.2.2", None), ("prod", "192.0.2.1", Some(["moorline.dev/dns-records"]))].map(
        |(namespace, target, finalizers)| {
            let object = json!({
                "apiVersion": "moorline.dev/v1alpha1",
                "kind": "DnsBinding",
                "metadata": {"name": "shop", "namespace": namespace, "finalizers": finalizers},
                "spec": pointing(&["shop.example.com"], &[target]),
            });
            let collection = format!("{API}/namespaces/{namespace}/dnsbindings");
            let path = format!("{collection}/shop");
            Saved { collection, object }.restore(&cluster);
            ready(&cluster, &path, "False/NoProvider");
            path
        },
    );
    provide(&cluster, "corp", server.spec(&cluster));
    ready(&cluster, &prod, "True");
    assert_eq!(server.values("shop.example.com", "A"), ["192.0.2.1"]);
}

#[test]
fn deleting_a_restored_binding_early_leaves_the_record() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    cluster.add_node("n1", "192.0.2.9", &json!({}));
    let path = bind(&cluster, "nodes", json!({"names": ["all.example.com"], "source": {"nodes": {}}}));
    ready(&cluster, &path, "True");
    ready(&cluster, &provider, "True");
    let saved = [&provider, &path].map(|path| save(&cluster, path));
    drop((operator, cluster));

    let cluster = Cluster::start();
    server.spec(&cluster);
    saved.iter().for_each(|object| object.restore(&cluster));
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    ready(&cluster, &path, "False/NoAddresses");
    // As the garbage collector does to a generated binding that is restored with its old owner reference.
    remove(&cluster, &path);
    ready(&cluster, &bind(&cluster, "later", pointing(&["later.example.com"], &["192.0.2.1"])), "True");
    ready_saying(&cluster, &provider, "True", "1 marked name");
    assert_eq!(server.values("all.example.com", "A"), ["192.0.2.9"]);
}

#[test]
fn a_restart_during_a_restore_leaves_the_records_of_a_zone_that_cannot_be_listed() {
    if !programs::needs(&["named"]) {
        return;
    }
    let marker = "heritage=moorline,v=1,owner=east,provider=corp,types=A";
    let server = Nameserver::bind(false, &format!("all A 192.0.2.9\n_moorline.all TXT \"{marker}\""));
    let cluster = Cluster::start();
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    let path = bind(&cluster, "nodes", json!({"names": ["all.example.com"], "source": {"nodes": {}}}));
    for later in ["first", "second"] {
        let _operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-owner-id=east"]);
        ready(&cluster, &bind(&cluster, later, pointing(&[&format!("{later}.example.com")], &["192.0.2.1"])), "True");
        ready(&cluster, &path, "False/NoAddresses");
        wait::until("the first read", || cluster.get(&provider)["status"]["firstRead"].is_object());
        assert_eq!(server.values("all.example.com", "A"), ["192.0.2.9"], "with the {later} operator");
    }
    cluster.add_node("n1", "192.0.2.10", &json!({}));
    let _operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-owner-id=east"]);
    dns::wait_for(server.address, "all.example.com", "A", &["192.0.2.10"]);
}

#[test]
fn a_record_that_no_status_lists_goes_with_its_last_value() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    ready(&cluster, &provide(&cluster, "corp", server.spec(&cluster)), "True");
    cluster.add_node("n1", "192.0.2.9", &json!({}));
    let path = bind(&cluster, "nodes", json!({"names": ["all.example.com"], "source": {"nodes": {}}}));
    ready(&cluster, &path, "True");
    drop(operator);
    // As if the leader had failed between publishing the record and writing the status.
    cluster.patch(&format!("{path}/status"), &json!({"status": null}));
    cluster.delete("/api/v1/nodes/n1");

    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    dns::wait_for(server.address, "all.example.com", "A", &[]);
}

fn add_balanced_service(cluster: &Cluster, address: &str) -> String {
    let metadata = json!({"name": "web", "annotations": {HOSTNAME: "web.moorline.internal"}});
    let path = add_service(cluster, "default", metadata, json!({"type": "LoadBalancer", "ports": [{"port": 80}]}));
    balance(cluster, &path, json!({"ip": address}));
    path
}

#[test]
fn a_parent_adopts_its_restored_binding() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-annotations=external-dns"]);
    let (collection, service) =
        (format!("{API}/namespaces/default/dnsbindings"), add_balanced_service(&cluster, "192.0.2.1"));
    dns::wait_for(operator.dns, "web.moorline.internal", "A", &["192.0.2.1"]);
    let child = format!("{collection}/{}", text(&cluster.list(&collection)[0]["metadata"]["name"]));
    let saved = save(&cluster, &child);
    cluster.delete(&service);
    wait::until_eq("the child", || cluster.get(&child), Value::Null);

    saved.restore(&cluster);
    ready(&cluster, &child, "False/SourceNotFound");
    add_balanced_service(&cluster, "192.0.2.2");
    let owner = || cluster.get(&child)["metadata"]["ownerReferences"][0]["uid"].clone();
    wait::until_eq("its owner", owner, cluster.get(&service)["metadata"]["uid"].take());
    cluster.patch(&service, &json!({"metadata": {"annotations": {HOSTNAME: "www.moorline.internal"}}}));
    dns::wait_for(operator.dns, "www.moorline.internal", "A", &["192.0.2.2"]);
    dns::wait_for(operator.dns, "web.moorline.internal", "A", &[]);
    assert_eq!(cluster.list(&collection).len(), 1);
}

#[test]
fn losing_the_config_keeps_the_owner_id() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    ready(&cluster, CONFIG, "True");
    edit(&cluster, CONFIG, json!({"dns": {"ownerID": "east"}}));
    ready(&cluster, CONFIG, "True");
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    let path = bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"]));
    ready(&cluster, &path, "True");
    ready(&cluster, &provider, "True");
    operator.process.stop();
    cluster.delete(CONFIG);
    operator.relaunch();
    edit(&cluster, &path, json!({"source": {"targets": ["192.0.2.2"]}}));
    ready(&cluster, &path, "True");
    assert!(server.values("_moorline.web.example.com", "TXT")[0].contains("owner=east"));
    assert_eq!(cluster.get(&provider)["metadata"]["annotations"]["moorline.dev/owner-id"], "east");
}

fn delete_crd(cluster: &Cluster, plural: &str) {
    let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.moorline.dev");
    remove(cluster, &path);
}

#[test]
fn deleted_crds_remove_no_record() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-annotations=external-dns"]);
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    let path = bind(&cluster, "shop", pointing(&["shop.example.com", "shop.moorline.internal"], &["192.0.2.1"]));
    add_balanced_service(&cluster, "192.0.2.1");
    ready(&cluster, &path, "True");
    ready(&cluster, &provider, "True");
    dns::wait_for(operator.dns, "web.moorline.internal", "A", &["192.0.2.1"]);
    let (saved, serial) = ([&provider, &path].map(|path| save(&cluster, path)), server.serial());
    let is_served = |name: &str| dns::values(operator.dns, name, "A") == ["192.0.2.1"];
    throughout(
        "the built-in server had both names",
        || is_served("shop.moorline.internal") && is_served("web.moorline.internal"),
        || {
            ["dnsbindings", "dnsproviders"].into_iter().for_each(|plural| delete_crd(&cluster, plural));
            cluster.install();
            wait::until_eq("the generated binding", || cluster.list(&format!("{API}/dnsbindings")).len(), 1);
            saved.iter().for_each(|object| object.restore(&cluster));
            ready(&cluster, &provider, "True");
            ready(&cluster, &path, "True");
        },
    );
    assert_eq!(server.serial(), serial);
}

#[test]
fn a_restart_while_the_crd_is_gone_removes_no_record() {
    let Some(server) = bind_server() else { return };
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    ready(&cluster, &bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"])), "True");
    cluster.settled_writes();
    delete_crd(&cluster, "dnsbindings");
    operator.relaunch();
    cluster.install();
    ready_saying(&cluster, &provider, "True", "spared");
    assert_eq!(server.values("web.example.com", "A"), ["192.0.2.1"]);
}

#[test]
fn a_secondary_follows_a_restore_of_etcd() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (mut cluster, address) = (Cluster::start(), ports::reserve());
    let mut operator = Operator::start(&cluster, &[ONLY_DNS, "--leader-elect=false"]);
    let builtin = json!({"nameservers": ["ns.example.net"], "notify": [address], "allowTransfer": ["127.0.0.0/8"]});
    let provider = provide(&cluster, "own", json!({"zones": ["example.com"], "builtin": builtin}));
    let path = bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"]));
    ready(&cluster, &path, "True");
    ready(&cluster, &provider, "True");
    let secondary = Nameserver::bind_secondary(address, operator.dns);
    let is_numbered = |cluster: &Cluster| cluster.get(&provider)["status"]["zones"][0]["serial"] == secondary.serial();
    wait::until("the serials to agree", || is_numbered(&cluster));
    let snapshot = cluster.snapshot_etcd();

    for stops_meanwhile in [false, true] {
        edit(&cluster, &path, json!({"source": {"targets": ["192.0.2.2"]}}));
        dns::wait_for(address, "web.example.com", "A", &["192.0.2.2"]);
        if stops_meanwhile {
            operator.process.stop();
        }
        cluster.restore_etcd(&snapshot);
        if stops_meanwhile {
            operator.relaunch();
        }
        dns::wait_for(address, "web.example.com", "A", &["192.0.2.1"]);
    }
}

#[test]
fn a_burst_of_deletions_shares_its_crd_reads() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    let name = |number: u32| format!("n{number:03}.moorline.internal");
    for number in 0..200 {
        bind(&cluster, &format!("n{number:03}"), pointing(&[&name(number)], &["192.0.2.1"]));
    }
    dns::wait_for(operator.dns, &name(199), "A", &["192.0.2.1"]);
    cluster.settled_writes();
    let crd_reads = || {
        let requests = cluster.requests_by(":moorline-operator");
        requests.iter().filter(|request| request.contains("/customresourcedefinitions/dnsbindings")).count()
    };
    let before = crd_reads();

    // While the operator is paused, the events pile up as they do behind a slow API server.
    operator.process.signal(Signal::STOP);
    cluster.delete(&format!("{API}/namespaces/default/dnsbindings"));
    operator.process.signal(Signal::CONT);
    dns::wait_for(operator.dns, &name(199), "A", &[]);
    assert!(crd_reads() - before < 50, "{} reads", crd_reads() - before);
}
