//! Lists and watches one scope, and hands each object's JSON to every cache on it.
//!
//! kube's watcher is not used: its lists have no deadline, it retries a reconnect that is answered
//! with 410 for ever, it does not say when it has recovered, and it logs bodies that it cannot decode.

use std::{
    collections::{BTreeSet, VecDeque},
    io,
    panic::AssertUnwindSafe,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{AsyncBufReadExt, FutureExt, Stream, StreamExt, TryStreamExt};
use http::StatusCode;
use http_body_util::BodyExt;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::core::Status;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::{Notify, RwLock, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    CacheFactory, Freshness, Scope,
    continuity::Continuity,
    crd,
    crd::{CrdHistory, CrdState},
    list,
};
use crate::{
    daemon::{health::Health, metrics::Metrics},
    k8s::{
        cluster::{Cluster, refusal},
        error::ApiError,
        key::ObjectKey,
    },
    util::jitter::jittered,
};

/// The API server sends a bookmark each minute, so a longer silence is a dead connection.
const SILENCE: Duration = Duration::from_secs(75);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const OPTIONAL_KIND_PAUSE: Duration = Duration::from_secs(300);
/// In a retaining scope, deletions that arrive together share one look at the CRD. These bound what counts as together.
const READ_AHEAD_BYTES: usize = 1 << 20;
const READ_AHEAD_TIME: Duration = Duration::from_millis(50);
const READ_AHEAD_GAP: Duration = Duration::from_millis(2);

/// What identifies one version of one object.
pub struct Head {
    pub key: ObjectKey,
    pub version: String,
    /// When its deletion began, if finalizers hold it.
    pub deleted: Option<Timestamp>,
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
            deletion_timestamp: Option<Time>,
        }
        let Metadata { namespace, name, resource_version, deletion_timestamp } =
            serde_json::from_str::<Object>(json)?.metadata;
        Ok(Self {
            key: ObjectKey::new(namespace, name),
            version: resource_version,
            deleted: deletion_timestamp.map(|time| time.0),
        })
    }
}

/// A cache, as the shared_watch sees it.
pub trait EventHandler: Send + Sync {
    /// A list is about to be asked for.
    fn before_list(&self);
    /// Its answer has begun to arrive.
    fn begin_list(&self);
    fn listed(&self, head: &Head, json: &str);
    fn end_list(&self, version: &str, crd_was_deleted: bool);
    /// `json` is `None` for a deletion.
    fn changed(&self, head: &Head, json: Option<&str>);
    /// Keeps an object that is deleted with its CRD: as `json` has it, or else as it is.
    fn retain(&self, key: &ObjectKey, json: Option<&str>);
    fn release_retained(&self);
}

/// Keeps the watch running until it is dropped.
pub struct SharedWatch {
    pub source: Arc<Source>,
    _task: AbortOnDropHandle<()>,
}

impl SharedWatch {
    pub fn start(scope: Scope, cache_factory: &CacheFactory) -> Arc<Self> {
        let source = Arc::new(Source {
            scope,
            cluster: cache_factory.cluster.clone(),
            metrics: cache_factory.metrics.clone(),
            terminating_crds: cache_factory.terminating_crds.clone(),
            handlers: Mutex::default(),
            new_handlers: Mutex::default(),
            relist: Notify::new(),
            turn: RwLock::default(),
            crd: Mutex::default(),
            last_error: watch::Sender::new(None),
            is_current: AtomicBool::new(false),
        });
        let run = AssertUnwindSafe(source.clone().run(cache_factory.health.clone())).catch_unwind();
        // Decoders and subscribers run on this task. A cache that has stopped must not pass for a current one.
        let task = AbortOnDropHandle::new(tokio::spawn(run.map(|_panic| std::process::exit(101))));
        Arc::new(Self { source, _task: task })
    }

    pub fn attach(&self, handler: Weak<dyn EventHandler>) {
        self.source.new_handlers.lock().push(handler);
        self.source.relist.notify_one();
    }
}

pub struct Source {
    pub scope: Scope,
    cluster: Cluster,
    metrics: Metrics,
    terminating_crds: watch::Sender<BTreeSet<String>>,
    handlers: Mutex<Vec<Weak<dyn EventHandler>>>,
    /// Caches that have had no list yet.
    new_handlers: Mutex<Vec<Weak<dyn EventHandler>>>,
    relist: Notify,
    /// Holds the watch still during a fetch, so that the fetch cannot undo a later event.
    turn: RwLock<()>,
    /// Read only for a retaining scope.
    pub crd: Mutex<CrdHistory>,
    pub last_error: watch::Sender<Option<ApiError>>,
    /// True while a watch is open that continues the last list.
    pub is_current: AtomicBool,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// What follows a list or a watch that has not failed.
enum Next {
    Watch,
    List,
}

impl Source {
    async fn run(self: Arc<Self>, health: Health) {
        let mut problem = health.problem();
        let mut report = |last_error: Option<ApiError>| {
            match &last_error {
                // The API server answers so as a matter of course while it fills its cache for a new CRD.
                Some(busy @ ApiError::Throttled { .. }) => problem.wait(Some(busy.to_string())),
                last_error => problem.set(last_error.as_ref().map(ApiError::to_string)),
            }
            self.last_error.send_if_modified(|known| std::mem::replace(known, last_error) != *known);
        };
        let (mut cursor, mut freshness) = (String::new(), self.scope.first_list);
        let (mut next, mut continuity, mut pause) = (Next::List, Continuity::new(), FIRST_PAUSE);
        loop {
            let started = Instant::now();
            let outcome = match next {
                Next::List => self.list(std::mem::replace(&mut freshness, Freshness::Latest)).await.map(|version| {
                    cursor = version;
                    continuity.listed(Instant::now());
                    Next::Watch
                }),
                Next::Watch => tokio::select! {
                    outcome = self.watch(&mut cursor, &mut continuity, || report(None)) => outcome,
                    never = self.release_retained_when_due() => never,
                    // A new cache waits for this list, and nothing has failed, so there is no pause.
                    () = self.relist.notified() => {
                        next = Next::List;
                        continue;
                    }
                },
            };
            self.is_current.store(false, Ordering::Relaxed);
            if started.elapsed() > LONGEST_PAUSE {
                pause = FIRST_PAUSE;
            }
            match outcome {
                Ok(Next::Watch) => {
                    next = Next::Watch;
                    continue;
                }
                Ok(Next::List) | Err(ApiError::Gone) => next = Next::List,
                Err(ApiError::KindMissing(kind)) if self.scope.optional => {
                    tracing::debug!("the cluster does not serve {kind}");
                    for handler in self.begin_list() {
                        handler.end_list("", false);
                    }
                    report(None);
                    next = Next::List;
                    let _ = tokio::time::timeout(OPTIONAL_KIND_PAUSE, self.relist.notified()).await;
                    continue;
                }
                Err(error @ ApiError::Throttled { .. }) => {
                    report(Some(error));
                    tokio::time::sleep(jittered(FIRST_PAUSE)).await;
                    continuity.throttled(Instant::now());
                    continue;
                }
                Err(error) => {
                    if error == ApiError::CrdsMissing && self.scope.retains {
                        self.crd.lock().present = CrdState::Absent;
                    }
                    // A failed watch is tried until it opens, and only then is the list made, which costs far more.
                    continuity.failed();
                    report(Some(error));
                }
            }
            tokio::time::sleep(jittered(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn release_retained_when_due<Never>(&self) -> Never {
        let due = self.crd.lock().retained_until;
        if let Some(due) = due {
            tokio::time::sleep_until(due).await;
            let mut crd = self.crd.lock().clone();
            if !crd.was_deleted() {
                self.live_handlers().iter().for_each(|handler| handler.release_retained());
            }
            crd.retained_until = None;
            *self.crd.lock() = crd;
        }
        std::future::pending().await
    }

    /// Call it after a deletion has arrived, and before that is handed on.
    async fn read_crd(&self) -> Result<(), ApiError> {
        match CrdState::read(&self.cluster, &self.scope.kind).await {
            Ok(state) => {
                if matches!(state, CrdState::Terminating { .. }) {
                    self.terminating_crds.send_modify(|crds| _ = crds.insert(self.scope.kind.to_string()));
                }
                self.crd.lock().present = state;
            }
            // The roles of an earlier release lack this right, and the operator must still work under them.
            Err(error @ ApiError::Forbidden(_)) if self.crd.lock().present == CrdState::Unknown => {
                tracing::warn!(kind = %self.scope.kind, "deleting the CRD would count as deleting its objects: {error}");
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn live_handlers(&self) -> Vec<Arc<dyn EventHandler>> {
        let mut handlers = self.handlers.lock();
        handlers.retain(|handler| handler.strong_count() > 0);
        handlers.iter().filter_map(Weak::upgrade).collect()
    }

    fn begin_list(&self) -> Vec<Arc<dyn EventHandler>> {
        // This list serves all who have asked for one so far.
        let _ = self.relist.notified().now_or_never();
        self.handlers.lock().append(&mut self.new_handlers.lock());
        let handlers = self.live_handlers();
        handlers.iter().for_each(|handler| handler.begin_list());
        handlers
    }

    async fn list(&self, freshness: Freshness) -> Result<String, ApiError> {
        let _turn = self.turn.write().await;
        self.metrics.count_list(&self.scope.kind.name);
        self.live_handlers().iter().for_each(|handler| handler.before_list());
        // Begun only with the answer, so that caches made while it travelled need no second list.
        let mut handlers = None;
        let mut deleting = Vec::new();
        let each = |json: &str| {
            let head = Head::of(json)?;
            if self.scope.retains && head.deleted.is_some() {
                deleting.push((head, json.to_owned()));
            } else {
                handlers
                    .get_or_insert_with(|| self.begin_list())
                    .iter()
                    .for_each(|handler| handler.listed(&head, json));
            }
            Ok(())
        };
        let version = list::for_each(&self.cluster, &self.scope, freshness, each).await?;
        if self.scope.retains {
            self.read_crd().await?;
        }
        let handlers = handlers.unwrap_or_else(|| self.begin_list());
        let crd = self.crd.lock().clone();
        for (head, json) in deleting {
            // The list is of the present CRD, so an earlier one's deletion explains nothing in it.
            if matches!(crd.present, CrdState::Installed { .. }) || !crd.explains_deletion(head.deleted) {
                handlers.iter().for_each(|handler| handler.listed(&head, &json));
            } else {
                let json = crd::without_deletion_mark(&json)?;
                handlers.iter().for_each(|handler| handler.retain(&head.key, Some(&json)));
            }
        }
        handlers.iter().for_each(|handler| handler.end_list(&version, crd.was_deleted()));
        self.crd.lock().finish_list(Instant::now());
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

    /// Follows changes from `cursor` until the watch ends.
    async fn watch(
        &self,
        cursor: &mut String,
        continuity: &mut Continuity,
        opened: impl FnOnce(),
    ) -> Result<Next, ApiError> {
        let started = Instant::now();
        let duration = continuity.next_duration(started);
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", cursor),
            ("timeoutSeconds", &duration.as_secs().to_string()),
        ];
        let body = self.cluster.open(self.scope.watch(&query)).await?;
        let mut last_heard = Instant::now();
        if !continuity.opened(last_heard) {
            return Ok(Next::List);
        }
        self.is_current.store(true, Ordering::Relaxed);
        opened();
        let mut lines = body.into_data_stream().map_err(io::Error::other).into_async_read().lines().fuse();
        // The events that arrived before the CRD was last read, so that the reading holds for them.
        let mut ahead = VecDeque::new();
        // A broken connection is no last_error yet: the next attempt will tell.
        let is_broken = loop {
            let is_crd_current = !ahead.is_empty();
            let line = match ahead.pop_front() {
                Some(line) => Ok(Some(line)),
                None => tokio::time::timeout(SILENCE, lines.next()).await,
            };
            let line = match line {
                Ok(Some(Ok(line))) => line,
                Ok(None) => break false,
                Ok(Some(Err(_))) | Err(_) => break true,
            };
            last_heard = Instant::now();
            let event: Event = match serde_json::from_str(&line) {
                Ok(event) => event,
                Err(error) if error.is_eof() => break true,
                Err(error) => return Err(error.into()),
            };
            let read_crd = async {
                if is_crd_current {
                    return Ok(());
                }
                ahead = read_ahead(&mut lines).await;
                self.read_crd().await
            };
            *cursor = self.handle(event, read_crd).await?;
        };
        continuity.ended(Instant::now(), started + duration, last_heard, is_broken);
        Ok(Next::Watch)
    }

    /// Hands one event to the caches, and returns its version. `read_crd` is awaited if the event depends on the CRD.
    async fn handle(
        &self,
        event: Event<'_>,
        read_crd: impl Future<Output = Result<(), ApiError>>,
    ) -> Result<String, ApiError> {
        let json = event.object.get();
        if event.r#type == "ERROR" {
            let status: Status = serde_json::from_str(json)?;
            let code = StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
            let error = refusal(&self.scope.kind, code, Some(status));
            if let ApiError::Throttled { retry_after, .. } = error {
                tokio::time::sleep(retry_after).await;
            }
            return Err(error);
        }
        let head = Head::of(json)?;
        if event.r#type == "BOOKMARK" {
            return Ok(head.version);
        }
        let json = (event.r#type != "DELETED").then_some(json);
        let may_be_retained = self.scope.retains && (json.is_none() || head.deleted.is_some());
        if may_be_retained {
            read_crd.await?;
        }
        let _turn = self.turn.write().await;
        self.metrics.count_watch_event(&self.scope.kind.name);
        if may_be_retained && self.crd.lock().explains_deletion(head.deleted) {
            let json = json.map(crd::without_deletion_mark).transpose()?;
            self.live_handlers().iter().for_each(|handler| handler.retain(&head.key, json.as_deref()));
        } else {
            self.live_handlers().iter().for_each(|handler| handler.changed(&head, json));
        }
        Ok(head.version)
    }
}

/// The events that have arrived already. The connection hands over one at a time, so each needs a short wait.
async fn read_ahead(lines: &mut (impl Stream<Item = io::Result<String>> + Unpin)) -> VecDeque<io::Result<String>> {
    let (mut ahead, mut bytes, started) = (VecDeque::new(), 0, Instant::now());
    while bytes < READ_AHEAD_BYTES
        && started.elapsed() < READ_AHEAD_TIME
        && let Ok(Some(line)) = tokio::time::timeout(READ_AHEAD_GAP, lines.next()).await
    {
        bytes += line.as_ref().map_or(READ_AHEAD_BYTES, String::len);
        ahead.push_back(line);
    }
    ahead
}
