//! What all nodes of an EdgeSync share: Services, backend pods and `extra`.

use serde_json::json;
use support::{
    cluster::{condition, text},
    link::State,
    wait,
};

use super::site::*;

const ALL_SERVICES: &str = "/api/v1/services?fieldSelector=metadata.namespace!=moorline-system";

#[test]
fn a_node_gets_the_services_that_its_edge_syncs_select() {
    let site = Site::start();
    let cluster = &site.cluster;
    cluster.add_namespace("office");
    add_service(cluster, "kube-system", "kube-dns", &json!({}));
    add_service(cluster, "default", "till", &json!({"at": "shop"}));
    add_service(cluster, "default", "reports", &json!({}));
    add_service(cluster, "office", "payroll", &json!({"at": "shop"}));
    add_slice(cluster, "till", &[endpoint("till", "cloud-1", "10.80.0.5", true)]);
    add_slice(cluster, "reports", &[]);
    site.local.wait_for_names(ALL_SERVICES, &["kube-dns", "kubernetes", "payroll", "reports", "till"]);
    site.local.wait_for_names(SLICES, &["reports", "till"]);

    let scope =
        json!({"selector": {"matchLabels": {"at": "shop"}}, "namespaceSelector": {"matchLabels": {"open": "yes"}}});
    cluster.patch(SHOPS, &json!({"spec": {"services": scope}}));
    site.local.wait_for_names(ALL_SERVICES, &["kube-dns", "kubernetes"]);
    cluster.kubectl("label namespace default open=yes");
    site.local.wait_for_names(ALL_SERVICES, &["kube-dns", "kubernetes", "till"]);
    site.local.wait_for_names(SLICES, &["till"]);

    backend_pods_are_trimmed(&site);

    let second = add_edge_sync(cluster, "all", &json!({}));
    site.local.wait_for_names(ALL_SERVICES, &["kube-dns", "kubernetes", "payroll", "reports", "till"]);
    cluster.delete(&second);
    site.local.wait_for_names(ALL_SERVICES, &["kube-dns", "kubernetes", "till"]);
}

fn backend_pods_are_trimmed(site: &Site) {
    let main = json!({"name": "main", "image": "a", "env": [{"name": "A", "value": "private"}], "ports": [{"containerPort": 80}]});
    for name in ["till", "reports"] {
        add_pod(&site.cluster, name, "cloud-1", &json!({"containers": [main]}));
    }
    site.cluster.patch(SHOPS, &json!({"spec": {"services": {"backendPods": true}}}));
    site.local.wait_for_names(PODS, &["till"]);
    let containers = json!([{"name": "main", "ports": [{"containerPort": 80, "protocol": "TCP"}]}]);
    assert_eq!(
        site.local.get(&format!("{PODS}/till"))["spec"],
        json!({"nodeName": "cloud-1", "containers": containers})
    );
    site.cluster.patch(&format!("{SLICES}/till"), &json!({"endpoints": []}));
    site.local.wait_for_names(PODS, &[]);
}

#[test]
fn extra_copies_any_kind_but_secrets() {
    let site = Site::start();
    let cluster = &site.cluster;
    let set_extra = |second| {
        let prices = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": "default", "name": "prices"});
        cluster.request("PATCH", SHOPS, &json!({"spec": {"extra": [prices, second]}}))
    };
    add_config_map(cluster, "prices", "1");
    add_config_map(cluster, "wages", "2");
    add_secret(cluster, "vault", "3");
    let every = |api_version: &str, kind: &str| json!({"apiVersion": api_version, "kind": kind, "selector": {}});
    assert!(set_extra(every("v1", "Secret")).unwrap_err().1.contains("only the Secrets that its pods refer to"));
    for (api_version, kind, reason) in
        [("v1", " secret", "ExtraRefused"), ("/v1", "Secret", "ExtraUnknown"), ("../api/v1", "Secret", "ExtraUnknown")]
    {
        set_extra(every(api_version, kind)).unwrap();
        cluster.wait_for_condition(SHOPS, "Ready", &format!("False/{reason}"));
    }
    site.local.wait_for_names(CONFIG_MAPS, &["prices"]);
    assert_eq!(site.local.names("/api/v1/secrets"), [""; 0]);

    set_extra(every("scheduling.k8s.io/v1", "priorityclass")).unwrap();
    let refused = cluster.wait_for_condition(SHOPS, "Ready", "False/ExtraForbidden");
    let remedy = text(&condition(&refused, "Ready")["message"]).split('`').nth(1).unwrap();
    cluster.kubectl(remedy.strip_prefix("kubectl ").unwrap());
    let binding = "--clusterrole=moorline-extra-priorityclasses --serviceaccount=moorline-system:moorline-operator";
    cluster.kubectl(&format!("create clusterrolebinding extra {binding}"));
    cluster.wait_for_condition(SHOPS, "Ready", "True");
    site.local.wait_for_names(
        "/apis/scheduling.k8s.io/v1/priorityclasses",
        &["system-cluster-critical", "system-node-critical"],
    );
    site.edge.set_uplink(State::Cut);
    assert!(site.edge.kubectl("get pc").contains("system-node-critical"));
}

#[test]
fn an_extra_whose_api_is_down_blocks_nothing_else() {
    let site = Site::start();
    let cluster = &site.cluster;
    // Only the EdgeSync with the broken `extra` selects this Service.
    cluster.patch(SHOPS, &json!({"spec": {"services": {"selector": {"matchLabels": {"at": "shop"}}}}}));
    add_service(cluster, "default", "till", &json!({"at": "shop"}));
    add_service(cluster, "default", "reports", &json!({}));
    site.local.wait_for_names(ALL_SERVICES, &["kubernetes", "till"]);

    let spec = json!({
        "group": "down.example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
        "service": {"namespace": "default", "name": "absent"},
    });
    let services = "/apis/apiregistration.k8s.io/v1/apiservices";
    cluster.create(services, &json!({"metadata": {"name": "v1.down.example.com"}, "spec": spec}));
    wait::until_eq(
        "its discovery",
        || cluster.request("GET", "/apis/down.example.com/v1", &json!(null)).map_err(|(code, _)| code),
        Err(503),
    );
    let extra = json!([{"apiVersion": "down.example.com/v1", "kind": "Thing", "selector": {}}]);
    let down = add_edge_sync(cluster, "down", &json!({"extra": extra}));
    cluster.wait_for_condition(&down, "Ready", "False/ExtraUnavailable");
    add_pod(cluster, "meanwhile", NODE, &json!({}));
    site.local.wait_for_names(ALL_SERVICES, &["kubernetes", "reports", "till"]);
    site.local.wait_for_names(PODS, &["meanwhile"]);
    cluster.delete(&down);
    site.local.wait_for_names(ALL_SERVICES, &["kubernetes", "till"]);
}

#[test]
fn a_deselected_node_is_served_by_the_api_server() {
    let site = Site::start();
    let own_pods = format!("/api/v1/pods?fieldSelector=spec.nodeName={NODE}");
    site.add_pod_with_secret("own", "kept while selected");
    site.local.wait_for_names(&own_pods, &["own"]);
    assert!(site.edge.has_on_disk(&encoded("kept while selected")));
    site.cluster.settled_writes();
    // The operator changes the pod's tolerations when the node leaves or joins, so either watch may get MODIFIED too.
    let local_watch = site.local.watch(&format!("{own_pods}&watch=1"));
    local_watch.wait_for_first("ADDED own");

    site.cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}-"));
    wait::until("the watch to end", || local_watch.has_ended());
    assert!(!local_watch.story().contains(&"DELETED own".into()));
    wait::until("the Secret to leave the disk", || !site.edge.has_on_disk(&encoded("kept while selected")));
    site.local.wait_for_names(&own_pods, &["own"]);
    assert_eq!(site.local.code(PODS), 403, "the API server does not let a node list all pods");

    // Without a version, the API server first waits for its watch cache to reach etcd's latest revision. With an old
    // etcd, such as 3.4.16, an idle cache never does, and the API server ends the watch after 3 seconds.
    let forwarded_watch = site.local.watch(&format!("{own_pods}&watch=1&resourceVersion=0"));
    forwarded_watch.wait_for_first("ADDED own");
    site.cluster.kubectl(&format!("label node {NODE} {EDGE_LABEL}="));
    wait::until("the forwarded watch to end", || forwarded_watch.has_ended());
    assert_eq!(site.local.names(PODS), ["own"], "it ended before the copy arrived: {:?}", forwarded_watch.events());
}
