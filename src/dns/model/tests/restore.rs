use super::*;

const BACKUP: &str = r#"{"version":1,"uid":"before","names":{"x.test":"prod/web"}}"#;

fn after(minutes: i64) -> Inputs {
    Inputs { now: Timestamp::from_second(60 * minutes).unwrap(), ..Inputs::default() }
}

fn suspended(model: &Model) -> Option<bool> {
    desired(model, "x.test").map(|desired| desired.suspended)
}

fn web(name: &str, target: &str) -> Entry<CachedBinding> {
    binding(name, json!({"names": ["x.test"], "source": {"targets": [target]}}))
}

#[test]
fn a_restored_loser_waits_ten_minutes_for_the_holder() {
    let loser = edited(web("a", "10.0.0.1"), |object| {
        object.meta.annotations.insert(holders::HELD_BY.into(), BACKUP.into());
    });
    let mut model = model(with_bindings([loser]));
    model.apply(after(9));
    assert_eq!((suspended(&model), records(&model).len(), model.next_timer()), (Some(true), 0, Some(after(10).now)));
    model.apply(after(10));
    assert_eq!((records(&model), model.next_timer()), (vec!["x.test 10.0.0.1".into()], None));
}

#[test]
fn a_restored_provider_keeps_a_name_for_the_namespace_that_held_it() {
    let (key, object) = provider("p", json!({"zones": ["test"], "builtin": {}}));
    let mut object = Arc::unwrap_or_clone(object.unwrap());
    object.meta.annotations.insert(holders::HELD_BY.into(), BACKUP.into());
    let providers = [(key, Some(Arc::new(object)))].into();
    let mut model = model(Inputs { providers, ..with_bindings([web("a", "10.0.0.1")]) });
    assert_eq!(records(&model), [""; 0]);
    let key = ObjectKey::new("prod", "renamed");
    let holder = edited(web("renamed", "10.0.0.2"), |object| object.meta.key = key.clone()).1;
    model.apply(with_bindings([(key, holder)]));
    assert_eq!(records(&model), ["p x.test 10.0.0.2"]);
}

#[test]
fn a_finalizer_beats_age_but_takes_no_held_name() {
    let restored = || edited(web("b", "10.0.0.2"), |object| object.meta.finalizers.push(FINALIZER.into()));
    let holder = edited(web("a", "10.0.0.1"), |object| object.status.held_names = vec!["(built-in)/x.test".into()]);
    assert_eq!(records(&model(with_bindings([web("a", "10.0.0.1"), restored()]))), ["x.test 10.0.0.2"]);
    assert_eq!(records(&model(with_bindings([holder, restored()]))), ["x.test 10.0.0.1"]);
}

#[test]
fn a_binding_that_replaces_the_holder_keeps_its_name() {
    let holder = edited(web("b", "10.0.0.2"), |object| object.status.held_names = vec!["(built-in)/x.test".into()]);
    let mut model = model(with_bindings([web("a", "10.0.0.1"), holder]));
    model.apply(with_bindings([edited(web("b", "10.0.0.2"), |object| object.meta.uid = "new".into())]));
    assert_eq!(records(&model), ["x.test 10.0.0.2"]);
}

#[test]
fn a_new_binding_empties_its_name_only_after_a_value_or_ten_minutes() {
    let start = || model(with_bindings([binding("a", json!({"names": ["x.test"], "source": {"nodes": {}}}))]));
    let mut model = start();
    assert_eq!(suspended(&model), Some(true));
    model.apply(after(10));
    assert_eq!(suspended(&model), Some(false));

    let mut model = start();
    model.apply(with_nodes([node(1, true, "a")]));
    model.apply(with_nodes([(ObjectKey::global("n1"), None)]));
    assert_eq!((suspended(&model), records(&model).len()), (Some(false), 0));
}

#[test]
fn each_node_name_waits_for_its_own_node_to_report() {
    let silent = (ObjectKey::global("n2"), Some(view(&json!({"metadata": {"name": "n2"}}))));
    let bindings = with_bindings([binding("a", json!({"names": ["{node}.test"], "source": {"nodes": {}}}))]);
    let mut model = model(Inputs { nodes: [node(1, true, "a"), silent].into(), ..bindings });
    let suspended = |model: &Model| ["n1.test", "n2.test"].map(|name| desired(model, name).unwrap().suspended);
    assert_eq!(suspended(&model), [false, true]);
    model.apply(after(10));
    assert_eq!(suspended(&model), [false, false]);
}

#[test]
fn a_binding_deleted_before_its_first_value_removes_nothing() {
    let waiting = |name| binding(name, json!({"names": ["x.test"], "source": {"nodes": {}}}));
    for others in [vec![], vec![waiting("b")]] {
        let mut model = model(with_bindings(others.into_iter().chain([waiting("a")])));
        model.apply(with_bindings([edited(waiting("a"), |object| object.meta.deleting = true)]));
        assert_eq!(suspended(&model), Some(true));
        let delta = model.apply(with_bindings([(waiting("a").0, None)]));
        assert_eq!((delta.dropped.len(), delta.abandoned.len()), (0, 1));
    }
}
