//! What Moorline's pods have in common.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{
        Capabilities, Container, ContainerPort, EnvVar, EnvVarSource, HTTPGetAction, NodeAffinity, NodeSelector,
        NodeSelectorRequirement, NodeSelectorTerm, ObjectFieldSelector, Pod, PodSpec, PodTemplateSpec, Probe,
        SeccompProfile, SecurityContext,
    },
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};

const APP: (&str, &str) = ("app.kubernetes.io/name", "moorline");
const COMPONENT: &str = "app.kubernetes.io/component";

/// These labels can never change, because the selector of a Deployment or DaemonSet is immutable.
pub fn labels(component: &str) -> BTreeMap<String, String> {
    [APP, (COMPONENT, component)].map(|(key, value)| (key.into(), value.into())).into()
}

pub fn app_label() -> BTreeMap<String, String> {
    [(APP.0.into(), APP.1.into())].into()
}

pub fn selector(component: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(labels(component)), match_expressions: None }
}

pub fn selector_text(component: &str) -> String {
    format!("{}={},{COMPONENT}={component}", APP.0, APP.1)
}

pub fn template(component: &str, spec: PodSpec) -> PodTemplateSpec {
    PodTemplateSpec {
        metadata: Some(ObjectMeta { labels: Some(labels(component)), ..ObjectMeta::default() }),
        spec: Some(spec),
    }
}

pub fn spec(container: Container) -> PodSpec {
    PodSpec {
        containers: vec![container],
        node_selector: Some([("kubernetes.io/os".into(), "linux".into())].into()),
        ..PodSpec::default()
    }
}

pub fn port(name: &str, protocol: &str, number: i32) -> ContainerPort {
    ContainerPort {
        name: Some(name.into()),
        protocol: Some(protocol.into()),
        container_port: number,
        ..ContainerPort::default()
    }
}

/// An environment variable with the value of one of the pod's own fields.
pub fn field_variable((name, path): (&str, &str)) -> EnvVar {
    let field_ref = Some(ObjectFieldSelector { field_path: path.into(), api_version: None });
    EnvVar { name: name.into(), value: None, value_from: Some(EnvVarSource { field_ref, ..EnvVarSource::default() }) }
}

/// A container that runs `moorline <command>`, with probes on its metrics port.
pub fn container(command: &str, image: &str, metrics_port: i32, flags: &[&str]) -> Container {
    let probe = |path: &str, period_seconds| Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String("metrics".into()),
            ..HTTPGetAction::default()
        }),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(5),
        ..Probe::default()
    };
    let listen = format!("--metrics-listen=:{metrics_port}");
    let environment =
        [("POD_NAME", "metadata.name"), ("POD_NAMESPACE", "metadata.namespace"), ("NODE_NAME", "spec.nodeName")];
    Container {
        name: command.into(),
        image: Some(image.into()),
        image_pull_policy: Some("IfNotPresent".into()),
        args: Some(
            [command, "--namespace=$(POD_NAMESPACE)", &listen].iter().chain(flags).map(|word| (*word).into()).collect(),
        ),
        env: Some(environment.map(field_variable).into()),
        ports: Some(vec![port("metrics", "TCP", metrics_port)]),
        liveness_probe: Some(probe("/healthz", 20)),
        readiness_probe: Some(probe("/readyz", 5)),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    }
}

/// Meets the `restricted` Pod Security Standard, once `runAsNonRoot` is added.
pub fn restricted_security_context() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { add: None, drop: Some(vec!["ALL".into()]) }),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
        ..SecurityContext::default()
    }
}

pub fn required_node_affinity(requirements: Vec<NodeSelectorRequirement>) -> NodeAffinity {
    let node_selector_terms = vec![NodeSelectorTerm { match_expressions: Some(requirements), match_fields: None }];
    NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(NodeSelector { node_selector_terms }),
        ..NodeAffinity::default()
    }
}

/// Why a pod cannot be scheduled or its container cannot run, if Kubernetes says so in its status.
pub fn why_not_running(pod: &Pod) -> Option<String> {
    let (name, status) = (pod.metadata.name.as_ref()?, pod.status.as_ref()?);
    let mut conditions = status.conditions.iter().flatten();
    if let Some(refusal) = conditions.find(|found| found.type_ == "PodScheduled" && found.status == "False") {
        return Some(format!("The pod {name} cannot be scheduled: {}", refusal.message.as_ref()?));
    }
    status.container_statuses.iter().flatten().find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref()?;
        let last_words = container.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.message.as_ref());
        let cause = last_words.or(waiting.message.as_ref())?.trim().lines().last()?;
        Some(format!("The pod {name} is in {}: {cause}", waiting.reason.as_ref()?))
    })
}
