//! Masquerading, forwarding, and how the nftables table follows the peers.

use std::{
    net::{IpAddr, TcpListener, TcpStream},
    time::Duration,
};

use serde_json::json;
use support::{cluster::API, wait};

use super::{
    agent::Agent,
    pod::{Connection, Pod},
    site::{self, dual_stack, ipv4, route_device},
};
use crate::lab::{Machine, UPLINK};

#[test]
fn only_traffic_that_leaves_the_cluster_is_masqueraded() {
    site::run(&["--backend=host-gw", "--non-masquerade-cidrs=192.0.2.14/32,2001:db8::14/128"], |site| {
        let agents = [("a", 80), ("b", 90)].map(|(name, range)| {
            let cidrs = [format!("10.{range}.0.0/16"), format!("fd00:{range}::/48")];
            let spec = json!({"cidrs": cidrs, "nodeSelector": {"matchLabels": {"pool": name}}});
            let pool = json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "SubnetPool", "metadata": {"name": name}, "spec": spec});
            site.cluster.create(&format!("{API}/subnetpools"), &pool);
            let machine = site.lab.machine(name);
            site.cluster.add_node(name, &machine.ipv4.to_string(), &json!({"metadata": {"labels": {"pool": name}}}));
            Agent::start(&site.cluster, &machine, &[])
        });
        let [a, b] = &agents;
        let (outside, exempt) = (site.lab.machine("outside"), site.lab.machine("exempt"));
        for server in [&outside, &exempt] {
            server.run(&format!("ip route add 10.0.0.0/8 via {}", a.machine.ipv4));
            server.run(&format!("ip route add fd00::/8 via {}", a.machine.ipv6));
        }
        let (pod, other) = (site.pod(a), site.pod(b));
        pod.assert_reaches(&other);
        other.assert_reaches(&pod);
        pod.assert_reaches(&site.pod(a));

        let seen_by = |server: &Machine| {
            [IpAddr::from(server.ipv4), server.ipv6.into()].map(|to| Connection::open(&pod, server, to).source())
        };
        assert_eq!(seen_by(&outside), [IpAddr::from(a.machine.ipv4), a.machine.ipv6.into()]);
        assert_eq!(seen_by(&exempt), pod.addresses[..]);

        // An outside host keeps its address to this node's pods. To another node's pods it is masqueraded.
        let source_at = |pod: &Pod| Connection::open(&outside, pod, pod.addresses[0]).source();
        assert_eq!([source_at(&pod), source_at(&other)], [outside.ipv4, a.machine.ipv4]);

        // A node in no pool is known by its lease alone.
        let stray = site.node("stray", &dual_stack(7));
        a.wait_for_peers(2, 0);
        pod.assert_reaches(&site.pod(&stray));

        site.configure(&json!({"masquerade": false}));
        wait::until_eq("the pod's own addresses", || seen_by(&outside), &pod.addresses[..]);
    });
}

#[test]
fn direct_peers_update_a_set_without_a_reload() {
    site::run(&["--direct-routing"], |site| {
        let a = site.node("a", &ipv4(1));
        let handle = site::nft_table_handle(&a.machine);
        let wait_for_set = |elements: &str| {
            wait::until_ok(elements, || {
                let table = site::nft_table(&a.machine);
                if table.contains(&format!("elements = {{ {elements} }}")) { Ok(()) } else { Err(table) }
            });
        };
        site.fake_peer("b", &ipv4(2)[0], 102);
        wait_for_set("10.244.1.0/24, 10.244.2.0/24");
        site.fake_peer("c", &ipv4(3)[0], 103);
        wait_for_set("10.244.1.0/24, 10.244.2.0/23");
        site.cluster.delete("/api/v1/nodes/b");
        wait_for_set("10.244.1.0/24, 10.244.3.0/24");
        // The gauge is set after the agent has checked its update.
        a.wait_for_peers(1, 0);
        assert_eq!(site::nft_table_handle(&a.machine), handle);

        // A change that is already there when a set is updated must not be taken for the agent's own.
        a.machine.run("nft add element inet moorline exempt4 { 203.0.113.0/24 }");
        site.fake_peer("d", &ipv4(5)[0], 105);
        a.wait_for_peers(2, 0);
        assert!(!site::nft_table(&a.machine).contains("203.0.113.0/24"));
    });
}

#[test]
fn pod_traffic_passes_a_forward_policy_of_drop() {
    site::run(&[], |site| {
        let agents = [("a", 1, "nft"), ("b", 2, "legacy")].map(|(name, number, variant)| {
            let machine = site.machine(name, &dual_stack(number));
            for program in ["iptables", "ip6tables"] {
                machine.run(&format!("{program}-{variant} -P FORWARD DROP"));
            }
            machine.set_sysctl(&format!("ipv6/conf/{UPLINK}/accept_ra"), "1");
            Agent::start(&site.cluster, &machine, &[])
        });
        let [a, b] = &agents;
        let (here, there) = (site.pod(a), site.pod(b));
        here.assert_reaches(&there);
        there.assert_reaches(&here);
        assert_eq!(route_device(&a.machine, "10.244.2.0/24"), "flannel.1");
        let outside = site.lab.machine("outside");
        for pod in [&here, &there] {
            Connection::open(pod, &outside, outside.ipv4.into()).assert_carries_bulk();
        }
        let ports = json!({"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]});
        let server = Pod::plug_in_with(site.lab, &a.machine, &a.disk, &ports);
        let _listener = server.enter(|| TcpListener::bind((server.addresses[0], 80))).unwrap();
        let host_port = (a.machine.ipv4, 8080).into();
        outside.enter(|| TcpStream::connect_timeout(&host_port, Duration::from_secs(20))).unwrap();

        assert!(a.machine.run("iptables-nft -S FORWARD").starts_with("-P FORWARD DROP"));
        let accept_ra = a.machine.sysctl(&format!("ipv6/conf/{UPLINK}/accept_ra"));
        assert_eq!(accept_ra, "2", "forwarding must not cost the machine an advertised default route");
    });
}
