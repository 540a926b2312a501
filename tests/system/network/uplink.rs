//! Machines with several interfaces, changing addresses, or leftovers from an earlier subnet.

use serde_json::json;
use support::{cluster::API, wait};

use super::{
    agent::{self, Agent, CAPABILITIES},
    site::{self, Site, device, dual_stack, ipv4},
};
use crate::lab::{UPLINK, output_of};

/// A node whose InternalIP is on wg0, and whose ExternalIP is on the interface of the default route.
fn vpn_node(site: &Site, name: &str, number: u8) -> Agent {
    let machine = site.lab.machine(name);
    machine.add_link("wg0", &format!("10.8.0.{number}/24"));
    let addresses = json!([
        {"type": "InternalIP", "address": format!("10.8.0.{number}")},
        {"type": "ExternalIP", "address": machine.ipv4},
    ]);
    site.cluster.add_node(name, "", &json!({"spec": {"podCIDRs": ipv4(number)}, "status": {"addresses": addresses}}));
    Agent::start(&site.cluster, &machine, &[])
}

#[track_caller]
fn wait_for_announcement(site: &Site, node: &str, address: &str) {
    wait::until_eq("the announcement", || site.annotation(node, "public-ip"), address);
}

#[test]
fn pod_traffic_waits_for_a_vpn_that_goes_away() {
    site::run(&[], |site| {
        let (mut a, b) = (vpn_node(&site, "a", 1), vpn_node(&site, "b", 2));
        let (here, there) = (site.pod(&a), site.pod(&b));
        here.assert_reaches(&there);
        let assert_waits = |a: &Agent| {
            a.process.wait_for_log("pod traffic waits for it");
            site.wait_for_unavailable_message("a", "True/MoorlineNoUplink", "10.8.0.1");
            assert!(device(&a.machine, "flannel.1").is_null());
            assert_eq!(site.annotation("a", "public-ip"), "10.8.0.1");
        };
        a.machine.run("ip link delete wg0");
        assert_waits(&a);

        site.lab.run("iptables -t raw -A PREROUTING -d 10.244.0.0/16");
        let leaked = || site.lab.run("iptables -t raw -v -S PREROUTING 1");
        let before = leaked();
        assert!(here.try_run(&format!("ping -n -c 1 -W 1 {}", there.addresses[0])).is_err());
        assert_eq!(leaked(), before, "a pod's packet has left by the default route");

        a.machine.reboot();
        a.relaunch();
        assert_waits(&a);
        a.process.stop();
        std::fs::remove_dir_all(&a.disk.state_dir).unwrap();
        a.relaunch();
        assert_waits(&a);

        a.machine.add_link("wg0", "10.8.0.1/24");
        site.wait_for_unavailable("a", "False/MoorlineIsUp");
        site.pod(&a).assert_reaches(&there);
    });
}

#[test]
fn plain_routes_that_go_with_a_vpn_leak_nothing() {
    site::run(&["--backend=host-gw"], |site| {
        let (a, b) = (vpn_node(&site, "a", 1), vpn_node(&site, "b", 2));
        let (here, there) = (site.pod(&a), site.pod(&b));
        site.lab.run("iptables -t raw -A PREROUTING -d 10.244.0.0/16");
        let leaked = || site.lab.run("iptables -t raw -v -S PREROUTING 1");
        for (damage, repair) in [
            ("ip link set wg0 down", Some("ip link set wg0 up")),
            ("ip address flush dev wg0", Some("ip address add 10.8.0.1/24 dev wg0")),
            ("ip link delete wg0", None),
        ] {
            here.assert_reaches(&there);
            a.machine.run(damage);
            wait::until("the drop rules", || site::nft_table(&a.machine).contains("chain stranded"));
            let before = leaked();
            assert!(here.try_run(&format!("ping -n -c 1 -W 1 {}", there.addresses[0])).is_err());
            assert_eq!(leaked(), before, "after `{damage}`, a pod's packet has left by the default route");
            if let Some(repair) = repair {
                a.machine.run(repair);
            }
        }
    });
}

#[test]
fn direct_routes_that_go_with_a_vpns_address_leak_nothing() {
    site::run(&["--direct-routing"], |site| {
        let (a, b) = (vpn_node(&site, "a", 1), vpn_node(&site, "b", 2));
        let (here, there) = (site.pod(&a), site.pod(&b));
        here.assert_reaches(&there);
        a.machine.run("ip address flush dev wg0");
        wait::until("the drop rules", || site::nft_table(&a.machine).contains("chain stranded"));
        a.machine.run("ip address add 10.8.0.1/24 dev wg0");
        here.assert_reaches(&there);
    });
}

#[test]
fn a_node_whose_address_changes_recovers() {
    site::run(&[], |site| {
        let a = vpn_node(&site, "a", 1);
        a.machine.run("ip address flush dev wg0");
        a.machine.run("ip address add 10.8.0.77/24 dev wg0");
        wait_for_announcement(&site, "a", "10.8.0.77");

        a.machine.run("ip link delete wg0");
        let addresses = json!([{"type": "InternalIP", "address": a.machine.ipv4}]);
        site.cluster.patch("/api/v1/nodes/a/status", &json!({"status": {"addresses": addresses}}));
        wait_for_announcement(&site, "a", &a.machine.ipv4.to_string());
        site.wait_for_unavailable("a", "False/MoorlineIsUp");
    });
}

#[test]
fn each_node_takes_its_first_match_in_ifaces() {
    site::run(&[], |site| {
        let nodes =
            [("a", "lan0", ""), ("b", "enp1s0", ""), ("annotated", "lan0", ""), ("flagged", "lan0", "--iface=eth0")];
        let mut numbers = 1..;
        let _agents = nodes.map(|(name, link, flag)| {
            let number = numbers.next().unwrap();
            let machine = site.machine(name, &ipv4(number));
            machine.add_link(link, &format!("172.20.0.{number}/24"));
            Agent::start(&site.cluster, &machine, &flag.split_whitespace().collect::<Vec<_>>())
        });
        site.annotate("annotated", &json!({"node-public-ip": "192.0.2.13"}));
        site.configure(&json!({"vni": 2, "agent": {"ifaces": ["bond0", "en*", "172.20.0.0/16", UPLINK]}}));
        for (name, address) in
            [("a", "172.20.0.1"), ("b", "172.20.0.2"), ("annotated", "192.0.2.13"), ("flagged", "192.0.2.14")]
        {
            // The annotation and the settings reach an agent by separate watches, in either order.
            let announced =
                || (site.annotation(name, "backend-data").contains(r#""VNI":2"#), site.annotation(name, "public-ip"));
            wait::until_eq("the address under the new settings", announced, (true, address.to_owned()));
        }
    });
}

#[test]
fn pods_start_with_host_gw_on_the_loopback_interface() {
    site::run(&["--backend=host-gw"], |site| {
        let machine = site.machine("a", &ipv4(1));
        machine.run("ip address add 203.0.113.1/32 dev lo");
        let agent = Agent::start(&site.cluster, &machine, &["--iface=lo"]);
        assert_eq!(site.pod(&agent).mtu(), 65_535);
    });
}

#[test]
fn a_node_that_lists_its_pod_bridge_stays_routed() {
    site::run(&[], |site| {
        let (a, b) = (site.node("a", &ipv4(1)), site.node("b", &ipv4(2)));
        let (here, there) = (site.pod(&a), site.pod(&b));
        here.assert_reaches(&there);
        let stream = here.stream_to(&there);
        let listed = [("InternalIP", "10.244.2.0"), ("InternalIP", "192.0.2.12"), ("ExternalIP", "10.244.2.1")];
        let addresses = listed.map(|(type_, address)| json!({"type": type_, "address": address}));
        site.cluster.patch("/api/v1/nodes/b/status", &json!({"status": {"addresses": addresses}}));
        site.cluster.settled_writes();
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/b"), "Ready", "True");
        stream.assert_nothing_was_lost();
    });
}

#[test]
fn a_rejoined_node_reaches_its_old_subnets() {
    site::run(&[], |site| {
        let a = site.node("a", &dual_stack(1));
        site.pod(&a).run("ip link delete eth0");
        site.cluster.delete("/api/v1/nodes/a");
        let b = site.node("b", &dual_stack(1));
        site.cluster.add_node("a", &a.machine.ipv4.to_string(), &json!({"spec": {"podCIDRs": dual_stack(2)}}));
        wait::until("the new CNI list", || std::fs::read_to_string(a.disk.cni_list()).unwrap().contains("10.244.2.0"));
        site.pod(&a).assert_reaches(&site.pod(&b));
    });
}

#[test]
fn cleanup_clears_a_bridge_with_no_pods() {
    site::run(&[], |site| {
        let mut a = site.node("a", &dual_stack(1));
        site.pod(&a).run("ip link delete eth0");
        a.process.stop();
        let addresses = || a.machine.run("ip -oneline address show dev cni0 scope global").lines().count();
        assert_eq!(addresses(), 2);
        output_of(agent::command(&a.machine, &a.disk, &a.kubeconfig, CAPABILITIES).arg("--cleanup")).unwrap();
        assert_eq!(addresses(), 0);
    });
}
