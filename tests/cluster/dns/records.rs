//! `Published` means that a name resolves, also in a zone with a history.

use serde_json::json;
use support::{cluster::Cluster, dns, operator::Operator, ports, programs, servers::nameserver::Nameserver, wait};

use super::{ONLY_DNS, bind, edit, plan, pointing, problems, provide, ready, ready_saying, remove};

const OLD_ZONE: &str = "
lab NS ns.example.net.
moved DNAME example.net.
empty APL \\# 0
odd CAA 0 abcdefghijklmnopqrstu \"x\"
@ MX 20 backup.example.net.
stale A 192.0.2.9
_moorline.stale TXT \"heritage=moorline,v=1,owner=east,provider=corp,types=A\"
";

fn hidden_names_are_refused(transfers: bool) {
    let (cluster, server) = (&Cluster::start(), Nameserver::bind(transfers, OLD_ZONE));
    let mut operator = Operator::start(cluster, &[ONLY_DNS, "--dns-owner-id=east"]);
    let provider = provide(cluster, "corp", server.spec(cluster));
    edit(cluster, &provider, json!({"resyncInterval": "1s", "allowedTypes": ["A", "MX", "TXT"]}));
    let message = ready(cluster, &provider, "True");
    if transfers {
        assert!(!message.contains("not found"), "{message}");
        assert_eq!(plan(cluster, "corp"), ["delete stale.example.com"], "the unusual records spoil no transfer");
    }
    let serial = server.serial();
    let names = ["a_b.example.com", "lab.example.com", "x.lab.example.com", "x.moved.example.com"];
    let path = bind(cluster, "hidden", pointing(&names, &["192.0.2.1"]));
    ready_saying(cluster, &path, "False/ProviderError", "check-names");
    operator.relaunch();
    operator.wait_until_ready();
    wait::until_eq("the provider", || operator.metric("dns_provider_up"), 1.0);
    cluster.settled_writes();
    assert_eq!(problems(cluster, &path), names.map(|name| format!("{name} ProviderError")));
    assert_eq!(server.serial(), serial);
    remove(cluster, &path);

    // A typo withdraws nothing, and a long text with quotes in it arrives as it is.
    let text = format!("k=\"{}\"; a\\b", "x".repeat(400));
    let records =
        |mx| json!({"source": {"records": [{"type": "MX", "values": [mx]}, {"type": "TXT", "values": [text]}]}});
    let path =
        bind(cluster, "mail", json!({"names": ["example.com"], "source": records("10 mail.example.net")["source"]}));
    ready(cluster, &path, "True");
    edit(cluster, &path, records("mail.example.net"));
    ready_saying(cluster, &path, "False/Invalid", "like 10 mail.example.com");
    operator.relaunch();
    operator.wait_until_ready();
    wait::until_eq("the provider", || operator.metric("dns_provider_up"), 1.0);
    cluster.settled_writes();
    assert_eq!(server.values("example.com", "MX"), ["10 mail.example.net.", "20 backup.example.net."]);
    assert_eq!(server.values("example.com", "TXT"), [text.as_str()]);
    remove(cluster, &path);
    assert_eq!((server.values("example.com", "MX").len(), server.values("example.com", "TXT").len()), (1, 0));
}

#[test]
fn names_that_would_not_resolve_are_refused_when_the_zone_is_transferred() {
    if programs::needs(&["named"]) {
        hidden_names_are_refused(true);
    }
}

#[test]
fn names_that_would_not_resolve_are_refused_when_each_is_queried() {
    if programs::needs(&["named"]) {
        hidden_names_are_refused(false);
    }
}

#[test]
fn a_built_in_provider_says_what_keeps_others_from_using_it() {
    if !programs::needs(&["named"]) {
        return;
    }
    let cluster = &Cluster::start();
    let operator = Operator::start(cluster, &[ONLY_DNS]);
    let provider = provide(cluster, "shops", json!({"zones": ["example.com"], "builtin": {}}));
    ready_saying(cluster, &provider, "True/Serving", "builtin.nameservers must be set");
    let address =
        || cluster.get("/api/v1/namespaces/moorline-system/services/moorline-dns")["spec"]["clusterIPs"].take();
    wait::until("the default name server's address", || {
        json!(dns::values(operator.dns, "ns.example.com", "A")) == address()
    });

    edit(cluster, &provider, json!({"builtin": {"nameservers": ["dns1.example.com"]}}));
    ready_saying(cluster, &provider, "False/NoNameserverAddress", "dns1.example.com");
    bind(cluster, "dns1", pointing(&["dns1.example.com"], &["192.0.2.53"]));
    ready(cluster, &provider, "True/Serving");

    // This secondary expects its primary at another address, and so does not heed the operator.
    let address = ports::reserve();
    let secondary = Nameserver::bind_secondary(address, ([127, 0, 0, 2], operator.dns.port()).into());
    edit(cluster, &provider, json!({"builtin": {"notify": [address], "allowTransfer": ["127.0.0.0/8"]}}));
    ready_saying(cluster, &provider, "False/NotifyRefused", "allow-notify");
    drop(secondary);
    let _secondary = Nameserver::bind_secondary(address, operator.dns);
    ready(cluster, &provider, "True/Serving");
}
