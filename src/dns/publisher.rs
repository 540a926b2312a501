//! The leader's task for one outside provider: it sends each change at once, and now and then reads everything.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Shared,
    ledger::{Book, Ledger},
    model::{self, Model, Slot},
    name::Name,
    provider::{self, Any, Change, Error, Provider, Secret, Secrets, Session, Setup, with_provider},
    records::Fault,
};
use crate::{
    api::DeletionPolicy,
    runtime::{
        cache::{Cache, Scope},
        error::Class,
        kind,
        queue::{backoff, jittered},
        writer::Writer,
    },
};

const DEFAULT_RESYNC: Duration = Duration::from_secs(300);
const SHORTEST_RESYNC: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_secs(30);
const TIME_TO_DERIVE: Duration = Duration::from_secs(60);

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
        let watch = |name: &String| operator.watches.cache(Scope::one(&kind::SECRET, &operator.cluster.own_key(name)));
        let secrets: Vec<Cache<Secret>> = provider::secret_names(&self.provider.spec).into_iter().map(watch).collect();
        let rotated = Arc::new(Notify::new());
        let mut subscriptions = Vec::new();
        for cache in &secrets {
            let mut trouble = cache.trouble();
            while !cache.is_synced() {
                if let Some(error) = trouble.borrow_and_update().clone() {
                    self.set_health(Err(Fault::new("SecretNotFound", format!("Its Secret cannot be read: {error}."))));
                }
                tokio::select! { () = cache.synced() => {}, _ = trouble.changed() => {} }
            }
            let rotated = rotated.clone();
            subscriptions.push(cache.subscribe(move |_| rotated.notify_waiters()));
        }
        let mut settings = operator.settings.clone();
        loop {
            let (owner, rotation) = (settings.borrow().dns.owner_id.clone(), rotated.notified());
            let new_owner = async { settings.wait_for(|settings| settings.dns.owner_id != owner).await.is_ok() };
            tokio::select! {
                () = self.connect(&owner, &secrets) => return self.finish(),
                () = rotation => {}
                true = new_owner => {}
            }
        }
    }

    fn keeps_records(&self) -> bool {
        let spec = &self.provider.spec;
        self.provider.deleting && (spec.deletion_policy == DeletionPolicy::Retain || spec.dry_run)
    }

    /// Returns when a deleted provider is done with.
    async fn connect(&self, owner: &str, caches: &[Cache<Secret>]) {
        let operator = &self.shared.operator;
        let named = provider::secret_names(&self.provider.spec).into_iter().zip(caches);
        let found = named.filter_map(|(name, cache)| Some((name.clone(), cache.all().pop()?))).collect();
        let secrets = Secrets { namespace: operator.cluster.namespace.clone(), found };
        let (provider, watches, writer) = (&self.provider, &operator.watches, Some(self.writer.clone()));
        match Any::new(Setup { provider, owner, secrets, watches, writer }).await {
            Ok(any) => with_provider!(any, |provider| self.persist(Session::new(provider)).await),
            Err(fault) => {
                self.set_health(Err(fault));
                std::future::pending().await
            }
        }
    }

    async fn persist<P: Provider>(&self, mut session: Session<P>) {
        let mut failures = 0;
        while let Err(fault) = self.work(&mut session, &mut failures).await {
            self.set_health(Err(fault));
            sleep(jittered(backoff(Class::Transient, failures))).await;
            failures = failures.saturating_add(1);
        }
    }

    /// Runs until the provider is down, or is deleted and done with.
    async fn work<P: Provider>(&self, session: &mut Session<P>, failures: &mut u32) -> Result<(), Fault> {
        if self.keeps_records() {
            let kept = if self.provider.spec.dry_run { Ok(()) } else { session.provider.keep().await };
            return kept.map_err(Error::into_fault);
        }
        let resync = self.provider.spec.resync_interval.map_or(DEFAULT_RESYNC, Duration::from).max(SHORTEST_RESYNC);
        let wake = self.with_book(|_, book| book.wake.clone()).unwrap_or_default();
        let (mut check_at, mut sweep_at, mut retry_at, mut retries) = (Instant::now(), Instant::now(), None, 0);
        loop {
            if Instant::now() >= check_at {
                session.provider.check().await.map_err(Error::into_fault)?;
                check_at = Instant::now() + CHECK_EVERY;
            }
            if Instant::now() >= sweep_at {
                let spared_for = self.leftovers_spared_for();
                self.sweep(session, spared_for.is_none()).await?;
                sweep_at = Instant::now() + jittered(resync).min(spared_for.unwrap_or(resync));
            }
            let is_retry = retry_at.take_if(|when| Instant::now() >= *when).is_some();
            if self.send_due(session, is_retry).await? && (is_retry || retry_at.is_none()) {
                retries = if is_retry { retries + 1 } else { 0 };
                retry_at = Some(Instant::now() + jittered(backoff(Class::Permanent, retries)));
            }
            *failures = 0;
            self.set_health(Ok(session.remark.clone()));
            if self.provider.deleting && self.with_book(|_, book| book.open.is_empty()) == Some(true) {
                // The records are gone, and tidying up is not worth holding the deletion for.
                if self.writer.check().is_ok()
                    && let Err(error) = session.provider.retire().await
                {
                    tracing::warn!("{}", error.into_fault().message);
                }
                return Ok(());
            }
            tokio::select! {
                () = wake.notified() => {}
                () = sleep_until(check_at.min(sweep_at).min(retry_at.unwrap_or(check_at))) => {}
                name = session.provider.edited() => {
                    session.forget(&name);
                    let (slot, leftovers_too) = (self.slot(name), self.leftovers_spared_for().is_none());
                    self.with_book(|model, book| {
                        book.due.extend((leftovers_too || model.claims.get(&slot).is_some()).then_some(slot.name));
                    });
                }
            }
        }
    }

    /// Records that an earlier provider kept may belong to bindings that are only now being derived.
    fn leftovers_spared_for(&self) -> Option<Duration> {
        let model::Provider { spec, created, deleting, .. } = &*self.provider;
        let derives = spec.consul.as_ref().is_some_and(|consul| consul.sync_services.is_some())
            || !self.shared.operator.settings.borrow().dns.annotations.is_empty();
        let age = Timestamp::now().duration_since(*created).unsigned_abs();
        TIME_TO_DERIVE.checked_sub(age).filter(|_| derives && !deleting)
    }

    async fn sweep<P: Provider>(&self, session: &mut Session<P>, leftovers_too: bool) -> Result<(), Fault> {
        let wanted = self.with_book(|model, book| {
            let claimed = model.claims.at(&self.provider.name).map(|(name, _)| name);
            claimed.chain(book.open.keys()).cloned().collect::<Vec<_>>()
        });
        let wanted = wanted.unwrap_or_default();
        let found = session.survey(&wanted).await.map_err(Error::into_fault)?;
        self.with_book(|_, book| book.due.extend(if leftovers_too { found } else { wanted }));
        Ok(())
    }

    /// Returns whether any name failed that is worth another try.
    async fn send_due<P: Provider>(&self, session: &mut Session<P>, failed_too: bool) -> Result<bool, Fault> {
        let tasks = self.with_ledger(|model, ledger| ledger.take_due(model, &self.provider.name, failed_too));
        let (provider, mut any_failed) = (&self.provider.name, false);
        let permit = |change: &Change<P::Held>| {
            if self.provider.spec.dry_run {
                let message = format!("DnsProvider {provider} is in dry run, and would {} it.", change.verb.as_str());
                return Err(Error::Rejected(Fault::new("DryRun", message)));
            }
            Ok(self.writer.check()?)
        };
        let report = |name: &Name, outcome: Result<(), Fault>| {
            any_failed |= outcome.as_ref().is_err_and(|fault| fault.reason != "DryRun");
            self.with_ledger(|model, ledger| ledger.report(model, &self.slot(name.clone()), outcome));
        };
        session.publish(&tasks.unwrap_or_default(), permit, report).await.map(|()| any_failed)
    }

    fn slot(&self, name: Name) -> Slot {
        Slot { provider: self.provider.name.clone(), name }
    }

    fn set_health(&self, health: Result<String, Fault>) {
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
