//! The permissions that the operator needs whichever components are enabled.

use super::{Grant, Grantee, OWN, READ, named_rule, rule};
use crate::{
    controller::election::LEASE_NAME,
    install::{HUB_SERVICE, OPERATOR},
    k8s::kind::{GROUP, our_kinds},
    wellknown::DNS_SERVICE,
};

pub fn grants() -> Vec<Grant> {
    let crds = our_kinds().map(ToString::to_string);
    vec![Grant {
        name: "moorline-operator",
        to: Grantee::Operator,
        namespace: None,
        cluster_wide: vec![
            rule(GROUP, &["moorlineconfigs"], &["get", "list", "watch", "create"]),
            rule(GROUP, &["moorlineconfigs/status"], &["update"]),
            named_rule(
                "apiextensions.k8s.io",
                "customresourcedefinitions",
                &crds.each_ref().map(String::as_str),
                &["get"],
            ),
            named_rule("", "namespaces", &["kube-system"], READ),
            rule("events.k8s.io", &["events"], &["create"]),
        ],
        namespaced: vec![
            rule("coordination.k8s.io", &["leases"], &["create"]),
            named_rule("coordination.k8s.io", "leases", &[LEASE_NAME], &["get", "update"]),
            named_rule("apps", "deployments", &[OPERATOR], &["get"]),
            // In a Role, this allows reading only the Role's own Namespace object.
            rule("", &["namespaces"], &["get"]),
            named_rule("", "services", &[DNS_SERVICE, HUB_SERVICE], OWN),
        ],
    }]
}
