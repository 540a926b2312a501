//! The built-in server, with no external provider.

use std::net::TcpStream;

use hickory_proto::{op::Edns, rr::rdata::opt::EdnsOption};
use serde_json::json;
use support::{
    cluster::{API, Cluster},
    crowd::{Crowd, assert_flood_is_cut_off},
    dns,
    operator::Operator,
    wait,
};

use super::{ONLY_DNS, bind, binding_path, edit, pointing, provide, ready};

const SHOPS: &str = "shops.moorline.internal";

fn cluster_with_shops() -> Cluster {
    let cluster = Cluster::start();
    for number in 1..=3 {
        let labels = json!({"metadata": {"labels": {"site-kind": "shop"}}});
        cluster.add_node(&format!("shop-{number}"), &format!("192.0.2.{number}"), &labels);
    }
    cluster.add_node("office", "192.0.2.9", &json!({}));
    for example in ["nodes", "alias", "targets", "provider-builtin"] {
        cluster.kubectl(&format!("apply -f examples/dns-{example}.yaml"));
    }
    cluster
}

#[test]
fn every_replica_serves_the_examples() {
    let cluster = cluster_with_shops();
    let (mut first, mut second) = (Operator::start(&cluster, &[ONLY_DNS]), Operator::start(&cluster, &[ONLY_DNS]));
    cluster.kubectl("wait --for=condition=Ready --timeout=120s --all dnsbindings");
    cluster.kubectl("wait --for=condition=Ready --timeout=120s --all dnsproviders");
    let rows = cluster.kubectl("get dnsbindings shops --no-headers");
    assert_eq!(
        rows.split_whitespace().skip(2).take(5).collect::<Vec<_>>(),
        ["(built-in)", "1", "3", "True", "Published"]
    );

    for server in [first.dns, second.dns] {
        assert_eq!(dns::values(server, "Shop-2.nodes.moorline.internal", "A"), ["192.0.2.2"]);
        assert_eq!(dns::values(server, "printer.moorline.internal", "AAAA"), ["2001:db8::200"]);
        assert_eq!(dns::values(server, "till.apps.moorline.internal", "A").len(), 3);
        let statuses = ["nodes.moorline.internal", "office.nodes.moorline.internal", "example.org"]
            .map(|name| dns::query(server, name, "A").status());
        assert_eq!(statuses, ["NOERROR", "NXDOMAIN", "REFUSED"]);
    }
    assert_eq!(first.metric("dns_queries_total{rcode=\"REFUSED\"}"), 1.0);
    // Only the leader has this metric, and either replica may have won the election.
    let up = |operator: &Operator| operator.metric("dns_provider_up{provider=\"sites\"}");
    wait::until_eq("the provider's metric", || up(&first) + up(&second), 1.0);

    only_ready_nodes_are_served(&cluster, &second);
    the_holder_keeps_its_name_until_it_goes(&cluster, &second);
    the_serial_agrees_and_moves_only_with_the_records(&cluster, &mut first, &mut second);
    a_suspended_binding_keeps_all_its_records_through_a_restart(&cluster, &mut second);
}

fn only_ready_nodes_are_served(cluster: &Cluster, operator: &Operator) {
    for (status, count) in [("False", 2), ("True", 3), ("Unknown", 2)] {
        cluster.report_node("shop-1", status);
        // Node events arrive in order, so once this new node is served, the report has been seen too.
        cluster.add_node(&status.to_lowercase(), "192.0.2.99", &json!({}));
        let spec = json!({"names": [format!("{status}.moorline.internal")], "source": {"alias": format!("node/{status}/internal")}});
        bind(cluster, &status.to_lowercase(), spec);
        dns::wait_for(operator.dns, &format!("{status}.moorline.internal"), "A", &["192.0.2.99"]);
        // Bindings are refreshed one at a time, so these may follow a moment later.
        let counts =
            || [SHOPS, "shop-1.nodes.moorline.internal"].map(|name| dns::values(operator.dns, name, "A").len());
        wait::until_eq(status, counts, [count, count - 2]);
        assert_eq!(dns::values(operator.dns, "flagship.moorline.internal", "A"), ["192.0.2.1"]);
    }
    cluster.report_node("shop-1", "True");
    wait::until_eq("the node's return", || dns::values(operator.dns, SHOPS, "A").len(), 3);
}

fn the_holder_keeps_its_name_until_it_goes(cluster: &Cluster, operator: &Operator) {
    let (name, older) = ("till.moorline.internal", binding_path("default", "printer"));
    let holder = bind(cluster, "till", pointing(&[name], &["192.0.2.50"]));
    ready(cluster, &holder, "True");
    // The status comes from the leader, and this replica may be behind it.
    dns::wait_for(operator.dns, name, "A", &["192.0.2.50"]);
    edit(cluster, &older, json!({"names": ["TILL.moorline.internal."]}));
    assert!(ready(cluster, &older, "False/Conflict").contains("default/till"));
    assert_eq!(dns::values(operator.dns, name, "A"), ["192.0.2.50"]);
    cluster.delete(&holder);
    ready(cluster, &older, "True");
    dns::wait_for(operator.dns, name, "A", &["192.0.2.200"]);
}

fn the_serial_agrees_and_moves_only_with_the_records(cluster: &Cluster, first: &mut Operator, second: &mut Operator) {
    let path = format!("{API}/dnsproviders/sites");
    let serial = || cluster.get(&path)["status"]["zones"][0]["serial"].as_u64().unwrap();
    let empty = serial();
    bind(cluster, "site", pointing(&["Web.default.sites.example.com"], &["192.0.2.7", "192.0.2.6"]));
    wait::until("a greater serial", || serial() > empty);
    let soa = format!("ns1.example.com. hostmaster.sites.example.com. {} 60 15 604800 5", serial());
    for operator in [first, second] {
        operator.relaunch();
        dns::wait_for(operator.dns, "sites.example.com", "SOA", &[&soa]);
    }
    cluster.settled_writes();
    assert!(soa.contains(&serial().to_string()));
}

fn a_suspended_binding_keeps_all_its_records_through_a_restart(cluster: &Cluster, operator: &mut Operator) {
    let (name, targets) = ("many.moorline.internal", (1..=90).map(|n| format!("198.51.100.{n}")).collect::<Vec<_>>());
    let path = bind(cluster, "many", json!({"names": [name], "source": {"targets": targets}}));
    ready(cluster, &path, "True/Published");
    edit(cluster, &path, json!({"suspend": true, "source": {"targets": ["192.0.2.1"]}}));
    ready(cluster, &path, "True/Suspended");
    operator.relaunch();
    operator.wait_until_ready();
    assert!(dns::over_udp(operator.dns, &dns::question(name, "A")).unwrap().0.truncation);
    assert_eq!(dns::values(operator.dns, name, "A").len(), 90);
    edit(cluster, &path, json!({"suspend": false}));
    dns::wait_for(operator.dns, name, "A", &["192.0.2.1"]);

    let spec = json!({"names": ["restored.moorline.internal"], "source": {"targets": targets}, "suspend": true});
    assert!(ready(cluster, &bind(cluster, "restored", spec), "True/Suspended").contains("answers for none"));
}

#[test]
fn clients_past_the_limits_are_dropped() {
    let cluster = cluster_with_shops();
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    wait::until_eq(SHOPS, || dns::values(operator.dns, SHOPS, "A").len(), 3);
    assert_flood_is_cut_off(&mut TcpStream::connect(operator.dns).unwrap(), &4097_u16.to_be_bytes());

    let (mut padded, mut edns) = (dns::question(SHOPS, "A"), Edns::new());
    edns.options_mut().insert(EdnsOption::Unknown(65_001, vec![0; 5000]));
    padded.set_edns(edns);
    assert_eq!(dns::over_udp(operator.dns, &padded).unwrap().status(), "FORMERR");

    let crowd = Crowd::beyond(512, operator.dns);
    assert_eq!(dns::values(operator.dns, SHOPS, "A").len(), 3);
    assert_eq!(dns::over_tcp(operator.dns, &dns::question(SHOPS, "A")).unwrap().values().len(), 3);
    crowd.wait_until_hung_up_on();
}

#[test]
fn bad_objects_affect_only_themselves() {
    let mut cluster = cluster_with_shops();
    let mut operator = Operator::start(&cluster, &[ONLY_DNS]);
    // The rival below must find its name already held.
    ready(&cluster, &binding_path("default", "shops"), "True");
    let unreadable = an_undecodable_binding_keeps_its_records(&cluster, &operator);
    let missing = |source| json!({"names": ["x.moorline.internal"], "source": source});
    for (name, spec, reason) in [
        ("no-zone", pointing(&["web.example.org"], &["192.0.2.1"]), "NoProvider"),
        ("denied", pointing(&["web.sites.example.com"], &["192.0.2.1"]), "NotAllowed"),
        ("misspelt", pointing(&["a..moorline.internal"], &["192.0.2.1"]), "InvalidName"),
        ("no-node", missing(json!({"alias": "node/gone/internal"})), "SourceNotFound"),
        ("rival", pointing(&[SHOPS], &["192.0.2.1"]), "Conflict"),
    ] {
        ready(&cluster, &bind(&cluster, name, spec), &format!("False/{reason}"));
    }
    ready(&cluster, &provide(&cluster, "bad-zone", json!({"zones": ["a..b"], "builtin": {}})), "False/Invalid");

    let settled = cluster.settled_writes();
    (1..=3).for_each(|number| cluster.report_node(&format!("shop-{number}"), "True"));
    cluster.kubectl("annotate --all dnsbindings poke=1");
    cluster.kubectl("annotate --all dnsproviders poke=1");
    assert_eq!(cluster.settled_writes(), settled);
    operator.relaunch();
    operator.wait_until_ready();
    assert_eq!(cluster.settled_writes(), settled);
    assert_eq!(dns::values(operator.dns, unreadable, "A"), ["192.0.2.8"]);

    cluster.plane.kill_api_server();
    assert_eq!(dns::values(operator.dns, SHOPS, "A").len(), 3);
}

/// Returns the binding's DNS name.
fn an_undecodable_binding_keeps_its_records(cluster: &Cluster, operator: &Operator) -> &'static str {
    let name = "later.moorline.internal";
    let path = bind(cluster, "later", pointing(&[name], &["192.0.2.8"]));
    ready(cluster, &path, "True");
    let choices = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/whenNoneReady/enum";
    cluster.kubectl(&format!(
        r#"patch crd dnsbindings.moorline.dev --type=json -p [{{"op":"remove","path":"{choices}"}}]"#
    ));
    wait::until_ok("the wider schema", || {
        cluster.request("PATCH", &path, &json!({"spec": {"whenNoneReady": "Guess"}}))
    });
    assert!(ready(cluster, &path, "False/Invalid").contains("Guess"));
    assert_eq!(dns::values(operator.dns, name, "A"), ["192.0.2.8"]);
    name
}
