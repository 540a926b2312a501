//! A real kubelet, kube-proxy and CoreDNS, through an outage with a reboot in it.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, condition, text},
    operator::Operator,
    programs, wait,
};

use super::shop::{NAME, Shop};
use crate::{
    lab,
    worker::{self, BUSYBOX, kubeadm, wait_for_pod},
};

const PODS: &str = "/api/v1/namespaces/default/pods";
const FETCH: &str = "timeout 20 wget -q -O - http://till.default.svc.cluster.local/code";
/// Stands for Kubernetes' five minutes.
const DEFAULT_EVICTION: Duration = Duration::from_secs(10);

#[test]
fn services_work_after_an_offline_reboot() {
    lab::run(|lab| {
        if !worker::can_run() || !programs::needs(&["kube-proxy", "coredns", "nft", "cnitool"]) {
            return;
        }
        let mut options = lab.options();
        options.api_server_flags =
            vec![format!("--default-unreachable-toleration-seconds={}", DEFAULT_EVICTION.as_secs())];
        let cluster = Cluster::bare(&options);
        cluster.install();
        let _controllers = worker::start_controllers(&cluster, &["--node-monitor-grace-period=30s"]);
        let operator = Operator::start(&cluster, &["--controllers=subnet,edge"]);
        cluster.wait_for_condition(&format!("{API}/moorlineconfigs/default"), "Ready", "True");
        let urls = json!({"spec": {"edge": {"hubURLs": [format!("https://{}", operator.hub)]}}});
        cluster.patch(&format!("{API}/moorlineconfigs/default"), &urls);
        cluster.apply(
            "apiVersion: moorline.dev/v1alpha1\nkind: SubnetPool\nmetadata: {name: all}\nspec: {cidrs: [10.80.0.0/16]}",
        );
        cluster.kubectl("apply -f examples/edge-sync.yaml");

        // Kubernetes evicts nothing while no node at all is healthy.
        cluster.add_node("cloud", "192.0.2.200", &json!({}));
        let (stop, stopped) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let cluster = &cluster;
            scope.spawn(move || {
                while stopped.recv_timeout(Duration::from_secs(5)) == Err(RecvTimeoutError::Timeout) {
                    cluster.report_node("cloud", "True");
                }
            });
            let _stop = stop;
            let mut shop = Shop::join(cluster, &lab.machine(NAME));
            let before = start_workloads(cluster, &shop);
            let address = reboot_cut_off(&mut shop, &before);
            reconnect(cluster, &shop, &before, &address);
        });
    });
}

/// Returns the pod that serves the Secret.
fn start_workloads(cluster: &Cluster, shop: &Shop) -> Value {
    let add_pod = |name: &str, script: &str, restart: &str| {
        let mounts = json!([{"name": "secret", "mountPath": "/secret"}, {"name": "node", "mountPath": "/node"}]);
        let mut main =
            json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", script], "volumeMounts": mounts});
        if name == "till" {
            let probe = json!({"command": ["test", "!", "-e", "/node/sick"]});
            main["readinessProbe"] =
                json!({"exec": probe, "periodSeconds": 2, "timeoutSeconds": 20, "failureThreshold": 1});
        }
        let volumes = json!([
            {"name": "secret", "secret": {"secretName": "safe"}},
            {"name": "node", "hostPath": {"path": "/var/lib/shop", "type": "DirectoryOrCreate"}},
        ]);
        let spec = json!({"nodeName": NAME, "restartPolicy": restart, "containers": [main], "volumes": volumes});
        let pod = json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": spec});
        wait::until_ok("the default account", || cluster.request("POST", PODS, &pod));
    };
    cluster.kubectl("create secret generic safe --from-literal=code=4711");
    cluster.kubectl("create service clusterip till --tcp=80:8080");
    cluster.wait_for_condition(&format!("{API}/edgesyncs/shops"), "InSync", "True/InSync");
    add_pod("till", "httpd -f -p 8080 -h /secret", "Always");
    add_pod(
        "customer",
        &format!("while sleep 0.3; do {FETCH} >/dev/null && echo SERVED || echo REFUSED; done"),
        "Always",
    );
    add_pod("job", "echo ran >>/node/runs; until [ -e /node/finish ]; do sleep 0.5; done", "Never");
    let [till, ..] = ["till", "customer", "job"].map(|name| wait_for_pod(cluster, "default", name));
    wait_for_the_secret_through_its_service(shop);
    wait::until("the kubelet to rotate its certificate through the local API", || {
        kubeadm::has_new_certificate(&shop.worker)
    });
    till
}

#[track_caller]
fn wait_for_the_secret_through_its_service(shop: &Shop) {
    wait::until_eq("the Secret's value", || shop.worker.exec("customer", FETCH), Ok("4711".to_owned()));
}

/// Returns the new address of the pod that serves the Secret.
fn reboot_cut_off(shop: &mut Shop, till: &Value) -> String {
    shop.worker.machine.drop_uplink();
    fs::write(shop.worker.path("/var/lib/shop/finish"), "").unwrap();
    wait::until_eq(
        "the job's phase",
        || shop.kubectl("get pod job -o jsonpath={.status.phase}"),
        Ok("Succeeded".to_owned()),
    );

    shop.reboot();
    wait_for_the_secret_through_its_service(shop);
    let address = shop.worker.exec("till", "hostname -i").unwrap().trim().to_owned();
    assert_ne!(address, text(&till["status"]["podIP"]));
    let token_of = |pod| shop.worker.exec(pod, "cat /var/run/secrets/kubernetes.io/serviceaccount/token").unwrap();
    assert_ne!(token_of("till"), token_of("customer"));

    let sick = shop.worker.path("/var/lib/shop/sick");
    fs::write(&sick, "").unwrap();
    wait::until("the Service to stop leading to the sick pod", || shop.worker.exec("customer", FETCH).is_err());
    fs::remove_file(sick).unwrap();
    wait_for_the_secret_through_its_service(shop);
    address
}

fn reconnect(cluster: &Cluster, shop: &Shop, till: &Value, address: &str) {
    let node = || cluster.get(&format!("/api/v1/nodes/{NAME}"));
    let endpoint = || {
        let slices = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=till";
        let endpoint = cluster.list(slices).remove(0)["endpoints"][0].clone();
        format!("{} {}", text(&endpoint["addresses"][0]), endpoint["conditions"]["ready"])
    };
    wait::until("the taint that evicts", || node()["spec"]["taints"].to_string().contains("NoExecute"));
    let tainted = Instant::now();
    wait::until_eq("the cloud's endpoint", endpoint, format!("{} false", text(&till["status"]["podIP"])));
    wait::until("the default time of eviction to pass", || tainted.elapsed() > DEFAULT_EVICTION * 3 / 2);

    let count = |outcome| shop.worker.logs("customer").matches(outcome).count();
    let containers = || shop.worker.containers("").into_iter().collect::<std::collections::BTreeSet<_>>();
    let (running, refused) = (containers(), count("REFUSED"));
    shop.worker.machine.restore_uplink();
    wait::until_eq("the node's readiness", || condition(&node(), "Ready")["status"].clone(), "True");
    wait::until_eq("the cloud's endpoint", endpoint, format!("{address} true"));
    wait::until_eq("the job's phase", || cluster.get(&format!("{PODS}/job"))["status"]["phase"].take(), "Succeeded");
    cluster.wait_for_condition(&format!("{API}/edgesyncs/shops"), "InSync", "True/InSync");
    let after = wait_for_pod(cluster, "default", "till");
    assert_eq!(
        (&after["metadata"]["uid"], &after["metadata"]["deletionTimestamp"]),
        (&till["metadata"]["uid"], &Value::Null)
    );

    // Long enough for the local overrides to be removed too.
    let served = count("SERVED");
    wait::until("more requests", || count("SERVED") > served + 40);
    assert_eq!((containers(), count("REFUSED")), (running, refused));
    assert_eq!(fs::read_to_string(shop.worker.path("/var/lib/shop/runs")).unwrap(), "ran\n");
}
