//! Writes names to one provider in batches. Each round is short, so that no name waits long behind the others.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Change, DesiredRecords, Error, Known, Provider, Verb};
use crate::dns::{name::Name, records::ProviderError};

/// How long a round may spend on planning, and again on finding the rejected changes in a batch.
const ROUND_BUDGET: Duration = Duration::from_millis(200);
const MAX_REJECTED_NAMES: usize = 16_384;
/// How often a change is tried before its rejection is reported, and how often at a name that other clusters write to.
const ATTEMPTS: u8 = 2;
const CONTENDED_ATTEMPTS: u8 = 10;
/// After this many single changes in a row have got the same refusal, it probably hits every name.
const BLANKET_REFUSALS: u32 = 3;

/// One name to bring up to date.
pub struct Task {
    pub name: Name,
    /// `None` deletes the name.
    pub wanted: Option<DesiredRecords>,
    /// The namespace of the binding. A rejected batch is split by namespace, so that tenants do not delay each other.
    pub namespace: Arc<str>,
}

/// The result of a round. A task that has no outcome must be submitted again.
#[derive(Default)]
pub struct Round {
    pub outcomes: Vec<(Name, Result<(), ProviderError>)>,
    /// The provider accepted at least one change.
    pub wrote: bool,
}

pub struct Session<P: Provider> {
    pub provider: P,
    pub known: Arc<Known<P::Held>>,
    /// How often each name's change was rejected. The cache may have been stale, so the name is read and tried again.
    rejections: HashMap<Name, u8>,
    /// The latest refusal of a single change, and how many got it in a row with no write accepted in between.
    refusal_streak: Option<(ProviderError, u32)>,
}

/// The changes to send in one request.
struct Batch<Held> {
    changes: Vec<Change<Held>>,
    /// The namespace of each change.
    namespaces: Vec<Arc<str>>,
    /// The batch is likely to be rejected: it is a second try, or half of one namespace's rejected batch.
    is_suspect: bool,
}

impl<Held> Batch<Held> {
    fn new(is_suspect: bool) -> Self {
        Self { changes: Vec::new(), namespaces: Vec::new(), is_suspect }
    }

    fn push(&mut self, change: Change<Held>, namespace: Arc<str>) {
        self.changes.push(change);
        self.namespaces.push(namespace);
    }

    fn has_one_namespace(&self) -> bool {
        self.namespaces.iter().all(|namespace| *namespace == self.namespaces[0])
    }

    /// A batch is accepted or rejected as a whole, so the bad change is found by splitting: first by namespace,
    /// smallest part first, and then in halves.
    fn split(mut self) -> Vec<Self> {
        if self.has_one_namespace() {
            let half = self.changes.len().div_ceil(2);
            let (changes, namespaces) = (self.changes.split_off(half), self.namespaces.split_off(half));
            return vec![Self { is_suspect: true, ..self }, Self { changes, namespaces, is_suspect: true }];
        }
        let mut by_namespace = BTreeMap::new();
        for (change, namespace) in self.changes.into_iter().zip(self.namespaces) {
            by_namespace.entry(namespace.clone()).or_insert_with(|| Self::new(false)).push(change, namespace);
        }
        let mut parts: Vec<_> = by_namespace.into_values().collect();
        parts.sort_by_key(|part| part.changes.len());
        parts
    }
}

impl<P: Provider> Session<P> {
    pub fn new(provider: P) -> Self {
        Self { provider, known: Arc::default(), rejections: HashMap::new(), refusal_streak: None }
    }

    /// The change that the name needs, if any. Reads the name from the provider unless it is cached.
    pub async fn plan(
        &mut self,
        name: &Name,
        wanted: Option<&DesiredRecords>,
    ) -> Result<Option<Change<P::Held>>, Error> {
        if wanted.is_some_and(|wanted| wanted.suspended) {
            return Ok(None);
        }
        let wanted = wanted.filter(|wanted| !wanted.records.values.is_empty());
        let old = match self.known.take(name) {
            Some(held) => held,
            None => self.provider.get(name).await?,
        };
        let mut unchanged = old;
        if let Some((verb, new)) = self.provider.plan(name, &unchanged, wanted).map_err(Error::Rejected)? {
            let mut change = Change { name: name.clone(), verb, old: unchanged, new };
            if self.provider.adjust(&mut change).await? {
                return Ok(Some(change));
            }
            unchanged = change.old;
        }
        if wanted.is_some() {
            self.known.put_back(name, unchanged);
        }
        Ok(None)
    }

    /// Publishes as many of the first tasks as fit into one request and one round. `permit` is called before each
    /// write, and can forbid it. An error means that the provider is down.
    pub async fn publish(
        &mut self,
        tasks: &[Task],
        permit: impl Fn(&Change<P::Held>) -> Result<(), Error>,
        round: &mut Round,
    ) -> Result<(), ProviderError> {
        let (started, mut request_share) = (Instant::now(), 0.0);
        let (mut batch, mut batches) = (Batch::new(false), Vec::new());
        for (index, Task { name, wanted, namespace }) in tasks.iter().enumerate() {
            if index > 0 && started.elapsed() > ROUND_BUDGET {
                break;
            }
            let planned = match self.plan(name, wanted.as_ref()).await {
                Ok(Some(change)) => permit(&change).map(|()| Some(change)),
                other => other,
            };
            match planned {
                // A second try goes alone, so that it cannot fail the other changes again.
                Ok(Some(change)) if self.rejections.contains_key(name) => {
                    let mut alone = Batch::new(true);
                    alone.push(change, namespace.clone());
                    batches.push(alone);
                    break;
                }
                Ok(Some(change)) => {
                    request_share += P::request_share(&change);
                    if request_share > 1.0 && !batch.changes.is_empty() {
                        self.known.put_back(name, change.old);
                        break;
                    }
                    batch.push(change, namespace.clone());
                }
                Ok(None) => self.record_outcome(name, Ok(()), round),
                Err(Error::Rejected(error)) => self.record_outcome(name, Err(error), round),
                Err(Error::Down(error)) => return Err(error),
            }
        }
        if !batch.changes.is_empty() {
            batches.push(batch);
        }
        self.send(batches, permit, round).await
    }

    /// Sends the batches, last first, and splits each one that is rejected.
    async fn send(
        &mut self,
        mut batches: Vec<Batch<P::Held>>,
        permit: impl Fn(&Change<P::Held>) -> Result<(), Error>,
        round: &mut Round,
    ) -> Result<(), ProviderError> {
        let (started, mut found_bad_change) = (Instant::now(), false);
        while let Some(mut batch) = batches.pop() {
            if batch.is_suspect && found_bad_change && started.elapsed() > ROUND_BUDGET {
                // The round has made progress and is out of time. These changes wait for the next round.
                for change in batch.changes {
                    self.known.put_back(&change.name, change.old);
                }
                continue;
            }
            // Leadership may have been lost since the change was planned.
            if let Some(change) = batch.changes.first() {
                permit(change).map_err(Error::into_fault)?;
            }
            match (self.provider.apply(&mut batch.changes).await, &batch.changes[..]) {
                (Ok(()), _) => {
                    round.wrote = true;
                    self.refusal_streak = None;
                    for Change { name, verb, new, .. } in batch.changes {
                        tracing::debug!(%name, action = verb.as_str(), "applied a DNS change");
                        self.known.set(&name, (!verb.releases_name()).then_some(new));
                        if verb != Verb::Withdraw {
                            self.record_outcome(&name, Ok(()), round);
                        }
                    }
                }
                (Err(Error::Down(error)), _) => return Err(error),
                (Err(Error::Rejected(error)), [change]) => {
                    found_bad_change = true;
                    self.note_rejection(change, error, round);
                }
                (Err(Error::Rejected(error)), _) if batch.has_one_namespace() && self.is_blanket(&error) => {
                    // One change is still tried alone, so that a good name among many bad ones gets through in time.
                    let mut sample = Batch::new(true);
                    let index = fastrand::usize(..batch.changes.len());
                    sample.push(batch.changes.swap_remove(index), batch.namespaces.swap_remove(index));
                    batches.push(sample);
                    for change in batch.changes {
                        self.known.put_back(&change.name, change.old);
                        self.record_outcome(&change.name, Err(error.clone()), round);
                    }
                }
                (Err(Error::Rejected(_)), _) => batches.extend(batch.split().into_iter().rev()),
            }
        }
        Ok(())
    }

    /// Whether a refusal seems to hit every name, as with a read-only role. Splitting a batch would then only use up
    /// the provider's allowance.
    fn is_blanket(&self, error: &ProviderError) -> bool {
        P::IS_METERED
            && self.refusal_streak.as_ref().is_some_and(|(last, count)| last == error && *count >= BLANKET_REFUSALS)
    }

    /// Reports a rejection once the name has had all its attempts.
    fn note_rejection(&mut self, change: &Change<P::Held>, error: ProviderError, round: &mut Round) {
        let name = &change.name;
        self.known.set(name, None);
        let streak = self.refusal_streak.take().filter(|(last, _)| *last == error).map_or(0, |(_, count)| count);
        self.refusal_streak = Some((error.clone(), streak.saturating_add(1)));
        let attempts = self.rejections.get(name).unwrap_or(&0) + 1;
        if attempts >= if P::is_contended(change) { CONTENDED_ATTEMPTS } else { ATTEMPTS } || self.is_blanket(&error) {
            return self.record_outcome(name, Err(error), round);
        }
        // A name whose binding goes away before the next try stays in the map, so the map needs a bound.
        if self.rejections.len() >= MAX_REJECTED_NAMES {
            self.rejections.clear();
        }
        self.rejections.insert(name.clone(), attempts);
    }

    fn record_outcome(&mut self, name: &Name, outcome: Result<(), ProviderError>, round: &mut Round) {
        self.rejections.remove(name);
        round.outcomes.push((name.clone(), outcome));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first letter of each name is its namespace.
    fn split(names: &[&str]) -> Vec<Vec<String>> {
        let mut batch = Batch::new(false);
        for name in names {
            let change = Change { name: Name::parse(name).unwrap(), verb: Verb::Create, old: (), new: () };
            batch.push(change, name[..1].into());
        }
        batch.split().iter().map(|part| part.changes.iter().map(|change| change.name.to_string()).collect()).collect()
    }

    #[test]
    fn a_rejected_batch_is_split_by_namespace_before_it_is_halved() {
        assert_eq!(split(&["a1", "b1", "a2", "a3"]), [vec!["b1"], vec!["a1", "a2", "a3"]]);
        assert_eq!(split(&["a1", "a2", "a3"]), [vec!["a1", "a2"], vec!["a3"]]);
    }
}
