//! `moorline install` against an API server. The system tests run it with real kubelets.

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    control_plane::{Login, Options},
    programs,
};

use super::{documents, moorline, outcome};

const INSTALL: &str = "install --wait=false --image=example.com/moorline";
const OPERATOR: &str = "/apis/apps/v1/namespaces/moorline-system/deployments/moorline-operator";
const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const KINDS: &str = "crds,clusterroles,clusterrolebindings,roles,rolebindings,deployments,daemonsets,services,\
                     configmaps,serviceaccounts,resourcequotas,poddisruptionbudgets";

#[track_caller]
fn succeed(cluster: &Cluster, arguments: &str) -> String {
    let (code, said) = moorline(cluster, arguments);
    assert_eq!(code, 0, "{said}");
    said
}

fn objects(cluster: &Cluster) -> Vec<String> {
    let listed = cluster.kubectl(&format!("get {KINDS} -A -o name"));
    listed.lines().filter(|name| name.contains("moorline") || name.contains("edge-")).map(String::from).collect()
}

fn add_daemon_set(cluster: &Cluster, name: &str, pod: &Value) {
    let mut spec = json!({"containers": [{"name": name, "image": format!("mirror.example/{name}:7")}]});
    json_patch::merge(&mut spec, pod);
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": spec});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
    cluster
        .create("/apis/apps/v1/namespaces/kube-system/daemonsets", &json!({"metadata": {"name": name}, "spec": spec}));
}

#[test]
fn without_a_cluster_a_dry_run_prints_the_shipped_manifests() {
    let home = tempfile::tempdir().unwrap();
    let mut command = programs::moorline();
    command.env("HOME", home.path()).env_remove("KUBERNETES_SERVICE_HOST").current_dir(home.path());
    let printed =
        command.args(["install", "--dry-run", "--image", concat!("localhost/moorline:", env!("CARGO_PKG_VERSION"))]);
    let sorted = |yaml: &str| {
        let mut objects: Vec<_> = documents(yaml).iter().map(Value::to_string).collect();
        objects.sort();
        objects
    };
    let shipped = std::fs::read_to_string(support::project_path("config/install.yaml")).unwrap();
    assert_eq!(sorted(&String::from_utf8(printed.output().unwrap().stdout).unwrap()), sorted(&shipped));
    assert_eq!(home.path().read_dir().unwrap().count(), 0);

    for (arguments, remedy) in
        [("--image=", "such as"), ("--image=x -- --bakend=vxlan", "--bakend"), ("--image=x -- --mtu=3", "mtu")]
    {
        let (code, said) =
            outcome(&programs::moorline().args(["install", "--dry-run"]).args(arguments.split(' ')).output().unwrap());
        assert!(code != 0 && said.contains(remedy), "{arguments}: {said}");
    }
}

#[test]
fn an_installation_by_kubectl_is_taken_over_upgraded_and_removed() {
    let cluster = Cluster::bare(&Options::default());
    cluster.kubectl("apply -k config/network");
    let mut pod = cluster.get(OPERATOR)["spec"]["template"]["spec"].take();
    pod["containers"][0]["args"].as_array_mut().unwrap().extend(["--mtu".into(), "1400".into(), "--vni=7".into()]);
    pod["containers"][0]["resources"]["limits"]["memory"] = "3Gi".into();
    pod["containers"][0]["env"].as_array_mut().unwrap().push(json!({"name": "HTTPS_PROXY", "value": "http://proxy"}));
    pod["tolerations"].as_array_mut().unwrap().push(json!({"key": "mine", "operator": "Exists"}));
    cluster.patch(OPERATOR, &json!({"spec": {"replicas": 3, "template": {"spec": pod}}}));
    let mut expected = cluster.get(OPERATOR)["spec"].take();

    succeed(&cluster, &format!("{INSTALL}:2 --hub-urls=Hub.Example.com -- --vni=8"));
    let container = &mut expected["template"]["spec"]["containers"][0];
    container["image"] = "example.com/moorline:2".into();
    let args = container["args"].as_array_mut().unwrap();
    args.pop();
    args.extend(["--vni=8".into(), "--hub-urls=https://hub.example.com:10443".into()]);
    assert_eq!(cluster.get(OPERATOR)["spec"], expected);

    let versions =
        || cluster.kubectl(&format!("get {KINDS} -A -l moorline.dev/installed -o jsonpath={{..generation}}"));
    let before = versions();
    assert!(succeed(&cluster, &format!("{INSTALL}:2")).contains("Its settings are kept"));
    assert_eq!(versions(), before);
    assert!(moorline(&cluster, &format!("{INSTALL}:2 -n other")).1.contains("--namespace moorline-system"));

    assert!(succeed(&cluster, "uninstall --dry-run").contains("would delete Namespace moorline-system"));
    assert!(succeed(&cluster, "uninstall").contains("Moorline is uninstalled"));
    support::wait::until_eq("what is left", || objects(&cluster), Vec::<String>::new());
    succeed(&cluster, "uninstall");
}

#[test]
fn an_obstacle_is_named_and_nothing_is_changed() {
    let cluster = Cluster::bare(&Options::default());
    let refusal = |arguments: &str| {
        let (code, said) = moorline(&cluster, &format!("{INSTALL} {arguments}"));
        assert_eq!((code, objects(&cluster)), (1, Vec::new()), "{said}");
        said
    };
    let viewer = cluster.plane.authority.client("someone", "viewers");
    let kubeconfig = cluster.plane.kubeconfig(&cluster.plane.url(), Login::Certificate(&viewer));
    assert!(refusal(&format!("--kubeconfig={}", kubeconfig.display())).contains("cluster administrator"));
    assert!(refusal("--context=staging").contains("no context named \"staging\""));

    add_daemon_set(&cluster, "calico-node", &json!({}));
    assert!(refusal("--network").contains("kube-system/calico-node is another pod network"));
    cluster.add_namespace("kube-system");
    cluster.kubectl(
        "run manager -n kube-system --image=x -l component=kube-controller-manager -- --allocate-node-cidrs=true",
    );
    assert!(refusal("--pod-cidrs=10.8.0.0/16").contains("--allocate-node-cidrs=false"));

    cluster.install();
    cluster.patch(OPERATOR, &json!({"metadata": {"labels": {"olm.owner": "moorline.v0.1.0"}}}));
    assert!(moorline(&cluster, INSTALL).1.contains("OLM manages"));
}

#[test]
fn the_edge_add_ons_are_derived_from_the_cluster_and_leave_it_as_it_was() {
    let cluster = Cluster::bare(&Options::default());
    let linux = json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [linux]}});
    add_daemon_set(&cluster, "kube-proxy", &json!({"affinity": {"nodeAffinity": required}}));
    let corefile =
        json!({"metadata": {"name": "coredns"}, "data": {"Corefile": ".:53 {\n kubernetes corp.test in-addr.arpa\n}"}});
    cluster.create("/api/v1/namespaces/kube-system/configmaps", &corefile);
    cluster.kubectl("create service clusterip taken -n kube-system --clusterip=10.96.0.11 --tcp=80");
    cluster.add_node("only", "192.0.2.1", &json!({}));
    cluster.report_node("only", "False");
    cluster.add_namespace("platform");
    let kube_proxy = cluster.get(KUBE_PROXY)["spec"].take();

    let install = format!("{INSTALL} -n platform --network --edge --pod-cidrs=198.18.0.0/16");
    let yaml = succeed(&cluster, &format!("{install} --dry-run"));
    assert!(
        yaml.contains("clusterIP: 10.96.0.12")
            && !yaml.contains("moorline.dev/installed")
            && objects(&cluster).is_empty()
    );
    let said = succeed(&cluster, &install);
    assert!(said.contains("corp.test at 10.96.0.12") && said.contains("--hub-urls"), "{said}");
    let corefile = "/api/v1/namespaces/kube-system/configmaps/edge-dns";
    let edited =
        json!({"Corefile": format!("# Edited.\n{}", cluster.get(corefile)["data"]["Corefile"].as_str().unwrap())});
    cluster.patch(corefile, &json!({"data": edited}));
    cluster.kubectl("set image -n kube-system daemonset/edge-dns coredns=mirror.example/coredns:1");
    assert!(succeed(&cluster, &install).contains("10.96.0.12"));
    assert_eq!(cluster.get(corefile)["data"], edited);
    let again = succeed(&cluster, &format!("{INSTALL} -n platform --edge --dry-run"));
    for kept in ["\nkind: SubnetPool\n", "\nkind: EdgeSync\n", "image: mirror.example/coredns:1"] {
        assert!(again.contains(kept), "{kept}");
    }
    let add_ons = cluster.kubectl("get daemonset/edge-kube-proxy configmap/edge-dns -n kube-system -o yaml");
    for expected in
        ["mirror.example/kube-proxy:7", "--proxy-mode=iptables", "kubernetes corp.test", "allow net 198.18.0.0/16 10."]
    {
        assert!(add_ons.contains(expected), "{expected}: {add_ons}");
    }
    assert_eq!(cluster.get(KUBE_PROXY)["spec"].to_string().matches("node-role.kubernetes.io/edge").count(), 1);
    assert_eq!(cluster.get(&OPERATOR.replace("moorline-system", "platform"))["spec"]["replicas"], 1);
    assert_eq!(cluster.get(&format!("{API}/subnetpools/default"))["spec"]["cidrs"], json!(["198.18.0.0/16"]));
    assert_eq!(cluster.kubectl("get edgesyncs -o name"), "edgesync.moorline.dev/default\n");
    assert_eq!(
        cluster.kubectl("auth can-i list secrets --as=system:serviceaccount:platform:moorline-operator"),
        "yes\n"
    );

    succeed(&cluster, "uninstall -n platform");
    support::wait::until_eq("what is left", || objects(&cluster), Vec::<String>::new());
    assert_eq!(cluster.get(KUBE_PROXY)["spec"], kube_proxy);
    assert_eq!(cluster.get("/api/v1/namespaces/platform")["status"]["phase"], "Active", "it is shared with others");
}
