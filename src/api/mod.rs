//! The six resources of the `moorline.dev/v1alpha1` API.
//!
//! Doc comments on fields become the descriptions in `crds/`.
#![expect(clippy::duplicated_attributes, reason = "printer columns of one type look like duplicates to it")]

mod cidr;
mod crd;
mod dns_binding;
mod dns_limits;
mod dns_provider;
mod dns_provider_types;
mod dns_sources;
mod duration;
mod edge_sync;
mod moorline_config;
pub(crate) mod reasons;
mod record_type;
mod schema;
mod subnet_lease;
mod subnet_pool;

pub use cidr::Cidr;
pub(crate) use crd::definitions;
pub use dns_binding::*;
pub use dns_limits::*;
pub use dns_provider::*;
pub use dns_provider_types::*;
pub use dns_sources::*;
pub use duration::Duration;
pub use edge_sync::*;
pub use moorline_config::*;
pub use record_type::RecordType;
pub use subnet_lease::*;
pub use subnet_pool::*;
