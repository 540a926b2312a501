//! Works out from the caches what the cluster wants of this node.

use std::net::IpAddr;

use ipnet::IpNet;
use parking_lot::Mutex;

use super::{Connection, annotations};
use crate::{
    agent::{
        inbox::Announced,
        wanted::{Grant, Local, PoolRanges},
    },
    controller::queue::Outcome,
    daemon::health::Problem,
    k8s::view::Node,
    settings::{NetworkSettings, config_key},
};

impl Connection {
    /// While something is missing the keeper goes on with what it last heard.
    pub(super) fn follow(&self, waiting: &Mutex<Problem>) -> Outcome {
        let node = self.node.get(&self.own);
        let mut last = self.last_local.lock();
        let local = match &node {
            Some(node) => self.local(node, last.as_ref()),
            None => Err(format!("there is no Node {}; wait for its kubelet, or correct --node-name", self.own)),
        };
        waiting.lock().wait(local.as_ref().err().cloned());
        if let Ok(local) = &local {
            *last = Some(local.clone());
        }
        let announced = node.map(|node| Announced {
            macs: annotations::macs(&node.annotations),
            addresses: annotations::announced_addresses(&node.annotations),
        });
        self.inbox.post_local(local.ok(), announced.unwrap_or_default());
        Ok(None)
    }

    fn local(&self, node: &Node, last: Option<&Local>) -> Result<Local, String> {
        let mut local = match (self.settings.get(&config_key()), last) {
            (Some(settings), _) => from_settings(&settings.network),
            (None, Some(last)) => last.clone(),
            (None, None) => return Err("the MoorlineConfig shows no settings yet; check that the operator runs".into()),
        };
        if node.pod_cidrs.is_empty() {
            return Err(no_subnet(node));
        }
        local.subnets.clone_from(&node.pod_cidrs);
        // The Node gets its subnets first, and until the lease lists them its verdict is about something else.
        let lease = self.lease.get(&self.own).filter(|lease| {
            node.pod_cidrs.iter().all(|subnet| lease.subnets.contains(subnet))
                && (lease.grant != Grant::Granted || lease.subnets.len() == node.pod_cidrs.len())
        });
        local.grant = lease.map_or(Grant::Pending, |lease| lease.grant.clone());

        // Some cloud providers list the pod bridge's address too.
        let is_of_machine = |address: &&IpAddr| !node.pod_cidrs.iter().any(|subnet| subnet.contains(*address));
        local.annotated_addresses = annotations::chosen_addresses(&node.annotations).collect();
        local.node_addresses = local.annotated_addresses.clone();
        local.node_addresses.extend(node.internal_ips.iter().filter(is_of_machine));
        let external = node.external_ips.iter().filter(is_of_machine).copied();
        local.external_addresses = external.filter(|address| !local.node_addresses.contains(address)).collect();
        local.node_addresses.extend(&local.external_addresses);

        local.pools = self.pools.all().iter().map(|pool| (**pool).clone()).collect();
        if let Some(last) = last {
            let is_in_use = |ranges: &[IpNet]| self.has_node_in(ranges, &node.pod_cidrs);
            let vanished = vanished_pools(last, &local, is_in_use);
            local.pools.extend(vanished);
        }
        local.pod_ranges =
            IpNet::aggregate(&local.pools.values().flatten().chain(&local.cluster_cidrs).copied().collect());
        Ok(local)
    }

    fn has_node_in(&self, ranges: &[IpNet], own: &[IpNet]) -> bool {
        let is_inside = |subnet: IpNet| ranges.iter().any(|range| range.contains(&subnet));
        own.iter().copied().any(is_inside)
            || self.roster.lock().peers().any(|(_, peer)| peer.subnets().any(is_inside))
            || self.peers.all().iter().any(|lease| lease.subnets().any(is_inside))
    }
}

/// The part of `Local` that comes from the MoorlineConfig.
fn from_settings(network: &NetworkSettings) -> Local {
    Local {
        iface: Some(network.agent.iface.trim().to_owned()).filter(|iface| !iface.is_empty()),
        // The operator puts no list into force that has a bad entry.
        ifaces: network.agent.ifaces.iter().filter_map(|entry| entry.parse().ok()).collect(),
        backend: network.backend,
        vni: network.vni,
        port: network.port,
        direct_routing: network.direct_routing,
        mtu: network.mtu,
        masquerade: network.masquerade,
        cluster_cidrs: network.cluster_cidrs.iter().map(|cidr| cidr.net()).collect(),
        non_masquerade: network.non_masquerade_cidrs.iter().map(|cidr| cidr.net()).collect(),
        ..Local::default()
    }
}

/// The pools that are gone, and whose ranges still hold pods. A range that is listed elsewhere now follows that list.
fn vanished_pools(last: &Local, present: &Local, is_in_use: impl Fn(&[IpNet]) -> bool) -> PoolRanges {
    let mut pools = last.pools.clone();
    if pools.is_empty() && last.cluster_cidrs.is_empty() {
        // Release 0.1 saved the ranges without their sources.
        pools.extend(last.pod_ranges.iter().map(|range| (range.to_string(), vec![*range])));
    }
    let is_listed = |range: &IpNet| {
        let mut listed = present.pools.values().flatten().chain(&present.cluster_cidrs);
        listed.any(|other| other.contains(range) || range.contains(other))
    };
    pools.retain(|name, ranges| {
        ranges.retain(|range| !is_listed(range));
        !present.pools.contains_key(name) && !ranges.is_empty() && is_in_use(ranges)
    });
    pools
}

pub(super) fn no_subnet(node: &Node) -> String {
    format!("this node has no pod subnet yet; `kubectl get subnetlease {} -o wide` says why", node.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vanished_pool_counts_while_it_has_nodes_and_no_successor() {
        let with_pools = |pools: &str| Local { pools: serde_yaml::from_str(pools).unwrap(), ..Local::default() };
        let last = with_pools("{a: [10.1.0.0/16], b: [10.2.0.0/16]}");
        for (present, is_in_use, expected) in [
            ("{}", true, &["a", "b"][..]),
            ("{}", false, &[]),
            ("{a: []}", true, &["b"]),
            ("{c: [10.2.0.0/17]}", true, &["a"]),
        ] {
            let vanished = vanished_pools(&last, &with_pools(present), |_| is_in_use);
            assert_eq!(vanished.keys().collect::<Vec<_>>(), expected, "{present}");
        }
    }
}
