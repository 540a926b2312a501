//! The SubnetLease controller. Its key is a node's name, which is also the name of the node's lease.
//!
//! - **Watches** Nodes, SubnetLeases, claims, SubnetPools, ServiceCIDRs and the settings.
//! - **Owns** a SubnetLease for each Node, and a claim (a `coordination.k8s.io` Lease) for each of the lease's subnets.
//! - **Writes** those objects, the lease's status and finalizer, and the `spec.podCIDRs` of a Node that has none.
//!
//! A reconcile takes one step. The step's response reaches the cache at once, which queues the next reconcile.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

use crate::{
    api::{SubnetLeaseStatus, reasons::subnet::LeaseReason},
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        conditions::{self, ConditionUpdate, READY},
    },
    k8s::{
        cache::Change,
        error::{ApiError, ErrorClass},
        view::{Node, SubnetLease},
    },
    settings::NetworkSettings,
    subnet::{
        Name,
        allocator::{self, Affected, AllocationIndex, Decision, NodeEntry, Observed, Write},
        announcement::Announcement,
        context::Context,
        crd_retry::{self, CrdRetry},
        lease_status, lease_writes,
        views::Claim,
    },
};

pub struct SubnetLeaseReconciler<'a> {
    context: &'a Context<'a>,
    crd_retry: CrdRetry,
}

impl Reconciler for SubnetLeaseReconciler<'_> {
    const NAME: &'static str = "subnet_lease";
    /// Each concurrent write takes a connection, and with it about 60 KiB.
    const CONCURRENCY: usize = 16;
    type Key = Name;

    /// Changes go through the index, which finds the affected leases and pools and fills both controllers' queues.
    fn watches<'a>(&'a self, _queue: &'a Queue<Name>) -> Vec<Watch<'a>> {
        let Context { operator, caches, gauges, index, .. } = self.context;
        vec![
            index.watch(&caches.service_cidrs, |index, change| {
                index.set_service_cidr(&change.key.name, change.old, change.new)
            }),
            index.watch(&caches.nodes, on_node_change),
            index.watch(&caches.leases, |index, change| index.set_lease(&change.key.name, change.new)),
            index.watch(&caches.claims, on_claim_change),
            index.watch(&caches.pools, |index, change| index.set_pool(&change.key.name, change.new)),
            Watch::channel(caches.pools.last_error(), || {
                let is_missing = *caches.pools.last_error().borrow() == Some(ApiError::CrdsMissing);
                index.update(|index| index.set_pool_crd_missing(is_missing));
            }),
            Watch::channel(operator.settings.clone(), || index.enqueue_all_leases()),
            gauges.track_lease_states(&caches.leases).into(),
            gauges.track_unconnected_nodes(&caches.leases).into(),
        ]
    }

    async fn reconcile(&self, name: Name) -> Result<Action, ReconcileError> {
        let Context { operator, index, .. } = self.context;
        let (settings, now) = (operator.settings.borrow().clone(), Timestamp::now());
        let planned = plan_and_reserve(&mut index.lock(), &name, &settings.network, now);
        let Some((entry, Plan { step, requeue_after }, affected)) = planned else {
            self.end_crd_retry(&name);
            return Ok(Action::AwaitChange);
        };
        index.enqueue(affected);

        let creates_lease = matches!(step, Step::Write(Write::CreateLease(_)));
        if creates_lease && let Some(action) = self.crd_retry.postpone(&name) {
            return Ok(action);
        }
        let result = match &step {
            Step::Nothing => Ok(()),
            Step::Write(write) => lease_writes::apply(self.context, &name, &entry, write).await,
            Step::UpdateStatus(lease, status) => lease_writes::update_status(self.context, lease, status).await,
        };
        if creates_lease && result.as_ref().is_err_and(crd_retry::is_caused_by_crd) {
            return Ok(self.crd_retry.record_failure(&name));
        }
        self.end_crd_retry(&name);

        if let Err(error) = &result
            && should_report_failure(&entry, &step, error)
        {
            self.report_failure(&name, &entry, &settings.network, now, error).await;
        }
        result?;
        Ok(requeue_after.into())
    }
}

impl<'a> SubnetLeaseReconciler<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        Self { context, crd_retry: CrdRetry::default() }
    }

    fn end_crd_retry(&self, name: &Name) {
        if self.crd_retry.end(name) {
            self.context.index.enqueue_all_leases();
        }
    }

    /// Shows a failed allocation as `Ready=False`. The reconcile is retried anyway, so a failure here is ignored.
    async fn report_failure(
        &self,
        name: &Name,
        entry: &NodeEntry,
        settings: &NetworkSettings,
        now: Timestamp,
        error: &ApiError,
    ) {
        let Context { caches, index, writer, .. } = self.context;
        let Some(lease) = &entry.lease else { return };
        let message = format!("Claiming a subnet or writing it to the Node failed: {error}.");
        let ready = ConditionUpdate::new_false(LeaseReason::WriteFailed, message);
        let (status, _) =
            lease_status::build(&Observed { name, entry, index: &index.lock(), settings, now }, lease, ready);
        let _ = writer.update_status(&caches.leases, lease, status).await;
    }
}

fn on_node_change(index: &mut AllocationIndex, change: Change<Node>) -> Affected {
    if let (Some(old), Some(new)) = (change.old, change.new)
        && old.uid == new.uid
        && old.agent_report != new.agent_report
    {
        index.record_agent_write(&change.key.name, Timestamp::now());
    }
    index.set_node(&change.key.name, change.new)
}

fn on_claim_change(index: &mut AllocationIndex, change: Change<Claim>) -> Affected {
    if let (Some(old), Some(new)) = (change.old, change.new)
        && (old.renewed != new.renewed || old.agent_stopped != new.agent_stopped)
    {
        index.record_agent_write(&new.node(), Timestamp::now());
    }
    index.set_claim(change.old, change.new)
}

fn should_report_failure(entry: &NodeEntry, step: &Step, error: &ApiError) -> bool {
    let is_allocation = matches!(step, Step::Write(Write::CreateClaims(..) | Write::AssignPodCidrs(..)));
    // Peers may be routing to such a node, and would all drop their routes if its lease stopped being Ready.
    let may_be_in_use = !entry.pod_cidrs().is_empty()
        && (conditions::find(entry.conditions(), READY).is_some()
            || Announcement::of(entry.node.as_deref()).announced.is_true);
    // Each status write triggers another reconcile, so reporting an error whose text varies would defeat the backoff.
    let is_reported = entry.ready_reason() == Some(LeaseReason::WriteFailed);
    let is_routine = error.class() == ErrorClass::Conflict;
    is_allocation && !is_routine && !may_be_in_use && !is_reported && !entry.lease_outlived_node()
}

#[derive(Debug, PartialEq)]
pub struct Plan {
    pub step: Step,
    /// When the plan will change through the passing of time alone.
    pub requeue_after: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Write(Write),
    /// The desired status, which is written only if it differs from the lease's.
    UpdateStatus(Arc<SubnetLease>, Box<SubnetLeaseStatus>),
}

/// Runs [`plan`], and reserves the subnets that it is about to claim, so that no concurrent reconcile picks them too.
/// Returns the entry that the plan is based on, the plan, and whatever a dropped reservation affects.
/// Returns `None` if no object has this name.
pub fn plan_and_reserve(
    index: &mut AllocationIndex,
    name: &Name,
    settings: &NetworkSettings,
    now: Timestamp,
) -> Option<(NodeEntry, Plan, Affected)> {
    let reserved_before = index.reserve(name, &[]);
    let entry = index.entry(name)?.clone();
    let plan = plan(&Observed { name, entry: &entry, index, settings, now });
    let reserved = if let Step::Write(Write::CreateClaims(_, subnets)) = &plan.step { &subnets[..] } else { &[] };
    index.reserve(name, reserved);
    let mut affected = Affected::default();
    if reserved_before.iter().any(|subnet| !reserved.contains(subnet)) {
        affected = index.waiting_leases();
        affected.pools.extend(reserved_before.iter().filter_map(|subnet| Some(index.pool_of(*subnet)?.name().clone())));
    }
    Some((entry, plan, affected))
}

fn plan(observed: &Observed) -> Plan {
    match allocator::decide(observed) {
        Decision::Idle { requeue_after } => Plan { step: Step::Nothing, requeue_after },
        Decision::Write(write) => Plan { step: Step::Write(write), requeue_after: None },
        Decision::Report(lease, ready) => {
            let (status, requeue_after) = lease_status::build(observed, lease, ready);
            Plan { step: Step::UpdateStatus(lease.clone(), status.into()), requeue_after }
        }
        Decision::Retain { lease, node_missing_since, until } => {
            let message = format!(
                "The Node is gone. Its subnets are kept for a node of this name until {until}; \
                 to free them sooner, delete their claims."
            );
            let ready = ConditionUpdate::new_false(LeaseReason::NodeMissing, message);
            let (mut status, _) = lease_status::build(observed, lease, ready);
            status.node_missing_since = Some(node_missing_since);
            let requeue_after = Some(until.duration_since(observed.now).unsigned_abs());
            Plan { step: Step::UpdateStatus(lease.clone(), status.into()), requeue_after }
        }
    }
}

/// Scenarios with several nodes are in `subnet::tests`.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::subnet::tests::world::{World, nets};

    fn plan_of(world: &World, name: &str) -> Plan {
        let (index, settings) = (&world.index, &world.settings.network);
        plan(&Observed { name: &name.into(), entry: index.entry(name).unwrap(), index, settings, now: world.now })
    }

    #[test]
    fn a_new_node_gets_a_lease_a_claim_pod_cidrs_then_a_status() {
        let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
        world.join("a", "");
        let (node, subnets) = (world.nodes["a"].clone(), nets("10.0.0.0/24"));
        assert_eq!(plan_of(&world, "a").step, Step::Write(Write::CreateLease(node.clone())));
        world.work(1);
        let lease = world.leases["a"].clone();
        assert_eq!(plan_of(&world, "a").step, Step::Write(Write::CreateClaims(lease, subnets.clone())));
        world.work(1);
        assert_eq!(plan_of(&world, "a").step, Step::Write(Write::AssignPodCidrs(node, subnets)));
        world.work(1);
        let Step::UpdateStatus(_, status) = plan_of(&world, "a").step else { unreachable!() };
        assert_eq!(conditions::reason_of(&status.conditions, READY), Some(LeaseReason::Held));
    }

    #[test]
    fn a_retained_lease_is_requeued_for_its_release() {
        let mut world = World::with_pool("{cidrs: [10.0.0.0/16], releaseAfter: 1h}");
        world.join("a", "");
        world.settle();
        world.set_node("a", None);
        assert_eq!(plan_of(&world, "a").requeue_after.map(|time| time.as_secs()), Some(3600));
    }

    #[test]
    fn a_failed_claim_is_not_reported_on_a_lease_in_use() {
        let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
        let is_reported = |world: &World| {
            let error = ApiError::Refused("no".into());
            should_report_failure(world.index.entry("a").unwrap(), &plan_of(world, "a").step, &error)
        };
        world.join("a", "");
        world.work(1);
        assert!(is_reported(&world));
        world.settle();
        world.set_claim(nets("10.0.0.0/24")[0], None);
        assert!(matches!(plan_of(&world, "a").step, Step::Write(Write::CreateClaims(..))));
        assert!(!is_reported(&world));
    }
}
