//! The local Kubernetes API. [`server`] authenticates a request, and [`route`] picks what serves it:
//!
//! | Request | Served by |
//! |---|---|
//! | A get, list or watch of a copied kind | The copy: [`read`], [`watch`] |
//! | Discovery, `/version`, health checks | The API server if possible, else the copy: [`discovery`] |
//! | A pod's log | The kubelet's files: [`logs`] |
//! | A reader's request on a node without a copy | The API server or the hub: [`uncopied`] |
//! | Anything else | The API server if possible, else a stand-in for what the kubelet needs: [`proxy`] |
//!
//! Pods come in on another port, and [`in_cluster`] serves them.

pub mod body;
mod discovery;
mod forward;
mod in_cluster;
mod lease;
pub mod log_file;
mod logs;
mod openapi;
mod proxy;
mod read;
mod render;
pub mod request;
mod response;
pub mod select;
mod selector_syntax;
mod server;
pub mod status;
mod status_patch;
mod strategic_merge;
mod table;
mod uncopied;
mod watch;

use std::sync::Arc;

use http::{Method, StatusCode};
pub use in_cluster::serve_pods;
pub use proxy::{KubeletActivity, repeat_registration};
use request::{LocalRequest, Target};
use response::{ApiResult, Reason, StatusError};
use select::Filter;
pub use server::serve;

use super::{Node, auth::Caller, upstream::Connectivity};
use crate::{
    edge::{
        object::Id,
        resource::{self, Resource},
    },
    k8s::kind::{ENDPOINT_SLICE, NAMESPACE, NODE, POD, SERVICE, SERVICE_CIDR},
};

async fn route(node: &Arc<Node>, caller: Caller, request: &LocalRequest) -> ApiResult {
    if caller == Caller::Kubelet && request.uri.path() == status::PATH {
        return Ok(response::object(StatusCode::OK, &status::gather(node)));
    }
    let Some(target) = Target::parse(request.uri.path()) else {
        return discovery::serve(node, caller, request).await;
    };
    let is_read = request.method == Method::GET && matches!(target.subresource.as_deref(), None | Some("status"));
    if caller == Caller::Reader && !(is_read && is_open_to_readers(node, &target)) {
        let message =
            "reader.kubeconfig may only read Services, EndpointSlices, Namespaces, ServiceCIDRs and this Node";
        return Err(StatusError::new(Reason::Forbidden, message));
    }
    if request.method == Method::GET && target.is(&POD) && target.subresource.as_deref() == Some("log") {
        return logs::serve(node, request, &target);
    }
    let copied = node.store.view().resources().get(&target.resource()).cloned();
    match (copied, caller) {
        (Some(resource), _) if is_read && !prefers_upstream(node, &target) => {
            read_copy(node, caller, request, &target, resource).await
        }
        (_, Caller::Kubelet) => proxy::serve(node, request, &target).await,
        (_, Caller::Reader) => uncopied::serve(node, request, &target).await,
    }
}

fn is_open_to_readers(node: &Node, target: &Target) -> bool {
    [&*SERVICE, &*ENDPOINT_SLICE, &*NAMESPACE, &SERVICE_CIDR].iter().any(|kind| target.is(kind))
        || (target.is(&NODE) && target.name.as_ref().is_none_or(|name| *name == node.name))
}

/// Only the hub can find a node's new VolumeAttachments. While the hub is down, a new pod must still get its volume.
fn prefers_upstream(node: &Node, target: &Target) -> bool {
    target.is(&resource::VOLUME_ATTACHMENT)
        && target.name.is_some()
        && !*node.in_sync.borrow()
        && node.upstream.is(Connectivity::Up)
}

async fn read_copy(
    node: &Arc<Node>,
    caller: Caller,
    request: &LocalRequest,
    target: &Target,
    resource: Resource,
) -> ApiResult {
    let mut filter = Filter::new(&resource, target, &request.query)?;
    if caller == Caller::Reader && target.is(&NODE) {
        filter.require_name(&node.name);
    }
    // NotFound would make the kubelet start a pod without an optional ConfigMap, or empty that ConfigMap's volume.
    if let (Some(namespace), Some(name)) = (&filter.namespace, filter.required_name())
        && node.store.view().damaged.contains(&Id::new(&resource.kind(), namespace, name))
    {
        let kind = resource.kind();
        let message =
            format!("this node's file of {kind} \"{name}\" is damaged; it is fetched again when the uplink is up");
        return Err(StatusError::new(Reason::ServiceUnavailable, message));
    }
    if request.query.watch {
        return watch::serve(node.clone(), resource, filter, request);
    }
    let Some(name) = &target.name else { return read::list(node, &resource, &filter, request) };
    match read::get(node, &resource, target, name, request) {
        // An EdgeSync's `extra` may copy only some objects of a kind, and the node may be allowed to read the others.
        Err(error) if resource::built_in_kind(&target.resource()).is_none() => {
            match proxy::serve(node, request, target).await {
                Ok(found) if found.status().is_success() || found.status() == StatusCode::TOO_MANY_REQUESTS => {
                    Ok(found)
                }
                _ => Err(error),
            }
        }
        result => result,
    }
}
