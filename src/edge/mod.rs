//! Keeps on each edge node a copy of what it needs.
//!
//! ```text
//! API server ──▶ hub (every replica) ══ protocol ══▶ node (`moorline edge`) ──▶ kubelet, kube-proxy, CoreDNS
//!      ▲           │ sessions
//!      └──────── leader: statuses, the Nodes' condition, tolerations, the hub's CA
//! ```

mod budget;
mod controllers;
mod hub;
mod item;
pub mod node;
pub mod object;
mod origin;
pub mod protocol;
mod references;
pub mod resource;
mod status;
mod tls;
mod tolerations;

use std::sync::Arc;

pub use controllers::{MAX_LAGGING, explain_lag};
use hub::{Engine, Hub};
use tokio::{net::TcpListener, sync::watch};

use crate::{
    daemon::health::ReadinessCheck,
    k8s::{
        cache::{Cache, Scope},
        error::ApiError,
        kind, view,
    },
    operator::Operator,
};

pub async fn run(operator: Operator, ready: ReadinessCheck, listener: TcpListener) {
    let syncs = operator.cache_factory.cache::<view::EdgeSync>(Scope::all(&kind::EDGE_SYNC).retaining());
    // With no CRD the list never comes, and nodes must still be told to keep their copies.
    syncs.synced_or_crd_missing().await;
    let hub = Arc::new(Hub::new(operator, syncs.clone(), &listener));
    let outages = controllers::Outages::default();
    tokio::select! {
        () = hub.clone().serve(listener) => {}
        () = controllers::keep_trust(&hub) => {}
        () = hub.report_to_leader() => {}
        () = controllers::keep_node_conditions(&hub, &outages) => {}
        () = work_while_asked(&hub, syncs, &outages, ready) => {}
    }
}

/// Watches the cluster only for as long as an EdgeSync exists.
async fn work_while_asked(
    hub: &Arc<Hub>,
    syncs: Cache<view::EdgeSync>,
    outages: &controllers::Outages,
    ready: ReadinessCheck,
) {
    let (sender, mut changes) = watch::channel(());
    let _subscription = syncs.subscribe(move |_| sender.send_replace(()));
    let (mut ready, mut trouble) = (Some(ready), syncs.last_error());
    let mut open_gate = || ready.take().into_iter().for_each(ReadinessCheck::mark_ready);
    let gauges = controllers::NodeGauges::register(&hub.operator.metrics);
    loop {
        while syncs.all().is_empty() {
            // With no CRD there is no EdgeSync, and a busy API server has not changed what is known.
            let is_current =
                matches!(*trouble.borrow_and_update(), None | Some(ApiError::CrdsMissing | ApiError::Throttled { .. }));
            hub.graph.lock().clear(is_current);
            if syncs.is_synced() {
                open_gate();
            }
            tokio::select! {
                () = syncs.synced(), if !syncs.is_synced() => {}
                _ = changes.changed() => {}
                _ = trouble.changed() => {}
            }
        }
        syncs.synced().await;
        hub.needed.send_replace(true);
        let engine = Engine::start(hub.clone(), syncs.clone()).await;
        let caches = engine.caches.clone();
        tokio::select! {
            () = engine.run(&mut open_gate) => {}
            () = controllers::keep_edge_syncs(hub, &caches, &gauges, outages) => {}
            _ = changes.wait_for(|()| syncs.all().is_empty()) => {}
        }
    }
}
