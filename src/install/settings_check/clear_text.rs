//! Holds back a change of backend that would send pod traffic in clear without the administrator's knowledge.

use super::facts::ClusterFacts;
use crate::{
    api::{Backend, reasons::config::ConfigReason},
    controller::conditions::ConditionUpdate,
    k8s::view::Node,
    settings::{HOW_TO_ALLOW_DISRUPTION, NetworkSettings},
    wellknown::{agent_report::WireguardSupport, flannel, wireguard},
};

const MAX_NAMED_NODES: usize = 20;

/// `effective` is `None` for a new MoorlineConfig, which may replace a deleted one that had any backend.
pub fn may_change_encryption(effective: Option<Backend>, requested: Backend) -> bool {
    effective.is_none_or(|effective| (effective == Backend::Wireguard) != (requested == Backend::Wireguard))
}

/// Reverts the backend in `settings` if the change must wait, and says for what.
pub fn prevent_clear_text(
    settings: &mut NetworkSettings,
    previous: &NetworkSettings,
    effective: Option<Backend>,
    allows_disruption: bool,
    facts: &ClusterFacts,
) -> Option<ConditionUpdate<ConfigReason>> {
    if !may_change_encryption(effective, settings.backend) {
        return None;
    }
    // An agent whose node has no subnet carries no traffic, and writes no report.
    let agents = || facts.nodes.iter().filter(|node| node.has_agent_condition && !node.pod_cidrs.is_empty());
    let is_encrypted = || agents().any(|node| wireguard::is_announced_in(&node.annotations));
    if settings.backend != Backend::Wireguard {
        if allows_disruption || !is_encrypted() {
            return None;
        }
        settings.backend = Backend::Wireguard;
        let message = format!(
            "The nodes run the backend wireguard, and leaving it sends pod traffic unencrypted. To stay, set \
             spec.network.backend to wireguard. {HOW_TO_ALLOW_DISRUPTION}"
        );
        return Some(ConditionUpdate::new_false(ConfigReason::DisruptionNotAllowed, message));
    }
    if effective.is_none() && is_encrypted() {
        return None;
    }
    let message = describe_waiting(agents().map(|node| &**node))?;
    settings.keep_tunnel_of(previous);
    if settings.backend == Backend::Wireguard {
        // Only the flag says wireguard. The agents have been running without it.
        let is_host_gw =
            |node: &Node| node.annotations.get(flannel::BACKEND_TYPE).is_some_and(|type_| type_ == "host-gw");
        settings.backend = if agents().any(|node| is_host_gw(node)) { Backend::HostGw } else { Backend::Vxlan };
    }
    Some(ConditionUpdate::new_false(ConfigReason::WaitingForAgents, message))
}

/// `None` if every agent can switch.
fn describe_waiting<'a>(agents: impl Iterator<Item = &'a Node>) -> Option<String> {
    let (mut too_old, mut without_tun) = (Vec::new(), Vec::new());
    for node in agents {
        match node.agent_report.as_ref().and_then(|report| report.wireguard) {
            // An offline node counts too. Its agent may be running, and would go on in clear when it returns.
            None => too_old.push(&*node.name),
            // An agent that knows the backend sends nothing in clear, so an offline one need not hold up the others.
            Some(WireguardSupport::NoTunDevice) if node.ready => without_tun.push(&*node.name),
            Some(_) => {}
        }
    }
    let mut message = String::from("The backend wireguard takes effect once every agent can run it.");
    if !too_old.is_empty() {
        let remedy = "Upgrade them, or delete the Nodes of machines that are gone.";
        message += &format!(" The agents on {} are too old. {remedy}", listed(&mut too_old));
    }
    if !without_tun.is_empty() {
        let remedy = "That ends when their pods have been replaced. If it lasts, load the kernel module tun there.";
        message += &format!(" The agents on {} cannot open /dev/net/tun. {remedy}", listed(&mut without_tun));
    }
    (!too_old.is_empty() || !without_tun.is_empty()).then_some(message)
}

fn listed(names: &mut [&str]) -> String {
    names.sort_unstable();
    match names.split_at_checked(MAX_NAMED_NODES) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more nodes", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        api::Backend::{Vxlan, Wireguard},
        settings::Settings,
        wellknown::agent_report::AgentReport,
    };

    fn agent(backend: &str, wireguard: Option<WireguardSupport>, ready: bool) -> Node {
        Node {
            name: "shop-1".into(),
            has_agent_condition: true,
            annotations: [(flannel::BACKEND_TYPE.to_owned(), backend.to_owned())].into_iter().collect(),
            agent_report: Some(AgentReport { wireguard, ..AgentReport::default() }.into()),
            pod_cidrs: vec!["10.244.1.0/24".parse().unwrap()],
            ready,
            ..Node::default()
        }
    }

    fn decide(effective: Option<Backend>, requested: Backend, allowed: bool, node: Node) -> (Backend, String) {
        let network = |backend| NetworkSettings { backend, ..Settings::default().network };
        let (mut settings, previous) = (network(requested), network(effective.unwrap_or(requested)));
        let facts = ClusterFacts { nodes: vec![Arc::new(node)], ..ClusterFacts::default() };
        let problem = prevent_clear_text(&mut settings, &previous, effective, allowed, &facts);
        (settings.backend, problem.map(|problem| problem.message).unwrap_or_default())
    }

    #[test]
    fn wireguard_waits_for_the_agents_that_cannot_run_it() {
        use WireguardSupport::{Available, NoTunDevice};
        for (support, ready, backend, words) in [
            (None, true, Vxlan, "shop-1 are too old"),
            (None, false, Vxlan, "shop-1 are too old"),
            (Some(NoTunDevice), true, Vxlan, "shop-1 cannot open"),
            (Some(NoTunDevice), false, Wireguard, ""),
            (Some(Available), true, Wireguard, ""),
        ] {
            for effective in [Some(Vxlan), None] {
                let (decided, message) = decide(effective, Wireguard, true, agent("vxlan", support, ready));
                assert!(decided == backend && message.contains(words), "{support:?} {ready}: {decided:?} {message}");
            }
        }
    }

    #[test]
    fn an_old_agent_that_joins_later_turns_no_encryption_off() {
        assert_eq!(decide(Some(Wireguard), Wireguard, true, agent("vxlan", None, true)), (Wireguard, String::new()));
    }

    #[test]
    fn encryption_ends_only_with_consent_even_if_the_config_was_deleted() {
        for effective in [Some(Wireguard), None] {
            let backend = |allowed| decide(effective, Vxlan, allowed, agent("wireguard", None, true)).0;
            assert_eq!([backend(false), backend(true)], [Wireguard, Vxlan]);
        }
        assert_eq!(decide(None, Vxlan, false, agent("vxlan", None, true)).0, Vxlan);
    }
}
