//! The leader's metrics about providers and bindings.

use std::collections::HashMap;

use parking_lot::Mutex;
use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::{
    daemon::metrics::{Labels, Metrics},
    k8s::key::ObjectKey,
};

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

pub struct BindingMetrics {
    failed: Family<Labels<2, String>, Gauge>,
    /// The reason under which each failed binding is counted.
    reasons: Mutex<HashMap<ObjectKey, String>>,
}

impl BindingMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let help = "DnsBindings whose Ready is False, on the leader";
        Self { failed: metrics.register("dns_bindings_failed", help, Family::default()), reasons: Mutex::default() }
    }

    /// `reason` is `None` for a binding that has not failed, or is gone.
    pub fn set_failure(&self, binding: &ObjectKey, reason: Option<&str>) {
        let mut reasons = self.reasons.lock();
        if reasons.get(binding).map(String::as_str) == reason {
            return;
        }
        let labels = |reason: String| [("binding_namespace", binding.namespace.to_string()), ("reason", reason)];
        if let Some(old) = reasons.remove(binding).map(labels) {
            // A series that reaches zero is removed, so that deleted namespaces leave none behind.
            let was_last = self.failed.get_or_create(&old).dec() == 1;
            if was_last {
                self.failed.remove(&old);
            }
        }
        if let Some(reason) = reason {
            self.failed.get_or_create(&labels(reason.into())).inc();
            reasons.insert(binding.clone(), reason.into());
        }
    }

    pub fn forget_all(&self) {
        self.reasons.lock().clear();
        self.failed.clear();
    }
}
