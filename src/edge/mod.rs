//! Keeps on each edge node a copy of what it needs.
//!
//! ```text
//! API server ──▶ hub (every replica) ══ protocol ══▶ node (`moorline edge`) ──▶ kubelet, kube-proxy, CoreDNS
//!      ▲           │ sessions
//!      └──────── leader: status, tolerations, the hub's CA
//! ```

mod hub;
mod item;
mod leader;
pub mod node;
pub mod object;
pub mod protocol;
mod references;
pub mod resource;
mod tls;

use std::sync::Arc;

use tokio::{net::TcpListener, sync::watch};

use crate::runtime::{
    Operator,
    cache::{Cache, Scope},
    health::Gate,
    kind, view,
};
use hub::{Engine, Hub};
pub use leader::{MAX_LAGGING, explain_lag};

pub async fn run(operator: Operator, ready: Gate, listener: TcpListener) {
    let syncs = operator.watches.cache::<view::EdgeSync>(Scope::all(&kind::EDGE_SYNC));
    syncs.synced().await;
    let hub = Arc::new(Hub::new(operator, &listener));
    tokio::select! {
        () = hub.clone().serve(listener) => {}
        () = leader::keep_trust(&hub) => {}
        () = work_while_asked(&hub, syncs, ready) => {}
    }
}

/// Watches the cluster only for as long as an EdgeSync exists.
async fn work_while_asked(hub: &Arc<Hub>, syncs: Cache<view::EdgeSync>, ready: Gate) {
    let (sender, mut changes) = watch::channel(());
    let _subscription = syncs.subscribe(move |_| sender.send_replace(()));
    let (mut ready, mut trouble) = (Some(ready), syncs.trouble());
    let mut open_gate = || ready.take().into_iter().for_each(Gate::open);
    let gauges = leader::NodeGauges::register(&hub.operator.metrics);
    loop {
        while syncs.all().is_empty() {
            hub.graph.lock().clear(trouble.borrow_and_update().is_none());
            open_gate();
            tokio::select! {
                _ = changes.changed() => {}
                _ = trouble.changed() => {}
            }
        }
        hub.needed.send_replace(true);
        let engine = Engine::start(hub.clone(), syncs.clone()).await;
        let caches = engine.caches.clone();
        tokio::select! {
            () = engine.run(&mut open_gate) => {}
            () = leader::keep_edge_syncs(hub, &caches, &gauges) => {}
            () = hub.report_to_leader() => {}
            _ = changes.wait_for(|()| syncs.all().is_empty()) => {}
        }
    }
}
