//! What every loop shares.
//!
//! ```text
//! API server ──▶ Watches ──▶ Cache<View> ──subscribe──▶ index ──▶ Queue ──▶ reconcile
//!      ▲      one per scope       ▲                                             │
//!      └──────────────────────────┴── each answer is cached at once ── Writer ◀─┘
//! ```

pub mod accept;
pub mod agent_report;
pub mod cache;
pub mod claim;
pub mod client;
pub mod cluster;
pub mod conditions;
pub mod dialer;
pub mod election;
pub mod error;
pub mod events;
pub mod files;
pub mod flannel;
pub mod health;
pub mod hub;
pub mod iface;
pub mod key;
pub mod kind;
pub mod kubeconfig;
pub mod listen;
pub mod metrics;
pub mod multimap;
pub mod owner;
pub mod probes;
mod proxy;
pub mod queue;
pub mod rotation;
pub mod selector;
pub mod settings;
pub mod tls;
mod token_file;
pub mod view;
pub mod writer;

use std::sync::Arc;

use tokio::sync::watch;

/// The parts of a running operator that each third is given.
#[derive(Clone)]
pub struct Operator {
    pub cluster: cluster::Cluster,
    pub watches: cache::Watches,
    pub leadership: election::Leadership,
    pub settings: watch::Receiver<Arc<settings::Settings>>,
    pub health: health::Health,
    pub metrics: metrics::Metrics,
}
