//! The reasons for which a node may not have a subnet or a tunnel. They keep one node from drawing
//! another's traffic to itself.

use ipnet::IpNet;

use super::{
    entry::Title,
    index::{Barrier, Ledger},
};
use crate::{api::Cidr, controller::conditions::ConditionUpdate, subnet::Name};

const CURE: &str =
    "A Node's podCIDRs and a pin cannot change: delete the Node or the pinned SubnetLease and make it again.";

pub struct Judge<'a> {
    pub ledger: &'a Ledger,
    pub cluster_cidrs: &'a [Cidr],
}

impl Judge<'_> {
    pub fn refuse_subnets(&self, name: &Name, subnets: &[IpNet]) -> Option<ConditionUpdate> {
        // Any kubelet can report any address, so another node's cannot take away a subnet that is in use.
        let counts = |barrier: &Barrier, subnet| !matches!(barrier, Barrier::AddressOf(node) if node != name && self.title(name, subnet) < Title::Candidate);
        // Deleting a pool, or its CRD, takes no subnet away from the nodes that it served.
        let judge =
            Judge { cluster_cidrs: if self.vanished_pool(name).is_some() { &[] } else { self.cluster_cidrs }, ..*self };
        let out_of_range =
            subnets.iter().find_map(|subnet| judge.out_of_range(*subnet, |barrier| counts(barrier, *subnet)));
        out_of_range.or_else(|| subnets.iter().find_map(|subnet| self.conflict(name, *subnet)))
    }

    /// The pool that the node's lease names, if that pool is gone and `clusterCIDRs` alone would refuse the node.
    pub fn vanished_pool(&self, name: &Name) -> Option<&str> {
        let status = &self.ledger.entry(name)?.lease.as_ref()?.status;
        let is_listed = |subnet: &Cidr| self.cluster_cidrs.iter().any(|cidr| cidr.net().contains(&subnet.net()));
        if self.cluster_cidrs.is_empty() || status.subnets.iter().all(is_listed) {
            return None;
        }
        status.pool.as_deref().filter(|pool| !self.ledger.pools.contains_key(*pool))
    }

    /// Whether a subnet that is claimed, and not yet on its Node, has been overtaken by events.
    pub fn is_spoilt(&self, name: &Name, subnet: IpNet) -> bool {
        let is_on_node = |(held, holder): (IpNet, &Name)| {
            self.ledger.entry(holder).is_some_and(|entry| entry.pod_cidrs().contains(&held))
                && held.prefix_len() >= subnet.prefix_len()
        };
        self.out_of_range(subnet, |_| true).or_else(|| self.conflict(name, subnet)).is_some()
            || self.ledger.holders.overlapping(subnet).any(is_on_node)
    }

    pub fn refuse_addresses(&self, name: &Name) -> Option<ConditionUpdate> {
        let holder_of = |address: &IpNet| {
            Some((address.addr(), self.rivals(name, *address).find(|(title, ..)| *title < Title::Candidate)?))
        };
        let (address, (_, held, holder)) = self.ledger.footprint(name)?.addresses.iter().find_map(holder_of)?;
        let message = format!(
            "The Node's address {address} lies in {held}, the pod subnet of {holder:?}. Give the node another address."
        );
        Some(ConditionUpdate::new_false("OutOfRange", message))
    }

    pub fn refuse_tunnels(&self, name: &Name) -> Option<ConditionUpdate> {
        let rank = |holder: &Name, tunnel| {
            Some((*self.ledger.footprint(holder)?.tunnels.get(tunnel)?, self.ledger.entry(holder)?.age()))
        };
        let mut tunnels = self.ledger.footprint(name)?.tunnels.keys();
        let holder = tunnels.find_map(|tunnel| {
            self.ledger.tunnels.get(tunnel).find(|other| rank(other, tunnel) < rank(name, tunnel))
        })?;
        let message = format!(
            "This node announces the tunnel MAC address of node {holder}, as a cloned machine would. Stop its agent, \
             delete its flannel.* devices, its backend-data annotations and its agent's state, and start the agent again."
        );
        Some(ConditionUpdate::new_false("Conflict", message))
    }

    fn out_of_range(&self, subnet: IpNet, counts: impl Fn(&Barrier) -> bool) -> Option<ConditionUpdate> {
        let message = match self.ledger.barriers.overlapping(subnet).find(|(_, barrier)| counts(barrier)) {
            Some((range, Barrier::Unroutable)) => format!("{subnet} overlaps {range}, which cannot be routed. {CURE}"),
            Some((range, Barrier::Services(name))) => {
                format!("{subnet} overlaps the Service range {range} (ServiceCIDR {name}). {CURE}")
            }
            Some((address, Barrier::AddressOf(node))) => format!(
                "{subnet} holds {}, an address of node {node}. Correct that address, or replace the subnet. {CURE}",
                address.addr()
            ),
            None if self.cluster_cidrs.is_empty()
                || self.cluster_cidrs.iter().any(|cidr| cidr.net().contains(&subnet))
                || self.ledger.pool_of(subnet).is_some() =>
            {
                return None;
            }
            None => format!(
                "{subnet} lies in no pool and outside clusterCIDRs. If it is right, add its range to \
                 spec.network.clusterCIDRs in the MoorlineConfig."
            ),
        };
        Some(ConditionUpdate::new_false("OutOfRange", message))
    }

    fn title(&self, holder: &Name, subnet: IpNet) -> Title {
        self.ledger.footprint(holder).and_then(|held| held.subnets.get(&subnet).copied()).unwrap_or(Title::Candidate)
    }

    fn rivals(&self, name: &Name, subnet: IpNet) -> impl Iterator<Item = (Title, IpNet, &Name)> {
        let others = self.ledger.holders.overlapping(subnet).filter(move |(_, holder)| *holder != name);
        others.map(|(held, holder)| (self.title(holder, held), held, holder))
    }

    fn conflict(&self, name: &Name, subnet: IpNet) -> Option<ConditionUpdate> {
        let age = |holder| self.ledger.entry(holder).map(super::entry::Entry::age);
        let own_rank = (self.title(name, subnet), age(name));
        // A candidate that is bound to be refused itself takes nothing from anyone.
        let could_win = |holder, held| {
            self.out_of_range(held, |_| true).is_none()
                && self.rivals(holder, held).all(|(title, ..)| title >= Title::Candidate)
        };
        let (_, held, holder) = self.rivals(name, subnet).find(|&(title, held, holder)| {
            (title, age(holder)) < own_rank && (title < Title::Candidate || could_win(holder, held))
        })?;
        Some(ConditionUpdate::new_false(
            "Conflict",
            format!("{subnet} overlaps {held}, which {holder:?} holds. {CURE}"),
        ))
    }
}
