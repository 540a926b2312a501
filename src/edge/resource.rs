//! The kinds that a node's copy can hold. The hub sends a *description* of each kind as an object in the copy, so the
//! node can serve discovery without a list of kinds of its own.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::object::{Id, Object};
use crate::k8s::kind::{self, Kind};

pub static CSI_DRIVER: Kind = Kind::new("storage.k8s.io/v1", "CSIDriver", "csidrivers");
pub static CSI_NODE: Kind = Kind::new("storage.k8s.io/v1", "CSINode", "csinodes");
pub static RESOURCE_CLAIM: Kind = Kind::new("resource.k8s.io/v1", "ResourceClaim", "resourceclaims");
pub static RUNTIME_CLASS: Kind = Kind::new("node.k8s.io/v1", "RuntimeClass", "runtimeclasses");
pub static SERVICE_ACCOUNT: Kind = Kind::new("v1", "ServiceAccount", "serviceaccounts");
pub static VOLUME: Kind = Kind::new("v1", "PersistentVolume", "persistentvolumes");
pub static VOLUME_ATTACHMENT: Kind = Kind::new("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments");
pub static VOLUME_CLAIM: Kind = Kind::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims");

/// The kubelet reads ClusterTrustBundles in one of these versions, and a cluster may serve any of them or none.
pub const TRUST_BUNDLE_VERSIONS: [&str; 3] =
    ["certificates.k8s.io/v1", "certificates.k8s.io/v1beta1", "certificates.k8s.io/v1alpha1"];
pub const TRUST_BUNDLES: &str = "clustertrustbundles";

/// The kind of the descriptions. It exists only in copies, not on any API server.
pub static DESCRIPTION: Kind = Kind::new("edge.moorline.dev/v1", "Description", "descriptions");

/// The kinds that every node gets: the kind, whether it is namespaced, and its short name.
static BUILT_IN: LazyLock<[(&Kind, bool, Option<&str>); 16]> = LazyLock::new(|| {
    [
        (&kind::CONFIG_MAP, true, Some("cm")),
        (&kind::ENDPOINT_SLICE, true, None),
        (&kind::NAMESPACE, false, Some("ns")),
        (&kind::NODE, false, Some("no")),
        (&kind::POD, true, Some("po")),
        (&kind::SECRET, true, None),
        (&kind::SERVICE, true, Some("svc")),
        (&kind::SERVICE_CIDR, false, None),
        (&CSI_DRIVER, false, None),
        (&CSI_NODE, false, None),
        (&RESOURCE_CLAIM, true, None),
        (&RUNTIME_CLASS, false, None),
        (&SERVICE_ACCOUNT, true, Some("sa")),
        (&VOLUME, false, Some("pv")),
        (&VOLUME_ATTACHMENT, false, None),
        (&VOLUME_CLAIM, true, Some("pvc")),
    ]
});

/// `resource` is `<apiVersion>/<plural>`.
pub fn built_in_kind(resource: &str) -> Option<&'static Kind> {
    let (api_version, plural) = resource.rsplit_once('/')?;
    BUILT_IN.iter().map(|(kind, ..)| *kind).find(|kind| kind.api_version == api_version && kind.plural == plural)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resource {
    pub group_version: String,
    pub object_kind: String,
    pub plural: String,
    pub namespaced: bool,
    pub short_names: Vec<String>,
}

impl Resource {
    pub fn built_in() -> impl Iterator<Item = Self> {
        BUILT_IN.iter().map(|(kind, namespaced, short_name)| Self {
            group_version: kind.api_version.to_string(),
            object_kind: kind.name.to_string(),
            plural: kind.plural.to_string(),
            namespaced: *namespaced,
            short_names: short_name.iter().map(ToString::to_string).collect(),
        })
    }

    /// `<apiVersion>/<plural>`, the same as [`Id::resource`].
    pub fn name(&self) -> String {
        format!("{}/{}", self.group_version, self.plural)
    }

    pub fn kind(&self) -> Kind {
        let Self { group_version, object_kind, plural, .. } = self.clone();
        Kind { api_version: group_version.into(), name: object_kind.into(), plural: plural.into() }
    }

    pub fn description(&self) -> Option<(Id, Object)> {
        let name = self.name().replace('/', ":");
        let mut value = serde_json::to_value(self).ok()?;
        value["metadata"]["name"] = name.as_str().into();
        Some((Id::new(&DESCRIPTION, "", &name), Object::new(&DESCRIPTION, value)?))
    }
}
