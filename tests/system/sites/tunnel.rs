//! kubectl's streams, through a real API server to real kubelets that have the same address behind different routers.

use std::{fs, io::Write, process::Stdio, time::Instant};

use serde_json::{Value, json};
use support::{
    cluster::Cluster,
    control_plane::{Login, Options},
    operator::{Operator, http_get},
    ports,
    process::Process,
    programs, project_path, wait,
};

use super::{EDGE_LABEL, add_pod, can_run, join, moorline, start_cloud};
use crate::{
    lab::{self, Nat, Router},
    worker::wait_for_pod,
};

const SCRIPT: &str = r#"mkdir /www; echo "$NAME" >/www/who; httpd -p 8080 -h /www; echo "I am $NAME"; while read -r line; do echo "got $line"; done"#;

/// The API server's flags from config/tunnel, with the shipped folder replaced by one of the test's.
fn shipped_flags(folder: &str) -> Vec<String> {
    let shipped = |file: &str| {
        fs::read_to_string(project_path("config/tunnel").join(file))
            .unwrap()
            .replace("/etc/kubernetes/moorline", folder)
    };
    fs::write(format!("{folder}/egress-selector.yaml"), shipped("egress-selector.yaml")).unwrap();
    let kubeadm: Value = serde_yaml::from_str(&shipped("kubeadm.yaml")).unwrap();
    let flag =
        |argument: &Value| format!("--{}={}", argument["name"].as_str().unwrap(), argument["value"].as_str().unwrap());
    let mut flags: Vec<_> = kubeadm["apiServer"]["extraArgs"].as_array().unwrap().iter().map(flag).collect();
    flags.extend(
        ["--kubelet-client-certificate=kubelet-client.crt", "--kubelet-client-key=kubelet-client.key"]
            .map(String::from),
    );
    flags
}

#[test]
fn kubectl_reaches_the_right_pod_behind_nat() {
    lab::run(|lab| {
        if !can_run() {
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().to_str().unwrap();
        // For the node proxy, the API server insists that the name resolves. It does not use the address.
        fs::write(format!("{path}/hosts"), "127.0.0.1 localhost\n192.0.2.1 a b cloud\n").unwrap();
        lab::output_of(programs::command("mount").args(["--bind", &format!("{path}/hosts"), "/etc/hosts"])).unwrap();
        let cluster = Cluster::bare(&Options { api_server_flags: shipped_flags(path), ..lab.options() });
        let _cloud = start_cloud(&cluster, &["--controllers=edge"]);
        cluster.kubectl("apply -f config/tunnel/rbac.yaml");
        cluster.kubectl("create clusterrolebinding kubelets --clusterrole=system:kubelet-api-admin --user=kube-apiserver-kubelet-client");

        // The nodes use the leader, and the tunnel another replica.
        let replica = Operator::start(&cluster, &["--controllers=edge"]);
        let credential = cluster.plane.authority.client("kube-apiserver-kubelet-client", "none");
        let mut tunnel = programs::moorline();
        tunnel.args([
            "tunnel",
            &format!("--socket={path}/tunnel.socket"),
            &format!("--hub={}", replica.hub),
            "--kubeconfig",
        ]);
        let _tunnel = Process::start(
            "tunnel",
            folder.path(),
            tunnel.arg(cluster.plane.kubeconfig(&cluster.plane.url(), Login::Certificate(&credential))),
        );

        let routers = ["north", "south"].map(|name| Router::new(lab, name, Nat::Symmetric));
        let nodes =
            [routers[0].host("a"), routers[1].host("b"), lab.machine("cloud")].map(|machine| join(&cluster, &machine));
        assert_eq!(nodes[0].machine.ipv4, nodes[1].machine.ipv4);
        for node in &nodes {
            add_pod(
                &cluster,
                &format!("on-{}", node.name),
                &node.name,
                &format!("NAME={}; {SCRIPT}", node.name),
                &json!({"hostNetwork": true}),
            );
        }
        for node in &nodes[..2] {
            cluster.kubectl(&format!("label node {} {EDGE_LABEL}=", node.name));
            moorline(node, "edge enable").unwrap();
        }
        for node in &nodes {
            use_every_stream(&cluster, &node.name);
        }

        routers[0].machine.drop_uplink();
        let local = "kubectl --kubeconfig=/var/lib/moorline/edge/kubelet.kubeconfig --cache-dir=/run/kubectl";
        assert_eq!(nodes[0].run(&format!("{local} logs on-a")), "I am a\ngot hello\n");
        assert_eq!(nodes[0].run(&format!("{local} logs on-a --tail=1 --since=1h")), "got hello\n");
        // `logs` may still be sent into the API server's open connection to the kubelet, and then fails with that.
        for command in ["exec on-a -- true", "logs on-a"] {
            wait::until("the hub to notice", || {
                cluster.try_kubectl(command).is_err_and(|error| error.contains("the edge node a is offline"))
            });
        }
        let started = Instant::now();
        let error = cluster.try_kubectl("logs on-a").unwrap_err();
        println!("`kubectl logs` of an offline node failed after {:?}: {error}", started.elapsed());
        assert!(error.contains("the edge node a is offline"));
        assert!(cluster.kubectl("logs on-b").starts_with("I am b"));
    });
}

fn use_every_stream(cluster: &Cluster, node: &str) {
    let (pod, folder) = (format!("on-{node}"), cluster.plane.folder());
    wait_for_pod(cluster, "default", &pod);
    wait::until_eq("the log", || cluster.try_kubectl(&format!("logs {pod}")), Ok(format!("I am {node}\n")));
    let started = Instant::now();
    assert_eq!(cluster.kubectl(&format!("exec {pod} -- cat /www/who")).trim(), node);
    println!("`kubectl exec` on {node}: {:?}", started.elapsed());
    assert!(cluster.kubectl(&format!("get --raw /api/v1/nodes/{node}/proxy/pods")).contains(&format!("\"{pod}\"")));

    let (sent, returned) = (folder.join("sent"), folder.join("returned"));
    fs::write(&sent, std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect::<Vec<_>>()).unwrap();
    cluster.kubectl(&format!("cp {} {pod}:/tmp/file", sent.display()));
    cluster.kubectl(&format!("cp {pod}:/tmp/file {}", returned.display()));
    assert!(fs::read(sent).unwrap() == fs::read(returned).unwrap());

    let kubectl = |arguments: &str| {
        let mut command = programs::command("kubectl");
        command.arg("--kubeconfig").arg(&cluster.admin_kubeconfig).args(arguments.split(' '));
        command.env("KUBECACHEDIR", folder.join("kubectl-cache"));
        command
    };
    let local = ports::reserve();
    let _forward =
        Process::start("port-forward", folder, &mut kubectl(&format!("port-forward {pod} {}:8080", local.port())));
    wait::until_eq("the forwarded port", || http_get(local, "/who"), Some((200, format!("{node}\n"))));

    let follower = Process::start("logs", folder, &mut kubectl(&format!("logs -f {pod}")));
    let mut attached =
        kubectl(&format!("attach -i -q {pod}")).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    attached.stdin.as_ref().unwrap().write_all(b"hello\n").unwrap();
    follower.wait_for_log("got hello");
    attached.kill().and_then(|()| attached.wait()).unwrap();
}
