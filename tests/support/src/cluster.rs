//! What an administrator does to a cluster, through kubectl and the API.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
};

use http::Request;
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use super::{
    TOKIO,
    control_plane::{ControlPlane, Login, Options},
    programs, project_path, wait,
};

pub const NAMESPACE: &str = "moorline-system";
/// The start of the paths of our resources.
pub const API: &str = "/apis/moorline.dev/v1alpha1";

pub struct Cluster {
    client: kube::Client,
    pub admin_kubeconfig: PathBuf,
    pub plane: ControlPlane,
}

pub fn client_for(kubeconfig: &Path) -> kube::Client {
    let _context = TOKIO.enter();
    let mut config = kube::Config::try_from(Kubeconfig::read_from(kubeconfig).unwrap()).unwrap();
    config.default_retry = false;
    config.try_into().unwrap()
}

/// Returns kubectl's stdout, or its stderr if it fails.
pub fn kubectl_with(kubeconfig: &Path, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child = programs::command("kubectl")
        .current_dir(project_path(""))
        .env("KUBECONFIG", kubeconfig)
        .env("KUBECACHEDIR", kubeconfig.with_file_name("kubectl-cache"))
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

impl Cluster {
    /// A cluster with `config/default` applied. It runs no pods, so the operator is started beside it.
    pub fn start() -> Self {
        let cluster = Self::bare(&Options::default());
        cluster.install();
        cluster
    }

    pub fn bare(options: &Options) -> Self {
        let plane = ControlPlane::start(options);
        let admin = plane.authority.client("admin", "system:masters");
        let admin_kubeconfig = plane.kubeconfig(&plane.url(), Login::Certificate(&admin));
        let mut cluster = Self { client: client_for(&admin_kubeconfig), admin_kubeconfig, plane };
        cluster.wait_for_api_server();
        cluster
    }

    pub fn install(&self) {
        // Validation takes a tenth of a typical test's CPU time. The test of `config/network` validates these files.
        self.kubectl("apply --validate=false -k config/default");
        self.wait_for_crds();
    }

    /// Polls the API itself, because `kubectl wait` fails on a CRD that has no conditions yet.
    pub fn wait_for_crds(&self) {
        for plural in ["dnsbindings", "dnsproviders", "edgesyncs", "moorlineconfigs", "subnetleases", "subnetpools"] {
            wait::until_ok(plural, || self.request("GET", &format!("{API}/{plural}"), &Value::Null));
        }
        // This also refreshes kubectl's cache, without which `bindings` means Kubernetes' own kind.
        let known =
            || self.try_kubectl("api-resources --api-group=moorline.dev -o name").map(|kinds| kinds.lines().count());
        wait::until_eq("the kinds in discovery", known, Ok(6));
    }

    /// Brings the API server back after `plane.kill_api_server()`.
    pub fn restart_api_server(&mut self) {
        self.plane.relaunch_api_server();
        self.wait_for_api_server();
    }

    /// Takes a backup of etcd. The control plane restarts.
    pub fn snapshot_etcd(&mut self) -> PathBuf {
        let snapshot = self.plane.folder().join(format!("etcd-backup-{}", fastrand::u32(..)));
        self.plane.copy_etcd_data(&self.plane.folder().join("etcd"), &snapshot);
        self.wait_for_api_server();
        snapshot
    }

    /// Takes the cluster back to a backup, resource versions included.
    pub fn restore_etcd(&mut self, snapshot: &Path) {
        self.plane.copy_etcd_data(snapshot, &self.plane.folder().join("etcd"));
        self.wait_for_api_server();
        self.wait_for_crds();
    }

    fn wait_for_api_server(&mut self) {
        wait::until_ok("the API server", || {
            self.plane.assert_running();
            self.request("GET", "/readyz", &Value::Null)?;
            self.request("GET", "/api/v1/namespaces/default/services/kubernetes", &Value::Null)
        });
    }

    /// Runs kubectl with arguments that are split at spaces.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments).unwrap_or_else(|error| panic!("kubectl {arguments}: {error}"))
    }

    pub fn try_kubectl(&self, arguments: &str) -> Result<String, String> {
        kubectl_with(&self.admin_kubeconfig, &arguments.split_whitespace().collect::<Vec<_>>(), "")
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.try_apply(manifest).unwrap_or_else(|error| panic!("kubectl apply: {error}\n{manifest}"));
    }

    pub fn try_apply(&self, manifest: &str) -> Result<String, String> {
        kubectl_with(&self.admin_kubeconfig, &["apply", "-f", "-"], manifest)
    }

    /// A PATCH is a merge patch. The error is the status code, or 0 for no answer, with the message.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value, (u16, String)> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let request = Request::builder().method(method).uri(path).header("content-type", content_type).body(body);
        match TOKIO.block_on(self.client.request_text(request.unwrap())) {
            Ok(text) => Ok(serde_json::from_str(&text).unwrap_or(Value::String(text))),
            Err(kube::Error::Api(status)) => Err((status.code, status.message)),
            Err(error) => Err((0, error.to_string())),
        }
    }

    /// `Null` if there is no such object.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        match self.request("GET", path, &Value::Null) {
            Err((404, _)) => Value::Null,
            answer => answer.unwrap(),
        }
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path)["items"].take()).unwrap()
    }

    #[track_caller]
    pub fn create(&self, collection: &str, object: &Value) -> Value {
        self.request("POST", collection, object).unwrap()
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.request("PATCH", path, patch).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request("DELETE", path, &Value::Null).unwrap();
    }

    /// Waits until a condition of the object's present generation reads as `expected`, such as
    /// `False/NoPool`, or just `True`. Returns the object.
    #[track_caller]
    pub fn wait_for_condition(&self, path: &str, type_: &str, expected: &str) -> Value {
        wait::until_ok(&format!("{type_}={expected} on {path}"), || {
            let object = self.get(path);
            let found = condition(&object, type_);
            let (status, reason) = expected.split_once('/').map_or((expected, None), |(s, r)| (s, Some(r)));
            let holds = found["status"] == status
                && reason.is_none_or(|reason| found["reason"] == reason)
                && found["observedGeneration"] == object["metadata"]["generation"];
            if holds { Ok(object) } else { Err(object["status"].to_string()) }
        })
    }

    /// Installs a stand-in for another project's CRD, which takes any fields. `kind` is like `Gateway.example.com/v1`.
    pub fn install_crd(&self, kind: &str) {
        let (kind, (group, version)) =
            kind.split_once('.').map(|(kind, rest)| (kind, rest.split_once('/').unwrap())).unwrap();
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let served =
            json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
        let annotations = json!({"api-approved.kubernetes.io": "unapproved, a stand-in for tests"});
        let crd = json!({
            "metadata": {"name": format!("{plural}.{group}"), "annotations": annotations},
            "spec": {"group": group, "names": {"kind": kind, "plural": plural}, "scope": "Namespaced", "versions": [served]},
        });
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd);
        wait::until(kind, || self.request("GET", &format!("/apis/{group}/{version}/{plural}"), &Value::Null).is_ok());
    }

    /// Creates a namespace and its default ServiceAccount, since no controller manager runs to do that.
    pub fn add_namespace(&self, name: &str) {
        let _ = self.request("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        let accounts = format!("/api/v1/namespaces/{name}/serviceaccounts");
        let _ = self.request("POST", &accounts, &json!({"metadata": {"name": "default"}}));
    }

    /// Registers a Ready node, with `extra` merged over it.
    #[track_caller]
    pub fn add_node(&self, name: &str, internal_ip: &str, extra: &Value) -> Value {
        let mut node = json!({
            "metadata": {"name": name},
            "status": {
                "addresses": [{"type": "InternalIP", "address": internal_ip}],
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        });
        json_patch::merge(&mut node, extra);
        self.create("/api/v1/nodes", &node)
    }

    /// Reports a node's `Ready` status with a fresh heartbeat, as its kubelet would.
    #[track_caller]
    pub fn report_node(&self, name: &str, ready: &str) {
        let now = k8s_openapi::jiff::Timestamp::now();
        let condition = json!({"type": "Ready", "status": ready, "lastHeartbeatTime": now, "message": now});
        self.patch(&format!("/api/v1/nodes/{name}/status"), &json!({"status": {"conditions": [condition]}}));
    }

    /// A token of one of the shipped service accounts.
    pub fn token(&self, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token");
        let issued = self.create(&path, &json!({"spec": {"expirationSeconds": 30 * 86_400}}));
        issued["status"]["token"].as_str().unwrap().into()
    }

    pub fn account_kubeconfig(&self, account: &str) -> PathBuf {
        self.plane.kubeconfig(&self.plane.url(), Login::Token(&self.token(account)))
    }

    /// The kubeconfig of a node's kubelet.
    pub fn node_kubeconfig(&self, node: &str, server: &str) -> PathBuf {
        let credential = self.plane.authority.client(&format!("system:node:{node}"), "system:nodes");
        self.plane.kubeconfig(server, Login::Certificate(&credential))
    }

    /// The operator's Events about objects of this name, as `Type/Reason`. The API server may write its own about a
    /// Service that was just created again.
    pub fn events(&self, name: &str) -> Vec<String> {
        let selector = format!("involvedObject.name={name},reportingComponent=moorline.dev/operator");
        let events = self.list(&format!("/api/v1/events?fieldSelector={selector}"));
        events.iter().map(|event| format!("{}/{}", text(&event["type"]), text(&event["reason"]))).collect()
    }

    /// From the audit log, each request of a user whose name ends in `user`, as `verb uri code`.
    pub fn requests_by(&self, user: &str) -> Vec<String> {
        let log = std::fs::read_to_string(self.plane.folder().join("audit.log")).unwrap_or_default();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries
            .filter(|entry| text(&entry["user"]["username"]).ends_with(user))
            .map(|e| {
                format!("{} {} {}", text(&e["verb"]), plain_uri(text(&e["requestURI"])), e["responseStatus"]["code"])
            })
            .collect()
    }

    /// Every write that the operator has attempted, except those to the leader election's Lease.
    pub fn operator_writes(&self) -> Vec<String> {
        let mut requests = self.requests_by(":moorline-operator");
        requests.retain(|request| {
            ["create", "update", "patch", "delete"].iter().any(|verb| request.starts_with(verb))
                && !request.contains("/leases/moorline-operator")
        });
        requests
    }

    /// Waits until the operator has written nothing between two renewals of its lease, and returns its writes.
    #[track_caller]
    pub fn settled_writes(&self) -> Vec<String> {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/moorline-operator");
        let renewed = || self.get(&path)["spec"]["renewTime"].take();
        let next_renewal = || {
            let last = renewed();
            wait::until("the leader to renew its lease", || renewed() != last);
            self.operator_writes()
        };
        let mut writes = next_renewal();
        wait::until_ok("the operator to stop writing", || {
            let earlier = std::mem::replace(&mut writes, next_renewal());
            if earlier == writes { Ok(earlier) } else { Err(writes[earlier.len()..].to_vec()) }
        })
    }
}

/// `Null` if the object has no such condition.
pub fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == type_).unwrap_or(&Value::Null)
}

/// Empty if the value is not a string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Empty if the value is not a list.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A request's URI without the empty query parts that kube leaves in it.
pub fn plain_uri(uri: &str) -> String {
    uri.replace("?&", "?").trim_end_matches('?').into()
}
