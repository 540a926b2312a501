//! Opens every outgoing HTTP and hub connection, directly or through a proxy.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use http::{Request, Uri, header};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{
    client::{
        legacy::connect::{
            Connected, Connection, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::Intercept,
    },
    rt::TokioIo,
};
use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tower::{Service, ServiceExt};

use super::{
    error::{Error, root_cause},
    proxy::ProxyRules,
    tls,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// With these, a server that vanished without closing its connections is noticed within 45 s.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(30);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 3;

#[derive(Clone)]
pub struct Dialer {
    rules: Arc<ProxyRules>,
    /// An https proxy may have a certificate from the cluster's CA, as kubectl expects, or from one of the system's.
    cluster_roots: Arc<[CertificateDer<'static>]>,
}

/// Shows no field, since a proxy's URL may hold a password.
impl std::fmt::Debug for Dialer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dialer").finish_non_exhaustive()
    }
}

impl Dialer {
    pub fn direct() -> Self {
        Self { rules: ProxyRules::direct().into(), cluster_roots: Arc::default() }
    }

    /// Follows the kubeconfig's `proxy-url` if it has one, and otherwise the environment.
    pub fn for_cluster(config: &kube::Config) -> Self {
        let cluster_roots = config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect();
        Self { rules: ProxyRules::new(config.proxy_url.as_ref()).into(), cluster_roots }
    }

    /// Uses the proxy at `url` for every destination. Errors call that setting `name`.
    pub fn with_proxy(&self, name: &'static str, url: &str) -> Self {
        Self { rules: ProxyRules::fixed(name, url).into(), cluster_roots: self.cluster_roots.clone() }
    }

    /// A plain HTTP request goes to the proxy itself rather than through a tunnel, so it carries the proxy's password.
    pub fn authorized<Body>(&self, mut request: Request<Body>) -> Request<Body> {
        if request.uri().scheme_str() == Some("http")
            && let Ok(Some(proxy)) = self.rules.proxy_for(request.uri())
            && let Some(password) = proxy.basic_auth()
        {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, password.clone());
        }
        request
    }

    /// Connects to the host and port of an http or https URL. TLS with the destination is up to the caller.
    pub async fn connect(self, destination: Uri) -> Result<Socket, Error> {
        let Some(proxy) = self.rules.proxy_for(&destination)? else {
            let stream = tcp().oneshot(destination).await.map_err(|error| root_cause(&error))?;
            return Ok(Socket::new(stream.into_inner()));
        };
        self.connect_through(&proxy, destination).await.map_err(|error| {
            let (proxy, cause) = (proxy.uri().to_string(), root_cause(&*error));
            let remedy = "check the proxy, or list this destination in NO_PROXY";
            format!("the proxy {} made no connection: {cause}; {remedy}", proxy.trim_end_matches('/')).into()
        })
    }

    async fn connect_through(&self, proxy: &Intercept, destination: Uri) -> Result<Socket, Error> {
        let address = proxy.uri().clone();
        if !matches!(address.scheme_str(), Some("http" | "https")) {
            let (host, port) = (address.host().unwrap_or_default(), address.port_u16().unwrap_or(1080));
            let mut socks = SocksV5::new(format!("socks5://{host}:{port}").parse()?, tcp());
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            return Ok(Socket::new(socks.oneshot(destination).await?.into_inner()));
        }
        let mut roots = RootCertStore::empty();
        if address.scheme_str() == Some("https") {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.add_parsable_certificates(self.cluster_roots.iter().cloned());
        }
        let config = ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let to_proxy = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http().enable_http1();
        let to_proxy = to_proxy.wrap_connector(tcp());
        if destination.scheme_str() == Some("http") {
            let stream = TokioIo::new(to_proxy.oneshot(address).await?);
            return Ok(Socket { ends_at_proxy: true, ..Socket::new(stream) });
        }
        let mut tunnel = Tunnel::new(address, to_proxy);
        if let Some(password) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(password.clone());
        }
        Ok(Socket::new(TokioIo::new(tunnel.oneshot(destination).await?)))
    }
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_DEADLINE));
    tcp.set_keepalive(Some(KEEPALIVE_AFTER));
    tcp.set_keepalive_interval(Some(KEEPALIVE_EVERY));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    tcp
}

impl Service<Uri> for Dialer {
    type Response = TokioIo<Socket>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, destination: Uri) -> Self::Future {
        self.clone().connect(destination).map(|socket| socket.map(TokioIo::new)).boxed()
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Send + Sync> Stream for T {}

/// A connection, however it was made.
pub struct Socket {
    stream: Pin<Box<dyn Stream>>,
    /// Requests on it must name their whole URL.
    ends_at_proxy: bool,
}

impl Socket {
    fn new(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::pin(stream), ends_at_proxy: false }
    }
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.ends_at_proxy)
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(task, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(task, bytes)
    }

    // TLS hands over several records at once, which should leave in one packet.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        pieces: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write_vectored(task, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(task)
    }
}
