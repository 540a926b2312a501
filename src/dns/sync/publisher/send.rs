//! Sends each change at once.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep_until};

use super::{Publisher, resync::Reading};
use crate::{
    api::reasons::dns::DnsReason,
    controller::queue::backoff,
    dns::{
        name::Name,
        providers::{Change, Error, Provider, Round, Session, Verb},
        records::ProviderError,
    },
    k8s::error::ErrorClass,
    util::jitter::jittered,
};

const CHECK_EVERY: Duration = Duration::from_secs(30);
/// Beyond this many unknown names, reading everything is quicker than reading each.
const MAX_INSPECTIONS: usize = 32;
/// The fewest and the most names that a round is offered.
const ROUND_NAMES: (usize, usize) = (2 * MAX_INSPECTIONS, 1024);

impl Publisher {
    /// Runs until the provider is down, or is deleted and done with. With `lost_secret` it only removes records.
    pub(super) async fn keep_sending<P: Provider>(
        &self,
        session: &mut Session<P>,
        reading: &Reading,
        lost_secret: Option<&ProviderError>,
        failures: &mut u32,
    ) -> Result<(), ProviderError> {
        let wake = self.with_book(|_, book| book.wake.clone()).unwrap_or_default();
        let (mut check_at, mut retry_at, mut retries) = (Instant::now() + CHECK_EVERY, None, 0);
        let (mut offered, mut has_retried) = (ROUND_NAMES.0, false);
        loop {
            if Instant::now() >= check_at {
                session.provider.check().await.map_err(Error::into_fault)?;
                check_at = Instant::now() + CHECK_EVERY;
            }
            if retry_at.take_if(|when| Instant::now() >= *when).is_some() {
                self.with_book(|model, book| book.retry_failed(model));
                has_retried = true;
            }
            while let Some(name) = tokio::task::unconstrained(session.provider.edited()).now_or_never() {
                self.recheck(session, &name);
            }
            let round = self.send_round(session, reading, lost_secret, offered).await?;
            offered = (2 * round.outcomes.len()).clamp(ROUND_NAMES.0, ROUND_NAMES.1);
            let is_worth_retrying =
                |outcome: &Result<(), ProviderError>| outcome.as_ref().is_err_and(|f| f.reason != DnsReason::DryRun);
            if retry_at.is_none() && round.outcomes.iter().any(|(_, outcome)| is_worth_retrying(outcome)) {
                retries = if std::mem::take(&mut has_retried) { retries + 1 } else { 0 };
                retry_at = Some(Instant::now() + jittered(backoff(ErrorClass::Permanent, retries)));
            }

            let state = self.with_book(|_, book| (book.due.is_empty(), book.open.is_empty()));
            let (is_idle, is_settled) = state.unwrap_or((true, false));
            has_retried &= !is_idle;
            let remark = reading.remark.lock().clone();
            // A provider that can be read may still take no change.
            if let Some(remark) = remark.filter(|_| is_idle || round.wrote) {
                *failures = 0;
                self.set_health(lost_secret.cloned().map_or(Ok(remark), Err));
            }
            if self.provider.deleting && is_idle && is_settled && *reading.is_complete.lock() {
                // The records are gone, and tidying up is not worth holding the deletion for.
                if self.writer.check().is_ok()
                    && let Err(error) = session.provider.retire().await
                {
                    tracing::warn!("{}", error.into_fault().message);
                }
                return Ok(());
            }
            if !is_idle {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                () = wake.notified() => {}
                () = sleep_until(check_at.min(retry_at.unwrap_or(check_at))) => {}
                name = session.provider.edited() => self.recheck(session, &name),
            }
        }
    }

    fn recheck<P: Provider>(&self, session: &Session<P>, name: &Name) {
        session.known.set(name, None);
        self.with_book(|model, book| book.check(model, name));
    }

    async fn send_round<P: Provider>(
        &self,
        session: &mut Session<P>,
        reading: &Reading,
        lost_secret: Option<&ProviderError>,
        offered: usize,
    ) -> Result<Round, ProviderError> {
        let (provider, clock) = (&self.provider.name, self.shared.clock());
        let tasks = self.with_ledger(|model, ledger| ledger.take_due(model, provider, offered, clock));
        let mut tasks = tasks.unwrap_or_default();
        if tasks.iter().filter(|task| !session.known.contains(&task.name)).count() > MAX_INSPECTIONS {
            reading.is_wanted.notify_waiters();
        }
        // The garbage collector deletes a DNSEndpoint whose owner went with its CRD.
        for wanted in tasks.iter_mut().filter_map(|task| task.wanted.as_mut()) {
            if self.shared.bindings.is_retained(&wanted.holder) {
                wanted.holder_uid = Default::default();
            }
        }
        let permit = |change: &Change<P::Held>| {
            if self.provider.spec.dry_run {
                let message = format!("DnsProvider {provider} is in dry run, and would {} it.", change.verb.as_str());
                return Err(Error::Rejected(ProviderError::new(DnsReason::DryRun, message)));
            }
            if let Some(fault) = lost_secret.filter(|_| change.verb != Verb::Delete) {
                return Err(Error::Rejected(ProviderError::new(DnsReason::ProviderError, &fault.message)));
            }
            Ok(self.writer.check()?)
        };
        let mut round = Round::default();
        let outcome = session.publish(&tasks, permit, &mut round).await;
        self.with_ledger(|model, ledger| ledger.report(model, provider, &round.outcomes, outcome.is_ok()));
        outcome.map(|()| round)
    }
}
