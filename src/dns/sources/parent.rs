//! An object for which DnsBindings are generated, as it is cached.

use std::fmt;

use serde::{Deserialize, de::IgnoredAny};

use super::{
    annotations::{KOPS_PREFIX, is_dns_annotation},
    ingress::{self, Ingress},
    pod::Pod,
    service::Service,
};
use crate::{
    dns::budget::{Budgeted, text_bytes},
    k8s::{
        key::ObjectKey,
        kind::{self, Kind},
        owner::Identity,
        selector::{Annotations, Labels},
        view::{Meta, MetadataOnly},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ParentKind {
    Service,
    Ingress,
    Pod,
    Node,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParentKey {
    pub kind: ParentKind,
    pub object: ObjectKey,
}

impl fmt::Display for ParentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, self.object)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parent {
    pub key: ObjectKey,
    pub uid: String,
    /// Only the annotations of kops and external-dns.
    pub annotations: Annotations,
    pub details: Details,
}

/// What depends on the object's kind.
#[derive(Clone, Debug, PartialEq)]
pub enum Details {
    Service(Service),
    Ingress(Ingress),
    Pod(Pod),
    Node,
    /// Unknown, because the object did not fit the namespace's memory budget.
    Stub,
}

impl Parent {
    pub fn identity(&self, kind: ParentKind) -> Identity<'_> {
        Identity { kind: kind.kind(), namespace: self.key.namespace(), name: &self.key.name, uid: &self.uid }
    }
}

impl Budgeted for Parent {
    fn bytes(&self) -> usize {
        let map_bytes = |map: &Labels| text_bytes(map.iter().flat_map(|(key, value)| [key, value]));
        let details = match &self.details {
            Details::Service(service) => map_bytes(&service.labels),
            Details::Ingress(ingress) => ingress.bytes(),
            Details::Pod(_) | Details::Node | Details::Stub => 0,
        };
        details + map_bytes(&self.annotations)
    }

    fn make_stub(&mut self) {
        self.annotations = Annotations::default();
        self.details = Details::Stub;
    }
}

impl ParentKind {
    pub const ALL: [Self; 4] = [Self::Service, Self::Ingress, Self::Pod, Self::Node];

    pub fn kind(self) -> &'static Kind {
        match self {
            Self::Service => &kind::SERVICE,
            Self::Ingress => &ingress::KIND,
            Self::Pod => &kind::POD,
            Self::Node => &kind::NODE,
        }
    }

    /// Returns `None` for an object that cannot ask for a binding, so that it is not cached.
    pub fn decode(self, json: &str) -> serde_json::Result<Option<Parent>> {
        // Most pods and nodes have no such annotation, and searching the text is far cheaper than parsing it.
        if matches!(self, Self::Pod | Self::Node) && !json.contains(KOPS_PREFIX) {
            return Ok(None);
        }
        let Meta { key, uid, deleting, labels, mut annotations, .. } =
            serde_json::from_str::<MetadataOnly>(json)?.metadata;
        annotations.retain(|key, _| is_dns_annotation(key));
        let details = match self {
            Self::Service => {
                let (spec, IgnoredAny) = spec_and_status(json)?;
                Service::new(spec, labels, !annotations.is_empty()).map(Details::Service)
            }
            Self::Ingress => {
                let (spec, status) = spec_and_status(json)?;
                Some(Details::Ingress(Ingress::new(spec, status)))
            }
            Self::Pod => {
                let (spec, status) = spec_and_status(json)?;
                Pod::new(spec, status).map(Details::Pod)
            }
            Self::Node => Some(Details::Node),
        };
        match details {
            // Cloning frees the spare capacity that the dropped annotations leave behind.
            Some(details) if !deleting => Ok(Some(Parent { key, uid, annotations, details }.clone())),
            _ => Ok(None),
        }
    }
}

fn spec_and_status<'a, Spec: Deserialize<'a> + Default, Status: Deserialize<'a> + Default>(
    json: &'a str,
) -> serde_json::Result<(Spec, Status)> {
    #[derive(Deserialize)]
    struct Object<Spec, Status> {
        spec: Option<Spec>,
        status: Option<Status>,
    }
    let Object::<Spec, Status> { spec, status } = serde_json::from_str(json)?;
    Ok((spec.unwrap_or_default(), status.unwrap_or_default()))
}
