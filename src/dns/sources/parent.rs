//! An object for which DnsBindings are generated, as it is cached.

use std::fmt;

use serde::{Deserialize, de::IgnoredAny};

use super::{
    annotations::KOPS_PREFIX,
    dns_endpoint,
    filter::KeptMetadata,
    ingress::{self, Ingress},
    pod::Pod,
    route::{self, Route},
    service::Service,
};
use crate::{
    dns::{
        budget::{Budgeted, text_bytes},
        endpoint,
    },
    k8s::{
        cache::Scope,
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
    HttpRoute,
    GrpcRoute,
    TlsRoute,
    DnsEndpoint,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParentKey {
    pub kind: ParentKind,
    pub object: ObjectKey,
}

impl fmt::Display for ParentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.kind().name, self.object)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parent {
    pub kind: ParentKind,
    pub key: ObjectKey,
    pub uid: String,
    /// Only the labels and annotations in [`KeptMetadata`].
    pub labels: Labels,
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
    Route(Route),
    DnsEndpoint(endpoint::Spec),
    /// Unknown, because the object did not fit the namespace's memory budget.
    Stub,
}

impl Parent {
    pub fn identity(&self) -> Identity<'_> {
        Identity { kind: self.kind.kind(), namespace: self.key.namespace(), name: &self.key.name, uid: &self.uid }
    }
}

impl Budgeted for Parent {
    fn bytes(&self) -> usize {
        let map_bytes = |map: &Labels| text_bytes(map.iter().flat_map(|(key, value)| [key, value]));
        let details = match &self.details {
            Details::Service(service) => text_bytes(&service.port_names),
            Details::Route(route) => route.bytes(),
            Details::DnsEndpoint(spec) => dns_endpoint::bytes(spec),
            Details::Ingress(ingress) => ingress.bytes(),
            Details::Pod(_) | Details::Node | Details::Stub => 0,
        };
        details + map_bytes(&self.labels) + map_bytes(&self.annotations)
    }

    fn make_stub(&mut self) {
        (self.labels, self.annotations) = Default::default();
        self.details = Details::Stub;
    }
}

impl ParentKind {
    pub const ALL: [Self; 8] = [
        Self::Service,
        Self::Ingress,
        Self::Pod,
        Self::Node,
        Self::HttpRoute,
        Self::GrpcRoute,
        Self::TlsRoute,
        Self::DnsEndpoint,
    ];

    pub fn kind(self) -> &'static Kind {
        match self {
            Self::Service => &kind::SERVICE,
            Self::Ingress => &ingress::KIND,
            Self::Pod => &kind::POD,
            Self::Node => &kind::NODE,
            Self::HttpRoute => &route::HTTP_KIND,
            Self::GrpcRoute => &route::GRPC_KIND,
            Self::TlsRoute => &route::TLS_KIND,
            Self::DnsEndpoint => &endpoint::KIND,
        }
    }

    pub fn is_route(self) -> bool {
        matches!(self, Self::HttpRoute | Self::GrpcRoute | Self::TlsRoute)
    }

    /// Whether the kind comes from a CRD, which may be installed later or never.
    pub fn is_custom(self) -> bool {
        self.is_route() || self == Self::DnsEndpoint
    }

    pub fn scope(self) -> Scope {
        let scope = Scope::all(self.kind());
        if self.is_custom() { scope.optional() } else { scope }
    }

    /// Returns `None` for an object that cannot ask for a binding, so that it is not cached.
    pub fn decode(self, json: &str, kept: &KeptMetadata) -> serde_json::Result<Option<Parent>> {
        // Most pods and nodes have no such annotation, and searching the text is far cheaper than parsing it.
        if matches!(self, Self::Pod | Self::Node) && !json.contains(KOPS_PREFIX) {
            return Ok(None);
        }
        let Meta { key, uid, generation, deleting, mut labels, mut annotations, .. } =
            serde_json::from_str::<MetadataOnly>(json)?.metadata;
        let details = match self {
            Self::Service => {
                let (spec, IgnoredAny) = spec_and_status(json)?;
                let may_ask = kept.all_services || annotations.keys().any(|key| kept.has_annotation(key));
                may_ask.then(|| Details::Service(Service::new(spec)))
            }
            Self::Ingress => {
                let (spec, status) = spec_and_status(json)?;
                Some(Details::Ingress(Ingress::new(spec, status, &annotations)))
            }
            Self::Pod => {
                let (spec, status) = spec_and_status(json)?;
                Pod::new(spec, status).map(Details::Pod)
            }
            Self::Node => Some(Details::Node),
            Self::HttpRoute | Self::GrpcRoute | Self::TlsRoute => {
                let (spec, status) = spec_and_status(json)?;
                Some(Details::Route(Route::new(spec, &status, &key.namespace, generation)))
            }
            // Reading Moorline's own DNSEndpoints would publish each name again, or keep it alive for ever.
            Self::DnsEndpoint if labels.contains_key(endpoint::PROVIDER_LABEL) => None,
            Self::DnsEndpoint => {
                let (mut spec, IgnoredAny): (endpoint::Spec, _) = spec_and_status(json)?;
                spec.endpoints.iter_mut().for_each(|endpoint| endpoint.labels.clear());
                Some(Details::DnsEndpoint(spec))
            }
        };
        labels.retain(|key, _| kept.has_label(key));
        annotations.retain(|key, _| kept.has_annotation(key));
        match details {
            // Cloning frees the spare capacity that the dropped annotations leave behind.
            Some(details) if !deleting => {
                Ok(Some(Parent { kind: self, key, uid, labels, annotations, details }.clone()))
            }
            _ => Ok(None),
        }
    }
}

pub(super) fn spec_and_status<'a, Spec: Deserialize<'a> + Default, Status: Deserialize<'a> + Default>(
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
