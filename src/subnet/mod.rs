//! The subnet component, which gives each node its pod subnets.
//!
//! ```text
//! Nodes, SubnetLeases, claims, ──▶ AllocationIndex ──▶ subnet_lease controller ──▶ one write ─┐
//! SubnetPools, ServiceCIDRs          ▲           └───▶ subnet_pool controller                 │
//!                                    └────────────────────────────────────────────────────────┘
//! ```
//!
//! Start with [`controllers`]. [`allocator`] decides which subnets a node gets, and [`connected`] whether its pod
//! network works.

mod allocator;
pub mod announcement;
mod connected;
mod context;
mod controllers;
mod crd_retry;
mod lease_status;
mod lease_writes;
mod metrics;
#[cfg(test)]
mod tests;
mod views;

use std::sync::Arc;

use context::{Caches, Context, SharedIndex};
use controllers::{subnet_lease::SubnetLeaseReconciler, subnet_pool::SubnetPoolReconciler};
use metrics::Gauges;

use crate::{
    api::reasons::subnet::LeaseReason,
    controller::{self, Reconciler, conditions::ConditionUpdate, writer::Writer},
    daemon::health::ReadinessCheck,
    operator::Operator,
};

/// The name of a SubnetPool, or the name that a Node and its SubnetLease share.
type Name = Arc<str>;
type LeaseCondition = ConditionUpdate<LeaseReason>;

/// Every replica keeps its caches warm, and the leader also runs the controllers.
pub async fn run(operator: Operator, ready: ReadinessCheck) {
    let caches = Caches::start(&operator);
    let gauges = Gauges::register(&operator.metrics);
    caches.synced().await;
    ready.mark_ready();
    operator.while_leader(|writer| run_controllers(&operator, &caches, &gauges, writer)).await;
}

async fn run_controllers(operator: &Operator, caches: &Caches, gauges: &Gauges, writer: Writer) {
    let lease_queue = SubnetLeaseReconciler::new_queue(&operator.metrics);
    let pool_queue = SubnetPoolReconciler::new_queue(&operator.metrics);
    let index = SharedIndex::new(lease_queue.clone(), pool_queue.clone());
    let context = Context { operator, caches, gauges, writer, index };
    let (leases, pools) = (SubnetLeaseReconciler::new(&context), SubnetPoolReconciler { context: &context });
    tokio::join!(controller::run_with_queue(&leases, &lease_queue), controller::run_with_queue(&pools, &pool_queue));
}
