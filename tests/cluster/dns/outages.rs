//! Providers that are misconfigured or down, an API server that is down, and what the status reports.

use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::Cluster,
    dns,
    operator::{Operator, http_get},
    programs,
    servers::{
        nameserver::{Nameserver, SECRET},
        put_secret,
    },
    wait,
};

use super::{ONLY_DNS, bind, bind_in, edit, pointing, provide, ready, remove, run_plan, throughout};

#[test]
fn a_misconfigured_provider_says_what_to_fix() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, server) = (Cluster::start(), Nameserver::bind(true, ""));
    let (operator, spec) = (Operator::start(&cluster, &[ONLY_DNS]), server.spec(&cluster));
    let provider = provide(&cluster, "corp", spec.clone());
    let tsig = |fields: Value| json!({"rfc2136": {"tsig": fields}});
    for (mistake, reason, cause) in [
        (tsig(json!({"keyName": "other"})), "Unauthorized", "BADKEY"),
        (tsig(json!({"algorithm": "hmac-md5"})), "Invalid", "hmac-sha256"),
        (tsig(json!({"secretRef": {"name": "absent"}})), "SecretNotFound", "moorline-system/absent"),
        (json!({"zones": ["example.org"]}), "ZoneRefused", "not a primary for the zone example.org"),
    ] {
        edit(&cluster, &provider, mistake);
        let message = ready(&cluster, &provider, &format!("False/{reason}"));
        assert!(message.contains(cause), "{message}");
        edit(&cluster, &provider, spec.clone());
    }
    put_secret(&cluster, "tsig", &[("secret", "d3Jvbmc=")]);
    assert!(ready(&cluster, &provider, "False/Unauthorized").contains("BADSIG"));
    put_secret(&cluster, "tsig", &[("secret", SECRET)]);
    ready(&cluster, &provider, "True");

    edit(&cluster, &provider, json!({"zones": ["example..com"]}));
    assert!(matches!(run_plan(&cluster, &[]), (false, output) if output.contains("corp [rfc2136]: cannot be read")));
    edit(&cluster, &provider, spec);
    ready(&cluster, &provider, "True");

    let denied = bind(&cluster, "denied", pointing(&["denied.example.com"], &["192.0.2.1"]));
    assert!(ready(&cluster, &denied, "False/ProviderError").contains("update-policy"));
    remove(&cluster, &denied);
    assert!(!operator.process.log().contains(SECRET));
}

#[test]
fn a_provider_that_is_down_blocks_only_its_own_names() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, mut server) = (Cluster::start(), Nameserver::bind(true, ""));
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    // The first read must be over, or it could take a name that is abandoned below for the leftover of a restore.
    wait::until("status.firstRead", || cluster.get(&provider)["status"]["firstRead"].is_object());
    cluster.add_namespace("shop");
    let [first, second] = ["first", "second"].map(|name| {
        let path = bind_in(&cluster, "shop", name, pointing(&[&format!("{name}.example.com")], &["192.0.2.1"]));
        ready(&cluster, &path, "True");
        path
    });
    server.process.stop();
    let late = bind(&cluster, "late", pointing(&["late.example.com", "late.moorline.internal"], &["192.0.2.2"]));
    assert!(ready(&cluster, &late, "False/ProviderError").contains("cannot be reached"));
    ready(&cluster, &provider, "False/Unreachable");
    assert!(http_get(operator.metrics, "/metrics").unwrap().1.contains("dns_provider_up{provider=\"corp\"} 0\n"));
    assert_eq!(dns::values(operator.dns, "late.moorline.internal", "A"), ["192.0.2.2"]);
    assert!(matches!(run_plan(&cluster, &[]), (false, output) if output.contains("corp [rfc2136]: cannot be read")));

    // Deleting a namespace deletes all its bindings like this. Each says what blocks its deletion, and the remedy.
    cluster.delete(first.trim_end_matches("/first"));
    for path in [&first, &second] {
        let message = ready(&cluster, path, "False/ProviderError");
        assert!(message.contains("finalizer moorline.dev/dns-records") && message.contains("corp"), "{message}");
    }
    let settled = cluster.settled_writes();
    assert_eq!(cluster.settled_writes(), settled);
    cluster.patch(&first, &json!({"metadata": {"finalizers": null}}));
    server.start_again();
    ready(&cluster, &late, "True");
    wait::until_eq("the deletion", || cluster.get(&second), Value::Null);
    dns::wait_for(server.address, "first.example.com", "A", &[]);

    // If the server is gone for good, Retain lets the provider and its bindings be deleted.
    server.process.stop();
    cluster.delete(&late);
    cluster.delete(&provider);
    assert!(ready(&cluster, &provider, "False/Unreachable").contains("deletionPolicy: Retain"));
    edit(&cluster, &provider, json!({"deletionPolicy": "Retain"}));
    wait::until_eq("the deletions", || [cluster.get(&provider), cluster.get(&late)], [Value::Null, Value::Null]);
    assert!(!operator.process.log().contains(SECRET));
}

#[test]
fn nothing_is_deleted_while_the_cluster_cannot_be_read() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (mut cluster, server) = (Cluster::start(), Nameserver::bind(true, ""));
    let proxy = ApiProxy::start(&cluster);
    let mut operator = Operator::launch(&cluster, &proxy.kubeconfig, &[ONLY_DNS, "--leader-elect=false"]);
    (1..=2).for_each(|n| drop(cluster.add_node(&format!("n{n}"), &format!("192.0.2.{n}"), &json!({}))));
    let provider = provide(&cluster, "corp", server.spec(&cluster));
    let path =
        bind(&cluster, "all", json!({"names": ["all.example.com", "all.moorline.internal"], "source": {"nodes": {}}}));
    ready(&cluster, &path, "True");

    let serial = server.serial();
    throughout(
        "both addresses were there",
        || server.values("all.example.com", "A").len() == 2,
        || {
            proxy.fail(|request| request.contains("/nodes").then_some(500));
            cluster.plane.kill_api_server();
            assert!(matches!(run_plan(&cluster, &[]), (false, output) if output.contains("cannot reach the cluster")));
            operator.relaunch();
            operator.process.wait_for_log("ERROR");
            cluster.restart_api_server();
            // The operator can list the bindings again, but still not the nodes.
            wait::until("two tries at the nodes", || operator.metric("api_lists_total{kind=\"Node\"}") >= 2.0);
            assert_eq!(dns::query(operator.dns, "all.moorline.internal", "A").status(), "SERVFAIL");
            proxy.fail(|_| None);
            operator.wait_until_ready();
            edit(&cluster, &provider, json!({"resyncInterval": "1h"}));
            ready(&cluster, &provider, "True");
        },
    );
    assert_eq!(server.serial(), serial);

    // A 410 forces a new list, which reveals a node that was deleted while the watch was broken.
    proxy.hold_watches("/nodes");
    cluster.delete("/api/v1/nodes/n1");
    let mut once = Some(410);
    proxy.fail(move |request| once.take_if(|_| request.contains("/nodes") && request.contains("watch=true")));
    proxy.cut_watches();
    dns::wait_for(server.address, "all.example.com", "A", &["192.0.2.2"]);
    proxy.release_watches();
    remove(&cluster, &path);
}

#[test]
fn a_deleted_provider_waits_for_its_successor() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, old, mut new) = (Cluster::start(), Nameserver::bind(true, ""), Nameserver::bind(true, ""));
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    let leaving = provide(&cluster, "a-old", old.spec(&cluster));
    // A provider gets its finalizer before its status.
    ready(&cluster, &leaving, "True");
    ready(&cluster, &bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"])), "True");
    new.process.stop();
    ready(&cluster, &provide(&cluster, "b-new", new.spec(&cluster)), "False/Unreachable");

    cluster.delete(&leaving);
    assert!(ready(&cluster, &leaving, "False/ProviderError").contains("has yet to accept its names"));
    assert_eq!(old.values("web.example.com", "A"), ["192.0.2.1"]);
    new.start_again();
    wait::until_eq("the deletion", || cluster.get(&leaving), Value::Null);
    assert_eq!([&old, &new].map(|server| server.values("web.example.com", "A").len()), [0, 1]);
}
