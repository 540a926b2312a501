//! The copying of RBAC rules, the commands that visit every node, and the tunnel.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use serde_json::json;
use support::{
    cluster::Cluster,
    control_plane::Login,
    edge::Edge,
    operator::Operator,
    tunnel::{Tunnel, chatty_server},
};

use super::{Reading, command_time, cost};
use crate::{
    hub_client::{self, Client},
    load::{self, EDGE},
    measure,
};

pub fn roles_and_commands(cluster: &Cluster, count: usize) -> Vec<Reading> {
    cluster.kubectl("create clusterrole reader --verb=get --resource=services");
    load::in_parallel(count, |number| {
        load::add_bulky_node(cluster, number, &json!({EDGE: ""}));
        let name = format!("app-{number}");
        let metadata = json!({"name": name});
        cluster.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": metadata}));
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "reader"});
        let subject = json!({"kind": "ServiceAccount", "namespace": "default", "name": name});
        let binding = json!({"metadata": metadata, "roleRef": role, "subjects": [subject]});
        cluster.create("/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings", &binding);
        let containers = json!([{"name": "main", "image": "example.com/app"}]);
        let spec = json!({"nodeName": format!("node-{number}"), "serviceAccountName": name, "containers": containers});
        cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": metadata, "spec": spec}));
    });
    cluster.kubectl("apply -f examples/edge-sites.yaml");
    let operator = Operator::start(cluster, &[]);
    let clients = hub_client::start(cluster, count, &[operator.hub]);
    hub_client::settle(&operator, &clients);

    let objects = |client: &Client| client.counters.objects.load(Ordering::Relaxed);
    let before: Vec<_> = clients.iter().map(objects).collect();
    let rules = json!({"rules": [{"apiGroups": [""], "resources": ["services"], "verbs": ["get", "list"]}]});
    let has_reached_all = || clients.iter().zip(&before).all(|(client, before)| objects(client) > *before);
    let edit = || {
        cluster.patch("/apis/rbac.authorization.k8s.io/v1/clusterroles/reader", &rules);
        measure::time_until(Instant::now(), Duration::from_millis(10), has_reached_all);
    };
    vec![
        ("an edit of their role reaches all", cost(&operator, edit)),
        ("`moorline status`", command_time(cluster, "status")),
        ("`moorline install --dry-run`", command_time(cluster, "install --dry-run --image=example.com/moorline:1")),
        ("`moorline uninstall`", command_time(cluster, "uninstall --yes")),
    ]
}

pub fn tunnel(cluster: &Cluster, count: usize) -> Vec<Reading> {
    let port = chatty_server("kubelet").port();
    let status = json!({"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    cluster.add_node("shop", "127.0.0.1", &json!({"metadata": {"labels": {EDGE: ""}}, "status": status}));
    cluster.kubectl("apply -f examples/edge-sync.yaml -f config/tunnel/rbac.yaml");
    let operator = Operator::start(cluster, &["--controllers=edge"]);
    let edge = Edge::start(cluster, &operator, "shop");
    // Until the Node has this condition, the tunnel would dial it directly.
    cluster.kubectl("wait --for=condition=MoorlineEdgeSynced node/shop");
    let credential = cluster.plane.authority.client("kube-apiserver-kubelet-client", "none");
    let tunnel = Tunnel::start(cluster, &operator, Login::Certificate(&credential), &[port]);
    let calls = || (0..count).for_each(|_| assert_eq!(tunnel.who("shop", port), "kubelet"));
    vec![("making them in turn", cost(&operator, calls)), ("the node's memory", measure::peak(&edge.process))]
}
