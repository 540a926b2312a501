//! Connections to the local API: TLS, who is calling, and the limits.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use rustls::{
    DigitallySignedStruct, DistinguishedName, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{
    reply::{Answer, Refused},
    request::Call,
};
use crate::{
    edge::{
        node::{Node, credential::Shown},
        tls,
    },
    runtime::listen,
};

const MAX_CONNECTIONS: usize = 1024;
/// The kubelet has a watch for each Secret and ConfigMap, all on one connection.
const MAX_STREAMS: u32 = 2048;
const MAX_HEAD_BYTES: u32 = 64 << 10;
/// The API server's own limit.
const MAX_BODY_BYTES: usize = 3 << 20;
/// For TLS and a first request with a good credential, and later for each body.
const DEADLINE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(120);

pub async fn serve(node: Arc<Node>, listeners: Vec<TcpListener>, acceptor: TlsAcceptor) {
    let accept = |listener| {
        listen::accept(listener, MAX_CONNECTIONS, |stream, _| connection(node.clone(), acceptor.clone(), stream))
    };
    futures::future::join_all(listeners.into_iter().map(accept)).await;
}

struct Peer {
    certificate: Option<CertificateDer<'static>>,
    is_known: Arc<AtomicBool>,
}

async fn connection(node: Arc<Node>, acceptor: TlsAcceptor, stream: TcpStream) {
    let is_known = Arc::new(AtomicBool::new(false));
    let serve = async {
        let Ok(stream) = acceptor.accept(stream).await else { return };
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
        let peer = Arc::new(Peer { certificate, is_known: is_known.clone() });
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
        if is_known.load(Ordering::Relaxed) {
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
    peer.is_known.store(true, Ordering::Relaxed);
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

/// Checks only that the caller holds its certificate's key. Each request compares the certificate with the node's.
#[derive(Debug)]
pub struct AnyCertificate;

fn algorithms() -> WebPkiSupportedAlgorithms {
    tls::provider().signature_verification_algorithms
}

impl ClientCertVerifier for AnyCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}
