//! A DnsProvider's `spec.sources`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema;

/// The filters and options of one external-dns instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProviderSources {
    /// The kinds to read, like --source. By default Service and Ingress.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub kinds: Option<Vec<SourceKind>>,
    /// The classes of Ingress to read, like --ingress-class. By default, all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 253)))]
    pub ingress_classes: Vec<String>,
    /// The classes of Gateway whose routes are read. By default, all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 253)))]
    pub gateway_classes: Vec<String>,
    /// The names of the Gateways whose routes are read, like --gateway-name. By default, all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 253)))]
    pub gateway_names: Vec<String>,
    /// The namespaces of the Gateways whose routes are read, like --gateway-namespace. By default, all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 63)))]
    pub gateway_namespaces: Vec<String>,
    /// Selects the Gateways by their labels, like --gateway-label-filter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub gateway_selector: Option<LabelSelector>,
    /// The types of Service to read, like --service-type-filter. By default, all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4))]
    pub service_types: Vec<SourceServiceType>,
    /// Selects the objects by their labels, like --label-filter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub selector: Option<LabelSelector>,
    /// Selects the objects by their annotations, like --annotation-filter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::selector")]
    pub annotation_selector: Option<LabelSelector>,
    /// The only prefix of the annotations to read, like --annotation-prefix. By default, both of external-dns's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 254))]
    pub annotation_prefix: String,
    /// Publishes the hostname of a ClusterIP Service at its cluster IP, like --publish-internal-services.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub publish_internal_services: bool,
    /// Publishes SRV records for NodePort Services, like SRV in --managed-record-types.
    #[serde(default, rename = "nodePortSRV", skip_serializing_if = "std::ops::Not::not")]
    pub node_port_srv: bool,
}

/// A kind of object that can ask for DNS names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum SourceKind {
    /// Annotated Services.
    Service,
    /// Ingresses.
    Ingress,
    /// The Gateway API's HTTPRoutes.
    HTTPRoute,
    /// The Gateway API's GRPCRoutes.
    GRPCRoute,
    /// The Gateway API's TLSRoutes.
    TLSRoute,
    /// external-dns's DNSEndpoints, except those that Moorline has written.
    DNSEndpoint,
}

/// The type of a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum SourceServiceType {
    /// A Service with a cluster IP, or a headless one.
    ClusterIP,
    /// A Service that is reached on the nodes.
    NodePort,
    /// A Service behind a load balancer.
    LoadBalancer,
    /// Another name for a host.
    ExternalName,
}
