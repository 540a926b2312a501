//! The Helm chart, and that it agrees with kustomize.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, text},
    control_plane::{Login, Options},
    operator::Operator,
    programs, project_path, wait,
};

use super::{CONFIG, documents, moorline, outcome};

const CHART: &str = "config/helm/moorline";
const TEMPLATE: &str =
    "template moorline config/helm/moorline -n moorline-system --kube-version 1.33.0 --set crds.keep=false";

fn helm(cluster: Option<&Cluster>, arguments: &str) -> (i32, String) {
    let home = tempfile::tempdir().unwrap();
    let mut command = programs::command("helm");
    command.current_dir(project_path("")).env("HOME", home.path()).args(arguments.split_whitespace());
    command.env("KUBECONFIG", cluster.map_or(home.path().join("none"), |cluster| cluster.admin_kubeconfig.clone()));
    outcome(&command.output().unwrap())
}

fn by_name(yaml: &str) -> BTreeMap<String, Value> {
    let name = |object: &Value| format!("{}/{}", text(&object["kind"]), text(&object["metadata"]["name"]));
    // The tools write a schema's bound of 1.0 as 1.
    let line = |line: &str| if line.contains("imum: ") { line.trim_end_matches(".0") } else { line }.to_owned() + "\n";
    let yaml: String = yaml.lines().map(line).collect();
    let mut objects: BTreeMap<_, _> = documents(&yaml).into_iter().map(|object| (name(&object), object)).collect();
    objects.remove("Namespace/moorline-system");
    objects
}

fn kustomize(folder: &str) -> BTreeMap<String, Value> {
    let (code, yaml) =
        outcome(&programs::command("kubectl").arg("kustomize").arg(project_path(folder)).output().unwrap());
    assert_eq!(code, 0, "{yaml}");
    by_name(&yaml)
}

#[test]
fn the_single_file_matches_kustomize() {
    assert_eq!(
        kustomize("config/default"),
        by_name(&std::fs::read_to_string(project_path("config/install.yaml")).unwrap())
    );
}

#[test]
fn the_chart_matches_kustomize() {
    if !programs::needs(&["helm"]) {
        return;
    }
    for (folder, flag) in [("config/default", ""), ("config/network", "--set network.enabled=true")] {
        let (_, yaml) = helm(None, &format!("{TEMPLATE} --set image.repository=localhost/moorline {flag}"));
        let mut charted = by_name(&yaml);
        let args = &mut charted.get_mut("Deployment/moorline-operator").unwrap()["spec"]["template"]["spec"]["containers"]
            [0]["args"];
        assert_eq!(args.as_array_mut().unwrap().pop().unwrap(), "--controllers=subnet,dns,edge");
        let mut expected = kustomize(folder);
        for crd in expected.values_mut().filter(|object| object["kind"] == "CustomResourceDefinition") {
            // The chart has crds.keep for this.
            let annotations = crd["metadata"].as_object_mut().unwrap().remove("annotations").unwrap();
            assert_eq!(annotations["kustomize.toolkit.fluxcd.io/prune"], "disabled");
        }
        for objects in [&mut charted, &mut expected] {
            let pod = &mut objects.get_mut("Deployment/moorline-operator").unwrap()["spec"]["template"]["spec"];
            pod["containers"][0]["ports"].as_array_mut().unwrap().sort_by_key(Value::to_string);
        }
        assert_eq!(charted.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>());
        expected.iter().for_each(|(name, object)| assert_eq!(&charted[name], object, "{folder}"));
    }

    let (_, yaml) = helm(None, &format!("{TEMPLATE} --set image.repository=x,monitoring.enabled=true"));
    let charted = by_name(&yaml);
    kustomize("config/monitoring").iter().for_each(|(name, object)| assert_eq!(&charted[name], object));
}

#[test]
fn the_chart_runs_a_webhook_provider_as_a_sidecar() {
    if !programs::needs(&["helm"]) {
        return;
    }
    let values = "sidecars[0].name=webhook,sidecars[0].image=hook,sidecars[0].securityContext.runAsUser=7,extraVolumes[0].name=keys";
    let (_, yaml) = helm(None, &format!("{TEMPLATE} --set image.repository=x,{values}"));
    let pod = &by_name(&yaml)["Deployment/moorline-operator"]["spec"]["template"]["spec"];
    let (operator, sidecar) = (&pod["containers"][0]["securityContext"], &pod["containers"][1]["securityContext"]);
    assert_eq!((&pod["containers"][1]["image"], &pod["volumes"]), (&json!("hook"), &json!([{"name": "keys"}])));
    assert_eq!((&sidecar["capabilities"], &sidecar["runAsUser"]), (&json!({"drop": ["ALL"]}), &json!(7)));
    assert_ne!(operator["runAsUser"], 7);
}

#[test]
fn the_chart_rejects_bad_values() {
    if !programs::needs(&["helm"]) {
        return;
    }
    for (values, complaint) in [
        ("replicas=1", "name it with --set image.repository"),
        ("image.repository=x,replica=1", "replica"),
        ("image.repository=x,controllers={dns,subnets}", "controllers"),
        ("image.repository=x,controllers={dns},network.enabled=true", "add subnet to controllers"),
    ] {
        let (code, said) = helm(None, &format!("{TEMPLATE} --set {values}"));
        assert!(code != 0 && said.contains(complaint), "{values}: {said}");
    }
}

#[test]
fn the_chart_has_the_crate_s_version() {
    if !programs::needs(&["helm"]) {
        return;
    }
    assert!(helm(None, &format!("show chart {CHART}")).1.contains(concat!(
        "\nversion: ",
        env!("CARGO_PKG_VERSION"),
        "\n"
    )));
}

#[test]
fn a_release_works_in_any_namespace() {
    if !programs::needs(&["helm"]) {
        return;
    }
    let cluster = Cluster::bare(&Options::default());
    let run = |arguments: &str| {
        let (code, said) = helm(Some(&cluster), &format!("{arguments} -n platform"));
        assert_eq!(code, 0, "{said}");
    };
    let roles = || cluster.kubectl("get clusterroles,roles -A -o name -l app.kubernetes.io/name=moorline");
    run(&format!(
        "install moorline {CHART} --create-namespace --set image.repository=example.com/moorline,controllers={{dns}}"
    ));
    assert!(
        roles().contains("moorline-dns") && !["subnet", "edge", "agent"].iter().any(|name| roles().contains(name)),
        "{}",
        roles()
    );

    // The operator needs none of the other components' roles.
    cluster.wait_for_crds();
    let token = cluster.kubectl("create token -n platform moorline-operator");
    let kubeconfig = cluster.plane.kubeconfig(&cluster.plane.url(), Login::Token(token.trim()));
    let operator = Operator::launch(&cluster, &kubeconfig, &["--namespace=platform", "--controllers=dns"]);
    cluster.wait_for_condition(CONFIG, "Ready", "True");
    cluster.kubectl("apply -f examples/dns-targets.yaml");
    cluster.kubectl("wait --for=condition=Ready --timeout=2m dnsbindings --all");
    assert!(!operator.process.log().contains("permission"), "{}", operator.process.log());

    let values = "image.tag=2,image.pullSecrets={pull},replicas=3,crds.keep=false,resources.limits.memory=1Gi";
    run(&format!("upgrade moorline {CHART} --reuse-values --set {values},controllers={{dns,subnet}}"));
    let deployment = cluster.get("/apis/apps/v1/namespaces/platform/deployments/moorline-operator");
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    assert_eq!((&container["image"], &deployment["spec"]["replicas"]), (&json!("example.com/moorline:2"), &json!(3)));
    assert_eq!(
        (&container["resources"]["limits"]["memory"], &container["resources"]["requests"]["cpu"]),
        (&json!("1Gi"), &json!("50m"))
    );
    assert!(roles().contains("moorline-subnet") && !cluster.kubectl("get dnsbindings -o name").is_empty());

    assert!(moorline(&cluster, "install -n platform --image=x").1.contains("helm upgrade"));
    assert_eq!(moorline(&cluster, "uninstall -n platform").0, 0);
    run("uninstall moorline");
    wait::until_eq(
        "what is left",
        || cluster.kubectl("get crds,deployments,services,serviceaccounts,leases -n platform -o name") + &roles(),
        "",
    );
}

#[test]
fn the_chart_takes_the_usual_pod_settings() {
    if !programs::needs(&["helm"]) {
        return;
    }
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = format!(
        "image.repository=x,image.tag=1,image.digest={digest},priorityClassName=mine,podLabels.team=a,\
         podLabels.app\\.kubernetes\\.io/name=other,podAnnotations.note=b,extraEnv[0].name=C"
    );
    let (_, yaml) = helm(None, &format!("{TEMPLATE} --set {values} --set-json affinity.podAffinity={{}}"));
    let template = &by_name(&yaml)["Deployment/moorline-operator"]["spec"]["template"];
    for (pointer, expected) in [
        ("/spec/containers/0/image", json!(format!("x:1@{digest}"))),
        ("/spec/containers/0/env/3/name", json!("C")),
        ("/spec/priorityClassName", json!("mine")),
        ("/spec/affinity/podAffinity", json!({})),
        ("/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution/0/weight", json!(50)),
        ("/metadata/labels/team", json!("a")),
        ("/metadata/labels/app.kubernetes.io~1name", json!("moorline")),
        ("/metadata/annotations/note", json!("b")),
    ] {
        assert_eq!(template.pointer(pointer), Some(&expected), "{pointer}");
    }
}

/// `helm upgrade --reuse-values` puts the old chart's values in place of the new chart's defaults.
#[test]
fn the_chart_renders_the_same_from_a_release_s_values() {
    if !programs::needs(&["helm"]) {
        return;
    }
    for release in support::recording::releases() {
        let folder = tempfile::tempdir().unwrap();
        let chart = folder.path().join("chart");
        assert!(programs::command("cp").arg("-R").arg(project_path(CHART)).arg(&chart).status().unwrap().success());
        std::fs::copy(release.path("surface/helm/values.yaml"), chart.join("values.yaml")).unwrap();
        let render = |chart: &str| helm(None, &format!("{} --set image.repository=x", TEMPLATE.replace(CHART, chart)));
        assert_eq!(render(chart.to_str().unwrap()), (0, render(CHART).1));
    }
}
