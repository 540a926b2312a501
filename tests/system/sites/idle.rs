//! The workload `idle` of `make bench`: what idle nodes send and receive. It is here because it needs real kubelets.

use std::{fs, thread, time::Duration};

use serde_json::{Value, json};
use support::{cluster::Cluster, control_plane::Login, programs, tunnel::Tunnel, wait};

use super::{EDGE_LABEL, can_run, moorline, start_agent, start_cloud};
use crate::{
    lab::{self, Lab, Nat, Router, UPLINK},
    worker::{Worker, kubeadm},
};

/// Twice the period of a kubelet's status report, and the longest that a stock watch lasts.
const MEASURED: Duration = Duration::from_secs(600);
/// Longer than an unused connection stays open.
const SETTLING: Duration = Duration::from_secs(100);

struct Shop {
    router: Router,
    node: Worker,
}

impl Shop {
    fn join(lab: &Lab, cluster: &Cluster, name: &str) -> Self {
        let router = Router::new(lab, &format!("{name}-r"), Nat::Cone);
        let node = Worker::with_systemd(cluster, &router.host(name));
        // The tests' kubelets report their status more often than a real one.
        let mut config: Value = serde_json::from_slice(&fs::read(node.path("/etc/kubelet.json")).unwrap()).unwrap();
        config.as_object_mut().unwrap().remove("nodeStatusUpdateFrequency").unwrap();
        node.write("/etc/kubelet.json", &config.to_string());
        kubeadm::join(cluster, &node);
        Self { router, node }
    }

    /// Whole Ethernet frames in both directions, without those that stay on the lab's bridge, such as ARP.
    fn bytes(&self) -> f64 {
        let listed: Value =
            serde_json::from_str(&self.router.machine.run("nft -j list counter ip router idle")).unwrap();
        let counter = &listed["nftables"][1]["counter"];
        counter["bytes"].as_f64().unwrap() + 14.0 * counter["packets"].as_f64().unwrap()
    }

    fn start_counting(&self) {
        self.router.nft("add counter ip router idle");
        for direction in ["iifname", "oifname"] {
            self.router.nft(&format!("add rule ip router forward {direction} {UPLINK} counter name idle"));
        }
    }

    fn start_add_ons(&self, kubeconfig: &str) {
        let program = |name| programs::find(name).unwrap().display().to_string();
        let flags = kubeadm::HARMLESS_PROXY_FLAGS;
        let proxy = format!("--proxy-mode=nftables --hostname-override={} {flags}", self.node.name);
        self.node.add_service("kube-proxy", &format!("{} --kubeconfig={kubeconfig} {proxy}", program("kube-proxy")));
        self.node.write(
            "/etc/Corefile",
            &format!(".:1053 {{\n kubernetes cluster.local {{\n kubeconfig {kubeconfig} test\n }}\n}}\n"),
        );
        self.node.add_service("coredns", &format!("{} -conf /etc/Corefile", program("coredns")));
        self.node.run("systemctl start kube-proxy coredns");
    }

    fn enable_edge(&self, cluster: &Cluster) {
        cluster.kubectl(&format!("label node {} {EDGE_LABEL}=", self.node.name));
        moorline(&self.node, "edge enable").unwrap();
    }

    /// A node without a pod network is not Ready, and would send Events about its pods.
    fn use_a_local_bridge(&self) {
        let plugin =
            json!({"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.90.0.0/24"}});
        let config = json!({"cniVersion": "1.0.0", "name": "local", "plugins": [plugin]});
        self.node.run("mkdir -p /opt/cni/bin");
        self.node.run(&format!("cp -RLT {} /opt/cni/bin", programs::cni_plugins().display()));
        self.node.write("/etc/cni/net.d/10-local.conflist", &config.to_string());
    }
}

#[test]
#[ignore = "it is a benchmark; run `make bench ONLY=idle`"]
fn the_traffic_of_idle_nodes() {
    lab::run(|lab| {
        if !can_run() {
            return;
        }
        let cluster = Cluster::bare(&lab.options());
        let (operator, _controllers) = start_cloud(&cluster, &["--controllers=subnet,edge", "--backend=wireguard"]);
        cluster.apply(
            "apiVersion: moorline.dev/v1alpha1\nkind: SubnetPool\nmetadata: {name: all}\nspec: {cidrs: [10.80.0.0/16]}",
        );
        // The operator runs beside the cluster. Its pods have no image, and a node would keep reporting that.
        cluster.kubectl("scale -n moorline-system deployment/moorline-operator --replicas=0");
        let shops = ["stock", "edge", "mesh", "peer"].map(|name| Shop::join(lab, &cluster, name));
        let [stock, edge, mesh, peer] = &shops;
        kubeadm::install_add_ons(&cluster, &[&edge.node, &mesh.node]);
        stock.use_a_local_bridge();
        stock.start_add_ons(&cluster.admin_kubeconfig.to_string_lossy());
        edge.use_a_local_bridge();
        [mesh, peer].iter().for_each(|shop| start_agent(&cluster, &shop.node));
        [edge, mesh].iter().for_each(|shop| shop.enable_edge(&cluster));
        let is_healthy = || {
            let nodes = cluster.kubectl("get nodes --no-headers");
            let pods = cluster.kubectl("get pods -A --no-headers");
            stock.node.run("systemctl is-active kube-proxy coredns");
            (nodes.matches(" Ready ").count(), pods.matches(" 1/1 ").count(), pods.lines().count())
        };
        wait::until_eq("the ready nodes, the ready pods and all pods", is_healthy, (4, 4, 4));
        cluster.kubectl("apply -f config/tunnel/rbac.yaml");
        let credential = cluster.plane.authority.client("kube-apiserver-kubelet-client", "none");
        let tunnel = Tunnel::start(&cluster, &operator, Login::Certificate(&credential), &[]);
        for name in ["edge", "mesh"] {
            wait::until_ok("a call through the tunnel", || tunnel.connect(name, 10250));
        }

        thread::sleep(SETTLING);
        shops.iter().for_each(Shop::start_counting);
        thread::sleep(MEASURED);
        let [stock, edge, mesh] =
            [stock, edge, mesh].map(|shop| shop.bytes() * 86_400.0 / MEASURED.as_secs_f64() / f64::from(1 << 20));
        assert_eq!(is_healthy(), (4, 4, 4));
        println!("idle: a stock node uses {stock:.1} MiB a day");
        println!("idle: an edge node uses {edge:.1} MiB a day, {:.2} times as much", edge / stock);
        println!("idle: an edge node with wireguard uses {mesh:.1} MiB a day, {:.2} times as much", mesh / stock);
    });
}
