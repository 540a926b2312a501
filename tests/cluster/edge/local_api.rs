//! What client-go, kubectl and the kubelet ask of an API server.

use std::{fs, net::TcpStream};

use serde_json::json;
use support::{
    authority::Credential,
    cluster::{Cluster, kubectl_with, text},
    crowd::{Crowd, assert_flood_is_cut_off},
    edge::Edge,
    operator::Operator,
    wait,
};

use super::{
    client::{Client, version_of},
    site::*,
};

#[test]
fn reads_behave_as_client_go_expects() {
    let site = Site::start();
    for name in ["a", "b", "c"] {
        add_service(&site.cluster, "default", name, &json!({"name": name}));
    }
    site.local.wait_for_names(SERVICES, &["a", "b", "c", "kubernetes"]);
    selectors_select(&site);
    pages_come_from_one_snapshot(&site);
    watches_resume_follow_selectors_and_expire(&site);
    streaming_lists_end_with_their_bookmark(&site);
    writes_have_their_versions_translated(&site);
}

#[test]
fn clients_beyond_the_limits_do_not_block_others() {
    let site = Site::start();
    assert_eq!(site.local.send("POST", "/api/v1/namespaces/default/events", "", vec![b' '; (3 << 20) + 1]).0, 413);
    assert!([0, 431].contains(&site.local.send("GET", SERVICES, &"a".repeat(200_000), Vec::new()).0));
    assert_flood_is_cut_off(&mut TcpStream::connect(site.edge.address).unwrap(), b"\x16\x03\x01\x40\0\x01\xff\xff\xff");
    assert_eq!(site.local.code(SERVICES), 200);
    let crowd = Crowd::beyond(256, site.edge.address);
    assert_eq!(site.local.code(SERVICES), 200, "the kubelet's connection is still served");
    assert_eq!(Client::new(&site.edge.reader_kubeconfig()).code(SERVICES), 200, "and so is a new one");
    crowd.wait_until_hung_up_on();
}

fn selectors_select(site: &Site) {
    for (query, expected) in [
        ("labelSelector=name+in+(a,c)", &["a", "c"][..]),
        ("labelSelector=!name", &["kubernetes"]),
        ("fieldSelector=spec.clusterIP!=None,metadata.name=b", &["b"]),
        ("fieldSelector=spec.ports=80", &["400"]),
        ("labelSelector=name+in", &["400"]),
    ] {
        assert_eq!(site.local.names(&format!("{SERVICES}?{query}")), expected, "{query}");
    }
    assert_eq!(site.local.names("/apis/node.k8s.io/v1/runtimeclasses"), [""; 0]);
}

fn pages_come_from_one_snapshot(site: &Site) {
    let first = site.local.get(&format!("{SERVICES}?limit=2"));
    site.cluster.delete(&format!("{SERVICES}/c"));
    site.local.wait_for_names(SERVICES, &["a", "b", "kubernetes"]);
    let rest = format!("{SERVICES}?limit=2&continue={}", text(&first["metadata"]["continue"]));
    assert_eq!(site.local.names(&rest), ["c", "kubernetes"]);
    assert_eq!(site.local.get(&rest)["metadata"], json!({"resourceVersion": version_of(&first).to_string()}));
    assert_eq!(site.edge.kubectl("get services --chunk-size=1 --no-headers").lines().count(), 3);
}

fn watches_resume_follow_selectors_and_expire(site: &Site) {
    let start = version_of(&site.local.get(SERVICES));
    for labels in [json!({"on": "1"}), json!({"on": "2"}), json!({"on": null})] {
        site.cluster.patch(&format!("{SERVICES}/a"), &json!({"metadata": {"labels": labels}}));
        site.wait_for_value(&format!("{SERVICES}/a"), "/metadata/labels/on", &labels["on"]);
    }
    let query =
        format!("watch=true&labelSelector=on&resourceVersion={start}&timeoutSeconds=1&allowWatchBookmarks=true");
    let resumed = site.local.watch(&format!("{SERVICES}?{query}"));
    resumed.wait_for(&["ADDED a", "MODIFIED a", "DELETED a", "BOOKMARK"]);
    wait::until("the watch's time to run out", || resumed.has_ended());
    let versions: Vec<_> = resumed.events().iter().map(|event| version_of(&event["object"])).collect();
    assert!(start < versions[0] && versions[0] < versions[1] && versions.is_sorted(), "{start} {versions:?}");

    let stale = site.local.watch(&format!("{SERVICES}?watch=true&resourceVersion=7"));
    stale.wait_for(&["ERROR"]);
    assert_eq!(stale.events()[0]["object"]["code"], 410);
}

fn streaming_lists_end_with_their_bookmark(site: &Site) {
    let query = "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    for (path, kind, story) in [
        (format!("{SERVICES}?labelSelector=name=b&{query}"), "Service", &["ADDED b", "BOOKMARK"][..]),
        (format!("/apis/storage.k8s.io/v1/csidrivers?{query}"), "CSIDriver", &["BOOKMARK"]),
    ] {
        let watch = site.local.watch(&path);
        watch.wait_for(story);
        let bookmark = watch.events().pop().unwrap()["object"].take();
        assert_eq!(bookmark["kind"], kind);
        assert_eq!(bookmark["metadata"]["annotations"], json!({"k8s.io/initial-events-end": "true"}));
    }
}

fn writes_have_their_versions_translated(site: &Site) {
    let path = format!("/api/v1/nodes/{NODE}");
    let annotate = |version: u64, value: &str| {
        let patch = json!({"metadata": {"resourceVersion": version.to_string(), "annotations": {"a": value}}});
        site.local.write("PATCH", &path, &patch).0
    };
    // The operator writes to the Node too, so this retries on a conflict as any client must.
    let used_version = wait::until_ok("a write with the version from the copy", || {
        let version = version_of(&site.local.get(&path));
        match annotate(version, "first") {
            200 => Ok(version),
            409 => Err("a conflict"),
            code => panic!("the write got {code}"),
        }
    });
    assert_eq!(annotate(used_version, "second"), 409);
    assert_eq!(site.cluster.get(&path)["metadata"]["annotations"]["a"], "first");
}

#[test]
fn each_caller_is_limited_to_its_rights() {
    let site = Site::start();
    let reader = Client::new(&site.edge.reader_kubeconfig());
    site.cluster.patch(SHOPS, &json!({"spec": {"extra": [{"apiVersion": "v1", "kind": "Node", "selector": {}}]}}));
    site.cluster.add_node("cloud-1", "192.0.2.1", &json!({}));
    site.local.wait_for_names("/api/v1/nodes", &["cloud-1", NODE]);
    assert_eq!(reader.names("/api/v1/nodes"), [NODE]);
    for open in [SERVICES, SLICES, "/api/v1/namespaces", "/apis/networking.k8s.io/v1/servicecidrs"] {
        assert_eq!(reader.code(open), 200, "{open}");
    }
    // The daemon fetches the version separately from the copy.
    wait::until_eq("/version", || reader.code("/version"), 200);
    let indirect =
        ["/api/v1/nodes/cloud-1", "/api/v1/watch/secrets", "/api/v1/namespaces/default/services/a/proxy/status"];
    for closed in [PODS, SECRETS, CONFIG_MAPS].iter().chain(&indirect) {
        assert_eq!(reader.code(closed), 403, "{closed}");
    }
    assert_eq!(reader.write("PATCH", &format!("/api/v1/nodes/{NODE}/status"), &json!({})).0, 403);
    assert_eq!(Client::trusting(&site.cluster.admin_kubeconfig, &site.edge).code(SERVICES), 401);
    let wrong_token = kubectl_with(&site.edge.reader_kubeconfig(), &["get", "--raw=/version", "--token=guess"], "");
    assert!(wrong_token.unwrap_err().contains("logged in"));
}

#[test]
fn the_local_api_outlasts_an_expired_credential() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, EDGE_ONLY);
    add_edge_node(&cluster, NODE);
    add_edge_sync(&cluster, "shops", &json!({}));
    let pem = cluster.plane.folder().join("kubelet-client-current.pem");
    let rotate = |last_year| {
        let mut params = support::authority::Authority::client_params(&format!("system:node:{NODE}"), "system:nodes");
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let Credential { certificate, key } = cluster.plane.authority.issue(&params);
        fs::write(pem.with_extension("new"), certificate + &key).unwrap();
        fs::rename(pem.with_extension("new"), &pem).unwrap();
    };
    rotate(4000);
    let mut edge = Edge::launch(&cluster, &operator, NODE, |server| {
        let path = cluster.node_kubeconfig(NODE, server);
        let inline = fs::read_to_string(&path).unwrap();
        let file = "kubelet-client-current.pem";
        let head = inline.split("client-certificate-data").next().unwrap();
        fs::write(&path, format!("{head}client-certificate: {file}\n      client-key: {file}\n")).unwrap();
        path
    });
    edge.wait_for_copy();

    rotate(2001);
    edge.restart();
    assert_eq!(edge.kubectl("get services -o name"), "service/kubernetes\n");
    edge.process.wait_for_log("does not accept this credential");
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{NODE}");
    assert_eq!(Client::new(&edge.kubelet_kubeconfig()).code(&lease), 200, "it is answered as if offline");

    wait_for_synced(&cluster, NODE, "False/Refused");
    wait::until_eq("the hub's sessions", || operator.metric("hub_sessions"), 0.0);

    let old_client = Client::new(&edge.kubelet_kubeconfig());
    rotate(4001);
    add_service(&cluster, "default", "after", &json!({}));
    let local = Client::new(&edge.kubelet_kubeconfig());
    local.wait_for_names(SERVICES, &["after", "kubernetes"]);
    wait::until_eq("the API server's own answer", || local.code(&lease), 404);
    wait::until_eq("the answer to the replaced credential", || old_client.code(SERVICES), 401);
}

#[test]
fn a_kubeconfig_that_leads_to_the_local_api_itself_is_not_used() {
    let Site { mut edge, cluster, operator: _operator, local } = Site::start();
    let own = edge.command.get_args().skip_while(|argument| *argument != "--kubeconfig").nth(1).unwrap().to_owned();
    // This happens when the kubelet is switched by overwriting the file that the daemon reads too.
    fs::copy(edge.kubelet_kubeconfig(), &own).unwrap();
    // An unknown credential makes the daemon read its kubeconfig again.
    assert_eq!(Client::trusting(&cluster.admin_kubeconfig, &edge).code(SERVICES), 401);
    edge.process.wait_for_log("points at the local API itself");
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{NODE}");
    assert_eq!(local.code(&lease), 404, "the API server's own answer");

    edge.process.stop();
    let output = edge.command.stderr(std::process::Stdio::piped()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("points at the local API itself"), "{said}");
}
