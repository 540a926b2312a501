//! The trimmed forms of objects that more than one third reads.

mod custom;
mod meta;
mod node;

pub use custom::Custom;
pub use meta::{Bare, Meta};
pub use node::Node;

use crate::api;

pub type DnsBinding = Custom<api::DnsBindingSpec, api::DnsBindingStatus>;
pub type DnsProvider = Custom<api::DnsProviderSpec, api::DnsProviderStatus>;
pub type EdgeSync = Custom<api::EdgeSyncSpec, api::EdgeSyncStatus>;
pub type MoorlineConfig = Custom<api::MoorlineConfigSpec, api::MoorlineConfigStatus>;
pub type SubnetLease = Custom<api::SubnetLeaseSpec, api::SubnetLeaseStatus>;
pub type SubnetPool = Custom<api::SubnetPoolSpec, api::SubnetPoolStatus>;
