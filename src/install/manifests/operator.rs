//! The operator's Deployment, and the objects that go with it.

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment},
        core::v1::{
            Affinity, Container, Namespace, NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm,
            PodAntiAffinity, PodSpec, PreferredSchedulingTerm, ResourceRequirements, SecurityContext, ServiceAccount,
            Toleration, WeightedPodAffinityTerm,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};

use super::metadata;
use crate::install::{AGENT, NAMESPACE, OPERATOR, pod};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const EDGE: &str = "node-role.kubernetes.io/edge";

pub fn namespace() -> Namespace {
    let mut metadata = metadata(NAMESPACE, None);
    // The agent needs the host's network and folders.
    metadata.labels.get_or_insert_default().insert("pod-security.kubernetes.io/enforce".into(), "privileged".into());
    Namespace { metadata, ..Namespace::default() }
}

pub fn accounts() -> [ServiceAccount; 2] {
    [OPERATOR, AGENT]
        .map(|name| ServiceAccount { metadata: metadata(name, Some(NAMESPACE)), ..ServiceAccount::default() })
}

pub fn disruption_budget(namespace: Option<&str>) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        selector: Some(pod::selector("operator")),
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        min_available: None,
    };
    PodDisruptionBudget { metadata: metadata(OPERATOR, namespace), spec: Some(spec), status: None }
}

/// As the cluster's pod network, it must start on a node that has none yet.
pub fn deployment(image: &str, as_pod_network: bool) -> Deployment {
    let mut container =
        pod::container("operator", image, 10480, if as_pod_network { &["--agent-enabled"] } else { &[] });
    let ports = [("dns", "UDP", 10453), ("dns-tcp", "TCP", 10453), ("hub", "TCP", crate::wellknown::hub::PORT.into())];
    container
        .ports
        .get_or_insert_default()
        .extend(ports.map(|(name, protocol, number)| pod::port(name, protocol, number)));
    let requests =
        [("cpu", "50m"), ("memory", "64Mi")].map(|(resource, amount)| (resource.into(), Quantity(amount.into())));
    // Twice what the busiest namespace can cost. The operator prefers control-plane nodes, which it must never starve.
    let limits = Some([("memory".into(), Quantity("1Gi".into()))].into());
    let container = Container {
        resources: Some(ResourceRequirements {
            requests: Some(requests.into()),
            limits,
            ..ResourceRequirements::default()
        }),
        // The image names the user, so that OpenShift may choose another.
        security_context: Some(SecurityContext { run_as_non_root: Some(true), ..pod::confined() }),
        ..container
    };
    let before_the_network = ["node.kubernetes.io/not-ready", "node.kubernetes.io/network-unavailable"];
    let taints = [CONTROL_PLANE].into_iter().chain(before_the_network.into_iter().filter(|_| as_pod_network));
    let tolerate = |key: &str| Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        effect: Some("NoSchedule".into()),
        ..Toleration::default()
    };
    let spec = PodSpec {
        service_account_name: Some(OPERATOR.into()),
        host_network: as_pod_network.then_some(true),
        priority_class_name: Some("system-cluster-critical".into()),
        affinity: Some(affinity()),
        tolerations: Some(taints.map(tolerate).collect()),
        ..pod::spec(container)
    };
    // On the host's network a new replica needs the ports of an old one.
    let (surge, unavailable) = if as_pod_network { (0, 1) } else { (1, 0) };
    let rolling = RollingUpdateDeployment {
        max_surge: Some(IntOrString::Int(surge)),
        max_unavailable: Some(IntOrString::Int(unavailable)),
    };
    Deployment {
        metadata: metadata(OPERATOR, Some(NAMESPACE)),
        spec: Some(DeploymentSpec {
            replicas: Some(2),
            selector: pod::selector("operator"),
            strategy: Some(DeploymentStrategy { type_: Some("RollingUpdate".into()), rolling_update: Some(rolling) }),
            template: pod::template("operator", spec),
            ..DeploymentSpec::default()
        }),
        status: None,
    }
}

fn affinity() -> Affinity {
    let label = |key: &str, operator: &str| {
        vec![NodeSelectorRequirement { key: key.into(), operator: operator.into(), values: None }]
    };
    let control_plane =
        NodeSelectorTerm { match_expressions: Some(label(CONTROL_PLANE, "Exists")), match_fields: None };
    let apart = PodAffinityTerm {
        label_selector: Some(pod::selector("operator")),
        topology_key: "kubernetes.io/hostname".into(),
        ..PodAffinityTerm::default()
    };
    Affinity {
        node_affinity: Some(NodeAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(vec![PreferredSchedulingTerm {
                weight: 50,
                preference: control_plane,
            }]),
            ..pod::requiring(label(EDGE, "DoesNotExist"))
        }),
        pod_anti_affinity: Some(PodAntiAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(vec![WeightedPodAffinityTerm {
                weight: 100,
                pod_affinity_term: apart,
            }]),
            required_during_scheduling_ignored_during_execution: None,
        }),
        pod_affinity: None,
    }
}
