use std::collections::BTreeMap;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{OwnerReference, Time},
    jiff::Timestamp,
};
use serde::Deserialize;

use crate::k8s::{
    key::ObjectKey,
    kind::Kind,
    owner::{ControllerRef, Identity},
    selector::{Annotations, Labels},
};

/// An object's metadata, without its managed fields and kubectl's copy of its manifest.
///
/// It holds the resource version, so a view with a `Meta` differs after every write to the object.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Raw")]
pub struct Meta {
    pub key: ObjectKey,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub created: Timestamp,
    pub deleting: bool,
    pub labels: Labels,
    pub annotations: Annotations,
    pub finalizers: Vec<String>,
    pub controller: Option<ControllerRef>,
}

/// An object of which only the metadata is read.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct MetadataOnly {
    pub metadata: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Raw {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    generation: i64,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    finalizers: Vec<String>,
    owner_references: Vec<OwnerReference>,
}

impl From<Raw> for Meta {
    fn from(raw: Raw) -> Self {
        let is_kept = |(key, _): &(String, String)| key != "kubectl.kubernetes.io/last-applied-configuration";
        Self {
            key: ObjectKey::new(raw.namespace, raw.name),
            uid: raw.uid,
            resource_version: raw.resource_version,
            generation: raw.generation,
            created: raw.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            deleting: raw.deletion_timestamp.is_some(),
            // Collected from a map of known size, the list has no spare capacity.
            labels: raw.labels.into_iter().collect(),
            annotations: raw.annotations.into_iter().filter(is_kept).collect(),
            finalizers: raw.finalizers,
            controller: ControllerRef::among(raw.owner_references),
        }
    }
}

impl Meta {
    pub fn identity<'a>(&'a self, kind: &'a Kind) -> Identity<'a> {
        Identity { kind, namespace: self.key.namespace(), name: &self.key.name, uid: &self.uid }
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|held| held == finalizer)
    }
}
