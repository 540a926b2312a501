//! The permissions of the subnet component.

use super::{Grant, Grantee, READ, rule};
use crate::k8s::kind::GROUP;

pub fn grants() -> Vec<Grant> {
    let manage = &["get", "list", "watch", "create", "patch", "delete"];
    vec![Grant {
        name: "moorline-subnet",
        to: Grantee::Operator,
        cluster_wide: vec![
            rule(GROUP, &["subnetleases"], manage),
            rule(GROUP, &["subnetpools"], &["get", "list", "watch", "patch"]),
            rule(GROUP, &["subnetleases/status", "subnetpools/status"], &["update"]),
            rule("", &["nodes"], &["get", "list", "watch", "patch"]),
            rule("networking.k8s.io", &["servicecidrs"], READ),
        ],
        in_own_namespace: vec![rule("coordination.k8s.io", &["leases"], manage)],
    }]
}
