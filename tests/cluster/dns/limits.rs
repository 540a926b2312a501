//! The limits on what a namespace may publish.

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    dns,
    operator::Operator,
};

use super::{ONLY_DNS, bind, bind_in, edit, pointing, ready, remove};

const FLAGS: [&str; 2] = [ONLY_DNS, "--dns-zone=test"];

fn set_limits(cluster: &Cluster, limits: Value) {
    let path = format!("{API}/moorlineconfigs/default");
    ready(cluster, &path, "True");
    edit(cluster, &path, json!({"dns": {"limits": limits}}));
    ready(cluster, &path, "True");
}

fn names(count: usize, stem: &str) -> Vec<String> {
    (0..count).map(|number| format!("{stem}-{number}.test")).collect()
}

fn restart(operator: &mut Operator) {
    operator.relaunch();
    operator.wait_until_ready();
}

#[test]
fn a_binding_past_the_limit_waits_for_room() {
    let cluster = Cluster::start();
    let replicas = [(); 2].map(|()| Operator::start(&cluster, &FLAGS));
    set_limits(&cluster, json!({"namesPerNamespace": 2}));
    let first = bind(&cluster, "first", pointing(&["a.test", "b.test"], &["192.0.2.1"]));
    ready(&cluster, &first, "True");
    let second = bind(&cluster, "second", pointing(&["c.test"], &["192.0.2.2"]));
    let message = ready(&cluster, &second, "False/LimitExceeded");
    assert!(message.contains("2 names") && message.contains("spec.dns.limits.namesPerNamespace"), "{message}");

    cluster.add_namespace("other");
    bind_in(&cluster, "other", "third", pointing(&["d.test"], &["192.0.2.3"]));
    for replica in &replicas {
        dns::wait_for(replica.dns, "d.test", "A", &["192.0.2.3"]);
        // A replica whose settings lag may admit the binding, until it sees the leader's decision.
        dns::wait_for(replica.dns, "c.test", "A", &[]);
    }
    remove(&cluster, &first);
    ready(&cluster, &second, "True");
    replicas.iter().for_each(|replica| dns::wait_for(replica.dns, "c.test", "A", &["192.0.2.2"]));
}

#[test]
fn an_edit_past_the_limit_leaves_what_was_published() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &FLAGS);
    set_limits(&cluster, json!({"valuesPerNamespace": 200}));
    // The status lists all records of the first, and not of the second.
    let paths = [("few", 1), ("many", 100)].map(|(stem, count)| {
        let path = bind(&cluster, stem, json!({"names": names(count, stem), "source": {"targets": ["192.0.2.1"]}}));
        ready(&cluster, &path, "True");
        path
    });
    let grow = |path: &String| {
        edit(&cluster, path, json!({"names": names(150, "new"), "source": {"targets": ["192.0.2.2", "192.0.2.3"]}}));
    };
    operator.process.stop();
    paths.iter().for_each(grow);
    for _ in 0..2 {
        restart(&mut operator);
        paths.iter().for_each(|path| drop(ready(&cluster, path, "False/LimitExceeded")));
        let answers = ["few-0.test", "many-99.test", "new-0.test"].map(|name| dns::values(operator.dns, name, "A"));
        assert_eq!(answers, [&["192.0.2.1"][..], &["192.0.2.1"], &[]]);
    }
}

#[test]
fn a_lowered_limit_stops_only_growth() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &FLAGS);
    (1..=2).for_each(|n| drop(cluster.add_node(&format!("n{n}"), &format!("192.0.2.{n}"), &json!({}))));
    let path = bind(&cluster, "nodes", json!({"names": ["{node}.test"], "source": {"nodes": {}}}));
    ready(&cluster, &path, "True");
    set_limits(&cluster, json!({"names": 1}));
    cluster.add_node("n3", "192.0.2.3", &json!({}));
    assert!(ready(&cluster, &path, "False/LimitExceeded").contains("spec.dns.limits.names "));

    restart(&mut operator);
    let counts = ["n1.test", "n2.test", "n3.test"].map(|name| dns::values(operator.dns, name, "A").len());
    assert_eq!(counts, [1, 1, 0]);
    cluster.report_node("n1", "False");
    dns::wait_for(operator.dns, "n1.test", "A", &[]);
    set_limits(&cluster, json!({"names": null}));
    dns::wait_for(operator.dns, "n3.test", "A", &["192.0.2.3"]);
    ready(&cluster, &path, "True");
}

#[test]
fn the_default_limits_reject_names_times_targets() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &FLAGS);
    let targets: Vec<_> = (0..2000).map(|n| format!("10.0.{}.{}", n / 250, n % 250)).collect();
    let [first, second] = ["first", "second"].map(|stem| {
        bind(&cluster, stem, json!({"names": names(256, stem), "maxAddresses": 2000, "source": {"targets": targets}}))
    });
    ready(&cluster, &first, "True");
    assert!(ready(&cluster, &second, "False/LimitExceeded").contains("valuesPerNamespace"));
}

#[test]
fn an_uncached_spec_is_read_once_it_fits() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &FLAGS);
    set_limits(&cluster, json!({"mebibytesPerNamespace": 0}));
    let path = bind(&cluster, "large", json!({"names": names(100, "large"), "source": {"targets": ["192.0.2.1"]}}));
    assert!(ready(&cluster, &path, "False/LimitExceeded").contains("mebibytesPerNamespace"));
    set_limits(&cluster, json!({"mebibytesPerNamespace": 1}));
    ready(&cluster, &path, "True");
    assert_eq!(dns::values(operator.dns, "large-99.test", "A"), ["192.0.2.1"]);
}
