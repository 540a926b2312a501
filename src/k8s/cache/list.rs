//! Lists a scope page by page.

use serde::de::DeserializeOwned;

use super::{Freshness, Scope, ViewOf, page::Page, scope::Query};
use crate::k8s::{cluster::Cluster, error::ApiError};

/// Reads every object once, for a command that does not watch.
pub async fn list<T: ViewOf<K> + DeserializeOwned, K>(cluster: &Cluster, scope: &Scope<K>) -> Result<Vec<T>, ApiError> {
    let mut objects = Vec::new();
    let decode = |json: &str| {
        objects.push(serde_json::from_str(json)?);
        Ok(())
    };
    for_each(cluster, &scope.query, Freshness::Latest, decode).await?;
    Ok(objects)
}

/// Calls `each` with every object's JSON, and returns the list's resource version.
pub(super) async fn for_each(
    cluster: &Cluster,
    query: &Query,
    freshness: Freshness,
    mut each: impl FnMut(&str) -> serde_json::Result<()>,
) -> Result<String, ApiError> {
    let mut continue_token = None;
    loop {
        let mut body = cluster.open(query.list(freshness, continue_token)?).await?;
        let mut page = Page::default();
        while let Some(chunk) = cluster.next_chunk(&mut body).await? {
            page.push(&chunk, &mut each)?;
        }
        let metadata = page.finish(&mut each)?;
        if metadata.resource_version.is_empty() {
            return Err(ApiError::InvalidResponse("a list has no resourceVersion".into()));
        }
        if metadata.r#continue.is_empty() {
            return Ok(metadata.resource_version);
        }
        continue_token = Some(metadata.r#continue);
    }
}
