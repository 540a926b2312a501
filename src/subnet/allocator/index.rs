//! An in-memory index of which node holds which range.
//!
//! Each `set_*` method takes one change from a cache, and returns the leases and pools that must be reconciled because
//! of it. A change to a Node, a lease or a claim visits only the ranges that it overlaps, never the whole cluster.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;

use super::{
    entry::{IndexKeys, NodeEntry},
    peer_index::{PeerIndex, PeerState},
    pool::Pool,
    ranges::RangeIndex,
};
use crate::{
    k8s::view::{Node, SubnetLease, SubnetPool},
    subnet::{
        Name,
        announcement::TunnelId,
        views::{Claim, ServiceCidr},
    },
    util::multimap::MultiMap,
};

/// Unspecified, loopback, IPv4-mapped, link-local and multicast addresses.
const UNROUTABLE: [&str; 7] =
    ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "::/64", "fe80::/10", "ff00::/8"];

/// Why no pod subnet may overlap a range.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blocker {
    Unroutable,
    ServiceCidr(Name),
    NodeAddress(Name),
}

/// The SubnetLeases and SubnetPools that a change makes it necessary to reconcile. Names may repeat.
#[derive(Default)]
pub struct Affected {
    pub leases: Vec<Name>,
    pub pools: Vec<Name>,
}

pub struct AllocationIndex {
    entries: HashMap<Name, (NodeEntry, IndexKeys)>,
    pub pools: BTreeMap<Name, Pool>,
    /// The nodes that have, want or have set aside each subnet.
    pub(super) node_subnets: RangeIndex<Name>,
    pub(super) blocked: RangeIndex<Blocker>,
    /// The nodes that announce each tunnel MAC address and WireGuard key.
    pub(super) tunnel_ids: MultiMap<TunnelId, Name>,
    pool_cidrs: RangeIndex<Name>,
    pub peers: PeerIndex,
    /// The Nodes that have no podCIDRs, by their sequence number, so that the first to join is served first.
    waiting: BTreeMap<u64, Name>,
    last_sequence: u64,
    /// When this replica became the leader.
    pub term_started: Timestamp,
    pub(super) is_pool_crd_missing: bool,
}

impl Default for AllocationIndex {
    fn default() -> Self {
        let mut blocked = RangeIndex::default();
        for range in UNROUTABLE.iter().filter_map(|range| range.parse().ok()) {
            blocked.insert(range, Blocker::Unroutable);
        }
        Self {
            entries: HashMap::new(),
            pools: BTreeMap::new(),
            node_subnets: RangeIndex::default(),
            blocked,
            tunnel_ids: MultiMap::default(),
            pool_cidrs: RangeIndex::default(),
            peers: PeerIndex::default(),
            waiting: BTreeMap::new(),
            last_sequence: 0,
            term_started: Timestamp::default(),
            is_pool_crd_missing: false,
        }
    }
}

impl AllocationIndex {
    pub fn starting_at(term_started: Timestamp) -> Self {
        Self { term_started, ..Self::default() }
    }

    pub fn entry(&self, name: &str) -> Option<&NodeEntry> {
        self.entries.get(name).map(|(entry, _)| entry)
    }

    pub(super) fn keys_of(&self, name: &str) -> Option<&IndexKeys> {
        self.entries.get(name).map(|(_, keys)| keys)
    }

    fn pools_overlapping(&self, range: IpNet) -> impl Iterator<Item = (IpNet, &Pool)> {
        self.pool_cidrs.overlapping(range).filter_map(|(cidr, name)| Some((cidr, self.pools.get(name)?)))
    }

    /// The oldest pool that contains the whole subnet. A pool that excludes the subnet is the last choice.
    pub fn pool_of(&self, subnet: IpNet) -> Option<&Pool> {
        let containing = self.pools_overlapping(subnet).filter(|(cidr, _)| cidr.contains(&subnet));
        containing.map(|(_, pool)| pool).min_by_key(|pool| (pool.excludes(subnet), pool.creation_order))
    }

    /// An older pool that overlaps `pool`, with the older pool's range. An overlap that either excludes does not count.
    pub fn older_overlap(&self, pool: &Pool) -> Option<(IpNet, &Pool)> {
        pool.cidrs().find_map(|cidr| {
            self.pools_overlapping(cidr).find(|(other_cidr, other)| {
                let shared = if cidr.contains(other_cidr) { *other_cidr } else { cidr };
                other.creation_order < pool.creation_order && !other.excludes(shared) && !pool.excludes(shared)
            })
        })
    }

    pub fn all_leases(&self) -> Affected {
        Affected { leases: self.entries.keys().cloned().collect(), pools: Vec::new() }
    }

    pub fn waiting_leases(&self) -> Affected {
        Affected { leases: self.waiting.values().cloned().collect(), pools: Vec::new() }
    }

    pub fn set_node(&mut self, name: &Name, node: Option<&Arc<Node>>) -> Affected {
        self.update_entry(name, Affected::default(), |entry| entry.node = node.cloned())
    }

    pub fn set_lease(&mut self, name: &Name, lease: Option<&Arc<SubnetLease>>) -> Affected {
        self.update_entry(name, Affected::default(), |entry| entry.lease = lease.cloned())
    }

    /// An edit can move a claim from one node's entry to another's.
    pub fn set_claim(&mut self, old: Option<&Arc<Claim>>, new: Option<&Arc<Claim>>) -> Affected {
        let mut affected = Affected::default();
        if let Some(new) = new {
            affected =
                self.update_entry(&new.node(), affected, |entry| _ = entry.claims.insert(new.subnet, new.clone()));
        }
        if let Some(old) = old
            && new.is_none_or(|new| new.node() != old.node())
        {
            affected = self.update_entry(&old.node(), affected, |entry| _ = entry.claims.remove(&old.subnet));
        }
        affected
    }

    /// Records that the node's agent has written something, which proves that it was running at `now`.
    pub fn record_agent_write(&mut self, name: &Name, now: Timestamp) {
        if let Some((entry, _)) = self.entries.get_mut(name) {
            entry.agent_last_wrote = Some(now);
        }
    }

    pub fn set_pool_crd_missing(&mut self, is_missing: bool) -> Affected {
        self.is_pool_crd_missing = is_missing;
        self.waiting_leases()
    }

    /// Sets subnets aside for a node while its claims are created, and returns the reservation that this replaces.
    /// It reports nothing as affected: otherwise, nodes whose claims keep failing would requeue each other for ever.
    pub fn reserve(&mut self, name: &Name, subnets: &[IpNet]) -> Vec<IpNet> {
        let Some(entry) = self.entry(name) else { return Vec::new() };
        let previous = entry.reserved.clone();
        if previous != subnets {
            self.update_entry(name, Affected::default(), |entry| entry.reserved = subnets.to_vec());
        }
        previous
    }

    pub fn set_service_cidr(
        &mut self,
        name: &Name,
        old: Option<&Arc<ServiceCidr>>,
        new: Option<&Arc<ServiceCidr>>,
    ) -> Affected {
        let ranges = |object: Option<&Arc<ServiceCidr>>| -> Vec<_> {
            object.iter().flat_map(|object| &object.spec.cidrs).map(|cidr| cidr.net()).collect()
        };
        let mut affected = Affected::default();
        self.replace_blocked(&Blocker::ServiceCidr(name.clone()), &ranges(old), &ranges(new), &mut affected);
        affected
    }

    pub fn set_pool(&mut self, name: &Name, object: Option<&Arc<SubnetPool>>) -> Affected {
        let mut affected = Affected { leases: Vec::new(), pools: vec![name.clone()] };
        // A change to the status or the finalizers alone affects no node.
        if let (Some(pool), Some(object)) = (self.pools.get_mut(name), object)
            && pool.object.meta.uid == object.meta.uid
            && pool.object.meta.deleting == object.meta.deleting
            && pool.object.spec == object.spec
        {
            pool.object = object.clone();
            return affected;
        }
        let old = self.pools.remove(name);
        let mut changed_ranges: BTreeSet<_> = old.iter().flat_map(Pool::cidrs).collect();
        changed_ranges.iter().for_each(|cidr| self.pool_cidrs.remove(*cidr, name));
        if let Some(object) = object {
            self.last_sequence += 1;
            let mut pool = Pool::new(object.clone(), self.last_sequence);
            if let Some(old) = old.filter(|old| old.object.meta.uid == object.meta.uid) {
                pool.creation_order = old.creation_order;
            }
            pool.cidrs().for_each(|cidr| self.pool_cidrs.insert(cidr, name.clone()));
            changed_ranges.extend(pool.cidrs());
            for (node_name, (entry, _)) in &self.entries {
                if self.foreign_node(entry).is_some_and(|node| pool.accepts(node)) {
                    pool.foreign_nodes.insert(node_name.clone());
                }
            }
            self.pools.insert(name.clone(), pool);
        }
        changed_ranges.into_iter().for_each(|cidr| self.refresh_range(cidr, &mut affected));
        for node_name in affected.leases.clone() {
            self.update_pool_membership(&node_name, &mut affected);
        }
        affected.leases.extend(self.waiting.values().cloned());
        affected
    }

    /// Applies `change` to a node's entry, updates each index whose keys have changed, and adds to `affected`.
    fn update_entry(&mut self, name: &Name, mut affected: Affected, change: impl FnOnce(&mut NodeEntry)) -> Affected {
        let (mut entry, before) = self.entries.remove(name).unwrap_or_else(|| {
            self.last_sequence += 1;
            (NodeEntry { sequence: self.last_sequence, ..NodeEntry::default() }, IndexKeys::default())
        });
        let peer_state_before = PeerState::of(&entry);
        change(&mut entry);
        entry.update_history();
        self.peers.update(name, &peer_state_before, &PeerState::of(&entry), &mut affected.leases);
        match entry.waiting_node() {
            Some(_) => self.waiting.insert(entry.sequence, name.clone()),
            None => self.waiting.remove(&entry.sequence),
        };
        let after = entry.index_keys();
        if !entry.is_empty() {
            self.entries.insert(name.clone(), (entry, after.clone()));
        }
        affected.leases.push(name.clone());

        if before.subnets != after.subnets || before.is_rejected != after.is_rejected {
            before.subnets.keys().for_each(|subnet| self.node_subnets.remove(*subnet, name));
            after.subnets.keys().for_each(|subnet| self.node_subnets.insert(*subnet, name.clone()));
            let changed: BTreeSet<_> = before.subnets.keys().chain(after.subnets.keys()).collect();
            changed.into_iter().for_each(|subnet| self.refresh_range(*subnet, &mut affected));
        }
        if before.addresses != after.addresses {
            let blocker = Blocker::NodeAddress(name.clone());
            self.replace_blocked(&blocker, &before.addresses, &after.addresses, &mut affected);
        }
        if before.tunnel_ids != after.tunnel_ids {
            before.tunnel_ids.keys().for_each(|id| self.tunnel_ids.remove(id, name));
            after.tunnel_ids.keys().for_each(|id| self.tunnel_ids.insert(*id, name.clone()));
            let changed = before.tunnel_ids.keys().chain(after.tunnel_ids.keys());
            affected.leases.extend(changed.flat_map(|id| self.tunnel_ids.get(id)).cloned());
        }
        self.update_pool_membership(name, &mut affected);
        affected
    }

    fn replace_blocked(&mut self, blocker: &Blocker, old: &[IpNet], new: &[IpNet], affected: &mut Affected) {
        old.iter().for_each(|range| self.blocked.remove(*range, blocker));
        new.iter().for_each(|range| self.blocked.insert(*range, blocker.clone()));
        old.iter().chain(new).for_each(|range| self.refresh_range(*range, affected));
    }

    /// Recomputes the pools' free subnets after a change within `range`. That change affects every node with a subnet
    /// or an address in the range, and every waiting node too if a subnet has become free.
    fn refresh_range(&mut self, range: IpNet, affected: &mut Affected) {
        let Self { entries, pools, node_subnets, blocked, pool_cidrs, waiting, .. } = self;
        affected.leases.extend(node_subnets.overlapping(range).map(|(_, node)| node.clone()));
        for (_, blocker) in blocked.overlapping(range) {
            if let Blocker::NodeAddress(node) = blocker {
                affected.leases.push(node.clone());
            }
        }
        let blocked_in = |region| blocked.overlapping(region).map(|(range, _)| range).collect();
        let is_rejected = |node: &Name| entries.get(node).is_some_and(|(_, keys)| keys.is_rejected);
        for (_, pool_name) in pool_cidrs.overlapping(range) {
            affected.pools.push(pool_name.clone());
            let Some(pool) = pools.get_mut(pool_name) else { continue };
            for family in &mut pool.families {
                let mask_size = family.mask_size;
                let is_taken = |(subnet, node): &(IpNet, &Name)| subnet.prefix_len() >= mask_size || !is_rejected(node);
                let taken_in =
                    |region| node_subnets.overlapping(region).filter(is_taken).map(|(subnet, _)| subnet).collect();
                let has_freed_subnets = family.refresh(range, blocked_in, taken_in);
                if has_freed_subnets {
                    affected.leases.extend(waiting.values().cloned());
                }
            }
        }
    }

    /// The Node, if its podCIDRs come neither from a pool nor from a pin, and so from another allocator.
    fn foreign_node<'a>(&self, entry: &'a NodeEntry) -> Option<&'a Arc<Node>> {
        let cidrs = entry.pod_cidrs();
        let is_outside_pools = !cidrs.is_empty() && cidrs.iter().all(|cidr| self.pool_of(*cidr).is_none());
        if is_outside_pools && entry.pinned_subnets().is_empty() { entry.node.as_ref() } else { None }
    }

    /// Adds the node to, or removes it from, each pool's `members` and `foreign_nodes`.
    fn update_pool_membership(&mut self, name: &Name, affected: &mut Affected) {
        let entry = self.entry(name);
        let foreign_node = entry.and_then(|entry| self.foreign_node(entry)).cloned();
        let claims = entry.into_iter().flat_map(|entry| entry.claims.values()).filter(|claim| claim.is_ours());
        let member_of: Vec<_> = claims.filter_map(|claim| Some(self.pool_of(claim.subnet)?.name().clone())).collect();
        let update =
            |names: &mut BTreeSet<Name>, belongs| if belongs { names.insert(name.clone()) } else { names.remove(name) };
        for (pool_name, pool) in &mut self.pools {
            let is_foreign = foreign_node.as_ref().is_some_and(|node| pool.accepts(node));
            let members_changed = update(&mut pool.members, member_of.contains(pool_name));
            let foreign_nodes_changed = update(&mut pool.foreign_nodes, is_foreign);
            if members_changed || foreign_nodes_changed {
                affected.pools.push(pool_name.clone());
            }
        }
    }
}
