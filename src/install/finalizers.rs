//! Takes Moorline's finalizers off objects where they could only hang: those of a CRD that is being deleted, and
//! all of them when the operator itself is being removed. Nothing that the objects stand for is taken back.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::OPERATOR;
use crate::{
    controller::{
        Queue,
        queue::Outcome,
        writer::{MetadataPatch, PatchType, Writer},
    },
    k8s::{
        cache::{CrdState, Scope, list},
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind,
        kind::{GROUP, Kind, OUR_KINDS},
        view::{Bare, Meta},
    },
    operator::Operator,
};

const CONCURRENT_PATCHES: usize = 16;
const RECHECK_AFTER: Duration = Duration::from_secs(2);
const CHECK_DEADLINE: Duration = Duration::from_secs(3);
/// Well within the 30 s that a pod gets to stop.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(15);

/// The caches report the CRDs that they find terminating, so this needs no watch of its own.
pub async fn release_for_deleted_crds(operator: Operator) {
    let operator = &operator;
    let term = |writer: Writer| async move {
        let queue = Queue::new("crd", &operator.metrics);
        let mut reported = operator.cache_factory.terminating_crds();
        let enqueue = async {
            loop {
                reported.borrow_and_update().iter().for_each(|crd| queue.add(crd.clone()));
                if reported.changed().await.is_err() {
                    return;
                }
            }
        };
        tokio::join!(enqueue, queue.run(OUR_KINDS.len(), |crd| reconcile(&operator.cluster, &writer, crd)));
    };
    operator.while_leader(term).await;
}

async fn reconcile(cluster: &Cluster, writer: &Writer, crd: String) -> Outcome {
    let Some(kind) = OUR_KINDS.into_iter().find(|kind| kind.to_string() == crd) else { return Ok(None) };
    let objects = match list::<Bare>(cluster, &Scope::all(kind).metadata_only()).await {
        Err(ApiError::CrdsMissing) => return Ok(None),
        objects => objects?,
    };
    // Read after the list, so that the objects are known to be those of the terminating CRD.
    if !matches!(CrdState::read(cluster, kind).await?, CrdState::Terminating { .. }) {
        return Ok(None);
    }
    // A controller would put the finalizer back on an object whose deletion has yet to begin.
    let deleting = objects.into_iter().filter(|object| object.metadata.deleting).collect();
    release(kind, deleting, |call| writer.send(call)).await?;
    Ok(Some(RECHECK_AFTER))
}

/// For a leader that is stopping. If it is installed again, its controllers put the finalizers back.
pub async fn release_if_operator_is_removed(cluster: &Cluster) {
    let work = async {
        // An ordinary stop must not wait long for an API server that does not answer.
        if !tokio::time::timeout(CHECK_DEADLINE, is_operator_removed(cluster)).await.unwrap_or(Ok(false))? {
            return Ok(());
        }
        tracing::warn!("the operator is being removed, so it takes its finalizers off; DNS records stay as they are");
        for kind in OUR_KINDS {
            match list::<Bare>(cluster, &Scope::all(kind).metadata_only()).await {
                Ok(objects) => release(kind, objects, |call| cluster.call(call)).await?,
                // A component that is switched off has no rights, and has set no finalizers.
                Err(ApiError::CrdsMissing | ApiError::Forbidden(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    };
    if let Ok(Err(error)) = tokio::time::timeout(SHUTDOWN_DEADLINE, work).await {
        tracing::warn!("if Moorline is being removed, free its objects with `moorline uninstall --force`: {error}");
    }
}

async fn is_operator_removed(cluster: &Cluster) -> Result<bool, ApiError> {
    // An operator that runs outside a pod has no Deployment to lose.
    if std::env::var_os("POD_NAME").is_none() {
        return Ok(false);
    }
    let deployment = cluster.get::<Bare>(&kind::DEPLOYMENT, &cluster.own_key(OPERATOR)).await?;
    if deployment.is_none_or(|deployment| deployment.metadata.deleting) {
        return Ok(true);
    }
    // A namespace that is being deleted loses its pods before its Deployments.
    let namespace = cluster.get::<Bare>(&kind::NAMESPACE, &ObjectKey::global(cluster.namespace.clone())).await?;
    Ok(namespace.is_some_and(|namespace| namespace.metadata.deleting))
}

async fn release<F: Future<Output = Result<String, ApiError>>>(
    kind: &'static Kind,
    objects: Vec<Bare>,
    send: impl Fn(Call<'static>) -> F,
) -> Result<(), ApiError> {
    let mut calls = Vec::new();
    for Bare { metadata } in objects {
        if let Some(patch) = without_our_finalizers(&metadata) {
            calls.push(PatchType::Merge.call(kind, kind.object_path(&metadata.key), &patch)?);
        }
    }
    let ignore_gone = |answer| match answer {
        Ok(_) | Err(ApiError::NotFound(_) | ApiError::CrdsMissing) => Ok(()),
        Err(error) => Err(error),
    };
    let patches: Vec<_> = calls.into_iter().map(send).collect();
    stream::iter(patches).buffer_unordered(CONCURRENT_PATCHES).map(ignore_gone).try_collect().await
}

/// `None` if the object has none of them.
pub fn without_our_finalizers(object: &Meta) -> Option<MetadataPatch> {
    let others: Vec<_> = object.finalizers.iter().filter(|name| !name.starts_with(GROUP)).cloned().collect();
    if others == object.finalizers {
        return None;
    }
    Some(MetadataPatch { metadata: ObjectMeta { finalizers: Some(others), ..ObjectMeta::default() } })
}
