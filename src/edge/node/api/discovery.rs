//! Serves the paths that name no objects: discovery, `/version` and the health checks.
//!
//! The kubelet gets the API server's own answer if possible. Otherwise, discovery lists the kinds in the copy.

use std::collections::{BTreeMap, BTreeSet};

use http::{Method, StatusCode};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    APIGroup, APIGroupList, APIResource, APIResourceList, APIVersions, GroupVersionForDiscovery,
};

use super::{
    forward::{self, Timeout},
    openapi,
    request::LocalRequest,
    response::{self, ApiResult, Reason, StatusError},
};
use crate::edge::{
    node::{Node, auth::Caller, store::Note},
    resource::{Resource, TRUST_BUNDLE_VERSIONS, TRUST_BUNDLES},
};

pub async fn serve(node: &Node, caller: Caller, request: &LocalRequest) -> ApiResult {
    if caller == Caller::Kubelet
        && let Some(response) = forward::streamed(node, request, Timeout::Short).await
    {
        return Ok(response);
    }
    serve_from_copy(node, caller, request)
}

pub fn serve_from_copy(node: &Node, caller: Caller, request: &LocalRequest) -> ApiResult {
    let resources: Vec<Resource> = node.store.view().resources().values().cloned().collect();
    if resources.is_empty() {
        return Err(StatusError::unavailable());
    }
    if request.method != Method::GET {
        return Err(unknown_path());
    }
    let path: Vec<&str> = request.uri.path().trim_matches('/').split('/').collect();
    let ok = StatusCode::OK;
    match path.as_slice() {
        ["version"] => {
            let version = node.store.note(Note::ServerVersion).ok_or_else(StatusError::unavailable)?;
            Ok(response::json(ok, response::full_body(version)))
        }
        ["healthz" | "livez" | "readyz"] => Ok(http::Response::new(response::full_body("ok"))),
        ["openapi", "v3"] => Ok(response::object(ok, &openapi::index())),
        ["openapi", "v3", rest @ ..] => {
            Ok(response::object(ok, &openapi::document(&rest.join("/")).ok_or_else(unknown_path)?))
        }
        ["api"] => Ok(response::object(ok, &APIVersions { versions: vec!["v1".into()], ..APIVersions::default() })),
        ["apis"] => Ok(response::object(ok, &APIGroupList { groups: groups(&resources) })),
        ["apis", name] => match groups(&resources).iter().find(|group| group.name == *name) {
            Some(group) => Ok(response::object(ok, group)),
            None => Err(api_not_copied(caller, &resources, name)),
        },
        ["api" | "apis", rest @ ..] => match resource_list(&resources, rest.join("/")) {
            Some(list) => Ok(response::object(ok, &list)),
            None => Err(api_not_copied(caller, &resources, &rest.join("/"))),
        },
        _ => Err(unknown_path()),
    }
}

fn unknown_path() -> StatusError {
    StatusError::new(Reason::NotFound, "the node's copy has nothing at this path")
}

/// The kubelet asks only once whether the cluster has an API, and believes a NotFound until it restarts. So it gets
/// NotFound only if that is certain: the hub copies every version of ClusterTrustBundle that the cluster serves.
fn api_not_copied(caller: Caller, resources: &[Resource], api: &str) -> StatusError {
    let is_known_absent =
        TRUST_BUNDLE_VERSIONS.contains(&api) && resources.iter().any(|resource| resource.plural == TRUST_BUNDLES);
    if caller == Caller::Kubelet && !is_known_absent { StatusError::unavailable() } else { unknown_path() }
}

fn groups(resources: &[Resource]) -> Vec<APIGroup> {
    let mut versions: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for (group, version) in resources.iter().filter_map(|resource| resource.group_version.split_once('/')) {
        versions.entry(group).or_default().insert(version);
    }
    let group = |(name, versions): (&str, BTreeSet<&str>)| {
        let describe = |version: &str| GroupVersionForDiscovery {
            group_version: format!("{name}/{version}"),
            version: version.into(),
        };
        let versions: Vec<_> = versions.into_iter().map(describe).collect();
        APIGroup { name: name.into(), preferred_version: versions.first().cloned(), versions, ..APIGroup::default() }
    };
    versions.into_iter().map(group).collect()
}

fn resource_list(resources: &[Resource], group_version: String) -> Option<APIResourceList> {
    let describe = |resource: &Resource| APIResource {
        name: resource.plural.clone(),
        singular_name: resource.object_kind.to_lowercase(),
        kind: resource.object_kind.clone(),
        namespaced: resource.namespaced,
        short_names: Some(resource.short_names.clone()),
        // For `kubectl get all`.
        categories: ["v1/pods", "v1/services"].contains(&&*resource.name()).then(|| vec!["all".into()]),
        verbs: ["get", "list", "watch"].map(String::from).into(),
        ..APIResource::default()
    };
    let resources: Vec<_> =
        resources.iter().filter(|resource| resource.group_version == group_version).map(describe).collect();
    (!resources.is_empty()).then_some(APIResourceList { group_version, resources })
}
