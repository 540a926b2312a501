//! The objects that the MoorlineConfig owns, and the one way in which all of them are kept.

pub mod agent_health;
pub mod daemon_set;
pub mod policy;
pub mod service;

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::{Metadata, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    controller::{
        Queue,
        conditions::ConditionUpdate,
        writer::{MetadataPatch, PatchType, Writer},
    },
    k8s::{
        cache::{Cache, CacheFactory, Scope, Subscription, View},
        error::ApiError,
        key::ObjectKey,
        kind,
        kind::Kind,
        owner,
        owner::Identity,
        view::{Bare, Meta},
    },
    settings::config_key,
};

/// A digest of what was wanted and of what the API server made of it. While it matches, the child
/// needs no write, whatever defaults or webhooks have added.
const SEAL: &str = "moorline.dev/applied";
/// Every agent watches the MoorlineConfig, so a rollout must not rewrite its status once per pod.
pub const ROLLOUT_DELAY: Duration = Duration::from_secs(1);

pub trait Child: Metadata<Ty = ObjectMeta> + Clone + Serialize + DeserializeOwned + View {
    /// The fields that are put back when they are edited.
    fn guarded(&self) -> impl Serialize;
    /// Takes those fields from `wanted`.
    fn restore(&mut self, wanted: &Self);
    /// Takes from a deleted child what its clients depend on.
    fn inherit(&mut self, _predecessor: &Self) {}
}

#[derive(PartialEq)]
pub struct Present<K> {
    meta: Meta,
    pub object: K,
}

pub struct Slot<K> {
    key: ObjectKey,
    cache: Cache<Present<K>>,
    last_seen: parking_lot::Mutex<Option<Arc<Present<K>>>>,
}

impl<K: Child> Slot<K> {
    pub fn new(cache_factory: &CacheFactory, kind: &Kind, key: ObjectKey) -> Self {
        let cache = cache_factory.cache_with(Scope::one(kind, &key), |_, json| {
            let mut object: K = serde_json::from_str(json)?;
            object.metadata_mut().managed_fields = None;
            Ok(Some(Present { meta: serde_json::from_str::<Bare>(json)?.metadata, object }))
        });
        Self { key, cache, last_seen: parking_lot::Mutex::default() }
    }

    pub fn wake(&self, queue: &Queue<ObjectKey>) -> Subscription {
        let queue = queue.clone();
        self.cache.subscribe(move |change| {
            let is_same_spec = |(old, new): (&Arc<Present<K>>, &Arc<Present<K>>)| {
                new.meta.generation > 0 && old.meta.generation == new.meta.generation
            };
            let delay =
                if change.old.zip(change.new).is_some_and(is_same_spec) { ROLLOUT_DELAY } else { Duration::ZERO };
            queue.add_after(config_key(), delay);
        })
    }

    pub fn present(&self) -> Option<Arc<Present<K>>> {
        self.cache.get(&self.key)
    }

    /// Makes, mends or removes the child. A verdict says why it is not as wanted.
    ///
    /// There is no `config` while its CRD is deleted. The child then gets no owner, or it would be garbage-collected.
    pub async fn keep(
        &self,
        writer: &Writer,
        config: Option<Identity<'_>>,
        wanted: Option<K>,
    ) -> Result<Option<ConditionUpdate>, ApiError> {
        let mut trouble = self.cache.last_error();
        tokio::select! {
            biased;
            () = self.cache.synced() => {}
            error = async { trouble.wait_for(Option::is_some).await.ok()?.clone() } => return error.map_or(Ok(None), Err),
        }
        let (kind, key) = (self.cache.kind(), &self.key);
        let Some(present) = self.present() else {
            if let Some(wanted) = wanted {
                self.create(writer, config, wanted).await?;
            }
            return Ok(None);
        };
        let controller = present.meta.controller.as_ref();
        let names_a_config = controller.is_some_and(|owner| owner.name_if(&kind::MOORLINE_CONFIG).is_some());
        if !names_a_config && !owner::has_our_label(&present.meta.labels) {
            let message = format!("The {} {key} is not Moorline's, and is left alone. Delete it.", kind.name);
            return Ok(wanted.map(|_| ConditionUpdate::new_false("Conflict", message)));
        }
        *self.last_seen.lock() = wanted.is_some().then(|| present.clone());
        if present.meta.deleting {
            let message = format!("The {} {key} is being deleted. If that lasts, look at its finalizers.", kind.name);
            return Ok(wanted.map(|_| ConditionUpdate::new_false("Replacing", message)));
        }
        let is_orphan = controller.is_some() && config.is_some_and(|config| !config.controls(controller));
        if is_orphan {
            writer.warn_of_orphan(kind, &present.meta).await;
        }
        let Some(wanted) = wanted.filter(|_| !is_orphan) else {
            writer.delete(kind, &present.meta).await?;
            let message =
                format!("The {} {key} belonged to an earlier MoorlineConfig, and is being replaced.", kind.name);
            return Ok(is_orphan.then(|| ConditionUpdate::new_false("Replacing", message)));
        };
        let is_intact = config.map_or(controller.is_none(), |config| config.controls(controller))
            && owner::has_our_label(&present.meta.labels)
            && present.meta.annotations.get(SEAL) == Some(&seal(&wanted, &present.object)?);
        if !is_intact {
            let mut mended = present.object.clone();
            mended.restore(&wanted);
            let ObjectMeta { owner_references, labels, .. } = self.metadata(config);
            let labels = labels.into_iter().chain(wanted.metadata().labels.clone()).flatten();
            mended.metadata_mut().labels.get_or_insert_default().extend(labels);
            mended.metadata_mut().owner_references = owner_references;
            let answer = writer.replace(&self.cache, key, &mended).await?;
            self.set_seal(writer, &wanted, answer).await?;
        }
        Ok(None)
    }

    fn metadata(&self, config: Option<Identity<'_>>) -> ObjectMeta {
        config.map_or_else(|| owner::labelled(&self.key), |config| config.child(&self.key))
    }

    async fn create(&self, writer: &Writer, config: Option<Identity<'_>>, wanted: K) -> Result<(), ApiError> {
        let mut object = wanted.clone();
        let own_labels = std::mem::replace(object.metadata_mut(), self.metadata(config)).labels;
        object.metadata_mut().labels.get_or_insert_default().extend(own_labels.into_iter().flatten());
        let mut heir = object.clone();
        if let Some(predecessor) = &*self.last_seen.lock() {
            heir.inherit(&predecessor.object);
        }
        let answer = match writer.apply(&self.cache, &self.key, &heir).await {
            // What it would inherit has gone to another.
            Err(ApiError::Refused(_)) if heir != object => writer.apply(&self.cache, &self.key, &object).await,
            outcome => outcome,
        }?;
        self.set_seal(writer, &wanted, answer).await
    }

    /// Takes the answer to our own write. The cache may already hold someone else's edit, which would then never be undone.
    async fn set_seal(&self, writer: &Writer, wanted: &K, answer: Option<String>) -> Result<(), ApiError> {
        let Some(answer) = answer else { return Ok(()) };
        let written: K = serde_json::from_str(&answer)?;
        let annotations = Some([(SEAL.into(), seal(wanted, &written)?)].into());
        let metadata = ObjectMeta { annotations, uid: written.metadata().uid.clone(), ..ObjectMeta::default() };
        writer.patch(&self.cache, &self.key, PatchType::Merge, &MetadataPatch { metadata }).await
    }
}

fn seal<K: Child>(wanted: &K, present: &K) -> serde_json::Result<String> {
    let digest = ring::digest::digest(&ring::digest::SHA256, &serde_json::to_vec(&(wanted, present.guarded()))?);
    Ok(BASE64_URL_SAFE_NO_PAD.encode(&digest.as_ref()[..15]))
}
