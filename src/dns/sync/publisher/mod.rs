//! The leader's task for one outside provider: it sends each change at once, and now and then reads everything.

mod resync;
mod send;

use std::{collections::BTreeMap, sync::Arc};

use resync::Reading;
use tokio::{sync::Notify, time::sleep};

use super::tracker::{Book, Ledger};
use crate::{
    api::{DeletionPolicy, reasons::dns::DnsReason},
    controller::{queue::backoff, writer::Writer},
    dns::{
        Shared, model,
        model::Model,
        providers as provider,
        providers::{Any, Error, Provider, Secret, Secrets, Session, Setup, with_provider},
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
    pub shared: Arc<Shared>,
    pub writer: Writer,
    /// One version of the DnsProvider. The next version gets a publisher of its own.
    pub provider: Arc<model::Provider>,
}

impl Publisher {
    pub async fn run(self) {
        let operator = &self.shared.operator;
        if self.keeps_records() && self.provider.spec.dns_endpoint.is_none() {
            return self.finish();
        }
        if let Err(fault) = self.provider.check_usable() {
            return self.set_health(Err(fault));
        }
        let watch =
            |name: &String| operator.cache_factory.cache(Scope::one(&kind::SECRET, &operator.cluster.own_key(name)));
        let secrets: Vec<Cache<Secret>> = provider::secret_names(&self.provider.spec).into_iter().map(watch).collect();
        let rotated = Arc::new(Notify::new());
        let mut subscriptions = Vec::new();
        for cache in &secrets {
            let mut trouble = cache.last_error();
            while !cache.is_synced() {
                if let Some(error) = trouble.borrow_and_update().clone() {
                    self.set_health(Err(ProviderError::new(
                        DnsReason::SecretNotFound,
                        format!("Its Secret cannot be read: {error}."),
                    )));
                }
                tokio::select! { () = cache.synced() => {}, _ = trouble.changed() => {} }
            }
            let rotated = rotated.clone();
            subscriptions.push(cache.subscribe(move |_| rotated.notify_waiters()));
        }
        let (mut settings, edited) = (operator.settings.clone(), Arc::new(Notify::new()));
        let waker = edited.clone();
        subscriptions.push(self.shared.providers.subscribe(move |_| waker.notify_one()));
        loop {
            let (owner, rotation) = (self.shared.owner_id(&self.provider.name), rotated.notified());
            let new_owner = async {
                while self.shared.owner_id(&self.provider.name) == owner {
                    tokio::select! { Ok(()) = settings.changed() => {}, () = edited.notified() => {} }
                }
            };
            tokio::select! {
                () = self.connect(&owner, &secrets) => return self.finish(),
                () = rotation => {}
                () = new_owner => {}
            }
        }
    }

    fn keeps_records(&self) -> bool {
        let spec = &self.provider.spec;
        self.provider.deleting && (spec.deletion_policy == DeletionPolicy::Retain || spec.dry_run)
    }

    /// The Secrets, and the fault if one has been deleted and its last value stands in. A GitOps tool prunes a Secret
    /// and its provider in any order, and the records must still be removed.
    fn secrets(&self, caches: &[Cache<Secret>]) -> (Secrets, Option<ProviderError>) {
        let names = provider::secret_names(&self.provider.spec);
        let found = names.iter().zip(caches).filter_map(|(name, cache)| Some(((*name).clone(), cache.all().pop()?)));
        let namespace = self.shared.operator.cluster.namespace.clone();
        let mut secrets = Secrets { namespace, found: found.collect::<BTreeMap<_, _>>() };
        let lost = names.iter().find_map(|name| secrets.optional(name, "").err());
        self.with_book(|_, book| {
            book.last_secrets.retain(|name, _| names.contains(&name));
            book.last_secrets.append(&mut secrets.found);
            secrets.found = book.last_secrets.clone();
        });
        (secrets, lost)
    }

    /// Returns when a deleted provider is done with.
    async fn connect(&self, owner: &Result<String, ProviderError>, caches: &[Cache<Secret>]) {
        let (secrets, lost_secret) = self.secrets(caches);
        let (provider, cache_factory, writer) =
            (&self.provider, &self.shared.operator.cache_factory, Some(self.writer.clone()));
        let any = match owner {
            Ok(owner) => {
                self.with_book(|_, book| book.leftovers.set_owner(owner));
                Any::new(Setup { provider, owner, secrets, cache_factory, writer }).await
            }
            Err(fault) => Err(fault.clone()),
        };
        let lacks_secret = any.is_err() && lost_secret.is_some();
        self.with_book(|_, book| book.lacks_secret = lacks_secret);
        match any {
            Ok(any) => with_provider!(any, |provider| self.persist(provider, lost_secret.as_ref()).await),
            Err(fault) if lacks_secret && provider.deleting => {
                if let Some(object) = self.shared.providers.get(&ObjectKey::global(provider.name.clone())) {
                    let note = format!("Its records stay at the server, and are yours to remove. {}", fault.message);
                    self.writer.warn(object.meta.identity(&kind::DNS_PROVIDER), DnsReason::RecordsLeft, &note).await;
                }
            }
            Err(fault) => {
                self.set_health(Err(fault));
                std::future::pending().await
            }
        }
    }

    async fn persist<P: Provider>(&self, provider: P, lost_secret: Option<&ProviderError>) {
        let (mut session, mut failures) = (Session::new(provider), 0);
        while let Err(fault) = self.work(&mut session, lost_secret, &mut failures).await {
            self.set_health(Err(fault));
            sleep(jittered(backoff(ErrorClass::Transient, failures))).await;
            failures = failures.saturating_add(1);
            // A change that was under way may or may not have arrived.
            session = Session::new(session.provider);
        }
    }

    /// Runs until the provider is down, or is deleted and done with.
    async fn work<P: Provider>(
        &self,
        session: &mut Session<P>,
        lost_secret: Option<&ProviderError>,
        failures: &mut u32,
    ) -> Result<(), ProviderError> {
        if self.keeps_records() {
            let kept = if self.provider.spec.dry_run { Ok(()) } else { session.provider.keep().await };
            return kept.map_err(Error::into_fault);
        }
        session.provider.check().await.map_err(Error::into_fault)?;
        let (reader, known, reading) = (session.provider.reader(), session.known.clone(), Reading::default());
        tokio::select! {
            outcome = self.keep_sending(session, &reading, lost_secret, failures) => outcome,
            outcome = self.keep_reading(reader, &known, &reading) => outcome,
        }
    }

    fn set_health(&self, health: Result<String, ProviderError>) {
        self.with_ledger(|model, ledger| ledger.report_health(model, &self.provider.name, health));
    }

    fn finish(&self) {
        self.with_ledger(|_, ledger| ledger.retire(&self.provider.name));
    }

    /// `None` once the DnsProvider has changed. What is wanted of its next version, such as that nothing
    /// be deleted or written, must never be carried out under this one.
    fn with_ledger<T>(&self, work: impl FnOnce(&Model, &mut Ledger) -> T) -> Option<T> {
        let is_current = |book: &Book| Arc::ptr_eq(&book.provider, &self.provider);
        let guarded = |model: &Model, ledger: &mut Ledger| {
            ledger.book(&self.provider.name).is_some_and(is_current).then(|| work(model, ledger))
        };
        self.shared.with_ledger(guarded).flatten()
    }

    fn with_book<T>(&self, work: impl FnOnce(&Model, &mut Book) -> T) -> Option<T> {
        self.with_ledger(|model, ledger| ledger.book_mut(&self.provider.name).map(|book| work(model, book))).flatten()
    }
}
