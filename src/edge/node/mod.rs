//! `moorline edge`: keeps on disk a copy of the objects that one node needs, and serves it as a Kubernetes API.
//!
//! ```text
//! hub ────────▶ hub_client ──┐            ┌── overrides ◀── statuses that the kubelet reports while offline
//!                            ├─▶ store ◀──┘
//! API server ─▶ direct_sync ─┘     └─▶ api ◀──▶ kubelet, kube-proxy, CoreDNS
//!     ▲     (while the hub is down)     │
//!     └─────────── upstream ◀───────────┘ every request that is not a read of the copy
//! ```
//!
//! These tasks run beside them:
//!
//! - [`upstream`] probes the API server, and [`catch_up`] removes the overrides after an outage.
//! - [`tokens`], [`rotation`] and [`images`] keep what the pods need to start during an outage.
//! - [`site`] exchanges endpoints with the node's neighbours, and [`calls`] connects the tunnel to the kubelet.
//! - [`node_report`] writes the daemon's own problems to the Node.

pub mod api;
mod auth;
mod calls;
mod catch_up;
mod direct_sync;
mod hub_client;
mod images;
mod lease_relay;
mod node_report;
mod objects;
mod overrides;
mod rotation;
pub mod site;
mod state_dir;
mod store;
mod tokens;
mod upstream;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

use auth::Authenticator;
pub use auth::LOCAL_KUBECONFIG;
use futures::future::OptionFuture;
use hub_client::HubAddress;
use lease_relay::LeaseRelay;
use node_report::NodeReport;
use overrides::Circumstances;
use serde::de::DeserializeOwned;
use state_dir::StateDir;
use store::Store;
use tokens::TokenCache;
use tokio::sync::{Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use upstream::Upstream;

use super::{containerd::Containerd, credential::Credential, object::Id, protocol::stream::MAX_STREAMS_PER_NODE};
use crate::{
    daemon::{
        health::{Health, ReadinessCheck},
        listen::ListenAddress,
        metrics::Metrics,
    },
    k8s::kind::NODE,
    settings::HubUrl,
    util::error::Error,
};

pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    pub node_name: Option<String>,
    pub hubs: Vec<HubUrl>,
    pub state_dir: PathBuf,
    pub listen: Vec<ListenAddress>,
    pub site_listen: ListenAddress,
    pub in_cluster_listen: ListenAddress,
    pub pod_logs_dir: PathBuf,
    pub rotate_certificate: bool,
    pub relay_lease: bool,
    /// containerd's socket, if images are to be pinned.
    pub pin_images: Option<PathBuf>,
}

/// The state that the daemon's tasks share.
pub struct Node {
    name: String,
    state_dir: StateDir,
    auth: Arc<Authenticator>,
    upstream: Upstream,
    store: Store,
    tokens: TokenCache,
    /// Whether a session with the hub is open and has brought the copy up to date.
    in_sync: watch::Sender<bool>,
    /// Whether the hub has said that the cluster is being restored, and may still lack some of this node's pods.
    is_restoring: AtomicBool,
    health: Health,
    hub: HubAddress,
    report: NodeReport,
    kubelet: api::KubeletActivity,
    lease_relay: LeaseRelay,
    relays_lease: bool,
    /// One permit for each stream from the tunnel.
    stream_permits: Arc<Semaphore>,
    pod_logs_dir: PathBuf,
}

impl Node {
    /// This node's Node as the local API serves it, or the default if there is no copy.
    fn served_node<T: DeserializeOwned + Default>(&self) -> T {
        self.store.view().get(&Id::new(&NODE, "", &self.name)).map(|served| served.object.read()).unwrap_or_default()
    }
}

/// Runs until `stop` is cancelled and the hub has been told that the daemon is stopping.
pub async fn run(
    options: Options,
    health: Health,
    metrics: Metrics,
    ready: ReadinessCheck,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let credential = Credential::load(options.kubeconfig.as_deref()).await?;
    let name = credential.node_name(options.node_name.as_deref())?;
    let state_dir = StateDir::open(&options.state_dir)?;
    let authority = auth::load_authority(&state_dir)?;
    let circumstances = Circumstances {
        local_ca: authority.certificate.clone(),
        in_cluster_port: Some(options.in_cluster_listen.port()).filter(|port| *port != 0),
        ..Circumstances::default()
    };
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let store = Store::open(&state_dir, &name, boot_id.trim(), circumstances, &metrics)?;
    let listeners = options.listen.iter().map(|address| address.tcp("--listen")).collect::<Result<Vec<_>, _>>()?;
    let addresses = listeners.iter().map(|listener| listener.local_addr()).collect::<Result<Vec<_>, _>>()?;
    let auth = Arc::new(Authenticator::open(&state_dir, options.kubeconfig, credential, authority, &addresses)?);
    let acceptor = auth.acceptor(&addresses)?;
    let node = Arc::new(Node {
        upstream: Upstream::new(auth.clone(), &options.namespace, &metrics)?,
        tokens: TokenCache::load(&store),
        in_sync: watch::Sender::new(false),
        is_restoring: AtomicBool::new(false),
        hub: HubAddress::load(&state_dir, options.hubs),
        report: NodeReport::default(),
        kubelet: api::KubeletActivity::default(),
        lease_relay: LeaseRelay::default(),
        relays_lease: options.relay_lease,
        stream_permits: Arc::new(Semaphore::new(MAX_STREAMS_PER_NODE)),
        pod_logs_dir: options.pod_logs_dir,
        name,
        state_dir,
        auth,
        store,
        health,
    });
    tracing::info!(node = node.name, url = node.auth.local_url, "serving the local API");

    // The servers get their own tasks, because the other futures block theirs while they write to disk.
    let _server = AbortOnDropHandle::new(tokio::spawn(api::serve(node.clone(), listeners, acceptor)));
    let _pod_server = AbortOnDropHandle::new(tokio::spawn(api::serve_pods(node.clone(), options.in_cluster_listen)));
    let (for_site, site_metrics) = (node.clone(), metrics.clone());
    let site = async move { site::run(&for_site, options.site_listen, &site_metrics).await };
    let _site = AbortOnDropHandle::new(tokio::spawn(site));
    let become_ready = async {
        let _ = node.store.changes().wait_for(|()| node.store.has_copy()).await;
        ready.mark_ready();
    };
    let save_checkpoint = async {
        stop.cancelled().await;
        node.store.save_checkpoint();
    };
    let background = async {
        tokio::join!(
            upstream::run_prober(&node),
            tokens::run_prefetcher(&node),
            catch_up::run(&node),
            node_report::run(&node),
            OptionFuture::from(options.rotate_certificate.then(|| rotation::run(&node))),
            OptionFuture::from(options.pin_images.map(|socket| images::keep_pinned(&node, Containerd::at(&socket)))),
            become_ready,
            save_checkpoint,
        )
    };
    tokio::select! {
        // The checkpoint is saved before the hub's client can return.
        biased;
        _ = background => {}
        () = hub_client::run(&node, &metrics, stop) => {}
    }
    Ok(())
}
