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
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};
use serde::Serialize;

use super::Child;
use crate::{
    install::{AGENT, pod},
    settings::AgentSettings,
};

const METRICS_PORT: i32 = 10481;
const SYSCTL_MOUNT: &str = "/host/proc-sys-net";
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

pub fn wanted(settings: &AgentSettings, image: &str) -> DaemonSet {
    let folder = Some("DirectoryOrCreate");
    let (volumes, mounts) = [
        ("state", "/var/lib/moorline/agent", "/var/lib/moorline/agent", folder),
        ("cni-conf", &settings.cni_conf_dir, "/etc/cni/net.d", folder),
        ("cni-bin", &settings.cni_bin_dir, "/opt/cni/bin", folder),
        ("subnet-file", "/run/flannel", "/run/flannel", folder),
        ("xtables-lock", "/run/xtables.lock", "/run/xtables.lock", Some("FileOrCreate")),
        // A container's own /proc/sys is read-only unless it is privileged.
        ("sysctls", "/proc/sys/net", SYSCTL_MOUNT, None),
    ]
    .into_iter()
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
            ..pod::confined()
        }),
        ..base
    };
    let pull_secrets = settings.image_pull_secrets.iter().cloned().map(|name| LocalObjectReference { name });
    let spec = PodSpec {
        service_account_name: Some(AGENT.into()),
        host_network: Some(true),
        priority_class_name: Some("system-node-critical".into()),
        affinity: on_nodes(&settings.node_selector),
        tolerations: Some(settings.tolerations.clone()),
        image_pull_secrets: Some(pull_secrets.collect()),
        volumes: Some(volumes),
        ..pod::spec(container)
    };
    // A stopped agent drops no packet, and nodes that are offline must not use up the allowance.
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

fn on_nodes(selector: &LabelSelector) -> Option<Affinity> {
    let labels = selector.match_labels.iter().flatten().map(|(key, value)| (key, "In", Some(vec![value.clone()])));
    let expressions =
        selector.match_expressions.iter().flatten().map(|each| (&each.key, &*each.operator, each.values.clone()));
    let requirement = |(key, operator, values): (&String, &str, _)| NodeSelectorRequirement {
        key: key.clone(),
        operator: operator.into(),
        values,
    };
    let requirements: Vec<_> = labels.chain(expressions).map(requirement).collect();
    (!requirements.is_empty())
        .then(|| Affinity { node_affinity: Some(pod::requiring(requirements)), ..Affinity::default() })
}

impl Child for DaemonSet {
    fn guarded(&self) -> impl Serialize {
        &self.spec
    }

    fn restore(&mut self, wanted: &Self) {
        let old = std::mem::replace(&mut self.spec, wanted.spec.clone());
        // `kubectl rollout restart` works by this annotation.
        let restarted = old.and_then(|spec| spec.template.metadata?.annotations?.remove_entry(RESTARTED_AT));
        if let Some((restarted, spec)) = restarted.zip(self.spec.as_mut()) {
            spec.template.metadata.get_or_insert_default().annotations = Some([restarted].into());
        }
    }
}
