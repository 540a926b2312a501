//! The only way in which the operator's controllers write. Each write first checks that this replica still leads.

use std::sync::Arc;

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use kube::api::{DeleteParams, Patch, Preconditions};
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    conditions::{self, READY, Reason, Status},
    election::Term,
    events::{self, EventType, SentWarnings},
};
use crate::{
    api::reasons::OwnershipReason,
    daemon::metrics::Metrics,
    k8s::{
        cache::{Cache, View},
        cluster::Cluster,
        error::ApiError,
        key::ObjectKey,
        kind::{self, Kind},
        owner::Identity,
        request::ApiRequest,
        view::{Custom, Meta},
    },
};

/// A patch of an object's metadata alone.
#[derive(Serialize)]
pub struct MetadataPatch {
    pub metadata: ObjectMeta,
}

/// Writes during one term as leader. The methods that take a [`Cache`] put the API server's response into that cache,
/// so that the next reconcile sees the write without waiting for the watch.
#[derive(Clone)]
pub struct Writer {
    cluster: Cluster,
    term: Term,
    metrics: Metrics,
    sent_warnings: Arc<Mutex<SentWarnings>>,
}

impl Writer {
    pub fn new(cluster: Cluster, term: Term, metrics: Metrics) -> Self {
        Self { cluster, term, metrics, sent_warnings: Arc::default() }
    }

    /// Fails unless this replica still leads. Call it before each write to anything but the API server.
    pub fn check(&self) -> Result<(), ApiError> {
        if self.term.is_valid() { Ok(()) } else { Err(ApiError::NotLeader) }
    }

    /// Sends a write that no cache needs to see, and returns the response's body.
    pub async fn send(&self, request: ApiRequest<'_>) -> Result<String, ApiError> {
        self.check()?;
        self.metrics.count_write(&request.kind.name);
        self.cluster.call(request).await
    }

    /// Returns the object as the API server stored it, or `None` if nothing was sent.
    async fn send_and_cache<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        request: ApiRequest<'_>,
    ) -> Result<Option<String>, ApiError> {
        // A retained object is gone from the API server, or about to be, so it can only be created again.
        if cache.was_deleted_with_crd(key) && request.method() != Method::POST {
            return Ok(None);
        }
        let response = self.send(request).await;
        match &response {
            Ok(json) => cache.observe(json),
            // The cache is behind, so the retry would fail in the same way unless the object is read again.
            Err(ApiError::Conflict(_)) => cache.refetch_one(key).await?,
            Err(_) => {}
        }
        response.map(Some)
    }

    pub async fn create<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        object: &impl Serialize,
    ) -> Result<(), ApiError> {
        self.send_and_cache(cache, key, ApiRequest::create(cache.kind(), key.namespace(), object)?).await?;
        Ok(())
    }

    pub async fn patch<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        patch: &Patch<impl Serialize>,
    ) -> Result<(), ApiError> {
        self.send_and_cache(cache, key, ApiRequest::patch(cache.kind(), key, patch)?).await?;
        Ok(())
    }

    /// A server-side apply. Returns the object as the API server stored it.
    pub async fn apply<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        object: &impl Serialize,
    ) -> Result<Option<String>, ApiError> {
        let request = ApiRequest::patch(cache.kind(), key, &Patch::Apply(object))?;
        self.send_and_cache(cache, key, request).await
    }

    /// `object` must have the resource version that was read. Returns the object as the API server stored it.
    pub async fn replace<T: View>(
        &self,
        cache: &Cache<T>,
        key: &ObjectKey,
        object: &impl Serialize,
    ) -> Result<Option<String>, ApiError> {
        self.send_and_cache(cache, key, ApiRequest::replace(cache.kind(), key, object)?).await
    }

    /// Deletes exactly this version of an object. An object that is already gone is no error.
    pub async fn delete(&self, kind: &Kind, meta: &Meta) -> Result<(), ApiError> {
        let preconditions =
            Preconditions { uid: Some(meta.uid.clone()), resource_version: Some(meta.resource_version.clone()) };
        let params = DeleteParams::default().preconditions(preconditions);
        match self.send(ApiRequest::delete(kind, &meta.key, &params)?).await {
            Ok(_) | Err(ApiError::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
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
        let mut finalizers = meta.finalizers.clone();
        finalizers.retain(|other| other != finalizer);
        if needed {
            finalizers.push(finalizer.into());
        }
        let metadata = ObjectMeta {
            resource_version: Some(meta.resource_version.clone()),
            finalizers: Some(finalizers),
            ..ObjectMeta::default()
        };
        self.patch(cache, &meta.key, &Patch::Merge(MetadataPatch { metadata })).await?;
        Ok(true)
    }

    /// Writes a status if it differs from the cached one, and records an Event when `Ready` fails or recovers.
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
        if status == object.status || cache.was_deleted_with_crd(&object.meta.key) {
            return Ok(());
        }
        let (kind, meta) = (cache.kind(), &object.meta);
        let metadata = ObjectMeta {
            name: Some(meta.key.name.to_string()),
            resource_version: Some(meta.resource_version.clone()),
            ..ObjectMeta::default()
        };
        let body = Body { api_version: &kind.api_version, kind: &kind.name, metadata, status: &status };
        self.send_and_cache(cache, &meta.key, ApiRequest::replace_status(kind, &meta.key, &body)?).await?;

        let old_ready = conditions::find(object.status.conditions(), READY);
        if let Some(ready) = conditions::find(status.conditions(), READY)
            && let Some(type_) = event_for_ready(old_ready, ready)
        {
            self.record(meta.identity(kind), type_, &ready.reason, &ready.message).await;
        }
        Ok(())
    }

    /// Records a Warning about a lasting problem, once in each term.
    pub async fn warn(&self, about: Identity<'_>, reason: impl Reason, note: &str) {
        let reason: &str = reason.into();
        let warning = (about.uid, reason, note);
        let is_new = self.sent_warnings.lock().insert(warning);
        if is_new && !self.record(about, EventType::Warning, reason, note).await {
            self.sent_warnings.lock().remove(warning);
        }
    }

    /// Warns of a child that carries Moorline's label although its owner is gone or has been replaced.
    pub async fn warn_of_orphan(&self, kind: &Kind, child: &Meta) {
        let note = match &child.controller {
            Some(owner) => {
                format!("Its owner, {} {} with UID {}, no longer exists.", owner.kind, owner.name, owner.uid)
            }
            None => "It carries Moorline's label but has no owner.".into(),
        };
        self.warn(child.identity(kind), OwnershipReason::Orphaned, &note).await;
    }

    /// Logs and records an Event, and returns whether it was recorded. A lost Event must not fail a reconcile.
    pub async fn record(&self, about: Identity<'_>, type_: EventType, reason: &str, note: &str) -> bool {
        match type_ {
            EventType::Normal => tracing::info!(reason, "{note}"),
            EventType::Warning => tracing::warn!(reason, "{note}"),
        }
        let publish = async {
            self.check()?;
            self.metrics.count_write(&kind::EVENT.name);
            events::publish(&self.cluster, self.term.replica(), about, type_, reason, note).await
        };
        publish.await.inspect_err(|error| tracing::debug!(%error, "cannot record an Event")).is_ok()
    }
}

/// A Warning for each new reason why an object is not ready, and a Normal Event when the object recovers.
fn event_for_ready(old: Option<&Condition>, new: &Condition) -> Option<EventType> {
    let old_failure = old.filter(|old| old.status != "True");
    match new.status.as_str() {
        "True" if old_failure.is_some() => Some(EventType::Normal),
        "False" if old_failure.is_none_or(|old| old.reason != new.reason) => Some(EventType::Warning),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
    use serde_json::Value;

    use super::*;
    use crate::controller::election::Elector;

    fn ready(state: &str) -> Condition {
        let (status, reason) = state.split_once('/').unwrap();
        Condition {
            type_: READY.into(),
            status: status.into(),
            reason: reason.into(),
            message: String::new(),
            observed_generation: None,
            last_transition_time: Time(Timestamp::UNIX_EPOCH),
        }
    }

    #[test]
    fn only_a_change_of_ready_gives_an_event() {
        for (old, new, expected) in [
            (None, "True/Fine", None),
            (None, "False/Invalid", Some(EventType::Warning)),
            (Some("True/Fine"), "True/Disabled", None),
            (Some("True/Fine"), "False/Invalid", Some(EventType::Warning)),
            (Some("False/Invalid"), "False/Invalid", None),
            (Some("False/Invalid"), "False/Overlap", Some(EventType::Warning)),
            (Some("False/Invalid"), "True/Fine", Some(EventType::Normal)),
        ] {
            assert_eq!(event_for_ready(old.map(ready).as_ref(), &ready(new)), expected, "{old:?} to {new}");
        }
    }

    /// A leader's writer, with the bodies that it has sent. The first `failures` requests get a 500.
    fn leading_writer(failures: usize) -> (Writer, Elector, Arc<Mutex<Vec<Value>>>) {
        let sent = Arc::new(Mutex::new(Vec::new()));
        let recorded = sent.clone();
        let cluster = Cluster::fake(move |_, body| {
            let mut recorded = recorded.lock();
            recorded.push(body.clone());
            (if recorded.len() <= failures { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }, body)
        });
        let metrics = Metrics::default();
        let (elector, term) = Elector::already_leading(&cluster, &metrics);
        (Writer::new(cluster, term, metrics), elector, sent)
    }

    fn node(name: &str) -> Identity<'_> {
        Identity { kind: &kind::NODE, namespace: None, name, uid: "1" }
    }

    #[tokio::test]
    async fn nothing_is_sent_after_the_term() {
        let (writer, mut elector, sent) = leading_writer(0);
        let meta = Meta { key: ObjectKey::global("a"), ..Meta::default() };
        assert_eq!(writer.delete(&kind::NODE, &meta).await, Ok(()));
        elector.resign("the test says so").await;
        assert_eq!(writer.delete(&kind::NODE, &meta).await, Err(ApiError::NotLeader));
        assert!(!writer.record(node("a"), EventType::Normal, "Fine", "").await);
        assert_eq!(sent.lock().len(), 1);
    }

    #[tokio::test]
    async fn each_warning_is_sent_until_it_is_recorded_once() {
        let (writer, _elector, sent) = leading_writer(1);
        for note in ["first", "first", "first", "second", "first"] {
            writer.warn(node("a"), OwnershipReason::Orphaned, note).await;
        }
        let notes: Vec<_> = sent.lock().iter().map(|event| event["note"].clone()).collect();
        assert_eq!(notes, ["first", "first", "second"]);
    }

    #[tokio::test]
    async fn an_event_fits_the_limits_of_the_api_server() {
        let (writer, _elector, sent) = leading_writer(0);
        assert!(writer.record(node(&"n".repeat(253)), EventType::Warning, "Invalid", &"é".repeat(2000)).await);
        let event = sent.lock().remove(0);
        assert!(event["metadata"]["name"].as_str().unwrap().len() <= 253);
        assert!(event["note"].as_str().unwrap().len() <= 1024);
    }
}
