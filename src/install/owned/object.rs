//! Creates, repairs and deletes one object that the MoorlineConfig owns.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::{Metadata, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::api::Patch;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    api::reasons::config::ConfigReason,
    controller::{
        Queue, Watch,
        conditions::ConditionUpdate,
        writer::{MetadataPatch, Writer},
    },
    k8s::{
        cache::{Cache, CacheFactory, Scope, View},
        error::ApiError,
        key::ObjectKey,
        kind::{self, Kind},
        owner::{self, Identity},
        view::{Meta, MetadataOnly},
    },
    settings::config_key,
};

/// The annotation that holds a hash of the desired object and of what the API server stored for it. While the hash
/// matches, the object needs no write, whatever defaulting or webhooks have added.
const APPLIED_HASH: &str = "moorline.dev/applied";
/// Batches status changes. Every agent watches the MoorlineConfig, so a rollout must not rewrite it once per pod.
pub const ROLLOUT_DELAY: Duration = Duration::from_secs(1);

/// `Ok(Some(_))` says why the object is not as desired, or not healthy.
pub type EnsureResult = Result<Option<ConditionUpdate<ConfigReason>>, ApiError>;

/// A kind of object that the MoorlineConfig can own.
pub trait Ownable: Metadata<Ty = ObjectMeta> + Clone + Serialize + DeserializeOwned + View {
    /// The fields whose edits are reverted. They go into the applied hash.
    fn enforced_fields(&self) -> impl Serialize;
    /// Copies the enforced fields from `desired`.
    fn revert_to(&mut self, desired: &Self);
    /// Copies the allocated values that clients depend on, such as a cluster IP, from an earlier object.
    fn inherit(&mut self, _predecessor: &Self) {}
}

#[derive(PartialEq)]
pub struct Cached<K> {
    meta: Meta,
    pub object: K,
}

pub struct OwnedObject<K> {
    key: ObjectKey,
    cache: Cache<Cached<K>>,
    /// What a replacement inherits from, if the object is deleted.
    last_seen: Mutex<Option<Arc<Cached<K>>>>,
}

impl<K: Ownable> OwnedObject<K> {
    pub fn new(cache_factory: &CacheFactory, kind: &Kind, key: ObjectKey) -> Self {
        let cache = cache_factory.cache_with(Scope::one(kind, &key), |_, json| {
            let mut object: K = serde_json::from_str(json)?;
            object.metadata_mut().managed_fields = None;
            Ok(Some(Cached { meta: serde_json::from_str::<MetadataOnly>(json)?.metadata, object }))
        });
        Self { key, cache, last_seen: Mutex::default() }
    }

    /// Queues the MoorlineConfig when the object changes.
    pub fn watch(&self, queue: &Queue<ObjectKey>) -> Watch<'static> {
        Watch::mapped(&self.cache, queue, |change, queue| {
            // A Service has no generation, so each of its changes may be a change of its spec.
            let is_same_spec = match (change.old, change.new) {
                (Some(old), Some(new)) => new.meta.generation > 0 && old.meta.generation == new.meta.generation,
                _ => false,
            };
            queue.add_after(config_key(), if is_same_spec { ROLLOUT_DELAY } else { Duration::ZERO });
        })
    }

    pub fn get(&self) -> Option<Arc<Cached<K>>> {
        self.cache.get(&self.key)
    }

    /// Makes the object match `desired`, or deletes it if `desired` is `None`. With no `owner`, the object gets no
    /// owner reference.
    pub async fn ensure(&self, writer: &Writer, owner: Option<Identity<'_>>, desired: Option<&K>) -> EnsureResult {
        // A cache that cannot sync must show in `Ready`, and not block the reconcile.
        let mut last_error = self.cache.last_error();
        tokio::select! {
            biased;
            () = self.cache.synced() => {}
            error = async { last_error.wait_for(Option::is_some).await.ok()?.clone() } => {
                return error.map_or(Ok(None), Err);
            }
        }
        let Some(current) = self.get() else {
            if let Some(desired) = desired {
                self.create(writer, owner, desired).await?;
            }
            return Ok(None);
        };
        let kind = self.cache.kind();
        let problem =
            |reason, text| Some(ConditionUpdate::new_false(reason, format!("The {} {} {text}", kind.name, self.key)));
        let controller = current.meta.controller.as_ref();
        let has_our_label = owner::has_our_label(&current.meta.labels);
        let is_ours = has_our_label || controller.is_some_and(|owner| owner.name_if(&kind::MOORLINE_CONFIG).is_some());
        if is_ours {
            *self.last_seen.lock() = desired.is_some().then(|| current.clone());
        }
        match desired {
            Some(_) if !is_ours => {
                return Ok(problem(ConfigReason::Conflict, "is not Moorline's, and is left alone. Delete it."));
            }
            Some(_) if current.meta.deleting => {
                return Ok(problem(ConfigReason::Replacing, "is being deleted. If that hangs, check its finalizers."));
            }
            None if !is_ours || current.meta.deleting => return Ok(None),
            _ => {}
        }
        let is_orphan = controller.is_some() && owner.is_some_and(|owner| !owner.controls(controller));
        if is_orphan {
            writer.warn_of_orphan(kind, &current.meta).await;
            writer.delete(kind, &current.meta).await?;
            let text = "belonged to an earlier MoorlineConfig, and is being replaced.";
            return Ok(problem(ConfigReason::Replacing, text));
        }
        let Some(desired) = desired else {
            writer.delete(kind, &current.meta).await?;
            return Ok(None);
        };
        let has_right_owner = owner.map_or(controller.is_none(), |owner| owner.controls(controller));
        let is_unedited = current.meta.annotations.get(APPLIED_HASH) == Some(&applied_hash(desired, &current.object)?);
        if !(has_right_owner && has_our_label && is_unedited) {
            self.repair(writer, owner, desired, &current.object).await?;
        }
        Ok(None)
    }

    /// The name, the owner reference and all labels of the desired object.
    fn metadata(&self, owner: Option<Identity<'_>>, desired: &K) -> ObjectMeta {
        let mut metadata = owner.map_or_else(|| owner::labelled(&self.key), |owner| owner.child(&self.key));
        metadata.labels.get_or_insert_default().extend(desired.metadata().labels.clone().unwrap_or_default());
        metadata
    }

    async fn create(&self, writer: &Writer, owner: Option<Identity<'_>>, desired: &K) -> Result<(), ApiError> {
        let mut fresh = desired.clone();
        *fresh.metadata_mut() = self.metadata(owner, desired);
        let mut replacement = fresh.clone();
        if let Some(predecessor) = &*self.last_seen.lock() {
            replacement.inherit(&predecessor.object);
        }
        let response = match writer.apply(&self.cache, &self.key, &replacement).await {
            // Another Service may have taken the inherited address or port.
            Err(ApiError::Refused(_)) if replacement != fresh => writer.apply(&self.cache, &self.key, &fresh).await?,
            response => response?,
        };
        self.record_hash(writer, desired, response).await
    }

    async fn repair(
        &self,
        writer: &Writer,
        owner: Option<Identity<'_>>,
        desired: &K,
        current: &K,
    ) -> Result<(), ApiError> {
        let ObjectMeta { owner_references, labels, .. } = self.metadata(owner, desired);
        let mut repaired = current.clone();
        repaired.revert_to(desired);
        repaired.metadata_mut().labels.get_or_insert_default().extend(labels.unwrap_or_default());
        repaired.metadata_mut().owner_references = owner_references;
        let response = writer.replace(&self.cache, &self.key, &repaired).await?;
        self.record_hash(writer, desired, response).await
    }

    /// Hashes the response to our own write. The cache may already hold someone else's edit, and an edit that went
    /// into the hash would never be reverted.
    async fn record_hash(&self, writer: &Writer, desired: &K, response: Option<String>) -> Result<(), ApiError> {
        let Some(response) = response else { return Ok(()) };
        let stored: K = serde_json::from_str(&response)?;
        let annotations = Some([(APPLIED_HASH.into(), applied_hash(desired, &stored)?)].into());
        let metadata = ObjectMeta { annotations, uid: stored.metadata().uid.clone(), ..ObjectMeta::default() };
        writer.patch(&self.cache, &self.key, &Patch::Merge(MetadataPatch { metadata })).await
    }
}

fn applied_hash<K: Ownable>(desired: &K, stored: &K) -> serde_json::Result<String> {
    let json = serde_json::to_vec(&(desired, stored.enforced_fields()))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(&ring::digest::digest(&ring::digest::SHA256, &json).as_ref()[..15]))
}
