//! The edge's controllers, and when each runs. They run only on the leader, and are built anew for each term.

mod edge_node;
pub mod edge_sync;
mod tolerations;

use std::sync::Arc;

use edge_node::EdgeNodeReconciler;
use edge_sync::EdgeSyncReconciler;
use tolerations::TolerationsReconciler;

use super::{
    hub::Hub,
    item::Item,
    status::{history::OutOfSyncGauges, node_counts::NodeCountGauges, outages::Outages},
};
use crate::{controller, k8s::cache::Cache};

/// Starts with the first EdgeSync or the first connection to the hub, since a refused node gets the condition too.
pub async fn run_edge_node(hub: &Arc<Hub>, outages: &Arc<Outages>) {
    let help = "1 for each edge node whose MoorlineEdgeSynced is not True, as the leader sees it";
    let gauges = &hub.operator.metrics.register("edge_node_out_of_sync", help, OutOfSyncGauges::default());
    hub.server.wait_until_active().await;
    tokio::join!(hub.nodes().all.synced(), hub.nodes().conditions.synced());
    let run_term = |writer| async move {
        let edge_node = EdgeNodeReconciler::new(hub.clone(), outages.clone(), gauges.clone(), writer);
        controller::run(&edge_node, &hub.operator.metrics).await;
    };
    hub.operator.while_leader(run_term).await;
}

/// These two run together, because an EdgeSync's finalizer waits for the tolerations to be reverted.
pub async fn run_edge_sync_and_tolerations(
    hub: &Arc<Hub>,
    pods: &Cache<Item>,
    gauges: &NodeCountGauges,
    outages: &Arc<Outages>,
) {
    // The times in an EdgeSync's status come from the Nodes' conditions.
    hub.nodes().conditions.synced().await;
    let run_term = |writer: controller::writer::Writer| async move {
        let tolerations = Arc::new(TolerationsReconciler::new(hub.clone(), pods.clone(), writer.clone()));
        let edge_sync =
            EdgeSyncReconciler::new(hub.clone(), tolerations.clone(), outages.clone(), gauges.clone(), writer);
        let metrics = &hub.operator.metrics;
        tokio::join!(controller::run(&*tolerations, metrics), controller::run(&edge_sync, metrics));
    };
    hub.operator.while_leader(run_term).await;
}
