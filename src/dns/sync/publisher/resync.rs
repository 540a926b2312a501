//! Reads everything back now and then, on a connection of its own, so that a slow read holds up no change.

use std::{collections::HashSet, pin::pin, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::Publisher;
use crate::{
    dns::{
        model::Slot,
        name::Name,
        providers::{Error, Known, Provider},
        records::ProviderError,
    },
    util::jitter::jittered,
};

const DEFAULT_RESYNC: Duration = Duration::from_secs(300);
const SHORTEST_RESYNC: Duration = Duration::from_secs(1);
/// A provider is called Ready after this long, even if its first read has not ended.
const SLOW_READ: Duration = Duration::from_secs(5);

/// What the reading half tells the sending half, and is asked by it.
#[derive(Default)]
pub struct Reading {
    /// What the last read could not cover. `None` until there is something to say.
    pub remark: Mutex<Option<String>>,
    /// Every name has been read at least once.
    pub is_complete: Mutex<bool>,
    /// So many unknown names are due that reading everything is quicker than reading each.
    pub is_wanted: Notify,
}

impl Publisher {
    /// Ends only when the provider is down.
    pub(super) async fn keep_reading<P: Provider>(
        &self,
        mut reader: P,
        known: &Known<P::Held>,
        reading: &Reading,
    ) -> Result<(), ProviderError> {
        let resync = self.provider.spec.resync_interval.map_or(DEFAULT_RESYNC, Duration::from).max(SHORTEST_RESYNC);
        loop {
            let started = Instant::now();
            let unlisted = self.survey(&mut reader, known, reading).await?;
            let was_whole = unlisted.is_empty() && reading.remark.lock().as_ref().is_some_and(String::is_empty);
            for name in unlisted {
                known.begin_read();
                match reader.get(&name).await {
                    Ok(held) => known.end_read([(name.clone(), held)]),
                    // The sending half meets the same refusal, and reports it.
                    Err(Error::Rejected(_)) => known.end_read([]),
                    Err(Error::Down(fault)) => return Err(fault),
                }
                self.with_book(|model, book| book.check(model, &name));
            }
            *reading.is_complete.lock() = true;
            self.with_book(|_, book| book.wake.notify_one());

            let clock = self.shared.clock();
            let spared_until = self.with_book(|_, book| book.leftovers.until(clock)).flatten();
            let spared_for = spared_until.map(|until| until.duration_since(clock.now).unsigned_abs() + SHORTEST_RESYNC);
            let rest = started.elapsed();
            let asked = async {
                sleep(rest).await;
                reading.is_wanted.notified().await;
            };
            tokio::select! {
                () = sleep(jittered(resync).min(spared_for.unwrap_or(resync))) => {}
                () = asked, if was_whole => {}
            }
        }
    }

    /// Returns the names that the provider's listing does not cover, which must be read one by one.
    async fn survey<P: Provider>(
        &self,
        reader: &mut P,
        known: &Known<P::Held>,
        reading: &Reading,
    ) -> Result<Vec<Name>, ProviderError> {
        let mut asked: HashSet<Name> = known.names().into_iter().collect();
        self.with_book(|model, book| {
            let claimed = model.claims.at(&self.provider.name).map(|(name, _)| name);
            asked.extend(claimed.chain(book.open.keys()).cloned());
            // If such a name is found marked, it is spared like any that no binding wants.
            asked.retain(|name| {
                !model.awaits_values(&Slot { provider: self.provider.name.clone(), name: name.clone() })
            });
        });
        let names: Vec<_> = asked.iter().cloned().collect();
        known.begin_read();
        let mut survey = pin!(reader.list(&names));
        let outcome = match timeout(SLOW_READ, &mut survey).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.with_book(|_, book| {
                    if book.health.is_none() {
                        reading.remark.lock().get_or_insert_with(|| "Its zones are still being read.".into());
                        book.wake.notify_one();
                    }
                });
                survey.await
            }
        };
        let survey = outcome.map_err(Error::into_fault)?;
        let found: Vec<_> = survey.held.keys().cloned().collect();
        let unlisted = names.iter().filter(|name| !survey.held.contains_key(*name)).cloned().collect();
        known.end_read(survey.held);

        let (clock, is_whole) = (self.shared.clock(), survey.remark.is_empty());
        self.with_ledger(|model, ledger| ledger.note_read(model, &self.provider.name, &found, &asked, is_whole, clock));
        *reading.remark.lock() = Some(survey.remark);
        self.with_book(|_, book| book.wake.notify_one());
        Ok(unlisted)
    }
}
