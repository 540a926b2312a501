//! The permissions of the agents and the operator.

use http::Request;
use serde_json::{Value, json};
use support::{
    TOKIO,
    cluster::{API, Cluster, client_for, text},
    control_plane::Login,
    operator::Operator,
    project_path, wait,
};

use super::{CONFIG, WITH_AGENTS, documents, items};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/moorline-system/leases";

/// Sends a strategic merge patch with the token, and returns the API server's error, if any.
fn patch_as(cluster: &Cluster, token: &str, path: &str, patch: &Value) -> Result<(), String> {
    let client = client_for(&cluster.plane.kubeconfig(&cluster.plane.url(), Login::Token(token)));
    let request = Request::patch(path).header("content-type", "application/strategic-merge-patch+json");
    TOKIO
        .block_on(client.request_text(request.body(patch.to_string().into()).unwrap()))
        .map(drop)
        .map_err(|error| error.to_string())
}

#[test]
fn an_agent_can_write_only_its_own_fields() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &WITH_AGENTS);
    for (name, subnet) in [("own", "10.80.1.0/24"), ("other", "10.80.2.0/24")] {
        let metadata = json!({"labels": {"zone": "a"}, "annotations": {"example.com/kept": "yes"}});
        cluster.add_node(name, "192.0.2.1", &json!({"metadata": metadata, "spec": {"podCIDR": subnet}}));
        cluster.wait_for_condition(&format!("{API}/subnetleases/{name}"), "Ready", "True");
    }
    cluster.wait_for_condition(CONFIG, "Ready", "False/AgentsUpdating");
    let pod = json!({"nodeName": "own", "serviceAccountName": "moorline-agent", "containers": [{"name": "agent", "image": "x"}]});
    cluster.create("/api/v1/namespaces/moorline-system/pods", &json!({"metadata": {"name": "agent"}, "spec": pod}));
    let token = cluster
        .kubectl("create token -n moorline-system moorline-agent --bound-object-kind=Pod --bound-object-name=agent");
    let patch = |path: &str, patch: &Value| patch_as(&cluster, token.trim(), path, patch);

    let (own, own_claim) = ("/api/v1/nodes/own/status", &format!("{LEASES}/subnet-10-80-1-0-24"));
    let announce =
        |address: Value| json!({"metadata": {"annotations": {"flannel.alpha.coreos.com/public-ip": address}}});
    let report = |condition: Value| json!({"status": {"conditions": [condition]}});
    let renew = json!({"spec": {"renewTime": "2030-01-01T00:00:00.000000Z"}});
    let sign_off = json!({"spec": {"leaseDurationSeconds": 1}});
    let agent_report = json!({"metadata": {"annotations": {"moorline.dev/agent-report": r#"{"version":1}"#}}});
    let (by_policy, by_rbac) = ("an agent may change only", "cannot patch resource");
    wait::until("the policy to be enforced", || {
        patch("/api/v1/nodes/other/status?dryRun=All", &announce("192.0.2.9".into()))
            .is_err_and(|refusal| refusal.contains(by_policy))
    });
    for (path, allowed) in [
        (own, announce("192.0.2.9".into())),
        (own, announce(Value::Null)),
        (own, report(json!({"type": "NetworkUnavailable", "status": "False"}))),
        (own, report(json!({"type": "NetworkUnavailable", "$patch": "delete"}))),
        (own_claim, renew.clone()),
        (own_claim, sign_off.clone()),
        (own, agent_report.clone()),
        (own, json!({"metadata": {"annotations": {"moorline.dev/paths": "{}"}}})),
    ] {
        assert_eq!(patch(path, &allowed), Ok(()), "{allowed}");
    }

    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "0"});
    for (path, refused, why) in [
        ("/api/v1/nodes/other/status", announce("192.0.2.9".into()), by_policy),
        ("/api/v1/nodes/other/status", agent_report, by_policy),
        (own, json!({"metadata": {"annotations": {"moorline.dev/other": "yes"}}}), by_policy),
        (&format!("{LEASES}/subnet-10-80-2-0-24"), sign_off, by_policy),
        ("/api/v1/nodes/own", json!({"spec": {"unschedulable": true}}), by_rbac),
        (own, json!({"metadata": {"labels": {"zone": "b"}}}), by_policy),
        (own, json!({"metadata": {"labels": null}}), by_policy),
        (own, json!({"metadata": {"annotations": {"example.com/new": "yes"}}}), by_policy),
        (own, json!({"metadata": {"annotations": {"example.com/kept": null}}}), by_policy),
        (own, json!({"metadata": {"finalizers": ["example.com/hold"]}}), by_policy),
        (own, json!({"metadata": {"ownerReferences": [owner]}}), by_policy),
        (own, report(json!({"type": "Ready", "status": "False"})), by_policy),
        (own, json!({"status": {"addresses": [{"type": "ExternalIP", "address": "192.0.2.9"}]}}), by_policy),
        (own, json!({"status": {"capacity": {"cpu": "99"}}}), by_policy),
        (&format!("{LEASES}/subnet-10-80-2-0-24"), renew.clone(), by_policy),
        (&format!("{LEASES}/moorline-operator"), renew.clone(), by_policy),
        (own_claim, json!({"spec": {"holderIdentity": "other"}}), by_policy),
        (own_claim, json!({"metadata": {"ownerReferences": null}}), by_policy),
        (&format!("{API}/subnetleases/own/status"), json!({}), by_rbac),
    ] {
        let outcome = patch(path, &refused);
        assert!(outcome.as_ref().is_err_and(|refusal| refusal.contains(why)), "{path} {refused}: {outcome:?}");
    }
    let unbound = patch_as(&cluster, &cluster.token("moorline-agent"), own, &announce("192.0.2.9".into()));
    assert!(unbound.unwrap_err().contains("must be bound to its pod"));
}

#[test]
fn the_shipped_roles_have_no_wildcard() {
    let objects = documents(&std::fs::read_to_string(project_path("config/install.yaml")).unwrap());
    let rules: Vec<_> = objects.iter().flat_map(|object| items(&object["rules"])).collect();
    assert!(rules.len() > 20 && rules.iter().all(|rule| !rule.to_string().contains('*')));
    let editor = objects.iter().find(|object| object["metadata"]["name"] == "moorline-edit").unwrap();
    assert_eq!(editor["metadata"]["labels"]["rbac.authorization.k8s.io/aggregate-to-edit"], "true");
}

#[test]
fn the_operator_meets_the_restricted_pod_security_standard() {
    let objects = documents(&std::fs::read_to_string(project_path("config/install.yaml")).unwrap());
    let cluster = Cluster::start();
    cluster.kubectl("label --overwrite namespace moorline-system pod-security.kubernetes.io/enforce=restricted");
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    let mut pod = deployment["spec"]["template"].clone();
    pod["metadata"]["name"] = "operator".into();
    let admit = |pod: &Value| cluster.request("POST", "/api/v1/namespaces/moorline-system/pods?dryRun=All", pod);
    let mut loose = pod.clone();
    loose["spec"]["hostPID"] = true.into();
    wait::until("the standard to be enforced", || {
        admit(&loose).is_err_and(|(_, refusal)| refusal.contains("PodSecurity"))
    });
    assert_eq!(text(&admit(&pod).unwrap()["spec"]["serviceAccountName"]), "moorline-operator");
}
