use serde_json::json;

use super::{CONFIG, WITH_AGENTS, moorline};
use crate::support::{
    cluster::{API, Cluster},
    operator::Operator,
    wait,
};

/// The names of all that is Moorline's, but its installation and its MoorlineConfig.
fn footprint(cluster: &Cluster) -> Vec<String> {
    let made =
        "daemonsets,services,configmaps,secrets,leases,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let lists = [
        "snl,snp,dnsb,dnsp,esync -A".into(),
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
    cluster.settled_writes();
}

#[test]
fn uninstall_leaves_nothing_while_two_replicas_run_and_can_be_taken_back() {
    let cluster = Cluster::start();
    let operators = [(); 2].map(|()| Operator::start(&cluster, &WITH_AGENTS));
    populate(&cluster);
    let before = footprint(&cluster);
    let (code, steps) = moorline(&cluster, "uninstall --dry-run");
    assert!(
        code == 0
            && steps.contains("would delete DnsBinding default/shops")
            && steps.contains("would delete SubnetPool shops"),
        "{steps}"
    );
    assert_eq!(footprint(&cluster), before);

    let (code, steps) = moorline(&cluster, "uninstall");
    assert_eq!((code, footprint(&cluster)), (0, vec![]), "{steps}");
    assert!(operators.iter().all(|operator| operator.metric("leader") == 0.0));
    assert_eq!(cluster.get("/api/v1/nodes/shop-1")["spec"]["podCIDR"], "10.80.4.0/24");
    assert_eq!(moorline(&cluster, "uninstall").0, 0);

    cluster.kubectl("annotate moorlineconfig default moorline.dev/uninstalled-");
    cluster.wait_for_condition(&format!("{API}/subnetleases/shop-1"), "Ready", "True");
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsUpdating");
}

#[test]
fn with_no_operator_uninstall_says_what_blocks_and_force_is_the_way_out() {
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
