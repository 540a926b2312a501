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
//! Three tasks run beside these: [`upstream`] probes the API server, [`tokens`] fetches service-account tokens ahead of
//! an outage, and [`catch_up`] removes the overrides after one.

pub mod api;
mod auth;
mod catch_up;
mod direct_sync;
mod hub_client;
mod objects;
mod overrides;
mod state_dir;
mod store;
mod tokens;
mod upstream;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

use auth::{Authenticator, Credential};
use state_dir::StateDir;
use store::Store;
use tokens::TokenCache;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use upstream::Upstream;

use crate::{
    daemon::{
        health::{Health, ReadinessCheck},
        listen::ListenAddress,
        metrics::Metrics,
    },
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
    let store = Store::open(&state_dir, &name, &metrics)?;
    let listeners = options.listen.iter().map(|address| address.tcp("--listen")).collect::<Result<Vec<_>, _>>()?;
    let addresses = listeners.iter().map(|listener| listener.local_addr()).collect::<Result<Vec<_>, _>>()?;
    let auth = Arc::new(Authenticator::open(&state_dir, options.kubeconfig, credential, &addresses)?);
    let acceptor = auth.acceptor(&addresses)?;
    let node = Arc::new(Node {
        upstream: Upstream::new(auth.clone(), &options.namespace, &metrics)?,
        tokens: TokenCache::load(&store),
        in_sync: watch::Sender::new(false),
        is_restoring: AtomicBool::new(false),
        name,
        state_dir,
        auth,
        store,
        health,
    });
    tracing::info!(node = node.name, url = node.auth.local_url, "serving the local API");

    // The server gets its own task, because the other futures block theirs while they write to disk.
    let _server = AbortOnDropHandle::new(tokio::spawn(api::serve(node.clone(), listeners, acceptor)));
    let become_ready = async {
        let _ = node.store.changes().wait_for(|()| node.store.has_copy()).await;
        ready.mark_ready();
    };
    let background = async {
        tokio::join!(upstream::run_prober(&node), tokens::run_prefetcher(&node), catch_up::run(&node), become_ready)
    };
    tokio::select! {
        () = hub_client::run(&node, &options.hubs, &metrics, stop) => {}
        _ = background => {}
    }
    Ok(())
}
