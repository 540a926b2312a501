//! `moorline edge disable`: switches the kubelet back to the API server, and then removes the daemon and its copy.

use std::{collections::BTreeSet, fs, io, path::Path};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};

use super::{
    Common, EDGE_LABEL, SERVICE, STATE_DIR,
    change::{File, ServiceChange, all_or_nothing},
    daemon_unit,
    kubelet::{self, DROP_IN, Kubelet},
    node_name,
    systemd::{Flags, Unit, systemctl},
    upstream_kubeconfig, withdraw_report,
};
use crate::{
    edge::{containerd::Containerd, credential::Credential},
    k8s::{
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::{LEASE, NODE},
        view::MetadataOnly,
    },
    util::error::Error,
    wellknown::NODE_LEASE_NAMESPACE,
    wellknown::site,
};

pub async fn run(common: &Common, force: bool) -> Result<(), Error> {
    let (unit, daemon) = (kubelet::find_unit(common.kubelet_unit.as_deref())?, daemon_unit()?);
    let (drop_in, flags) = (unit.drop_in(DROP_IN), daemon.command_line());
    if !drop_in.exists() && !daemon.exists() && !Path::new(STATE_DIR).exists() {
        (common.say)("This is no edge node. Nothing was changed.");
        return Ok(());
    }
    let running = Kubelet::of(Unit::show(&unit.name)?).ok();
    let online = match Online::connect(common, running.as_ref(), &flags).await {
        Ok(online) => Some(online),
        Err(_) if force => None,
        Err(error) => {
            let cause = format!("the kubelet could start no pod without its copy, because {error}");
            return Err(format!("{cause}. To go on anyway, pass --force").into());
        }
    };
    let is_deleted = online.as_ref().is_some_and(|online| !online.has_node);
    let online = online.filter(|online| online.has_node);

    let name = unit.name.clone();
    let change = ServiceChange::new(unit, vec![File::text(drop_in, None)]);
    let change = match &running {
        // A restarted kubelet would register the deleted Node again.
        _ if is_deleted => change.stopping(),
        running => change.restarting_if(running.as_ref().is_some_and(Kubelet::uses_local_api)),
    };
    all_or_nothing(common, async |applied| {
        applied.apply(change, common)?;
        let Some(online) = online.as_ref().filter(|_| !common.dry_run) else { return Ok(()) };
        let before = online.last_heartbeat().await?;
        let is_back = async || {
            if Kubelet::of(Unit::show(&name)?)?.uses_local_api() {
                return Err(
                    format!("another file points the kubelet at the local API; see `systemctl cat {name}`").into()
                );
            }
            if !force && online.last_heartbeat().await? == before {
                return Err(format!("the kubelet has not renewed its Lease; see `journalctl -u {name}`").into());
            }
            Ok(())
        };
        common.wait_for("the kubelet to use the API server", is_back).await
    })
    .await?;

    // The kubelet no longer needs the daemon, so a failure from here on undoes nothing. Another run finishes the job.
    (common.say)(&format!("Stop and remove {SERVICE}, and remove {STATE_DIR}"));
    if common.dry_run {
        (common.say)("Nothing was changed.");
        return Ok(());
    }
    remove_daemon(&daemon)?;
    if let Some(socket) = flags.last("pin-images")
        && let Err(error) = Containerd::at(socket.as_ref()).pin_only(&BTreeSet::new())
    {
        (common.say)(&format!("Warning: the node's images stay pinned: {error}"));
    }
    let Some(Online { cluster, node, .. }) = online else {
        (common.say)(if is_deleted {
            "Done. The Node was deleted, so the kubelet is stopped. Run `kubeadm reset`, or it registers again at boot."
        } else {
            "Done. If the Node still exists, remove its edge label."
        });
        return Ok(());
    };
    if let Err(error) = withdraw_report(&cluster, &node).await {
        (common.say)(&format!("Warning: the Node keeps the annotation {}: {error}", site::ANNOTATION));
    }
    (common.say)(&format!(
        "Done. Now run `kubectl label node {node} {EDGE_LABEL}-`, which brings the cluster's own kube-proxy back. Then \
         recreate the node's pods, so that they use the cluster's DNS server again."
    ));
    Ok(())
}

/// A node whose credential the API server accepts.
struct Online {
    cluster: Cluster,
    node: String,
    has_node: bool,
}

impl Online {
    async fn connect(common: &Common, kubelet: Option<&Kubelet>, daemon: &Flags) -> Result<Self, Error> {
        let kubeconfig = upstream_kubeconfig(common.kubeconfig.as_deref(), kubelet, daemon)?;
        let credential = Credential::load(Some(&kubeconfig)).await?;
        let (node, cluster) = (node_name(&credential, kubelet)?, Cluster::new(credential.config, "")?.retrying());
        let has_node = cluster.get::<MetadataOnly>(&NODE, &ObjectKey::global(&*node)).await?.is_some();
        Ok(Self { cluster, node, has_node })
    }

    async fn last_heartbeat(&self) -> Result<Option<MicroTime>, ApiError> {
        let lease = self.cluster.get::<Lease>(&LEASE, &ObjectKey::new(NODE_LEASE_NAMESPACE, &*self.node)).await?;
        Ok(lease.and_then(|lease| lease.spec?.renew_time))
    }
}

fn remove_daemon(daemon: &Unit) -> Result<(), Error> {
    if daemon.exists() {
        systemctl(&["disable", "--now", SERVICE])?;
    }
    let removed = |path: &Path, outcome: io::Result<()>| match outcome {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(format!("cannot remove {}: {error}", path.display()))
        }
        _ => Ok(()),
    };
    removed(STATE_DIR.as_ref(), fs::remove_dir_all(STATE_DIR))?;
    removed(&daemon.file(), fs::remove_file(daemon.file()))?;
    systemctl(&["daemon-reload"]).map(drop)
}
