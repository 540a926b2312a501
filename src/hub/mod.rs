//! The hub's port, which the edge component and the pod network's relay share.
//!
//! This module owns the listener, the hub's CA and the TLS handshake. ALPN then says which [`Service`] a client wants.
//! It knows neither of them, so that each can run without the other.

pub mod dial;
pub mod identity;
pub mod tls;
mod trust_controller;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use identity::Identity;
use prometheus_client::metrics::counter::Counter;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{Instant, timeout_at},
};
use trust_controller::HubTrustReconciler;

use crate::{
    controller,
    daemon::{
        accept::{Limits, Unauthenticated, accept},
        listen::ListenAddress,
    },
    operator::Operator,
    settings::HubUrl,
};

/// The timeout for dialling, the TLS handshake and the client's authentication together.
pub const GREETING_DEADLINE: Duration = Duration::from_secs(10);
/// The relay takes at most half of these connections. The grace period lets a node on a satellite link finish its
/// handshake.
const LIMITS: Limits = Limits { connections: 32_768, unauthenticated: 1024, grace: Duration::from_secs(3) };
const LISTEN_RETRY: Duration = Duration::from_secs(2);

/// The hub's end of a connection.
pub type AcceptedStream = tokio_rustls::server::TlsStream<TcpStream>;
type Handler = Arc<dyn Fn(Connection) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    EdgeSync,
    EdgeStream,
    Relay,
}

impl Service {
    /// The sessions of edge nodes offer no ALPN protocol.
    fn alpn(self) -> Option<&'static [u8]> {
        match self {
            Self::EdgeSync => None,
            Self::EdgeStream => Some(b"moorline-stream/1"),
            Self::Relay => Some(b"moorline-relay/1"),
        }
    }
}

/// A connection whose TLS handshake is done.
pub struct Connection {
    pub stream: Box<AcceptedStream>,
    pub peer: SocketAddr,
    pub identity: Arc<Identity>,
    /// When the client must have authenticated.
    pub deadline: Instant,
    /// Counts the connection against the listener's limit of unauthenticated ones, until it is dropped.
    pub unauthenticated: Unauthenticated,
}

pub struct HubServer {
    operator: Operator,
    /// Only edge nodes present client certificates, and only that component may read the cluster's client CA.
    serves_edge: bool,
    pub identity: watch::Sender<Option<Arc<Identity>>>,
    /// Set by the first EdgeSync, the relay or the first connection. Until then the hub does not even watch its Secret.
    is_active: watch::Sender<bool>,
    /// Where other replicas reach this one.
    address: OnceLock<SocketAddr>,
    handlers: watch::Sender<BTreeMap<Service, Handler>>,
    pub refusals: Counter,
}

impl HubServer {
    pub fn new(operator: Operator, serves_edge: bool) -> Self {
        let help = "Connections that were turned away";
        Self {
            refusals: operator.metrics.register("hub_refusals", help, Counter::default()),
            operator,
            serves_edge,
            identity: watch::Sender::default(),
            is_active: watch::Sender::default(),
            address: OnceLock::new(),
            handlers: watch::Sender::default(),
        }
    }

    /// Has `serve` called for each connection to `service`.
    pub fn handle<F>(&self, service: Service, serve: impl Fn(Connection) -> F + Send + Sync + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |connection| serve(connection).boxed());
        self.handlers.send_modify(|handlers| _ = handlers.insert(service, handler));
    }

    pub fn activate(&self) {
        self.is_active.send_if_modified(|is_active| !std::mem::replace(is_active, true));
    }

    pub async fn wait_until_active(&self) {
        let _ = self.is_active.subscribe().wait_for(|is_active| *is_active).await;
    }

    /// Where other replicas reach this one. Empty until the hub listens.
    pub fn own_address(&self) -> String {
        self.address.get().map(ToString::to_string).unwrap_or_default()
    }

    /// The leader's address, unless this replica is the leader.
    pub fn leader_elsewhere<'a>(&self, identity: &'a Identity) -> Option<&'a HubUrl> {
        let own: Option<HubUrl> = self.own_address().parse().ok();
        identity.leader.as_ref().filter(|leader| Some(*leader) != own.as_ref())
    }

    pub async fn run(self: Arc<Self>, listener: TcpListener) {
        if let Ok(address) = listener.local_addr() {
            self.address.get_or_init(|| advertised_address(address));
        }
        let hub = &self;
        // This runs even while the hub is not active, so that a node can trust the hub before the node is selected.
        let publish_trust = |writer| async move {
            let trust = HubTrustReconciler::new(hub.clone(), writer).await;
            controller::run(&trust, &hub.operator.metrics).await;
        };
        tokio::select! {
            () = accept(listener, LIMITS, |stream, peer, permit| self.clone().serve(stream, peer, permit)) => {}
            () = identity::keep_current(hub) => {}
            () = self.operator.while_leader(publish_trust) => {}
        }
    }

    /// For an operator without the edge component, which opens no port and makes no CA until the relay needs them.
    pub async fn run_once_active(self: Arc<Self>, address: ListenAddress) {
        self.wait_until_active().await;
        let mut problem = self.operator.health.problem();
        let listener = loop {
            match address.tcp("--hub-listen") {
                Ok(listener) => break listener,
                Err(error) => problem.set(Some(error.to_string())),
            }
            tokio::time::sleep(LISTEN_RETRY).await;
        };
        problem.set(None);
        self.run(listener).await;
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, unauthenticated: Unauthenticated) {
        self.activate();
        let deadline = Instant::now() + GREETING_DEADLINE;
        let Ok(Some((stream, identity, handler))) = timeout_at(deadline, Box::pin(self.handshake(stream))).await else {
            self.refusals.inc();
            return;
        };
        handler(Connection { stream, peer, identity, deadline, unauthenticated }).await;
    }

    async fn handshake(&self, stream: TcpStream) -> Option<(Box<AcceptedStream>, Arc<Identity>, Handler)> {
        let identity = self.identity.subscribe().wait_for(Option::is_some).await.ok()?.clone()?;
        let stream = Box::new(identity.acceptor.accept(stream).await.ok()?);
        let service = match stream.get_ref().1.alpn_protocol() {
            protocol if protocol == Service::Relay.alpn() => Service::Relay,
            _ if !self.serves_edge => return None,
            protocol if protocol == Service::EdgeStream.alpn() => Service::EdgeStream,
            _ => Service::EdgeSync,
        };
        // A service registers its handler only once its caches have synced.
        let mut handlers = self.handlers.subscribe();
        let handler = handlers.wait_for(|handlers| handlers.contains_key(&service)).await.ok()?.get(&service)?.clone();
        Some((stream, identity, handler))
    }
}

/// The address at which other replicas reach a listener.
fn advertised_address(listener: SocketAddr) -> SocketAddr {
    if !listener.ip().is_unspecified() {
        return listener;
    }
    SocketAddr::new(pod_ip().unwrap_or(Ipv4Addr::LOCALHOST.into()), listener.port())
}

fn pod_ip() -> Option<IpAddr> {
    // Connecting a UDP socket sends nothing. It only picks the source address that leads into the cluster.
    let api_server = (std::env::var("KUBERNETES_SERVICE_HOST").ok()?, 443).to_socket_addrs().ok()?.next()?;
    let socket = UdpSocket::bind(if api_server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(api_server).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
