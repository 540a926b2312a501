//! All that exists under one node's name.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use litemap::LiteMap;

use super::ranges::is_v4;
use crate::{
    controller::{
        conditions,
        conditions::{CONNECTED, READY},
    },
    k8s::{
        kind, owner,
        view::{Node, SubnetLease},
    },
    subnet::{
        announcement,
        announcement::{Announcement, Tunnel},
        views::Claim,
    },
    wellknown::flannel,
};

#[derive(Clone, Default)]
pub struct Entry {
    pub node: Option<Arc<Node>>,
    pub lease: Option<Arc<SubnetLease>>,
    pub claims: LiteMap<IpNet, Arc<Claim>>,
    /// Chosen from a pool, with the claims still on their way.
    pub reserved: Vec<IpNet>,
    /// Claimed before, so that deleting a claim together with its lease hands nothing to a rival.
    pub once_claimed: Vec<IpNet>,
    /// Orders those that were made within one second.
    pub arrival: u64,
    /// In this term its lease has owned a claim, so claims that it leaves behind are from no backup.
    pub has_owned_claims: bool,
    /// When this leader last saw the node's agent change its report or its claims.
    pub agent_last_wrote: Option<Timestamp>,
}

/// How good a title to a subnet or tunnel is, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Title {
    Claimed,
    Incumbent,
    Candidate,
    /// Not to be given out, but no rival to anyone.
    Bystander,
}

/// What an entry puts into the ledger's indexes.
#[derive(Clone, Default, PartialEq)]
pub struct Footprint {
    pub subnets: LiteMap<IpNet, Title>,
    /// Its lease has been refused, so a range of its that is wider than a node's cannot drain a pool.
    pub is_refused: bool,
    pub addresses: Vec<IpNet>,
    pub tunnels: LiteMap<Tunnel, Title>,
}

impl Entry {
    pub fn is_empty(&self) -> bool {
        self.node.is_none() && self.lease.is_none() && self.claims.is_empty()
    }

    pub fn pod_cidrs(&self) -> &[IpNet] {
        self.node.as_ref().map_or(&[], |node| &node.pod_cidrs)
    }

    /// The Node, if it has yet to get its subnets.
    pub fn waiting_node(&self) -> Option<&Arc<Node>> {
        self.node.as_ref().filter(|node| node.pod_cidrs.is_empty() && !node.deleting)
    }

    pub fn pin(&self) -> Vec<IpNet> {
        let spec = self.lease.as_ref().and_then(|lease| lease.spec.as_ref().ok());
        spec.into_iter().flat_map(|spec| &spec.subnets).map(|subnet| subnet.net()).collect()
    }

    pub fn ready_reason(&self) -> &str {
        let ready = self.lease.as_ref().and_then(|lease| conditions::find(&lease.status.conditions, READY));
        ready.map_or("", |ready| &ready.reason)
    }

    pub fn connected_reason(&self) -> &str {
        let connected = self.lease.as_ref().and_then(|lease| conditions::find(&lease.status.conditions, CONNECTED));
        connected.map_or("", |connected| &connected.reason)
    }

    fn is_ready(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| conditions::is_true(&lease.status.conditions, READY))
    }

    /// Whether the operator made the lease. A user's is never given an owner, and never deleted.
    pub fn lease_is_ours(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| {
            let names_node = lease.meta.controller.as_ref().is_some_and(|owner| owner.name_if(&kind::NODE).is_some());
            self.pin().is_empty() && (names_node || (lease.spec.is_ok() && owner::has_our_label(&lease.meta.labels)))
        })
    }

    /// Whether the Node that our lease was made for is gone, though another may have its name.
    pub fn lease_outlived_node(&self) -> bool {
        let controller = self.lease.as_ref().and_then(|lease| lease.meta.controller.as_ref());
        let was_remade = |node: &Arc<Node>| {
            controller.is_some_and(|owner| owner.name_if(&kind::NODE) == Some(&node.name) && owner.uid != node.uid)
        };
        self.lease_is_ours() && self.node.as_ref().is_none_or(was_remade)
    }

    pub fn owns(&self, claim: &Claim) -> bool {
        let controls = |lease: &Arc<SubnetLease>| {
            lease.meta.identity(&kind::SUBNET_LEASE).controls(claim.meta.controller.as_ref())
        };
        self.lease.as_ref().is_some_and(controls)
    }

    pub fn own_claims(&self) -> impl Iterator<Item = &Arc<Claim>> {
        self.claims.values().filter(|claim| self.owns(claim))
    }

    /// Whether a claim has come from a backup, ahead of its lease or its Node.
    pub fn is_restored(&self, claim: &Claim) -> bool {
        !self.has_owned_claims && claim.looks_restored()
    }

    fn reported(&self) -> Vec<IpNet> {
        self.lease.iter().flat_map(|lease| &lease.status.subnets).map(|subnet| subnet.net()).collect()
    }

    /// The subnets that are decided: on the Node, pinned, or kept from an earlier Node of this name.
    pub fn settled(&self) -> Vec<IpNet> {
        let is_claimed = |subnet: &IpNet| self.claims.get(subnet).is_some_and(|claim| self.owns(claim));
        let was_granted = self.is_ready() || self.ready_reason() == "NodeMissing";
        let kept = self.reported().into_iter().filter(|subnet| was_granted || is_claimed(subnet)).collect();
        [self.pod_cidrs().to_vec(), self.pin(), kept]
            .into_iter()
            .find(|subnets| !subnets.is_empty())
            .unwrap_or_default()
    }

    /// The settled subnets, else those of an allocation that was begun or restored.
    pub fn wanted(&self) -> Vec<IpNet> {
        let mut subnets = self.settled();
        if subnets.is_empty() && self.node.is_some() {
            let claims = self.claims.values().filter(|claim| self.owns(claim) || self.is_restored(claim));
            subnets.extend(claims.map(|claim| claim.subnet));
            subnets.dedup_by_key(|subnet| is_v4(*subnet));
        }
        subnets
    }

    /// Lower is older.
    pub fn age(&self) -> (Timestamp, u64) {
        let lease = self.lease.as_ref().map(|lease| lease.meta.created);
        (self.node.as_ref().map(|node| node.created).or(lease).unwrap_or_default(), self.arrival)
    }

    /// Drops the memories that no longer apply.
    pub fn tidy(&mut self) {
        let is_waiting = self.waiting_node().is_some();
        // Restored claims are taken over one at a time.
        let is_restoring = is_waiting && self.claims.values().any(|claim| self.is_restored(claim));
        self.has_owned_claims |= !is_restoring && self.own_claims().next().is_some();
        self.reserved.retain(|subnet| is_waiting && !self.claims.contains_key(subnet));
        let was_claimed = |subnet: &IpNet| self.claims.contains_key(subnet) || self.once_claimed.contains(subnet);
        self.once_claimed = self.settled().into_iter().filter(was_claimed).collect();
    }

    /// The Node's addresses, less those of its own pod bridge and tunnel, which some cloud providers list too.
    fn host_addresses(&self) -> Vec<IpAddr> {
        let Some(node) = &self.node else { return Vec::new() };
        let subnets = self.settled();
        let mut addresses: Vec<_> = node.internal_ips.iter().chain(&node.external_ips).copied().collect();
        let own_subnet_of = |address: &IpAddr| subnets.iter().find(|subnet| subnet.contains(address));
        if addresses.iter().all(|address| own_subnet_of(address).is_some()) {
            return addresses;
        }
        // The main address counts, unless it is one that the pod network itself puts on the machine.
        let is_main = |address: &IpAddr, subnet: &IpNet| {
            node.internal_ips.first() == Some(address)
                && ![subnet.network(), flannel::gateway(*subnet)].contains(address)
        };
        addresses.retain(|address| own_subnet_of(address).is_none_or(|subnet| is_main(address, subnet)));
        addresses
    }

    pub fn footprint(&self) -> Footprint {
        let reported = self.reported();
        let title = |subnet: &IpNet| {
            let has_it = self.once_claimed.contains(subnet) || (self.is_ready() && reported.contains(subnet));
            if has_it { Title::Incumbent } else { Title::Candidate }
        };
        let mut subnets = LiteMap::new();
        subnets
            .extend(self.pin().iter().chain(&reported).chain(&self.reserved).map(|subnet| (*subnet, Title::Bystander)));
        subnets.extend(self.wanted().iter().map(|subnet| (*subnet, title(subnet))));
        subnets.extend(self.claims.keys().map(|subnet| (*subnet, Title::Claimed)));

        let in_use = self.lease.as_ref().filter(|_| self.is_ready()).and_then(|lease| lease.status.backend.as_ref());
        let in_use = announcement::tunnels(in_use);
        let announced = announcement::tunnels(Announcement::of(self.node.as_deref()).backend.as_ref());
        let title = |tunnel| (tunnel, if in_use.contains(&tunnel) { Title::Incumbent } else { Title::Candidate });
        Footprint {
            subnets,
            is_refused: self.claims.is_empty() && matches!(self.ready_reason(), "Conflict" | "OutOfRange"),
            addresses: self.host_addresses().into_iter().map(Into::into).collect(),
            tunnels: announced.into_iter().map(title).collect(),
        }
    }
}
