//! The Node, the SubnetLease and the claims that share one node name.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp};
use litemap::LiteMap;

use super::ranges::is_v4;
use crate::{
    api::reasons::subnet::LeaseReason,
    controller::conditions::{self, CONNECTED, READY},
    k8s::{
        kind, owner,
        view::{Node, SubnetLease},
    },
    subnet::{
        announcement::{self, Announcement, TunnelId},
        views::Claim,
    },
    wellknown::flannel,
};

/// One node's objects. The fields after `claims` exist only in this leader's memory.
#[derive(Clone, Default)]
pub struct NodeEntry {
    pub node: Option<Arc<Node>>,
    pub lease: Option<Arc<SubnetLease>>,
    pub claims: LiteMap<IpNet, Arc<Claim>>,
    /// Subnets that were chosen from a pool, and whose claims are still being created.
    pub reserved: Vec<IpNet>,
    /// The node's subnets that have had a claim. If a claim and its lease are deleted together, this keeps the node
    /// ahead of another node with the same subnet.
    pub once_claimed: Vec<IpNet>,
    /// The order in which the index first saw each name. It breaks ties, as creation times are in whole seconds.
    pub sequence: u64,
    /// A lease of this name has owned a claim during this term, so any claim that it leaves is not from a backup.
    pub has_owned_claims: bool,
    /// When this leader last saw the node's agent change its report or its claims.
    pub agent_last_wrote: Option<Timestamp>,
}

/// Which of several nodes gets a subnet or a tunnel identity. The lowest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    /// The node has the subnet's claim.
    Claimed,
    /// The node had the claim earlier, or its Ready lease shows the subnet or MAC address.
    InUse,
    /// The node wants it, and has not been granted it yet.
    Requested,
    /// The subnet is only reserved, or named in the lease. No pool hands it out, but it wins no conflict.
    SetAside,
}

impl Precedence {
    pub fn is_granted(self) -> bool {
        self <= Self::InUse
    }
}

/// The keys under which the index lists one entry.
#[derive(Clone, Default, PartialEq)]
pub struct IndexKeys {
    pub subnets: LiteMap<IpNet, Precedence>,
    /// The node's subnets were rejected. Pools then ignore those that are wider than a pool's own subnets, so that one
    /// wrong podCIDR cannot exhaust a pool.
    pub is_rejected: bool,
    pub addresses: Vec<IpNet>,
    pub tunnel_ids: LiteMap<TunnelId, Precedence>,
}

impl NodeEntry {
    pub fn is_empty(&self) -> bool {
        self.node.is_none() && self.lease.is_none() && self.claims.is_empty()
    }

    pub fn pod_cidrs(&self) -> &[IpNet] {
        self.node.as_ref().map_or(&[], |node| &node.pod_cidrs)
    }

    /// The Node, if it is waiting for podCIDRs.
    pub fn waiting_node(&self) -> Option<&Arc<Node>> {
        self.node.as_ref().filter(|node| node.pod_cidrs.is_empty() && !node.deleting)
    }

    /// The lease's stored conditions.
    pub fn conditions(&self) -> &[Condition] {
        self.lease.as_ref().map_or(&[], |lease| &lease.status.conditions)
    }

    pub fn ready_reason(&self) -> Option<LeaseReason> {
        conditions::reason_of(self.conditions(), READY)
    }

    pub fn connected_reason(&self) -> Option<LeaseReason> {
        conditions::reason_of(self.conditions(), CONNECTED)
    }

    /// Whether the lease has `Connected=False`, as opposed to true, unknown or absent.
    pub fn is_unconnected(&self) -> bool {
        conditions::find(self.conditions(), CONNECTED).is_some_and(|connected| connected.status == "False")
    }

    fn is_ready(&self) -> bool {
        conditions::is_true(self.conditions(), READY)
    }

    /// Whether the operator created the lease. A lease that a user created is never given an owner, and never deleted.
    pub fn lease_is_ours(&self) -> bool {
        let Some(lease) = &self.lease else { return false };
        let is_owned_by_node = lease.meta.controller.as_ref().is_some_and(|owner| owner.name_if(&kind::NODE).is_some());
        let has_our_label = lease.spec.is_ok() && owner::has_our_label(&lease.meta.labels);
        self.pinned_subnets().is_empty() && (is_owned_by_node || has_our_label)
    }

    /// Whether the Node for which the operator created the lease is gone. A new Node may have taken its name.
    pub fn lease_outlived_node(&self) -> bool {
        let owner = self.lease.as_ref().and_then(|lease| lease.meta.controller.as_ref());
        let is_replacement = |node: &Arc<Node>| {
            owner.is_some_and(|owner| owner.name_if(&kind::NODE) == Some(&node.name) && owner.uid != node.uid)
        };
        self.lease_is_ours() && self.node.as_ref().is_none_or(is_replacement)
    }

    /// Whether the claim's controller reference points at the current lease.
    pub fn owns(&self, claim: &Claim) -> bool {
        let Some(lease) = &self.lease else { return false };
        lease.meta.identity(&kind::SUBNET_LEASE).controls(claim.meta.controller.as_ref())
    }

    pub fn owns_claim_on(&self, subnet: &IpNet) -> bool {
        self.claims.get(subnet).is_some_and(|claim| self.owns(claim))
    }

    pub fn owned_claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.claims.values().filter(|claim| self.owns(claim))
    }

    /// Whether a claim was restored from a backup before its lease or its Node.
    pub fn is_restored(&self, claim: &Claim) -> bool {
        !self.has_owned_claims && claim.looks_restored()
    }

    /// The lease's `spec.subnets`.
    pub fn pinned_subnets(&self) -> Vec<IpNet> {
        let spec = self.lease.as_ref().and_then(|lease| lease.spec.as_ref().ok());
        spec.into_iter().flat_map(|spec| &spec.subnets).map(|subnet| subnet.net()).collect()
    }

    fn status_subnets(&self) -> Vec<IpNet> {
        self.lease.iter().flat_map(|lease| &lease.status.subnets).map(|subnet| subnet.net()).collect()
    }

    /// The subnets that leave nothing to choose from a pool: the Node's podCIDRs, else the pinned subnets, else those
    /// that the lease has kept from an earlier Node of this name.
    pub fn decided_subnets(&self) -> Vec<IpNet> {
        if !self.pod_cidrs().is_empty() {
            return self.pod_cidrs().to_vec();
        }
        let pinned = self.pinned_subnets();
        if !pinned.is_empty() {
            return pinned;
        }
        let was_granted = self.is_ready() || self.ready_reason() == Some(LeaseReason::NodeMissing);
        self.status_subnets().into_iter().filter(|subnet| was_granted || self.owns_claim_on(subnet)).collect()
    }

    /// The decided subnets. If there are none, those of an allocation that is under way or was restored from a backup.
    pub fn desired_subnets(&self) -> Vec<IpNet> {
        let mut subnets = self.decided_subnets();
        if subnets.is_empty() && self.node.is_some() {
            let claims = self.claims.values().filter(|claim| self.owns(claim) || self.is_restored(claim));
            subnets.extend(claims.map(|claim| claim.subnet));
            subnets.dedup_by_key(|subnet| is_v4(*subnet));
        }
        subnets
    }

    /// Sorts entries from the oldest to the newest.
    pub fn creation_order(&self) -> (Timestamp, u64) {
        let created = match (&self.node, &self.lease) {
            (Some(node), _) => node.created,
            (None, Some(lease)) => lease.meta.created,
            (None, None) => Timestamp::default(),
        };
        (created, self.sequence)
    }

    /// Brings the in-memory fields up to date after one of the objects has changed.
    pub(super) fn update_history(&mut self) {
        let is_waiting = self.waiting_node().is_some();
        // Restored claims are adopted one at a time, and the second must still count as restored after the first.
        let is_restoring = is_waiting && self.claims.values().any(|claim| self.is_restored(claim));
        if !is_restoring && self.owned_claims().next().is_some() {
            self.has_owned_claims = true;
        }
        self.reserved.retain(|subnet| is_waiting && !self.claims.contains_key(subnet));
        let was_claimed = |subnet: &IpNet| self.claims.contains_key(subnet) || self.once_claimed.contains(subnet);
        self.once_claimed = self.decided_subnets().into_iter().filter(was_claimed).collect();
    }

    pub(super) fn index_keys(&self) -> IndexKeys {
        let shows_rejection = matches!(self.ready_reason(), Some(LeaseReason::Conflict | LeaseReason::OutOfRange));
        IndexKeys {
            subnets: self.subnet_precedences(),
            is_rejected: shows_rejection && self.claims.is_empty(),
            addresses: self.host_addresses().into_iter().map(Into::into).collect(),
            tunnel_ids: self.tunnel_id_precedences(),
        }
    }

    fn subnet_precedences(&self) -> LiteMap<IpNet, Precedence> {
        let in_status = self.status_subnets();
        // From the weakest to the strongest, because a later insertion replaces an earlier one.
        let mut subnets = LiteMap::new();
        for subnet in self.pinned_subnets().iter().chain(&in_status).chain(&self.reserved) {
            subnets.insert(*subnet, Precedence::SetAside);
        }
        for subnet in self.desired_subnets() {
            let is_in_use = self.once_claimed.contains(&subnet) || (self.is_ready() && in_status.contains(&subnet));
            subnets.insert(subnet, if is_in_use { Precedence::InUse } else { Precedence::Requested });
        }
        for subnet in self.claims.keys() {
            subnets.insert(*subnet, Precedence::Claimed);
        }
        subnets
    }

    fn tunnel_id_precedences(&self) -> LiteMap<TunnelId, Precedence> {
        let in_use = match &self.lease {
            Some(lease) if self.is_ready() => announcement::tunnels(lease.status.backend.as_ref()),
            _ => Vec::new(),
        };
        let announced = announcement::tunnels(Announcement::of(self.node.as_deref()).backend.as_ref());
        let precedence = |id| if in_use.contains(&id) { Precedence::InUse } else { Precedence::Requested };
        announced.into_iter().map(|id| (id, precedence(id))).collect()
    }

    /// The Node's addresses, without those of its own pod bridge and tunnel, which some cloud providers list too.
    fn host_addresses(&self) -> Vec<IpAddr> {
        let Some(node) = &self.node else { return Vec::new() };
        let subnets = self.decided_subnets();
        let mut addresses: Vec<_> = node.internal_ips.iter().chain(&node.external_ips).copied().collect();
        let own_subnet_of = |address: &IpAddr| subnets.iter().find(|subnet| subnet.contains(address));
        // With no address outside its pod subnets, the machine itself must be inside them.
        if addresses.iter().all(|address| own_subnet_of(address).is_some()) {
            return addresses;
        }
        addresses.retain(|address| {
            let Some(subnet) = own_subnet_of(address) else { return true };
            // The first InternalIP is the machine's own, unless it is the tunnel's or the bridge's address.
            let is_of_pod_network = [subnet.network(), flannel::gateway(*subnet)].contains(address);
            node.internal_ips.first() == Some(address) && !is_of_pod_network
        });
        addresses
    }
}
