//! Lists and watches one scope, and passes each object's JSON to every cache of that scope.
//!
//! kube's `watcher` is not used. It resumes a broken watch without telling its caller, which misses changes after a
//! restore of etcd (see [`super::continuity`]), and it holds whole pages in memory. docs/architecture.md compares them.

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
    CacheFactory, Freshness,
    continuity::Continuity,
    crd::{self, CrdHistory, CrdState},
    handler::{EventHandler, ObjectVersion},
    list,
    scope::Query,
};
use crate::{
    daemon::{health::Health, metrics::Metrics},
    k8s::{
        cluster::Cluster,
        error::{self, ApiError},
    },
    util::jitter::jittered,
};

/// The API server sends a bookmark each minute, so a longer silence is a dead connection.
const MAX_SILENCE: Duration = Duration::from_secs(75);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(5);
const OPTIONAL_KIND_RECHECK: Duration = Duration::from_secs(20);
/// In a retaining scope, deletions that arrive together share one read of the CRD. These bound such a batch.
const READ_AHEAD_BYTES: usize = 1 << 20;
const READ_AHEAD_TIME: Duration = Duration::from_millis(50);
const READ_AHEAD_GAP: Duration = Duration::from_millis(2);

/// Keeps the watch running until it is dropped.
pub struct SharedWatch {
    pub state: Arc<WatchState>,
    _task: AbortOnDropHandle<()>,
}

impl SharedWatch {
    pub(super) fn start(query: Query, cache_factory: &CacheFactory) -> Arc<Self> {
        let state = Arc::new(WatchState {
            query,
            cluster: cache_factory.cluster.clone(),
            metrics: cache_factory.metrics.clone(),
            terminating_crds: cache_factory.terminating_crds.clone(),
            handlers: Mutex::default(),
            new_handlers: Mutex::default(),
            relist: Notify::new(),
            fetch_lock: RwLock::default(),
            crd: Mutex::default(),
            last_error: watch::Sender::new(None),
            is_current: AtomicBool::new(false),
        });
        let run = AssertUnwindSafe(state.clone().run(cache_factory.health.clone())).catch_unwind();
        // Decoders and subscribers run on this task. A cache that has stopped must not pass for a current one.
        let task = AbortOnDropHandle::new(tokio::spawn(run.map(|_panic| std::process::exit(101))));
        Arc::new(Self { state, _task: task })
    }

    pub fn attach(&self, handler: Weak<dyn EventHandler>) {
        self.state.new_handlers.lock().push(handler);
        self.state.relist.notify_one();
    }
}

pub struct WatchState {
    pub(super) query: Query,
    cluster: Cluster,
    metrics: Metrics,
    terminating_crds: watch::Sender<BTreeSet<String>>,
    handlers: Mutex<Vec<Weak<dyn EventHandler>>>,
    /// Caches that have had no list yet.
    new_handlers: Mutex<Vec<Weak<dyn EventHandler>>>,
    relist: Notify,
    /// Pauses the watch during a fetch, so that the fetch cannot undo a later event.
    fetch_lock: RwLock<()>,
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

impl WatchState {
    async fn run(self: Arc<Self>, health: Health) {
        let mut problem = health.problem();
        let mut report = |last_error: Option<ApiError>| {
            match &last_error {
                // The API server routinely answers 429 while it fills its cache for a new CRD.
                Some(busy @ ApiError::Throttled { .. }) => problem.wait(Some(busy.to_string())),
                last_error => problem.set(last_error.as_ref().map(ApiError::to_string)),
            }
            self.last_error.send_if_modified(|known| std::mem::replace(known, last_error) != *known);
        };
        let (mut resource_version, mut freshness) = (String::new(), self.query.first_list);
        let (mut next, mut continuity, mut pause) = (Next::List, Continuity::new(), FIRST_RETRY_DELAY);
        loop {
            let started = Instant::now();
            let outcome = match next {
                Next::List => self.list(std::mem::replace(&mut freshness, Freshness::Latest)).await.map(|version| {
                    resource_version = version;
                    continuity.listed(Instant::now());
                    Next::Watch
                }),
                Next::Watch => tokio::select! {
                    outcome = self.watch(&mut resource_version, &mut continuity, || report(None)) => outcome,
                    never = self.release_retained_when_due() => never,
                    // A new cache waits for this list, and nothing has failed, so there is no pause.
                    () = self.relist.notified() => {
                        next = Next::List;
                        continue;
                    }
                },
            };
            self.is_current.store(false, Ordering::Relaxed);
            if started.elapsed() > LONGEST_RETRY_DELAY {
                pause = FIRST_RETRY_DELAY;
            }
            match outcome {
                Ok(Next::Watch) => {
                    next = Next::Watch;
                    continue;
                }
                Ok(Next::List) | Err(ApiError::Gone) => next = Next::List,
                Err(ApiError::KindMissing(kind)) if self.query.optional => {
                    tracing::debug!(kind, "the cluster does not serve an optional kind");
                    for handler in self.begin_list() {
                        handler.end_list("", false);
                    }
                    report(None);
                    next = Next::List;
                    let _ = tokio::time::timeout(OPTIONAL_KIND_RECHECK, self.relist.notified()).await;
                    continue;
                }
                Err(error @ ApiError::Throttled { .. }) => {
                    report(Some(error));
                    tokio::time::sleep(jittered(FIRST_RETRY_DELAY)).await;
                    continuity.throttled(Instant::now());
                    continue;
                }
                Err(error) => {
                    if error == ApiError::CrdsMissing && self.query.retains {
                        self.crd.lock().current = CrdState::Absent;
                    }
                    // A list costs far more than a watch, so the watch is retried until it opens, and then leads to a list.
                    continuity.failed();
                    report(Some(error));
                }
            }
            tokio::time::sleep(jittered(pause)).await;
            pause = LONGEST_RETRY_DELAY.min(pause * 2);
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

    /// Must be called after a deletion has arrived and before the caches hear of it.
    async fn read_crd(&self) -> Result<(), ApiError> {
        match CrdState::read(&self.cluster, &self.query.kind).await {
            Ok(state) => {
                if matches!(state, CrdState::Terminating { .. }) {
                    self.terminating_crds.send_modify(|crds| _ = crds.insert(self.query.kind.to_string()));
                }
                self.crd.lock().current = state;
            }
            // The roles of an earlier release lack this right, and the operator must still work under them.
            Err(error @ ApiError::Forbidden(_)) if self.crd.lock().current == CrdState::Unknown => {
                tracing::warn!(kind = %self.query.kind, %error, "deleting the CRD would count as deleting its objects");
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
        // This list also satisfies every request for a relist so far.
        let _ = self.relist.notified().now_or_never();
        self.handlers.lock().append(&mut self.new_handlers.lock());
        let handlers = self.live_handlers();
        handlers.iter().for_each(|handler| handler.begin_list());
        handlers
    }

    async fn list(&self, freshness: Freshness) -> Result<String, ApiError> {
        let _no_fetch = self.fetch_lock.write().await;
        self.metrics.count_list(&self.query.kind.name);
        self.live_handlers().iter().for_each(|handler| handler.before_list());
        // The handlers are chosen when the response arrives, so that caches made meanwhile need no second list.
        let mut handlers = None;
        let mut deleting = Vec::new();
        let each = |json: &str| {
            let object = ObjectVersion::of(json)?;
            if self.query.retains && object.deletion_timestamp.is_some() {
                deleting.push((object, json.to_owned()));
            } else {
                handlers
                    .get_or_insert_with(|| self.begin_list())
                    .iter()
                    .for_each(|handler| handler.listed(&object, json));
            }
            Ok(())
        };
        let version = list::for_each(&self.cluster, &self.query, freshness, each).await?;
        if self.query.retains {
            self.read_crd().await?;
        }
        let handlers = handlers.unwrap_or_else(|| self.begin_list());
        let crd = self.crd.lock().clone();
        for (object, json) in deleting {
            // The list is of the current CRD, so the deletion of an earlier CRD explains nothing in it.
            if matches!(crd.current, CrdState::Installed { .. }) || !crd.explains_deletion(object.deletion_timestamp) {
                handlers.iter().for_each(|handler| handler.listed(&object, &json));
            } else {
                let json = crd::without_deletion_mark(&json)?;
                handlers.iter().for_each(|handler| handler.retain(&object.key, Some(&json)));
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
        let _watch_paused = self.fetch_lock.read().await;
        let mut query = self.query.clone();
        query.narrow_to_namespace(namespace);
        query.narrow_to_field(field, value);
        let each = |json: &str| {
            found(json);
            Ok(())
        };
        list::for_each(&self.cluster, &query, Freshness::Latest, each).await.map(drop)
    }

    /// Follows changes from `resource_version` until the watch ends.
    async fn watch(
        &self,
        resource_version: &mut String,
        continuity: &mut Continuity,
        opened: impl FnOnce(),
    ) -> Result<Next, ApiError> {
        let started = Instant::now();
        let duration = continuity.next_duration(started);
        let timeout_seconds = duration.as_secs().try_into().unwrap_or(u32::MAX);
        let body = self.cluster.open(self.query.watch(resource_version, timeout_seconds)?).await?;
        let mut last_heard = Instant::now();
        if !continuity.opened(last_heard) {
            return Ok(Next::List);
        }
        self.is_current.store(true, Ordering::Relaxed);
        opened();
        let mut lines = body.into_data_stream().map_err(io::Error::other).into_async_read().lines().fuse();
        // The events that arrived before the CRD was last read, so that the result applies to them.
        let mut ahead = VecDeque::new();
        // A broken connection is not reported as an error, because the next attempt shows whether there is one.
        let is_broken = loop {
            let is_crd_current = !ahead.is_empty();
            let line = match ahead.pop_front() {
                Some(line) => Ok(Some(line)),
                None => tokio::time::timeout(MAX_SILENCE, lines.next()).await,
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
            *resource_version = self.handle(event, read_crd).await?;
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
            let error = error::from_status(&self.query.kind, code, Some(status));
            if let ApiError::Throttled { retry_after, .. } = error {
                tokio::time::sleep(retry_after).await;
            }
            return Err(error);
        }
        let object = ObjectVersion::of(json)?;
        if event.r#type == "BOOKMARK" {
            return Ok(object.resource_version);
        }
        let json = (event.r#type != "DELETED").then_some(json);
        let may_be_retained = self.query.retains && (json.is_none() || object.deletion_timestamp.is_some());
        if may_be_retained {
            read_crd.await?;
        }
        let _no_fetch = self.fetch_lock.write().await;
        self.metrics.count_watch_event(&self.query.kind.name);
        if may_be_retained && self.crd.lock().explains_deletion(object.deletion_timestamp) {
            let json = json.map(crd::without_deletion_mark).transpose()?;
            self.live_handlers().iter().for_each(|handler| handler.retain(&object.key, json.as_deref()));
        } else {
            self.live_handlers().iter().for_each(|handler| handler.changed(&object, json));
        }
        Ok(object.resource_version)
    }
}

/// The events that have arrived already. The connection delivers one at a time, so each event needs a short wait.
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
