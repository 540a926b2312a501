use ipnet::IpNet;
use proptest::{prelude::*, test_runner::RngSeed};

use super::world::World;
use crate::{
    api::reasons::subnet::LeaseReason,
    controller::conditions::{self, READY},
    k8s::view::Node,
    subnet::{
        allocator::ranges::{RangeIndex, overlap},
        announcement::Announcement,
    },
    wellknown::flannel,
};

#[derive(Clone, Debug)]
enum Act {
    Join(u8),
    JoinWith(u8, IpNet),
    Leave(u8),
    Pin(u8, IpNet),
    DeleteLease(u8),
    DeleteClaim(IpNet),
    DisownLease(u8),
    Work(usize),
    Restart,
}

fn subnet() -> impl Strategy<Value = IpNet> {
    (0..6_u8, prop_oneof![4 => Just(24), 1 => 22..27_u8])
        .prop_map(|(third, length)| IpNet::new([10, 0, third, 128].into(), length).unwrap().trunc())
}

fn act() -> impl Strategy<Value = Act> {
    let node = || 0..6_u8;
    prop_oneof![
        4 => node().prop_map(Act::Join),
        2 => (node(), subnet()).prop_map(|(node, subnet)| Act::JoinWith(node, subnet)),
        2 => node().prop_map(Act::Leave),
        1 => (node(), subnet()).prop_map(|(node, subnet)| Act::Pin(node, subnet)),
        1 => node().prop_map(Act::DeleteLease),
        1 => subnet().prop_map(Act::DeleteClaim),
        1 => node().prop_map(Act::DisownLease),
        6 => (1..12_usize).prop_map(Act::Work),
        1 => Just(Act::Restart),
    ]
}

fn annotation() -> impl Strategy<Value = String> {
    prop_oneof![
        4 => Just(String::new()),
        2 => Just("vxlan".to_owned()),
        2 => r#"\{"VtepMAC":"0[0-3](:[0-9a-fA-G]{2}){5}"\}"#,
        1 => "\\PC{0,20}",
        1 => "x{60,1100}",
    ]
}

fn perform(world: &mut World, act: &Act) {
    match *act {
        Act::Join(node) => world.join(&node.to_string(), ""),
        Act::JoinWith(node, subnet) => world.join(&node.to_string(), &subnet.to_string()),
        Act::Leave(node) => world.set_node(&node.to_string(), None),
        Act::Pin(node, subnet) => world.pin(&node.to_string(), &subnet.to_string()),
        Act::DeleteLease(node) => world.set_lease(&node.to_string(), None),
        Act::DeleteClaim(subnet) => world.set_claim(subnet, None),
        Act::DisownLease(node) if world.leases.contains_key(&*node.to_string()) => {
            world.edit_lease(&node.to_string(), |lease| lease.meta.controller = None);
        }
        Act::DisownLease(_) => {}
        Act::Work(writes) => drop(world.work(writes)),
        Act::Restart => world.restart(),
    }
}

fn any_overlap(subnets: &[IpNet]) -> bool {
    subnets.iter().enumerate().any(|(index, a)| subnets[..index].iter().any(|b| overlap(*a, *b)))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_subnet_is_held_twice_or_leaked(acts in prop::collection::vec(act(), 0..60)) {
        let mut world = World::default();
        world.add_pool("pool", "cidrs: [10.0.0.0/22, 'fd00::/61']");
        for act in &acts {
            perform(&mut world, act);
            prop_assert!(!any_overlap(&world.claims.keys().copied().collect::<Vec<_>>()));
        }
        world.settle();

        let ready = world.leases.values().filter(|lease| conditions::is_true(&lease.status.conditions, READY));
        for lease in ready {
            let name = &lease.meta.key.name;
            let subnets: Vec<_> = lease.status.subnets.iter().map(|subnet| subnet.net()).collect();
            prop_assert_eq!(&subnets, &world.nodes[name].pod_cidrs);
            prop_assert!(subnets.iter().all(|subnet| world.claims[subnet].holder == **name));
        }
        for claim in world.claims.values() {
            let entry = world.index.entry(&claim.holder).unwrap();
            prop_assert!(entry.owns(claim) && (entry.desired_subnets().contains(&claim.subnet) || entry.waiting_node().is_some()));
        }
        let usage = world.pool("pool");
        let is_full = conditions::is_true(&usage.conditions, "Exhausted");
        for (name, node) in &world.nodes {
            let entry = world.index.entry(name).unwrap();
            prop_assert!(entry.lease.is_some());
            prop_assert!(!node.pod_cidrs.is_empty() || is_full || entry.ready_reason() == Some(LeaseReason::Conflict), "{name} waits");
        }

        // Every affected node was queued, and the indexes are what a fresh start builds.
        world.enqueue_all();
        prop_assert_eq!(world.work(1), 0);
        world.restart();
        prop_assert_eq!(world.work(1), 0);
        prop_assert_eq!(world.pool("pool"), usage);
    }

    #[test]
    fn any_annotations_give_a_valid_status(values in prop::array::uniform5(annotation())) {
        let keys = [flannel::BACKEND_TYPE, flannel::BACKEND_DATA, flannel::BACKEND_V6_DATA, flannel::PUBLIC_IP, flannel::PUBLIC_IPV6];
        let pairs = keys.into_iter().zip(values).chain([(flannel::SUBNET_MANAGER, "true".into())]);
        let node = Node { annotations: pairs.map(|(key, value)| (key.into(), value)).collect(), ..Node::default() };
        let Announcement { backend, announced, .. } = Announcement::of(Some(&node));
        prop_assert_eq!(announced.is_true, backend.is_some());
        if let Some(backend) = backend {
            let data: Vec<_> = backend.data.iter().chain(&backend.data_v6).collect();
            prop_assert!(backend.type_.len() <= 63 && data.iter().all(|data| data.len() <= 1024));
            prop_assert!(backend.type_ != "vxlan" || data.iter().all(|data| flannel::vtep_mac(data).is_some()));
        }
    }

    #[test]
    fn the_index_finds_what_a_scan_finds(held in prop::collection::vec(subnet(), 0..12), asked in subnet()) {
        let mut ranges = RangeIndex::default();
        held.iter().enumerate().for_each(|(owner, range)| ranges.insert(*range, owner));
        let mut found: Vec<_> = ranges.overlapping(asked).map(|(_, owner)| *owner).collect();
        found.sort_unstable();
        prop_assert_eq!(found, (0..held.len()).filter(|owner| overlap(held[*owner], asked)).collect::<Vec<_>>());
    }
}
