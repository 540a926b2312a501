//! A release's resources, under the present CRDs and Rust types.

use moorline::api;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use support::{
    cluster::{Cluster, text},
    recording::{Release, compare, objects, releases},
};

fn resources(release: &Release) -> Vec<Value> {
    let resources: Vec<_> = release.json_lines(objects::FILE).into_iter().filter(objects::is_moorlines).collect();
    let kinds: std::collections::BTreeSet<_> = resources.iter().map(|object| text(&object["kind"])).collect();
    assert!(kinds.len() >= 6, "{} has only {kinds:?}", release.version);
    resources
}

#[test]
fn released_resources_round_trip_through_the_library() {
    fn through<T: DeserializeOwned + Serialize>(object: &Value) -> Value {
        let typed: T = serde_json::from_value(object.clone()).unwrap_or_else(|error| panic!("{error} in {object}"));
        serde_json::to_value(typed).unwrap()
    }
    for release in releases() {
        let mut breaks = Vec::new();
        for object in resources(&release) {
            let written = match text(&object["kind"]) {
                "DnsBinding" => through::<api::DnsBinding>(&object),
                "DnsProvider" => through::<api::DnsProvider>(&object),
                "EdgeSync" => through::<api::EdgeSync>(&object),
                "MoorlineConfig" => through::<api::MoorlineConfig>(&object),
                "SubnetLease" => through::<api::SubnetLease>(&object),
                "SubnetPool" => through::<api::SubnetPool>(&object),
                other => panic!("add {other} here"),
            };
            breaks.extend(compare::lost(&objects::path(&object), &object, &written));
        }
        release.assert_unbroken(&breaks);
    }
}

/// Made anew, as from a backup: the API server would let an update keep an invalid value that it already has.
#[test]
fn released_resources_apply_under_the_present_crds() {
    for release in releases() {
        let cluster = Cluster::start();
        let mut breaks = Vec::new();
        for object in resources(&release) {
            let (path, strict) = (objects::path(&object), "fieldValidation=Strict");
            let mut wanted = object.clone();
            let kept = ["name", "namespace", "labels", "annotations", "finalizers", "ownerReferences"];
            wanted["metadata"].as_object_mut().unwrap().retain(|field, _| kept.contains(&field.as_str()));
            let stored = cluster.request("POST", &format!("{}?{strict}", objects::collection_path(&object)), &wanted);
            let status = json!({"status": object["status"]});
            match stored.and_then(|_| cluster.request("PATCH", &format!("{path}/status?{strict}"), &status)) {
                Ok(stored) => breaks.extend(compare::lost(&path, &wanted, &stored)),
                Err((_, refusal)) => breaks.push(format!("{path} is refused: {refusal}")),
            }
        }
        release.assert_unbroken(&breaks);
    }
}
