//! Deletes what `moorline install` has applied. An installation by kubectl, Helm or OLM is left to that tool.

use k8s_openapi::api::apps::v1::DaemonSet;

use super::{Error, Uninstall};
use crate::{
    api::reasons::edge::EdgeNodeReason,
    controller::{conditions::EDGE_SYNCED, election::LEASE_NAME},
    install::installer::{
        INSTALLED_LABEL, installed_kinds,
        kube_proxy::{self, KubeProxyPatch},
    },
    k8s::{
        cache::{Scope, list},
        kind::{self, Kind},
        view::NodeConditions,
    },
};

fn installed(kind: &Kind) -> Scope {
    Scope::all(kind).with_labels(INSTALLED_LABEL)
}

impl Uninstall<'_> {
    /// The only DaemonSets that are installed are the edge nodes' kube-proxy and CoreDNS.
    pub(super) async fn check_edge_nodes(&self) -> Result<(), Error> {
        if self.options.force || self.client().list(installed(&kind::DAEMON_SET)).await?.is_empty() {
            return Ok(());
        }
        let is_in_use = |node: &&NodeConditions| {
            let reason = node.find(EDGE_SYNCED).and_then(|condition| condition.reason.as_ref()?.parse().ok());
            // A node that was shut down has stopped its daemon too, but its kubelet is not Ready without one.
            let is_ready = node.find("Ready").is_some_and(|ready| ready.status != "Unknown");
            match reason {
                None | Some(EdgeNodeReason::NeverConnected) => false,
                Some(EdgeNodeReason::DaemonStopped) => !is_ready,
                Some(_) => true,
            }
        };
        let nodes: Vec<NodeConditions> = list(self.cluster, &Scope::all(&kind::NODE)).await?;
        nodes.iter().find(is_in_use).map_or(Ok(()), |node| Err(Error::EdgeNodeInUse(node.key.to_string())))
    }

    /// Returns whether there was such an installation.
    pub(super) async fn delete_installation(&self) -> Result<bool, Error> {
        if self.client().list(installed(&kind::CRD)).await?.is_empty()
            && self.client().list(installed(&kind::NAMESPACE)).await?.is_empty()
        {
            return Ok(false);
        }
        let kube_proxy = self.cluster.get::<DaemonSet>(&kind::DAEMON_SET, &kube_proxy::key()).await?;
        if let Some(patch) = kube_proxy.and_then(KubeProxyPatch::undoing) {
            (self.announce)("let the cluster's own kube-proxy run on every node again");
            self.client().patch(&kind::DAEMON_SET, &kube_proxy::key(), &patch).await?;
        }
        // In a namespace that is shared with others, nothing else would remove it.
        self.client().delete(&kind::LEASE, &self.cluster.own_key(LEASE_NAME)).await?;
        for kind in installed_kinds() {
            self.force_delete(&kind, installed).await?;
        }
        Ok(true)
    }
}
