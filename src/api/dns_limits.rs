//! The MoorlineConfig's `spec.dns.limits`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Limits on what DnsBindings may publish.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DnsLimitsConfig {
    /// The maximum number of names across all namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names: Option<u32>,
    /// The maximum number of record values across all namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub values: Option<u32>,
    /// The maximum number of names in one namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names_per_namespace: Option<u32>,
    /// The maximum number of record values in one namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub values_per_namespace: Option<u32>,
    /// The maximum memory, in MiB, that one namespace's large objects of one kind may use in the operator's caches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mebibytes_per_namespace: Option<u32>,
}
