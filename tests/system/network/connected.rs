//! The condition `Connected`, with agents that run by hand.

use serde_json::json;
use support::{cluster::API, process::Signal, wait};

use super::{
    agent::{Agent, Disk},
    flannel::FlannelNode,
    site::{self, Site, dual_stack, ipv4},
};
use crate::lab::{BRIDGE, UPLINK};

const CONNECTED: &str = "True/Connected";

/// Waits until all are connected, and none needs to send heartbeats.
fn connected_nodes<const N: usize>(site: &Site, names: [&str; N], subnets: fn(u8) -> Vec<String>) -> [Agent; N] {
    let mut numbers = 1..;
    let agents = names.map(|name| site.node(name, &subnets(numbers.next().unwrap())));
    for name in names {
        site.wait_for_connected(name, CONNECTED);
        wait::until("the peers to confirm the agent", || {
            site.cluster.get(&format!("{API}/subnetleases/{name}"))["status"]["heartbeatRequestedSince"].is_null()
        });
    }
    agents
}

#[track_caller]
fn assert_never_blamed(site: &Site, node: &str) {
    site.wait_for_connected(node, CONNECTED);
    let events = site.cluster.events(node);
    assert!(
        !events.iter().any(|event| event.starts_with("Warning/Peers") || event.ends_with("AgentDown")),
        "{events:?}"
    );
}

#[test]
fn a_blocked_port_is_blamed_on_the_blocked_node() {
    site::run(&[], |site| {
        let [_a, _b, c] = connected_nodes(&site, ["a", "b", "c"], ipv4);
        c.machine.run("iptables -A INPUT -p udp --dport 8472 -j DROP");
        site.wait_for_connected_message("c", "False/PeersUnreachable", "UDP port 8472");
        let unconnected = |labels: &str| site.operator.metric(&format!("node_unconnected{{{labels}"));
        wait::until_eq("the gauge", || unconnected(r#"node="c",reason="PeersUnreachable"}"#), 1.0);
        assert!(site.cluster.kubectl("get subnetleases c").contains("PeersUnreachable"));

        c.machine.run("iptables -F INPUT");
        site.wait_for_connected("c", CONNECTED);
        wait::until_eq("the gauge", || unconnected(""), 0.0);
        wait::until("the Event", || site.cluster.events("c").contains(&"Warning/PeersUnreachable".into()));
        ["a", "b"].into_iter().for_each(|name| assert_never_blamed(&site, name));
    });
}

#[test]
fn peers_notice_an_agent_that_is_killed_or_frozen() {
    site::run(&[], |site| {
        let names = ["a", "b", "killed", "frozen", "moved"];
        let [_a, _b, mut killed, mut frozen, mut moved] = connected_nodes(&site, names, dual_stack);
        killed.process.kill();
        frozen.process.signal(Signal::STOP);
        moved.process.kill();
        moved.machine.run(&format!("ip -4 address flush dev {UPLINK}"));
        moved.machine.run(&format!("ip address add 192.0.2.99/24 dev {UPLINK}"));
        for name in &names[2..] {
            site.wait_for_connected(name, "False/AgentDown");
        }

        killed.relaunch();
        frozen.process.signal(Signal::CONT);
        moved.relaunch();
        for name in &names[2..] {
            site.wait_for_connected(name, CONNECTED);
        }
        ["a", "b"].into_iter().for_each(|name| assert_never_blamed(&site, name));
    });
}

#[test]
fn a_killed_agent_with_no_peer_is_down() {
    site::run(&[], |site| {
        let mut a = site.node("a", &ipv4(1));
        site.wait_for_connected("a", CONNECTED);
        a.process.kill();
        site.wait_for_connected("a", "False/AgentDown");
    });
}

#[test]
fn agents_that_all_stop_at_once_are_down() {
    site::run(&[], |site| {
        let mut agents = connected_nodes(&site, ["a", "b"], ipv4);
        agents.iter_mut().for_each(|agent| agent.process.signal(Signal::TERM));
        for name in ["a", "b"] {
            site.wait_for_connected_message(name, "False/AgentDown", "was stopped");
        }
    });
}

#[test]
fn healthy_agents_probe_but_write_nothing() {
    site::run(&[], |site| {
        let [a, b] = connected_nodes(&site, ["a", "b"], ipv4);
        b.machine.run("iptables -A INPUT -i flannel.1 -p icmp --icmp-type echo-request");
        let writes = || {
            let by_agents = site.cluster.requests_by(":moorline-agent").into_iter();
            (by_agents.filter(|request| request.starts_with("patch")).count(), site.cluster.operator_writes())
        };
        let wait_for_a_probe = || {
            let probes = || b.machine.run("iptables -v -S INPUT 1");
            let counted = probes();
            wait::until("a probe", || probes() != counted);
        };
        // An agent renews its claim once more when the operator stops asking for heartbeats.
        wait_for_a_probe();
        site.cluster.settled_writes();
        let before = writes();
        a.machine.run(&format!("ip address add 2001:db8::77/64 dev {UPLINK} nodad preferred_lft 0"));
        wait_for_a_probe();
        site.cluster.settled_writes();
        assert_eq!(writes(), before);
    });
}

#[test]
fn a_restart_writes_nothing_to_the_node() {
    site::run(&[], |site| {
        let [mut a, b] = connected_nodes(&site, ["a", "b"], ipv4);
        let writes =
            || site.cluster.requests_by(":moorline-agent").iter().filter(|line| line.contains("/a/status")).count();
        a.process.stop();
        let before = writes();
        b.machine.run("iptables -A INPUT -i flannel.1 -p icmp --icmp-type echo-request");
        let probes = || b.machine.run("iptables -v -S INPUT 1");
        let counted = probes();
        a.relaunch();
        wait::until("a probe", || probes() != counted);
        site.cluster.settled_writes();
        assert_eq!(writes(), before);
    });
}

#[test]
fn a_host_error_shows_on_the_lease() {
    site::run(&[], |site| {
        let machine = site.machine("no-ipv6", &dual_stack(1));
        machine.run(&format!("ip -6 address flush dev {UPLINK}"));
        let _agents = [site.launch_agent(&machine), site.node("b", &ipv4(2))];
        site.wait_for_connected_message("no-ipv6", "False/NoUplink", "no IPv6 address");
        // A setting that fits no node would be refused.
        machine.add_link("eth9", "198.51.100.1/24");
        machine.run("ip address add 2001:db8:9::1/64 dev eth9 nodad");
        wait::until("the report", || site.cluster.get("/api/v1/nodes/no-ipv6").to_string().contains("2001:db8:9::1"));
        site.configure(&json!({"agent": {"iface": "eth9"}}));
        site.wait_for_connected_message("b", "False/NoUplink", "no interface \"eth9\"");
    });
}

#[test]
fn with_host_gw_the_node_on_another_link_is_blamed() {
    site::run(&["--backend=host-gw"], |site| {
        let _agents = connected_nodes(&site, ["a", "b"], ipv4);
        site.lab.run(&format!("ip address add 198.51.100.1/24 dev {BRIDGE}"));
        let far = site.machine("far", &ipv4(3));
        far.run(&format!("ip -4 address flush dev {UPLINK}"));
        far.run(&format!("ip address add 198.51.100.2/24 dev {UPLINK}"));
        far.run("ip route add default via 198.51.100.1");
        let _far = Agent::start(&site.cluster, &far, &[]);
        site.wait_for_connected_message("far", "False/PeersSkipped", "use vxlan");
        for name in ["a", "b"] {
            wait::until("the report", || {
                site.cluster.get(&format!("/api/v1/nodes/{name}")).to_string().contains("skipped")
            });
            site.cluster.settled_writes();
            assert_never_blamed(&site, name);
        }
    });
}

#[test]
fn a_shared_address_is_named_with_its_remedy() {
    site::run(&[], |site| {
        let _agents = [("a", 1), ("b", 2)].map(|(name, number)| {
            let machine = site.lab.machine(name);
            machine.add_link(&format!("nat{number}"), "10.0.2.15/24");
            site.cluster.add_node(name, "10.0.2.15", &json!({"spec": {"podCIDRs": ipv4(number)}}));
            Agent::start(&site.cluster, &machine, &[])
        });
        for name in ["a", "b"] {
            for words in ["10.0.2.15", "agent.iface"] {
                site.wait_for_connected_message(name, "False/SharedAddress", words);
            }
        }
        site.configure(&json!({"agent": {"iface": UPLINK}}));
        for name in ["a", "b"] {
            site.wait_for_connected(name, CONNECTED);
        }
    });
}

#[test]
fn a_peer_without_a_probing_agent_is_no_outage() {
    site::run(&[], |site| {
        let _agent = site.node("a", &dual_stack(1));
        for (name, number) in [("flannel", 2), ("older", 3)] {
            let node = FlannelNode::new(&site, name, &dual_stack(number));
            node.start_by_hand();
            node.route_by_hand("a");
        }
        let up = json!({"type": "NetworkUnavailable", "status": "False", "reason": "MoorlineIsUp"});
        let conditions = json!([{"type": "Ready", "status": "True"}, up]);
        site.cluster.patch("/api/v1/nodes/older/status", &json!({"status": {"conditions": conditions}}));
        site.wait_for_connected("older", "True/ReachedByPeers");
        assert_never_blamed(&site, "a");
        assert!(
            !site.cluster.get(&format!("{API}/subnetleases/flannel")).to_string().contains(r#""type":"Connected""#)
        );
    });
}

#[test]
fn a_normal_start_logs_no_error() {
    site::run(&[], |mut site| {
        site.operator.process.stop();
        let machine = site.lab.machine("a");
        let kubeconfig = site.cluster.account_kubeconfig("moorline-agent");
        let agent = Agent::launch(&machine, Disk::of(&site.cluster, &machine), &kubeconfig, &[]);
        agent.process.wait_for_log("there is no Node a");
        site.cluster.add_node("a", &machine.ipv4.to_string(), &json!({"spec": {"podCIDRs": ipv4(1)}}));
        site.operator.relaunch();
        agent.wait_until_ready();
        assert!(!agent.process.log().contains("ERROR"), "{}", agent.process.log());
    });
}
