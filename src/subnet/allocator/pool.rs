//! One pool's free subnets, kept as runs so that memory follows use and not the pool's size.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::Range,
    sync::Arc,
};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use rangemap::RangeSet;

use super::ranges::{is_v4, overlap};
use crate::{
    api::{PoolUsage, SubnetPoolSpec},
    controller::{conditions, conditions::READY},
    k8s::{
        selector::Selector,
        view::{Node, SubnetPool},
    },
    subnet::Name,
};

/// The largest count that survives tools which read JSON numbers as floats.
const MAX_COUNT: u64 = 1 << 53;

pub struct Pool {
    pub object: Arc<SubnetPool>,
    /// Lower is older. Within one second, a pool that was already in force comes first.
    pub age: (Timestamp, bool, u64),
    /// The error is a message for `Ready`.
    pub selector: Result<Selector, String>,
    /// IPv4 first; empty if the spec is invalid.
    pub families: Vec<Family>,
    /// The nodes that have a claim in it.
    pub members: BTreeSet<Name>,
    /// The nodes that it selects, and that got their subnets from someone else.
    pub served_by_others: BTreeSet<Name>,
}

impl Pool {
    pub fn new(object: Arc<SubnetPool>, arrival: u64) -> Self {
        let parsed = object.spec.as_ref().map_err(Clone::clone).and_then(|spec| {
            let selector =
                Selector::new(spec.node_selector.as_ref()).map_err(|fault| format!("In the spec, {fault}."))?;
            let families = [true, false].into_iter().filter_map(|is_v4| Family::new(spec, is_v4).transpose());
            Ok((selector, families.collect::<Result<_, _>>()?))
        });
        let (selector, families) = match parsed {
            Ok((selector, families)) => (Ok(selector), families),
            Err(fault) => (Err(fault), Vec::new()),
        };
        let is_new = conditions::find(&object.status.conditions, READY).is_none_or(|ready| ready.reason == "Overlap");
        let age = (object.meta.created, is_new, arrival);
        Self { object, age, selector, families, members: BTreeSet::new(), served_by_others: BTreeSet::new() }
    }

    pub fn name(&self) -> &Name {
        &self.object.meta.key.name
    }

    pub fn spec(&self) -> Option<&SubnetPoolSpec> {
        self.object.spec.as_ref().ok()
    }

    pub fn cidrs(&self) -> impl Iterator<Item = IpNet> {
        self.families.iter().flat_map(|family| family.cidrs.iter().copied())
    }

    pub fn excludes(&self, range: IpNet) -> bool {
        self.spec().is_some_and(|spec| spec.exclude.iter().any(|excluded| excluded.net().contains(&range)))
    }

    /// Whether it would serve this node, given room and no overlap.
    pub fn is_open_to(&self, node: &Node) -> bool {
        self.selector.as_ref().is_ok_and(|selector| selector.matches(&node.labels))
            && self.spec().is_some_and(|spec| !spec.disabled)
            && !self.object.meta.deleting
    }
}

/// The subnets of one address family, each known by its number: its address less the host bits.
pub struct Family {
    pub is_v4: bool,
    pub mask: u8,
    cidrs: Vec<IpNet>,
    exclude: Vec<IpNet>,
    usable: RangeSet<u128>,
    free: RangeSet<u128>,
}

impl Family {
    fn new(spec: &SubnetPoolSpec, v4: bool) -> Result<Option<Self>, String> {
        let cidrs: Vec<_> = spec.cidrs.iter().map(|cidr| cidr.net()).filter(|cidr| is_v4(*cidr) == v4).collect();
        let mask = if v4 { spec.node_mask_size.ipv4 } else { spec.node_mask_size.ipv6 };
        if let Some(cidr) = cidrs.iter().find(|cidr| !(cidr.prefix_len().max(1)..cidr.max_prefix_len()).contains(&mask))
        {
            return Err(format!("The range {cidr} cannot be cut into /{mask} subnets. Make the pool again."));
        }
        let exclude = spec.exclude.iter().map(|cidr| cidr.net()).collect();
        let family = Self { is_v4: v4, mask, cidrs, exclude, usable: RangeSet::new(), free: RangeSet::new() };
        Ok(Some(family).filter(|family| !family.cidrs.is_empty()))
    }

    fn host_bits(&self) -> u8 {
        (if self.is_v4 { 32 } else { 128 }) - self.mask
    }

    /// The subnets that `range` touches.
    fn numbers(&self, range: IpNet) -> Range<u128> {
        let number = |address| match address {
            IpAddr::V4(address) => u128::from(address.to_bits()) >> self.host_bits(),
            IpAddr::V6(address) => address.to_bits() >> self.host_bits(),
        };
        number(range.network())..number(range.broadcast()) + 1
    }

    pub fn first_free(&self) -> Option<IpNet> {
        let bits = self.free.first()?.start << self.host_bits();
        let address: IpAddr = if self.is_v4 {
            Ipv4Addr::from_bits(bits.try_into().ok()?).into()
        } else {
            Ipv6Addr::from_bits(bits).into()
        };
        IpNet::new(address, self.mask).ok()
    }

    /// Works out anew the subnets that `changed` touches, and returns whether any became free.
    /// `barred` and `taken` give the ranges that overlap their argument.
    pub fn refresh(
        &mut self,
        changed: IpNet,
        barred: impl Fn(IpNet) -> Vec<IpNet>,
        taken: impl Fn(IpNet) -> Vec<IpNet>,
    ) -> bool {
        let widened =
            IpNet::new(changed.addr(), changed.prefix_len().min(self.mask)).map_or(changed, |net| net.trunc());
        let narrower = |cidr: &IpNet| if cidr.contains(&widened) { widened } else { *cidr };
        let regions: Vec<_> = self.cidrs.iter().filter(|cidr| overlap(**cidr, widened)).map(narrower).collect();
        let mut freed = false;
        for region in regions {
            let numbers = self.numbers(region);
            let without = |mut set: RangeSet<u128>, ranges: Vec<IpNet>| {
                ranges.into_iter().for_each(|range| set.remove(self.numbers(range)));
                set
            };
            let excluded = self.exclude.iter().copied().filter(|range| overlap(*range, region));
            let usable = without([numbers.clone()].into(), excluded.chain(barred(region)).collect());
            let free = without(usable.clone(), taken(region));
            freed |= free.iter().any(|run| self.free.gaps(run).next().is_some());
            for (set, part) in [(&mut self.usable, usable), (&mut self.free, free)] {
                set.remove(numbers.clone());
                set.extend(part);
            }
        }
        freed
    }

    pub fn usage(&self) -> PoolUsage {
        let size = |set: &RangeSet<u128>| set.iter().map(|run| run.end - run.start).sum::<u128>();
        let count = |size: u128| u64::try_from(size).map_or(MAX_COUNT, |size| size.min(MAX_COUNT));
        let capacity = size(&self.usable);
        PoolUsage { capacity: count(capacity), allocated: count(capacity - size(&self.free)) }
    }
}
