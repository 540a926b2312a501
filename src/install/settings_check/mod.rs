//! Holds the settings against the cluster, which the schema cannot see.

mod no_effect;
mod outage;

use std::{sync::Arc, time::Duration};

use ipnet::IpNet;
pub use no_effect::find as without_effect;
pub use outage::refuse_outage;

use crate::{
    controller::Queue,
    k8s::{
        cache::{Cache, CacheFactory, Change, Scope, Subscription},
        key::ObjectKey,
        kind,
        view::{Node, SubnetPool},
    },
    settings::{NetworkSettings, config_key},
};

/// The checks read every Node, so a burst of changes must lead to one of them.
const BATCH_DELAY: Duration = Duration::from_secs(2);

/// What the checks know of the cluster.
#[derive(Default)]
pub struct ClusterFacts {
    pub nodes: Vec<Arc<Node>>,
    pub pool_ranges: Vec<IpNet>,
    /// The SubnetPool CRD is missing, so the pools are not known.
    pub lacks_pools: bool,
}

/// With none of these set, no node can make a setting wrong.
pub fn depends_on_nodes(network: &NetworkSettings) -> bool {
    network.mtu.is_some()
        || network.vni > outage::LARGEST_IPV6_VNI
        || !network.cluster_cidrs.is_empty()
        || !network.agent.iface.trim().is_empty()
        || !network.agent.ifaces.is_empty()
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
        let (for_nodes, for_pools) = (queue.clone(), queue.clone());
        let subscriptions = [
            nodes.subscribe(move |Change { old, new, .. }| {
                if old.map(|node| facts_of(node)) != new.map(|node| facts_of(node)) {
                    for_nodes.add_after(config_key(), BATCH_DELAY);
                }
            }),
            pools.subscribe(move |Change { old, new, .. }| {
                if old.map(|pool| &pool.spec) != new.map(|pool| &pool.spec) {
                    for_pools.add_after(config_key(), BATCH_DELAY);
                }
            }),
        ];
        Self { nodes, pools, _subscriptions: subscriptions }
    }

    pub async fn gather(self: Arc<Self>) -> ClusterFacts {
        tokio::join!(self.nodes.synced(), self.pools.synced_or_crd_missing());
        let mut pool_ranges = Vec::new();
        for pool in self.pools.all() {
            pool_ranges.extend(pool.spec.iter().flat_map(|spec| &spec.cidrs).map(|cidr| cidr.net()));
        }
        ClusterFacts { nodes: self.nodes.all(), pool_ranges, lacks_pools: !self.pools.is_synced() }
    }
}

fn facts_of(node: &Node) -> impl PartialEq {
    (&node.pod_cidrs, node.agent_report.as_ref().map(|report| (&report.interfaces, report.has_iface_flag)))
}

#[cfg(test)]
mod tests;
