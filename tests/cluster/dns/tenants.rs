//! What a tenant may publish, what a tenant is told, and the metrics about tenants.

use serde_json::json;
use support::{
    cluster::Cluster,
    dns,
    operator::{Operator, http_get},
    programs, wait,
};

use super::{ONLY_DNS, bind, bind_in, edit, pointing, provide, ready, remove};

#[test]
fn failed_bindings_are_counted_while_they_fail() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    let series = || {
        let (_, page) = http_get(operator.metrics, "/metrics").unwrap();
        page.lines().filter_map(|line| line.strip_prefix("moorline_dns_bindings_failed")).collect::<String>()
    };
    let [fixed, deleted] = ["a", "b"].map(|name| bind(&cluster, name, pointing(&["web.example.org"], &["192.0.2.1"])));
    wait::until_eq("the series", series, r#"{binding_namespace="default",reason="NoProvider"} 2"#);
    edit(&cluster, &fixed, json!({"names": ["web.moorline.internal"]}));
    remove(&cluster, &deleted);
    wait::until_eq("the series", series, "");
    assert!(!operator.process.log().contains("ERROR"));
}

#[test]
fn not_allowed_lists_the_allowed_names() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    let allowed = ["*.{namespace}.moorline.internal"];
    provide(&cluster, "own", json!({"zones": ["moorline.internal"], "allowedNames": allowed, "builtin": {}}));
    let path = bind(&cluster, "all", pointing(&["*.moorline.internal"], &["192.0.2.1"]));
    assert!(ready(&cluster, &path, "False/NotAllowed").contains("It allows *.default.moorline.internal."));
}

#[test]
fn a_provider_serves_only_selected_namespaces() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[ONLY_DNS]);
    let selector = json!({"matchLabels": {"dns": "public"}});
    provide(&cluster, "public", json!({"zones": ["example.com"], "namespaceSelector": selector, "builtin": {}}));
    cluster.add_namespace("tenant");
    let path = bind_in(&cluster, "tenant", "web", pointing(&["web.example.com"], &["192.0.2.1"]));
    for (label, condition, expected) in
        [("no", "False/NotAllowed", &[][..]), ("public", "True", &["192.0.2.1"]), ("no", "False/NotAllowed", &[])]
    {
        cluster.kubectl(&format!("label --overwrite namespace tenant dns={label}"));
        ready(&cluster, &path, condition);
        // The built-in server is updated before the status is written.
        assert_eq!(dns::values(operator.dns, "web.example.com", "A"), expected);
    }
}

#[test]
fn the_plan_tells_a_tenant_what_to_run_instead() {
    let cluster = Cluster::start();
    cluster.kubectl("-n moorline-system create serviceaccount tenant");
    cluster.kubectl("create rolebinding tenant --clusterrole=moorline-edit --serviceaccount=moorline-system:tenant");
    let mut plan = programs::moorline();
    let output = plan.args(["plan", "--kubeconfig"]).arg(cluster.account_kubeconfig("tenant")).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && said.contains("kubectl get dnsbindings") && !said.contains("apply"), "{said}");
}
