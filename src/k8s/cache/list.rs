//! Reads a scope page by page.

use serde::de::DeserializeOwned;

use super::{Freshness, Scope, page::Page};
use crate::k8s::{cluster::Cluster, error::ApiError};

const PAGE_SIZE: &str = "500";

/// Reads every object once, for a command that does not watch.
pub async fn list<T: DeserializeOwned>(cluster: &Cluster, scope: &Scope) -> Result<Vec<T>, ApiError> {
    let mut objects = Vec::new();
    for_each(cluster, scope, Freshness::Latest, |json| serde_json::from_str(json).map(|object| objects.push(object)))
        .await?;
    Ok(objects)
}

/// Hands on each object's JSON, and returns the version of the whole list.
pub async fn for_each(
    cluster: &Cluster,
    scope: &Scope,
    freshness: Freshness,
    mut each: impl FnMut(&str) -> serde_json::Result<()>,
) -> Result<String, ApiError> {
    let mut next = String::new();
    loop {
        let version = if freshness == Freshness::Cached && next.is_empty() { "0" } else { "" };
        let query = [("limit", PAGE_SIZE), ("continue", &next), ("resourceVersion", version)];
        let mut body = cluster.open(scope.list(&query)).await?;
        let mut page = Page::default();
        while let Some(piece) = cluster.next_piece(&mut body).await? {
            page.push(&piece, &mut each)?;
        }
        let metadata = page.finish(&mut each)?;
        if metadata.resource_version.is_empty() {
            return Err(ApiError::Garbled("a list has no resourceVersion".into()));
        }
        next = metadata.r#continue;
        if next.is_empty() {
            return Ok(metadata.resource_version);
        }
    }
}
