//! The stream: what it costs, several replicas, a change of CA, and no hub at all.

use serde_json::{Value, json};
use support::{
    authority::Authority,
    cluster::{NAMESPACE, text},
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

    with_no_hub_the_node_follows_its_pods_at_the_api_server(&mut site);
}

fn with_no_hub_the_node_follows_its_pods_at_the_api_server(site: &mut Site) {
    site.add_pod_with_secret("old", "old");
    site.local.wait_for_names(PODS, &["old"]);
    site.operator.process.stop();
    site.add_pod_with_secret("new", "1");
    remove_pod(&site.cluster, "old");
    site.local.wait_for_names(PODS, &["new"]);
    assert_eq!(site.local.names(SECRETS), ["new"]);
    site.cluster.patch(&format!("{SECRETS}/new"), &json!({"data": {"key": encoded("2")}}));
    site.wait_for_value(&format!("{SECRETS}/new"), "/data/key", &json!(encoded("2")));
    assert_eq!(site.local.names(SLICES).len(), 20);

    site.cluster.delete(&format!("{SLICES}/s1"));
    site.operator.relaunch();
    wait::until_eq("the slices", || site.local.names(SLICES).len(), 19);
}

#[test]
fn replicas_share_the_nodes_and_the_hubs_ca_changes_with_overlap() {
    let mut site = Site::start();
    let mut standby = Operator::start(&site.cluster, EDGE_ONLY);
    add_edge_node(&site.cluster, "shop-2");
    let second = Edge::start(&site.cluster, &standby, "shop-2");
    site.wait_for_counts([2, 2, 2]);

    let writes = site.cluster.settled_writes().len();
    let started = std::time::Instant::now();
    for _ in 0..5 {
        site.edge.restart();
        site.edge.process.wait_for_log("in sync with the hub");
    }
    site.wait_for_counts([2, 2, 2]);
    let flapping = site.cluster.operator_writes().len() - writes;
    assert!(flapping as u64 <= 1 + started.elapsed().as_secs() / 5, "{flapping} writes in {:?}", started.elapsed());

    the_ca_changes_with_overlap(&mut site, &second);
    standby.process.kill();
    site.wait_for_counts([2, 1, 1]);
    the_hubs_address_comes_from_the_config(&site);
}

fn the_ca_changes_with_overlap(site: &mut Site, second: &Edge) {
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
    for edge in [&site.edge, second] {
        Client::new(&edge.kubelet_kubeconfig()).wait_for_names(SERVICES, &["after", "kubernetes"]);
    }
    site.cluster.delete(&published);
    wait::until("the ConfigMap to be put back", || !site.cluster.get(&published).is_null());
}

fn the_hubs_address_comes_from_the_config(site: &Site) {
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
