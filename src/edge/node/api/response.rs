//! Answers, and refusals in the form that Kubernetes' clients understand.

use std::io;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Status, StatusDetails};
use serde::Serialize;

use crate::k8s::{cluster::JSON, kind::Kind};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Reply = Response<Body>;
pub type Answer = Result<Reply, Refused>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn streamed(chunks: impl Stream<Item = Vec<u8>> + Send + 'static) -> Body {
    BodyExt::boxed_unsync(StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk.into())))))
}

pub fn json(status: StatusCode, body: Body) -> Reply {
    let mut reply = Response::new(body);
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON));
    reply
}

pub fn object(status: StatusCode, object: &impl Serialize) -> Reply {
    json(status, whole(serde_json::to_vec(object).unwrap_or_default()))
}

#[derive(Debug)]
pub struct Refused {
    code: StatusCode,
    reason: &'static str,
    message: String,
    /// The plural and the name.
    about: Option<(String, String)>,
    retry_after_seconds: Option<u16>,
}

impl Refused {
    pub fn new(code: StatusCode, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, reason, message: message.into(), about: None, retry_after_seconds: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub fn unauthorized() -> Self {
        let message = "use kubelet.kubeconfig or reader.kubeconfig from the state folder of `moorline edge`";
        Self::new(StatusCode::UNAUTHORIZED, "Unauthorized", message)
    }

    pub fn forbidden() -> Self {
        let message =
            "reader.kubeconfig may only read Services, EndpointSlices, Namespaces, ServiceCIDRs and this Node";
        Self::new(StatusCode::FORBIDDEN, "Forbidden", message)
    }

    pub fn not_found(kind: &Kind, name: &str) -> Self {
        let about = Some((kind.plural.to_string(), name.into()));
        Self { about, ..Self::new(StatusCode::NOT_FOUND, "NotFound", format!("{kind} \"{name}\" not found")) }
    }

    pub fn conflict() -> Self {
        Self::new(StatusCode::CONFLICT, "Conflict", "the object has been modified; read it again and retry")
    }

    pub fn expired() -> Self {
        Self::new(StatusCode::GONE, "Expired", "too old resource version; list again")
    }

    pub fn unavailable() -> Self {
        let message = "this node holds no copy of that, and cannot ask the API server; see the log of `moorline edge`";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    pub fn damaged(kind: &Kind, name: &str) -> Self {
        let message =
            format!("this node's file of {kind} \"{name}\" is damaged; it is fetched again when the uplink is up");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    /// Passes on a 429 that the API server gave to a call of the daemon's own, which had these headers.
    pub fn throttled(headers: &HeaderMap) -> Self {
        let seconds = headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let refusal =
            Self::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", "the API server is busy; try again later");
        Self { retry_after_seconds: seconds.or(Some(1)), ..refusal }
    }

    pub fn into_status(self) -> Status {
        let details = |(kind, name)| StatusDetails { kind: Some(kind), name: Some(name), ..StatusDetails::default() };
        Status {
            status: Some("Failure".into()),
            code: Some(self.code.as_u16().into()),
            reason: Some(self.reason.into()),
            message: Some(self.message),
            details: self.about.map(details),
            ..Status::default()
        }
    }

    pub fn into_reply(self) -> Reply {
        let retry_after = self.retry_after_seconds.map(|seconds| (header::RETRY_AFTER, HeaderValue::from(seconds)));
        let mut reply = object(self.code, &self.into_status());
        reply.headers_mut().extend(retry_after);
        reply
    }
}
