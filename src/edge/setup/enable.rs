//! `moorline edge enable`: starts the daemon as a service, waits for the copy, and switches the kubelet over.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::Service;

use super::{
    Common, EDGE_LABEL, STATE_DIR,
    change::{File, ServiceChange, all_or_nothing},
    daemon_status, daemon_unit,
    kubelet::{self, DROP_IN, Kubelet},
    node_name,
    systemd::{Flags, Unit, quoted},
    upstream_kubeconfig,
};
use crate::{
    edge::{certificate, containerd::Containerd, credential::Credential},
    k8s::{cluster::Cluster, key::ObjectKey, kind::SERVICE},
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
    let cluster_dns = match cluster_dns {
        Some(given) => Some(given),
        None => find_cluster_dns(common, &credential, &kubelet).await?,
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

    let outcome = all_or_nothing(common, async |applied| {
        // A daemon that was started by hand from an older binary lacks the files that the kubelet is about to need.
        let is_outdated = daemon_status().await.is_err();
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
    outcome.await.inspect_err(|_| {
        // The copy holds Secrets.
        if !had_state && !common.dry_run {
            let _ = fs::remove_dir_all(STATE_DIR);
        }
    })?;
    (common.say)(if common.dry_run {
        "Nothing was changed."
    } else {
        "Done. Running pods get the node's own DNS server when they are next created. To see whether the node would \
         survive a reboot while offline, run `moorline edge check`."
    });
    Ok(())
}

/// `None` leaves the kubelet's setting as it is.
async fn find_cluster_dns(
    common: &Common,
    credential: &Credential,
    kubelet: &Kubelet,
) -> Result<Option<IpAddr>, Error> {
    let cluster = Cluster::new(credential.config.clone(), "")?.retrying();
    match cluster.get::<Service>(&SERVICE, &ObjectKey::new("kube-system", "edge-dns")).await {
        Ok(Some(service)) => Ok(service.spec.and_then(|spec| spec.cluster_ip?.parse().ok())),
        Ok(None) => {
            (common.say)(
                "Warning: there is no Service kube-system/edge-dns, so pods keep a DNS server that they cannot reach \
                 offline. Apply config/edge, and run this command again.",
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
