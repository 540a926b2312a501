//! Serves `/metrics`, `/healthz` and `/readyz`.

use std::{convert::Infallible, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use super::{
    accept::{Limits, accept},
    health::Health,
    metrics::Metrics,
};

/// No client authenticates. There is no grace, because the kubelet gives a probe only one second.
const LIMITS: Limits = Limits { connections: usize::MAX, unauthenticated: 256, grace: Duration::ZERO };
const MAX_REQUEST_BYTES: usize = 16 * 1024;
const REQUEST_DEADLINE: Duration = Duration::from_secs(5);
const CONNECTION_DEADLINE: Duration = Duration::from_secs(30);
const TEXT: &str = "text/plain; charset=utf-8";
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: TcpListener, health: Health, metrics: Metrics) {
    accept(listener, LIMITS, |stream, _, unauthenticated| {
        let (health, metrics) = (health.clone(), metrics.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &health, &metrics)))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_DEADLINE)
            .max_buf_size(MAX_REQUEST_BYTES)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        async move {
            let _unauthenticated = unauthenticated;
            let _ = tokio::time::timeout(CONNECTION_DEADLINE, connection).await;
        }
    })
    .await;
}

fn answer(path: &str, health: &Health, metrics: &Metrics) -> Response<String> {
    let (status, content_type, body) = match path {
        "/metrics" => (StatusCode::OK, OPENMETRICS, metrics.encode()),
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/readyz" => match health.readiness() {
            Ok(()) => (StatusCode::OK, TEXT, "ok\n".into()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, why),
        },
        _ => (StatusCode::NOT_FOUND, TEXT, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
