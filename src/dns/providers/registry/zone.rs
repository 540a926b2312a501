//! Record sets as a server stores them, whoever owns them.

use std::{collections::HashMap, fmt};

use super::marker::{self, Marker};
use crate::{
    api::reasons::dns::DnsReason,
    dns::{
        name::{self, Name},
        providers::hidden_by_delegation,
        records::{Data, ProviderError, Type, Value},
    },
};

/// A name from a provider's API, in the form that [`RecordSet::name`] has. Route 53 writes special
/// characters in octal. Of those, only `*` can occur in a name that Moorline publishes.
pub fn plain_name(name: &str) -> String {
    name.trim_end_matches('.').replace("\\052", "*").to_ascii_lowercase()
}

/// The data of one record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordData {
    Value(Value),
    /// A value that Moorline cannot represent or would spell differently, exactly as the server gave it.
    Raw(Box<str>),
    Alias(Box<AliasTarget>),
}

/// The target of a Route 53 alias record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AliasTarget {
    pub hosted_zone_id: String,
    pub dns_name: String,
    pub evaluate_target_health: bool,
}

/// The form that `moorline plan` shows.
impl fmt::Display for AliasTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "alias {} in the hosted zone {}", self.dns_name, self.hosted_zone_id)
    }
}

impl RecordData {
    pub fn txt(text: &str) -> Self {
        Self::Value(Data::txt(&[text]).into())
    }

    pub fn parse(type_: Type, text: &str) -> Self {
        Value::parse(type_, text).map_or_else(|_| Self::Raw(text.into()), Self::Value)
    }

    pub fn text(&self) -> String {
        match self {
            Self::Value(value) => value.to_string(),
            Self::Raw(text) => text.to_string(),
            Self::Alias(target) => target.to_string(),
        }
    }

    /// The value, however the server spells it.
    pub fn meaning(&self, type_: Type) -> Option<Value> {
        match self {
            Self::Value(value) => Some(value.clone()),
            Self::Raw(text) => Value::parse(type_, text).ok(),
            Self::Alias(_) => None,
        }
    }

    /// The joined strings of a TXT value.
    pub fn txt_content(&self) -> Option<String> {
        let Value::Data(data) = self.meaning(Type::Txt)? else { return None };
        (data.type_ == Type::Txt).then(|| String::from_utf8_lossy(&data.strings().collect::<Vec<_>>().concat()).into())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RecordSet {
    /// In lower case, with no final dot.
    pub name: String,
    pub type_: Type,
    pub ttl: u32,
    /// The traffic goes through Cloudflare's proxy.
    pub proxied: bool,
    /// Sorted.
    pub data: Vec<RecordData>,
}

impl RecordSet {
    pub fn alias(&self) -> Option<&AliasTarget> {
        if let [RecordData::Alias(target)] = &self.data[..] { Some(target) } else { None }
    }

    pub fn describe(&self) -> impl Iterator<Item = String> {
        let Self { name, type_, ttl, proxied, data } = self;
        let note = if *proxied { " (proxied)" } else { "" };
        data.iter().map(move |value| format!("{name} {ttl} {} {}{note}", type_.as_str(), value.text()))
    }
}

/// The record sets at one name, plus the TXT sets at other names that may be its markers.
#[derive(Clone, Debug, Default)]
pub struct NameRecords {
    pub sets: Vec<RecordSet>,
    /// The name also has records of a type that Moorline does not read.
    pub has_other_types: bool,
    /// The name has a DNAME record, which redirects every name below it.
    pub has_dname: bool,
    /// The name has records with a routing policy, which Moorline neither creates nor changes.
    pub has_routing_policy: bool,
    /// A record above the name keeps resolvers from seeing it.
    pub hidden: Option<Box<ProviderError>>,
    /// Our records for this name in another zone, where they were published before the provider's `zones` changed.
    pub misplaced: Vec<(Name, NameRecords)>,
}

impl NameRecords {
    pub fn set(&self, name: &str, type_: Type) -> Option<&RecordSet> {
        self.sets.iter().find(|set| set.name == name && set.type_ == type_)
    }

    pub fn at<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a RecordSet> {
        self.sets.iter().filter(move |set| set.name == name)
    }

    pub fn has_same_sets(&self, other: &Self) -> bool {
        self.sets.len() == other.sets.len() && self.sets.iter().all(|set| other.sets.contains(set))
    }

    /// Adds a value to its set, and returns the set. `ttl` applies only if the set is new.
    pub fn add(&mut self, name: &str, type_: Type, ttl: u32, value: RecordData) -> &mut RecordSet {
        let index = self.sets.iter().position(|set| set.type_ == type_ && set.name == name).unwrap_or_else(|| {
            // Most names have one set with one value, and a zone may have very many names.
            self.sets.reserve_exact(1);
            self.sets.push(RecordSet { name: name.into(), type_, ttl, proxied: false, data: Vec::with_capacity(1) });
            self.sets.len() - 1
        });
        let set = &mut self.sets[index];
        if let Err(position) = set.data.binary_search(&value) {
            set.data.insert(position, value);
        }
        set
    }

    /// Removes the values at a DNS name that `is_removed` picks, and the sets that this leaves empty.
    pub fn remove(&mut self, name: &str, is_removed: impl Fn(Type, &RecordData) -> bool) {
        for set in self.sets.iter_mut().filter(|set| set.name == name) {
            set.data.retain(|data| !is_removed(set.type_, data));
        }
        self.sets.retain(|set| !set.data.is_empty());
    }

    /// Moorline's markers for `name`, one for each writer. The error is the DNS name of a marker that cannot be read.
    pub fn markers(&self, name: &str) -> Result<Vec<Marker>, String> {
        let mut markers = Vec::<Marker>::new();
        for place in marker::places(name) {
            for data in self.set(&place, Type::Txt).into_iter().flat_map(|set| &set.data) {
                let Some(marker) = data.txt_content().and_then(|text| Marker::parse(&text)) else { return Err(place) };
                match markers.iter_mut().find(|known| known.has_same_writer(&marker)) {
                    Some(known) => known.merge(marker),
                    None => markers.push(marker),
                }
            }
        }
        Ok(markers)
    }

    pub fn describe(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.sets.iter().flat_map(RecordSet::describe).collect();
        for (zone, records) in &self.misplaced {
            lines.extend(records.describe().iter().map(|line| format!("{line} (in the zone {zone})")));
        }
        lines
    }
}

/// Records that were read from a server, by name. A name's markers are still under their own names here.
pub struct ZoneData {
    names: HashMap<String, NameRecords>,
    /// NS records at or above these names are a zone's own, and no delegation.
    apexes: Vec<Name>,
}

impl ZoneData {
    pub fn new(apexes: &[Name]) -> Self {
        Self { names: HashMap::new(), apexes: apexes.into() }
    }

    pub fn get(&self, name: &str) -> Option<&NameRecords> {
        self.names.get(name)
    }

    pub fn set(&self, name: &str, type_: Type) -> Option<&RecordSet> {
        self.get(name)?.set(name, type_)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.names.keys()
    }

    pub fn at(&mut self, name: &str) -> &mut NameRecords {
        self.names.entry(name.into()).or_default()
    }

    pub fn add(&mut self, name: &str, type_: Type, ttl: u32, value: RecordData) {
        if type_ == Type::Ns && self.apexes.iter().any(|apex| apex.is_in(name)) {
            self.at(name).has_other_types = true;
        } else {
            self.at(name).add(name, type_, ttl, value);
        }
    }

    /// The names between `name` and its apex, at which a delegation would hide it.
    pub fn possible_cuts<'a>(&self, name: &'a str) -> Vec<&'a str> {
        let is_below_apex = |parent: &&str| !self.apexes.iter().any(|apex| apex.is_in(parent));
        name::ancestors(name).take_while(is_below_apex).skip(1).collect()
    }

    /// Why a record at `name` would not resolve, if a record above it hides it.
    pub fn hidden(&self, name: &str) -> Option<ProviderError> {
        let is_cut = |parent: &&str| self.get(parent).is_some_and(|held| held.set(parent, Type::Ns).is_some());
        if let Some(cut) = self.possible_cuts(name).into_iter().rfind(is_cut) {
            return Some(hidden_by_delegation(cut));
        }
        let parent =
            name::ancestors(name).skip(1).find(|parent| self.get(parent).is_some_and(|held| held.has_dname))?;
        let remedy = "Publish the name below the DNAME's target, or remove the DNAME.";
        let message =
            format!("A DNAME record redirects all names below {parent}, so this name would not resolve. {remedy}");
        Some(ProviderError::new(DnsReason::ProviderError, message))
    }
}
