mod limits;
mod members;
mod neighbours;
mod restore;

use proptest::prelude::*;
use serde_json::{Value as Json, json};

use super::*;
use crate::{
    api::reasons::dns::DnsReason,
    dns::testing::{Entry, binding, edited, node, pointing, provider, seeded, view},
};

fn model(mut inputs: Inputs) -> Model {
    let mut model = Model::default();
    inputs.default_zone = Some("test".into());
    model.apply(inputs);
    model
}

fn with_bindings(bindings: impl IntoIterator<Item = Entry<CachedBinding>>) -> Inputs {
    Inputs { bindings: bindings.into_iter().collect(), ..Inputs::default() }
}

fn with_nodes(nodes: impl IntoIterator<Item = Entry<view::Node>>) -> Inputs {
    Inputs { nodes: nodes.into_iter().collect(), ..Inputs::default() }
}

/// Every desired value, as `provider name value`.
fn records(model: &Model) -> Vec<String> {
    let mut lines = Vec::new();
    for provider in model.providers.iter() {
        for (name, candidates) in model.candidates.at_provider(&provider.name) {
            let values = candidates.desired.iter().flat_map(|desired| &desired.records.values);
            lines.extend(values.map(|value| format!("{} {name} {value}", provider.name).replace("(built-in) ", "")));
        }
    }
    lines.sort();
    lines
}

fn reasons(model: &Model) -> Vec<DnsReason> {
    model.bindings.values().flat_map(Binding::problems).map(|(_, error)| error.reason).collect()
}

#[test]
fn each_type_of_service_gives_its_own_records() {
    let ports = json!([{"name": "http", "port": 80, "nodePort": 30080}]);
    let balanced =
        |ingress: Json| json!({"spec": {"type": "LoadBalancer"}, "status": {"loadBalancer": {"ingress": ingress}}});
    let srv = "_http._tcp.w.test 0 50 30080 w.test";
    for (service, expected) in [
        (json!({"spec": {"type": "NodePort", "ports": ports}}), vec![srv, "w.test 10.0.0.1", "w.test 10.0.0.2"]),
        (
            json!({"spec": {"type": "NodePort", "externalTrafficPolicy": "Local", "ports": ports}}),
            vec![srv, "w.test 10.0.0.2"],
        ),
        (json!({"spec": {"clusterIP": "None"}}), vec!["w.test 10.9.0.2"]),
        (json!({"spec": {"clusterIPs": ["10.96.0.9", "fd00::9"]}}), vec!["w.test 10.96.0.9", "w.test fd00::9"]),
        (json!({"spec": {"type": "ExternalName", "externalName": "DB.example.com."}}), vec!["w.test db.example.com"]),
        (balanced(json!([{"hostname": "b.example.com"}, {"hostname": "a.example.com"}])), vec!["w.test a.example.com"]),
        (balanced(json!([{"hostname": "a.example.com"}, {"ip": "192.0.2.1"}])), vec!["w.test 192.0.2.1"]),
        (balanced(json!([])), vec![]),
    ] {
        let slice = json!({"metadata": {"labels": {"kubernetes.io/service-name": "web"}}, "endpoints": [
            {"addresses": ["10.9.0.1"], "nodeName": "n1", "conditions": {"ready": false}},
            {"addresses": ["10.9.0.2"], "nodeName": "n2"},
        ]});
        let model = model(Inputs {
            nodes: [node(1, true, "a"), node(2, true, "a"), node(3, false, "a")].into(),
            services: [(ObjectKey::new("shop", "web"), Some(view(&service)))].into(),
            slices: [(ObjectKey::new("shop", "web-1"), Some(view(&slice)))].into(),
            ..with_bindings([binding("w", json!({"names": ["w.test"], "source": {"service": {"name": "web"}}}))])
        });
        assert_eq!(records(&model), expected, "{service}");
    }
}

#[test]
fn aliases_select_nodes_as_kops_does() {
    let addresses = [("InternalIP", "10.0.0.1"), ("InternalIP", "fd00::1"), ("ExternalIP", "192.0.2.1")];
    let master = json!({
        "metadata": {"name": "m", "labels": {"node-role.kubernetes.io/control-plane": ""}},
        "status": {"addresses": addresses.map(|(type_, address)| json!({"type": type_, "address": address}))},
    });
    for (alias, expected) in [
        ("Node/M/Internal", vec!["a.test 10.0.0.1", "a.test fd00::1"]),
        ("node/m/external", vec!["a.test 192.0.2.1", "a.test fd00::1"]),
        ("node/role=control-plane/external", vec!["a.test 192.0.2.1"]),
        ("node/role=node/internal", vec!["a.test 10.0.0.2"]),
    ] {
        let nodes = [(ObjectKey::global("m"), Some(view(&master))), node(2, false, "a")].into();
        let spec = json!({"names": ["a.test"], "source": {"alias": alias}});
        assert_eq!(records(&model(Inputs { nodes, ..with_bindings([binding("a", spec)]) })), expected, "{alias}");
    }
}

#[test]
fn with_no_node_ready_all_are_published_or_none() {
    let spec = |name, choice| json!({"names": [name], "source": {"nodes": {}}, "whenNoneReady": choice});
    let bindings = [binding("a", spec("{node}.a.test", "PublishAll")), binding("b", spec("b.test", "Withdraw"))];
    let mut model =
        model(Inputs { nodes: [node(1, true, "a"), node(2, false, "a")].into(), ..with_bindings(bindings) });
    assert_eq!(records(&model), ["b.test 10.0.0.1", "n1.a.test 10.0.0.1"]);
    model.apply(with_nodes([node(1, false, "a")]));
    assert_eq!(records(&model), ["n1.a.test 10.0.0.1", "n2.a.test 10.0.0.2"]);
}

#[test]
fn one_node_changes_at_most_one_address_of_a_capped_name() {
    let spec = json!({"names": ["all.test", "{node}.test"], "source": {"nodes": {}}, "maxAddresses": 10});
    let other = json!({"names": ["b.test"], "source": {"nodes": {"selector": {"matchLabels": {"site": "b"}}}}});
    let nodes = (1..=60).map(|number| node(number, true, "a")).collect();
    let mut model = model(Inputs { nodes, ..with_bindings([binding("a", spec), binding("b", other)]) });
    let subset = |model: &Model| records(model).into_iter().filter(|l| l.starts_with("all")).collect::<BTreeSet<_>>();
    for number in 1..=40 {
        let before = subset(&model);
        let delta = model.apply(with_nodes([node(number, false, "a")]));
        let moved = before.difference(&subset(&model)).count();
        assert_eq!(moved, usize::from(before.contains(&format!("all.test 10.0.0.{number}"))));
        assert_eq!((subset(&model).len(), delta.changed.len(), delta.bindings.len()), (10, 1 + moved, 1));
    }
}

#[test]
fn names_are_routed_by_zone_under_each_providers_policy() {
    let providers = [
        provider("trial", json!({"zones": ["x.example.com"], "dryRun": true, "builtin": {}})),
        provider("wide", json!({"zones": ["Example.com."], "builtin": {}})),
        provider(
            "deep",
            json!({"zones": ["a.example.com"], "allowedNames": ["*.{namespace}.a.example.com"], "builtin": {}}),
        ),
        provider(
            "shut",
            json!({"zones": ["shut.test"], "namespaceSelector": {"matchLabels": {"x": "y"}}, "builtin": {}}),
        ),
    ];
    let good = ["x.example.com", "x.shop.a.example.com"];
    let bad =
        ["x.a.example.com", "_x.example.com", "a._moorline.test", "x.shut.test", "x.org", "a..test", "{node}.test"];
    let spec = json!({"names": ([&good[..], &bad[..]].concat()), "source": {"targets": ["192.0.2.1"]}});
    let model = model(Inputs { providers: providers.into(), ..with_bindings([binding("a", spec)]) });
    assert_eq!(records(&model), ["deep x.shop.a.example.com 192.0.2.1", "wide x.example.com 192.0.2.1"]);
    assert_eq!(
        reasons(&model),
        [&[DnsReason::NotAllowed; 4][..], &[DnsReason::NoProvider, DnsReason::InvalidName, DnsReason::InvalidName]]
            .concat()
    );
}

#[test]
fn the_holder_decides_who_shares_a_name() {
    let spec = |target, shared| json!({"names": ["x.test"], "source": {"targets": [target]}, "shared": shared});
    let holding = |entry| {
        edited(entry, |object: &mut CachedBinding| {
            object.meta.created = Timestamp::MAX;
            object.status.held_names = vec!["(built-in)/x.test".into()];
        })
    };
    let mut model = model(with_bindings([binding("a", spec("10.0.0.1", false)), binding("b", spec("10.0.0.2", true))]));
    assert_eq!(records(&model), ["x.test 10.0.0.1"]);
    model.apply(with_bindings([holding(binding("b", spec("10.0.0.2", true)))]));
    assert_eq!(records(&model), ["x.test 10.0.0.2"]);
    model.apply(with_bindings([binding("c", spec("10.0.0.3", true)), binding("d", spec("host.test", true))]));
    assert_eq!(records(&model), ["x.test 10.0.0.2", "x.test 10.0.0.3"]);
}

fn desired<'a>(model: &'a Model, name: &str) -> Option<&'a DesiredRecords> {
    model.desired(&RecordKey { provider: "(built-in)".into(), name: Name::parse(name).unwrap() })
}

#[test]
fn one_binding_gets_no_more_than_50000_names() {
    let names: Vec<_> = (0..250).map(|n| format!("{{node}}.{n}.test")).collect();
    let nodes = (1..=201).map(|number| node(number, true, "a")).collect();
    let mut model =
        model(Inputs { nodes, ..with_bindings([binding("a", json!({"names": names, "source": {"nodes": {}}}))]) });
    assert_eq!(
        (model.candidates.record_set_count("(built-in)"), reasons(&model)),
        (50_000, vec![DnsReason::TooManyNames])
    );
    model.apply(with_nodes([(ObjectKey::global("n1"), None)]));
    assert_eq!((model.candidates.record_set_count("(built-in)"), reasons(&model)), (50_000, vec![]));
}

#[test]
fn an_older_template_does_not_take_a_held_name_when_a_node_joins() {
    let holding = |title: &'static str| {
        move |object: &mut CachedBinding| object.status.held_names = vec![format!("(built-in)/{title}")]
    };
    let older =
        edited(binding("a", json!({"names": ["{node}.test"], "source": {"nodes": {}}})), holding("{node}.test"));
    let holder =
        edited(binding("b", json!({"names": ["n1.test"], "source": {"targets": ["192.0.2.1"]}})), holding("n1.test"));
    let model = model(Inputs { nodes: [node(1, true, "a")].into(), ..with_bindings([older, holder]) });
    assert_eq!(records(&model), ["n1.test 192.0.2.1"]);
}

#[test]
fn a_shared_name_is_suspended_only_if_all_its_bindings_are() {
    let spec =
        |suspend| json!({"names": ["x.test"], "source": {"targets": ["10.0.0.1"]}, "shared": true, "suspend": suspend});
    let mut model = model(with_bindings([binding("a", spec(true))]));
    assert_eq!((desired(&model, "x.test").map(|desired| desired.suspended), records(&model).len()), (Some(true), 0));
    model.apply(with_bindings([binding("b", spec(false))]));
    assert_eq!((desired(&model, "x.test").map(|desired| desired.suspended), records(&model).len()), (Some(false), 1));
}

#[test]
fn a_suspended_binding_keeps_its_records_at_a_recreated_provider() {
    let corp = || provider("corp", json!({"zones": ["example.com"], "builtin": {}}));
    let with_provider = |entry| Inputs { providers: [entry].into(), ..Inputs::default() };
    let record = json!({"provider": "corp", "name": "x.example.com", "type": "A", "ttl": 30, "count": 1, "values": ["192.0.2.1"]});
    let suspended = edited(
        binding("a", json!({"names": ["x.example.com"], "source": {"targets": ["192.0.2.2"]}, "suspend": true})),
        |object| {
            object.status.observed_generation = Some(object.meta.generation);
            object.status.records = vec![serde_json::from_value(record).unwrap()];
        },
    );
    let mut model = model(Inputs { providers: [corp()].into(), ..with_bindings([suspended]) });
    assert_eq!(records(&model), ["corp x.example.com 192.0.2.1"]);
    model.apply(with_provider((corp().0, None)));
    assert_eq!(records(&model), [""; 0]);
    model.apply(with_provider(edited(corp(), |object| object.meta.uid = "second".into())));
    assert_eq!(records(&model), ["corp x.example.com 192.0.2.1"]);
}

#[test]
fn the_name_of_each_consul_port_must_be_allowed() {
    let ports =
        json!([{"name": "http", "port": 80, "nodePort": 30080}, {"name": "admin", "port": 81, "nodePort": 30081}]);
    let with_allowed = |labels: &[&str]| {
        let allowed: Vec<_> = labels.iter().map(|label| format!("{label}.service.consul")).collect();
        let spec = json!({"zones": ["service.consul"], "allowedNames": allowed, "consul": {"address": "192.0.2.85"}});
        let service = view(&json!({"spec": {"type": "NodePort", "ports": ports}}));
        let web = json!({"names": ["web.service.consul"], "source": {"service": {"name": "web"}}});
        let model = model(Inputs {
            providers: [provider("consul", spec)].into(),
            services: [(ObjectKey::new("shop", "web"), Some(service))].into(),
            nodes: [node(1, true, "a")].into(),
            ..with_bindings([binding("web", web)])
        });
        (records(&model).len(), reasons(&model))
    };
    assert_eq!(with_allowed(&["web", "web-http"]), (0, vec![DnsReason::NotAllowed]));
    assert_eq!(with_allowed(&["web", "web-http", "web-admin"]), (2, vec![]));
}

#[test]
fn a_provider_with_a_typo_keeps_its_other_zones() {
    let providers = [provider("p", json!({"zones": ["a..b", "example.com"], "builtin": {"notify": ["x:y"]}}))].into();
    let spec = json!({"names": ["x.example.com"], "source": {"targets": ["192.0.2.1"]}});
    let model = model(Inputs { providers, ..with_bindings([binding("a", spec)]) });
    assert_eq!(records(&model), ["p x.example.com 192.0.2.1"]);
    assert!(model.providers.get("p").unwrap().invalid_entry.is_some());
}

fn change() -> impl Strategy<Value = (bool, u8, u8, bool)> {
    (any::<bool>(), 1..5_u8, 0..5_u8, any::<bool>())
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn the_result_does_not_depend_on_the_order_of_changes(changes in prop::collection::vec(change(), 1..30)) {
        let (mut stepwise, mut whole) = (model(Inputs::default()), Inputs::default());
        for (is_node, number, variant, flag) in changes {
            let site = ["a", "b"][usize::from(variant % 2)];
            if is_node {
                let (key, node) = node(number, flag, site);
                let entry = (key, node.filter(|_| variant > 0));
                whole.nodes.extend([entry.clone()]);
                stepwise.apply(with_nodes([entry]));
            } else {
                let names = if flag { ["{node}.test", "x.test"] } else { ["n1.test", "y.test"] };
                let source = json!({"nodes": {"selector": {"matchLabels": {"site": site}}}});
                let spec = json!({"names": names, "source": source, "maxAddresses": 2, "shared": variant > 2});
                let (key, binding) = binding(&format!("b{number}"), spec);
                let entry = (key, binding.filter(|_| variant > 0));
                whole.bindings.extend([entry.clone()]);
                stepwise.apply(with_bindings([entry]));
            }
        }
        let whole = model(whole);
        prop_assert_eq!(records(&stepwise), records(&whole));
        prop_assert_eq!(stepwise.candidates.record_set_count("(built-in)"), whole.candidates.record_set_count("(built-in)"));
    }
}
