//! The next write for one node's name: a pure function of the ledger, the settings and the time.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;

use super::{
    entry::Entry,
    index::{Ledger, Woken},
    pool::{Family, Pool},
    ranges::is_v4,
    validator::Judge,
};
use crate::{
    controller::{conditions, conditions::ConditionUpdate},
    k8s::{
        cache::RESTORE_GRACE,
        owner,
        view::{Node, SubnetLease},
    },
    settings::NetworkSettings,
    subnet::{Name, lease_status, lease_status::Report, views::Claim},
};

/// Holds a lease, and so its claims, against the garbage collector for the pool's `releaseAfter`.
pub const RELEASE_AFTER: &str = "moorline.dev/release-after";

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Wait(Duration),
    CreateLease(Arc<Node>),
    /// Puts back its owner and label.
    RestoreLease(Arc<SubnetLease>, Arc<Node>),
    SetFinalizer(Arc<SubnetLease>, bool),
    DeleteLease(Arc<SubnetLease>),
    CreateClaims(Arc<SubnetLease>, Vec<IpNet>),
    /// Puts back its owner, label and holder.
    RestoreClaim(Arc<SubnetLease>, Arc<Claim>),
    DeleteClaim(Arc<Claim>),
    Assign(Arc<Node>, Vec<IpNet>),
    Report(Box<Report>),
}

pub struct Planner<'a> {
    pub ledger: &'a Ledger,
    pub name: &'a Name,
    pub entry: &'a Entry,
    pub settings: &'a NetworkSettings,
    pub now: Timestamp,
}

/// Plans the next step for `name`, and reserves the subnets that the step claims, so that no other plan takes them.
/// Also returns the nodes that may now get a subnet which `name` had reserved and has given up.
pub fn plan_and_reserve(
    ledger: &mut Ledger,
    name: &Name,
    settings: &NetworkSettings,
    now: Timestamp,
) -> Option<(Entry, Step, Woken)> {
    let earlier = ledger.reserve(name, &[]);
    let entry = ledger.entry(name)?.clone();
    let step = Planner { ledger, name, entry: &entry, settings, now }.next_step();
    let reserved = if let Step::CreateClaims(_, subnets) = &step { &subnets[..] } else { &[] };
    ledger.reserve(name, reserved);
    let mut woken = Woken::default();
    if earlier.iter().any(|subnet| !reserved.contains(subnet)) {
        woken = ledger.waiting_nodes();
        woken.pools.extend(earlier.iter().filter_map(|subnet| Some(ledger.pool_of(*subnet)?.name().clone())));
    }
    Some((entry, step, woken))
}

impl Planner<'_> {
    pub fn next_step(&self) -> Step {
        let entry = self.entry;
        match (&entry.lease, &entry.node) {
            (Some(lease), _) if entry.lease_outlived_node() => self.release(lease),
            (Some(lease), _) => self.keep(lease),
            (None, Some(node)) => Step::CreateLease(node.clone()),
            (None, None) => self.remove_leftover_claims(),
        }
    }

    /// A restored claim keeps its subnet from other nodes for a while, since its own Node may be restored next.
    fn remove_leftover_claims(&self) -> Step {
        let mut step = Step::Nothing;
        for claim in self.entry.claims.values().filter(|claim| claim.is_ours()) {
            let end = claim.meta.created.checked_add(RESTORE_GRACE).unwrap_or(Timestamp::MAX);
            if !self.entry.is_restored(claim) || self.now >= end || self.judge().is_spoilt(self.name, claim.subnet) {
                return Step::DeleteClaim(claim.clone());
            }
            step = Step::Wait(end.duration_since(self.now).unsigned_abs());
        }
        step
    }

    pub fn judge(&self) -> Judge<'_> {
        Judge { ledger: self.ledger, cluster_cidrs: &self.settings.cluster_cidrs }
    }

    /// The pool of the node's subnets.
    pub fn pool(&self) -> Option<&Pool> {
        self.entry.wanted().into_iter().find_map(|subnet| self.ledger.pool_of(subnet))
    }

    fn release_after(&self) -> Duration {
        self.pool().and_then(Pool::spec).map(|spec| spec.release_after.into()).unwrap_or_default()
    }

    fn report(&self, lease: &Arc<SubnetLease>, ready: ConditionUpdate) -> Step {
        Step::Report(Box::new(lease_status::report(self, lease, ready)))
    }

    /// For a lease whose Node is gone.
    fn release(&self, lease: &Arc<SubnetLease>) -> Step {
        let entry = self.entry;
        let since = lease.status.node_missing_since.clone().unwrap_or_else(|| conditions::stored(self.now));
        // The stored time is rounded down, and the subnet must not go early.
        let until = since.0.checked_add(self.release_after() + Duration::from_secs(1)).unwrap_or(Timestamp::MAX);
        let subnets = entry.settled();
        let is_kept = !self.release_after().is_zero()
            && self.now < until
            && !subnets.is_empty()
            && subnets.iter().all(|subnet| entry.claims.get(subnet).is_some_and(|claim| entry.owns(claim)));
        match (&entry.node, entry.waiting_node()) {
            (None, _) if is_kept => {
                let message = format!(
                    "The Node is gone. Its subnets are kept for a node of this name until {until}; \
                     to free them sooner, delete their claims."
                );
                let mut report = lease_status::report(self, lease, ConditionUpdate::new_false("NodeMissing", message));
                report.status.node_missing_since = Some(since);
                report.again = Some(until.duration_since(self.now).unsigned_abs());
                Step::Report(Box::new(report))
            }
            (_, Some(node)) if is_kept && self.judge().refuse_subnets(self.name, &subnets).is_none() => {
                Step::Assign(node.clone(), subnets)
            }
            _ if !lease.meta.deleting => Step::DeleteLease(lease.clone()),
            _ => self.let_go(lease),
        }
    }

    /// For a lease that is being deleted.
    fn let_go(&self, lease: &Arc<SubnetLease>) -> Step {
        if lease.meta.has_finalizer(RELEASE_AFTER) {
            return Step::SetFinalizer(lease.clone(), false);
        }
        if self.entry.lease_outlived_node() {
            let holders = lease.meta.finalizers.join(", ");
            let message = format!("Its Node is gone, and these finalizers hold this lease: {holders}. Remove them.");
            return self.report(lease, ConditionUpdate::new_false("NodeMissing", message));
        }
        self.report(lease, lease_status::readiness(self, lease))
    }

    fn keep(&self, lease: &Arc<SubnetLease>) -> Step {
        let entry = self.entry;
        if lease.meta.deleting {
            return self.let_go(lease);
        }
        if let Some(node) = entry.node.as_ref().filter(|_| entry.lease_is_ours())
            && !(node.identity().controls(lease.meta.controller.as_ref()) && owner::has_our_label(&lease.meta.labels))
        {
            return Step::RestoreLease(lease.clone(), node.clone());
        }
        // With an unreadable pin there is no telling what it wants, so it keeps what it has.
        if lease.spec.is_err() && entry.pod_cidrs().is_empty() {
            return self.report(lease, lease_status::readiness(self, lease));
        }
        if let Some(step) = self.mend_claims(lease) {
            return step;
        }
        let subnets = match entry.waiting_node().filter(|_| entry.settled().is_empty()) {
            Some(node) => match self.allocate(node) {
                Ok(subnets) => subnets,
                Err(why_not) => return self.report(lease, why_not),
            },
            None => entry.settled(),
        };
        if !entry.settled().is_empty() && self.judge().refuse_subnets(self.name, &subnets).is_some() {
            return self.report(lease, lease_status::readiness(self, lease));
        }
        let unclaimed: Vec<_> = subnets.iter().copied().filter(|subnet| !entry.claims.contains_key(subnet)).collect();
        if !unclaimed.is_empty() {
            return Step::CreateClaims(lease.clone(), unclaimed);
        }
        let needs_finalizer = entry.lease_is_ours() && !self.release_after().is_zero();
        match entry.waiting_node() {
            _ if needs_finalizer != lease.meta.has_finalizer(RELEASE_AFTER) => {
                Step::SetFinalizer(lease.clone(), needs_finalizer)
            }
            Some(node) => Step::Assign(node.clone(), subnets),
            None => self.report(lease, lease_status::readiness(self, lease)),
        }
    }

    fn mend_claims(&self, lease: &Arc<SubnetLease>) -> Option<Step> {
        let entry = self.entry;
        let (wanted, is_allocating) = (entry.wanted(), entry.waiting_node().is_some() && entry.settled().is_empty());
        entry.claims.values().find_map(|claim| {
            let (is_own, is_wanted) = (entry.owns(claim), wanted.contains(&claim.subnet));
            // Until the Node has its subnets again, a restored claim is the only record of them.
            let is_only_record = is_wanted && entry.waiting_node().is_some() && entry.is_restored(claim);
            let is_of_earlier_lease = !is_own && claim.is_ours() && claim.meta.controller.is_some() && !is_only_record;
            // A leader that was frozen may still write a claimed subnet to a Node that has none.
            let may_yet_be_assigned = is_own && entry.waiting_node().is_some();
            if is_of_earlier_lease
                || (claim.is_ours() && !is_wanted && !may_yet_be_assigned)
                || (is_own && is_allocating && self.judge().is_spoilt(self.name, claim.subnet))
            {
                return Some(Step::DeleteClaim(claim.clone()));
            }
            let is_intact = is_own && claim.holder == **self.name && owner::has_our_label(&claim.meta.labels);
            (is_wanted && !is_intact).then(|| Step::RestoreClaim(lease.clone(), claim.clone()))
        })
    }

    /// One subnet for each family of the best pool with room, or of the pool in which a claim was already made.
    fn allocate(&self, node: &Node) -> Result<Vec<IpNet>, ConditionUpdate> {
        let begun = self.entry.wanted();
        let mut pools: Vec<_> = match self.pool() {
            Some(pool) => vec![pool],
            None if !begun.is_empty() => return Ok(begun),
            None => {
                let open = self.ledger.pools.values().filter(|pool| pool.is_open_to(node));
                open.filter(|pool| self.ledger.older_overlapping(pool).is_none()).collect()
            }
        };
        pools.sort_by_key(|pool| Reverse(pool.spec().map(|spec| spec.priority)));
        let pick = |family: &Family| {
            begun.iter().copied().find(|subnet| is_v4(*subnet) == family.is_v4).or_else(|| family.first_free())
        };
        pools.iter().find_map(|pool| pool.families.iter().map(pick).collect()).ok_or_else(|| {
            if pools.is_empty() && self.ledger.is_pool_crd_missing {
                let message = "The Node has no podCIDR, and the CRD of SubnetPools is not installed. \
                               Run `kubectl apply -f crds/`, and then apply the pools again.";
                return ConditionUpdate::new_false("NoPool", message);
            }
            if pools.is_empty() {
                let message = "The Node has no podCIDR, and no usable SubnetPool selects it. Make one, or check the \
                               pools' nodeSelector, disabled and Ready.";
                return ConditionUpdate::new_false("NoPool", message);
            }
            let names = pools.iter().map(|pool| &**pool.name()).collect::<Vec<_>>().join(", ");
            let message = format!("No subnet is free in {names}. Add a range to spec.cidrs, or delete unused Nodes.");
            ConditionUpdate::new_false("PoolExhausted", message)
        })
    }
}
