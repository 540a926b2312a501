//! Removes a name's records from its earlier zone, after a parent or a child of that zone has entered `zones`.
//!
//! The records go only once the name is in order in its present zone, so that a move that fails takes no name away.

use std::collections::{BTreeSet, HashMap};

use super::{Rfc2136, records};
use crate::dns::{
    name::Name,
    providers::{
        Change, Error, Listing, Verb,
        registry::{NameRecords, ZoneData},
    },
    records::Type,
};

/// Our records that a listing has found outside their names' present zones.
#[derive(Default)]
pub struct Misplaced {
    /// The names whose present zone has not been read. They are not listed, because nobody knows what that zone holds.
    waiting: HashMap<Name, Vec<(Name, NameRecords)>>,
    /// The zones in which any were found, and the former zones that may have some but could not be read.
    pub zones: BTreeSet<Name>,
}

impl Rfc2136 {
    /// Puts a name's present zone after every zone that the name may have left: former zones come first, and parents
    /// before their children.
    pub(super) fn listing_order(&self) -> Vec<Name> {
        let mut zones = [&self.former_zones[..], &self.zones].concat();
        zones.sort_by_key(|zone| (self.zones.contains(zone), zone.len()));
        zones
    }

    /// Lists the names that belong to `zone`, and sets apart our records there that belong to another zone.
    pub(super) fn select(
        &self,
        zone: &Name,
        zone_data: &ZoneData,
        wanted: &[Name],
        misplaced: &mut Misplaced,
    ) -> Listing<NameRecords> {
        let belongs_here = |name: &Name| self.zone_of(name).as_ref() == Some(zone);
        let names = wanted.iter().chain(misplaced.waiting.keys()).filter(|name| belongs_here(name));
        let mut listing = self.registry.select(names, zone_data);
        for (name, records) in listing.held.extract_if(|name, _| !belongs_here(name)) {
            misplaced.waiting.entry(name).or_default().push((zone.clone(), records));
            misplaced.zones.insert(zone.clone());
        }
        for (name, records) in &mut listing.held {
            records.misplaced = misplaced.waiting.remove(name).unwrap_or_default();
        }
        listing
    }

    /// Extends what is `planned` for the name in its present zone with the removal of its misplaced records.
    pub(super) fn with_removal(
        &self,
        name: &Name,
        held: &NameRecords,
        is_wanted: bool,
        planned: Option<(Verb, NameRecords)>,
    ) -> Option<(Verb, NameRecords)> {
        // A listed child zone needs its delegation in the parent, although no binding may ask for NS records there.
        let is_delegation = held.misplaced.iter().any(|(_, records)| records.set(name, Type::Ns).is_some());
        if is_delegation && self.zones.contains(name) && !self.is_deleting {
            return planned;
        }
        let Some((release, _)) = held.misplaced.iter().find_map(|(_, records)| self.release(name, records)) else {
            return planned;
        };
        let (verb, new) = planned.unwrap_or_else(|| (if is_wanted { Verb::Change } else { release }, held.clone()));
        Some((verb, NameRecords { misplaced: Vec::new(), ..new }))
    }

    fn release(&self, name: &Name, records: &NameRecords) -> Option<(Verb, NameRecords)> {
        self.registry.plan(name, records, None).ok()?
    }

    /// Carries out the removal that [`Self::with_removal`] has added to a change, if any. A refusal is no failure of
    /// the name, and the next resync tries again.
    pub(super) async fn remove_misplaced(
        &mut self,
        Change { name, old, new, .. }: &Change<NameRecords>,
    ) -> Result<(), Error> {
        for (zone, old) in old.misplaced.iter().filter(|_| new.misplaced.is_empty()) {
            let Some((verb, new)) = self.release(name, old) else { continue };
            let change = Change { name: name.clone(), verb, old: old.clone(), new };
            match self.update(zone, |update| records::write(&change, update)).await {
                Ok(true) => {}
                Err(down @ Error::Down(_)) => return Err(down),
                Ok(false) | Err(Error::Rejected(_)) => {
                    tracing::warn!(%name, %zone, "the server refuses to remove a name from its earlier zone");
                }
            }
        }
        Ok(())
    }
}
