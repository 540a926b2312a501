//! Accepts connections to the local API, authenticates their requests, and enforces the limits.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::FutureExt;
use http::{HeaderMap, Request, header};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::{
    request::LocalRequest,
    response::{ApiResult, Reason, StatusError},
};
use crate::{
    daemon::accept::{Limits, Unauthenticated, accept},
    edge::{credential::Presented, node::Node},
};

const LIMITS: Limits = Limits { connections: 1024, unauthenticated: 256, grace: Duration::from_secs(1) };
/// The kubelet has a watch for each Secret and ConfigMap, all on one connection.
const MAX_STREAMS: u32 = 2048;
const MAX_HEAD_BYTES: u32 = 64 << 10;
/// The API server's own limit.
const MAX_BODY_BYTES: usize = 3 << 20;
/// The time that a connection has to authenticate, and that each request has to send its body.
const DEADLINE: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn serve(node: Arc<Node>, listeners: Vec<TcpListener>, acceptor: TlsAcceptor) {
    let serve = |stream, _, unauthenticated| serve_connection(node.clone(), acceptor.clone(), stream, unauthenticated);
    futures::future::join_all(listeners.into_iter().map(|listener| accept(listener, LIMITS, serve))).await;
}

/// A connection's place among the unauthenticated ones. `None` once a request has authenticated.
pub type Admission = Arc<Mutex<Option<Unauthenticated>>>;

async fn serve_connection(node: Arc<Node>, acceptor: TlsAcceptor, stream: TcpStream, unauthenticated: Unauthenticated) {
    while_admitted(unauthenticated, async |admission| {
        let Ok(stream) = acceptor.accept(stream).await else { return };
        let certificate = Arc::new(stream.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned());
        let serve = move |request| {
            let (node, certificate, admission) = (node.clone(), certificate.clone(), admission.clone());
            async move { handle(&node, certificate.as_deref(), &admission, request).await }
        };
        serve_http(stream, MAX_STREAMS, serve).await;
    })
    .await;
}

/// Runs `serve`, but ends it early if no request authenticates in time.
pub async fn while_admitted(unauthenticated: Unauthenticated, serve: impl AsyncFnOnce(Admission)) {
    let admission = Arc::new(Mutex::new(Some(unauthenticated)));
    let authentication_timeout = async {
        tokio::time::sleep(DEADLINE).await;
        if admission.lock().is_none() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = serve(admission.clone()) => {}
        () = authentication_timeout => {}
    }
}

pub async fn serve_http<F>(
    stream: TlsStream<TcpStream>,
    max_streams: u32,
    handle: impl Fn(Request<Incoming>) -> F + Send + 'static,
) where
    F: Future<Output = ApiResult> + Send + 'static,
{
    let respond = |result: ApiResult| Ok::<_, Infallible>(result.unwrap_or_else(StatusError::into_response));
    let service = service_fn(move |request| handle(request).map(respond));
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_BYTES as usize);
    (builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT))
        .max_concurrent_streams(max_streams)
        .max_header_list_size(MAX_HEAD_BYTES);
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}

/// Ignoring the header would run the request with more rights than the caller asked for.
pub fn refuse_impersonation(headers: &HeaderMap) -> Result<(), StatusError> {
    if headers.contains_key("impersonate-user") {
        return Err(StatusError::new(Reason::Forbidden, "the local API allows no impersonation"));
    }
    Ok(())
}

/// Empty if the request has no bearer token.
pub fn bearer_token(headers: &HeaderMap) -> &str {
    let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match authorization.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim(),
        _ => "",
    }
}

async fn handle(
    node: &Arc<Node>,
    certificate: Option<&[u8]>,
    admission: &Admission,
    request: Request<Incoming>,
) -> ApiResult {
    let (head, body) = request.into_parts();
    let presented = Presented { certificate, token: bearer_token(&head.headers) };
    let Some(caller) = node.auth.authenticate(presented).await else {
        let message = "use kubelet.kubeconfig or reader.kubeconfig from the state folder of `moorline edge`";
        return Err(StatusError::new(Reason::Unauthorized, message));
    };
    admission.lock().take();
    refuse_impersonation(&head.headers)?;
    let body = match tokio::time::timeout(DEADLINE, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(_)) => return Err(StatusError::new(Reason::RequestEntityTooLarge, "a body may have at most 3 MiB")),
        Err(_) => return Err(StatusError::bad_request("the request's body did not arrive in time")),
    };
    super::route(node, caller, &LocalRequest::new(head, body)?).await
}
