use super::{Grant, Grantee, READ, rule};

pub fn grants() -> Vec<Grant> {
    vec![Grant {
        name: "moorline-dns",
        to: Grantee::Operator,
        cluster_wide: vec![rule("", &["nodes"], READ)],
        in_own_namespace: vec![],
    }]
}
