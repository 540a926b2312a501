//! What the model's updater, the controllers and the publishers share.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{
    inputs::InputCollector,
    leftovers::Clock,
    metrics::{BindingMetrics, ProviderMetrics},
    model::Model,
    owner_id,
    records::ProviderError,
    server::{Refusals, Serials, Server},
    sync::tracker::SyncTracker,
    views::CachedBinding,
};
use crate::{
    k8s::{cache::Cache, key::ObjectKey, view},
    operator::Operator,
};

pub struct Context {
    pub operator: Operator,
    pub bindings: Cache<CachedBinding>,
    pub providers: Cache<view::DnsProvider>,
    pub server: Arc<Server>,
    pub serials: Arc<Serials>,
    pub notify_refusals: Arc<Refusals>,
    pub provider_metrics: ProviderMetrics,
    pub binding_metrics: BindingMetrics,
    /// Signals that this replica has become the leader, or has stopped leading.
    pub leadership_changed: Notify,
    /// Signals that the model has gained or lost a provider, or that a provider's spec has changed.
    pub providers_changed: watch::Sender<()>,
    /// To avoid a deadlock, lock this before the server's zones, never after.
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub model: Model,
    /// `Some` only while this replica is the leader.
    pub tracker: Option<SyncTracker>,
}

impl Context {
    pub fn new(operator: Operator, collector: &InputCollector, server: Arc<Server>) -> Self {
        Self {
            bindings: collector.bindings.clone(),
            providers: collector.providers.clone(),
            server,
            serials: Arc::default(),
            notify_refusals: Arc::default(),
            provider_metrics: ProviderMetrics::new(&operator.metrics),
            binding_metrics: BindingMetrics::new(&operator.metrics),
            leadership_changed: Notify::new(),
            providers_changed: watch::Sender::default(),
            state: Mutex::default(),
            operator,
        }
    }

    /// The owner ID that marks this provider's records as ours.
    pub fn owner_id(&self, provider: &Arc<str>) -> Result<String, ProviderError> {
        let object = self.providers.get(&ObjectKey::global(provider.clone()));
        let dns = &self.operator.settings.borrow().dns;
        owner_id::in_use(&dns.owner_id, dns.owner_id_is_default, object.as_deref())
    }

    pub fn clock(&self) -> Clock {
        Clock { now: Timestamp::now(), crd_installed_at: self.bindings.crd_installed_at() }
    }

    /// Runs `work` under the state's lock. Returns `None` if this replica is not the leader.
    pub fn with_tracker<T>(&self, work: impl FnOnce(&Model, &mut SyncTracker) -> T) -> Option<T> {
        let State { model, tracker } = &mut *self.state.lock();
        tracker.as_mut().map(|tracker| work(model, tracker))
    }
}
