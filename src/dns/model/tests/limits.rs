use super::*;
use crate::api::AdmittedSize;

fn limited(names: u32, values: u32) -> Inputs {
    let limits = DnsLimits {
        names: 2 * names,
        values: 2 * values,
        names_per_namespace: names,
        values_per_namespace: values,
        mebibytes_per_namespace: 1,
    };
    Inputs { limits: Some(limits), is_leader: true, ..Inputs::default() }
}

fn apply_as_leader(model: &mut Model, inputs: Inputs) {
    model.apply(Inputs { is_leader: true, ..inputs });
}

fn rejected(model: &Model) -> Vec<&str> {
    model.bindings.iter().filter(|(_, binding)| binding.rejection.is_some()).map(|(key, _)| &*key.name).collect()
}

fn in_namespace(namespace: &str, name: &str, spec: Json) -> Entry<CachedBinding> {
    let key = ObjectKey::new(namespace, name);
    (key.clone(), edited(binding(name, spec), |object| object.meta.key = key).1)
}

fn aged(number: u8, second: i64) -> Entry<view::Node> {
    edited(node(number, true, "a"), |node| node.created = Timestamp::from_second(second).unwrap())
}

#[test]
fn a_binding_is_measured_by_what_it_expands_to() {
    let ports = json!([{"name": "a", "port": 1, "nodePort": 30001}, {"name": "b", "port": 2, "nodePort": 30002}]);
    let service = json!({"spec": {"type": "NodePort", "ports": ports}});
    let long = format!("{0}.{0}.{0}.test", "x".repeat(60));
    for (names, source, expected) in [
        (vec!["a.test", "b.test"], json!({"targets": ["192.0.2.1", "192.0.2.2", "::1"]}), (2, 6)),
        (vec!["all.test", "{node}.test"], json!({"nodes": {}}), (4, 6)),
        (vec!["{node}.test"], json!({"service": {"name": "web"}}), (9, 9)),
        (vec!["web.consul"], json!({"service": {"name": "web"}}), (2, 6 * 16)),
        (vec![&long], json!({"targets": ["lb.test"]}), (2, 1)),
    ] {
        let model = model(Inputs {
            nodes: [node(1, true, "a"), node(2, true, "a"), node(3, false, "a")].into(),
            services: [(ObjectKey::new("shop", "web"), Some(view(&service)))].into(),
            providers: [provider("c", json!({"zones": ["consul"], "consul": {"address": "consul"}}))].into(),
            ..with_bindings([binding("a", json!({"names": names, "source": source}))])
        });
        let size = model.bindings.values().next().unwrap().size;
        assert_eq!((size.names, size.values), expected, "{names:?}");
    }
}

#[test]
fn each_limit_is_named_with_its_setting() {
    let (two_names, two_values) = (pointing(&["a.test", "b.test"], "10.0.0.1"), json!(["10.0.0.1", "10.0.0.2"]));
    let two_values = json!({"names": ["a.test"], "source": {"targets": two_values}});
    for (limits, spec, namespaces, expected) in [
        (limited(1, 9), &two_names, 1, "limit of 1 names"),
        (limited(1, 9), &two_names, 1, "limits.namesPerNamespace "),
        (limited(9, 1), &two_values, 1, "limits.valuesPerNamespace "),
        (limited(2, 9), &two_names, 3, "limits.names "),
        (limited(9, 2), &two_values, 3, "limits.values "),
    ] {
        let bindings = (0..namespaces).map(|n| in_namespace(&format!("n{n}"), "a", spec.clone())).collect();
        let model = model(Inputs { bindings, ..limits });
        let rejections: Vec<_> = model.bindings.values().filter_map(|binding| binding.rejection.as_ref()).collect();
        assert!(matches!(rejections[..], [only] if only.message.contains(expected)), "{rejections:?}");
    }
}

#[test]
fn a_rejected_binding_follows_only_its_admitted_nodes() {
    let spec = json!({"names": ["all.test", "{node}.test"], "source": {"nodes": {}}});
    let nodes = [aged(5, 1), aged(6, 1)].into();
    let mut model = model(Inputs { nodes, bindings: [binding("a", spec)].into(), ..limited(3, 99) });
    let published = records(&model);
    apply_as_leader(&mut model, with_nodes((1..=4).map(|number| aged(number, 2))));
    assert_eq!((records(&model), rejected(&model)), (published, vec!["a"]));

    apply_as_leader(&mut model, with_nodes([node(5, false, "a")]));
    assert_eq!(records(&model), ["all.test 10.0.0.6", "n6.test 10.0.0.6"]);
    apply_as_leader(&mut model, limited(7, 99));
    assert_eq!((records(&model).len(), rejected(&model).len()), (10, 0));
}

#[test]
fn a_binding_from_before_the_limits_is_admitted() {
    let published = |object: &mut CachedBinding| {
        (object.status.observed_generation, object.status.record_count) = (Some(0), 1);
    };
    let old = edited(binding("z", pointing(&["a.test", "b.test"], "10.0.0.1")), published);
    let new = binding("a", pointing(&["c.test"], "10.0.0.1"));
    let model = model(Inputs { bindings: [old, new].into(), ..limited(1, 1) });
    assert_eq!((records(&model).len(), rejected(&model)), (2, vec!["a"]));
}

#[test]
fn a_rejected_binding_keeps_the_addresses_of_its_newest_nodes() {
    let without_address = |number: u8| edited(aged(number, 0), |node| node.internal_ips.clear());
    let nodes = (1..=5).map(without_address).chain([aged(6, 1), aged(7, 1)]).collect();
    let spec = |names: &[&str]| json!({"names": names, "source": {"nodes": {}}, "maxAddresses": 3});
    let mut model = model(Inputs { nodes, bindings: [binding("a", spec(&["a.test"]))].into(), ..limited(1, 9) });
    apply_as_leader(&mut model, with_bindings([binding("a", spec(&["a.test", "b.test"]))]));
    assert_eq!(rejected(&model), ["a"]);
    assert_eq!(records(&model), ["a.test 10.0.0.6", "a.test 10.0.0.7"]);
}

#[test]
fn a_replica_that_chose_otherwise_follows_the_leader() {
    let [a, b] = ["a", "b"].map(|name| binding(name, pointing(&[&format!("{name}.test")], "10.0.0.1")));
    let mut model = model(Inputs { bindings: [a.clone(), b.clone()].into(), is_leader: false, ..limited(1, 9) });
    assert_eq!(records(&model), ["a.test 10.0.0.1"]);
    let rejection =
        [("Ready", crate::controller::conditions::ConditionUpdate::new_false(DnsReason::LimitExceeded, ""))];
    let a = edited(a, |object| {
        object.status.observed_generation = Some(0);
        object.status.conditions = crate::controller::conditions::build(&[], 0, Timestamp::UNIX_EPOCH, rejection);
    });
    let b = edited(b, |object| {
        object.status.observed_generation = Some(0);
        object.status.admitted = Some(AdmittedSize { names: 1, values: 1, ..AdmittedSize::default() });
    });
    model.apply(with_bindings([a, b]));
    assert_eq!(records(&model), ["b.test 10.0.0.1"]);
}

#[test]
fn a_large_binding_does_not_delay_another_namespace() {
    let mut model = model(with_nodes((1..=200).map(|number| node(number, true, "a"))));
    let names: Vec<_> = (0..100).map(|n| format!("{{node}}.{n}.test")).collect();
    let mut delta = model.ingest(with_bindings([binding("large", json!({"names": names, "source": {"nodes": {}}}))]));
    model.step(&mut delta);
    model.ingest(with_bindings([in_namespace("other", "small", pointing(&["small.test"], "10.0.0.1"))]));
    (0..2).for_each(|_| model.step(&mut delta));
    assert!(desired(&model, "small.test").is_some() && delta.changed.len() < 4 * step::STEP_NAMES);
    model.finish(&mut delta);
    assert_eq!(delta.changed.len(), 20_001);
}

#[test]
fn an_endpoint_slice_stub_withdraws_nothing() {
    use crate::dns::budget::Budgeted;
    let slice = json!({"metadata": {"labels": {"kubernetes.io/service-name": "web"}}, "endpoints": [{"addresses": ["10.9.0.1"]}]});
    let (key, whole) = (ObjectKey::new("shop", "web-1"), view::<EndpointSlice>(&slice));
    let mut model = model(Inputs {
        services: [(ObjectKey::new("shop", "web"), Some(view(&json!({"spec": {"clusterIP": "None"}}))))].into(),
        slices: [(key.clone(), Some(whole.clone()))].into(),
        ..with_bindings([binding("w", json!({"names": ["w.test"], "source": {"service": {"name": "web"}}}))])
    });
    let mut stub = EndpointSlice::clone(&whole);
    stub.make_stub();
    for (slice, expected) in [(Arc::new(stub), vec!["w"]), (whole, vec![])] {
        model.apply(Inputs { slices: [(key.clone(), Some(slice))].into(), ..Inputs::default() });
        assert_eq!((records(&model), rejected(&model)), (vec!["w.test 10.9.0.1".into()], expected));
    }
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn no_history_exceeds_the_limit_or_leaves_room_unused(
        changes in prop::collection::vec((any::<bool>(), 1..5_u8, 0..4_usize, any::<bool>()), 1..40),
    ) {
        let mut model = model(limited(6, 99));
        for (is_node, number, count, flag) in changes {
            let names: Vec<_> = (0..count).map(|n| format!("{}.{n}.{number}.test", if flag { "{node}" } else { "x" })).collect();
            let (key, object) = binding(&format!("b{number}"), json!({"names": names, "source": {"nodes": {}}}));
            let (node_key, node) = node(number, true, "a");
            let inputs = match is_node {
                true => with_nodes([(node_key, node.filter(|_| count > 0))]),
                false => with_bindings([(key, object.filter(|_| count > 0))]),
            };
            apply_as_leader(&mut model, inputs);
            prop_assert!(model.candidates.at_provider("(built-in)").count() <= 6);
        }
        apply_as_leader(&mut model, Inputs { now: Timestamp::from_second(60).unwrap(), ..Inputs::default() });
        let settled = rejected(&model).len();
        apply_as_leader(&mut model, limited(6, 100));
        prop_assert_eq!(rejected(&model).len(), settled, "a fresh look found room");
    }
}
