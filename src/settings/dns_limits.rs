//! The limits on what DnsBindings may publish.

use clap::Args;

use crate::api::DnsLimitsConfig;

#[derive(Args, Clone, Copy, Debug, PartialEq)]
pub struct DnsLimits {
    /// Maximum number of DNS names across all namespaces
    #[arg(long = "dns-max-names", value_name = "COUNT", default_value_t = 200_000)]
    pub names: u32,
    /// Maximum number of record values across all namespaces
    #[arg(long = "dns-max-values", value_name = "COUNT", default_value_t = 3_000_000)]
    pub values: u32,
    /// Maximum number of DNS names in one namespace
    #[arg(long = "dns-max-names-per-namespace", value_name = "COUNT", default_value_t = 75_000)]
    pub names_per_namespace: u32,
    /// Maximum number of record values in one namespace
    #[arg(long = "dns-max-values-per-namespace", value_name = "COUNT", default_value_t = DnsLimits::VALUES_PER_NAMESPACE)]
    pub values_per_namespace: u32,
    /// Maximum memory that one namespace's large objects of one kind may use in the DNS caches
    #[arg(long = "dns-max-mebibytes-per-namespace", value_name = "MIB", default_value_t = 24)]
    pub mebibytes_per_namespace: u32,
}

impl DnsLimits {
    pub const VALUES_PER_NAMESPACE: u32 = 1_000_000;

    pub(super) fn overlaid(self, config: &DnsLimitsConfig) -> Self {
        Self {
            names: config.names.unwrap_or(self.names),
            values: config.values.unwrap_or(self.values),
            names_per_namespace: config.names_per_namespace.unwrap_or(self.names_per_namespace),
            values_per_namespace: config.values_per_namespace.unwrap_or(self.values_per_namespace),
            mebibytes_per_namespace: config.mebibytes_per_namespace.unwrap_or(self.mebibytes_per_namespace),
        }
    }

    pub(super) fn to_config(self) -> DnsLimitsConfig {
        DnsLimitsConfig {
            names: Some(self.names),
            values: Some(self.values),
            names_per_namespace: Some(self.names_per_namespace),
            values_per_namespace: Some(self.values_per_namespace),
            mebibytes_per_namespace: Some(self.mebibytes_per_namespace),
        }
    }
}
