//! `moorline tunnel`: the egress proxy beside an API server, which reaches the kubelets of edge nodes through the hub.
//!
//! ```text
//! API server ──CONNECT──▶ tunnel ──▶ hub ◀── moorline edge ──▶ the kubelet of an edge node
//!                           └──────────────────────────────▶ any other kubelet, webhook or aggregated API
//! ```

pub mod connect;
mod route;

use std::{
    fs, io,
    net::IpAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use connect::Target;
use k8s_openapi::api::core::v1::ConfigMap;
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use route::{KubeletNode, Route};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional},
    net::{UnixListener, UnixStream},
    sync::watch,
    time::timeout,
};

use super::{
    credential::Credential,
    protocol::{
        Hello, HubStream, Trust, hub_urls,
        stream::{Call, Reply, Request},
    },
};
use crate::{
    daemon::{
        health::{Health, ReadinessCheck},
        metrics::Metrics,
    },
    k8s::{
        cache::{Cache, CacheFactory, Scope},
        cluster::Cluster,
        key::ObjectKey,
        kind::{CONFIG_MAP, NODE},
    },
    settings::HubUrl,
    util::{
        dialer::{Dialer, Socket},
        error::Error,
        files::{PRIVATE, folder_of},
    },
    wellknown::hub::TRUST_CONFIG_MAP,
};

const RELOAD_INTERVAL: Duration = Duration::from_secs(10);
/// How long a connection to a kubelet waits for the first list of Nodes.
const SYNC_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a direct connection may take to a node that is probably behind NAT.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    pub socket: PathBuf,
    pub hubs: Vec<HubUrl>,
    pub kubelet_ports: Vec<u16>,
}

/// What the tunnel knows of the cluster. It is replaced when the credential is.
struct Connection {
    credential: Credential,
    nodes: Cache<KubeletNode>,
    trust: Cache<ConfigMap>,
}

struct Tunnel {
    options: Options,
    /// `None` until the kubeconfig has been read. Webhooks are served regardless.
    connection: watch::Sender<Option<Arc<Connection>>>,
    health: Health,
    streams: Gauge,
    failures: Counter,
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub async fn run(options: Options, health: Health, metrics: Metrics, ready: ReadinessCheck) -> Result<(), Error> {
    let listener = listen(&options.socket).map_err(|error| {
        format!(
            "cannot listen on {} ({error}); check the folder, or name another with --socket",
            options.socket.display()
        )
    })?;
    tracing::info!(socket = %options.socket.display(), "serving the API server's egress");
    let tunnel = Arc::new(Tunnel {
        options,
        connection: watch::Sender::default(),
        health,
        streams: metrics.register("tunnel_streams", "Open connections of the API server", Gauge::default()),
        failures: metrics.register("tunnel_failures", "Connections that could not be made", Counter::default()),
    });
    let serve = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(tunnel.clone().serve(stream))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    };
    let become_ready = async {
        let connection = tunnel.connected().await;
        tokio::join!(connection.nodes.synced(), connection.trust.synced());
        drop(connection);
        ready.mark_ready();
    };
    tokio::join!(serve, tunnel.follow_credential(&metrics), become_ready);
    Ok(())
}

/// Whoever can open the socket can reach all that the API server can, so only its owner may.
fn listen(path: &Path) -> io::Result<UnixListener> {
    if fs::symlink_metadata(path).is_ok_and(|existing| !existing.file_type().is_socket()) {
        return Err(io::Error::other("it exists and is no socket"));
    }
    if std::os::unix::net::UnixStream::connect(path).is_ok() {
        return Err(io::Error::other("another program listens there"));
    }
    fs::create_dir_all(folder_of(path))?;
    let _ = fs::remove_file(path);
    // Nobody can connect before `listen`, and by then the permissions are set.
    let socket = tokio::net::UnixSocket::new_stream()?;
    socket.bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(PRIVATE))?;
    socket.listen(1024)
}

impl Tunnel {
    async fn follow_credential(&self, metrics: &Metrics) {
        let mut problem = self.health.problem();
        loop {
            problem.set(self.reload(metrics).await.err().map(|error| format!("edge nodes cannot be reached: {error}")));
            tokio::time::sleep(RELOAD_INTERVAL).await;
        }
    }

    async fn reload(&self, metrics: &Metrics) -> Result<(), Error> {
        let credential = Credential::load(self.options.kubeconfig.as_deref()).await?;
        if self.connection.borrow().as_ref().is_some_and(|current| current.credential.is_same(&credential)) {
            return Ok(());
        }
        let cluster = Cluster::new(credential.config.clone(), &self.options.namespace)?;
        let trust_scope = Scope::one(&CONFIG_MAP, &cluster.own_key(TRUST_CONFIG_MAP));
        let is_first = self.connection.borrow().is_none();
        let factory = CacheFactory::new(
            cluster,
            self.health.clone(),
            if is_first { metrics.clone() } else { Metrics::default() },
        );
        let nodes = factory.cache_with(Scope::all(&NODE), |_, json| KubeletNode::decode(json).map(Some));
        self.connection.send_replace(Some(Arc::new(Connection {
            credential,
            nodes,
            trust: factory.cache(trust_scope),
        })));
        Ok(())
    }

    async fn connected(&self) -> Arc<Connection> {
        let mut connection = self.connection.subscribe();
        loop {
            if let Some(connection) = connection.borrow_and_update().clone() {
                return connection;
            }
            let _ = connection.changed().await;
        }
    }

    async fn serve(self: Arc<Self>, mut client: UnixStream) {
        let Ok(request) = timeout(REQUEST_TIMEOUT, connect::read_request(&mut client)).await else { return };
        let opened = match request {
            Ok(target) => self.open(&target).await,
            Err(error) => Err(error),
        };
        match opened {
            Ok(mut target) => {
                self.streams.inc();
                if client.write_all(connect::ESTABLISHED).await.is_ok() {
                    let _ = copy_bidirectional(&mut client, &mut target).await;
                }
                self.streams.dec();
            }
            Err(error) => {
                self.failures.inc();
                tracing::debug!(%error, "cannot make a connection");
                let _ = client.write_all(connect::refusal(&error.to_string()).as_bytes()).await;
            }
        }
    }

    async fn open(&self, target: &Target) -> Result<Box<dyn Stream>, Error> {
        let ports = &self.options.kubelet_ports;
        if !route::may_be_kubelet(target, ports) {
            let hint = |error| self.explain_direct_failure(target, error);
            return Ok(Box::new(dial(&target.host, target.port).await.map_err(hint)?));
        }
        let synced = async {
            let connection = self.connected().await;
            connection.nodes.synced().await;
            connection
        };
        let connection = timeout(SYNC_TIMEOUT, synced).await.map_err(|_| {
            format!("the tunnel cannot list the Nodes: {}", self.health.first_problem_or_wait().unwrap_or_default())
        })?;
        let node = connection.nodes.get(&ObjectKey::global(&*target.host));
        match route::choose(node.as_deref(), target.port) {
            Route::ByName => Ok(Box::new(dial(&target.host, target.port).await?)),
            Route::Direct(addresses) => Ok(Box::new(dial_any(addresses, target.port).await?)),
            Route::Hub(addresses) => {
                let reply = match self.call(&connection, &target.host).await {
                    Ok((stream, reply)) if reply.error.is_empty() => return Ok(Box::new(stream)),
                    Ok((_, reply)) => reply,
                    Err(error) => Reply::error(error),
                };
                // Such a node may be routable, as every node of release 0.1 had to be. But sites share addresses.
                let has_no_tunnel = reply.is_node_too_old || node.as_ref().is_some_and(|node| node.is_unserved);
                if has_no_tunnel
                    && route::are_unique(addresses, &connection.nodes.all())
                    && let Ok(Ok(stream)) = timeout(FALLBACK_TIMEOUT, dial_any(addresses, target.port)).await
                {
                    return Ok(Box::new(stream));
                }
                Err(reply.error.into())
            }
        }
    }

    async fn call(&self, connection: &Connection, node: &str) -> Result<(HubStream, Reply), Error> {
        let _ = timeout(SYNC_TIMEOUT, connection.trust.synced()).await;
        let trust = connection.trust.all().first().and_then(|config_map| Trust::from_data(config_map.data.as_ref()?));
        let trust = trust.ok_or("the tunnel cannot read the ConfigMap moorline-hub; apply config/tunnel/rbac.yaml")?;
        let request = Some(Request::Call(Call { node: node.into(), ..Call::default() }));
        let (urls, hello) = (hub_urls(&self.options.hubs, &trust), Hello { request, ..Hello::default() });
        let mut stream = connection.credential.dial_any(&urls, &trust.authorities, hello).await?;
        let reply = Reply::receive(&mut stream).await?;
        Ok((stream, reply))
    }

    /// Adds the likely mistake in the set-up, if the target is an edge node's kubelet after all.
    fn explain_direct_failure(&self, target: &Target, error: Error) -> Error {
        let Some(connection) = self.connection.borrow().clone() else { return error };
        let is_edge_kubelet = |node: &KubeletNode| node.is_edge && node.port == target.port;
        let remedy = match target.host.parse::<IpAddr>() {
            Ok(address)
                if self.options.kubelet_ports.contains(&target.port)
                    && connection
                        .nodes
                        .all()
                        .iter()
                        .any(|node| is_edge_kubelet(node) && node.addresses.contains(&address)) =>
            {
                "put Hostname first in the API server's --kubelet-preferred-address-types"
            }
            Err(_)
                if connection
                    .nodes
                    .get(&ObjectKey::global(&*target.host))
                    .is_some_and(|node| is_edge_kubelet(&node)) =>
            {
                "add that port to the tunnel's --kubelet-port"
            }
            _ => return error,
        };
        format!("{error}; to reach this edge node through the hub, {remedy}").into()
    }
}

async fn dial(host: &str, port: u16) -> Result<Socket, Error> {
    let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let connected = Dialer::direct().connect(format!("https://{address}").parse()?).await;
    Ok(connected.map_err(|error| format!("cannot connect to {address}: {error}"))?)
}

async fn dial_any(addresses: &[IpAddr], port: u16) -> Result<Socket, Error> {
    let mut outcome = Err("the Node has no address".into());
    for address in addresses {
        outcome = dial(&address.to_string(), port).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}
