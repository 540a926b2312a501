//! An outage that outlasts the node's certificate.

use serde_json::json;
use support::{cluster::API, operator::Operator, programs, wait};

use super::shop::{NAME, Shop};
use crate::{
    lab,
    worker::{self, BUSYBOX, kubeadm, wait_for_pod},
};

#[test]
fn pods_start_offline_with_an_expired_certificate() {
    lab::run(|lab| {
        if !worker::can_run() || !programs::needs(&["kube-proxy", "coredns", "nft", "cnitool"]) {
            return;
        }
        let cluster = lab.cluster();
        let _controllers = worker::start_controllers(&cluster, &[]);
        let operator = Operator::start(&cluster, &["--controllers=edge"]);
        let config = format!("{API}/moorlineconfigs/default");
        cluster.wait_for_condition(&config, "Ready", "True");
        cluster.patch(&config, &json!({"spec": {"edge": {"hubURLs": [operator.hub]}}}));
        cluster.kubectl("apply -f examples/edge-sync.yaml");
        let mut shop = Shop::join(&cluster, &lab.machine(NAME));
        cluster.wait_for_condition(&format!("{API}/edgesyncs/shops"), "InSync", "True/InSync");
        let spec = json!({"nodeName": NAME, "hostNetwork": true, "containers": [{"name": "main", "image": BUSYBOX}]});
        let pod = json!({"metadata": {"name": "till"}, "spec": spec});
        wait::until_ok("the default account", || cluster.request("POST", "/api/v1/namespaces/default/pods", &pod));
        wait_for_pod(&cluster, "default", "till");

        shop.worker.machine.drop_uplink();
        kubeadm::expire_certificate(&cluster, &shop.worker);
        shop.rotates_certificates = false;
        shop.reboot();
        wait::until_eq("the running containers", || shop.worker.containers("till").len(), 1);
    });
}
