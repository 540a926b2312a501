//! What the two subnet controllers share.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use super::{
    Name,
    allocator::{Affected, AllocationIndex},
    metrics::Gauges,
    views::{Claim, ServiceCidr},
};
use crate::{
    controller::{Queue, Watch, writer::Writer},
    k8s::{
        cache::{Cache, Change, Scope, View},
        kind,
        view::{Node, SubnetLease, SubnetPool},
    },
    operator::Operator,
    wellknown::claim,
};

/// Lets a burst of joining nodes cause one write of their pool's status, instead of one write each.
const POOL_STATUS_DELAY: Duration = Duration::from_millis(250);

/// It lasts for one term as leader.
pub struct Context<'a> {
    pub operator: &'a Operator,
    pub caches: &'a Caches,
    pub gauges: &'a Gauges,
    pub writer: Writer,
    pub index: SharedIndex,
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        self.gauges.clear();
    }
}

pub struct Caches {
    pub nodes: Cache<Node>,
    pub leases: Cache<SubnetLease>,
    pub claims: Cache<Claim>,
    pub pools: Cache<SubnetPool>,
    pub service_cidrs: Cache<ServiceCidr>,
}

impl Caches {
    pub fn start(Operator { cache_factory, cluster, .. }: &Operator) -> Self {
        let leases_in_our_namespace = Scope::all(&kind::LEASE).in_namespace(Some(&cluster.namespace));
        Self {
            nodes: cache_factory.cache(Scope::all(&kind::NODE)),
            leases: cache_factory.cache(Scope::all(&kind::SUBNET_LEASE)),
            claims: cache_factory.cache_with(leases_in_our_namespace, |key, json| {
                claim::subnet(&key.name).map(|subnet| Claim::decode(subnet, json)).transpose()
            }),
            pools: cache_factory.cache(Scope::all(&kind::SUBNET_POOL).retaining()),
            service_cidrs: cache_factory.cache(Scope::all(&kind::SERVICE_CIDR).optional()),
        }
    }

    /// Does not wait for a SubnetPool CRD that is missing, because nodes that have podCIDRs need no pool.
    pub async fn synced(&self) {
        let Self { nodes, leases, claims, pools, service_cidrs } = self;
        let pools_synced = pools.synced_or_crd_missing();
        tokio::join!(nodes.synced(), leases.synced(), claims.synced(), pools_synced, service_cidrs.synced());
    }
}

/// The [`AllocationIndex`], with the work queues of the two controllers that read it.
#[derive(Clone)]
pub struct SharedIndex {
    index: Arc<Mutex<AllocationIndex>>,
    lease_queue: Queue<Name>,
    pool_queue: Queue<Name>,
}

impl SharedIndex {
    pub fn new(lease_queue: Queue<Name>, pool_queue: Queue<Name>) -> Self {
        Self { index: Arc::new(Mutex::new(AllocationIndex::starting_at(Timestamp::now()))), lease_queue, pool_queue }
    }

    pub fn lock(&self) -> MutexGuard<'_, AllocationIndex> {
        self.index.lock()
    }

    /// Applies each change in `cache` to the index, and queues the leases and pools that the change affects.
    pub fn watch<T: View>(
        &self,
        cache: &Cache<T>,
        apply: fn(&mut AllocationIndex, Change<T>) -> Affected,
    ) -> Watch<'static> {
        let shared = self.clone();
        cache.subscribe(move |change| shared.update(|index| apply(index, change))).into()
    }

    pub fn update(&self, change: impl FnOnce(&mut AllocationIndex) -> Affected) {
        let affected = change(&mut self.lock());
        self.enqueue(affected);
    }

    pub fn enqueue(&self, affected: Affected) {
        affected.leases.into_iter().for_each(|name| self.lease_queue.add(name));
        affected.pools.into_iter().for_each(|name| self.pool_queue.add_after(name, POOL_STATUS_DELAY));
    }

    pub fn enqueue_all_leases(&self) {
        self.update(|index| index.all_leases());
    }
}
