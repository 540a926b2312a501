//! Builds responses, and errors in the form of a Kubernetes `Status`.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Status, StatusDetails};
use serde::Serialize;

use crate::k8s::{cluster::JSON, kind::Kind};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type ApiResponse = Response<Body>;
pub type ApiResult = Result<ApiResponse, StatusError>;

/// Lists and watches are rendered in chunks of about this size as the client reads them, which bounds their memory.
pub const CHUNK_BYTES: usize = 32 << 10;

pub fn full_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn streamed_body(chunks: impl Stream<Item = Vec<u8>> + Send + 'static) -> Body {
    BodyExt::boxed_unsync(StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk.into())))))
}

/// Ends the body early, and without an error, when `end` completes.
pub fn body_until(body: Body, end: impl Future<Output = ()> + Send + 'static) -> Body {
    BodyExt::boxed_unsync(StreamBody::new(BodyStream::new(body).take_until(end)))
}

/// Keeps `guard` until the body has ended and the connection has sent all of it.
pub fn holding(body: Body, guard: impl Send + Sync + 'static) -> Body {
    struct Held<G> {
        data: Bytes,
        _guard: Arc<G>,
    }
    impl<G> AsRef<[u8]> for Held<G> {
        fn as_ref(&self) -> &[u8] {
            &self.data
        }
    }
    let guard = Arc::new(guard);
    body.map_frame(move |frame| frame.map_data(|data| Bytes::from_owner(Held { data, _guard: guard.clone() })))
        .boxed_unsync()
}

pub fn json(status: StatusCode, body: Body) -> ApiResponse {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON));
    response
}

pub fn object(status: StatusCode, object: &impl Serialize) -> ApiResponse {
    json(status, full_body(serde_json::to_vec(object).unwrap_or_default()))
}

/// Kubernetes' own `StatusReason`s. Clients decide by these, so a variant's name is its text.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
pub enum Reason {
    BadRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    NotAcceptable,
    AlreadyExists,
    Conflict,
    Expired,
    RequestEntityTooLarge,
    TooManyRequests,
    ServiceUnavailable,
}

impl Reason {
    fn code(self) -> StatusCode {
        match self {
            Self::BadRequest => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::NotAcceptable => StatusCode::NOT_ACCEPTABLE,
            Self::AlreadyExists | Self::Conflict => StatusCode::CONFLICT,
            Self::Expired => StatusCode::GONE,
            Self::RequestEntityTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooManyRequests => StatusCode::TOO_MANY_REQUESTS,
            Self::ServiceUnavailable => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

#[derive(Debug)]
pub struct StatusError {
    reason: Reason,
    message: String,
    /// The plural of the object's kind, and the object's name.
    details: Option<(String, String)>,
    retry_after_seconds: Option<u16>,
}

impl StatusError {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), details: None, retry_after_seconds: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(Reason::BadRequest, message)
    }

    pub fn not_found(kind: &Kind, name: &str) -> Self {
        let details = Some((kind.plural.to_string(), name.into()));
        Self { details, ..Self::new(Reason::NotFound, format!("{kind} \"{name}\" not found")) }
    }

    pub fn conflict() -> Self {
        Self::new(Reason::Conflict, "the object has been modified; read it again and retry")
    }

    pub fn expired() -> Self {
        Self::new(Reason::Expired, "too old resource version; list again")
    }

    pub fn unavailable() -> Self {
        let message = "this node holds no copy of that, and cannot ask the API server; see the log of `moorline edge`";
        Self::new(Reason::ServiceUnavailable, message)
    }

    pub fn read_only() -> Self {
        Self::new(Reason::ServiceUnavailable, "this node cannot reach the API server, and its own copy is read-only")
    }

    /// Passes on a 429 that the API server gave to a request of the daemon's own. `headers` are that response's.
    pub fn throttled(headers: &HeaderMap) -> Self {
        let seconds = headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let error = Self::new(Reason::TooManyRequests, "the API server is busy; try again later");
        Self { retry_after_seconds: seconds.or(Some(1)), ..error }
    }

    pub fn into_status(self) -> Status {
        let details = |(kind, name)| StatusDetails { kind: Some(kind), name: Some(name), ..StatusDetails::default() };
        Status {
            status: Some("Failure".into()),
            code: Some(self.reason.code().as_u16().into()),
            reason: Some(<&str>::from(self.reason).into()),
            message: Some(self.message),
            details: self.details.map(details),
            ..Status::default()
        }
    }

    pub fn into_response(self) -> ApiResponse {
        let retry_after = self.retry_after_seconds.map(|seconds| (header::RETRY_AFTER, HeaderValue::from(seconds)));
        let mut response = object(self.reason.code(), &self.into_status());
        response.headers_mut().extend(retry_after);
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasons_match_those_of_kubernetes() {
        for (reason, text, code) in [
            (Reason::BadRequest, "BadRequest", 400),
            (Reason::Unauthorized, "Unauthorized", 401),
            (Reason::Forbidden, "Forbidden", 403),
            (Reason::NotFound, "NotFound", 404),
            (Reason::NotAcceptable, "NotAcceptable", 406),
            (Reason::AlreadyExists, "AlreadyExists", 409),
            (Reason::Conflict, "Conflict", 409),
            (Reason::Expired, "Expired", 410),
            (Reason::RequestEntityTooLarge, "RequestEntityTooLarge", 413),
            (Reason::TooManyRequests, "TooManyRequests", 429),
            (Reason::ServiceUnavailable, "ServiceUnavailable", 503),
        ] {
            let status = StatusError::new(reason, "").into_status();
            assert_eq!((status.reason.as_deref(), status.code), (Some(text), Some(code)));
        }
    }
}
