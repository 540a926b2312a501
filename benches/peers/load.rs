//! Clusters, and the objects that fill them.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicUsize, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{AsyncBufReadExt, TryStreamExt};
use serde_json::{Value, json};
use support::{
    TOKIO,
    cluster::{API, Cluster, client_for, text},
    control_plane::Options,
    operator::Operator,
    wait,
};

pub const POD_RANGE: &str = "10.128.0.0/9";
pub const EDGE: &str = "node-role.kubernetes.io/edge";

/// Whether this runs in the network namespace that `make bench` makes, and nothing else has routes there.
pub fn is_isolated() -> bool {
    let has_no_route = std::fs::read_to_string("/proc/net/route").is_ok_and(|routes| routes.lines().count() <= 1);
    std::env::var_os("MOORLINE_BENCH_ISOLATED").is_some() && has_no_route
}

pub fn cluster() -> Cluster {
    cluster_with(Options::default())
}

/// With no audit log, which would slow only the accounts that it records.
pub fn cluster_with(options: Options) -> Cluster {
    let cluster = Cluster::bare(&Options { api_server_flags: vec!["--audit-log-path=".into()], ..options });
    cluster.install();
    cluster.add_namespace("default");
    cluster
}

pub fn in_parallel(count: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let worker = || {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|each| *each < count).for_each(&work)
    };
    std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(worker))));
}

/// From 198.18.0.0/15, which is set aside for benchmarks.
pub fn address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + u32::try_from(number).unwrap())
}

/// `node-<number>`, listing 50 images, with a subnet and flannel's announcement.
pub fn add_bulky_node(cluster: &Cluster, number: usize, labels: &Value) {
    let image = |each| {
        let name = format!("registry.example.com/team/application-{each}");
        json!({"names": [format!("{name}@sha256:{each:064x}"), format!("{name}:v1.{each}.0")], "sizeBytes": 100_000_000 + each})
    };
    let [high, low] = u16::try_from(number).unwrap().to_be_bytes();
    let annotations = json!({
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "vxlan",
        "flannel.alpha.coreos.com/backend-data": format!(r#"{{"VNI":1,"VtepMAC":"02:00:00:01:{high:02x}:{low:02x}"}}"#),
        "flannel.alpha.coreos.com/public-ip": address(number),
    });
    let mut node = json!({
        "metadata": {"labels": labels, "annotations": annotations},
        "spec": {"podCIDR": format!("10.{}.{low}.0/24", 128 + high)},
        "status": {"images": (0..50).map(image).collect::<Vec<_>>()},
    });
    let name = format!("node-{number}");
    let usual = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
    json_patch::merge(&mut node["metadata"]["labels"], &usual);
    cluster.add_node(&name, &address(number).to_string(), &node);
}

/// A Node's annotations for the backend wireguard, with a key that no agent holds.
pub fn wireguard_announcement(address: &str) -> Value {
    let key = BASE64_STANDARD.encode(std::array::from_fn::<u8, 32, _>(|_| fastrand::u8(..)));
    let data = json!({"PublicKey": key, "Port": 51820, "Version": 1, "Addresses": [address]}).to_string();
    let annotations = [("kube-subnet-manager", "true"), ("backend-type", "wireguard"), ("backend-data", &data)];
    annotations.into_iter().map(|(key, value)| (format!("flannel.alpha.coreos.com/{key}"), value)).collect()
}

pub fn move_node(cluster: &Cluster, number: usize, to: Ipv4Addr) {
    let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": to}]}});
    cluster.patch(&format!("/api/v1/nodes/node-{number}/status"), &status);
}

/// A provider that every namespace may use.
pub fn add_provider(cluster: &Cluster, name: &str, mut spec: Value) {
    spec["namespaceSelector"] = json!({});
    let provider =
        json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsProvider", "metadata": {"name": name}, "spec": spec});
    cluster.create(&format!("{API}/dnsproviders"), &provider);
}

pub fn add_binding_in(cluster: &Cluster, namespace: &str, metadata: Value, spec: Value) {
    let binding =
        json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsBinding", "metadata": metadata, "spec": spec});
    cluster.create(&format!("{API}/namespaces/{namespace}/dnsbindings"), &binding);
}

pub fn add_binding(cluster: &Cluster, name: &str, spec: Value) {
    add_binding_in(cluster, "default", json!({"name": name}), spec);
}

/// The binding `name-<number>`, with that name in `zone`.
pub fn add_name(cluster: &Cluster, number: usize, zone: &str, source: &Value) {
    let name = format!("name-{number}");
    add_binding(cluster, &name, json!({"names": [format!("{name}.{zone}")], "source": source}));
}

/// The endpoints of `service-<number>`, of which one may be unready.
pub fn endpoints(number: usize, unready: Option<usize>) -> Value {
    let endpoint = |each: usize| {
        let (pod, is_ready) = (number * 20 + each, unready != Some(each));
        let uid = format!(
            "{:08x}-0000-4000-8000-{:012x}",
            pod.wrapping_mul(2_654_435_761) as u32,
            fastrand::Rng::with_seed(pod as u64).u64(..1 << 48)
        );
        json!({
            "addresses": [format!("10.200.{}.{}", pod / 250, pod % 250 + 1)],
            "conditions": {"ready": is_ready, "serving": is_ready, "terminating": false},
            "nodeName": format!("worker-{}", pod % 97),
            "targetRef": {"kind": "Pod", "namespace": "default", "name": format!("service-{number}-{}", &uid[..8]), "uid": uid},
        })
    };
    (0..20).map(endpoint).collect()
}

/// `service-<number>`, with a slice of 20 endpoints.
pub fn add_service(cluster: &Cluster, number: usize) {
    let name = format!("service-{number}");
    let spec = json!({"selector": {"app": name}, "ports": [{"name": "http", "port": 80}]});
    cluster.create("/api/v1/namespaces/default/services", &json!({"metadata": {"name": name}, "spec": spec}));
    let slice = json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": endpoints(number, None),
    });
    cluster.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", &slice);
}

pub fn wait_for_leases(operator: &Operator, count: usize) {
    wait::until_eq("the ready leases", || operator.metric(r#"subnet_leases{state="ready"}"#), count as f64);
}

/// Opens a watch on a collection, and gives each object as it changes from now on.
pub fn changes(cluster: &Cluster, collection: &str) -> impl Iterator<Item = Value> + use<> {
    let version = cluster.get(&format!("{collection}?limit=1"))["metadata"]["resourceVersion"].take();
    let path = format!("{collection}?watch=true&timeoutSeconds=600&resourceVersion={}", text(&version));
    let (client, watch) = (client_for(&cluster.admin_kubeconfig), http::Request::get(path).body(Vec::new()).unwrap());
    let mut lines = TOKIO.block_on(client.request_stream(watch)).unwrap().lines();
    std::iter::repeat_with(move || {
        let line = TOKIO.block_on(lines.try_next()).unwrap().expect("the watch has ended");
        serde_json::from_str::<Value>(&line).unwrap()["object"].take()
    })
}
