//! Watches RBAC roles and bindings, and keeps of them only what lets a service account read objects.

use std::sync::Arc;

use k8s_openapi::api::rbac::v1::{PolicyRule, RoleRef, Subject};
use serde::{Deserialize, Serialize};

use super::{Hub, catalog::Table, readiness::Ready, sources::Source};
use crate::{
    api::reasons::edge::EdgeSyncReason,
    edge::{
        item::Item,
        object::{Id, Object},
        pod_access::{ALL_ACCOUNTS, AUTHENTICATED, READ_RULES},
        references::checked_id,
    },
    k8s::{cache::Scope, error::ApiError, key::ObjectKey, kind::Kind},
};

const API_VERSION: &str = "rbac.authorization.k8s.io/v1";
static ROLE: Kind = Kind::new(API_VERSION, "Role", "roles");
static CLUSTER_ROLE: Kind = Kind::new(API_VERSION, "ClusterRole", "clusterroles");
static ROLE_BINDING: Kind = Kind::new(API_VERSION, "RoleBinding", "rolebindings");
static CLUSTER_ROLE_BINDING: Kind = Kind::new(API_VERSION, "ClusterRoleBinding", "clusterrolebindings");

pub struct RbacSources([Source; 4]);

impl RbacSources {
    pub fn start(hub: &Arc<Hub>) -> Self {
        hub.graph.lock().catalog.create_table(Table::Rbac);
        Self([&ROLE, &CLUSTER_ROLE, &ROLE_BINDING, &CLUSTER_ROLE_BINDING].map(|kind| {
            Source::start(hub, Table::Rbac, kind, Scope::all(kind), move |key, json| decode(kind, key, json))
        }))
    }

    /// `None` while the nodes should wait for the first lists.
    pub fn outcome(&self) -> Option<Result<(), Ready>> {
        let is_forbidden =
            |source: &Source| matches!(*source.cache.last_error().borrow(), Some(ApiError::Forbidden(_)));
        if self.0.iter().any(is_forbidden) {
            let message = "The operator may not read RBAC roles and bindings, which spec.inClusterAPI needs, so pods \
                           can read nothing offline. Apply this release's config/rbac/edge.yaml.";
            return Some(Err(Ready::new_false(EdgeSyncReason::RBACForbidden, message)));
        }
        self.0.iter().all(|source| source.cache.is_synced()).then_some(Ok(()))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RoleOrBinding {
    rules: Option<Vec<PolicyRule>>,
    role_ref: Option<RoleRef>,
    subjects: Option<Vec<Subject>>,
}

/// The links of a binding are in its object too, so that the hash changes with them.
#[derive(Serialize)]
struct Trimmed<'a> {
    rules: Vec<PolicyRule>,
    role: &'a Option<Id>,
    subjects: &'a [Id],
}

/// `None` for a role that allows no read, and for a binding that applies to no service account.
fn decode(kind: &Kind, key: &ObjectKey, json: &str) -> serde_json::Result<Option<Item>> {
    let RoleOrBinding { rules, role_ref, subjects } = serde_json::from_str(json)?;
    let rules: Vec<_> = rules.into_iter().flatten().filter_map(reading_part).collect();
    let references: Vec<_> = subjects.iter().flatten().filter_map(|subject| subject_id(subject, key)).collect();
    if rules.is_empty() && references.is_empty() {
        return Ok(None);
    }
    let parent = role_ref.map(|role| match role.kind.as_str() {
        "Role" => Id::new(&ROLE, &key.namespace, &role.name),
        _ => Id::new(&CLUSTER_ROLE, "", &role.name),
    });
    let trimmed = Object::internal(kind, key, &Trimmed { rules, role: &parent, subjects: &references });
    Ok(trimmed.map(|(_, object)| {
        let mut item = Item::from(object);
        (item.references, item.parent) = (references, parent);
        item
    }))
}

fn reading_part(mut rule: PolicyRule) -> Option<PolicyRule> {
    rule.verbs.retain(|verb| ["get", "list", "watch", "*"].contains(&verb.as_str()));
    (!rule.verbs.is_empty() && rule.resources.is_some()).then_some(rule)
}

/// The id of the rules that a subject of a binding adds to. `None` if no service account is that subject.
fn subject_id(subject: &Subject, binding: &ObjectKey) -> Option<Id> {
    let account = |namespace, name: &str| checked_id(&READ_RULES, namespace, name).filter(|_| !name.contains(':'));
    match (subject.kind.as_str(), subject.name.as_str()) {
        ("ServiceAccount", name) => {
            let namespace = subject.namespace.as_deref().filter(|namespace| !namespace.is_empty());
            account(namespace.unwrap_or(&binding.namespace), name)
        }
        ("User", user) => {
            let (namespace, name) = user.strip_prefix("system:serviceaccount:")?.split_once(':')?;
            account(namespace, name)
        }
        ("Group", group @ (ALL_ACCOUNTS | AUTHENTICATED)) => Some(Id::new(&READ_RULES, "", group)),
        ("Group", group) => checked_id(&READ_RULES, group.strip_prefix("system:serviceaccounts:")?, ALL_ACCOUNTS),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_subjects_that_cover_a_service_account_count() {
        for (kind, namespace, name, expected) in [
            ("ServiceAccount", Some("bank"), "till", Some("bank/till")),
            ("ServiceAccount", None, "till", Some("shop/till")),
            ("User", None, "system:serviceaccount:bank:till", Some("bank/till")),
            ("Group", None, "system:serviceaccounts:bank", Some("bank/system:serviceaccounts")),
            ("Group", None, "system:authenticated", Some("/system:authenticated")),
            // These users do not exist, and must not be taken for groups.
            ("User", None, "system:serviceaccount:bank:system:serviceaccounts", None),
            ("User", None, "system:serviceaccount::till", None),
            ("User", None, "system:authenticated", None),
            ("Group", None, "system:serviceaccounts:", None),
            ("Group", None, "system:nodes", None),
        ] {
            let (kind, namespace) = (kind.into(), namespace.map(Into::into));
            let subject = Subject { kind, namespace, name: name.into(), api_group: None };
            let id = subject_id(&subject, &ObjectKey::new("shop", "binding"));
            assert_eq!(id.map(|id| format!("{}/{}", id.namespace(), id.name())).as_deref(), expected, "{name}");
        }
    }
}
