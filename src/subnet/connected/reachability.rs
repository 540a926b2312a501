//! Decides which of two nodes shows the problem when one cannot reach the other.
//!
//! A node that is down, or that reaches no peer at all, shows the problem itself, and its peers stay `Connected`.
//! When two nodes each reach other peers but not one another, both show it.

use super::State;
use crate::{
    api::{Backend, reasons::subnet::LeaseReason},
    settings::NetworkSettings,
    subnet::{
        Name,
        allocator::{NodeEntry, Observed},
    },
    wellknown::agent_report::{PeerProblem, PeerReport},
};

/// A problem that this node's agent reports with a peer, unless the peer alone is the cause.
pub(super) fn problem_in_own_report(observed: &Observed, own: &PeerReport) -> Option<State> {
    let skipped = own.skipped.iter().find(|peer| counts_against_this_node(observed, own, peer, |_| true));
    if let Some(PeerProblem { name, detail }) = skipped {
        let message = format!("The agent makes no route to the pods of {name}: {detail}.");
        return Some(State::False(LeaseReason::PeersSkipped, message));
    }
    let misses_this_node = |theirs: &PeerReport| find(&theirs.unreachable, observed.name).is_some();
    let PeerProblem { name, detail: family } =
        own.unreachable.iter().find(|peer| counts_against_this_node(observed, own, peer, misses_this_node))?;
    let extent = if own.reaches_any { "Other peers answer." } else { "No other probed peer answers either." };
    let remedy = remedy_for_lost_probes(observed.settings);
    let message = format!("The agent's {family} probes of {name} get no answer. {extent} {remedy}");
    Some(State::False(LeaseReason::PeersUnreachable, message))
}

/// `peer_confirms` says whether the peer's own report agrees that the problem lies between the two nodes.
fn counts_against_this_node(
    observed: &Observed,
    own: &PeerReport,
    problem: &PeerProblem,
    peer_confirms: impl Fn(&PeerReport) -> bool,
) -> bool {
    let Some(peer) = observed.index.entry(&problem.name) else { return false };
    if has_local_problem(peer) {
        return false;
    }
    if !own.reaches_any {
        return true;
    }
    // A peer that writes no report shows the problem instead, through `problem_seen_by_peers`.
    peer_report(peer).is_some_and(|theirs| !is_isolated(theirs) && peer_confirms(theirs))
}

/// A problem that other nodes report with this node. It is for a node that runs flannel, or an agent with no report.
pub(super) fn problem_seen_by_peers(observed: &Observed) -> Option<State> {
    for (peer, report) in reports_about_this_node(observed).filter(|(_, report)| report.reaches_any) {
        if let Some(PeerProblem { detail, .. }) = find(&report.skipped, observed.name) {
            let message = format!("The agent on {peer} makes no route to this node's pods: {detail}.");
            return Some(State::False(LeaseReason::PeersSkipped, message));
        }
        if let Some(PeerProblem { detail: family, .. }) = find(&report.unreachable, observed.name) {
            let remedy = remedy_for_lost_probes(observed.settings);
            let message = format!("The agent on {peer} reaches other nodes, but not this one over {family}. {remedy}");
            return Some(State::False(LeaseReason::PeersUnreachable, message));
        }
    }
    None
}

/// Whether a peer's probes are answered by this node's kernel, but not by an agent.
pub fn only_kernel_answers(observed: &Observed) -> bool {
    reports_about_this_node(observed).any(|(_, report)| report.kernel_only.contains(observed.name))
}

/// Whether a peer cannot reach this node while this node's agent reports no such loss, as happens if the agent is dead.
pub fn has_one_sided_loss(observed: &Observed, own: &PeerReport) -> bool {
    reports_about_this_node(observed).any(|(peer, report)| {
        find(&report.unreachable, observed.name).is_some() && find(&own.unreachable, peer).is_none()
    })
}

/// The other nodes whose reports name this node. Reports of agents that are down are stale, and are left out.
fn reports_about_this_node<'a>(observed: &Observed<'a>) -> impl Iterator<Item = (&'a Name, &'a PeerReport)> {
    let Observed { index, name, .. } = *observed;
    index.peers.reporters.get(name).filter_map(move |peer| {
        let entry = index.entry(peer)?;
        let is_alive = entry.node.as_ref()?.ready && entry.connected_reason() != Some(LeaseReason::AgentDown);
        if is_alive && peer != name { Some((peer, peer_report(entry)?)) } else { None }
    })
}

fn peer_report(entry: &NodeEntry) -> Option<&PeerReport> {
    entry.node.as_ref()?.agent_report.as_ref()?.peers.as_ref()
}

fn is_isolated(report: &PeerReport) -> bool {
    let misses_some = !report.unreachable.is_empty() || !report.skipped.is_empty();
    misses_some && !report.reaches_any
}

/// Whether the Node is gone or not Ready, or its lease shows a problem that has nothing to do with its peers.
fn has_local_problem(entry: &NodeEntry) -> bool {
    let is_about_peers =
        matches!(entry.connected_reason(), Some(LeaseReason::PeersSkipped | LeaseReason::PeersUnreachable));
    (entry.is_unconnected() && !is_about_peers) || entry.node.as_ref().is_none_or(|node| !node.ready)
}

fn find<'a>(problems: &'a [PeerProblem], name: &Name) -> Option<&'a PeerProblem> {
    problems.iter().find(|problem| problem.name == *name)
}

fn remedy_for_lost_probes(settings: &NetworkSettings) -> String {
    let check = "and check that each node announces an address that the other can reach (see agent.iface).";
    match settings.backend {
        Backend::Vxlan => {
            format!("Open UDP port {} between the nodes, allow ping on the tunnel devices, {check}", settings.port)
        }
        Backend::HostGw => format!("Allow pod traffic and ping between the nodes, {check}"),
        Backend::Wireguard => {
            let relay =
                if settings.wireguard.relay { "set spec.edge.hubURLs to" } else { "turn on wireguard.relay, with" };
            format!(
                "`moorline status NODE` shows what each node has tried. Open UDP port {} to at least one node, or \
                 {relay} an address of the hub that every node reaches. Allow ping on the device moorline.wg.",
                settings.wireguard.port
            )
        }
    }
}
