use std::{sync::Arc, time::Duration};

use super::world::{World, nets};
use crate::{
    api::PoolUsage,
    controller::conditions,
    subnet::views::{Claim, ServiceCidr, ServiceCidrSpec},
    wellknown::flannel,
};

fn announce(world: &mut World, name: &str, pairs: &[(&str, &str)]) {
    let base = [(flannel::SUBNET_MANAGER, "true"), (flannel::BACKEND_TYPE, "vxlan")];
    let pairs = base.iter().chain(pairs).map(|(key, value)| ((*key).into(), (*value).into()));
    world.edit_node(name, |node| node.annotations = pairs.collect());
    world.settle();
}

#[test]
fn pools_are_tried_by_priority_then_name() {
    let mut world = World::default();
    world.add_pool("c", "{cidrs: [10.3.0.0/24], priority: 1}");
    world.add_pool("b", "{cidrs: [10.2.0.0/24]}");
    world.add_pool("a", "{cidrs: [10.1.0.0/24]}");
    world.add_pool("off", "{cidrs: [10.4.0.0/24], priority: 9, disabled: true}");
    world.add_pool("other", "{cidrs: [10.5.0.0/24], priority: 9, nodeSelector: {matchLabels: {a: b}}}");
    world.add_pool("overlapping", "{cidrs: [10.1.0.0/16], priority: 9}");
    let leases = ["1", "2", "3", "4"].map(|name| {
        world.join(name, "");
        world.lease(name)
    });
    assert_eq!(leases, ["Held 10.3.0.0/24", "Held 10.1.0.0/24", "Held 10.2.0.0/24", "PoolExhausted"]);
}

#[test]
fn a_pool_with_no_usable_subnet_and_its_waiting_lease_say_why() {
    let advice = |spec: &str| {
        let mut world = World::with_pool(spec);
        ["a", "b"].iter().for_each(|name| world.join(name, ""));
        assert_eq!(world.lease("b"), "PoolExhausted");
        let pool = world.pool("pool").conditions;
        [conditions::find(&pool, "Exhausted"), conditions::find(&world.leases["b"].status.conditions, "Ready")]
            .map(|condition| ["spec.exclude", "delete unused"].map(|words| condition.unwrap().message.contains(words)))
    };
    assert_eq!(advice("{cidrs: [10.0.0.0/24]}"), [[false, true]; 2]);
    assert_eq!(advice("{cidrs: [10.0.0.0/16], exclude: [10.0.0.0/8]}"), [[true, false]; 2]);
    assert_eq!(advice("{cidrs: [10.0.0.0/16, 'fd00::/60'], exclude: ['fd00::/8']}"), [[true, false]; 2]);
}

#[test]
fn a_dual_stack_node_gets_both_families_or_neither() {
    let mut world = World::with_pool("cidrs: ['fd00::/64', 10.0.0.0/16]");
    world.join("a", "");
    assert_eq!(world.lease("a"), "Held 10.0.0.0/24 fd00::/64");
    world.join("b", "");
    assert_eq!((world.lease("b").as_str(), world.claims.len()), ("PoolExhausted", 2));
}

#[test]
fn blocked_ranges_are_not_capacity() {
    let mut world = World::with_pool("{cidrs: [10.0.0.0/21, 10.0.4.0/22], exclude: [10.0.0.128/25]}");
    let services = Arc::new(ServiceCidr { spec: ServiceCidrSpec { cidrs: vec!["10.0.2.0/23".parse().unwrap()] } });
    world.index.set_service_cidr(&"kubernetes".into(), None, Some(&services));
    world.join("a", "");
    world.edit_node("a", |node| node.external_ips = vec![[10, 0, 1, 7].into()]);
    assert_eq!(world.lease("a"), "Held 10.0.4.0/24");
    assert_eq!(world.pool("pool").ipv4, Some(PoolUsage { capacity: 4, allocated: 1 }));
}

#[test]
fn a_huge_pool_is_counted_without_being_listed() {
    for (mask, capacity) in [(64, 1 << 32), (126, 1 << 53)] {
        let mut world = World::with_pool(&format!("{{cidrs: ['fd00::/32'], nodeMaskSize: {{ipv6: {mask}}}}}"));
        world.join("a", "");
        assert_eq!(world.pool("pool").ipv6, Some(PoolUsage { capacity, allocated: 1 }));
    }
}

#[test]
fn the_holder_beats_an_older_node_even_without_its_claim() {
    let mut world = World::default();
    world.join("older", "");
    world.join("holder", "10.0.0.0/24");
    world.settle();
    world.edit_node("older", |node| node.pod_cidrs = nets("10.0.0.0/24"));
    assert_eq!(world.lease("older"), "Conflict 10.0.0.0/24");
    world.set_lease("holder", None);
    world.set_claim(nets("10.0.0.0/24")[0], None);
    assert_eq!([world.lease("holder"), world.lease("older")], ["Held 10.0.0.0/24", "Conflict 10.0.0.0/24"]);
    world.set_node("holder", None);
    assert_eq!(world.lease("older"), "Held 10.0.0.0/24");
}

#[test]
fn an_oversized_pod_cidr_does_not_exhaust_a_pool() {
    let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
    world.join("first", "");
    world.settle();
    world.join("greedy", "10.0.0.0/8");
    world.join("by-hand", "10.9.0.0/24");
    world.join("later", "");
    let leases = ["greedy", "by-hand", "later"].map(|name| world.lease(name));
    assert_eq!(leases, ["Conflict 10.0.0.0/8", "Held 10.9.0.0/24", "Held 10.0.1.0/24"]);
}

#[test]
fn a_claim_yields_to_another_allocator() {
    let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
    world.join("ours", "");
    world.work(2);
    assert_eq!(world.claims.keys().copied().collect::<Vec<_>>(), nets("10.0.0.0/24"));
    world.join("theirs", "10.0.0.0/24");
    assert_eq!([world.lease("ours"), world.lease("theirs")], ["Held 10.0.1.0/24", "Held 10.0.0.0/24"]);
}

#[test]
fn subnets_that_capture_other_traffic_are_out_of_range() {
    for (subnet, cluster_cidrs, reason) in [
        ("192.0.2.0/24", "", "OutOfRange"),
        ("0.0.0.0/0", "", "OutOfRange"),
        ("ff02::/64", "", "OutOfRange"),
        ("169.254.169.0/24", "", "OutOfRange"),
        ("198.51.100.0/24", "", "Held"),
        ("198.51.100.0/24", "172.16.0.0/12", "OutOfRange"),
        ("172.16.1.0/24", "172.16.0.0/12", "Held"),
        ("10.0.1.0/24", "172.16.0.0/12", "Held"),
    ] {
        let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
        world.settings.network.cluster_cidrs = nets(cluster_cidrs).into_iter().map(Into::into).collect();
        world.join("a", subnet);
        assert_eq!(world.lease("a"), format!("{reason} {subnet}"));
        assert_eq!(world.claims.len(), usize::from(reason == "Held"));
    }
}

#[test]
fn a_subnet_is_kept_exactly_for_release_after() {
    let mut world = World::with_pool("{cidrs: [10.0.0.0/23], releaseAfter: 1h}");
    for name in ["returns", "stays-away"] {
        world.join(name, "");
        world.settle();
        world.set_node(name, None);
        // As the garbage collector does.
        world.edit_lease(name, |lease| lease.meta.deleting = true);
    }
    world.join("new", "");
    assert_eq!([world.lease("stays-away"), world.lease("new")], ["NodeMissing 10.0.1.0/24", "PoolExhausted"]);

    world.now += Duration::from_secs(3599);
    world.restart();
    world.join("returns", "");
    assert_eq!([world.lease("returns"), world.lease("new")], ["Held 10.0.0.0/24", "PoolExhausted"]);
    world.now += Duration::from_secs(2);
    world.enqueue_all();
    assert_eq!([world.lease("stays-away"), world.lease("new")], ["gone", "Held 10.0.1.0/24"]);
}

#[test]
fn a_copied_tunnel_mac_is_a_conflict_for_the_copier() {
    let mut world = World::default();
    world.join("older", "10.0.0.0/24");
    world.join("holder", "10.0.1.0/24");
    announce(&mut world, "holder", &[(flannel::BACKEND_DATA, r#"{"VNI":1,"VtepMAC":"02:00:00:00:00:aa"}"#)]);
    announce(&mut world, "older", &[(flannel::BACKEND_DATA, r#"{"VtepMAC":"02:00:00:00:00:AA"}"#)]);
    assert_eq!([world.lease("holder"), world.lease("older")], ["Held 10.0.1.0/24", "Conflict 10.0.0.0/24"]);
    announce(&mut world, "holder", &[(flannel::BACKEND_DATA, r#"{"VtepMAC":"02:00:00:00:00:bb"}"#)]);
    assert_eq!(world.lease("older"), "Held 10.0.0.0/24");
}

#[test]
fn annotations_decide_the_announced_condition() {
    let good = (flannel::BACKEND_DATA, r#"{"VtepMAC":"02:00:00:00:00:aa"}"#);
    let (host_gw, long) = ((flannel::BACKEND_TYPE, "host-gw"), "x".repeat(1025));
    for (pairs, reason, public_ip) in [
        (vec![good, (flannel::PUBLIC_IP, " 203.0.113.9\n")], "Announced", "203.0.113.9"),
        (vec![host_gw, (flannel::BACKEND_DATA, "null"), (flannel::PUBLIC_IP, "0.0.0.0")], "Announced", "192.0.2.1"),
        (vec![good, (flannel::SUBNET_MANAGER, "false")], "NoAgent", "192.0.2.1"),
        (vec![good, (flannel::PUBLIC_IP, "2001:db8::1")], "BadAnnouncement", "192.0.2.1"),
        (vec![(flannel::BACKEND_DATA, "{")], "BadAnnouncement", "192.0.2.1"),
        (vec![host_gw, (flannel::BACKEND_DATA, &long)], "BadAnnouncement", "192.0.2.1"),
        (vec![], "BadAnnouncement", "192.0.2.1"),
    ] {
        let mut world = World::default();
        world.join("a", "10.0.0.0/24");
        announce(&mut world, "a", &pairs);
        let status = &world.leases["a"].status;
        assert_eq!(conditions::find(&status.conditions, "Announced").unwrap().reason, reason, "{pairs:?}");
        assert_eq!(status.public_ip, public_ip.parse().ok());
    }
}

#[test]
fn a_foreign_lease_with_a_claim_s_name_is_respected() {
    let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
    let subnet = nets("10.0.0.0/24")[0];
    let stranger = Claim {
        subnet,
        meta: Default::default(),
        holder: "a".into(),
        renewed: None,
        renewal_stored: None,
        agent_stopped: false,
        acquired: None,
    };
    world.set_claim(subnet, Some(stranger.clone()));
    world.join("a", "");
    assert_eq!(world.lease("a"), "Held 10.0.1.0/24");
    world.set_node("a", None);
    world.settle();
    assert_eq!(world.claims.values().map(|claim| &**claim).collect::<Vec<_>>(), [&stranger]);
}

#[test]
fn an_address_in_a_held_subnet_affects_only_its_reporter() {
    let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
    world.join("holder", "");
    world.settle();
    world.join("shop", "");
    world.edit_node("shop", |node| node.internal_ips = vec![[10, 0, 0, 50].into()]);
    assert_eq!([world.lease("holder"), world.lease("shop")], ["Held 10.0.0.0/24", "OutOfRange 10.0.1.0/24"]);
    world.set_node("holder", None);
    assert_eq!(world.lease("shop"), "Held 10.0.1.0/24");
    world.edit_node("shop", |node| node.internal_ips = vec![[10, 0, 1, 1].into()]);
    assert_eq!(world.lease("shop"), "OutOfRange 10.0.1.0/24");
}

#[test]
fn excluding_an_overlap_unblocks_the_newer_pool() {
    let mut world = World::with_pool("{cidrs: [10.0.0.0/16], disabled: true}");
    world.add_pool("younger", "cidrs: [10.1.0.0/16]");
    world.add_pool("pool", "{cidrs: [10.0.0.0/16, 10.1.0.0/16], disabled: true}");
    world.join("a", "");
    assert_eq!(world.lease("a"), "NoPool");
    world.add_pool("pool", "{cidrs: [10.0.0.0/16, 10.1.0.0/16], disabled: true, exclude: [10.1.0.0/16]}");
    assert_eq!(world.lease("a"), "Held 10.1.0.0/24");
    assert_eq!(world.leases["a"].status.pool.as_deref(), Some("younger"));
}

#[test]
fn a_reservation_that_is_given_up_goes_to_a_waiting_node() {
    let mut world = World::with_pool(
        "{cidrs: [10.0.0.0/24], nodeSelector: {matchExpressions: [{key: out, operator: DoesNotExist}]}}",
    );
    world.refuses_claims_of = "a";
    world.join("a", "");
    world.settle();
    world.join("b", "");
    assert_eq!(world.lease("b"), "PoolExhausted");
    world.edit_node("a", |node| drop(node.labels.insert("out".into(), String::new())));
    assert_eq!(world.lease("b"), "Held 10.0.0.0/24");
}

#[test]
fn a_node_may_list_addresses_of_its_own_pod_network() {
    for (internal, external, reason) in [
        ("192.0.2.1", "10.0.0.1", "Held"),
        ("192.0.2.1 10.0.0.0 10.0.0.57 fd00::1", "", "Held"),
        ("10.0.0.1 192.0.2.1", "", "Held"),
        ("10.0.0.57", "203.0.113.1", "OutOfRange"),
    ] {
        let addresses = |text: &str| text.split_whitespace().map(|address| address.parse().unwrap()).collect();
        let mut world = World::default();
        world.join("a", "10.0.0.0/24 fd00::/64");
        world
            .edit_node("a", |node| (node.internal_ips, node.external_ips) = (addresses(internal), addresses(external)));
        assert_eq!(world.lease("a"), format!("{reason} 10.0.0.0/24 fd00::/64"), "{internal} {external}");
        let status = &world.leases["a"].status;
        assert_eq!((status.public_ip.filter(|address| address.is_private()), status.public_ipv6), (None, None));
    }
}

#[test]
fn a_deleted_pool_s_nodes_keep_subnets_outside_cluster_cidrs() {
    let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
    world.settings.network.cluster_cidrs = vec!["172.16.0.0/12".parse().unwrap()];
    world.join("a", "");
    world.settle();
    world.remove_pool("pool");
    assert_eq!(world.lease("a"), "Held 10.0.0.0/24");
    world.restart();
    assert_eq!(world.lease("a"), "Held 10.0.0.0/24");
}

/// A new cluster with a pool, into which the claims of a dual-stack node `old` have been restored.
fn with_restored_claims(keeps_owner: bool) -> World {
    let pool = "cidrs: [10.0.0.0/16, 'fd00::/48']";
    let mut earlier = World::with_pool(pool);
    earlier.join("old", "");
    earlier.settle();
    let mut world = World::with_pool(pool);
    world.now += Duration::from_secs(3600);
    for claim in earlier.claims.values() {
        let mut claim = Claim::clone(claim);
        claim.meta.created = world.now;
        claim.meta.controller.take_if(|_| !keeps_owner);
        world.set_claim(claim.subnet, Some(claim));
    }
    world
}

#[test]
fn restored_claims_keep_their_subnets_for_their_node() {
    for (keeps_owner, pod_cidrs) in [(true, ""), (false, ""), (true, "10.0.0.0/24 fd00::/64")] {
        let mut world = with_restored_claims(keeps_owner);
        world.join("new", "");
        assert_eq!(world.lease("new"), "Held 10.0.1.0/24 fd00:0:0:1::/64");
        world.join("old", pod_cidrs);
        assert_eq!(world.lease("old"), "Held 10.0.0.0/24 fd00::/64");
        world.set_node("old", None);
        assert_eq!((world.lease("old").as_str(), world.claims.len()), ("gone", 2));
    }
}

#[test]
fn a_restored_claim_yields_to_a_node_that_has_its_subnet() {
    let mut world = with_restored_claims(false);
    world.join("live", "10.0.0.0/24");
    assert_eq!((world.lease("live").as_str(), world.claims.len()), ("Held 10.0.0.0/24", 2));
}

#[test]
fn an_unused_restored_claim_is_deleted_after_the_grace() {
    let mut world = with_restored_claims(false);
    world.join("live", "10.0.0.0/24");
    world.settle();
    world.now += crate::k8s::cache::RESTORE_GRACE;
    world.enqueue_all();
    world.settle();
    assert_eq!(world.claims.len(), 1);
}
