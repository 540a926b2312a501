//! The Services, the DaemonSet and the admission policy that the MoorlineConfig owns.

use serde_json::{Value, json};
use support::{
    api_proxy::ApiProxy,
    cluster::{Cluster, condition, text},
    operator::Operator,
    wait,
};

use super::{AGENTS, CONFIG, POLICY, WITH_AGENTS};

const DNS: &str = "/api/v1/namespaces/moorline-system/services/moorline-dns";
const HUB: &str = "/api/v1/namespaces/moorline-system/services/moorline-hub";
const POD_SPEC: &str = "/spec/template/spec";

#[track_caller]
fn wait_for_field(cluster: &Cluster, path: &str, pointer: &str, expected: &Value) {
    wait::until_eq(pointer, || cluster.get(path).pointer(pointer).cloned().unwrap_or_default(), expected.clone());
}

/// Writes the DaemonSet's status, as the DaemonSet controller would.
fn report_agents(cluster: &Cluster, desired: u32, ready: u32) {
    let status = json!({
        "observedGeneration": cluster.get(AGENTS)["metadata"]["generation"],
        "desiredNumberScheduled": desired, "updatedNumberScheduled": desired, "numberReady": ready,
    });
    cluster.patch(&format!("{AGENTS}/status"), &json!({"status": status}));
}

#[test]
fn a_default_install_owns_only_services() {
    let cluster = Cluster::start();
    cluster.apply("{apiVersion: v1, kind: Service, metadata: {name: moorline-hub, namespace: moorline-system}, spec: {ports: [{port: 1}]}}");
    let (foreign, mut operator) = (cluster.get(HUB), Operator::start(&cluster, &[]));
    cluster.wait_for_condition(CONFIG, "Ready", "False/Conflict");
    assert_eq!(cluster.get(HUB), foreign);
    cluster.delete(HUB);
    let config = cluster.wait_for_condition(CONFIG, "Ready", "True");
    assert_eq!((cluster.get(AGENTS), cluster.get(POLICY)), (Value::Null, Value::Null));
    let dns = cluster.get(DNS);
    assert_eq!(dns["metadata"]["ownerReferences"][0]["uid"], config["metadata"]["uid"]);
    assert_eq!(
        dns["spec"]["ports"][0],
        json!({"name": "dns", "protocol": "UDP", "port": 53, "targetPort": operator.dns.port()})
    );

    cluster.patch(CONFIG, &json!({"spec": {"network": {"agent": {"enabled": true}}}}));
    cluster.wait_for_condition(CONFIG, "Ready", "False/NoAgentImage");
    operator.process.stop();
    let _operator = Operator::start(&cluster, &["--controllers=dns"]);
    cluster.wait_for_condition(CONFIG, "Ready", "False/Invalid");
    wait::until("the Service of the disabled component to be deleted", || cluster.get(HUB).is_null());
}

#[test]
fn services_follow_the_config() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    cluster.wait_for_condition(CONFIG, "Ready", "True");
    let dns = cluster.get(DNS);

    cluster.patch(CONFIG, &json!({"spec": {"edge": {"serviceType": "LoadBalancer"}}}));
    cluster.wait_for_condition(CONFIG, "Ready", "False/NoLoadBalancer");
    cluster.patch(&format!("{HUB}/status"), &json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.9"}]}}}));
    cluster.wait_for_condition(CONFIG, "Ready", "True");

    // Edits to the enforced fields are reverted, and the other edits stay.
    let port = json!({"name": "hub", "port": 1, "nodePort": 30443});
    let spec = json!({"ports": [port], "selector": {"extra": "label"}, "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["192.0.2.0/24"]});
    cluster.patch(
        HUB,
        &json!({"metadata": {"annotations": {"example.com/mine": "yes"}, "ownerReferences": null}, "spec": spec}),
    );
    wait_for_field(&cluster, HUB, "/spec/ports/0/port", &json!(10443));
    let hub = cluster.get(HUB);
    assert_eq!(
        (&hub["spec"]["selector"], &hub["metadata"]["ownerReferences"]),
        (&dns["spec"]["selector"], &dns["metadata"]["ownerReferences"])
    );
    assert_eq!(
        (&hub["spec"]["ports"][0]["nodePort"], &hub["spec"]["externalTrafficPolicy"]),
        (&json!(30443), &json!("Local"))
    );
    assert_eq!(hub["metadata"]["annotations"]["example.com/mine"], "yes");

    cluster.patch(CONFIG, &json!({"spec": {"edge": {"serviceType": "NodePort"}}}));
    wait_for_field(&cluster, HUB, "/spec/type", &json!("NodePort"));

    // The next MoorlineConfig gets new Services, at the addresses that clients know.
    cluster.delete(CONFIG);
    let recreated = cluster.wait_for_condition(CONFIG, "Ready", "True");
    wait_for_field(&cluster, DNS, "/metadata/ownerReferences/0/uid", &recreated["metadata"]["uid"]);
    wait_for_field(&cluster, HUB, "/spec/type", &json!("ClusterIP"));
    assert_ne!(cluster.get(DNS)["metadata"]["uid"], dns["metadata"]["uid"]);
    assert_eq!(cluster.get(DNS)["spec"]["clusterIP"], dns["spec"]["clusterIP"]);
    wait::until_eq("the Events", || cluster.events("moorline-dns"), ["Warning/Orphaned"]);
}

#[test]
fn ready_follows_the_rollout_of_the_agents() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &WITH_AGENTS);
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsUpdating");
    // The API server writes its audit log after it has answered.
    let (binding, daemon_set) = wait::until_ok("both writes in the audit log", || {
        let writes = cluster.operator_writes();
        let position = |what| writes.iter().position(|write| write.contains(what));
        position("validatingadmissionpolicybindings").zip(position("daemonsets")).ok_or(writes)
    });
    assert!(binding < daemon_set, "agents must not start before their policy is bound");

    report_agents(&cluster, 3, 2);
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsNotReady");
    let template = cluster.get(AGENTS)["spec"]["template"].take();
    let mut pod =
        json!({"metadata": {"name": "agent-x", "labels": template["metadata"]["labels"]}, "spec": template["spec"]});
    pod["spec"]["nodeName"] = "shop-1".into();
    let pods = "/api/v1/namespaces/moorline-system/pods";
    cluster.create(pods, &pod);
    let crashing = json!({
        "name": "agent", "image": "x", "imageID": "", "ready": false, "restartCount": 1,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, "message": "starting\nerror: there is no interface \"eth9\"\n"}},
    });
    cluster.patch(&format!("{pods}/agent-x/status"), &json!({"status": {"containerStatuses": [crashing]}}));
    let failing = cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsFailing");
    assert!(
        text(&condition(&failing, "Ready")["message"])
            .contains("shop-1 cannot run (CrashLoopBackOff: error: there is no interface")
    );
    cluster.delete(&format!("{pods}/agent-x?gracePeriodSeconds=0"));
    report_agents(&cluster, 3, 3);
    assert_eq!(
        cluster.wait_for_condition(CONFIG, "Ready", "True")["status"]["agents"],
        json!({"desired": 3, "ready": 3, "updated": 3})
    );

    let settled = cluster.settled_writes();
    operator.relaunch();
    operator.wait_until_ready();
    assert_eq!(cluster.settled_writes(), settled);
}

#[test]
fn the_daemon_set_follows_the_config() {
    let cluster = Cluster::start();
    let mut operator = Operator::start(&cluster, &WITH_AGENTS);
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsUpdating");
    let template = cluster.get(AGENTS)["spec"]["template"].take();

    cluster.kubectl("rollout restart -n moorline-system daemonset/moorline-agent");
    cluster.patch(AGENTS, &json!({"spec": {"template": {"spec": {"hostPID": true}}}}));
    wait_for_field(&cluster, AGENTS, POD_SPEC, &template["spec"]);
    assert!(cluster.get(AGENTS)["spec"]["template"]["metadata"]["annotations"].to_string().contains("restartedAt"));
    cluster.patch(POLICY, &json!({"spec": {"failurePolicy": "Ignore"}}));
    wait_for_field(&cluster, POLICY, "/spec/failurePolicy", &json!("Fail"));
    cluster.delete(AGENTS);
    wait_for_field(&cluster, AGENTS, POD_SPEC, &template["spec"]);

    let agent = json!({"nodeSelector": {"matchLabels": {"net": "moorline"}}, "resources": {"limits": {"cpu": 1, "memory": "64Mi"}}});
    cluster.patch(CONFIG, &json!({"spec": {"network": {"agent": agent}}}));
    let terms =
        "/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchExpressions";
    wait_for_field(
        &cluster,
        AGENTS,
        &format!("{POD_SPEC}{terms}"),
        &json!([{"key": "net", "operator": "In", "values": ["moorline"]}]),
    );
    wait_for_field(&cluster, AGENTS, &format!("{POD_SPEC}/containers/0/resources/limits/cpu"), &json!("1"));

    operator.process.stop();
    let _operator = Operator::start(&cluster, &["--agent-enabled", "--agent-image=example.com/moorline:2"]);
    wait_for_field(&cluster, AGENTS, &format!("{POD_SPEC}/containers/0/image"), &json!("example.com/moorline:2"));

    cluster.patch(CONFIG, &json!({"spec": {"network": {"vni": 2}}}));
    let held = cluster.wait_for_condition(CONFIG, "Ready", "False/DisruptionNotAllowed");
    assert_eq!(held["status"]["effective"]["network"]["vni"], 1);
    cluster.kubectl("annotate moorlineconfig default moorline.dev/allow-disruption=true");
    wait_for_field(&cluster, CONFIG, "/status/effective/network/vni", &json!(2));

    cluster.patch(CONFIG, &json!({"spec": {"network": {"agent": {"enabled": false}}}}));
    wait::until("the agents to go", || cluster.get(AGENTS).is_null());
    assert!(cluster.get(POLICY).is_object());
}

#[test]
fn a_failing_write_is_reported_once() {
    let cluster = Cluster::start();
    let proxy = ApiProxy::start(&cluster);
    let fail_with = |code| {
        proxy.fail(move |request| {
            (request.starts_with("PATCH") && request.contains("/services/moorline-dns")).then_some(code)
        });
    };
    let wait_for_message = |text: &str| {
        wait::until_ok(text, || {
            let ready = condition(&cluster.get(CONFIG), "Ready").clone();
            if ready["reason"] == "WriteFailed" && ready.to_string().contains(text) { Ok(ready) } else { Err(ready) }
        })
    };
    fail_with(500);
    let operator = Operator::launch(&cluster, &proxy.kubeconfig, &WITH_AGENTS);
    cluster.wait_for_condition(CONFIG, "Ready", "False/WriteFailed");
    let first = wait_for_message("for now");
    let failures = || operator.metric(r#"reconciles_total{loop="config",result="transient""#);
    let before = failures();
    wait::until("more attempts, each refused in other words", || failures() >= before + 2.0);
    assert_eq!(condition(&cluster.get(CONFIG), "Ready"), &first);

    fail_with(400);
    wait_for_message("is refused");

    // The backoff after a permanent error can outlast a wait, so an edit cuts it short. Recovery from the transient
    // error then needs no help.
    fail_with(500);
    cluster.kubectl("annotate moorlineconfig default example.com/reconcile=now");
    wait_for_message("for now");
    proxy.fail(|_| None);
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsUpdating");
}
