//! The permissions of the agents, and those that the operator needs to run them.

use super::{Grant, Grantee, OWN, READ, named_rule, rule};
use crate::{install::AGENT, k8s::kind::GROUP, wellknown::hub::TRUST_CONFIG_MAP};

pub fn grants() -> Vec<Grant> {
    vec![
        Grant {
            name: "moorline-agent",
            to: Grantee::Agent,
            namespace: None,
            cluster_wide: vec![
                rule(GROUP, &["subnetleases", "subnetpools", "moorlineconfigs"], &["list", "watch"]),
                rule("", &["nodes"], READ),
                rule("", &["nodes/status"], &["patch"]),
            ],
            namespaced: vec![
                rule("coordination.k8s.io", &["leases"], &["patch"]),
                named_rule("", "configmaps", &[TRUST_CONFIG_MAP], READ),
            ],
        },
        agent_manager(),
    ]
}

fn agent_manager() -> Grant {
    let admission = |resource| named_rule("admissionregistration.k8s.io", resource, &[AGENT], OWN);
    Grant {
        name: "moorline-agent-manager",
        to: Grantee::Operator,
        namespace: None,
        cluster_wide: vec![admission("validatingadmissionpolicies"), admission("validatingadmissionpolicybindings")],
        namespaced: vec![named_rule("apps", "daemonsets", &[AGENT], OWN), rule("", &["pods"], READ)],
    }
}
