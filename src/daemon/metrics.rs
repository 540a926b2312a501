//! The Prometheus registry, and the metrics that all controllers share.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

/// Label values come from fixed sets or from the names of cluster-scoped resources, never from messages.
pub type Labels<const N: usize, Value = &'static str> = [(&'static str, Value); N];

#[derive(Clone)]
pub struct Metrics(Arc<Shared>);

struct Shared {
    registry: Mutex<Registry>,
    reconciles: Family<Labels<2>, Counter>,
    reconcile_seconds: Family<Labels<1>, Histogram>,
    queue_depth: Family<Labels<1>, Gauge>,
    writes: Family<Labels<1, String>, Counter>,
    lists: Family<Labels<1, String>, Counter>,
    watch_events: Family<Labels<1, String>, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self(Arc::new(Shared {
            registry: Mutex::new(Registry::with_prefix("moorline")),
            reconciles: Family::default(),
            reconcile_seconds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
            queue_depth: Family::default(),
            writes: Family::default(),
            lists: Family::default(),
            watch_events: Family::default(),
        }));
        let shared = &metrics.0;
        metrics.register("reconciles", "Reconciles, by controller and result", shared.reconciles.clone());
        metrics.register("reconcile_seconds", "How long a reconcile took", shared.reconcile_seconds.clone());
        metrics.register("queue_depth", "Objects that wait for a reconcile", shared.queue_depth.clone());
        metrics.register("api_writes", "Writes sent to the API server by the controllers", shared.writes.clone());
        metrics.register("api_lists", "Attempts to list a watched kind", shared.lists.clone());
        metrics.register("watch_events", "Changes received from the API server", shared.watch_events.clone());
        metrics
    }
}

impl Metrics {
    /// Adds `moorline_<name>`. Call it once per name, not once per term as leader.
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.0.registry.lock().register(name, help, metric.clone());
        metric
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        // Writing to a String cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.0.registry.lock());
        text
    }

    pub fn count_reconcile(&self, name: &'static str, result: &'static str, took: Duration) {
        self.0.reconciles.get_or_create(&[("loop", name), ("result", result)]).inc();
        self.0.reconcile_seconds.get_or_create(&[("loop", name)]).observe(took.as_secs_f64());
    }

    pub fn queue_depth(&self, name: &'static str) -> Gauge {
        self.0.queue_depth.get_or_create(&[("loop", name)]).clone()
    }

    pub fn count_write(&self, kind: &str) {
        self.0.writes.get_or_create(&[("kind", kind.into())]).inc();
    }

    pub fn count_list(&self, kind: &str) {
        self.0.lists.get_or_create(&[("kind", kind.into())]).inc();
    }

    pub fn count_watch_event(&self, kind: &str) {
        self.0.watch_events.get_or_create(&[("kind", kind.into())]).inc();
    }
}
