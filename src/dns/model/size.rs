//! How many names and values a binding comes to, worked out without making any of them.
//!
//! Nodes count whether they are Ready or not, so that a node that recovers is never refused.

use std::sync::Arc;

use super::{Model, providers::Provider, resolve::max_nodes, source::Source};
use crate::{
    api::{AdmittedSize, DnsBindingSpec},
    dns::{
        budget::{spec_bytes, text_bytes},
        name::{self, Name},
    },
};

/// A name counts once more for each so many bytes.
const BYTES_PER_NAME: usize = 128;
/// A Consul instance has an ID, meta and tags, and is held and sent as a whole.
const VALUES_PER_CONSUL_INSTANCE: usize = 16;
const TAG_BYTES_PER_VALUE: usize = 32;
/// A spec that is larger than usual counts as values.
const FREE_SPEC_BYTES: usize = 4096;
const SPEC_BYTES_PER_VALUE: usize = 16;

pub fn measure(model: &Model, spec: &DnsBindingSpec, source: Option<&Source>) -> AdmittedSize {
    let group = source.and_then(Source::group);
    let ports = source.map_or(0, |source| source.ports.len());
    let families = source.map_or([0, 0], Source::counts).map(|count| count.min(spec.max_addresses as usize));
    let members = group.map_or(0, |group| group.members.len());
    let nodes = if spec.names.iter().any(|name| name::is_per_node(name)) {
        members.min(max_nodes(spec, ports).unwrap_or(0))
    } else {
        members.min(spec.max_addresses as usize)
    };
    let node_values = group.map_or(0, |group| (group.address_count * nodes).div_ceil(members.max(1)));
    let has_consul = model.providers.iter().any(|provider| provider.spec.consul.is_some());
    let instance = VALUES_PER_CONSUL_INSTANCE + text_bytes(&spec.tags) / TAG_BYTES_PER_VALUE;

    let (mut names, mut values) = (0, spec_bytes(spec).saturating_sub(FREE_SPEC_BYTES) / SPEC_BYTES_PER_VALUE);
    for written in &spec.names {
        let (copies, addresses) =
            if name::is_per_node(written) { (nodes, node_values) } else { (1, families[0] + families[1]) };
        let weight = 1 + written.len() / BYTES_PER_NAME;
        if has_consul && route(model, spec, written).is_some_and(|provider| provider.spec.consul.is_some()) {
            names += weight * copies * ports.max(1);
            values += addresses * ports.max(1) * instance;
        } else {
            let srv_names = if group.is_some() { copies * ports } else { 0 };
            names += weight * (copies + srv_names);
            values += addresses + srv_names;
        }
    }
    let [names, values, nodes, ports, addresses] =
        [names, values, nodes, ports, families[0].max(families[1])].map(|count| count.try_into().unwrap_or(u32::MAX));
    AdmittedSize { names, values, nodes, ports, addresses }
}

fn route<'a>(model: &'a Model, spec: &DnsBindingSpec, written: &str) -> Option<&'a Arc<Provider>> {
    let name = Name::parse(&name::for_node(written, "n")).ok()?;
    model.providers.route(&name, spec.provider.as_deref()).ok()
}
