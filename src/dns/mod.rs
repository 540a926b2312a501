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
pub mod derive;
mod gather;
mod hash;
mod leader;
mod ledger;
mod metrics;
pub mod model;
pub mod name;
pub mod preview;
pub mod provider;
mod publisher;
mod records;
pub mod server;
mod tcp;
#[cfg(test)]
mod testing;
mod views;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use gather::Gatherer;
use ledger::Ledger;
use metrics::ProviderMetrics;
use model::{Inputs, Model};
pub use server::Listeners;
use server::{Notifier, Server, Zones};

use crate::runtime::{Operator, cache::Cache, health::Gate, view};

pub struct Shared {
    operator: Operator,
    bindings: Cache<view::DnsBinding>,
    providers: Cache<view::DnsProvider>,
    server: Arc<Server>,
    metrics: ProviderMetrics,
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

pub async fn run(operator: Operator, ready: Gate, listeners: Listeners) {
    let server = Arc::new(Server::new(&operator.metrics));
    tokio::select! {
        () = server.run(listeners) => {}
        () = follow(operator, ready, server.clone()) => {}
    }
}

async fn follow(operator: Operator, ready: Gate, server: Arc<Server>) {
    let mut gatherer = Gatherer::start(&operator.watches).await;
    let mut settings = operator.settings.clone();
    let (bindings, providers) = (gatherer.bindings.clone(), gatherer.providers.clone());
    let metrics = ProviderMetrics::new(&operator.metrics);
    let (rerouted, state) = Default::default();
    let shared = Arc::new(Shared { operator, bindings, providers, server, metrics, rerouted, state });
    let mut notifier = Notifier::default();

    let default_zone = Some(settings.borrow_and_update().dns.zone.clone());
    shared.apply(Inputs { default_zone, ..gatherer.take().await }, &mut notifier);
    ready.open();

    let keep_current = async {
        loop {
            let default_zone = tokio::select! {
                () = gatherer.changed() => None,
                Ok(()) = settings.changed() => Some(settings.borrow().dns.zone.clone()),
            };
            shared.apply(Inputs { default_zone, ..gatherer.take().await }, &mut notifier);
        }
    };
    tokio::select! {
        () = keep_current => {}
        () = shared.operator.leadership.each_term(|writer| leader::lead(&shared, writer)) => {}
    }
}

impl Shared {
    fn apply(&self, inputs: Inputs, notifier: &mut Notifier) {
        let State { model, ledger } = &mut *self.state.lock();
        let providers: Vec<_> = inputs.providers.keys().cloned().collect();
        let delta = model.apply(inputs);

        let rebuilt = delta.rerouted.then(|| Zones::build(model));
        let mut served = self.server.zones.write();
        let zones = served.get_or_insert_default();
        match rebuilt {
            Some(rebuilt) => *zones = rebuilt,
            None => zones.update(model, &delta),
        }
        if delta.rerouted || !providers.is_empty() {
            for provider in self.providers.all() {
                zones.number(&provider.meta.key.name, &provider.status.zones);
            }
            notifier.announce(zones);
        }
        drop(served);
        if delta.rerouted {
            self.rerouted.send_replace(());
        }

        if let Some(ledger) = ledger {
            ledger.absorb(model, delta);
            providers.into_iter().for_each(|key| ledger.providers.add(key));
        }
    }

    /// `None` once the term has ended.
    fn with_ledger<T>(&self, work: impl FnOnce(&Model, &mut Ledger) -> T) -> Option<T> {
        let State { model, ledger } = &mut *self.state.lock();
        ledger.as_mut().map(|ledger| work(model, ledger))
    }
}
