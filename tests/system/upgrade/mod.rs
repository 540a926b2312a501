//! Released binaries and what they stored, on lab machines. docs/compatibility.md explains the parts.

mod agent_state;
mod daemons;
mod nftables;
mod recorder;
mod rolling;
mod traffic;

use std::path::{Path, PathBuf};

use serde_json::json;
use support::{
    cluster::{Cluster, NAMESPACE, text},
    control_plane::Login,
};

/// Names a copy of the release's source tree.
const RELEASE_SOURCE: &str = "MOORLINE_RELEASE_SOURCE";

/// Installs the CRDs and the RBAC of a source tree.
fn install(cluster: &Cluster, source: &Path) {
    let folder = source.join("config/default");
    let arguments = ["apply", "-k", folder.to_str().unwrap()];
    support::cluster::kubectl_with(&cluster.admin_kubeconfig, &arguments, "").unwrap();
    cluster.wait_for_crds();
}

/// The credential of an agent's pod on this node, which the admission policy confines to that node.
fn agent_kubeconfig(cluster: &Cluster, node: &str) -> PathBuf {
    let containers = json!([{"name": "agent", "image": "example.com/moorline"}]);
    let spec = json!({"nodeName": node, "serviceAccountName": "moorline-agent", "containers": containers});
    let pod = json!({"metadata": {"name": format!("agent-{node}")}, "spec": spec});
    let pod = cluster.create(&format!("/api/v1/namespaces/{NAMESPACE}/pods"), &pod);
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]});
    let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/moorline-agent/token");
    let issued = cluster.create(&path, &json!({"spec": {"boundObjectRef": bound}}));
    cluster.plane.kubeconfig(&cluster.plane.url(), Login::Token(text(&issued["status"]["token"])))
}
