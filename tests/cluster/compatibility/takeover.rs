//! The present operator, on the cluster and the DNS servers that a release left.

use serde_json::{Value, json};
use support::{
    cluster::{API, NAMESPACE, condition, items, text},
    dns,
    operator::Operator,
    recording::{BUILT_IN_ZONE, OPERATOR_FLAGS, compare, objects, outputs, releases, route53},
    wait,
};

use super::restored::{LEADER_ADDRESS, Restored};

fn start_operator(restored: &Restored) -> Operator {
    let operator = Operator::start(&restored.cluster, OPERATOR_FLAGS);
    let is_ready = |object: &&Value| object["kind"] == "DnsProvider" && condition(object, "Ready")["status"] == "True";
    let ready = restored.objects.iter().filter(is_ready).count();
    wait::until_eq("the providers that are up", || operator.metric("dns_provider_up"), ready as f64);
    restored.cluster.settled_writes();
    operator
}

/// What an upgrade must leave as it is. Messages, and conditions that follow the clock or the daemons, may change.
fn lasting_part(object: &Value) -> Value {
    let metadata = &object["metadata"];
    let mut part = json!({"uid": metadata["uid"], "owners": metadata["ownerReferences"], "labels": metadata["labels"]});
    part["finalizers"] = items(&metadata["finalizers"]).map(|name| (text(name), true)).collect();
    if text(&object["kind"]) == "DaemonSet" || text(&object["kind"]).starts_with("ValidatingAdmissionPolicy") {
        // A new operator brings new agents.
        return part;
    }
    part["annotations"] = metadata["annotations"].clone();
    part["annotations"].as_object_mut().map(|annotations| annotations.remove(LEADER_ADDRESS));
    (part["spec"], part["data"]) = (object["spec"].clone(), object["data"].clone());
    match text(&object["kind"]) {
        // Moorline's Services lead to the ports that the operator has in this run.
        "Service" if metadata["namespace"] == NAMESPACE => {
            part["annotations"].take();
            part["spec"]["ports"].as_array_mut().into_iter().flatten().for_each(|port| _ = port["targetPort"].take());
        }
        "SubnetPool" | "SubnetLease" | "DnsProvider" | "DnsBinding" => {
            part["status"] = object["status"].clone();
            part["status"]["conditions"] = items(&object["status"]["conditions"]).map(lasting_condition).collect();
            for problem in part["status"].get_mut("problems").and_then(Value::as_array_mut).into_iter().flatten() {
                problem["message"].take();
            }
            // The spec of a generated binding may gain fields, which gives it a new generation.
            if object["kind"] == "DnsBinding" && metadata["ownerReferences"].is_array() {
                let is_current = object["status"]["observedGeneration"] == metadata["generation"];
                part["status"]["observedGeneration"] = is_current.into();
            }
        }
        "MoorlineConfig" => part["effective"] = object["status"]["effective"].clone(),
        "EdgeSync" => part["ready"] = condition(object, "Ready")["status"].clone(),
        _ => {}
    }
    part
}

fn lasting_condition(condition: &Value) -> (&str, Value) {
    match text(&condition["type"]) {
        type_ @ ("Expired" | "Connected") => (type_, json!("present")),
        type_ => (type_, json!([condition["status"], condition["reason"]])),
    }
}

/// The leader's lease and the API server's own Service belong to whoever runs now.
fn changes_hands(object: &Value) -> bool {
    let name = text(&object["metadata"]["name"]);
    name == "kubernetes" || (object["kind"] == "Lease" && name == "moorline-operator")
}

#[test]
fn an_upgraded_operator_rewrites_nothing() {
    if !Restored::can_run() {
        return;
    }
    for release in releases() {
        let restored = Restored::start(&release);
        let Restored { cluster, bind, consul, moto, aws, .. } = &restored;
        // Consul's instances carry the index of their last write.
        let at_the_servers = || {
            let posts = moto.front.lock().unwrap().requests.iter().filter(|line| line.starts_with("POST")).count();
            (bind.serial(), bind.records(), consul.instances(), posts)
        };
        let before = at_the_servers();
        let operator = start_operator(&restored);

        let mut breaks = Vec::new();
        for object in restored.objects.iter().filter(|object| !changes_hands(object)) {
            let path = objects::path(object);
            breaks.extend(compare::lost(&path, &lasting_part(object), &lasting_part(&cluster.get(&path))));
        }
        release.assert_unbroken(&breaks);
        assert_eq!(at_the_servers(), before);
        let zone = release.text("dns/builtin.zone");
        assert_eq!(dns::query(operator.dns, BUILT_IN_ZONE, "AXFR").lines(), zone.lines().collect::<Vec<_>>());

        // An operator that did nothing would pass so far. It must also recognise the subnets and the records as its own.
        cluster.add_node("newcomer", "192.0.2.200", &json!({"metadata": {"labels": {"site": "shop"}}}));
        let lease = cluster.wait_for_condition(&format!("{API}/subnetleases/newcomer"), "Ready", "True");
        let held: Vec<_> = restored.objects.iter().flat_map(|object| items(&object["status"]["subnets"])).collect();
        assert!(items(&lease["status"]["subnets"]).all(|subnet| !held.contains(&subnet)), "{lease}");
        cluster.kubectl("delete dnsproviders corp consul aws --wait=false");
        let names = || bind.records().iter().map(|line| line.split('.').next().unwrap().to_owned()).collect::<Vec<_>>();
        wait::until_eq("the names left in BIND", names, ["example", "ns", "theirs"]);
        wait::until_eq("the instances in Consul", || consul.instances().len(), 0);
        wait::until_eq("the record sets in Route 53", || route53::record_sets(aws).len(), 0);
    }
}

#[test]
fn the_operator_keeps_its_released_metrics_and_json_outputs() {
    if !Restored::can_run() {
        return;
    }
    for release in releases() {
        let restored = Restored::start(&release);
        let operator = start_operator(&restored);
        let released = release.json("surface/outputs.json");
        let present = outputs::json_outputs(&restored.cluster.admin_kubeconfig);
        let mut breaks = compare::missing(&compare::shape("", &released), &compare::shape("", &present));
        for command in ["status", "plan"] {
            let outcome = &released[command];
            let promised =
                json!({"exitCode": outcome["exitCode"], "output": {"version": outcome["output"]["version"]}});
            breaks.extend(compare::lost(command, &promised, &present[command]));
        }
        release.assert_unbroken(&breaks);

        // A change gives the series that count writes and events a first sample.
        restored.cluster.add_node("newcomer", "192.0.2.200", &json!({}));
        outputs::wait_for_released_metrics(&release, "operator", operator.metrics);
    }
}
