//! The present agent, on the nftables table that a released agent left.

use std::{
    fs,
    net::IpAddr,
    sync::mpsc::{self, TryRecvError},
    thread,
};

use crate::network::{
    pod::Connection,
    site::{self, dual_stack},
};

/// What release 0.1 loads on the node below.
const RELEASED_TABLE: &str = r#"
add table inet moorline
delete table inet moorline
table inet moorline {
    set pods4 { type ipv4_addr; flags interval; elements = { 10.244.1.0/24 }; }
    set exempt4 { type ipv4_addr; flags interval; elements = { 198.51.100.0/24 }; }
    set pods6 { type ipv6_addr; flags interval; elements = { fd00:244:0:1::/64 }; }
    set exempt6 { type ipv6_addr; flags interval; }
    chain forward {
        type filter hook forward priority 0; policy accept;
        ip saddr @pods4 accept
        ip daddr @pods4 accept
        ip6 saddr @pods6 accept
        ip6 daddr @pods6 accept
    }
    chain postrouting {
        type nat hook postrouting priority 110; policy accept;
        meta mark & 0x4000 != 0 return
        oifname "flannel.1" ip saddr != @pods4 masquerade fully-random
        oifname "flannel.1" return
        ip daddr 10.244.1.0/24 return
        ip daddr @pods4 ip saddr != @pods4 masquerade fully-random
        ip daddr @pods4 return
        ip daddr @exempt4 return
        ip saddr 10.244.1.0/24 ip daddr != 224.0.0.0/4 masquerade fully-random
        oifname "flannel-v6.1" ip6 saddr != @pods6 masquerade fully-random
        oifname "flannel-v6.1" return
        ip6 daddr fd00:244:0:1::/64 return
        ip6 daddr @pods6 ip6 saddr != @pods6 masquerade fully-random
        ip6 daddr @pods6 return
        ip6 daddr @exempt6 return
        ip6 saddr fd00:244:0:1::/64 ip6 daddr != ff00::/8 masquerade fully-random
    }
}
"#;

#[test]
fn a_released_table_is_taken_over_without_a_gap() {
    site::run(&["--non-masquerade-cidrs=198.51.100.0/24"], |site| {
        let mut agent = site.node("a", &dual_stack(1));
        let (machine, pod, outside) = (agent.machine.clone(), site.pod(&agent), site.lab.machine("outside"));
        // With a route back, a connection that misses the masquerade rule succeeds, and shows the pod's address.
        outside.run(&format!("ip route add 10.244.1.0/24 via {}", machine.ipv4));
        agent.process.stop();
        let script = agent.disk.root.join("released.nft");
        fs::write(&script, RELEASED_TABLE).unwrap();
        machine.run(&format!("nft --file {}", script.display()));
        let (released, released_handle) = (site::nft_table(&machine), site::nft_table_handle(&machine));

        let (upgrading, upgraded) = mpsc::channel::<()>();
        let node_address = IpAddr::from(machine.ipv4);
        thread::scope(|scope| {
            scope.spawn(move || {
                while upgraded.try_recv() == Err(TryRecvError::Empty) {
                    assert_eq!(Connection::open(&pod, &outside, outside.ipv4.into()).source(), node_address);
                }
            });
            agent.relaunch();
            agent.wait_until_ready();
            drop(upgrading);
        });
        assert_ne!(site::nft_table_handle(&machine), released_handle, "the agent has not loaded its own table");
        assert_eq!(site::nft_table(&machine), released);
    });
}
