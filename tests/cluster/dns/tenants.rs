//! What a tenant is told, and what is told of tenants.

use serde_json::json;
use support::{
    cluster::Cluster,
    operator::{Operator, http_get},
    programs, wait,
};

use super::{ONLY_DNS, bind, edit, pointing, provide, ready, remove};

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
fn a_name_that_is_not_allowed_is_told_which_are() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[ONLY_DNS]);
    let allowed = ["*.{namespace}.moorline.internal"];
    provide(&cluster, "own", json!({"zones": ["moorline.internal"], "allowedNames": allowed, "builtin": {}}));
    let path = bind(&cluster, "all", pointing(&["*.moorline.internal"], &["192.0.2.1"]));
    assert!(ready(&cluster, &path, "False/NotAllowed").contains("It allows *.default.moorline.internal."));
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
