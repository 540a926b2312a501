//! Checks a node's subnets, addresses and tunnel identities against the rest of the cluster.
//!
//! Agents route only to Ready leases, so these checks keep one node from attracting traffic that is meant for another.
//! Each error is the lease's `Ready=False` condition.

use ipnet::IpNet;

use super::{
    entry::{NodeEntry, Precedence},
    index::{AllocationIndex, Blocker},
};
use crate::{
    api::{Cidr, reasons::subnet::LeaseReason},
    controller::conditions::ConditionUpdate,
    subnet::{LeaseCondition, Name, announcement::TunnelId},
    wellknown::wireguard::ROTATE_KEY_ANNOTATION,
};

const REMEDY: &str =
    "A Node's podCIDRs and a lease's spec.subnets cannot change: delete the Node or the SubnetLease and recreate it.";

pub struct Validator<'a> {
    /// The node that is checked.
    pub name: &'a Name,
    pub index: &'a AllocationIndex,
    pub cluster_cidrs: &'a [Cidr],
}

/// Another node's subnet that overlaps the range in question.
struct Overlap<'a> {
    node: &'a Name,
    subnet: IpNet,
    precedence: Precedence,
}

impl Validator<'_> {
    pub fn check_subnets(&self, subnets: &[IpNet]) -> Result<(), LeaseCondition> {
        // Deleting a pool, or its CRD, takes no subnet away from the nodes that the pool served.
        let ignores_cluster_cidrs = self.deleted_pool().is_some();
        for &subnet in subnets {
            // A kubelet can report any address, so another node's address cannot take away a subnet that is in use.
            self.check_not_blocked(subnet, |blocker| match blocker {
                Blocker::NodeAddress(node) if node != self.name => !self.precedence(self.name, subnet).is_granted(),
                _ => true,
            })?;
            if !ignores_cluster_cidrs {
                self.check_within_cluster(subnet)?;
            }
        }
        subnets.iter().try_for_each(|subnet| self.check_no_conflict(*subnet))
    }

    /// The pool that the lease's status names, if that pool is gone and `clusterCIDRs` does not cover its subnets.
    pub fn deleted_pool(&self) -> Option<&str> {
        let status = &self.index.entry(self.name)?.lease.as_ref()?.status;
        if status.subnets.iter().all(|subnet| self.cluster_cidrs_allow(subnet.net())) {
            return None;
        }
        status.pool.as_deref().filter(|pool| !self.index.pools.contains_key(*pool))
    }

    /// Whether a subnet that the node has claimed may still be written to its Node. Since the claim was created,
    /// another allocator may have given the subnet away, or a node's address may have appeared in it.
    pub fn is_assignable(&self, subnet: IpNet) -> bool {
        let is_on_a_node = self.index.node_subnets.overlapping(subnet).any(|(other, node)| {
            // A wider podCIDR is left to the conflict check, or one wrong Node would invalidate a whole pool's claims.
            other.prefix_len() >= subnet.prefix_len()
                && self.index.entry(node).is_some_and(|entry| entry.pod_cidrs().contains(&other))
        });
        !is_on_a_node && self.is_in_range(subnet) && self.check_no_conflict(subnet).is_ok()
    }

    /// Fails if one of the Node's addresses lies in a subnet that another node has been granted.
    pub fn check_addresses(&self) -> Result<(), LeaseCondition> {
        let Some(keys) = self.index.keys_of(self.name) else { return Ok(()) };
        for address in &keys.addresses {
            let granted = self.overlaps(self.name, *address).find(|overlap| overlap.precedence.is_granted());
            if let Some(Overlap { node, subnet, .. }) = granted {
                let message = format!(
                    "The Node's address {} lies in {subnet}, the pod subnet of {node:?}. \
                     Give the node another address.",
                    address.addr()
                );
                return Err(ConditionUpdate::new_false(LeaseReason::OutOfRange, message));
            }
        }
        Ok(())
    }

    /// Fails if another node announces the same tunnel MAC address or key, and either used it first or is older.
    pub fn check_tunnel_ids(&self) -> Result<(), LeaseCondition> {
        let index = self.index;
        let Some(keys) = index.keys_of(self.name) else { return Ok(()) };
        for id in keys.tunnel_ids.keys() {
            let rank =
                |node: &Name| Some((*index.keys_of(node)?.tunnel_ids.get(id)?, index.entry(node)?.creation_order()));
            if let Some(winner) = index.tunnel_ids.get(id).find(|other| rank(other) < rank(self.name)) {
                let message = match id {
                    TunnelId::Mac { .. } => format!(
                        "This node announces the tunnel MAC address of node {winner}, as a cloned machine would. Stop \
                         this node's agent, delete its flannel.* devices, its backend-data annotations and the agent's \
                         state, and start the agent again."
                    ),
                    TunnelId::Key(_) => format!(
                        "This node announces the WireGuard key of node {winner}. Give it a key of its own with \
                         `kubectl annotate node {} {ROTATE_KEY_ANNOTATION}=$(date +%s) --overwrite`.",
                        self.name
                    ),
                };
                return Err(ConditionUpdate::new_false(LeaseReason::Conflict, message));
            }
        }
        Ok(())
    }

    fn is_in_range(&self, subnet: IpNet) -> bool {
        self.check_not_blocked(subnet, |_| true).is_ok() && self.check_within_cluster(subnet).is_ok()
    }

    fn check_not_blocked(&self, subnet: IpNet, applies: impl Fn(&Blocker) -> bool) -> Result<(), LeaseCondition> {
        let cause = match self.index.blocked.overlapping(subnet).find(|(_, blocker)| applies(blocker)) {
            None => return Ok(()),
            Some((range, Blocker::Unroutable)) => format!("{subnet} overlaps {range}, which cannot be routed."),
            Some((range, Blocker::ServiceCidr(name))) => {
                format!("{subnet} overlaps the Service range {range} (ServiceCIDR {name}).")
            }
            Some((address, Blocker::NodeAddress(node))) => format!(
                "{subnet} contains {}, an address of node {node}. Correct that address, or replace the subnet.",
                address.addr()
            ),
        };
        Err(ConditionUpdate::new_false(LeaseReason::OutOfRange, format!("{cause} {REMEDY}")))
    }

    fn check_within_cluster(&self, subnet: IpNet) -> Result<(), LeaseCondition> {
        if self.cluster_cidrs_allow(subnet) || self.index.pool_of(subnet).is_some() {
            return Ok(());
        }
        let message = format!(
            "{subnet} lies in no pool and outside clusterCIDRs. If the subnet is correct, add its range to \
             spec.network.clusterCIDRs in the MoorlineConfig."
        );
        Err(ConditionUpdate::new_false(LeaseReason::OutOfRange, message))
    }

    fn cluster_cidrs_allow(&self, subnet: IpNet) -> bool {
        self.cluster_cidrs.is_empty() || self.cluster_cidrs.iter().any(|cidr| cidr.net().contains(&subnet))
    }

    /// Fails if another node's overlapping subnet has a better precedence, or an equal one and an older Node.
    fn check_no_conflict(&self, subnet: IpNet) -> Result<(), LeaseCondition> {
        let creation_order = |node| self.index.entry(node).map(NodeEntry::creation_order);
        let own_rank = (self.precedence(self.name, subnet), creation_order(self.name));
        for other in self.overlaps(self.name, subnet) {
            let ranks_higher = (other.precedence, creation_order(other.node)) < own_rank;
            if ranks_higher && (other.precedence.is_granted() || self.could_be_granted(&other)) {
                let message = format!("{subnet} overlaps {}, which {:?} holds. {REMEDY}", other.subnet, other.node);
                return Err(ConditionUpdate::new_false(LeaseReason::Conflict, message));
            }
        }
        Ok(())
    }

    /// A request that is certain to be rejected must not block other nodes in the meantime.
    fn could_be_granted(&self, request: &Overlap) -> bool {
        self.is_in_range(request.subnet)
            && !self.overlaps(request.node, request.subnet).any(|overlap| overlap.precedence.is_granted())
    }

    /// The subnets that overlap `range`, apart from those of the node `except`.
    fn overlaps(&self, except: &Name, range: IpNet) -> impl Iterator<Item = Overlap<'_>> {
        let others = self.index.node_subnets.overlapping(range).filter(move |(_, node)| *node != except);
        others.map(|(subnet, node)| Overlap { node, subnet, precedence: self.precedence(node, subnet) })
    }

    fn precedence(&self, node: &Name, subnet: IpNet) -> Precedence {
        let indexed = self.index.keys_of(node).and_then(|keys| keys.subnets.get(&subnet));
        indexed.copied().unwrap_or(Precedence::Requested)
    }
}
