//! `moorline status`.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, text},
    control_plane::Login,
    operator::Operator,
    programs, wait,
};

use super::{items, moorline, outcome};

#[track_caller]
fn wait_for_output(cluster: &Cluster, arguments: &str, code: i32, in_order: &[&str]) {
    wait::until_ok(&format!("exit code {code} with {in_order:?}"), || {
        let (exit, page) = moorline(cluster, arguments);
        let rest = in_order.iter().try_fold(page.as_str(), |rest, text| Some(rest.split_once(text)?.1));
        if exit == code && rest.is_some() && !page.contains('\x1b') { Ok(()) } else { Err((exit, page)) }
    });
}

#[test]
fn status_lists_problems_first() {
    let cluster = Cluster::start();
    wait_for_output(&cluster, "status", 3, &["NoLeader", "kubectl get pods -n moorline-system"]);
    let _operator = Operator::start(&cluster, &[]);
    cluster
        .kubectl("apply -f examples/subnet-pool.yaml -f examples/dns-nodes.yaml -f examples/dns-provider-builtin.yaml");
    cluster.add_node("shop-1", "192.0.2.1", &json!({"metadata": {"labels": {"site-kind": "shop"}}}));
    let healthy = [
        "No problems.",
        "shops  IPv4 [#...................] 1/252",
        "shop-1  10.80.4.0/24",
        "builtin",
        "shops.moorline.internal",
    ];
    wait_for_output(&cluster, "status", 0, &healthy);

    cluster.kubectl("apply -f examples/edge-sync.yaml");
    cluster.add_node("kiosk", "192.0.2.2", &json!({"metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}}));
    let problems = [
        "Problems (2)",
        "SubnetLease kiosk: NoPool",
        "Make one",
        "Node kiosk: NoHubURL",
        "hubURLs",
        "Subnet pools",
        "1 selected, 0 connected",
    ];
    wait_for_output(&cluster, "status", 3, &problems);
    cluster.wait_for_condition("/api/v1/nodes/kiosk", "MoorlineEdgeSynced", "False/NeverConnected");
    let report = wait::until_ok("the same problems in JSON", || {
        let report: Value = serde_json::from_str(&moorline(&cluster, "status -o json").1).unwrap();
        let reasons = items(&report["problems"]).map(|problem| text(&problem["reason"]));
        if reasons.eq(["NoPool", "NoHubURL"]) { Ok(report) } else { Err(report) }
    });
    assert_eq!(report["pools"][0]["ipv4"], json!({"capacity": 252, "allocated": 1}));

    wait_for_output(
        &cluster,
        "status Shop-1",
        0,
        &["10.80.4.0/24", "shop-1.nodes.moorline.internal A", "No EdgeSync selects it."],
    );
    wait_for_output(&cluster, "status node/kiosk", 3, &["NoPool", "lagging: NoHubURL", "No DnsBinding points at it."]);
    cluster.report_node("shop-1", "Unknown");
    wait_for_output(&cluster, "status shop-1", 3, &["Node shop-1: NotReady"]);
    wait_for_output(&cluster, "status nobody", 1, &["there is no node named nobody; `kubectl get nodes`"]);
}

#[test]
fn the_binary_works_as_a_kubectl_plugin() {
    let cluster = Cluster::start();
    let plugins = cluster.plane.folder();
    std::os::unix::fs::symlink(programs::moorline().get_program(), plugins.join("kubectl-moorline")).unwrap();
    let kubectl = |arguments: &str| {
        let mut command = programs::command("kubectl");
        outcome(
            &command
                .env("PATH", plugins)
                .env("KUBECONFIG", &cluster.admin_kubeconfig)
                .args(arguments.split(' '))
                .output()
                .unwrap(),
        )
    };
    assert!(matches!(kubectl("moorline status"), (3, page) if page.contains("NoLeader")));
    assert!(kubectl("moorline status --help").1.contains("Usage: kubectl moorline status"));
    assert!(kubectl("moorline completions zsh").1.contains("--keep-records"));
    assert_eq!(kubectl("moorline --version").1.trim(), concat!("moorline ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_tenant_sees_only_its_own_bindings() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &["--controllers=dns"]);
    for namespace in ["shop", "bank"] {
        cluster.add_namespace(namespace);
        let spec = json!({"names": [format!("{namespace}.elsewhere.test")], "source": {"targets": ["192.0.2.1"]}});
        let metadata = json!({"name": "web", "namespace": namespace});
        cluster.apply(
            &json!({"apiVersion": "moorline.dev/v1alpha1", "kind": "DnsBinding", "metadata": metadata, "spec": spec})
                .to_string(),
        );
    }
    cluster.kubectl("create rolebinding tenant -n shop --clusterrole=moorline-view --user=tenant");
    let tenant = cluster.plane.authority.client("tenant", "tenants");
    let kubeconfig = cluster.plane.kubeconfig(&cluster.plane.url(), Login::Certificate(&tenant));
    let run = |arguments: &str| {
        outcome(&programs::moorline().env("KUBECONFIG", &kubeconfig).args(arguments.split(' ')).output().unwrap())
    };
    let page = wait::until_ok("the tenant's problem", || match run("status --tenant Shop") {
        (3, page) if page.contains("DnsBinding shop/web: NoProvider") => Ok(page),
        other => Err(other),
    });
    assert!(page.contains("Problems (1)") && !page.contains("bank"), "{page}");
    for command in ["status", "plan"] {
        let (code, said) = run(command);
        assert!(code == 1 && said.contains("status --tenant") && !said.contains("kubectl apply"), "{said}");
    }
}
