//! Finds, without a scan, the nodes whose `Connected` condition depends on a given node.

use std::{net::IpAddr, sync::Arc};

use super::entry::NodeEntry;
use crate::{
    api::reasons::subnet::LeaseReason,
    k8s::view::Node,
    subnet::Name,
    util::multimap::MultiMap,
    wellknown::{agent_report::AgentReport, flannel, wireguard},
};

/// Everything about one node that other nodes' `Connected` conditions depend on.
#[derive(Default, PartialEq)]
pub struct PeerState {
    report: Option<Arc<AgentReport>>,
    /// `None` if there is no Node.
    is_node_ready: Option<bool>,
    is_unconnected: bool,
    connected_reason: Option<LeaseReason>,
    addresses: Vec<IpAddr>,
}

impl PeerState {
    pub fn of(entry: &NodeEntry) -> Self {
        let Some(node) = &entry.node else { return Self::default() };
        Self {
            report: node.agent_report.clone(),
            is_node_ready: Some(node.ready),
            is_unconnected: entry.is_unconnected(),
            connected_reason: entry.connected_reason(),
            addresses: announced_addresses(node),
        }
    }

    fn reported_peers(&self) -> impl Iterator<Item = &Name> {
        self.report.iter().flat_map(|report| &report.peers).flat_map(|peers| peers.names())
    }
}

/// The addresses to which peers send the node's pod traffic. A Node that is not Ready has none, because its address may
/// have been given to its replacement. Nor has a WireGuard node, which peers know by its key.
pub fn announced_addresses(node: &Node) -> Vec<IpAddr> {
    let is_announced = node.annotations.get(flannel::SUBNET_MANAGER).is_some_and(|value| value.trim() == "true");
    if !is_announced || !node.ready || wireguard::is_announced_in(&node.annotations) {
        return Vec::new();
    }
    let parse = |key| node.annotations.get(key)?.trim().parse().ok();
    let is_used = |address: &IpAddr| {
        !address.is_unspecified() && node.pod_cidrs.iter().any(|subnet| subnet.addr().is_ipv4() == address.is_ipv4())
    };
    [flannel::PUBLIC_IP, flannel::PUBLIC_IPV6].into_iter().filter_map(parse).filter(is_used).collect()
}

#[derive(Default)]
pub struct PeerIndex {
    /// For each node, the nodes whose agent reports name it.
    pub reporters: MultiMap<Name, Name>,
    /// For each address, the nodes that announce it.
    pub announcers: MultiMap<IpAddr, Name>,
}

impl PeerIndex {
    /// Applies a change to the node `name`, and adds the nodes that must be reconciled to `affected`.
    pub(super) fn update(&mut self, name: &Name, before: &PeerState, after: &PeerState, affected: &mut Vec<Name>) {
        if before == after {
            return;
        }
        before.reported_peers().for_each(|peer| self.reporters.remove(peer, name));
        after.reported_peers().for_each(|peer| self.reporters.insert(peer.clone(), name.clone()));
        affected.extend(before.reported_peers().chain(after.reported_peers()).chain(self.reporters.get(name)).cloned());

        for address in before.addresses.iter().chain(&after.addresses) {
            // A node's `SharedAddress` message names only the first other announcer, which is one of the first two.
            let first_two = |index: &Self| index.announcers.get(address).take(2).cloned().collect::<Vec<_>>();
            let first_two_before = first_two(self);
            self.announcers.remove(address, name);
            if after.addresses.contains(address) {
                self.announcers.insert(*address, name.clone());
            }
            if first_two(self) != first_two_before {
                affected.extend(self.announcers.get(address).cloned());
            }
        }
    }
}
