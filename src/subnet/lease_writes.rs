//! The API calls that carry out a plan of the SubnetLease controller.

use ipnet::IpNet;
use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::{Node as NodePatch, NodeSpec},
    },
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::api::Patch;

use super::{
    Name,
    allocator::{NodeEntry, RELEASE_AFTER_FINALIZER, Write},
    context::Context,
};
use crate::{
    api::{self, SubnetLeaseStatus, reasons::subnet::LeaseReason},
    controller::{
        conditions::{self, CONNECTED, EXPIRED},
        events::EventType,
        writer::{MetadataPatch, Writer},
    },
    k8s::{
        error::ApiError,
        key::ObjectKey,
        kind,
        view::{MetadataOnly, Node, SubnetLease},
    },
    wellknown::claim,
};

/// `entry` is the state that the write was planned from.
pub async fn apply(context: &Context<'_>, name: &Name, entry: &NodeEntry, write: &Write) -> Result<(), ApiError> {
    let Context { writer, caches, .. } = context;
    let key = ObjectKey::global(name.clone());
    // Each kind has its own watch, and any of them may lag behind the others.
    let needs_live_read = match write {
        // These free a subnet, which may then go to another node.
        Write::DeleteLease(_) | Write::DeleteClaim(_) => true,
        Write::SyncFinalizer(lease, _) => lease.meta.deleting,
        // After a restore of etcd, a cache that has not been relisted yet may hold a Node that no longer exists.
        Write::CreateLease(_) | Write::CreateClaims(..) => !(caches.nodes.is_current() && caches.leases.is_current()),
        Write::RepairLease(..) | Write::RepairClaim(..) | Write::AssignPodCidrs(..) => false,
    };
    if needs_live_read {
        check_against_api_server(context, &key, entry).await?;
    }
    match write {
        Write::CreateLease(node) => {
            let metadata = node.identity().child(&key);
            let lease = api::SubnetLease { metadata, spec: Default::default(), status: None };
            writer.create(&caches.leases, &key, &lease).await
        }
        Write::RepairLease(lease, node) => {
            let resource_version = Some(lease.meta.resource_version.clone());
            let metadata = ObjectMeta { resource_version, ..node.identity().child(&key) };
            writer.patch(&caches.leases, &key, &Patch::Merge(MetadataPatch { metadata })).await
        }
        Write::SyncFinalizer(lease, needed) => {
            writer.sync_finalizer(&caches.leases, &lease.meta, RELEASE_AFTER_FINALIZER, *needed).await.map(drop)
        }
        Write::DeleteLease(lease) => {
            if entry.node.is_some() {
                writer.warn_of_orphan(&kind::SUBNET_LEASE, &lease.meta).await;
            }
            writer.delete(&kind::SUBNET_LEASE, &lease.meta).await
        }
        Write::CreateClaims(lease, subnets) => {
            for subnet in subnets {
                let (key, claim) = desired_claim(context, lease, *subnet);
                writer.create(&caches.claims, &key, &claim).await?;
            }
            Ok(())
        }
        Write::RepairClaim(lease, edited) => {
            let (key, mut claim) = desired_claim(context, lease, edited.subnet);
            claim.metadata.resource_version = Some(edited.meta.resource_version.clone());
            writer.patch(&caches.claims, &key, &Patch::Merge(&claim)).await
        }
        Write::DeleteClaim(claim) => {
            if entry.lease.is_some() && !entry.owns(claim) {
                writer.warn_of_orphan(&kind::LEASE, &claim.meta).await;
            }
            tracing::info!(subnet = %claim.subnet, "deleting a subnet claim");
            writer.delete(&kind::LEASE, &claim.meta).await
        }
        Write::AssignPodCidrs(node, subnets) => assign_pod_cidrs(context, &key, node, subnets).await,
    }
}

/// Fails with a conflict unless the API server has the same Node and lease as `entry`.
async fn check_against_api_server(context: &Context<'_>, key: &ObjectKey, entry: &NodeEntry) -> Result<(), ApiError> {
    // A claim with neither an owner nor a holder names no node that could be read.
    if key.name.is_empty() {
        return Ok(());
    }
    let cluster = &context.operator.cluster;
    let (node, lease) =
        tokio::try_join!(cluster.get::<Node>(&kind::NODE, key), cluster.get::<MetadataOnly>(&kind::SUBNET_LEASE, key))?;
    let uid_and_cidrs = |node: &Node| (node.uid.clone(), node.pod_cidrs.clone());
    let is_same_node = node.as_ref().map(uid_and_cidrs) == entry.node.as_deref().map(uid_and_cidrs);
    let is_same_lease =
        lease.as_ref().map(|lease| &lease.metadata.uid) == entry.lease.as_ref().map(|lease| &lease.meta.uid);
    if is_same_node && is_same_lease {
        Ok(())
    } else {
        Err(ApiError::Conflict("the caches are behind the API server".into()))
    }
}

fn desired_claim(context: &Context, lease: &SubnetLease, subnet: IpNet) -> (ObjectKey, Lease) {
    let key = context.operator.cluster.own_key(&claim::name(subnet));
    let spec = LeaseSpec {
        holder_identity: Some(lease.meta.key.name.to_string()),
        acquire_time: Some(MicroTime(Timestamp::now())),
        ..LeaseSpec::default()
    };
    let claim = Lease { metadata: lease.meta.identity(&kind::SUBNET_LEASE).child(&key), spec: Some(spec) };
    (key, claim)
}

async fn assign_pod_cidrs(
    context: &Context<'_>,
    key: &ObjectKey,
    node: &Node,
    subnets: &[IpNet],
) -> Result<(), ApiError> {
    let cidrs: Vec<_> = subnets.iter().map(IpNet::to_string).collect();
    let spec = NodeSpec { pod_cidr: cidrs.first().cloned(), pod_cidrs: Some(cidrs.clone()), ..NodeSpec::default() };
    // With the UID, the patch fails if the Node has been replaced by another of the same name.
    let metadata = ObjectMeta { uid: Some(node.uid.clone()), ..ObjectMeta::default() };
    let patch = NodePatch { metadata, spec: Some(spec), status: None };
    let nodes = &context.caches.nodes;
    let result = context.writer.patch(nodes, key, &Patch::Merge(&patch)).await;
    if let Err(ApiError::Refused(message)) = &result {
        nodes.refetch_one(key).await?;
        // If the Node has changed, another allocator was quicker or the Node was replaced. Both call for a new plan.
        if nodes.get(key).is_none_or(|current| *current != *node) {
            return Err(ApiError::Conflict(message.clone()));
        }
    }
    result.inspect(|()| tracing::info!(subnets = cidrs.join(","), "assigned podCIDRs to the Node"))
}

/// Writes the status if it differs, and records Events for `Expired` and `Connected`. The writer does so for `Ready`.
pub async fn update_status(
    Context { writer, caches, .. }: &Context<'_>,
    lease: &SubnetLease,
    status: &SubnetLeaseStatus,
) -> Result<(), ApiError> {
    if let Some(expired) = conditions::find(&status.conditions, EXPIRED)
        && expired.status == "True"
        && !conditions::is_true(&lease.status.conditions, EXPIRED)
    {
        writer.warn(lease.meta.identity(&kind::SUBNET_LEASE), LeaseReason::Expired, &expired.message).await;
    }
    writer.update_status(&caches.leases, lease, status.clone()).await?;
    record_connected_change(writer, lease, status).await;
    Ok(())
}

async fn record_connected_change(writer: &Writer, lease: &SubnetLease, written: &SubnetLeaseStatus) {
    let Some(new) = conditions::find(&written.conditions, CONNECTED) else { return };
    let deserves_event = match conditions::find(&lease.status.conditions, CONNECTED) {
        Some(old) => old.status != new.status || old.reason != new.reason,
        // Every node starts without an agent, and an Event for each would slow down the joining of many nodes.
        None => new.status == "False" && new.reason.parse() != Ok(LeaseReason::NoAgent),
    };
    if deserves_event {
        let event_type = if new.status == "False" { EventType::Warning } else { EventType::Normal };
        writer.record(lease.meta.identity(&kind::SUBNET_LEASE), event_type, &new.reason, &new.message).await;
    }
}
