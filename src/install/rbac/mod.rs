//! The RBAC rules. Each component has its own roles, so a disabled component needs no permissions.

mod agent;
mod core;
mod dns;
mod edge;
mod subnet;

use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::k8s::kind::GROUP;

const READ: &[&str] = &["get", "list", "watch"];
/// Owned objects are created by server-side apply, so even `create` can be restricted by `resourceNames`.
const OWN: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];

#[derive(Clone, Copy, PartialEq)]
pub enum Grantee {
    Operator,
    Agent,
    /// Every kubelet's credential, which `moorline edge` uses.
    Nodes,
}

/// A ClusterRole and a Role with the same name, each with its binding. A role with no rules is left out.
pub struct Grant {
    pub name: &'static str,
    pub to: Grantee,
    pub cluster_wide: Vec<PolicyRule>,
    /// Where the Role is, unless that is Moorline's own namespace.
    pub namespace: Option<&'static str>,
    pub namespaced: Vec<PolicyRule>,
}

/// The grants of each component, under the name of the component's file in `config/rbac`.
pub fn components() -> [(&'static str, Vec<Grant>); 5] {
    [
        ("core", core::grants()),
        ("subnet", subnet::grants()),
        ("agent", agent::grants()),
        ("dns", dns::grants()),
        ("edge", edge::grants()),
    ]
}

/// Lets whoever may view or edit a namespace do the same with its DnsBindings. Each entry is a ClusterRole's name,
/// the built-in roles that it is aggregated into, and its rule.
pub fn aggregated() -> [(&'static str, &'static [&'static str], PolicyRule); 2] {
    let edit = &["create", "update", "patch", "delete", "deletecollection"];
    [
        ("moorline-view", &["view", "edit", "admin"], rule(GROUP, &["dnsbindings"], READ)),
        ("moorline-edit", &["edit", "admin"], rule(GROUP, &["dnsbindings"], edit)),
    ]
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| (*text).into()).collect()
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(strings(resources)),
        verbs: strings(verbs),
        ..PolicyRule::default()
    }
}

fn named_rule(group: &str, resource: &str, names: &[&str], verbs: &[&str]) -> PolicyRule {
    PolicyRule { resource_names: Some(strings(names)), ..rule(group, &[resource], verbs) }
}
