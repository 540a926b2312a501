//! Watches. Each holds only its place in the history, so a slow one costs nothing until it gets a 410.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tokio::{sync::watch, time::Instant};

use super::{
    read::CHUNK_BYTES,
    render,
    render::{Head, Renderer},
    request::Call,
    response as reply,
    response::{Answer, Refused},
    select::Filter,
};
use crate::edge::{
    node::{
        Node,
        store::view::{Event, Served},
    },
    resource::Resource,
};

const LONGEST: Duration = Duration::from_secs(3600);
const BOOKMARK_EVERY: Duration = Duration::from_secs(30);

enum Line {
    Change(&'static str, Served),
    Bookmark { version: u64, ends_initial_events: bool },
    Expired,
}

struct Watcher {
    node: Arc<Node>,
    renderer: Renderer,
    filter: Filter,
    changes: watch::Receiver<()>,
    version: u64,
    pending: VecDeque<Line>,
    next_bookmark: Option<Instant>,
    ends: Instant,
}

pub fn answer(node: Arc<Node>, resource: Resource, filter: Filter, call: &Call) -> Answer {
    let (query, changes, view) = (&call.query, node.store.changes(), node.store.view());
    if !view.resources().contains_key(&resource.name()) {
        return Err(Refused::unavailable());
    }
    let (mut pending, mut version) = (VecDeque::new(), query.version()?.unwrap_or(view.version()));
    if query.initial_events.unwrap_or(query.version()?.is_none()) && version <= view.version() {
        version = view.version();
        let present = view.within(&resource.kind(), filter.namespace.as_deref());
        let matching = present.filter(|(id, served)| filter.matches(id, &served.object));
        let mut initial: Vec<_> = matching.map(|(_, served)| served.clone()).collect();
        initial.sort_by_key(|served| served.version);
        pending.extend(initial.into_iter().map(|served| Line::Change("ADDED", served)));
        pending.extend(query.initial_events.map(|_| Line::Bookmark { version, ends_initial_events: true }));
    }
    drop(view);
    let watcher = Watcher {
        renderer: Renderer::new(&resource, call)?,
        next_bookmark: query.bookmarks.then(|| Instant::now() + BOOKMARK_EVERY),
        ends: Instant::now() + query.timeout.unwrap_or(LONGEST).min(LONGEST),
        node,
        filter,
        changes,
        version,
        pending,
    };
    let chunks = futures::stream::unfold(watcher, async |mut watcher| Some((watcher.next_chunk().await?, watcher)));
    Ok(reply::json(StatusCode::OK, reply::streamed(chunks)))
}

impl Watcher {
    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        while self.pending.is_empty() {
            if Instant::now() >= self.ends {
                return self.next_bookmark.take().map(|_| self.written(self.bookmark()));
            }
            self.collect()?;
            if self.next_bookmark.is_some_and(|due| due <= Instant::now()) {
                self.next_bookmark = Some(Instant::now() + BOOKMARK_EVERY);
                self.pending.push_back(self.bookmark());
            }
            if self.pending.is_empty() {
                let wake = self.next_bookmark.map_or(self.ends, |due| due.min(self.ends));
                let _ = tokio::time::timeout_at(wake, self.changes.changed()).await;
            }
        }
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some(line) = self.pending.pop_front()
        {
            chunk.append(&mut self.written(line));
        }
        Some(chunk)
    }

    fn bookmark(&self) -> Line {
        Line::Bookmark { version: self.version, ends_initial_events: false }
    }

    /// `None` if the kind is no longer copied. Its objects must not look deleted then.
    fn collect(&mut self) -> Option<()> {
        let (view, resource) = (self.node.store.view(), self.renderer.resource.name());
        view.resources().get(&resource)?;
        match view.events_after(&resource, self.version) {
            Some(events) => self.pending.extend(events.filter_map(|event| line_for(&self.filter, event))),
            None => {
                self.pending.push_back(Line::Expired);
                (self.ends, self.next_bookmark) = (Instant::now(), None);
            }
        }
        self.version = view.version();
        Some(())
    }

    fn written(&self, line: Line) -> Vec<u8> {
        let opening = |type_: &str| format!(r#"{{"type":"{type_}","object":"#).into_bytes();
        let mut out;
        match line {
            Line::Change(type_, served) => {
                out = opening(type_);
                self.renderer.one(&served, &mut out);
            }
            Line::Bookmark { version, ends_initial_events } => {
                let metadata = ObjectMeta {
                    resource_version: Some(version.to_string()),
                    annotations: ends_initial_events
                        .then(|| [("k8s.io/initial-events-end".into(), "true".into())].into()),
                    ..ObjectMeta::default()
                };
                let (api_version, kind) = self.renderer.type_of_one();
                out = opening("BOOKMARK");
                render::append(&mut out, &Head { api_version, kind, metadata });
            }
            Line::Expired => {
                out = opening("ERROR");
                render::append(&mut out, &Refused::expired().into_status());
            }
        }
        out.extend(b"}\n");
        out
    }
}

/// An object that enters or leaves the selectors is added or deleted.
fn line_for(filter: &Filter, event: &Event) -> Option<Line> {
    let old = event.old.as_ref().map(|old| &old.object).filter(|old| filter.matches(&event.id, old));
    let (type_, object) = match (old, event.new.as_ref().filter(|new| filter.matches(&event.id, new))) {
        (None, new) => ("ADDED", new?),
        (Some(_), Some(new)) => ("MODIFIED", new),
        (Some(old), None) => ("DELETED", old),
    };
    Some(Line::Change(type_, Served { version: event.version, object: object.clone() }))
}
