//! The SubnetPool controller. Its key is a pool's name.
//!
//! - **Watches** SubnetPools, and the nodes, claims and ServiceCIDRs in their ranges, all through the shared index.
//! - **Owns** nothing.
//! - **Writes** the pool's status, and a finalizer that blocks the pool's deletion while nodes have subnets in it.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use crate::{
    api::{SubnetPoolStatus, reasons::subnet::PoolReason},
    controller::{
        Action, Queue, ReconcileError, Reconciler, Watch,
        conditions::{self, ConditionUpdate, EXHAUSTED, FOREIGN_ALLOCATOR, READY},
    },
    k8s::view::SubnetPool,
    subnet::{
        Name,
        allocator::{AllocationIndex, Pool},
        context::Context,
    },
};

const IN_USE_FINALIZER: &str = "moorline.dev/in-use";

pub struct SubnetPoolReconciler<'a> {
    pub context: &'a Context<'a>,
}

impl Reconciler for SubnetPoolReconciler<'_> {
    const NAME: &'static str = "subnet_pool";
    const CONCURRENCY: usize = 2;
    type Key = Name;

    /// `SharedIndex::enqueue` fills this queue. The SubnetLease controller's watches feed that index, pools included,
    /// because no lease may be reconciled before the index has seen every cache.
    fn watches<'a>(&'a self, _queue: &'a Queue<Name>) -> Vec<Watch<'a>> {
        Vec::new()
    }

    async fn reconcile(&self, name: Name) -> Result<Action, ReconcileError> {
        let Context { caches, gauges, index, writer, .. } = self.context;
        let plan = plan(&index.lock(), &name, Timestamp::now());
        gauges.set_pool_usage(&name, plan.as_ref().map(|plan| &plan.status));
        let Some(Plan { pool, needs_finalizer, status }) = plan else { return Ok(Action::AwaitChange) };

        let patched = writer.sync_finalizer(&caches.pools, &pool.meta, IN_USE_FINALIZER, needs_finalizer).await?;
        if patched {
            // The patch triggers another reconcile, which writes the status.
            return Ok(Action::AwaitChange);
        }
        writer.update_status(&caches.pools, &pool, status).await?;
        Ok(Action::AwaitChange)
    }
}

pub struct Plan {
    /// The version of the pool that the plan is based on.
    pool: Arc<SubnetPool>,
    needs_finalizer: bool,
    pub status: SubnetPoolStatus,
}

/// `None` if there is no such pool.
pub fn plan(index: &AllocationIndex, name: &str, now: Timestamp) -> Option<Plan> {
    let pool = index.pools.get(name)?;
    let (exhausted, foreign) = (exhausted_condition(pool), foreign_allocator_condition(pool));
    let ready = ready_condition(index, pool, [&exhausted, &foreign]);
    let updates = [(READY, ready), (EXHAUSTED, exhausted), (FOREIGN_ALLOCATOR, foreign)];
    let usage = |is_v4| pool.families.iter().find(|family| family.is_v4 == is_v4).map(|family| family.usage());
    let generation = pool.object.meta.generation;
    let status = SubnetPoolStatus {
        observed_generation: Some(generation),
        ipv4: usage(true),
        ipv6: usage(false),
        conditions: conditions::build(&pool.object.status.conditions, generation, now, updates),
    };
    Some(Plan { pool: pool.object.clone(), needs_finalizer: !pool.members.is_empty(), status })
}

type PoolCondition = ConditionUpdate<PoolReason>;

fn ready_condition(index: &AllocationIndex, pool: &Pool, warnings: [&PoolCondition; 2]) -> PoolCondition {
    if let Err(message) = &pool.selector {
        return ConditionUpdate::new_false(PoolReason::Invalid, message);
    }
    if let Some((cidr, older)) = index.older_overlap(pool) {
        let message = format!(
            "This pool overlaps {cidr} of the older pool {}, so it allocates no subnets. \
             Delete one of the two pools, or add the shared range to the spec.exclude of either.",
            older.name()
        );
        return ConditionUpdate::new_false(PoolReason::Overlap, message);
    }
    if pool.object.meta.deleting
        && let Some(member) = pool.members.first()
    {
        let message = format!(
            "This pool is being deleted, but nodes such as {member} still have subnets in it. \
             To delete the pool now, remove the finalizer {IN_USE_FINALIZER}; the nodes keep their subnets."
        );
        return ConditionUpdate::new_false(PoolReason::InUse, message);
    }
    if pool.spec().is_some_and(|spec| spec.disabled) {
        let message = "This pool is disabled. Nodes keep their subnets, and no new subnets are allocated.";
        return ConditionUpdate::new_true(PoolReason::Disabled, message);
    }
    // The pool works, so Ready is true. It repeats a warning's reason, so that `kubectl get` shows that warning.
    match warnings.into_iter().find(|warning| warning.is_true) {
        Some(warning) => warning.clone(),
        None => ConditionUpdate::new_true(PoolReason::Available, "The pool has room."),
    }
}

fn exhausted_condition(pool: &Pool) -> PoolCondition {
    let Some(full) = pool.families.iter().find(|family| family.first_free().is_none()) else {
        return ConditionUpdate::new_false(PoolReason::Available, "The pool has room.");
    };
    let family = if full.is_v4 { "IPv4" } else { "IPv6" };
    let message = if full.usage().capacity == 0 {
        format!(
            "Every {family} subnet overlaps spec.exclude, a Service range or a node's address. \
             Add another range to spec.cidrs."
        )
    } else {
        format!("No {family} subnet is free. Add a range to spec.cidrs, or delete unused Nodes.")
    };
    ConditionUpdate::new_true(PoolReason::Exhausted, message)
}

fn foreign_allocator_condition(pool: &Pool) -> PoolCondition {
    let Some(example) = pool.foreign_nodes.first() else {
        let message = "No node that this pool selects has subnets from another allocator.";
        return ConditionUpdate::new_false(PoolReason::SoleAllocator, message);
    };
    let message = format!(
        "Nodes that this pool selects, such as {example}, have subnets that no pool gave them. If new nodes do too, \
         start kube-controller-manager with --allocate-node-cidrs=false."
    );
    ConditionUpdate::new_true(PoolReason::ForeignAllocator, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::subnet::tests::world::World;

    fn plan_of(world: &mut World, name: &str) -> Plan {
        world.settle();
        plan(&world.index, name, world.now).unwrap()
    }

    fn ready(world: &mut World, name: &str) -> (bool, PoolReason) {
        let found = plan_of(world, name).status.conditions;
        (conditions::is_true(&found, READY), conditions::reason_of(&found, READY).unwrap())
    }

    #[test]
    fn only_a_pool_with_claims_needs_the_finalizer() {
        let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
        assert!(!plan_of(&mut world, "pool").needs_finalizer);
        world.join("a", "");
        assert!(plan_of(&mut world, "pool").needs_finalizer);
        world.set_node("a", None);
        assert!(!plan_of(&mut world, "pool").needs_finalizer);
    }

    #[test]
    fn a_warning_leaves_the_pool_ready() {
        for (pod_cidrs, reason) in [("", PoolReason::Exhausted), ("10.9.0.0/24", PoolReason::ForeignAllocator)] {
            let mut world = World::with_pool("cidrs: [10.0.0.0/24]");
            world.join("a", pod_cidrs);
            assert_eq!(ready(&mut world, "pool"), (true, reason));
        }
    }

    #[test]
    fn the_newer_of_two_overlapping_pools_is_not_ready() {
        let mut world = World::with_pool("cidrs: [10.0.0.0/16]");
        world.add_pool("newer", "cidrs: [10.0.128.0/17]");
        assert_eq!(ready(&mut world, "pool"), (true, PoolReason::Available));
        assert_eq!(ready(&mut world, "newer"), (false, PoolReason::Overlap));
    }
}
