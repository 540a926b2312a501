//! The permissions of the DNS component.

use super::{Grant, Grantee, READ, rule};
use crate::k8s::kind::GROUP;

pub fn grants() -> Vec<Grant> {
    let manage = &["get", "list", "watch", "create", "patch", "delete"];
    vec![Grant {
        name: "moorline-dns",
        to: Grantee::Operator,
        namespace: None,
        cluster_wide: vec![
            rule(GROUP, &["dnsbindings"], manage),
            rule(GROUP, &["dnsproviders"], &["get", "list", "watch", "patch"]),
            rule(GROUP, &["dnsbindings/status", "dnsproviders/status"], &["update"]),
            rule("", &["namespaces", "nodes", "pods", "services"], READ),
            rule("discovery.k8s.io", &["endpointslices"], READ),
            rule("networking.k8s.io", &["ingresses"], READ),
            rule("gateway.networking.k8s.io", &["gateways", "grpcroutes", "httproutes", "tlsroutes"], READ),
            rule("externaldns.k8s.io", &["dnsendpoints"], manage),
        ],
        namespaced: vec![rule("", &["secrets"], READ)],
    }]
}
