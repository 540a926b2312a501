//! The agent's metrics.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use crate::daemon::metrics::{Labels, Metrics};

const REPAIRS: [&str; 8] = ["device", "route", "neighbour", "fdb", "rules", "sysctl", "file", "annotations"];

#[derive(Clone)]
pub struct Meters {
    peers: Family<Labels<1>, Gauge>,
    repairs: Family<Labels<1>, Counter>,
}

impl Meters {
    pub fn new(metrics: &Metrics) -> Self {
        let meters = Self {
            peers: metrics.register("agent_peers", "Other nodes, by whether they are routed", Family::default()),
            repairs: metrics.register("agent_repairs", "Things that were damaged and put back", Family::default()),
        };
        // A series that starts at 1 shows no increase.
        for what in REPAIRS {
            meters.count_repairs(what, 0);
        }
        meters.set_peers(0, 0);
        meters
    }

    pub fn set_peers(&self, routed: usize, skipped: usize) {
        for (state, count) in [("routed", routed), ("skipped", skipped)] {
            self.peers.get_or_create(&[("state", state)]).set(count.try_into().unwrap_or(i64::MAX));
        }
    }

    pub fn count_repairs(&self, what: &'static str, count: usize) {
        self.repairs.get_or_create(&[("what", what)]).inc_by(count as u64);
        if count > 0 {
            tracing::info!(what, count, "repaired");
        }
    }
}
