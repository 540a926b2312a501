//! Between record sets and the records of a DNS message.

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
        registry::{Datum, Held, Listing, RecordSet},
    },
    records::{SRV_WEIGHT, Type, Value},
};

/// A, NS, PTR, HINFO, MX, TXT, AAAA, LOC, SRV, NAPTR, DNAME, SSHFP, TLSA, SVCB, HTTPS, SPF, URI and CAA.
const NOT_BESIDE_CNAME: [u16; 18] = [1, 2, 12, 13, 15, 16, 28, 29, 33, 35, 39, 44, 52, 64, 65, 99, 256, 257];

pub fn wire_name(name: &str) -> Result<rr::Name, Error> {
    rr::Name::from_labels(name.split('.').map(str::as_bytes))
        .map_err(|_| Error::rejected(format!("{name} is not a DNS name. Mend it.")))
}

pub fn wire_type(type_: Type) -> RecordType {
    (type_ as u16).into()
}

pub fn text_name(name: &rr::Name) -> String {
    // A dot inside a label must not pass for the end of one.
    let labels = name.iter().map(|label| String::from_utf8_lossy(label).to_ascii_lowercase().replace('.', "\\."));
    labels.collect::<Vec<_>>().join(".")
}

pub fn read(record: &Record, listing: &mut Listing) {
    let host = |name| Name::host(&text_name(name)).ok();
    let (type_, value) = match &record.data {
        RData::A(address) => (Type::A, Some(Value::Address(address.0.into()))),
        RData::AAAA(address) => (Type::Aaaa, Some(Value::Address(address.0.into()))),
        RData::CNAME(target) => (Type::Cname, host(&target.0).map(Value::Host)),
        RData::SRV(srv) => {
            let target = host(&srv.target).filter(|_| (srv.priority, srv.weight) == (0, SRV_WEIGHT));
            (Type::Srv, target.map(|target| Value::Srv { port: srv.port, target }))
        }
        RData::TXT(txt) => {
            return listing.add(&text_name(&record.name), Type::Txt, record.ttl, Datum::Txt(txt.txt_data.clone()));
        }
        // The signer's own records may stand beside a CNAME.
        RData::DNSSEC(_) => return,
        _ => return listing.at(&text_name(&record.name)).has_other_types = true,
    };
    let datum = value.map_or_else(|| Datum::Raw(record.data.to_string().into()), Datum::Value);
    listing.add(&text_name(&record.name), type_, record.ttl, datum);
}

fn records(set: &RecordSet, ttl: u32) -> Result<Vec<Record>, Error> {
    let name = wire_name(&set.name)?;
    let record = |datum: &Datum| {
        let data = match datum {
            Datum::Value(Value::Address(IpAddr::V4(address))) => RData::A((*address).into()),
            Datum::Value(Value::Address(IpAddr::V6(address))) => RData::AAAA((*address).into()),
            Datum::Value(Value::Host(host)) => RData::CNAME(CNAME(wire_name(host)?)),
            Datum::Value(Value::Srv { port, target }) => RData::SRV(SRV::new(0, SRV_WEIGHT, *port, wire_name(target)?)),
            Datum::Txt(strings) => RData::TXT(
                TXT::try_new(strings.iter().cloned())
                    .map_err(|_| Error::rejected("Its marker is too long. Shorten the owner ID."))?,
            ),
            Datum::Raw(text) | Datum::Alias(text) => return Err(Error::rejected(format!("{text} cannot be written."))),
        };
        Ok(Record::from_rdata(name.clone(), ttl, data))
    };
    set.data.iter().map(record).collect()
}

/// As a prerequisite, the class ANY says that the set exists and NONE that it does not. As an update, ANY deletes it.
pub fn whole_set(name: &str, type_: RecordType, class: DNSClass) -> Result<Record, Error> {
    let mut record = Record::update0(wire_name(name)?, 0, type_);
    record.dns_class = class;
    Ok(record)
}

/// Adds a change to an update, with prerequisites under which it can touch nothing but what was seen to be ours.
pub fn write(change: &Change<Held>, update: &mut Message) -> Result<(), Error> {
    let Message { answers: prerequisites, authorities: updates, .. } = update;
    let name = &*change.name;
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
            if change.old.set(&set.name, set.type_).is_none() {
                prerequisites.push(whole_set(&set.name, RecordType::TXT, DNSClass::NONE)?);
            }
        } else if set.type_ != Type::Cname {
            absent.extend([set.type_ as u16, Type::Cname as u16]);
        } else if change.old.sets.iter().any(|old| old.name == name) {
            // A server drops, with no error, a CNAME that has other records beside it.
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

/// At most how many bytes `write` adds.
pub fn size(change: &Change<Held>) -> usize {
    let record = |name: &str| name.len() + 12;
    let data = |set: &RecordSet| -> usize {
        let each = set
            .data
            .iter()
            .map(|datum| if let Datum::Value(Value::Address(_)) = datum { 16 } else { 2 * datum.text().len() });
        each.map(|bytes| bytes + record(&set.name)).sum()
    };
    let removed = change.removed().map(|set| record(&set.name) + if set.type_ == Type::Txt { data(set) } else { 0 });
    let is_cname = change.added().any(|set| set.type_ == Type::Cname);
    let prerequisites = (if is_cname { NOT_BESIDE_CNAME.len() + 3 } else { 6 }) * record(&change.name);
    removed.chain(change.added().map(data)).sum::<usize>() + prerequisites
}
