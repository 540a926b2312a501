//! Sites: what the hub sends their nodes, and what those tell each other.

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, items, text},
    edge::Edge,
    link::State,
    operator::{Operator, metric},
    ports, programs, wait,
};

use super::{client::Client, site::*};

const SITE_LABEL: &str = "node-restriction.kubernetes.io/site";

struct Shop {
    local: Client,
    edge: Edge,
}

fn start_cloud() -> (Cluster, Operator) {
    let cluster = Cluster::start();
    cluster.add_namespace("default");
    add_edge_sync(&cluster, "shops", &json!({"site": {"topologyKey": SITE_LABEL}}));
    let operator = Operator::start(&cluster, EDGE_ONLY);
    (cluster, operator)
}

/// Its pods get addresses in `10.80.<subnet>.0/24`.
fn add_site_node(cluster: &Cluster, name: &str, site: &str, subnet: u8) {
    let labels = json!({EDGE_LABEL: "", SITE_LABEL: site});
    let spec = json!({"podCIDRs": [format!("10.80.{subnet}.0/24")]});
    cluster.add_node(name, "127.0.0.1", &json!({"metadata": {"labels": labels}, "spec": spec}));
}

fn status(address: &str, ready: bool) -> Value {
    let conditions = json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}]);
    json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions}})
}

/// A ready pod with a Service and a slice, all of the same name.
fn add_served_pod(cluster: &Cluster, name: &str, node: &str, address: &str) {
    add_pod(cluster, name, node, &json!({}));
    cluster.patch(&format!("{PODS}/{name}/status"), &status(address, true));
    add_service(cluster, "default", name, &json!({}));
    add_slice(cluster, name, &[endpoint(name, node, address, true)]);
}

impl Shop {
    fn start(cluster: &Cluster, operator: &Operator, name: &str) -> Self {
        let edge = Edge::start_with(cluster, operator, name, &[format!("--site-listen={}", ports::reserve())]);
        Self { local: Client::new(&edge.kubelet_kubeconfig()), edge }
    }

    #[track_caller]
    fn wait_for_neighbours(&self, count: u8) {
        wait::until_eq("the neighbours", || metric(self.edge.metrics, "edge_site_neighbours"), f64::from(count));
    }

    /// As the kubelet would.
    #[track_caller]
    fn report(&self, pod: &str, address: &str, ready: bool) {
        let mut patch = status(address, ready);
        patch["status"]["podIPs"].as_array_mut().unwrap().push(json!({"$patch": "replace"}));
        assert_eq!(self.local.write("PATCH", &format!("{PODS}/{pod}/status"), &patch).0, 200);
    }

    fn ready_addresses(&self, service: &str) -> Vec<String> {
        let slices = self.local.get(&format!("{SLICES}?labelSelector=kubernetes.io/service-name={service}"));
        let endpoints = items(&slices["items"]).flat_map(|slice| items(&slice["endpoints"]));
        let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
        ready.map(|endpoint| text(&endpoint["addresses"][0]).into()).collect()
    }

    #[track_caller]
    fn wait_for(&self, service: &str, expected: &[&str]) {
        wait::until_eq(&format!("the ready addresses of {service}"), || self.ready_addresses(service), expected);
    }
}

#[test]
fn offline_a_neighbour_speaks_for_its_own_pods_and_for_no_others() {
    let (cluster, operator) = start_cloud();
    for (name, site, subnet) in [("a", "one", 1), ("b", "one", 2), ("silent", "one", 3), ("far", "two", 4)] {
        add_site_node(&cluster, name, site, subnet);
        add_served_pod(&cluster, &format!("on-{name}"), name, &format!("10.80.{subnet}.2"));
    }
    add_pod(&cluster, "late", "b", &json!({}));
    add_service(&cluster, "default", "late", &json!({}));
    let [mut a, mut b, far] = ["a", "b", "far"].map(|name| Shop::start(&cluster, &operator, name));
    // `make upgrade-test` runs a released daemon on the silent node.
    let _released = std::env::var_os("MOORLINE_RELEASE_BINARY").map(|binary| {
        let edge = programs::with_binary(binary.as_ref(), || Edge::start(&cluster, &operator, "silent"));
        assert_eq!(Client::new(&edge.kubelet_kubeconfig()).names(PODS), ["on-silent"]);
        edge
    });
    a.wait_for_neighbours(1);
    b.wait_for_neighbours(1);
    wait::until_eq("the links", || cluster.kubectl("get nodes -o yaml").matches("site-link:").count(), 3);
    [&a, &b, &far].iter().for_each(|shop| shop.edge.set_uplink(State::Cut));

    far.report("on-far", "10.80.4.9", true);
    b.report("on-b", "10.80.2.3", true);
    b.report("late", "10.80.2.2", true);
    a.wait_for("on-b", &["10.80.2.3"]);
    a.wait_for("late", &["10.80.2.2"]);
    b.report("on-b", "10.80.2.3", false);
    a.wait_for("on-b", &[]);
    // An address outside its own subnet is not believed, and neither is the old one any longer.
    b.report("on-b", "10.80.2.3", true);
    a.wait_for("on-b", &["10.80.2.3"]);
    b.report("on-b", "10.80.1.2", true);
    a.wait_for("on-b", &[]);
    b.report("late", "10.80.1.2", true);
    a.wait_for("late", &[]);
    b.report("on-b", "10.80.2.4", true);
    a.wait_for("on-b", &["10.80.2.4"]);

    b.edge.process.kill();
    a.wait_for("on-b", &[]);
    a.edge.restart();
    assert_eq!(a.ready_addresses("on-b"), [""; 0], "a restart must not bring the cloud's stale address back");
    assert_eq!(a.ready_addresses("on-silent"), ["10.80.3.2"], "it was never heard, as a node of release 0.1 is not");
    assert_eq!(a.ready_addresses("on-far"), ["10.80.4.2"]);
    b.edge.restart();
    a.wait_for("on-b", &["10.80.2.4"]);
    assert!(!a.local.names(PODS).contains(&"on-b".into()), "the kubelet must not see a neighbour's pod");
}

#[test]
fn a_live_neighbour_outranks_the_cloud_and_a_silent_one_does_not() {
    let (cluster, operator) = start_cloud();
    add_site_node(&cluster, "a", "one", 1);
    add_site_node(&cluster, "b", "one", 2);
    add_served_pod(&cluster, "db", "b", "10.80.2.2");
    let [a, mut b] = ["a", "b"].map(|name| Shop::start(&cluster, &operator, name));
    a.wait_for_neighbours(1);
    let watch = a.local.watch(&format!("{SLICES}?watch=1"));

    b.edge.set_uplink(State::Cut);
    cluster.report_node("b", "Unknown");
    cluster.patch(&format!("{PODS}/db/status"), &status("10.80.2.2", false));
    let stale =
        json!({"metadata": {"annotations": {"stale": ""}}, "endpoints": [endpoint("db", "b", "10.80.2.2", false)]});
    cluster.patch(&format!("{SLICES}/db"), &stale);
    let events = watch.events_until_annotated("stale");
    assert!(events.iter().all(|event| event["object"]["endpoints"][0]["conditions"]["ready"] == true), "{events:?}");

    b.edge.process.kill();
    a.wait_for("db", &[]);
    cluster.patch(&format!("{SLICES}/db"), &json!({"endpoints": [endpoint("db", "b", "10.80.2.7", true)]}));
    cluster.report_node("b", "True");
    a.wait_for("db", &["10.80.2.7"]);
    a.edge.set_uplink(State::Cut);
    a.wait_for("db", &[]);
}

#[test]
fn a_site_local_service_has_only_the_sites_endpoints_and_costs_other_sites_nothing() {
    let (cluster, operator) = start_cloud();
    let sites = 300;
    let node = |site: usize| format!("shop-{site}");
    let address = |site: usize, host: u8| format!("10.{}.{}.{host}", 80 + site / 256, site % 256);
    for site in 0..sites {
        cluster.add_node(
            &node(site),
            "127.0.0.1",
            &json!({"metadata": {"labels": {EDGE_LABEL: "", SITE_LABEL: node(site)}}}),
        );
    }
    add_edge_node(&cluster, "alone");
    let endpoints = |host_in_first| -> Vec<Value> {
        let of_site = |site| {
            endpoint(
                &format!("db-{site}"),
                &node(site),
                &address(site, if site == 0 { host_in_first } else { 2 }),
                true,
            )
        };
        (0..sites).map(of_site).collect()
    };
    add_service(&cluster, "default", "db", &json!({}));
    add_slice(&cluster, "db", &endpoints(2));
    let [first, second, alone] = [&node(0), &node(1), "alone"].map(|name| Shop::start(&cluster, &operator, name));
    assert_eq!(second.ready_addresses("db").len(), sites);

    cluster.kubectl("annotate service db moorline.dev/scope=Site");
    first.wait_for("db", &[&address(0, 2)]);
    second.wait_for("db", &[&address(1, 2)]);
    alone.wait_for("db", &[]);

    // A slice has the same version until it is sent again, and the Service is sent after it.
    let version = || second.local.get(&format!("{SLICES}/db"))["metadata"]["resourceVersion"].clone();
    let before = version();
    let mut reordered = endpoints(3);
    reordered.reverse();
    cluster.patch(
        &format!("{SLICES}/db"),
        &json!({"metadata": {"annotations": {"trigger": "now"}}, "endpoints": reordered}),
    );
    first.wait_for("db", &[&address(0, 3)]);
    add_service(&cluster, "default", "marker", &json!({}));
    wait::until("the next change", || second.local.names(SERVICES).contains(&"marker".into()));
    assert_eq!(version(), before);

    cluster.kubectl(&format!("label node alone {SITE_LABEL}={}", node(1)));
    alone.wait_for("db", &[&address(1, 2)]);
    cluster.kubectl("annotate service db moorline.dev/scope-");
    wait::until_eq("the endpoints", || alone.ready_addresses("db").len(), sites);
}

#[test]
fn status_names_a_site_that_is_too_large_and_a_port_that_is_taken() {
    let (cluster, operator) = start_cloud();
    (0..33).for_each(|number| add_site_node(&cluster, &format!("n{number:02}"), "big", number));
    let sync = cluster.wait_for_condition(SHOPS, "Ready", "False/SiteTooLarge");
    assert!(sync["status"].to_string().contains(&format!("{SITE_LABEL}=big")));
    cluster.kubectl(&format!("label node n32 --overwrite {SITE_LABEL}=small"));
    cluster.wait_for_condition(SHOPS, "Ready", "True");

    let taken = std::net::TcpListener::bind(ports::reserve()).unwrap();
    let _edge =
        Edge::start_with(&cluster, &operator, "n00", &[format!("--site-listen={}", taken.local_addr().unwrap())]);
    wait::until("the problem", || status_problems(&cluster, &["n00"]).contains(&"n00 SitePortUnavailable".into()));
    drop(taken);
    wait::until("the problem to go", || !cluster.kubectl("get node n00 -o yaml").contains("MoorlineEdgeProblem"));
}
