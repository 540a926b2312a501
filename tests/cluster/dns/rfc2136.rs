//! The RFC 2136 provider, against a BIND zone that others write to as well.

use serde_json::json;
use support::{
    cluster::{API, Cluster},
    dns,
    operator::Operator,
    ports, programs,
    servers::nameserver::{CHILD_ZONE, Nameserver, SECOND_ZONE},
    wait,
};

use super::{
    ONLY_DNS, add_service, balance, bind, edit, plan, pointing, problems, provide, ready, ready_saying, remove,
    run_plan, throughout,
};

const FOREIGN_RECORDS: &str = r#"
@ TXT "v=spf1 -all"
taken CNAME elsewhere.example.net.
theirs A 203.0.113.1
mail MX 10 ns
*.wild A 203.0.113.2
old A 192.0.2.40
old TXT "heritage=external-dns,external-dns/owner=legacy,external-dns/resource=service/default/old"
a-old TXT "heritage=external-dns,external-dns/owner=legacy,external-dns/resource=service/default/old"
"#;

struct Fixture {
    cluster: Cluster,
    server: Nameserver,
    operator: Operator,
    provider: String,
}

fn fixture(transfers: bool) -> Option<Fixture> {
    fixture_transferring(|_| transfers)
}

fn fixture_transferring(transfers: impl Fn(&str) -> bool) -> Option<Fixture> {
    programs::needs(&["named"]).then(|| {
        let (cluster, server) = (Cluster::start(), Nameserver::bind_transferring(transfers, FOREIGN_RECORDS));
        let operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-owner-id=east"]);
        let provider = provide(&cluster, "corp", server.spec(&cluster));
        ready(&cluster, &provider, "True");
        Fixture { cluster, server, operator, provider }
    })
}

#[track_caller]
fn wait_for_managed_zones(cluster: &Cluster, provider: &str, zones: &[&str]) {
    wait::until_eq("the managed zones", || cluster.get(provider)["status"]["managedZones"].take(), json!(zones));
}

/// How many of the zone's records contain `text`, in their name or in their value.
fn count_records(server: &Nameserver, zone: &str, text: &str) -> usize {
    dns::query(server.address, zone, "AXFR").lines().iter().filter(|line| line.contains(text)).count()
}

fn count_transfers(server: &Nameserver) -> usize {
    server.process.log().matches("AXFR started").count()
}

#[track_caller]
fn wait_for_three_more_transfers(server: &Nameserver) {
    let earlier = count_transfers(server);
    wait::until("three more transfers", || count_transfers(server) >= earlier + 3);
}

#[test]
fn records_come_and_go_without_touching_foreign_ones() {
    let Some(mut fixture) = fixture(true) else { return };
    let before = fixture.server.records();
    twenty_good_names_are_published_and_four_bad_ones_reported_singly(&fixture);
    the_apex_a_wildcard_and_a_63_byte_label_come_and_go_with_no_churn(&mut fixture);
    a_load_balancer_flips_to_a_host_name_and_back_with_no_nxdomain(&fixture);
    a_node_port_service_gets_srv_records_and_follows_its_local_endpoints(&fixture);
    assert_eq!(fixture.server.records(), before);
    a_name_that_someone_else_takes_over_is_not_overwritten(&fixture);
}

fn twenty_good_names_are_published_and_four_bad_ones_reported_singly(Fixture { cluster, server, .. }: &Fixture) {
    let long = format!("{}.example.com", "a".repeat(64));
    let good: Vec<_> = (0..19).map(|n| format!("good-{n}.example.com")).chain(["Bücher.example.com".into()]).collect();
    let bad = ["a..example.com", &long, "denied.example.com", "taken.example.com"];
    let names: Vec<_> = good.iter().map(String::as_str).chain(bad).collect();
    let path = bind(cluster, "mixed", pointing(&names, &["192.0.2.1"]));
    assert_eq!(cluster.wait_for_condition(&path, "Ready", "False")["status"]["recordCount"], 20);
    let reasons = ["InvalidName", "InvalidName", "ProviderError", "Conflict"];
    assert_eq!(problems(cluster, &path), bad.iter().zip(reasons).map(|(n, r)| format!("{n} {r}")).collect::<Vec<_>>());
    assert_eq!(server.records().iter().filter(|line| line.ends_with("\t192.0.2.1")).count(), 20);
    assert_eq!(server.values("xn--bcher-kva.example.com", "A"), ["192.0.2.1"]);
    remove(cluster, &path);
}

fn the_apex_a_wildcard_and_a_63_byte_label_come_and_go_with_no_churn(fixture: &mut Fixture) {
    let Fixture { cluster, server, operator, provider } = fixture;
    let long = format!("{}.example.com", "a".repeat(63));
    let names = ["example.com", &long, "*.Apps.example.com", "MiXed.Example.com."];
    let path = bind(cluster, "apex", pointing(&names, &["192.0.2.9", "2001:db8::1", "192.0.2.10", "192.0.2.1"]));
    ready(cluster, &path, "True");
    for name in ["example.com", &long, "any.apps.example.com", "mixed.example.com"] {
        assert_eq!(server.values(name, "A").len(), 3, "{name}");
    }
    let marker = "heritage=moorline,v=1,owner=east,provider=corp,types=A+AAAA";
    assert_eq!(server.values("_moorline.example.com", "TXT"), [marker]);

    let serial = server.serial();
    let updates = server.process.log().matches("adding an RR").count();
    edit(cluster, provider, json!({"resyncInterval": "1s"}));
    operator.relaunch();
    wait_for_three_more_transfers(server);
    assert_eq!((server.serial(), server.process.log().matches("adding an RR").count()), (serial, updates));

    edit(cluster, provider, json!({"resyncInterval": "1h"}));
    ready(cluster, provider, "True");
    let earlier = count_transfers(server);
    remove(cluster, &path);
    assert_eq!((server.values("example.com", "A").len(), server.values(&long, "A").len()), (0, 0));
    assert_eq!(server.values("example.com", "TXT"), ["v=spf1 -all"]);
    assert_eq!(count_transfers(server), earlier, "a change must not read the whole zone");
}

fn a_load_balancer_flips_to_a_host_name_and_back_with_no_nxdomain(Fixture { cluster, server, .. }: &Fixture) {
    let (name, spec) = ("lb.example.com", json!({"type": "LoadBalancer", "ports": [{"port": 80}]}));
    let service = add_service(cluster, "default", json!({"name": "lb"}), spec);
    let path = bind(cluster, "lb", json!({"names": [name], "source": {"service": {"name": "lb"}}}));
    ready(cluster, &path, "False/SourceNotFound");
    balance(cluster, &service, json!({"ip": "192.0.2.80"}));
    ready(cluster, &path, "True");
    throughout(
        "the name had an answer",
        || !dns::query(server.address, name, "A").0.answers.is_empty(),
        || {
            for _ in 0..3 {
                balance(cluster, &service, json!({"hostname": "lb.example.net"}));
                dns::wait_for(server.address, name, "CNAME", &["lb.example.net."]);
                balance(cluster, &service, json!({"ip": "192.0.2.80"}));
                dns::wait_for(server.address, name, "A", &["192.0.2.80"]);
            }
            // The server would silently ignore the CNAME, after deleting the address.
            server.replace(name, "TXT", Some("a stranger's"));
            balance(cluster, &service, json!({"hostname": "lb.example.net"}));
            assert!(ready(cluster, &path, "False/Conflict").contains("TXT"));
        },
    );
    server.replace(name, "TXT", None);
    ready(cluster, &path, "True");
    remove(cluster, &path);
}

fn a_node_port_service_gets_srv_records_and_follows_its_local_endpoints(Fixture { cluster, server, .. }: &Fixture) {
    let (name, ports) = ("np.example.com", json!([{"name": "dns", "protocol": "UDP", "port": 53, "nodePort": 30053}]));
    (1..=3).for_each(|n| drop(cluster.add_node(&format!("n{n}"), &format!("192.0.2.{n}"), &json!({}))));
    let service = add_service(cluster, "default", json!({"name": "np"}), json!({"type": "NodePort", "ports": ports}));
    let path = bind(cluster, "np", json!({"names": [name], "source": {"service": {"name": "np"}}}));
    ready(cluster, &path, "True");
    assert_eq!(server.values("_dns._udp.np.example.com", "SRV"), ["0 50 30053 np.example.com."]);
    // The binding can be Ready before the operator has seen the last node.
    wait::until_eq("all three nodes", || server.values(name, "A").len(), 3);
    let endpoint = |node, ready| json!({"addresses": ["10.9.0.1"], "nodeName": node, "conditions": {"ready": ready}});
    let slice = json!({
        "metadata": {"name": "np-1", "labels": {"kubernetes.io/service-name": "np"}},
        "addressType": "IPv4",
        "endpoints": [endpoint("n1", false), endpoint("n2", true)],
    });
    cluster.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", &slice);
    cluster.patch(&service, &json!({"spec": {"externalTrafficPolicy": "Local"}}));
    dns::wait_for(server.address, name, "A", &["192.0.2.2"]);
    remove(cluster, &path);
}

fn a_name_that_someone_else_takes_over_is_not_overwritten(Fixture { cluster, server, .. }: &Fixture) {
    let name = "raced.example.com";
    let path = bind(cluster, "raced", pointing(&[name], &["192.0.2.1"]));
    ready(cluster, &path, "True");
    server.replace("_moorline.raced.example.com", "TXT", None);
    server.replace(name, "A", Some("203.0.113.7"));
    edit(cluster, &path, json!({"source": {"targets": ["192.0.2.2"]}}));
    ready(cluster, &path, "False/Conflict");
    remove(cluster, &path);
    assert_eq!(server.values(name, "A"), ["203.0.113.7"]);
}

#[test]
fn a_record_of_external_dns_is_adopted_with_no_gap() {
    let Some(Fixture { cluster, server, provider, .. }) = &fixture(true) else { return };
    let name = "old.example.com";
    let path = bind(cluster, "old", pointing(&[name], &["192.0.2.41"]));
    assert!(ready(cluster, &path, "False/Conflict").contains("\"legacy\""));
    edit(cluster, provider, json!({"adopt": {"owners": ["legacy"]}, "dryRun": true}));
    ready(cluster, &path, "False/DryRun");
    assert_eq!(plan(cluster, "corp"), ["adopt old.example.com"]);
    let (_, diff) = run_plan(cluster, &[]);
    assert!(
        diff.contains("- old.example.com 300 A 192.0.2.40\n") && diff.contains("+ old.example.com 30 A 192.0.2.41\n"),
        "{diff}"
    );
    let serial = server.serial();
    edit(cluster, provider, json!({"dryRun": false}));
    ready(cluster, &path, "True");
    assert_eq!((server.values(name, "A"), server.serial()), (vec!["192.0.2.41".into()], serial + 1));
    assert!(!server.records().concat().contains("external-dns"));
}

#[test]
fn ownership_is_respected_without_zone_transfers() {
    let Some(Fixture { cluster, server, mut operator, provider }) = fixture(false) else { return };
    // A slow first read makes the provider Ready before the transfer has been refused.
    wait::until("the remark", || ready(&cluster, &provider, "True").contains("refuses to transfer example.com"));
    let theirs = bind(&cluster, "theirs", pointing(&["theirs.example.com"], &["192.0.2.1"]));
    assert!(ready(&cluster, &theirs, "False/Conflict").contains("not Moorline's"));
    let beside_mx = bind(&cluster, "mail", pointing(&["mail.example.com"], &["lb.example.net"]));
    ready(&cluster, &beside_mx, "False/Conflict");
    remove(&cluster, &theirs);
    assert_eq!((server.values("theirs.example.com", "A"), server.serial()), (vec!["203.0.113.1".into()], 1));

    // A foreign wildcard answers for this name, but the name itself is free.
    let ours = bind(&cluster, "ours", pointing(&["a.wild.example.com"], &["192.0.2.1"]));
    ready(&cluster, &ours, "True");
    operator.process.stop();
    edit(&cluster, &ours, json!({"names": ["b.wild.example.com"]}));
    operator.relaunch();
    ready(&cluster, &ours, "True");
    assert_eq!(
        ["a", "b"].map(|label| server.values(&format!("{label}.wild.example.com"), "A")),
        [["203.0.113.2"], ["192.0.2.1"]]
    );

    edit(&cluster, &provider, json!({"adopt": {"owners": ["legacy"]}}));
    ready(&cluster, &bind(&cluster, "old", pointing(&["old.example.com"], &["192.0.2.41"])), "True");
    assert_eq!(server.values("a-old.example.com", "TXT"), [""; 0]);
}

#[test]
fn a_zone_that_left_while_the_operator_was_down_is_cleaned_up() {
    for transfers in [true, false] {
        let Some(Fixture { cluster, server, mut operator, provider }) = fixture(transfers) else { return };
        // The server does not have the second zone, as when an administrator has deleted it there first.
        edit(&cluster, &provider, json!({"zones": ["example.com", "gone.example"]}));
        let web = bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"]));
        let forced = bind(&cluster, "forced", pointing(&["forced.example.com"], &["192.0.2.2"]));
        let stuck = bind(&cluster, "stuck", pointing(&["stuck.gone.example"], &["192.0.2.3"]));
        for (binding, expected) in [(&web, "True"), (&forced, "True"), (&stuck, "False/ProviderError")] {
            ready(&cluster, binding, expected);
        }
        wait_for_managed_zones(&cluster, &provider, &["example.com", "gone.example"]);

        operator.process.stop();
        edit(&cluster, &provider, json!({"zones": [SECOND_ZONE]}));
        cluster.patch(&forced, &json!({"metadata": {"finalizers": null}}));
        remove(&cluster, &forced);
        operator.relaunch();
        wait_for_managed_zones(&cluster, &provider, &[SECOND_ZONE]);
        let left = ["web", "_moorline.web", "forced", "theirs"].map(|label| {
            let name = format!("{label}.example.com");
            server.values(&name, "A").len() + server.values(&name, "TXT").len()
        });
        // Only a transfer finds a name that no binding remembers.
        assert_eq!(left, [0, 0, usize::from(!transfers), 1]);
        remove(&cluster, &stuck);
    }
}

#[test]
fn a_name_moves_between_a_zone_and_its_child() {
    let Some(fixture @ Fixture { cluster, server, provider, .. }) = &fixture(true) else { return };
    let name = format!("web.{CHILD_ZONE}");
    let counts = || [SECOND_ZONE, CHILD_ZONE].map(|zone| count_records(server, zone, &name));
    bind(cluster, "web", pointing(&[&name], &["192.0.2.1"]));
    a_child_that_the_server_lacks_takes_no_name_away(fixture);
    // A name has two records: its address and its marker.
    for (zones, expected) in [
        (&[SECOND_ZONE][..], [2, 0]),
        (&[CHILD_ZONE, SECOND_ZONE], [0, 2]),
        (&[SECOND_ZONE], [2, 0]),
        (&[CHILD_ZONE], [0, 2]),
        (&[SECOND_ZONE], [2, 0]),
    ] {
        edit(cluster, provider, json!({"zones": zones, "resyncInterval": "1s"}));
        wait::until_eq("the records in the parent and in the child", counts, expected);
    }
    edit(cluster, provider, json!({"zones": [CHILD_ZONE, SECOND_ZONE], "dryRun": true}));
    let (_, planned) = run_plan(cluster, &[]);
    let has_line = |sign, end| planned.lines().any(|line| line.trim().starts_with(sign) && line.ends_with(end));
    assert!(has_line('+', "192.0.2.1") && has_line('-', "192.0.2.1 (in the zone second.example)"), "{planned}");
    edit(cluster, provider, json!({"zones": [SECOND_ZONE], "dryRun": false}));
    wait_for_managed_zones(cluster, provider, &[SECOND_ZONE]);

    a_delegation_stays_in_the_parent_until_the_provider_goes(fixture);
    assert_eq!(counts(), [0, 0]);
}

fn a_child_that_the_server_lacks_takes_no_name_away(Fixture { cluster, server, provider, .. }: &Fixture) {
    let name = "web.absent.example.com";
    let path = bind(cluster, "early", pointing(&[name], &["192.0.2.3"]));
    ready(cluster, &path, "True");
    let list_the_child = || {
        edit(cluster, provider, json!({"zones": ["example.com", "absent.example.com"]}));
        ready_saying(cluster, provider, "True", "absent.example.com");
        edit(cluster, &path, json!({"source": {"targets": ["192.0.2.4"]}}));
        ready(cluster, &path, "False/ProviderError");
    };
    throughout("the name resolves", || server.values(name, "A") == ["192.0.2.3"], list_the_child);
    edit(cluster, provider, json!({"zones": ["example.com"]}));
    remove(cluster, &path);
}

fn a_delegation_stays_in_the_parent_until_the_provider_goes(Fixture { cluster, server, provider, .. }: &Fixture) {
    let in_parent = |text: &str| count_records(server, SECOND_ZONE, text) > 0;
    edit(cluster, provider, json!({"allowedTypes": ["A", "NS"]}));
    let source = json!({"records": [{"type": "NS", "values": ["ns.example.net"]}]});
    let delegation = bind(cluster, "delegation", json!({"names": [CHILD_ZONE], "source": source}));
    ready(cluster, &delegation, "True");

    let publish_the_apex = || {
        let apex = bind(cluster, "apex", pointing(&[CHILD_ZONE], &["192.0.2.2"]));
        ready(cluster, &apex, "True");
        assert_eq!(server.values(CHILD_ZONE, "A"), ["192.0.2.2"]);
        apex
    };
    let list_the_child = || {
        edit(cluster, provider, json!({"zones": [CHILD_ZONE, SECOND_ZONE]}));
        wait::until("the child's other name to leave the parent", || !in_parent("192.0.2.1"));
        ready_saying(cluster, &delegation, "False/InvalidName", "apex");
        let apex = publish_the_apex();
        remove(cluster, &apex);
        assert_eq!(server.values(CHILD_ZONE, "A"), [""; 0]);

        edit(cluster, provider, json!({"zones": [CHILD_ZONE]}));
        ready(cluster, provider, "True");
        publish_the_apex();
    };
    throughout("the parent delegates the child", || in_parent("ns.example.net"), list_the_child);
    let managed = cluster.wait_for_condition(provider, "Ready", "True")["status"]["managedZones"].take();
    assert!(managed.as_array().unwrap().contains(&SECOND_ZONE.into()), "{managed}");
    remove(cluster, provider);
    assert!(!in_parent("ns.example.net") && !in_parent("_moorline"));
    assert_eq!(server.values(CHILD_ZONE, "A"), [""; 0]);
}

#[test]
fn a_name_stays_in_the_parent_too_while_its_child_zone_cannot_be_transferred() {
    let Some(Fixture { cluster, server, provider, .. }) = &fixture_transferring(|zone| zone != CHILD_ZONE) else {
        return;
    };
    let name = format!("web.{CHILD_ZONE}");
    let count_in_parent = || count_records(server, SECOND_ZONE, &name);
    // A query for the name finds the child zone, so it is published in the parent only after a transfer.
    edit(cluster, provider, json!({"zones": [SECOND_ZONE], "resyncInterval": "1s"}));
    let path = bind(cluster, "web", pointing(&[&name], &["192.0.2.1"]));
    ready(cluster, &path, "True");
    assert_eq!(count_in_parent(), 2);

    edit(cluster, provider, json!({"zones": [CHILD_ZONE]}));
    // The server answers from the child, so this shows that the name has been published there.
    dns::wait_for(server.address, &name, "A", &["192.0.2.1"]);
    ready_saying(cluster, provider, "True", &format!("refuses to transfer {CHILD_ZONE}"));
    wait_for_three_more_transfers(server);
    assert_eq!(count_in_parent(), 2);
    wait_for_managed_zones(cluster, provider, &[CHILD_ZONE, SECOND_ZONE]);
}

#[test]
fn the_plan_shows_no_adoptable_records_in_a_zone_that_has_left() {
    let Some(Fixture { cluster, server: _server, mut operator, provider }) = fixture(true) else { return };
    wait_for_managed_zones(&cluster, &provider, &["example.com"]);
    // With no operator, the zone stays in the status after it has left the spec.
    operator.process.stop();
    for (zone, is_shown) in [("example.com", true), (SECOND_ZONE, false)] {
        edit(&cluster, &provider, json!({"zones": [zone], "adopt": {"owners": ["legacy"]}}));
        let (succeeded, planned) = run_plan(&cluster, &[]);
        assert!(succeeded && planned.contains("unwanted old.example.com") == is_shown, "{zone}: {planned}");
    }
}

#[test]
fn a_zone_in_which_knot_refuses_the_key_does_not_stop_the_others() {
    if !programs::needs(&["knotd"]) {
        return;
    }
    let (cluster, server) = (Cluster::start(), Nameserver::knot());
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    let mut spec = server.spec(&cluster);
    spec["zones"] = json!([SECOND_ZONE, "example.com"]);
    let provider = provide(&cluster, "corp", spec);
    let refused = bind(&cluster, "refused", pointing(&[&format!("web.{SECOND_ZONE}")], &["192.0.2.1"]));
    ready_saying(&cluster, &refused, "False/ProviderError", "Let the key update it");
    ready_saying(&cluster, &provider, "True", SECOND_ZONE);
    ready(&cluster, &bind(&cluster, "web", pointing(&["web.example.com"], &["192.0.2.2"])), "True");

    edit(&cluster, &provider, json!({"zones": ["example.com"]}));
    wait_for_managed_zones(&cluster, &provider, &["example.com"]);
    ready(&cluster, &provider, "True");
    remove(&cluster, &refused);
}

#[test]
fn large_changes_are_batched_or_capped() {
    let Some(Fixture { cluster, server, .. }) = &fixture(true) else { return };
    let stem = format!("{0}.{0}.{0}.example.com", "x".repeat(60));
    cluster.add_node("n0", "192.0.2.1", &json!({}));
    for group in 0..4 {
        let names: Vec<_> = (0..250).map(|n| format!("name-{group}-{n}.{stem}")).collect();
        bind(cluster, &format!("long-{group}"), json!({"names": names, "source": {"alias": "node/n0/internal"}}));
    }
    let count = |address: &str| server.records().iter().filter(|line| line.ends_with(address)).count();
    (0..4)
        .for_each(|group| drop(ready(cluster, &format!("{API}/namespaces/default/dnsbindings/long-{group}"), "True")));
    assert_eq!(count("\t192.0.2.1"), 1000);
    let serial = server.serial();
    let addresses = json!([{"type": "InternalIP", "address": "192.0.2.2"}]);
    cluster.patch("/api/v1/nodes/n0/status", &json!({"status": {"addresses": addresses}}));
    wait::until_eq("the changed names", || count("\t192.0.2.2"), 1000);
    assert!(server.serial() - serial < 100, "they must travel in batches");

    (1..150).for_each(|n| drop(cluster.add_node(&format!("n{n}"), &format!("10.0.0.{n}"), &json!({}))));
    let all = bind(cluster, "all", json!({"names": ["all.example.com"], "source": {"nodes": {}}}));
    assert!(ready(cluster, &all, "True/Capped").contains("100"));
    assert_eq!(server.values("all.example.com", "A").len(), 100);
    edit(cluster, &all, json!({"maxAddresses": 150}));
    assert!(ready(cluster, &all, "False/ProviderError").contains("maxAddresses"));
    assert_eq!(server.values("all.example.com", "A").len(), 100);
}

#[test]
fn a_bind_secondary_follows_the_builtin_server() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, address) = (Cluster::start(), ports::reserve());
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    let builtin = json!({"nameservers": ["ns.example.net"], "notify": [address]});
    let provider = provide(&cluster, "own", json!({"zones": ["example.com"], "builtin": builtin}));
    ready(&cluster, &provider, "True");
    assert_eq!(dns::query(operator.dns, "example.com", "AXFR").status(), "REFUSED");
    edit(&cluster, &provider, json!({"builtin": {"allowTransfer": ["127.0.0.0/8"]}}));
    ready(&cluster, &provider, "True");

    let secondary = Nameserver::bind_secondary(address, operator.dns);
    let path = bind(&cluster, "web", pointing(&["*.web.example.com"], &["192.0.2.1"]));
    dns::wait_for(address, "a.web.example.com", "A", &["192.0.2.1"]);
    edit(&cluster, &path, json!({"source": {"targets": ["192.0.2.2"]}}));
    dns::wait_for(address, "a.web.example.com", "A", &["192.0.2.2"]);
    wait::until("the serials to agree", || {
        cluster.get(&provider)["status"]["zones"][0]["serial"] == secondary.serial()
    });
}

#[test]
fn a_name_moves_between_providers_with_no_gap() {
    let Some(Fixture { cluster, server, .. }) = &fixture(true) else { return };
    let (name, through) = ("web.example.com", |provider| json!({"provider": provider}));
    let path = bind(cluster, "web", pointing(&[name], &["192.0.2.1"]));
    ready(cluster, &path, "True");
    let mut spec = server.spec(cluster);
    spec["rfc2136"]["tsig"]["secretRef"]["name"] = json!("later");
    let second = provide(cluster, "second", spec);
    // If the operator saw the binding's edit before this provider, it would rightly withdraw the name.
    ready(cluster, &second, "False/SecretNotFound");
    throughout(
        "the name had its address",
        || server.values(name, "A") == ["192.0.2.1"],
        || {
            edit(cluster, &path, through("second"));
            ready(cluster, &path, "False/ProviderError");
            edit(cluster, &second, server.spec(cluster));
            ready(cluster, &path, "True");
            assert!(server.values("_moorline.web.example.com", "TXT")[0].contains("provider=second"));

            let rival = bind(cluster, "rival", pointing(&[name], &["192.0.2.2"]));
            assert!(ready(cluster, &rival, "False/Conflict").contains("DnsProvider second"));
            remove(cluster, &rival);
        },
    );
    remove(cluster, &path);
    assert_eq!(server.values(name, "A"), [""; 0]);
}

#[test]
fn uninstall_removes_the_records_unless_told_to_keep_them() {
    for (flags, left) in [(&[][..], 0), (&["--keep-records"], 1)] {
        let Some(Fixture { cluster, server, .. }) = &fixture(true) else { return };
        ready(cluster, &bind(cluster, "web", pointing(&["web.example.com"], &["192.0.2.1"])), "True");
        let mut uninstall = programs::moorline();
        let output = uninstall
            .args(["uninstall", "--yes"])
            .args(flags)
            .arg("--kubeconfig")
            .arg(&cluster.admin_kubeconfig)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(server.values("web.example.com", "A").len(), left, "{flags:?}");
    }
}

#[test]
fn a_restored_name_is_not_moved_below_a_delegation() {
    if !programs::needs(&["named"]) {
        return;
    }
    let marker = "heritage=moorline,v=1,owner=east,provider=corp,types=A";
    let name = format!("web.{CHILD_ZONE}");
    for transfers in [true, false] {
        let (cluster, server) = (Cluster::start(), Nameserver::bind(transfers, ""));
        server.replace_in(SECOND_ZONE, CHILD_ZONE, "NS", Some("ns.example.net."));
        server.replace_in(CHILD_ZONE, &name, "A", Some("192.0.2.1"));
        server.replace_in(CHILD_ZONE, &format!("_moorline.{name}"), "TXT", Some(marker));
        let provider = provide(&cluster, "corp", server.spec(&cluster));
        edit(&cluster, &provider, json!({"zones": [SECOND_ZONE]}));
        let status = json!({"status": {"managedZones": ["example.com", CHILD_ZONE]}});
        cluster.patch(&format!("{provider}/status"), &status);
        let _operator = Operator::start(&cluster, &[ONLY_DNS, "--dns-owner-id=east"]);
        ready_saying(&cluster, &provider, "True", if transfers { "1 marked name" } else { "Allow transfers" });

        ready_saying(&cluster, &bind(&cluster, "web", pointing(&[&name], &["192.0.2.1"])), "False", "delegat");
        assert_eq!(server.values(&name, "A"), ["192.0.2.1"]);
        if !transfers {
            // No name can have moved from example.com, but nothing has shown that the child is empty.
            wait_for_managed_zones(&cluster, &provider, &[SECOND_ZONE, CHILD_ZONE]);
        }
    }
}
