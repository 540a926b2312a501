//! Calls to the API server, each with a deadline.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::{client::Body, core::Status};
use serde::{Serialize, de::DeserializeOwned};

use super::{client, error::ApiError, key::ObjectKey, kind, kind::Kind, kubeconfig::KubeconfigError};
use crate::util::error::root_cause;

/// For the head of an answer, and then for each piece of its body.
const DEADLINE: Duration = Duration::from_secs(15);
const THROTTLED_RETRIES: u32 = 10;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
pub const JSON: &str = "application/json";

/// One request, about `kind`.
#[derive(Clone)]
pub struct Call<'a> {
    pub kind: &'a Kind,
    pub method: Method,
    pub path: String,
    pub accept: &'static str,
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

impl<'a> Call<'a> {
    pub fn get(kind: &'a Kind, path: String) -> Self {
        Self { kind, method: Method::GET, path, accept: JSON, content_type: JSON, body: Vec::new() }
    }

    pub fn with_body(kind: &'a Kind, method: Method, path: String, body: &impl Serialize) -> Result<Self, ApiError> {
        Ok(Self { method, body: serde_json::to_vec(body)?, ..Self::get(kind, path) })
    }
}

#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    pub server: Arc<str>,
    /// The operator's namespace.
    pub namespace: Arc<str>,
    retries: u32,
}

impl Cluster {
    pub fn new(config: kube::Config, namespace: &str) -> Result<Self, KubeconfigError> {
        let server: Arc<str> = config.cluster_url.to_string().trim_end_matches('/').into();
        let client = client::build(&config).map_err(|error| KubeconfigError::Unusable {
            path: format!("for {server}"),
            cause: client::explain(&*error),
        })?;
        Ok(Self { client, server, namespace: namespace.into(), retries: 0 })
    }

    /// For a command that has no loop of its own: it repeats a request that is answered with 429, as kubectl does.
    pub fn retrying(self) -> Self {
        Self { retries: THROTTLED_RETRIES, ..self }
    }

    /// The key of an object in the operator's namespace.
    pub fn own_key(&self, name: &str) -> ObjectKey {
        ObjectKey::new(self.namespace.clone(), name)
    }

    /// Reads an object from the API server itself, past every cache.
    pub async fn get<T: DeserializeOwned>(&self, kind: &Kind, key: &ObjectKey) -> Result<Option<T>, ApiError> {
        match self.call(Call::get(kind, kind.object_path(key))).await {
            Ok(json) => Ok(Some(serde_json::from_str(&json)?)),
            Err(ApiError::NotFound(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Sends a request and returns the answer's body. In the operator, write through a `Writer`.
    pub async fn call(&self, call: Call<'_>) -> Result<String, ApiError> {
        let body = self.open(call).await?;
        self.read_to_end(body).await
    }

    /// Sends a request and returns the body of a successful answer unread.
    pub async fn open(&self, call: Call<'_>) -> Result<Body, ApiError> {
        for _ in 0..self.retries {
            match self.open_once(call.clone()).await {
                Err(ApiError::Throttled { .. }) => {}
                outcome => return outcome,
            }
        }
        self.open_once(call).await
    }

    async fn open_once(&self, call: Call<'_>) -> Result<Body, ApiError> {
        let request = Request::builder()
            .method(call.method)
            .uri(call.path)
            .header(header::ACCEPT, call.accept)
            .header(header::CONTENT_TYPE, call.content_type)
            .header(header::USER_AGENT, concat!("moorline/", env!("CARGO_PKG_VERSION")))
            .body(Body::from(call.body))
            .map_err(|error| ApiError::Refused(error.to_string()))?;
        let (head, body) = self.send(request).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let mut error = refusal(call.kind, head.status, serde_json::from_str(&self.read_to_end(body).await?).ok());
        if let ApiError::Throttled { retry_after, .. } = &mut error {
            let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            *retry_after = seconds.map_or(*retry_after, Duration::from_secs).min(LONGEST_RETRY_AFTER);
            // Waiting here makes every caller obey, whatever pauses it makes between its attempts.
            tokio::time::sleep(*retry_after).await;
        }
        Err(error)
    }

    /// Sends any request under this credential, and returns whatever answer comes.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, ApiError> {
        match tokio::time::timeout(DEADLINE, self.client.send(request)).await {
            Ok(answer) => answer.map_err(|error| self.unreachable(client::explain(&error))),
            Err(_) => Err(self.silent()),
        }
    }

    pub async fn next_piece(&self, body: &mut Body) -> Result<Option<Bytes>, ApiError> {
        let frame = tokio::time::timeout(DEADLINE, body.frame()).await.map_err(|_| self.silent())?;
        let frame = frame.transpose().map_err(|error| self.unreachable(root_cause(&error)))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    async fn read_to_end(&self, mut body: Body) -> Result<String, ApiError> {
        let mut bytes = Vec::new();
        while let Some(piece) = self.next_piece(&mut body).await? {
            bytes.extend_from_slice(&piece);
        }
        String::from_utf8(bytes).map_err(|_| ApiError::Garbled("it is not text".into()))
    }

    fn silent(&self) -> ApiError {
        self.unreachable("no answer in time".into())
    }

    pub fn unreachable(&self, cause: String) -> ApiError {
        ApiError::Unreachable { server: self.server.to_string(), cause }
    }
}

pub(super) fn refusal(kind: &Kind, code: StatusCode, status: Option<Status>) -> ApiError {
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
            Some(details) if details.kind == "namespaces" && *kind != kind::NAMESPACE => {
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
        429 => {
            let seconds = details.map_or(0, |details| details.retry_after_seconds).max(1);
            ApiError::Throttled { message, retry_after: Duration::from_secs(seconds.into()).min(LONGEST_RETRY_AFTER) }
        }
        408 | 500.. => ApiError::Unavailable(message),
        _ => ApiError::Refused(message),
    }
}
