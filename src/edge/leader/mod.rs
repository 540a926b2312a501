//! What only the leader does, because it writes.

mod autonomy;
mod status;
mod tolerations;
mod trust;

pub use status::{MAX_LAGGING, NodeGauges, explain_lag};
pub use trust::keep_trust;

use super::hub::{Caches, Hub};
use crate::runtime::writer::Writer;

pub async fn keep_edge_syncs(hub: &Hub, caches: &Caches, gauges: &NodeGauges) {
    let term = |writer: Writer| async move {
        let autonomy = autonomy::Autonomy::new(hub, caches, &writer);
        tokio::join!(autonomy.run(), status::run(hub, caches, gauges, &writer, &autonomy));
    };
    hub.operator.leadership.each_term(term).await;
}
