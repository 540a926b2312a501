//! The operator's Deployment for an installation or an upgrade, which keeps what the user has changed in it.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Container, LocalObjectReference, PodSpec},
};

use super::{Options, survey::Survey};
use crate::install::manifests::operator;

fn pod(deployment: &Deployment) -> Option<&PodSpec> {
    deployment.spec.as_ref()?.template.spec.as_ref()
}

pub fn container(deployment: &Deployment) -> Option<&Container> {
    pod(deployment)?.containers.iter().find(|container| container.name == "operator")
}

fn shipped(survey: &Survey, options: &Options) -> Deployment {
    let is_network = |existing| {
        let has_flag = container(existing).and_then(|container| container.args.as_ref());
        let has_flag = has_flag.is_some_and(|words| words.iter().any(|word| word == "--agent-enabled"));
        has_flag && pod(existing).is_some_and(|pod| pod.host_network == Some(true))
    };
    operator::deployment(&options.image, options.network || survey.operators.iter().any(is_network))
}

/// The operator's arguments: the shipped ones, then those that it has, and then the new ones. A flag replaces the
/// flags of the same name from the earlier lists.
pub fn flags(survey: &Survey, options: &Options) -> Vec<String> {
    let of = |deployment: &Deployment| {
        container(deployment).and_then(|container| container.args.clone()).unwrap_or_default()
    };
    let (shipped, existing) = (of(&shipped(survey, options)), survey.operators.first().map(of).unwrap_or_default());
    [existing, options.operator_flags.clone()].iter().fold(shipped, |earlier, later| overridden(&earlier, later))
}

fn overridden(earlier: &[String], later: &[String]) -> Vec<String> {
    // A flag's value is joined to it, or is the next word.
    fn with_values(words: &[String]) -> impl Iterator<Item = &[String]> {
        words.chunk_by(|_, next| !next.starts_with('-'))
    }
    fn name(flag: &[String]) -> Option<&str> {
        flag.first()?.split('=').next()
    }
    // The order stays as it is, so that a second run changes nothing and restarts no pod.
    let (mut words, mut replaced) = (Vec::new(), Vec::new());
    for flag in with_values(earlier) {
        let replacements: Vec<_> = with_values(later).filter(|other| name(other) == name(flag)).collect();
        if replacements.is_empty() {
            words.extend_from_slice(flag);
        } else if !replaced.contains(&name(flag)) {
            words.extend(replacements.concat());
            replaced.push(name(flag));
        }
    }
    words.extend(with_values(later).filter(|flag| !replaced.contains(&name(flag))).flatten().cloned());
    words
}

/// Whether an operator with these arguments needs the roles in one file of `config/rbac`.
pub fn runs(flags: &[String], roles: &str) -> bool {
    let lists = flags.chunk_by(|_, next| !next.starts_with('-')).filter(|flag| flag[0].starts_with("--controllers"));
    let named = lists.flatten().map(|word| word.to_lowercase()).collect::<Vec<_>>().join(",");
    let component = if roles == "agent" { "subnet" } else { roles };
    roles == "core" || named.is_empty() || named.split(['=', ',']).any(|name| name == component)
}

pub fn desired(survey: &Survey, options: &Options) -> Deployment {
    let mut deployment = shipped(survey, options);
    let existing = survey.operators.first();
    let Some(spec) = &mut deployment.spec else { return deployment };
    let Some(new) = &mut spec.template.spec else { return deployment };

    // On the host's network, each replica needs a node of its own.
    let usable_nodes = survey.nodes.iter().filter(|node| !node.labels.contains_key(operator::EDGE)).count();
    let fitting = if new.host_network == Some(true) && usable_nodes == 1 { Some(1) } else { spec.replicas };
    let was_on_same_network = existing.and_then(pod).is_some_and(|old| old.host_network == new.host_network);
    spec.replicas = match existing.and_then(|existing| existing.spec.as_ref()?.replicas) {
        Some(old) if was_on_same_network || fitting != Some(1) => Some(old),
        _ => fitting,
    };

    let mut pull_secrets: Vec<_> =
        options.image_pull_secrets.iter().map(|name| LocalObjectReference { name: name.clone() }).collect();
    // Server-side apply keeps the entries that others have added to a map or a keyed list, but would replace these.
    if let Some(old) = existing.and_then(pod).cloned() {
        let mut tolerations = new.tolerations.take().unwrap_or_default();
        let added: Vec<_> = old.tolerations.into_iter().flatten().filter(|old| !tolerations.contains(old)).collect();
        tolerations.extend(added);
        new.tolerations = Some(tolerations);
        (new.affinity, new.node_selector, new.priority_class_name) =
            (old.affinity, old.node_selector, old.priority_class_name);
        if pull_secrets.is_empty() {
            pull_secrets = old.image_pull_secrets.unwrap_or_default();
        }
    }
    new.image_pull_secrets = Some(pull_secrets).filter(|secrets| !secrets.is_empty());
    for new in &mut new.containers {
        new.args = Some(flags(survey, options));
        let Some(old) = existing.and_then(container).cloned() else { continue };
        new.image_pull_policy = old.image_pull_policy;
        let (resources, old) = (new.resources.get_or_insert_default(), old.resources.unwrap_or_default());
        resources.requests.get_or_insert_default().extend(old.requests.unwrap_or_default());
        resources.limits.get_or_insert_default().extend(old.limits.unwrap_or_default());
    }
    deployment
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn a_flag_replaces_its_namesakes_in_place() {
        for (earlier, later, expected) in [
            ("operator --a=1 --b", "", "operator --a=1 --b"),
            ("operator --a=1 --b", "operator --a=1 --c 3", "operator --a=1 --b --c 3"),
            ("operator --a 1 --b --a=2", "--a=3 --a 4", "operator --a=3 --a 4 --b"),
            ("operator --mtu=1", "--mtu-x=2", "operator --mtu=1 --mtu-x=2"),
        ] {
            assert_eq!(overridden(&words(earlier), &words(later)), words(expected));
        }
    }

    #[test]
    fn a_component_that_is_off_gets_no_roles() {
        for (flags, expected) in [
            ("operator --mtu=1", "core subnet agent dns edge"),
            ("operator --controllers=DNS", "core dns"),
            ("operator --controllers subnet,edge --dns-zone dns", "core subnet agent edge"),
        ] {
            let granted = words("core subnet agent dns edge").into_iter().filter(|roles| runs(&words(flags), roles));
            assert_eq!(granted.collect::<Vec<_>>(), words(expected));
        }
    }
}
