//! Counts the names and values that a binding expands to, without creating any of them.
//!
//! Nodes count whether or not they are Ready, so that a node that recovers never exceeds a limit.

use super::{Binding, Model, members::Members, resolve::max_members, routing::RouteRequest, source::Source};
use crate::{
    api::{AdmittedSize, DnsBindingSpec},
    dns::{
        budget::text_bytes,
        name::{self, Name},
        views::spec_bytes,
    },
};

/// A long name counts once more for each this many bytes.
const BYTES_PER_NAME: usize = 128;
/// A Consul instance has an ID, metadata and tags, so it counts as many values.
const VALUES_PER_CONSUL_INSTANCE: usize = 16;
const TAG_BYTES_PER_VALUE: usize = 32;
/// What a spec has beyond this size counts as values.
const FREE_SPEC_BYTES: usize = 4096;
const SPEC_BYTES_PER_VALUE: usize = 16;

/// `source` is `None` if it cannot be used.
pub fn measure(model: &Model, binding: &Binding, spec: &DnsBindingSpec, source: Option<&Source>) -> AdmittedSize {
    let max_addresses = spec.max_addresses as usize;
    let group = source.and_then(Source::node_group);
    let ports = source.map_or(0, |source| source.ports.len());
    let [ipv4, ipv6] = source.map_or([0, 0], Source::max_values_by_family).map(|count| count.min(max_addresses));
    let members = source.and_then(Source::members).map_or(0, Members::count);
    let nodes = if spec.names.iter().any(|name| name::is_template(name)) {
        members.min(max_members(spec, ports).unwrap_or(0))
    } else {
        members.min(max_addresses)
    };
    // If only some members get names, each is taken to have the average number of addresses.
    let node_addresses = source.and_then(Source::members).map_or(0, Members::address_count);
    let node_addresses = (node_addresses * nodes).div_ceil(members.max(1));
    // Fixed records are shared by the names, but each name's are sent and listed on their own.
    let fixed_values = spec.source.records.as_ref().and(source).map_or(0, Source::fixed_bytes) / SPEC_BYTES_PER_VALUE;
    let has_consul = model.providers.iter().any(|provider| provider.spec.consul.is_some());
    let meta = spec.consul.iter().flat_map(|consul| &consul.meta);
    let meta_bytes = text_bytes(meta.flat_map(|(key, value)| [key, value]));
    let values_per_instance = VALUES_PER_CONSUL_INSTANCE + (text_bytes(&spec.tags) + meta_bytes) / TAG_BYTES_PER_VALUE;

    let mut names = 0;
    let mut values = spec_bytes(spec).saturating_sub(FREE_SPEC_BYTES) / SPEC_BYTES_PER_VALUE;
    for spec_name in &spec.names {
        let (copies, addresses) = if name::is_template(spec_name) { (nodes, node_addresses) } else { (1, ipv4 + ipv6) };
        let weight = 1 + spec_name.len() / BYTES_PER_NAME;
        if has_consul && goes_to_consul(model, binding, spec, spec_name) {
            names += weight * copies * ports.max(1);
            values += addresses * ports.max(1) * values_per_instance;
        } else {
            let srv_names = if group.is_some() { copies * ports } else { 0 };
            names += weight * (copies + srv_names);
            values += addresses + srv_names + fixed_values;
        }
    }
    let [names, values, nodes, ports, addresses] =
        [names, values, nodes, ports, ipv4.max(ipv6)].map(|count| count.try_into().unwrap_or(u32::MAX));
    AdmittedSize { names, values, nodes, ports, addresses }
}

fn goes_to_consul(model: &Model, binding: &Binding, spec: &DnsBindingSpec, spec_name: &str) -> bool {
    let Ok(name) = Name::parse(&name::for_member(spec_name, "n")) else { return false };
    RouteRequest::new(model, binding, spec).route(&name, spec_name).is_ok_and(|provider| provider.spec.consul.is_some())
}
