//! Brings names at one provider to what is wanted, and remembers what it holds, so that a change needs no read.

use std::collections::HashMap;

use super::{Change, Error, Provider};
use crate::dns::{model::Wanted, name::Name, records::Fault};

/// Beyond this many unknown names, reading everything is quicker than reading each.
const MAX_INSPECTIONS: usize = 32;

pub type Task = (Name, Option<Wanted>);

pub struct Session<P: Provider> {
    pub provider: P,
    known: HashMap<Name, P::Held>,
    /// What the last survey could not read.
    pub remark: String,
}

impl<P: Provider> Session<P> {
    pub fn new(provider: P) -> Self {
        Self { provider, known: HashMap::new(), remark: String::new() }
    }

    /// Reads everything afresh. Returns the names that are, or were last known to be, held or wanted.
    pub async fn survey(&mut self, wanted: &[Name]) -> Result<Vec<Name>, Error> {
        let survey = self.provider.survey(wanted).await?;
        let earlier = std::mem::replace(&mut self.known, survey.held);
        self.remark = survey.remark;
        Ok(self.known.keys().cloned().chain(earlier.into_keys()).chain(wanted.iter().cloned()).collect())
    }

    pub fn forget(&mut self, name: &Name) {
        self.known.remove(name);
    }

    pub async fn plan(&mut self, (name, wanted): &Task) -> Result<Option<Change<P::Held>>, Error> {
        if wanted.as_ref().is_some_and(|wanted| wanted.frozen) {
            return Ok(None);
        }
        let wanted = wanted.as_ref().filter(|wanted| !wanted.records.values.is_empty());
        let old = match self.known.remove(name) {
            Some(held) => held,
            None => self.provider.inspect(name).await?,
        };
        match self.provider.plan(name, &old, wanted).map_err(Error::Rejected)? {
            Some((verb, new)) => return Ok(Some(Change { name: name.clone(), verb, old, new })),
            None if wanted.is_some() => drop(self.known.insert(name.clone(), old)),
            None => {}
        }
        Ok(None)
    }

    /// Calls `report` once for each task, unless the provider is down. `permit` is asked before each write.
    pub async fn publish(
        &mut self,
        tasks: &[Task],
        permit: impl Fn(&Change<P::Held>) -> Result<(), Error>,
        mut report: impl FnMut(&Name, Result<(), Fault>),
    ) -> Result<(), Fault> {
        let unknown = tasks.iter().map(|(name, _)| name).filter(|name| !self.known.contains_key(*name));
        let unknown: Vec<_> = unknown.cloned().collect();
        if unknown.len() > MAX_INSPECTIONS {
            let mut survey = self.provider.survey(&unknown).await.map_err(Error::into_fault)?;
            self.known.extend(unknown.iter().filter_map(|name| survey.held.remove_entry(name)));
        }
        let wanted: HashMap<_, _> = tasks.iter().map(|task| (&task.0, task)).collect();
        let mut pending: Vec<_> = tasks.iter().collect();
        // A refusal may only mean that what we knew was out of date, so each name gets a second, fresh try.
        for is_last_try in [false, true] {
            let mut changes = Vec::new();
            for task in std::mem::take(&mut pending) {
                match self.plan(task).await.and_then(|change| change.iter().try_for_each(&permit).map(|()| change)) {
                    Ok(Some(change)) => changes.push(change),
                    Ok(None) => report(&task.0, Ok(())),
                    Err(Error::Rejected(fault)) => report(&task.0, Err(fault)),
                    Err(Error::Down(fault)) => return Err(fault),
                }
            }
            let mut requests = batches(&changes, P::load);
            while let Some(request) = requests.pop() {
                request.first().map_or(Ok(()), &permit).map_err(Error::into_fault)?;
                match (self.provider.commit(request).await, request) {
                    (Ok(()), _) => request.iter().for_each(|change| {
                        tracing::debug!(name = %change.name, "{}", change.verb.as_str());
                        if change.verb != super::Verb::Delete {
                            self.known.insert(change.name.clone(), change.new.clone());
                        }
                        report(&change.name, Ok(()));
                    }),
                    (Err(Error::Down(fault)), _) => return Err(fault),
                    (Err(Error::Rejected(fault)), [change]) if is_last_try => report(&change.name, Err(fault)),
                    (Err(_), [change]) => pending.extend(wanted.get(&change.name)),
                    // A request is all or nothing, so halving it finds the bad change.
                    (Err(_), _) => requests.extend(request.chunks(request.len().div_ceil(2))),
                }
            }
        }
        Ok(())
    }
}

fn batches<T>(mut rest: &[T], load: impl Fn(&T) -> f64) -> Vec<&[T]> {
    let mut batches = Vec::new();
    while !rest.is_empty() {
        let mut total = 0.0;
        let fitting = rest.iter().take_while(|change| {
            total += load(change);
            total <= 1.0
        });
        let (batch, after) = rest.split_at(fitting.count().max(1));
        batches.push(batch);
        rest = after;
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_never_over_full_unless_one_change_is() {
        let loads = [0.5, 0.5, 0.25, 3.0, 0.75];
        assert_eq!(batches(&loads, |load| *load), [&loads[..2], &[0.25], &[3.0], &[0.75]]);
    }
}
