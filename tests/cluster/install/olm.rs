//! The OLM bundle and catalog.

use std::{collections::BTreeSet, fs};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster, text},
    control_plane::{Login, Options},
    operator::Operator,
    project_path,
};

use super::{CONFIG, documents, items};

const ALLOWED_KINDS: [&str; 7] = [
    "ClusterServiceVersion",
    "CustomResourceDefinition",
    "Role",
    "RoleBinding",
    "ClusterRole",
    "ClusterRoleBinding",
    "PodDisruptionBudget",
];

fn read(path: &str) -> Vec<Value> {
    documents(&fs::read_to_string(project_path("config/olm").join(path)).unwrap())
}

/// The CSV, and the other manifests.
fn bundle() -> (Value, Vec<Value>) {
    let files = fs::read_dir(project_path("config/olm/bundle/manifests")).unwrap();
    let only_object = |name: &str| <[Value; 1]>::try_from(read(&format!("bundle/manifests/{name}"))).unwrap();
    let objects = files.flat_map(|file| only_object(file.unwrap().file_name().to_str().unwrap()));
    let (csvs, others): (Vec<_>, _) = objects.partition(|object| object["kind"] == "ClusterServiceVersion");
    let [csv] = csvs.try_into().unwrap();
    (csv, others)
}

fn names<'a>(objects: impl IntoIterator<Item = &'a Value>, pointer: &str) -> BTreeSet<&'a str> {
    objects.into_iter().filter_map(|object| object.pointer(pointer)?.as_str()).collect()
}

#[test]
fn the_bundle_follows_olm_s_rules() {
    let (csv, others) = bundle();
    let (spec, name) = (&csv["spec"], text(&csv["metadata"]["name"]));
    assert_eq!(name, format!("moorline.v{}", text(&spec["version"])));
    assert!(
        others
            .iter()
            .all(|object| ALLOWED_KINDS.contains(&text(&object["kind"])) && object["metadata"]["namespace"].is_null())
    );
    assert!(json!([csv, others]).to_string().len() < 1 << 20);
    assert!(items(&spec["installModes"]).any(|mode| *mode == json!({"type": "AllNamespaces", "supported": true})));
    assert!(spec["install"]["spec"]["permissions"].is_null(), "OLM would widen these to every namespace");

    let owned = &spec["customresourcedefinitions"]["owned"];
    let definitions = others.iter().filter(|object| object["kind"] == "CustomResourceDefinition");
    assert_eq!(names(items(owned), "/name"), names(definitions, "/metadata/name"));
    let kinds = names(items(owned), "/kind");
    let examples: Value = serde_json::from_str(text(&csv["metadata"]["annotations"]["alm-examples"])).unwrap();
    assert_eq!((kinds.len(), names(items(&examples), "/kind")), (6, kinds.clone()));
    assert!(
        items(owned).all(|kind| kind["specDescriptors"][0].is_object() && kind["statusDescriptors"][0].is_object())
    );
    let pod = &spec["install"]["spec"]["deployments"][0]["spec"]["template"]["spec"];
    assert_eq!(names(items(&spec["relatedImages"]), "/image"), names(items(&pod["containers"]), "/image"));

    let (annotations, dockerfile) =
        (&read("bundle/metadata/annotations.yaml")[0]["annotations"], project_path("config/olm/bundle/Dockerfile"));
    let annotation = |suffix| &annotations[format!("operators.operatorframework.io.bundle.{suffix}.v1")];
    assert_eq!(
        [annotation("mediatype"), annotation("manifests"), annotation("metadata")],
        ["registry+v1", "manifests/", "metadata/"]
    );
    for (key, value) in annotations.as_object().unwrap() {
        assert!(fs::read_to_string(&dockerfile).unwrap().contains(&format!("LABEL {key}={}\n", text(value))));
    }

    let [package, channel, release] = read("catalog/moorline/catalog.yaml").try_into().unwrap();
    assert_eq!(
        [&package["schema"], &channel["schema"], &release["schema"]],
        ["olm.package", "olm.channel", "olm.bundle"]
    );
    let (subscription, extension) =
        (read("subscription.yaml").pop().unwrap(), read("cluster-extension.yaml").pop().unwrap());
    let named = [
        &package["name"],
        &channel["package"],
        &release["package"],
        &subscription["spec"]["name"],
        &extension["spec"]["source"]["catalog"]["packageName"],
    ];
    assert_eq!(named, [annotation("package"); 5]);
    assert_eq!(
        [&package["defaultChannel"], &channel["name"], &subscription["spec"]["channel"]],
        [annotation("channels"); 3]
    );
    assert_eq!([&channel["entries"][0]["name"], &release["name"]], [name; 2]);
    assert_eq!(names(items(&release["properties"]), "/value/kind"), kinds);
    let packages: Vec<_> = items(&release["properties"]).filter(|property| property["type"] == "olm.package").collect();
    assert_eq!(
        packages,
        [&json!({"type": "olm.package", "value": {"packageName": "moorline", "version": spec["version"]}})]
    );
}

#[test]
fn the_bundle_grants_enough_permissions() {
    let (cluster, (csv, others)) = (Cluster::bare(&Options::default()), bundle());
    cluster.kubectl("create namespace operators");
    let mut objects = others;
    let install = &csv["spec"]["install"]["spec"];
    for (number, grant) in items(&install["clusterPermissions"]).enumerate() {
        let (rbac, name, account) =
            ("rbac.authorization.k8s.io/v1", format!("olm-{number}"), text(&grant["serviceAccountName"]));
        let _ = cluster.try_kubectl(&format!("create serviceaccount -n operators {account}"));
        cluster.kubectl(&format!(
            "create clusterrolebinding {name} --clusterrole={name} --serviceaccount=operators:{account}"
        ));
        objects.push(
            json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": {"name": name}, "rules": grant["rules"]}),
        );
    }
    let deployment = &install["deployments"][0];
    objects.push(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": deployment["name"]}, "spec": deployment["spec"]}));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    support::cluster::kubectl_with(&cluster.admin_kubeconfig, &["create", "-n", "operators", "-f", "-"], &list)
        .unwrap();
    cluster.wait_for_crds();

    let token = cluster.kubectl("create token -n operators moorline-operator");
    let kubeconfig = cluster.plane.kubeconfig(&cluster.plane.url(), Login::Token(token.trim()));
    let operator = Operator::launch(&cluster, &kubeconfig, &["--namespace=operators"]);
    let examples: Value = serde_json::from_str(text(&csv["metadata"]["annotations"]["alm-examples"])).unwrap();
    cluster.wait_for_condition(CONFIG, "Ready", "True");
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": examples}).to_string());
    cluster.add_node("shop-17", "192.0.2.17", &json!({"metadata": {"labels": {"site-kind": "shop"}}}));
    cluster.wait_for_condition(&format!("{API}/subnetleases/shop-17"), "Ready", "True");
    cluster.kubectl("wait --for=condition=Ready --timeout=2m moorline --all");
    assert!(!operator.process.log().contains("permission"), "{}", operator.process.log());
}
