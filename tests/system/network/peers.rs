use serde_json::json;
use support::{cluster::API, wait};

use super::site::{
    dual_stack, ipv4, route_device, {self},
};

#[test]
fn a_single_stack_peer_is_routed_and_a_broken_one_reported() {
    site::run(&[], |site| {
        let (a, b, single) =
            (site.node("a", &dual_stack(1)), site.node("b", &dual_stack(2)), site.node("single", &ipv4(3)));
        site.phantom("broken", &ipv4(4)[0], 104);
        site.phantom("other", &ipv4(5)[0], 105);
        a.wait_for_peers(4, 0);
        site.annotate("broken", &json!({"backend-data": r#"{"VNI":1,"VtepMAC":"#}));
        site.annotate("other", &json!({"backend-type": "wireguard"}));
        a.wait_for_peers(2, 2);
        a.process.wait_for_log("skipping the peer broken: its SubnetLease is not Announced: BadAnnouncement");
        a.process.wait_for_log("skipping the peer other: its backend is \"wireguard\"");
        assert_eq!([4, 5].map(|number| route_device(&a.machine, &ipv4(number)[0])), ["", ""]);
        let pod = site.pod(&a);
        pod.assert_reaches(&site.pod(&b));
        pod.assert_reaches(&site.pod(&single));
    });
}

#[test]
fn of_two_nodes_with_one_pod_cidr_the_older_keeps_its_route_throughout() {
    site::run(&[], |site| {
        let (a, older) = (site.node("a", &ipv4(1)), site.node("older", &ipv4(2)));
        let (here, there) = (site.pod(&a), site.pod(&older));
        here.assert_reaches(&there);
        let stream = here.stream_to(&there);

        let newer = site.launch_agent(&site.machine("newer", &ipv4(2)));
        site.cluster.wait_for_condition(&format!("{API}/subnetleases/newer"), "Ready", "False/Conflict");
        wait::until("the conflict in the Node's condition", || {
            site.wait_for_unavailable("newer", "True/MoorlineLeaseNotReady").contains("Conflict")
        });
        a.process.wait_for_log("skipping the peer newer: its SubnetLease is not Ready: Conflict");
        assert!(!newer.disk.cni_list().exists(), "its pods would get the older node's addresses");

        site.cluster.delete("/api/v1/nodes/newer");
        a.wait_for_peers(1, 0);
        stream.assert_nothing_was_lost();
    });
}

#[test]
fn a_node_behind_nat_announces_its_public_ip_overwrite_until_that_is_removed() {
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
        b.process.wait_for_log("\"nat.example.com\" is no node's IPv4 address");
        assert_reached_at("192.0.2.12");
    });
}
