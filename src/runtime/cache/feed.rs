//! Lists and watches one scope, and hands each object's JSON to every cache on it.
//!
//! kube's watcher is not used: its lists have no deadline, it retries a reconnect that is answered
//! with 410 for ever, it does not say when it has recovered, and it logs bodies that it cannot decode.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{AsyncBufReadExt, FutureExt, TryStreamExt};
use http::StatusCode;
use http_body_util::BodyExt;
use kube::core::Status;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::{Notify, RwLock, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{Freshness, Scope, list};
use crate::runtime::{
    cluster::{Cluster, refusal},
    error::ApiError,
    health::Health,
    key::ObjectKey,
    metrics::Metrics,
    queue::jittered,
};

/// The API server sends a bookmark each minute, so a longer silence is a dead connection.
const SILENCE: Duration = Duration::from_secs(75);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const OPTIONAL_KIND_PAUSE: Duration = Duration::from_secs(300);

/// What identifies one version of one object.
pub struct Head {
    pub key: ObjectKey,
    pub version: String,
}

impl Head {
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
        }
        let Metadata { namespace, name, resource_version } = serde_json::from_str::<Object>(json)?.metadata;
        Ok(Self { key: ObjectKey::new(namespace, name), version: resource_version })
    }
}

/// A cache, as the feed sees it.
pub trait Sink: Send + Sync {
    fn begin_list(&self);
    fn listed(&self, head: &Head, json: &str);
    fn end_list(&self, version: &str);
    /// `json` is `None` for a deletion.
    fn changed(&self, head: &Head, json: Option<&str>);
}

/// Keeps the watch running until it is dropped.
pub struct Feed {
    pub source: Arc<Source>,
    _task: AbortOnDropHandle<()>,
}

impl Feed {
    pub fn start(scope: Scope, cluster: Cluster, health: Health, metrics: Metrics) -> Arc<Self> {
        let source = Arc::new(Source {
            scope,
            cluster,
            metrics,
            sinks: Mutex::default(),
            newcomers: Mutex::default(),
            relist: Notify::new(),
            turn: RwLock::default(),
            trouble: watch::Sender::new(None),
        });
        let run = AssertUnwindSafe(source.clone().run(health)).catch_unwind();
        // Decoders and subscribers run on this task. A cache that has stopped must not pass for a current one.
        let task = AbortOnDropHandle::new(tokio::spawn(run.map(|_panic| std::process::exit(101))));
        Arc::new(Self { source, _task: task })
    }

    pub fn attach(&self, sink: Weak<dyn Sink>) {
        self.source.newcomers.lock().push(sink);
        self.source.relist.notify_one();
    }
}

pub struct Source {
    pub scope: Scope,
    cluster: Cluster,
    metrics: Metrics,
    sinks: Mutex<Vec<Weak<dyn Sink>>>,
    /// Caches that have had no list yet.
    newcomers: Mutex<Vec<Weak<dyn Sink>>>,
    relist: Notify,
    /// Holds the watch still during a fetch, so that the fetch cannot undo a later event.
    turn: RwLock<()>,
    pub trouble: watch::Sender<Option<ApiError>>,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl Source {
    async fn run(self: Arc<Self>, health: Health) {
        let mut problem = health.problem();
        let mut report = |trouble: Option<ApiError>| {
            problem.set(trouble.as_ref().map(ApiError::to_string));
            self.trouble.send_if_modified(|known| std::mem::replace(known, trouble) != *known);
        };
        let (mut version, mut freshness) = (None, self.scope.first_list);
        let mut pause = FIRST_PAUSE;
        loop {
            let started = tokio::time::Instant::now();
            let outcome = match &mut version {
                None => self
                    .list(std::mem::replace(&mut freshness, Freshness::Latest))
                    .await
                    .map(|listed| version = Some(listed)),
                Some(cursor) => tokio::select! {
                    outcome = self.watch(cursor, || report(None)) => outcome,
                    () = self.relist.notified() => {
                        // A new cache waits for this list, and nothing has failed, so there is no pause.
                        version = None;
                        continue;
                    }
                },
            };
            if started.elapsed() > LONGEST_PAUSE {
                pause = FIRST_PAUSE;
            }
            match outcome {
                Ok(()) => continue,
                Err(ApiError::Gone) => version = None,
                Err(ApiError::KindMissing(kind)) if self.scope.optional => {
                    tracing::debug!("the cluster does not serve {kind}");
                    for sink in self.begin_list() {
                        sink.end_list("");
                    }
                    report(None);
                    version = None;
                    let _ = tokio::time::timeout(OPTIONAL_KIND_PAUSE, self.relist.notified()).await;
                    continue;
                }
                Err(error) => report(Some(error)),
            }
            tokio::time::sleep(jittered(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn live_sinks(&self) -> Vec<Arc<dyn Sink>> {
        let mut sinks = self.sinks.lock();
        sinks.retain(|sink| sink.strong_count() > 0);
        sinks.iter().filter_map(Weak::upgrade).collect()
    }

    fn begin_list(&self) -> Vec<Arc<dyn Sink>> {
        // This list serves all who have asked for one so far.
        let _ = self.relist.notified().now_or_never();
        self.sinks.lock().append(&mut self.newcomers.lock());
        let sinks = self.live_sinks();
        sinks.iter().for_each(|sink| sink.begin_list());
        sinks
    }

    async fn list(&self, freshness: Freshness) -> Result<String, ApiError> {
        let _turn = self.turn.write().await;
        self.metrics.count_list(&self.scope.kind);
        // Begun only with the answer, so that caches made while it travelled need no second list.
        let mut sinks = None;
        let each = |json: &str| {
            let head = Head::of(json)?;
            sinks.get_or_insert_with(|| self.begin_list()).iter().for_each(|sink| sink.listed(&head, json));
            Ok(())
        };
        let version = list::for_each(&self.cluster, &self.scope, freshness, each).await?;
        sinks.unwrap_or_else(|| self.begin_list()).iter().for_each(|sink| sink.end_list(&version));
        Ok(version)
    }

    pub async fn fetch(
        &self,
        field: &str,
        value: &str,
        namespace: Option<&str>,
        found: impl Fn(&str),
    ) -> Result<(), ApiError> {
        let _turn = self.turn.read().await;
        let scope = self.scope.clone().in_namespace(namespace).with_field(field, value);
        let each = |json: &str| {
            found(json);
            Ok(())
        };
        list::for_each(&self.cluster, &scope, Freshness::Latest, each).await.map(drop)
    }

    /// Follows changes from `cursor` until the server ends the watch.
    async fn watch(&self, cursor: &mut String, opened: impl FnOnce()) -> Result<(), ApiError> {
        let seconds = fastrand::u32(300..600).to_string();
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", cursor),
            ("timeoutSeconds", &seconds),
        ];
        let body = self.cluster.open(self.scope.watch(&query)).await?;
        opened();
        let soonest_reopening = tokio::time::Instant::now() + FIRST_PAUSE;
        let mut lines = body.into_data_stream().map_err(std::io::Error::other).into_async_read().lines();
        // A broken connection is no trouble yet: the next attempt will tell.
        while let Ok(Ok(Some(line))) = tokio::time::timeout(SILENCE, lines.try_next()).await {
            let event: Event = match serde_json::from_str(&line) {
                Ok(event) => event,
                Err(error) if error.is_eof() => break,
                Err(error) => return Err(error.into()),
            };
            let json = event.object.get();
            if event.r#type == "ERROR" {
                let status: Status = serde_json::from_str(json)?;
                let code = StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
                return Err(refusal(&self.scope.kind, code, Some(status)));
            }
            let head = Head::of(json)?;
            if event.r#type != "BOOKMARK" {
                let _turn = self.turn.write().await;
                self.metrics.count_watch_event(&self.scope.kind);
                let json = (event.r#type != "DELETED").then_some(json);
                self.live_sinks().iter().for_each(|sink| sink.changed(&head, json));
            }
            *cursor = head.version;
        }
        tokio::time::sleep_until(soonest_reopening).await;
        Ok(())
    }
}
