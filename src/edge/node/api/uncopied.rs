//! Serves kube-proxy and CoreDNS while the node has no copy, as when no EdgeSync selects it.
//!
//! The node's own credential can read Services and its Node. The hub passes the other kinds on.

use std::sync::Arc;

use http::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::AsyncReadExt;

use super::{
    forward::{self, Timeout},
    proxy::until_copied,
    request::{LocalRequest, Target},
    response::{self, ApiResponse, ApiResult, CHUNK_BYTES, Reason, StatusError},
};
use crate::{
    edge::{
        node::{Node, hub_client, store::view::is_local_version},
        protocol::stream::{Read, Reply, Request},
    },
    k8s::kind::{NODE, SERVICE},
    util::error::Error,
};

pub async fn serve(node: &Arc<Node>, request: &LocalRequest, target: &Target) -> ApiResult {
    if is_local_version(&request.query.resource_version) {
        return Err(StatusError::expired());
    }
    let response = if target.is(&SERVICE) || target.is(&NODE) {
        let rebuilt =
            rebuilt(node, request, target).ok_or_else(|| StatusError::bad_request("the path is not valid"))?;
        forward::streamed(node, &rebuilt, Timeout::Default).await.ok_or_else(StatusError::unavailable)?
    } else {
        let refused = |error| format!("this node has no copy, and the hub does not answer in its place: {error}");
        through_hub(node, request, target)
            .await
            .map_err(|error| StatusError::new(Reason::ServiceUnavailable, refused(error)))?
    };
    Ok(if request.query.watch { until_copied(node, target, response) } else { response })
}

/// The node's credential may read more than a reader, so the request is built anew from what was checked.
fn rebuilt(node: &Node, request: &LocalRequest, target: &Target) -> Option<LocalRequest> {
    let segment = |text: &str| format!("/{}", utf8_percent_encode(text, NON_ALPHANUMERIC));
    let is_valid = |text: &String| !matches!(text.as_str(), "" | "." | "..");
    if !target.namespace.iter().chain(&target.name).all(is_valid) {
        return None;
    }
    let namespace = target.namespace.as_deref().map(|name| format!("/namespaces{}", segment(name))).unwrap_or_default();
    let name = target.name.as_deref().map(segment).unwrap_or_default();
    let mut query = form_urlencoded::Serializer::new(String::new());
    let given = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    if target.is(&NODE) && target.name.is_none() {
        let own = format!("metadata.name={}", node.name);
        let is_other = |term: &&str| !term.is_empty() && *term != own;
        let fields: Vec<&str> = [&*own].into_iter().chain(request.query.fields.split(',').filter(is_other)).collect();
        query
            .append_pair("fieldSelector", &fields.join(","))
            .extend_pairs(given.filter(|(key, _)| key != "fieldSelector"));
    } else {
        query.extend_pairs(given);
    }
    let uri = format!("/api/v1{namespace}/{}{name}?{}", target.plural, query.finish()).parse().ok()?;
    Some(LocalRequest { uri, ..request.clone() })
}

async fn through_hub(node: &Node, request: &LocalRequest, target: &Target) -> Result<ApiResponse, Error> {
    if target.name.is_some() {
        return Err("it passes on only lists and watches".into());
    }
    let read = Read {
        resource: target.resource(),
        namespace: target.namespace.clone().unwrap_or_default(),
        query: request.uri.query().unwrap_or_default().into(),
    };
    let mut stream = hub_client::open_stream(node, Request::Read(read)).await?;
    let reply = Reply::receive(&mut stream).await?;
    if !reply.error.is_empty() {
        return Err(reply.error.into());
    }
    let chunks = futures::stream::unfold(stream, async |mut stream| {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        stream.read_buf(&mut chunk).await.ok().filter(|length| *length > 0).map(|_| (chunk, stream))
    });
    Ok(response::json(StatusCode::from_u16(reply.status.try_into()?)?, response::streamed_body(chunks)))
}
