//! Works out which DnsBindings another object asks for, through its annotations or through `syncServices`. It does no
//! I/O, and the annotated-object controller applies the result.
//!
//! Each kind has a file that says what is cached of such an object and what the annotations mean for it. To add a
//! kind, add such a file, a [`ParentKind`], and its cases in [`Rules`] and `split.rs`.

pub mod annotations;
pub mod children;
mod consul;
pub mod desired;
mod dns_endpoint;
mod filter;
pub mod gateway;
pub mod ingress;
mod node;
pub mod parent;
mod pod;
mod route;
mod service;
mod split;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use annotations::{KOPS_TTL, Side, split_list};
pub use consul::ServiceSync;
use desired::{DesiredBindings, shared_spec};
pub use filter::{KeptMetadata, SourceFilter};
use gateway::Gateway;
use parent::{Details, Parent, ParentKind};

use super::{model::ProviderConfig, views::CachedBinding};
use crate::{
    api::{AddressType, AnnotationStyle},
    k8s::{key::ObjectKey, selector::Labels},
};

/// Which ways of asking for a DnsBinding are turned on.
#[derive(Default, PartialEq)]
pub struct Rules {
    pub styles: Vec<AnnotationStyle>,
    pub syncs: Vec<ServiceSync>,
    /// The MoorlineConfig itself lists the styles, so they do not come from the operator's flags.
    pub styles_are_configured: bool,
    /// Empty unless some provider's `sources` are in effect. Only then do the providers matter here.
    providers: Vec<Arc<ProviderConfig>>,
}

/// What an object's bindings depend on, other than the object.
#[derive(Default)]
pub struct Surroundings {
    /// The type of address that a NodePort Service gets if its annotations choose none.
    pub node_addresses: AddressType,
    /// Empty unless some provider's `sources` are in effect.
    pub namespace_labels: Labels,
    /// Those of a route's Gateways that exist.
    pub gateways: BTreeMap<ObjectKey, Arc<Gateway>>,
}

impl Rules {
    pub fn new<'a>(
        styles: Vec<AnnotationStyle>,
        styles_are_configured: bool,
        providers: impl Iterator<Item = &'a Arc<ProviderConfig>>,
    ) -> Self {
        let mut providers: Vec<_> = providers.filter(|provider| !provider.deleting).cloned().collect();
        let syncs = providers.iter().filter_map(|provider| ServiceSync::of(provider)).collect();
        if !styles.contains(&AnnotationStyle::ExternalDns)
            || providers.iter().all(|provider| provider.sources.is_none())
        {
            providers.clear();
        }
        Self { styles, syncs, styles_are_configured, providers }
    }

    pub fn filters(&self) -> impl Iterator<Item = &SourceFilter> {
        self.providers.iter().filter_map(|provider| provider.sources.as_ref())
    }

    /// Whether objects of this kind must be watched.
    pub fn reads(&self, kind: ParentKind) -> bool {
        match kind {
            ParentKind::Service => !self.styles.is_empty() || !self.syncs.is_empty(),
            ParentKind::Ingress => self.styles.contains(&AnnotationStyle::ExternalDns),
            ParentKind::Pod | ParentKind::Node => self.styles.contains(&AnnotationStyle::Kops),
            _ => self.filters().any(|filter| filter.kinds.contains(&kind)),
        }
    }

    pub fn kept_metadata(&self) -> KeptMetadata {
        let mut kept = KeptMetadata::default();
        self.filters().for_each(|filter| kept.add_filter(filter));
        self.syncs.iter().for_each(|sync| kept.add_sync(&sync.selector));
        kept
    }

    /// Whether a child is neither updated nor deleted. Only the MoorlineConfig can turn a style off: if the config is
    /// lost and the flags lack the style, no name may be withdrawn.
    pub fn is_unmanaged(&self, child: &CachedBinding, kind: ParentKind) -> bool {
        let is_unknown = |style| !self.styles_are_configured && !self.styles.contains(&style);
        (is_unknown(AnnotationStyle::Kops) && children::is_from_kops(child, kind))
            || (is_unknown(AnnotationStyle::ExternalDns) && children::is_from_external_dns(child))
    }

    pub fn desired_bindings(&self, parent: &Parent, around: &Surroundings) -> DesiredBindings {
        let (name, mut desired) = (&parent.key.name, DesiredBindings::default());
        if self.styles.contains(&AnnotationStyle::Kops) {
            for side in Side::BOTH {
                let Some(names) = parent.annotations.get(&side.annotation()) else { continue };
                let source = match &parent.details {
                    Details::Service(service) => service.kops_source(name, side),
                    Details::Pod(pod) => pod.kops_source(side),
                    Details::Node => Ok(Some(node::alias(name, side))),
                    _ => continue,
                };
                desired.add(side.role(), split_list(names), source, |source| shared_spec(KOPS_TTL, source));
            }
        }
        if self.styles.contains(&AnnotationStyle::ExternalDns) {
            split::add_external_dns(&self.providers, parent, around, &mut desired);
        }
        if let Details::Service(service) = &parent.details {
            for sync in &self.syncs {
                sync.add(parent, service, &mut desired);
            }
        }
        desired
    }
}
