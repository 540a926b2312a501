//! What the operator says and does when it starts.

use std::{
    fs,
    net::{TcpListener, TcpStream},
};

use serde_json::{Value, json};
use support::{
    cluster::{API, Cluster},
    control_plane::{Login, Options},
    crowd::{Crowd, assert_flood_is_cut_off},
    operator::{Operator, http_get},
    ports, programs, wait,
};

fn errors(operator: &Operator) -> Vec<String> {
    let log = operator.process.log();
    let lines: Vec<Value> = log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(lines.iter().any(|line| line["level"] == "INFO"), "the log is not in the expected format:\n{log}");
    lines.iter().filter(|line| line["level"] == "ERROR").map(|line| line["message"].as_str().unwrap().into()).collect()
}

#[track_caller]
fn wait_until_readyz_says(operator: &Operator, remedy: &str) {
    wait::until_ok(remedy, || match http_get(operator.metrics, "/readyz") {
        Some((503, why)) if why.contains(remedy) => Ok(()),
        other => Err(other),
    });
    assert_eq!(http_get(operator.metrics, "/healthz"), Some((200, "ok\n".into())));
}

#[test]
fn the_operator_names_each_missing_prerequisite() {
    let mut cluster = Cluster::bare(&Options::default());
    let operator = Operator::launch(&cluster, &cluster.admin_kubeconfig, &["--log-format=json"]);
    let no_crds = "Moorline's CRDs are not installed; run `moorline install`, or `kubectl apply -f crds/`";
    wait_until_readyz_says(&operator, no_crds);
    wait::until("several attempts", || operator.metric("api_lists_total") >= 3.0);
    assert_eq!(errors(&operator), [no_crds]);
    cluster.kubectl("apply -f crds/");
    wait_until_readyz_says(&operator, "the namespace moorline-system does not exist; create it");
    cluster.install();
    cluster.wait_for_condition(&format!("{API}/moorlineconfigs/default"), "Ready", "True");
    drop(operator);

    cluster.kubectl("delete clusterrolebinding moorline-subnet");
    let kubeconfig = cluster.account_kubeconfig("moorline-operator");
    let mut operator = Operator::launch(&cluster, &kubeconfig, &["--log-format=json", "--leader-elect=false"]);
    wait_until_readyz_says(&operator, "cannot list resource \"subnetpools\"");
    wait_until_readyz_says(&operator, "roles with `kubectl apply -k config/rbac`");
    cluster.install();
    operator.wait_until_ready();

    let unknown_user = cluster.plane.kubeconfig(&cluster.plane.url(), Login::Token("not-a-known-token"));
    let refused = Operator::launch(&cluster, &unknown_user, &[]);
    wait_until_readyz_says(&refused, "does not accept this credential");
    assert!(!refused.process.log().contains("not-a-known-token"));

    cluster.add_node("a", "192.0.2.1", &json!({"spec": {"podCIDR": "10.80.0.0/24"}}));
    let lease = cluster.wait_for_condition(&format!("{API}/subnetleases/a"), "Ready", "True");
    cluster.plane.kill_api_server();
    operator.relaunch();
    wait_until_readyz_says(&operator, "check that it is up");
    let said = errors(&operator);
    assert!(
        matches!(&said[..], [one] if one.starts_with(&format!("cannot reach the cluster at {}", cluster.plane.url()))),
        "{said:?}"
    );
    cluster.restart_api_server();
    operator.wait_until_ready();
    wait::until("a reconcile of the lease", || operator.metric(r#"reconciles_total{loop="subnet_lease""#) > 0.0);
    assert_eq!(cluster.get(&format!("{API}/subnetleases/a")), lease);
    assert!(operator.process.stop().success());
}

#[test]
fn bad_arguments_are_explained() {
    let folder = tempfile::tempdir().unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let valid = format!(
        "{{current-context: a, contexts: [{{name: a, context: {{cluster: a}}}}], clusters: [{{name: a, cluster: {{server: 'http://{address}'}}}}]}}"
    );
    fs::write(folder.path().join("valid"), valid).unwrap();
    fs::write(folder.path().join("garbled"), "users: [{name: a, user: {token: hunter2\n").unwrap();
    for (arguments, expected) in [
        (String::new(), "found no cluster (no ~/.kube/config); pass --kubeconfig"),
        ("--kubeconfig=absent".into(), "cannot use the kubeconfig absent (No such file"),
        ("--kubeconfig=garbled".into(), "it is not valid kubeconfig YAML"),
        ("--dns-zone=a..b".into(), "write it like moorline.internal"),
        ("--backend=udp".into(), "expected one of `vxlan`, `host-gw`, `wireguard`"),
        ("--cluster-cidrs=10.0.0.0".into(), "write it like 10.80.0.0/16"),
        (format!("--kubeconfig=valid --metrics-listen={address}"), "choose another with --metrics-listen"),
    ] {
        let mut command = programs::moorline();
        command.current_dir(&folder).env("HOME", folder.path()).env_remove("KUBERNETES_SERVICE_HOST");
        let output = command.arg("operator").args(arguments.split_whitespace()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && said.contains(expected) && !said.contains("hunter2"),
            "{arguments}: {said}"
        );
    }
}

#[test]
fn kubeconfig_may_list_a_file_that_is_missing_as_for_kubectl() {
    let folder = tempfile::tempdir().unwrap();
    let server = format!("http://{}", ports::reserve());
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": server}}],
    });
    fs::write(folder.path().join("valid"), config.to_string()).unwrap();
    for (paths, expected) in [("absent:valid", &*server), ("absent", "cannot use the kubeconfig absent")] {
        let output = programs::moorline().current_dir(&folder).env("KUBECONFIG", paths).arg("status").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains(expected), "{paths}: {said}");
    }
}

#[test]
fn clients_beyond_the_limits_do_not_block_probes() {
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &[]);
    assert_flood_is_cut_off(&mut TcpStream::connect(operator.metrics).unwrap(), b"GET /healthz HTTP/1.1\r\nx: ");
    let crowd = Crowd::beyond(256, operator.metrics);
    assert_eq!(http_get(operator.metrics, "/healthz"), Some((200, "ok\n".into())));
    crowd.wait_until_hung_up_on();
}

#[test]
fn a_normal_start_logs_no_error() {
    let cluster = Cluster::start();
    let operators = [(); 2].map(|()| Operator::start(&cluster, &["--log-format=json"]));
    for example in ["subnet-pool", "dns-nodes", "dns-provider-builtin", "edge-sync"] {
        cluster.kubectl(&format!("apply -f examples/{example}.yaml"));
    }
    cluster.wait_for_condition(&format!("{API}/edgesyncs/shops"), "Ready", "True");
    cluster.settled_writes();
    assert_eq!(operators.iter().flat_map(errors).collect::<Vec<_>>(), Vec::<String>::new());
}
