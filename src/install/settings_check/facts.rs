//! Gathers the Nodes and SubnetPools that the checks read.

use std::{sync::Arc, time::Duration};

use ipnet::IpNet;

use crate::{
    controller::Queue,
    k8s::{
        cache::{Cache, CacheFactory, Change, Scope, Subscription},
        key::ObjectKey,
        kind,
        view::{Node, SubnetPool},
    },
    settings::config_key,
};

/// The checks read every Node, so a burst of changes must trigger only one reconcile.
const BATCH_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ClusterFacts {
    pub nodes: Vec<Arc<Node>>,
    pub pool_ranges: Vec<IpNet>,
    /// The SubnetPool CRD is missing, so an empty `pool_ranges` means nothing.
    pub pools_unknown: bool,
}

/// Shares the caches of the subnet controllers, and queues the MoorlineConfig when a fact changes.
pub struct FactSource {
    nodes: Cache<Node>,
    pools: Cache<SubnetPool>,
    _subscriptions: [Subscription; 2],
}

impl FactSource {
    pub fn new(cache_factory: &CacheFactory, queue: &Queue<ObjectKey>) -> Self {
        let nodes: Cache<Node> = cache_factory.cache(Scope::all(&kind::NODE));
        let pools: Cache<SubnetPool> = cache_factory.cache(Scope::all(&kind::SUBNET_POOL).retaining());
        let (node_queue, pool_queue) = (queue.clone(), queue.clone());
        let subscriptions = [
            nodes.subscribe(move |Change { old, new, .. }| {
                if old.map(|node| checked_fields(node)) != new.map(|node| checked_fields(node)) {
                    node_queue.add_after(config_key(), BATCH_DELAY);
                }
            }),
            pools.subscribe(move |Change { old, new, .. }| {
                if old.map(|pool| &pool.spec) != new.map(|pool| &pool.spec) {
                    pool_queue.add_after(config_key(), BATCH_DELAY);
                }
            }),
        ];
        Self { nodes, pools, _subscriptions: subscriptions }
    }

    pub async fn gather(&self) -> ClusterFacts {
        tokio::join!(self.nodes.synced(), self.pools.synced_or_crd_missing());
        let mut pool_ranges = Vec::new();
        for pool in self.pools.all() {
            pool_ranges.extend(pool.spec.iter().flat_map(|spec| &spec.cidrs).map(|cidr| cidr.net()));
        }
        ClusterFacts { nodes: self.nodes.all(), pool_ranges, pools_unknown: !self.pools.is_synced() }
    }
}

/// The fields of a Node that the checks read.
fn checked_fields(node: &Node) -> impl PartialEq {
    let report = node.agent_report.as_ref().map(|report| (&report.interfaces, report.has_iface_flag, report.wireguard));
    let backend = node.annotations.get(crate::wellknown::flannel::BACKEND_TYPE);
    (&node.pod_cidrs, report, backend, node.has_agent_condition, node.ready)
}
