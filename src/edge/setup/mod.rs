//! The commands that set up, check and take back one edge node. They run on the node, as root.

mod change;
pub mod check;
pub mod disable;
pub mod enable;
mod kubelet;
pub mod renew;
mod systemd;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use kubelet::Kubelet;
use systemd::{Flags, Unit};
use tokio::time::Instant;

use super::{
    credential::Credential,
    node::{
        LOCAL_KUBECONFIG,
        api::status::{self, DaemonStatus},
    },
};
use crate::{
    controller::conditions::EDGE_PROBLEM,
    k8s::{
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::NODE,
        kubeconfig,
        patch::{NodeConditionChange, PatchMetadata, patch_node_status},
    },
    util::error::Error,
    wellknown::site,
};

/// The kube-proxy and CoreDNS in `config/edge` mount their kubeconfig from here.
pub const STATE_DIR: &str = "/var/lib/moorline/edge";
const SERVICE: &str = "moorline-edge.service";
const KUBEADM_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Common {
    pub kubeconfig: Option<PathBuf>,
    /// `None` for the operator's usual namespace.
    pub namespace: Option<String>,
    pub kubelet_unit: Option<String>,
    pub timeout: Duration,
    pub dry_run: bool,
    /// Shows a line of progress.
    pub say: fn(&str),
}

impl Common {
    /// Polls until `probe` succeeds. Each new cause that it gives is shown, since the user may have to act on it.
    async fn wait_for(&self, what: &str, mut probe: impl AsyncFnMut() -> Result<(), Error>) -> Result<(), Error> {
        (self.say)(&format!("Waiting for {what}."));
        let (started, mut shown) = (Instant::now(), String::new());
        loop {
            let Err(cause) = probe().await.map_err(|error| error.to_string()) else { return Ok(()) };
            if started.elapsed() >= self.timeout {
                return Err(format!("gave up waiting for {what}: {cause}").into());
            }
            // What goes away by itself within a moment is not worth a line.
            if cause != shown && started.elapsed() > 6 * POLL_INTERVAL {
                (self.say)(&format!("  not yet: {cause}"));
                shown = cause;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// The kubeconfig that leads to the real API server: the one that is given, the kubelet's, or else the daemon's.
fn upstream_kubeconfig(given: Option<&Path>, kubelet: Option<&Kubelet>, daemon: &Flags) -> Result<PathBuf, Error> {
    let of_kubelet = kubelet.filter(|kubelet| !kubelet.uses_local_api()).and_then(Kubelet::kubeconfig);
    let of_daemon = daemon.last("kubeconfig").map(PathBuf::from);
    let path = given.map(PathBuf::from).or(of_kubelet).or(of_daemon).unwrap_or(KUBEADM_KUBECONFIG.into());
    if !path.is_file() {
        return Err(
            format!("there is no {}; name the kubelet's own kubeconfig with --kubeconfig", path.display()).into()
        );
    }
    Ok(std::path::absolute(path)?)
}

/// The name in the certificate, or else the one that the kubelet gives itself.
fn node_name(credential: &Credential, kubelet: Option<&Kubelet>) -> Result<String, Error> {
    match (credential.certified_node(), kubelet.and_then(|kubelet| kubelet.flags.last("hostname-override"))) {
        (Some((name, _)), _) => Ok(name),
        (None, Some(name)) => credential.node_name(Some(name)),
        (None, None) => credential.node_name(Some(&std::fs::read_to_string("/proc/sys/kernel/hostname")?)),
    }
}

async fn daemon_status() -> Result<DaemonStatus, Error> {
    let ask = async {
        let config = kubeconfig::load(Some(&Path::new(STATE_DIR).join(LOCAL_KUBECONFIG))).await?;
        Ok::<_, Error>(serde_json::from_str(&Cluster::new(config, "")?.get_path(&NODE, status::PATH).await?)?)
    };
    let silent = |_| "the daemon does not answer, or is of release 0.1; see `journalctl -u moorline-edge`".into();
    ask.await.map_err(silent)
}

fn daemon_unit() -> Result<Unit, Error> {
    Unit::show(SERVICE)
}

/// The node's neighbours would otherwise take its silence for its death.
async fn withdraw_report(cluster: &Cluster, node: &str) -> Result<String, ApiError> {
    let metadata = PatchMetadata { annotations: [(site::ANNOTATION, None)].into(), ..PatchMetadata::default() };
    let removal = NodeConditionChange::remove(EDGE_PROBLEM);
    cluster.call(patch_node_status(&ObjectKey::global(node), metadata, Some(&removal))?).await
}
