//! Every kind of site connects, and stays connected.

use support::{cluster::API, wait};

use super::{DEVICE, Node, run, use_hub};
use crate::{
    lab::{Nat, Router, UPLINK},
    network::{
        pod::Connection,
        site::{dual_stack, ipv4, ipv6},
    },
};

#[test]
fn every_pair_of_six_nodes_connects() {
    run(|site| {
        use_hub(site);
        let [shop, kiosk, mobile, bank] =
            [("r1", Nat::Cone), ("r2", Nat::Cone), ("r3", Nat::Symmetric), ("r4", Nat::NoUdp)]
                .map(|(name, nat)| Router::new(site.lab, name, nat));
        let nodes = [
            Node::public(site, "cloud", &ipv4(1)),
            Node::behind(site, &shop, "shop-a", &ipv4(2)),
            Node::behind(site, &shop, "shop-b", &ipv4(3)),
            Node::behind(site, &kiosk, "kiosk", &ipv4(4)),
            Node::behind(site, &mobile, "mobile", &ipv4(5)),
            Node::behind(site, &bank, "bank", &ipv4(6)),
        ];
        for (number, one) in nodes.iter().enumerate() {
            nodes[..number].iter().for_each(|other| one.assert_talks_with(other));
        }
        let [cloud, shop_a, shop_b, kiosk, mobile, bank] = &nodes;
        for (from, to, path) in [
            (shop_a, shop_b, "lan"),
            (cloud, mobile, "direct"),
            (shop_a, kiosk, "direct"),
            (shop_b, kiosk, "direct"),
            (mobile, kiosk, "relayed cloud"),
            (bank, cloud, "relayed hub"),
            (shop_a, bank, "relayed hub"),
        ] {
            from.wait_for_path(site, to, path);
        }
        for node in &nodes {
            site.wait_for_connected(node.name(), "True/Connected");
        }
        wait::until_eq("the gauge", || bank.agent.metric(r#"agent_paths{path="relayed",reason="UDPBlocked"}"#), 5.0);
        assert!(cloud.agent.metric("agent_relayed_bytes_total") > 300_000.0);
        assert!(site.operator.metric("relay_forwarded_bytes_total") > 300_000.0);
        let words = ["It is behind NAT, at 192.0.2.11", "through cloud", "shop-b  LAN", "UDPBlocked: One node"];
        wait::until_ok("the status page", || match site.status(&["shop-a"]) {
            (0, page) if words.iter().all(|words| page.contains(words)) => Ok(()),
            other => Err(other),
        });
        assert!(!site.cluster.get("/api/v1/nodes/shop-a")["metadata"]["annotations"].to_string().contains("paths"));
    });
}

#[test]
fn connections_outlive_restarts_a_new_address_and_dead_paths() {
    run(|site| {
        let routers = ["r1", "r2"].map(|name| Router::new(site.lab, name, Nat::Cone));
        let mut cloud = Node::public(site, "cloud", &ipv4(1));
        let mut a = Node::behind(site, &routers[0], "a", &ipv4(2));
        let b = Node::behind(site, &routers[1], "b", &ipv4(3));
        a.wait_for_path(site, &b, "direct");
        let mut connection = Connection::open(&a.pod, &b.pod, b.pod.addresses[0]);
        let lease = || site.cluster.get(&format!("{API}/subnetleases/a"))["status"]["backend"].clone();
        let announced = lease();

        routers[0].move_to([192, 0, 2, 111].into());
        connection.assert_carries_bulk();
        a.wait_for_path(site, &b, "direct");

        routers[0].block(&format!("ip daddr {}", routers[1].machine.ipv4));
        connection.assert_carries_bulk();
        a.wait_for_path(site, &b, "relayed cloud");
        routers[0].unblock_all();
        a.wait_for_path(site, &b, "direct");
        assert_eq!(lease(), announced, "paths are not written to the API server");

        a.agent.process.kill();
        a.agent.relaunch();
        connection.assert_carries_bulk();
        a.wait_for_path(site, &b, "direct");
        b.wait_for_path(site, &a, "direct");

        cloud.agent.process.kill();
        connection.assert_carries_bulk();
        a.assert_talks_with(&b);
    });
}

#[test]
fn a_sites_nodes_meet_after_a_reboot_with_the_uplink_dead() {
    run(|site| {
        let router = Router::new(site.lab, "router", Nat::Cone);
        let mut nodes =
            [("a", 1), ("b", 2)].map(|(name, number)| Node::behind(site, &router, name, &dual_stack(number)));
        nodes[0].assert_talks_with(&nodes[1]);
        router.machine.drop_uplink();
        for Node { agent, pod } in &mut nodes {
            agent.machine.reboot();
            // The folder of subnet.env stands for /run, which a reboot empties.
            std::fs::remove_file(agent.disk.subnet_file.with_file_name("05-moorline.conflist")).unwrap();
            assert!(!agent.disk.cni_list().exists(), "a pod could start before the agent has set its rules");
            agent.relaunch();
            agent.wait_until_ready();
            *pod = site.pod(agent);
        }
        nodes[0].assert_talks_with(&nodes[1]);
        // The capture can end only on a bridge that has a port.
        router.machine.restore_uplink();
    });
}

#[test]
fn pods_of_either_family_use_an_uplink_of_either() {
    run(|site| {
        let both = Node::public(site, "both", &dual_stack(1));
        let machine = site.lab.machine("over-v4");
        machine.run(&format!("ip -6 address flush dev {UPLINK}"));
        let over_v4 = Node::on(site, machine, &ipv6(2));
        let over_v6 = Node::public(site, "over-v6", &dual_stack(3));
        // The API server has only IPv4, so the machine keeps that for TCP.
        let no_udp = "add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c ip protocol udp drop";
        over_v6.agent.machine.run(&format!("nft {no_udp}"));
        both.assert_talks_with(&over_v4);
        both.assert_talks_with(&over_v6);
        over_v4.assert_talks_with(&over_v6);
        over_v4.wait_for_path(site, &over_v6, "relayed both");
        assert_eq!((both.pod.mtu(), site.annotation("over-v4", "public-ipv6")), (1404, String::new()));

        both.agent.machine.run(&format!("ip link delete {DEVICE}"));
        both.assert_talks_with(&over_v6);
    });
}

#[test]
fn large_packets_cross_a_narrow_path_that_sends_no_icmp() {
    run(|site| {
        let routers = [("r1", Nat::Cone), ("r2", Nat::Symmetric)].map(|(name, nat)| Router::new(site.lab, name, nat));
        routers[0].block("ip protocol udp ip length > 1100");
        let cloud = Node::public(site, "cloud", &dual_stack(1));
        let narrow = Node::behind(site, &routers[0], "narrow", &dual_stack(2));
        let relayed = Node::behind(site, &routers[1], "relayed", &dual_stack(3));
        narrow.assert_talks_with(&cloud);
        narrow.assert_talks_with(&relayed);
    });
}
