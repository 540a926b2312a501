//! `make demo`: Moorline at work on a real control plane that lives in a temporary folder.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "unwinding is what cleans up")]

// The demo's machines are those of the system tests.
#[cfg(target_os = "linux")]
#[path = "../../tests/system"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod system {
    pub mod lab;
    pub mod network {
        pub mod agent;
        pub mod pod;
        pub mod site;
    }
}
#[cfg(target_os = "linux")]
mod sites;

use std::{io::IsTerminal, process::ExitCode, sync::atomic::Ordering, time::Duration};

use serde_json::json;
use support::{
    TOKIO,
    cluster::{API, Cluster},
    dns,
    edge::Edge,
    link::State,
    operator::Operator,
    programs,
    wait::{self, INTERRUPTED},
};
#[cfg(target_os = "linux")]
use system::lab;
use tokio::signal::unix::{SignalKind, signal};

/// The examples that need no external server.
const EXAMPLES: [&str; 8] = [
    "config",
    "subnet-pool",
    "subnet-pin",
    "dns-nodes",
    "dns-alias",
    "dns-targets",
    "dns-provider-builtin",
    "edge-sync",
];
const SHOPS: &str = "shops.moorline.internal";

const WORKLOAD: &str = "
{apiVersion: v1, kind: Secret, metadata: {name: card-reader}, stringData: {pin: '0000'}}
---
{apiVersion: v1, kind: Secret, metadata: {name: payroll}, stringData: {key: not-for-shops}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: prices}, data: {coffee: '3.20'}}
---
{apiVersion: v1, kind: Service, metadata: {name: till}, spec: {selector: {app: till}, ports: [{port: 80}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: till, labels: {app: till}}
spec:
  nodeName: shop-1
  containers:
    - name: till
      image: example.com/till
      envFrom: [{configMapRef: {name: prices}}, {secretRef: {name: card-reader}}]
";

fn main() -> ExitCode {
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let mut signals = TOKIO.block_on(async { signal(kind) }).unwrap();
        TOKIO.spawn(async move {
            signals.recv().await;
            INTERRUPTED.store(true, Ordering::Relaxed);
            // Ctrl-C reaches kubectl too, so the panic about its failure is not worth printing.
            std::panic::set_hook(Box::new(|_| {}));
        });
    }
    let keep_running = std::env::args().any(|argument| argument == "--keep-running");
    let show = || {
        // The second part starts this program again, in namespaces of its own.
        #[cfg(target_os = "linux")]
        if lab::is_inside() {
            return sites::run();
        }
        run(keep_running);
        #[cfg(target_os = "linux")]
        if !keep_running {
            sites::run();
        }
        println!("\nEverything has been stopped and removed.");
    };
    if std::panic::catch_unwind(show).is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(keep_running: bool) {
    chapter("Starting etcd and kube-apiserver on loopback, and applying config/default");
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[]);
    cluster.wait_for_condition(&format!("{API}/moorlineconfigs/default"), "Ready", "True");
    let files = EXAMPLES.map(|name| format!("-f examples/{name}.yaml")).join(" ");
    println!("The operator runs under its own service account. Applying the examples:");
    print!("{}", cluster.kubectl(&format!("apply {files}")));

    subnets(&cluster);
    names(&cluster, &operator);
    let edge = edge(&cluster, &operator);

    chapter("The status of all three components");
    prompt("moorline status");
    programs::moorline().arg("status").env("KUBECONFIG", &cluster.admin_kubeconfig).status().unwrap();
    if keep_running {
        run_until_interrupted(&cluster, &operator, &edge);
    }
}

fn subnets(cluster: &Cluster) {
    chapter("Three shops join, and get their subnets; shop-17's are pinned");
    for number in [1, 2, 17] {
        let (name, edge_role) = (format!("shop-{number}"), (number == 1).then_some(""));
        let labels = json!({"site-kind": "shop", "node-role.kubernetes.io/edge": edge_role});
        cluster.add_node(&name, &format!("192.0.2.{number}"), &json!({"metadata": {"labels": labels}}));
        cluster.wait_for_condition(&format!("{API}/subnetleases/{name}"), "Ready", "True");
    }
    let pool = format!("{API}/subnetpools/shops");
    wait::until_eq("the pool's count", || cluster.get(&pool)["status"]["ipv4"]["allocated"].clone(), 3);
    for listing in ["subnetleases", "subnetpools", "leases -n moorline-system"] {
        kubectl(cluster, &format!("get {listing}"));
    }
}

fn names(cluster: &Cluster, operator: &Operator) {
    let dig = |name: &str, addresses: &[&str]| {
        dns::wait_for(operator.dns, name, "A", addresses);
        prompt(&format!("dig @{} -p {} {name}", operator.dns.ip(), operator.dns.port()));
        print!("{}", dns::query(operator.dns, name, "A"));
    };
    chapter("They get DNS names");
    dig(SHOPS, &["192.0.2.1", "192.0.2.17", "192.0.2.2"]);
    dig("shop-2.nodes.moorline.internal", &["192.0.2.2"]);
    cluster.kubectl("wait --for=condition=Ready dnsbindings --all");
    kubectl(cluster, "get bindings");

    chapter("shop-2 goes down, and is removed from DNS");
    cluster.report_node("shop-2", "Unknown");
    kubectl(cluster, "get nodes");
    dig(SHOPS, &["192.0.2.1", "192.0.2.17"]);
    dig("shop-2.nodes.moorline.internal", &[]);
}

fn edge(cluster: &Cluster, operator: &Operator) -> Edge {
    chapter("shop-1 runs `moorline edge`, and gets a copy of what its pod needs");
    cluster.add_namespace("default");
    cluster.apply(WORKLOAD);
    let mut edge = Edge::start(cluster, operator, "shop-1");
    let shops = format!("{API}/edgesyncs/shops");
    cluster.wait_for_condition(&shops, "InSync", "True");
    kubectl(cluster, "get edgesyncs");
    let local = |edge: &Edge, arguments: &str| {
        prompt(&format!("kubectl --kubeconfig kubelet.kubeconfig {arguments}"));
        println!("{}", edge.kubectl(arguments).trim_end());
    };
    let price = "get configmap prices -o jsonpath={.data.coffee}";

    chapter("Its uplink is cut, and the process is killed and started again; it still answers");
    edge.set_uplink(State::Cut);
    edge.restart();
    cluster.wait_for_condition(&shops, "InSync", "False");
    kubectl(cluster, "get edgesyncs");
    local(&edge, "get pods,services,secrets");
    local(&edge, price);

    chapter("The price changes in the cloud, the uplink returns, and the node catches up");
    kubectl(cluster, r#"patch configmap prices -p {"data":{"coffee":"3.40"}}"#);
    edge.set_uplink(State::Up);
    wait::until_eq("the new price", || edge.kubectl(price), "3.40");
    local(&edge, price);
    cluster.wait_for_condition(&shops, "InSync", "True");
    edge
}

fn run_until_interrupted(cluster: &Cluster, operator: &Operator, edge: &Edge) {
    chapter("The cluster runs until Ctrl-C. In another terminal:");
    let kubectl = programs::find("kubectl").unwrap();
    let moorline = std::path::PathBuf::from(programs::moorline().get_program());
    println!("export KUBECONFIG={}", cluster.admin_kubeconfig.display());
    println!("export PATH=\"{}:{}:$PATH\"", moorline.parent().unwrap().display(), kubectl.parent().unwrap().display());
    println!("kubectl get moorline");
    println!("kubectl --kubeconfig {} get pods", edge.kubelet_kubeconfig().display());
    println!("dig @{} -p {} {SHOPS}", operator.dns.ip(), operator.dns.port());
    println!("tail -f {}", operator.process.log_path.display());
    while !INTERRUPTED.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn chapter(title: &str) {
    let (bold, plain) = if std::io::stdout().is_terminal() { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
    println!("\n{bold}== {title}{plain}");
}

fn prompt(command: &str) {
    let quoted = |word: &str| if word.contains('{') { format!("'{word}'") } else { word.into() };
    println!("\n$ {}", command.split(' ').map(quoted).collect::<Vec<_>>().join(" "));
}

fn kubectl(cluster: &Cluster, arguments: &str) {
    prompt(&format!("kubectl {arguments}"));
    print!("{}", cluster.kubectl(arguments));
}
