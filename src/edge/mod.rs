//! The edge component. It keeps on each edge node a copy of the objects that the node needs to run offline.
//!
//! ```text
//! API server ──▶ hub (every replica) ══ protocol ══▶ node (`moorline edge`) ──▶ kubelet, kube-proxy, CoreDNS
//!      ▲           │ the state of each session
//!      │           ▼
//!      └──────── controllers (the leader): EdgeSync status, Node condition, pod tolerations
//! ```

mod budget;
mod certificate;
pub mod containerd;
mod controllers;
mod credential;
pub mod hub;
mod item;
pub mod node;
pub mod object;
mod origin;
mod pod_access;
pub mod protocol;
mod references;
pub mod resource;
pub mod setup;
mod site;
pub mod spec;
mod status;
mod tolerations;
pub mod tunnel;

use std::sync::Arc;

pub use controllers::edge_sync::{MAX_LAGGING, explain_lag};
use hub::{CacheState, GraphBuilder, Hub};
use status::{node_counts::NodeCountGauges, outages::Outages};
use tokio::sync::watch;

use crate::{
    daemon::health::ReadinessCheck,
    hub::HubServer,
    k8s::{cache::Scope, error::ApiError, kind, view},
    operator::Operator,
};

/// Runs the operator's side: the hub and the controllers.
pub async fn run(operator: Operator, ready: ReadinessCheck, server: Arc<HubServer>) {
    let syncs = operator.cache_factory.cache::<view::EdgeSync, _>(Scope::all(&kind::EDGE_SYNC).retaining());
    // Without the CRD the cache never syncs, but the hub must still tell nodes to keep their copies.
    syncs.synced_or_crd_missing().await;
    let hub = Arc::new(Hub::new(operator, syncs, server));
    hub.start_serving();
    let outages = Arc::<Outages>::default();
    tokio::select! {
        () = hub.report_to_leader() => {}
        () = controllers::run_edge_node(&hub, &outages) => {}
        () = run_while_edge_syncs_exist(&hub, &outages, ready) => {}
    }
}

/// Runs the parts that watch pods, Secrets and Services. A cluster with no EdgeSync does not pay for those watches.
async fn run_while_edge_syncs_exist(hub: &Arc<Hub>, outages: &Arc<Outages>, ready: ReadinessCheck) {
    let syncs = &hub.syncs;
    let (sender, mut changes) = watch::channel(());
    let _subscription = syncs.subscribe(move |_| sender.send_replace(()));
    let mut last_error = syncs.last_error();
    let mut ready = Some(ready);
    let mut mark_ready = || {
        if let Some(ready) = ready.take() {
            ready.mark_ready();
        }
    };
    let gauges = NodeCountGauges::register(&hub.operator.metrics);
    loop {
        while syncs.all().is_empty() {
            let cache_state = match *last_error.borrow_and_update() {
                // Without the CRD there can be no EdgeSync, and throttling does not invalidate the cache.
                None | Some(ApiError::CrdsMissing | ApiError::Throttled { .. }) => CacheState::Current,
                Some(_) => CacheState::Stale,
            };
            hub.graph.lock().clear(cache_state);
            if syncs.is_synced() {
                mark_ready();
            }
            tokio::select! {
                () = syncs.synced(), if !syncs.is_synced() => {}
                _ = changes.changed() => {}
                _ = last_error.changed() => {}
            }
        }
        syncs.synced().await;
        hub.server.activate();
        let builder = GraphBuilder::start(hub.clone()).await;
        let pods = builder.pods.clone();
        tokio::select! {
            () = builder.run(&mut mark_ready) => {}
            () = controllers::run_edge_sync_and_tolerations(hub, &pods, &gauges, outages) => {}
            _ = changes.wait_for(|()| syncs.all().is_empty()) => {}
        }
    }
}
