//! Requests to the API server. kube builds them, and [`Cluster`](super::cluster::Cluster) sends them with a deadline.

use http::{Method, Request};
use kube::{
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams},
    core::request::Error as BuildError,
};
use serde::Serialize;

use super::{error::ApiError, key::ObjectKey, kind::Kind};

const FIELD_MANAGER: &str = "moorline";

/// One request, with the kind that it is about. The kind labels the metrics and explains a 404.
#[derive(Clone)]
pub struct ApiRequest<'a> {
    pub kind: &'a Kind,
    pub(super) http: Request<Vec<u8>>,
}

type Built<'a> = Result<ApiRequest<'a>, ApiError>;

impl<'a> ApiRequest<'a> {
    pub(super) fn build(
        kind: &'a Kind,
        namespace: Option<&str>,
        build: impl FnOnce(kube::core::Request) -> Result<Request<Vec<u8>>, BuildError>,
    ) -> Built<'a> {
        let http = build(kube::core::Request::new(kind.collection_path(namespace)));
        Ok(Self { kind, http: http.map_err(|error| ApiError::Refused(error.to_string()))? })
    }

    pub fn get(kind: &'a Kind, key: &ObjectKey) -> Built<'a> {
        Self::build(kind, key.namespace(), |api| api.get(&key.name, &GetParams::default()))
    }

    pub fn get_metadata(kind: &'a Kind, key: &ObjectKey) -> Built<'a> {
        Self::build(kind, key.namespace(), |api| api.get_metadata(&key.name, &GetParams::default()))
    }

    pub(super) fn get_path(kind: &'a Kind, path: &str) -> Built<'a> {
        Self::build(kind, None, |_| Request::get(path).body(Vec::new()).map_err(BuildError::BuildRequest))
    }

    pub fn create(kind: &'a Kind, namespace: Option<&str>, object: &impl Serialize) -> Built<'a> {
        let body = serde_json::to_vec(object)?;
        Self::build(kind, namespace, |api| api.create(&PostParams::default(), body))
    }

    pub fn create_subresource(kind: &'a Kind, key: &ObjectKey, subresource: &str, body: &impl Serialize) -> Built<'a> {
        let body = serde_json::to_vec(body)?;
        Self::build(kind, key.namespace(), |api| {
            api.create_subresource(subresource, &key.name, &PostParams::default(), body)
        })
    }

    pub fn replace(kind: &'a Kind, key: &ObjectKey, object: &impl Serialize) -> Built<'a> {
        let body = serde_json::to_vec(object)?;
        Self::build(kind, key.namespace(), |api| api.replace(&key.name, &PostParams::default(), body))
    }

    pub fn replace_status(kind: &'a Kind, key: &ObjectKey, object: &impl Serialize) -> Built<'a> {
        let body = serde_json::to_vec(object)?;
        Self::build(kind, key.namespace(), |api| {
            api.replace_subresource("status", &key.name, &PostParams::default(), body)
        })
    }

    /// A server-side apply is forced, so it takes its fields from any other manager.
    pub fn patch(kind: &'a Kind, key: &ObjectKey, patch: &Patch<impl Serialize>) -> Built<'a> {
        let params = match patch {
            Patch::Apply(_) => PatchParams::apply(FIELD_MANAGER).force(),
            _ => PatchParams::default(),
        };
        Self::build(kind, key.namespace(), |api| api.patch(&key.name, &params, patch))
    }

    pub fn patch_status(kind: &'a Kind, key: &ObjectKey, patch: &Patch<impl Serialize>) -> Built<'a> {
        Self::build(kind, key.namespace(), |api| {
            api.patch_subresource("status", &key.name, &PatchParams::default(), patch)
        })
    }

    pub fn delete(kind: &'a Kind, key: &ObjectKey, params: &DeleteParams) -> Built<'a> {
        Self::build(kind, key.namespace(), |api| api.delete(&key.name, params))
    }

    pub fn method(&self) -> &Method {
        self.http.method()
    }
}
