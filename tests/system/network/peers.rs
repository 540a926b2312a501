//! Peers that are broken, in conflict or behind NAT.

use serde_json::json;
use support::{cluster::API, wait};

use super::site::{self, dual_stack, ipv4, route_device};

#[test]
fn only_broken_peers_are_skipped() {
    site::run(&[], |site| {
        let (a, b, single) =
            (site.node("a", &dual_stack(1)), site.node("b", &dual_stack(2)), site.node("single", &ipv4(3)));
        site.fake_peer("broken", &ipv4(4)[0], 104);
        site.fake_peer("other", &ipv4(5)[0], 105);
        a.wait_for_peers(4, 0);
        site.annotate("broken", &json!({"backend-data": r#"{"VNI":1,"VtepMAC":"#}));
        site.annotate("other", &json!({"backend-type": "wireguard"}));
        a.wait_for_peers(2, 2);
        a.process.wait_for_log("skipping a peer peer=broken reason=its SubnetLease is not Announced: BadAnnouncement");
        a.process.wait_for_log("skipping a peer peer=other reason=its backend is \"wireguard\"");
        assert_eq!([4, 5].map(|number| route_device(&a.machine, &ipv4(number)[0])), ["", ""]);
        let pod = site.pod(&a);
        pod.assert_reaches(&site.pod(&b));
        pod.assert_reaches(&site.pod(&single));
    });
}

#[test]
fn the_older_node_keeps_a_contested_route() {
    site::run(&[], |site| {
        let (a, older) = (site.node("a", &ipv4(1)), site.node("older", &ipv4(2)));
        let (here, there) = (site.pod(&a), site.pod(&older));
        here.assert_reaches(&there);
        let stream = here.stream_to(&there);

        let newer = site.launch_agent(&site.machine("newer", &ipv4(2)));
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/newer"), "Ready", "False/Conflict");
        site.wait_for_unavailable_message("newer", "True/MoorlineLeaseNotReady", "Conflict");
        a.process.wait_for_log("skipping a peer peer=newer reason=its SubnetLease is not Ready: Conflict");
        assert!(!newer.disk.cni_list().exists(), "its pods would get the older node's addresses");

        site.cluster.delete("/api/v1/nodes/newer");
        a.wait_for_peers(1, 0);
        stream.assert_nothing_was_lost();
    });
}

#[test]
fn a_node_behind_nat_announces_its_overwrite() {
    site::run(&[], |site| {
        let (a, mut b) = (site.node("a", &ipv4(1)), site.node("b", &ipv4(2)));
        let (here, there) = (site.pod(&a), site.pod(&b));
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        let rule = format!("PREROUTING -d 203.0.113.12 -j DNAT --to-destination {}", b.machine.ipv4);
        site.lab.run(&format!("iptables -t nat -A {rule}"));
        let assert_reached_at = |address: &str| {
            wait::until_eq("the announcement", || site.annotation("b", "public-ip"), address);
            wait::until(address, || {
                a.machine.run("bridge fdb show dev flannel.1").contains(&format!("dst {address} "))
            });
            here.assert_reaches(&there);
        };

        site.annotate("b", &json!({"public-ip-overwrite": "203.0.113.12"}));
        assert_reached_at("203.0.113.12");
        for _ in 0..2 {
            b.relaunch();
            b.wait_until_ready();
            assert_reached_at("203.0.113.12");
        }
        site.annotate("b", &json!({"public-ip-overwrite": null}));
        assert_reached_at("192.0.2.12");

        site.annotate("b", &json!({"public-ip-overwrite": "nat.example.com"}));
        b.process.wait_for_log("is no node's IPv4 address");
        b.process.wait_for_log("value=\"nat.example.com\"");
        assert_reached_at("192.0.2.12");
    });
}
