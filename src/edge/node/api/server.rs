//! Connections to the local API: TLS, who is calling, and the limits.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{
    request::Call,
    response::{Answer, Refused},
};
use crate::{
    daemon::accept::{Limits, Stranger, accept},
    edge::node::{Node, auth::credential::Shown},
};

const LIMITS: Limits = Limits { connections: 1024, strangers: 256, grace: Duration::from_secs(1) };
/// The kubelet has a watch for each Secret and ConfigMap, all on one connection.
const MAX_STREAMS: u32 = 2048;
const MAX_HEAD_BYTES: u32 = 64 << 10;
/// The API server's own limit.
const MAX_BODY_BYTES: usize = 3 << 20;
/// For TLS and a first request with a good credential, and later for each body.
const DEADLINE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(120);

pub async fn serve(node: Arc<Node>, listeners: Vec<TcpListener>, acceptor: TlsAcceptor) {
    let serve = |stream, _, stranger| connection(node.clone(), acceptor.clone(), stream, stranger);
    futures::future::join_all(listeners.into_iter().map(|listener| accept(listener, LIMITS, serve))).await;
}

struct Peer {
    certificate: Option<CertificateDer<'static>>,
    /// `None` once it has shown a good credential.
    stranger: Arc<Mutex<Option<Stranger>>>,
}

async fn connection(node: Arc<Node>, acceptor: TlsAcceptor, stream: TcpStream, stranger: Stranger) {
    let stranger = Arc::new(Mutex::new(Some(stranger)));
    let serve = async {
        let Ok(stream) = acceptor.accept(stream).await else { return };
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
        let peer = Arc::new(Peer { certificate, stranger: stranger.clone() });
        let service = service_fn(move |request| {
            let (node, peer) = (node.clone(), peer.clone());
            async move { Ok::<_, Infallible>(answer(&node, &peer, request).await.unwrap_or_else(Refused::into_reply)) }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_HEAD_BYTES as usize);
        (builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE))
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES);
        let _ = builder.serve_connection(TokioIo::new(stream), service).await;
    };
    let end_a_stranger = async {
        tokio::time::sleep(DEADLINE).await;
        if stranger.lock().is_none() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = serve => {}
        () = end_a_stranger => {}
    }
}

async fn answer(node: &Arc<Node>, peer: &Peer, request: Request<Incoming>) -> Answer {
    let (head, body) = request.into_parts();
    let authorization = head.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer =
        authorization.and_then(|value| value.split_once(' ')).filter(|(how, _)| how.eq_ignore_ascii_case("bearer"));
    let shown = Shown { certificate: peer.certificate.as_deref(), token: bearer.map_or("", |(_, token)| token.trim()) };
    let caller = node.keyring.identify(shown).await.ok_or_else(Refused::unauthorized)?;
    peer.stranger.lock().take();
    // Dropping the header instead would carry the request out with more rights than were asked for.
    if head.headers.contains_key("impersonate-user") {
        return Err(Refused::new(StatusCode::FORBIDDEN, "Forbidden", "the local API allows no impersonation"));
    }
    let body = tokio::time::timeout(DEADLINE, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let body = body.map_err(|_| Refused::bad_request("the request's body did not arrive in time"))?.map_err(|_| {
        Refused::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", "a body may have at most 3 MiB")
    })?;
    super::route(node, caller, &Call::new(head, body.to_bytes())?).await
}
