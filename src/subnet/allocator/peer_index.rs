//! Finds the nodes whose `Connected` depends on another node, without a scan.

use std::{net::IpAddr, sync::Arc};

use super::entry::Entry;
use crate::{
    k8s::view::Node,
    subnet::Name,
    util::multimap::MultiMap,
    wellknown::{agent_report::AgentReport, flannel},
};

/// What other nodes' conditions read of one node.
#[derive(Default, PartialEq)]
pub struct Published {
    report: Option<Arc<AgentReport>>,
    is_ready: Option<bool>,
    reason: String,
    addresses: Vec<IpAddr>,
}

impl Published {
    pub fn of(entry: &Entry) -> Self {
        let Some(node) = &entry.node else { return Self::default() };
        Self {
            report: node.agent_report.clone(),
            is_ready: Some(node.ready),
            reason: entry.connected_reason().into(),
            addresses: announced_addresses(node),
        }
    }

    fn named_peers(&self) -> impl Iterator<Item = &Name> {
        self.report.iter().flat_map(|report| &report.peers).flat_map(|peers| peers.names())
    }
}

/// Where peers send the node's pod traffic. A dead node's address may have gone to its replacement, so it has none.
pub fn announced_addresses(node: &Node) -> Vec<IpAddr> {
    let is_announced = node.annotations.get(flannel::SUBNET_MANAGER).is_some_and(|value| value.trim() == "true");
    if !is_announced || !node.ready {
        return Vec::new();
    }
    let announced = [flannel::PUBLIC_IP, flannel::PUBLIC_IPV6].into_iter();
    let is_used = |address: &IpAddr| {
        !address.is_unspecified() && node.pod_cidrs.iter().any(|subnet| subnet.addr().is_ipv4() == address.is_ipv4())
    };
    announced.filter_map(|key| node.annotations.get(key)?.trim().parse().ok()).filter(is_used).collect()
}

#[derive(Default)]
pub struct PeerIndex {
    /// For each node, the nodes whose reports name it.
    pub reporters: MultiMap<Name, Name>,
    pub announcers: MultiMap<IpAddr, Name>,
}

impl PeerIndex {
    /// Adds the names of the nodes that the change concerns to `affected`.
    pub fn update(&mut self, name: &Name, before: &Published, after: &Published, affected: &mut Vec<Name>) {
        if before == after {
            return;
        }
        before.named_peers().for_each(|peer| self.reporters.remove(peer, name));
        after.named_peers().for_each(|peer| self.reporters.insert(peer.clone(), name.clone()));
        affected.extend(before.named_peers().chain(after.named_peers()).chain(self.reporters.get(name)).cloned());

        for address in before.addresses.iter().chain(&after.addresses) {
            // A message names the first other announcer, so only the first two matter to the rest.
            let first_two = |index: &Self| index.announcers.get(address).take(2).cloned().collect::<Vec<_>>();
            let earlier = first_two(self);
            self.announcers.remove(address, name);
            if after.addresses.contains(address) {
                self.announcers.insert(*address, name.clone());
            }
            if first_two(self) != earlier {
                affected.extend(self.announcers.get(address).cloned());
            }
        }
    }
}
