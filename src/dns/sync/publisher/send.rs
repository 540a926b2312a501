//! Sends the queued names to the provider in short rounds, and reports the provider's health.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep_until};

use super::{Publisher, resync::ResyncState};
use crate::{
    api::reasons::dns::DnsReason,
    controller::queue::backoff,
    dns::{
        name::Name,
        providers::{Change, Error, Provider, Round, Session},
        records::ProviderError,
    },
    k8s::error::ErrorClass,
    util::jitter::jittered,
};

const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// Beyond this many unknown names, listing everything is quicker than reading each name.
const MAX_SINGLE_READS: usize = 32;
const MIN_ROUND_NAMES: usize = 2 * MAX_SINGLE_READS;
const MAX_ROUND_NAMES: usize = 1024;

/// When to send the names that the provider has rejected again.
#[derive(Default)]
struct RetryTimer {
    due_at: Option<Instant>,
    /// How many retries in a row have failed.
    failures: u32,
    /// The names of the last retry are still being sent.
    is_retrying: bool,
}

impl RetryTimer {
    /// Returns whether a retry is due, and if so counts it as started.
    fn start_if_due(&mut self) -> bool {
        let is_due = self.due_at.take_if(|due_at| Instant::now() >= *due_at).is_some();
        self.is_retrying |= is_due;
        is_due
    }

    fn schedule(&mut self) {
        if self.due_at.is_none() {
            self.failures = if self.is_retrying { self.failures + 1 } else { 0 };
            self.is_retrying = false;
            self.due_at = Some(Instant::now() + jittered(backoff(ErrorClass::Permanent, self.failures)));
        }
    }
}

impl Publisher {
    /// Returns an error when the provider is down, and `Ok` when it is being deleted and has been cleaned up.
    /// With a `missing_secret`, records are only deleted.
    pub(super) async fn send_loop<P: Provider>(
        &self,
        session: &mut Session<P>,
        resync: &ResyncState,
        missing_secret: Option<&ProviderError>,
        failures: &mut u32,
    ) -> Result<(), ProviderError> {
        let wake = self.with_state(|_, state| state.wake_publisher.clone()).unwrap_or_default();
        // What a listing finds for a name is dropped if the name is written meanwhile. A provider that is being deleted
        // gets no later listing to find it again.
        while self.provider.deleting && !*resync.has_read_everything.lock() {
            wake.notified().await;
        }
        let mut health_check_at = Instant::now() + HEALTH_CHECK_INTERVAL;
        let mut retry = RetryTimer::default();
        let mut round_names = MIN_ROUND_NAMES;
        loop {
            if Instant::now() >= health_check_at {
                session.provider.check().await.map_err(Error::into_fault)?;
                health_check_at = Instant::now() + HEALTH_CHECK_INTERVAL;
            }
            if retry.start_if_due() {
                self.with_state(|model, state| state.retry_failed(model));
            }
            while let Some(name) = tokio::task::unconstrained(session.provider.edited()).now_or_never() {
                self.verify_edited(session, &name);
            }

            let round = self.send_round(session, resync, missing_secret, round_names).await?;
            // The size of a round follows how much the provider gets through.
            round_names = (2 * round.outcomes.len()).clamp(MIN_ROUND_NAMES, MAX_ROUND_NAMES);
            let mut errors = round.outcomes.iter().filter_map(|(_, result)| result.as_ref().err());
            if errors.any(|error| error.reason != DnsReason::DryRun) {
                retry.schedule();
            }

            let progress = self.with_state(|_, state| (state.queued.is_empty(), state.unsynced.is_empty()));
            let (is_idle, is_synced) = progress.unwrap_or((true, false));
            if is_idle {
                retry.is_retrying = false;
            }
            // A provider that can be read may still accept no change, so a listing alone does not prove it healthy.
            let remark = resync.remark.lock().clone();
            if let Some(remark) = remark
                && (is_idle || round.wrote)
            {
                *failures = 0;
                self.report_health(missing_secret.cloned().map_or(Ok(remark), Err));
            }
            let is_verified = is_idle && *resync.has_read_everything.lock();
            if is_verified {
                self.with_tracker(|_, tracker| tracker.report_verified(&self.provider.name));
            }
            if self.provider.deleting && is_verified && is_synced {
                // The records are gone, so a failure to clean up the rest does not block the deletion.
                if self.writer.check().is_ok()
                    && let Err(error) = session.provider.retire().await
                {
                    tracing::warn!(error = error.into_fault().message, "cannot clean up after the deleted provider");
                }
                return Ok(());
            }

            if !is_idle {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                () = wake.notified() => {}
                () = sleep_until(health_check_at.min(retry.due_at.unwrap_or(health_check_at))) => {}
                name = session.provider.edited() => self.verify_edited(session, &name),
            }
        }
    }

    /// For a name that someone else has edited at the provider.
    fn verify_edited<P: Provider>(&self, session: &Session<P>, name: &Name) {
        session.known.set(name, None);
        self.with_state(|model, state| state.queue_verification(model, name));
    }

    async fn send_round<P: Provider>(
        &self,
        session: &mut Session<P>,
        resync: &ResyncState,
        missing_secret: Option<&ProviderError>,
        max_names: usize,
    ) -> Result<Round, ProviderError> {
        let (provider, clock) = (&self.provider.name, self.context.clock());
        let tasks = self.with_tracker(|model, tracker| tracker.begin_round(model, provider, max_names, clock));
        let mut tasks = tasks.unwrap_or_default();
        if tasks.iter().filter(|task| !session.known.contains(&task.name)).count() > MAX_SINGLE_READS {
            resync.requested.notify_waiters();
        }
        // The garbage collector would delete a DNSEndpoint whose owner was deleted with its CRD.
        for desired in tasks.iter_mut().filter_map(|task| task.wanted.as_mut()) {
            if self.context.bindings.was_deleted_with_crd(&desired.holder) {
                desired.holder_uid = Default::default();
            }
        }
        let may_write = |change: &Change<P::Held>| {
            if self.provider.spec.dry_run {
                let verb = change.verb.as_str();
                let message = format!("DnsProvider {provider} is in dry run, and would {verb} this name.");
                return Err(Error::Rejected(ProviderError::new(DnsReason::DryRun, message)));
            }
            if let Some(error) = missing_secret
                && !change.verb.releases_name()
            {
                return Err(Error::Rejected(ProviderError::new(DnsReason::ProviderError, &error.message)));
            }
            Ok(self.writer.check()?)
        };
        let mut round = Round::default();
        let result = session.publish(&tasks, may_write, &mut round).await;
        self.with_tracker(|model, tracker| tracker.end_round(model, provider, &round.outcomes, result.is_ok()));
        result.map(|()| round)
    }
}
