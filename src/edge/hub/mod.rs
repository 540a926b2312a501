//! Works out what each node needs, and streams it. It keeps nothing but caches, so any replica serves any node.
//!
//! ```text
//! watches ──▶ sources, extras ──▶ graph ──dirty keys──▶ session ──▶ node
//!                    ▲              │                      │
//!                    └── engine ◀── wants                  └──▶ fleet ──▶ the leader
//! ```

mod admit;
mod catalog;
mod engine;
mod extra;
mod fleet;
mod graph;
#[cfg(test)]
mod graph_tests;
pub mod identity;
mod session;
mod sources;
mod wants;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::metrics::{
    counter::Counter,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};
use tokio::{
    net::TcpListener,
    sync::{Notify, Semaphore, watch},
};

use crate::runtime::{Operator, conditions::Verdict, listen};
pub use engine::{Caches, Engine, node_selector};
use fleet::Fleet;
use graph::Graph;
use identity::Identity;

const MAX_CONNECTIONS: usize = 16_384;
/// Of those, how many may have yet to show who they are.
const MAX_STRANGERS: usize = 1024;
const MAX_TOKEN_REVIEWS: usize = 16;

pub type Name = Arc<str>;

pub struct Hub {
    pub operator: Operator,
    pub graph: Mutex<Graph>,
    pub fleet: Fleet,
    /// For each EdgeSync, the generation that was looked at and its `Ready` condition.
    pub verdicts: watch::Sender<BTreeMap<Name, (i64, Verdict)>>,
    pub identity: watch::Sender<Option<Arc<Identity>>>,
    /// Set by the first EdgeSync or the first caller. Until then not even the hub's own Secret is watched.
    pub needed: watch::Sender<bool>,
    /// Where other replicas reach this one.
    pub address: Option<SocketAddr>,
    /// Wakes the engine.
    work: Notify,
    strangers: Semaphore,
    token_reviews: Semaphore,
    meters: Meters,
}

struct Meters {
    sessions: Gauge,
    sent_bytes: Counter,
    refusals: Counter,
    lag: Histogram,
}

impl Hub {
    pub fn new(operator: Operator, listener: &TcpListener) -> Self {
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
            graph: Mutex::default(),
            fleet: Fleet::default(),
            verdicts: watch::Sender::default(),
            identity: watch::Sender::default(),
            needed: watch::Sender::default(),
            address: listener.local_addr().ok().map(fleet::reachable),
            work: Notify::new(),
            strangers: Semaphore::new(MAX_STRANGERS),
            token_reviews: Semaphore::new(MAX_TOKEN_REVIEWS),
            meters,
        }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        tokio::select! {
            () = listen::accept(listener, MAX_CONNECTIONS, |stream, peer| admit::serve(self.clone(), stream, peer)) => {}
            () = identity::follow(&self) => {}
        }
    }

    pub async fn report_to_leader(&self) {
        fleet::report_to_leader(self).await;
    }
}
