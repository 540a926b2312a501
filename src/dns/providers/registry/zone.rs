//! Record sets as a server stores them, whoever owns them.

use std::{collections::HashMap, fmt};

use super::marker::{self, Marker};
use crate::dns::{
    providers::Change,
    records::{Type, Value},
};

/// The data of one record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordData {
    Value(Value),
    /// The strings of a TXT record.
    Txt(Box<[Box<[u8]>]>),
    /// A value that Moorline cannot represent or would spell differently, exactly as the server gave it.
    Raw(Box<str>),
    Alias(Box<AliasTarget>),
}

/// The target of a Route 53 alias record. Moorline creates none, but deletes one when it adopts the name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AliasTarget {
    pub hosted_zone_id: String,
    pub dns_name: String,
    pub evaluate_target_health: bool,
}

/// The form that `moorline plan` shows.
impl fmt::Display for AliasTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hosted_zone_id, dns_name, evaluate_target_health } = self;
        write!(f, "<HostedZoneId>{hosted_zone_id}</HostedZoneId><DNSName>{dns_name}</DNSName>")?;
        write!(f, "<EvaluateTargetHealth>{evaluate_target_health}</EvaluateTargetHealth>")
    }
}

impl RecordData {
    pub fn text(&self) -> String {
        match self {
            Self::Value(value) => value.to_string(),
            Self::Txt(strings) => format!("\"{}\"", String::from_utf8_lossy(&strings.concat())),
            Self::Raw(text) => text.to_string(),
            Self::Alias(target) => target.to_string(),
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
    pub data: Vec<RecordData>,
}

/// The record sets at one name, plus the TXT sets at other names that may be its markers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NameRecords {
    pub sets: Vec<RecordSet>,
    /// The name also has records of a type that Moorline does not read.
    pub has_other_types: bool,
    /// The name has records with a Route 53 routing policy, which Moorline neither creates nor changes.
    pub has_routing_policy: bool,
}

impl NameRecords {
    pub fn set(&self, name: &str, type_: Type) -> Option<&RecordSet> {
        self.sets.iter().find(|set| set.name == name && set.type_ == type_)
    }

    /// The sets at `name` whose types a binding can publish.
    pub fn published<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a RecordSet> {
        self.sets.iter().filter(move |set| set.name == name && set.type_ != Type::Txt)
    }

    /// Moorline's marker for `name`, under any owner ID.
    pub fn marker(&self, name: &str) -> Option<Marker> {
        match &self.set(&marker::place(name), Type::Txt)?.data[..] {
            [only] => Marker::parse(&only.text()),
            _ => None,
        }
    }

    /// Whether `set` is the name's marker, or has a type that the marker lists.
    pub fn is_marked(&self, name: &str, set: &RecordSet) -> bool {
        self.marker(name).is_some_and(|marker| set.name == marker::place(name) || marker.types.contains(&set.type_))
    }

    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for RecordSet { name, type_, ttl, data } in &self.sets {
            lines.extend(data.iter().map(|value| format!("{name} {ttl} {} {}", type_.as_str(), value.text())));
        }
        lines
    }
}

/// Records that were read from a server, by name. A name's markers are still under their own names here.
#[derive(Default)]
pub struct ZoneData(HashMap<String, NameRecords>);

impl ZoneData {
    pub fn get(&self, name: &str) -> Option<&NameRecords> {
        self.0.get(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn at(&mut self, name: &str) -> &mut NameRecords {
        self.0.entry(name.into()).or_default()
    }

    pub fn add(&mut self, name: &str, type_: Type, ttl: u32, value: RecordData) {
        let sets = &mut self.at(name).sets;
        match sets.iter_mut().find(|set| set.type_ == type_) {
            Some(set) => {
                if let Err(index) = set.data.binary_search(&value) {
                    set.data.insert(index, value);
                }
            }
            None => {
                // Most names have one set, and a zone may have very many names.
                sets.reserve_exact(1);
                sets.push(RecordSet { name: name.into(), type_, ttl, data: vec![value] });
            }
        }
    }
}

impl Change<NameRecords> {
    /// The sets to delete. An unchanged marker is deleted and added again, so that the server rejects the change if
    /// someone else has taken the name meanwhile.
    pub fn removed(&self) -> impl Iterator<Item = &RecordSet> {
        self.old.sets.iter().filter(|set| !self.new.sets.contains(set) || set.name == marker::place(&self.name))
    }

    /// The sets to create, including an unchanged marker.
    pub fn added(&self) -> impl Iterator<Item = &RecordSet> {
        self.new.sets.iter().filter(|set| !self.old.sets.contains(set) || set.name == marker::place(&self.name))
    }
}
