//! What the operator's components (subnets, DNS, edge and install) share.

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    controller::{election::Leadership, writer::Writer},
    daemon::{health::Health, metrics::Metrics},
    k8s::{cache::CacheFactory, cluster::Cluster},
    settings::Settings,
};

/// The handles that each component is given at start, much like controller-runtime's manager.
#[derive(Clone)]
pub struct Operator {
    pub cluster: Cluster,
    pub cache_factory: CacheFactory,
    pub leadership: Leadership,
    pub settings: watch::Receiver<Arc<Settings>>,
    pub health: Health,
    pub metrics: Metrics,
}

impl Operator {
    /// Runs `work` whenever this replica becomes the leader, and drops it the moment that the lease is in doubt.
    pub async fn while_leader<F: Future<Output = ()>>(&self, mut work: impl FnMut(Writer) -> F) {
        self.leadership.each_term(|term| work(Writer::new(self.cluster.clone(), term, self.metrics.clone()))).await;
    }
}
