//! Reads a scope page by page.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::Scope;
use crate::runtime::{cluster::Cluster, error::ApiError};

/// Small pages bound the memory that a list of bulky objects needs.
const PAGE_SIZE: &str = "250";

#[derive(Deserialize)]
pub struct Page<'a> {
    pub metadata: PageMetadata,
    #[serde(borrow)]
    pub items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMetadata {
    pub resource_version: String,
    pub r#continue: String,
}

/// Reads every object once, for a command that does not watch.
pub async fn list<T: DeserializeOwned>(cluster: &Cluster, scope: &Scope) -> Result<Vec<T>, ApiError> {
    let mut objects = Vec::new();
    let each = |page: &Page| {
        for item in page.items.iter().flatten() {
            objects.push(serde_json::from_str(item.get())?);
        }
        Ok(())
    };
    pages(cluster, scope, each).await?;
    Ok(objects)
}

/// Returns the version of the whole list.
pub async fn pages(
    cluster: &Cluster,
    scope: &Scope,
    mut each: impl FnMut(&Page) -> Result<(), ApiError>,
) -> Result<String, ApiError> {
    let mut next = String::new();
    loop {
        let json = cluster.call(scope.list(&[("limit", PAGE_SIZE), ("continue", &next)])).await?;
        let page: Page = serde_json::from_str(&json)?;
        if page.metadata.resource_version.is_empty() {
            return Err(ApiError::Garbled("a list has no resourceVersion".into()));
        }
        each(&page)?;
        next = page.metadata.r#continue;
        if next.is_empty() {
            return Ok(page.metadata.resource_version);
        }
    }
}
