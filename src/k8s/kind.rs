//! The kinds that Moorline reads and writes.

use std::{borrow::Cow, fmt, marker::PhantomData, ops::Deref, sync::LazyLock};

use k8s_openapi::{
    api::{
        admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
        apps::v1::{DaemonSet, Deployment},
        coordination::v1::Lease,
        core::v1::{ConfigMap, Namespace, Node, Pod, PodTemplate, Secret, Service},
        discovery::v1::EndpointSlice,
        events::v1::Event,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::Resource;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::key::ObjectKey;
use crate::api;

pub const GROUP: &str = "moorline.dev";

pub static DNS_BINDING: KindOf<api::DnsBinding> = KindOf::new();
pub static DNS_PROVIDER: KindOf<api::DnsProvider> = KindOf::new();
pub static EDGE_SYNC: KindOf<api::EdgeSync> = KindOf::new();
pub static MOORLINE_CONFIG: KindOf<api::MoorlineConfig> = KindOf::new();
pub static SUBNET_LEASE: KindOf<api::SubnetLease> = KindOf::new();
pub static SUBNET_POOL: KindOf<api::SubnetPool> = KindOf::new();

pub static ADMISSION_POLICY: KindOf<ValidatingAdmissionPolicy> = KindOf::new();
pub static ADMISSION_POLICY_BINDING: KindOf<ValidatingAdmissionPolicyBinding> = KindOf::new();
pub static CONFIG_MAP: KindOf<ConfigMap> = KindOf::new();
pub static CRD: KindOf<CustomResourceDefinition> = KindOf::new();
pub static DAEMON_SET: KindOf<DaemonSet> = KindOf::new();
pub static DEPLOYMENT: KindOf<Deployment> = KindOf::new();
pub static ENDPOINT_SLICE: KindOf<EndpointSlice> = KindOf::new();
pub static EVENT: KindOf<Event> = KindOf::new();
pub static LEASE: KindOf<Lease> = KindOf::new();
pub static NAMESPACE: KindOf<Namespace> = KindOf::new();
pub static NODE: KindOf<Node> = KindOf::new();
pub static POD: KindOf<Pod> = KindOf::new();
pub static POD_TEMPLATE: KindOf<PodTemplate> = KindOf::new();
pub static SECRET: KindOf<Secret> = KindOf::new();
pub static SERVICE: KindOf<Service> = KindOf::new();
/// The oldest Kubernetes version that Moorline is built for has no Rust type for it.
pub static SERVICE_CIDR: Kind = Kind::new("networking.k8s.io/v1", "ServiceCIDR", "servicecidrs");

/// Moorline's own resources.
pub fn our_kinds() -> [&'static Kind; 6] {
    [&DNS_BINDING, &DNS_PROVIDER, &EDGE_SYNC, &MOORLINE_CONFIG, &SUBNET_LEASE, &SUBNET_POOL]
}

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A kind as a plain value. The edge component also serves kinds that are known only at run time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    pub api_version: Cow<'static, str>,
    pub name: Cow<'static, str>,
    pub plural: Cow<'static, str>,
}

/// The [`Kind`] of the resource type `K`. It carries the type, so that a cache of Pods cannot be given a view of Nodes.
pub struct KindOf<K>(LazyLock<Kind>, PhantomData<fn() -> K>);

impl<K: Resource<DynamicType = ()>> KindOf<K> {
    pub const fn new() -> Self {
        Self(LazyLock::new(Kind::of::<K>), PhantomData)
    }
}

impl<K> Deref for KindOf<K> {
    type Target = Kind;

    fn deref(&self) -> &Kind {
        &self.0
    }
}

/// Stands for the resource type of a plain [`Kind`], which has none.
pub enum Untyped {}

/// Either a [`KindOf`] or a plain [`Kind`].
pub trait AnyKind {
    type Resource;

    fn kind(&self) -> &Kind;
}

impl<K> AnyKind for KindOf<K> {
    type Resource = K;

    fn kind(&self) -> &Kind {
        self
    }
}

impl AnyKind for Kind {
    type Resource = Untyped;

    fn kind(&self) -> &Kind {
        self
    }
}

impl Kind {
    /// For a kind that has no Rust type. Otherwise use [`KindOf`].
    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version: Cow::Borrowed(api_version), name: Cow::Borrowed(name), plural: Cow::Borrowed(plural) }
    }

    pub fn of<K: Resource<DynamicType = ()>>() -> Self {
        Self { api_version: K::api_version(&()), name: K::kind(&()), plural: K::plural(&()) }
    }

    pub fn group(&self) -> &str {
        group_of(&self.api_version)
    }

    pub fn collection_path(&self, namespace: Option<&str>) -> String {
        let root = if self.group().is_empty() { "api" } else { "apis" };
        let Self { api_version, plural, .. } = self;
        match namespace.map(|namespace| utf8_percent_encode(namespace, PATH_SEGMENT)) {
            Some(namespace) => format!("/{root}/{api_version}/namespaces/{namespace}/{plural}"),
            None => format!("/{root}/{api_version}/{plural}"),
        }
    }

    pub fn object_path(&self, key: &ObjectKey) -> String {
        format!("{}/{}", self.collection_path(key.namespace()), utf8_percent_encode(&key.name, PATH_SEGMENT))
    }
}

/// The name that kubectl and RBAC use: `nodes`, `leases.coordination.k8s.io`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group() {
            "" => f.write_str(&self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}

pub fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_path_segment() {
        let path = SECRET.object_path(&ObjectKey::new("a/b", "../x?watch=1"));
        assert_eq!(path, "/api/v1/namespaces/a%2Fb/secrets/..%2Fx%3Fwatch%3D1");
    }

    #[test]
    fn our_kinds_have_their_released_names() {
        let plurals = ["dnsbindings", "dnsproviders", "edgesyncs", "moorlineconfigs", "subnetleases", "subnetpools"];
        let paths = our_kinds().map(|kind| kind.collection_path(None));
        assert_eq!(paths, plurals.map(|plural| format!("/apis/moorline.dev/v1alpha1/{plural}")));
    }
}
