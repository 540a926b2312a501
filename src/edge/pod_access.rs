//! What a node's copy holds for `spec.inClusterAPI`: which lists the copy has in full, and who may read what.
//!
//! These kinds have no description, so the local API does not serve them. Their field names are a stored format.

use k8s_openapi::{api::rbac::v1::PolicyRule, apimachinery::pkg::apis::meta::v1::LabelSelector};
use serde::{Deserialize, Serialize};

use super::object::Id;
use crate::k8s::{key::ObjectKey, kind::Kind};

/// One for each EdgeSync that has `inClusterAPI`, under that EdgeSync's name.
pub static COVERAGE: Kind = Kind::new("edge.moorline.dev/v1", "Coverage", "coverages");
/// One for each service account of the node's pods, and for each group that those accounts are in.
pub static READ_RULES: Kind = Kind::new("edge.moorline.dev/v1", "ReadRules", "readrules");

pub const ALL_ACCOUNTS: &str = "system:serviceaccounts";
pub const AUTHENTICATED: &str = "system:authenticated";

/// The lists that one EdgeSync copies in full.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Coverage {
    /// Selects the Namespaces that are copied.
    pub namespace_selector: Option<LabelSelector>,
    /// Whether every Service of those Namespaces is copied.
    pub has_all_services: bool,
    pub extra: Vec<Collection>,
}

/// All objects of one kind, in one namespace or in all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collection {
    /// `<apiVersion>/<plural>`.
    pub resource: String,
    pub namespace: Option<String>,
}

/// What RBAC lets one subject read.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReadRules {
    pub grants: Vec<Grant>,
    /// Some grants did not fit, so a read that none of these allows may still be allowed.
    pub is_truncated: bool,
}

/// The rules of one binding.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// Empty for a ClusterRoleBinding.
    pub namespace: String,
    pub rules: Vec<PolicyRule>,
}

/// The ids of the [`READ_RULES`] that apply to a service account. A group's name has a colon, which an account's cannot
/// have. The group of a namespace's accounts is [`ALL_ACCOUNTS`] in that namespace.
pub fn subjects_of(account: &ObjectKey) -> [Id; 4] {
    let namespace = &*account.namespace;
    [(namespace, &*account.name), (namespace, ALL_ACCOUNTS), ("", ALL_ACCOUNTS), ("", AUTHENTICATED)]
        .map(|(namespace, name)| Id::new(&READ_RULES, namespace, name))
}
