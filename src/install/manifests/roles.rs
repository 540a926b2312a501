//! Turns the grants of [`rbac`] into roles and bindings.

use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding, RoleRef, Subject};

use super::{Yaml, document, metadata};
use crate::install::{
    AGENT, NAMESPACE, OPERATOR,
    rbac::{self, Grant, Grantee},
};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

pub fn service_account(grantee: Grantee) -> Option<&'static str> {
    match grantee {
        Grantee::Operator => Some(OPERATOR),
        Grantee::Agent => Some(AGENT),
        Grantee::Nodes => None,
    }
}

fn subjects(grant: &Grant, namespace: Option<&str>) -> Option<Vec<Subject>> {
    Some(vec![match service_account(grant.to) {
        Some(name) => Subject {
            kind: "ServiceAccount".into(),
            name: name.into(),
            namespace: namespace.map(String::from),
            api_group: None,
        },
        None => Subject {
            kind: "Group".into(),
            name: "system:nodes".into(),
            namespace: None,
            api_group: Some(RBAC_GROUP.into()),
        },
    }])
}

fn role_ref(grant: &Grant, kind: &str) -> RoleRef {
    RoleRef { api_group: RBAC_GROUP.into(), kind: kind.into(), name: grant.name.into() }
}

pub fn cluster_wide(grant: &Grant, namespace: &str) -> Option<(ClusterRole, ClusterRoleBinding)> {
    let (metadata, rules) = (metadata(grant.name, None), Some(grant.cluster_wide.clone()));
    let role = ClusterRole { metadata: metadata.clone(), rules, aggregation_rule: None };
    let binding = ClusterRoleBinding {
        metadata,
        role_ref: role_ref(grant, "ClusterRole"),
        subjects: subjects(grant, Some(namespace)),
    };
    (!grant.cluster_wide.is_empty()).then_some((role, binding))
}

/// With no `namespace`, the Role, its binding and its subject get the namespace that they are installed into.
pub fn namespaced(grant: &Grant, namespace: Option<&str>) -> Option<(Role, RoleBinding)> {
    let (metadata, rules) = (metadata(grant.name, grant.namespace.or(namespace)), Some(grant.namespaced.clone()));
    let role = Role { metadata: metadata.clone(), rules };
    let binding = RoleBinding { metadata, role_ref: role_ref(grant, "Role"), subjects: subjects(grant, namespace) };
    (!grant.namespaced.is_empty()).then_some((role, binding))
}

pub fn documents(grant: &Grant) -> Yaml {
    let mut yaml = String::new();
    if let Some((role, binding)) = cluster_wide(grant, NAMESPACE) {
        yaml += &(document(&role)? + &document(&binding)?);
    }
    if let Some((role, binding)) = namespaced(grant, Some(NAMESPACE)) {
        yaml += &(document(&role)? + &document(&binding)?);
    }
    Ok(yaml)
}

pub fn aggregated() -> [ClusterRole; 2] {
    rbac::aggregated().map(|(name, builtin_roles, rule)| {
        let mut metadata = metadata(name, None);
        let labels = builtin_roles.iter().map(|role| (format!("{RBAC_GROUP}/aggregate-to-{role}"), "true".into()));
        metadata.labels.get_or_insert_default().extend(labels);
        ClusterRole { metadata, rules: Some(vec![rule]), aggregation_rule: None }
    })
}
