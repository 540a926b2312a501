//! `moorline uninstall`.

use serde_json::json;
use support::{
    api_proxy::ApiProxy,
    cluster::{API, Cluster},
    operator::Operator,
    programs, wait,
};

use super::{AGENTS, CONFIG, POLICY, WITH_AGENTS, moorline, outcome};

/// The names of Moorline's resources and of everything that the operator has created.
fn footprint(cluster: &Cluster) -> Vec<String> {
    let made =
        "daemonsets,services,configmaps,secrets,leases,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let lists = [
        "moorline -A".into(),
        format!("{made} -n moorline-system"),
        "events -A --field-selector reportingComponent=moorline.dev/operator".into(),
    ];
    lists
        .iter()
        .flat_map(|list| cluster.kubectl(&format!("get -o name {list}")).lines().map(String::from).collect::<Vec<_>>())
        .collect()
}

fn populate(cluster: &Cluster) {
    cluster.add_node(
        "shop-1",
        "192.0.2.1",
        &json!({"metadata": {"labels": {"site-kind": "shop", "node-role.kubernetes.io/edge": ""}}}),
    );
    for example in ["subnet-pool", "subnet-pin", "dns-nodes", "dns-provider-builtin", "edge-sync"] {
        cluster.kubectl(&format!("apply -f examples/{example}.yaml"));
    }
    cluster.wait_for_condition(&format!("{API}/subnetleases/shop-1"), "Ready", "True");
    cluster.wait_for_condition(&format!("{API}/edgesyncs/shops"), "Ready", "True");
    wait::until("a finalizer that only the operator would remove", || {
        cluster
            .kubectl("get dnsproviders,dnsbindings,edgesyncs -A -o jsonpath={..finalizers}")
            .contains("moorline.dev/")
    });
    cluster.settled_writes();
}

#[test]
fn uninstall_leaves_nothing_behind() {
    let cluster = Cluster::start();
    let mut operators = [(); 2].map(|()| Operator::start(&cluster, &WITH_AGENTS));
    populate(&cluster);
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsUpdating");
    let before = footprint(&cluster);
    let (code, steps) = moorline(&cluster, "uninstall --dry-run");
    assert!(
        code == 0
            && steps.contains("would delete DnsBinding default/shops")
            && steps.contains("would delete SubnetPool shops"),
        "{steps}"
    );
    let (code, said) = moorline(&cluster, "uninstall --namespace=moorline");
    assert!(code == 1 && said.contains("run this with --namespace moorline-system"), "{said}");
    // The running operator may have recorded more Events meanwhile.
    let mut after = footprint(&cluster);
    after.retain(|name| !name.starts_with("event/") || before.contains(name));
    assert_eq!(after, before);

    // An agent that still runs would drop its routes with the leases.
    let mut agent = cluster.get(AGENTS)["spec"]["template"].take();
    agent["metadata"]["name"] = "agent".into();
    cluster.create("/api/v1/namespaces/moorline-system/pods", &agent);
    let (code, said) = wait::until_ok("the earlier steps to finish within the short timeout", || {
        let (code, said) = moorline(&cluster, "uninstall --timeout=2s");
        let was_too_slow = said.contains("held by") || said.contains("has not stopped its controllers");
        if was_too_slow { Err(said) } else { Ok((code, said)) }
    });
    assert!(code == 1 && said.contains("moorline-system/agent has not ended"), "{said}");
    assert!(cluster.get(&format!("{API}/subnetleases/shop-1")).is_object() && cluster.get(POLICY).is_object());
    cluster.delete("/api/v1/namespaces/moorline-system/pods/agent");

    let (code, steps) = moorline(&cluster, "uninstall");
    assert_eq!((code, footprint(&cluster)), (0, vec![]), "{steps}");
    wait::until("no replica to lead", || operators.iter().all(|operator| operator.metric("leader") == 0.0));
    assert_eq!(cluster.get("/api/v1/nodes/shop-1")["spec"]["podCIDR"], "10.80.4.0/24");
    assert_eq!(moorline(&cluster, "uninstall").0, 0);

    operators[0].relaunch();
    cluster.wait_for_condition(&format!("{API}/subnetleases/shop-1"), "Ready", "True");
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsUpdating");
}

#[test]
fn without_an_operator_uninstall_needs_force() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    populate(&cluster);
    operator.process.stop();
    let (code, said) = moorline(&cluster, "uninstall --timeout=1s");
    assert!(code == 1 && said.contains("is still there, held by moorline.dev/") && said.contains("--force"), "{said}");

    let (code, said) = moorline(&cluster, "uninstall --timeout=1s --force");
    assert_eq!((code, footprint(&cluster)), (0, vec![]), "{said}");
    cluster.kubectl("delete -k config/default --wait=false");
    wait::until_eq("the CRDs", || cluster.kubectl("get crds -o name"), "");
    assert_eq!(moorline(&cluster, "uninstall").0, 0);
}

#[test]
fn uninstall_names_an_object_that_keeps_coming_back() {
    let cluster = Cluster::start();
    cluster.add_namespace("default");
    cluster.kubectl("apply -f examples/dns-nodes.yaml");
    // The object is there again after each deletion, as under a GitOps tool that is quicker than the next check.
    let proxy = ApiProxy::start_as(&cluster, &cluster.admin_kubeconfig);
    proxy.fail(|request| request.starts_with("DELETE").then_some(200));
    let mut command = programs::moorline();
    command.args(["uninstall", "--yes", "--timeout=1s", "--kubeconfig"]).arg(&proxy.kubeconfig);
    let (code, said) = outcome(&command.output().unwrap());
    assert!(code == 1 && said.contains("DnsBinding default/each-shop is recreated as soon as it is deleted"), "{said}");
}
