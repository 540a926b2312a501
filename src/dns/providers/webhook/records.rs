//! Converts between the webhook protocol's endpoints and our record sets.

use std::collections::HashMap;

use super::client::Changes;
use crate::dns::{
    endpoint::{self, Endpoint},
    name::Name,
    providers::registry::{NameRecords, RecordData, RecordSet, ZoneData, plain_name},
    records::{
        Data, Type,
        text::{self, Escapes},
    },
};

/// One listing of all records.
pub struct Snapshot {
    pub zone_data: ZoneData,
    /// As the server gave them, since it may need their labels and properties in order to change them.
    endpoints: HashMap<(String, Type), Endpoint>,
    /// Whether the server lists TXT values without the quotes that they were written with. Such a value must be
    /// quoted when it is sent back, and any other must go back as it came. `None` until the zone has a marker.
    pub strips_quotes: Option<bool>,
}

/// The endpoint that has the set's name and type.
pub fn endpoint_for<'a>(set: &RecordSet, endpoints: &'a [Endpoint]) -> Option<&'a Endpoint> {
    endpoints.iter().find(|found| plain_name(&found.dns_name) == set.name && found.record_type == set.type_.as_str())
}

/// Some servers give a TXT value without the quotes, but with its escapes.
pub fn parse_target(type_: Type, target: &str) -> RecordData {
    if type_ == Type::Txt
        && !target.starts_with('"')
        && let Some(strings) = text::unquoted(&format!("\"{target}\""), Escapes::Decimal)
    {
        return RecordData::Value(Data::txt(&strings).into());
    }
    RecordData::parse(type_, target)
}

impl Snapshot {
    pub fn new(zones: &[Name], listed: Vec<Endpoint>) -> Self {
        let (mut zone_data, mut endpoints) = (ZoneData::new(zones), HashMap::<_, Endpoint>::new());
        for endpoint in listed {
            let name = plain_name(&endpoint.dns_name);
            match Type::parse(&endpoint.record_type) {
                _ if !endpoint.set_identifier.is_empty() => zone_data.at(&name).has_routing_policy = true,
                None => {
                    zone_data.at(&name).has_other_types = true;
                    zone_data.at(&name).has_dname |= endpoint.record_type == "DNAME";
                }
                Some(type_) => {
                    for target in &endpoint.targets {
                        let ttl = endpoint.record_ttl.try_into().unwrap_or(0);
                        zone_data.add(&name, type_, ttl, parse_target(type_, target));
                    }
                    // Some servers list each value as an endpoint of its own.
                    let key = (name, type_);
                    match endpoints.get_mut(&key) {
                        Some(first) => first.targets.extend(endpoint.targets),
                        None => drop(endpoints.insert(key, endpoint)),
                    }
                }
            }
        }
        let texts = endpoints.iter().filter(|((_, type_), _)| *type_ == Type::Txt).flat_map(|(_, set)| &set.targets);
        // Markers are always written with quotes, also by external-dns.
        let markers = texts.filter(|text| text.trim_start_matches('"').starts_with("heritage="));
        let strips_quotes = markers.map(|marker| !marker.starts_with('"')).min();
        Self { zone_data, endpoints, strips_quotes }
    }

    /// The set as the server has it.
    fn stored(&self, set: &RecordSet) -> Endpoint {
        let mut endpoint = self.to_endpoint(set);
        // An earlier stage of the change may have written the set since it was listed.
        let as_listed = self.zone_data.set(&set.name, set.type_);
        if let Some(listed) = self.endpoints.get(&(set.name.clone(), set.type_))
            && as_listed.is_some_and(|as_listed| as_listed.data == set.data)
            && (set.type_ != Type::Txt || self.strips_quotes == Some(false))
        {
            endpoint.clone_from(listed);
        }
        endpoint
    }

    /// The set keeps the labels and properties that the server has for it.
    pub fn to_endpoint(&self, set: &RecordSet) -> Endpoint {
        let target = |data: &RecordData| match data {
            RecordData::Value(value) => endpoint::target(value, true),
            _ => data.text(),
        };
        let mut endpoint = Endpoint::new(&set.name, set.type_, set.ttl, set.data.iter().map(target).collect());
        if let Some(listed) = self.endpoints.get(&(set.name.clone(), set.type_)) {
            if set.type_ == Type::Txt && self.strips_quotes == Some(false) {
                for (target, data) in endpoint.targets.iter_mut().zip(&set.data) {
                    if let Some(as_listed) = listed.targets.iter().find(|text| parse_target(Type::Txt, text) == *data) {
                        target.clone_from(as_listed);
                    }
                }
            }
            endpoint.labels.clone_from(&listed.labels);
            endpoint.provider_specific.clone_from(&listed.provider_specific);
        }
        endpoint
    }

    /// Adds what leads from `old` to `new`. `adjusted` has the server's own form of some of the new sets.
    pub fn add_changes(&self, old: &NameRecords, new: &NameRecords, adjusted: &[Endpoint], changes: &mut Changes) {
        for set in new.sets.iter().filter(|set| !old.sets.contains(set)) {
            let endpoint = endpoint_for(set, adjusted).cloned().unwrap_or_else(|| self.to_endpoint(set));
            match old.set(&set.name, set.type_) {
                Some(old) => {
                    changes.update_old.push(self.stored(old));
                    changes.update_new.push(endpoint);
                }
                None => changes.create.push(endpoint),
            }
        }
        let removed = old.sets.iter().filter(|set| new.set(&set.name, set.type_).is_none());
        changes.delete.extend(removed.map(|set| self.stored(set)));
    }
}
