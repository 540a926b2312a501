//! Serves the requests that the copy cannot answer.
//!
//! They go to the API server. While it is unreachable, those that the kubelet depends on are answered locally. None is
//! replayed later, except its registration: the kubelet sends all else again once it sees the cluster's state.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use http::{Method, StatusCode, header};
use k8s_openapi::{
    api::{
        authentication::v1::{TokenRequest, TokenRequestStatus},
        coordination::v1::Lease,
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::{SignedDuration, Timestamp},
};

use parking_lot::Mutex;

use super::{
    body,
    forward::{self, Timeout},
    lease::{self, RenewalHistory},
    render::TypedMetadata,
    request::{LocalRequest, Target},
    response::{self, ApiResponse, ApiResult, Reason, StatusError},
    status_patch,
};
use crate::{
    controller::queue::backoff,
    edge::{
        node::{Node, tokens::TokenKey},
        resource::{CSI_NODE, SERVICE_ACCOUNT},
    },
    k8s::{
        error::ErrorClass,
        key::ObjectKey,
        kind::{EVENT, Kind, LEASE, NODE, POD},
        view::MetadataOnly,
    },
    wellknown::NODE_LEASE_NAMESPACE,
};

static CORE_EVENT: Kind = Kind::new("v1", "Event", "events");
/// The lifetime that is claimed for a saved token. It is short, so that the kubelet soon asks for a new token.
const SAVED_TOKEN_LIFETIME: SignedDuration = SignedDuration::from_secs(60);

#[derive(Default)]
pub struct KubeletActivity {
    /// Counts the writes to the node's Lease, which show that a kubelet runs through the local API.
    pub heartbeats: AtomicU64,
    pub(super) renewals: RenewalHistory,
    /// A registration that was answered offline with "already exists".
    unsent_registration: Mutex<Option<LocalRequest>>,
}

/// A kubelet registers only once. If its Node was deleted during the outage, the offline answer was wrong.
pub async fn repeat_registration(node: &Node) {
    for failures in 0.. {
        let Some(request) = node.kubelet.unsent_registration.lock().clone() else { return };
        let is_settled = match node.upstream.cluster().get::<MetadataOnly>(&NODE, &ObjectKey::global(&*node.name)).await {
            Ok(Some(_)) => true,
            Ok(None) => forward::buffered(node, &request).await.is_some_and(|response| {
                tracing::info!(status = %response.status(), "the Node was deleted during the outage; registered it again");
                response.status() != StatusCode::TOO_MANY_REQUESTS && !response.status().is_server_error()
            }),
            Err(_) => false,
        };
        if is_settled {
            node.kubelet.unsent_registration.lock().take();
        } else {
            tokio::time::sleep(backoff(ErrorClass::Transient, failures)).await;
        }
    }
}

/// A request that can be answered offline.
#[derive(Clone, Copy)]
enum KubeletRequest {
    CreateToken,
    PatchPodStatus,
    PatchNodeStatus,
    RegisterNode,
    GetLease,
    PatchEvent,
    /// A create or update of the node's Lease, its CSINode or an Event. The kubelet needs only its own body back.
    Echo,
}

impl KubeletRequest {
    fn classify(node: &Node, request: &LocalRequest, target: &Target) -> Option<Self> {
        if request.query.dry_run || request.query.watch {
            return None;
        }
        let is_own = target.name.as_ref().is_none_or(|name| *name == node.name);
        let is_own_lease = is_own && target.is(&LEASE) && target.namespace.as_deref() == Some(NODE_LEASE_NAMESPACE);
        let is_own_csi_node = is_own && target.is(&CSI_NODE);
        let is_event = target.is(&CORE_EVENT) || target.is(&EVENT);
        Some(match (&request.method, target.subresource.as_deref()) {
            (&Method::POST, Some("token")) if target.is(&SERVICE_ACCOUNT) => Self::CreateToken,
            (&Method::PATCH, Some("status")) if target.is(&POD) => Self::PatchPodStatus,
            (&Method::PATCH, Some("status")) if target.is(&NODE) && is_own => Self::PatchNodeStatus,
            (&Method::POST, None) if target.is(&NODE) => Self::RegisterNode,
            (&Method::GET, None) if is_own_lease && target.name.is_some() => Self::GetLease,
            (&Method::PATCH, None) if is_event => Self::PatchEvent,
            (&Method::POST | &Method::PUT, None) if is_own_lease || is_own_csi_node || is_event => Self::Echo,
            _ => return None,
        })
    }
}

pub async fn serve(node: &Arc<Node>, request: &LocalRequest, target: &Target) -> ApiResult {
    let kind = KubeletRequest::classify(node, request, target);
    if matches!(kind, Some(KubeletRequest::Echo)) && target.is(&LEASE) {
        node.kubelet.heartbeats.fetch_add(1, Ordering::Relaxed);
    }
    if let Some(translated) = forward::translate_version(node, request, target).await?
        && let Some(response) = serve_online(node, &translated, target, kind).await
    {
        return Ok(response);
    }
    match kind {
        Some(kind) if node.store.has_copy() => serve_offline(node, request, target, kind),
        None if request.method != Method::GET => Err(StatusError::read_only()),
        _ => Err(StatusError::unavailable()),
    }
}

/// Forwards the request, and saves what a later outage will need. `None` if the API server cannot be reached.
async fn serve_online(
    node: &Arc<Node>,
    request: &LocalRequest,
    target: &Target,
    kind: Option<KubeletRequest>,
) -> Option<ApiResponse> {
    match kind {
        Some(KubeletRequest::CreateToken) => {
            let response = forward::buffered(node, request).await?;
            if response.status().is_success()
                && let Some(key) = token_key(request, target)
            {
                node.tokens.save(&node.store, key, response.body());
            }
            Some(response.map(response::full_body))
        }
        Some(KubeletRequest::PatchPodStatus) => {
            // The patch fits the pod that the kubelet has just read, which may have changed once the answer is here.
            let patched = status_patch::patched_object(node, request, target);
            let response = forward::buffered(node, request).await?;
            if response.status().is_success()
                && let Ok(pod) = patched
            {
                status_patch::record_accepted(node, request, target, &pod);
            }
            Some(response.map(response::full_body))
        }
        Some(KubeletRequest::Echo) if request.method == Method::PUT && target.is(&LEASE) => {
            lease::update(node, request).await
        }
        Some(_) => forward::streamed(node, request, Timeout::Short).await,
        None if request.query.watch => {
            Some(until_copied(node, target, forward::streamed(node, request, Timeout::Default).await?))
        }
        None => forward::streamed(node, request, Timeout::Default).await,
    }
}

/// Ends a watch when the copy arrives, which moves its client over to the copy before any outage.
pub fn until_copied(node: &Arc<Node>, target: &Target, watch: ApiResponse) -> ApiResponse {
    let (node, resource) = (node.clone(), target.resource());
    let is_copied = async move {
        let _ = node.store.changes().wait_for(|()| node.store.view().resources().contains_key(&resource)).await;
    };
    watch.map(|body| response::body_until(body, is_copied))
}

fn serve_offline(node: &Node, request: &LocalRequest, target: &Target, kind: KubeletRequest) -> ApiResult {
    // No object in the cluster has this version, so the first write after the outage gets an ordinary conflict.
    let metadata = ObjectMeta {
        name: target.name.clone(),
        namespace: target.namespace.clone(),
        resource_version: Some("1".into()),
        ..ObjectMeta::default()
    };
    match kind {
        KubeletRequest::CreateToken => saved_token(node, request, target).ok_or_else(StatusError::unavailable),
        KubeletRequest::PatchPodStatus | KubeletRequest::PatchNodeStatus => {
            status_patch::apply_offline(node, request, target)
        }
        KubeletRequest::RegisterNode => {
            *node.kubelet.unsent_registration.lock() = Some(request.clone());
            Err(StatusError::new(Reason::AlreadyExists, format!("nodes \"{}\" already exists", node.name)))
        }
        KubeletRequest::GetLease => Ok(response::object(StatusCode::OK, &Lease { metadata, spec: None })),
        KubeletRequest::PatchEvent => {
            let api_version = if target.is(&EVENT) { &EVENT.api_version } else { &CORE_EVENT.api_version };
            Ok(response::object(StatusCode::OK, &TypedMetadata { api_version, kind: "Event", metadata }))
        }
        KubeletRequest::Echo => {
            let status = if request.method == Method::POST { StatusCode::CREATED } else { StatusCode::OK };
            let mut echo = response::json(status, response::full_body(request.body.clone()));
            if let Some(content_type) = request.headers.get(header::CONTENT_TYPE) {
                echo.headers_mut().insert(header::CONTENT_TYPE, content_type.clone());
            }
            Ok(echo)
        }
    }
}

fn token_key(request: &LocalRequest, target: &Target) -> Option<TokenKey> {
    TokenKey::new(target.id().key(), body::token_spec(&request.body)?)
}

fn saved_token(node: &Node, request: &LocalRequest, target: &Target) -> Option<ApiResponse> {
    let key = token_key(request, target)?;
    let status = TokenRequestStatus {
        token: node.tokens.get(&key)?,
        expiration_timestamp: Time(Timestamp::now().checked_add(SAVED_TOKEN_LIFETIME).ok()?),
    };
    let issued = TokenRequest { spec: key.spec(), status: Some(status), ..TokenRequest::default() };
    Some(response::object(StatusCode::CREATED, &issued))
}
