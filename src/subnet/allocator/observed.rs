//! The input from which one node's SubnetLease is planned.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::{entry::NodeEntry, index::AllocationIndex, pool::Pool, validator::Validator};
use crate::{settings::NetworkSettings, subnet::Name};

/// What one reconcile knows: the node's own objects, the rest of the cluster, the settings and the time.
pub struct Observed<'a> {
    pub name: &'a Name,
    pub entry: &'a NodeEntry,
    pub index: &'a AllocationIndex,
    pub settings: &'a NetworkSettings,
    pub now: Timestamp,
}

impl Observed<'_> {
    pub fn validator(&self) -> Validator<'_> {
        Validator { name: self.name, index: self.index, cluster_cidrs: &self.settings.cluster_cidrs }
    }

    /// The pool in which the node's subnets lie.
    pub fn pool(&self) -> Option<&Pool> {
        self.entry.desired_subnets().into_iter().find_map(|subnet| self.index.pool_of(subnet))
    }

    /// How long the node's subnets are kept after its Node is deleted.
    pub fn release_after(&self) -> Duration {
        self.pool().and_then(Pool::spec).map(|spec| spec.release_after.into()).unwrap_or_default()
    }
}
