//! The agents' DaemonSet.

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, RollingUpdateDaemonSet},
        core::v1::{
            Affinity, Capabilities, Container, HostPathVolumeSource, LocalObjectReference, NodeSelectorRequirement,
            PodSpec, SecurityContext, Volume, VolumeMount,
        },
    },
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, LabelSelectorRequirement, ObjectMeta},
        util::intstr::IntOrString,
    },
};
use serde::Serialize;

use super::object::Ownable;
use crate::{
    install::{AGENT, pod},
    settings::AgentSettings,
    wellknown::wireguard::TUN_DEVICE,
};

const METRICS_PORT: i32 = 10481;
const SYSCTL_MOUNT: &str = "/host/proc-sys-net";
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

pub fn desired(settings: &AgentSettings, image: &str, needs_tun: bool) -> DaemonSet {
    let directory = Some("DirectoryOrCreate");
    // Each entry is a volume's name, its path on the host, its path in the pod and its hostPath type.
    let (volumes, mounts) = [
        ("state", "/var/lib/moorline/agent", "/var/lib/moorline/agent", directory),
        ("cni-conf", &settings.cni_conf_dir, "/etc/cni/net.d", directory),
        ("cni-bin", &settings.cni_bin_dir, "/opt/cni/bin", directory),
        ("subnet-file", "/run/flannel", "/run/flannel", directory),
        ("xtables-lock", "/run/xtables.lock", "/run/xtables.lock", Some("FileOrCreate")),
        // A container's own /proc/sys is read-only unless it is privileged.
        ("sysctls", "/proc/sys/net", SYSCTL_MOUNT, None),
    ]
    .into_iter()
    .chain(needs_tun.then_some(("tun", TUN_DEVICE, TUN_DEVICE, Some("CharDevice"))))
    .map(|(name, on_host, in_pod, type_)| {
        let host_path = Some(HostPathVolumeSource { path: on_host.into(), type_: type_.map(String::from) });
        let mount = VolumeMount { name: name.into(), mount_path: in_pod.into(), ..VolumeMount::default() };
        (Volume { name: name.into(), host_path, ..Volume::default() }, mount)
    })
    .unzip();
    let base = pod::container("agent", image, METRICS_PORT, &[&format!("--sysctl-dir={SYSCTL_MOUNT}")]);
    let capabilities =
        Capabilities { add: Some(vec!["NET_ADMIN".into(), "NET_RAW".into()]), drop: Some(vec!["ALL".into()]) };
    let container = Container {
        resources: Some(settings.resources.clone()),
        volume_mounts: Some(mounts),
        security_context: Some(SecurityContext {
            run_as_user: Some(0),
            capabilities: Some(capabilities),
            ..pod::restricted_security_context()
        }),
        ..base
    };
    let pull_secrets = settings.image_pull_secrets.iter().cloned().map(|name| LocalObjectReference { name });
    let spec = PodSpec {
        service_account_name: Some(AGENT.into()),
        host_network: Some(true),
        priority_class_name: Some("system-node-critical".into()),
        affinity: node_affinity(&settings.node_selector),
        tolerations: Some(settings.tolerations.clone()),
        image_pull_secrets: Some(pull_secrets.collect()),
        volumes: Some(volumes),
        ..pod::spec(container)
    };
    // Replacing an agent breaks no connection, and offline nodes count as unavailable, so a low limit would stall a
    // rollout.
    let rolling = RollingUpdateDaemonSet { max_unavailable: Some(IntOrString::String("25%".into())), max_surge: None };
    DaemonSet {
        metadata: ObjectMeta { labels: Some(pod::labels("agent")), ..ObjectMeta::default() },
        spec: Some(DaemonSetSpec {
            selector: pod::selector("agent"),
            template: pod::template("agent", spec),
            update_strategy: Some(DaemonSetUpdateStrategy {
                rolling_update: Some(rolling),
                type_: Some("RollingUpdate".into()),
            }),
            ..DaemonSetSpec::default()
        }),
        status: None,
    }
}

/// A pod's `nodeSelector` takes no expressions, so the label selector becomes a node affinity.
fn node_affinity(selector: &LabelSelector) -> Option<Affinity> {
    let mut requirements = Vec::new();
    for (key, value) in selector.match_labels.clone().unwrap_or_default() {
        requirements.push(NodeSelectorRequirement { key, operator: "In".into(), values: Some(vec![value]) });
    }
    for LabelSelectorRequirement { key, operator, values } in selector.match_expressions.clone().unwrap_or_default() {
        requirements.push(NodeSelectorRequirement { key, operator, values });
    }
    if requirements.is_empty() {
        return None;
    }
    Some(Affinity { node_affinity: Some(pod::required_node_affinity(requirements)), ..Affinity::default() })
}

impl Ownable for DaemonSet {
    fn enforced_fields(&self) -> impl Serialize {
        &self.spec
    }

    fn revert_to(&mut self, desired: &Self) {
        let old = std::mem::replace(&mut self.spec, desired.spec.clone());
        // `kubectl rollout restart` sets this annotation, and reverting it would undo the restart.
        let restarted = old.and_then(|spec| spec.template.metadata?.annotations?.remove_entry(RESTARTED_AT));
        if let (Some(restarted), Some(spec)) = (restarted, &mut self.spec) {
            spec.template.metadata.get_or_insert_default().annotations = Some([restarted].into());
        }
    }
}
