//! The only way in which loops write. Each write checks the leader's lease first.

use std::sync::Arc;

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, ObjectMeta, Preconditions};
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    conditions,
    conditions::{READY, Status},
    election::Term,
    events,
    events::{Announced, Severity},
};
use crate::{
    daemon::metrics::Metrics,
    k8s::{
        cache::{Cache, View},
        cluster::{Call, Cluster},
        error::ApiError,
        key::ObjectKey,
        kind,
        kind::Kind,
        owner::Identity,
        view::{Custom, Meta},
    },
};

#[derive(Clone, Copy)]
pub enum PatchType {
    Merge,
    Strategic,
    Json,
    /// Server-side apply, which takes the fields from any other manager.
    Apply,
}

impl PatchType {
    pub fn call<'a>(self, kind: &'a Kind, path: String, patch: &impl Serialize) -> Result<Call<'a>, ApiError> {
        let (content_type, query) = match self {
            Self::Merge => ("application/merge-patch+json", ""),
            Self::Strategic => ("application/strategic-merge-patch+json", ""),
            Self::Json => ("application/json-patch+json", ""),
            Self::Apply => ("application/apply-patch+yaml", "?fieldManager=moorline&force=true"),
        };
        Ok(Call { content_type, ..Call::with_body(kind, Method::PATCH, path + query, patch)? })
    }
}

/// A patch of metadata alone.
#[derive(Serialize)]
pub struct MetadataPatch {
    pub metadata: ObjectMeta,
}

#[derive(Clone)]
pub struct Writer {
    cluster: Cluster,
    term: Term,
    metrics: Metrics,
    announced: Arc<Mutex<Announced>>,
}

impl Writer {
    pub fn new(cluster: Cluster, term: Term, metrics: Metrics) -> Self {
        Self { cluster, term, metrics, announced: Arc::default() }
    }

    /// Call this before each write to anything but the API server.
    pub fn check(&self) -> Result<(), ApiError> {
        if self.term.is_certain() { Ok(()) } else { Err(ApiError::NotLeader) }
    }

    pub async fn send(&self, call: Call<'_>) -> Result<String, ApiError> {
        self.check()?;
        self.metrics.count_write(&call.kind.name);
        self.cluster.call(call).await
    }

    async fn send_for<T: View>(&self, cache: &Cache<T>, key: &ObjectKey, call: Call<'_>) -> Result<(), ApiError> {
        self.answer_for(cache, key, call).await.map(drop)
    }

    /// Caches the answer and returns it, or `None` if nothing was sent. After a conflict it reads the object again.
    async fn answer_for<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        call: Call<'_>,
    ) -> Result<Option<String>, ApiError> {
        // A retained object is gone from the API server, or about to be, so it can only be made again.
        if cache.is_retained(key) && call.method != Method::POST {
            return Ok(None);
        }
        let answer = self.send(call).await;
        if let Err(ApiError::Conflict(_)) = answer {
            cache.refetch_one(key).await?;
        }
        answer.inspect(|json| cache.observe(json)).map(Some)
    }

    pub async fn create<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        object: &impl Serialize,
    ) -> Result<(), ApiError> {
        let path = cache.kind().collection_path(key.namespace());
        self.send_for(cache, key, Call::with_body(cache.kind(), Method::POST, path, object)?).await
    }

    pub async fn patch<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        how: PatchType,
        patch: &impl Serialize,
    ) -> Result<(), ApiError> {
        self.send_for(cache, key, how.call(cache.kind(), cache.kind().object_path(key), patch)?).await
    }

    /// A server-side apply. Returns the object as the API server stored it.
    pub async fn apply<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        object: &impl Serialize,
    ) -> Result<Option<String>, ApiError> {
        self.answer_for(cache, key, PatchType::Apply.call(cache.kind(), cache.kind().object_path(key), object)?).await
    }

    /// Give the object the resource version that was read. Returns the object as the API server stored it.
    pub async fn replace<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        object: &impl Serialize,
    ) -> Result<Option<String>, ApiError> {
        let call = Call::with_body(cache.kind(), Method::PUT, cache.kind().object_path(key), object)?;
        self.answer_for(cache, key, call).await
    }

    /// Deletes this very version of an object. One that is already gone is no error.
    pub async fn delete(&self, kind: &Kind, meta: &Meta) -> Result<(), ApiError> {
        let preconditions =
            Preconditions { uid: Some(meta.uid.clone()), resource_version: Some(meta.resource_version.clone()) };
        let options = DeleteOptions { preconditions: Some(preconditions), ..DeleteOptions::default() };
        match self.send(Call::with_body(kind, Method::DELETE, kind.object_path(&meta.key), &options)?).await {
            Ok(_) | Err(ApiError::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Adds or removes a finalizer, if that changes anything.
    pub async fn set_finalizer<T: View>(
        &self,
        cache: &Cache<T>,
        meta: &Meta,
        finalizer: &str,
        wanted: bool,
    ) -> Result<(), ApiError> {
        if meta.has_finalizer(finalizer) == wanted {
            return Ok(());
        }
        let others = meta.finalizers.iter().filter(|other| *other != finalizer).cloned();
        let metadata = ObjectMeta {
            resource_version: Some(meta.resource_version.clone()),
            finalizers: Some(others.chain(wanted.then(|| finalizer.into())).collect()),
            ..ObjectMeta::default()
        };
        self.patch(cache, &meta.key, PatchType::Merge, &MetadataPatch { metadata }).await
    }

    /// Adds or removes a finalizer as `needed` says, and returns whether it patched the object. The patch triggers
    /// another reconcile, so the caller should return rather than go on with the outdated object.
    pub async fn sync_finalizer<T: View>(
        &self,
        cache: &Cache<T>,
        meta: &Meta,
        finalizer: &str,
        needed: bool,
    ) -> Result<bool, ApiError> {
        // The API server refuses a new finalizer on an object that is being deleted.
        if meta.has_finalizer(finalizer) == needed || (needed && meta.deleting) {
            return Ok(false);
        }
        self.set_finalizer(cache, meta, finalizer, needed).await?;
        Ok(true)
    }

    /// Writes a status if it differs, and records an Event when `Ready` turns bad, or good again.
    pub async fn update_status<Spec: View, S: Status + View>(
        &self,
        cache: &Cache<Custom<Spec, S>>,
        object: &Custom<Spec, S>,
        status: S,
    ) -> Result<(), ApiError> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Body<'a, S> {
            api_version: &'a str,
            kind: &'a str,
            metadata: ObjectMeta,
            status: &'a S,
        }
        if status == object.status || cache.is_retained(&object.meta.key) {
            return Ok(());
        }
        let (kind, meta) = (cache.kind(), &object.meta);
        let metadata = ObjectMeta {
            name: Some(meta.key.name.to_string()),
            resource_version: Some(meta.resource_version.clone()),
            ..ObjectMeta::default()
        };
        let body = Body { api_version: &kind.api_version, kind: &kind.name, metadata, status: &status };
        let call = Call::with_body(kind, Method::PUT, kind.object_path(&meta.key) + "/status", &body)?;
        self.send_for(cache, &meta.key, call).await?;

        let was = conditions::find(object.status.conditions(), READY).filter(|ready| ready.status != "True");
        if let Some(ready) = conditions::find(status.conditions(), READY) {
            let severity = match ready.status.as_str() {
                "True" if was.is_some() => Severity::Normal,
                "False" if was.is_none_or(|was| was.reason != ready.reason) => Severity::Warning,
                _ => return Ok(()),
            };
            self.record(meta.identity(kind), severity, &ready.reason, &ready.message).await;
        }
        Ok(())
    }

    /// Records a Warning about a standing fault, once per term.
    pub async fn warn(&self, about: Identity<'_>, reason: impl Into<&'static str>, note: &str) {
        let reason = reason.into();
        let warning = (about.uid, reason, note);
        if self.announced.lock().is_new(warning) && !self.record(about, Severity::Warning, reason, note).await {
            self.announced.lock().forget(warning);
        }
    }

    /// Warns of a child that carries our label while its controller is gone or is another object.
    pub async fn warn_of_orphan(&self, kind: &Kind, child: &Meta) {
        let note = match &child.controller {
            Some(owner) => {
                format!("Its owner, {} {} with UID {}, no longer exists.", owner.kind, owner.name, owner.uid)
            }
            None => "It carries Moorline's label but has no owner.".into(),
        };
        self.warn(child.identity(kind), "Orphaned", &note).await;
    }

    /// An Event is a courtesy, so failing to record one fails no pass. Returns whether it was recorded.
    pub async fn record(&self, about: Identity<'_>, severity: Severity, reason: &str, note: &str) -> bool {
        match severity {
            Severity::Normal => tracing::info!(reason, "{note}"),
            Severity::Warning => tracing::warn!(reason, "{note}"),
        }
        let event = events::event(about, severity, reason, note, self.term.replica());
        let path = kind::EVENT.collection_path(event.metadata.namespace.as_deref());
        let sent = async { self.send(Call::with_body(&kind::EVENT, Method::POST, path, &event)?).await };
        sent.await.inspect_err(|error| tracing::debug!("cannot record an Event: {error}")).is_ok()
    }
}
