use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How much DnsBindings may publish.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsLimitsConfig {
    /// The most names in all namespaces together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names: Option<u32>,
    /// The most values in all namespaces together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub values: Option<u32>,
    /// The most names in one namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names_per_namespace: Option<u32>,
    /// The most values in one namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub values_per_namespace: Option<u32>,
    /// The most memory, in MiB, that one namespace's large objects of one kind take in the operator's caches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mebibytes_per_namespace: Option<u32>,
}
