//! The agent's metrics.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use strum::VariantArray;

use crate::daemon::metrics::{Labels, Metrics};

/// The values of the label `what`, which are released.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Repair {
    Device,
    Route,
    Neighbour,
    Fdb,
    Rules,
    Sysctl,
    File,
    Annotations,
}

#[derive(Clone)]
pub struct AgentMetrics {
    peers: Family<Labels<1>, Gauge>,
    repairs: Family<Labels<1>, Counter>,
}

impl AgentMetrics {
    pub fn new(registry: &Metrics) -> Self {
        let metrics = Self {
            peers: registry.register("agent_peers", "Other nodes, by whether they are routed", Family::default()),
            repairs: registry.register("agent_repairs", "Outside changes that the agent undid", Family::default()),
        };
        // Each series starts at 0, because Prometheus sees no increase in a series that first appears at 1.
        for repair in Repair::VARIANTS {
            metrics.count_repairs(*repair, 0);
        }
        metrics.set_peers(0, 0);
        metrics
    }

    pub fn set_peers(&self, routed: usize, skipped: usize) {
        for (state, count) in [("routed", routed), ("skipped", skipped)] {
            self.peers.get_or_create(&[("state", state)]).set(count.try_into().unwrap_or(i64::MAX));
        }
    }

    pub fn count_repairs(&self, repair: Repair, count: usize) {
        let what: &'static str = repair.into();
        self.repairs.get_or_create(&[("what", what)]).inc_by(count as u64);
        if count > 0 {
            tracing::info!(what, count, "repaired");
        }
    }
}
