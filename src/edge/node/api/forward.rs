//! Passes requests to the API server, under the node's credential.

use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use kube::client::Body;
use serde_json::Value;

use super::{
    body,
    request::{Call, Target},
    response::{Refused, Reply},
};
use crate::{
    edge::{
        node::{
            Node,
            store::view::is_local,
            upstream::{PATIENCE, Reach},
        },
        object::{Object, text},
    },
    k8s::cluster::JSON,
};

#[derive(Clone, Copy)]
pub enum Wait {
    /// There is an answer to fall back on.
    Briefly,
    Fully,
}

async fn send(node: &Node, call: &Call, wait: Wait) -> Option<Response<Body>> {
    let has_copy = node.store.view().is_whole();
    if has_copy && node.upstream.is(Reach::Down) {
        return None;
    }
    let mut request = Request::builder().method(&call.method).uri(call.uri.path_and_query()?.as_str());
    for name in [header::ACCEPT, header::ACCEPT_ENCODING, header::CONTENT_TYPE, header::USER_AGENT] {
        if let Some(value) = call.headers.get(&name) {
            request = request.header(name, value);
        }
    }
    let patience = (has_copy && matches!(wait, Wait::Briefly)).then_some(PATIENCE);
    node.upstream.send(request.body(call.body.clone().into()).ok()?, patience).await
}

/// `None` if the API server cannot be reached.
pub async fn stream(node: &Node, call: &Call, wait: Wait) -> Option<Reply> {
    let (mut head, body) = send(node, call, wait).await?.into_parts();
    [header::CONNECTION, header::TRANSFER_ENCODING].iter().for_each(|name| _ = head.headers.remove(name));
    let mut reach = node.upstream.reach.subscribe();
    // A watch would wait on a dead link for minutes.
    let link_dies = async move { while reach.changed().await.is_ok() && *reach.borrow() != Reach::Down {} };
    let frames = BodyStream::new(body.map_err(std::io::Error::other)).take_until(link_dies);
    Some(Response::from_parts(head, BodyExt::boxed_unsync(StreamBody::new(frames))))
}

/// For an answer that is read here too.
pub async fn fetch(node: &Node, call: &Call) -> Option<Response<Bytes>> {
    let mut call = call.clone();
    call.headers.insert(header::ACCEPT, HeaderValue::from_static(JSON));
    call.headers.remove(header::ACCEPT_ENCODING);
    let (mut head, body) = send(node, &call, Wait::Briefly).await?.into_parts();
    [header::CONNECTION, header::TRANSFER_ENCODING].iter().for_each(|name| _ = head.headers.remove(name));
    Some(Response::from_parts(head, tokio::time::timeout(PATIENCE, body.collect_bytes()).await.ok()?.ok()?))
}

/// Puts the cluster's version of an object in place of this node's, which means nothing to the API server.
/// `None` if the API server cannot be reached.
pub async fn translated(node: &Node, call: &Call, target: &Target) -> Result<Option<Call>, Refused> {
    if is_local(&call.query.version) {
        return Err(Refused::expired());
    }
    let expected = target.name.as_ref().and_then(|_| body::expected_version(&call.body));
    let Some(expected) = expected.filter(|expected| is_local(expected)) else { return Ok(Some(call.clone())) };
    let id = target.id();
    let seen = {
        let view = node.store.view();
        let served = view.get(&id).filter(|served| served.version.to_string() == expected);
        served.zip(view.resources().get(id.resource())).map(|(served, resource)| (served.object.hash, resource.kind()))
    };
    let (hash, kind) = seen.ok_or_else(Refused::conflict)?;
    let uri = kind.object_path(&id.key()).parse().map_err(|_| Refused::conflict())?;
    let Some(answer) = fetch(node, &Call { method: Method::GET, uri, body: Bytes::new(), ..call.clone() }).await else {
        return Ok(None);
    };
    if answer.status() == StatusCode::TOO_MANY_REQUESTS {
        return Err(Refused::throttled(answer.headers()));
    }
    let present: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
    let body = body::with_expected_version(&call.body, text(&present["metadata"]["resourceVersion"]));
    let is_as_seen = Object::new(&kind, present).is_some_and(|present| present.hash == hash);
    Ok(Some(Call { body: body.filter(|_| is_as_seen).ok_or_else(Refused::conflict)?, ..call.clone() }))
}
