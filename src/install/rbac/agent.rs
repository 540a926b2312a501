use super::{Grant, Grantee, READ, rule};
use crate::runtime::kind::GROUP;

pub fn grants() -> Vec<Grant> {
    vec![Grant {
        name: "moorline-agent",
        to: Grantee::Agent,
        cluster_wide: vec![
            rule(GROUP, &["subnetleases", "subnetpools", "moorlineconfigs"], &["list", "watch"]),
            rule("", &["nodes"], READ),
            rule("", &["nodes/status"], &["patch"]),
        ],
        in_own_namespace: vec![rule("coordination.k8s.io", &["leases"], &["patch"])],
    }]
}
