//! Failures, sorted by what to do about them.

use std::time::Duration;

use crate::util::error::place_of;

/// Decides how soon an object is tried again, and labels the metrics.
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

/// A call to the API server that failed. Each message is one sentence with the cure,
/// and none quotes the body of an answer, which may be a Secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("cannot reach the cluster at {server} ({cause}); check that it is up and that the kubeconfig names it")]
    Unreachable { server: String, cause: String },
    #[error("the cluster does not accept this credential; renew it, or name another kubeconfig with --kubeconfig")]
    Unauthorized,
    #[error("permission is missing: {0}; {remedy}", remedy = remedy_for_refusal(.0))]
    Forbidden(String),
    #[error("Moorline's CRDs are not installed; run `kubectl apply -f crds/`")]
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
    #[error("the cluster cannot answer now: {0}")]
    Unavailable(String),
    /// By the time that a caller gets this, `retry_after` has been waited out.
    #[error("the cluster is busy, and asked for a pause: {message}")]
    Throttled { message: String, retry_after: Duration },
    #[error("the cluster's answer cannot be read ({0}); check that the kubeconfig names a Kubernetes API server")]
    Garbled(String),
    #[error("this replica is no longer sure that it leads")]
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
            | Self::Garbled(_)
            | Self::NotLeader => ErrorClass::Transient,
            Self::Unauthorized
            | Self::Forbidden(_)
            | Self::CrdsMissing
            | Self::KindMissing(_)
            | Self::NamespaceMissing(_)
            | Self::Refused(_) => ErrorClass::Permanent,
        }
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Garbled(place_of(&error))
    }
}
