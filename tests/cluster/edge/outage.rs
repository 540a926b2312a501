//! A node that is cut off, with the test in the kubelet's place.

use serde_json::{Value, json};
use support::{cluster::text, link::State, operator::metric, programs, wait};

use super::{
    client::{Client, version_of},
    site::*,
};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/shop-1";

#[test]
fn changes_during_an_outage_arrive_after_it() {
    let mut site = Site::start();
    let volumes = json!([
        {"name": "a", "configMap": {"name": "prices"}},
        {"name": "b", "configMap": {"name": "absent", "optional": true}},
    ]);
    add_config_map(&site.cluster, "prices", "old");
    add_pod(&site.cluster, "reader", NODE, &json!({"volumes": volumes}));
    site.add_pod_with_secret("till", "of the first till");
    site.local.wait_for_names(PODS, &["reader", "till"]);
    let first_uid = site.local.get(&format!("{PODS}/till"))["metadata"]["uid"].take();
    let prices = site.local.watch(&format!("{CONFIG_MAPS}?watch=1&fieldSelector=metadata.name=prices"));
    prices.wait_for(&["ADDED prices"]);
    let optional = || site.local.get(&format!("{CONFIG_MAPS}/absent"))["reason"].take();
    assert_eq!(optional(), "NotFound");

    // Packets are dropped silently, so only the missing heartbeats reveal the outage.
    site.edge.set_uplink(State::Silent);
    assert_eq!(optional(), "NotFound");
    site.cluster.patch(&format!("{CONFIG_MAPS}/prices"), &json!({"data": {"key": "new"}}));
    remove_pod(&site.cluster, "till");
    add_secret(&site.cluster, "second", "of the second till");
    let second = add_pod(&site.cluster, "till", NODE, &json!({"imagePullSecrets": [{"name": "second"}]}));
    assert_eq!(site.local.code(LEASE), 200, "the kubelet is answered before its own deadline");
    site.edge.process.wait_for_log("the link has gone silent");
    wait::until_eq("the hub's sessions", || site.operator.metric("hub_sessions"), 0.0);
    site.operator.relaunch();
    site.operator.wait_until_ready();
    assert_eq!(site.local.get(&format!("{PODS}/till"))["metadata"]["uid"], first_uid);

    site.edge.hub_link.set(State::Up);
    prices.wait_for(&["ADDED prices", "MODIFIED prices"]);
    assert_eq!(prices.events()[1]["object"]["data"]["key"], "new");
    assert_eq!(site.local.get(&format!("{PODS}/till"))["metadata"]["uid"], second["metadata"]["uid"]);
    assert!(site.edge.has_on_disk(&encoded("of the second till")), "the pod arrived before its Secret");
    assert_eq!(site.local.names(SECRETS), ["second"]);
    assert!(!site.edge.has_on_disk(&encoded("of the first till")));
    add_config_map(&site.cluster, "absent", "at last");
    site.local.wait_for_names(CONFIG_MAPS, &["absent", "prices"]);
}

fn status(address: &str, ready: bool) -> Value {
    let conditions = json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}]);
    json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions}})
}

#[track_caller]
fn report(local: &Client, pod: &str, patch: &Value) {
    let (code, answer) = local.write("PATCH", &format!("{PODS}/{pod}/status"), patch);
    assert_eq!(code, 200, "{answer}");
}

/// Each endpoint of a Service as its address and readiness.
fn endpoints(slices: &Value) -> Vec<String> {
    let all = slices["items"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|slice| slice["endpoints"].as_array().into_iter().flatten());
    all.map(|endpoint| format!("{} {}", text(&endpoint["addresses"][0]), endpoint["conditions"]["ready"])).collect()
}

#[test]
fn local_endpoints_follow_the_pods_through_an_outage() {
    let mut site = Site::start();
    add_pod(&site.cluster, "early", NODE, &json!({}));
    for name in ["till", "late", "job"] {
        add_pod(&site.cluster, name, NODE, &json!({}));
        add_service(&site.cluster, "default", name, &json!({}));
    }
    let remote = endpoint("far", "cloud-1", "10.80.0.9", true);
    site.cluster.patch(&format!("{PODS}/till/status"), &status("10.80.1.5", true));
    add_slice(&site.cluster, "till", &[endpoint("till", NODE, "10.80.1.5", true), remote.clone()]);
    site.local.wait_for_names(PODS, &["early", "job", "late", "till"]);
    site.local.wait_for_names(SLICES, &["till"]);
    site.local.wait_for_names(SERVICES, &["job", "kubernetes", "late", "till"]);
    site.wait_for_value(&format!("{PODS}/till"), "/status/podIP", &json!("10.80.1.5"));
    let of = |site: &Site, service: &str| {
        endpoints(&site.local.get(&format!("{SLICES}?labelSelector=kubernetes.io/service-name={service}")))
    };

    // The API server accepts this status, but the hub's update never reaches the node.
    site.edge.hub_link.set(State::Silent);
    report(&site.local, "early", &json!({"status": {"phase": "Failed"}}));
    assert_eq!(site.cluster.get(&format!("{PODS}/early"))["status"]["phase"], "Failed");

    site.edge.set_uplink(State::Cut);
    site.edge.restart();
    assert_eq!(site.local.get(&format!("{PODS}/early"))["status"]["phase"], "Failed");
    let mut moved = status("10.80.1.6", true);
    moved["status"]["podIPs"].as_array_mut().unwrap().push(json!({"$patch": "delete", "ip": "10.80.1.5"}));
    report(&site.local, "till", &moved);
    assert_eq!(of(&site, "till"), ["10.80.1.6 true", "10.80.0.9 true"]);
    report(&site.local, "till", &status("10.80.1.6", false));
    assert_eq!(of(&site, "till"), ["10.80.1.6 false", "10.80.0.9 true"]);
    report(&site.local, "till", &status("10.80.1.6", true));
    report(&site.local, "late", &status("10.80.1.7", true));
    report(&site.local, "job", &json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(site.local.write("PATCH", &format!("{PODS}/job/status"), &json!({"metadata": {"uid": "other"}})).0, 409);

    site.edge.restart();
    assert_eq!((of(&site, "till")[0].as_str(), of(&site, "late")), ("10.80.1.6 true", vec!["10.80.1.7 true".into()]));
    assert_eq!(site.local.get(&format!("{PODS}/job"))["status"]["phase"], "Succeeded");
    let now = version_of(&site.local.get(SLICES));
    let slices = site.local.watch(&format!("{SLICES}?watch=1&resourceVersion={now}&fieldSelector=metadata.name=till"));
    let job = site.local.watch(&format!("{PODS}?watch=1&fieldSelector=metadata.name=job"));

    // The cluster has marked the pod unready during the outage, and its endpoints lag behind after it.
    let set_slice = |address, ready| {
        let endpoints = json!([endpoint("till", NODE, address, ready), remote]);
        site.cluster.patch(&format!("{SLICES}/till"), &json!({"endpoints": endpoints}));
    };
    site.cluster.patch(&format!("{PODS}/till/status"), &status("10.80.1.5", false));
    set_slice("10.80.1.5", false);
    site.edge.set_uplink(State::Up);
    site.wait_for_value(&format!("{PODS}/till"), "/status/conditions/0/status", &json!("False"));
    site.wait_for_counts([1, 1, 1]);
    wait::until_eq(
        "the job's phase in the cloud",
        || site.cluster.get(&format!("{PODS}/job"))["status"]["phase"].take(),
        "Succeeded",
    );
    assert_eq!(site.cluster.get(&format!("{PODS}/late"))["status"]["podIP"], Value::Null, "no patch is replayed");
    report(&site.local, "till", &moved);
    assert_eq!(site.cluster.get(&format!("{PODS}/till"))["status"]["podIP"], "10.80.1.6");
    set_slice("10.80.1.6", true);
    report(&site.local, "late", &status("10.80.1.7", true));
    add_slice(&site.cluster, "late", &[endpoint("late", NODE, "10.80.1.7", true)]);
    site.local.wait_for_names(SLICES, &["late", "till"]);

    wait::until_eq("the pods that are still held", || metric(site.edge.metrics, "edge_held_pods"), 0.0);

    // Nothing flapped at any time, up to and including the removal of the overrides.
    for path in [format!("{SLICES}/till"), format!("{PODS}/job")] {
        site.cluster.patch(&path, &json!({"metadata": {"annotations": {"caught-up": "yes"}}}));
    }
    for event in slices.events_until_annotated("caught-up") {
        assert_eq!(endpoints(&json!({"items": [event["object"]]}))[0], "10.80.1.6 true");
    }
    for event in job.events_until_annotated("caught-up") {
        assert_eq!(event["object"]["status"]["phase"], "Succeeded");
    }
    let reports = |pod| {
        site.cluster.requests_by(NODE).iter().filter(|request| request.contains(&format!("/{pod}/status"))).count()
    };
    assert_eq!((reports("early"), reports("job")), (1, 1));

    set_slice("10.80.1.6", false);
    wait::until_eq("the cluster's endpoint to be served again", || of(&site, "till").remove(0), "10.80.1.6 false");
}

#[test]
fn only_the_kubelet_can_make_a_held_pod_unready() {
    let site = Site::start();
    let path = format!("{PODS}/till");
    add_pod(&site.cluster, "till", NODE, &json!({}));
    add_service(&site.cluster, "default", "till", &json!({}));
    site.local.wait_for_names(PODS, &["till"]);
    site.local.wait_for_names(SERVICES, &["kubernetes", "till"]);
    site.edge.set_uplink(State::Cut);
    report(&site.local, "till", &status("10.80.1.6", true));
    site.cluster.patch(&format!("{path}/status"), &status("10.80.1.6", false));
    site.edge.set_uplink(State::Up);
    site.wait_for_value(&path, "/status/conditions/0/status", &json!("False"));

    // The first patch is that of a kubelet which read the pod just before the node controller's verdict arrived.
    for (ready, expected) in [
        (json!({"type": "Ready", "lastTransitionTime": "2026-01-01T00:00:00Z"}), "10.80.1.6 true"),
        (json!({"type": "Ready", "reason": "ContainersNotReady"}), "10.80.1.6 false"),
    ] {
        report(&site.local, "till", &json!({"status": {"conditions": [ready]}}));
        let slices = site.local.get(&format!("{SLICES}?labelSelector=kubernetes.io/service-name=till"));
        assert_eq!(endpoints(&slices), [expected]);
    }
}

#[test]
fn the_kubelet_is_answered_offline_whatever_the_clock_shows() {
    if !programs::needs(&["faketime"]) {
        return;
    }
    let mut site = Site::start();
    let pods = ["a", "b"].map(|name| add_pod(&site.cluster, name, NODE, &json!({})));
    let ask = |local: &Client, pod: &Value| {
        let bound = json!({"kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]});
        let spec = json!({"expirationSeconds": 3607, "boundObjectRef": bound});
        local.write("POST", "/api/v1/namespaces/default/serviceaccounts/default/token", &json!({"spec": spec}))
    };
    for pod in &pods {
        wait::until("a token to be fetched ahead", || {
            site.edge.has_on_disk(&format!(r#""podUid":{}"#, pod["metadata"]["uid"]))
        });
    }
    let before = version_of(&site.local.get(PODS));

    site.edge.set_uplink(State::Cut);
    // A token's bytes reach the disk before its transaction commits. It is served only after the commit.
    for pod in &pods {
        assert_eq!(ask(&site.local, pod).0, 201);
    }
    // Decades on, when every token has expired, and then with no clock at all.
    for time in ["2060-01-01 00:00:00", "1970-01-01 00:01:00"] {
        set_clock(&mut site, time);
        for pod in &pods {
            let (code, answer) = ask(&site.local, pod);
            assert_eq!((code, &text(&answer["status"]["expirationTimestamp"])[..4]), (201, &time[..4]));
            let review = json!({"spec": {"token": answer["status"]["token"]}});
            let user =
                site.cluster.create("/apis/authentication.k8s.io/v1/tokenreviews", &review)["status"]["user"].take();
            assert_eq!(user["extra"]["authentication.kubernetes.io/pod-uid"][0], pod["metadata"]["uid"]);
        }
    }
    assert!(version_of(&site.local.get(PODS)) > before);
    assert_eq!(ask(&site.local, &json!({"metadata": {"name": "a", "uid": "another"}})).0, 503);
    assert_eq!(
        site.local.write("POST", "/api/v1/nodes", &json!({"metadata": {"name": NODE}})).1["reason"],
        "AlreadyExists"
    );
    assert_eq!(site.local.write("PUT", LEASE, &site.local.get(LEASE)).0, 200);
    assert_eq!(site.local.write("POST", "/api/v1/namespaces/default/events", &json!({})).0, 201);
    let in_use = json!({"status": {"volumesInUse": ["kubernetes.io/csi/a"]}});
    let (_, node) = site.local.write("PATCH", &format!("/api/v1/nodes/{NODE}/status"), &in_use);
    assert_eq!(node["status"]["volumesInUse"], in_use["status"]["volumesInUse"]);

    add_service(&site.cluster, "default", "in-1970", &json!({}));
    site.edge.set_uplink(State::Up);
    site.local.wait_for_names(SERVICES, &["in-1970", "kubernetes"]);
}

/// Restarts the edge process with its wall clock at `time`.
fn set_clock(site: &mut Site, time: &str) {
    programs::fake_wall_clock(&mut site.edge.command).env("FAKETIME", format!("@{time}")).env("TZ", "UTC");
    site.edge.restart();
}
