//! Converts between record sets and the records of a DNS message.

use std::net::IpAddr;

use hickory_proto::{
    op::Message,
    rr::{
        self, DNSClass, RData, Record, RecordType,
        rdata::{CNAME, SRV, TXT},
    },
};

use crate::dns::{
    name::Name,
    providers::{
        Change, Error, Verb,
        registry::{NameRecords, RecordData, RecordSet, ZoneData},
    },
    records::{SRV_WEIGHT, Type, Value},
};

/// The types that must be absent before a CNAME is added:
/// A, NS, PTR, HINFO, MX, TXT, AAAA, LOC, SRV, NAPTR, DNAME, SSHFP, TLSA, SVCB, HTTPS, SPF, URI and CAA.
const NOT_BESIDE_CNAME: [u16; 18] = [1, 2, 12, 13, 15, 16, 28, 29, 33, 35, 39, 44, 52, 64, 65, 99, 256, 257];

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
    let host = |name| Name::host(&text_name(name)).ok();
    let (type_, value) = match &record.data {
        RData::A(address) => (Type::A, Some(Value::Address(address.0.into()))),
        RData::AAAA(address) => (Type::Aaaa, Some(Value::Address(address.0.into()))),
        RData::CNAME(target) => (Type::Cname, host(&target.0).map(Value::Host)),
        RData::SRV(srv) if srv.priority == 0 && srv.weight == SRV_WEIGHT => {
            (Type::Srv, host(&srv.target).map(|target| Value::Srv { port: srv.port, target }))
        }
        RData::SRV(_) => (Type::Srv, None),
        RData::TXT(txt) => {
            return zone_data.add(
                &text_name(&record.name),
                Type::Txt,
                record.ttl,
                RecordData::Txt(txt.txt_data.clone()),
            );
        }
        // DNSSEC records are allowed beside a CNAME, so they are no conflict.
        RData::DNSSEC(_) => return,
        _ => return zone_data.at(&text_name(&record.name)).has_other_types = true,
    };
    let record_data = value.map_or_else(|| RecordData::Raw(record.data.to_string().into()), RecordData::Value);
    zone_data.add(&text_name(&record.name), type_, record.ttl, record_data);
}

fn records(set: &RecordSet, ttl: u32) -> Result<Vec<Record>, Error> {
    let name = wire_name(&set.name)?;
    let record = |record_data: &RecordData| {
        let data = match record_data {
            RecordData::Value(Value::Address(IpAddr::V4(address))) => RData::A((*address).into()),
            RecordData::Value(Value::Address(IpAddr::V6(address))) => RData::AAAA((*address).into()),
            RecordData::Value(Value::Host(host)) => RData::CNAME(CNAME(wire_name(host)?)),
            RecordData::Value(Value::Srv { port, target }) => {
                RData::SRV(SRV::new(0, SRV_WEIGHT, *port, wire_name(target)?))
            }
            RecordData::Txt(strings) => RData::TXT(
                TXT::try_new(strings.iter().cloned())
                    .map_err(|_| Error::rejected("The name's marker is too long. Shorten the owner ID."))?,
            ),
            RecordData::Raw(_) | RecordData::Alias(_) => {
                return Err(Error::rejected(format!("{} cannot be written.", record_data.text())));
            }
        };
        Ok(Record::from_rdata(name.clone(), ttl, data))
    };
    set.data.iter().map(record).collect()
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
            prerequisites.extend(records(set, 0)?);
        }
        if !change.new.sets.contains(set) {
            updates.push(whole_set(&set.name, wire_type(set.type_), DNSClass::ANY)?);
        }
    }
    for set in change.added().filter(|set| !change.old.sets.contains(set)) {
        updates.extend(records(set, set.ttl)?);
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
        absent.extend(Type::PUBLISHED.map(|type_| type_ as u16));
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
    let data_size = |record_data: &RecordData| match record_data {
        RecordData::Value(Value::Address(_)) => 16,
        _ => 2 * record_data.text().len(),
    };
    let set_size = |set: &RecordSet| {
        set.data.iter().map(|record_data| header_size(&set.name) + data_size(record_data)).sum::<usize>()
    };
    // A TXT set that is removed is also repeated in full, as a prerequisite.
    let removal_size =
        |set: &RecordSet| header_size(&set.name) + if set.type_ == Type::Txt { set_size(set) } else { 0 };
    let adds_cname = change.added().any(|set| set.type_ == Type::Cname);
    let prerequisites = if adds_cname { NOT_BESIDE_CNAME.len() + 3 } else { 6 };
    change.removed().map(removal_size).sum::<usize>()
        + change.added().map(set_size).sum::<usize>()
        + prerequisites * header_size(&change.name)
}
