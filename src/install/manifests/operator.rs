//! The operator's Deployment, and the objects that go with it.

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment},
        core::v1::{
            Affinity, Container, Namespace, NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm,
            PodAntiAffinity, PodSpec, PreferredSchedulingTerm, ResourceQuota, ResourceQuotaSpec, ResourceRequirements,
            ScopeSelector, ScopedResourceSelectorRequirement, SecurityContext, ServiceAccount, Toleration,
            WeightedPodAffinityTerm,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};

use super::metadata;
use crate::install::{AGENT, NAMESPACE, OPERATOR, pod};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
pub const EDGE: &str = "node-role.kubernetes.io/edge";

pub fn namespace() -> Namespace {
    let mut metadata = metadata(NAMESPACE, None);
    // The agent needs the host's network and directories.
    metadata.labels.get_or_insert_default().insert("pod-security.kubernetes.io/enforce".into(), "privileged".into());
    Namespace { metadata, ..Namespace::default() }
}

pub fn service_accounts() -> [ServiceAccount; 2] {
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

/// GKE admits pods of the system's priority classes only into a namespace that has a quota for them.
pub fn priority_quota() -> ResourceQuota {
    let classes = ScopedResourceSelectorRequirement {
        scope_name: "PriorityClass".into(),
        operator: "In".into(),
        values: Some(vec!["system-cluster-critical".into(), "system-node-critical".into()]),
    };
    let spec = ResourceQuotaSpec {
        hard: Some([("pods".into(), Quantity("1M".into()))].into()),
        scope_selector: Some(ScopeSelector { match_expressions: Some(vec![classes]) }),
        scopes: None,
    };
    ResourceQuota { metadata: metadata("moorline-critical-pods", Some(NAMESPACE)), spec: Some(spec), status: None }
}

/// With `as_pod_network`, Moorline is the cluster's pod network, so the operator must start before there is one.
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
    // The operator prefers control-plane nodes, and must never starve them. This is twice what one namespace
    // at its limits can cost.
    let limits = Some([("memory".into(), Quantity("1Gi".into()))].into());
    let container = Container {
        resources: Some(ResourceRequirements {
            requests: Some(requests.into()),
            limits,
            ..ResourceRequirements::default()
        }),
        // The user ID is set in the image and not here, so that OpenShift can assign another.
        security_context: Some(SecurityContext { run_as_non_root: Some(true), ..pod::restricted_security_context() }),
        ..container
    };
    let mut taints = vec![CONTROL_PLANE];
    if as_pod_network {
        taints.extend(["node.kubernetes.io/not-ready", "node.kubernetes.io/network-unavailable"]);
    }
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
        tolerations: Some(taints.into_iter().map(tolerate).collect()),
        ..pod::spec(container)
    };
    // On the host's network an old replica must stop first, because the new replica needs its ports.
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

/// Never on an edge node; preferably on a control-plane node, and apart from the other replicas.
fn affinity() -> Affinity {
    let label = |key: &str, operator: &str| {
        vec![NodeSelectorRequirement { key: key.into(), operator: operator.into(), values: None }]
    };
    let control_plane =
        NodeSelectorTerm { match_expressions: Some(label(CONTROL_PLANE, "Exists")), match_fields: None };
    let other_replicas = PodAffinityTerm {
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
            ..pod::required_node_affinity(label(EDGE, "DoesNotExist"))
        }),
        pod_anti_affinity: Some(PodAntiAffinity {
            preferred_during_scheduling_ignored_during_execution: Some(vec![WeightedPodAffinityTerm {
                weight: 100,
                pod_affinity_term: other_replicas,
            }]),
            required_during_scheduling_ignored_during_execution: None,
        }),
        pod_affinity: None,
    }
}
