//! A flannel node: set up by hand just as flanneld does it, or by a real flanneld.

use std::{fs, net::IpAddr, path::Path};

use ipnet::IpNet;
use serde_json::{Value, json};
use support::{cluster::text, process::Process, wait};

use super::{
    agent::Disk,
    pod::Pod,
    site::{Site, backend_data, device},
};
use crate::lab::{Machine, UPLINK};

const NETWORK: &str = "10.244.0.0/16";

pub struct FlannelNode<'a> {
    site: &'a Site<'a>,
    pub machine: Machine,
    pub disk: Disk,
    subnets: Vec<IpNet>,
}

/// A family's device, and its annotations for the address and the backend data.
fn names(subnet: IpNet) -> [&'static str; 3] {
    match subnet {
        IpNet::V4(_) => ["flannel.1", "public-ip", "backend-data"],
        IpNet::V6(_) => ["flannel-v6.1", "public-ipv6", "backend-v6-data"],
    }
}

impl<'a> FlannelNode<'a> {
    /// A dual-stack node. Its CNI configuration is what flannel's plugin hands on to the bridge plugin.
    pub fn new(site: &'a Site, name: &str, subnets: &[String]) -> Self {
        let machine = site.machine(name, subnets);
        let disk = Disk::of(&site.cluster, &machine);
        let ranges: Vec<_> = subnets.iter().map(|subnet| json!([{"subnet": subnet}])).collect();
        // flannel would give its pods 1450, which its own IPv6 tunnel cannot carry.
        let bridge = json!({
            "type": "bridge", "mtu": 1430, "isGateway": true, "isDefaultGateway": true, "hairpinMode": true,
            "ipMasq": false, "ipam": {"type": "host-local", "ranges": ranges, "routes": [{"dst": NETWORK}]},
        });
        let list = json!({"name": "cbr0", "cniVersion": "0.3.1", "plugins": [bridge]});
        fs::create_dir(&disk.cni_conf_dir).unwrap();
        fs::write(disk.cni_conf_dir.join("10-flannel.conflist"), list.to_string()).unwrap();
        fs::create_dir(&disk.cni_bin_dir).unwrap();
        for plugin in ["bridge", "host-local"] {
            std::os::unix::fs::symlink(support::programs::cni_plugins().join(plugin), disk.cni_bin_dir.join(plugin))
                .unwrap();
        }
        Self { site, machine, disk, subnets: subnets.iter().map(|subnet| subnet.parse().unwrap()).collect() }
    }

    pub fn pod(&self) -> Pod {
        Pod::plug_in(self.site.lab, &self.machine, &self.disk)
    }

    /// Makes the devices that are missing, and the rules, annotations and condition.
    pub fn start_by_hand(&self) {
        let machine = &self.machine;
        let mut annotations = json!({"kube-subnet-manager": "true", "backend-type": "vxlan"});
        for subnet in &self.subnets {
            let [name, address_key, data_key] = names(*subnet);
            let local: IpAddr = if subnet.addr().is_ipv4() { machine.ipv4.into() } else { machine.ipv6.into() };
            if device(machine, name).is_null() {
                machine.run(&format!(
                    "ip link add {name} type vxlan id 1 local {local} dev {UPLINK} dstport 8472 nolearning"
                ));
            }
            machine.run(&format!("ip address replace {} dev {name}", IpNet::from(subnet.network())));
            machine.run(&format!("ip link set {name} up"));
            annotations[address_key] = local.to_string().into();
            annotations[data_key] = backend_data(text(&device(machine, name)["address"])).into();
        }
        let own = self.subnets[0];
        let _ = machine.try_run("iptables -t nat -N FLANNEL-POSTRTG");
        for rule in [
            "-F FLANNEL-POSTRTG".into(),
            format!("-A FLANNEL-POSTRTG -s {own} -d {NETWORK} -j RETURN"),
            format!("-A FLANNEL-POSTRTG -s {NETWORK} -d {own} -j RETURN"),
            format!("-A FLANNEL-POSTRTG ! -s {NETWORK} -d {own} -j RETURN"),
            format!("-A FLANNEL-POSTRTG -s {NETWORK} ! -d 224.0.0.0/4 -j MASQUERADE --random-fully"),
            format!("-A FLANNEL-POSTRTG ! -s {NETWORK} -d {NETWORK} -j MASQUERADE --random-fully"),
            "-A POSTROUTING -j FLANNEL-POSTRTG".into(),
        ] {
            machine.run(&format!("iptables -t nat {rule}"));
        }
        self.site.annotate(&machine.name, &annotations);
        let up = json!({"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp"});
        let conditions = json!([{"type": "Ready", "status": "True"}, up]);
        self.site
            .cluster
            .patch(&format!("/api/v1/nodes/{}/status", machine.name), &json!({"status": {"conditions": conditions}}));
    }

    /// Adds a peer's entries from its Node, as flanneld reads that.
    pub fn route_by_hand(&self, peer: &str) {
        wait::until_eq("the announcement", || self.site.annotation(peer, "kube-subnet-manager"), "true");
        assert_eq!(self.site.annotation(peer, "backend-type"), "vxlan");
        let node = self.site.cluster.get(&format!("/api/v1/nodes/{peer}"));
        for subnet in node["spec"]["podCIDRs"].as_array().unwrap() {
            let subnet: IpNet = text(subnet).parse().unwrap();
            let [name, address_key, data_key] = names(subnet);
            let data: Value = serde_json::from_str(&self.site.annotation(peer, data_key)).unwrap();
            let (mac, remote, gateway) =
                (text(&data["VtepMAC"]), self.site.annotation(peer, address_key), subnet.network());
            self.machine.run(&format!("ip neighbour replace {gateway} lladdr {mac} dev {name} nud permanent"));
            self.machine.run(&format!("bridge fdb replace {mac} dev {name} dst {remote} self permanent"));
            self.machine.run(&format!("ip route replace {subnet} via {gateway} dev {name} onlink"));
        }
    }

    /// Waits until flanneld has reported the network up.
    pub fn start_real(&self, flanneld: &Path) -> Process {
        let config = self.disk.root.join("net-conf.json");
        let settings = json!({
            "Network": NETWORK, "IPv6Network": "fd00:244::/48", "EnableIPv6": true,
            "Backend": {"Type": "vxlan"},
        });
        fs::write(&config, settings.to_string()).unwrap();
        // flanneld panics on a Node with no annotation, which no kubelet makes.
        let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        self.site
            .cluster
            .patch(&format!("/api/v1/nodes/{}", self.machine.name), &json!({"metadata": {"annotations": annotations}}));
        let mut command = self.machine.command(flanneld);
        command.env("NODE_NAME", &self.machine.name).args(["--ip-masq", "--kube-subnet-mgr"]);
        command.arg("--kubeconfig-file").arg(&self.site.cluster.admin_kubeconfig);
        command.arg("--net-config-path").arg(config).arg("--subnet-file").arg(&self.disk.subnet_file);
        let process = Process::start("flanneld", &self.disk.root, &mut command);
        self.site.wait_for_unavailable(&self.machine.name, "False/FlannelIsUp");
        process
    }
}
