use std::sync::Arc;

use super::*;
use crate::{
    api::reasons::config::ConfigReason,
    install::EnabledComponents,
    k8s::view::Node,
    settings::Settings,
    wellknown::agent_report::{AgentReport, Interface},
};

const ALL: EnabledComponents = EnabledComponents { subnets: true, dns_port: Some(53), edge: true, hub_port: 443 };

fn settings(spec: &str) -> Settings {
    Settings::default().overlaid(&serde_yaml::from_str(spec).unwrap())
}

/// Two dual-stack nodes with an MTU of 1500: `a` on eth0 and `b` on enp1s0. Both have some unusable interfaces too.
fn two_nodes() -> ClusterFacts {
    let node = |name: &str, number: u8, uplink: &str| {
        let interface = |name: &str, addresses: String, mtu| Interface {
            name: name.into(),
            addresses: addresses.split(' ').map(|address| address.parse().unwrap()).collect(),
            mtu,
            uplink: name == uplink,
        };
        let interfaces = vec![
            interface(uplink, format!("192.0.2.{number} 2001:db8::{number}"), 1500),
            interface("docker0", "172.17.0.1 fd00:17::1".into(), 1500),
            interface("lan4", format!("192.168.0.{number}"), 1500),
            interface("narrow", format!("192.168.1.{number} fd00:1::{number}"), 1300),
        ];
        let subnets = [format!("10.80.{number}.0/24"), format!("fd00:80:0:{number}::/64")];
        Arc::new(Node {
            name: name.into(),
            pod_cidrs: subnets.iter().map(|subnet| subnet.parse().unwrap()).collect(),
            agent_report: Some(AgentReport { interfaces, ..AgentReport::default() }.into()),
            ..Node::default()
        })
    };
    ClusterFacts { nodes: vec![node("a", 1, "eth0"), node("b", 2, "enp1s0")], ..ClusterFacts::default() }
}

#[test]
fn only_a_setting_that_cuts_every_node_is_refused() {
    for (network, refusal) in [
        ("{mtu: 1349}", Some("need 1350 or more")),
        ("{mtu: 1350}", None),
        ("{mtu: 1300, backend: host-gw}", None),
        ("{agent: {iface: eth9}}", Some("a, for example, has [eth0, docker0,")),
        ("{agent: {iface: docker0}}", Some("172.17.0.1 on both a and b")),
        ("{agent: {iface: lan4}}", Some("lan4 has no IPv6 address")),
        ("{agent: {iface: narrow}}", Some("narrow has an MTU of 1300")),
        ("{agent: {iface: narrow}, backend: host-gw}", None),
        ("{agent: {ifaces: [lan4, eth0]}}", None),
        ("{vni: 9999}", None),
        ("{vni: 10000}", Some("need 9999 or less")),
        ("{agent: {iface: 'eth*'}}", Some("agent.iface matches no interface")),
        ("{agent: {iface: enp1s0}}", None),
        ("{agent: {iface: 192.0.2.2}}", None),
        ("{agent: {ifaces: ['wg*', 10.0.0.0/8]}}", Some("agent.ifaces matches no interface")),
        ("{agent: {ifaces: ['wg*', 192.0.2.0/24]}}", None),
        ("{clusterCIDRs: [10.81.0.0/16, 'fd00:80::/48']}", Some("10.80.1.0/24 of a")),
        ("{clusterCIDRs: [10.80.0.0/16]}", Some("fd00:80:0:1::/64 of a")),
        ("{clusterCIDRs: [10.80.2.0/24, 'fd00:80::/48']}", None),
    ] {
        let (requested, previous) = (settings(&format!("network: {network}")).network, Settings::default().network);
        let mut effective = requested.clone();
        let ready = prevent_outage(&mut effective, &previous, &two_nodes());
        assert_eq!(effective, if refusal.is_some() { previous } else { requested }, "{network}");
        assert_eq!(ready.as_ref().map(|ready| ready.reason), refusal.map(|_| ConfigReason::WouldCutNodes), "{network}");
        assert!(ready.iter().zip(refusal).all(|(ready, text)| ready.message.contains(text)), "{ready:?}");
    }
}

#[test]
fn a_truncated_report_does_not_hide_a_typo() {
    let mut facts = two_nodes();
    let report = AgentReport { truncated: true, ..AgentReport::default() };
    facts.nodes.insert(0, Arc::new(Node { agent_report: Some(report.into()), ..Node::default() }));
    let mut network = settings("network: {agent: {iface: eth9}}").network;
    assert_eq!(
        prevent_outage(&mut network, &Settings::default().network, &facts).unwrap().reason,
        ConfigReason::WouldCutNodes
    );
}

#[test]
fn a_refusal_lets_the_other_settings_through() {
    let mut network = settings("network: {mtu: 1300, masquerade: false}").network;
    prevent_outage(&mut network, &settings("network: {mtu: 1400}").network, &two_nodes());
    assert_eq!(network, settings("network: {mtu: 1400, masquerade: false}").network);
}

#[test]
fn a_setting_that_a_new_pool_breaks_is_reported() {
    let mut network = settings("network: {mtu: 1300}").network;
    let (previous, mut facts) = (network.clone(), ClusterFacts::default());
    assert_eq!(prevent_outage(&mut network, &previous, &facts), None);
    facts.pool_ranges.push("fd00:80::/48".parse().unwrap());
    assert_eq!(prevent_outage(&mut network, &previous, &facts).unwrap().reason, ConfigReason::CannotWork);
    assert_eq!(network, previous);
}

#[test]
fn a_setting_that_changes_nothing_is_named() {
    let dns_only = EnabledComponents { subnets: false, edge: false, ..ALL };
    for (spec, components, named) in [
        ("network: {mtu: 9000}", ALL, Some("none has more than 1500")),
        ("network: {mtu: 1500}", ALL, None),
        ("network: {backend: host-gw, vni: 7}", ALL, Some("network.vni")),
        ("network: {backend: host-gw, vni: 1, directRouting: false}", ALL, None),
        ("network: {backend: host-gw, directRouting: true}", ALL, Some("directRouting")),
        ("network: {masquerade: false, nonMasqueradeCIDRs: [10.0.0.0/8]}", ALL, Some("nonMasqueradeCIDRs")),
        ("network: {agent: {iface: eth0, ifaces: [eth1]}}", ALL, Some("agent.ifaces")),
        ("network: {agent: {ifaces: [eth0]}}", ALL, None),
        ("network: {agent: {cniBinDir: /bin}}", ALL, Some("agent.enabled is false")),
        ("network: {agent: {cniBinDir: /bin, enabled: true}}", ALL, None),
        ("network: {vni: 7}", dns_only, Some("without subnet")),
        ("edge: {serviceType: NodePort}", dns_only, Some("without edge")),
        ("dns: {zone: example.com}", dns_only, None),
        ("dns: {zone: example.com}", EnabledComponents { dns_port: None, ..ALL }, Some("without dns")),
    ] {
        let message = find_ineffective(&settings(spec), &Settings::default(), components, &two_nodes());
        assert_eq!(message.is_some(), named.is_some(), "{spec}: {message:?}");
        assert!(message.iter().zip(named).all(|(message, text)| message.contains(text)), "{message:?}");
    }
}
