use std::{sync::Arc, time::Duration};

use super::world::World;
use crate::{
    controller::conditions::{self, CONNECTED},
    subnet::views::Claim,
    wellknown::{
        agent_report::{AgentReport, ReportedFault},
        flannel,
    },
};

const HEALTHY: &str = "{reachesAny: true, watched: true}";
const TRUE: &str = "True/Connected";
const DOWN: &str = "False/AgentDown";
const UNREACHABLE: &str = "False/PeersUnreachable";

/// The nodes a, b and c, announced as flannel does it.
fn announced() -> World {
    let mut world = World::default();
    for (number, name) in ["a", "b", "c"].into_iter().enumerate() {
        world.join(name, &format!("10.0.{number}.0/24"));
        announce(&mut world, name, &format!("192.0.2.1{number}"));
    }
    world
}

fn announce(world: &mut World, name: &str, address: &str) {
    let pairs = [(flannel::SUBNET_MANAGER, "true"), (flannel::BACKEND_TYPE, "host-gw"), (flannel::PUBLIC_IP, address)];
    world.edit_node(name, |node| {
        (node.annotations, node.ready) =
            (pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect(), true);
    });
}

fn healthy() -> World {
    let mut world = announced();
    ["a", "b", "c"].into_iter().for_each(|name| report(&mut world, name, HEALTHY));
    assert_eq!(states(&mut world), [TRUE; 3]);
    advance(&mut world, 600);
    world
}

fn report(world: &mut World, name: &str, peers: &str) {
    let report = AgentReport { peers: Some(serde_yaml::from_str(peers).unwrap()), ..AgentReport::default() };
    world.edit_node(name, |node| node.agent_report = Some(Arc::new(report)));
    world.index.record_agent_write(&name.into(), world.now);
}

fn renew(world: &mut World, name: &str, agent_stopped: bool) {
    let claim = world.claims.values().find(|claim| claim.holder == name).unwrap();
    let claim = Claim { renewed: Some(world.now), agent_stopped, ..Claim::clone(claim) };
    world.set_claim(claim.subnet, Some(claim));
    world.index.record_agent_write(&name.into(), world.now);
}

fn advance(world: &mut World, seconds: u64) {
    world.settle();
    world.now += Duration::from_secs(seconds);
    world.enqueue_all();
}

/// The `Connected` conditions of a, b and c. Also checks that every affected node was queued.
fn states(world: &mut World) -> [String; 3] {
    world.settle();
    world.enqueue_all();
    assert_eq!(world.work(1), 0);
    ["a", "b", "c"].map(|name| match conditions::find(&world.leases[name].status.conditions, CONNECTED) {
        Some(found) => format!("{}/{}", found.status, found.reason),
        None => "absent".into(),
    })
}

fn asked_for_heartbeats(world: &mut World) -> Vec<&str> {
    world.settle();
    let asked = world.leases.iter().filter(|(_, lease)| lease.status.heartbeat_requested_since.is_some());
    asked.map(|(name, _)| &**name).collect()
}

#[test]
fn only_a_node_that_should_have_an_agent_misses_one() {
    let mut world = World::default();
    for (number, name) in ["a", "b", "c"].into_iter().enumerate() {
        world.join(name, &format!("10.0.{number}.0/24"));
    }
    assert_eq!(states(&mut world), ["absent"; 3]);
    world.settings.network.agent.enabled = true;
    world.settings.network.agent.tolerations.clear();
    world.edit_node("b", |node| drop(node.labels.insert("kubernetes.io/os".into(), "windows".into())));
    world.edit_node("c", |node| node.taints = serde_yaml::from_str("[{key: gpu, effect: NoSchedule}]").unwrap());
    world.enqueue_all();
    assert_eq!(states(&mut world), ["False/NoAgent", "absent", "absent"]);
}

#[test]
fn an_agent_that_seems_expired_after_a_clock_jump_is_asked_and_recovers() {
    let mut world = healthy();
    renew(&mut world, "a", false);
    let true_time = world.now;
    advance(&mut world, 40 * 86_400);
    assert_eq!(states(&mut world), ["False/AgentDown", TRUE, TRUE]);
    assert_eq!(asked_for_heartbeats(&mut world), ["a"]);
    world.now = true_time + Duration::from_secs(10);
    renew(&mut world, "a", false);
    assert_eq!(states(&mut world), [TRUE; 3]);
    assert_eq!(asked_for_heartbeats(&mut world), [""; 0]);
}

#[test]
fn an_agent_that_renews_does_not_expire_however_far_the_clocks_differ() {
    let mut world = healthy();
    let claim = world.claims.values().find(|claim| claim.holder == "a").unwrap();
    let claim = Claim { renewed: Some(world.now - Duration::from_secs(40 * 86_400)), ..Claim::clone(claim) };
    world.set_claim(claim.subnet, Some(claim));
    world.index.record_agent_write(&"a".into(), world.now);
    assert_eq!(states(&mut world), [TRUE; 3]);
}

#[test]
fn only_the_isolated_node_is_unconnected() {
    for (list, reason) in [("unreachable", UNREACHABLE), ("skipped", "False/PeersSkipped")] {
        let mut world = healthy();
        for name in ["a", "b"] {
            report(&mut world, name, &format!("{{reachesAny: true, watched: true, {list}: [{{name: c}}]}}"));
        }
        report(&mut world, "c", &format!("{list}: [{{name: a}}, {{name: b}}]"));
        advance(&mut world, 600);
        assert_eq!(states(&mut world), [TRUE, TRUE, reason]);
        assert_eq!(asked_for_heartbeats(&mut world), [""; 0]);
    }
}

#[test]
fn two_nodes_that_miss_each_other_are_both_unconnected() {
    let mut world = healthy();
    report(&mut world, "a", "{reachesAny: true, watched: true, unreachable: [{name: b}]}");
    assert_eq!(states(&mut world), [TRUE; 3]);
    report(&mut world, "b", "{reachesAny: true, watched: true, unreachable: [{name: a}]}");
    assert_eq!(states(&mut world), [UNREACHABLE, UNREACHABLE, TRUE]);
}

#[test]
fn an_agent_that_peers_miss_is_down_until_it_renews() {
    for complaint in ["kernelOnly: [c]", "unreachable: [{name: c}]"] {
        let mut world = healthy();
        report(&mut world, "a", &format!("{{reachesAny: true, watched: true, {complaint}}}"));
        assert_eq!(asked_for_heartbeats(&mut world), ["c"]);
        advance(&mut world, 15);
        assert_eq!(states(&mut world), [TRUE, TRUE, DOWN]);

        // Neither a new leader nor the end of the complaint is a sign of life.
        world.restart();
        report(&mut world, "a", HEALTHY);
        assert_eq!(states(&mut world), [TRUE, TRUE, DOWN]);
        renew(&mut world, "c", false);
        assert_eq!(states(&mut world), [TRUE; 3]);
        assert_eq!(asked_for_heartbeats(&mut world), [""; 0]);
    }
}

#[test]
fn an_agent_that_no_peer_probes_needs_heartbeats() {
    let mut world = healthy();
    report(&mut world, "a", "{}");
    for _ in 0..9 {
        advance(&mut world, 10);
        assert_eq!(states(&mut world), [TRUE; 3]);
        renew(&mut world, "a", false);
    }
    world.restart();
    advance(&mut world, 29);
    assert_eq!(states(&mut world), [TRUE; 3]);
    advance(&mut world, 1);
    assert_eq!(states(&mut world), [DOWN, TRUE, TRUE]);
}

#[test]
fn a_quick_restart_changes_no_lease_but_a_stop_does() {
    let mut world = healthy();
    renew(&mut world, "a", false);
    world.settle();
    for agent_stopped in [true, false, true] {
        renew(&mut world, "a", agent_stopped);
        world.now += Duration::from_secs(14);
        assert_eq!(world.work(1), 0);
    }
    advance(&mut world, 1);
    assert_eq!(states(&mut world), [DOWN, TRUE, TRUE]);
}

#[test]
fn a_fault_explains_a_node_that_is_not_ready() {
    let mut world = healthy();
    let fault = |reason: &str| Some(Box::new(ReportedFault { reason: reason.into(), message: String::new() }));
    world.edit_node("a", |node| node.ready = false);
    world.edit_node("b", |node| (node.ready, node.agent_fault) = (false, fault("NoUplink")));
    world.edit_node("c", |node| node.agent_fault = fault("MadeUp"));
    assert_eq!(states(&mut world), [DOWN, "False/NoUplink", "False/AgentFault"]);
}

#[test]
fn a_report_from_a_backup_proves_nothing() {
    let mut world = healthy();
    world.set_lease("a", None);
    assert_eq!(states(&mut world), ["Unknown/AwaitingAgent", TRUE, TRUE]);
    advance(&mut world, 15);
    assert_eq!(states(&mut world), [DOWN, TRUE, TRUE]);
}

#[test]
fn an_address_is_shared_only_between_ready_nodes() {
    let mut world = healthy();
    announce(&mut world, "b", "192.0.2.10");
    assert_eq!(states(&mut world), ["False/SharedAddress", "False/SharedAddress", TRUE]);
    world.edit_node("a", |node| node.ready = false);
    renew(&mut world, "b", false);
    assert_eq!(states(&mut world), [DOWN, TRUE, TRUE]);
}

#[test]
fn older_agents_and_flannel_show_what_peers_have_seen() {
    let mut world = announced();
    world.edit_node("b", |node| node.has_agent_condition = true);
    assert_eq!(states(&mut world), ["absent", "Unknown/NotProbed", "absent"]);
    report(&mut world, "a", "{reachesAny: true, kernelOnly: [b, c]}");
    assert_eq!(states(&mut world), [TRUE, "True/ReachedByPeers", "absent"]);
    report(&mut world, "a", "{reachesAny: true, kernelOnly: [b], unreachable: [{name: c}]}");
    assert_eq!(states(&mut world), [TRUE, "True/ReachedByPeers", UNREACHABLE]);
}
