//! What only the leader does, because it writes.

mod edge_node;
mod edge_sync;
mod hub_ca;
mod tolerations;

pub use super::status::outages::Outages;
pub use edge_node::keep_node_conditions;
pub use edge_sync::{MAX_LAGGING, NodeGauges, explain_lag};
pub use hub_ca::keep_trust;

use super::hub::{Caches, Hub};
use crate::controller::writer::Writer;

pub async fn keep_edge_syncs(hub: &Hub, caches: &Caches, gauges: &NodeGauges, outages: &Outages) {
    // The times in a status come from the Nodes' conditions.
    hub.nodes().synced.synced().await;
    let term = |writer: Writer| async move {
        let autonomy = tolerations::Autonomy::new(hub, caches, &writer);
        tokio::join!(autonomy.run(), edge_sync::run(hub, caches, gauges, outages, &writer, &autonomy));
    };
    hub.operator.while_leader(term).await;
}
