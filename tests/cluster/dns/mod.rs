mod annotations;
mod builtin;
mod check;
mod cloudflare;
mod conformance;
mod consul;
mod coredns;
mod gateway;
mod limits;
mod migration;
mod outages;
mod pruning;
mod records;
mod restore;
mod rfc2136;
mod route53;
mod sharing;
mod slow_reads;
mod tenants;
mod webhook;

use std::{sync::mpsc::RecvTimeoutError, time::Duration};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, condition, text},
    programs, wait,
};

const ONLY_DNS: &str = "--controllers=dns";

fn binding_path(namespace: &str, name: &str) -> String {
    format!("{API}/namespaces/{namespace}/dnsbindings/{name}")
}

/// Creates a binding in `default`, and returns its path.
#[track_caller]
fn bind(cluster: &Cluster, name: &str, spec: Value) -> String {
    bind_in(cluster, "default", name, spec)
}

#[track_caller]
fn bind_in(cluster: &Cluster, namespace: &str, name: &str, spec: Value) -> String {
    let object =
        json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsBinding", "metadata": {"name": name}, "spec": spec});
    cluster.create(&format!("{API}/namespaces/{namespace}/dnsbindings"), &object);
    binding_path(namespace, name)
}

/// The spec of a binding with fixed targets.
fn pointing(names: &[&str], targets: &[&str]) -> Value {
    json!({"names": names, "source": {"targets": targets}})
}

/// Creates a provider for all namespaces, unless `spec` says otherwise, and returns its path.
#[track_caller]
fn provide(cluster: &Cluster, name: &str, spec: Value) -> String {
    let mut object = json!({
        "apiVersion": "moorline.dev/v1alpha1",
        "kind": "DnsProvider",
        "metadata": {"name": name},
        "spec": {"namespaceSelector": {}},
    });
    json_patch::merge(&mut object["spec"], &spec);
    cluster.create(&format!("{API}/dnsproviders"), &object);
    format!("{API}/dnsproviders/{name}")
}

#[track_caller]
fn edit(cluster: &Cluster, path: &str, spec: Value) {
    cluster.patch(path, &json!({"spec": spec}));
}

/// Waits for `Ready` to read as `expected`, and returns its message.
#[track_caller]
fn ready(cluster: &Cluster, path: &str, expected: &str) -> String {
    text(&condition(&cluster.wait_for_condition(path, "Ready", expected), "Ready")["message"]).into()
}

/// Waits for `Ready` to read as `expected`, with a message that contains `part`.
#[track_caller]
fn ready_saying(cluster: &Cluster, path: &str, expected: &str, part: &str) {
    wait::until_ok(&format!("{part:?} in the message of {path}"), || {
        let message = ready(cluster, path, expected);
        if message.contains(part) { Ok(()) } else { Err(message) }
    });
}

/// Deletes an object and waits until it is gone.
#[track_caller]
fn remove(cluster: &Cluster, path: &str) {
    cluster.delete(path);
    wait::until_eq(path, || cluster.get(path), Value::Null);
}

/// Waits until the operator has seen every change of a binding so far. One watch delivers those in order, but in no
/// order with the changes of other kinds.
#[track_caller]
fn wait_until_bindings_are_seen(cluster: &Cluster) {
    let latest = bind(cluster, "latest", pointing(&["latest.invalid"], &["192.0.2.1"]));
    ready(cluster, &latest, "False/NoProvider");
    remove(cluster, &latest);
}

/// Each entry of `status.problems`, as `name reason`, sorted.
fn problems(cluster: &Cluster, path: &str) -> Vec<String> {
    let object = cluster.get(path);
    let entries = object["status"]["problems"].as_array().into_iter().flatten();
    let mut lines: Vec<_> =
        entries.map(|entry| format!("{} {}", text(&entry["name"]), text(&entry["reason"]))).collect();
    lines.sort();
    lines
}

/// Creates a Service, and returns its path.
fn add_service(cluster: &Cluster, namespace: &str, metadata: Value, spec: Value) -> String {
    let collection = format!("/api/v1/namespaces/{namespace}/services");
    cluster.create(&collection, &json!({"metadata": metadata, "spec": spec}));
    format!("{collection}/{}", text(&metadata["name"]))
}

/// Reports the address or host name of a Service's or an Ingress's load balancer.
fn balance(cluster: &Cluster, path: &str, ingress: Value) {
    cluster.patch(&format!("{path}/status"), &json!({"status": {"loadBalancer": {"ingress": [ingress]}}}));
}

/// Installs the Gateway API. `GATEWAY_CRDS` may name a folder with its real CRDs, to use in place of stand-ins.
fn install_gateway_api(cluster: &Cluster) {
    for kind in ["Gateway", "HTTPRoute", "GRPCRoute", "TLSRoute"] {
        match std::env::var("GATEWAY_CRDS") {
            Ok(folder) => {
                cluster.kubectl(&format!("apply --server-side -f {folder}"));
                let path = format!("/apis/gateway.networking.k8s.io/v1/{}s", kind.to_lowercase());
                wait::until(kind, || cluster.request("GET", &path, &Value::Null).is_ok());
            }
            Err(_) => cluster.install_crd(&format!("{kind}.gateway.networking.k8s.io/v1")),
        }
    }
}

/// Creates each object of a YAML list in `default`, unless it names a namespace, and then sets its status.
fn create_all(cluster: &Cluster, yaml: &str) {
    for mut object in serde_yaml::from_str::<Vec<Value>>(yaml).unwrap() {
        let kind = text(&object["kind"]).to_lowercase();
        let api_version = match &*kind {
            "service" | "pod" | "node" => "v1",
            "endpointslice" => "discovery.k8s.io/v1",
            "ingress" => "networking.k8s.io/v1",
            "dnsendpoint" => "externaldns.k8s.io/v1alpha1",
            _ => "gateway.networking.k8s.io/v1",
        };
        object["apiVersion"] = api_version.into();
        let root = if api_version == "v1" { "api" } else { "apis" };
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        let namespace = if kind == "node" { String::new() } else { format!("/namespaces/{namespace}") };
        let collection =
            format!("/{root}/{api_version}{namespace}/{kind}{}", if kind == "ingress" { "es" } else { "s" });
        cluster.create(&collection, &object);
        if !object["status"].is_null() {
            let path = format!("{collection}/{}/status", text(&object["metadata"]["name"]));
            cluster.patch(&path, &json!({"status": object["status"]}));
        }
    }
}

/// The notes of the Warning Events about objects of this name.
fn warnings(cluster: &Cluster, name: &str) -> String {
    let events = cluster.list(&format!("/api/v1/events?fieldSelector=involvedObject.name={name},type=Warning"));
    events.iter().map(|event| format!("{}\n", text(&event["message"]))).collect()
}

#[track_caller]
fn warned(cluster: &Cluster, name: &str, part: &str) {
    wait::until_ok(&format!("a Warning on {name} with {part:?}"), || {
        let notes = warnings(cluster, name);
        if notes.contains(part) { Ok(()) } else { Err(notes) }
    });
}

/// Whether `moorline plan` succeeded, and all that it printed.
fn run_plan(cluster: &Cluster, flags: &[&str]) -> (bool, String) {
    let output = programs::moorline()
        .arg("plan")
        .arg("--kubeconfig")
        .arg(&cluster.admin_kubeconfig)
        .args(flags)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// The changes that `moorline plan` shows for a provider, each as `action name`.
#[track_caller]
fn plan(cluster: &Cluster, provider: &str) -> Vec<String> {
    let (succeeded, output) = run_plan(cluster, &["-o", "json"]);
    assert!(succeeded, "{output}");
    let plan: Value = serde_json::from_str(&output).unwrap();
    let found = plan["providers"].as_array().unwrap().iter().find(|found| found["name"] == provider).unwrap();
    let changes = found["changes"].as_array().unwrap();
    changes.iter().map(|change| format!("{} {}", text(&change["action"]), text(&change["name"]))).collect()
}

/// Runs `work` while another thread checks `holds` again and again.
#[track_caller]
fn throughout(what: &str, holds: impl Fn() -> bool + Sync, work: impl FnOnce()) {
    let (running, ended) = std::sync::mpsc::channel::<()>();
    let held = std::thread::scope(|scope| {
        let holds = &holds;
        let watcher = scope.spawn(move || {
            let goes_on = || ended.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout);
            std::iter::from_fn(|| goes_on().then(holds)).all(|held| held)
        });
        let running = running;
        work();
        drop(running);
        watcher.join().unwrap()
    });
    assert!(held && holds(), "it was not always so that {what}");
}
