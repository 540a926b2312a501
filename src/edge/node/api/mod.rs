//! The local Kubernetes API.

pub mod body;
mod discovery;
mod forward;
mod read;
mod relay;
mod render;
pub mod request;
mod response;
pub mod select;
mod server;
mod strategic_merge;
mod table;
mod watch;

use std::sync::Arc;

use http::{Method, StatusCode};
use request::{Call, Target};
use response::{Answer, Refused};
use select::Filter;
pub use server::serve;

use super::{Node, auth::Caller, upstream::Reach};
use crate::{
    edge::{object::Id, resource},
    k8s::kind::{ENDPOINT_SLICE, NAMESPACE, NODE, SERVICE, SERVICE_CIDR},
};

async fn route(node: &Arc<Node>, caller: Caller, call: &Call) -> Answer {
    let Some(target) = Target::parse(call.uri.path()) else {
        return discovery::answer(node, caller, call).await;
    };
    let is_read = call.method == Method::GET && target.subresource.as_deref().is_none_or(|sub| sub == "status");
    if caller == Caller::Reader && !(is_read && is_for_readers(node, &target)) {
        return Err(Refused::forbidden());
    }
    // Only the hub can find a node's VolumeAttachments, and without it a new pod must still get its volume.
    let is_fresher_upstream = target.is(&resource::VOLUME_ATTACHMENT)
        && target.name.is_some()
        && !*node.in_sync.borrow()
        && node.upstream.is(Reach::Up);
    let copied = node.store.view().resources().get(&target.resource()).cloned();
    let copied = copied.filter(|_| is_read && !is_fresher_upstream);
    let Some(resource) = copied else {
        return match caller {
            Caller::Kubelet => relay::pass_or_answer(node, call, &target).await,
            // It must not be given what only the node's credential may see.
            Caller::Reader => Err(Refused::unavailable()),
        };
    };
    let mut filter = Filter::new(&resource, &target, &call.query)?;
    if caller == Caller::Reader && target.is(&NODE) {
        filter.only_named(&node.name);
    }
    // "Not found" would make the kubelet start a pod without an optional ConfigMap, or empty its volume.
    if let Some((namespace, name)) = filter.namespace.as_deref().zip(filter.name())
        && node.store.view().damaged.contains(&Id::new(&resource.kind(), namespace, name))
    {
        return Err(Refused::damaged(&resource.kind(), name));
    }
    if call.query.watch {
        return watch::answer(node.clone(), resource, filter, call);
    }
    match &target.name {
        None => read::list(node, &resource, &filter, call),
        // `extra` copies some objects of a kind, and the node may have rights to others.
        Some(name) => match read::get(node, &resource, &target, name, call) {
            Err(missing) if resource::built_in_kind(&target.resource()).is_none() => {
                let elsewhere = relay::pass_or_answer(node, call, &target).await;
                let is_answer = |status: StatusCode| status.is_success() || status == StatusCode::TOO_MANY_REQUESTS;
                elsewhere.ok().filter(|reply| is_answer(reply.status())).ok_or(missing)
            }
            answer => answer,
        },
    }
}

fn is_for_readers(node: &Node, target: &Target) -> bool {
    [&SERVICE, &ENDPOINT_SLICE, &NAMESPACE, &SERVICE_CIDR].iter().any(|kind| target.is(kind))
        || (target.is(&NODE) && target.name.as_ref().is_none_or(|name| *name == node.name))
}
