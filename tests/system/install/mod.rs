//! Moorline installed as pods, on real kubelets that have no pod network.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, text},
    process::Process,
    programs, project_path, wait,
};

use crate::{
    lab::{self, Machine, output_of},
    network::agent,
    worker::{self, BUSYBOX, Image, Worker},
};

const CONFIG: &str = "/apis/moorline.dev/v1alpha1/moorlineconfigs/default";

/// An image like the one that the Dockerfile builds, under the name that the manifests use.
fn image() -> Image {
    let image = Image::new(concat!("localhost/moorline:", env!("CARGO_PKG_VERSION")));
    image.add(Path::new(programs::moorline().get_program()), "/usr/local/bin/moorline").add_program("nft");
    for plugin in ["bridge", "host-local", "loopback", "portmap"] {
        image.add(&programs::cni_plugins().join(plugin), &format!("/usr/lib/moorline/cni/{plugin}"));
    }
    image.finish_as("65532:65532", &["moorline"])
}

fn start_kube_proxy(cluster: &Cluster, machine: &Machine) -> Process {
    let mut command = machine.command("kube-proxy");
    command.arg("--kubeconfig").arg(&cluster.admin_kubeconfig).arg(format!("--hostname-override={}", machine.name));
    // Otherwise kube-proxy would change these sysctls for the whole host.
    command.args([
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    ]);
    command.args(["--oom-score-adj=0", "--cluster-cidr=10.80.0.0/16"]);
    let mut process = Process::start("kube-proxy", cluster.plane.folder(), &mut command);
    process.lines_on_failure = 5;
    process
}

/// Every object of every kind that mentions Moorline in its name, namespace, labels or finalizers, and its Events.
fn traces(cluster: &Cluster) -> Result<Vec<String>, String> {
    let kinds = cluster.try_kubectl("api-resources --verbs=list -o name")?;
    let kinds = kinds.lines().filter(|kind| *kind != "componentstatuses").collect::<Vec<_>>().join(",");
    let objects: Value = serde_json::from_str(&cluster.try_kubectl(&format!("get {kinds} -A -o json"))?).unwrap();
    let is_trace = |object: &&Value| {
        // Kubernetes' own controllers may record Events about Moorline's Services in the namespace `default`.
        if object["kind"] == "Event" {
            return [&object["reportingComponent"], &object["reportingController"]]
                .iter()
                .any(|by| by.to_string().contains("moorline"));
        }
        let metadata = &object["metadata"];
        json!([metadata["name"], metadata["namespace"], metadata["labels"], metadata["finalizers"]])
            .to_string()
            .contains("moorline")
    };
    let name = |object: &Value| format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]));
    Ok(objects["items"].as_array().unwrap().iter().filter(is_trace).map(name).collect())
}

/// The metrics that the alerts and the dashboard query, except those that have a series only while something is broken.
fn metrics_in_use() -> BTreeSet<String> {
    let of_failures = ["moorline_node_unconnected", "moorline_edge_node_out_of_sync", "moorline_dns_bindings_failed"];
    let files = ["alerts.yaml", "dashboard.json"]
        .map(|name| fs::read_to_string(project_path("config/monitoring").join(name)).unwrap());
    let words = files.iter().flat_map(|file| file.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    words.filter(|word| word.starts_with("moorline_") && !of_failures.contains(word)).map(String::from).collect()
}

#[test]
fn config_network_works_from_install_to_uninstall() {
    lab::run(|lab| {
        if !(worker::can_run() && agent::can_run() && programs::needs(&["kube-proxy"])) {
            return;
        }
        let cluster = Cluster::bare(&lab.options());
        let _controllers = worker::start_controllers(&cluster, &[]);
        let image = image();
        let nodes = ["a", "b"].map(|name| {
            let machine = lab.machine(name);
            let mut worker = Worker::new(&cluster, &machine);
            worker.import(&image);
            worker.join(&cluster, &["--node-labels=site-kind=shop"]);
            (start_kube_proxy(&cluster, &machine), worker)
        });
        let [(_, a), (_, b)] = &nodes;

        cluster.kubectl("apply -k config/network");
        cluster.wait_for_crds();
        cluster.apply("{apiVersion: moorline.dev/v1alpha1, kind: SubnetPool, metadata: {name: all}, spec: {cidrs: [10.80.0.0/16]}}");
        cluster.kubectl(
            "apply -f examples/dns-nodes.yaml -f examples/dns-provider-builtin.yaml -f examples/edge-sync.yaml",
        );
        wait::until_eq(
            "the agents",
            || cluster.get(CONFIG)["status"]["agents"].clone(),
            json!({"desired": 2, "ready": 2, "updated": 2}),
        );
        cluster.wait_for_condition(CONFIG, "Ready", "True");
        cluster.kubectl("wait --for=condition=Ready --timeout=2m nodes --all");
        cluster.kubectl("rollout status --timeout=2m -n moorline-system deployment/moorline-operator");

        for node in ["a", "b"] {
            let serve = format!("echo from-{node} >/tmp/index.html && exec httpd -f -p 8080 -h /tmp");
            let container = json!({"name": "web", "image": BUSYBOX, "command": ["sh", "-c", serve]});
            let spec = json!({"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]});
            cluster.create(
                "/api/v1/namespaces/default/pods",
                &json!({"metadata": {"name": format!("on-{node}")}, "spec": spec}),
            );
            cluster.wait_for_condition(&format!("{API}/subnetleases/{node}"), "Expired", "False/Renewed");
            cluster.wait_for_condition(&format!("{API}/subnetleases/{node}"), "Connected", "True/Connected");
        }
        let fetch = |from: &Worker, to: &str| {
            let pod = worker::wait_for_pod(&cluster, "default", &format!("on-{to}"));
            let line = format!("timeout 5 wget -qO- http://{}:8080/", text(&pod["status"]["podIP"]));
            wait::until_eq(&line, || from.exec(&format!("on-{}", from.name), &line), Ok(format!("from-{to}\n")));
        };
        fetch(a, "b");
        fetch(b, "a");

        let dns = cluster.get("/api/v1/namespaces/moorline-system/services/moorline-dns")["spec"]["clusterIP"].clone();
        wait::until_ok("the name to resolve in a pod", || {
            let answer =
                a.exec("on-a", &format!("timeout 5 nslookup -type=a shops.moorline.internal {}", text(&dns)))?;
            if [a, b].iter().all(|node| answer.contains(&node.machine.ipv4.to_string())) { Ok(()) } else { Err(answer) }
        });

        a.machine.run("ip link delete flannel.1");
        fetch(a, "b");
        wait::until_eq(
            "the metrics that no pod serves",
            || {
                let scrape = |node: &Worker, port| {
                    node.machine.try_run(&format!("busybox wget -qO- http://127.0.0.1:{port}/metrics"))
                };
                let pages: String =
                    [a, b].iter().flat_map(|node| [scrape(node, 10480), scrape(node, 10481)]).flatten().collect();
                metrics_in_use()
                    .into_iter()
                    .filter(|metric| !pages.contains(&format!("\n{metric}")))
                    .collect::<Vec<_>>()
            },
            Vec::<String>::new(),
        );
        let moorline =
            |command| output_of(programs::moorline().env("KUBECONFIG", &cluster.admin_kubeconfig).arg(command));
        wait::until_ok("a clean status", || match moorline("status") {
            Ok(page) if page.contains("2 of 2 agents ready") => Ok(()),
            other => Err(other),
        });

        // The shipped DaemonSet must give its unprivileged agents all that WireGuard needs.
        let switch_to = |backend: &str| {
            let metadata = json!({"annotations": {"moorline.dev/allow-disruption": "true"}});
            cluster.patch(CONFIG, &json!({"metadata": metadata, "spec": {"network": {"backend": backend}}}));
            for node in ["a", "b"] {
                let announced =
                    || cluster.get(&format!("{API}/subnetleases/{node}"))["status"]["backend"]["type"].clone();
                wait::until_eq("the backend", announced, backend);
            }
            cluster.wait_for_condition(CONFIG, "Ready", "True");
            fetch(a, "b");
            fetch(b, "a");
        };
        switch_to("wireguard");
        let on_b = cluster.get("/api/v1/namespaces/default/pods/on-b");
        assert!(a.machine.run(&format!("ip route get {}", text(&on_b["status"]["podIP"]))).contains("moorline.wg"));
        // The runtime must follow the link that the CNI configuration now is.
        let container = json!({"name": "web", "image": BUSYBOX, "command": ["sleep", "1000000"]});
        let spec = json!({"nodeName": "a", "terminationGracePeriodSeconds": 0, "containers": [container]});
        cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": {"name": "later"}, "spec": spec}));
        worker::wait_for_pod(&cluster, "default", "later");
        wait::until_eq("the new pod's MTU", || a.exec("later", "cat /sys/class/net/eth0/mtu"), Ok("1404\n".to_owned()));
        switch_to("vxlan");

        moorline("uninstall").unwrap();
        cluster.kubectl("delete -k config/network --timeout=2m");
        wait::until_eq("what is left", || traces(&cluster), Ok(Vec::new()));
        fetch(a, "b");
    });
}
