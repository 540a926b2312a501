//! Delays the deletion of leftovers while a restore may be under way.
//!
//! A leftover is a name that has Moorline's marker but that no DnsBinding wants. Normally it is deleted at once. After
//! a restore its binding may simply not be back yet, so it is spared for a grace period in two cases:
//!
//! - The first read of the provider found it. `status.firstRead` records these names, to survive a restart.
//! - The DnsBinding CRD is missing or was just reinstalled, which means that all bindings were deleted with it.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use super::name::Name;
use crate::{
    api::{FirstRead, reasons::dns::DnsReason},
    controller::conditions::{self, READY},
    k8s::{
        cache::{RESTORE_GRACE, end_of_restore_grace},
        view,
    },
};

/// How many spared names the status lists.
const MAX_LISTED: usize = 64;

/// The times that the grace periods depend on.
#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Timestamp,
    /// When the DnsBinding CRD was created. `None` while the CRD is absent or being deleted.
    pub crd_installed_at: Option<Timestamp>,
}

/// The spared leftovers of one provider.
#[derive(Default)]
pub struct Leftovers {
    /// The owner ID under which the provider was first read.
    owner: Option<String>,
    first_read: Option<Timestamp>,
    spared: BTreeSet<Name>,
    /// The status listed only some of the spared names, so the next read must find the rest.
    status_was_truncated: bool,
    /// No read has covered every zone yet, so what the next read finds is spared too.
    has_unread_zone: bool,
}

impl Leftovers {
    pub fn from_status(provider: &view::DnsProvider) -> Self {
        let (status, created) = (&provider.status, provider.meta.created);
        // A status that is older than its object came from a backup, and says nothing about this cluster.
        let was_connected = conditions::reason_of(&status.conditions, READY) == Some(DnsReason::Connected)
            && conditions::find(&status.conditions, READY).is_some_and(|ready| ready.last_transition_time.0 >= created);
        match &status.first_read {
            Some(first) if first.time.0 >= created => Self {
                owner: status.owner_id.clone(),
                first_read: Some(first.time.0),
                spared: first.spared.iter().filter_map(|name| Name::parse(name).ok()).collect(),
                status_was_truncated: first.spared_count as usize > first.spared.len(),
                has_unread_zone: first.incomplete,
            },
            // A release from before `status.firstRead` has been using this provider, so the first read is long past.
            None if status.owner_id.is_none() && was_connected => Self { first_read: Some(created), ..Self::default() },
            _ => Self::default(),
        }
    }

    /// Starts over if the owner ID has changed, because the records of the new ID have not been read yet.
    pub fn set_owner(&mut self, owner: &str) {
        if self.is_for_another_owner(owner) {
            *self = Self::default();
        }
        self.owner = Some(owner.into());
    }

    fn is_for_another_owner(&self, owner: &str) -> bool {
        self.owner.as_ref().is_some_and(|known| known != owner)
    }

    /// Records the leftovers that a read has found. `is_whole` says whether the read covered every zone.
    pub fn note_read(&mut self, unwanted: impl Iterator<Item = Name>, is_whole: bool, clock: Clock) {
        let unwanted: BTreeSet<_> = unwanted.collect();
        if self.awaits_full_read() {
            self.spared.extend(unwanted.iter().cloned());
            self.has_unread_zone = !is_whole;
        }
        self.first_read.get_or_insert(conditions::stored(clock.now).0);
        self.status_was_truncated = false;
        // The others are forgotten when they are deleted. A binding that came back late may still be waiting for one.
        // A partial read may have missed that one, which is harmless only while every record counts as restored.
        if (is_whole || self.has_unread_zone) && self.until(clock).is_none() {
            self.spared.retain(|name| unwanted.contains(name));
        }
    }

    /// The end of the grace period after the loss of the DnsBinding CRD, if that period is running.
    fn crd_grace_end(&self, clock: Clock) -> Option<Timestamp> {
        let installed = clock.crd_installed_at.unwrap_or(clock.now);
        let was_lost = clock.crd_installed_at.is_none() || self.first_read.is_some_and(|first| installed > first);
        let end = end_of_restore_grace(installed);
        (was_lost && clock.now < end).then_some(end)
    }

    /// When the last running grace period ends. `None` if none is running.
    pub fn until(&self, clock: Clock) -> Option<Timestamp> {
        let first_read_grace = match self.first_read.map(end_of_restore_grace) {
            Some(end) if clock.now < end && !self.spared.is_empty() => Some(end),
            _ => None,
        };
        first_read_grace.max(self.crd_grace_end(clock))
    }

    /// Whether this leftover must not be deleted yet.
    pub fn spares(&mut self, name: &Name, clock: Clock) -> bool {
        if self.first_read.is_none() || self.status_was_truncated {
            return true;
        }
        if self.crd_grace_end(clock).is_some() {
            self.spared.insert(name.clone());
        }
        self.until(clock).is_some() && self.spared.contains(name)
    }

    /// Whether the provider's records at this name may be from a backup. If not, this cluster has published them.
    pub fn may_be_from_backup(&self, name: &Name, clock: Clock) -> bool {
        // A binding that comes back at the end of the CRD's grace period then has a grace period of its own.
        let earlier = Clock { now: clock.now.checked_sub(RESTORE_GRACE).unwrap_or(clock.now), ..clock };
        self.awaits_full_read() || self.spared.contains(name) || self.crd_grace_end(earlier).is_some()
    }

    fn awaits_full_read(&self) -> bool {
        self.first_read.is_none() || self.status_was_truncated || self.has_unread_zone
    }

    /// Stops sparing a name that a binding wants again, or that is being deleted. Returns whether it was spared.
    pub fn forget(&mut self, name: &Name) -> bool {
        self.spared.remove(name)
    }

    /// The value of `status.firstRead`. `None` until the provider has been read under this owner ID.
    pub fn status(&self, owner: &str, earlier: Option<&FirstRead>) -> Option<FirstRead> {
        if self.is_for_another_owner(owner) {
            return None;
        }
        if self.status_was_truncated {
            return earlier.cloned();
        }
        Some(FirstRead {
            time: conditions::stored(self.first_read?),
            spared_count: self.spared.len() as u32,
            spared: self.spared.iter().take(MAX_LISTED).map(ToString::to_string).collect(),
            incomplete: self.has_unread_zone,
        })
    }

    /// A sentence for the provider's `Ready` message, if any names are spared.
    pub fn remark(&self, clock: Clock) -> Option<String> {
        if self.spared.is_empty() {
            return None;
        }
        let until = self.until(clock)?;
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

    /// The state after a first read, in minute 1, that found these leftovers.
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
    fn a_spared_name_that_is_gone_is_forgotten_although_one_zone_can_never_be_listed() {
        let mut leftovers = Leftovers::default();
        leftovers.note_read(names(1).into_iter(), false, at(1, Some(0)));
        leftovers.note_read(std::iter::empty(), false, at(15, Some(0)));
        let status = leftovers.status("us", None).unwrap();
        assert_eq!((status.spared_count, status.incomplete), (0, true));
    }

    #[test]
    fn a_restart_keeps_the_names_and_the_deadline() {
        for count in [2, MAX_LISTED + 10] {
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
    fn a_binding_that_comes_back_late_still_finds_its_name_to_be_from_a_backup() {
        let names = names(2);
        let mut leftovers = having_found(&names[..1]);
        leftovers.note_read(std::iter::empty(), false, at(12, Some(0)));
        leftovers.note_read(names.iter().cloned(), true, at(15, Some(0)));
        assert_eq!([0, 1].map(|n| leftovers.may_be_from_backup(&names[n], at(15, Some(0)))), [true, false]);
        let after_crd_loss = [at(50, None), at(79, Some(60)), at(80, Some(60))];
        assert_eq!(after_crd_loss.map(|clock| leftovers.may_be_from_backup(&names[1], clock)), [true, true, false]);
    }

    #[test]
    fn another_owner_id_has_a_first_read_of_its_own() {
        let (mut leftovers, names) = (having_found(&[]), names(1));
        leftovers.set_owner("restored");
        leftovers.note_read(names.iter().cloned(), true, at(30, Some(0)));
        assert!(leftovers.spares(&names[0], at(39, Some(0))));
    }
}
