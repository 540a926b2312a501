//! Lists the provider's records now and then, to find leftovers and edits by others. It uses its own connection, so
//! that a slow listing delays no change.

use std::{collections::HashSet, pin::pin, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::Publisher;
use crate::{
    dns::{
        model::RecordKey,
        name::Name,
        providers::{Error, Known, Provider},
        records::ProviderError,
    },
    util::jitter::jittered,
};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(300);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// A provider becomes Ready after this long, even if its first listing has not finished.
const SLOW_LISTING: Duration = Duration::from_secs(5);

/// What the resync loop and the send loop share.
#[derive(Default)]
pub struct ResyncState {
    /// Says what the last listing could not cover, and is empty if it covered everything. `None` until the first
    /// listing has finished or has proved slow.
    pub remark: Mutex<Option<String>>,
    /// Every name has been read at least once.
    pub has_read_everything: Mutex<bool>,
    /// The send loop asks for an early listing, because that is quicker than reading many names one by one.
    pub requested: Notify,
}

impl Publisher {
    /// Returns only when the provider is down.
    pub(super) async fn resync_loop<P: Provider>(
        &self,
        mut reader: P,
        known: &Known<P::Held>,
        resync: &ResyncState,
    ) -> Result<(), ProviderError> {
        let interval = self.provider.spec.resync_interval.map_or(DEFAULT_INTERVAL, Duration::from).max(MIN_INTERVAL);
        loop {
            let started = Instant::now();
            let unlisted = self.list(&mut reader, known, resync).await?;
            let listed_everything = unlisted.is_empty() && resync.remark.lock().as_deref() == Some("");
            for name in unlisted {
                known.begin_read();
                match reader.get(&name).await {
                    Ok(observed) => known.end_read([(name.clone(), observed)]),
                    // The send loop will get the same error, and report it.
                    Err(Error::Rejected(_)) => known.end_read([]),
                    Err(Error::Down(error)) => return Err(error),
                }
                self.with_state(|model, state| state.queue_verification(model, &name));
            }
            *resync.has_read_everything.lock() = true;
            self.wake_send_loop();

            // Spared leftovers are deleted by the first resync after their grace period.
            let clock = self.context.clock();
            let spared_until = self.with_state(|_, state| state.leftovers.until(clock)).flatten();
            let spared_for = spared_until.map(|until| until.duration_since(clock.now).unsigned_abs() + MIN_INTERVAL);
            // Even on request, the provider spends at most half of its time on listings.
            let min_pause = started.elapsed();
            let requested = async {
                sleep(min_pause).await;
                resync.requested.notified().await;
            };
            tokio::select! {
                () = sleep(jittered(interval).min(spared_for.unwrap_or(interval))) => {}
                () = requested, if listed_everything => {}
            }
        }
    }

    /// Returns the names that the provider's listing does not cover, which must be read one by one.
    async fn list<P: Provider>(
        &self,
        reader: &mut P,
        known: &Known<P::Held>,
        resync: &ResyncState,
    ) -> Result<Vec<Name>, ProviderError> {
        let provider = &self.provider.name;
        let mut expected: HashSet<Name> = known.names().into_iter().collect();
        self.with_state(|model, state| {
            let desired = model.candidates.at_provider(provider).map(|(name, _)| name);
            expected.extend(desired.chain(state.unsynced.keys()).cloned());
            // Records at a name whose binding has had no value yet may be from a backup, so they count as leftovers.
            expected.retain(|name| !model.awaits_first_value(&RecordKey::new(provider, name)));
        });
        let names: Vec<_> = expected.iter().cloned().collect();
        known.begin_read();
        let mut request = pin!(reader.list(&names));
        let result = match timeout(SLOW_LISTING, &mut request).await {
            Ok(result) => result,
            Err(_) => {
                self.with_state(|_, state| {
                    if state.health.is_none() {
                        resync.remark.lock().get_or_insert_with(|| "Its zones are still being read.".into());
                        state.wake_publisher.notify_one();
                    }
                });
                request.await
            }
        };
        let listing = result.map_err(Error::into_fault)?;
        let found: Vec<_> = listing.held.keys().cloned().collect();
        let unlisted = names.iter().filter(|name| !listing.held.contains_key(*name)).cloned().collect();
        known.end_read(listing.held);

        let (clock, is_complete) = (self.context.clock(), listing.remark.is_empty());
        self.with_state(|_, state| state.zones_with_moved_names = listing.zones_with_moved_names);
        self.with_tracker(|model, tracker| {
            tracker.report_listing(model, provider, &found, &expected, is_complete, clock);
        });
        *resync.remark.lock() = Some(listing.remark);
        self.wake_send_loop();
        Ok(unlisted)
    }

    fn wake_send_loop(&self) {
        self.with_state(|_, state| state.wake_publisher.notify_one());
    }
}
