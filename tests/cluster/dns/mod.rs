mod builtin;

use serde_json::{Value, json};

use crate::support::cluster::{API, Cluster, condition, text};

const ONLY_DNS: &str = "--controllers=dns";

fn binding_path(namespace: &str, name: &str) -> String {
    format!("{API}/namespaces/{namespace}/dnsbindings/{name}")
}

/// Makes a binding in `default`, and returns its path.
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

fn pointing(names: &[&str], targets: &[&str]) -> Value {
    json!({"names": names, "source": {"targets": targets}})
}

/// Makes a provider for all namespaces, unless `spec` says otherwise, and returns its path.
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
