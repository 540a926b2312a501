//! The permissions of the subnet component.

use super::{Grant, Grantee, READ, named_rule, rule};
use crate::{
    k8s::kind::GROUP,
    wellknown::hub::{CA_SECRET, TRUST_CONFIG_MAP},
};

pub fn grants() -> Vec<Grant> {
    let manage = &["get", "list", "watch", "create", "patch", "delete"];
    vec![Grant {
        name: "moorline-subnet",
        to: Grantee::Operator,
        namespace: None,
        cluster_wide: vec![
            rule(GROUP, &["subnetleases"], manage),
            rule(GROUP, &["subnetpools"], &["get", "list", "watch", "patch"]),
            rule(GROUP, &["subnetleases/status", "subnetpools/status"], &["update"]),
            rule("", &["nodes"], &["get", "list", "watch", "patch"]),
            rule("networking.k8s.io", &["servicecidrs"], READ),
        ],
        namespaced: vec![
            rule("coordination.k8s.io", &["leases"], manage),
            // The relay needs the hub's CA, whether or not the edge component runs.
            rule("", &["configmaps", "secrets"], &["create"]),
            named_rule("", "configmaps", &[TRUST_CONFIG_MAP], &["list", "watch", "update"]),
            named_rule("", "secrets", &[CA_SECRET], &["get", "list", "watch", "patch"]),
        ],
    }]
}
