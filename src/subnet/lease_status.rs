//! Builds a SubnetLease's status.

use std::{net::IpAddr, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{
    LeaseCondition,
    allocator::Observed,
    announcement::{Announcement, private_address},
    connected::{self, OtherConditions},
};
use crate::{
    api::{SubnetLeaseStatus, reasons::subnet::LeaseReason},
    controller::conditions::{self, ANNOUNCED, ConditionUpdate, EXPIRED, READY},
    k8s::view::SubnetLease,
};

/// Returns the status, and how soon the passing of time alone will change it.
pub fn build(observed: &Observed, lease: &SubnetLease, ready: LeaseCondition) -> (SubnetLeaseStatus, Option<Duration>) {
    let Observed { entry, index, settings, now, .. } = *observed;
    let mut subnets = entry.decided_subnets();
    // A Node's podCIDRs are always shown. A pinned subnet is shown only once it has been claimed.
    subnets.retain(|subnet| entry.pod_cidrs().contains(subnet) || entry.claims.contains_key(subnet));
    let pool = match subnets.iter().find_map(|subnet| index.pool_of(*subnet)) {
        Some(pool) => Some(pool.name().to_string()),
        None => observed.validator().deleted_pool().map(String::from),
    };
    let Announcement { public_ip, public_ipv6, backend, announced } = Announcement::of(entry.node.as_deref());
    let private = |is_v4| entry.node.as_deref().and_then(|node| private_address(node, is_v4));
    let renewed = entry.owned_claims().filter_map(|claim| claim.renewal_stored.or(claim.renewed)).max();
    // A write that this leader has seen is dated by its own clock, so no other clock can make a live agent expire.
    let renewed = renewed.map(|time| entry.agent_last_wrote.map_or(time, |seen| seen.max(time)));
    let (expired, expires_in) = expired_condition(renewed, settings.lease_duration.into(), now);
    let others = OtherConditions { ready: &ready, announced: &announced, expired: &expired };
    let connectivity = connected::evaluate(observed, lease, &others);

    let updates = [(READY, ready), (ANNOUNCED, announced), (EXPIRED, expired)];
    let mut conditions = conditions::build(&lease.status.conditions, lease.meta.generation, now, updates);
    conditions.extend(connectivity.condition);
    let status = SubnetLeaseStatus {
        observed_generation: Some(lease.meta.generation),
        subnets: subnets.into_iter().map(Into::into).collect(),
        pool,
        public_ip,
        public_ipv6,
        private_ip: if let Some(IpAddr::V4(address)) = private(true) { Some(address) } else { None },
        private_ipv6: if let Some(IpAddr::V6(address)) = private(false) { Some(address) } else { None },
        backend,
        node_missing_since: None,
        heartbeat_requested_since: connectivity.heartbeat_requested_since,
        conditions,
    };
    (status, expires_in.into_iter().chain(connectivity.requeue_after).min())
}

/// Also returns the time that is left until the lease expires.
fn expired_condition(
    renewed: Option<Timestamp>,
    lease_duration: Duration,
    now: Timestamp,
) -> (LeaseCondition, Option<Duration>) {
    let Some(renewed) = renewed else {
        return (ConditionUpdate::new_false(LeaseReason::NeverRenewed, "No agent renews this node's claim."), None);
    };
    let time_left = renewed.checked_add(lease_duration).unwrap_or(Timestamp::MAX).duration_since(now);
    if time_left.is_positive() {
        let not_expired = ConditionUpdate::new_false(LeaseReason::Renewed, "The agent renews this node's claim.");
        // `renewed` comes from another machine's clock, which may be far ahead.
        return (not_expired, Some(time_left.unsigned_abs().min(lease_duration)));
    }
    let message = format!(
        "The agent last renewed its claim at {renewed:.0}. Check the node and its agent. The node keeps its subnets."
    );
    (ConditionUpdate::new_true(LeaseReason::NotRenewed, message), None)
}
