//! A release's edge store and stream frames, against the present node and hub.

use std::{collections::BTreeMap, fs, net::SocketAddr, path::PathBuf, time::Duration};

use kube::config::Kubeconfig;
use serde_json::{Value, json};
use support::{
    TOKIO,
    authority::Authority,
    cluster::{API, Cluster},
    operator::{Operator, http_get},
    ports,
    process::Process,
    programs,
    recording::{
        NODE, Release, compare,
        frames::{self, Frame, Hello, Sender, ToHub, ToNode},
        local_api::LocalApi,
        objects, outputs, releases,
    },
    wait,
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};

use super::restored::recorded_objects;

const TIMEOUT: Duration = Duration::from_secs(120);
const PRICES: &str = "v1/configmaps/default/prices";

/// `moorline edge` on the release's state folder, with no API server.
struct Node {
    _process: Process,
    address: SocketAddr,
    metrics: SocketAddr,
    /// Where it calls the hub.
    hub: SocketAddr,
    state_dir: PathBuf,
    folder: TempDir,
}

impl Node {
    fn start(release: &Release, has_store: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (state_dir, kubeconfig) = (folder.path().join("state"), folder.path().join("kubeconfig"));
        release.restore_folder("edge/state", &state_dir);
        if !has_store {
            fs::remove_dir_all(state_dir.join("store")).unwrap();
        }
        let [address, metrics, hub, api_server] = [(); 4].map(|()| ports::reserve());
        let credential = Authority::new("cluster").client(&format!("system:node:{NODE}"), "system:nodes");
        let pem = folder.path().join("node.pem");
        fs::write(&pem, credential.certificate + &credential.key).unwrap();
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{api_server}"), "certificate-authority": pem}}],
            "users": [{"name": "test", "user": {"client-certificate": pem, "client-key": pem}}],
        });
        fs::write(&kubeconfig, config.to_string()).unwrap();

        let mut command = programs::moorline();
        command.arg("edge").arg("--kubeconfig").arg(&kubeconfig).arg("--state-dir").arg(&state_dir);
        command.args([
            format!("--hub=https://{hub}"),
            format!("--listen={address}"),
            format!("--metrics-listen={metrics}"),
        ]);
        let process = Process::start("edge", folder.path(), &mut command);
        process.wait_for_log("serving the local API");
        Self { _process: process, address, metrics, hub, state_dir, folder }
    }

    fn as_kubelet(&self) -> LocalApi {
        LocalApi::new(&self.state_dir.join("kubelet.kubeconfig"))
    }
}

fn hub_ca(objects: &[Value]) -> &Value {
    objects.iter().find(|object| object["metadata"]["name"] == "moorline-hub-ca").unwrap()
}

/// The two sets must have the same ids.
fn lost_objects(released: &Value, local: &LocalApi) -> Vec<String> {
    let served = local.objects();
    // These nodes are offline, where a pull could only keep a pod from starting.
    let released = released.to_string().replace(r#""imagePullPolicy":"Always""#, r#""imagePullPolicy":"IfNotPresent""#);
    let released: &Value = &serde_json::from_str(&released).unwrap();
    let mut breaks: Vec<_> =
        served.keys().filter(|id| released.get(id).is_none()).map(|id| format!("{id} should not be served")).collect();
    breaks.extend(compare::lost("the copy", released, &Value::Object(served)));
    breaks
}

#[test]
fn a_released_store_is_served_whole_offline() {
    for release in releases() {
        let (node, recorded) = (Node::start(&release, true), release.json("edge/offline.json"));
        wait::until_eq("/readyz", || http_get(node.metrics, "/readyz"), Some((200, "ok\n".into())));
        let local = node.as_kubelet();
        release.assert_unbroken(&lost_objects(&recorded["objects"], &local));
        release.assert_unbroken(&compare::lost("the route ", &recorded["routes"], &local.routes()));
        assert_eq!(local.token(&recorded["objects"]["v1/pods/default/till"]), Ok(recorded["token"].clone()));

        // kube-proxy and CoreDNS still hold the CA and the token that the release gave them.
        let mut reader = Kubeconfig::read_from(release.path("edge/state/reader.kubeconfig")).unwrap();
        reader.clusters[0].cluster.as_mut().unwrap().server = Some(format!("https://{}", node.address));
        let path = node.folder.path().join("reader");
        fs::write(&path, serde_yaml::to_string(&reader).unwrap()).unwrap();
        assert!(LocalApi::new(&path).get("/api/v1/namespaces/default/services/till").is_ok());
    }
}

#[test]
fn the_edge_node_keeps_its_released_metrics() {
    for release in releases() {
        outputs::wait_for_released_metrics(&release, "edge", Node::start(&release, true).metrics);
    }
}

#[track_caller]
fn in_time<T>(work: impl Future<Output = std::io::Result<T>>) -> T {
    TOKIO.block_on(async { tokio::time::timeout(TIMEOUT, work).await }).expect("no answer in time").unwrap()
}

/// The next message that has a field of version 1, which skips heartbeats.
#[track_caller]
fn receive<M: prost::Message + Default + PartialEq>(stream: &mut (impl AsyncRead + Unpin)) -> M {
    in_time(async {
        loop {
            let message: M = Frame::read(stream).await?.decode();
            if message != M::default() {
                return Ok(message);
            }
        }
    })
}

/// Sends the recorded hub's frames, and expects the recorded node's answers.
fn play_hub(session: &[(Sender, Frame)], stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    let (hello, recorded): (Hello, Hello) = (receive(stream), session[0].1.decode());
    assert!(hello.node == recorded.node && recorded.versions.iter().all(|version| hello.versions.contains(version)));
    for (sender, frame) in &session[1..] {
        match sender {
            Sender::Hub => in_time(frame.write(stream)),
            Sender::Node if frame.is_heartbeat() => {}
            Sender::Node => assert_eq!(receive::<ToHub>(stream), frame.decode()),
        }
    }
}

#[test]
fn a_node_understands_a_released_hub() {
    for release in releases() {
        let (node, acceptor) = (Node::start(&release, false), frames::acceptor(hub_ca(&recorded_objects(&release))));
        let (local, listener) = (node.as_kubelet(), in_time(TcpListener::bind(node.hub)));
        let play = |name| {
            let mut stream = in_time(async { acceptor.accept(listener.accept().await?.0).await });
            play_hub(&frames::session(&release, name), &mut stream);
            stream
        };
        drop(play("first"));
        let resumed = play("resumed");
        release.assert_unbroken(&lost_objects(&release.json("edge/synced.json"), &local));
        drop(resumed);
        let _refused = play("refused");
        wait::until_eq("the copy to be dropped", || local.get("/api/v1/secrets"), Err(503));
    }
}

/// Sends the recorded node's frames up to its first `stored`, and gives the changes of that transaction.
fn play_node(
    session: &[(Sender, Frame)],
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> BTreeMap<String, Value> {
    let mut frames = session.iter().filter(|(sender, frame)| *sender == Sender::Node && !frame.is_heartbeat());
    let [hello, digest, inventory, stored] = [(); 4].map(|()| &frames.next().unwrap().1);
    in_time(hello.write(stream));
    let (greeting, recorded): (ToNode, ToNode) = (receive(stream), session[1].1.decode());
    assert_eq!((greeting.welcome, greeting.trust, greeting.refusal), (recorded.welcome, recorded.trust, None));
    in_time(digest.write(stream));
    assert!(!receive::<ToNode>(stream).differing.is_empty());
    in_time(inventory.write(stream));
    let mut changes = BTreeMap::new();
    loop {
        let message: ToNode = receive(stream);
        assert_eq!(message.refusal, None);
        for change in message.changes {
            changes.insert(change.id, serde_json::from_slice(&change.json).unwrap_or_default());
        }
        if message.commit {
            in_time(stored.write(stream));
            return changes;
        }
    }
}

#[test]
fn the_hub_understands_a_released_node() {
    for release in releases() {
        let (cluster, objects) = (Cluster::start(), recorded_objects(&release));
        objects::load(&cluster, &objects);
        let operator = Operator::start(&cluster, &["--controllers=edge"]);
        let credential = cluster.plane.authority.client(&format!("system:node:{NODE}"), "system:nodes");
        let dial = || in_time(frames::dial(operator.hub, hub_ca(&objects), &credential));
        let in_sync = || cluster.get(&format!("{API}/edgesyncs/shops"))["status"]["nodes"]["inSync"].take();
        wait::until_eq("the nodes in sync", in_sync, 0);

        let (first, mut stream) = (frames::session(&release, "first"), dial());
        let sent = json!(play_node(&first, &mut stream));
        let mut expected = release.json("edge/synced.json");
        // The operator may report on the Node, and the API server's Service is this cluster's own.
        expected[format!("v1/nodes//{NODE}")]["status"].take();
        expected["v1/services/default/kubernetes"]["spec"].take();
        release.assert_unbroken(&compare::lost("the set", &expected, &sent));
        wait::until_eq("the nodes in sync", in_sync, 1);
        drop(stream);

        // The node's hashes still mean the same, so an upgrade of the hub sends no site its whole set again.
        let resent = play_node(&frames::session(&release, "resumed"), &mut dial());
        assert_eq!(resent[PRICES]["data"], expected[PRICES]["data"]);
        // The operator annotates the Node and its pods, and each change may bring along the rest of its bucket.
        assert!(resent.len() < sent.as_object().unwrap().len() / 2, "{:?}", resent.keys());
    }
}
