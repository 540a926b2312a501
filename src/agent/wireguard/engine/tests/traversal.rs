//! Which path each pair of nodes ends up on, and how soon.

use super::network::{MTU, Network, Site::*, key, packet, subnet};
use crate::agent::desired::Peer;

#[test]
fn every_pair_connects_on_its_best_path() {
    let sites = [Public, Cone(1), Cone(1), Cone(2), Symmetric(3), Symmetric(4), NoUdp(5)];
    for from in 0..sites.len() {
        for to in (0..sites.len()).filter(|to| *to != from) {
            let expected = match (sites[from.min(to)], sites[from.max(to)]) {
                (one, other) if one == other => "lan",
                (_, NoUdp(_)) => "relayed hub",
                (Public, _) | (Cone(_), Cone(_)) => "direct",
                _ => "relayed 0",
            };
            let mut network = Network::new(&sites, true);
            network.wait(1.0);
            let pause = network.longest_pause(from, to, MTU, 3);
            assert!(pause <= 0.5, "{from} to {to}: {pause} s");
            assert_eq!(network.path(from, to), expected, "{from} to {to}");
        }
    }
}

#[test]
fn a_single_packet_waits_for_its_path() {
    let mut network = Network::new(&[Public, Symmetric(1), Symmetric(2)], false);
    network.send(1, &packet(1, 2, 100));
    network.wait(2.0);
    assert_eq!(network.nodes[2].engine.output.delivered, [packet(1, 2, 100)]);
}

#[test]
fn cone_nats_need_no_relay_once_they_have_met() {
    for (helper, has_hub) in [(Public, false), (NoUdp(9), true)] {
        let mut network = Network::new(&[helper, Cone(1), Cone(2)], has_hub);
        network.longest_pause(1, 2, 100, 3);
        (network.nodes[0].is_up, network.has_hub) = (false, false);
        network.wait(150.0);
        assert!(network.longest_pause(2, 1, MTU, 3) <= 0.2);
        assert_eq!(network.path(1, 2), "direct");
    }
}

#[test]
fn a_routers_new_address_is_followed() {
    for sites in [[Public, Cone(1), Cone(2)], [Public, Symmetric(1), Cone(2)]] {
        for (from, to) in [(1, 2), (2, 1), (0, 1), (1, 0)] {
            let mut network = Network::new(&sites, false);
            network.longest_pause(from, to, 100, 3);
            let before = network.path(from, to);
            network.generations.insert(1, 1);
            let pause = network.longest_pause(from, to, 100, 25);
            assert!(pause < 12.0, "{sites:?}, {from} to {to}: {pause} s");
            assert_eq!(network.path(from, to), before, "{sites:?}, {from} to {to}");
        }
    }
}

#[test]
fn traffic_leaves_a_dead_path_and_returns_to_it() {
    let mut network = Network::new(&[Public, Cone(1), Cone(2)], false);
    network.longest_pause(1, 2, 100, 3);
    network.blocked.insert((1, 2));
    assert!(network.longest_pause(1, 2, 100, 60) < 3.0);
    assert_eq!(network.path(1, 2), "relayed 0");
    network.blocked.clear();
    assert!(network.longest_pause(1, 2, 100, 17) <= 0.2);
    assert_eq!(network.path(1, 2), "direct");
}

#[test]
fn a_dead_relay_is_replaced_by_another_and_then_by_the_hub() {
    let mut network = Network::new(&[Public, Public, Symmetric(1), Symmetric(2)], true);
    network.longest_pause(2, 3, 100, 3);
    for _ in 0..2 {
        let relay: usize = network.path(2, 3).strip_prefix("relayed ").unwrap().parse().unwrap();
        network.nodes[relay].is_up = false;
        assert!(network.longest_pause(2, 3, 100, 10) < 3.0);
    }
    assert_eq!(network.path(2, 3), "relayed hub");
}

#[test]
fn a_restart_pauses_traffic_for_under_a_second() {
    let sites = [Public, Cone(1), Cone(1), Cone(2), Symmetric(3), NoUdp(4)];
    for (other, from, to) in
        (0..sites.len()).filter(|other| *other != 1).flat_map(|other| [(other, 1, other), (other, other, 1)])
    {
        for restarted in [1, other] {
            let mut network = Network::new(&sites, true);
            network.longest_pause(from, to, MTU, 3);
            network.restart(restarted);
            let pause = network.longest_pause(from, to, MTU, 3);
            assert!(pause < 1.0, "{from} to {to}, with a restart of {restarted}: {pause} s");
        }
    }
}

#[test]
fn the_only_public_node_finds_its_silent_peers_after_a_restart() {
    for (from, to) in [(0, 1), (1, 2)] {
        let mut network = Network::new(&[Public, Symmetric(1), Symmetric(2)], false);
        network.longest_pause(from, to, 100, 3);
        network.restart(0);
        let pause = network.longest_pause(from, to, 100, 5);
        assert!(pause < 1.5, "{from} to {to}: {pause} s");
    }
}

#[test]
fn large_packets_cross_a_path_that_is_or_becomes_narrow() {
    for site in [Cone(2), Symmetric(2)] {
        let mut network = Network::new(&[Public, Cone(1), site], false);
        network.largest_datagram = 1000;
        assert!(network.longest_pause(1, 2, MTU, 6) < 1.0);
        let splits = |network: &Network| {
            !network.nodes[1].engine.contacts[&key(2).public.id()].paths.current().unwrap().fits_largest
        };
        network.largest_datagram = 1472;
        assert!(network.longest_pause(1, 2, MTU, 7) <= 0.2 && !splits(&network));
        network.largest_datagram = 1200;
        assert!(network.longest_pause(1, 2, MTU, 12) < 9.0 && splits(&network));
    }
}

#[test]
fn a_lossy_network_keeps_its_direct_path() {
    let mut network = Network::new(&[Public, Cone(1), Cone(2)], true);
    network.loss = 15;
    network.longest_pause(1, 2, 100, 10);
    assert!(network.longest_pause(1, 2, 100, 60) < 1.0);
    network.loss = 0;
    network.longest_pause(1, 2, 100, 2);
    assert_eq!(network.path(1, 2), "direct");
}

#[test]
fn a_node_with_a_new_lan_address_is_found_without_the_cloud() {
    let mut network = Network::new(&[Cone(1), Cone(1)], false);
    network.nodes[0].address = [192, 168, 1, 77].into();
    network.restart(0);
    network.nodes[1].is_up = false;
    network.wait(10.0);
    network.restart(0);
    network.wait(40.0);
    network.nodes[1].is_up = true;
    network.wait(500.0);
    assert!(network.longest_pause(1, 0, 100, 2) < 0.5);
    assert_eq!(network.path(1, 0), "lan");
}

#[test]
fn a_node_that_is_reached_unasked_offers_to_relay() {
    let mut network = Network::new(&[Public, Cone(1), Cone(2)], true);
    network.longest_pause(1, 2, 100, 5);
    let offers: Vec<_> = network.nodes.iter().map(|node| node.engine.findings().is_reachable).collect();
    assert_eq!(offers, [true, false, false]);
}

#[test]
fn without_relaying_only_direct_paths_carry_traffic() {
    let mut network = Network::new(&[Public, Cone(1), Cone(2), Symmetric(3)], false);
    network.relay = false;
    (0..4).for_each(|node| network.configure(node));
    assert!(network.longest_pause(1, 2, 100, 4) < 1.0);
    assert_eq!(network.longest_pause(1, 3, 100, 4), 4.0);
    assert_eq!([network.path(1, 2), network.path(1, 3)], ["direct", "RelayDisabled"]);
}

#[test]
fn an_idle_node_among_5000_keeps_in_touch_with_few() {
    let mut network = Network::new(&[Public, Public, Cone(1), Cone(2)], false);
    for number in 4..5000_usize {
        let key = crate::wellknown::wireguard::PublicKey(std::array::from_fn(|at| (number >> (at % 2 * 8)) as u8));
        network.peers.insert(number.to_string().into(), Peer::sample_wireguard(key, &subnet(number), "192.168.1.99"));
    }
    network.configure(2);
    network.longest_pause(2, 3, 100, 2);
    network.wait(210.0);
    network.nodes[2].sent.clear();
    network.wait(100.0);
    let node = &network.nodes[2];
    assert_eq!(
        (node.sent.len(), node.engine.contacts.values().filter(|contact| contact.tunnel.is_some()).count()),
        (2, 0)
    );
    assert!(node.sent.values().sum::<usize>() < 2000, "{:?}", node.sent);
}
