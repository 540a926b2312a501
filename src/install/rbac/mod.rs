//! Who may do what. Each third has roles of its own, so one that is switched off grants nothing.

mod agent;
mod core;
mod dns;
mod edge;
mod subnet;

use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::k8s::kind::GROUP;

const READ: &[&str] = &["get", "list", "watch"];
/// A child is made by server-side apply, for which even `create` can be held to a name.
const KEEP: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];

#[derive(Clone, Copy, PartialEq)]
pub enum Grantee {
    Operator,
    Agent,
    /// Every kubelet's credential, which `moorline edge` uses.
    Nodes,
}

/// A ClusterRole and a Role of one name, each with its binding. One with no rules is left out.
pub struct Grant {
    pub name: &'static str,
    pub to: Grantee,
    pub cluster_wide: Vec<PolicyRule>,
    pub in_own_namespace: Vec<PolicyRule>,
}

/// The grants of each part, by the part's name.
pub fn parts() -> [(&'static str, Vec<Grant>); 5] {
    [
        ("core", core::grants()),
        ("subnet", subnet::grants()),
        ("agent", agent::grants()),
        ("dns", dns::grants()),
        ("edge", edge::grants()),
    ]
}

/// Rules that join Kubernetes' own roles, so that whoever may view or edit a namespace may do so to its bindings.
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
