//! What the webhook provider does about a protocol that has no transactions, on a strict stand-in.

use serde_json::json;
use support::{
    cluster::Cluster,
    operator::Operator,
    servers::webhook::{MIN_TTL, Webhook},
    wait,
};

use super::{ONLY_DNS, bind, edit, plan, pointing, problems, provide, ready, ready_saying, remove};

#[test]
fn a_webhook_is_trusted_only_with_what_it_lists() {
    let (cluster, server) = (&Cluster::start(), Webhook::start());
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    let provider = provide(cluster, "hook", server.spec());
    ready(cluster, &provider, "True");

    // One name fails halfway, and the server silently skips another.
    server.0.state().failing_name = "half.example.com".into();
    let names = ["good.example.com", "half.example.com", "x.excluded.example.com"];
    let path = bind(cluster, "three", pointing(&names, &["192.0.2.1"]));
    ready(cluster, &path, "False");
    assert_eq!(problems(cluster, &path), ["half.example.com ProviderError", "x.excluded.example.com ProviderError"]);
    assert_eq!(server.values("good.example.com", "A"), ["192.0.2.1"]);
    server.0.state().failing_name.clear();
    edit(cluster, &path, json!({"names": names[..2]}));
    ready(cluster, &path, "True");

    // The server's own TTL is kept, and is no reason for a change.
    let stored = server.0.state().endpoints.iter().find(|found| found["dnsName"] == names[0]).cloned().unwrap();
    assert_eq!((&stored["recordTTL"], &stored["providerSpecific"][0]["value"]), (&json!(MIN_TTL), &json!("default")));
    assert_eq!(plan(cluster, "hook"), [""; 0]);

    remove(cluster, &path);
    assert_eq!(server.0.state().endpoints.len(), 0);
    assert_eq!(server.0.state().violations, [""; 0]);
    edit(cluster, &provider, json!({"zones": ["example.org"]}));
    ready_saying(cluster, &provider, "False/ZoneRefused", "domain filter");
}

#[test]
fn a_webhook_may_spell_text_and_choose_ttls_in_its_own_way() {
    let (cluster, server) = (&Cluster::start(), Webhook::start());
    let spf = json!({"dnsName": "example.com", "recordType": "TXT", "targets": ["v=spf1 -all"], "recordTTL": 600});
    server.0.state().endpoints.push(spf);
    server.0.state().forced_ttl = Some(600);
    let _operator = Operator::start(cluster, &[ONLY_DNS]);
    let mut spec = server.spec();
    json_patch::merge(&mut spec, &json!({"allowedTypes": ["A", "TXT"], "resyncInterval": "1s"}));
    provide(cluster, "hook", spec);
    let records = json!([{"type": "TXT", "values": ["ours"]}, {"type": "A", "values": ["192.0.2.1"]}]);
    ready(cluster, &bind(cluster, "apex", json!({"names": ["example.com"], "source": {"records": records}})), "True");
    assert_eq!(server.values("example.com", "TXT"), ["\"ours\"", "v=spf1 -all"]);

    let counts = || {
        let state = server.0.state();
        (state.listings, state.writes)
    };
    let (listings, writes) = counts();
    wait::until("further resyncs", || counts().0 > listings + 4);
    assert_eq!((counts().1, server.0.state().violations.len()), (writes, 0));
}
