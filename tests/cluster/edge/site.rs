//! A cluster with an operator and one edge node, and the objects that tests put on it.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, condition, items, text},
    edge::Edge,
    operator::Operator,
    programs, wait,
};

use super::client::Client;

pub const NODE: &str = "shop-1";
pub const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";
pub const EDGE_SYNCED: &str = "MoorlineEdgeSynced";
pub const SHOPS: &str = "/apis/moorline.dev/v1alpha1/edgesyncs/shops";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const SECRETS: &str = "/api/v1/namespaces/default/secrets";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
pub const EDGE_ONLY: &[&str] = &["--controllers=edge"];

pub struct Site {
    /// A client of the local API, with the kubelet's credential.
    pub local: Client,
    pub edge: Edge,
    pub operator: Operator,
    pub cluster: Cluster,
}

impl Site {
    pub fn start() -> Self {
        let cluster = Cluster::start();
        let operator = Operator::start(&cluster, EDGE_ONLY);
        Self::on(cluster, operator)
    }

    pub fn on(cluster: Cluster, operator: Operator) -> Self {
        cluster.add_namespace("default");
        add_edge_node(&cluster, NODE);
        cluster.kubectl("apply -f examples/edge-sync.yaml");
        let edge = Edge::start(&cluster, &operator, NODE);
        Self { local: Client::new(&edge.kubelet_kubeconfig()), edge, operator, cluster }
    }

    /// Waits for the selected, connected and in-sync nodes of the EdgeSync `shops`.
    #[track_caller]
    pub fn wait_for_counts(&self, expected: [u64; 3]) {
        let counts = || {
            let status = self.cluster.get(SHOPS)["status"].take();
            ["selected", "connected", "inSync"].map(|count| status["nodes"][count].as_u64().unwrap_or(u64::MAX))
        };
        wait::until_eq("the counts of nodes", counts, expected);
    }

    #[track_caller]
    pub fn wait_for_value(&self, path: &str, pointer: &str, expected: &Value) {
        let value = || self.local.get(path).pointer(pointer).cloned().unwrap_or_default();
        wait::until_eq(&format!("{pointer} of {path}"), value, expected.clone());
    }

    /// Creates a Secret and a pod on the node that mounts it. Both are called `name`.
    pub fn add_pod_with_secret(&self, name: &str, secret: &str) {
        add_secret(&self.cluster, name, secret);
        add_pod(&self.cluster, name, NODE, &json!({"volumes": [{"name": "a", "secret": {"secretName": name}}]}));
    }
}

/// Waits until a Node's condition reads as `expected`, such as `True/InSync`, or `/` for none. Returns the condition.
#[track_caller]
pub fn wait_for_synced(cluster: &Cluster, node: &str, expected: &str) -> Value {
    wait::until_ok(&format!("{EDGE_SYNCED}={expected} on {node}"), || {
        let found = condition(&cluster.get(&format!("/api/v1/nodes/{node}")), EDGE_SYNCED).clone();
        if format!("{}/{}", text(&found["status"]), text(&found["reason"])) == expected {
            Ok(found)
        } else {
            Err(found)
        }
    })
}

pub fn add_edge_node(cluster: &Cluster, name: &str) {
    cluster.add_node(name, "192.0.2.17", &json!({"metadata": {"labels": {EDGE_LABEL: ""}}}));
}

pub fn add_edge_sync(cluster: &Cluster, name: &str, spec: &Value) -> String {
    let sync =
        json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "EdgeSync", "metadata": {"name": name}, "spec": spec});
    cluster.create(&format!("{API}/edgesyncs"), &sync);
    format!("{API}/edgesyncs/{name}")
}

/// `spec` is merged over that of a pod with one container. Its label `app` is its name.
pub fn pod(name: &str, node: &str, spec: &Value) -> Value {
    let mut whole = json!({"nodeName": node, "containers": [{"name": "main", "image": "example.com/app"}]});
    json_patch::merge(&mut whole, spec);
    json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": whole})
}

#[track_caller]
pub fn add_pod(cluster: &Cluster, name: &str, node: &str, spec: &Value) -> Value {
    cluster.create(PODS, &pod(name, node, spec))
}

/// The seconds of the first toleration of a pod in `default`.
pub fn toleration_of(cluster: &Cluster, pod: &str) -> Value {
    cluster.get(&format!("{PODS}/{pod}"))["spec"]["tolerations"][0]["tolerationSeconds"].clone()
}

pub fn remove_pod(cluster: &Cluster, name: &str) {
    cluster.delete(&format!("{PODS}/{name}?gracePeriodSeconds=0"));
}

pub fn encoded(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

#[track_caller]
pub fn add_secret(cluster: &Cluster, name: &str, value: &str) {
    cluster.create(SECRETS, &json!({"metadata": {"name": name}, "data": {"key": encoded(value)}}));
}

#[track_caller]
pub fn add_config_map(cluster: &Cluster, name: &str, value: &str) {
    cluster.create(CONFIG_MAPS, &json!({"metadata": {"name": name}, "data": {"key": value}}));
}

/// The Service selects the pod of the same name.
#[track_caller]
pub fn add_service(cluster: &Cluster, namespace: &str, name: &str, labels: &Value) {
    let spec = json!({"selector": {"app": name}, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]});
    let service = json!({"metadata": {"name": name, "labels": labels}, "spec": spec});
    cluster.create(&format!("/api/v1/namespaces/{namespace}/services"), &service);
}

pub fn endpoint(pod: &str, node: &str, address: &str, ready: bool) -> Value {
    json!({
        "addresses": [address],
        "conditions": {"ready": ready, "serving": ready, "terminating": false},
        "nodeName": node,
        "targetRef": {"kind": "Pod", "namespace": "default", "name": pod},
    })
}

/// The slice of a Service in `default`, under the same name.
#[track_caller]
pub fn add_slice(cluster: &Cluster, service: &str, endpoints: &[Value]) {
    let metadata = json!({"name": service, "labels": {"kubernetes.io/service-name": service}});
    let ports = json!([{"name": "http", "port": 8080}]);
    cluster
        .create(SLICES, &json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": ports}));
}

/// Loosens the schema, as another release might, and stores an EdgeSync `bad` under it.
pub fn add_unreadable_edge_sync(cluster: &Cluster) {
    let definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/edgesyncs.moorline.dev";
    let mut versions = cluster.get(definition)["spec"]["versions"].take();
    versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["autonomy"] =
        json!({"type": "string"});
    cluster.patch(definition, &json!({"spec": {"versions": versions}}));
    let manifest = "{apiVersion: moorline.dev/v1alpha1, kind: EdgeSync, metadata: {name: bad}, spec: {autonomy: long}}";
    wait::until_ok("the looser schema", || cluster.try_apply(&format!("---\n{manifest}")));
}

/// What `moorline status` lists, each as its name and its reason.
pub fn status_problems(cluster: &Cluster, arguments: &[&str]) -> Vec<String> {
    let mut status = programs::moorline();
    status.args(["status", "-o", "json", "--kubeconfig"]).arg(&cluster.admin_kubeconfig).args(arguments);
    let report: Value = serde_json::from_slice(&status.output().unwrap().stdout).unwrap_or_default();
    items(&report["problems"])
        .map(|problem| format!("{} {}", text(&problem["name"]), text(&problem["reason"])))
        .collect()
}
