//! `inClusterAPI`: pods that call the API with their own token and CA.

use std::{fs, net::SocketAddr};

use serde_json::{Value, json};
use support::{
    cluster::{Cluster, kubectl_with, text},
    edge::Edge,
    link::State,
    operator::Operator,
    ports, wait,
};

use super::{
    client::{Client, version_of},
    site::*,
};

const ROOT_CA: &str = "/api/v1/namespaces/default/configmaps/kube-root-ca.crt";

struct Setting {
    site: Site,
    port: SocketAddr,
}

impl Setting {
    /// The pod `reader` may view the namespace `default`, and the pod `nobody` may do nothing.
    fn start(spec: &Value) -> Self {
        let cluster = Cluster::start();
        cluster.add_namespace("default");
        cluster.add_node(NODE, "127.0.0.1", &json!({"metadata": {"labels": {EDGE_LABEL: ""}}}));
        let root_ca =
            json!({"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": cluster.plane.authority.pem()}});
        cluster.create(CONFIG_MAPS, &root_ca);
        add_secret(&cluster, "safe", "4711");
        add_config_map(&cluster, "unmounted", "1");
        add_service(&cluster, "default", "web", &json!({}));
        for name in ["reader", "nobody"] {
            cluster.kubectl(&format!("create serviceaccount {name}"));
            let other = json!({"sources": [{"serviceAccountToken": {"audience": "vault", "path": "token"}}]});
            let volumes = json!([{"name": "a", "secret": {"secretName": "safe"}}, {"name": "b", "projected": other}]);
            add_pod(&cluster, name, NODE, &json!({"serviceAccountName": name, "volumes": volumes}));
        }
        cluster.kubectl("create role view --verb=get,list,watch --resource=services,configmaps,pods,endpointslices");
        let rule = json!({"apiGroups": [""], "verbs": ["get"], "resources": ["*/status"]});
        let roles = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/roles";
        cluster.create(roles, &json!({"metadata": {"name": "odd"}, "rules": [rule]}));
        cluster.kubectl("create rolebinding odd --role=odd --serviceaccount=default:reader");
        add_slice(&cluster, "without-service", &[]);
        cluster.kubectl("create rolebinding view --role=view --serviceaccount=default:reader");
        add_edge_sync(&cluster, "shops", spec);
        let (operator, port) = (Operator::start(&cluster, EDGE_ONLY), ports::reserve());
        let edge = Edge::start_with(&cluster, &operator, NODE, &[format!("--in-cluster-listen={port}")]);
        Self { site: Site { local: Client::new(&edge.kubelet_kubeconfig()), edge, operator, cluster }, port }
    }

    /// Asks for a pod's token as the kubelet does.
    fn token(&self, pod: &str, audiences: &[&str]) -> String {
        let uid = self.site.cluster.get(&format!("{PODS}/{pod}"))["metadata"]["uid"].take();
        let bound = json!({"kind": "Pod", "apiVersion": "v1", "name": pod, "uid": uid});
        let seconds = if audiences.is_empty() { 3607 } else { 3600 };
        let request = json!({"spec": {"audiences": audiences, "expirationSeconds": seconds, "boundObjectRef": bound}});
        let path = format!("/api/v1/namespaces/default/serviceaccounts/{pod}/token");
        let (code, issued) = self.site.local.write("POST", &path, &request);
        assert_eq!(code, 201, "{issued}");
        text(&issued["status"]["token"]).into()
    }

    /// A kubeconfig with what the kubelet would mount into a pod now.
    fn kubeconfig(&self, token: &str) -> std::path::PathBuf {
        let authorities = encoded(text(&self.site.local.get(ROOT_CA)["data"]["ca.crt"]));
        let cluster = json!({"server": format!("https://{}", self.port), "tls-server-name": "10.96.0.1", "certificate-authority-data": authorities});
        let kubeconfig = json!({
            "current-context": "pod",
            "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
            "clusters": [{"name": "pod", "cluster": cluster}],
            "users": [{"name": "pod", "user": {"token": token}}],
        });
        let path = self.site.cluster.plane.folder().join(format!("pod-{}", fastrand::u64(..)));
        fs::write(&path, kubeconfig.to_string()).unwrap();
        path
    }

    fn client(&self, token: &str) -> Client {
        Client::new(&self.kubeconfig(token))
    }

    fn reboot_offline(&mut self) {
        self.site.edge.set_uplink(State::Cut);
        self.site.edge.restart();
        wait::until("the port", || std::net::TcpStream::connect(self.port).is_ok());
    }
}

#[test]
fn offline_a_pod_reads_what_rbac_allows_and_the_copy_has_in_full() {
    let mut setting = Setting::start(&json!({"inClusterAPI": true}));
    let replaced = setting.token("reader", &[]);
    let [reader, nobody, for_vault] = [("reader", &[][..]), ("nobody", &[]), ("reader", &["vault"])]
        .map(|(pod, audiences)| setting.token(pod, audiences));
    let not_fetched_here = setting.site.cluster.kubectl("create token reader");
    let own_slice = setting.site.local.get(&format!("{SLICES}/kubernetes-moorline-ipv4"));
    assert_eq!(own_slice["ports"][0]["port"], setting.port.port());

    // The API server itself answers online, so a pod has no right of the node's.
    let paths = [SERVICES, &format!("{SECRETS}/safe"), &format!("/api/v1/nodes/{NODE}"), "/api/v1/services"];
    let codes = |setting: &Setting, token: &str| paths.map(|path| setting.client(token).code(path));
    let online = [&reader, &nobody, &for_vault].map(|token| codes(&setting, token));
    assert_eq!(online, [[200, 403, 403, 403], [403; 4], [401; 4]]);
    assert_eq!(setting.client(&reader).names(CONFIG_MAPS), ["kube-root-ca.crt", "unmounted"]);

    setting.reboot_offline();
    assert_eq!([&reader, &nobody, &for_vault].map(|token| codes(&setting, token)), online);
    assert_eq!(codes(&setting, &replaced), online[0]);
    let local_token = |file| {
        fs::read_to_string(setting.site.edge.state_dir.join(file))
            .unwrap()
            .split("token: ")
            .nth(1)
            .unwrap()
            .lines()
            .next()
            .unwrap()
            .to_owned()
    };
    let forged = format!("{}A", &reader[..reader.len() - 2]);
    for token in [
        not_fetched_here.trim(),
        &forged,
        "x",
        &local_token("reader.kubeconfig"),
        &local_token("kubelet-local.kubeconfig"),
    ] {
        assert_eq!(codes(&setting, token), [401; 4]);
    }
    let client = setting.client(&reader);
    for (path, expected) in [
        (ROOT_CA.into(), 200),
        (format!("{CONFIG_MAPS}?fieldSelector=metadata.name=kube-root-ca.crt"), 200),
        (format!("{PODS}?fieldSelector=spec.nodeName={NODE}"), 200),
        (format!("{SERVICES}/absent"), 404),
        (CONFIG_MAPS.into(), 503),
        (format!("{CONFIG_MAPS}?watch=1"), 503),
        (format!("{CONFIG_MAPS}/unmounted"), 503),
        (PODS.into(), 503),
        (format!("{PODS}?fieldSelector=spec.nodeName!={NODE}"), 503),
        (format!("{PODS}/reader/log"), 403),
        (format!("{SECRETS}?fieldSelector=metadata.name=safe"), 403),
        ("/apis/apps/v1/namespaces/default/deployments".into(), 403),
        ("/apis/edge.moorline.dev/v1/namespaces/default/readrules/nobody".into(), 403),
        ("/apis/apps/v1".into(), 503),
        ("/openapi/v3/api/v1".into(), 503),
        (format!("{SECRETS}/safe/status"), 503),
        (format!("{SLICES}/without-service"), 200),
        ("/api/discovery.k8s.io/namespaces/default/v1%2Fendpointslices".into(), 503),
        ("/moorline/v1/status".into(), 503),
    ] {
        assert_eq!(client.code(&path), expected, "{path}");
    }
    assert_eq!(client.write("PATCH", &format!("{PODS}/reader/status"), &json!({})).0, 503);
    let listed = kubectl_with(&setting.kubeconfig(&reader), &["get", "services", "-o", "name"], "");
    assert_eq!(listed.unwrap(), "service/kubernetes\nservice/web\n");

    let watches: Vec<_> = (0..128).map(|_| client.watch(&format!("{SERVICES}?watch=1"))).collect();
    assert_eq!([&reader, &nobody].map(|token| setting.client(token).code("/api")), [429, 200]);
    drop(watches);
    wait::until_eq("a read after the watches have ended", || client.code(SERVICES), 200);
}

#[test]
fn rights_and_coverage_follow_the_cluster() {
    let mut setting =
        Setting::start(&json!({"inClusterAPI": true, "services": {"selector": {"matchLabels": {"a": "b"}}}}));
    let (reader, nobody) = (setting.token("reader", &[]), setting.token("nobody", &[]));
    let wait_for = |setting: &mut Setting, token: &str, path: &str, expected: u16| {
        let code = || {
            // Only the API server is out of reach, so changes still arrive from the hub.
            setting.site.edge.api_link.set(State::Cut);
            setting.site.local.code("/version");
            setting.client(token).code(path)
        };
        wait::until_eq(path, code, expected);
    };
    wait_for(&mut setting, &reader, SERVICES, 503);
    let whole = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": "default", "selector": {}});
    setting.site.cluster.patch(SHOPS, &json!({"spec": {"services": {"selector": null}, "extra": [whole]}}));
    wait_for(&mut setting, &reader, SERVICES, 200);
    wait_for(&mut setting, &reader, &format!("{CONFIG_MAPS}/unmounted"), 200);
    assert_eq!(setting.client(&reader).code(SLICES), 200);
    setting.site.cluster.kubectl("annotate service web moorline.dev/scope=site");
    wait_for(&mut setting, &reader, SLICES, 503);

    setting.site.cluster.kubectl("create rolebinding all --role=view --group=system:serviceaccounts:default");
    wait_for(&mut setting, &nobody, SERVICES, 200);
    setting.site.cluster.kubectl("delete role view");
    wait_for(&mut setting, &nobody, SERVICES, 403);
    remove_pod(&setting.site.cluster, "nobody");
    wait_for(&mut setting, &nobody, SERVICES, 401);
}

#[test]
fn switching_it_on_breaks_no_pod_and_no_watch_outlives_an_outage() {
    let mut setting = Setting::start(&json!({}));
    let token = setting.token("reader", &[]);
    let with_old_ca = setting.client(&token);
    assert!(std::net::TcpStream::connect(setting.port).is_err(), "the port is closed until it is asked for");
    setting.site.cluster.patch(SHOPS, &json!({"spec": {"inClusterAPI": true}}));
    wait::until_eq("a pod that is already running", || with_old_ca.code(SERVICES), 200);
    let client = setting.client(&token);
    let of_cluster = version_of(&client.get(SERVICES));
    let watch = client.watch(&format!("{SERVICES}?watch=1&resourceVersion={of_cluster}"));

    setting.site.edge.set_uplink(State::Silent);
    setting.site.local.code("/version");
    wait::until("the watch to end", || watch.has_ended());
    wait::until_eq(
        "a watch from before the outage",
        || client.code(&format!("{SERVICES}?watch=1&resourceVersion={of_cluster}")),
        410,
    );
    let of_copy = version_of(&client.get(SERVICES));
    let watch = client.watch(&format!("{SERVICES}?watch=1&resourceVersion={of_copy}"));
    setting.site.edge.hub_link.set(State::Up);
    add_service(&setting.site.cluster, "default", "new", &json!({}));
    watch.wait_for(&["ADDED new"]);

    setting.site.edge.set_uplink(State::Up);
    wait::until("the watch to end", || watch.has_ended());
    wait::until_eq("the API server", || client.code(CONFIG_MAPS), 200);
    let last_seen = version_of(&watch.events()[0]["object"]);
    let resumed = client.watch(&format!("{SERVICES}?watch=1&resourceVersion={last_seen}"));
    // A cluster as young as this one still has the whole history.
    wait::until("a refusal or a replay", || {
        resumed.story().iter().any(|event| ["ERROR", "ADDED new"].contains(&&**event))
    });
    setting.reboot_offline();
    assert_eq!(setting.client(&token).code(SERVICES), 200);
}
