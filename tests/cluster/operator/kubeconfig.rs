//! What kubectl accepts, Moorline accepts.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use support::{
    authority::{Authority, Credential},
    cluster::{Cluster, kubectl_with, text},
    control_plane::Login,
    edge::Edge,
    operator::Operator,
    programs, wait,
};

/// What `moorline status` prints of a cluster that it can read, and that has no operator.
pub const WAS_READ: &str = "NoLeader";

/// Writes a copy of a kubeconfig, with these fields merged over its cluster and its user.
pub fn variant(original: &Path, cluster: &Value, user: &Value) -> PathBuf {
    let mut config: Value = serde_yaml::from_str(&fs::read_to_string(original).unwrap()).unwrap();
    json_patch::merge(&mut config["clusters"][0]["cluster"], cluster);
    json_patch::merge(&mut config["users"][0]["user"], user);
    let path = original.with_file_name(format!("variant-{}", fastrand::u32(..)));
    fs::write(&path, config.to_string()).unwrap();
    path
}

/// All that `moorline status` prints.
pub fn status(kubeconfig: impl AsRef<Path>, environment: &[(&str, &str)]) -> String {
    let mut command = programs::moorline();
    let output = command.env("KUBECONFIG", kubeconfig.as_ref()).envs(environment.to_vec()).arg("status").output();
    let output = output.unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

/// Signs a request with no extensions, as `openssl x509 -req` does by default up to OpenSSL 3.1.
fn version_1(authority: &Authority, subject: &str) -> Credential {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ca.crt"), authority.pem()).unwrap();
    fs::write(folder.path().join("ca.key"), authority.key_pem()).unwrap();
    let openssl = |arguments: &str| {
        let output = programs::command("openssl").current_dir(&folder).args(arguments.split(' ')).output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    };
    openssl(&format!("req -newkey rsa:2048 -nodes -keyout key -out request -subj {subject}")).unwrap();
    // Later releases make version 1 only with `req -x509v1`.
    let signed = openssl("req -in request -x509v1 -CA ca.crt -CAkey ca.key -out certificate");
    signed.or_else(|| openssl("x509 -req -in request -CA ca.crt -CAkey ca.key -CAcreateserial -out certificate"));
    assert!(openssl("x509 -in certificate -noout -text").unwrap().contains("Version: 1 "));
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    Credential { certificate: read("certificate"), key: read("key") }
}

#[test]
fn kubeconfigs_that_kubectl_accepts_work() {
    if !programs::needs(&["openssl"]) {
        return;
    }
    let cluster = Cluster::start();
    cluster.kubectl(
        "create clusterrolebinding test --clusterrole=cluster-admin --serviceaccount=moorline-system:moorline-agent",
    );
    let (folder, token) = (cluster.plane.folder(), cluster.token("moorline-agent"));
    fs::write(folder.join("token"), format!("{token}\n")).unwrap();
    let admin: Value = serde_yaml::from_str(&fs::read_to_string(&cluster.admin_kubeconfig).unwrap()).unwrap();
    let wrapped = |data: &Value| format!("{}\n{}\n", &text(data)[..64], &text(data)[64..]);
    let (ca, key) =
        (&admin["clusters"][0]["cluster"]["certificate-authority-data"], &admin["users"][0]["user"]["client-key-data"]);
    let old = version_1(&cluster.plane.authority, "/CN=admin/O=system:masters");
    let [old_certificate, old_key] = [old.certificate, old.key].map(|pem| BASE64_STANDARD.encode(pem));
    let without_certificate = |mut user: Value| {
        user["client-certificate-data"] = Value::Null;
        user["client-key-data"] = Value::Null;
        user
    };
    let api_version = "client.authentication.k8s.io/v1";
    let issued = json!({"apiVersion": api_version, "kind": "ExecCredential", "status": {"token": token}});
    let plugin =
        json!({"apiVersion": api_version, "interactiveMode": "Never", "command": "echo", "args": [issued.to_string()]});
    for (server, user) in [
        (json!({}), json!({"client-certificate-data": old_certificate, "client-key-data": old_key})),
        (json!({"server": format!("{}/", cluster.plane.url())}), json!({})),
        (json!({"certificate-authority": "", "tls-server-name": "", "proxy-url": ""}), json!({})),
        (json!({}), json!({"token": "", "tokenFile": "", "as": "", "username": "", "password": "", "client-key": ""})),
        (json!({"certificate-authority-data": wrapped(ca)}), json!({"client-key-data": wrapped(key)})),
        (json!({"certificate-authority-data": "", "certificate-authority": "ca.crt"}), json!({})),
        (json!({}), without_certificate(json!({"tokenFile": "token"}))),
        (json!({}), without_certificate(json!({"tokenFile": "token", "token": "stale"}))),
        (json!({}), without_certificate(json!({"exec": plugin}))),
    ] {
        let kubeconfig = variant(&cluster.admin_kubeconfig, &server, &user);
        assert_eq!(kubectl_with(&kubeconfig, &["get", "nodes"], ""), Ok(String::new()), "{server} {user}");
        let said = status(&kubeconfig, &[]);
        assert!(said.contains(WAS_READ), "{server} {user}: {said}");
    }

    let empty = folder.join("empty");
    fs::write(&empty, "apiVersion: v1\nkind: Config\nclusters: null\ncurrent-context: \"\"\n").unwrap();
    let said = status(format!("{}:{}", empty.display(), cluster.admin_kubeconfig.display()), &[]);
    assert!(said.contains(WAS_READ), "{said}");
}

#[test]
fn a_kubeconfig_that_cannot_work_gets_its_real_cause() {
    let cluster = Cluster::start();
    let other = Authority::new("other");
    let plugin = |command: &str, arguments: &[&str]| {
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": command, "args": arguments});
        json!({"client-certificate-data": null, "client-key-data": null, "exec": exec})
    };
    let other_key = BASE64_STANDARD.encode(other.client("a", "b").key);
    for (server, user, cause) in [
        (
            json!({"certificate-authority-data": BASE64_STANDARD.encode(other.pem())}),
            json!({}),
            "not signed by the kubeconfig's",
        ),
        (json!({"tls-server-name": "other.test"}), json!({}), "not valid for name \"other.test\""),
        (
            json!({"certificate-authority-data": null, "certificate-authority": "absent"}),
            json!({}),
            "certificate-authority cannot be read",
        ),
        (json!({}), json!({"client-key-data": other_key}), "does not belong to the client certificate"),
        (json!({}), json!({"client-key-data": null, "client-key": "absent"}), "cannot read the client-key"),
        (json!({}), plugin("no-such-plugin", &[]), "credential plugin under `exec` cannot be started"),
        (json!({}), plugin("sh", &["-c", "echo hunter2; exit 7"]), "credential plugin sh ended with exit status: 7"),
        (json!({}), plugin("echo", &["{hunter2"]), "printed no ExecCredential"),
    ] {
        let said = status(variant(&cluster.admin_kubeconfig, &server, &user), &[]);
        assert!(said.contains(cause) && !said.contains("hunter2"), "{cause}: {said}");
    }
}

#[test]
fn an_edge_node_may_have_a_version_1_certificate() {
    if !programs::needs(&["openssl"]) {
        return;
    }
    let cluster = Cluster::start();
    let operator = Operator::start(&cluster, &["--controllers=edge"]);
    cluster.add_node("shop", "192.0.2.1", &json!({"metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}}));
    cluster.kubectl("apply -f examples/edge-sync.yaml");
    let launch = |authority| {
        let credential = version_1(authority, "/CN=system:node:shop/O=system:nodes");
        Edge::launch(&cluster, &operator, "shop", |server| {
            cluster.plane.kubeconfig(server, Login::Certificate(&credential))
        })
    };
    let genuine = launch(&cluster.plane.authority);
    genuine.wait_for_copy();
    assert_eq!(genuine.kubectl("get node shop -o name").trim(), "node/shop");

    // The other CA has the same name, so only the signature tells them apart.
    let other_authority = Authority::new("test cluster");
    let mut forged = launch(&other_authority);
    forged.process.kill();
    fs::copy(genuine.state_dir.join("hub.json"), forged.state_dir.join("hub.json")).unwrap();
    forged.restart();
    wait::until_ok("the hub to refuse the certificate", || {
        let log = forged.process.log();
        if log.contains("UnknownCA") { Ok(()) } else { Err(log) }
    });
}
