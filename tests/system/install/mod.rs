//! Moorline installed as pods, on real kubelets that have no pod network, as the README says.

mod check;
mod image;

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, text},
    process::Process,
    programs, project_path, wait,
};

use crate::{
    lab::{self, Machine, output_of},
    network::agent,
    worker::{self, BUSYBOX, Worker, kubeadm},
};

const CONFIG: &str = "/apis/moorline.dev/v1alpha1/moorlineconfigs/default";

fn start_kube_proxy(cluster: &Cluster, machine: &Machine) -> Process {
    let mut command = machine.command("kube-proxy");
    command.arg("--kubeconfig").arg(&cluster.admin_kubeconfig).arg(format!("--hostname-override={}", machine.name));
    command.args(kubeadm::HARMLESS_PROXY_FLAGS.split(' ')).arg("--cluster-cidr=10.244.0.0/16");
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

fn moorline_command(cluster: &Cluster, arguments: &str) -> Command {
    let mut command = programs::moorline();
    command.env("KUBECONFIG", &cluster.admin_kubeconfig).current_dir("/").args(arguments.split(' '));
    command
}

/// What `moorline install --edge` reads from a kubeadm cluster. These run no pod.
const ADD_ONS: &str = "
{apiVersion: v1, kind: ConfigMap, metadata: {name: kube-proxy, namespace: kube-system}, data: {config.conf: 'mode: nftables'}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kube-proxy, namespace: kube-system}
spec:
  selector: {matchLabels: {app: proxy}}
  template:
    metadata: {labels: {app: proxy}}
    spec: {nodeSelector: {runs: nowhere}, containers: [{name: kube-proxy, image: example.com/kube-proxy:test}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec:
  replicas: 0
  selector: {matchLabels: {app: dns}}
  template:
    metadata: {labels: {app: dns}}
    spec: {containers: [{name: coredns, image: example.com/coredns:test}]}
";

#[test]
fn from_make_image_through_check_and_back_to_nothing() {
    lab::run(|lab| {
        if !(worker::can_run()
            && agent::can_run()
            && programs::needs(&["kube-proxy", "coredns", "systemctl"])
            && image::can_build())
        {
            return;
        }
        let cluster = Cluster::bare(&lab.options());
        let _controllers = worker::start_controllers(&cluster, &[]);
        let _registry = image::build_and_push(cluster.plane.folder());
        let moorline = |arguments: &str| output_of(&mut moorline_command(&cluster, arguments));
        let mut nodes = ["a", "b"].map(|name| {
            let machine = lab.machine(name);
            let mut worker = Worker::new(&cluster, &machine);
            worker.join(&cluster, &["--node-labels=site-kind=shop"]);
            (start_kube_proxy(&cluster, &machine), worker)
        });
        let [(_, a), (proxy_of_b, b)] = &mut nodes;
        let (a, b) = (&*a, &*b);

        cluster.apply(ADD_ONS);
        let install = |image: &str, more: &str| moorline(&format!("install --image {image} --network {more}"));
        let unpulled = install(&format!("{}-typo", image::name()), "--timeout=15s").unwrap_err();
        assert!(unpulled.contains("0 of 2 replicas") && unpulled.contains("-typo"), "{unpulled}");
        let hubs = format!("--edge --hub-urls={},{}", a.machine.ipv4, b.machine.ipv4);
        install(&image::name(), &hubs).unwrap();
        assert_eq!(cluster.get(CONFIG)["status"]["agents"], json!({"desired": 2, "ready": 2, "updated": 2}));
        cluster.kubectl("apply -f examples/dns-nodes.yaml -f examples/dns-provider-builtin.yaml");
        cluster.kubectl("wait --for=condition=Ready --timeout=2m nodes --all");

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

        // The image's nft must not write anything that crashes an older one.
        assert!(a.machine.run("nft list ruleset").contains("table inet moorline"));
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
        // Its smaller MTU would narrow its node's bridge.
        cluster.kubectl("delete pod later");
        switch_to("vxlan");

        cluster.kubectl("delete -f examples/dns-provider-builtin.yaml");
        let shop = Worker::with_systemd(&cluster, &lab.machine("shop"));
        kubeadm::import_add_ons(&[&shop], ["example.com/kube-proxy:test", "example.com/coredns:test"]);
        kubeadm::join(&cluster, &shop);
        cluster.kubectl("label node shop node-role.kubernetes.io/edge=");
        let on_shop =
            |arguments| shop.run(&format!("{} edge {arguments}", programs::moorline().get_program().display()));
        on_shop("enable");
        cluster.kubectl("wait --for=condition=Ready --timeout=2m node/shop");
        cluster.wait_for_condition(&format!("{API}/subnetleases/shop"), "Connected", "True/Connected");
        check::passes_and_names_each_broken_hop(&cluster, b, proxy_of_b);

        assert!(moorline("uninstall --clear-nodes").unwrap_err().contains("moorline edge disable"));
        on_shop("disable");
        cluster.kubectl("label node shop node-role.kubernetes.io/edge-");
        let _proxy_of_shop = start_kube_proxy(&cluster, &shop.machine);
        cluster.kubectl("delete pods --all");
        wait::until_ok("the uninstall", || match moorline("uninstall --clear-nodes") {
            Err(error) if error.contains("moorline edge disable") => Err(error),
            outcome => Ok(outcome.unwrap()),
        });
        wait::until_eq("what is left", || traces(&cluster), Ok(Vec::new()));
        let left = cluster.kubectl("get nodes,daemonsets -A -o yaml --show-managed-fields=false");
        // The nodes still have the image.
        let mut lines = left.lines().filter(|line| !line.contains(worker::REGISTRY));
        assert_eq!(lines.find(|line| line.to_lowercase().contains("moorline") || line.contains("flannel")), None);
        for node in [a, b, &shop] {
            assert!(node.machine.try_run("ip link show flannel.1").is_err());
            assert!(!node.machine.run("nft list tables").contains("moorline"));
            for folder in ["/etc/cni/net.d", "/opt/cni/bin", "/var/lib/moorline/agent"] {
                assert_eq!(fs::read_dir(node.path(folder)).unwrap().next().map(|file| file.unwrap().path()), None);
            }
        }
    });
}
