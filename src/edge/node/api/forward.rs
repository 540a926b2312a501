//! Forwards requests to the API server, under the node's credential.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::client::Body;
use serde_json::Value;

use super::{
    body,
    request::{LocalRequest, Target},
    response::{self, ApiResponse, StatusError},
};
use crate::{
    edge::{
        node::{
            Node,
            store::view::is_local_version,
            upstream::{Connectivity, SHORT_TIMEOUT},
        },
        object::{Object, text},
    },
    k8s::cluster::JSON,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Timeout {
    /// For a request that can be answered locally instead.
    Short,
    Default,
}

async fn send(node: &Node, request: &LocalRequest, timeout: Timeout) -> Option<Response<Body>> {
    // Without a copy there is nothing to fall back on, so the API server is always tried, and given its full time.
    let has_copy = node.store.has_copy();
    if has_copy && node.upstream.is(Connectivity::Down) {
        return None;
    }
    let mut forwarded = Request::builder().method(&request.method).uri(request.uri.path_and_query()?.as_str());
    for name in [header::ACCEPT, header::ACCEPT_ENCODING, header::CONTENT_TYPE, header::USER_AGENT] {
        if let Some(value) = request.headers.get(&name) {
            forwarded = forwarded.header(name, value);
        }
    }
    let timeout = (has_copy && timeout == Timeout::Short).then_some(SHORT_TIMEOUT);
    let mut response = node.upstream.send(forwarded.body(request.body.clone().into()).ok()?, timeout).await?;
    for hop_by_hop in [header::CONNECTION, header::TRANSFER_ENCODING] {
        response.headers_mut().remove(hop_by_hop);
    }
    Some(response)
}

/// Passes the response's body on as it arrives. `None` if the API server cannot be reached.
pub async fn streamed(node: &Node, request: &LocalRequest, timeout: Timeout) -> Option<ApiResponse> {
    let response = send(node, request, timeout).await?;
    // A watch would hang on a dead link for minutes, so the body ends the next time that the API server goes down.
    let mut connectivity = node.upstream.connectivity.subscribe();
    let goes_down =
        async move { while connectivity.changed().await.is_ok() && *connectivity.borrow() != Connectivity::Down {} };
    Some(response.map(|body| response::body_until(body.map_err(std::io::Error::other).boxed_unsync(), goes_down)))
}

/// Reads the whole response as plain JSON, for the daemon to look into. `None` if the API server cannot be reached.
pub async fn buffered(node: &Node, request: &LocalRequest) -> Option<Response<Bytes>> {
    let mut request = request.clone();
    request.headers.insert(header::ACCEPT, HeaderValue::from_static(JSON));
    request.headers.remove(header::ACCEPT_ENCODING);
    let (head, body) = send(node, &request, Timeout::Short).await?.into_parts();
    let body = tokio::time::timeout(SHORT_TIMEOUT, body.collect_bytes()).await.ok()?.ok()?;
    Some(Response::from_parts(head, body))
}

/// Replaces a local resource version in a write's body, which means nothing to the API server, with the cluster's.
///
/// The write is a conflict unless the cluster's object is still the one that the client read from the copy. `None` if
/// the API server cannot be reached.
pub async fn translate_version(
    node: &Node,
    request: &LocalRequest,
    target: &Target,
) -> Result<Option<LocalRequest>, StatusError> {
    if is_local_version(&request.query.resource_version) {
        return Err(StatusError::expired());
    }
    let expected = if target.name.is_some() { body::expected_version(&request.body) } else { None };
    let Some(expected) = expected.filter(|version| is_local_version(version)) else { return Ok(Some(request.clone())) };
    let id = target.id();
    let (hash, kind) = {
        let view = node.store.view();
        match (view.get(&id), view.resources().get(id.resource())) {
            (Some(served), Some(resource)) if served.version.to_string() == expected => {
                (served.object.hash, resource.kind())
            }
            _ => return Err(StatusError::conflict()),
        }
    };
    let uri = kind.object_path(&id.key()).parse().map_err(|_| StatusError::conflict())?;
    let get = LocalRequest { method: Method::GET, uri, body: Bytes::new(), ..request.clone() };
    let Some(response) = buffered(node, &get).await else { return Ok(None) };
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        return Err(StatusError::throttled(response.headers()));
    }
    let live: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let body = body::with_expected_version(&request.body, text(&live["metadata"]["resourceVersion"]));
    match (body, Object::new(&kind, live)) {
        (Some(body), Some(live)) if live.hash == hash => Ok(Some(LocalRequest { body, ..request.clone() })),
        _ => Err(StatusError::conflict()),
    }
}
