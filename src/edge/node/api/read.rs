//! Get and list.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;

use super::{
    render::Renderer,
    request::{Call, Target},
    response as reply,
    response::{Answer, Refused},
    select::Filter,
};
use crate::edge::{node::Node, resource::Resource};

/// A list is written as the client takes it, so a large one costs no more memory than this.
pub const CHUNK_BYTES: usize = 32 << 10;

pub fn get(node: &Node, resource: &Resource, target: &Target, name: &str, call: &Call) -> Answer {
    let view = node.store.view();
    if !view.is_whole() {
        return Err(Refused::unavailable());
    }
    let served = view.get(&target.id()).ok_or_else(|| Refused::not_found(&resource.kind(), name))?;
    let mut json = Vec::new();
    Renderer::new(resource, call)?.one(served, &mut json);
    Ok(reply::json(StatusCode::OK, reply::whole(json)))
}

/// The version of the first page, and the last id that was sent.
fn resume_point(token: &str) -> Option<(u64, String)> {
    let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (version, last) = text.split_once(' ')?;
    Some((version.parse().ok()?, last.into()))
}

pub fn list(node: &Node, resource: &Resource, filter: &Filter, call: &Call) -> Answer {
    let (renderer, query, view) = (Renderer::new(resource, call)?, &call.query, node.store.view());
    // The copy may have been dropped since the request was routed, and unknown is never empty.
    if !view.resources().contains_key(&resource.name()) {
        return Err(Refused::unavailable());
    }
    let (version, last) = match query.version()? {
        _ if !query.resume.is_empty() => {
            resume_point(&query.resume).ok_or_else(|| Refused::bad_request("the continue token is not valid"))?
        }
        Some(version) if query.is_exact || version > view.version() => (version, String::new()),
        _ => (view.version(), String::new()),
    };
    let objects = view.at(resource, filter.namespace.as_deref(), version).ok_or_else(Refused::expired)?;
    drop(view);

    let mut matching =
        objects.into_iter().filter(|(id, served)| *id.as_str() > *last && filter.matches(id, &served.object));
    let page: Vec<_> = matching.by_ref().take(if query.limit == 0 { usize::MAX } else { query.limit }).collect();
    let resume =
        matching.next().and(page.last()).map(|(id, _)| BASE64_URL_SAFE_NO_PAD.encode(format!("{version} {id}")));
    let metadata = ListMeta { resource_version: Some(version.to_string()), continue_: resume, ..ListMeta::default() };

    let mut head = Vec::new();
    renderer.open_list(metadata, &mut head);
    let mut items = page.into_iter().enumerate();
    let middle = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some((index, (_, served))) = items.next()
        {
            chunk.extend((index > 0).then_some(b','));
            renderer.item(&served, &mut chunk);
        }
        (!chunk.is_empty()).then_some(chunk)
    });
    let chunks = [head].into_iter().chain(middle).chain([b"]}\n".into()]);
    Ok(reply::json(StatusCode::OK, reply::streamed(futures::stream::iter(chunks))))
}
