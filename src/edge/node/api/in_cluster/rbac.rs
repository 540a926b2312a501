//! Decides a read as Kubernetes' RBAC authorizer does, from the rules that the hub has resolved.

use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::edge::pod_access::ReadRules;

pub struct Read<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub resource: &'a str,
    pub subresource: Option<&'a str>,
    /// Empty for a read across all namespaces.
    pub namespace: &'a str,
    pub name: Option<&'a str>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Allowed,
    Denied,
    /// No rule allows the read, but the node does not have all the rules.
    Unknown,
}

/// `subjects` has the rules of the account and of each of its groups, or `None` where the copy lacks them.
pub fn decide(subjects: &[Option<ReadRules>], read: &Read) -> Decision {
    let grants = subjects.iter().flatten().flat_map(|subject| &subject.grants);
    let applying = grants.filter(|grant| grant.namespace.is_empty() || grant.namespace == read.namespace);
    if applying.flat_map(|grant| &grant.rules).any(|rule| allows(rule, read)) {
        Decision::Allowed
    } else if subjects.iter().all(|subject| subject.as_ref().is_some_and(|subject| !subject.is_truncated)) {
        Decision::Denied
    } else {
        Decision::Unknown
    }
}

fn allows(rule: &PolicyRule, read: &Read) -> bool {
    let lists = |listed: &[String], wanted: &str| listed.iter().any(|each| each == "*" || each == wanted);
    let resources = rule.resources.as_deref().unwrap_or_default();
    let has_resource = match read.subresource {
        None => lists(resources, read.resource),
        Some(part) => lists(resources, &format!("{}/{part}", read.resource)) || lists(resources, &format!("*/{part}")),
    };
    // Names have no wildcard.
    let names = rule.resource_names.as_deref().unwrap_or_default();
    let has_name = names.is_empty() || names.iter().any(|name| Some(name.as_str()) == read.name);
    lists(&rule.verbs, read.verb)
        && lists(rule.api_groups.as_deref().unwrap_or_default(), read.group)
        && has_resource
        && has_name
}

#[cfg(test)]
mod tests {
    use super::{Decision::*, *};

    #[test]
    fn a_rule_allows_only_what_it_names() {
        let read =
            |subresource, name| Read { verb: "get", group: "", resource: "pods", subresource, namespace: "shop", name };
        for (namespace, rule, subresource, name, expected) in [
            ("shop", "apiGroups: [''], resources: [pods], verbs: [get]", None, None, Allowed),
            ("", "apiGroups: ['*'], resources: ['*'], verbs: ['*']", Some("status"), None, Allowed),
            ("bank", "apiGroups: ['*'], resources: ['*'], verbs: ['*']", None, None, Denied),
            ("shop", "apiGroups: [apps], resources: [pods], verbs: [get]", None, None, Denied),
            ("shop", "apiGroups: [''], resources: [pods], verbs: [list]", None, None, Denied),
            ("shop", "apiGroups: [''], resources: [pods], verbs: [get]", Some("status"), None, Denied),
            ("shop", "apiGroups: [''], resources: ['*/status'], verbs: [get]", Some("status"), None, Allowed),
            ("shop", "apiGroups: [''], resources: ['*/status'], verbs: [get]", None, None, Denied),
            ("shop", "apiGroups: [''], resources: [pods], verbs: [get], resourceNames: [a]", None, Some("a"), Allowed),
            ("shop", "apiGroups: [''], resources: [pods], verbs: [get], resourceNames: [a]", None, None, Denied),
            ("shop", "apiGroups: [''], resources: [pods], verbs: [get], resourceNames: ['*']", None, Some("a"), Denied),
        ] {
            let rules =
                || serde_yaml::from_str(&format!("grants: [{{namespace: '{namespace}', rules: [{{{rule}}}]}}]")).ok();
            assert_eq!(decide(&[rules()], &read(subresource, name)), expected, "{namespace} {rule}");
            let with_a_gap = if expected == Allowed { Allowed } else { Unknown };
            assert_eq!(decide(&[rules(), None], &read(subresource, name)), with_a_gap);
        }
    }
}
