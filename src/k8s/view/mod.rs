//! Views: the trimmed forms in which objects are cached. These are the views that several components share.

mod custom;
mod meta;
mod node;
mod node_conditions;

pub use custom::Custom;
pub use meta::{Meta, MetadataOnly};
pub use node::Node;
pub use node_conditions::NodeConditions;

use super::cache::ViewOf;
use crate::api;

pub type DnsBinding = Custom<api::DnsBindingSpec, api::DnsBindingStatus>;
pub type DnsProvider = Custom<api::DnsProviderSpec, api::DnsProviderStatus>;
pub type EdgeSync = Custom<api::EdgeSyncSpec, api::EdgeSyncStatus>;
pub type MoorlineConfig = Custom<api::MoorlineConfigSpec, api::MoorlineConfigStatus>;
pub type SubnetLease = Custom<api::SubnetLeaseSpec, api::SubnetLeaseStatus>;
pub type SubnetPool = Custom<api::SubnetPoolSpec, api::SubnetPoolStatus>;

impl ViewOf<api::DnsBinding> for DnsBinding {}
impl ViewOf<api::DnsProvider> for DnsProvider {}
impl ViewOf<api::EdgeSync> for EdgeSync {}
impl ViewOf<api::MoorlineConfig> for MoorlineConfig {}
impl ViewOf<api::SubnetLease> for SubnetLease {}
impl ViewOf<api::SubnetPool> for SubnetPool {}
impl ViewOf<k8s_openapi::api::core::v1::Node> for Node {}
impl ViewOf<k8s_openapi::api::core::v1::Node> for NodeConditions {}
impl<K> ViewOf<K> for MetadataOnly {}
