//! The bodies of patches that several components send. The types of `k8s_openapi` cannot say "remove this".

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::NodeCondition;
use kube::api::Patch;
use serde::Serialize;

use super::{error::ApiError, key::ObjectKey, kind::NODE, request::ApiRequest};

/// Annotations to set. `None` removes an annotation.
pub type AnnotationChanges = BTreeMap<&'static str, Option<String>>;

/// A merge patch of annotations alone.
#[derive(Serialize)]
pub struct AnnotationsPatch<'a> {
    pub metadata: PatchMetadata<'a>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PatchMetadata<'a> {
    /// The UID is immutable, so it makes the patch fail on another object of the same name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<&'a str>,
    /// Makes the patch fail if the object has changed since it was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<&'a str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: AnnotationChanges,
}

/// An item of a Node's `status.conditions` in a strategic merge patch.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum NodeConditionChange {
    Set(NodeCondition),
    Remove {
        r#type: &'static str,
        #[serde(rename = "$patch")]
        directive: &'static str,
    },
}

impl NodeConditionChange {
    pub fn remove(r#type: &'static str) -> Self {
        Self::Remove { r#type, directive: "delete" }
    }
}

/// A strategic merge patch leaves the kubelet's conditions alone, just as the kubelet's patches leave ours.
pub fn patch_node_status(
    node: &ObjectKey,
    metadata: PatchMetadata<'_>,
    condition: Option<&NodeConditionChange>,
) -> Result<ApiRequest<'static>, ApiError> {
    #[derive(Serialize)]
    struct Body<'a> {
        metadata: PatchMetadata<'a>,
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<Status<'a>>,
    }
    #[derive(Serialize)]
    struct Status<'a> {
        conditions: [&'a NodeConditionChange; 1],
    }
    let status = condition.map(|condition| Status { conditions: [condition] });
    ApiRequest::patch_status(&NODE, node, &Patch::Strategic(Body { metadata, status }))
}
