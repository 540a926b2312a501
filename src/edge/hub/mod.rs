//! The hub computes which objects each edge node needs, and streams them to it. All of its state comes from caches,
//! so any replica can serve any node.
//!
//! ```text
//! watches ──▶ sources, extra ──▶ graph ──changed ids──▶ session ──▶ node
//!                   ▲              │                       │
//!                   │              ▼ needed objects        ▼
//!                   └──────── graph_builder             registry ──▶ replicas ──▶ the leader's controllers
//! ```
//!
//! Apart from the sessions, it carries streams: [`calls`] to kubelets, and [`reads`] for nodes that have no copy.

mod batch;
mod calls;
mod catalog;
mod connection;
mod deleted_syncs;
mod disk_space;
mod extra;
mod graph;
mod graph_builder;
mod leases;
mod needed;
mod nodes;
mod origin_state;
mod outbox;
mod rbac;
mod readiness;
pub mod reads;
mod registry;
mod replicas;
mod restore;
mod session;
mod sources;
mod token_review;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use deleted_syncs::DeletedSyncs;
pub use graph::CacheState;
use graph::Graph;
pub use graph_builder::GraphBuilder;
use nodes::NodeCaches;
pub use nodes::SyncedCondition;
pub use origin_state::OriginState;
use parking_lot::Mutex;
use prometheus_client::metrics::{
    counter::Counter,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};
use readiness::Readiness;
pub use registry::SessionRegistry;
use tokio::sync::{Notify, Semaphore, watch};

use super::budget::Budget;
use crate::{
    hub::{HubServer, Service},
    k8s::{cache::Cache, view},
    operator::Operator,
    util::keyed_limit::KeyedLimit,
};

/// Limits the large frames of all sessions together, since one large object may go to thousands of nodes at once.
const MAX_BUFFERED_FRAME_BYTES: usize = 64 << 20;

/// The name of a Node or of an EdgeSync.
pub type Name = Arc<str>;

pub struct Hub {
    pub operator: Operator,
    pub syncs: Cache<view::EdgeSync>,
    pub graph: Mutex<Graph>,
    pub sessions: SessionRegistry,
    /// The `Ready` condition of each EdgeSync, which the EdgeSync controller copies into the status.
    pub readiness: watch::Sender<BTreeMap<Name, Readiness>>,
    pub server: Arc<HubServer>,
    nodes: OnceLock<NodeCaches>,
    deleted_syncs: OnceLock<DeletedSyncs>,
    missing_since: restore::MissingSince,
    budget: Budget,
    /// One permit for each byte of the large frames that wait for slow links.
    frame_memory: Semaphore,
    wake_graph_builder: Notify,
    token_reviewer: token_review::TokenReviewer,
    waiting_callers: calls::WaitingCallers,
    leases: leases::LeaseRenewer,
    /// By node.
    open_reads: KeyedLimit<String>,
    metrics: HubMetrics,
}

struct HubMetrics {
    sessions: Gauge,
    sent_bytes: Counter,
    lag: Histogram,
}

impl Hub {
    pub fn new(operator: Operator, syncs: Cache<view::EdgeSync>, server: Arc<HubServer>) -> Self {
        let registry = &operator.metrics;
        let metrics = HubMetrics {
            sessions: registry.register("hub_sessions", "Nodes connected to this replica", Gauge::default()),
            sent_bytes: registry.register("hub_sent_bytes", "Bytes sent to nodes, before TLS", Counter::default()),
            lag: registry.register(
                "hub_lag_seconds",
                "From sending changes to a node until it has stored them",
                Histogram::new(exponential_buckets(0.004, 4.0, 8)),
            ),
        };
        Self {
            leases: leases::LeaseRenewer::new(registry),
            operator,
            syncs,
            graph: Mutex::default(),
            sessions: SessionRegistry::default(),
            readiness: watch::Sender::default(),
            server,
            nodes: OnceLock::new(),
            deleted_syncs: OnceLock::new(),
            missing_since: Default::default(),
            budget: Budget::default(),
            frame_memory: Semaphore::new(MAX_BUFFERED_FRAME_BYTES),
            wake_graph_builder: Notify::new(),
            token_reviewer: Default::default(),
            waiting_callers: Default::default(),
            open_reads: KeyedLimit::new(reads::MAX_PER_NODE),
            metrics,
        }
    }

    /// The first call starts the watch.
    pub fn nodes(&self) -> &NodeCaches {
        self.nodes.get_or_init(|| NodeCaches::watch(&self.operator.cache_factory))
    }

    /// The first call starts the watch.
    pub fn deleted_syncs(&self) -> &DeletedSyncs {
        self.deleted_syncs.get_or_init(|| DeletedSyncs::watch(&self.operator))
    }

    /// Whether the MoorlineConfig tells nodes where the hub is.
    pub fn has_url(&self) -> bool {
        !self.operator.settings.borrow().edge.hub_urls.is_empty()
    }

    pub fn start_serving(self: &Arc<Self>) {
        for service in [Service::EdgeSync, Service::EdgeStream] {
            let hub = self.clone();
            self.server.handle(service, move |connection| connection::serve(hub.clone(), connection));
        }
    }

    pub async fn report_to_leader(&self) {
        replicas::report_to_leader(self).await;
    }
}
