//! Starting from the saved state, with no API server.

use serde_json::json;
use support::wait;

use super::{
    agent::{self, Agent, Disk},
    pod::Connection,
    site::{self, device, dual_stack, ipv4, route_device},
};
use crate::lab;

#[test]
fn a_reboot_rebuilds_the_network_from_saved_state() {
    site::run(&["--vni=9"], |mut site| {
        let (mut a, b) = (site.node("a", &dual_stack(1)), site.node("b", &dual_stack(2)));
        site.fake_peer("leaving", &ipv4(3)[0], 103);
        let state = a.disk.state_dir.join("state.jsonl");
        wait::until("the peers to be saved", || {
            let saved = std::fs::read_to_string(&state).unwrap();
            saved.contains("192.0.2.103") && saved.contains("2001:db8::12")
        });
        b.wait_for_peers(2, 0);
        let there = site.pod(&b);
        let mac = device(&a.machine, "flannel.9")["address"].take();

        site.operator.process.kill();
        site.cluster.plane.kill_api_server();
        a.machine.reboot();
        std::fs::remove_file(&a.disk.subnet_file).unwrap();
        a.relaunch();
        a.wait_until_ready();
        assert_eq!(device(&a.machine, "flannel.9")["address"], mac);
        assert_eq!(route_device(&a.machine, "10.244.3.0/24"), "flannel.9");
        assert!(a.disk.subnet_file.exists());
        let here = site.pod(&a);
        here.assert_reaches(&there);
        let outside = site.lab.machine("outside");
        assert_eq!(Connection::open(&here, &outside, outside.ipv4.into()).source(), a.machine.ipv4);

        a.machine.run("ip link delete flannel.9");
        there.assert_reaches(&here);

        let stream = here.stream_to(&there);
        site.cluster.restart_api_server();
        site.cluster.delete("/api/v1/nodes/leaving");
        site.operator.relaunch();
        wait::until_eq("the route to a node that has left", || route_device(&a.machine, "10.244.3.0/24"), "");
        stream.assert_nothing_was_lost();
    });
}

/// More entries than fit into one batch, one datagram of a dump, or the buffer for the kernel's events.
#[test]
fn five_thousand_saved_peers_stay_routed() {
    lab::run(|lab| {
        if !agent::can_run() {
            return;
        }
        let (machine, folder) = (lab.machine("a"), tempfile::tempdir().unwrap());
        let local = json!({
            "subnets": ["10.244.1.0/24"], "grant": "granted", "nodeAddresses": [], "backend": "vxlan", "vni": 1,
            "port": 8472, "directRouting": false, "masquerade": true, "podRanges": [], "nonMasquerade": [],
        });
        let header = json!({"version": 1, "node": "a", "local": local, "macs": {}, "installedPlugins": []});
        let peers = (0..5000_u16).map(u16::to_be_bytes).map(|[high, low]| {
            let (subnet, address) = (format!("10.{high}.{low}.0/24"), format!("198.18.{high}.{low}"));
            let ends = json!([{"subnet": subnet, "address": address, "mac": [2, 0, 0, 1, high, low]}]);
            json!({"name": address, "peer": {"announced": {"backend": "vxlan", "ends": ends}}})
        });
        let state: String = [header].into_iter().chain(peers).map(|line| format!("{line}\n")).collect();
        let disk = Disk::at(folder.path());
        std::fs::create_dir(&disk.state_dir).unwrap();
        std::fs::write(disk.state_dir.join("state.jsonl"), state).unwrap();

        let agent = Agent::launch(&machine, disk, &site::kubeconfig_of_no_cluster(folder.path()), &[]);
        agent.wait_until_ready();
        let tables =
            ["ip route show dev flannel.1", "ip neighbour show nud permanent", "bridge fdb show dev flannel.1"];
        let counts = || tables.map(|line| machine.run(line).lines().count());
        assert_eq!(counts(), [5000; 3]);

        machine.run("ip route delete 10.19.135.0/24");
        wait::until_eq("the repairs", || agent.metric("agent_repairs_total"), 1.0);
        machine.run("ip link set flannel.1 down");
        wait::until_eq("every entry", counts, [5000; 3]);
    });
}
