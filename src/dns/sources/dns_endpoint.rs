//! external-dns's DNSEndpoints as a source. Each DNS name in one gets a binding with fixed records.

use std::collections::BTreeMap;

use super::{
    annotations::{ExternalDns, parse_bool},
    desired::DesiredBindings,
};
use crate::{
    api::{CloudflareOptions, DnsBindingSpec, DnsSource, FixedRecords, Route53Options},
    dns::{
        budget::text_bytes,
        endpoint::{Endpoint, Property, Spec},
        model::parse_records,
        name::Name,
        records::Type,
    },
};

const MAX_NAMES: usize = 1000;
// The limits of the DnsBinding's schema.
const MAX_VALUES: usize = 100;
const MAX_VALUE_BYTES: usize = 4096;

pub fn bytes(spec: &Spec) -> usize {
    let of_endpoint = |endpoint: &Endpoint| {
        let properties = endpoint.provider_specific.iter().flat_map(|property| [&property.name, &property.value]);
        let own = [&endpoint.dns_name, &endpoint.record_type, &endpoint.set_identifier];
        text_bytes(endpoint.targets.iter().chain(own).chain(properties))
    };
    spec.endpoints.iter().map(of_endpoint).sum()
}

pub fn add_external_dns(spec: &Spec, annotations: &ExternalDns, desired: &mut DesiredBindings) {
    let mut by_name = BTreeMap::<Name, Vec<&Endpoint>>::new();
    for endpoint @ Endpoint { dns_name, record_type, .. } in &spec.endpoints {
        match Name::parse(dns_name) {
            Err(error) => desired.warn(format!("{dns_name:?} is not a DNS name: {error}. Fix it.")),
            Ok(name) if !endpoint.set_identifier.is_empty() => {
                desired
                    .ignore(format!("{name} has a setIdentifier, and is left out: Moorline has no routing policies."));
            }
            Ok(name) if Type::parse(record_type.trim()).is_none() => {
                desired
                    .ignore(format!("The {record_type:?} records of {name} are left out: Moorline lacks that type."));
            }
            Ok(name) if endpoint.targets.is_empty() => desired.warn(format!("{name} has no targets. Add some.")),
            Ok(name) => by_name.entry(name).or_default().push(endpoint),
        }
    }
    if by_name.len() > MAX_NAMES {
        desired.warn(format!("Only the first {MAX_NAMES} names in alphabetical order are read. Split the object."));
    }
    for (name, endpoints) in by_name.into_iter().take(MAX_NAMES) {
        let spec = match records_of(&endpoints) {
            Ok(records) => Some(spec_of(&name, &endpoints, records, annotations, desired)),
            Err(cause) => {
                desired.warn(format!("{name}: {cause}"));
                None
            }
        };
        desired.push(&format!("name/{name}"), spec);
    }
}

fn records_of(endpoints: &[&Endpoint]) -> Result<Vec<FixedRecords>, String> {
    let mut by_type = BTreeMap::<Type, Vec<String>>::new();
    for endpoint in endpoints {
        if let Some(type_) = Type::parse(endpoint.record_type.trim()) {
            by_type.entry(type_).or_default().extend(endpoint.targets.iter().cloned());
        }
    }
    let fits = |value: &String| matches!(value.len(), 1..=MAX_VALUE_BYTES);
    if by_type.values().any(|values| values.len() > MAX_VALUES || !values.iter().all(fits)) {
        return Err(format!(
            "A type may have {MAX_VALUES} targets of 1 to {MAX_VALUE_BYTES} bytes. Remove the others."
        ));
    }
    let records: Vec<_> = by_type.into_iter().map(|(type_, values)| FixedRecords { type_, values }).collect();
    parse_records(&records)?;
    Ok(records)
}

fn spec_of(
    name: &Name,
    endpoints: &[&Endpoint],
    records: Vec<FixedRecords>,
    annotations: &ExternalDns,
    desired: &mut DesiredBindings,
) -> DnsBindingSpec {
    let mut spec = annotations.spec(DnsSource { records: Some(records), ..DnsSource::default() });
    spec.names = vec![name.to_string()];
    // A binding has one TTL, and the shortest is safe for every type.
    let ttls = endpoints.iter().filter_map(|endpoint| i32::try_from(endpoint.record_ttl).ok()).filter(|ttl| *ttl > 0);
    spec.ttl = ttls.min().map_or(spec.ttl, i32::cast_unsigned);
    for Property { name: key, value } in endpoints.iter().flat_map(|endpoint| &endpoint.provider_specific) {
        match (key.rsplit('/').next().unwrap_or(key), parse_bool(value)) {
            ("alias", Some(alias)) => spec.route53 = Some(Route53Options { alias }),
            ("cloudflare-proxied", Some(proxied)) => spec.cloudflare = Some(CloudflareOptions { proxied }),
            _ => desired.ignore(format!("Moorline does not apply the property {key:?} of {name}. Remove it.")),
        }
    }
    spec
}
