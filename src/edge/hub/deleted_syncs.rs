//! Remembers which EdgeSyncs were deleted on purpose, so that a node that was offline then still erases its copy.
//!
//! Their UIDs are an annotation on the hub's Secret, which every replica watches anyway.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::Patch;

use crate::{
    controller::writer::{MetadataPatch, Writer},
    k8s::{
        cache::{Cache, Scope},
        error::ApiError,
        key::ObjectKey,
        kind::SECRET,
        view,
    },
    operator::Operator,
    wellknown::hub::CA_SECRET,
};

const ANNOTATION: &str = "moorline.dev/deleted-edge-syncs";
const MAX_REMEMBERED: usize = 256;

pub struct DeletedSyncs {
    key: ObjectKey,
    secrets: Cache<view::MetadataOnly>,
}

impl DeletedSyncs {
    pub fn watch(operator: &Operator) -> Self {
        let key = operator.cluster.own_key(CA_SECRET);
        Self { secrets: operator.cache_factory.cache(Scope::one(&SECRET, &key)), key }
    }

    pub async fn synced(&self) {
        self.secrets.synced().await;
    }

    /// The most recently deleted comes first.
    pub fn uids(&self) -> Vec<String> {
        let Some(secret) = self.secrets.get(&self.key) else { return Vec::new() };
        let recorded = secret.metadata.annotations.get(ANNOTATION).map_or("", String::as_str);
        recorded.split_whitespace().map(String::from).collect()
    }

    pub async fn record(&self, writer: &Writer, uid: &str) -> Result<(), ApiError> {
        self.synced().await;
        // A deletion must not hang on a Secret that is gone, as when its namespace is being deleted.
        let Some(secret) = self.secrets.get(&self.key) else { return Ok(()) };
        let mut uids = self.uids();
        if uids.iter().any(|known| known == uid) {
            return Ok(());
        }
        uids.insert(0, uid.into());
        uids.truncate(MAX_REMEMBERED);
        let metadata = ObjectMeta {
            resource_version: Some(secret.metadata.resource_version.clone()),
            annotations: Some([(ANNOTATION.into(), uids.join(" "))].into()),
            ..ObjectMeta::default()
        };
        writer.patch(&self.secrets, &self.key, &Patch::Merge(MetadataPatch { metadata })).await
    }
}
