//! `moorline edge enable`, `check` and `disable` on one node.

use std::{fs, time::Instant};

use serde_json::json;
use support::{
    cluster::{Cluster, condition},
    wait,
};

use super::{EDGE_LABEL, add_pod, can_run, join, moorline, start_cloud};
use crate::{
    lab,
    worker::{BUSYBOX, Worker, kubeadm, wait_for_pod},
};

const MADE: [&str; 3] = [
    "/etc/systemd/system/moorline-edge.service",
    "/etc/systemd/system/kubelet.service.d/20-moorline-edge.conf",
    "/var/lib/moorline/edge",
];

#[test]
fn a_node_is_switched_over_and_back_while_its_pods_keep_running() {
    lab::run(|lab| {
        if !can_run() {
            return;
        }
        let cluster = Cluster::bare(&lab.options());
        let _cloud = start_cloud(&cluster, &["--controllers=edge"]);
        let node = join(&cluster, &lab.machine("shop"));
        add_pod(&cluster, "till", "shop", "echo opened; sleep 9999", &json!({"hostNetwork": true}));
        wait_for_pod(&cluster, "default", "till");
        let container = node.containers("till");

        failures_leave_nothing(&cluster, &node);
        enable(&cluster, &node);
        survive_a_stopped_daemon(&cluster, &node);

        assert!(moorline(&node, "edge disable --dry-run").unwrap().contains("Nothing was changed"));
        node.machine.drop_uplink();
        assert!(moorline(&node, "edge disable").unwrap_err().contains("--force"));
        node.machine.restore_uplink();
        assert!(moorline(&node, "edge disable").unwrap().contains("kubectl label node shop"));
        assert_untouched(&node);
        assert_eq!(pinned(&node), "");
        assert!(moorline(&node, "edge disable").unwrap().contains("no edge node"));
        assert_eq!(node.containers("till"), container);

        enable_again_and_retire(&cluster, &node);
    });
}

#[track_caller]
fn assert_untouched(node: &Worker) {
    assert_eq!(MADE.iter().find(|path| node.path(path).exists()), None);
    assert!(node.try_run("systemctl is-active moorline-edge").is_err());
    let process = node.run("systemctl show --value --property=MainPID kubelet");
    assert!(!node.run(&format!("cat /proc/{}/cmdline", process.trim())).contains("moorline/edge"));
}

fn pinned(node: &Worker) -> String {
    node.run(r#"ctr --namespace=k8s.io images list --quiet labels."io.cri-containerd.pinned"==pinned"#)
}

fn failures_leave_nothing(cluster: &Cluster, node: &Worker) {
    assert!(moorline(node, "edge check").unwrap_err().contains("would NOT"));
    assert!(moorline(node, "edge enable --dry-run").unwrap().contains("--rotate-certificate"));
    assert_untouched(node);
    let unlabelled = moorline(node, "edge enable --timeout=8").unwrap_err();
    assert!(unlabelled.contains(&format!("kubectl label node shop {EDGE_LABEL}=")), "{unlabelled}");
    assert_untouched(node);

    cluster.kubectl(&format!("label node shop {EDGE_LABEL}="));
    let later = "/etc/systemd/system/kubelet.service.d/90-mine.conf";
    node.write(later, "[Service]\nEnvironment=KUBELET_KUBECONFIG_ARGS=--kubeconfig=/etc/kubernetes/kubelet.conf\n");
    let overridden = moorline(node, "edge enable --timeout=8").unwrap_err();
    assert!(overridden.contains("another file overrides") && overridden.contains("as it was"), "{overridden}");
    assert_untouched(node);
    fs::remove_file(node.path(later)).unwrap();
}

fn enable(cluster: &Cluster, node: &Worker) {
    kubeadm::install_add_ons(cluster, &[node]);
    moorline(node, "edge enable").unwrap();
    assert!(fs::read_to_string(node.path(MADE[1])).unwrap().contains("--cluster-dns=10.96.0.11"));
    wait::until("the daemon to rotate the certificate", || kubeadm::has_new_certificate(node));
    wait::until("the pin", || pinned(node).contains(BUSYBOX));
    assert!(wait::until_ok("the check", || moorline(node, "edge check")).contains("3 of 3 pods"));
    assert!(!moorline(node, "edge enable").unwrap().contains("systemctl"), "a second run changes nothing");

    let absent = json!({"hostNetwork": true, "containers": [{"name": "main", "image": "example.com/absent:1"}]});
    add_pod(cluster, "unpulled", "shop", "", &absent);
    let expected = "default/unpulled would not start: the node lacks its image example.com/absent:1";
    wait::until("the check to fail", || moorline(node, "edge check").is_err_and(|report| report.contains(expected)));
}

fn enable_again_and_retire(cluster: &Cluster, node: &Worker) {
    node.write(
        "/etc/default/moorline-edge",
        "MOORLINE_EDGE_FLAGS=--pin-images --kubeconfig=/etc/kubernetes/kubelet.conf\n",
    );
    let output = moorline(node, "edge enable").unwrap();
    assert_eq!(output.matches("holds the credential of an earlier daemon").count(), 2, "{output}");

    kubeadm::wait_for_registration(node);
    cluster.kubectl("delete node shop");
    let output = moorline(node, "edge disable").unwrap();
    assert!(output.contains("kubeadm reset"), "{output}");
    assert!(node.try_run("systemctl is-active kubelet").is_err() && cluster.get("/api/v1/nodes/shop").is_null());

    node.write(MADE[1], "");
    fs::remove_file(node.path("/etc/kubernetes/kubelet.conf")).unwrap();
    moorline(node, "edge disable --force").unwrap();
    assert_eq!(MADE.iter().find(|path| node.path(path).exists()), None);
}

fn survive_a_stopped_daemon(cluster: &Cluster, node: &Worker) {
    let readiness = || condition(&cluster.get("/api/v1/nodes/shop"), "Ready")["status"].clone();
    node.run("systemctl stop moorline-edge");
    wait::until_eq("the node's readiness", readiness, "Unknown");
    node.run("systemctl start moorline-edge");
    let started = Instant::now();
    // The node has no pod network, so its kubelet does not report True.
    wait::until_eq("the node's readiness", readiness, "False");
    println!("The kubelet reported again after the daemon's start: {:?}", started.elapsed());
}
