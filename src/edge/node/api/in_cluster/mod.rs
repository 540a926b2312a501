//! Serves the pods that call the Service `kubernetes`, while an EdgeSync has `inClusterAPI`.
//!
//! While the API server answers, a pod's connection is passed on unread. The pod's TLS then ends at the API server, so
//! the node's credential plays no part, and a pod that knows only the cluster's CA keeps working. Otherwise the daemon
//! ends the TLS itself, and [`offline`] answers from the copy. Each change between the two closes the connections.

mod completeness;
mod offline;
mod rbac;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::Service;
use offline::OfflineApi;
use rustls::server::{Acceptor, WebPkiClientVerifier};
use tokio::{io::copy_bidirectional, net::TcpStream, time::timeout};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::server::{serve_http, while_admitted};
use crate::{
    api::reasons::edge::EdgeProblemReason::InClusterAPIUnavailable,
    daemon::{
        accept::{Limits, Unauthenticated, accept},
        listen::ListenAddress,
    },
    edge::{
        node::{Node, calls::is_local},
        object::Id,
        pod_access::COVERAGE,
    },
    k8s::{kind::SERVICE, view},
    util::{
        error::Error,
        keyed_limit::{KeyedLimit, Permit},
    },
};

const LIMITS: Limits = Limits { connections: 2048, unauthenticated: 256, grace: Duration::from_secs(1) };
/// The pods on the host network share one address.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 256;
/// client-go opens another connection when it needs more.
const MAX_STREAMS: u32 = 100;
/// Well below the 10 s that client-go allows for a TLS handshake.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const LISTEN_RETRY: Duration = Duration::from_secs(5);
const SERVICE_NAMES: [&str; 3] = ["kubernetes", "kubernetes.default", "kubernetes.default.svc"];

struct PodServer {
    node: Arc<Node>,
    offline: OfflineApi,
    connections: KeyedLimit<IpAddr>,
}

pub async fn serve_pods(node: Arc<Node>, address: ListenAddress) {
    let is_enabled = |(): &()| node.store.view().within(&COVERAGE, None).next().is_some();
    let mut changes = node.store.changes();
    loop {
        let _ = changes.wait_for(is_enabled).await;
        let listener = address.tcp("--in-cluster-listen");
        let port = listener.as_ref().ok().and_then(|listener| listener.local_addr().ok()).map(|local| local.port());
        node.store.edit_circumstances(|circumstances| circumstances.in_cluster_port = port);
        let problem =
            listener.as_ref().err().map(|error| format!("Pods cannot use the in-cluster API offline: {error}."));
        node.report.set_problem(InClusterAPIUnavailable, problem);
        let connections = KeyedLimit::new(MAX_CONNECTIONS_PER_ADDRESS);
        let server = Arc::new(PodServer { node: node.clone(), offline: OfflineApi::new(), connections });
        let serve = async {
            let Ok(listener) = listener else { return tokio::time::sleep(LISTEN_RETRY).await };
            let serve = |stream, peer, unauthenticated| server.clone().serve(stream, peer, unauthenticated);
            tokio::join!(accept(listener, LIMITS, serve), server.offline.forget_lists_when_online(&node));
        };
        tokio::select! {
            () = serve => {}
            _ = changes.wait_for(|changed| !is_enabled(changed)) => node.report.set_problem(InClusterAPIUnavailable, None),
        }
    }
}

impl PodServer {
    /// `None` for another machine, which must not get to the API server by way of this node's uplink.
    fn admit(&self, address: IpAddr) -> Option<Permit<IpAddr>> {
        let is_own = self.node.served_node::<view::Node>().pod_cidrs.iter().any(|subnet| subnet.contains(&address))
            || is_local(address)
            || self.node.store.pod_states().values().any(|pod| pod.addresses.contains(&address));
        self.connections.try_acquire(address).filter(|_| is_own)
    }

    async fn serve(self: Arc<Self>, mut stream: TcpStream, peer: SocketAddr, unauthenticated: Unauthenticated) {
        let Some(_permit) = self.admit(peer.ip()) else { return };
        let (node, mut answers) = (&self.node, self.node.upstream.answers.subscribe());
        if !node.upstream.is_offline() {
            let cluster = node.upstream.cluster();
            let dial = async { cluster.dialer.clone().connect(cluster.server.parse()?).await };
            if let Ok(Ok(mut api_server)) = timeout(DIAL_TIMEOUT, dial).await {
                drop(unauthenticated);
                tokio::select! {
                    _ = copy_bidirectional(&mut stream, &mut api_server) => {}
                    _ = answers.wait_for(|answers| *answers == Some(false)) => {}
                }
                return;
            }
            node.upstream.request_probe();
        }
        let is_back = async { while answers.changed().await.is_ok() && *answers.borrow() != Some(true) {} };
        let server = self.clone();
        let serve = while_admitted(unauthenticated, async move |admission| {
            let Ok(stream) = server.handshake(stream).await else { return };
            let handle = move |request| std::future::ready(server.offline.handle(&server.node, &admission, request));
            serve_http(stream, MAX_STREAMS, handle).await;
        });
        tokio::select! {
            () = serve => {}
            () = is_back => {}
        }
    }

    /// Issues a certificate for each connection, because only the pod knows the cluster's domain.
    async fn handshake(&self, stream: TcpStream) -> Result<TlsStream<TcpStream>, Error> {
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let mut names = Vec::from(SERVICE_NAMES.map(String::from));
        let asked_for = start.client_hello().server_name().map(String::from);
        names.extend(asked_for.filter(|name| name.starts_with("kubernetes.default.svc.")));
        let service = self.node.store.view().get(&Id::new(&SERVICE, "default", "kubernetes")).cloned();
        names
            .extend(service.and_then(|service| service.object.read::<Service>().spec?.cluster_ips).unwrap_or_default());
        let mut config = self.node.auth.authority.server(names, WebPkiClientVerifier::no_client_auth())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(start.into_stream(Arc::new(config)).await?)
    }
}
