//! Serves gets and lists from the copy.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;

use super::{
    render::Renderer,
    request::{LocalRequest, Target},
    response::{self, ApiResult, CHUNK_BYTES, StatusError},
    select::Filter,
};
use crate::edge::{node::Node, resource::Resource};

pub fn get(node: &Node, resource: &Resource, target: &Target, name: &str, request: &LocalRequest) -> ApiResult {
    let view = node.store.view();
    if !view.has_copy() {
        return Err(StatusError::unavailable());
    }
    let served = view.get(&target.id()).ok_or_else(|| StatusError::not_found(&resource.kind(), name))?;
    let mut json = Vec::new();
    Renderer::new(resource, request)?.write_object(served, &mut json);
    Ok(response::json(StatusCode::OK, response::full_body(json)))
}

/// Gives the resource version of the first page, and the id of the last object that was sent.
fn parse_continue_token(token: &str) -> Option<(u64, String)> {
    let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (version, last_id) = text.split_once(' ')?;
    Some((version.parse().ok()?, last_id.into()))
}

pub fn list(node: &Node, resource: &Resource, filter: &Filter, request: &LocalRequest) -> ApiResult {
    let (renderer, query) = (Renderer::new(resource, request)?, &request.query);
    let view = node.store.view();
    // The copy may have been dropped since the request was routed. An empty list would make the kubelet stop its pods.
    if !view.resources().contains_key(&resource.name()) {
        return Err(StatusError::unavailable());
    }
    let (version, last_id) = match query.version()? {
        _ if !query.continue_token.is_empty() => parse_continue_token(&query.continue_token)
            .ok_or_else(|| StatusError::bad_request("the continue token is not valid"))?,
        Some(version) if query.match_exact_version || version > view.version() => (version, String::new()),
        _ => (view.version(), String::new()),
    };
    let objects = view.list_at(resource, filter.namespace.as_deref(), version).ok_or_else(StatusError::expired)?;
    drop(view);

    let mut matching =
        objects.into_iter().filter(|(id, served)| *id.as_str() > *last_id && filter.matches(id, &served.object));
    let limit = if query.limit == 0 { usize::MAX } else { query.limit };
    let page: Vec<_> = matching.by_ref().take(limit).collect();
    let mut metadata =
        ListMeta { resource_version: Some(renderer.shown_version(version).to_string()), ..ListMeta::default() };
    if matching.next().is_some() {
        metadata.continue_ = page.last().map(|(id, _)| BASE64_URL_SAFE_NO_PAD.encode(format!("{version} {id}")));
    }

    let mut start = Vec::new();
    renderer.write_list_start(metadata, &mut start);
    let mut items = page.into_iter().enumerate();
    let item_chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some((index, (_, served))) = items.next()
        {
            if index > 0 {
                chunk.push(b',');
            }
            renderer.write_item(&served, &mut chunk);
        }
        (!chunk.is_empty()).then_some(chunk)
    });
    let chunks = [start].into_iter().chain(item_chunks).chain([b"]}\n".into()]);
    Ok(response::json(StatusCode::OK, response::streamed_body(futures::stream::iter(chunks))))
}
