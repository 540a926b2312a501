//! The metric `moorline_edge_nodes`.

use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::{
    api::NodeCounts,
    daemon::metrics::{Labels, Metrics},
};

/// Mirrors `status.nodes` of each EdgeSync.
#[derive(Clone)]
pub struct NodeCountGauges(Family<Labels<2, String>, Gauge>);

impl NodeCountGauges {
    pub fn register(metrics: &Metrics) -> Self {
        Self(metrics.register("edge_nodes", "Edge nodes, as the leader counts them", Family::default()))
    }

    pub fn clear(&self) {
        self.0.clear();
    }

    pub fn set(&self, sync: &str, counts: Option<NodeCounts>) {
        let NodeCounts { selected, connected, in_sync } = counts.unwrap_or_default();
        for (state, count) in [("selected", selected), ("connected", connected), ("in_sync", in_sync)] {
            let labels = [("edgesync", sync.into()), ("state", state.into())];
            if counts.is_some() {
                self.0.get_or_create(&labels).set(count.into());
            } else {
                self.0.remove(&labels);
            }
        }
    }
}
