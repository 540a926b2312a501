//! Errors of requests to the API server, classed by what to do about them.

use std::time::Duration;

use http::StatusCode;
use kube::core::{Status, response::StatusDetails};

use super::kind::{self, Kind};
use crate::util::error::place_of;

pub(super) const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Decides how soon a failed reconcile is retried, and labels the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// The cache was behind. The next attempt will see more.
    Conflict,
    /// A server is down or busy.
    Transient,
    /// Someone has to change something.
    Permanent,
}

impl ErrorClass {
    pub fn label(self) -> &'static str {
        match self {
            Self::Conflict => "conflict",
            Self::Transient => "transient",
            Self::Permanent => "permanent",
        }
    }
}

/// A request to the API server that failed. Each message is one sentence with the remedy. The variants hold text and
/// not their source, because a source may quote the body of a response, which may be a Secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("cannot reach the cluster at {server} ({cause}); check that it is up and that the kubeconfig names it")]
    Unreachable { server: String, cause: String },
    #[error("the cluster does not accept this credential; renew it, or name another kubeconfig with --kubeconfig")]
    Unauthorized,
    #[error("permission is missing: {0}; {remedy}", remedy = remedy_for_refusal(.0))]
    Forbidden(String),
    #[error("Moorline's CRDs are not installed; run `moorline install`, or `kubectl apply -f crds/`")]
    CrdsMissing,
    #[error("the cluster does not serve {0}; install its CRD or upgrade the cluster")]
    KindMissing(String),
    #[error("the namespace {0} does not exist; create it, or name another with --namespace")]
    NamespaceMissing(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("the cluster no longer has the changes that this watch missed")]
    Gone,
    #[error("the cluster refused the request: {0}")]
    Refused(String),
    #[error("the cluster refused the request: {0}")]
    CrdTerminating(String),
    #[error("the cluster cannot answer now: {0}")]
    Unavailable(String),
    /// By the time that a caller gets this, `retry_after` has been waited out.
    #[error("the cluster is busy, and asked for a pause: {message}")]
    Throttled { message: String, retry_after: Duration },
    #[error("the cluster's answer cannot be read ({0}); check that the kubeconfig names a Kubernetes API server")]
    InvalidResponse(String),
    #[error("this replica is no longer sure that it is the leader")]
    NotLeader,
}

/// Only Moorline's own accounts get their rights from its manifests.
fn remedy_for_refusal(refusal: &str) -> &'static str {
    let user = refusal.split('"').nth(1).unwrap_or_default();
    let is_our_account = user.ends_with(":moorline-operator") || user.ends_with(":moorline-agent");
    if is_our_account || user.starts_with("system:node:") {
        "restore Moorline's roles with `kubectl apply -k config/rbac`, or through Helm or OLM if they installed it"
    } else {
        "ask an administrator for it, or see one namespace's DnsBindings with `moorline status --tenant NAMESPACE`"
    }
}

impl ApiError {
    pub fn class(&self) -> ErrorClass {
        match self {
            Self::Conflict(_) | Self::NotFound(_) | Self::Gone => ErrorClass::Conflict,
            Self::Unreachable { .. }
            | Self::Unavailable(_)
            | Self::Throttled { .. }
            | Self::InvalidResponse(_)
            | Self::NotLeader => ErrorClass::Transient,
            Self::Unauthorized
            | Self::Forbidden(_)
            | Self::CrdsMissing
            | Self::KindMissing(_)
            | Self::NamespaceMissing(_)
            | Self::CrdTerminating(_)
            | Self::Refused(_) => ErrorClass::Permanent,
        }
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::InvalidResponse(place_of(&error))
    }
}

/// Turns an error response into a typed error. This is the only place that reads the API server's wording.
pub(super) fn from_status(kind: &Kind, code: StatusCode, status: Option<Status>) -> ApiError {
    let (message, details) = match status {
        Some(status) if !status.message.is_empty() => (status.message, status.details),
        _ => (code.to_string(), None),
    };
    match code.as_u16() {
        401 => ApiError::Unauthorized,
        403 if message.contains(" cannot ") && message.contains("User \"") => {
            ApiError::Forbidden(message.split_once("is forbidden: ").map_or(&*message, |(_, cause)| cause).into())
        }
        404 => match details.filter(|details| !details.name.is_empty()) {
            Some(details) if details.kind == "namespaces" && *kind != *kind::NAMESPACE => {
                ApiError::NamespaceMissing(details.name)
            }
            Some(_) => ApiError::NotFound(message),
            None if kind.group() == kind::GROUP => ApiError::CrdsMissing,
            None => ApiError::KindMissing(kind.to_string()),
        },
        409 => ApiError::Conflict(message),
        410 => ApiError::Gone,
        // A patch carries the UID so that it misses an object that was made again under the same name.
        422 if details.iter().flat_map(|details| &details.causes).any(|cause| cause.field == "metadata.uid") => {
            ApiError::Conflict(message)
        }
        // The server's history is behind ours, as after a restore of etcd.
        504 if message.contains("Too large resource version") => ApiError::Gone,
        429 => ApiError::Throttled { message, retry_after: retry_after(details.as_ref()) },
        408 | 500.. => ApiError::Unavailable(message),
        _ if message.contains("custom resource definition is terminating") => ApiError::CrdTerminating(message),
        _ => ApiError::Refused(message),
    }
}

/// How long the body of a 429 asks its caller to wait.
pub(super) fn retry_after(details: Option<&StatusDetails>) -> Duration {
    let seconds = details.map_or(0, |details| details.retry_after_seconds).max(1);
    Duration::from_secs(seconds.into()).min(LONGEST_RETRY_AFTER)
}
