//! Who holds which range. Each change costs what it touches, and says whom it concerns.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;

use super::{
    entry::{Entry, Footprint},
    peer_index::{PeerIndex, Published},
    pool::Pool,
    ranges::Ranges,
};
use crate::{
    k8s::view::{Node, SubnetLease, SubnetPool},
    subnet::{
        Name,
        announcement::Tunnel,
        views::{Claim, ServiceRange},
    },
    util::multimap::MultiMap,
};

/// Unspecified, loopback, IPv4-mapped, link-local and multicast addresses.
const UNROUTABLE: [&str; 7] =
    ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "::/64", "fe80::/10", "ff00::/8"];

/// Why a range can be no pod's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Barrier {
    Unroutable,
    Services(Name),
    AddressOf(Name),
}

/// The leases and pools that need a pass.
#[derive(Default)]
pub struct Woken {
    pub leases: Vec<Name>,
    pub pools: Vec<Name>,
}

pub struct Ledger {
    entries: HashMap<Name, (Entry, Footprint)>,
    pub pools: BTreeMap<Name, Pool>,
    pub holders: Ranges<Name>,
    pub barriers: Ranges<Barrier>,
    pub tunnels: MultiMap<Tunnel, Name>,
    pub peers: PeerIndex,
    pub term_started: Timestamp,
    pub is_pool_crd_missing: bool,
    pool_ranges: Ranges<Name>,
    /// Nodes with no subnet, in the order of their arrival.
    waiting: BTreeMap<u64, Name>,
    arrivals: u64,
}

impl Default for Ledger {
    fn default() -> Self {
        let mut barriers = Ranges::default();
        for range in UNROUTABLE.iter().filter_map(|range| range.parse().ok()) {
            barriers.insert(range, Barrier::Unroutable);
        }
        Self {
            entries: HashMap::new(),
            pools: BTreeMap::new(),
            holders: Ranges::default(),
            barriers,
            tunnels: MultiMap::default(),
            peers: PeerIndex::default(),
            term_started: Timestamp::default(),
            is_pool_crd_missing: false,
            pool_ranges: Ranges::default(),
            waiting: BTreeMap::new(),
            arrivals: 0,
        }
    }
}

impl Ledger {
    pub fn starting_at(term_started: Timestamp) -> Self {
        Self { term_started, ..Self::default() }
    }

    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name).map(|(entry, _)| entry)
    }

    pub fn footprint(&self, name: &str) -> Option<&Footprint> {
        self.entries.get(name).map(|(_, footprint)| footprint)
    }

    fn pools_over(&self, range: IpNet) -> impl Iterator<Item = (IpNet, &Pool)> {
        self.pool_ranges.overlapping(range).filter_map(|(cidr, name)| Some((cidr, self.pools.get(name)?)))
    }

    /// The oldest pool that holds the whole subnet; one that excludes it only if there is no other.
    pub fn pool_of(&self, subnet: IpNet) -> Option<&Pool> {
        let holding = self.pools_over(subnet).filter(|(cidr, _)| cidr.contains(&subnet));
        holding.map(|(_, pool)| pool).min_by_key(|pool| (pool.excludes(subnet), pool.age))
    }

    pub fn older_overlapping(&self, pool: &Pool) -> Option<(IpNet, &Pool)> {
        pool.cidrs().find_map(|own| {
            self.pools_over(own).find(|(theirs, other)| {
                let shared = if own.contains(theirs) { *theirs } else { own };
                other.age < pool.age && !other.excludes(shared) && !pool.excludes(shared)
            })
        })
    }

    pub fn everything(&self) -> Woken {
        Woken { leases: self.entries.keys().cloned().collect(), pools: Vec::new() }
    }

    pub fn set_node(&mut self, name: &Name, node: Option<&Arc<Node>>) -> Woken {
        self.update(name, Woken::default(), |entry| entry.node = node.cloned())
    }

    pub fn set_lease(&mut self, name: &Name, lease: Option<&Arc<SubnetLease>>) -> Woken {
        self.update(name, Woken::default(), |entry| entry.lease = lease.cloned())
    }

    pub fn set_claim(&mut self, old: Option<&Arc<Claim>>, new: Option<&Arc<Claim>>) -> Woken {
        let mut woken = Woken::default();
        if let Some(new) = new {
            woken = self.update(&new.node(), woken, |entry| drop(entry.claims.insert(new.subnet, new.clone())));
        }
        if let Some(old) = old.filter(|old| new.is_none_or(|new| new.node() != old.node())) {
            woken = self.update(&old.node(), woken, |entry| drop(entry.claims.remove(&old.subnet)));
        }
        woken
    }

    /// Call it when a change comes from the node's agent, which proves that the agent ran at that time.
    pub fn note_agent_write(&mut self, name: &Name, now: Timestamp) {
        if let Some((entry, _)) = self.entries.get_mut(name) {
            entry.agent_last_wrote = Some(now);
        }
    }

    pub fn set_pool_crd_missing(&mut self, is_missing: bool) -> Woken {
        self.is_pool_crd_missing = is_missing;
        self.waiting_nodes()
    }

    pub fn waiting_nodes(&self) -> Woken {
        Woken { leases: self.waiting.values().cloned().collect(), pools: Vec::new() }
    }

    /// Sets subnets aside for a node while its claims are made, and returns those that were set aside before.
    /// It wakes no one, or nodes whose claims keep failing would wake each other for ever.
    pub fn reserve(&mut self, name: &Name, subnets: &[IpNet]) -> Vec<IpNet> {
        let earlier = self.entry(name).map(|entry| entry.reserved.clone()).unwrap_or_default();
        if earlier != subnets && self.entry(name).is_some() {
            self.update(name, Woken::default(), |entry| entry.reserved = subnets.to_vec());
        }
        earlier
    }

    pub fn set_service_range(
        &mut self,
        name: &Name,
        old: Option<&Arc<ServiceRange>>,
        new: Option<&Arc<ServiceRange>>,
    ) -> Woken {
        let cidrs = |range: Option<&Arc<ServiceRange>>| -> Vec<_> {
            range.iter().flat_map(|range| &range.spec.cidrs).map(|cidr| cidr.net()).collect()
        };
        let mut woken = Woken::default();
        self.move_barrier(&Barrier::Services(name.clone()), &cidrs(old), &cidrs(new), &mut woken);
        woken
    }

    pub fn set_pool(&mut self, name: &Name, object: Option<&Arc<SubnetPool>>) -> Woken {
        let mut woken = Woken { leases: Vec::new(), pools: vec![name.clone()] };
        let terms = |pool: &SubnetPool| (pool.meta.uid.clone(), pool.meta.deleting, pool.spec.clone());
        if let (Some(pool), Some(object)) = (self.pools.get_mut(name), object)
            && terms(&pool.object) == terms(object)
        {
            pool.object = object.clone();
            return woken;
        }
        let old = self.pools.remove(name);
        let mut touched: BTreeSet<_> = old.iter().flat_map(Pool::cidrs).collect();
        touched.iter().for_each(|cidr| self.pool_ranges.remove(*cidr, name));
        if let Some(object) = object {
            self.arrivals += 1;
            let mut pool = Pool::new(object.clone(), self.arrivals);
            pool.age = old.filter(|old| old.object.meta.uid == object.meta.uid).map_or(pool.age, |old| old.age);
            pool.cidrs().for_each(|cidr| self.pool_ranges.insert(cidr, name.clone()));
            touched.extend(pool.cidrs());
            let unpooled =
                self.entries.iter().filter_map(|(name, (entry, _))| Some((name, self.unpooled_node(entry)?)));
            pool.served_by_others =
                unpooled.filter(|(_, node)| pool.is_open_to(node)).map(|(name, _)| name.clone()).collect();
            self.pools.insert(name.clone(), pool);
        }
        touched.into_iter().for_each(|cidr| self.refresh(cidr, &mut woken));
        for holder in woken.leases.clone() {
            self.sort_into_pools(&holder, &mut woken);
        }
        woken.leases.extend(self.waiting.values().cloned());
        woken
    }

    fn update(&mut self, name: &Name, mut woken: Woken, change: impl FnOnce(&mut Entry)) -> Woken {
        let (mut entry, before) = self.entries.remove(name).unwrap_or_else(|| {
            self.arrivals += 1;
            (Entry { arrival: self.arrivals, ..Entry::default() }, Footprint::default())
        });
        let published = Published::of(&entry);
        change(&mut entry);
        entry.tidy();
        self.peers.update(name, &published, &Published::of(&entry), &mut woken.leases);
        match entry.waiting_node() {
            Some(_) => self.waiting.insert(entry.arrival, name.clone()),
            None => self.waiting.remove(&entry.arrival),
        };
        let after = entry.footprint();
        if !entry.is_empty() {
            self.entries.insert(name.clone(), (entry, after.clone()));
        }
        woken.leases.push(name.clone());

        if (&before.subnets, before.is_refused) != (&after.subnets, after.is_refused) {
            before.subnets.keys().for_each(|subnet| self.holders.remove(*subnet, name));
            after.subnets.keys().for_each(|subnet| self.holders.insert(*subnet, name.clone()));
            let touched: BTreeSet<_> = before.subnets.keys().chain(after.subnets.keys()).collect();
            touched.into_iter().for_each(|subnet| self.refresh(*subnet, &mut woken));
        }
        if before.addresses != after.addresses {
            self.move_barrier(&Barrier::AddressOf(name.clone()), &before.addresses, &after.addresses, &mut woken);
        }
        if before.tunnels != after.tunnels {
            before.tunnels.keys().for_each(|tunnel| self.tunnels.remove(tunnel, name));
            after.tunnels.keys().for_each(|tunnel| self.tunnels.insert(*tunnel, name.clone()));
            let touched = before.tunnels.keys().chain(after.tunnels.keys());
            woken.leases.extend(touched.flat_map(|tunnel| self.tunnels.get(tunnel)).cloned());
        }
        self.sort_into_pools(name, &mut woken);
        woken
    }

    fn move_barrier(&mut self, barrier: &Barrier, old: &[IpNet], new: &[IpNet], woken: &mut Woken) {
        old.iter().for_each(|range| self.barriers.remove(*range, barrier));
        new.iter().for_each(|range| self.barriers.insert(*range, barrier.clone()));
        old.iter().chain(new).for_each(|range| self.refresh(*range, woken));
    }

    /// Brings the pools up to date with whatever has changed in `range`, and wakes all who are in it.
    fn refresh(&mut self, range: IpNet, woken: &mut Woken) {
        let Self { entries, pools, holders, barriers, pool_ranges, waiting, .. } = self;
        woken.leases.extend(holders.overlapping(range).map(|(_, holder)| holder.clone()));
        woken.leases.extend(barriers.overlapping(range).filter_map(|(_, barrier)| match barrier {
            Barrier::AddressOf(node) => Some(node.clone()),
            _ => None,
        }));
        let barred = |region| barriers.overlapping(region).map(|(range, _)| range).collect();
        let is_refused = |holder: &Name| entries.get(holder).is_some_and(|(_, footprint)| footprint.is_refused);
        for (_, name) in pool_ranges.overlapping(range) {
            woken.pools.push(name.clone());
            for family in pools.get_mut(name).into_iter().flat_map(|pool| &mut pool.families) {
                let mask = family.mask;
                let counts = |(subnet, holder): &(IpNet, &Name)| subnet.prefix_len() >= mask || !is_refused(holder);
                let taken = |region| holders.overlapping(region).filter(counts).map(|(subnet, _)| subnet).collect();
                if family.refresh(range, barred, taken) {
                    woken.leases.extend(waiting.values().cloned());
                }
            }
        }
    }

    /// The Node, if neither a pool nor a pin gave it its subnets.
    fn unpooled_node<'a>(&self, entry: &'a Entry) -> Option<&'a Arc<Node>> {
        let cidrs = entry.pod_cidrs();
        let is_unpooled = !cidrs.is_empty() && cidrs.iter().all(|cidr| self.pool_of(*cidr).is_none());
        entry.node.as_ref().filter(|_| is_unpooled && entry.pin().is_empty())
    }

    fn sort_into_pools(&mut self, name: &Name, woken: &mut Woken) {
        let entry = self.entry(name);
        let unpooled = entry.and_then(|entry| self.unpooled_node(entry)).cloned();
        let claims = entry.into_iter().flat_map(|entry| entry.claims.values()).filter(|claim| claim.is_ours());
        let homes: Vec<_> = claims.filter_map(|claim| Some(self.pool_of(claim.subnet)?.name().clone())).collect();
        let set =
            |names: &mut BTreeSet<Name>, belongs| if belongs { names.insert(name.clone()) } else { names.remove(name) };
        for (pool_name, pool) in &mut self.pools {
            let is_served_by_others = unpooled.as_ref().is_some_and(|node| pool.is_open_to(node));
            if set(&mut pool.members, homes.contains(pool_name)) | set(&mut pool.served_by_others, is_served_by_others)
            {
                woken.pools.push(pool_name.clone());
            }
        }
    }
}
