//! One SubnetPool, and which of its subnets are free.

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
    api::{PoolUsage, SubnetPoolSpec, reasons::subnet::PoolReason},
    controller::conditions::{self, READY},
    k8s::{
        selector::Selector,
        view::{Node, SubnetPool},
    },
    subnet::Name,
};

/// The largest count that stays exact in tools that read JSON numbers as floats.
const MAX_COUNT: u64 = 1 << 53;

pub struct Pool {
    pub object: Arc<SubnetPool>,
    /// Sorts pools from the oldest to the newest. Of those created in the same second, a pool that was already serving
    /// comes first, so that a new leader does not reverse which of two overlapping pools wins.
    pub creation_order: (Timestamp, bool, u64),
    /// The node selector, or a message that says why the spec is invalid.
    pub selector: Result<Selector, String>,
    /// IPv4 comes first. Empty if the spec is invalid.
    pub families: Vec<FamilySubnets>,
    /// The nodes that have a claim in this pool.
    pub members: BTreeSet<Name>,
    /// The nodes that this pool selects, but that got their subnets from another allocator.
    pub foreign_nodes: BTreeSet<Name>,
}

impl Pool {
    pub(super) fn new(object: Arc<SubnetPool>, sequence: u64) -> Self {
        let (selector, families) = match parse_spec(&object) {
            Ok((selector, families)) => (Ok(selector), families),
            Err(message) => (Err(message), Vec::new()),
        };
        let ready = conditions::find(&object.status.conditions, READY);
        let was_not_serving = ready.is_none_or(|ready| ready.reason.parse() == Ok(PoolReason::Overlap));
        let creation_order = (object.meta.created, was_not_serving, sequence);
        Self { object, creation_order, selector, families, members: BTreeSet::new(), foreign_nodes: BTreeSet::new() }
    }

    pub fn name(&self) -> &Name {
        &self.object.meta.key.name
    }

    pub fn spec(&self) -> Option<&SubnetPoolSpec> {
        self.object.spec.as_ref().ok()
    }

    pub(super) fn cidrs(&self) -> impl Iterator<Item = IpNet> {
        self.families.iter().flat_map(|family| family.cidrs.iter().copied())
    }

    pub(super) fn excludes(&self, range: IpNet) -> bool {
        self.spec().is_some_and(|spec| spec.exclude.iter().any(|excluded| excluded.net().contains(&range)))
    }

    /// Whether the pool would serve this node, provided that it has room and overlaps no older pool.
    pub(super) fn accepts(&self, node: &Node) -> bool {
        self.selector.as_ref().is_ok_and(|selector| selector.matches(&node.labels))
            && self.spec().is_some_and(|spec| !spec.disabled)
            && !self.object.meta.deleting
    }
}

fn parse_spec(pool: &SubnetPool) -> Result<(Selector, Vec<FamilySubnets>), String> {
    let spec = pool.spec.as_ref().map_err(Clone::clone)?;
    let selector = Selector::new(spec.node_selector.as_ref()).map_err(|error| format!("In the spec, {error}."))?;
    let (ipv4, ipv6) = (FamilySubnets::new(spec, true)?, FamilySubnets::new(spec, false)?);
    Ok((selector, ipv4.into_iter().chain(ipv6).collect()))
}

/// A pool's subnets of one address family.
///
/// Each subnet has a number, which is its address without the host bits. The sets store runs of consecutive numbers, so
/// memory grows with the allocations and not with the size of the pool.
pub struct FamilySubnets {
    pub is_v4: bool,
    /// The prefix length of each subnet.
    pub(super) mask_size: u8,
    cidrs: Vec<IpNet>,
    exclude: Vec<IpNet>,
    /// The subnets that are neither excluded nor blocked.
    usable: RangeSet<u128>,
    /// The usable subnets that no node has taken.
    free: RangeSet<u128>,
}

impl FamilySubnets {
    /// `None` if the pool has no range of this family. No subnet is free before the first [`Self::refresh`].
    fn new(spec: &SubnetPoolSpec, v4: bool) -> Result<Option<Self>, String> {
        let cidrs: Vec<_> = spec.cidrs.iter().map(|cidr| cidr.net()).filter(|cidr| is_v4(*cidr) == v4).collect();
        if cidrs.is_empty() {
            return Ok(None);
        }
        let mask_size = if v4 { spec.node_mask_size.ipv4 } else { spec.node_mask_size.ipv6 };
        for cidr in &cidrs {
            let possible_sizes = cidr.prefix_len().max(1)..cidr.max_prefix_len();
            if !possible_sizes.contains(&mask_size) {
                return Err(format!(
                    "The range {cidr} cannot be divided into /{mask_size} subnets. Recreate the pool."
                ));
            }
        }
        let exclude = spec.exclude.iter().map(|cidr| cidr.net()).collect();
        Ok(Some(Self { is_v4: v4, mask_size, cidrs, exclude, usable: RangeSet::new(), free: RangeSet::new() }))
    }

    fn host_bits(&self) -> u8 {
        (if self.is_v4 { 32 } else { 128 }) - self.mask_size
    }

    /// The numbers of the subnets that `range` overlaps.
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
        IpNet::new(address, self.mask_size).ok()
    }

    /// Recomputes the subnets that `changed` overlaps, and returns whether any of them has become free.
    /// `blocked_in` and `taken_in` list the blocked ranges and the nodes' subnets that overlap their argument.
    pub(super) fn refresh(
        &mut self,
        changed: IpNet,
        blocked_in: impl Fn(IpNet) -> Vec<IpNet>,
        taken_in: impl Fn(IpNet) -> Vec<IpNet>,
    ) -> bool {
        // A change to part of a subnet, such as one address, affects that whole subnet.
        let prefix_len = changed.prefix_len().min(self.mask_size);
        let changed = IpNet::new(changed.addr(), prefix_len).map_or(changed, |widened| widened.trunc());
        let mut has_freed_subnets = false;
        for cidr in self.cidrs.iter().filter(|cidr| overlap(**cidr, changed)) {
            let region = if cidr.contains(&changed) { changed } else { *cidr };
            let numbers = self.numbers(region);

            let mut usable = RangeSet::from([numbers.clone()]);
            let excluded = self.exclude.iter().copied().filter(|range| overlap(*range, region));
            excluded.chain(blocked_in(region)).for_each(|range| usable.remove(self.numbers(range)));
            let mut free = usable.clone();
            taken_in(region).into_iter().for_each(|subnet| free.remove(self.numbers(subnet)));

            has_freed_subnets |= free.iter().any(|run| self.free.gaps(run).next().is_some());
            for (whole_pool, in_region) in [(&mut self.usable, usable), (&mut self.free, free)] {
                whole_pool.remove(numbers.clone());
                whole_pool.extend(in_region);
            }
        }
        has_freed_subnets
    }

    pub fn usage(&self) -> PoolUsage {
        let size = |set: &RangeSet<u128>| set.iter().map(|run| run.end - run.start).sum::<u128>();
        let capped = |size: u128| u64::try_from(size).map_or(MAX_COUNT, |size| size.min(MAX_COUNT));
        let capacity = size(&self.usable);
        PoolUsage { capacity: capped(capacity), allocated: capped(capacity - size(&self.free)) }
    }
}
