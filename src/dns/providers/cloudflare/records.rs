//! Converts between Cloudflare's records, of which each has one value and an ID, and our record sets.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::dns::{
    name::Name,
    providers::registry::{NameRecords, RecordData, RecordSet, ZoneData, marker::Marker},
    records::{Type, Value},
};

/// A record of the API. MX has its priority apart, and SRV, CAA and HTTPS are written as `data`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
    name: String,
    r#type: String,
    ttl: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxied: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<u16>,
    /// `content` says the same, so this is not read.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    data: Option<Fields>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Fields {
    Srv { priority: u16, weight: u16, port: u16, target: String },
    Caa { flags: u8, tag: String, value: String },
    Https { priority: u16, target: String, value: String },
}

pub fn can_be_proxied(type_: Type) -> bool {
    type_.is_address() || type_ == Type::Cname
}

impl Record {
    pub fn new(id: String, set: &RecordSet, data: &RecordData) -> Self {
        let (name, r#type) = (set.name.clone(), set.type_.as_str().into());
        let proxied = can_be_proxied(set.type_).then_some(set.proxied);
        let mut record = Self { id, name, r#type, ttl: set.ttl, proxied, ..Self::default() };
        let text = data.text();
        let words: Vec<_> = text.splitn(3, ' ').collect();
        let word = |index: usize| words.get(index).copied().unwrap_or_default().to_owned();
        let lossy = |bytes| String::from_utf8_lossy(bytes).into_owned();
        match (set.type_, data) {
            (_, RecordData::Value(Value::Srv { priority, weight, port, target })) => {
                let (priority, weight, port, target) = (*priority, *weight, *port, target.to_string());
                record.data = Some(Fields::Srv { priority, weight, port, target });
            }
            (Type::Caa, RecordData::Value(Value::Data(data))) => {
                let fields = data.caa_fields();
                record.data =
                    fields.map(|(flags, tag, value)| Fields::Caa { flags, tag: lossy(tag), value: lossy(value) });
            }
            (Type::Https, _) => {
                let priority = word(0).parse().unwrap_or(0);
                record.data = Some(Fields::Https { priority, target: word(1), value: word(2) });
            }
            (Type::Mx, _) => (record.priority, record.content) = (word(0).parse().ok(), Some(word(1))),
            _ => record.content = Some(text.clone()),
        }
        record
    }

    fn value(&self, type_: Type) -> RecordData {
        let content = self.content.as_deref().unwrap_or_default();
        match (type_, self.priority) {
            (Type::Mx | Type::Srv, Some(priority)) => RecordData::parse(type_, &format!("{priority} {content}")),
            _ => RecordData::parse(type_, content),
        }
    }
}

/// Identifies a value within a zone.
pub type ValueKey = (String, Type, RecordData);

/// What Cloudflare holds at one name.
#[derive(Clone, Default)]
pub struct Held {
    pub records: NameRecords,
    pub ids: Vec<(ValueKey, String)>,
}

/// Records as they were read, with their IDs by DNS name.
pub struct Read {
    pub zone_data: ZoneData,
    ids: HashMap<String, Vec<(ValueKey, String)>>,
}

impl Read {
    pub fn new(apexes: &[Name]) -> Self {
        Self { zone_data: ZoneData::new(apexes), ids: HashMap::new() }
    }

    pub fn add(&mut self, record: Record) {
        let name = record.name.trim_end_matches('.').to_ascii_lowercase();
        let Some(type_) = Type::parse(&record.r#type) else {
            return self.zone_data.at(&name).has_other_types = true;
        };
        let data = record.value(type_);
        self.zone_data.add(&name, type_, record.ttl, data.clone());
        // One proxied record makes Cloudflare treat the whole set as proxied.
        for set in self.zone_data.at(&name).sets.iter_mut().filter(|set| set.type_ == type_) {
            set.proxied |= record.proxied == Some(true);
        }
        self.ids.entry(name.clone()).or_default().push(((name, type_, data), record.id));
    }

    pub fn with_ids(&self, records: NameRecords) -> Held {
        let of_set = |set: &RecordSet| {
            let type_ = set.type_;
            self.ids.get(&set.name).into_iter().flatten().filter(move |(key, _)| key.1 == type_)
        };
        Held { ids: records.sets.iter().flat_map(of_set).cloned().collect(), records }
    }
}

/// One change to one record.
pub enum Edit {
    Delete(String),
    /// Overwrites the record with the ID that it has.
    Put(ValueKey, Record),
    Post(ValueKey, Record),
}

impl Held {
    /// The edits that lead to `new`, deletions before writes. A changed value overwrites an old one, because Cloudflare's
    /// servers do not apply a batch at once, and a name must never be empty in between.
    ///
    /// A batch has no conditions, but fails on an unknown ID. So a marker gets a new ID whenever it changes, and every
    /// change names the markers that it was planned with. It then fails if someone has taken the name meanwhile.
    pub fn edits_to(&self, new: &NameRecords) -> Vec<Edit> {
        let is_kept = |(name, type_, data): &ValueKey| new.set(name, *type_).is_some_and(|set| set.data.contains(data));
        let mut spare: Vec<_> = self.ids.iter().filter(|(key, _)| !is_kept(key)).collect();
        let (mut writes, mut guards) = (Vec::new(), Vec::new());
        for set in &new.sets {
            let old = self.records.set(&set.name, set.type_);
            let has_same_settings = old.is_some_and(|old| (old.ttl, old.proxied) == (set.ttl, set.proxied));
            for data in &set.data {
                let key = (set.name.clone(), set.type_, data.clone());
                let is_marker = data.txt_content().is_some_and(|text| Marker::parse(&text).is_some());
                let id = match self.ids.iter().find(|(known, _)| *known == key) {
                    Some((_, id)) if has_same_settings && is_marker => {
                        guards.push(Edit::Put(key, Record::new(id.clone(), set, data)));
                        continue;
                    }
                    Some(_) if has_same_settings => continue,
                    Some((_, id)) => Some(id),
                    None if is_marker => None,
                    None => {
                        let index = spare.iter().position(|(old, _)| (&old.0, old.1) == (&key.0, key.1));
                        index.map(|index| &spare.swap_remove(index).1)
                    }
                };
                writes.push(match id {
                    Some(id) => Edit::Put(key, Record::new(id.clone(), set, data)),
                    None => Edit::Post(key, Record::new(String::new(), set, data)),
                });
            }
        }
        let edits: Vec<_> = spare.into_iter().map(|(_, id)| Edit::Delete(id.clone())).chain(writes).collect();
        if edits.is_empty() { edits } else { guards.into_iter().chain(edits).collect() }
    }

    /// Records an edit that Cloudflare has accepted. `posted_ids` yields the IDs of the new records in order.
    pub fn note(&mut self, edit: &Edit, posted_ids: &mut impl Iterator<Item = String>) {
        match edit {
            Edit::Delete(id) => self.ids.retain(|(_, known)| known != id),
            Edit::Put(key, record) => {
                self.ids.retain(|(_, known)| *known != record.id);
                self.ids.push((key.clone(), record.id.clone()));
            }
            Edit::Post(key, _) => self.ids.extend(posted_ids.next().map(|id| (key.clone(), id))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The IDs are the address and the owner.
    fn held(address: &str, owner: &str) -> Held {
        let marker = RecordData::txt(&format!("heritage=moorline,v=1,owner={owner},provider=p,types=A"));
        let mut held = Held::default();
        for (name, type_, data, id) in [
            ("w.test", Type::A, RecordData::parse(Type::A, address), address),
            ("_moorline.w.test", Type::Txt, marker, owner),
        ] {
            held.records.add(name, type_, 60, data.clone());
            held.ids.push(((name.into(), type_, data), id.into()));
        }
        held
    }

    #[test]
    fn every_change_depends_on_the_id_of_the_marker_which_adoption_ends() {
        for (address, owner, expected) in [
            ("10.0.0.1", "east", &[][..]),
            ("10.0.0.2", "east", &["put east", "put 10.0.0.1"]),
            ("10.0.0.1", "west", &["delete east", "post"]),
        ] {
            let describe = |edit: &Edit| match edit {
                Edit::Delete(id) => format!("delete {id}"),
                Edit::Put(_, record) => format!("put {}", record.id),
                Edit::Post(..) => "post".into(),
            };
            let edits = held("10.0.0.1", "east").edits_to(&held(address, owner).records);
            assert_eq!(edits.iter().map(describe).collect::<Vec<_>>(), expected);
        }
    }
}
