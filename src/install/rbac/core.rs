use super::{Grant, Grantee, KEEP, READ, named_rule, rule};
use crate::{
    install::{DNS_SERVICE, HUB_SERVICE},
    runtime::{election::LEASE_NAME, kind::GROUP},
};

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
