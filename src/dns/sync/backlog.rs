//! The names that wait to be sent to one provider. Namespaces take turns, and so do changes and checks.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

use crate::dns::name::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Someone is waiting for it.
    Change,
    /// It is probably as wanted already.
    Check,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub urgency: Urgency,
    pub namespace: Arc<str>,
    /// The name is new and has never been sent, so there is nothing to remove if it is given up.
    pub is_fresh: bool,
    number: u64,
}

#[derive(Default)]
struct Lanes {
    by_namespace: BTreeMap<Arc<str>, BTreeMap<u64, Name>>,
    /// The namespace whose turn is next, or the place where it would be.
    next: Arc<str>,
}

#[derive(Default)]
pub struct Backlog {
    lanes: [Lanes; 2],
    places: HashMap<Name, Place>,
    count: u64,
    checks_are_next: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn place_of(&self, name: &Name) -> Option<&Place> {
        self.places.get(name)
    }

    /// A name that already waits keeps its place, unless it has become more urgent or is in another lane.
    pub fn push(&mut self, name: &Name, namespace: &Arc<str>, urgency: Urgency, is_fresh: bool) {
        if self
            .place_of(name)
            .is_none_or(|place| urgency < place.urgency || (urgency == place.urgency && *namespace != place.namespace))
        {
            self.count += 1;
            self.insert(name, Place { urgency, namespace: namespace.clone(), is_fresh, number: self.count });
        }
    }

    fn insert(&mut self, name: &Name, place: Place) {
        self.remove(name);
        let lane = self.lanes[place.urgency as usize].by_namespace.entry(place.namespace.clone()).or_default();
        lane.insert(place.number, name.clone());
        self.places.insert(name.clone(), place);
    }

    pub fn remove(&mut self, name: &Name) -> Option<Place> {
        let place = self.places.remove(name)?;
        let lanes = &mut self.lanes[place.urgency as usize].by_namespace;
        if lanes.get_mut(&place.namespace).is_some_and(|lane| lane.remove(&place.number).is_some() && lane.is_empty()) {
            lanes.remove(&place.namespace);
        }
        if self.places.is_empty() {
            self.places.shrink_to_fit();
        }
        Some(place)
    }

    /// Up to `most` names of one urgency, one from each namespace in turn.
    pub fn take(&mut self, most: usize) -> Vec<(Name, Place)> {
        let [no_changes, no_checks] = self.lanes.each_ref().map(|lanes| lanes.by_namespace.is_empty());
        let takes_checks = no_changes || (self.checks_are_next && !no_checks);
        self.checks_are_next = !takes_checks;
        let mut taken = Vec::new();
        while taken.len() < most {
            let Lanes { by_namespace, next } = &mut self.lanes[usize::from(takes_checks)];
            let Some((namespace, lane)) = by_namespace.range(next.clone()..).next().or(by_namespace.first_key_value())
            else {
                break;
            };
            let mut later = by_namespace.range((Bound::Excluded(namespace.clone()), Bound::Unbounded));
            *next = later.next().map(|(namespace, _)| namespace.clone()).unwrap_or_default();
            let Some(name) = lane.values().next().cloned() else { break };
            taken.extend(self.remove(&name).map(|place| (name, place)));
        }
        taken
    }

    /// Gives names that were taken and not dealt with their places and their turns again.
    pub fn put_back(&mut self, names: Vec<(Name, Place)>) {
        for (name, place) in names.into_iter().rev() {
            self.lanes[place.urgency as usize].next = place.namespace.clone();
            if self.place_of(&name).is_none_or(|newer| place.urgency <= newer.urgency) {
                self.insert(&name, place);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first letter of each name is its namespace.
    fn backlog(changes: &[&str], checks: &[&str]) -> Backlog {
        let mut backlog = Backlog::default();
        for (names, urgency) in [(checks, Urgency::Check), (changes, Urgency::Change)] {
            names.iter().for_each(|name| backlog.push(&Name::parse(name).unwrap(), &name[..1].into(), urgency, false));
        }
        backlog
    }

    fn texts(taken: &[(Name, Place)]) -> Vec<&str> {
        taken.iter().map(|(name, _)| &**name).collect()
    }

    #[test]
    fn a_change_passes_the_checks_of_its_own_namespace() {
        let mut backlog = backlog(&["a3", "a4"], &["a1", "a2", "a3"]);
        let rounds = [(); 4].map(|()| backlog.take(1));
        assert_eq!(texts(&rounds.concat()), ["a3", "a1", "a4", "a2"]);
    }

    #[test]
    fn namespaces_take_turns_even_if_each_round_sends_one_name() {
        let (mut backlog, mut sent) = (backlog(&["a1", "a2", "a3", "b1", "b2", "b3", "c1"], &[]), Vec::new());
        while !backlog.is_empty() {
            let mut taken = backlog.take(5);
            sent.push(taken.remove(0));
            backlog.put_back(taken);
        }
        assert_eq!(texts(&sent), ["a1", "b1", "c1", "a2", "b2", "a3", "b3"]);
    }
}
