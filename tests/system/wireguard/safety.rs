//! Nothing leaves in clear, and no node gets what is another's. [`run`] checks the capture after each test.

use std::net::UdpSocket;

use serde_json::json;
use support::{cluster::API, wait};

use super::{DEVICE, Node, announced_key, run};
use crate::{
    lab::{IPV4, IPV6, SECRET, UPLINK},
    network::{
        pod::Connection,
        site::{dual_stack, ipv4, route_device},
    },
};

#[test]
fn nothing_leaves_while_an_agent_is_down_or_a_peer_has_no_key() {
    run(|site| {
        let mut a = Node::public(site, "a", &dual_stack(1));
        let mut b = Node::public(site, "b", &dual_stack(2));
        a.assert_talks_with(&b);
        site.machine("silent", &ipv4(3));
        site.fake_peer("vxlan", &ipv4(4)[0], 99);
        let sockets =
            [a.pod.enter(|| UdpSocket::bind("0.0.0.0:0")), a.agent.machine.enter(|| UdpSocket::bind("0.0.0.0:0"))];
        for number in [3, 4] {
            wait::until_eq("the route", || route_device(&a.agent.machine, &ipv4(number)[0]), DEVICE);
            sockets
                .iter()
                .flatten()
                .for_each(|socket| _ = socket.send_to(SECRET, format!("10.244.{number}.2:9")).unwrap());
        }
        wait::until("the drops", || a.agent.metric(r#"agent_dropped_packets_total{reason="no_key"}"#) >= 4.0);

        b.agent.process.kill();
        site.wait_for_connected("b", "False/AgentDown");
        assert!(!b.pod.gets_through_to(&a.pod));
        b.agent.machine.run(&format!("ip link delete {DEVICE}"));
        assert!(!b.pod.gets_through_to(&a.pod));
        b.agent.relaunch();
        a.assert_talks_with(&b);

        // The machine of a deleted Node keeps running, with its key and its session.
        b.agent.machine.run("nft add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c ip protocol tcp drop");
        site.cluster.delete("/api/v1/nodes/b");
        wait::until_eq("the route", || route_device(&a.agent.machine, &ipv4(2)[0]), "");
        assert!(!b.pod.gets_through_to(&a.pod) && !a.pod.gets_through_to(&b.pod));
        a.agent.relaunch();
        a.agent.wait_until_ready();
        assert!(!b.pod.gets_through_to(&a.pod) && !a.pod.gets_through_to(&b.pod));
    });
}

#[test]
fn a_node_without_pods_does_not_pass_decrypted_packets_on() {
    run(|site| {
        let (a, empty) = (Node::public(site, "a", &dual_stack(1)), site.node("empty", &dual_stack(2)));
        for (own, target) in [("0.0.0.0:0", "10.244.2.9:9"), ("[::]:0", "[fd00:244:0:2::9]:9")] {
            let socket = a.pod.enter(|| UdpSocket::bind(own)).unwrap();
            let dropped = || empty.metric(r#"agent_dropped_packets_total{reason="no_key"}"#);
            let before = dropped();
            wait::until("the drop", || socket.send_to(SECRET, target).is_ok() && dropped() > before);
        }
        a.pod.assert_reaches(&site.pod(&empty));
    });
}

#[test]
fn a_decrypted_packet_is_not_passed_to_a_gateway_an_uplink_or_a_vpn() {
    run(|site| {
        let [a, b] = [("a", 1), ("b", 2)].map(|(name, number)| Node::public(site, name, &dual_stack(number)));
        a.assert_talks_with(&b);
        let machine = &b.agent.machine;
        machine.run("nft add table inet t; add chain inet t c { type filter hook forward priority -10; }");
        // The agent would repair a missing route to its own subnet, so a rule sends one address the same way.
        let ways = [
            ("ip", "10.244.2.200", format!("via {IPV4}")),
            ("ip6", "fd00:244:0:2::200", format!("via {IPV6}")),
            ("ip", "10.244.2.201", format!("dev {UPLINK}")),
            ("ip6", "fd00:244:0:2::201", format!("dev {UPLINK}")),
        ];
        for (table, (family, target, way)) in (9..).zip(&ways) {
            let ip = if *family == "ip" { "ip -4" } else { "ip -6" };
            machine.run(&format!("{ip} route add default {way} table {table}"));
            machine.run(&format!("{ip} rule add to {target} table {table}"));
            // A point-to-point link sends without asking for the neighbour.
            machine.run(&format!("{ip} neighbour add {target} lladdr ff:ff:ff:ff:ff:ff dev {UPLINK}"));
            machine.run(&format!("nft add rule inet t c {family} daddr {target} counter"));
        }
        let sockets = ["0.0.0.0:0", "[::]:0"].map(|own| a.pod.enter(|| UdpSocket::bind(own)).unwrap());
        wait::until("a forwarded packet for each way", || {
            for (socket, (_, target, _)) in sockets.iter().cycle().zip(&ways) {
                let _ = socket.send_to(SECRET, (*target, 9));
            }
            !machine.run("nft list table inet t").contains("packets 0 ")
        });

        // The lab does not see what enters a VPN, so a counter behind the agent's chain stands in for it.
        for line in [
            "ip tuntap add vpn mode tun",
            "ip link set vpn up",
            "ip route add default dev vpn table 20",
            "ip rule add to 10.244.2.202 table 20",
            "nft add chain inet t before { type filter hook forward priority -10; }",
            "nft add chain inet t after { type filter hook forward priority 10; }",
            "nft add rule inet t before oifname vpn counter",
            "nft add rule inet t after oifname vpn counter",
        ] {
            machine.run(line);
        }
        let has_seen_packet = |chain| !machine.run(&format!("nft list chain inet t {chain}")).contains("packets 0 ");
        wait::until("a packet that is routed into the VPN", || {
            let _ = sockets[0].send_to(SECRET, ("10.244.2.202", 9));
            has_seen_packet("before")
        });
        assert!(!has_seen_packet("after"));
    });
}

#[test]
fn an_icmp_error_does_not_quote_a_pods_packet_in_clear() {
    run(|site| {
        let [a, b] = [("a", 1), ("b", 2)].map(|(name, number)| Node::public(site, name, &dual_stack(number)));
        a.assert_talks_with(&b);
        // The error about a packet for a dead pod comes seconds later, when the route to its sender may be gone. A
        // running agent would repair that route, so a rule sends the errors the same way.
        let families = [("-4", "icmp", IPV4.to_string()), ("-6", "ipv6-icmp", IPV6.to_string())];
        for ((version, protocol, gateway), range) in families.into_iter().zip(dual_stack(1)) {
            b.agent.machine.run(&format!("ip {version} route add default via {gateway} table 9"));
            b.agent.machine.run(&format!("ip {version} rule add to {range} ipproto {protocol} table 9"));
        }
        b.agent.machine.run(
            "nft add table inet t; add chain inet t c { type filter hook output priority 0; }; \
             add rule inet t c icmp type destination-unreachable counter; \
             add rule inet t c icmpv6 type destination-unreachable counter",
        );
        let sockets = ["0.0.0.0:0", "[::]:0"].map(|own| a.pod.enter(|| UdpSocket::bind(own)).unwrap());
        wait::until("an error in each family", || {
            for (socket, dead_pod) in sockets.iter().zip(["10.244.2.200:9", "[fd00:244:0:2::200]:9"]) {
                let _ = socket.send_to(SECRET, dead_pod);
            }
            !b.agent.machine.run("nft list table inet t").contains("packets 0 ")
        });
    });
}

#[test]
fn a_node_gets_neither_anothers_subnet_nor_its_key() {
    run(|site| {
        let [a, b, mut thief] =
            [("a", 1), ("b", 2), ("thief", 3)].map(|(name, number)| Node::public(site, name, &ipv4(number)));
        thief.assert_talks_with(&a);
        let forged = b.pod.addresses[0];
        thief.agent.machine.run(&format!("ip address add {forged}/32 dev lo"));
        let socket = thief.agent.machine.enter(|| UdpSocket::bind((forged, 0))).unwrap();
        socket.send_to(SECRET, (a.pod.addresses[0], 9)).unwrap();
        wait::until_eq("the drop", || a.agent.metric(r#"agent_dropped_packets_total{reason="foreign_address"}"#), 1.0);

        thief.agent.process.kill();
        let data = site.annotation("b", "backend-data");
        site.annotate("thief", &json!({"backend-data": data, "backend-v6-data": null}));
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/thief"), "Ready", "False/Conflict");
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/b"), "Ready", "True");
        a.assert_talks_with(&b);
    });
}

#[test]
fn a_key_is_rotated_under_an_open_connection() {
    run(|site| {
        let [a, b] = [("a", 1), ("b", 2)].map(|(name, number)| Node::public(site, name, &ipv4(number)));
        a.assert_talks_with(&b);
        let mut connection = Connection::open(&a.pod, &b.pod, b.pod.addresses[0]);
        let key_file = b.agent.disk.state_dir.join("wireguard-key.json");
        let rotations: [&dyn Fn(); 2] =
            [&|| drop(site.cluster.kubectl("annotate node b moorline.dev/rotate-wireguard-key=1")), &|| {
                std::fs::remove_file(&key_file).unwrap()
            }];
        for rotate in rotations {
            let old = announced_key(site, "b");
            rotate();
            wait::until("a new key", || announced_key(site, "b") != old);
            connection.assert_carries_bulk();
        }
        let file: serde_json::Value = serde_json::from_slice(&std::fs::read(&key_file).unwrap()).unwrap();
        let public = b.agent.process.log() + &site.cluster.kubectl("get nodes,subnetleases -o json");
        assert!(!public.contains(file["privateKey"].as_str().unwrap()));
    });
}
