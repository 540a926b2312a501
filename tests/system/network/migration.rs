//! Moving a node from flannel and back, and `moorline agent --cleanup`.

use std::path::PathBuf;

use support::{cluster::condition, process::Process, wait};

use super::{
    agent::{self, Agent, CAPABILITIES},
    flannel::FlannelNode,
    pod::Connection,
    site::{self, Site, device, dual_stack},
};
use crate::lab::{Machine, UPLINK, output_of};

fn clean_up(agent: &mut Agent, flags: &[&str]) {
    agent.process.stop();
    let mut command = agent::command(&agent.machine, &agent.disk, &agent.kubeconfig, CAPABILITIES);
    output_of(command.arg("--cleanup").args(flags)).unwrap();
}

/// Moves a node from flannel to Moorline and back, beside one of each, while its pod talks to theirs.
/// `start_flannel` gives flanneld's process, if it has one.
fn migrate_and_return(site: &Site, start_flannel: impl Fn(&FlannelNode) -> Option<Process>) {
    let moorline = site.node("moorline", &dual_stack(1));
    let [staying, moving] =
        [("staying", 2), ("moving", 3)].map(|(name, n)| FlannelNode::new(site, name, &dual_stack(n)));
    let (_flanneld, mut flanneld) = (start_flannel(&staying), start_flannel(&moving));
    let is_by_hand = flanneld.is_none();
    let route_by_hand = || {
        let routes = [(&staying, "moorline"), (&staying, "moving"), (&moving, "moorline"), (&moving, "staying")];
        if is_by_hand {
            routes.into_iter().for_each(|(node, peer)| node.route_by_hand(peer));
        }
    };
    route_by_hand();
    let (others, pod) = ([site.pod(&moorline), staying.pod()], moving.pod());
    for other in &others {
        pod.assert_reaches(other);
        other.assert_reaches(&pod);
    }
    let mut connection = Connection::open(&pod, &others[1], others[1].addresses[0]);
    let streams = others.each_ref().map(|other| [pod.stream_to(other), other.stream_to(&pod)]);
    let identity = || ["ifindex", "address"].map(|field| device(&moving.machine, "flannel.1")[field].take());
    let before = identity();

    flanneld.as_mut().map(Process::stop);
    let mut agent = Agent::start(&site.cluster, &moving.machine, &[]);
    site.wait_for_unavailable("moving", "False/MoorlineIsUp");
    agent.wait_for_peers(2, 0);
    assert_eq!(identity(), before);
    let newer = site.pod(&agent);
    assert!(newer.addresses.iter().all(|address| !pod.addresses.contains(address)), "an address was given twice");
    for other in [&pod, &others[0], &others[1]] {
        newer.assert_reaches(other);
    }

    agent.process.stop();
    flanneld = start_flannel(&moving);
    route_by_hand();
    clean_up(&mut agent, &["--for-flannel"]);
    assert!(!agent.disk.cni_list().exists() && !moving.machine.run("nft list tables").contains("moorline"));
    assert_eq!(identity(), before);
    moving.pod().assert_reaches(&others[0]);
    connection.assert_carries_bulk();
    for stream in streams.into_iter().flatten() {
        stream.assert_nothing_was_lost();
    }

    // A full cleanup leaves flannel nothing to take over, so traffic pauses until flannel has started.
    flanneld.as_mut().map(Process::stop);
    agent.relaunch();
    site.wait_for_unavailable("moving", "False/MoorlineIsUp");
    clean_up(&mut agent, &[]);
    assert!(device(&moving.machine, "flannel.1").is_null());
    let _flanneld = start_flannel(&moving);
    route_by_hand();
    for other in &others {
        pod.assert_reaches(other);
    }
    connection.assert_carries_bulk();
}

#[test]
fn a_simulated_flannel_node_migrates_in_place() {
    site::run(&[], |site| {
        migrate_and_return(&site, |node| {
            node.start_by_hand();
            None
        });
    });
}

#[test]
#[ignore = "it needs flanneld, which is not packaged; name the binary in FLANNELD"]
fn a_real_flannel_node_migrates_in_place() {
    let flanneld = PathBuf::from(std::env::var_os("FLANNELD").expect("FLANNELD must name a flanneld binary"));
    site::run(&[], |site| migrate_and_return(&site, |node| Some(node.start_real(&flanneld))));
}

fn everything_on(machine: &Machine) -> Vec<String> {
    let lines = [
        "ip -brief link",
        "ip -4 route",
        "ip -6 route",
        "ip neighbour show nud permanent",
        "iptables -S",
        "ip6tables -S",
    ];
    lines.map(|line| machine.run(line)).into()
}

#[test]
fn cleanup_removes_all_that_the_agent_added() {
    site::run(&["--direct-routing"], |site| {
        let _peer = site.node("peer", &dual_stack(1));
        let node = FlannelNode::new(&site, "a", &dual_stack(2));
        node.machine.run("ip route add 172.30.0.0/16 via 192.0.2.1");
        node.machine.run("iptables -A FORWARD -s 172.30.0.0/16 -j ACCEPT");
        let files = || {
            let listed = [&node.disk.cni_conf_dir, &node.disk.cni_bin_dir].map(|folder| folder.read_dir().unwrap());
            listed.into_iter().flatten().map(|file| file.unwrap().path()).collect::<std::collections::BTreeSet<_>>()
        };
        // The kernel marks a new link as up, and gives it its link-local route, only after a moment.
        wait::until("the uplink to come up", || {
            device(&node.machine, UPLINK)["operstate"] == "UP" && node.machine.run("ip -6 route").contains("fe80::/64")
        });
        let before = (everything_on(&node.machine), files());

        let mut agent = Agent::start(&site.cluster, &node.machine, &[]);
        agent.wait_for_peers(1, 0);
        site.wait_for_unavailable("a", "False/MoorlineIsUp");
        assert!(everything_on(&node.machine) != before.0 && files() != before.1);
        for _ in 0..2 {
            clean_up(&mut agent, &[]);
            assert_eq!((everything_on(&node.machine), files()), before);
        }
        assert!(!node.machine.run("nft list tables").contains("moorline"));
        assert!(!node.disk.subnet_file.exists() && node.disk.state_dir.read_dir().unwrap().count() == 0);
        let node = site.cluster.get("/api/v1/nodes/a");
        assert!(
            node["metadata"]["annotations"].is_null() && condition(&node, "NetworkUnavailable").is_null(),
            "{node}"
        );
        assert_eq!(condition(&node, "Ready")["status"], "True");
    });
}
