//! A pool's status and finalizer.

use k8s_openapi::jiff::Timestamp;

use crate::{
    api::SubnetPoolStatus,
    controller::{
        conditions,
        conditions::{ConditionUpdate, EXHAUSTED, FOREIGN_ALLOCATOR, OVERLAP, READY},
        queue::Outcome,
    },
    subnet::{
        Context, Gauges, Name,
        allocator::{index::Ledger, pool::Pool},
    },
};

const IN_USE: &str = "moorline.dev/in-use";

pub async fn reconcile(context: &Context<'_>, name: Name) -> Outcome {
    let planned = {
        let ledger = context.books.ledger.lock();
        let plan =
            |pool: &Pool| (pool.object.clone(), !pool.members.is_empty(), status(&ledger, pool, Timestamp::now()));
        ledger.pools.get(&name).map(plan)
    };
    measure(context.gauges, &name, planned.as_ref().map(|(.., status)| status));
    let Some((pool, is_in_use, status)) = planned else { return Ok(None) };
    let (writer, pools) = (&context.writer, &context.caches.pools);
    // A finalizer cannot be added to an object that is being deleted.
    if is_in_use != pool.meta.has_finalizer(IN_USE) && !(is_in_use && pool.meta.deleting) {
        writer.set_finalizer(pools, &pool.meta, IN_USE, is_in_use).await?;
    } else {
        writer.update_status(pools, &pool, status).await?;
    }
    Ok(None)
}

pub fn status(ledger: &Ledger, pool: &Pool, now: Timestamp) -> SubnetPoolStatus {
    let exhausted = match pool.families.iter().find(|family| family.first_free().is_none()) {
        Some(family) => {
            let family = if family.is_v4 { "IPv4" } else { "IPv6" };
            ConditionUpdate::new_true(
                EXHAUSTED,
                format!("No {family} subnet is free. Add a range to spec.cidrs, or delete unused Nodes."),
            )
        }
        None => ConditionUpdate::new_false("Available", "The pool has room."),
    };
    let foreign = match pool.served_by_others.first() {
        Some(example) => ConditionUpdate::new_true(
            FOREIGN_ALLOCATOR,
            format!(
                "Nodes that this pool selects, such as {example}, have subnets that no pool gave them. If new nodes \
                 do too, start kube-controller-manager with --allocate-node-cidrs=false."
            ),
        ),
        None => ConditionUpdate::new_false(
            "SoleAllocator",
            "Every node that it selects has its subnets from a pool or a pin, or none yet.",
        ),
    };
    let ready = if let Err(fault) = &pool.selector {
        ConditionUpdate::new_false("Invalid", fault)
    } else if let Some((cidr, older)) = ledger.older_overlapping(pool) {
        let message = format!(
            "It overlaps {cidr} of the older pool {}, so it gives nothing. Delete one of them, or list the shared range under exclude in one.",
            older.name()
        );
        ConditionUpdate::new_false(OVERLAP, message)
    } else if let Some(member) = pool.members.first().filter(|_| pool.object.meta.deleting) {
        let message = format!(
            "It is being deleted, and waits for its nodes, such as {member}, to go. \
             To delete it now, remove the finalizer {IN_USE}; the nodes keep their subnets."
        );
        ConditionUpdate::new_false("InUse", message)
    } else if pool.spec().is_some_and(|spec| spec.disabled) {
        ConditionUpdate::new_true("Disabled", "It keeps its leases and gives no new ones.")
    } else {
        // It works, so Ready holds; the reason shows what to look at.
        let warning = [&exhausted, &foreign].into_iter().find(|verdict| verdict.is_true);
        warning.cloned().unwrap_or_else(|| ConditionUpdate::new_true("Available", "The pool has room."))
    };
    let usage = |is_v4| pool.families.iter().find(|family| family.is_v4 == is_v4).map(|family| family.usage());
    let (meta, previous) = (&pool.object.meta, &pool.object.status.conditions);
    let verdicts = [(READY, ready), (EXHAUSTED, exhausted), (FOREIGN_ALLOCATOR, foreign)];
    SubnetPoolStatus {
        observed_generation: Some(meta.generation),
        ipv4: usage(true),
        ipv6: usage(false),
        conditions: conditions::build(previous, meta.generation, now, verdicts),
    }
}

fn measure(gauges: &Gauges, pool: &str, status: Option<&SubnetPoolStatus>) {
    for (family, usage) in
        [("ipv4", status.and_then(|status| status.ipv4)), ("ipv6", status.and_then(|status| status.ipv6))]
    {
        for (state, count) in
            [("capacity", usage.map(|usage| usage.capacity)), ("allocated", usage.map(|usage| usage.allocated))]
        {
            let labels = [("pool", pool.into()), ("family", family.into()), ("state", state.into())];
            match count.and_then(|count| count.try_into().ok()) {
                Some(count) => drop(gauges.pool_subnets.get_or_create(&labels).set(count)),
                None => drop(gauges.pool_subnets.remove(&labels)),
            }
        }
    }
}
