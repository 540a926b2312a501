//! Writes names to one provider in batches. Each round is short, so that no name waits long behind the others.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Change, DesiredRecords, Error, Known, Provider, Verb};
use crate::dns::{name::Name, records::ProviderError};

/// How long a round may spend on planning, and again on finding the rejected changes in a batch.
const ROUND_BUDGET: Duration = Duration::from_millis(200);
const MAX_REJECTED_ONCE: usize = 16_384;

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
    /// Names whose change was rejected once. The cache may have been stale, so each is read and tried once more.
    rejected_once: HashSet<Name>,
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

    /// A batch is accepted or rejected as a whole, so the bad change is found by splitting: first by namespace,
    /// smallest part first, and then in halves.
    fn split(mut self) -> Vec<Self> {
        if self.namespaces.iter().all(|namespace| *namespace == self.namespaces[0]) {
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
        Self { provider, known: Arc::default(), rejected_once: HashSet::new() }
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
        match self.provider.plan(name, &old, wanted).map_err(Error::Rejected)? {
            Some((verb, new)) => return Ok(Some(Change { name: name.clone(), verb, old, new })),
            None if wanted.is_some() => self.known.put_back(name, old),
            None => {}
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
                Ok(Some(change)) if self.rejected_once.contains(name) => {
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
        while let Some(batch) = batches.pop() {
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
            match (self.provider.apply(&batch.changes).await, &batch.changes[..]) {
                (Ok(()), _) => {
                    round.wrote = true;
                    for Change { name, verb, new, .. } in batch.changes {
                        tracing::debug!(%name, action = verb.as_str(), "applied a DNS change");
                        self.known.set(&name, (verb != Verb::Delete).then_some(new));
                        self.record_outcome(&name, Ok(()), round);
                    }
                }
                (Err(Error::Down(error)), _) => return Err(error),
                (Err(Error::Rejected(error)), [change]) => {
                    found_bad_change = true;
                    self.note_rejection(&change.name, error, round);
                }
                (Err(Error::Rejected(_)), _) => batches.extend(batch.split().into_iter().rev()),
            }
        }
        Ok(())
    }

    /// The first rejection of a name earns it a second try. The second is reported.
    fn note_rejection(&mut self, name: &Name, error: ProviderError, round: &mut Round) {
        self.known.set(name, None);
        if self.rejected_once.contains(name) {
            return self.record_outcome(name, Err(error), round);
        }
        // A name whose binding goes away before the second try stays in the set, so the set needs a bound.
        if self.rejected_once.len() >= MAX_REJECTED_ONCE {
            self.rejected_once.clear();
        }
        self.rejected_once.insert(name.clone());
    }

    fn record_outcome(&mut self, name: &Name, outcome: Result<(), ProviderError>, round: &mut Round) {
        self.rejected_once.remove(name);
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
