//! Paths that name no objects. The API server answers them if it can, and otherwise they tell of the copy.

use std::collections::{BTreeMap, BTreeSet};

use http::{Method, StatusCode};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    APIGroup, APIGroupList, APIResource, APIResourceList, APIVersions, GroupVersionForDiscovery,
};

use super::{
    forward,
    request::Call,
    response as reply,
    response::{Answer, Refused},
};
use crate::edge::{
    node::{Node, auth::Caller, store::Note},
    resource::{Resource, TRUST_BUNDLE_VERSIONS, TRUST_BUNDLES},
};

pub async fn answer(node: &Node, caller: Caller, call: &Call) -> Answer {
    if caller == Caller::Kubelet
        && let Some(reply) = forward::stream(node, call, forward::Wait::Briefly).await
    {
        return Ok(reply);
    }
    let resources: Vec<Resource> = node.store.view().resources().values().cloned().collect();
    if resources.is_empty() {
        return Err(Refused::unavailable());
    }
    let path: Vec<&str> = call.uri.path().trim_matches('/').split('/').collect();
    let unknown = || Refused::new(StatusCode::NOT_FOUND, "NotFound", "the node's copy has nothing at this path");
    // The kubelet asks once whether the cluster has an API, and takes NotFound as the answer until it restarts.
    // Only for ClusterTrustBundles does the hub copy every version, so that one of them speaks for the others.
    let has_bundles = resources.iter().any(|resource| resource.plural == TRUST_BUNDLES);
    let not_copied = |name: &str| {
        let is_known_absent = has_bundles && TRUST_BUNDLE_VERSIONS.contains(&name);
        if caller == Caller::Kubelet && !is_known_absent { Refused::unavailable() } else { unknown() }
    };
    let ok = StatusCode::OK;
    Ok(match path.as_slice() {
        _ if call.method != Method::GET => return Err(unknown()),
        ["version"] => {
            reply::json(ok, reply::whole(node.store.note(Note::ServerVersion).ok_or_else(Refused::unavailable)?))
        }
        ["healthz" | "livez" | "readyz"] => http::Response::new(reply::whole("ok")),
        ["api"] => reply::object(ok, &APIVersions { versions: vec!["v1".into()], ..APIVersions::default() }),
        ["apis"] => reply::object(ok, &APIGroupList { groups: groups(&resources) }),
        ["apis", name] => reply::object(
            ok,
            groups(&resources).iter().find(|group| group.name == *name).ok_or_else(|| not_copied(name))?,
        ),
        ["api" | "apis", rest @ ..] => {
            let group_version = rest.join("/");
            reply::object(ok, &listed(&resources, group_version.clone()).ok_or_else(|| not_copied(&group_version))?)
        }
        _ => return Err(unknown()),
    })
}

fn groups(resources: &[Resource]) -> Vec<APIGroup> {
    let mut versions: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for (group, version) in resources.iter().filter_map(|resource| resource.group_version.split_once('/')) {
        versions.entry(group).or_default().insert(version);
    }
    let group = |(name, versions): (&str, BTreeSet<&str>)| {
        let described = |version: &str| GroupVersionForDiscovery {
            group_version: format!("{name}/{version}"),
            version: version.into(),
        };
        let versions: Vec<_> = versions.into_iter().map(described).collect();
        APIGroup { name: name.into(), preferred_version: versions.first().cloned(), versions, ..APIGroup::default() }
    };
    versions.into_iter().map(group).collect()
}

fn listed(resources: &[Resource], group_version: String) -> Option<APIResourceList> {
    let described = |resource: &Resource| APIResource {
        name: resource.plural.clone(),
        singular_name: resource.object_kind.to_lowercase(),
        kind: resource.object_kind.clone(),
        namespaced: resource.namespaced,
        short_names: Some(resource.short_names.clone()),
        verbs: ["get", "list", "watch"].map(String::from).into(),
        ..APIResource::default()
    };
    let resources: Vec<_> =
        resources.iter().filter(|resource| resource.group_version == group_version).map(described).collect();
    (!resources.is_empty()).then_some(APIResourceList { group_version, resources })
}
