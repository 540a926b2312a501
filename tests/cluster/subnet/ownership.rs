use serde_json::{Value, json};
use support::{cluster::Cluster, operator::Operator, process::Process, programs, wait};

use super::{CLAIMS, add_pool, claims, join, lease, node, pool, wait_until_holds};

const CLAIM: &str = "subnet-10-80-0-0-24";

fn uid(object: &Value) -> &Value {
    &object["metadata"]["uid"]
}

fn wait_until_claim_is_intact(cluster: &Cluster) {
    wait::until("the claim to be the lease's", || {
        let (claim, lease) = (cluster.get(&format!("{CLAIMS}/{CLAIM}")), cluster.get(&lease("a")));
        !lease.is_null()
            && claim["metadata"]["ownerReferences"][0]["uid"] == *uid(&lease)
            && claim["spec"]["holderIdentity"] == "a"
    });
}

#[test]
fn edited_or_deleted_children_are_repaired() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    let joined = join(&cluster, "a");
    wait_until_holds(&cluster, "a", &["10.80.0.0/24"]);

    let claim = format!("{CLAIMS}/{CLAIM}");
    cluster.delete(&claim);
    wait_until_claim_is_intact(&cluster);
    for damage in [json!({"spec": {"holderIdentity": "b"}}), json!({"metadata": {"ownerReferences": null}})] {
        cluster.patch(&claim, &damage);
        wait_until_claim_is_intact(&cluster);
    }
    cluster.patch(&lease("a"), &json!({"metadata": {"ownerReferences": null}}));
    wait::until_eq(
        "the owner",
        || cluster.get(&lease("a"))["metadata"]["ownerReferences"][0]["uid"].clone(),
        uid(&joined).clone(),
    );
    cluster.delete(&lease("a"));
    wait_until_claim_is_intact(&cluster);
    wait_until_holds(&cluster, "a", &["10.80.0.0/24"]);
}

#[test]
fn a_recreated_node_gets_new_children() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &[]);
    add_pool(&cluster, "all", "cidrs: [10.80.0.0/16]");
    join(&cluster, "a");
    let claim = format!("{CLAIMS}/{CLAIM}");
    let (old_lease, old_claim) = (wait_until_holds(&cluster, "a", &["10.80.0.0/24"]), cluster.get(&claim));

    // The operator sees no deletion: only a Node of the same name with another UID.
    operator.process.stop();
    cluster.delete(&node("a"));
    cluster.add_node("a", "192.0.2.1", &json!({"spec": {"podCIDR": "10.80.0.0/24"}}));
    operator.relaunch();
    assert_ne!(uid(&wait_until_holds(&cluster, "a", &["10.80.0.0/24"])), uid(&old_lease));
    wait_until_claim_is_intact(&cluster);
    assert_ne!(uid(&cluster.get(&claim)), uid(&old_claim));
    for child in ["a", CLAIM] {
        wait::until(&format!("a warning about {child}"), || cluster.events(child).contains(&"Warning/Orphaned".into()));
    }
}

#[test]
fn release_after_outlasts_the_garbage_collector() {
    if !programs::needs(&["kube-controller-manager"]) {
        return;
    }
    let cluster = Cluster::start();
    let mut collector = programs::command("kube-controller-manager");
    collector.args(["--controllers=garbagecollector", "--leader-elect=false", "--secure-port=0", "--kubeconfig"]);
    let _collector =
        Process::start("kube-controller-manager", cluster.plane.folder(), collector.arg(&cluster.admin_kubeconfig));
    let _operator = Operator::start(&cluster, &[]);
    add_pool(&cluster, "all", "{cidrs: [10.80.0.0/16], releaseAfter: 1h}");
    let leave = || {
        cluster.delete(&node("a"));
        wait::until("the collector to delete the lease", || {
            cluster.get(&lease("a"))["metadata"]["deletionTimestamp"].is_string()
        });
        cluster.wait_for_condition(&lease("a"), "Ready", "False/NodeMissing");
    };
    join(&cluster, "a");
    wait_until_holds(&cluster, "a", &["10.80.0.0/24"]);
    leave();
    join(&cluster, "b");
    wait_until_holds(&cluster, "b", &["10.80.1.0/24"]);
    join(&cluster, "a");
    wait_until_holds(&cluster, "a", &["10.80.0.0/24"]);
    wait_until_claim_is_intact(&cluster);

    leave();
    cluster.patch(&pool("all"), &json!({"spec": {"releaseAfter": "2s"}}));
    wait::until_eq("the holders", || claims(&cluster).into_values().collect::<Vec<_>>(), ["b"]);
    assert_eq!(cluster.get(&lease("a")), Value::Null);
}
