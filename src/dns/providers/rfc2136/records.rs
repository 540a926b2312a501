//! Converts between record sets and the records of a DNS message.

use std::net::IpAddr;

use hickory_proto::{
    op::Message,
    rr::{
        self, DNSClass, RData, Record, RecordType,
        rdata::{CNAME, NULL, SRV},
    },
};

use crate::dns::{
    providers::{
        Change, Error, Verb,
        registry::{NameRecords, RecordData, RecordSet, ZoneData},
    },
    records::{
        Data, Type, Value,
        text::{Escapes, quoted},
    },
};

/// The types that must be absent before a CNAME is added:
/// A, NS, PTR, HINFO, MX, TXT, AAAA, LOC, SRV, NAPTR, DNAME, SSHFP, TLSA, SVCB, HTTPS, SPF, URI and CAA.
const NOT_BESIDE_CNAME: [u16; 18] = [1, 2, 12, 13, 15, 16, 28, 29, 33, 35, 39, 44, 52, 64, 65, 99, 256, 257];

pub const DNAME: u16 = 39;
/// RRSIG, NSEC and NSEC3 are allowed beside a CNAME, so they are no conflict.
const DNSSEC: [u16; 3] = [46, 47, 50];

pub fn wire_name(name: &str) -> Result<rr::Name, Error> {
    rr::Name::from_labels(name.split('.').map(str::as_bytes))
        .map_err(|_| Error::rejected(format!("{name} is not a DNS name. Fix it.")))
}

pub fn wire_type(type_: Type) -> RecordType {
    (type_ as u16).into()
}

pub fn text_name(name: &rr::Name) -> String {
    // A dot inside a label must not look like a separator.
    let labels = name.iter().map(|label| String::from_utf8_lossy(label).to_ascii_lowercase().replace('.', "\\."));
    labels.collect::<Vec<_>>().join(".")
}

/// Adds a record from a server's response to `zone_data`.
pub fn read(record: &Record, zone_data: &mut ZoneData) {
    let (name, number) = (text_name(&record.name), u16::from(record.record_type()));
    let Some(type_) = Type::ALL.into_iter().find(|known| *known as u16 == number) else {
        if !DNSSEC.contains(&number) {
            zone_data.at(&name).has_other_types = true;
            zone_data.at(&name).has_dname |= number == DNAME;
        }
        return;
    };
    let data = match value(type_, &record.data) {
        Some(value) => RecordData::Value(value),
        None => RecordData::Raw(format!("(unusual: {})", record.data).into()),
    };
    zone_data.add(&name, type_, record.ttl, data);
}

/// `None` for a value that Moorline would not publish.
fn value(type_: Type, data: &RData) -> Option<Value> {
    let host = |name: &rr::Name| if name.is_root() { ".".into() } else { text_name(name) };
    let text = match data {
        RData::A(address) => return Some(Value::Address(address.0.into())),
        RData::AAAA(address) => return Some(Value::Address(address.0.into())),
        RData::TXT(txt) => return Some(Data::txt(&txt.txt_data).into()),
        RData::CNAME(target) => host(target),
        RData::NS(target) => host(target),
        RData::PTR(target) => host(target),
        RData::SRV(srv) => format!("{} {} {} {}", srv.priority, srv.weight, srv.port, host(&srv.target)),
        RData::MX(mx) => format!("{} {}", mx.preference, host(&mx.exchange)),
        RData::CAA(caa) => format!("{} {} {}", caa.flags(), caa.tag, quoted([&*caa.value], Escapes::Decimal)),
        // hickory ends each list with a comma.
        RData::HTTPS(https) => {
            https.to_string().split(' ').map(|word| word.trim_end_matches(',')).collect::<Vec<_>>().join(" ")
        }
        _ => return None,
    };
    Value::parse(type_, &text).ok()
}

fn record(set: &RecordSet, data: &RecordData, ttl: u32) -> Result<Record, Error> {
    let RecordData::Value(value) = data else {
        return Err(Error::rejected(format!("{} cannot be written.", data.text())));
    };
    let data = match value {
        Value::Address(IpAddr::V4(address)) => RData::A((*address).into()),
        Value::Address(IpAddr::V6(address)) => RData::AAAA((*address).into()),
        Value::Host(host) => RData::CNAME(CNAME(wire_name(host)?)),
        Value::Srv { priority, weight, port, target } => {
            RData::SRV(SRV::new(*priority, *weight, *port, wire_name(target)?))
        }
        Value::Data(data) => RData::Unknown { code: wire_type(data.type_), rdata: NULL::with(data.wire.to_vec()) },
    };
    Ok(Record::from_rdata(wire_name(&set.name)?, ttl, data))
}

/// The values of `set` that the same set in `other` lacks, or has with another TTL.
fn missing_from<'a>(set: &'a RecordSet, other: &'a NameRecords) -> impl Iterator<Item = &'a RecordData> {
    let same = other.set(&set.name, set.type_).filter(|same| same.ttl == set.ttl);
    set.data.iter().filter(move |data| same.is_none_or(|same| same.data.binary_search(data).is_err()))
}

/// Whether a set is changed one value at a time, which spares any value that someone has added since it was read.
fn is_changed_by_value(change: &Change<NameRecords>, set: &RecordSet) -> bool {
    let old = change.old.set(&set.name, set.type_);
    let mut removed = old.into_iter().flat_map(|old| missing_from(old, &change.new));
    (!set.type_.is_whole_set() || change.is_shared()) && removed.all(|data| matches!(data, RecordData::Value(_)))
}

/// A record that refers to a whole record set. As a prerequisite, the class ANY requires the set to exist, and NONE
/// requires it to be absent. As an update, ANY deletes the set.
pub fn whole_set(name: &str, type_: RecordType, class: DNSClass) -> Result<Record, Error> {
    let mut record = Record::update0(wire_name(name)?, 0, type_);
    record.dns_class = class;
    Ok(record)
}

/// Adds a change to an update message. Its prerequisites make the server reject the update unless the markers are
/// still as they were read, and nobody else has added conflicting records.
pub fn write(change: &Change<NameRecords>, update: &mut Message) -> Result<(), Error> {
    let Message { answers: prerequisites, authorities: updates, .. } = update;
    let name = &*change.name;
    // The types that must not exist at the name.
    let mut absent = Vec::new();
    for set in change.removed() {
        if set.type_ == Type::Txt {
            for data in &set.data {
                prerequisites.push(record(set, data, 0)?);
            }
        }
        if is_changed_by_value(change, set) {
            for data in missing_from(set, &change.new) {
                let mut deletion = record(set, data, 0)?;
                deletion.dns_class = DNSClass::NONE;
                updates.push(deletion);
            }
        } else {
            updates.push(whole_set(&set.name, wire_type(set.type_), DNSClass::ANY)?);
        }
    }
    for set in change.added().filter(|set| !change.old.sets.contains(set)) {
        let added: Vec<_> = if is_changed_by_value(change, set) {
            missing_from(set, &change.old).collect()
        } else {
            set.data.iter().collect()
        };
        for data in added {
            updates.push(record(set, data, set.ttl)?);
        }
        if set.name != name {
            // The set is a marker.
            if change.old.set(&set.name, set.type_).is_none() {
                prerequisites.push(whole_set(&set.name, RecordType::TXT, DNSClass::NONE)?);
            }
        } else if set.type_ != Type::Cname {
            absent.extend([set.type_ as u16, Type::Cname as u16]);
        } else if change.old.sets.iter().any(|old| old.name == name) {
            // A server silently ignores a CNAME that has other records beside it.
            absent.extend(NOT_BESIDE_CNAME);
        } else {
            absent.push(RecordType::ANY.into());
        }
    }
    if matches!(change.verb, Verb::Create | Verb::Adopt) {
        absent.extend(Type::WHOLE_SET.map(|type_| type_ as u16));
    }
    absent.sort_unstable();
    absent.dedup();
    absent.retain(|type_| !change.old.sets.iter().any(|set| set.name == name && set.type_ as u16 == *type_));
    for type_ in absent {
        prerequisites.push(whole_set(name, type_.into(), DNSClass::NONE)?);
    }
    Ok(())
}

/// An upper bound on the bytes that [`write`] adds to a message.
pub fn size(change: &Change<NameRecords>) -> usize {
    let header_size = |name: &str| name.len() + 12;
    let data_size = |data: &RecordData| if let RecordData::Value(value) = data { value.bytes() } else { 0 };
    let set_size =
        |set: &RecordSet| set.data.iter().map(|data| header_size(&set.name) + data_size(data)).sum::<usize>();
    // A TXT set that is removed is also repeated in full, as a prerequisite.
    let removal_size = |set: &RecordSet| {
        let copies = usize::from(set.type_ == Type::Txt) + usize::from(is_changed_by_value(change, set));
        header_size(&set.name) + copies * set_size(set)
    };
    let adds_cname = change.added().any(|set| set.type_ == Type::Cname);
    let prerequisites = if adds_cname { NOT_BESIDE_CNAME.len() + 3 } else { Type::ALL.len() + 2 };
    change.removed().map(removal_size).sum::<usize>()
        + change.added().map(set_size).sum::<usize>()
        + prerequisites * header_size(&change.name)
}
