//! `moorline check` resolves an external provider's names. The system tests run its pods.

use serde_json::Value;
use support::{
    cluster::{Cluster, items, text},
    operator::Operator,
    programs,
    servers::nameserver::Nameserver,
};

use super::{ONLY_DNS, bind, pointing, provide, ready};

#[test]
fn a_name_counts_only_if_the_resolver_sees_what_was_published() {
    if !programs::needs(&["named"]) {
        return;
    }
    let (cluster, server) = (Cluster::start(), Nameserver::bind(true, ""));
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    provide(&cluster, "corp", server.spec(&cluster));
    ready(&cluster, &bind(&cluster, "web", pointing(&["*.web.example.com"], &["192.0.2.1", "2001:db8::1"])), "True");
    ready(&cluster, &bind(&cluster, "alias", pointing(&["alias.example.com"], &["Other.Example.com"])), "True");
    let names = |resolver: &Nameserver| -> Vec<String> {
        let mut check = programs::moorline();
        check.args(["check", "-o", "json", &format!("--resolver={}", resolver.address), "--kubeconfig"]);
        let report: Value =
            serde_json::from_slice(&check.arg(&cluster.admin_kubeconfig).output().unwrap().stdout).unwrap();
        let findings = items(&report["findings"]).filter(|finding| finding["subject"] == "names");
        findings.map(|finding| format!("{} {}", text(&finding["level"]), text(&finding["message"]))).collect()
    };
    assert_eq!(names(&server), ["ok The names of the provider corp resolve (3 of 3 probes)."]);

    let stale = names(&Nameserver::bind(true, "*.web A 192.0.2.9\nalias CNAME other")).join("\n");
    assert_eq!(stale.matches("failure").count(), 2, "{stale}");
    assert!(stale.contains("lacks 192.0.2.1, and has 192.0.2.9") && stale.contains("has no AAAA record"), "{stale}");
}
