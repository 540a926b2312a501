//! Decides which subnets each node gets. Nothing here does I/O or reads the clock.
//!
//! A *claim* is a `coordination.k8s.io` Lease that is named after one subnet. Names are unique in the API server, so
//! even two leaders cannot give a subnet to two nodes. A *pin* is a SubnetLease that a user has created with
//! `spec.subnets`, to choose a node's subnets in advance.
//!
//! [`AllocationIndex`] holds the cluster's state, [`Observed`] is the part of it that one reconcile starts from, and
//! [`decide`] chooses the next write.

mod decision;
mod entry;
mod index;
mod observed;
mod peer_index;
mod pool;
pub mod ranges;
mod validator;

pub use decision::{Decision, RELEASE_AFTER_FINALIZER, Write, decide};
pub use entry::NodeEntry;
pub use index::{Affected, AllocationIndex};
pub use observed::Observed;
pub use peer_index::announced_addresses;
pub use pool::Pool;
