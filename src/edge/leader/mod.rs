//! What only the leader does, because it writes.

mod autonomy;
mod nodes;
mod outages;
mod status;
mod synced;
mod tolerations;
mod trust;

pub use nodes::keep_node_conditions;
pub use outages::Outages;
pub use status::{MAX_LAGGING, NodeGauges, explain_lag};
pub use trust::keep_trust;

use super::hub::{Caches, Hub};
use crate::controller::writer::Writer;

pub async fn keep_edge_syncs(hub: &Hub, caches: &Caches, gauges: &NodeGauges, outages: &Outages) {
    // The times in a status come from the Nodes' conditions.
    hub.nodes().synced.synced().await;
    let term = |writer: Writer| async move {
        let autonomy = autonomy::Autonomy::new(hub, caches, &writer);
        tokio::join!(autonomy.run(), status::run(hub, caches, gauges, outages, &writer, &autonomy));
    };
    hub.operator.while_leader(term).await;
}
