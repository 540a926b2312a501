//! Providers and API servers that are down, and what the status says of it.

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
fn a_provider_that_cannot_be_used_says_why_holds_up_nothing_else_and_catches_up() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, mut server) = (Cluster::start(), Nameserver::bind(true, ""));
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
    edit(&cluster, &provider, spec.clone());

    let denied = bind(&cluster, "denied", pointing(&["denied.example.com"], &["192.0.2.1"]));
    assert!(ready(&cluster, &denied, "False/ProviderError").contains("update-policy"));
    remove(&cluster, &denied);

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

    // A namespace's deletion comes to this. Each binding says what blocks it, and how to get out.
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

    // A provider that is gone for good is let go with Retain, which frees its bindings.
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
            // Now it has the bindings, and still not the nodes.
            wait::until("two tries at the nodes", || operator.metric("api_lists_total{kind=\"Node\"}") >= 2.0);
            assert_eq!(dns::query(operator.dns, "all.moorline.internal", "A").status(), "SERVFAIL");
            proxy.fail(|_| None);
            operator.wait_until_ready();
            edit(&cluster, &provider, json!({"resyncInterval": "1h"}));
            ready(&cluster, &provider, "True");
        },
    );
    assert_eq!(server.serial(), serial);

    // A node that went while the watch was cut is found missing by the list that a 410 brings on.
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
fn a_provider_whose_names_wait_for_another_says_so_while_it_is_deleted() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, old, mut new) = (Cluster::start(), Nameserver::bind(true, ""), Nameserver::bind(true, ""));
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    let leaving = provide(&cluster, "a-old", old.spec(&cluster));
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
