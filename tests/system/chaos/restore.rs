//! Restores of the whole cluster, after which the system must match the model again without a restart.

use fastrand::Rng;
use serde_json::json;
use support::{cluster::API, wait};

use super::{churn::Churn, compare_outside, model::Model, stage::Stage};

/// Takes the cluster back to a backup that lacks the latest changes.
pub fn restore_etcd(stage: &mut Stage, churn: &mut Churn, settle: impl Fn(&Stage)) {
    let snapshot = stage.cluster.snapshot_etcd();
    (0..100).for_each(|_| churn.step(stage));
    settle(stage);
    stage.cluster.restore_etcd(&snapshot);
}

/// Deletes Moorline's CRDs, and restores their objects in random order, as a backup tool saves them.
pub fn delete_and_restore_crds(stage: &Stage, random: &mut Rng) {
    let (cluster, model) = (&stage.cluster, Model::read(stage).unwrap());
    let mut backup = Vec::new();
    for collection in ["subnetpools", "dnsproviders", "edgesyncs", "namespaces/default/dnsbindings"] {
        let collection = format!("{API}/{collection}");
        for mut object in cluster.list(&collection) {
            let lost = json!({"uid": null, "resourceVersion": null, "managedFields": null, "creationTimestamp": null});
            json_patch::merge(&mut object, &json!({"metadata": lost, "status": null}));
            backup.push((collection.clone(), object));
        }
    }
    random.shuffle(&mut backup);
    let assert_nothing_was_removed = |when: &str| {
        let found = compare_outside(stage, &model);
        assert!(found.is_empty(), "{when}:\n{}", found.join("\n"));
    };

    cluster.kubectl("delete -f crds/ --wait=false");
    wait::until_eq("the CRDs", || cluster.kubectl("get crds -o name"), "");
    assert_nothing_was_removed("with no CRDs");
    cluster.install();
    assert_nothing_was_removed("with new CRDs and no objects");
    for (collection, object) in &backup {
        wait::until_ok("the restore", || cluster.request("POST", collection, object));
    }
}
