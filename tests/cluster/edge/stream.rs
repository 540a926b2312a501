//! The stream from the hub: its cost, several replicas, CA rotation, and running with no hub.

use serde_json::{Value, json};
use support::{
    authority::Authority,
    cluster::{NAMESPACE, condition, text},
    edge::Edge,
    link::State,
    operator::Operator,
    ports,
    process::Process,
    programs, wait,
};

use super::{client::Client, site::*};

#[test]
fn only_differences_travel() {
    let mut site = Site::start();
    // The condition changes the Node, and that change must not be counted below.
    let local_node = || site.local.get(&format!("/api/v1/nodes/{NODE}"));
    wait::until("the condition to reach the node", || condition(&local_node(), EDGE_SYNCED)["status"] == "True");
    let slice = |unready: usize| {
        let one = |n: usize| {
            endpoint(
                &format!("{:x}", fastrand::Rng::with_seed(n as u64).u128(..)),
                "cloud",
                &format!("10.1.0.{n}"),
                n != unready,
            )
        };
        (1..=100).map(one).collect::<Vec<Value>>()
    };
    for name in (0..20).map(|number| format!("s{number}")) {
        add_service(&site.cluster, "default", &name, &json!({}));
        add_slice(&site.cluster, &name, &slice(0));
    }
    wait::until_eq("the slices", || site.local.names(SLICES).len(), 20);
    let sent = |site: &Site| site.operator.metric("hub_sent_bytes_total");
    let (first_sync, size) = (sent(&site), site.local.get(&format!("{SLICES}/s0")).to_string().len() as f64);

    for unready in 1..=10 {
        site.cluster.patch(&format!("{SLICES}/s0"), &json!({"endpoints": slice(unready)}));
        site.wait_for_value(
            &format!("{SLICES}/s0"),
            &format!("/endpoints/{}/conditions/ready", unready - 1),
            &json!(false),
        );
    }
    let churn = sent(&site) - first_sync;
    assert!(churn < size, "ten changes took {churn} bytes, and one slice has {size}");

    site.edge.restart();
    site.edge.process.wait_for_log("in sync with the hub");
    let restart = sent(&site) - first_sync - churn;
    assert!(
        restart < 1000.0 && first_sync > 20_000.0,
        "a restart took {restart} bytes, and the first sync {first_sync}"
    );
}

#[test]
fn without_a_hub_the_node_watches_its_own_pods() {
    let mut site = Site::start();
    for name in ["s0", "s1"] {
        add_service(&site.cluster, "default", name, &json!({}));
        add_slice(&site.cluster, name, &[]);
    }
    site.local.wait_for_names(SLICES, &["s0", "s1"]);
    site.add_pod_with_secret("old", "old");
    site.local.wait_for_names(PODS, &["old"]);
    site.operator.process.stop();
    site.add_pod_with_secret("new", "1");
    remove_pod(&site.cluster, "old");
    site.local.wait_for_names(PODS, &["new"]);
    assert_eq!(site.local.names(SECRETS), ["new"], "a Secret must come and go with its pod");
    site.cluster.patch(&format!("{SECRETS}/new"), &json!({"data": {"key": encoded("2")}}));
    site.wait_for_value(&format!("{SECRETS}/new"), "/data/key", &json!(encoded("2")));
    assert_eq!(site.local.names(SLICES), ["s0", "s1"]);

    site.cluster.delete(&format!("{SLICES}/s1"));
    site.operator.relaunch();
    site.local.wait_for_names(SLICES, &["s0"]);
}

/// A site whose second node is connected to a standby replica.
fn two_replicas() -> (Site, Operator, Edge) {
    let site = Site::start();
    let standby = Operator::start(&site.cluster, EDGE_ONLY);
    add_edge_node(&site.cluster, "shop-2");
    let second = Edge::start(&site.cluster, &standby, "shop-2");
    site.wait_for_counts([2, 2, 2]);
    (site, standby, second)
}

#[test]
fn the_status_counts_both_replicas_with_few_writes() {
    let (mut site, mut standby, _second) = two_replicas();
    for node in [NODE, "shop-2"] {
        wait_for_synced(&site.cluster, node, "True/InSync");
    }
    let writes = site.cluster.settled_writes().len();
    let started = std::time::Instant::now();
    for _ in 0..5 {
        site.edge.restart();
        site.edge.process.wait_for_log("in sync with the hub");
    }
    let outlasted_grace = started.elapsed().as_secs() >= 10;
    site.wait_for_counts([2, 2, 2]);
    let flapping = site.cluster.operator_writes().split_off(writes);
    let seconds = started.elapsed().as_secs();
    // Restarts that outlast the 10 s of grace may rightly change the Node's condition too.
    let counted = flapping.iter().filter(|write| !outlasted_grace || write.contains("/edgesyncs/")).count();
    assert!(counted as u64 <= 1 + seconds / 5, "in {seconds} s: {flapping:?}");

    standby.process.kill();
    site.wait_for_counts([2, 1, 1]);
}

#[test]
fn the_ca_rotates_with_overlap() {
    let (mut site, _standby, second) = two_replicas();
    let (secret, next) = (format!("/api/v1/namespaces/{NAMESPACE}/secrets/moorline-hub-ca"), Authority::new("next"));
    // From here on the node can learn a CA only from the hub itself.
    site.edge.api_link.set(State::Cut);
    second.hub_link.set(State::Cut);
    site.cluster.patch(&secret, &json!({"data": {"ca.crt": encoded(&next.pem())}}));
    let trusted =
        |edge: &Edge| std::fs::read_to_string(edge.state_dir.join("hub.json")).unwrap().matches("BEGIN").count();
    wait::until_eq("the CAs that the node trusts", || trusted(&site.edge), 2);
    let data = json!({"tls.crt": encoded(&next.pem()), "tls.key": encoded(&next.key_pem()), "ca.crt": null});
    site.edge.process.kill();
    site.cluster.patch(&secret, &json!({"data": data}));
    let published = format!("/api/v1/namespaces/{NAMESPACE}/configmaps/moorline-hub");
    wait::until_eq("the published CA", || text(&site.cluster.get(&published)["data"]["ca.crt"]).to_owned(), next.pem());

    site.edge.restart();
    second.hub_link.set(State::Up);
    add_service(&site.cluster, "default", "after", &json!({}));
    for edge in [&site.edge, &second] {
        Client::new(&edge.kubelet_kubeconfig()).wait_for_names(SERVICES, &["after", "kubernetes"]);
    }
    site.wait_for_counts([2, 2, 2]);
    site.cluster.delete(&published);
    wait::until("the ConfigMap to be put back", || !site.cluster.get(&published).is_null());
}

#[test]
fn the_hubs_address_comes_from_the_config() {
    let site = Site::start();
    add_edge_node(&site.cluster, "shop-2");
    site.wait_for_counts([2, 1, 1]);
    let mut command = programs::moorline();
    let (cluster, folder) = (&site.cluster, site.cluster.plane.folder());
    command.arg("edge").arg("--kubeconfig").arg(cluster.node_kubeconfig("shop-2", &cluster.plane.url()));
    command.arg("--state-dir").arg(folder.join("plain")).arg(format!("--listen={}", ports::reserve()));
    let plain = Process::start("edge", folder, &mut command);
    plain.wait_for_log("set spec.edge.hubURLs");
    let urls = json!({"spec": {"edge": {"hubURLs": [format!("https://{}", site.operator.hub)]}}});
    cluster.patch("/apis/moorline.dev/v1alpha1/moorlineconfigs/default", &urls);
    site.wait_for_counts([2, 2, 2]);
    drop(plain);
    cluster.wait_for_condition(SHOPS, "InSync", "False/Disconnected");
}
