//! What RFC 2136 and Route 53 share: a zone that others write to as well, in which markers say what is ours.

pub mod marker;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use marker::Marker;

use super::{Change, Planned, Setup, Verb, held_by};
use crate::{
    api::{Adoption, reasons::dns::DnsReason},
    dns::{
        model::DesiredRecords,
        name,
        name::Name,
        records::{ProviderError, Type, Value},
    },
};

const MARKER_TTL: u32 = 300;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Datum {
    Value(Value),
    Txt(Box<[Box<[u8]>]>),
    /// A value that Moorline would not have written so, in the server's own words.
    Raw(Box<str>),
    /// Route 53's AliasTarget element.
    Alias(Box<str>),
}

impl Datum {
    pub fn text(&self) -> String {
        match self {
            Self::Value(value) => value.to_string(),
            Self::Txt(strings) => format!("\"{}\"", String::from_utf8_lossy(&strings.concat())),
            Self::Raw(text) | Self::Alias(text) => text.to_string(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RecordSet {
    /// In lower case, with no final dot.
    pub name: String,
    pub type_: Type,
    pub ttl: u32,
    /// Sorted.
    pub data: Vec<Datum>,
}

/// The record sets at one name, and those elsewhere that may mark them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    pub sets: Vec<RecordSet>,
    /// The name also has records of a type that Moorline does not read.
    pub has_other_types: bool,
    /// It has records under a routing policy, which Moorline neither makes nor changes.
    pub is_routed: bool,
}

impl Held {
    pub fn set(&self, name: &str, type_: Type) -> Option<&RecordSet> {
        self.sets.iter().find(|set| set.name == name && set.type_ == type_)
    }

    fn published<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a RecordSet> {
        self.sets.iter().filter(move |set| set.name == name && set.type_ != Type::Txt)
    }

    fn marker(&self, name: &str) -> Option<Marker> {
        match &self.set(&marker::place(name), Type::Txt)?.data[..] {
            [only] => Marker::parse(&only.text()),
            _ => None,
        }
    }

    /// Whether a set is a Moorline marker, or one that the name's marker lists.
    pub fn is_marked(&self, name: &str, set: &RecordSet) -> bool {
        self.marker(name).is_some_and(|marker| set.name == marker::place(name) || marker.types.contains(&set.type_))
    }

    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for RecordSet { name, type_, ttl, data } in &self.sets {
            lines.extend(data.iter().map(|datum| format!("{name} {ttl} {} {}", type_.as_str(), datum.text())));
        }
        lines
    }
}

/// What a server has said, each name with its own sets alone.
#[derive(Default)]
pub struct Listing(HashMap<String, Held>);

impl Listing {
    pub fn at(&mut self, name: &str) -> &mut Held {
        self.0.entry(name.into()).or_default()
    }

    pub fn add(&mut self, name: &str, type_: Type, ttl: u32, datum: Datum) {
        let sets = &mut self.at(name).sets;
        match sets.iter_mut().find(|set| set.type_ == type_) {
            Some(set) => drop(set.data.binary_search(&datum).map_err(|index| set.data.insert(index, datum))),
            None => {
                // Most names have one set, and a zone may have very many names.
                sets.reserve_exact(1);
                sets.push(RecordSet { name: name.into(), type_, ttl, data: vec![datum] });
            }
        }
    }
}

impl Change<Held> {
    /// The sets to take away, the marker always among them: naming it makes the change fail if it has moved.
    pub fn removed(&self) -> impl Iterator<Item = &RecordSet> {
        self.old.sets.iter().filter(|set| !self.new.sets.contains(set) || set.name == marker::place(&self.name))
    }

    pub fn added(&self) -> impl Iterator<Item = &RecordSet> {
        self.new.sets.iter().filter(|set| !self.old.sets.contains(set) || set.name == marker::place(&self.name))
    }
}

/// Decides what may be changed.
#[derive(Clone)]
pub struct Ownership {
    own: Marker,
    adoption: Adoption,
}

fn conflict(message: String) -> ProviderError {
    ProviderError::new(DnsReason::Conflict, message)
}

impl Ownership {
    pub fn new(setup: &Setup) -> Self {
        let adoption = setup.provider.spec.adopt.clone().unwrap_or_default();
        Self { own: Marker::new(setup.owner, &setup.provider.name), adoption }
    }

    fn is_own(&self, marker: &Marker) -> bool {
        (&marker.owner, &marker.provider) == (&self.own.owner, &self.own.provider)
    }

    fn places_for(&self, set: &RecordSet) -> Vec<String> {
        let is_alias = matches!(set.data[..], [Datum::Alias(_)]);
        marker::external_dns_places(&self.adoption, &set.name, set.type_, is_alias)
    }

    /// Where else markers for `name` may be, given what is at it and at its marker's place.
    pub fn other_places(&self, name: &Name, held: &Held) -> Vec<String> {
        let unmarked = held.published(name).filter(|_| held.marker(name).is_none());
        let mut places: Vec<_> = unmarked.flat_map(|set| self.places_for(set)).collect();
        let is_name =
            |place: &str| place.len() <= name::MAX_BYTES && place.split('.').all(|l| matches!(l.len(), 1..=63));
        places.retain(|place| **place != **name && is_name(place));
        places.sort();
        places.dedup();
        places
    }

    pub fn held(&self, name: &Name, listing: &Listing) -> Held {
        let texts = |place: &str| listing.0.get(place).and_then(|held| held.set(place, Type::Txt)).cloned();
        let mut held = listing.0.get(&**name).cloned().unwrap_or_default();
        held.sets.extend(texts(&marker::place(name)));
        let others = self.other_places(name, &held);
        held.sets.extend(others.iter().filter_map(|place| texts(place)));
        held.sets.shrink_to_fit();
        held
    }

    /// What is at each wanted name, and at each that is marked as ours.
    pub fn surveyed<'a>(&self, wanted: impl Iterator<Item = &'a Name>, listing: &Listing) -> HashMap<Name, Held> {
        let mut surveyed: HashMap<_, _> = wanted.map(|name| (name.clone(), self.held(name, listing))).collect();
        for name in listing.0.keys().filter_map(|place| marker::subject(place)) {
            if surveyed.contains_key(&name) {
                continue;
            }
            let held = self.held(&name, listing);
            if held.marker(&name).is_some_and(|marker| self.is_own(&marker)) {
                surveyed.insert(name, held);
            }
        }
        surveyed
    }

    pub fn plan(&self, name: &Name, held: &Held, wanted: Option<&DesiredRecords>) -> Planned<Held> {
        let (place, marker) = (marker::place(name), held.marker(name));
        let is_own = marker.as_ref().is_some_and(|marker| self.is_own(marker));
        if wanted.is_none() && !is_own {
            return Ok(None);
        }
        let mut new = held.clone();
        let (verb, owned) = match marker {
            Some(marker) if is_own => (Verb::Change, marker.types),
            Some(marker) if marker.owner == self.own.owner => {
                let mut rivals = wanted.iter().flat_map(|wanted| &wanted.other_providers);
                match rivals.find(|rival| Marker::new("", rival).provider == marker.provider) {
                    Some(rival) => return Err(held_by(rival)),
                    None => (Verb::Adopt, marker.types),
                }
            }
            Some(marker) => self.may_adopt("Moorline", &marker.owner).map(|()| (Verb::Adopt, marker.types))?,
            None if held.set(&place, Type::Txt).is_some() => {
                return Err(conflict(format!("{place} holds a marker that this release cannot read. Remove it.")));
            }
            None => self.take_from_external_dns(name, held, &mut new)?,
        };
        new.sets.retain(|set| set.name != place && !(*set.name == **name && owned.contains(&set.type_)));
        let Some(DesiredRecords { records, .. }) = wanted else { return Ok(Some((Verb::Delete, new))) };

        let types: Vec<_> = records.sets().map(|(type_, _)| type_).collect();
        check_room(name, &new, &types, is_own)?;
        new.sets.extend(records.sets().map(|(type_, values)| {
            let data = values.iter().cloned().map(Datum::Value).collect();
            RecordSet { name: name.to_string(), type_, ttl: records.ttl, data }
        }));
        let text = Marker { types, ..self.own.clone() }.to_string();
        let data = vec![Datum::Txt([text.as_bytes().into()].into())];
        let ttl = held.set(&place, Type::Txt).map_or(MARKER_TTL, |set| set.ttl);
        new.sets.push(RecordSet { name: place, type_: Type::Txt, ttl, data });
        new.sets.shrink_to_fit();
        let is_same = new.sets.len() == held.sets.len() && new.sets.iter().all(|set| held.sets.contains(set));
        Ok((!is_same).then_some((verb, new)))
    }

    fn may_adopt(&self, tool: &str, owner: &str) -> Result<(), ProviderError> {
        if self.adoption.owners.iter().any(|listed| listed.trim() == owner) {
            return Ok(());
        }
        Err(conflict(format!(
            "It belongs to {tool} with the owner ID {owner:?}. To take it, add that to adopt.owners."
        )))
    }

    /// Takes external-dns's markers out of `new`, and returns the types that they stood for.
    fn take_from_external_dns(
        &self,
        name: &Name,
        held: &Held,
        new: &mut Held,
    ) -> Result<(Verb, Vec<Type>), ProviderError> {
        let mut types = Vec::new();
        for set in held.published(name) {
            for texts in self.places_for(set).iter().filter_map(|place| held.set(place, Type::Txt)) {
                for datum in &texts.data {
                    let text = datum.text();
                    let Some(owner) = marker::external_dns_owner(&text) else { continue };
                    self.may_adopt("external-dns", owner)?;
                    types.push(set.type_);
                    new.sets
                        .iter_mut()
                        .filter(|set| set.name == texts.name)
                        .for_each(|set| set.data.retain(|d| d != datum));
                }
            }
        }
        new.sets.retain(|set| !set.data.is_empty());
        Ok((if types.is_empty() { Verb::Create } else { Verb::Adopt }, types))
    }
}

/// Whether `types` can stand beside `foreign`, which is all that is not ours.
fn check_room(name: &Name, foreign: &Held, types: &[Type], is_own: bool) -> Result<(), ProviderError> {
    const CURE: &str = "Remove that, or choose another name.";
    if marker::place(name).len() > name::MAX_BYTES {
        return Err(ProviderError::new(
            DnsReason::InvalidName,
            "It leaves no room for its marker. Shorten it to 243 bytes.",
        ));
    }
    let wants_cname = types.contains(&Type::Cname);
    let is_in_the_way = |set: &&RecordSet| match set.type_ {
        Type::Txt => wants_cname,
        type_ => !is_own || wants_cname || type_ == Type::Cname || types.contains(&type_),
    };
    let obstacle =
        foreign.sets.iter().filter(|set| *set.name == **name).filter(is_in_the_way).map(|set| set.type_).min();
    let what = match obstacle {
        Some(type_) => format!("a record of type {}", type_.as_str()),
        None if foreign.is_routed => "a record with a routing policy".into(),
        None if wants_cname && foreign.has_other_types => "a record, beside which no CNAME can stand,".into(),
        None => return Ok(()),
    };
    Err(conflict(format!("The server has {what} at this name that is not Moorline's. {CURE}")))
}
