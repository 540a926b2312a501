//! Parses a request's path and query.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Uri, request::Parts};
use percent_encoding::percent_decode_str;

use super::response::StatusError;
use crate::{edge::object::Id, k8s::kind::Kind};

#[derive(Clone)]
pub struct LocalRequest {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub query: Query,
    pub body: Bytes,
}

impl LocalRequest {
    pub fn new(Parts { method, uri, headers, .. }: Parts, body: Bytes) -> Result<Self, StatusError> {
        Ok(Self { query: Query::parse(uri.query().unwrap_or_default())?, method, uri, headers, body })
    }

    /// Empty if the request has no such header.
    pub fn header(&self, name: HeaderName) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }
}

/// The parameters of Kubernetes' `ListOptions`, and a few others. A string is empty if its parameter is absent.
#[derive(Clone, Default)]
pub struct Query {
    pub labels: String,
    pub fields: String,
    pub resource_version: String,
    pub match_exact_version: bool,
    pub limit: usize,
    pub continue_token: String,
    pub watch: bool,
    pub allow_bookmarks: bool,
    pub send_initial_events: Option<bool>,
    pub timeout: Option<Duration>,
    pub include_object: String,
    pub dry_run: bool,
    /// How much lower the resource versions that this client sees are than the copy's own.
    pub version_offset: u64,
}

impl Query {
    fn parse(text: &str) -> Result<Self, StatusError> {
        let mut query = Self::default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            let is_true = !(value == "0" || value.eq_ignore_ascii_case("false"));
            let number =
                || value.parse::<u32>().map_err(|_| StatusError::bad_request(format!("{name} must be a number")));
            match &*name {
                "labelSelector" => query.labels = value.into(),
                "fieldSelector" => query.fields = value.into(),
                "resourceVersion" => query.resource_version = value.into(),
                "resourceVersionMatch" => query.match_exact_version = value == "Exact",
                "limit" => query.limit = number()? as usize,
                "continue" => query.continue_token = value.into(),
                "watch" => query.watch = is_true,
                "allowWatchBookmarks" => query.allow_bookmarks = is_true,
                "sendInitialEvents" => query.send_initial_events = Some(is_true),
                "timeoutSeconds" if value == "0" => query.timeout = None,
                "timeoutSeconds" => query.timeout = Some(Duration::from_secs(number()?.into())),
                "includeObject" => query.include_object = value.into(),
                "dryRun" => query.dry_run = true,
                _ => {}
            }
        }
        Ok(query)
    }

    /// `None` if the client accepts any version.
    pub fn version(&self) -> Result<Option<u64>, StatusError> {
        match self.resource_version.as_str() {
            "" | "0" => Ok(None),
            text => match text.parse::<u64>() {
                Ok(version) => Ok(Some(version.saturating_add(self.version_offset))),
                Err(_) => Err(StatusError::bad_request("resourceVersion must be a number")),
            },
        }
    }
}

/// The object or the collection that a path names.
#[derive(Debug, PartialEq)]
pub struct Target {
    pub group_version: String,
    pub plural: String,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub subresource: Option<String>,
}

impl Target {
    /// `None` for discovery and other paths that name no objects.
    pub fn parse(path: &str) -> Option<Self> {
        let parts: Vec<_> =
            path.trim_matches('/').split('/').map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
        let parts: Vec<&str> = parts.iter().map(|part| &**part).collect();
        // An encoded slash could make one resource look like another to the checks.
        if parts.iter().any(|part| part.contains('/')) {
            return None;
        }
        let (group_version, rest) = match parts.as_slice() {
            ["api", version, rest @ ..] => ((*version).to_owned(), rest),
            ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            // The excluded paths name a Namespace itself, or one of its subresources.
            ["namespaces", namespace, rest @ ..] if !matches!(rest, [] | ["status" | "finalize"]) => {
                (Some(*namespace), rest)
            }
            rest => (None, rest),
        };
        Some(Self {
            group_version,
            plural: (*rest.first()?).into(),
            namespace: namespace.map(Into::into),
            name: rest.get(1).map(|name| (*name).into()),
            subresource: (rest.len() > 2).then(|| rest[2..].join("/")),
        })
    }

    /// `<apiVersion>/<plural>`.
    pub fn resource(&self) -> String {
        format!("{}/{}", self.group_version, self.plural)
    }

    pub fn is(&self, kind: &Kind) -> bool {
        self.group_version == kind.api_version && self.plural == kind.plural
    }

    pub fn id(&self) -> Id {
        let (namespace, name) =
            (self.namespace.as_deref().unwrap_or_default(), self.name.as_deref().unwrap_or_default());
        Id::from(&*format!("{}/{namespace}/{name}", self.resource()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_read_as_the_api_server_reads_them() {
        for (path, id, subresource) in [
            ("/api/v1/namespaces/shop", "v1/namespaces//shop", None),
            ("/api/v1/namespaces/shop/status", "v1/namespaces//shop", Some("status")),
            ("/api/v1/namespaces/shop/pods/", "v1/pods/shop/", None),
            ("/api/v1/namespaces/shop/services/a/proxy/status", "v1/services/shop/a", Some("proxy/status")),
            ("/apis/node.k8s.io/v1/runtimeclasses/a%3Ab", "node.k8s.io/v1/runtimeclasses//a:b", None),
        ] {
            let target = Target::parse(path).unwrap();
            assert_eq!((target.id().as_str(), target.subresource.as_deref()), (id, subresource));
        }
        assert_eq!(Target::parse("/apis/node.k8s.io/v1"), None);
    }
}
