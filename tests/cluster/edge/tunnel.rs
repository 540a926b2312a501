//! `moorline tunnel`, called as the API server calls it. The system tests have it between a real one and real kubelets.

use std::{io::Read, net::TcpListener};

use serde_json::json;
use support::{
    cluster::Cluster,
    control_plane::Login,
    edge::Edge,
    link::State,
    operator::Operator,
    tunnel::{Tunnel, chatty_server},
};

use super::{client::Client, site::*};

fn add_node(cluster: &Cluster, name: &str, address: &str, port: u16, is_edge: bool) {
    let labels = if is_edge { json!({EDGE_LABEL: ""}) } else { json!({}) };
    let status = json!({"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    cluster.add_node(name, address, &json!({"metadata": {"labels": labels}, "status": status}));
}

#[test]
fn a_call_finds_its_node_on_any_replica_and_a_stalled_stream_delays_no_sync() {
    let cluster = Cluster::start();
    cluster.add_namespace("default");
    cluster.kubectl("apply -f examples/edge-sync.yaml -f config/tunnel/rbac.yaml");
    let replicas = [(); 3].map(|()| Operator::start(&cluster, EDGE_ONLY));
    let nodes = ["kubelet-a", "kubelet-b", "kubelet-c"].map(|name| (name, chatty_server(name).port()));
    nodes.iter().for_each(|(name, port)| add_node(&cluster, name, "127.0.0.1", *port, true));
    let edges: Vec<_> = nodes.iter().zip(&replicas).map(|((name, _), hub)| Edge::start(&cluster, hub, name)).collect();
    nodes.iter().for_each(|(name, _)| _ = wait_for_synced(&cluster, name, "True/InSync"));
    let credential = cluster.plane.authority.client("kube-apiserver-kubelet-client", "none");
    let tunnels = replicas
        .each_ref()
        .map(|hub| Tunnel::start(&cluster, hub, Login::Certificate(&credential), &nodes.map(|(_, port)| port)));
    for tunnel in &tunnels {
        nodes.iter().for_each(|(name, port)| assert_eq!(tunnel.who(name, *port), *name));
    }

    let (name, port) = nodes[1];
    let mut stalled = tunnels[2].connect(name, port).unwrap();
    stalled.read_exact(&mut vec![0; 4 << 20]).unwrap();
    add_service(&cluster, "default", "new", &json!({}));
    Client::new(&edges[1].kubelet_kubeconfig()).wait_for_names(SERVICES, &["kubernetes", "new"]);

    edges[1].set_uplink(State::Cut);
    tunnels.iter().for_each(|tunnel| tunnel.wait_for(name, port, "503 the edge node kubelet-b is offline"));
    edges[2].set_uplink(State::Silent);
    assert!(tunnels[0].who(nodes[2].0, nodes[2].1).contains("kubelet-c does not answer"));
}

#[test]
fn no_node_captures_other_traffic_and_a_caller_needs_the_right() {
    let cluster = Cluster::start();
    cluster.kubectl("apply -f examples/edge-sync.yaml -f config/tunnel/rbac.yaml");
    let operator = Operator::start(&cluster, EDGE_ONLY);
    let [webhook, cloud] = ["webhook", "cloud's kubelet"].map(|name| chatty_server(name).port());
    add_node(&cluster, "cloud.invalid", "127.0.0.1", cloud, false);
    // These edge nodes are offline, so whatever is sent their way fails.
    for (name, port) in [("localhost", webhook), ("127.0.0.1", cloud), ("greedy", cloud)] {
        add_node(&cluster, name, "127.0.0.1", port, true);
        wait_for_synced(&cluster, name, "False/NeverConnected");
    }
    let credential = cluster.plane.authority.client("kube-apiserver-kubelet-client", "none");
    let tunnel = Tunnel::start(&cluster, &operator, Login::Certificate(&credential), &[cloud]);
    assert_eq!(tunnel.who("localhost", webhook), "webhook");
    assert_eq!(tunnel.who("127.0.0.1", cloud), "cloud's kubelet");
    assert_eq!(tunnel.who("cloud.invalid", cloud), "cloud's kubelet");
    assert!(tunnel.who("greedy", cloud).contains("is offline"));
    add_node(&cluster, "unconverted", "127.0.0.2", cloud, true);
    wait_for_synced(&cluster, "unconverted", "False/NeverConnected");
    let routable = TcpListener::bind(("127.0.0.2", cloud)).unwrap();
    assert!(tunnel.connect("unconverted", cloud).is_ok(), "its address is its own");
    drop(routable);

    cluster.add_namespace("default");
    cluster.kubectl("create clusterrole nodes --verb=list,watch --resource=nodes,configmaps");
    cluster.kubectl("create clusterrolebinding nodes --clusterrole=nodes --serviceaccount=default:default");
    let token = cluster.kubectl("create token default");
    let of_tenant = Tunnel::start(&cluster, &operator, Login::Token(token.trim()), &[cloud]);
    of_tenant.wait_for("greedy", cloud, "system:serviceaccount:default:default may not get nodes/proxy");
    cluster.kubectl("create clusterrolebinding proxy --clusterrole=moorline-tunnel --serviceaccount=default:default");
    of_tenant.wait_for("greedy", cloud, "is offline");

    let mut operator = operator;
    operator.process.kill();
    assert_eq!(tunnel.who("localhost", webhook), "webhook", "webhooks do not depend on the hub");
    assert!(tunnel.who("greedy", cloud).contains("cannot be reached"));
}

#[test]
fn the_shipped_static_pod_is_valid_and_runs_the_operators_image() {
    let cluster = Cluster::start();
    cluster.add_namespace("kube-system");
    let image = cluster
        .kubectl("create --dry-run=server -f config/tunnel/static-pod.yaml -o jsonpath={.spec.containers[0].image}");
    assert_eq!(
        image,
        cluster.kubectl(
            "get deployment -n moorline-system -o jsonpath={.items[0].spec.template.spec.containers[0].image}"
        )
    );
}
