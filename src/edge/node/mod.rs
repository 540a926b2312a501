//! `moorline edge`: keeps one node's copy, and serves it as a Kubernetes API.
//!
//! ```text
//! hub ──▶ uplink ─┐                 ┌─ overlay ◀── what the kubelet reports
//!                 ├─▶ store (disk) ─┴─▶ view ──▶ api ──▶ kubelet, kube-proxy, CoreDNS
//! API ──▶ direct ─┘                               │
//!  ▲      (while the hub is down)                 │ all that is not a read of the copy
//!  └───────────────── upstream ◀──────────────────┘
//! ```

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

use auth::Keyring;
use auth::credential::Credential;
use state_dir::StateFolder;
use store::Store;
use tokens::Tokens;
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

/// What the parts of the process share.
pub struct Node {
    name: String,
    folder: StateFolder,
    keyring: Arc<Keyring>,
    upstream: Upstream,
    store: Store,
    tokens: Tokens,
    /// Whether a session with the hub has brought the copy up to date, and still lasts.
    in_sync: watch::Sender<bool>,
    /// Whether the hub has said that the cluster may not have all of this node's pods back yet.
    is_restoring: AtomicBool,
    health: Health,
}

/// Returns after `stop`, once the hub has been told.
pub async fn run(
    options: Options,
    health: Health,
    metrics: Metrics,
    ready: ReadinessCheck,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let credential = Credential::load(options.kubeconfig.as_deref()).await?;
    let name = credential.node_name(options.node_name.as_deref())?;
    let folder = StateFolder::open(&options.state_dir)?;
    let store = Store::open(&folder, &name, &metrics)?;
    let listeners = options.listen.iter().map(|address| address.tcp("--listen")).collect::<Result<Vec<_>, _>>()?;
    let addresses = listeners.iter().map(|listener| listener.local_addr()).collect::<Result<Vec<_>, _>>()?;
    let keyring = Arc::new(Keyring::open(&folder, options.kubeconfig, credential, &addresses)?);
    let acceptor = keyring.acceptor(&addresses)?;
    let node = Arc::new(Node {
        upstream: Upstream::new(keyring.clone(), &options.namespace, &metrics)?,
        tokens: Tokens::load(&store),
        in_sync: watch::Sender::new(false),
        is_restoring: AtomicBool::new(false),
        name,
        folder,
        keyring,
        store,
        health,
    });
    tracing::info!("serving the local API of {} at {}", node.name, node.keyring.local_url);
    let become_ready = async {
        let _ = node.store.changes().wait_for(|()| node.store.view().is_whole()).await;
        ready.mark_ready();
    };
    // On a task of its own, since the others wait for the disk.
    let _server = AbortOnDropHandle::new(tokio::spawn(api::serve(node.clone(), listeners, acceptor)));
    let others =
        async { tokio::join!(upstream::keep_probing(&node), tokens::keep(&node), catch_up::keep(&node), become_ready) };
    tokio::select! {
        () = hub_client::keep(&node, &options.hubs, &metrics, stop) => {}
        _ = others => {}
    }
    Ok(())
}
