//! Fuzz targets for what an edge node and the hub read: stream frames, selectors and request bodies.

use std::sync::LazyLock;

use serde_json::json;

use super::lines;
use crate::{
    edge::{
        node::api::{
            body,
            request::{LocalRequest, Target},
            select::Filter,
        },
        object::{Id, Object},
        protocol::{Delta, Hello, ToHub, ToNode, frame},
        resource::Resource,
    },
    k8s::kind::POD,
};

fn pod() -> Object {
    let metadata = json!({"name": "a", "namespace": "b", "labels": {"a": "b", "n": "1"}});
    Object::new(&POD, json!({"metadata": metadata, "spec": {"nodeName": "a", "hostNetwork": true}})).unwrap()
}

/// A frame that is accepted reads the same when it is sent on, and no delta panics.
pub fn frames(input: &[u8]) {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap());
    static BASE: LazyLock<Object> = LazyLock::new(pod);
    async fn read_back<M: prost::Message + Default + PartialEq>(mut bytes: &[u8], limit: usize) {
        if let Ok(message) = frame::receive::<M>(&mut bytes, limit).await {
            assert!(frame::receive::<M>(&mut &*frame::encode(&message), usize::MAX).await.unwrap() == message);
        }
    }
    // With a true length in front, most inputs get past the head.
    let with_length = [&(input.len().saturating_sub(1) as u32).to_be_bytes(), input].concat();
    RUNTIME.block_on(async {
        read_back::<Hello>(input, frame::MAX_HELLO_BYTES).await;
        read_back::<Hello>(&with_length, frame::MAX_HELLO_BYTES).await;
        read_back::<ToHub>(&with_length, frame::MAX_BYTES).await;
        read_back::<ToNode>(&with_length, frame::MAX_BYTES).await;
    });
    let from_delta = Delta { base: BASE.hash, zstd: input.into() }.apply(&BASE);
    for object in from_delta.into_iter().chain(Object::from_json([br#"{"metadata":{"#, input].concat())) {
        object.write(1, &mut Vec::new());
        let _ = (object.key(), object.labels());
    }
}

/// A selector that is given twice selects what it does once. The lines are labels, fields and a URI.
pub fn selectors(input: &[u8]) {
    static OBJECT: LazyLock<Object> = LazyLock::new(pod);
    static PODS: LazyLock<Resource> = LazyLock::new(|| Resource::built_in().find(|r| r.plural == "pods").unwrap());
    let [labels, fields, uri] = lines(input);
    let Ok(request) = http::Request::get(format!("/api/v1/pods{uri}")).body(()) else { return };
    let Ok(LocalRequest { mut query, uri, .. }) = LocalRequest::new(request.into_parts().0, Default::default()) else {
        return;
    };
    let Some(target) = Target::parse(uri.path()) else { return };
    let _ = (query.version(), target.id().key());
    let mut selects = |labels| {
        (query.labels, query.fields) = (labels, fields.clone());
        Filter::new(&PODS, &target, &query).ok().map(|filter| filter.matches(&Id::new(&POD, "b", "a"), &OBJECT))
    };
    let once = selects(labels.clone());
    if once.is_some() && !labels.trim().is_empty() {
        assert_eq!(selects(format!("{labels},{labels}")), once);
    }
}

/// A version that is put into a body is read from it again, and its token request stays as it was.
pub fn bodies(input: &[u8]) {
    for body in [input, &[b"k8s\0", input].concat(), &[br#"{"metadata":{"resourceVersion":"#, input].concat()] {
        let (spec, renewal) = (body::token_spec(body), body::lease_renewal(body));
        if body::expected_version(body).is_some() {
            let rewritten = body::with_expected_version(body, "42").unwrap();
            assert_eq!(body::expected_version(&rewritten).as_deref(), Some("42"));
            assert!(spec.is_none() || body::token_spec(&rewritten) == spec);
            assert!(renewal.is_none_or(|(_, rest)| body::lease_renewal(&rewritten).is_some_and(|new| new.1 == rest)));
        }
    }
}
