//! The subnet component's controllers, one for each resource.

pub mod subnet_lease;
pub mod subnet_pool;
