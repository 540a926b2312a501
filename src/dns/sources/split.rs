//! Divides an object's names among the providers, by external-dns's rules.
//!
//! Each provider whose `sources` match the object gets bindings of its own, as if it were one instance of external-dns.
//! The providers without `sources` share one further set of bindings, which name no provider.

use std::sync::Arc;

use super::{
    SourceFilter, Surroundings,
    annotations::ExternalDns,
    desired::DesiredBindings,
    dns_endpoint,
    parent::{Details, Parent},
};
use crate::{
    api::DnsBindingSpec,
    dns::{model::ProviderConfig, name},
};

/// The limit of the DnsBinding's schema.
const MAX_SKIPPED_PROVIDERS: usize = 64;

/// The length of the provider's longest zone that contains the name.
fn zone_length(provider: &ProviderConfig, spec_name: &str) -> Option<usize> {
    // A template's names are in the zones of the name that follows the placeholder.
    let name =
        if name::is_template(spec_name) { spec_name.split_once('.').map_or("", |(_, rest)| rest) } else { spec_name };
    provider.zones.iter().filter(|zone| name::is_in(name, zone)).map(|zone| zone.len()).max()
}

fn has_zone_for(provider: &ProviderConfig, spec_name: &str) -> bool {
    zone_length(provider, spec_name).is_some()
}

/// How well the best of the providers fits the name. As in routing, one in dry run takes no name from another.
fn best_fit(providers: &[&Arc<ProviderConfig>], spec_name: &str) -> Option<(bool, usize)> {
    providers.iter().filter_map(|provider| Some((!provider.spec.dry_run, zone_length(provider, spec_name)?))).max()
}

pub fn add_external_dns(
    providers: &[Arc<ProviderConfig>],
    parent: &Parent,
    around: &Surroundings,
    all: &mut DesiredBindings,
) {
    let (filtered, unfiltered): (Vec<_>, Vec<_>) = providers.iter().partition(|provider| provider.sources.is_some());
    for provider in filtered.iter().filter(|provider| provider.serves_namespace(&around.namespace_labels)) {
        let Some(filter) = provider.sources.as_ref().filter(|filter| filter.matches(parent)) else { continue };
        let mut own = read(parent, Some(filter), around);
        own.bindings.iter_mut().for_each(|binding| binding.role += &format!("@{}", provider.name));
        merge(own, all, |spec| {
            spec.names.retain(|name| has_zone_for(provider, name));
            spec.provider = Some(provider.name.to_string());
        });
    }
    if parent.kind.is_custom() {
        return;
    }
    merge(read(parent, None, around), all, |spec| {
        // A name in no zone stays, so that its binding outlives a provider that is missing for a while.
        // A name in an inner zone that has `sources` must not fall through to the outer zone, which may be public.
        spec.names.retain(|name| best_fit(&unfiltered, name) >= best_fit(&filtered, name));
        let rivals = filtered.iter().filter(|provider| spec.names.iter().any(|name| has_zone_for(provider, name)));
        spec.skip_providers = rivals.take(MAX_SKIPPED_PROVIDERS).map(|provider| provider.name.to_string()).collect();
    });
}

fn read(parent: &Parent, filter: Option<&SourceFilter>, around: &Surroundings) -> DesiredBindings {
    let mut desired = DesiredBindings::default();
    if let Some(annotations) = ExternalDns::read(&parent.annotations, filter, &mut desired) {
        match &parent.details {
            Details::Service(service) => {
                service.add_external_dns(&parent.key.name, &annotations, around.node_addresses, &mut desired);
            }
            Details::Ingress(ingress) => ingress.add_external_dns(&annotations, &mut desired),
            Details::Route(route) => route.add_external_dns(parent, &annotations, around, &mut desired),
            Details::DnsEndpoint(spec) => dns_endpoint::add_external_dns(spec, &annotations, &mut desired),
            Details::Pod(_) | Details::Node | Details::Stub => {}
        }
    }
    desired
}

/// Adds the bindings of `part` that still have names after `narrow`. If all its names go elsewhere, its warnings do
/// not apply either.
fn merge(mut part: DesiredBindings, all: &mut DesiredBindings, narrow: impl Fn(&mut DnsBindingSpec)) {
    let had_bindings = !part.bindings.is_empty();
    part.bindings.iter_mut().filter_map(|binding| binding.spec.as_mut()).for_each(narrow);
    part.bindings.retain(|binding| binding.spec.as_ref().is_none_or(|spec| !spec.names.is_empty()));
    if !had_bindings || !part.bindings.is_empty() {
        all.warnings.append(&mut part.warnings);
    }
    all.bindings.append(&mut part.bindings);
    all.is_incomplete |= part.is_incomplete;
}
