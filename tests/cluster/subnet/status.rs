use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde_json::json;
use support::{
    cluster::{API, Cluster},
    operator::Operator,
    wait,
};

use super::{CLAIMS, join_with, lease, node, wait_until_holds};

fn configure(cluster: &Cluster, network: &serde_json::Value) {
    let config = format!("{API}/moorlineconfigs/default");
    cluster.wait_for_condition(&config, "Ready", "True");
    cluster.patch(&config, &json!({"spec": {"network": network}}));
}

#[test]
fn a_lease_follows_flannel_s_annotations() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    join_with(&cluster, "a", "10.80.1.0/24");
    join_with(&cluster, "clone", "10.80.2.0/24");
    cluster.wait_for_condition(&lease("a"), "Announced", "False/NoAgent");

    let data = r#"{"VNI":1,"VtepMAC":"02:aa:00:00:00:01"}"#;
    let announcement = json!({"metadata": {"annotations": {
        "flannel.alpha.coreos.com/kube-subnet-manager": "true",
        "flannel.alpha.coreos.com/backend-type": "vxlan",
        "flannel.alpha.coreos.com/backend-data": data,
        "flannel.alpha.coreos.com/public-ip": "203.0.113.9",
    }}});
    cluster.patch(&node("a"), &announcement);
    let status = cluster.wait_for_condition(&lease("a"), "Announced", "True")["status"].take();
    assert_eq!(
        (&status["publicIP"], &status["backend"]),
        (&json!("203.0.113.9"), &json!({"type": "vxlan", "data": data}))
    );
    cluster.patch(&node("clone"), &announcement);
    cluster.wait_for_condition(&lease("clone"), "Ready", "False/Conflict");
}

#[test]
fn a_lease_expires_when_its_claim_is_not_renewed() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[]);
    join_with(&cluster, "a", "10.80.1.0/24");
    join_with(&cluster, "no-agent", "10.80.2.0/24");
    wait_until_holds(&cluster, "a", &["10.80.1.0/24"]);
    wait_until_holds(&cluster, "no-agent", &["10.80.2.0/24"]);

    let renewal = json!({"spec": {"renewTime": MicroTime(Timestamp::now())}});
    cluster.patch(&format!("{CLAIMS}/subnet-10-80-1-0-24"), &renewal);
    cluster.wait_for_condition(&lease("a"), "Expired", "False/Renewed");
    configure(&cluster, &json!({"leaseDuration": "3s"}));
    cluster.wait_for_condition(&lease("a"), "Expired", "True");
    wait_until_holds(&cluster, "a", &["10.80.1.0/24"]);
    cluster.wait_for_condition(&lease("no-agent"), "Expired", "False/NeverRenewed");
    wait::until_eq("the expired leases", || operator.metric(r#"subnet_leases{state="expired"}"#), 1.0);
    configure(&cluster, &json!({"leaseDuration": null}));
    cluster.wait_for_condition(&lease("a"), "Expired", "False/Renewed");

    // The claim is older than the short duration by now, so this cannot be mistaken for a restore.
    let from_a_reset_clock = json!({"spec": {"renewTime": "1970-01-01T00:05:00.000000Z"}});
    cluster.patch(&format!("{CLAIMS}/subnet-10-80-2-0-24"), &from_a_reset_clock);
    cluster.wait_for_condition(&lease("no-agent"), "Expired", "False/Renewed");
}

#[test]
fn a_lease_says_why_its_node_cannot_be_routed_to() {
    let cluster = Cluster::start();
    let _operator = Operator::start(&cluster, &[]);
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "mute"}, "spec": {"podCIDR": "10.80.1.0/24"}}));
    join_with(&cluster, "on-services", "10.96.3.0/24");
    join_with(&cluster, "on-nodes", "192.0.2.0/24");
    join_with(&cluster, "stray", "198.51.100.0/24");
    for (name, ready) in [
        ("mute", "False/NoAddress"),
        ("on-services", "False/OutOfRange"),
        ("on-nodes", "False/OutOfRange"),
        ("stray", "True"),
    ] {
        cluster.wait_for_condition(&lease(name), "Ready", ready);
    }

    configure(&cluster, &json!({"clusterCIDRs": ["10.80.0.0/16"]}));
    cluster.wait_for_condition(&lease("stray"), "Ready", "False/OutOfRange");
    cluster.patch(
        &format!("{}/status", node("mute")),
        &json!({"status": {"addresses": [{"type": "InternalIP", "address": "2001:db8::1"}]}}),
    );
    assert_eq!(wait_until_holds(&cluster, "mute", &["10.80.1.0/24"])["status"]["publicIPv6"], "2001:db8::1");
}
