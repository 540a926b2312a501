//! What a SubnetLease's status says.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{allocator::plan::Planner, announcement::Announcement, connected::Siblings};
use crate::{
    api::SubnetLeaseStatus,
    controller::{
        conditions,
        conditions::{ANNOUNCED, ConditionUpdate, EXPIRED, READY},
    },
    k8s::view::SubnetLease,
};

#[derive(Debug, PartialEq)]
pub struct Report {
    pub lease: Arc<SubnetLease>,
    pub status: SubnetLeaseStatus,
    /// When time alone will change it.
    pub again: Option<Duration>,
}

/// `Ready`, for a lease with nothing left to allocate.
pub fn readiness(planner: &Planner, lease: &SubnetLease) -> ConditionUpdate {
    let Planner { entry, name, .. } = planner;
    if let Err(unreadable) = &lease.spec {
        return ConditionUpdate::new_false("Invalid", unreadable);
    }
    if let Some(refusal) = planner.judge().refuse_subnets(name, &entry.settled()) {
        return refusal;
    }
    let Some(node) = entry.node.as_ref().filter(|node| !node.pod_cidrs.is_empty()) else {
        let message = "No Node of this name has joined, or it is being deleted. Join one, or delete this lease.";
        return ConditionUpdate::new_false("NodeMissing", message);
    };
    if let Some(pinned) = entry.pin().iter().find(|pinned| !node.pod_cidrs.contains(pinned)) {
        let message = format!(
            "The pin is {pinned}, but the Node already has other podCIDRs, which cannot change. \
             Delete this lease to accept them, or delete the Node and let it join again."
        );
        return ConditionUpdate::new_false("PinMismatch", message);
    }
    let announcement = Announcement::of(Some(node));
    if announcement.public_ip.is_none() && announcement.public_ipv6.is_none() {
        return ConditionUpdate::new_false(
            "NoAddress",
            "The Node has no InternalIP and has announced none. Set its kubelet's --node-ip.",
        );
    }
    let judge = planner.judge();
    judge
        .refuse_addresses(name)
        .or_else(|| judge.refuse_tunnels(name))
        .unwrap_or_else(|| ConditionUpdate::new_true("Held", "The subnets are this node's alone."))
}

pub fn report(planner: &Planner, lease: &Arc<SubnetLease>, ready: ConditionUpdate) -> Report {
    let Planner { entry, now, .. } = planner;
    let mut subnets = entry.settled();
    // A Node's podCIDRs are a fact. A pin is shown only once it is granted.
    subnets.retain(|subnet| entry.pod_cidrs().contains(subnet) || entry.claims.contains_key(subnet));
    let pool = subnets.iter().find_map(|subnet| planner.ledger.pool_of(*subnet)).map(|pool| pool.name().to_string());
    let pool = pool.or_else(|| planner.judge().vanished_pool(planner.name).map(String::from));
    let Announcement { public_ip, public_ipv6, backend, announced } = Announcement::of(entry.node.as_deref());
    let renewed = entry.own_claims().filter_map(|claim| claim.renewed).max();
    let (expired, again) = expiry(renewed, planner.settings.lease_duration.into(), *now);
    let connectivity =
        planner.connectivity(lease, &Siblings { ready: &ready, announced: &announced, expired: &expired });
    let again = again.into_iter().chain(connectivity.again).min();
    let verdicts = [(READY, ready), (ANNOUNCED, announced), (EXPIRED, expired)];
    let mut conditions = conditions::build(&lease.status.conditions, lease.meta.generation, *now, verdicts);
    conditions.extend(connectivity.condition);
    let status = SubnetLeaseStatus {
        observed_generation: Some(lease.meta.generation),
        subnets: subnets.into_iter().map(Into::into).collect(),
        pool,
        public_ip,
        public_ipv6,
        backend,
        node_missing_since: None,
        heartbeat_requested_since: connectivity.heartbeat_requested_since,
        conditions,
    };
    Report { lease: lease.clone(), status, again }
}

fn expiry(renewed: Option<Timestamp>, duration: Duration, now: Timestamp) -> (ConditionUpdate, Option<Duration>) {
    let Some(renewed) = renewed else {
        return (ConditionUpdate::new_false("NeverRenewed", "No agent renews this node's claim."), None);
    };
    let left = renewed.checked_add(duration).unwrap_or(Timestamp::MAX).duration_since(now);
    if left.is_positive() {
        return (
            ConditionUpdate::new_false("Renewed", "The agent renews this node's claim."),
            Some(left.unsigned_abs().min(duration)),
        );
    }
    let message = format!(
        "The agent last renewed its claim at {renewed:.0}. Check the node and its agent; it keeps its subnets."
    );
    (ConditionUpdate::new_true("NotRenewed", message), None)
}
