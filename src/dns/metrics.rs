//! The leader's metrics about providers.

use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::runtime::metrics::{Labels, Metrics};

pub struct ProviderMetrics {
    up: Family<Labels<1, String>, Gauge>,
}

impl ProviderMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            up: metrics.register("dns_provider_up", "Whether a DnsProvider is Ready, on the leader", Family::default()),
        }
    }

    pub fn set_up(&self, provider: &str, up: bool) {
        self.up.get_or_create(&[("provider", provider.into())]).set(up.into());
    }

    pub fn forget(&self, provider: &str) {
        self.up.remove(&[("provider", provider.into())]);
    }

    pub fn forget_all(&self) {
        self.up.clear();
    }
}
