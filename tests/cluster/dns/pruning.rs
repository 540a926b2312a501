//! A GitOps tool deletes objects in any order.

use serde_json::Value;
use support::{cluster::Cluster, operator::Operator, programs, servers::nameserver::Nameserver, wait};

use super::{ONLY_DNS, bind, pointing, provide, ready, remove};

const SECRET: &str = "/api/v1/namespaces/moorline-system/secrets/tsig";

/// Returns the paths of the provider and of two bindings.
fn publish(cluster: &Cluster, server: &Nameserver) -> (String, [String; 2]) {
    let provider = provide(cluster, "corp", server.spec(cluster));
    let bindings =
        ["a", "b"].map(|name| bind(cluster, name, pointing(&[&format!("{name}.example.com")], &["192.0.2.1"])));
    // Each object gets its finalizer before its status.
    for path in bindings.iter().chain([&provider]) {
        ready(cluster, path, "True");
    }
    (provider, bindings)
}

#[test]
fn records_are_removed_though_the_secret_went_first() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, server) = (Cluster::start(), Nameserver::bind(true, ""));
    let (_operator, before) = (Operator::start(&cluster, &[ONLY_DNS]), server.records());
    let (provider, [first, second]) = publish(&cluster, &server);
    cluster.delete(SECRET);
    ready(&cluster, &provider, "False/SecretNotFound");
    ready(&cluster, &bind(&cluster, "late", pointing(&["late.example.com"], &["192.0.2.1"])), "False/ProviderError");
    remove(&cluster, &first);
    assert_eq!(["a", "b", "late"].map(|name| server.values(&format!("{name}.example.com"), "A").len()), [0, 1, 0]);
    remove(&cluster, &provider);
    remove(&cluster, &second);
    assert_eq!(server.records(), before);
}

#[test]
fn an_unseen_secret_blocks_no_deletion() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, server) = (Cluster::start(), Nameserver::bind(true, ""));
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    let (provider, [first, second]) = publish(&cluster, &server);
    operator.process.stop();
    cluster.delete(SECRET);
    cluster.delete(&first);
    operator.relaunch();
    wait::until_eq("the binding", || cluster.get(&first), Value::Null);
    remove(&cluster, &provider);
    remove(&cluster, &second);
    wait::until("the warning", || cluster.events("corp").contains(&"Warning/RecordsLeft".into()));
}
