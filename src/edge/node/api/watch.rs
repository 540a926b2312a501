//! Serves watches from the copy.
//!
//! A watch keeps only its position in the view's history. A slow client therefore costs no memory, and gets a 410 once
//! the history has moved past it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tokio::{sync::watch, time::Instant};

use super::{
    render::{Renderer, TypedMetadata, write_json},
    request::LocalRequest,
    response::{self, ApiResult, CHUNK_BYTES, StatusError},
    select::Filter,
};
use crate::edge::{
    node::{
        Node,
        store::view::{Event, VersionedObject},
    },
    resource::Resource,
};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(30);

enum WatchEvent {
    Added(VersionedObject),
    Modified(VersionedObject),
    Deleted(VersionedObject),
    Bookmark { version: u64, ends_initial_events: bool },
    Expired,
}

struct Watcher {
    node: Arc<Node>,
    renderer: Renderer,
    filter: Filter,
    changes: watch::Receiver<()>,
    /// Every event up to this version has been sent, or is in `pending`.
    version: u64,
    pending: VecDeque<WatchEvent>,
    /// `None` if the client wants no bookmarks.
    next_bookmark: Option<Instant>,
    deadline: Instant,
}

pub fn serve(node: Arc<Node>, resource: Resource, filter: Filter, request: &LocalRequest) -> ApiResult {
    let (query, changes, view) = (&request.query, node.store.changes(), node.store.view());
    if !view.resources().contains_key(&resource.name()) {
        return Err(StatusError::unavailable());
    }
    let requested_version = query.version()?.map(|version| view.resumed_version(&resource.name(), version));
    let mut version = requested_version.unwrap_or(view.version());
    let mut pending = VecDeque::new();
    if query.send_initial_events.unwrap_or(requested_version.is_none()) && version <= view.version() {
        version = view.version();
        let current = view.within(&resource.kind(), filter.namespace.as_deref());
        let matching = current.filter(|(id, served)| filter.matches(id, &served.object));
        let mut initial: Vec<_> = matching.map(|(_, served)| served.clone()).collect();
        initial.sort_by_key(|served| served.version);
        pending.extend(initial.into_iter().map(WatchEvent::Added));
        if query.send_initial_events.is_some() {
            pending.push_back(WatchEvent::Bookmark { version, ends_initial_events: true });
        }
    }
    drop(view);
    let watcher = Watcher {
        renderer: Renderer::new(&resource, request)?,
        next_bookmark: query.allow_bookmarks.then(|| Instant::now() + BOOKMARK_INTERVAL),
        deadline: Instant::now() + query.timeout.unwrap_or(MAX_TIMEOUT).min(MAX_TIMEOUT),
        node,
        filter,
        changes,
        version,
        pending,
    };
    let chunks = futures::stream::unfold(watcher, async |mut watcher| Some((watcher.next_chunk().await?, watcher)));
    Ok(response::json(StatusCode::OK, response::streamed_body(chunks)))
}

impl Watcher {
    /// `None` ends the watch.
    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        while self.pending.is_empty() {
            if Instant::now() >= self.deadline {
                // A last bookmark, if the client wants bookmarks, lets it resume without a new list.
                self.next_bookmark.take()?;
                self.queue_bookmark();
                break;
            }
            self.queue_new_events()?;
            if self.next_bookmark.is_some_and(|due| due <= Instant::now()) {
                self.next_bookmark = Some(Instant::now() + BOOKMARK_INTERVAL);
                self.queue_bookmark();
            }
            if self.pending.is_empty() {
                let wake_at = self.next_bookmark.map_or(self.deadline, |due| due.min(self.deadline));
                let _ = tokio::time::timeout_at(wake_at, self.changes.changed()).await;
            }
        }
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some(event) = self.pending.pop_front()
        {
            self.write_event(&event, &mut chunk);
        }
        Some(chunk)
    }

    fn queue_bookmark(&mut self) {
        self.pending.push_back(WatchEvent::Bookmark { version: self.version, ends_initial_events: false });
    }

    /// `None` if the kind is no longer copied. The watch must then end without reporting its objects as deleted.
    fn queue_new_events(&mut self) -> Option<()> {
        let (view, resource) = (self.node.store.view(), self.renderer.resource.name());
        view.resources().get(&resource)?;
        match view.events_after(&resource, self.version) {
            Some(events) => self.pending.extend(events.filter_map(|event| watch_event(&self.filter, event))),
            None => {
                self.pending.push_back(WatchEvent::Expired);
                (self.deadline, self.next_bookmark) = (Instant::now(), None);
            }
        }
        self.version = view.version();
        Some(())
    }

    fn write_event(&self, event: &WatchEvent, out: &mut Vec<u8>) {
        let type_ = match event {
            WatchEvent::Added(_) => "ADDED",
            WatchEvent::Modified(_) => "MODIFIED",
            WatchEvent::Deleted(_) => "DELETED",
            WatchEvent::Bookmark { .. } => "BOOKMARK",
            WatchEvent::Expired => "ERROR",
        };
        out.extend(format!(r#"{{"type":"{type_}","object":"#).as_bytes());
        match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) | WatchEvent::Deleted(object) => {
                self.renderer.write_object(object, out);
            }
            WatchEvent::Bookmark { version, ends_initial_events } => {
                let resource_version = Some(self.renderer.shown_version(*version).to_string());
                let mut metadata = ObjectMeta { resource_version, ..ObjectMeta::default() };
                if *ends_initial_events {
                    metadata.annotations = Some([("k8s.io/initial-events-end".into(), "true".into())].into());
                }
                let (api_version, kind) = self.renderer.object_type();
                write_json(out, &TypedMetadata { api_version, kind, metadata });
            }
            WatchEvent::Expired => write_json(out, &StatusError::expired().into_status()),
        }
        out.extend(b"}\n");
    }
}

/// An object that starts or stops matching the selectors is reported as added or deleted.
fn watch_event(filter: &Filter, event: &Event) -> Option<WatchEvent> {
    let old = event.old.as_ref().map(|old| &old.object).filter(|old| filter.matches(&event.id, old));
    let new = event.new.as_ref().filter(|new| filter.matches(&event.id, new));
    let object = VersionedObject { version: event.version, object: new.or(old)?.clone() };
    Some(match (old, new) {
        (None, _) => WatchEvent::Added(object),
        (_, None) => WatchEvent::Deleted(object),
        (Some(_), Some(_)) => WatchEvent::Modified(object),
    })
}
