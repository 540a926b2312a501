//! `moorline edge disable`: switches the kubelet back to the API server, and then removes the daemon and its copy.

use std::{collections::BTreeSet, fs, io, path::Path};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};

use super::{
    Common, EDGE_LABEL, SERVICE, STATE_DIR,
    change::{File, ServiceChange, all_or_nothing},
    daemon_unit,
    kubelet::{self, DROP_IN, Kubelet},
    node_name,
    systemd::{Unit, systemctl},
    upstream_kubeconfig,
};
use crate::{
    controller::conditions::EDGE_PROBLEM,
    edge::{containerd::Containerd, credential::Credential, node::NODE_LEASE_NAMESPACE},
    k8s::{
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::LEASE,
        patch::{NodeConditionChange, PatchMetadata, patch_node_status},
    },
    util::error::Error,
    wellknown::site,
};

pub async fn run(common: &Common, force: bool) -> Result<(), Error> {
    let (unit, daemon) = (kubelet::find_unit(common.kubelet_unit.as_deref())?, daemon_unit()?);
    let (drop_in, flags) = (unit.drop_in(DROP_IN), daemon.command_line());
    if !drop_in.exists() && !daemon.exists() && !Path::new(STATE_DIR).exists() {
        (common.say)("This is no edge node. Nothing was changed.");
        return Ok(());
    }
    let name = unit.name.clone();
    let running = Kubelet::of(Unit::show(&name)?).ok();
    let kubeconfig = upstream_kubeconfig(common.kubeconfig.as_deref(), running.as_ref(), &flags)?;
    let credential = Credential::load(Some(&kubeconfig)).await?;
    let (node, cluster) = (node_name(&credential, running.as_ref())?, Cluster::new(credential.config, "")?.retrying());
    if !force && let Err(error) = last_heartbeat(&cluster, &node).await {
        return Err(format!(
            "the kubelet could start no pod without its copy, because {error}. To go on anyway, pass --force"
        )
        .into());
    }

    let is_switched = running.as_ref().is_some_and(Kubelet::uses_local_api);
    let change = ServiceChange::new(unit, vec![File::text(drop_in, None)]).restarting_if(is_switched);
    all_or_nothing(common, async |applied| {
        applied.apply(change, common)?;
        if common.dry_run {
            return Ok(());
        }
        let before = if force { None } else { last_heartbeat(&cluster, &node).await? };
        let is_back = async || {
            if Kubelet::of(Unit::show(&name)?)?.uses_local_api() {
                return Err(
                    format!("another file points the kubelet at the local API; see `systemctl cat {name}`").into()
                );
            }
            if !force && last_heartbeat(&cluster, &node).await? == before {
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
    if !force && let Err(error) = withdraw_report(&cluster, &node).await {
        (common.say)(&format!("Warning: the Node keeps the annotation {}: {error}", site::ANNOTATION));
    }
    (common.say)(&format!(
        "Done. Now run `kubectl label node {node} {EDGE_LABEL}-`, which brings the cluster's own kube-proxy back. Then \
         recreate the node's pods, so that they use the cluster's DNS server again."
    ));
    Ok(())
}

async fn last_heartbeat(cluster: &Cluster, node: &str) -> Result<Option<MicroTime>, ApiError> {
    let lease = cluster.get::<Lease>(&LEASE, &ObjectKey::new(NODE_LEASE_NAMESPACE, node)).await?;
    Ok(lease.and_then(|lease| lease.spec?.renew_time))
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

/// The node's neighbours would otherwise take its silence for its death.
async fn withdraw_report(cluster: &Cluster, node: &str) -> Result<String, ApiError> {
    let metadata = PatchMetadata { annotations: [(site::ANNOTATION, None)].into(), ..PatchMetadata::default() };
    let removal = NodeConditionChange::remove(EDGE_PROBLEM);
    cluster.call(patch_node_status(&ObjectKey::global(node), metadata, Some(&removal))?).await
}
