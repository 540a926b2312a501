//! Tracks which records Moorline owns in a zone that others write to as well, like external-dns's TXT registry.
//!
//! Each published name has a TXT record, its marker, with the owner ID, the DnsProvider and the record types.
//! Moorline changes only the records that one of its markers lists, or that `spec.adopt` lets it take over.

pub mod marker;
#[cfg(test)]
mod tests;
mod zone;

use std::collections::HashMap;

use marker::Marker;
pub use zone::{AliasTarget, NameRecords, RecordData, RecordSet, ZoneData};

use super::{DesiredRecords, Planned, Setup, Verb, held_by};
use crate::{
    api::{Adoption, reasons::dns::DnsReason},
    dns::{
        name::{self, Name},
        records::{ProviderError, Type},
    },
};

const MARKER_TTL: u32 = 300;

/// Plans the changes of one DnsProvider under one owner ID.
#[derive(Clone)]
pub struct Registry {
    /// The marker that this provider writes, without its types.
    own: Marker,
    adoption: Adoption,
}

fn conflict(message: String) -> ProviderError {
    ProviderError::new(DnsReason::Conflict, message)
}

impl Registry {
    pub fn new(setup: &Setup) -> Self {
        let adoption = setup.provider.spec.adopt.clone().unwrap_or_default();
        Self { own: Marker::new(setup.owner, &setup.provider.name), adoption }
    }

    fn is_own(&self, marker: &Marker) -> bool {
        (&marker.owner, &marker.provider) == (&self.own.owner, &self.own.provider)
    }

    fn external_dns_places_for(&self, set: &RecordSet) -> Vec<String> {
        let is_alias = matches!(set.data[..], [RecordData::Alias(_)]);
        marker::external_dns_places(&self.adoption, &set.name, set.type_, is_alias)
    }

    /// The other names to read in order to find external-dns's markers for `name`. Empty if Moorline has marked it.
    pub fn external_dns_marker_names(&self, name: &Name, held: &NameRecords) -> Vec<String> {
        if held.marker(name).is_some() {
            return Vec::new();
        }
        let is_valid =
            |place: &str| place.len() <= name::MAX_BYTES && place.split('.').all(|label| matches!(label.len(), 1..=63));
        let mut places: Vec<_> = held.published(name).flat_map(|set| self.external_dns_places_for(set)).collect();
        places.retain(|place| **place != **name && is_valid(place));
        places.sort();
        places.dedup();
        places
    }

    /// Gathers the records at `name` and its markers.
    pub fn held(&self, name: &Name, zone_data: &ZoneData) -> NameRecords {
        let txt_set = |place: &str| zone_data.get(place).and_then(|held| held.set(place, Type::Txt)).cloned();
        let mut held = zone_data.get(name).cloned().unwrap_or_default();
        held.sets.extend(txt_set(&marker::place(name)));
        let others = self.external_dns_marker_names(name, &held);
        held.sets.extend(others.iter().filter_map(|place| txt_set(place)));
        held.sets.shrink_to_fit();
        held
    }

    /// Gathers the records of each wanted name, and of each other name that has our marker.
    pub fn select<'a>(
        &self,
        wanted: impl Iterator<Item = &'a Name>,
        zone_data: &ZoneData,
    ) -> HashMap<Name, NameRecords> {
        let mut selected: HashMap<_, _> = wanted.map(|name| (name.clone(), self.held(name, zone_data))).collect();
        for name in zone_data.names().filter_map(|place| marker::subject(place)) {
            if selected.contains_key(&name) {
                continue;
            }
            let held = self.held(&name, zone_data);
            if held.marker(&name).is_some_and(|marker| self.is_own(&marker)) {
                selected.insert(name, held);
            }
        }
        selected
    }

    /// See [`super::Provider::plan`].
    pub fn plan(&self, name: &Name, held: &NameRecords, wanted: Option<&DesiredRecords>) -> Planned<NameRecords> {
        let (place, marker) = (marker::place(name), held.marker(name));
        let is_own = marker.as_ref().is_some_and(|marker| self.is_own(marker));
        if wanted.is_none() && !is_own {
            return Ok(None);
        }
        let mut new = held.clone();
        let (verb, owned_types) = match marker {
            Some(marker) if is_own => (Verb::Change, marker.types),
            // Another DnsProvider of this cluster wrote the name. It is free unless a binding still uses it there.
            Some(marker) if marker.owner == self.own.owner => {
                let mut others = wanted.iter().flat_map(|wanted| &wanted.other_providers);
                match others.find(|other| Marker::new("", other).provider == marker.provider) {
                    Some(other) => return Err(held_by(other)),
                    None => (Verb::Adopt, marker.types),
                }
            }
            Some(marker) => {
                self.check_adoptable("Moorline", &marker.owner)?;
                (Verb::Adopt, marker.types)
            }
            None if held.set(&place, Type::Txt).is_some() => {
                return Err(conflict(format!("{place} holds a marker that this release cannot read. Remove it.")));
            }
            None => self.adopt_from_external_dns(name, held, &mut new)?,
        };
        // Remove what is ours, which leaves only the records of others. Then add the desired records and marker.
        new.sets.retain(|set| set.name != place && !(*set.name == **name && owned_types.contains(&set.type_)));
        let Some(DesiredRecords { records, .. }) = wanted else { return Ok(Some((Verb::Delete, new))) };

        let types: Vec<_> = records.sets().map(|(type_, _)| type_).collect();
        check_no_conflict(name, &new, &types, is_own)?;
        new.sets.extend(records.sets().map(|(type_, values)| {
            let data = values.iter().cloned().map(RecordData::Value).collect();
            RecordSet { name: name.to_string(), type_, ttl: records.ttl, data }
        }));
        let text = Marker { types, ..self.own.clone() }.to_string();
        let data = vec![RecordData::Txt([text.as_bytes().into()].into())];
        let ttl = held.set(&place, Type::Txt).map_or(MARKER_TTL, |set| set.ttl);
        new.sets.push(RecordSet { name: place, type_: Type::Txt, ttl, data });
        new.sets.shrink_to_fit();
        let is_same = new.sets.len() == held.sets.len() && new.sets.iter().all(|set| held.sets.contains(set));
        Ok((!is_same).then_some((verb, new)))
    }

    fn check_adoptable(&self, tool: &str, owner: &str) -> Result<(), ProviderError> {
        if self.adoption.owners.iter().any(|listed| listed.trim() == owner) {
            return Ok(());
        }
        Err(conflict(format!(
            "The name belongs to {tool} with the owner ID {owner:?}. To take it over, add that ID to adopt.owners."
        )))
    }

    /// Removes external-dns's markers from `new`, and returns the record types that they covered.
    fn adopt_from_external_dns(
        &self,
        name: &Name,
        held: &NameRecords,
        new: &mut NameRecords,
    ) -> Result<(Verb, Vec<Type>), ProviderError> {
        let mut types = Vec::new();
        for set in held.published(name) {
            for txt_set in self.external_dns_places_for(set).iter().filter_map(|place| held.set(place, Type::Txt)) {
                for value in &txt_set.data {
                    let text = value.text();
                    let Some(owner) = marker::external_dns_owner(&text) else { continue };
                    self.check_adoptable("external-dns", owner)?;
                    types.push(set.type_);
                    for marker_set in new.sets.iter_mut().filter(|set| set.name == txt_set.name) {
                        marker_set.data.retain(|other| other != value);
                    }
                }
            }
        }
        new.sets.retain(|set| !set.data.is_empty());
        Ok((if types.is_empty() { Verb::Create } else { Verb::Adopt }, types))
    }
}

/// Checks that records of these `types` can be added beside `foreign`, the records that are not ours.
fn check_no_conflict(name: &Name, foreign: &NameRecords, types: &[Type], is_own: bool) -> Result<(), ProviderError> {
    if marker::place(name).len() > name::MAX_BYTES {
        let message = "The name leaves no room for its marker. Shorten it to 243 bytes.";
        return Err(ProviderError::new(DnsReason::InvalidName, message));
    }
    let wants_cname = types.contains(&Type::Cname);
    // A CNAME allows nothing beside it. A name that is not ours yet must have no foreign address, CNAME or SRV.
    let is_in_the_way = |set: &&RecordSet| match set.type_ {
        Type::Txt => wants_cname,
        type_ => !is_own || wants_cname || type_ == Type::Cname || types.contains(&type_),
    };
    let obstacle =
        foreign.sets.iter().filter(|set| *set.name == **name).filter(is_in_the_way).map(|set| set.type_).min();
    let what = match obstacle {
        Some(type_) => format!("a record of type {}", type_.as_str()),
        None if foreign.has_routing_policy => "a record with a routing policy".into(),
        None if wants_cname && foreign.has_other_types => "a record, beside which no CNAME can stand,".into(),
        None => return Ok(()),
    };
    let remedy = "Remove that record, or choose another name.";
    Err(conflict(format!("The server has {what} at this name that is not Moorline's. {remedy}")))
}
