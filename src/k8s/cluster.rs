//! Sends requests to the API server, each with a deadline.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::DeserializeOwned;

use super::{
    client,
    error::{self, ApiError, LONGEST_RETRY_AFTER},
    key::ObjectKey,
    kind::Kind,
    kubeconfig::KubeconfigError,
    request::ApiRequest,
};
use crate::util::{dialer::Dialer, error::root_cause};

/// Applies to the headers of a response, and then again to each chunk of its body.
const DEADLINE: Duration = Duration::from_secs(15);
const THROTTLED_RETRIES: u32 = 10;
pub const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    pub server: Arc<str>,
    /// The operator's namespace.
    pub namespace: Arc<str>,
    /// Follows the same proxy settings as the connections to the API server.
    pub dialer: Dialer,
    retries: u32,
}

impl Cluster {
    pub fn new(config: kube::Config, namespace: &str) -> Result<Self, KubeconfigError> {
        let server: Arc<str> = config.cluster_url.to_string().trim_end_matches('/').into();
        let client = client::build(&config).map_err(|error| KubeconfigError::Unusable {
            path: format!("for {server}"),
            cause: client::explain(&*error),
        })?;
        Ok(Self { client, server, namespace: namespace.into(), dialer: Dialer::for_cluster(&config), retries: 0 })
    }

    /// Repeats a request that is answered with 429, as kubectl does. For commands, which have no queue to retry for them.
    pub fn retrying(self) -> Self {
        Self { retries: THROTTLED_RETRIES, ..self }
    }

    /// The key of an object in the operator's namespace.
    pub fn own_key(&self, name: &str) -> ObjectKey {
        ObjectKey::new(self.namespace.clone(), name)
    }

    /// Reads an object from the API server itself, bypassing every cache.
    pub async fn get<T: DeserializeOwned>(&self, kind: &Kind, key: &ObjectKey) -> Result<Option<T>, ApiError> {
        match self.call(ApiRequest::get(kind, key)?).await {
            Ok(json) => Ok(Some(serde_json::from_str(&json)?)),
            Err(ApiError::NotFound(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Reads a path that names no object, such as `/version`. `kind` only shapes the message for a 404.
    pub async fn get_path(&self, kind: &Kind, path: &str) -> Result<String, ApiError> {
        self.call(ApiRequest::get_path(kind, path)?).await
    }

    /// Sends a request and returns the response's body. In the operator, write through a `Writer`.
    pub async fn call(&self, request: ApiRequest<'_>) -> Result<String, ApiError> {
        let body = self.open(request).await?;
        self.read_to_end(body).await
    }

    /// Sends a request and returns the body of a successful response unread.
    pub async fn open(&self, request: ApiRequest<'_>) -> Result<Body, ApiError> {
        for _ in 0..self.retries {
            match self.open_once(request.clone()).await {
                Err(ApiError::Throttled { .. }) => {}
                outcome => return outcome,
            }
        }
        self.open_once(request).await
    }

    async fn open_once(&self, request: ApiRequest<'_>) -> Result<Body, ApiError> {
        let ApiRequest { kind, http } = request;
        let (head, body) = self.send(http.map(Body::from)).await?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let mut error =
            error::from_status(kind, head.status, serde_json::from_str(&self.read_to_end(body).await?).ok());
        if let ApiError::Throttled { retry_after, .. } = &mut error {
            let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            *retry_after = seconds.map_or(*retry_after, Duration::from_secs).min(LONGEST_RETRY_AFTER);
            // Waiting here makes every caller obey, whatever pauses it makes between its attempts.
            tokio::time::sleep(*retry_after).await;
        }
        Err(error)
    }

    /// Sends any request under this credential, and returns the response whatever its status is.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, ApiError> {
        self.with_deadline(self.client.send(request)).await
    }

    /// For kube's own helpers. Wrap their calls in [`Self::with_deadline`].
    pub fn kube_client(&self) -> kube::Client {
        self.client.clone()
    }

    pub async fn with_deadline<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        match tokio::time::timeout(DEADLINE, call).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(kube::Error::Api(status))) => {
                if status.code == StatusCode::TOO_MANY_REQUESTS {
                    // kube drops the Retry-After header, but the API server repeats its value in the body.
                    tokio::time::sleep(error::retry_after(status.details.as_ref())).await;
                }
                Err(ApiError::Refused(status.message))
            }
            Ok(Err(error)) => Err(self.unreachable(client::explain(&error))),
            Err(_) => Err(self.timed_out()),
        }
    }

    pub async fn next_chunk(&self, body: &mut Body) -> Result<Option<Bytes>, ApiError> {
        let frame = tokio::time::timeout(DEADLINE, body.frame()).await.map_err(|_| self.timed_out())?;
        let frame = frame.transpose().map_err(|error| self.unreachable(root_cause(&error)))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    async fn read_to_end(&self, mut body: Body) -> Result<String, ApiError> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next_chunk(&mut body).await? {
            bytes.extend_from_slice(&chunk);
        }
        String::from_utf8(bytes).map_err(|_| ApiError::InvalidResponse("it is not text".into()))
    }

    fn timed_out(&self) -> ApiError {
        self.unreachable("no answer in time".into())
    }

    pub fn unreachable(&self, cause: String) -> ApiError {
        ApiError::Unreachable { server: self.server.to_string(), cause }
    }
}

#[cfg(test)]
impl Cluster {
    /// A cluster whose API server is `respond`, which gets each request's method and JSON body.
    pub fn fake(
        respond: impl Fn(&http::Method, serde_json::Value) -> (http::StatusCode, serde_json::Value) + Send + Sync + 'static,
    ) -> Self {
        let respond = Arc::new(respond);
        let service = tower::service_fn(move |request: Request<Body>| {
            let respond = respond.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
                let (code, body) = respond(&head.method, body);
                Response::builder().status(code).body(Body::from(body.to_string().into_bytes()))
            }
        });
        Self {
            client: kube::Client::new(service, "default"),
            server: "fake".into(),
            namespace: "ours".into(),
            dialer: Dialer::direct(),
            retries: 0,
        }
    }
}
