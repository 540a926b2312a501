//! Feeds cache changes into the model, and passes the result to the built-in server and to the leader's tracker.
//! It runs on every replica.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use parking_lot::MutexGuard;
use tokio::sync::watch;

use super::{
    budget::SettingsReceiver,
    context::{Context, State},
    inputs::InputCollector,
    model::Inputs,
    server::{Notifier, OwnAddresses, Zones},
};
use crate::{
    k8s::{
        cache::{Scope, Subscription},
        key::ObjectKey,
        kind,
    },
    settings::upstream_address,
    wellknown::DNS_SERVICE,
};

/// How many names are updated in the built-in server's zones at a time. Queries wait while the zones are locked.
const NAMES_PER_LOCK: usize = 64;

pub struct ModelUpdater<'a> {
    context: &'a Context,
    collector: InputCollector,
    settings: SettingsReceiver,
    notifier: Notifier,
    own_addresses: watch::Receiver<Option<Arc<OwnAddresses>>>,
    _own_service: Subscription,
}

impl<'a> ModelUpdater<'a> {
    /// Returns once the model and the zones reflect the whole cluster.
    pub async fn start(context: &'a Context, collector: InputCollector) -> Self {
        let settings = context.operator.settings.clone();
        let scope = Scope::one(&kind::SERVICE, &context.operator.cluster.own_key(DNS_SERVICE));
        let own_service = context.operator.cache_factory.cache::<OwnAddresses, _>(scope);
        own_service.synced().await;
        let (sender, own_addresses) = watch::channel(None);
        let _own_service = own_service.subscribe(move |change| drop(sender.send_replace(change.new.cloned())));
        let mut updater =
            Self { context, collector, settings, notifier: Notifier::default(), own_addresses, _own_service };
        let mut inputs = updater.collector.take().await;
        updater.add_settings(&mut inputs);
        updater.apply(inputs);
        updater
    }

    pub async fn run(mut self) {
        loop {
            tokio::select! {
                () = self.collector.changed() => {}
                Ok(()) = self.settings.changed() => self.settings.mark_changed(),
                Ok(()) = self.own_addresses.changed() => self.own_addresses.mark_changed(),
                () = self.context.leadership_changed.notified() => {}
                () = model_has_work(self.context) => {}
            }
            let mut inputs = self.collector.take().await;
            if self.settings.has_changed().unwrap_or(false) {
                self.add_settings(&mut inputs);
            }
            self.apply(inputs);
            // The controllers and the TCP listener run on this task too.
            tokio::task::yield_now().await;
        }
    }

    fn add_settings(&mut self, inputs: &mut Inputs) {
        let dns = &self.settings.borrow_and_update().dns;
        inputs.default_zone = Some(dns.zone.clone());
        inputs.limits = Some(dns.limits);
        let upstreams = dns.upstreams.iter().filter_map(|text| upstream_address(text).ok());
        *self.context.server.upstreams.addresses.write() = upstreams.collect();
    }

    /// Ingests the inputs and does one bounded step of the work, so that the locks are soon free again.
    fn apply(&mut self, inputs: Inputs) {
        let context = self.context;
        let mut state = context.state.lock();
        let State { model, tracker } = &mut *state;
        let mut updated_providers: Vec<_> = inputs.providers.keys().cloned().collect();
        let mut delta = model.ingest(Inputs { now: Timestamp::now(), is_leader: tracker.is_some(), ..inputs });
        if delta.providers_changed || self.own_addresses.has_changed().unwrap_or(false) {
            // A name that is halfway between two providers would look unwanted, so all the work is done at once.
            // Only an administrator can cause this pause.
            model.finish(&mut delta);
            let own_addresses = self.own_addresses.borrow_and_update().clone();
            let mut rebuilt = Zones::build(model, own_addresses.as_ref().map_or(&[], |own| &own.0));
            updated_providers.extend(rebuilt.iter().map(|zone| ObjectKey::global(zone.provider.name.clone())));
            self.update_serials(&mut rebuilt);
            // The old zones are freed after the lock is released, so that queries do not wait for that.
            let old_zones = context.server.zones.write().replace(rebuilt);
            drop(old_zones);
            context.providers_changed.send_replace(());
        } else {
            model.step(&mut delta);
            for keys in delta.changed.chunks(NAMES_PER_LOCK) {
                context.server.zones.write().get_or_insert_default().update(model, keys);
            }
            if !updated_providers.is_empty() {
                self.update_serials(context.server.zones.write().get_or_insert_default());
            }
        }
        if let Some(tracker) = tracker {
            tracker.apply_delta(model, delta);
            for key in updated_providers {
                tracker.provider_queue.add(key);
            }
        }
        // A publisher that is waiting for the lock must get it before the next step.
        MutexGuard::unlock_fair(state);
    }

    /// Takes each zone's serial from its provider's status, and notifies the secondary servers.
    fn update_serials(&mut self, zones: &mut Zones) {
        for provider in self.context.providers.all() {
            zones.set_serials(&provider.meta.key.name, &provider.status.zones, &self.context.serials);
        }
        self.notifier.announce(zones, &self.context.serials, &self.context.notify_refusals);
    }
}

/// Returns when the model has unfinished work, or when its next timer expires.
async fn model_has_work(context: &Context) {
    let (is_busy, next_timer) = {
        let model = &context.state.lock().model;
        (model.is_busy(), model.next_timer())
    };
    if is_busy {
        return;
    }
    match next_timer {
        Some(time) => tokio::time::sleep(time.duration_since(Timestamp::now()).try_into().unwrap_or_default()).await,
        None => std::future::pending().await,
    }
}
