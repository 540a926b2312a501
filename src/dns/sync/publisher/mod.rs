//! The leader's task for one external provider.
//!
//! It waits for the provider's Secrets, connects, and then runs two loops side by side: [`send`] sends each change
//! at once, and [`resync`] lists all records now and then. It reconnects when a Secret or the owner ID changes.

mod resync;
mod send;

use std::sync::Arc;

use resync::ResyncState;
use tokio::{sync::Notify, time::sleep};

use super::{
    provider_state::{Health, ProviderState},
    tracker::SyncTracker,
};
use crate::{
    api::{DeletionPolicy, reasons::dns::DnsReason},
    controller::{queue::backoff, writer::Writer},
    dns::{
        context::Context,
        model::{self, Model},
        providers::{
            AnyProvider, Error, Provider, Secret, Secrets, Session, Setup, needs_keep, secret_names, with_provider,
        },
        records::ProviderError,
    },
    k8s::{
        cache::{Cache, Scope},
        error::ErrorClass,
        key::ObjectKey,
        kind,
    },
    util::jitter::jittered,
};

pub struct Publisher {
    pub context: Arc<Context>,
    pub writer: Writer,
    /// One version of the DnsProvider. The next version gets a new publisher.
    pub provider: Arc<model::ProviderConfig>,
}

impl Publisher {
    pub async fn run(self) {
        if self.retains_records() && !needs_keep(&self.provider.spec) {
            return self.report_cleaned_up();
        }
        if let Err(error) = self.provider.check_usable() {
            return self.report_health(Err(error));
        }
        let secrets = self.watch_secrets().await;
        let secret_changed = Arc::new(Notify::new());
        let subscribe = |cache: &Cache<Secret>| {
            let secret_changed = secret_changed.clone();
            cache.subscribe(move |_| secret_changed.notify_waiters())
        };
        let _secret_subscriptions: Vec<_> = secrets.iter().map(subscribe).collect();

        // The owner ID comes from the settings, or from an annotation on the DnsProvider.
        let mut settings = self.context.operator.settings.clone();
        let provider_changed = Arc::new(Notify::new());
        let _provider_subscription = self.context.providers.subscribe({
            let provider_changed = provider_changed.clone();
            move |_| provider_changed.notify_one()
        });
        loop {
            let owner_id = self.context.owner_id(&self.provider.name);
            let secret_rotated = secret_changed.notified();
            let owner_id_changed = async {
                while self.context.owner_id(&self.provider.name) == owner_id {
                    tokio::select! {
                        Ok(()) = settings.changed() => {}
                        () = provider_changed.notified() => {}
                    }
                }
            };
            tokio::select! {
                () = self.connect_and_sync(&owner_id, &secrets) => return self.report_cleaned_up(),
                () = secret_rotated => {}
                () = owner_id_changed => {}
            }
        }
    }

    /// Whether the provider is being deleted and its records are to stay.
    fn retains_records(&self) -> bool {
        let spec = &self.provider.spec;
        self.provider.deleting && (spec.deletion_policy == DeletionPolicy::Retain || spec.dry_run)
    }

    /// Returns a synced cache for each of the provider's Secrets.
    async fn watch_secrets(&self) -> Vec<Cache<Secret>> {
        let operator = &self.context.operator;
        let watch =
            |name: &String| operator.cache_factory.cache(Scope::one(&kind::SECRET, &operator.cluster.own_key(name)));
        let caches: Vec<Cache<Secret>> = secret_names(&self.provider.spec).into_iter().map(watch).collect();
        for cache in &caches {
            let mut last_error = cache.last_error();
            while !cache.is_synced() {
                if let Some(error) = last_error.borrow_and_update().clone() {
                    let message = format!("The provider's Secret cannot be read: {error}.");
                    self.report_health(Err(ProviderError::new(DnsReason::SecretNotFound, message)));
                }
                tokio::select! {
                    () = cache.synced() => {}
                    _ = last_error.changed() => {}
                }
            }
        }
        caches
    }

    /// Returns the Secrets, and an error if any is missing. The last known value stands in for a deleted Secret,
    /// because a GitOps tool prunes a Secret and its provider in any order, and the records must still be removed.
    fn read_secrets(&self, caches: &[Cache<Secret>]) -> (Secrets, Option<ProviderError>) {
        let names = secret_names(&self.provider.spec);
        let found = names.iter().zip(caches).filter_map(|(name, cache)| Some(((*name).clone(), cache.all().pop()?)));
        let namespace = self.context.operator.cluster.namespace.clone();
        let mut secrets = Secrets { namespace, found: found.collect() };
        let missing_secret = names.iter().find_map(|name| secrets.optional(name, "").err());
        self.with_state(|_, state| {
            state.last_secrets.retain(|name, _| names.contains(&name));
            state.last_secrets.append(&mut secrets.found);
            secrets.found = state.last_secrets.clone();
        });
        (secrets, missing_secret)
    }

    /// Returns only when the provider is being deleted and nothing more can be done for it.
    async fn connect_and_sync(&self, owner_id: &Result<String, ProviderError>, caches: &[Cache<Secret>]) {
        let (secrets, missing_secret) = self.read_secrets(caches);
        let provider = &self.provider;
        let client = match owner_id {
            Ok(owner) => {
                self.with_state(|_, state| state.leftovers.set_owner(owner));
                let (cache_factory, writer) = (&self.context.operator.cache_factory, Some(self.writer.clone()));
                AnyProvider::new(Setup { provider, owner, secrets, cache_factory, writer }).await
            }
            Err(error) => Err(error.clone()),
        };
        let lacks_secret = client.is_err() && missing_secret.is_some();
        self.with_state(|_, state| state.lacks_secret = lacks_secret);
        match client {
            Ok(client) => {
                with_provider!(client, |client| self.sync_with_retries(client, missing_secret.as_ref()).await)
            }
            Err(error) if lacks_secret && provider.deleting => {
                if let Some(object) = self.context.providers.get(&ObjectKey::global(provider.name.clone())) {
                    let note = format!("The records stay at the server, so remove them yourself. {}", error.message);
                    self.writer.warn(object.meta.identity(&kind::DNS_PROVIDER), DnsReason::RecordsLeft, &note).await;
                }
            }
            Err(error) => {
                // Only a change of the spec, a Secret or the owner ID can help, and each of those cancels this call.
                self.report_health(Err(error));
                std::future::pending().await
            }
        }
    }

    async fn sync_with_retries<P: Provider>(&self, client: P, missing_secret: Option<&ProviderError>) {
        let mut session = Session::new(client);
        let mut failures = 0;
        while let Err(error) = self.sync(&mut session, missing_secret, &mut failures).await {
            self.report_health(Err(error));
            sleep(jittered(backoff(ErrorClass::Transient, failures))).await;
            failures = failures.saturating_add(1);
            // A change that was under way may or may not have arrived, so the session's cache cannot be trusted.
            session = Session::new(session.provider);
        }
    }

    /// Returns an error when the provider is down, and `Ok` when it is being deleted and has been cleaned up.
    async fn sync<P: Provider>(
        &self,
        session: &mut Session<P>,
        missing_secret: Option<&ProviderError>,
        failures: &mut u32,
    ) -> Result<(), ProviderError> {
        if self.retains_records() {
            if !self.provider.spec.dry_run {
                session.provider.keep().await.map_err(Error::into_fault)?;
            }
            return Ok(());
        }
        session.provider.check().await.map_err(Error::into_fault)?;
        let (reader, known, resync) = (session.provider.reader(), session.known.clone(), ResyncState::default());
        tokio::select! {
            result = self.send_loop(session, &resync, missing_secret, failures) => result,
            result = self.resync_loop(reader, &known, &resync) => result,
        }
    }

    fn report_health(&self, health: Health) {
        self.with_tracker(|model, tracker| tracker.report_health(model, &self.provider.name, health));
    }

    fn report_cleaned_up(&self) {
        self.with_tracker(|_, tracker| tracker.report_cleaned_up(&self.provider.name));
    }

    /// Returns `None` once the DnsProvider has changed. The next version may forbid deletions or all writes, so this
    /// publisher must not carry out work that is meant for that version.
    fn with_tracker<T>(&self, work: impl FnOnce(&Model, &mut SyncTracker) -> T) -> Option<T> {
        self.context.with_tracker(|model, tracker| {
            let is_current = Arc::ptr_eq(&tracker.state(&self.provider.name)?.provider, &self.provider);
            is_current.then(|| work(model, tracker))
        })?
    }

    fn with_state<T>(&self, work: impl FnOnce(&Model, &mut ProviderState) -> T) -> Option<T> {
        self.with_tracker(|model, tracker| Some(work(model, tracker.state_mut(&self.provider.name)?)))?
    }
}
