//! Bindings that want the same name, and providers that have the same zone.

use super::*;
use crate::api::PublishedRecord;

fn fixed(name: &str, type_: &str, value: &str) -> Json {
    json!({"names": [name], "source": {"records": [{"type": type_, "values": [value]}]}})
}

fn in_namespace(namespace: &str, entry: Entry<CachedBinding>) -> Entry<CachedBinding> {
    let key = ObjectKey::new(namespace, entry.0.name.clone());
    (key.clone(), edited(entry, |object| object.meta.key = key).1)
}

/// With the zone `test`, in which every type is allowed.
fn permissive(bindings: impl IntoIterator<Item = Entry<CachedBinding>>) -> Model {
    let spec = json!({"zones": ["test"], "builtin": {}, "allowedTypes": ["A", "CNAME", "TXT", "NS"]});
    model(Inputs { providers: [provider("p", spec)].into(), ..with_bindings(bindings) })
}

/// The names of the bindings that do not get their records.
fn in_conflict(model: &Model) -> Vec<&str> {
    let has_conflict =
        |(key, binding): &(&ObjectKey, &Binding)| binding.record_keys().any(|name| model.conflict(key, name).is_some());
    model.bindings.iter().filter(has_conflict).map(|(key, _)| &*key.name).collect()
}

#[test]
fn other_types_stand_beside_the_addresses_of_their_own_namespace() {
    let model = permissive([
        binding("a", fixed("x.test", "TXT", "one")),
        binding("b", pointing(&["x.test"], "192.0.2.1")),
        binding("c", fixed("x.test", "TXT", "two")),
        binding("cname", pointing(&["x.test"], "lb.test")),
        in_namespace("tenant", binding("stranger", fixed("x.test", "TXT", "three"))),
    ]);
    assert_eq!(records(&model), [r#"p x.test "one""#, r#"p x.test "two""#, "p x.test 192.0.2.1"]);
    assert_eq!(in_conflict(&model), ["cname", "stranger"]);
}

#[test]
fn wanting_the_same_records_is_no_conflict_and_gives_no_right_to_the_name() {
    let holder = edited(binding("holder", pointing(&["x.test"], "192.0.2.1")), |object| {
        object.meta.created = Timestamp::MAX;
        object.status.held_names = vec!["p/x.test".into()];
    });
    let older = |target| {
        let record =
            PublishedRecord { name: "x.test".into(), provider: "p".into(), held_by_other: true, ..Default::default() };
        in_namespace(
            "a",
            edited(binding("older", pointing(&["x.test"], target)), |object| object.status.records = vec![record]),
        )
    };
    let mut model = permissive([holder, older("192.0.2.1")]);
    assert_eq!(in_conflict(&model), [""; 0]);
    model.apply(with_bindings([older("203.0.113.66")]));
    assert_eq!((records(&model), in_conflict(&model)), (vec!["p x.test 192.0.2.1".into()], vec!["older"]));
}

#[test]
fn different_share_groups_never_pool_their_addresses() {
    let shared = |name, group, target| {
        binding(
            name,
            json!({"names": ["x.test"], "source": {"targets": [target]}, "shared": true, "shareGroup": group}),
        )
    };
    let model = permissive([
        shared("a", "", "10.0.0.1"),
        shared("b", "public", "10.0.0.2"),
        shared("c", "internal", "10.0.0.3"),
    ]);
    assert_eq!(
        (records(&model), in_conflict(&model)),
        (vec!["p x.test 10.0.0.1".into(), "p x.test 10.0.0.2".into()], vec!["c"])
    );
}

#[test]
fn a_delegation_hides_the_names_below_it() {
    let mut model = permissive([binding("below", pointing(&["x.lab.test"], "192.0.2.1"))]);
    let delta = model.apply(with_bindings([binding("lab", fixed("lab.test", "NS", "ns.example.net"))]));
    assert!(delta.bindings.contains(&ObjectKey::new("shop", "below")));
    let is_hidden = |name| model.delegated_away(&RecordKey::new(&"p".into(), &Name::parse(name).unwrap())).is_some();
    assert_eq!(["x.lab.test", "lab.test", "xlab.test"].map(is_hidden), [true, false, false]);
}

#[test]
fn a_new_delegation_cannot_hide_another_namespaces_name() {
    let below = || in_namespace("tenant", binding("below", pointing(&["x.lab.test"], "192.0.2.1")));
    let lab = || binding("lab", fixed("lab.test", "NS", "ns.example.net"));
    let mut model = permissive([lab(), below()]);
    assert_eq!((records(&model), in_conflict(&model)), (vec!["p x.lab.test 192.0.2.1".into()], vec!["lab"]));
    model.apply(with_bindings([(below().0, None)]));
    assert_eq!((records(&model), in_conflict(&model)), (vec!["p lab.test ns.example.net".into()], vec![]));

    let established = edited(lab(), |object| {
        object.status.observed_generation = Some(object.meta.generation);
        object.status.held_names = vec!["p/lab.test".into()];
    });
    assert_eq!(in_conflict(&permissive([established, below()])), [""; 0]);
}

#[test]
fn a_binding_with_no_values_does_not_set_the_ttl_of_its_neighbours() {
    let missing =
        json!({"names": ["x.test"], "source": {"service": {"name": "gone"}}, "cloudflare": {"proxied": true}});
    let model = permissive([binding("a", missing), binding("b", fixed("x.test", "TXT", "one"))]);
    let records = &model.desired(&RecordKey::new(&"p".into(), &Name::parse("x.test").unwrap())).unwrap().records;
    assert_eq!((records.ttl, records.options.cloudflare_proxied), (30, Some(true)));
}

#[test]
fn asking_in_vain_to_share_a_published_name_does_not_withdraw_it() {
    let spec =
        json!({"names": ["held.test", "new.test"], "source": {"targets": ["192.0.2.1"]}, "sharedAcrossClusters": true});
    let model =
        permissive([edited(binding("a", spec), |object| object.status.held_names = vec!["p/held.test".into()])]);
    assert_eq!(records(&model), ["p held.test 192.0.2.1"]);
}

#[test]
fn a_binding_cannot_publish_a_marker() {
    let model =
        permissive([binding("a", fixed("a-x.test", "TXT", r#""heritage=ext" "ernal-dns,external-dns/owner=old""#))]);
    assert!(records(&model).is_empty() && model.bindings.values().all(|binding| binding.rejection.is_some()));
}

#[test]
fn of_equal_zones_the_priority_wins_then_the_holder_then_the_age() {
    let elsewhere = json!({"priority": 9, "namespaceSelector": {"matchLabels": {"a": "b"}}});
    for (old, held, expected) in [
        (json!({}), "", "old"),
        (json!({}), "new", "new"),
        (json!({"priority": 1}), "new", "old"),
        (json!({"priority": -1}), "old", "new"),
        (elsewhere, "", "new"),
    ] {
        let external = |name, mut spec: Json| {
            json_patch::merge(&mut spec, &json!({"zones": ["example.com"], "rfc2136": {"server": "192.0.2.53"}}));
            provider(name, spec)
        };
        let providers =
            [external("old", old.clone()), edited(external("new", json!({})), |new| new.meta.created = Timestamp::MAX)];
        let web = edited(binding("web", pointing(&["w.example.com"], "192.0.2.1")), |object| {
            object.status.held_names = vec![format!("{held}/w.example.com")];
        });
        let model = model(Inputs { providers: providers.into(), ..with_bindings([web]) });
        assert_eq!(records(&model), [format!("{expected} w.example.com 192.0.2.1")], "{old} {held}");
    }
}
