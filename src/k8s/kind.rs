//! The kinds that Moorline reads and writes, as plain values.

use std::{borrow::Cow, fmt};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::key::ObjectKey;

pub const GROUP: &str = "moorline.dev";
const OURS: &str = "moorline.dev/v1alpha1";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

pub static DNS_BINDING: Kind = Kind::new(OURS, "DnsBinding", "dnsbindings");
pub static DNS_PROVIDER: Kind = Kind::new(OURS, "DnsProvider", "dnsproviders");
pub static EDGE_SYNC: Kind = Kind::new(OURS, "EdgeSync", "edgesyncs");
pub static MOORLINE_CONFIG: Kind = Kind::new(OURS, "MoorlineConfig", "moorlineconfigs");
pub static SUBNET_LEASE: Kind = Kind::new(OURS, "SubnetLease", "subnetleases");
pub static SUBNET_POOL: Kind = Kind::new(OURS, "SubnetPool", "subnetpools");

pub static OUR_KINDS: [&Kind; 6] =
    [&DNS_BINDING, &DNS_PROVIDER, &EDGE_SYNC, &MOORLINE_CONFIG, &SUBNET_LEASE, &SUBNET_POOL];

pub static ADMISSION_POLICY: Kind = Kind::new(ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies");
pub static ADMISSION_POLICY_BINDING: Kind =
    Kind::new(ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");
pub static CONFIG_MAP: Kind = Kind::new("v1", "ConfigMap", "configmaps");
pub static CRD: Kind = Kind::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
pub static DAEMON_SET: Kind = Kind::new("apps/v1", "DaemonSet", "daemonsets");
pub static DEPLOYMENT: Kind = Kind::new("apps/v1", "Deployment", "deployments");
pub static ENDPOINT_SLICE: Kind = Kind::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
pub static EVENT: Kind = Kind::new("events.k8s.io/v1", "Event", "events");
pub static LEASE: Kind = Kind::new("coordination.k8s.io/v1", "Lease", "leases");
pub static NAMESPACE: Kind = Kind::new("v1", "Namespace", "namespaces");
pub static NODE: Kind = Kind::new("v1", "Node", "nodes");
pub static POD: Kind = Kind::new("v1", "Pod", "pods");
pub static SECRET: Kind = Kind::new("v1", "Secret", "secrets");
pub static SERVICE: Kind = Kind::new("v1", "Service", "services");
pub static SERVICE_CIDR: Kind = Kind::new("networking.k8s.io/v1", "ServiceCIDR", "servicecidrs");

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    pub api_version: Cow<'static, str>,
    pub name: Cow<'static, str>,
    pub plural: Cow<'static, str>,
}

impl Kind {
    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version: Cow::Borrowed(api_version), name: Cow::Borrowed(name), plural: Cow::Borrowed(plural) }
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

/// As kubectl and RBAC name it: `nodes`, `leases.coordination.k8s.io`.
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
}
