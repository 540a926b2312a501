//! VXLAN behind a router with a port forward.

use serde_json::json;

use super::{
    agent::Agent,
    site::{self, ipv4},
};
use crate::lab::{Nat, Router, UPLINK};

#[test]
fn two_nodes_behind_one_router_keep_talking_over_their_switch() {
    site::run(&[], |site| {
        let router = Router::new(site.lab, "router", Nat::Cone);
        let shop = [("a", 1), ("b", 2)].map(|(name, number)| site.register(router.host(name), &ipv4(number)));
        let [a, b] = shop.each_ref().map(|machine| Agent::start(&site.cluster, machine, &[]));
        let cloud = site.node("cloud", &ipv4(3));
        let [on_a, on_b, in_cloud] = [&a, &b, &cloud].map(|agent| site.pod(agent));
        router.nft(&format!("add rule ip router ports iifname {UPLINK} udp dport 8472 dnat to {}", a.machine.ipv4));

        for name in ["a", "b"] {
            site.annotate(name, &json!({"public-ip-overwrite": router.machine.ipv4}));
            // The change has reached every agent once it has reached the last.
            support::wait::until("the new address", || {
                let entries = cloud.machine.run("bridge fdb show dev flannel.1");
                entries.matches(&router.machine.ipv4.to_string()).count() == if name == "a" { 1 } else { 2 }
            });
            on_a.assert_reaches(&in_cloud);
            on_a.assert_reaches(&on_b);
            on_b.assert_reaches(&on_a);
        }
        site.wait_for_connected_message("b", "False/SharedAddress", "wireguard, which needs no port forward");
    });
}
