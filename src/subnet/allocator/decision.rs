//! Chooses the next write for one node.
//!
//! A new node needs a SubnetLease, then its claims, then podCIDRs on the Node, and last the lease's status. Each
//! decision is only the next of these steps, so a leader that crashes between two leaves a state that the next
//! leader continues from.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use ipnet::IpNet;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use super::{
    observed::Observed,
    pool::{FamilySubnets, Pool},
    ranges::is_v4,
};
use crate::{
    api::reasons::subnet::LeaseReason,
    controller::conditions::{self, ConditionUpdate},
    k8s::{
        cache::end_of_restore_grace,
        owner,
        view::{Node, SubnetLease},
    },
    subnet::{LeaseCondition, announcement::Announcement, views::Claim},
};

/// Keeps the garbage collector from deleting a lease, and with it the claims, until the pool's `releaseAfter` is over.
pub const RELEASE_AFTER_FINALIZER: &str = "moorline.dev/release-after";

pub enum Decision<'a> {
    Write(Write),
    /// Nothing more can be allocated, so the lease's status is due, with this `Ready` condition.
    Report(&'a Arc<SubnetLease>, LeaseCondition),
    /// The Node is gone, and the lease keeps its subnets for a new Node of the same name.
    Retain {
        lease: &'a Arc<SubnetLease>,
        node_missing_since: Time,
        until: Timestamp,
    },
    /// There is neither a Node nor a lease, and nothing to clean up yet.
    Idle {
        requeue_after: Option<Duration>,
    },
}

#[derive(Debug, PartialEq)]
pub enum Write {
    CreateLease(Arc<Node>),
    /// Puts back the lease's owner reference and label.
    RepairLease(Arc<SubnetLease>, Arc<Node>),
    /// Adds [`RELEASE_AFTER_FINALIZER`] if true, and removes it if false.
    SyncFinalizer(Arc<SubnetLease>, bool),
    DeleteLease(Arc<SubnetLease>),
    CreateClaims(Arc<SubnetLease>, Vec<IpNet>),
    /// Puts back the claim's owner reference, label and holder.
    RepairClaim(Arc<SubnetLease>, Arc<Claim>),
    DeleteClaim(Arc<Claim>),
    AssignPodCidrs(Arc<Node>, Vec<IpNet>),
}

pub fn decide<'a>(observed: &Observed<'a>) -> Decision<'a> {
    let entry = observed.entry;
    match (&entry.lease, &entry.node) {
        (Some(lease), _) if entry.lease_outlived_node() => retain_or_release(observed, lease),
        (Some(lease), _) if lease.meta.deleting => finish_deletion(observed, lease),
        (Some(lease), _) => allocate(observed, lease),
        (None, Some(node)) => Decision::Write(Write::CreateLease(node.clone())),
        (None, None) => delete_leftover_claims(observed),
    }
}

/// Takes a live lease one step towards a Node that has claimed subnets.
fn allocate<'a>(observed: &Observed, lease: &'a Arc<SubnetLease>) -> Decision<'a> {
    let entry = observed.entry;
    let report = || Decision::Report(lease, ready_condition(observed, lease));
    if entry.lease_is_ours()
        && let Some(node) = &entry.node
        && !(node.identity().controls(lease.meta.controller.as_ref()) && owner::has_our_label(&lease.meta.labels))
    {
        return Decision::Write(Write::RepairLease(lease.clone(), node.clone()));
    }
    // An unreadable spec may pin any subnets, so the lease's claims are left as they are.
    if lease.spec.is_err() && entry.pod_cidrs().is_empty() {
        return report();
    }
    if let Some(write) = repair_claims(observed, lease) {
        return Decision::Write(write);
    }

    let mut subnets = entry.decided_subnets();
    if !subnets.is_empty() {
        if observed.validator().check_subnets(&subnets).is_err() {
            return report();
        }
    } else if let Some(node) = entry.waiting_node() {
        subnets = match choose_subnets(observed, node) {
            Ok(chosen) => chosen,
            Err(not_ready) => return Decision::Report(lease, not_ready),
        };
    }
    let unclaimed: Vec<_> = subnets.iter().copied().filter(|subnet| !entry.claims.contains_key(subnet)).collect();
    if !unclaimed.is_empty() {
        return Decision::Write(Write::CreateClaims(lease.clone(), unclaimed));
    }
    let needs_finalizer = entry.lease_is_ours() && !observed.release_after().is_zero();
    if needs_finalizer != lease.meta.has_finalizer(RELEASE_AFTER_FINALIZER) {
        return Decision::Write(Write::SyncFinalizer(lease.clone(), needs_finalizer));
    }
    match entry.waiting_node() {
        Some(node) => Decision::Write(Write::AssignPodCidrs(node.clone(), subnets)),
        None => report(),
    }
}

/// Deletes the first claim that the node must not keep, or repairs the first that someone has edited.
fn repair_claims(observed: &Observed, lease: &Arc<SubnetLease>) -> Option<Write> {
    let entry = observed.entry;
    let desired = entry.desired_subnets();
    let is_waiting = entry.waiting_node().is_some();
    let is_choosing_from_pool = is_waiting && entry.decided_subnets().is_empty();
    for claim in entry.claims.values() {
        let (is_owned, is_desired) = (entry.owns(claim), desired.contains(&claim.subnet));
        // Until the Node has its podCIDRs again, a claim from a backup is the only record of them.
        let is_only_record = is_desired && is_waiting && entry.is_restored(claim);
        let is_of_earlier_lease = !is_owned && claim.is_ours() && claim.meta.controller.is_some() && !is_only_record;
        // A former leader that was paused may still write a claimed subnet to a Node that has no podCIDRs.
        let may_yet_be_assigned = is_owned && is_waiting;
        let is_unused = claim.is_ours() && !is_desired && !may_yet_be_assigned;
        if is_of_earlier_lease
            || is_unused
            || (is_owned && is_choosing_from_pool && !observed.validator().is_assignable(claim.subnet))
        {
            return Some(Write::DeleteClaim(claim.clone()));
        }
        let is_intact = is_owned && claim.holder == **observed.name && owner::has_our_label(&claim.meta.labels);
        if is_desired && !is_intact {
            return Some(Write::RepairClaim(lease.clone(), claim.clone()));
        }
    }
    None
}

/// Picks one subnet for each address family of the best pool that has room. If some claims exist already, it completes
/// them from their own pool.
fn choose_subnets(observed: &Observed, node: &Node) -> Result<Vec<IpNet>, LeaseCondition> {
    let index = observed.index;
    let claimed = observed.entry.desired_subnets();
    let mut pools: Vec<_> = match observed.pool() {
        Some(pool) => vec![pool],
        None if !claimed.is_empty() => return Ok(claimed),
        None => index.pools.values().filter(|pool| pool.accepts(node) && index.older_overlap(pool).is_none()).collect(),
    };
    // The sort is stable, so pools of equal priority stay in the order of their names.
    pools.sort_by_key(|pool| Reverse(pool.spec().map(|spec| spec.priority)));
    let pick = |family: &FamilySubnets| {
        let already_claimed = claimed.iter().copied().find(|subnet| is_v4(*subnet) == family.is_v4);
        already_claimed.or_else(|| family.first_free())
    };
    for pool in &pools {
        if let Some(subnets) = pool.families.iter().map(pick).collect() {
            return Ok(subnets);
        }
    }
    Err(explain_no_subnet(&pools, index.is_pool_crd_missing))
}

fn explain_no_subnet(full_pools: &[&Pool], is_pool_crd_missing: bool) -> LeaseCondition {
    if !full_pools.is_empty() {
        let names = full_pools.iter().map(|pool| &**pool.name()).collect::<Vec<_>>().join(", ");
        // Deleting Nodes frees nothing in a pool that has no usable subnet of some address family.
        let has_capacity = |pool: &&Pool| pool.families.iter().all(|family| family.usage().capacity > 0);
        let message = if full_pools.iter().any(has_capacity) {
            format!("No subnet is free in {names}. Add a range to spec.cidrs, or delete unused Nodes.")
        } else {
            format!(
                "No subnet is usable in {names}, because spec.exclude, Service ranges or node addresses overlap them. \
                 Add another range to spec.cidrs."
            )
        };
        return ConditionUpdate::new_false(LeaseReason::PoolExhausted, message);
    }
    let message = if is_pool_crd_missing {
        "The Node has no podCIDR, and the SubnetPool CRD is not installed. \
         Run `kubectl apply -f crds/`, and then apply the pools again."
    } else {
        "The Node has no podCIDR, and no usable SubnetPool selects it. \
         Make one, or check each pool's spec.nodeSelector, spec.disabled and Ready condition."
    };
    ConditionUpdate::new_false(LeaseReason::NoPool, message)
}

/// For a lease whose Node was deleted. During the pool's `releaseAfter`, a new Node of that name inherits the subnets.
fn retain_or_release<'a>(observed: &Observed, lease: &'a Arc<SubnetLease>) -> Decision<'a> {
    let (entry, now, release_after) = (observed.entry, observed.now, observed.release_after());
    let node_missing_since = lease.status.node_missing_since.clone().unwrap_or_else(|| conditions::stored(now));
    // The stored time is rounded down to the second. The extra second keeps the subnets from being freed early.
    let until = node_missing_since.0.checked_add(release_after + Duration::from_secs(1)).unwrap_or(Timestamp::MAX);
    let subnets = entry.decided_subnets();
    let has_claims = !subnets.is_empty() && subnets.iter().all(|subnet| entry.owns_claim_on(subnet));
    if has_claims && !release_after.is_zero() && now < until {
        if entry.node.is_none() {
            return Decision::Retain { lease, node_missing_since, until };
        }
        if let Some(new_node) = entry.waiting_node()
            && observed.validator().check_subnets(&subnets).is_ok()
        {
            return Decision::Write(Write::AssignPodCidrs(new_node.clone(), subnets));
        }
    }
    if lease.meta.deleting {
        finish_deletion(observed, lease)
    } else {
        Decision::Write(Write::DeleteLease(lease.clone()))
    }
}

/// Removes our finalizer from a lease that is being deleted. While other finalizers remain, the status is kept current.
fn finish_deletion<'a>(observed: &Observed, lease: &'a Arc<SubnetLease>) -> Decision<'a> {
    if lease.meta.has_finalizer(RELEASE_AFTER_FINALIZER) {
        return Decision::Write(Write::SyncFinalizer(lease.clone(), false));
    }
    if observed.entry.lease_outlived_node() {
        let finalizers = lease.meta.finalizers.join(", ");
        let message =
            format!("The Node is gone, but these finalizers block this lease's deletion: {finalizers}. Remove them.");
        return Decision::Report(lease, ConditionUpdate::new_false(LeaseReason::NodeMissing, message));
    }
    Decision::Report(lease, ready_condition(observed, lease))
}

/// For claims that have neither a lease nor a Node. A claim from a backup is spared for a while, because its Node may
/// be restored next.
fn delete_leftover_claims(observed: &Observed) -> Decision<'static> {
    let Observed { entry, now, .. } = *observed;
    let mut requeue_after = None;
    for claim in entry.claims.values().filter(|claim| claim.is_ours()) {
        let grace_end = end_of_restore_grace(claim.meta.created);
        let is_spared = entry.is_restored(claim) && now < grace_end && observed.validator().is_assignable(claim.subnet);
        if !is_spared {
            return Decision::Write(Write::DeleteClaim(claim.clone()));
        }
        requeue_after = Some(grace_end.duration_since(now).unsigned_abs());
    }
    Decision::Idle { requeue_after }
}

/// The `Ready` condition of a lease that has nothing left to allocate.
fn ready_condition(observed: &Observed, lease: &SubnetLease) -> LeaseCondition {
    match check_ready(observed, lease) {
        Ok(()) => ConditionUpdate::new_true(LeaseReason::Held, "The subnets are this node's alone."),
        Err(not_ready) => not_ready,
    }
}

fn check_ready(observed: &Observed, lease: &SubnetLease) -> Result<(), LeaseCondition> {
    let (entry, validator) = (observed.entry, observed.validator());
    if let Err(decode_error) = &lease.spec {
        return Err(ConditionUpdate::new_false(LeaseReason::Invalid, decode_error));
    }
    validator.check_subnets(&entry.decided_subnets())?;
    let pod_cidrs = entry.pod_cidrs();
    if pod_cidrs.is_empty() {
        let message = "No Node of this name has joined, or it is being deleted. Join the node, or delete this lease.";
        return Err(ConditionUpdate::new_false(LeaseReason::NodeMissing, message));
    }
    if let Some(pinned) = entry.pinned_subnets().iter().find(|pinned| !pod_cidrs.contains(pinned)) {
        let message = format!(
            "This lease pins {pinned}, but the Node already has other podCIDRs, which cannot change. \
             Delete this lease to accept them, or delete the Node and let it join again."
        );
        return Err(ConditionUpdate::new_false(LeaseReason::PinMismatch, message));
    }
    let announcement = Announcement::of(entry.node.as_deref());
    if announcement.public_ip.is_none() && announcement.public_ipv6.is_none() {
        let message = "The Node has no InternalIP and has announced no address. Set its kubelet's --node-ip.";
        return Err(ConditionUpdate::new_false(LeaseReason::NoAddress, message));
    }
    validator.check_addresses()?;
    validator.check_tunnel_ids()
}
