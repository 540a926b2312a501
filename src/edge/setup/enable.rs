//! `moorline edge enable`: starts the daemon as a service, waits for the copy, and switches the kubelet over.

use std::{
    fs,
    net::IpAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;
use serde_json::Value;

use super::{
    Common, EDGE_LABEL, STATE_DIR,
    change::{File, ServiceChange, all_or_nothing},
    daemon_status, daemon_unit,
    kubelet::{self, DROP_IN, Kubelet},
    node_name,
    systemd::{Flags, Unit, quoted},
    upstream_kubeconfig, withdraw_report,
};
use crate::{
    edge::{
        certificate,
        containerd::Containerd,
        credential::Credential,
        node::api::status::{edge_dns_service, is_reader},
        object::{elements, text},
    },
    k8s::{
        cluster::Cluster,
        key::ObjectKey,
        kind::{POD, SERVICE},
        request::ApiRequest,
    },
    settings::HubUrl,
    util::{error::Error, files::folder_of},
};

const BINARY: &str = "/usr/local/bin/moorline";
const SHIPPED_UNIT: &str = include_str!("../../../config/edge/moorline-edge.service");

pub async fn run(common: &Common, hubs: &[HubUrl], cluster_dns: Option<IpAddr>) -> Result<(), Error> {
    let (kubelet, daemon) = (Kubelet::of(kubelet::find_unit(common.kubelet_unit.as_deref())?)?, daemon_unit()?);
    let kubeconfig = upstream_kubeconfig(common.kubeconfig.as_deref(), Some(&kubelet), &daemon.command_line())?;
    let credential = Credential::load(Some(&kubeconfig)).await?;
    let node = node_name(&credential, Some(&kubelet))?;
    (common.say)(&format!(
        "The node is {node}, its kubelet is {}, and its kubeconfig is {}.",
        kubelet.unit.name,
        kubeconfig.display()
    ));
    let cluster = Cluster::new(credential.config.clone(), "")?.retrying();
    let cluster_dns = match cluster_dns {
        Some(given) => Some(given),
        None => find_cluster_dns(common, &cluster, &kubelet).await?,
    };
    let unit_file = DaemonSettings::find(common, &kubelet, &credential, &node, &kubeconfig)?
        .with_hubs(hubs, &daemon.command_line())
        .unit_file();
    let daemon_files = vec![
        File::program(BINARY.into(), fs::read(std::env::current_exe()?)?),
        File::text(daemon.file(), Some(unit_file)),
    ];
    let drop_in = File::text(kubelet.unit.drop_in(DROP_IN), Some(kubelet.drop_in(cluster_dns)));
    let (was_switched, kubelet_unit) = (kubelet.uses_local_api(), kubelet.unit.name.clone());
    let lacks_local_credential = !kubelet.has_local_credential();
    let had_state = Path::new(STATE_DIR).exists();
    let outdated_readers = if had_state { Vec::new() } else { running_readers(&cluster, &node).await? };

    let outcome = all_or_nothing(common, async |applied| {
        // A daemon that was started by hand from an older binary lacks the files that the kubelet is about to need.
        let is_outdated = daemon_status().await.is_err() || runs_replaced_binary(&daemon);
        applied.apply(ServiceChange::new(daemon, daemon_files).enabled_at_boot().restarting_if(is_outdated), common)?;
        if !common.dry_run {
            common.wait_for("the node's copy", async || has_usable_copy(&node, was_switched).await).await?;
        }
        applied.apply(ServiceChange::new(kubelet.unit, vec![drop_in]).restarting_if(lacks_local_credential), common)?;
        if common.dry_run {
            return Ok(());
        }
        let before = daemon_status().await?.kubelet_heartbeats;
        common.wait_for("the kubelet to use the local API", async || is_switched(&kubelet_unit, before).await).await
    });
    if let Err(error) = outcome.await {
        if !had_state && !common.dry_run {
            // The copy holds Secrets.
            let _ = fs::remove_dir_all(STATE_DIR);
        }
        if !common.dry_run {
            // A daemon that is still running, and is new enough, writes its report again.
            let _ = withdraw_report(&cluster, &node).await;
        }
        return Err(error);
    }
    for pod in outdated_readers {
        (common.say)(&format!("Delete the pod {pod}, which holds the credential of an earlier daemon"));
        if !common.dry_run {
            cluster.call(ApiRequest::delete(&POD, &pod, &DeleteParams::default())?).await?;
        }
    }
    (common.say)(if common.dry_run {
        "Nothing was changed."
    } else {
        "Done. Running pods get the node's own DNS server when they are next created. To see whether the node would \
         survive a reboot while offline, run `moorline edge check`."
    });
    Ok(())
}

/// The node's kube-proxy and CoreDNS read their kubeconfig only when they start.
async fn running_readers(cluster: &Cluster, node: &str) -> Result<Vec<ObjectKey>, Error> {
    let selector = format!("spec.nodeName={node},status.phase=Running");
    let query = form_urlencoded::Serializer::new(String::new()).append_pair("fieldSelector", &selector).finish();
    let listed = cluster.get_path(&POD, &format!("{}?{query}", POD.collection_path(None))).await;
    let list: Value = serde_json::from_str(&listed?)?;
    // A pod without an owner would not come back.
    let readers =
        elements(&list["items"]).filter(|pod| is_reader(pod) && pod["metadata"]["ownerReferences"].is_array());
    Ok(readers.map(|pod| ObjectKey::new(text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]))).collect())
}

/// Whether another tool has installed a new binary since the daemon started.
fn runs_replaced_binary(daemon: &Unit) -> bool {
    let inode = |path: &str| fs::metadata(path).ok().map(|file| file.ino());
    daemon.main_process().is_some_and(|process| inode(&format!("/proc/{process}/exe")) != inode(BINARY))
}

/// `None` leaves the kubelet's setting as it is.
async fn find_cluster_dns(common: &Common, cluster: &Cluster, kubelet: &Kubelet) -> Result<Option<IpAddr>, Error> {
    match cluster.get::<Service>(&SERVICE, &edge_dns_service()).await {
        Ok(Some(service)) => Ok(service.spec.and_then(|spec| spec.cluster_ip?.parse().ok())),
        Ok(None) => {
            (common.say)(
                "Warning: there is no Service kube-system/edge-dns, so pods keep a DNS server that they cannot reach \
                 offline. Run `moorline install --edge` or apply config/edge, and run this command again.",
            );
            Ok(None)
        }
        // A node that already runs from its copy can be upgraded offline.
        Err(_) if kubelet.uses_local_api() => Ok(None),
        Err(error) => Err(format!("the node must be online to get its first copy: {error}").into()),
    }
}

struct DaemonSettings {
    flags: Vec<String>,
    /// The folder of the certificate that the daemon renews.
    writable: Option<PathBuf>,
}

impl DaemonSettings {
    fn find(
        common: &Common,
        kubelet: &Kubelet,
        credential: &Credential,
        node: &str,
        kubeconfig: &Path,
    ) -> Result<Self, Error> {
        let mut flags = vec![BINARY.into(), "edge".into(), format!("--kubeconfig={}", kubeconfig.display())];
        let mut writable = None;
        match certificate::file_of(&credential.config) {
            _ if credential.certified_node().is_none() => flags.push(format!("--node-name={node}")),
            Ok(file) => {
                flags.push("--rotate-certificate".into());
                writable = Some(folder_of(&file).into());
            }
            Err(error) if kubelet.rotates_certificates() => {
                return Err(
                    format!("the daemon must take over the rotation of the node's certificate, but {error}").into()
                );
            }
            Err(_) => {
                (common.say)("Warning: the kubelet does not rotate its certificate, and neither will the daemon.")
            }
        }
        match kubelet.containerd_socket().filter(|socket| Containerd::at(socket).present().is_ok()) {
            Some(socket) => flags.push(format!("--pin-images={}", socket.display())),
            None => (common.say)("Warning: without containerd and its program ctr, images cannot be pinned."),
        }
        flags.extend(kubelet.pod_logs_dir().map(|folder| format!("--pod-logs-dir={folder}")));
        flags.extend(common.namespace.as_ref().map(|namespace| format!("--namespace={namespace}")));
        Ok(Self { flags, writable })
    }

    /// What an earlier run was told about the hub stays, unless this run is told something else.
    fn with_hubs(mut self, hubs: &[HubUrl], earlier: &Flags) -> Self {
        let mut urls: Vec<String> = hubs.iter().map(ToString::to_string).collect();
        if urls.is_empty() {
            urls.extend(earlier.all("hub").into_iter().map(String::from));
        }
        self.flags.extend(urls.iter().map(|url| format!("--hub={url}")));
        if !Flags(self.flags.clone()).has("namespace") {
            self.flags.extend(earlier.last("namespace").map(|namespace| format!("--namespace={namespace}")));
        }
        self
    }

    fn unit_file(self) -> String {
        let mut lines = format!("ExecStart={} $MOORLINE_EDGE_FLAGS", Flags(self.flags).exec_start());
        lines.extend(self.writable.map(|folder| format!("\nReadWritePaths={}", quoted(&folder.to_string_lossy()))));
        let replace = |line| if str::starts_with(line, "ExecStart=") { &lines } else { line };
        let body: Vec<&str> = SHIPPED_UNIT.lines().map(replace).collect();
        format!("# Written by `moorline edge enable`, and removed by `moorline edge disable`.\n{}\n", body.join("\n"))
    }
}

/// A kubelet that is new to the local API would stop the pods that an old copy lacks.
async fn has_usable_copy(node: &str, was_switched: bool) -> Result<(), Error> {
    let status = daemon_status().await?;
    match status.cause {
        _ if status.has_copy && (status.is_in_sync || was_switched) => Ok(()),
        _ if status.is_unselected => {
            Err(format!("no EdgeSync selects this node; run `kubectl label node {node} {EDGE_LABEL}=`, and see `kubectl get edgesync`").into())
        }
        cause => Err(cause.unwrap_or("the daemon is connecting to the hub".into()).into()),
    }
}

async fn is_switched(unit: &str, heartbeats_before: u64) -> Result<(), Error> {
    if !Kubelet::of(Unit::show(unit)?)?.has_local_credential() {
        return Err(format!("another file overrides the kubelet's --kubeconfig; see `systemctl cat {unit}`").into());
    }
    if daemon_status().await?.kubelet_heartbeats <= heartbeats_before {
        return Err(format!("the kubelet has not renewed its Lease; see `journalctl -u {unit}`").into());
    }
    Ok(())
}
