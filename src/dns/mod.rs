//! Publishes DnsBindings.
//!
//! ```text
//!                      ┌─▶ server                          on every replica
//! caches ─▶ gather ─▶ model
//!    ▲                 └─▶ ledger ◀─▶ publisher ─▶ provider    on the leader
//!    ├─────── leader ◀───────┘
//!    └─────── derive ◀── annotations, syncServices
//! ```

mod address;
mod budget;
mod controllers;
mod gather;
mod hash;
mod leftovers;
mod metrics;
pub mod model;
pub mod name;
mod owner_id;
pub mod preview;
pub mod providers;
mod records;
pub mod server;
pub mod sources;
mod sync;
mod tcp;
#[cfg(test)]
mod testing;
mod views;

use std::sync::Arc;

use gather::Gatherer;
use k8s_openapi::jiff::Timestamp;
use leftovers::Clock;
use metrics::{BindingMetrics, ProviderMetrics};
use model::{Inputs, Model};
use parking_lot::{Mutex, MutexGuard};
use records::ProviderError;
pub use server::Listeners;
use server::{Notifier, Serials, Server, Zones};
use sync::tracker::Ledger;
use tokio::sync::{Notify, watch};

use crate::{
    daemon::health::ReadinessCheck,
    k8s::{cache::Cache, key::ObjectKey, view},
    operator::Operator,
};

/// How many names the built-in server takes in while its queries wait.
const NAMES_PER_LOCK: usize = 64;

pub struct Shared {
    operator: Operator,
    bindings: Cache<view::DnsBinding>,
    providers: Cache<view::DnsProvider>,
    server: Arc<Server>,
    serials: Arc<Serials>,
    metrics: ProviderMetrics,
    binding_metrics: BindingMetrics,
    /// Signals that a term has begun or ended.
    term_changed: Notify,
    /// Signals that a provider came, went or changed its spec.
    rerouted: watch::Sender<()>,
    /// Taken before the server's zones, never after.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    model: Model,
    /// Only while this replica leads.
    ledger: Option<Ledger>,
}

pub async fn run(operator: Operator, ready: ReadinessCheck, listeners: Listeners) {
    let server = Arc::new(Server::new(&operator.metrics));
    tokio::select! {
        () = server.run(listeners) => {}
        () = follow(operator, ready, server.clone()) => {}
    }
}

async fn follow(operator: Operator, ready: ReadinessCheck, server: Arc<Server>) {
    let mut settings = operator.settings.clone();
    let mut gatherer = Gatherer::start(&operator.cache_factory, settings.clone(), true).await;
    let shared = Arc::new(Shared {
        bindings: gatherer.bindings.clone(),
        providers: gatherer.providers.clone(),
        server,
        serials: Arc::default(),
        metrics: ProviderMetrics::new(&operator.metrics),
        binding_metrics: BindingMetrics::new(&operator.metrics),
        term_changed: Notify::new(),
        rerouted: watch::Sender::default(),
        state: Mutex::default(),
        operator,
    });
    let mut notifier = Notifier::default();
    let with_settings = |settings: &mut budget::LiveSettings, inputs: Inputs| {
        let dns = &settings.borrow_and_update().dns;
        Inputs { default_zone: Some(dns.zone.clone()), limits: Some(dns.limits), ..inputs }
    };
    let inputs = gatherer.take().await;
    shared.apply(with_settings(&mut settings, inputs), &mut notifier);
    ready.mark_ready();

    let keep_current = async {
        loop {
            tokio::select! {
                () = gatherer.changed() => {}
                Ok(()) = settings.changed() => settings.mark_changed(),
                () = shared.term_changed.notified() => {}
                () = shared.serials.raised.notified() => shared.wake_providers(),
                () = shared.model_has_work() => {}
            }
            let mut inputs = gatherer.take().await;
            if settings.has_changed().unwrap_or(false) {
                inputs = with_settings(&mut settings, inputs);
                // Their owner IDs may have changed.
                shared.wake_providers();
            }
            shared.apply(inputs, &mut notifier);
            // The leader's loops and the TCP listener run on this task too.
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        () = keep_current => {}
        () = shared.operator.while_leader(|writer| controllers::lead(&shared, writer)) => {}
    }
}

impl Shared {
    /// Takes the inputs in and does one step of the work, so that the locks are soon free again.
    fn apply(&self, inputs: Inputs, notifier: &mut Notifier) {
        let mut state = self.state.lock();
        let State { model, ledger } = &mut *state;
        let providers: Vec<_> = inputs.providers.keys().cloned().collect();
        let mut delta = model.take_in(Inputs { now: Timestamp::now(), leads: ledger.is_some(), ..inputs });
        if delta.rerouted {
            // Half-routed claims would make names look unwanted. Only an administrator can cause this.
            model.finish(&mut delta);
            let mut rebuilt = Zones::build(model);
            self.number(&mut rebuilt, notifier);
            let replaced = self.server.zones.write().replace(rebuilt);
            drop(replaced);
            self.rerouted.send_replace(());
        } else {
            model.step(&mut delta);
            for slots in delta.slots.chunks(NAMES_PER_LOCK) {
                self.server.zones.write().get_or_insert_default().update(model, slots);
            }
            if !providers.is_empty() {
                self.number(self.server.zones.write().get_or_insert_default(), notifier);
            }
        }
        if let Some(ledger) = ledger {
            ledger.absorb(model, delta);
            providers.into_iter().for_each(|key| ledger.providers.add(key));
        }
        // A publisher that waits must get its turn before the next step.
        MutexGuard::unlock_fair(state);
    }

    fn number(&self, zones: &mut Zones, notifier: &mut Notifier) {
        for provider in self.providers.all() {
            zones.number(&provider.meta.key.name, &provider.status.zones, &self.serials);
        }
        notifier.announce(zones, &self.serials);
    }

    async fn model_has_work(&self) {
        let (is_busy, alarm) = {
            let model = &self.state.lock().model;
            (model.is_busy(), model.next_alarm())
        };
        match alarm {
            _ if is_busy => {}
            Some(alarm) => {
                tokio::time::sleep(alarm.duration_since(Timestamp::now()).try_into().unwrap_or_default()).await
            }
            None => std::future::pending().await,
        }
    }

    fn wake_providers(&self) {
        let providers = self.providers.all();
        self.with_ledger(|_, ledger| providers.iter().for_each(|p| ledger.providers.add(p.meta.key.clone())));
    }

    fn owner_id(&self, provider: &Arc<str>) -> Result<String, ProviderError> {
        let object = self.providers.get(&ObjectKey::global(provider.clone()));
        let dns = &self.operator.settings.borrow().dns;
        owner_id::in_use(&dns.owner_id, dns.owner_id_is_default, object.as_deref())
    }

    fn clock(&self) -> Clock {
        Clock { now: Timestamp::now(), crd_installed_at: self.bindings.crd_installed_at() }
    }

    /// `None` once the term has ended.
    fn with_ledger<T>(&self, work: impl FnOnce(&Model, &mut Ledger) -> T) -> Option<T> {
        let State { model, ledger } = &mut *self.state.lock();
        ledger.as_mut().map(|ledger| work(model, ledger))
    }
}
