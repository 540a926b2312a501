//! Works out which DnsBindings another object asks for, through its annotations or through `syncServices`. It does no
//! I/O, and the annotated-object controller applies the result.
//!
//! Each kind has a file that says what is cached of such an object and what the annotations mean for it. To add a
//! kind, add such a file, a [`ParentKind`], and its cases in [`Rules`].

pub mod annotations;
pub mod children;
mod desired;
mod ingress;
mod node;
pub mod parent;
mod pod;
mod service;
#[cfg(test)]
mod tests;

use annotations::{ExternalDns, KOPS_TTL, Side, split_list};
use desired::DesiredBindings;
use parent::{Details, Parent, ParentKind};
pub use service::ServiceSync;

use crate::api::{AddressType, AnnotationStyle};

/// Which ways of asking for a DnsBinding are turned on.
#[derive(Default, PartialEq)]
pub struct Rules {
    pub styles: Vec<AnnotationStyle>,
    pub syncs: Vec<ServiceSync>,
    /// The MoorlineConfig itself lists the styles, so they do not come from the operator's flags.
    pub styles_are_configured: bool,
}

impl Rules {
    /// Whether objects of this kind must be watched.
    pub fn reads(&self, kind: ParentKind) -> bool {
        match kind {
            ParentKind::Service => !self.styles.is_empty() || !self.syncs.is_empty(),
            ParentKind::Ingress => self.styles.contains(&AnnotationStyle::ExternalDns),
            ParentKind::Pod | ParentKind::Node => self.styles.contains(&AnnotationStyle::Kops),
        }
    }

    /// The roles whose bindings are neither updated nor deleted. Only the MoorlineConfig can turn a style off: if the
    /// config is lost and the flags lack the style, no name may be withdrawn.
    pub fn unmanaged_roles(&self) -> impl Iterator<Item = &'static str> {
        let roles = [
            (AnnotationStyle::Kops, Side::BOTH.map(Side::role)),
            (AnnotationStyle::ExternalDns, [ExternalDns::HOSTNAME, ExternalDns::INTERNAL_HOSTNAME]),
        ];
        roles
            .into_iter()
            .filter(|(style, _)| !self.styles_are_configured && !self.styles.contains(style))
            .flat_map(|(_, roles)| roles)
    }

    /// `node_addresses` is the type of address that a NodePort Service gets if its annotations choose none.
    pub fn desired_bindings(&self, parent: &Parent, node_addresses: AddressType) -> DesiredBindings {
        let (name, mut desired) = (&parent.key.name, DesiredBindings::default());
        if self.styles.contains(&AnnotationStyle::Kops) {
            for side in Side::BOTH {
                let Some(names) = parent.annotations.get(&side.annotation()) else { continue };
                let source = match &parent.details {
                    Details::Service(service) => service.kops_source(name, side),
                    Details::Pod(pod) => pod.kops_source(side),
                    Details::Node => Ok(Some(node::alias(name, side))),
                    Details::Ingress(_) | Details::Stub => continue,
                };
                desired.add(side.role(), split_list(names), KOPS_TTL, source);
            }
        }
        if self.styles.contains(&AnnotationStyle::ExternalDns)
            && let Some(annotations) = ExternalDns::read(&parent.annotations, &mut desired.warnings)
        {
            match &parent.details {
                Details::Service(service) => service.add_external_dns(name, &annotations, node_addresses, &mut desired),
                Details::Ingress(ingress) => ingress.add_external_dns(&annotations, &mut desired),
                Details::Pod(_) | Details::Node | Details::Stub => {}
            }
        }
        if let Details::Service(service) = &parent.details {
            for sync in &self.syncs {
                service.add_synced(&parent.key, sync, &mut desired);
            }
        }
        desired
    }
}
