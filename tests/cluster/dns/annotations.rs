//! Bindings that are generated from the annotations of kops and external-dns.

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, NAMESPACE, kubectl_with, text},
    dns,
    operator::Operator,
    wait,
};

use super::{ONLY_DNS, add_service, balance, binding_path, edit, ready};

const KOPS: &str = "dns.alpha.kubernetes.io/internal";
const HOSTNAME: &str = "external-dns.alpha.kubernetes.io/hostname";

fn annotate(cluster: &Cluster, path: &str, annotations: Value) {
    cluster.patch(path, &json!({"metadata": {"annotations": annotations}}));
}

fn bindings(cluster: &Cluster) -> Vec<Value> {
    cluster.list(&format!("{API}/dnsbindings"))
}

#[test]
fn bindings_follow_the_annotations() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-zone=test"]);
    let config = format!("{API}/moorlineconfigs/default");
    cluster.add_namespace("default");
    cluster.add_node("n1", "192.0.2.1", &json!({"metadata": {"annotations": {KOPS: "n1.test"}}}));
    cluster.add_node("n2", "192.0.2.2", &json!({}));
    cluster.settled_writes();
    let watched = cluster.requests_by(":moorline-operator").concat();
    assert!(
        ["/v1/pods", "/v1/services?", "ingresses", "secrets", "/nodes"].iter().all(|kind| !watched.contains(kind)),
        "{watched}"
    );

    edit(&cluster, &config, json!({"dns": {"annotations": ["kops", "external-dns"]}}));
    dns::wait_for(operator.dns, "n1.test", "A", &["192.0.2.1"]);
    assert_eq!(bindings(&cluster)[0]["metadata"]["namespace"], NAMESPACE);
    pods_share_a_name(&cluster, &operator);
    a_services_binding_is_kept_as_annotated(&cluster, &operator);
    add_web(&cluster);
    dns::wait_for(operator.dns, "www.test", "A", &["203.0.113.2"]);
    an_ingress_publishes_its_hosts(&cluster, &operator);

    let settled = cluster.settled_writes();
    cluster.report_node("n1", "True");
    cluster.kubectl("annotate --all --all-namespaces dnsbindings,services,ingresses poke=1");
    assert_eq!(cluster.settled_writes(), settled);
    let count = bindings(&cluster).len();
    cluster.delete(&config);
    ready(&cluster, &config, "True");
    cluster.settled_writes();
    assert_eq!(bindings(&cluster).len(), count, "falling back to the flags must withdraw nothing");
    edit(&cluster, &config, json!({"dns": {"annotations": []}}));
    wait::until_eq("the bindings", || bindings(&cluster).len(), 0);
}

fn pods_share_a_name(cluster: &Cluster, operator: &Operator) {
    let pods = "/api/v1/namespaces/default/pods";
    for (name, number, host_network) in [("etcd-1", 1, true), ("etcd-2", 2, true), ("inner", 3, false)] {
        let spec =
            json!({"hostNetwork": host_network, "nodeName": "n1", "containers": [{"name": "c", "image": "none"}]});
        cluster.create(pods, &json!({"metadata": {"name": name, "annotations": {KOPS: "etcd.test"}}, "spec": spec}));
        cluster.patch(
            &format!("{pods}/{name}/status"),
            &json!({"status": {"podIPs": [{"ip": format!("192.0.2.{number}")}]}}),
        );
    }
    wait::until_eq("the warning", || cluster.events("inner"), ["Warning/BadAnnotation"]);
    dns::wait_for(operator.dns, "etcd.test", "A", &["192.0.2.1", "192.0.2.2"]);
    cluster.kubectl("wait --for=condition=Ready --timeout=120s --all dnsbindings");
    cluster.delete(&format!("{pods}/etcd-1"));
    dns::wait_for(operator.dns, "etcd.test", "A", &["192.0.2.2"]);
}

fn child_of(cluster: &Cluster, owner: &str) -> String {
    let uid = cluster.get(owner)["metadata"]["uid"].take();
    let is_child = |binding: &Value| binding["metadata"]["ownerReferences"][0]["uid"] == uid;
    let child = wait::until_ok("a child", || bindings(cluster).into_iter().find(is_child).ok_or("none"));
    binding_path("default", text(&child["metadata"]["name"]))
}

fn add_web(cluster: &Cluster) -> String {
    let annotations = json!({HOSTNAME: "Web.test., www.test", "external-dns.kubernetes.io/ttl": "2m"});
    let spec = json!({"type": "NodePort", "ports": [{"port": 80}]});
    add_service(cluster, "default", json!({"name": "web", "annotations": annotations}), spec)
}

fn a_services_binding_is_kept_as_annotated(cluster: &Cluster, operator: &Operator) {
    let service = add_web(cluster);
    for name in ["www.test", "web.test"] {
        dns::wait_for(operator.dns, name, "A", &["192.0.2.1", "192.0.2.2"]);
    }
    assert_eq!(dns::query(operator.dns, "web.test", "A").0.answers[0].ttl, 120);
    let addresses =
        json!([{"type": "InternalIP", "address": "192.0.2.2"}, {"type": "ExternalIP", "address": "203.0.113.2"}]);
    cluster.patch("/api/v1/nodes/n2/status", &json!({"status": {"addresses": addresses}}));
    dns::wait_for(operator.dns, "www.test", "A", &["203.0.113.2"]);

    let child = child_of(cluster, &service);
    let state = || {
        let mut child = cluster.get(&child);
        [child["spec"].take(), child["metadata"]["ownerReferences"].take()]
    };
    let generated = state();
    cluster
        .patch(&child, &json!({"metadata": {"ownerReferences": null}, "spec": {"names": ["x.test"], "tags": ["x"]}}));
    wait::until_eq("the edit to be undone", state, generated.clone());
    cluster.delete(&child);
    wait::until_eq("the deletion to be undone", state, generated.clone());

    annotate(cluster, &service, json!({HOSTNAME: "web..test"}));
    wait::until_eq("the warning", || cluster.events("web"), ["Warning/BadAnnotation"]);
    assert_eq!(state(), generated);
    annotate(cluster, &service, json!({HOSTNAME: null}));
    wait::until_eq("the child", || cluster.get(&child), Value::Null);
    dns::wait_for(operator.dns, "www.test", "A", &[]);
    cluster.delete(&service);
}

#[test]
fn a_recreated_owner_gets_a_new_child() {
    let cluster = &Cluster::start();
    let mut operator = Operator::start(cluster, &[ONLY_DNS, "--dns-zone=test", "--dns-annotations=external-dns"]);
    let service = add_web(cluster);
    let old = child_of(cluster, &service);
    operator.process.stop();
    cluster.delete(&service);
    add_web(cluster);
    operator.relaunch();
    assert_ne!(child_of(cluster, &service), old);
    wait::until_eq("the orphan", || cluster.get(&old), Value::Null);
    let old_name = old.rsplit('/').next().unwrap();
    wait::until("the warning", || cluster.events(old_name).contains(&"Warning/Orphaned".into()));
}

fn an_ingress_publishes_its_hosts(cluster: &Cluster, operator: &Operator) {
    let ingresses = "/apis/networking.k8s.io/v1/namespaces/default/ingresses";
    let metadata = json!({"name": "shop", "annotations": {"external-dns.kubernetes.io/hostname": "extra.test"}});
    cluster.create(ingresses, &json!({"metadata": metadata, "spec": {"rules": [{"host": "*.shop.test"}]}}));
    balance(cluster, &format!("{ingresses}/shop"), json!({"hostname": "lb.example.net"}));
    dns::wait_for(operator.dns, "a.shop.test", "CNAME", &["lb.example.net."]);
    dns::wait_for(operator.dns, "extra.test", "CNAME", &["lb.example.net."]);
}

#[test]
fn a_generated_binding_stays_while_its_successor_is_refused() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-zone=test", "--dns-annotations=external-dns"]);
    cluster.add_namespace("default");
    cluster.add_node("n1", "192.0.2.1", &json!({}));
    let service = add_web(&cluster);
    let orphan = child_of(&cluster, &service);
    ready(&cluster, &orphan, "True");

    // No controller keeps a quota's status here, and the API server enforces what the status says.
    let (quota, limit) = ("/api/v1/namespaces/default/resourcequotas", json!({"count/dnsbindings.moorline.dev": "1"}));
    cluster.create(quota, &json!({"metadata": {"name": "full"}, "spec": {"hard": limit}}));
    cluster.patch(&format!("{quota}/full/status"), &json!({"status": {"hard": limit, "used": limit}}));
    let probe = "{apiVersion: moorline.dev/v1alpha1, kind: DnsBinding, metadata: {name: probe, namespace: default}, \
                 spec: {names: [probe.test], source: {targets: [192.0.2.9]}}}";
    wait::until("the quota", || {
        let result = kubectl_with(&cluster.admin_kubeconfig, &["create", "--dry-run=server", "-f", "-"], probe);
        result.is_err_and(|error| error.contains("exceeded quota"))
    });

    // The operator is stopped meanwhile, so that it sees a new Service and never a missing one.
    operator.process.stop();
    cluster.delete(&service);
    add_web(&cluster);
    operator.relaunch();
    let errors = r#"reconciles_total{loop="dnsannotations",result="permanent""#;
    wait::until("two refused attempts", || operator.metric(errors) >= 2.0);
    assert_eq!(cluster.get(&orphan)["metadata"]["deletionTimestamp"], Value::Null);
    assert_eq!(dns::values(operator.dns, "web.test", "A"), ["192.0.2.1"]);

    cluster.delete(&format!("{quota}/full"));
    ready(&cluster, &child_of(&cluster, &service), "True");
    wait::until_eq("the old binding", || cluster.get(&orphan), Value::Null);
}
