//! `moorline edge check`: whether this node would start its pods after a reboot while offline.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{
    daemon_status, daemon_unit,
    kubelet::{self, Kubelet},
};
use crate::{
    edge::{containerd::Containerd, node::api::status::DaemonStatus},
    util::{
        error::Error,
        finding::{Finding, Findings, Level},
    },
};

const DAY: i64 = 86_400;
const RUN_ENABLE: &str = "Run `moorline edge enable`.";

/// Its JSON form is an interface for scripts: fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub would_survive: bool,
    /// A subject is `daemon`, `copy`, `kubelet`, `certificate`, `services`, `network`, `images`, or a pod's key.
    pub findings: Vec<Finding>,
}

struct Observed {
    daemon_starts_at_boot: bool,
    daemon: Result<DaemonStatus, String>,
    kubelet: Result<KubeletFacts, String>,
    /// The images that the runtime has.
    images: Result<BTreeSet<String>, String>,
    /// In Unix seconds.
    now: i64,
}

struct KubeletFacts {
    starts_at_boot: bool,
    uses_local_api: bool,
    /// A kubelet that rotates its certificate stops presenting it when it expires.
    needs_valid_certificate: bool,
    cluster_dns: Option<String>,
}

pub async fn run(kubelet_unit: Option<&str>) -> Result<Report, Error> {
    let (kubelet, daemon) = (Kubelet::of(kubelet::find_unit(kubelet_unit)?), daemon_unit()?);
    let images = match kubelet.as_ref().ok().and_then(Kubelet::containerd_socket) {
        Some(socket) => Containerd::at(&socket).present().map_err(|error| error.to_string()),
        None => Err("the runtime is not known to be containerd".into()),
    };
    let facts = |kubelet: Kubelet| KubeletFacts {
        starts_at_boot: kubelet.unit.is_enabled(),
        uses_local_api: kubelet.uses_local_api(),
        needs_valid_certificate: kubelet.rotates_certificates(),
        cluster_dns: kubelet.cluster_dns(),
    };
    let findings = judge(&Observed {
        // The kubelet's drop-in starts the daemon too.
        daemon_starts_at_boot: daemon.is_enabled()
            || kubelet.as_ref().is_ok_and(|kubelet| daemon.exists() && kubelet.unit.drop_in(kubelet::DROP_IN).exists()),
        daemon: daemon_status().await.map_err(|error| error.to_string()),
        kubelet: kubelet.map(facts).map_err(|error| error.to_string()),
        images,
        now: Timestamp::now().as_second(),
    });
    Ok(Report { would_survive: findings.iter().all(|finding| finding.level != Level::Failure), findings })
}

fn judge(observed: &Observed) -> Vec<Finding> {
    let mut findings = Findings::default();
    match &observed.daemon {
        _ if !observed.daemon_starts_at_boot => {
            findings.add(Level::Failure, "daemon", format!("The daemon is not started at boot. {RUN_ENABLE}"));
        }
        Err(error) => findings.add(Level::Failure, "daemon", format!("The copy cannot be checked: {error}.")),
        Ok(_) => findings.add(Level::Ok, "daemon", "The daemon runs, and is started at boot."),
    }
    let (level, message) = match &observed.kubelet {
        Err(error) => (Level::Failure, format!("The kubelet cannot be checked: {error}.")),
        Ok(kubelet) if !kubelet.uses_local_api => {
            (Level::Failure, format!("The kubelet needs the API server. {RUN_ENABLE}"))
        }
        Ok(kubelet) if !kubelet.starts_at_boot => {
            (Level::Failure, "The kubelet is not started at boot. Enable its unit.".into())
        }
        Ok(_) => (Level::Ok, "The kubelet reads from the local API.".into()),
    };
    findings.add(level, "kubelet", message);
    if let Ok(daemon) = &observed.daemon {
        judge_copy(&mut findings, daemon);
        judge_certificate(&mut findings, daemon, observed);
        if daemon.has_copy {
            judge_add_ons(&mut findings, daemon);
            if let (Some(local), Ok(kubelet)) = (&daemon.edge_dns, &observed.kubelet)
                && kubelet.cluster_dns.as_ref() != Some(local)
            {
                let message =
                    format!("The kubelet does not give pods the node's own DNS server, {local}. {RUN_ENABLE}");
                findings.add(Level::Failure, "services", message);
            }
            judge_pods(&mut findings, daemon, &observed.images);
        }
    }
    findings.0
}

fn judge_copy(findings: &mut Findings, daemon: &DaemonStatus) {
    let cause = daemon.cause.as_deref().unwrap_or("the daemon is connecting to the hub");
    match (daemon.has_copy, daemon.is_in_sync) {
        (false, _) => findings.add(Level::Failure, "copy", format!("The node has no copy: {cause}.")),
        (true, false) => findings.add(Level::Warning, "copy", format!("The copy may be out of date: {cause}.")),
        (true, true) => findings.add(Level::Ok, "copy", "The copy is current."),
    }
    daemon.problems.iter().for_each(|problem| findings.add(Level::Warning, "daemon", problem));
}

fn judge_certificate(findings: &mut Findings, daemon: &DaemonStatus, observed: &Observed) {
    let Some(left) = daemon.certificate_expiry.map(|expiry| expiry - observed.now) else { return };
    let is_needed = observed.kubelet.as_ref().is_ok_and(|kubelet| kubelet.needs_valid_certificate);
    let days = left / DAY;
    let (level, message) = match (left < 0, is_needed) {
        (true, true) => (Level::Failure, format!("The certificate has expired, and the kubelet starts no pod without it. {RUN_ENABLE}")),
        (true, false) => (Level::Warning, "The certificate has expired. Pods start, but the node cannot reconnect until you run `moorline edge renew`.".into()),
        (false, true) => (Level::Warning, format!("The kubelet would start no pod once its certificate expires, in {days} days. {RUN_ENABLE}")),
        (false, false) => (Level::Ok, format!("The certificate is valid for {days} more days, and pods start without it.")),
    };
    findings.add(level, "certificate", message);
}

fn judge_add_ons(findings: &mut Findings, daemon: &DaemonStatus) {
    for (program, loss) in [("kube-proxy", "no Service would answer"), ("coredns", "no name would resolve")] {
        if daemon.pods.iter().any(|pod| pod.is_reader && pod.images.iter().any(|image| image.contains(program))) {
            findings.add(Level::Ok, "services", format!("The node's {program} reads from the local API."));
        } else {
            let message = format!(
                "No {program} on this node reads from the local API, so {loss}. Run `moorline install --edge` or \
                 apply config/edge, and label the node."
            );
            findings.add(Level::Failure, "services", message);
        }
    }
    if !daemon.has_agent && daemon.pods.iter().any(|pod| !pod.is_host_network) {
        let message = "The pod network is not Moorline's. Most other plugins do not start without the API server.";
        findings.add(Level::Warning, "network", message);
    }
}

fn judge_pods(findings: &mut Findings, daemon: &DaemonStatus, images: &Result<BTreeSet<String>, String>) {
    if let Err(error) = images {
        findings.add(Level::Warning, "images", format!("The images were not checked: {error}."));
    }
    let mut starting = 0;
    for pod in &daemon.pods {
        let missing = images.iter().flat_map(|present| pod.images.difference(present));
        let missing = missing.map(|image| format!("the node lacks its image {image}"));
        let obstacles: Vec<String> = pod.obstacles.iter().cloned().chain(missing).collect();
        if obstacles.is_empty() {
            starting += 1;
        } else {
            findings.add(
                Level::Failure,
                &pod.name,
                format!("The pod {} would not start: {}.", pod.name, obstacles.join("; ")),
            );
        }
    }
    findings.add(
        Level::Ok,
        "copy",
        format!("{starting} of {} pods have all that they need to start.", daemon.pods.len()),
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::edge::node::api::status::PodStatus;

    fn healthy() -> Observed {
        let pod = |name: &str| PodStatus {
            name: name.into(),
            images: [name.into()].into(),
            is_reader: true,
            ..PodStatus::default()
        };
        let daemon = DaemonStatus {
            has_copy: true,
            is_in_sync: true,
            has_agent: true,
            certificate_expiry: Some(DAY),
            pods: vec![pod("kube-proxy"), pod("coredns")],
            ..DaemonStatus::default()
        };
        Observed {
            daemon_starts_at_boot: true,
            daemon: Ok(daemon),
            kubelet: Ok(KubeletFacts {
                starts_at_boot: true,
                uses_local_api: true,
                needs_valid_certificate: false,
                cluster_dns: None,
            }),
            images: Ok(["kube-proxy".into(), "coredns".into()].into()),
            now: 0,
        }
    }

    #[test]
    fn each_weakness_is_named_at_its_level() {
        type Weaken = fn(&mut Observed);
        let cases: [(Weaken, &str); 10] = [
            (|node| node.daemon.as_mut().unwrap().edge_dns = Some("10.96.0.11".into()), "Failure services"),
            (|_| {}, ""),
            (|node| node.daemon_starts_at_boot = false, "Failure daemon"),
            (|node| node.daemon.as_mut().unwrap().has_copy = false, "Failure copy"),
            (|node| node.daemon.as_mut().unwrap().pods.truncate(1), "Failure services"),
            (|node| node.kubelet.as_mut().unwrap().starts_at_boot = false, "Failure kubelet"),
            (|node| node.images = Err("no ctr".into()), "Warning images"),
            (|node| _ = node.images.as_mut().unwrap().pop_first(), "Failure coredns"),
            (|node| node.now = 2 * DAY, "Warning certificate"),
            (
                |node| (node.now, node.kubelet.as_mut().unwrap().needs_valid_certificate) = (2 * DAY, true),
                "Failure certificate",
            ),
        ];
        for (weaken, expected) in cases {
            let mut observed = healthy();
            weaken(&mut observed);
            let findings = judge(&observed).into_iter().filter(|finding| finding.level != Level::Ok);
            assert_eq!(
                findings.map(|finding| format!("{:?} {}", finding.level, finding.subject)).collect::<String>(),
                expected
            );
        }
    }
}
