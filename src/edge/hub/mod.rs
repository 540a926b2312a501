//! Works out what each node needs, and streams it. It keeps nothing but caches, so any replica serves any node.
//!
//! ```text
//! watches ──▶ sources, extras ──▶ graph ──dirty keys──▶ session ──▶ node
//!                    ▲              │                      │
//!                    └── engine ◀── wants                  └──▶ fleet ──▶ the leader
//! ```

mod batch;
mod catalog;
mod connection;
mod deleted_syncs;
mod extra;
mod graph;
mod graph_builder;
pub mod identity;
mod needed;
mod nodes;
mod origin_state;
mod outbox;
mod registry;
mod replicas;
mod restore;
mod session;
mod sources;
mod token_review;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use deleted_syncs::DeletedSyncs;
use graph::Graph;
pub use graph_builder::{Caches, Engine, is_same_order, may_change_selection, node_selector};
use identity::Identity;
use nodes::Nodes;
pub use nodes::Synced;
pub use origin_state::Fate;
use parking_lot::Mutex;
use prometheus_client::metrics::{
    counter::Counter,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};
use registry::Fleet;
use tokio::{
    net::TcpListener,
    sync::{Notify, Semaphore, watch},
};

use super::budget::Budget;
use crate::{
    controller::conditions::ConditionUpdate,
    daemon::accept::{Limits, accept},
    k8s::{cache::Cache, view},
    operator::Operator,
};

/// The grace lets a node on a satellite link finish its handshake.
const LIMITS: Limits = Limits { connections: 16_384, strangers: 1024, grace: Duration::from_secs(3) };
/// For all sessions together. One large object may go to thousands of nodes at once.
const MAX_FRAME_BYTES: usize = 64 << 20;

pub type Name = Arc<str>;

pub struct Hub {
    pub operator: Operator,
    pub syncs: Cache<view::EdgeSync>,
    nodes: OnceLock<Nodes>,
    deleted: OnceLock<DeletedSyncs>,
    missing_since: restore::MissingSince,
    budget: Budget,
    /// One permit for each byte of the large frames that wait for slow links.
    frame_bytes: Semaphore,
    pub graph: Mutex<Graph>,
    pub fleet: Fleet,
    /// For each EdgeSync, the generation that was looked at and its `Ready` condition.
    pub verdicts: watch::Sender<BTreeMap<Name, (i64, ConditionUpdate)>>,
    pub identity: watch::Sender<Option<Arc<Identity>>>,
    /// Set by the first EdgeSync or the first caller. Until then not even the hub's own Secret is watched.
    pub needed: watch::Sender<bool>,
    /// Where other replicas reach this one.
    pub address: Option<SocketAddr>,
    /// Wakes the engine.
    work: Notify,
    token_reviews: token_review::TokenReviews,
    meters: Meters,
}

struct Meters {
    sessions: Gauge,
    sent_bytes: Counter,
    refusals: Counter,
    lag: Histogram,
}

impl Hub {
    pub fn new(operator: Operator, syncs: Cache<view::EdgeSync>, listener: &TcpListener) -> Self {
        let metrics = &operator.metrics;
        let meters = Meters {
            sessions: metrics.register("hub_sessions", "Nodes connected to this replica", Gauge::default()),
            sent_bytes: metrics.register("hub_sent_bytes", "Bytes sent to nodes, before TLS", Counter::default()),
            refusals: metrics.register("hub_refusals", "Connections that were turned away", Counter::default()),
            lag: metrics.register(
                "hub_lag_seconds",
                "From sending changes to a node until it has stored them",
                Histogram::new(exponential_buckets(0.004, 4.0, 8)),
            ),
        };
        Self {
            operator,
            syncs,
            nodes: OnceLock::new(),
            deleted: OnceLock::new(),
            missing_since: Default::default(),
            budget: Budget::default(),
            frame_bytes: Semaphore::new(MAX_FRAME_BYTES),
            graph: Mutex::default(),
            fleet: Fleet::default(),
            verdicts: watch::Sender::default(),
            identity: watch::Sender::default(),
            needed: watch::Sender::default(),
            address: listener.local_addr().ok().map(replicas::reachable),
            work: Notify::new(),
            token_reviews: Default::default(),
            meters,
        }
    }

    /// The first call starts the watch.
    pub fn nodes(&self) -> &Nodes {
        self.nodes.get_or_init(|| Nodes::watch(&self.operator.cache_factory))
    }

    /// The first call starts the watch.
    pub fn deleted(&self) -> &DeletedSyncs {
        self.deleted.get_or_init(|| DeletedSyncs::watch(&self.operator))
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let admit = |stream, peer, stranger| connection::serve(self.clone(), stream, peer, stranger);
        tokio::select! {
            () = accept(listener, LIMITS, admit) => {}
            () = identity::follow(&self) => {}
        }
    }

    pub async fn report_to_leader(&self) {
        replicas::report_to_leader(self).await;
    }
}
