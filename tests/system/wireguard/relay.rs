//! The hub's relay.

use std::net::SocketAddr;

use support::{cluster::API, operator::Operator, process::Process, programs, wait};

use super::{Node, run, set_hub_urls, use_hub};
use crate::{
    lab::{self, Nat, Router},
    network::{pod::Connection, site::ipv4},
};

#[test]
fn the_hub_relays_across_replicas_and_through_a_proxy() {
    run(|site| {
        if !programs::needs(&["microsocks"]) {
            return;
        }
        let standbys =
            [(); 2].map(|()| Operator::start(&site.cluster, &["--controllers=subnet,edge", "--backend=wireguard"]));
        let [leader, first, second] = [&site.operator, &standbys[0], &standbys[1]].map(|operator| operator.hub);
        let routers = ["r1", "r2"].map(|name| Router::new(site.lab, name, Nat::NoUdp));
        let refuse = |router: &Router, hubs: &[SocketAddr]| {
            hubs.iter().for_each(|hub| {
                router.nft(&format!("add rule ip router forward tcp dport {} reject with tcp reset", hub.port()))
            });
        };
        // The first site reaches the hub only through the proxy, and the second only the last replica.
        refuse(&routers[0], &[first, second, leader]);
        refuse(&routers[1], &[first, leader]);
        let mut command = programs::command("microsocks");
        command.args(["-i", &lab::IPV4.to_string(), "-p", "1080", "-u", "shop", "-P", "hunter2"]);
        let _proxy = Process::start("proxy", site.cluster.plane.folder(), &mut command);
        set_hub_urls(site, &[first, second, leader].map(|hub| hub.to_string()));

        let a = Node::behind(site, &routers[0], "a", &ipv4(1));
        let b = Node::behind(site, &routers[1], "b", &ipv4(2));
        site.wait_for_connected_message("a", "False/PeersUnreachable", "spec.edge.hubURLs");
        assert!(site.status(&["a"]).1.contains("It is not connected to the hub"));
        set_hub_urls(site, &[first, second].map(|hub| hub.to_string()));
        std::fs::write(a.agent.disk.state_dir.join("hub-proxy"), format!("socks5://shop:hunter2@{}:1080\n", lab::IPV4))
            .unwrap();
        a.assert_talks_with(&b);
        let mut connection = Connection::open(&a.pod, &b.pod, b.pod.addresses[0]);
        // Each agent can now reach one replica only.
        let refuse_at_proxy = format!(
            "nft add table ip t; add chain ip t c {{ type filter hook output priority 0; }}; add rule ip t c tcp dport {} reject with tcp reset",
            second.port()
        );
        site.lab.run(&refuse_at_proxy);
        wait::until_eq(
            "the clients",
            || standbys.each_ref().map(|replica| replica.metric("relay_clients")),
            [1.0, 1.0],
        );
        site.lab.run("nft delete table ip t");
        connection.assert_carries_bulk();
        wait::until("traffic through the leader", || {
            connection.assert_carries_bulk();
            site.operator.metric("relay_forwarded_bytes_total") > 300_000.0
        });
        assert!(!a.agent.process.log().contains("hunter2"));

        site.operator.process.stop();
        a.assert_talks_with(&b);
        connection.assert_carries_bulk();
    });
}

#[test]
fn the_relay_serves_a_key_for_as_long_as_its_node_exists() {
    run(|site| {
        // The relay must need neither the edge component nor its permissions.
        site.cluster.kubectl("delete -n moorline-system clusterrolebinding,rolebinding moorline-edge moorline-dns");
        use_hub(site);
        let routers = ["r1", "r2"].map(|name| Router::new(site.lab, name, Nat::NoUdp));
        let a = Node::behind(site, &routers[0], "a", &ipv4(1));
        let b = Node::behind(site, &routers[1], "b", &ipv4(2));
        a.assert_talks_with(&b);
        let mut connection = Connection::open(&a.pod, &b.pod, b.pod.addresses[0]);

        site.operator.relaunch();
        site.operator.wait_until_ready();
        connection.assert_carries_bulk();

        let stream = a.pod.stream_to(&b.pod);
        let lease = format!("{API}/subnetleases/b");
        let uid = site.cluster.get(&lease)["metadata"]["uid"].clone();
        site.cluster.delete(&lease);
        wait::until("a new lease", || {
            site.cluster
                .request("GET", &lease, &serde_json::Value::Null)
                .is_ok_and(|lease| lease["metadata"]["uid"] != uid)
        });
        site.cluster.wait_for_condition(&lease, "Ready", "True");
        stream.assert_nothing_was_lost();

        let refusals = site.operator.metric("hub_refusals_total");
        site.cluster.delete("/api/v1/nodes/b");
        wait::until("a refusal", || site.operator.metric("hub_refusals_total") > refusals);
        assert_eq!((site.operator.metric("relay_clients"), b.agent.metric("agent_hub_connected")), (1.0, 0.0));
    });
}
