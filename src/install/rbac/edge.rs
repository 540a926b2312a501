//! The permissions of the edge component, and those of edge nodes.

use super::{Grant, Grantee, READ, named_rule, rule};
use crate::{
    k8s::kind::GROUP,
    wellknown::{
        NODE_LEASE_NAMESPACE,
        hub::{CA_SECRET, TRUST_CONFIG_MAP},
    },
};

pub fn grants() -> Vec<Grant> {
    let copied_to_nodes = [
        "configmaps",
        "namespaces",
        "nodes",
        "persistentvolumeclaims",
        "persistentvolumes",
        "pods",
        "secrets",
        "serviceaccounts",
        "services",
    ];
    vec![
        Grant {
            name: "moorline-edge",
            to: Grantee::Operator,
            namespace: None,
            cluster_wide: vec![
                rule(GROUP, &["edgesyncs"], &["get", "list", "watch", "patch"]),
                rule(GROUP, &["edgesyncs/status"], &["update"]),
                rule("", &copied_to_nodes, &["list", "watch"]),
                rule("", &["nodes/status", "pods"], &["patch"]),
                rule("certificates.k8s.io", &["clustertrustbundles"], &["list", "watch"]),
                rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]),
                rule("networking.k8s.io", &["servicecidrs"], &["list", "watch"]),
                rule("node.k8s.io", &["runtimeclasses"], &["list", "watch"]),
                rule("resource.k8s.io", &["resourceclaims"], &["list", "watch"]),
                rule("storage.k8s.io", &["csidrivers", "csinodes", "volumeattachments"], &["list", "watch"]),
                rule(
                    "rbac.authorization.k8s.io",
                    &["clusterrolebindings", "clusterroles", "rolebindings", "roles"],
                    &["list", "watch"],
                ),
                rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
                rule("authentication.k8s.io", &["tokenreviews"], &["create"]),
            ],
            namespaced: vec![
                rule("", &["configmaps", "secrets"], &["create"]),
                named_rule("", "configmaps", &[TRUST_CONFIG_MAP], &["update"]),
                named_rule("", "secrets", &[CA_SECRET], &["get", "patch"]),
            ],
        },
        Grant {
            name: "moorline-edge-node",
            to: Grantee::Nodes,
            namespace: None,
            cluster_wide: vec![],
            namespaced: vec![named_rule("", "configmaps", &[TRUST_CONFIG_MAP], READ)],
        },
        Grant {
            name: "moorline-edge-leases",
            to: Grantee::Operator,
            namespace: Some(NODE_LEASE_NAMESPACE),
            cluster_wide: vec![],
            namespaced: vec![rule("coordination.k8s.io", &["leases"], &["patch"])],
        },
    ]
}
