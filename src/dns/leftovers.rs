//! Which marked records stay for now though no binding wants them, because a restore may be under way.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use super::{model::holders::end_of_grace, name::Name};
use crate::{
    api::{FirstRead, reasons::dns::DnsReason},
    controller::{conditions, conditions::READY},
    k8s::view,
};

const LISTED: usize = 64;

#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Timestamp,
    /// When the DnsBinding CRD was made. `None` while it is absent or being deleted.
    pub crd_installed_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct Leftovers {
    /// The owner ID under which the provider was first read.
    owner: Option<String>,
    first_read: Option<Timestamp>,
    spared: BTreeSet<Name>,
    /// The status listed only some of the spared names, so the next read stands in for the first.
    is_incomplete: bool,
    /// No read has listed every zone yet, so the next may still find what the first would have.
    lacks_zone: bool,
}

impl Leftovers {
    pub fn from_status(provider: &view::DnsProvider) -> Self {
        let (status, created) = (&provider.status, provider.meta.created);
        // A status that is older than its object was restored with it.
        let ready = conditions::find(&status.conditions, READY).filter(|ready| ready.last_transition_time.0 >= created);
        match &status.first_read {
            Some(first) if first.time.0 >= created => Self {
                owner: status.owner_id.clone(),
                first_read: Some(first.time.0),
                spared: first.spared.iter().filter_map(|name| Name::parse(name).ok()).collect(),
                is_incomplete: first.spared_count as usize > first.spared.len(),
                lacks_zone: false,
            },
            // A release that kept no such record has been using it.
            None if status.owner_id.is_none()
                && ready.is_some_and(|ready| ready.reason == DnsReason::Connected.as_str()) =>
            {
                Self { first_read: Some(created), ..Self::default() }
            }
            _ => Self::default(),
        }
    }

    /// Under another owner ID other records are ours, and they have not been read yet.
    pub fn set_owner(&mut self, owner: &str) {
        if self.owner.as_ref().is_some_and(|known| known != owner) {
            *self = Self::default();
        }
        self.owner = Some(owner.into());
    }

    /// Takes the marked names that a read has found and that no binding wants.
    pub fn note_read(&mut self, unwanted: impl Iterator<Item = Name>, is_whole: bool, clock: Clock) {
        if self.first_read.is_none() || self.is_incomplete || self.lacks_zone {
            self.spared.extend(unwanted);
            self.lacks_zone = !is_whole;
        }
        self.first_read.get_or_insert(conditions::stored(clock.now).0);
        self.is_incomplete = false;
        if self.until(clock).is_none() {
            self.spared.clear();
        }
    }

    /// The bindings went with their CRD, and may be on their way back.
    fn crd_grace(&self, clock: Clock) -> Option<Timestamp> {
        let installed = clock.crd_installed_at.unwrap_or(clock.now);
        let was_lost = clock.crd_installed_at.is_none() || self.first_read.is_some_and(|first| installed > first);
        Some(end_of_grace(installed)).filter(|end| was_lost && clock.now < *end)
    }

    /// When sparing ends, if it is going on.
    pub fn until(&self, clock: Clock) -> Option<Timestamp> {
        let first = self.first_read.map(end_of_grace).filter(|end| clock.now < *end && !self.spared.is_empty());
        first.max(self.crd_grace(clock))
    }

    /// Whether a marked name that no binding wants stays for now.
    pub fn spares(&mut self, name: &Name, clock: Clock) -> bool {
        if self.first_read.is_none() || self.is_incomplete {
            return true;
        }
        if self.crd_grace(clock).is_some() {
            self.spared.insert(name.clone());
        }
        self.until(clock).is_some() && self.spared.contains(name)
    }

    /// For a name that a binding wants, or that is being removed.
    pub fn forget(&mut self, name: &Name) -> bool {
        self.spared.remove(name)
    }

    /// `None` until the first read under this owner ID is known in full.
    pub fn status(&self, owner: &str, earlier: Option<&FirstRead>) -> Option<FirstRead> {
        if self.owner.as_ref().is_some_and(|known| known != owner) {
            return None;
        }
        if self.is_incomplete {
            return earlier.cloned();
        }
        Some(FirstRead {
            time: conditions::stored(self.first_read?),
            spared_count: self.spared.len() as u32,
            spared: self.spared.iter().take(LISTED).map(ToString::to_string).collect(),
        })
    }

    /// For the provider's `Ready` message.
    pub fn remark(&self, clock: Clock) -> Option<String> {
        let until = self.until(clock).filter(|_| !self.spared.is_empty())?;
        let until = match clock.crd_installed_at {
            Some(_) => until.to_string(),
            None => "ten minutes after the DnsBinding CRD is back".into(),
        };
        let names = match self.spared.len() {
            1 => "1 marked name that no binding wants is".into(),
            count => format!("{count} marked names that no binding wants are"),
        };
        Some(format!("{names} spared until {until}, since a restore may be under way. See status.firstRead."))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::dns::testing::view;

    fn at(minute: i64, crd_minute: Option<i64>) -> Clock {
        let time = |minute| Timestamp::from_second(60 * minute).unwrap();
        Clock { now: time(minute), crd_installed_at: crd_minute.map(time) }
    }

    fn names(count: usize) -> Vec<Name> {
        (0..count).map(|n| Name::parse(&format!("n{n}.test")).unwrap()).collect()
    }

    /// First read in minute 1.
    fn having_found(names: &[Name]) -> Leftovers {
        let mut leftovers = Leftovers::default();
        leftovers.set_owner("us");
        leftovers.note_read(names.iter().cloned(), true, at(1, Some(0)));
        leftovers
    }

    #[test]
    fn only_what_the_first_read_finds_is_spared_and_only_for_ten_minutes() {
        let names = names(2);
        let mut leftovers = having_found(&names[..1]);
        leftovers.note_read(names.iter().cloned(), true, at(5, Some(0)));
        let spared = [(0, 10), (1, 10), (0, 11)].map(|(n, minute)| leftovers.spares(&names[n], at(minute, Some(0))));
        assert_eq!(spared, [true, false, false]);
    }

    #[test]
    fn a_zone_that_could_not_be_listed_at_first_is_spared_when_it_can() {
        let (mut leftovers, names) = (Leftovers::default(), names(2));
        leftovers.note_read(std::iter::empty(), false, at(1, Some(0)));
        leftovers.note_read(names[..1].iter().cloned(), true, at(5, Some(0)));
        leftovers.note_read(names.iter().cloned(), true, at(6, Some(0)));
        assert_eq!([0, 1].map(|n| leftovers.spares(&names[n], at(7, Some(0)))), [true, false]);
    }

    #[test]
    fn a_restart_keeps_the_names_and_the_deadline() {
        for count in [2, LISTED + 10] {
            let names = names(count);
            let status = json!({"ownerID": "us", "firstRead": having_found(&names).status("us", None)});
            let mut restarted = Leftovers::from_status(&view(&json!({"metadata": {}, "status": status})));
            restarted.note_read(names.iter().cloned(), true, at(5, Some(0)));
            assert!(names.iter().all(|name| restarted.spares(name, at(10, Some(0)))));
            assert!(!restarted.spares(&names[0], at(11, Some(0))));
        }
    }

    #[test]
    fn everything_is_spared_until_ten_minutes_after_the_crd_is_back() {
        let (mut leftovers, name) = (having_found(&[]), &names(1)[0]);
        let spared = [at(50, None), at(69, Some(60)), at(70, Some(60))].map(|clock| leftovers.spares(name, clock));
        assert_eq!(spared, [true, true, false]);
    }

    #[test]
    fn another_owner_id_has_a_first_read_of_its_own() {
        let (mut leftovers, names) = (having_found(&[]), names(1));
        leftovers.set_owner("restored");
        leftovers.note_read(names.iter().cloned(), true, at(30, Some(0)));
        assert!(leftovers.spares(&names[0], at(39, Some(0))));
    }
}
