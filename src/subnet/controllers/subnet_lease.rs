//! Carries out the plan for one node's name.

use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::{Node as NodePatch, NodeSpec},
    },
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};

use crate::{
    api,
    controller::{
        conditions,
        conditions::{ConditionUpdate, EXPIRED, READY},
        queue::Outcome,
        writer::{MetadataPatch, PatchType},
    },
    k8s::{
        cache::{Cache, Subscription},
        error::{ApiError, ErrorClass},
        key::ObjectKey,
        kind,
        view::{Bare, Node, SubnetLease},
    },
    subnet::{
        Context, Gauges, Name,
        allocator::{
            entry::Entry,
            plan,
            plan::{Planner, RELEASE_AFTER, Step},
        },
        announcement::Announcement,
        crd_retry, lease_status, metrics,
    },
    wellknown::claim,
};

const WRITE_FAILED: &str = "WriteFailed";

pub async fn reconcile(context: &Context<'_>, name: Name) -> Outcome {
    let settings = context.operator.settings.borrow().clone();
    let (settings, now) = (&settings.network, Timestamp::now());
    let planned = plan::plan_and_reserve(&mut context.books.ledger.lock(), &name, settings, now);
    let Some((entry, step, woken)) = planned else {
        context.crd_retry.end(&name, &context.books);
        return Ok(None);
    };
    context.books.wake(woken);
    let creates_lease = matches!(step, Step::CreateLease(_));
    if creates_lease && context.crd_retry.is_left_to_another(&name) {
        return Ok(None);
    }
    let again = match &step {
        Step::Report(report) => report.again,
        Step::Wait(time) => Some(*time),
        _ => None,
    };
    // A lease that is in use must not turn WriteFailed, or every peer would drop its routes.
    let has_peers = !entry.ready_reason().is_empty() || Announcement::of(entry.node.as_deref()).announced.is_true;
    let is_in_use = !entry.pod_cidrs().is_empty() && has_peers;
    let is_allocation = matches!(step, Step::CreateClaims(..) | Step::Assign(..)) && !is_in_use;
    let outcome = apply(context, &name, &entry, step).await;
    if creates_lease && outcome.as_ref().is_err_and(crd_retry::is_caused_by_crd) {
        return Ok(context.crd_retry.begin(&name));
    }
    context.crd_retry.end(&name, &context.books);
    let Err(error) = outcome else { return Ok(again) };

    // Once only, since each status write wakes another pass and the message may differ each time.
    if is_allocation && error.class() != ErrorClass::Conflict && entry.ready_reason() != WRITE_FAILED {
        let failed = ConditionUpdate::new_false(
            WRITE_FAILED,
            format!("Claiming a subnet or writing it to the Node failed: {error}."),
        );
        let report = {
            let ledger = context.books.ledger.lock();
            let planner = Planner { ledger: &ledger, name: &name, entry: &entry, settings, now };
            entry.lease.as_ref().map(|lease| lease_status::report(&planner, lease, failed))
        };
        if let Some(report) = report.filter(|_| !entry.lease_outlived_node()) {
            let _ = context.writer.update_status(&context.caches.leases, &report.lease, report.status).await;
        }
    }
    Err(error.into())
}

async fn apply(context: &Context<'_>, name: &Name, entry: &Entry, step: Step) -> Result<(), ApiError> {
    let Context { writer, caches, .. } = context;
    let key = ObjectKey::global(name.clone());
    // After a restore of etcd, a stale cache beside a relisted one would make a lease or a claim for a lost Node.
    let creates = matches!(step, Step::CreateLease(_) | Step::CreateClaims(..));
    if creates && !(caches.nodes.is_current() && caches.leases.is_current()) {
        confirm(context, &key, entry).await?;
    }
    match step {
        Step::Nothing | Step::Wait(_) => Ok(()),
        Step::CreateLease(node) => {
            let lease =
                api::SubnetLease { metadata: node.identity().child(&key), spec: Default::default(), status: None };
            writer.create(&caches.leases, &key, &lease).await
        }
        Step::RestoreLease(lease, node) => {
            let resource_version = Some(lease.meta.resource_version.clone());
            let metadata = ObjectMeta { resource_version, ..node.identity().child(&key) };
            writer.patch(&caches.leases, &key, PatchType::Merge, &MetadataPatch { metadata }).await
        }
        Step::SetFinalizer(lease, wanted) => {
            if lease.meta.deleting {
                confirm(context, &key, entry).await?;
            }
            writer.set_finalizer(&caches.leases, &lease.meta, RELEASE_AFTER, wanted).await
        }
        Step::DeleteLease(lease) => {
            confirm(context, &key, entry).await?;
            if entry.node.is_some() {
                writer.warn_of_orphan(&kind::SUBNET_LEASE, &lease.meta).await;
            }
            writer.delete(&kind::SUBNET_LEASE, &lease.meta).await
        }
        Step::CreateClaims(lease, subnets) => {
            for subnet in subnets {
                let (key, claim) = claim_for(context, &lease, subnet);
                writer.create(&caches.claims, &key, &claim).await?;
            }
            Ok(())
        }
        Step::RestoreClaim(lease, damaged) => {
            let (key, mut claim) = claim_for(context, &lease, damaged.subnet);
            claim.metadata.resource_version = Some(damaged.meta.resource_version.clone());
            writer.patch(&caches.claims, &key, PatchType::Merge, &claim).await
        }
        Step::DeleteClaim(claim) => {
            confirm(context, &key, entry).await?;
            if entry.lease.is_some() && !entry.owns(&claim) {
                writer.warn_of_orphan(&kind::LEASE, &claim.meta).await;
            }
            tracing::info!(subnet = %claim.subnet, "removing a claim");
            writer.delete(&kind::LEASE, &claim.meta).await
        }
        Step::Assign(node, subnets) => assign(context, &key, &node, &subnets).await,
        Step::Report(report) => {
            let lapsed =
                conditions::find(&report.status.conditions, EXPIRED).filter(|expired| expired.status == "True");
            if let Some(lapsed) = lapsed.filter(|_| !conditions::is_true(&report.lease.status.conditions, EXPIRED)) {
                writer.warn(report.lease.meta.identity(&kind::SUBNET_LEASE), EXPIRED, &lapsed.message).await;
            }
            writer.update_status(&caches.leases, &report.lease, report.status.clone()).await?;
            metrics::record_change(writer, &report.lease, &report.status).await;
            Ok(())
        }
    }
}

fn claim_for(context: &Context, lease: &SubnetLease, subnet: IpNet) -> (ObjectKey, Lease) {
    let key = context.operator.cluster.own_key(&claim::name(subnet));
    let spec = LeaseSpec {
        holder_identity: Some(lease.meta.key.name.to_string()),
        acquire_time: Some(MicroTime(Timestamp::now())),
        ..LeaseSpec::default()
    };
    let claim = Lease { metadata: lease.meta.identity(&kind::SUBNET_LEASE).child(&key), spec: Some(spec) };
    (key, claim)
}

async fn assign(context: &Context<'_>, key: &ObjectKey, node: &Node, subnets: &[IpNet]) -> Result<(), ApiError> {
    let cidrs: Vec<_> = subnets.iter().map(IpNet::to_string).collect();
    let patch = NodePatch {
        // The UID makes it fail on a later Node of this name.
        metadata: ObjectMeta { uid: Some(node.uid.clone()), ..ObjectMeta::default() },
        spec: Some(NodeSpec {
            pod_cidr: cidrs.first().cloned(),
            pod_cidrs: Some(cidrs.clone()),
            ..NodeSpec::default()
        }),
        status: None,
    };
    let nodes = &context.caches.nodes;
    let outcome = context.writer.patch(nodes, key, PatchType::Merge, &patch).await;
    if let Err(ApiError::Refused(refusal)) = &outcome {
        nodes.refetch_one(key).await?;
        // Another allocator was quicker, or the Node was made again.
        if nodes.get(key).is_none_or(|now| *now != *node) {
            return Err(ApiError::Conflict(refusal.clone()));
        }
    }
    outcome.inspect(|()| tracing::info!(subnets = cidrs.join(","), "gave the node its subnets"))
}

/// Each kind has a watch of its own, and one may lag. So before anything is freed, the API server
/// itself must agree about the Node and the lease.
async fn confirm(context: &Context<'_>, key: &ObjectKey, entry: &Entry) -> Result<(), ApiError> {
    if key.name.is_empty() {
        return Ok(());
    }
    let cluster = &context.operator.cluster;
    let (node, lease) =
        tokio::try_join!(cluster.get::<Node>(&kind::NODE, key), cluster.get::<Bare>(&kind::SUBNET_LEASE, key))?;
    let essence = |node: &Node| (node.uid.clone(), node.pod_cidrs.clone());
    let agrees = node.as_ref().map(essence) == entry.node.as_deref().map(essence)
        && lease.as_ref().map(|lease| &lease.metadata.uid) == entry.lease.as_ref().map(|lease| &lease.meta.uid);
    if agrees { Ok(()) } else { Err(ApiError::Conflict("the caches are behind the API server".into())) }
}

/// Keeps the gauge of leases by state.
pub fn count(leases: &Cache<SubnetLease>, gauges: &Gauges) -> Subscription {
    let [ready, not_ready, expired] =
        ["ready", "not_ready", "expired"].map(|state| gauges.leases.get_or_create(&[("state", state)]).clone());
    let add = move |lease: Option<&Arc<SubnetLease>>, step: i64| {
        if let Some(conditions) = lease.map(|lease| &lease.status.conditions) {
            if conditions::is_true(conditions, READY) { &ready } else { &not_ready }.inc_by(step);
            expired.inc_by(if conditions::is_true(conditions, EXPIRED) { step } else { 0 });
        }
    };
    leases.subscribe(move |change| {
        add(change.old, -1);
        add(change.new, 1);
    })
}
