use super::{Grant, Grantee, READ, named_rule, rule};
use crate::{
    install::{AGENT, DNS_SERVICE, HUB_SERVICE},
    runtime::{election::LEASE_NAME, kind::GROUP},
};

/// A child is made by server-side apply, for which even `create` can be held to a name.
const KEEP: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];

pub fn grants() -> Vec<Grant> {
    vec![Grant {
        name: "moorline-operator",
        to: Grantee::Operator,
        cluster_wide: vec![
            rule(GROUP, &["moorlineconfigs"], &["get", "list", "watch", "create"]),
            rule(GROUP, &["moorlineconfigs/status"], &["update"]),
            named_rule("", "namespaces", &["kube-system"], READ),
            rule("events.k8s.io", &["events"], &["create"]),
        ],
        in_own_namespace: vec![
            rule("coordination.k8s.io", &["leases"], &["create"]),
            named_rule("coordination.k8s.io", "leases", &[LEASE_NAME], &["get", "update"]),
            named_rule("", "services", &[DNS_SERVICE, HUB_SERVICE], KEEP),
        ],
    }]
}

/// What the operator needs to run the agents.
pub fn for_running_agents() -> Grant {
    let admission = |resource| named_rule("admissionregistration.k8s.io", resource, &[AGENT], KEEP);
    Grant {
        name: "moorline-agent-manager",
        to: Grantee::Operator,
        cluster_wide: vec![admission("validatingadmissionpolicies"), admission("validatingadmissionpolicybindings")],
        in_own_namespace: vec![named_rule("apps", "daemonsets", &[AGENT], KEEP), rule("", &["pods"], READ)],
    }
}
