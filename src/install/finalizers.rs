//! Removes Moorline's finalizers where they could only block a deletion for ever. It does none of the cleanup that
//! the finalizers wait for, so DNS records and tolerations stay.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::Patch;

use super::{OPERATOR, bulk::for_each};
use crate::{
    controller::writer::MetadataPatch,
    k8s::{
        cache::{Scope, list},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::{self, GROUP, Kind, our_kinds},
        request::ApiRequest,
        view::{Meta, MetadataOnly},
    },
};

/// An ordinary shutdown must not wait long for an API server that does not answer.
const CHECK_DEADLINE: Duration = Duration::from_secs(3);
/// Well within a pod's termination grace period of 30 s.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(15);

/// The leader calls this as it shuts down. If Moorline is reinstalled, the controllers add the finalizers again.
pub async fn release_if_operator_is_removed(cluster: &Cluster) {
    let work = async {
        let is_removed =
            tokio::time::timeout(CHECK_DEADLINE, is_operator_removed(cluster)).await.unwrap_or(Ok(false))?;
        if !is_removed {
            return Ok(());
        }
        tracing::warn!("the operator is being removed, so it removes its finalizers; DNS records stay as they are");
        for kind in our_kinds() {
            match list::<MetadataOnly, _>(cluster, &Scope::all(kind).metadata_only()).await {
                Ok(objects) => remove_from(kind, objects, |call| cluster.call(call)).await?,
                // A disabled component has no permissions, and has added no finalizers.
                Err(ApiError::CrdsMissing | ApiError::Forbidden(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    };
    if let Ok(Err(error)) = tokio::time::timeout(SHUTDOWN_DEADLINE, work).await {
        tracing::warn!(%error, "if Moorline is being removed, clear its finalizers with `moorline uninstall --force`");
    }
}

async fn is_operator_removed(cluster: &Cluster) -> Result<bool, ApiError> {
    // An operator that runs outside a pod has no Deployment.
    if std::env::var_os("POD_NAME").is_none() {
        return Ok(false);
    }
    let deployment = cluster.get::<MetadataOnly>(&kind::DEPLOYMENT, &cluster.own_key(OPERATOR)).await?;
    if deployment.is_none_or(|deployment| deployment.metadata.deleting) {
        return Ok(true);
    }
    // When a namespace is deleted, its pods are deleted before its Deployments.
    let namespace =
        cluster.get::<MetadataOnly>(&kind::NAMESPACE, &ObjectKey::global(cluster.namespace.clone())).await?;
    Ok(namespace.is_some_and(|namespace| namespace.metadata.deleting))
}

/// Removes Moorline's finalizers from `objects`, sending each patch with `send`.
pub(super) async fn remove_from<F: Future<Output = Result<String, ApiError>>>(
    kind: &'static Kind,
    objects: Vec<MetadataOnly>,
    send: impl Fn(ApiRequest<'static>) -> F,
) -> Result<(), ApiError> {
    for_each(objects, async |MetadataOnly { metadata }| {
        let Some(patch) = removal_patch(&metadata) else { return Ok(()) };
        match send(ApiRequest::patch(kind, &metadata.key, &Patch::Merge(&patch))?).await {
            Ok(_) | Err(ApiError::NotFound(_) | ApiError::CrdsMissing) => Ok(()),
            Err(error) => Err(error),
        }
    })
    .await
}

/// The merge patch that removes Moorline's finalizers, or `None` if the object has none.
pub(super) fn removal_patch(object: &Meta) -> Option<MetadataPatch> {
    let others: Vec<_> = object.finalizers.iter().filter(|name| !name.starts_with(GROUP)).cloned().collect();
    if others == object.finalizers {
        return None;
    }
    Some(MetadataPatch { metadata: ObjectMeta { finalizers: Some(others), ..ObjectMeta::default() } })
}
