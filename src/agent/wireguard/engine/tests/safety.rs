//! What a node must not be able to do to another.

use std::net::SocketAddr;

use super::network::{Network, PORT, Site::*, key, packet, subnet};
use crate::agent::{
    desired::Peer,
    wireguard::{
        datagram::{PROBE_HEADER, forward_header},
        tunnel::padded,
    },
};

const STRANGER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 66)), 666);

#[test]
fn a_peer_may_send_only_from_its_subnet_to_this_nodes() {
    let mut network = Network::new(&[Public, Public, Public], false);
    network.longest_pause(0, 1, 100, 1);
    network.wait(1.0);
    network.nodes[1].engine.output.delivered.clear();
    let packets = [packet(2, 1, 100), packet(0, 2, 100), packet(0, 1, 99)];
    network.nodes[0].engine.send_or_hold(key(1).public.id(), packets.iter().map(|packet| padded(packet, 1404)));
    network.wait(1.0);
    assert_eq!(network.nodes[1].engine.output.delivered, [packet(0, 1, 99)]);
}

#[test]
fn a_removed_or_replaced_key_stops_working_at_once() {
    for successor in [None, Some(Peer::sample_wireguard(key(9).public, &subnet(0), "198.51.0.1"))] {
        let mut network = Network::new(&[Public, Public], true);
        network.longest_pause(0, 1, 100, 1);
        network.nodes[1].engine.set_peer(&"0".into(), successor.as_ref());
        assert_eq!(network.longest_pause(0, 1, 100, 10), 10.0);
    }
}

#[test]
fn a_stranger_gets_nothing_relayed_even_with_a_replayed_ping() {
    let mut network = Network::new(&[Public, Cone(1), Cone(2)], false);
    network.wait(40.0);
    let client = &mut network.nodes[1].engine;
    let (relay, via) = (key(0).public.id(), super::super::Via::Direct(([198, 51, 0, 1], PORT).into()));
    let ping =
        client.contacts.get_mut(&relay).unwrap().paths.check(via, network.now + std::time::Duration::from_secs(1));
    client.send_pings(relay, ping);
    let (_, captured) = client.output.udp.pop().unwrap();
    let forward = [&forward_header(key(2).public.id())[..], b"payload"].concat();

    let relay = &mut network.nodes[0].engine;
    relay.output.udp.clear();
    relay.receive_udp(STRANGER, None, &forward);
    assert_eq!(relay.output.udp, [], "a stranger gets no answer");
    relay.receive_udp(STRANGER, None, &captured);
    relay.receive_udp(STRANGER, None, &forward);
    assert!(relay.output.udp.drain(..).all(|(to, _)| to == STRANGER));
    relay.receive_udp("203.0.0.1:51820".parse().unwrap(), None, &forward);
    assert!(matches!(&relay.output.udp[..], [(_, datagram)] if datagram.ends_with(b"payload")));
}

#[test]
fn nothing_is_sent_to_an_address_that_is_no_nodes() {
    for address in ["10.100.0.9", "10.100.1.9", "127.0.0.1", "224.0.0.1", "169.254.169.254"] {
        let mut network = Network::new(&[Public], false);
        network.nodes[0]
            .engine
            .set_peer(&"1".into(), Some(&Peer::sample_wireguard(key(1).public, &subnet(1), address)));
        network.send(0, &packet(0, 1, 100));
        network.wait(3.0);
        assert!(network.nodes[0].sent.is_empty(), "{address}");
    }
}

#[test]
fn damaged_datagrams_change_nothing() {
    let (mut network, mut random) =
        (Network::new(&[Public, Cone(1), Symmetric(2)], false), fastrand::Rng::with_seed(2));
    for _ in 0..150 {
        network.send(1, &packet(1, 2, 1404));
        for (from, to) in [(1, 0), (0, 2), (2, 0)] {
            for (_, mut datagram) in network.nodes[from].engine.output.udp.clone() {
                let position = random.usize(..datagram.len().min(40));
                datagram[position] ^= random.u8(1..);
                datagram.truncate(random.usize(..datagram.len() * 2));
                network.nodes[to].engine.receive_udp(STRANGER, None, &datagram);
            }
        }
        network.wait(0.02);
    }
    assert!(network.longest_pause(1, 2, 1404, 2) <= 0.2);
}

#[test]
fn a_flood_from_strangers_does_not_stop_a_peers_handshake() {
    let mut network = Network::new(&[Public, Cone(1), Cone(2)], false);
    network.nodes[2].is_up = false;
    network.wait(1.0);
    network.nodes[0].engine.contacts.remove(&key(2).public.id());
    network.wait(0.2);
    let junk = [&PROBE_HEADER[..], &key(2).public.id().0, &[0; 60]].concat();
    network.send(1, &packet(1, 0, 100));
    (0..500).for_each(|_| network.nodes[0].engine.receive_udp(STRANGER, None, &junk));
    network.wait(0.1);
    assert_eq!(network.nodes[0].engine.output.delivered, [packet(1, 0, 100)]);
}

#[test]
fn packets_for_unreachable_nodes_take_bounded_memory() {
    let mut network = Network::new(&[Public; 50], false);
    for to in 1..50 {
        network.nodes[to].is_up = false;
        (0..100).for_each(|_| network.send(0, &packet(0, to, 1000)));
    }
    let waiting = |network: &Network| -> usize {
        network.nodes[0]
            .engine
            .contacts
            .values()
            .flat_map(|contact| &contact.tunnel)
            .map(|tunnel| tunnel.waiting_packets())
            .sum()
    };
    assert!((1024..1100).contains(&waiting(&network)));
    network.wait(11.0);
    assert_eq!(waiting(&network), 0);
}
