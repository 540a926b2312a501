//! Asks a node's agent how it reaches its peers. [`path_report`] describes the exchange.

use std::time::Duration;

use kube::api::Patch;

use crate::{
    k8s::{
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind,
        patch::{AnnotationChanges, AnnotationsPatch, PatchMetadata},
        request::ApiRequest,
        view::MetadataOnly,
    },
    wellknown::path_report::{self, PathAnswer, PathReport},
};

const TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The error says why the paths are unknown.
pub async fn ask(cluster: &Cluster, node: &ObjectKey) -> Result<PathReport, String> {
    let request = format!("{:016x}", fastrand::u64(..));
    annotate(cluster, node, [(path_report::REQUEST_ANNOTATION, Some(request.clone()))].into()).await.map_err(
        |error| match error {
            ApiError::Forbidden(_) => "Asking the agent needs the permission to patch its Node.".into(),
            error => format!("The agent cannot be asked: {error}."),
        },
    )?;
    let answer = tokio::time::timeout(TIMEOUT, wait_for_answer(cluster, node, &request)).await;
    // Annotations that stay behind do no harm, since an agent answers each request only once.
    let _ = annotate(cluster, node, [(path_report::REQUEST_ANNOTATION, None), (path_report::ANNOTATION, None)].into())
        .await;
    answer.map_err(|_| "The agent did not answer. It is down, or does not reach the API server.".into())
}

async fn annotate(cluster: &Cluster, node: &ObjectKey, annotations: AnnotationChanges) -> Result<(), ApiError> {
    let patch = AnnotationsPatch { metadata: PatchMetadata { annotations, ..PatchMetadata::default() } };
    cluster.call(ApiRequest::patch(&kind::NODE, node, &Patch::Merge(patch))?).await.map(drop)
}

async fn wait_for_answer(cluster: &Cluster, node: &ObjectKey, request: &str) -> PathReport {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if let Ok(Some(MetadataOnly { metadata })) = cluster.get(&kind::NODE, node).await
            && let Some(text) = metadata.annotations.get(path_report::ANNOTATION)
            && let Ok(answer) = serde_json::from_str::<PathAnswer>(text)
            && answer.request == request
        {
            return answer.paths;
        }
    }
}
