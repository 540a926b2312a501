//! wireguard-go as a peer, set up as flannel sets up the kernel's WireGuard.

use serde_json::json;
use support::{process::Process, programs, wait};

use super::{Node, announced_key, run};
use crate::{
    lab::output_of,
    network::{pod::Connection, site::dual_stack},
};

#[test]
fn a_dual_stack_flannel_is_a_peer() {
    run(|site| {
        if !programs::needs(&["wireguard-go", "wg"]) {
            return;
        }
        let mut ours = Node::public(site, "ours", &dual_stack(1));
        let machine = site.machine("flannel", &dual_stack(2));
        let (folder, our_machine) = (site.cluster.plane.folder(), ours.agent.machine.clone());
        let key_file = folder.join("flannel.key");
        std::fs::write(&key_file, machine.run("wg genkey")).unwrap();
        let key =
            output_of(programs::command("wg").arg("pubkey").stdin(std::fs::File::open(&key_file).unwrap())).unwrap();

        // One key, and a device with a port of its own for each family.
        let devices = [
            ("flannel-wg", 51820, "10.244.2.0", "10.244.0.0/16", format!("{}:51820", our_machine.ipv4)),
            ("flannel-wg-v6", 51821, "fd00:244:0:2::", "fd00:244::/32", format!("[{}]:51820", our_machine.ipv6)),
        ];
        let daemons = devices.iter().zip(dual_stack(1)).map(|((device, port, address, range, endpoint), subnet)| {
            let daemon = Process::start("wireguard-go", folder, machine.command("wireguard-go").args(["-f", device]));
            let peer = format!("peer {} endpoint {endpoint} allowed-ips {subnet}", announced_key(site, "ours"));
            let set = format!("wg set {device} listen-port {port} private-key {} {peer}", key_file.display());
            wait::until_ok("the device", || machine.try_run(&set));
            machine.run(&format!("ip link set {device} up mtu 1420"));
            machine.run(&format!("ip address add {address} dev {device}"));
            machine.run(&format!("ip route add {range} dev {device}"));
            daemon
        });
        wait::until("our key", || !announced_key(site, "ours").is_empty());
        let _daemons: Vec<_> = daemons.collect();
        let data = |port: u16| json!({"PublicKey": key.trim(), "Port": port}).to_string();
        site.annotate(
            "flannel",
            &json!({
                "kube-subnet-manager": "true", "backend-type": "wireguard", "public-ip": machine.ipv4,
                "public-ipv6": machine.ipv6, "backend-data": data(51820), "backend-v6-data": data(51821),
            }),
        );
        ours.agent.wait_for_peers(1, 0);

        let mut connections = Vec::new();
        for ((_, _, theirs, _, _), own) in devices.iter().zip(ours.pod.addresses.clone()) {
            connections.push(Connection::open(&machine, &ours.pod, own));
            connections.push(Connection::open(&ours.pod, &machine, theirs.parse().unwrap()));
        }
        connections.iter_mut().for_each(Connection::assert_carries_bulk);
        site.wait_for_connected("ours", "True/Connected");
        ours.agent.relaunch();
        connections.iter_mut().for_each(Connection::assert_carries_bulk);
    });
}
