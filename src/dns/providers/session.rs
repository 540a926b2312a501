//! Brings names at one provider to what is wanted, in short rounds, so that no name waits long behind others.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Change, Error, Known, Provider, Verb};
use crate::dns::{model::DesiredRecords, name::Name, records::ProviderError};

/// How long a round goes on reading names, and again how long it looks for a change that is refused.
const ROUND: Duration = Duration::from_millis(200);
const MAX_DOUBTED: usize = 16_384;

pub struct Task {
    pub name: Name,
    pub wanted: Option<DesiredRecords>,
    /// Whose turn it is.
    pub namespace: Arc<str>,
}

/// How a round went. A task with no outcome must be given again.
#[derive(Default)]
pub struct Round {
    pub outcomes: Vec<(Name, Result<(), ProviderError>)>,
    /// The provider has taken a change.
    pub wrote: bool,
}

pub struct Session<P: Provider> {
    pub provider: P,
    pub known: Arc<Known<P::Held>>,
    /// Names whose change was refused once. That may only mean that what we knew was out of date.
    doubted: HashSet<Name>,
}

/// The changes of one request, and beside each the namespace of its task.
struct Request<Held> {
    changes: Vec<Change<Held>>,
    namespaces: Vec<Arc<str>>,
    /// It holds a change that has been refused, or may hold one.
    is_suspect: bool,
}

impl<Held> Request<Held> {
    fn new(is_suspect: bool) -> Self {
        Self { changes: Vec::new(), namespaces: Vec::new(), is_suspect }
    }

    fn push(&mut self, change: Change<Held>, namespace: Arc<str>) {
        self.changes.push(change);
        self.namespaces.push(namespace);
    }

    /// A request is all or nothing, so splitting it finds the bad change: first by namespace, and then by halves.
    fn split(self) -> Vec<Self> {
        let is_mixed = self.namespaces.iter().any(|namespace| *namespace != self.namespaces[0]);
        let (half, mut parts) = (self.changes.len().div_ceil(2), BTreeMap::new());
        for (index, (change, namespace)) in self.changes.into_iter().zip(self.namespaces).enumerate() {
            let part = (namespace.clone(), !is_mixed && index >= half);
            parts.entry(part).or_insert_with(|| Self::new(!is_mixed)).push(change, namespace);
        }
        let mut parts: Vec<_> = parts.into_values().collect();
        if is_mixed {
            parts.sort_by_key(|part| part.changes.len());
        }
        parts
    }
}

impl<P: Provider> Session<P> {
    pub fn new(provider: P) -> Self {
        Self { provider, known: Arc::default(), doubted: HashSet::new() }
    }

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

    /// Deals with the first tasks, as many as fit one request and one round. `permit` is asked before each write.
    /// The error says that the provider is down.
    pub async fn publish(
        &mut self,
        tasks: &[Task],
        permit: impl Fn(&Change<P::Held>) -> Result<(), Error>,
        round: &mut Round,
    ) -> Result<(), ProviderError> {
        let (started, mut load) = (Instant::now(), 0.0);
        let (mut batch, mut second_tries) = (Request::new(false), Vec::new());
        for (index, Task { name, wanted, namespace }) in tasks.iter().enumerate() {
            if index > 0 && started.elapsed() > ROUND {
                break;
            }
            let planned = self.plan(name, wanted.as_ref()).await;
            match planned.and_then(|change| change.iter().try_for_each(&permit).map(|()| change)) {
                Ok(Some(change)) if self.doubted.contains(name) => {
                    let mut alone = Request::new(true);
                    alone.push(change, namespace.clone());
                    second_tries.push(alone);
                    break;
                }
                Ok(Some(change)) => {
                    load += P::load(&change);
                    if load > 1.0 && !batch.changes.is_empty() {
                        self.known.put_back(name, change.old);
                        break;
                    }
                    batch.push(change, namespace.clone());
                }
                Ok(None) => self.conclude(name, Ok(()), round),
                Err(Error::Rejected(fault)) => self.conclude(name, Err(fault), round),
                Err(Error::Down(fault)) => return Err(fault),
            }
        }
        second_tries.extend((!batch.changes.is_empty()).then_some(batch));
        self.send(second_tries, permit, round).await
    }

    /// Sends the last request first.
    async fn send(
        &mut self,
        mut requests: Vec<Request<P::Held>>,
        permit: impl Fn(&Change<P::Held>) -> Result<(), Error>,
        round: &mut Round,
    ) -> Result<(), ProviderError> {
        let (started, mut has_found_one) = (Instant::now(), false);
        while let Some(request) = requests.pop() {
            if request.is_suspect && has_found_one && started.elapsed() > ROUND {
                request.changes.into_iter().for_each(|change| self.known.put_back(&change.name, change.old));
                continue;
            }
            request.changes.first().map_or(Ok(()), &permit).map_err(Error::into_fault)?;
            match (self.provider.apply(&request.changes).await, &request.changes[..]) {
                (Ok(()), _) => {
                    round.wrote = true;
                    for Change { name, verb, new, .. } in request.changes {
                        tracing::debug!(%name, "{}", verb.as_str());
                        self.known.set(&name, (verb != Verb::Delete).then_some(new));
                        self.conclude(&name, Ok(()), round);
                    }
                }
                (Err(Error::Down(fault)), _) => return Err(fault),
                (Err(Error::Rejected(fault)), [change]) => {
                    has_found_one = true;
                    self.known.set(&change.name, None);
                    // A name that is given up before its second try is never concluded.
                    if self.doubted.len() >= MAX_DOUBTED && !self.doubted.contains(&change.name) {
                        self.doubted.clear();
                    }
                    if !self.doubted.insert(change.name.clone()) {
                        self.conclude(&change.name, Err(fault), round);
                    }
                }
                (Err(Error::Rejected(_)), _) => requests.extend(request.split().into_iter().rev()),
            }
        }
        Ok(())
    }

    fn conclude(&mut self, name: &Name, outcome: Result<(), ProviderError>, round: &mut Round) {
        self.doubted.remove(name);
        round.outcomes.push((name.clone(), outcome));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first letter of each name is its namespace.
    fn split(names: &[&str]) -> Vec<Vec<String>> {
        let mut request = Request::new(false);
        for name in names {
            let change = Change { name: Name::parse(name).unwrap(), verb: Verb::Create, old: (), new: () };
            request.push(change, name[..1].into());
        }
        request.split().iter().map(|part| part.changes.iter().map(|change| change.name.to_string()).collect()).collect()
    }

    #[test]
    fn a_refused_request_is_split_by_namespace_before_it_is_halved() {
        assert_eq!(split(&["a1", "b1", "a2", "a3"]), [vec!["b1"], vec!["a1", "a2", "a3"]]);
        assert_eq!(split(&["a1", "a2", "a3"]), [vec!["a1", "a2"], vec!["a3"]]);
    }
}
