//! Which objects a watch or a list covers.

use std::marker::PhantomData;

use kube::api::{ListParams, WatchParams};

use crate::k8s::{
    error::ApiError,
    key::ObjectKey,
    kind::{AnyKind, Kind, POD, Untyped},
    request::ApiRequest,
};

const PAGE_SIZE: u32 = 500;
/// For each page, the API server's cache copies the index of all objects that remain. Only pods are so many that this
/// takes seconds.
const POD_PAGE_SIZE: u32 = 2500;

/// Where the API server reads a list from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Freshness {
    Latest,
    /// From the API server's watch cache. That can be several times as fast, but may lag until our watch catches up.
    Cached,
}

/// A set of objects of the resource type `K`. Caches with equal scopes share one watch.
pub struct Scope<K = Untyped> {
    pub(super) query: Query,
    resource: PhantomData<fn() -> K>,
}

impl<K> Clone for Scope<K> {
    fn clone(&self) -> Self {
        Self { query: self.query.clone(), resource: PhantomData }
    }
}

/// A [`Scope`] without its resource type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Query {
    pub kind: Kind,
    namespace: Option<String>,
    label_selector: Option<String>,
    field_selector: Option<String>,
    metadata_only: bool,
    pub optional: bool,
    pub retains: bool,
    pub first_list: Freshness,
}

impl<K> Scope<K> {
    pub fn all(kind: &impl AnyKind<Resource = K>) -> Self {
        let query = Query {
            kind: kind.kind().clone(),
            namespace: None,
            label_selector: None,
            field_selector: None,
            metadata_only: false,
            optional: false,
            retains: false,
            first_list: Freshness::Latest,
        };
        Self { query, resource: PhantomData }
    }

    pub fn one(kind: &impl AnyKind<Resource = K>, key: &ObjectKey) -> Self {
        Self::all(kind).in_namespace(key.namespace()).with_field("metadata.name", &key.name)
    }

    pub fn in_namespace(mut self, namespace: Option<&str>) -> Self {
        self.query.narrow_to_namespace(namespace);
        self
    }

    pub fn with_labels(mut self, selector: &str) -> Self {
        self.query.label_selector = Some(selector.into());
        self
    }

    pub fn with_field(mut self, field: &str, value: &str) -> Self {
        self.query.narrow_to_field(field, value);
        self
    }

    /// Makes the API server send nothing but `metadata`.
    pub fn metadata_only(mut self) -> Self {
        self.query.metadata_only = true;
        self
    }

    /// Makes a cluster that does not serve the kind count as having no such objects.
    pub fn optional(mut self) -> Self {
        self.query.optional = true;
        self
    }

    /// Keeps objects in the cache that are deleted along with their CRD, without their deletion timestamp. They stay
    /// until they are created again, or for [`super::RESTORE_GRACE`] after the CRD has returned.
    pub fn retaining(mut self) -> Self {
        self.query.retains = true;
        self
    }

    /// Later lists are always the latest, so that a cache goes back in time only if the cluster does.
    pub fn with_first_list(mut self, first_list: Freshness) -> Self {
        self.query.first_list = first_list;
        self
    }
}

impl Query {
    pub fn narrow_to_namespace(&mut self, namespace: Option<&str>) {
        if let Some(namespace) = namespace {
            self.namespace = Some(namespace.into());
        }
    }

    pub fn narrow_to_field(&mut self, field: &str, value: &str) {
        let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        self.field_selector = Some(match &self.field_selector {
            Some(others) => format!("{others},{field}={value}"),
            None => format!("{field}={value}"),
        });
    }

    /// The request for one page of a list.
    pub fn list(&self, freshness: Freshness, continue_token: Option<String>) -> Result<ApiRequest<'_>, ApiError> {
        let from_cache = freshness == Freshness::Cached && continue_token.is_none();
        let params = ListParams {
            label_selector: self.label_selector.clone(),
            field_selector: self.field_selector.clone(),
            limit: Some(if self.kind == *POD { POD_PAGE_SIZE } else { PAGE_SIZE }),
            continue_token,
            ..ListParams::default()
        };
        // The watch cache cannot serve pages, and kube leaves out `resourceVersion=0` if there is a limit.
        let params = if from_cache { ListParams { limit: None, ..params }.match_any() } else { params };
        ApiRequest::build(&self.kind, self.namespace.as_deref(), |api| {
            if self.metadata_only { api.list_metadata(&params) } else { api.list(&params) }
        })
    }

    pub fn watch(&self, resource_version: &str, timeout_seconds: u32) -> Result<ApiRequest<'_>, ApiError> {
        let params = WatchParams {
            label_selector: self.label_selector.clone(),
            field_selector: self.field_selector.clone(),
            timeout: Some(timeout_seconds),
            bookmarks: true,
            send_initial_events: false,
        };
        ApiRequest::build(&self.kind, self.namespace.as_deref(), |api| {
            if self.metadata_only {
                api.watch_metadata(&params, resource_version)
            } else {
                api.watch(&params, resource_version)
            }
        })
    }
}
