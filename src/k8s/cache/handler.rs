//! What a watch tells the caches that share it.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde::Deserialize;

use crate::k8s::key::ObjectKey;

/// A cache, as its watch sees it.
pub trait EventHandler: Send + Sync {
    /// A list is about to be requested.
    fn before_list(&self);
    /// The list's response has begun to arrive.
    fn begin_list(&self);
    fn listed(&self, object: &ObjectVersion, json: &str);
    /// Objects that the list did not contain are deleted now, or retained if `crd_was_deleted`.
    fn end_list(&self, resource_version: &str, crd_was_deleted: bool);
    /// A watch event. `json` is `None` for a deletion.
    fn changed(&self, object: &ObjectVersion, json: Option<&str>);
    /// Keeps an object that is deleted along with its CRD. Without `json`, the object keeps its cached state.
    fn retain(&self, key: &ObjectKey, json: Option<&str>);
    /// Deletes the retained objects, because no restore has brought them back in time.
    fn release_retained(&self);
}

/// Identifies one version of one object.
pub struct ObjectVersion {
    pub key: ObjectKey,
    pub resource_version: String,
    pub deletion_timestamp: Option<Timestamp>,
}

impl ObjectVersion {
    pub fn of(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Metadata {
            namespace: String,
            name: String,
            resource_version: String,
            deletion_timestamp: Option<Time>,
        }
        let metadata = serde_json::from_str::<Object>(json)?.metadata;
        Ok(Self {
            key: ObjectKey::new(metadata.namespace, metadata.name),
            resource_version: metadata.resource_version,
            deletion_timestamp: metadata.deletion_timestamp.map(|time| time.0),
        })
    }
}
