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
mod replicas;
mod session;
mod sources;
mod wants;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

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

use crate::runtime::{
    Operator,
    accept::{Limits, accept},
    conditions::Verdict,
};
pub use engine::{Caches, Engine, node_selector};
use fleet::Fleet;
use graph::Graph;
use identity::Identity;

/// The grace lets a node on a satellite link finish its handshake.
const LIMITS: Limits = Limits { connections: 16_384, strangers: 1024, grace: Duration::from_secs(3) };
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
            address: listener.local_addr().ok().map(replicas::reachable),
            work: Notify::new(),
            token_reviews: Semaphore::new(MAX_TOKEN_REVIEWS),
            meters,
        }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let admit = |stream, peer, stranger| admit::serve(self.clone(), stream, peer, stranger);
        tokio::select! {
            () = accept(listener, LIMITS, admit) => {}
            () = identity::follow(&self) => {}
        }
    }

    pub async fn report_to_leader(&self) {
        replicas::report_to_leader(self).await;
    }
}
