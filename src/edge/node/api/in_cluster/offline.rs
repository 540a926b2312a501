//! Answers a pod's request from the copy: 401 without a token of one of the node's pods, 403 if RBAC denies the read,
//! and 503 for whatever the copy cannot answer in full.
//!
//! A pod takes the resource versions that it sees here to the API server when the uplink returns. The API server
//! would accept a watch at one of the copy's high versions and never send an event. So pods see versions that count
//! from 1, which the API server refuses as too old.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use bytes::Bytes;
use http::{Method, Request};
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::{
    completeness,
    rbac::{self, Decision, Read},
};
use crate::{
    edge::{
        node::{
            Node,
            api::{
                discovery, read,
                request::{LocalRequest, Target},
                response::{self, ApiResult, Reason, StatusError},
                select::Filter,
                server::{Admission, bearer_token, refuse_impersonation},
                watch,
            },
            auth::Caller,
            tokens::TokenOwner,
        },
        object::Id,
        pod_access::subjects_of,
        resource::SERVICE_ACCOUNT,
    },
    k8s::{
        kind::{NAMESPACE, POD, group_of},
        view::MetadataOnly,
    },
    util::keyed_limit::KeyedLimit,
};

/// Beyond this, the record starts anew, which only makes some clients list again.
const MAX_REMEMBERED_LISTS: usize = 16_384;

/// A response that a pod does not read takes up the daemon's memory.
const MAX_OPEN_RESPONSES_PER_POD: usize = 128;

pub struct OfflineApi {
    /// By the pod's UID.
    open_responses: KeyedLimit<String>,
    /// The lists that each pod has made in this outage, as hashes. Any other version is not from this copy.
    lists: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

fn not_in_copy() -> StatusError {
    StatusError::new(Reason::ServiceUnavailable, "this node is offline, and its copy cannot answer that in full")
}

/// The token's expiry is waived, because the pod cannot get a new one offline.
fn authenticate(node: &Node, token: &str) -> Option<TokenOwner> {
    let owner = node.tokens.owner_of(token)?;
    let view = node.store.view();
    let pod = view.get(&Id::new(&POD, &owner.account.namespace, &owner.pod))?;
    let has_pod =
        serde_json::from_slice::<MetadataOnly>(pod.object.json()).is_ok_and(|pod| pod.metadata.uid == owner.pod_uid);
    (has_pod && view.get(&Id::of(&SERVICE_ACCOUNT, &owner.account)).is_some()).then_some(owner)
}

impl OfflineApi {
    pub fn new() -> Self {
        let open_responses = KeyedLimit::new(MAX_OPEN_RESPONSES_PER_POD);
        Self { open_responses, lists: Mutex::default(), hasher: RandomState::new() }
    }

    pub async fn forget_lists_when_online(&self, node: &Node) {
        let mut answers = node.upstream.answers.subscribe();
        while answers.changed().await.is_ok() {
            if !node.upstream.is_offline() {
                self.lists.lock().clear();
            }
        }
    }

    pub fn handle(&self, node: &Arc<Node>, admission: &Admission, request: Request<Incoming>) -> ApiResult {
        let (head, _) = request.into_parts();
        let Some(owner) = authenticate(node, bearer_token(&head.headers)) else {
            let message = "this node is offline, and accepts only the service account tokens of its own pods";
            return Err(StatusError::new(Reason::Unauthorized, message));
        };
        admission.lock().take();
        refuse_impersonation(&head.headers)?;
        let mut request = LocalRequest::new(head, Bytes::new())?;
        if request.method != Method::GET {
            return Err(StatusError::read_only());
        }
        request.query.version_offset = node.store.view().first_version() - 1;
        let Some(permit) = self.open_responses.try_acquire(owner.pod_uid.clone()) else {
            let message = format!("this pod already has {MAX_OPEN_RESPONSES_PER_POD} requests open");
            return Err(StatusError::new(Reason::TooManyRequests, message));
        };
        let response = match Target::parse(request.uri.path()) {
            Some(target) => self.read(node, &owner, &request, &target),
            // The node's schemas are not the cluster's, and are costly to build.
            None if request.uri.path().contains("openapi") => Err(not_in_copy()),
            // A client would take NotFound to mean that the cluster lacks the API.
            None => discovery::serve_from_copy(node, Caller::Reader, &request).map_err(|_| not_in_copy()),
        };
        Ok(response?.map(|body| response::holding(body, permit)))
    }

    fn read(&self, node: &Arc<Node>, owner: &TokenOwner, request: &LocalRequest, target: &Target) -> ApiResult {
        let query = &request.query;
        let resource = node.store.view().resources().get(&target.resource()).cloned();
        // The API server ignores `watch` in a request for one object.
        let is_watch = query.watch && target.name.is_none();
        // In an old form of a watch, its path starts with that word.
        let Some(resource) = resource.filter(|resource| resource.namespaced || target.namespace.is_none()) else {
            if target.plural != "watch" && target.name.is_some() {
                authorize(node, owner, target, "get", target.name.as_deref())?;
            } else if target.plural != "watch" && query.fields.is_empty() {
                authorize(node, owner, target, if is_watch { "watch" } else { "list" }, None)?;
            }
            return Err(not_in_copy());
        };
        let filter = Filter::new(&resource, target, query)?;
        let verb = if target.name.is_some() {
            "get"
        } else if is_watch {
            "watch"
        } else {
            "list"
        };
        authorize(node, owner, target, verb, filter.required_name())?;
        if target.subresource.is_some() || !completeness::is_whole(&node.store.view(), &node.name, &resource, &filter) {
            return Err(not_in_copy());
        }
        if let Some(name) = &target.name {
            return read::get(node, &resource, target, name, request);
        }

        let list =
            self.hasher.hash_one((&owner.pod_uid, target.resource(), &target.namespace, &query.labels, &query.fields));
        let resumes = is_watch && query.version()?.is_some() && query.send_initial_events != Some(true);
        let mut lists = self.lists.lock();
        if resumes && !lists.contains(&list) {
            return Err(StatusError::expired());
        }
        let response = if is_watch {
            watch::serve(node.clone(), resource, filter, request)
        } else {
            read::list(node, &resource, &filter, request)
        };
        if lists.len() >= MAX_REMEMBERED_LISTS {
            lists.clear();
        }
        lists.extend(response.is_ok().then_some(list));
        response
    }
}

fn authorize(
    node: &Node,
    owner: &TokenOwner,
    target: &Target,
    verb: &str,
    name: Option<&str>,
) -> Result<(), StatusError> {
    // The API server treats a Namespace as being in itself.
    let namespace = if target.is(&NAMESPACE) { &target.name } else { &target.namespace };
    let read = Read {
        verb,
        group: group_of(&target.group_version),
        resource: &target.plural,
        subresource: target.subresource.as_deref(),
        namespace: namespace.as_deref().unwrap_or_default(),
        name,
    };
    let rules = subjects_of(&owner.account).map(|id| node.store.view().get(&id).map(|served| served.object.read()));
    match rbac::decide(&rules, &read) {
        Decision::Allowed => Ok(()),
        Decision::Unknown => Err(not_in_copy()),
        Decision::Denied => {
            let user = format!("system:serviceaccount:{}:{}", owner.account.namespace, owner.account.name);
            let scope = match read.namespace {
                "" => "at the cluster scope".into(),
                namespace => format!("in the namespace {namespace:?}"),
            };
            let Read { resource, group, .. } = read;
            let message = format!("User {user:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}");
            Err(StatusError::new(Reason::Forbidden, message))
        }
    }
}
