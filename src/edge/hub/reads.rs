//! Lists and watches for the kube-proxy and CoreDNS of a node that no EdgeSync selects, and that so has no copy.
//!
//! Kubernetes lets every node list Services and get their Endpoints. The hub gives such a node the same facts in the
//! kinds that those programs read, so that no node needs a wider role.

use std::time::Duration;

use http::Request;
use http_body_util::BodyExt;
use kube::client::Body;
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::Hub;
use crate::{
    edge::{
        object::keep_fields,
        protocol::{
            AcceptedStream, Cause, frame,
            stream::{Read, Reply},
        },
        resource::built_in_kind,
    },
    k8s::{
        key::ObjectKey,
        kind::{ENDPOINT_SLICE, Kind, NAMESPACE, SERVICE_CIDR},
    },
    util::error::Error,
};

/// kube-proxy and CoreDNS need five between them.
pub const MAX_PER_NODE: usize = 16;
/// A read is authorized only when it starts. client-go ends its watches sooner.
const MAX_AGE: Duration = Duration::from_secs(660);
const PASSED_PARAMETERS: [&str; 9] = [
    "allowWatchBookmarks",
    "continue",
    "fieldSelector",
    "limit",
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "timeoutSeconds",
    "watch",
];

/// The error is the reply to send if there is no stream.
pub async fn serve(hub: &Hub, stream: &mut AcceptedStream, node: &str, read: Read) -> Result<(), Reply> {
    let (kind, path) = path_of(&read).ok_or_else(|| Reply::error("the hub does not pass that read on"))?;
    // An EdgeSync may limit what its nodes get, so they are not served here.
    let is_unselected = hub.graph.lock().check_servable(node).is_err_and(|why| why.cause() == Cause::NotSelected);
    if !is_unselected {
        return Err(Reply::error("this node has not received its copy yet"));
    }
    hub.nodes().all.synced().await;
    if hub.nodes().all.get(&ObjectKey::global(node)).is_none() {
        return Err(Reply::error(format!("the Node {node} does not exist; restart the kubelet to register it")));
    }
    let too_many = || Reply::error(format!("this node already has {MAX_PER_NODE} reads open"));
    let _permit = hub.open_reads.try_acquire(node.into()).ok_or_else(too_many)?;
    let request = Request::get(path).body(Body::empty()).map_err(Reply::error)?;
    let (head, body) = hub.operator.cluster.send(request).await.map_err(Reply::error)?.into_parts();
    let (mut from_node, mut to_node) = tokio::io::split(stream);
    let pass_on = async {
        frame::send(&mut to_node, &Reply { status: head.status.as_u16().into(), ..Reply::default() }).await?;
        pass_body(kind, body, &mut to_node).await
    };
    tokio::select! {
        _ = tokio::time::timeout(MAX_AGE, pass_on) => {}
        // The node sends nothing, so this ends when its client has gone.
        _ = from_node.read_u8() => {}
    }
    Ok(())
}

/// Builds the request anew, so that the node chooses nothing but the kind, the namespace and the list's options.
pub fn path_of(read: &Read) -> Option<(&'static Kind, String)> {
    let kind = built_in_kind(&read.resource)?;
    let is_slice = *kind == *ENDPOINT_SLICE;
    let is_name = read.namespace.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if !(is_name && (is_slice || *kind == *NAMESPACE || *kind == SERVICE_CIDR)) {
        return None;
    }
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (name, value) in form_urlencoded::parse(read.query.as_bytes()) {
        match &*name {
            // A selector would reveal the labels that are left out of the answer.
            "labelSelector" if *kind == *NAMESPACE && !value.is_empty() => return None,
            name if name == "labelSelector" || PASSED_PARAMETERS.contains(&name) => query.append_pair(name, &value),
            _ => continue,
        };
    }
    let namespace = Some(read.namespace.as_str()).filter(|namespace| is_slice && !namespace.is_empty());
    Some((kind, format!("{}?{}", kind.collection_path(namespace), query.finish())))
}

async fn pass_body(
    kind: &Kind,
    mut body: Body,
    to_node: &mut (impl tokio::io::AsyncWrite + Unpin),
) -> Result<(), Error> {
    let mut line = Vec::new();
    while let Some(chunk) = body.frame().await {
        let chunk = chunk?.into_data().unwrap_or_default();
        if *kind != *NAMESPACE {
            frame::write(to_node, &chunk).await?;
            continue;
        }
        // A list is one line of JSON, and so is each event of a watch.
        for part in chunk.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            if line.ends_with(b"\n") {
                let trimmed = names_only(serde_json::from_slice(&std::mem::take(&mut line))?);
                frame::write(to_node, format!("{trimmed}\n").as_bytes()).await?;
            }
        }
    }
    Ok(())
}

/// Removes the labels and annotations from the Namespaces in a list or in an event. CoreDNS needs only their names.
fn names_only(mut answer: Value) -> Value {
    let namespaces = if answer["type"] == "BOOKMARK" || answer["type"] == "ERROR" {
        Vec::new()
    } else if answer.get("object").is_some() {
        Vec::from_iter(answer.get_mut("object"))
    } else {
        answer.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten().collect()
    };
    for metadata in namespaces.into_iter().filter_map(|namespace| namespace.get_mut("metadata")) {
        keep_fields(metadata, &["name", "uid", "resourceVersion", "creationTimestamp"]);
    }
    answer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_chooses_only_the_kind_the_namespace_and_the_options() {
        let slices = "discovery.k8s.io/v1/endpointslices";
        for (resource, namespace, query, expected) in [
            (
                slices,
                "shop",
                "watch=1&pretty=1",
                Some("/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices?watch=1"),
            ),
            (slices, "", "labelSelector=a%26b", Some("/apis/discovery.k8s.io/v1/endpointslices?labelSelector=a%26b")),
            (slices, "../../../../api/v1/secrets?", "", None),
            ("v1/namespaces", "shop", "limit=5", Some("/api/v1/namespaces?limit=5")),
            ("v1/namespaces", "", "labelSelector=team", None),
            ("v1/secrets", "shop", "", None),
        ] {
            let read = Read { resource: resource.into(), namespace: namespace.into(), query: query.into() };
            assert_eq!(path_of(&read).map(|(_, path)| path).as_deref(), expected, "{resource} {namespace} {query}");
        }
    }
}
