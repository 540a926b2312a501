//! Decides which end is at fault when one node cannot reach another.
//!
//! A node that reaches nobody is at fault itself, and so is a node that is down. Their peers stay `Connected`.
//! When two nodes each reach others but not one another, both are at fault.

use super::{AGENT_DOWN, PEERS_SKIPPED, PEERS_UNREACHABLE};
use crate::{
    api::Backend,
    controller::{
        conditions,
        conditions::{CONNECTED, ConditionUpdate},
    },
    subnet::{
        Name,
        allocator::{entry::Entry, plan::Planner},
    },
    wellknown::agent_report::{PeerProblem, PeerReport},
};

fn peer_report(entry: &Entry) -> Option<&PeerReport> {
    entry.node.as_ref()?.agent_report.as_ref()?.peers.as_ref()
}

fn is_isolated(report: &PeerReport) -> bool {
    let misses_some = !report.unreachable.is_empty() || !report.skipped.is_empty();
    misses_some && !report.reaches_any
}

/// Whether the node is gone, or its own lease already gives a cause that has nothing to do with its peers.
fn has_own_problem(entry: &Entry) -> bool {
    let connected = entry.lease.as_ref().and_then(|lease| conditions::find(&lease.status.conditions, CONNECTED));
    let shows_cause = connected.is_some_and(|connected| {
        connected.status == "False" && ![PEERS_SKIPPED, PEERS_UNREACHABLE].contains(&connected.reason.as_str())
    });
    shows_cause || entry.node.as_ref().is_none_or(|node| !node.ready)
}

fn find<'a>(problems: &'a [PeerProblem], name: &Name) -> Option<&'a PeerProblem> {
    problems.iter().find(|problem| problem.name == *name)
}

impl Planner<'_> {
    /// The reports that name this node. Those of dead agents are out of date, and are left out.
    fn reports_about_it(&self) -> impl Iterator<Item = (&Name, &PeerReport)> {
        self.ledger.peers.reporters.get(self.name).filter_map(|name| {
            let entry = self.ledger.entry(name)?;
            let is_alive = entry.node.as_ref()?.ready && entry.connected_reason() != AGENT_DOWN;
            if is_alive && name != self.name { Some((name, peer_report(entry)?)) } else { None }
        })
    }

    /// Whether a peer gets answers from this node's kernel, but none from its agent.
    pub fn is_reached_without_agent(&self) -> bool {
        self.reports_about_it().any(|(_, report)| report.kernel_only.contains(self.name))
    }

    /// Whether a peer has lost this node, and this node's agent has not reported the same loss.
    pub fn has_unconfirmed_loss(&self, own: &PeerReport) -> bool {
        self.reports_about_it().any(|(peer, report)| {
            find(&report.unreachable, self.name).is_some() && find(&own.unreachable, peer).is_none()
        })
    }

    /// What is wrong with a node that reports on its peers.
    pub fn blame_by_own_report(&self, own: &PeerReport) -> Option<ConditionUpdate> {
        let sound_peer = |peer: &PeerProblem| self.ledger.entry(&peer.name).filter(|entry| !has_own_problem(entry));
        // A peer that has no report of its own takes the blame in `blame_by_others`.
        let is_ours = |peer: &PeerProblem, peer_agrees: &dyn Fn(&PeerReport) -> bool| {
            sound_peer(peer).is_some_and(|entry| {
                !own.reaches_any || peer_report(entry).is_some_and(|theirs| !is_isolated(theirs) && peer_agrees(theirs))
            })
        };
        if let Some(PeerProblem { name, detail }) = own.skipped.iter().find(|peer| is_ours(peer, &|_| true)) {
            let message = format!("The agent makes no route to the pods of {name}: {detail}.");
            return Some(ConditionUpdate::new_false(PEERS_SKIPPED, message));
        }
        let misses_this_node = |theirs: &PeerReport| find(&theirs.unreachable, self.name).is_some();
        let PeerProblem { name, detail } = own.unreachable.iter().find(|peer| is_ours(peer, &misses_this_node))?;
        let extent = if own.reaches_any { "Other peers answer." } else { "No other probed peer answers either." };
        let remedy = self.remedy_for_lost_probes();
        let message = format!("The agent's {detail} probes of {name} get no answer. {extent} {remedy}");
        Some(ConditionUpdate::new_false(PEERS_UNREACHABLE, message))
    }

    /// What is wrong with a node that runs flannel or an agent that sends no report.
    pub fn blame_by_others(&self) -> Option<ConditionUpdate> {
        self.reports_about_it().filter(|(_, report)| report.reaches_any).find_map(|(peer, report)| {
            if let Some(PeerProblem { detail, .. }) = find(&report.skipped, self.name) {
                let message = format!("The agent on {peer} makes no route to this node's pods: {detail}.");
                return Some(ConditionUpdate::new_false(PEERS_SKIPPED, message));
            }
            let (family, remedy) = (&find(&report.unreachable, self.name)?.detail, self.remedy_for_lost_probes());
            let message = format!("The agent on {peer} reaches other nodes, but not this one over {family}. {remedy}");
            Some(ConditionUpdate::new_false(PEERS_UNREACHABLE, message))
        })
    }

    fn remedy_for_lost_probes(&self) -> String {
        let check = "and check that each announces an address that the other can reach (see agent.iface).";
        match self.settings.backend {
            Backend::Vxlan => {
                let port = self.settings.port;
                format!("Open UDP port {port} between the nodes, allow ping on the tunnel devices, {check}")
            }
            Backend::HostGw => format!("Allow pod traffic and ping between the nodes, {check}"),
        }
    }
}
