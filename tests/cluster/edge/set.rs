//! A node's own objects: all that its pods refer to, and no Secret besides.

use serde_json::{Value, json};
use support::{cluster::text, edge::Edge, wait};

use super::{client::Client, site::*};

fn container(name: &str, more: Value) -> Value {
    let mut container = json!({"name": name, "image": "example.com/app"});
    json_patch::merge(&mut container, &more);
    container
}

/// For each way to refer to a Secret or a ConfigMap: its collection, its name, and the part of a pod's spec.
fn references() -> Vec<(&'static str, &'static str, Value)> {
    let volume = |source: Value| {
        let mut volume = json!({"name": "a"});
        json_patch::merge(&mut volume, &source);
        json!({"volumes": [volume]})
    };
    let driver = |name: &'static str, field: &str, mut source: Value| {
        source["secretRef"] = json!({"name": name});
        (SECRETS, name, volume(json!({field: source})))
    };
    let variable =
        |field: &str, name: &str| json!({"env": [{"name": "A", "valueFrom": {field: {"name": name, "key": "key"}}}]});
    let all_of = |field: &str, name: &str| json!({"envFrom": [{field: {"name": name}}]});
    vec![
        (CONFIG_MAPS, "env", json!({"containers": [container("a", variable("configMapKeyRef", "env"))]})),
        (CONFIG_MAPS, "init", json!({"initContainers": [container("a", all_of("configMapRef", "init"))]})),
        (CONFIG_MAPS, "volume", volume(json!({"configMap": {"name": "volume"}}))),
        (CONFIG_MAPS, "projected", volume(json!({"projected": {"sources": [{"configMap": {"name": "projected"}}]}}))),
        (SECRETS, "pull", json!({"imagePullSecrets": [{"name": "pull"}]})),
        (SECRETS, "env", json!({"containers": [container("a", all_of("secretRef", "env"))]})),
        (SECRETS, "init", json!({"initContainers": [container("a", variable("secretKeyRef", "init"))]})),
        (SECRETS, "volume", volume(json!({"secret": {"secretName": "volume"}}))),
        (SECRETS, "projected", volume(json!({"projected": {"sources": [{"secret": {"name": "projected"}}]}}))),
        (SECRETS, "csi", volume(json!({"csi": {"driver": "example.com", "nodePublishSecretRef": {"name": "csi"}}}))),
        (SECRETS, "azure", volume(json!({"azureFile": {"secretName": "azure", "shareName": "a"}}))),
        driver("cephfs", "cephfs", json!({"monitors": ["a"]})),
        driver("cinder", "cinder", json!({"volumeID": "a"})),
        driver("flex", "flexVolume", json!({"driver": "a"})),
        driver("iscsi", "iscsi", json!({"targetPortal": "a", "iqn": "iqn.2001-04.com.example:a", "lun": 0})),
        driver("rbd", "rbd", json!({"monitors": ["a"], "image": "a"})),
        driver("scaleio", "scaleIO", json!({"gateway": "a", "system": "a", "volumeName": "a"})),
        driver("storageos", "storageos", json!({"volumeName": "a"})),
    ]
}

#[test]
fn a_node_gets_exactly_what_its_pods_refer_to() {
    let site = Site::start();
    let cluster = &site.cluster;
    let mut named = Vec::new();
    for (number, (collection, name, spec)) in references().into_iter().enumerate() {
        if collection == SECRETS {
            add_secret(cluster, name, "old")
        } else {
            add_config_map(cluster, name, "old")
        }
        add_pod(cluster, &format!("pod-{number}"), NODE, &spec);
        named.push((collection, name));
    }
    add_secret(cluster, "debug", "old");
    let debugger = container("debug", json!({"envFrom": [{"secretRef": {"name": "debug"}}]}));
    cluster.patch(&format!("{PODS}/pod-0/ephemeralcontainers"), &json!({"spec": {"ephemeralContainers": [debugger]}}));
    named.push((SECRETS, "debug"));

    // Admission refuses a mirror pod that names a Secret, but not one that names a ConfigMap.
    add_config_map(cluster, "of-a-mirror", "never");
    let mut mirror = pod("mirror", NODE, &json!({"volumes": [{"name": "a", "configMap": {"name": "of-a-mirror"}}]}));
    mirror["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "1"});
    cluster.create(PODS, &mirror);
    site.wait_for_value(&format!("{PODS}/mirror"), "/metadata/name", &json!("mirror"));

    for (collection, name) in &named {
        let value = |text: &str| json!(if *collection == SECRETS { encoded(text) } else { text.into() });
        site.wait_for_value(&format!("{collection}/{name}"), "/data/key", &value("old"));
        cluster.patch(&format!("{collection}/{name}"), &json!({"data": {"key": value("new")}}));
        site.wait_for_value(&format!("{collection}/{name}"), "/data/key", &value("new"));
    }
    assert_eq!(site.local.names(SECRETS).len() + site.local.names(CONFIG_MAPS).len(), named.len());

    a_pod_is_never_shown_before_its_secret(&site);
    volumes_bring_their_node_secrets(&site);
    one_node_never_reads_anothers_secrets(&site);
}

fn a_pod_is_never_shown_before_its_secret(site: &Site) {
    for name in (0..10).map(|number| format!("order-{number}")) {
        site.add_pod_with_secret(&name, "here");
        let started = std::time::Instant::now();
        while site.local.code(&format!("{PODS}/{name}")) != 200 {
            assert!(started.elapsed().as_secs() < 120, "{name} did not arrive");
        }
        assert_eq!(site.local.code(&format!("{SECRETS}/{name}")), 200);
    }
}

fn volumes_bring_their_node_secrets(site: &Site) {
    let cluster = &site.cluster;
    cluster.add_namespace("storage");
    let size = json!({"storage": "1Gi"});
    for (volume, bound_to) in [("mine", "mine"), ("theirs", "another")] {
        let reference = |role: &str| {
            let name = format!("{volume}-{role}");
            cluster.create("/api/v1/namespaces/storage/secrets", &json!({"metadata": {"name": name}}));
            json!({"namespace": "storage", "name": name})
        };
        let csi = json!({
            "driver": "example.com", "volumeHandle": volume,
            "nodeStageSecretRef": reference("node"), "controllerPublishSecretRef": reference("controller"),
        });
        let claim = json!({"namespace": "default", "name": bound_to});
        let spec = json!({"capacity": size, "accessModes": ["ReadWriteOnce"], "csi": csi, "claimRef": claim});
        cluster.create("/api/v1/persistentvolumes", &json!({"metadata": {"name": volume}, "spec": spec}));
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": volume});
        cluster.create(
            "/api/v1/namespaces/default/persistentvolumeclaims",
            &json!({"metadata": {"name": volume}, "spec": spec}),
        );
        add_pod(
            cluster,
            volume,
            NODE,
            &json!({"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": volume}}]}),
        );
    }
    site.local.wait_for_names("/api/v1/persistentvolumeclaims", &["mine", "theirs"]);
    assert_eq!(site.local.names("/api/v1/persistentvolumes"), ["mine"]);
    assert_eq!(site.local.names("/api/v1/namespaces/storage/secrets"), ["mine-node"]);
}

fn one_node_never_reads_anothers_secrets(site: &Site) {
    let cluster = &site.cluster;
    add_edge_node(cluster, "shop-2");
    add_secret(cluster, "second", "only for the second shop");
    add_pod(cluster, "second", "shop-2", &json!({"volumes": [{"name": "a", "secret": {"secretName": "second"}}]}));
    let second = Edge::start(cluster, &site.operator, "shop-2");
    Client::new(&second.kubelet_kubeconfig()).wait_for_names("/api/v1/secrets", &["second"]);
    assert_eq!(site.local.code(&format!("{SECRETS}/second")), 404);
    assert!(!site.edge.has_on_disk(&encoded("only for the second shop")));

    let of_the_second = second.kubelet_kubeconfig();
    assert_eq!(Client::trusting(&of_the_second, &site.edge).code(&format!("{SECRETS}/volume")), 401);

    // The API server's own node authorizer must allow every Secret that the node was sent.
    let as_the_node = Client::new(&cluster.node_kubeconfig(NODE, &cluster.plane.url()));
    for secret in site.local.get("/api/v1/secrets")["items"].as_array().unwrap() {
        let [namespace, name] = ["namespace", "name"].map(|field| text(&secret["metadata"][field]));
        wait::until_eq(name, || as_the_node.code(&format!("/api/v1/namespaces/{namespace}/secrets/{name}")), 200);
    }
}
