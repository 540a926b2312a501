use serde_json::json;
use support::{
    cluster::{Cluster, condition},
    operator::Operator,
    wait,
};

use super::{join_with, lease, node};

#[test]
fn a_missing_agent_shows_at_no_extra_write() {
    let cluster = Cluster::start();
    let flags = ["--agent-enabled", "--agent-image=example.com/m:1", "--agent-node-selector={matchLabels: {a: b}}"];
    let operator = Operator::start(&cluster, &flags);
    let metadata = json!({"labels": {"a": "b"}});
    cluster.add_node("selected", "192.0.2.1", &json!({"metadata": metadata, "spec": {"podCIDR": "10.80.1.0/24"}}));
    join_with(&cluster, "other", "10.80.2.0/24");
    cluster.wait_for_condition(&lease("selected"), "Connected", "False/NoAgent");
    let other = cluster.wait_for_condition(&lease("other"), "Ready", "True");
    assert!(condition(&other, "Connected").is_null());
    let unconnected = || operator.metric(r#"node_unconnected{node="selected",reason="NoAgent"}"#);
    wait::until_eq("the gauge", unconnected, 1.0);

    let writes = cluster.settled_writes();
    // A busy API server may fail a write, which is then retried.
    let stored = || writes.iter().filter(|write| write.ends_with(" 200"));
    let count = |name: &str| stored().filter(|write| write.contains(&format!("/subnetleases/{name}/"))).count();
    assert_eq!((count("selected"), count("other"), cluster.events("selected").len()), (1, 1, 0));
    cluster.delete(&node("selected"));
    wait::until_eq("the gauge", unconnected, 0.0);
}

#[test]
fn an_older_agent_is_judged_by_its_node_conditions() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    let annotations = json!({
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "host-gw",
    });
    cluster.add_node(
        "a",
        "192.0.2.1",
        &json!({"metadata": {"annotations": annotations}, "spec": {"podCIDR": "10.80.1.0/24"}}),
    );
    for (ready, unavailable, reason, expected) in [
        ("True", "False", "MoorlineIsUp", "Unknown/NotProbed"),
        ("True", "True", "MoorlineNoUplink", "False/NoUplink"),
        ("Unknown", "False", "MoorlineIsUp", "False/AgentDown"),
    ] {
        let network = json!({"type": "NetworkUnavailable", "status": unavailable, "reason": reason});
        let conditions = json!([{"type": "Ready", "status": ready}, network]);
        cluster.patch(&format!("{}/status", node("a")), &json!({"status": {"conditions": conditions}}));
        assert_eq!(
            condition(&cluster.wait_for_condition(&lease("a"), "Connected", expected), "Ready")["status"],
            "True"
        );
    }
    for event in ["Warning/NoUplink", "Warning/AgentDown"] {
        wait::until(event, || cluster.events("a").contains(&event.into()));
    }
}
