//! Tracks which records Moorline owns in a zone that others write to as well, like external-dns's TXT registry.
//!
//! Each published name has a TXT record, its marker, with the owner ID, the DnsProvider and what they own there.
//! Moorline changes only the records that one of its markers lists, or that `spec.adopt` lets it take over. This file
//! gathers a name's records and markers from what a provider has read, and `plan.rs` decides on them.

mod change;
mod conflict;
pub mod external_dns;
pub mod marker;
mod plan;
#[cfg(test)]
mod tests;
mod zone;

use std::collections::HashMap;

pub use change::stages;
use marker::Marker;
pub use plan::Wanted;
pub use zone::{AliasTarget, NameRecords, RecordData, RecordSet, ZoneData, plain_name};

use super::{Listing, Setup};
use crate::{
    api::{Adoption, DeletionPolicy},
    dns::{
        name::{self, Name},
        records::Type,
    },
};

const MARKER_TTL: u32 = 300;

/// Plans the changes of one DnsProvider under one owner ID.
#[derive(Clone, Default)]
pub struct Registry {
    /// The marker that this provider writes, with nothing listed.
    own: Marker,
    adoption: Adoption,
    share_with: Vec<String>,
    /// The provider's zones, present and former.
    zones: Vec<Name>,
    /// The name of the server's own zone, if the provider has read it. `zones` may be only parts of it.
    pub apex: Option<Name>,
    allows_delegations: bool,
    /// external-dns's owner ID, while the provider is being deleted with `deletionPolicy: HandBack`.
    hand_back_to: Option<String>,
    /// Only `moorline plan` shows those sets, and finding them takes a pass over the whole zone.
    lists_adoptable: bool,
}

/// A record set that belongs to one of `adopt.owners`.
pub struct AdoptableSet {
    pub owner: String,
    pub set: RecordSet,
}

impl Registry {
    pub fn new(setup: &Setup) -> Self {
        let (provider, spec) = (setup.provider, &setup.provider.spec);
        let trimmed = |owners: &[String]| owners.iter().map(|owner| owner.trim().to_owned()).collect::<Vec<_>>();
        let mut adoption = spec.adopt.clone().unwrap_or_default();
        adoption.owners = trimmed(&adoption.owners);
        let hands_back = provider.deleting && spec.deletion_policy == DeletionPolicy::HandBack;
        Self {
            own: Marker::new(setup.owner, &provider.name),
            share_with: trimmed(&spec.share_with),
            zones: [&provider.zones[..], &provider.former_zones].concat(),
            apex: None,
            allows_delegations: provider.allows_type(Type::Ns),
            hand_back_to: adoption.owners.first().filter(|_| hands_back).cloned(),
            lists_adoptable: setup.writer.is_none(),
            adoption,
        }
    }

    fn may_adopt(&self, owner: &str) -> bool {
        self.adoption.owners.iter().any(|listed| listed == owner)
    }

    fn can_store(&self, place: &str) -> bool {
        self.zones.iter().chain(&self.apex).any(|zone| name::is_in(place, zone))
    }

    /// The other names to read in order to find external-dns's markers for `name`.
    pub fn external_dns_marker_names(&self, name: &Name, held: &NameRecords) -> Vec<String> {
        let markers = if self.hand_back_to.is_some() { Vec::new() } else { held.markers(name).unwrap_or_default() };
        let is_moorlines = |set: &RecordSet| markers.iter().any(|marker| marker.owns(set.type_, &set.data[0]));
        let sets = held.at(name).filter(|set| !is_moorlines(set));
        let mut places: Vec<_> = sets.flat_map(|set| external_dns::places_of(&self.adoption, set)).collect();
        places.retain(|place| **place != **name && self.can_store(place));
        places.sort();
        places.dedup();
        places
    }

    /// For a provider that reads all types of one DNS name at a time: the names that must be read next in order to
    /// plan `name`, given that `zone_data` has an entry for each name that was read.
    pub fn names_to_read(&self, name: &Name, zone_data: &ZoneData) -> Vec<String> {
        let [place, delegation_place] = marker::places(name);
        let held = self.held(name, zone_data);
        let mut names = vec![name.to_string(), place];
        names.extend(zone_data.possible_cuts(name).into_iter().map(String::from));
        names.extend(self.external_dns_marker_names(name, &held));
        if (self.allows_delegations || held.set(name, Type::Ns).is_some()) && self.can_store(&delegation_place) {
            names.push(delegation_place);
        }
        names.retain(|name| name.len() <= name::MAX_BYTES && zone_data.get(name).is_none());
        names
    }

    /// Gathers the records at `name` and its markers.
    pub fn held(&self, name: &Name, zone_data: &ZoneData) -> NameRecords {
        let txt_set = |place: &String| zone_data.set(place, Type::Txt).cloned();
        let mut held = zone_data.get(name).cloned().unwrap_or_default();
        held.hidden = zone_data.hidden(name).map(Box::new);
        held.sets.extend(marker::places(name).iter().filter_map(txt_set));
        let others = self.external_dns_marker_names(name, &held);
        held.sets.extend(others.iter().filter_map(txt_set));
        held.sets.shrink_to_fit();
        held
    }

    /// Gathers the records of each wanted name, and of each other name that has our marker.
    pub fn select<'a>(&self, wanted: impl Iterator<Item = &'a Name>, zone_data: &ZoneData) -> Listing<NameRecords> {
        let mut selected: HashMap<_, _> = wanted.map(|name| (name.clone(), self.held(name, zone_data))).collect();
        for name in zone_data.names().filter_map(|place| marker::subject(place)) {
            if selected.contains_key(&name) {
                continue;
            }
            let held = self.held(&name, zone_data);
            if held.markers(&name).unwrap_or_default().iter().any(|marker| marker.has_same_writer(&self.own)) {
                selected.insert(name, held);
            }
        }
        let adoptable = if self.lists_adoptable { self.adoptable(zone_data) } else { Vec::new() };
        Listing { adoptable, ..Listing::complete(selected) }
    }

    fn adoptable(&self, zone_data: &ZoneData) -> Vec<AdoptableSet> {
        let mut found = Vec::new();
        let names = zone_data.names().filter_map(|name| Name::parse(name).ok());
        for name in names.filter(|name| name.zone_among(&self.zones).is_some()) {
            let held = self.held(&name, zone_data);
            let markers = held.markers(&name).unwrap_or_default();
            for set in held.at(&name) {
                let by_moorline =
                    markers.iter().filter(|marker| set.data.iter().any(|data| marker.owns(set.type_, data)));
                let by_external_dns = external_dns::markers_of(&self.adoption, set, &held);
                let mut owners =
                    by_moorline.map(|marker| &marker.owner).chain(by_external_dns.iter().map(|found| &found.2));
                if let Some(owner) = owners.find(|owner| self.may_adopt(owner) && **owner != self.own.owner) {
                    found.push(AdoptableSet { owner: owner.clone(), set: set.clone() });
                }
            }
        }
        found
    }
}
